"""Fused layers under the rest of autograd: each result is unfused torch's."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import cuaccum.torch as cat

from .support import (
    BF16,
    DB,
    DY,
    FP16,
    FP32,
    G,
    X,
    assert_close,
    assert_same_grads,
    assert_same_weights,
    batch,
    fused,
    loss_of,
    mlp,
    train,
    twins,
)


@pytest.fixture(params=["fused", "fused and adopted"])
def models(request):
    ours, theirs = twins(mlp())
    if "adopted" in request.param:
        ours.optimizer = cat.SGD(ours.parameters())  # alive for as long as the model
    return ours, theirs


def assert_same_results(models, compute):
    for ours, theirs in zip(*map(compute, models), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(models, reentrant, products):
    for model in models:
        for seed in range(2):
            x = batch(seed).requires_grad_()
            checkpoint(model, x, use_reentrant=reentrant).square().mean().backward()
    assert_same_grads(*models)
    assert len(products) == 4


def test_saved_tensor_hooks(models, products):
    for model in models:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            loss_of(model).backward()
    assert_same_grads(*models)
    assert len(products) == 2


def test_grad_of_parameters_leaves_the_sums_alone(models):
    for model in models:
        loss_of(model, 1).backward()
    assert_same_results(models, lambda m: torch.autograd.grad(loss_of(m), list(m.parameters())))
    assert_same_results(models, lambda m: torch.autograd.grad(loss_of(m), [m[3].bias]))
    assert_same_grads(*models)


def test_grad_of_the_input_writes_no_sum(models):
    x = batch().requires_grad_()
    assert_same_results(models, lambda model: torch.autograd.grad(model(x).square().sum(), x))
    assert all(p.grad is None for p in models[0].parameters())


@pytest.mark.parametrize("name", ["0.weight", "3.bias", "1.weight"])
def test_backward_with_inputs(models, name):
    for model in models:
        loss_of(model).backward(inputs=[model.get_parameter(name)])
    assert_same_grads(*models)


@pytest.mark.parametrize("autocast", [False, True])
def test_gradient_penalty(models, autocast):
    for model in models:
        x = batch().requires_grad_()
        with torch.autocast("cpu", BF16, enabled=autocast):
            loss = model(x).float().square().mean()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + 100 * slope.square().sum()).backward()
    assert_same_grads(*models, 2**-6 if autocast else 2e-6)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_second_derivative_through_dot_grad(models):
    def second(model):
        loss_of(model, 1).backward()
        loss_of(model).backward(create_graph=True)
        size = sum(p.grad.square().sum() for p in model.parameters())
        return torch.autograd.grad(size, list(model.parameters()))

    assert_same_results(models, second)
    for model in models:
        loss_of(model, 2).backward()
    assert_same_grads(*models)


def test_retained_graph(models):
    for model in models:
        loss = loss_of(model)
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_grads(*models)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_function_transforms(models):
    def derivatives(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, batch()).square().mean()

        x = batch()[0]
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent
        return [
            *torch.func.grad(loss)(dict(model.named_parameters())).values(),
            torch.func.vmap(torch.func.jacrev(model))(x),
            torch.autograd.functional.jacobian(model, x, vectorize=True),
            tangent,
        ]

    assert_same_results(models, derivatives)
    assert all(p.grad is None for p in models[0].parameters())


def test_in_place_on_a_3d_output(models, products):
    for model in models:
        model(batch()).mul_(2).relu_().sum().backward()
    assert_same_grads(*models)
    assert len(products) == 2


@pytest.mark.parametrize(
    "head",
    [
        lambda y: y.sgn().sum() + y.sum(),
        lambda y: y.sgn().sum(),  # its gradient is a zero tensor with no memory
        lambda y: y.gather(0, torch.tensor([[1, 0, 1]]), sparse_grad=True).sum(),
    ],
)
def test_unusual_output_gradients(head):
    ours, theirs = twins(nn.Linear(6, 3, bias=False))
    for model in ours, theirs:
        head(model(batch()[0])).backward()
    assert_same_grads(ours, theirs)


def test_an_undefined_output_gradient_makes_no_sum():
    class Block(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(lambda ctx, dy: None)

    layer = fused(nn.Linear(2, 2))
    Block.apply(layer(X)).sum().backward()
    assert layer.weight.grad is layer.bias.grad is None


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_autocast_sums_the_rounded_operands_in_fp32(dtype, products):
    ours, theirs = twins(nn.Linear(6, 3))
    dy, results = batch(1, dtype, (2, 5, 3)), []
    for layer in ours, theirs:
        x = batch().requires_grad_()
        with torch.autocast("cpu", dtype):
            y = layer(x)
        y.backward(dy)
        results.append((y, x.grad))
    assert all(map(torch.equal, *results))
    assert_close(
        ours.weight.grad, dy.double().flatten(0, 1).t() @ x.to(dtype).double().flatten(0, 1)
    )
    assert len(products) == 1


def test_a_weight_used_outside_its_layer_under_autocast():
    layer = fused(nn.Linear(2, 2))
    with torch.autocast("cpu", BF16):
        y = layer(X) + nn.functional.linear(X, layer.weight, layer.bias)
    y.backward(DY.to(BF16))
    assert torch.equal(layer.weight.grad, 2 * G)
    assert torch.equal(layer.bias.grad, 2 * DB)


@pytest.mark.parametrize("name", ["0.weight", "3.bias"])
def test_a_tensor_hook_sees_and_changes_the_gradient(models, name):
    for model in models:
        model.get_parameter(name).register_hook(lambda grad: grad.clamp(min=0))
        loss_of(model).backward()
    assert_same_grads(*models)


def test_a_post_accumulate_hook_sees_the_sum(models):
    def seen_by_hooks(model):
        seen = []
        for p in model[0].weight, model[1].weight:
            p.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        for seed in range(2):
            loss_of(model, seed).backward()
        assert len(seen) == 4
        return seen

    assert_same_results(models, seen_by_hooks)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_graph_from_before_the_step_is_refused(fuse):
    model = fused(mlp()) if fuse else mlp()
    opt = cat.SGD(model[3].parameters())
    stale = loss_of(model)
    loss_of(model).backward()
    opt.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_an_input_changed_before_backward_is_refused():
    layer, x = fused(nn.Linear(2, 2)), X.clone()
    y = layer(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(DY)


def test_a_graph_that_saved_the_sum_notices_a_later_product():
    layer = fused(nn.Linear(2, 2))
    layer(X).backward(DY)
    product = (torch.ones(2, 2, requires_grad=True) * layer.weight.grad).sum()
    layer(X).backward(DY)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_compile_makes_one_graph_and_still_sums_in_fp32():
    ours, theirs = twins(mlp())
    opt = cat.SGD(ours.parameters(), lr=0.1)
    opt.step = torch.compile(opt.step, backend="eager")
    train(torch.compile(ours, backend="aot_eager", fullgraph=True), opt, range(3))
    train(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1), range(3))
    assert_same_weights(ours, theirs)

    layer = torch.compile(fused(nn.Linear(2, 2, dtype=BF16)), backend="aot_eager", fullgraph=True)
    for factor in 1, 2**-12:
        layer(X.to(BF16)).backward(factor * DY.to(BF16))
    assert layer.weight.grad.dtype == FP32
    assert torch.equal(layer.weight.grad, (1 + 2**-12) * G)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
def test_traced_graphs_hold_plain_torch():
    ours, theirs = twins(mlp())
    graphs = [torch.fx.symbolic_trace(ours)]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        graphs.append(torch.jit.trace(ours, batch()))
        assert "PythonOp" not in str(graphs[-1].inlined_graph)
    for graph in graphs:
        assert torch.equal(graph(batch(1)), theirs(batch(1)))
