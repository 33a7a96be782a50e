"""CUDA graphs, which freeze by-value arguments and addresses."""

import numpy as np
import pytest

import cuaccum as ca
from tests.support import BF16, DY, FP16, G, Prescaled, X, assert_equal, on, parameter


@pytest.fixture
def stream(gpu):
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        yield stream


def capture(stream, work):
    stream.synchronize()
    stream.begin_capture()
    try:
        result = work()
    finally:
        graph = stream.end_capture()
    return graph, result


def test_each_replay_adds(gpu, stream):
    x, dy = on(gpu, X, BF16), on(gpu, DY, BF16)
    dweight, _ = ca.linear_grad_add(x, dy)
    dweight.fill(0)
    graph, _ = capture(stream, lambda: ca.linear_grad_add(x, dy, dweight))
    for _ in range(3):
        graph.launch()
    assert_equal(gpu, dweight, 3 * G)


def trainer(gpu, rule, use_tape):
    rng = np.random.default_rng(0)
    weight, bias, unused = (parameter(gpu, rng.normal(size=s), FP16) for s in ((8, 16), 16, 4))
    scaler = Prescaled(8, growth_interval=2)
    opt = rule([weight, bias, unused], lr=0.1, max_grad_norm=1, scaler=scaler)
    x, dy = on(gpu, np.ones((2, 4, 8)), FP16), on(gpu, np.ones((2, 4, 16)), FP16)
    labels, multiplier = on(gpu, [0, 3, 15, 3], "int64"), on(gpu, 0.5, BF16)

    def window():
        store = ca.WeightGradStore()
        for i in 0, 1:
            if use_tape:
                tape = ca.Tape()
                loss = tape.cross_entropy(tape.gelu(tape.linear(x[i], weight, bias)), labels)
                tape.backward(loss, scale=scaler.scale)
            else:
                ca.linear_grad_add(x[i], dy[i], weight, bias)
                bias.accumulate(dy[i, 0])
                store.put(x[i], dy[i], weight, bias, copy=True)
                store.flush()
        store.drain()
        return opt.step(multiplier)

    return opt, x, window


@pytest.mark.parametrize(
    ("rule", "use_tape"), [(ca.Lamb, False), (ca.AdamW, False), (ca.Lamb, True)]
)
def test_a_window_replays_through_a_skip_and_a_change_of_rate(gpu, stream, rule, use_tape):
    batches = np.random.default_rng(1).normal(size=(5, 2, 4, 8))
    batches[2, 0, 0, 0] = np.inf
    histories = []
    for captured in False, True:
        opt, x, window = trainer(gpu, rule, use_tape)
        window()
        if captured:
            graph, result = capture(stream, window)
        history = []
        for step, batch in enumerate(batches):
            x[...] = on(gpu, batch, FP16)
            opt.lr = 0.1 / (1 + step)
            if captured:
                graph.launch()
            else:
                result = window()
            masters = [gpu.host(opt.master(p)).tobytes() for p in opt.param_groups[0]["params"]]
            history.append((repr(result), opt.step_count, float(opt.scaler.scale), masters))
        histories.append(history)
    assert [entry[1] for entry in histories[1]] == [2, 3, 3, 4, 5]
    assert histories[0] == histories[1]


def test_a_graph_keeps_its_own_set_of_used_parameters(gpu, stream):
    a, b, one = parameter(gpu, [0]), parameter(gpu, [0]), on(gpu, [1])
    opt = ca.SGD([a, b], lr=1)

    def window(p):
        p.accumulate(one)
        return opt.step()

    window(a)
    graph, _ = capture(stream, lambda: window(a))
    window(b)
    graph.launch()
    assert_equal(gpu, a.data, [-2])
    assert_equal(gpu, b.data, [-1])


def test_what_a_graph_cannot_hold_is_refused(gpu, stream):
    p, one = parameter(gpu, [0]), on(gpu, [1])
    opt = ca.SGD([p], lr=1)
    p.accumulate(one)
    earlier = opt.step()

    def refused():
        opt.param_groups[0]["lr"] = 2
        with pytest.raises(RuntimeError, match="set the rates, before the capture"):
            opt.step()
        with pytest.raises(RuntimeError, match="cannot be read while"):
            _ = earlier.updated

    capture(stream, refused)
