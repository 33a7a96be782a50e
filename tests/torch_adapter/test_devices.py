"""Devices, streams and graphs. Each test also runs on the CPU, whose streams do nothing."""

from functools import partial

import pytest
import torch
from torch import nn

import cuaccum as ca
import cuaccum.torch as cat
from cuaccum import arrays

from .support import (
    BF16,
    DB,
    DY,
    FP16,
    FP32,
    MOMENTUM,
    G,
    X,
    assert_same_weights,
    batch,
    fused,
    mlp,
    train,
    with_sgd,
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def place(request):
    """With several GPUs, one that is not current."""
    if request.param == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("this torch was built without CUDA")
    return torch.device("cuda", torch.cuda.device_count() - 1)


class Streams:
    def __init__(self, place):
        self.place, self.module = place, torch.get_device_module(place)

    def side(self):
        """A context with a new stream, which does not wait for the default one."""
        self.finish()
        return self.module.stream(self.module.Stream(self.place if self.is_gpu else -1))

    @property
    def is_gpu(self):
        return self.place.type == "cuda"

    def stall(self):
        """Hold up the current stream, so that work on any other would overtake it."""
        if self.is_gpu:
            torch.cuda._sleep(300_000_000)

    def finish(self):
        self.module.synchronize(self.place)

    def capture(self, work):
        """Run `work` once, then return a function that repeats it: on a GPU, as a graph."""
        with self.side():
            work()
            if not self.is_gpu:
                return work
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            with torch.cuda.graph(graph, stream=stream):
                work()
        return graph.replay


@pytest.fixture
def streams(place):
    return Streams(place)


def zeroed_layer(place):
    """With SGD at rate 1, and every kernel compiled: a compilation would outlast a stall."""
    layer = fused(nn.Linear(2, 2, dtype=BF16, device=place))
    nn.init.zeros_(layer.weight)
    opt = cat.SGD(layer.parameters(), lr=1.0)
    layer(X.to(place, BF16)).backward(0 * DY.to(place, BF16))
    opt.step()
    return layer, opt


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_a_view_shares_a_strided_tensor_and_keeps_it_alive(place, dtype):
    tensor = torch.arange(24, device=place).to(dtype).view(4, 6)[1:, 1::2].t()
    view, expected = arrays.view("tensor", tensor), tensor.tolist()
    assert view.device == (arrays.CPU if place.index is None else place.index)
    assert arrays.address(view.array) == tensor.data_ptr()
    assert f"torch.{view.array.dtype.name}" == str(dtype)
    del tensor
    _reused = [torch.zeros(24, dtype=dtype, device=place) for _ in range(8)]
    assert view.array.tolist() == expected


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("rows", [0, 2])
def test_stateless_calls_write_in_place(place, dtype, rows):
    x, dy = X[:rows].to(place, dtype), DY[:rows].to(place, dtype)
    dweight = torch.ones(2, 2, device=place)
    returned, dbias = ca.linear_grad_add(x, dy, dweight, has_bias=True, layout="out_in")
    assert returned is dweight
    assert torch.equal(dweight.cpu(), 1 + G * bool(rows))
    assert torch.equal(torch.from_dlpack(dbias), (DB * bool(rows)).to(place))


@pytest.mark.parametrize("moved_late", [False, True])
def test_training_matches_torch(place, moved_late):
    pairs = with_sgd(mlp() if moved_late else mlp().to(place))
    (ours, opt), (theirs, reference) = pairs
    theirs.to(place)
    train(ours, opt, range(2))
    train(ours.to(place), opt, range(2, 4))
    train(theirs, reference, range(4))
    assert opt.master(ours[0].weight).device == place
    assert_same_weights(ours, theirs, 1e-5)


class Routed(nn.Module):
    """Small whole numbers throughout, so that every route gives the same sums."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(16, 8), nn.Linear(8, 16, bias=False)
        self.head.weight, self.experts = self.table.weight, nn.Parameter(torch.empty(2, 8, 8))
        for seed, p in enumerate(self.parameters()):
            p.data = batch(seed, FP32, p.shape).sign()

    def forward(self, tokens):
        return self.head(cat.fused_grouped_linear(self.table(tokens), self.experts, [1, 3])).sum()


@pytest.mark.parametrize("compiled", [False, True])
def test_embeddings_experts_and_compact_state(place, compiled):
    tokens, plain, model = torch.tensor([3, 5, 3, 0]), Routed(), fused(Routed().to(place, BF16))
    opt = cat.AdamW(model.parameters(), master_dtype="int16", state_dtype="int8")
    reference = torch.optim.AdamW(plain.parameters())
    (torch.compile(model, backend="aot_eager") if compiled else model)(tokens.to(place)).backward()
    table = plain.table(tokens)
    plain.head(
        torch.cat([table[:1] @ plain.experts[0].T, table[1:] @ plain.experts[1].T])
    ).sum().backward()
    opt.step()
    reference.step()
    for p, q in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(p.grad.cpu(), q.grad)
        torch.testing.assert_close(opt.master(p).cpu(), q.detach())


def test_state_made_on_the_device_resumes_on_the_cpu(place):
    first, second = fused(mlp(BF16).to(place)), fused(mlp(BF16))
    opt, resumed = (cat.SGD(model.parameters(), **MOMENTUM) for model in (first, second))
    train(first, opt, range(2))
    second.load_state_dict(first.state_dict())
    resumed.load_state_dict(opt.state_dict())
    assert torch.equal(resumed.master(second[0].weight), opt.master(first[0].weight).cpu())


def test_work_runs_on_the_current_stream(place, streams):
    layer, opt = zeroed_layer(place)
    values, dy = X.to(place, BF16), DY.to(place, BF16)
    x, dweight = torch.zeros_like(values), torch.zeros(2, 2, device=place)
    with streams.side():
        streams.stall()
        x.copy_(values)
        ca.linear_grad_add(x, dy, dweight, layout="out_in")
        layer(x).backward(dy)
        grad = layer.weight.grad.clone()
        opt.step()
        results = dweight.clone(), grad, -layer.weight.float(), -opt.master(layer.weight)
    streams.finish()
    assert [result.tolist() for result in results] == [G.tolist()] * 4


def test_inputs_outlive_a_pop_on_another_stream_and_the_step_waits(place, streams):
    layer, opt = zeroed_layer(place)
    store = ca.WeightGradStore()
    with cat.deferred(store):
        layer(X.to(place, BF16)).backward(DY.to(place, BF16))
    store.flush()
    assert layer.weight.grad is None
    with streams.side():
        streams.stall()
        store.pop()
    _reused = [torch.full((2, 2), torch.nan, dtype=BF16, device=place) for _ in range(16)]
    opt.step()
    assert torch.equal(layer.weight.float().cpu(), -G)


def test_a_captured_window_replays_through_a_skip_and_a_change_of_rate(place, streams):
    def window(model, opt, x):
        for micro_batch in x:
            (model(micro_batch).float().square().mean() * opt.loss_scale).backward()
        opt.step(grad_multiplier=0.5)

    masters = []
    for captured in False, True:
        model, x = fused(mlp(BF16).to(place)), batch(9, BF16).to(place)
        opt = cat.AdamW(model.parameters(), max_grad_norm=1.0, scaler=ca.LossScaler(4.0))
        run = partial(window, model, opt, x)
        if captured:
            run = streams.capture(run)
        else:
            run()
        for seed in range(4):
            x.copy_(batch(seed, BF16) * (torch.inf if seed == 1 else 1))
            opt.lr = 0.1 / (1 + seed)
            run()
        assert (opt.step_count, opt.loss_scale.item()) == (4, 2)
        masters.append([opt.master(p).tolist() for p in model.parameters()])
    assert masters[0] == masters[1]


@pytest.mark.cuda
@pytest.mark.parametrize("place", ["cuda"], indirect=True)
def test_a_mix_of_devices_is_refused(place):
    with pytest.raises(ValueError, match="move them to one device"):
        ca.linear_grad_add(X.to(place), DY)
    with pytest.raises(ValueError, match="move them to one device"):
        cat.SGD([torch.ones(1), torch.ones(1, device=place)])
