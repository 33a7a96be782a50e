"""Every kind of fused layer under the rest of autograd, eager and compiled, against fp64."""

import threading
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cuaccum as ca
import cuaccum.torch as cat

from .layers import Mixed, loss_of, tokens
from .support import BF16, FP32, assert_close, assert_same_grads, assert_same_weights

NAMES = ["table.weight", "own", "own_bias", "stack", "stack_bias"]


def pair(mode):
    ours = Mixed(fuse=True)
    if mode == "adopted":
        ours.optimizer = cat.SGD(ours.parameters())
    elif mode != "eager":
        ours.compile(backend=mode.removeprefix("compiled "), fullgraph=True)
    return ours, Mixed(fuse=False).double()


@pytest.fixture(params=["eager", "adopted", "compiled aot_eager"])
def models(request):
    return pair(request.param)


@pytest.fixture(scope="module", autouse=True)
def _room_to_recompile():
    with torch._dynamo.config.patch(recompile_limit=64):
        yield


def assert_same_results(models, compute):
    for ours, theirs in zip(*map(compute, models), strict=True):
        assert_close(ours, theirs)


def test_micro_batches(back_end, models):
    for model in models:
        for seed in range(3):
            loss_of(model, seed).backward()
    assert_same_grads(*models)
    assert cat.coverage(models[0]).share == 1


def test_training(models):
    for model, rule in zip(models, (cat.SGD, torch.optim.SGD), strict=True):
        opt = rule(model.parameters(), lr=0.1)
        for seed in range(3):
            loss_of(model, seed).backward()
            opt.step()
            if rule is not cat.SGD:
                opt.zero_grad()
    assert_same_weights(*models)


def test_autograd_grad_leaves_the_sums_alone(models):
    for model in models:
        loss_of(model, 1).backward()
    assert_same_results(models, lambda m: torch.autograd.grad(loss_of(m), list(m.parameters())))
    assert_same_results(models, lambda m: torch.autograd.grad(loss_of(m), [m.stack_bias]))
    assert_same_grads(*models)
    assert not any(p._backward_hooks for p in models[0].parameters())


@pytest.mark.parametrize("name", NAMES)
def test_backward_with_inputs(models, name):
    for model in models:
        loss_of(model).backward(inputs=[model.get_parameter(name)])
    assert_same_grads(*models)


@pytest.mark.parametrize("name", NAMES)
def test_hooks_see_the_gradient(models, name):
    def seen_by_hooks(model):
        seen, parameter = [], model.get_parameter(name)
        loss_of(model).backward()
        parameter.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        loss_of(model, 1).backward()
        parameter.register_hook(lambda grad: grad.clamp(min=0))
        loss_of(model, 2).backward()
        assert len(seen) == 2
        return seen

    assert_same_results(models, seen_by_hooks)
    assert_same_grads(*models)


@pytest.mark.parametrize("name", NAMES)
def test_frozen(models, name):
    for model in models:
        model.get_parameter(name).requires_grad_(False)
        loss_of(model).backward()
    assert_same_grads(*models)


def test_a_weight_that_is_also_used_outside_its_layer(models):
    for model in models:
        (loss_of(model) + model.own.sum() + model.stack.square().sum()).backward()
    assert_same_grads(*models)


@pytest.mark.parametrize("mode", ["eager", "adopted", "compiled eager"])
def test_gradient_penalty(mode):
    for model in (models := pair(mode)):
        loss = loss_of(model)
        slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        (loss + sum(slope.square().sum() for slope in slopes)).backward()
    assert_same_grads(*models)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_torch_func():
    def derivatives(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, tokens()).square().mean()

        return torch.func.grad(loss)(dict(model.named_parameters())).values()

    assert_same_results(pair("eager"), derivatives)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(models, reentrant):
    for model in models:
        scale = torch.ones((), requires_grad=True)
        checkpoint(lambda s, m=model: s * loss_of(m), scale, use_reentrant=reentrant).backward()
    assert_same_grads(*models)


def test_saved_tensors_that_are_copied(models):
    def pack(tensor):
        return tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach().clone()

    for model in models:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss_of(model).backward()
    assert_same_grads(*models)


def test_offloaded_parameters(models):
    for model in models:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            loss_of(model).backward()
    assert_same_grads(*models)


def test_autocast(models):
    ours, theirs = models[0], Mixed(fuse=False)
    with torch.autocast("cpu", BF16):
        assert torch.equal(ours(tokens()), theirs(tokens()))
        losses = [loss_of(model) for model in (ours, theirs)]
    torch.autograd.backward(losses)
    assert all(p.grad.dtype == FP32 for p in ours.parameters())
    assert_same_grads(ours, theirs, 2**-6)


@pytest.mark.parametrize("run", ["pop", "drain"])
def test_deferral(back_end, models, run):
    store = ca.WeightGradStore()
    for model in models:
        with cat.deferred(store) if model.fuse else nullcontext():
            for seed in range(2):
                loss_of(model, seed).backward()
    store.flush()
    getattr(store, run)()
    assert_same_grads(*models)


def test_threads_add_up(models):
    def work():
        for _ in range(10):
            loss_of(models[0]).backward()

    loss_of(models[0]).backward()
    models[0].zero_grad()
    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (30 * loss_of(models[1])).backward()
    assert_same_grads(*models, 1e-5)


def test_ddp(models, tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)

    def doubled(_, bucket):
        (future := torch.futures.Future()).set_result(2 * bucket.buffer())
        return future

    try:
        for model in models:
            wrapper = torch.nn.parallel.DistributedDataParallel(model)
            wrapper.register_comm_hook(None, doubled)  # it must find each gradient whole
            with wrapper.no_sync():
                loss_of(wrapper).backward()
            for seed in 1, 2:
                loss_of(wrapper, seed).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_same_grads(*models)
