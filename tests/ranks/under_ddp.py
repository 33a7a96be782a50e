"""DistributedDataParallel. test_torch_launches.py runs this file on each of two ranks."""

import pickle
from contextlib import nullcontext
from copy import deepcopy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import cuaccum as ca
import cuaccum.torch as cat
from tests.ranks.torch_models import Model, assert_same, backward, grads, masters
from tests.torch_adapter.support import BF16, FP16, FP32, fused

pytestmark = pytest.mark.usefixtures("ranks")


def compare(
    model, fuse=True, wrap_first=True, prepare=None, common=None, compiles=False, **options
):
    """Gradients from the first step on, and masters, against one process."""
    ours, alone = (fused(deepcopy(model)) if fuse else deepcopy(model) for _ in range(2))
    ddp = wrap_first and DistributedDataParallel(ours, **options)
    opt = cat.SGD(ours.parameters(), lr=0.1, momentum=0.9, **common or {})
    ddp = ddp or DistributedDataParallel(ours, **options)
    reference = cat.SGD(alone.parameters(), lr=0.1, momentum=0.9)
    ddp = (prepare and prepare(ddp)) or ddp
    run = torch.compile(ddp, backend="aot_eager") if compiles else ddp
    if compiles:
        alone = torch.compile(alone, backend="aot_eager")
    always = options.get("static_graph")
    for step in range(3):
        backward(run, step, syncing=lambda last: nullcontext() if last or always else ddp.no_sync())
        backward(alone, step, ranks=2)
        assert {grad.dtype for grad in grads(ours) if grad is not None} == {FP32}
        assert_same(grads(ours), grads(alone))
        for network, stepper in (ours, opt), (alone, reference):
            nn.utils.clip_grad_norm_(
                [p for p in network.parameters() if not model.embedding.sparse], 0.5
            )
            stepper.step()
        assert_same(masters(opt), masters(reference))
        ours.load_state_dict(getattr(alone, "_orig_mod", alone).state_dict())  # the same roundings


@pytest.mark.parametrize("wrap_first", [True, False])
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("finds_unused", [True, False])
def test_gradients_are_reduced_in_fp32(dtype, fuse, wrap_first, finds_unused):
    model = Model(unused=finds_unused, tied=True).to(dtype)
    if dtype is FP16:  # halving a loss is not exact for gradients that fp16 holds as subnormals
        model.register_forward_hook(lambda _, __, loss: 1024 * loss)
    compare(model, fuse, wrap_first, find_unused_parameters=finds_unused)


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"reentrant": False}, {}),
        ({"reentrant": True}, {}),
        ({}, {"gradient_as_bucket_view": True}),
        ({}, {"static_graph": True}),
        ({}, {"bucket_cap_mb": 1e-4}),
        ({}, {"prepare": lambda ddp: ddp.register_comm_hook(None, allreduce_hook)}),
        ({"tied": True}, {"compiles": True}),
    ],
)
def test_with(dtype, model, options):
    compare(Model(**model).to(dtype), **options)


def test_mixed_dtypes_and_sparse_fp32():
    model = Model().bfloat16()
    model.body[3].float()
    compare(model)
    compare(Model(sparse=True))


@pytest.mark.parametrize("sharded", [True, False])
def test_compact_state(sharded):
    ours, alone = (fused(Model().bfloat16()) for _ in range(2))
    formats, ddp = {"master_dtype": "int16", "state_dtype": "int8"}, DistributedDataParallel(ours)
    opt = cat.AdamW(
        ours.parameters(), **formats, comm=ca.dist.TorchCommunicator() if sharded else None
    )
    reference = cat.AdamW(alone.parameters(), **formats)
    for step in range(3):
        backward(ddp, step)
        backward(alone, step, ranks=2)
        opt.step()
        reference.step()
    assert_same(masters(opt), masters(reference), 1e-4)


def test_the_reduction_starts_during_backward():
    model, order = fused(Model().bfloat16()), []
    _opt, ddp = cat.SGD(model.parameters()), DistributedDataParallel(model, bucket_cap_mb=1e-4)
    ddp.register_comm_hook(
        None, lambda _, bucket: order.append("sent") or allreduce_hook(_, bucket)
    )
    model.embedding.weight.register_hook(lambda _: order.append("last gradient"))
    for step in range(2):
        order.clear()
        ddp(step).backward()
    assert order.index("sent") < order.index("last gradient")


def test_fused_layers_with_torchs_optimizer_and_a_pickled_wrapper():
    ddp = DistributedDataParallel(fused(Model().bfloat16()))
    backward(ddp, 0)
    copy, alone = pickle.loads(pickle.dumps(ddp)), fused(Model().bfloat16())
    _opt = cat.SGD(alone.parameters())
    backward(copy, 0)
    backward(alone, 0, ranks=2)
    assert_same(grads(ddp), grads(alone))
    assert_same(grads(copy), grads(alone))


@pytest.mark.parametrize("finds_unused", [True, False])
def test_comm_shards_the_state_and_does_not_reduce_again(finds_unused):
    comm = ca.dist.TorchCommunicator()
    with mock.patch.object(comm, "reduce_scatter", side_effect=AssertionError):
        model = Model(unused=finds_unused).bfloat16()
        compare(model, common={"comm": comm}, find_unused_parameters=finds_unused)


@pytest.mark.parametrize("case", ["no_sync", "no backward", "a parameter outside"])
def test_comm_reduces_what_ddp_has_not(case):
    ours, alone = fused(Model()), fused(Model())
    opt = cat.SGD(ours.parameters(), lr=0.1, comm=ca.dist.TorchCommunicator())
    reference = cat.SGD(alone.parameters(), lr=0.1)
    if case != "a parameter outside":
        ddp = DistributedDataParallel(ours)
        backward(ddp, 0, syncing=lambda _: ddp.no_sync())
        if case == "no backward":
            ddp(0)
    else:
        ours.body = DistributedDataParallel(ours.body)
        backward(ours, 0)
    backward(alone, 0, ranks=2)
    opt.step()
    reference.step()
    assert_same(masters(opt), masters(reference))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("clippers", [(0, 1), (1,)])
def test_comm_alone_refuses_a_clipped_gradient_of_one_rank(fuse, clippers):
    model = fused(Model()) if fuse else Model()
    opt = cat.SGD(model.parameters(), comm=ca.dist.TorchCommunicator())
    backward(model, 0)
    if dist.get_rank() in clippers:
        nn.utils.clip_grad_norm_(model.head.weight, 0.1)
    with pytest.raises(RuntimeError, match=r"edited in place.*max_grad_norm.*grad_multiplier"):
        opt.step()
    opt.zero_grad(set_to_none=False)
    model.body(torch.ones(6)).sum().backward()
    opt.step()
    assert opt.step_count == 1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"sparse": True}, {}, "sparse gradients: make the embeddings dense"),
        ({}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}, "turn one of them"),
    ],
)
def test_what_cannot_be_reduced_in_fp32_is_refused(model, options, message):
    ddp = DistributedDataParallel(fused(Model(**model).bfloat16()), **options)
    with pytest.raises(RuntimeError, match=message):
        ddp(0)


@pytest.mark.parametrize("reentrant", [None, True])
def test_deferral_is_refused(reentrant):
    ours = Model(reentrant=reentrant)
    fused(ours.body)
    ddp, store = DistributedDataParallel(ours), ca.WeightGradStore()
    with pytest.raises(RuntimeError, match="would miss deferred"), cat.deferred(store):
        ddp(0).backward()


def test_comm_defers_and_refuses_what_it_cannot_follow():
    ours, alone, store = fused(Model().bfloat16()), fused(Model().bfloat16()), ca.WeightGradStore()
    opt = cat.SGD(ours.parameters(), lr=0.1, comm=ca.dist.TorchCommunicator())
    reference = cat.SGD(alone.parameters(), lr=0.1)
    with cat.deferred(store):
        backward(ours, 0)
    store.drain()
    opt.step()
    backward(alone, 0, ranks=2)
    reference.step()
    assert_same(masters(opt), masters(reference))

    ours.float()
    with pytest.raises(RuntimeError, match="cannot follow with comm"):
        opt.step()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(ours(0) * (torch.inf if dist.get_rank() else 1)).backward()
    with pytest.raises(RuntimeError, match="GradScaler cannot be combined"):
        scaler.step(opt)


@pytest.mark.parametrize("saves", [{}, {"save_only_model": True}, {"save_strategy": "no"}])
def test_comm_is_refused_if_trainer_will_save_it_on_one_rank(saves, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")  # a move to "cpu:0" copies the weights

    class Tiny(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    options = {"max_steps": 2, "save_steps": 1, "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **options, **saves)
    trainer = transformers.Trainer(
        Tiny(2, 2),
        arguments,
        train_dataset=[{"x": torch.ones(2)}] * 32,
        optimizer_cls_and_kwargs=(cat.AdamW, {"comm": ca.dist.TorchCommunicator()}),
    )
    with nullcontext() if saves else pytest.raises(RuntimeError, match="the optimizer on one rank"):
        trainer.train()
    assert trainer.optimizer.optimizer.step_count == (2 if saves else 0)


def test_one_ranks_bad_parameter_stops_both():
    weight = torch.ones(2, dtype=torch.float64 if dist.get_rank() else FP32)
    with pytest.raises(TypeError, match="parameter 0 cannot be optimized"):
        cat.SGD([weight], comm=ca.dist.TorchCommunicator())


class Pair(nn.Module):
    """Each weight's gradient is 2 on rank 0, and 100 on rank 1."""

    def __init__(self, dtype=BF16):
        super().__init__()
        self.a, self.b = (fused(nn.Linear(1, 1, bias=False).to(dtype)) for _ in range(2))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, both=True):
        x = torch.full((1,), (2.0, 100.0)[dist.get_rank()], dtype=self.a.weight.dtype)
        return (self.a(x) + self.b(x) if both else self.a(x)).sum()


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize(("outside", "expected"), [((), -102), ((0, 1), -153), ((1,), None)])
def test_comm_reduces_a_pass_that_went_round_the_wrapper(outside, expected, views):
    ddp = DistributedDataParallel(model := Pair(), gradient_as_bucket_view=views)
    opt = cat.SGD(model.parameters(), lr=1, comm=ca.dist.TorchCommunicator())
    for _ in range(2):
        ddp().backward()
    if dist.get_rank() in outside:
        model().backward()
    with nullcontext() if expected else pytest.raises(RuntimeError, match="same collective calls"):
        opt.step()
    assert [p.item() for p in model.parameters()] == [expected or 0] * 2


def test_a_rank_that_has_joined_sends_zeros():
    ddp = DistributedDataParallel(model := Pair(), find_unused_parameters=True)
    opt, seen = cat.SGD(model.parameters()), []
    with ddp.join():
        for _ in range((3, 1)[dist.get_rank()]):
            ddp().backward()
            seen.append(model.a.weight.grad.item())
            opt.step()
    assert seen == [[51, 1, 1], [51]][dist.get_rank()]
    copy = deepcopy(ddp)
    copy().backward()
    assert copy.module.a.weight.grad == 51
    refusal = pytest.raises(RuntimeError, match="divide_by_initial_world_size=False")
    with refusal, ddp.join(divide_by_initial_world_size=False):
        ddp()


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_spent_gradient_is_not_sent_for_weights_that_one_rank_does_not_use(dtype):
    ddp = DistributedDataParallel(model := Pair(dtype), find_unused_parameters=True)
    optimizers = [cat.SGD(layer.parameters()) for layer in (model.a, model.b)]
    for _ in range(3):
        ddp(both=dist.get_rank() == 0).backward()
        assert model.b.weight.grad == 1
        for opt in optimizers:
            opt.step()


def test_a_window_outlasts_new_bucket_views():
    ddp = DistributedDataParallel(model := Pair(FP32), gradient_as_bucket_view=True)
    opt = cat.SGD(model.parameters(), lr=1, accumulation_steps=2)
    for _ in range(5):
        ddp().backward()
        opt.step()
    assert model.a.weight == -4 * 51
    loss = ddp()
    model.zero_grad()
    loss.backward()
    with pytest.raises(RuntimeError, match="cleared or replaced inside a window"):
        opt.step()


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_delayed_all_reduce(dtype):
    model = Pair(dtype)
    opt = cat.SGD(model.parameters())
    ddp = DistributedDataParallel(
        model,
        delay_all_reduce_named_params=[("b.weight", model.b.weight)],
        param_to_hook_all_reduce=model.a.weight,
    )
    for _ in range(3):
        ddp().backward()
        dist.barrier()  # DDP does not wait for it
        assert model.a.weight.grad == model.b.weight.grad == 51
        opt.step()
