"""A tape's gradients are those of its forward pass, and are added whole, or else it raises."""

import copy
import pickle
import signal
import threading
import tracemalloc
from contextlib import suppress
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch

import cuaccum as ca
from tests.cuda.test_graphs import capture
from tests.support import BF16, FP32, X, assert_equal, on, parameter
from tests.sweeps import at_point
from tests.test_tape import SHAPES, model


class Overwriting:
    """A tape that notes all its ops' inputs and results, to overwrite them."""

    def __init__(self, tape):
        self.tape, self.seen = tape, []

    def __getattr__(self, name):
        def call(*inputs, **options):
            self.seen += [*inputs, result := getattr(self.tape, name)(*inputs, **options)]
            return result

        return call

    def overwrite(self):
        for value in self.seen:
            array = value.data if isinstance(value, ca.Variable | ca.Parameter) else value
            if hasattr(array, "fill"):
                array.fill(7)


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_whatever_the_caller_can_reach_may_be_overwritten(device, dtype, split):
    def gradients(overwrite):
        rng, store = np.random.default_rng(0), ca.WeightGradStore()
        params = {n: parameter(device, rng.normal(size=s), dtype) for n, s in SHAPES.items()}
        tokens, labels = (device.array(rng.integers(11, size=(3, 5))) for _ in range(2))
        batch, tape = on(device, rng.normal(size=(3, 1, 8)), dtype), Overwriting(ca.Tape())
        watched, square = tape.watch(batch), params["square"]
        plain = tape.add(tape.linear(batch, square), tape.linear(params["gain"], square))
        loss = model(tape, params, tokens, labels, tape.add(watched, plain))
        seed, scale = on(device, 2), on(device, 4)
        if overwrite:
            tape.overwrite()
        tape.backward(loss, scale, store if split else None, grad=seed)
        if overwrite:
            seed.fill(7)
            tape.overwrite()
        store.drain()
        found = [watched.grad, *(p.main_grad for p in params.values())]
        return [device.host(grad).tobytes() for grad in found]

    assert gradients(overwrite=True) == gradients(overwrite=False)


@pytest.mark.parametrize("op", ["watch", "reshape"])
def test_a_result_does_not_follow_a_reused_buffer(device, op):
    tape, batch = ca.Tape(), on(device, X)
    y = tape.watch(batch) if op == "watch" else tape.reshape(batch, (2, 2))
    batch.fill(0)
    assert_equal(device, tape.relu(y).data, X)


@pytest.mark.parametrize("change", ["edit", "set_master", "load"])
def test_each_use_of_a_weight_has_its_values_at_the_call(device, change, tmp_path):
    w, tape = parameter(device, [[5]], BF16), ca.Tape()
    opt = ca.SGD([w], lr=1)
    ca.save(tmp_path, opt)
    w.data.fill(2)
    x = tape.watch(on(device, [1]))
    y = tape.linear(tape.linear(x, w), w)
    w.data.fill(3)
    y = tape.linear(y, w)
    {
        "edit": lambda: w.data.fill(5),
        "set_master": lambda: opt.set_master(w, on(device, [[5]])),
        "load": lambda: ca.load(tmp_path, opt),
    }[change]()
    tape.backward(y, grad=on(device, [1]))
    assert_equal(device, x.grad, [2 * 2 * 3])
    assert_equal(device, w.main_grad, [[2 * 3 + 2 * 3 + 2 * 2]])


@pytest.mark.parametrize(
    ("kind", "copy", "copies"),
    [("numpy", None, 1), ("numpy", False, 0), ("torch", None, 0), ("torch", True, 1)],
)
def test_a_weight_is_copied_once_at_most(kind, copy, copies):
    weight = np.eye(512, dtype=FP32)
    w = ca.Parameter(torch.tensor(weight) if kind == "torch" else weight)
    ca.Tape().linear(weight[0], w)  # compiles
    tape = ca.Tape(copy=copy)
    h = tape.watch(weight[0])
    tracemalloc.start()
    try:
        for _ in range(8):
            h = tape.linear(h, w)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert round(held / weight.nbytes) == copies


def test_keeping_values_makes_the_host_wait_for_nothing(sim):
    w, x = parameter(sim, X), on(sim, X)
    with sim.count() as counted:
        tape = ca.Tape()
        tape.backward(tape.mse(tape.linear(tape.linear(tape.watch(x), w), w), x))
    assert (bool(counted.launches), len(counted.host_waits)) == (True, 0)


@pytest.mark.parametrize("change", [torch.Tensor.zero_, torch.Tensor.share_memory_])
@pytest.mark.parametrize("name", ["x", "weight"])
def test_a_tensor_that_has_changed_or_moved_is_refused(name, change):
    tensors = {"x": torch.ones(2, 2), "weight": torch.ones(2, 2)}
    tape, w = ca.Tape(), ca.Parameter(tensors["weight"])
    y = tape.linear(tape.linear(tensors["x"], w), w)
    change(tensors[name])
    with pytest.raises(RuntimeError, match=f"given as {name} was changed|has moved to other"):
        tape.backward(y, grad=X)
    assert w.main_grad is None


def test_a_moved_weight_is_refused_in_the_forward_pass():
    w = ca.Parameter(torch.ones(2, 2))
    w.data.share_memory_()
    for op in lambda t: t.linear(X, w), lambda t: t.embedding(np.arange(2), w), lambda t: t.relu(w):
        with pytest.raises(RuntimeError, match="has moved to other memory"):
            op(ca.Tape())


def test_a_tensor_is_still_watched_while_its_product_waits():
    tape, store, x, w = (
        ca.Tape(),
        ca.WeightGradStore(),
        torch.ones(2, 2),
        ca.Parameter(torch.eye(2)),
    )
    tape.backward(tape.linear(x, w), store=store, grad=X)
    x.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        store.drain()
    store.clear()


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_a_buffer_behind_another_frameworks_array_may_be_refilled(framework):
    import jax

    memory = np.ones(64, FP32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:4].reshape(2, 2)  # JAX shares only aligned
    to_jax = partial(jax.device_put, device=jax.devices("cpu")[0])
    x = (to_jax if framework == "jax" else torch.from_numpy)(buffer)
    w, tape, store = ca.Parameter(np.ones((2, 2), FP32)), ca.Tape(), ca.WeightGradStore()
    y = tape.linear(x, w)
    store.put(x, np.ones((2, 2), FP32), w)
    buffer[...] = 0
    assert not np.asarray(x).any()
    tape.backward(y, grad=np.ones((2, 2), FP32))
    store.drain()
    assert (w.main_grad == 4).all()


def test_a_step_of_a_newer_optimizer_is_noticed(device):
    tape, w = ca.Tape(), parameter(device, X)
    y = tape.linear(w, w)
    ca.SGD([w]).step()
    with pytest.raises(RuntimeError, match="has been through a step since"):
        tape.backward(y, grad=on(device, X))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_tape_cannot_be_duplicated(duplicate):
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        duplicate(ca.Tape())


@pytest.mark.parametrize("bad", [-1, 2, 2**40])
@pytest.mark.parametrize("op", ["embedding", "cross_entropy"])
def test_a_graph_skips_the_step_of_a_position_out_of_range(gpu, op, bad):
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        w, positions = parameter(gpu, X, BF16), on(gpu, [0, 1], "int64")
        opt, seed = ca.SGD([w], lr=0.125), on(gpu, X if op == "embedding" else 1)

        def step():
            tape = ca.Tape()
            y = (
                tape.embedding(positions, w)
                if op == "embedding"
                else tape.cross_entropy(w, positions)
            )
            tape.backward(y, grad=seed)
            return y, opt.step()

        step()
        graph, (y, result) = capture(stream, step)
        for second in bad, 1:
            positions[...] = on(gpu, [0, second], "int64")
            graph.launch()
            assert result.updated == np.isfinite(gpu.host(y.data)).all() == (second == 1)


class Run:
    """A recorded pass that writes to sums in every way that a tape can."""

    def __init__(self, split):
        self.params = table, gain, w = [
            ca.Parameter(np.array(values, FP32)) for values in (X, [1, 2], X.T)
        ]
        self.opt = ca.SGD(self.params, lr=1, max_grad_norm=1)  # so two parts differ from the whole
        self.store, tape = ca.WeightGradStore(), ca.Tape()
        h = tape.linear(tape.layer_norm(tape.embedding(np.arange(2), table), gain), w)
        h = tape.linear(h, w)
        self.backward = lambda: tape.backward(h, store=self.store if split else None, grad=X)

    def stepped(self):
        self.store.drain()
        self.opt.step()
        return [p.data.tobytes() for p in self.params]


def ends(split):
    """The weights after a step with none of the pass's gradients, and with all."""
    whole = Run(split)
    whole.backward()
    return Run(split).stepped(), whole.stepped()


@pytest.fixture(params=[False, True], ids=["whole", "split"])
def split(request):
    return request.param


def test_ctrl_c_at_any_point_then_a_retry_adds_the_gradients_once(split):
    whole, before = ends(split)[1], signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for n in count():
            run = Run(split)
            if not at_point(n, lambda: signal.raise_signal(signal.SIGINT), run.backward):
                break
            with suppress(RuntimeError):  # it has run already
                run.backward()
            assert run.stepped() == whole, n
    finally:
        signal.signal(signal.SIGINT, before)
    assert (n > 200, run.stepped()) == (True, whole)


def test_after_a_failure_at_any_point_no_step_takes_a_part(split):
    def fail():
        raise MemoryError

    none, whole = ends(split)
    outcomes = set()
    for n in count():
        run, finished = Run(split), threading.Event()

        def attempt(n=n, run=run, finished=finished):
            with suppress(MemoryError):
                if not at_point(n, fail, run.backward):
                    finished.set()

        # On its own thread, as the error is also planted in the code that restores signal handlers.
        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join()
        if finished.is_set():
            break
        try:
            outcomes.add([none, whole].index(run.stepped()))
        except RuntimeError as error:
            outcomes.add(str(error).split(": ")[-1])
            run.opt.zero_grad()
            assert run.stepped() == none
    assert run.stepped() == whole
    assert outcomes == {0, 1, "call zero_grad(), and run the micro-batches again"}


@pytest.mark.parametrize("rival", ["stepped", "backward"])
def test_another_thread_at_any_point_sees_all_of_a_pass_or_none(split, rival):
    def attempt(call, refused):
        try:
            call()
        except RuntimeError as error:
            refused.append(str(error))

    none, whole = ends(split)
    for n in count(step=3):
        run, refused = Run(split), []
        thread = threading.Thread(target=attempt, args=[getattr(run, rival), refused], daemon=True)

        def intrude(thread=thread):
            thread.start()
            thread.join(0.005)  # it cannot end if it waits for the pass

        arguments = n, intrude, partial(attempt, run.backward, refused)
        first = threading.Thread(target=at_point, args=arguments, daemon=True)
        first.start()
        first.join(10)
        assert not first.is_alive(), "deadlock"
        if thread.ident is None:
            break
        thread.join(10)
        assert not thread.is_alive()
        if rival == "stepped":
            too_late = any("through a step" in error for error in refused)
            assert run.stepped() == (none if too_late else whole), n
        else:
            assert (len(refused), run.stepped()) == (1, whole), n
    assert (n > 200, run.stepped()) == (True, whole)
