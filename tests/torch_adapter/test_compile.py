"""What is particular to fused layers under `torch.compile`. test_kinds.py has the rest."""

import gc
import shutil
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import cuaccum.torch as cat

from .layers import Mixed, largest_allocation, loss_of
from .support import BF16, FP32, assert_same_grads, batch, fused, mlp, twins

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")
backends = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=needs_compiler)]
)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


class Tied(nn.Module):
    """No arithmetic but the layers', which a compiler could round in another way."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.middle = nn.Embedding(300, 64), nn.Linear(64, 64)
        self.stack = nn.Parameter(torch.randn(3, 64, 64) / 8)
        self.head = nn.Linear(64, 300, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens, counts):
        return self.head(
            cat.fused_grouped_linear(self.middle(self.table(tokens)), self.stack, counts)
        )


@backends
def test_sums_have_eagers_bits_and_there_is_no_dense_temporary(backend):
    eager = fused(Tied().to(BF16))
    ours = deepcopy(eager)
    ours.compile(backend=backend, fullgraph=True)

    def micro_batch(model, seed):
        y = model(torch.tensor([5, 9, 5, seed]), torch.tensor([seed, 0, 4 - seed]))
        y.backward(batch(seed, BF16, y.shape))

    for model in ours, eager:
        for seed in range(3):
            micro_batch(model, seed)
    assert all(p.grad.dtype is p.grad_dtype is FP32 for p in ours.parameters())
    assert_same_grads(ours, eager, 0)
    assert largest_allocation(lambda: micro_batch(ours, 3)) < ours.middle.weight.nbytes


@needs_compiler
def test_inductor_serves_autograd_grad_and_other_uses_of_a_weight():
    def run(model, loss):
        loss().backward()
        for p, grad in zip(
            model.parameters(), torch.autograd.grad(loss(), model.parameters()), strict=True
        ):
            p.grad += grad

    ours, theirs = Mixed(fuse=True), Mixed(fuse=False).double()
    tokens = torch.arange(10).view(2, 5)
    run(ours, torch.compile(lambda: ours(tokens).sum() + ours.own.sum(), fullgraph=True))
    run(theirs, lambda: theirs(tokens).sum() + theirs.own.sum())
    assert_same_grads(ours, theirs)


@pytest.mark.parametrize("checkpointed", [None, "outside", "inside", "both"])
def test_equal_blocks_share_one_graph(checkpointed, products):
    def block_of(layer, x):
        if checkpointed in ("inside", "both"):
            return checkpoint(layer, x, use_reentrant=False).tanh()
        return layer(x).tanh()

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block_of, backend=counter, fullgraph=True)
    models = twins(nn.ModuleList(nn.Linear(6, 6) for _ in range(4)))
    for model, block in zip(models, (compiled, block_of), strict=True):
        x = batch().requires_grad_()
        for layer in model:
            outside = checkpointed in ("outside", "both")
            x = checkpoint(block, layer, x, use_reentrant=False) if outside else block(layer, x)
        x.sum().backward()
    assert (counter.frame_count, len(products)) == (1, 4)
    assert_same_grads(*models)


def test_a_16_bit_weight_that_is_tied_across_graphs():
    ours, eager = (fused(Tied().to(BF16)) for _ in range(2))
    parts = [
        torch.compile(lambda x, f=f: f(x), backend="aot_eager") for f in (ours.table, ours.head)
    ]
    for table, head in parts, (eager.table, eager.head):
        for _ in range(2):
            head(table(torch.tensor([1, 5, 5]))).float().square().sum().backward()
    assert torch.equal(ours.head.weight.grad, eager.head.weight.grad)


def test_lengths_may_vary(products):
    ours, theirs = twins(mlp())
    counter = CompileCounterWithBackend("aot_eager")
    compiled, graphs = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True), set()
    for rows in 3, 7, 20:
        for model in compiled, theirs:
            model(batch(rows, shape=(rows, 6))).square().sum().backward()
        graphs.add(counter.frame_count)
    assert (len(graphs), len(products)) == (1, 6)
    assert_same_grads(ours, theirs)


def test_a_failed_pass_leaves_no_hooks():
    def fail(grad):
        raise ZeroDivisionError

    model = Mixed(fuse=True).to(BF16)
    model.compile(backend="aot_eager", fullgraph=True)
    model.own.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        loss_of(model).backward()
    gc.collect()
    assert list(model.own._backward_hooks.values()) == [fail]
    assert all(p.grad_dtype is FP32 for p in model.parameters())


def clamped(layer, x):
    with torch.no_grad():
        layer.weight.clamp_(-0.1, 0.1)
    return layer(x)


@pytest.mark.parametrize("mode", ["cudagraphs", "compiled autograd", "changed weight", "vmap"])
def test_modes_that_take_torchs_product(mode, products):
    ours, theirs = twins(nn.Linear(6, 3))
    run = {"changed weight": clamped, "vmap": lambda layer, x: torch.vmap(layer)(x)}.get(
        mode, lambda layer, x: layer(x)
    )
    with (
        torch._inductor.config.patch({"triton.cudagraphs": mode == "cudagraphs"}),
        torch._dynamo.config.patch(compiled_autograd=mode == "compiled autograd"),
    ):
        loss = torch.compile(run, backend="aot_eager", fullgraph=True)(ours, batch()).sum()
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    run(theirs, batch()).sum().backward()
    assert not products
    assert_same_grads(ours, theirs)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_holds_plain_torch(strict):
    ours, theirs = twins(nn.Sequential(nn.Embedding(5, 6), nn.Linear(6, 3)))
    exported = torch.export.export(ours, (tokens := torch.tensor([1, 4]),), strict=strict)
    assert "cuaccum" not in exported.graph_module.code
    assert torch.equal(exported.module()(tokens), theirs(tokens))


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: layer(x),
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        torch.compiler.nested_compile_region(lambda layer, x: layer(x)),
    ],
    ids=["plain", "checkpointed", "nested"],
)
def test_equal_calls_each_add_their_gradient(call):
    def loss(model, x, tokens):
        return sum(call(model[0], x) + call(model[1], tokens) for _ in range(3)).tanh().sum()

    ours, theirs = twins(nn.ModuleList([nn.Linear(6, 3), nn.Embedding(9, 3)]))
    inputs = batch(), torch.arange(5)
    torch.compile(loss, backend="aot_eager", fullgraph=True)(ours, *inputs).backward()
    loss(theirs, *inputs).backward()
    assert_same_grads(ours, theirs, 1e-5)


def test_compiled_autograd_drops_spent_gradients():
    ours, theirs = twins(nn.Linear(6, 3))
    opt = cat.SGD(ours.parameters(), lr=0.0)
    theirs(batch()).square().sum().backward()
    with torch._dynamo.config.patch(compiled_autograd=True):
        run = torch.compile(lambda x: ours(x).square().sum().backward(), backend="aot_eager")
        for _ in range(3):
            run(batch())
            assert_same_grads(ours, theirs)
            opt.step()
