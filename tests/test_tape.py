import weakref

import numpy as np
import pytest
import torch
from torch.nn import functional

import cuaccum as ca
from tests.support import (
    BF16,
    FLOATS,
    FP16,
    FP32,
    FP64,
    X,
    assert_close,
    assert_equal,
    golden,
    on,
    parameter,
    wide,
)


class TorchOps:
    """The tape's ops, by torch's autograd."""

    relu, tanh, add, reshape = map(staticmethod, (torch.relu, torch.tanh, torch.add, torch.reshape))
    gelu, embedding, mse = map(
        staticmethod, (functional.gelu, functional.embedding, functional.mse_loss)
    )

    def op(self, function, *inputs):
        return function(*inputs)[0]

    def linear(self, x, weight, bias=None, layout="in_out"):
        return functional.linear(x, weight.T if layout == "in_out" else weight, bias)

    def layer_norm(self, x, weight=None, bias=None):
        return functional.layer_norm(x, x.shape[-1:], weight, bias)

    def cross_entropy(self, logits, labels):
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


SHAPES = {
    "table": (11, 8),
    "position": (5, 8),
    "gain": (8,),
    "shift": (8,),
    "up": (8, 16),
    "up_bias": (16,),
    "down": (8, 16),
    "square": (8, 8),
    "target": (15, 8),
}


def multiply(a, b):
    return a * b, lambda dy: (dy * b, dy * a)


def model(ops, p, tokens, labels, extra):
    """Every op, with a tied weight, a layer used twice, a broadcast and a fork."""
    h = ops.add(ops.add(ops.embedding(tokens, p["table"]), p["position"]), extra)
    inner = ops.gelu(ops.linear(ops.layer_norm(h, p["gain"], p["shift"]), p["up"], p["up_bias"]))
    h = ops.add(h, ops.linear(inner, p["down"], layout="out_in"))
    h = ops.linear(ops.tanh(ops.linear(ops.layer_norm(h), p["square"])), p["square"])
    fit = ops.mse(ops.op(multiply, ops.reshape(ops.relu(h), (-1, 8)), p["target"]), p["target"])
    return ops.add(ops.cross_entropy(ops.linear(h, p["table"], layout="out_in"), labels), fit)


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_matches_torch_autograd(device, dtype, split):
    rng = np.random.default_rng(0)
    values = {name: (rng.normal(size=shape) / 2).astype(dtype) for name, shape in SHAPES.items()}
    (tokens, labels), extra = (
        rng.integers(11, size=(2, 3, 5)),
        rng.normal(size=(3, 1, 8)).astype(dtype),
    )
    leaves = {name: torch.tensor(v.astype(FP64), requires_grad=True) for name, v in values.items()}
    torch_extra = torch.tensor(extra.astype(FP64), requires_grad=True)
    expected = model(TorchOps(), leaves, torch.tensor(tokens), torch.tensor(labels), torch_extra)
    (8 * expected).backward()

    params = {name: ca.Parameter(device.array(np.asfortranarray(v))) for name, v in values.items()}
    tape, store = ca.Tape(), ca.WeightGradStore() if split else None
    watched = tape.watch(device.array(extra))
    loss = model(tape, params, device.array(tokens), on(device, labels, "uint8"), watched)
    tape.backward(loss, scale=on(device, 8), store=store)
    if split:
        assert params["up"].main_grad is None
        assert watched.grad is not None
        store.drain()

    tolerance = {BF16: 2**-5, FP16: 2**-8, FP32: 2**-18}[dtype]  # a few roundings of activations
    assert (loss.data.shape, loss.data.dtype, watched.grad.dtype) == ((), FP32, dtype)
    assert_close(device, loss.data, expected.item(), rtol=tolerance)
    pairs = [(watched.grad, torch_extra), *((params[n].main_grad, leaves[n]) for n in SHAPES)]
    for got, leaf in pairs:
        assert_close(device, got, leaf.grad.numpy(), 0, tolerance * leaf.grad.abs().max().item())


def test_trains_like_torch(device):
    data, about = golden("mlp_torch_adamw")
    h = about["hyper"]
    w1, b1, w2, b2 = params = [parameter(device, data[f"param.{i}"]) for i in range(4)]
    groups = [{"params": [w1, w2]}, {"params": [b1, b2], "weight_decay": 0}]
    opt = ca.AdamW(
        groups,
        h["lr"],
        betas=(h["beta1"], h["beta2"]),
        eps=h["eps"],
        weight_decay=h["weight_decay"],
    )
    for step in range(10):
        for micro in range(4):
            tape = ca.Tape()
            hidden = tape.gelu(
                tape.linear(device.array(data["x"][step, micro]), w1, b1, layout="out_in")
            )
            logits = tape.linear(hidden, w2, b2, layout="out_in")
            loss = tape.cross_entropy(logits, device.array(data["label"][step, micro]))
            tape.backward(loss, scale=1 / 4)
            assert_close(device, loss.data, data["loss"][step, micro])
        for i, p in enumerate(params if step == 0 else []):
            assert_close(device, p.main_grad, data[f"grad.0.{i}"])
        opt.step()
    for i, p in enumerate(params):
        assert_close(device, p.data, data[f"expect.9.{i}"])


def test_gelu_is_exact_over_its_whole_range(device):
    x = np.r_[np.linspace(-8, 8, 4001), -1e4, 1e4, np.nan].astype(FP32)
    expected = functional.gelu(torch.tensor(x).double()).numpy()
    assert_close(device, ca.Tape().gelu(device.array(x)).data, expected, rtol=1e-6, atol=2e-6)


def test_a_layer_used_twice(device):
    tape, w = ca.Tape(), parameter(device, [[2]])
    tape.backward(tape.linear(tape.linear(on(device, [1]), w), w), grad=on(device, [1]))
    assert_equal(device, w.main_grad, [[4]])


def test_two_tapes_make_a_pipeline(device):
    first, second = parameter(device, X, BF16), parameter(device, X.T, BF16)
    x, target = on(device, np.eye(2)), on(device, np.zeros((2, 2)))
    tape = ca.Tape()
    tape.backward(tape.mse(tape.linear(tape.linear(x, first), second), target))
    expected = [2 * wide(device, p.main_grad) for p in (first, second)]

    early, late = ca.Tape(), ca.Tape()
    sent = early.linear(x, first)
    assert sent.data.dtype == BF16
    received = late.watch(sent.data)
    late.backward(late.mse(late.linear(received, second), target))
    early.backward(sent, grad=received.grad)
    assert_equal(device, first.main_grad, expected[0])
    assert_equal(device, second.main_grad, expected[1])


def test_an_embedding_sums_repeats_in_fp32(device):
    table, indexes = parameter(device, np.zeros((20, 40)), BF16), np.arange(1000) % 3 * 9
    for passes in 1, 2:
        tape = ca.Tape()
        tape.backward(
            tape.embedding(device.array(indexes), table), grad=on(device, np.ones((1000, 40)))
        )
        counts = np.bincount(indexes, minlength=20)
        assert_equal(device, table.main_grad, passes * counts[:, None] * np.ones(40))


def test_a_watched_gradient_is_its_own_array(device):
    tape, seed = ca.Tape(), on(device, [1, 2])
    a, b = tape.watch(on(device, [0, 0])), tape.watch(on(device, [0, 0]))
    tape.backward(tape.add(a, b), grad=seed)
    a.grad[...] = 0
    assert_equal(device, b.grad, [1, 2])
    assert_equal(device, seed, [1, 2])


def test_frozen_parameters_get_nothing(device):
    table, w = (parameter(device, X, requires_grad=False) for _ in range(2))
    tape, bias = ca.Tape(), parameter(device, [0, 0])
    y = tape.linear(tape.embedding(on(device, [0, 1], "int32"), table), w, bias)
    tape.backward(y, grad=on(device, np.ones((2, 2))))
    assert (table.main_grad, w.main_grad) == (None, None)
    assert_equal(device, bias.main_grad, [2, 2])


def test_backward_runs_once_and_frees_the_activations(device):
    tape, w, saved = ca.Tape(), parameter(device, X), []

    def square(x):
        saved.append(weakref.ref(x))
        return x * x, lambda dy: 2 * x * dy

    hidden = tape.op(square, tape.linear(on(device, X), w))
    loss = tape.mse(tape.linear(hidden, w), on(device, X))
    del hidden
    assert saved[0]() is not None
    tape.backward(loss)
    assert saved[0]() is None
    for again in lambda: tape.backward(loss), lambda: tape.relu(loss):
        with pytest.raises(RuntimeError, match="has run backward already"):
            again()


def test_backward_refuses_weights_that_a_step_has_changed(device):
    tape, w = ca.Tape(), parameter(device, X)
    opt = ca.SGD([w], accumulation_steps=2)
    loss = tape.mse(tape.linear(tape.watch(on(device, X)), w), on(device, X))
    w.accumulate(on(device, X))
    opt.step()
    opt.step()
    with pytest.raises(RuntimeError, match="has been through a step since"):
        tape.backward(loss)
    assert w.main_grad is None


def test_a_deep_tape_needs_no_recursion():
    tape = ca.Tape()
    h = x = tape.watch(np.ones(1, FP32))
    for _ in range(3000):
        h = tape.add(h, x)
    tape.backward(h, grad=np.ones(1, FP32))
    assert x.grad.tolist() == [3001]


def test_bad_input(device):
    tape, w, x = ca.Tape(), parameter(device, np.ones((2, 3))), on(device, X)
    y = tape.linear(x, w)
    for call, error, message in [
        (lambda: tape.linear(y, w), ValueError, r"x has shape \(2, 3\)"),
        (lambda: tape.linear(x, x), TypeError, "weight must be a Parameter"),
        (lambda: tape.linear(x, w, parameter(device, [0])), ValueError, "bias has shape"),
        (lambda: tape.linear(x, w, layout="oi"), ValueError, "layout must be"),
        (lambda: tape.embedding(on(device, [0, 2], "int64"), w), ValueError, r"holds 2.*\[0, 2\)"),
        (lambda: tape.embedding(on(device, [-1], "int8"), w), ValueError, "indexes holds -1"),
        (lambda: tape.embedding(x, w), TypeError, "indexes has dtype float32"),
        (lambda: tape.cross_entropy(y, on(device, [0, 3], "int64")), ValueError, "labels holds 3"),
        (lambda: tape.cross_entropy(y, on(device, [0, -100], "int64")), ValueError, "holds -100"),
        (lambda: tape.cross_entropy(y, on(device, [0], "int64")), ValueError, "labels has shape"),
        (lambda: tape.layer_norm(x, parameter(device, [1])), ValueError, "weight has shape"),
        (lambda: tape.mse(y, x), ValueError, "target has shape"),
        (lambda: tape.add(y, x), ValueError, "do not broadcast"),
        (lambda: tape.reshape(y, (4,)), ValueError, "reshape"),
        (lambda: ca.Tape().relu(y), ValueError, "from another tape"),
        (lambda: tape.backward(y), ValueError, "give a 0-d loss"),
        (lambda: tape.backward(y, grad=x), ValueError, "grad has shape"),
        (lambda: tape.backward(x), TypeError, "output must be the result of an op"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert w.main_grad is None
    tape.backward(y, grad=on(device, np.ones((2, 3))))
    assert_equal(device, w.main_grad, [[4] * 3, [6] * 3])


def test_a_loss_converts_to_a_float_and_describes_itself(device):
    loss = ca.Tape().mse(on(device, [1, 3]), on(device, [0, 0]))
    assert float(loss) == 5
    assert repr(loss) == "Variable(shape=(), float32)"


def test_an_op_may_work_in_place_and_reuse_its_buffers(device):
    w, x = parameter(device, [1, 2]), on(device, [3, 4])
    result, grad = on(device, [0, 0]), on(device, [0, 0])

    def double(a):
        def route(dy):
            dy *= 2
            grad[...] = dy
            return grad

        a *= 2
        result[...] = a
        return result, route

    tape = ca.Tape()
    watched = tape.watch(x)
    twice, four_times = tape.op(double, w), tape.op(double, tape.op(double, watched))
    total = tape.add(twice, four_times)  # both branches get the same dy
    tape.backward(total, grad=on(device, [1, 1]))
    grad.fill(0)
    assert_equal(device, total.data, [14, 20])
    assert_equal(device, w.data, [1, 2])
    assert_equal(device, w.main_grad, [2, 2])
    assert_equal(device, watched.grad, [4, 4])


def test_an_op_takes_masks_and_may_give_no_gradient(device):
    def masked(x, mask, ignored):
        return x.astype(FP64) * mask, lambda dy: [dy * mask, None, None]

    tape, w, ignored = ca.Tape(), parameter(device, [1, 2], BF16), parameter(device, [0])
    y = tape.op(masked, w, on(device, [1, 0], bool), ignored)
    tape.backward(y, grad=on(device, [1 + 2**-20, 1]))
    assert (y.data.dtype, ignored.main_grad) == (FP32, None)
    assert_equal(device, w.main_grad, [1 + 2**-20, 0])


def test_a_wrong_op_is_named(device):
    w, x = parameter(device, X), on(device, X)
    for route, error, message in [
        (lambda dy: dy, ValueError, "wrong must give .* each of its 2 inputs, but gave 1"),
        (lambda dy: (dy, dy, None), ValueError, "but gave 3"),
        (lambda dy: (dy, dy[0]), ValueError, r"input 1 of wrong has shape \(2,\), but .*\(2, 2\)"),
        (lambda dy: (dy, 1.0), TypeError, "gradient for input 1 of wrong must be a NumPy"),
        (lambda dy: (dy, dy > 0), TypeError, "gradient for input 1 of wrong has dtype bool"),
    ]:

        def wrong(a, b, route=route):
            return a, route

        tape = ca.Tape()
        with pytest.raises(error, match=message):
            tape.backward(tape.op(wrong, w, x), grad=x)
        assert w.main_grad is None

    for arguments, message in [
        ((x, x), "function must be callable"),
        ((multiply,), "multiply needs at least one input"),
        ((multiply, x, 2.0), "input 1 of multiply must be a NumPy"),
        ((lambda a: a, x), "must return its result and a function"),
        ((lambda a: (a > 0, print), x), "the result of <lambda> has dtype bool"),
    ]:
        with pytest.raises(TypeError, match=message):
            ca.Tape().op(*arguments)


def test_an_op_cannot_leave_its_device(gpu):
    with pytest.raises(ValueError, match="result of <lambda> is on cpu, but the tape is on cuda"):
        ca.Tape().op(lambda a: (X, print), on(gpu, X))
