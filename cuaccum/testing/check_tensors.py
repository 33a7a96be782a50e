"""Checks the kernels that work on lists of tensors: the stateless ones, and each rule's step."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import cuaccum as ca
from cuaccum.arrays import FLOAT32, FLOAT64, FLOATS, Array
from cuaccum.backend import Backend, to_device
from cuaccum.tables import CHUNK
from cuaccum.testing import equations
from cuaccum.testing.compare import Fenced, expect, finfo, sum_tolerance

_EPS = float(np.finfo(FLOAT32).eps)
_LONG_LIST = 130  # more tensors than one launch takes

_ADAM = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}
_MOMENTUM = {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.1}
RULES: dict[str, tuple[equations.Equations, dict[str, Any]]] = {
    "Lamb": (equations.lamb, _ADAM),
    "AdamW": (equations.adamw, _ADAM),
    "Adam": (equations.adam, _ADAM),
    "Adamax": (equations.adamax, _ADAM),
    "SGD": (equations.sgd, _MOMENTUM),
    "Lars": (equations.lars, _MOMENTUM | {"lars_coeff": 0.5, "eps": 1e-3}),
    "DecayedAdagrad": (equations.decayed_adagrad, {"lr": 0.02, "decay": 0.9, "eps": 1e-3}),
}


def _tensors(backend: Backend, seed: int, small_ones: int = 0) -> list[Array]:
    """Host arrays of every dtype: empty, ragged, and with more chunks than blocks run at once."""
    large = 4 * getattr(backend, "multiprocessors", 1) * CHUNK + 5
    sizes = [1, 0, large, 1000, CHUNK + 1, 263, 2051, 1024, 37, *range(1, small_ones + 1)]
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(size).astype(FLOATS[i % 3]) for i, size in enumerate(sizes)]


def _placed(backend: Backend, hosts: list[Array]) -> list[Fenced]:
    """Every other one is misaligned, so each dtype comes both ways."""
    return [Fenced(backend, host, shift=i % 2) for i, host in enumerate(hosts)]


def _arrays(placed: list[Fenced]) -> list[Array]:
    return [fenced.array for fenced in placed]


def _norm(hosts: list[Array]) -> float:
    return float(np.sqrt(sum(np.square(host.astype(FLOAT64)).sum() for host in hosts)))


def accumulate(backend: Backend) -> Iterator[str]:
    grads = _tensors(backend, 0, _LONG_LIST)
    starts = [host.astype(FLOAT32) for host in _tensors(backend, 1, _LONG_LIST)]
    for overwrite, scale in (False, 0.375), (True, to_device(backend, np.array(0.375, FLOAT32))):
        yield "overwrite, with a scale on the device" if overwrite else "add"
        mains = _placed(backend, [start * np.nan if overwrite else start for start in starts])
        sources = _arrays(_placed(backend, grads))
        ca.accumulate(_arrays(mains), sources, scale=scale, overwrite=overwrite)
        for i, (main, start, grad) in enumerate(zip(mains, starts, grads, strict=True)):
            added = 0.375 * grad.astype(FLOAT64)
            want, tolerance = added + (0 if overwrite else start), _EPS * (abs(added) + abs(start))
            expect(f"tensor {i}", main.read(f"tensor {i}"), want, tolerance)


def grad_norm(backend: Backend) -> Iterator[str]:
    grads = _tensors(backend, 0, _LONG_LIST)
    # Beside the large tensor, a small one's last element is lost in rounding.
    for name, chosen in ("all tensors", grads), ("small tensors", grads[3:9]):
        yield name
        got = backend.download(ca.grad_norm(_arrays(_placed(backend, chosen))))
        expect("the norm", got, _norm(chosen), 8 * _EPS * _norm(chosen))


def unscale(backend: Backend) -> Iterator[str]:
    yield "finite gradients"
    grads = _tensors(backend, 0, _LONG_LIST)
    placed = _placed(backend, grads)
    expect("found_inf", backend.download(ca.unscale(_arrays(placed), 4.0)), False)
    for i, (fenced, grad) in enumerate(zip(placed, grads, strict=True)):
        spacing = float(finfo(grad.dtype).smallest_subnormal)  # the rest is exact
        expect(f"tensor {i}", fenced.read(f"tensor {i}"), grad.astype(FLOAT64) / 4, spacing)
    for bad, tensor in (np.inf, 2), (np.nan, -1):
        yield f"one {bad}"
        spoiled = [grad.copy() for grad in grads]
        spoiled[tensor][-1] = bad
        found_inf = ca.unscale(_arrays(_placed(backend, spoiled)), 4.0)
        expect("found_inf", backend.download(found_inf), True)


def scatter_rows(backend: Backend) -> Iterator[str]:
    rng = np.random.default_rng(0)
    indexes = rng.integers(0, 19, 50)  # with repeats, and never the last rows
    rows, start = (rng.standard_normal((count, 70)).astype(FLOAT32) for count in (50, 21))
    chooser = (indexes == np.arange(21)[:, None]).astype(FLOAT64)
    tolerance = sum_tolerance(50, abs(start) + chooser @ abs(rows), FLOAT32)
    for overwrite in False, True:
        yield "overwrite" if overwrite else "add"
        table = Fenced(backend, start * np.nan if overwrite else start)
        on_device = to_device(backend, indexes), Fenced(backend, rows).array
        backend.scatter_rows(table.array, *on_device, overwrite)
        want = chooser @ rows + (0 if overwrite else start)
        expect("the table", table.read("the table"), want, tolerance)


def step(backend: Backend, rule: str) -> Iterator[str]:
    yield "construction"
    advance, options = RULES[rule]
    hosts = _tensors(backend, 0)
    weights = _placed(backend, hosts)
    params = [ca.Parameter(weight.array) for weight in weights]
    limit, scale = 2 * _norm(hosts), 8.0
    scaler = ca.LossScaler(scale)
    optimizer = getattr(ca, rule)(params, **options, max_grad_norm=limit, scaler=scaler)
    reference = equations.Reference(advance, hosts, limit, **options)

    steps = {"a plain step": 1.0, "a skipped step": np.inf, "a clipped step": 4.0}
    for seed, (name, size) in enumerate(steps.items(), 1):
        yield name
        skipped = size == np.inf
        grads = [grad.astype(FLOAT32) for grad in _tensors(backend, seed)]
        if skipped:
            grads[4][-1] = size
        else:
            grads = [size * grad for grad in grads]
        ca.accumulate(params, _arrays(_placed(backend, grads)), scale=2 * float(scaler.scale))
        result = optimizer.step(grad_multiplier=0.5)
        expect("updated and found_inf", [result.updated, result.found_inf], [not skipped, skipped])

        if skipped:
            scale /= 2
        else:
            norm = reference.step(grads)
            expect("the norm", result.grad_norm, norm, 8 * _EPS * norm)
        expect("the loss scale", backend.download(scaler.scale), scale)
        for i, (param, weight, want) in enumerate(
            zip(params, weights, reference.weights, strict=True)
        ):
            master = backend.download(optimizer.master(param))
            expect(f"master {i}", master, want, 1e-5 * (1 + abs(want)))
            expect(f"weight {i}", weight.read(f"weight {i}"), master.astype(weight.array.dtype))


def cached_lamb(gpu: Any) -> Iterator[str]:
    from cuaccum.cuda import lamb_order

    with lamb_order.pinned(gpu, lamb_order.CACHED):
        yield from step(gpu, "Lamb")


def compact_step(backend: Backend, rule: str, state_dtype: str) -> Iterator[str]:
    """The states are rounded at random, so it is each tensor's whole move that is compared."""
    yield "construction"
    advance, options = RULES[rule]
    hosts = _tensors(backend, 0)
    weights = _placed(backend, hosts)
    params = [ca.Parameter(weight.array) for weight in weights]
    optimizer = getattr(ca, rule)(params, **options, master_dtype="int16", state_dtype=state_dtype)
    reference = equations.Reference(advance, hosts, **options)
    for seed in 1, 2, 3:
        yield f"step {seed}"
        grads = [grad.astype(FLOAT32) + 1 for grad in _tensors(backend, seed)]
        ca.accumulate(params, _arrays(_placed(backend, grads)))
        optimizer.step()
        reference.step(grads)
    for i, (param, weight, want) in enumerate(zip(params, weights, reference.weights, strict=True)):
        master, move = backend.download(optimizer.master(param)), _norm([want - hosts[i]])
        limit = (0.03 if state_dtype == "int8" else 0.008) * move
        expect(f"the error of master {i}", _norm([master - want]), 0, limit)
        expect(f"weight {i}", weight.read(f"weight {i}"), master.astype(weight.array.dtype))


def top_k(backend: Backend) -> Iterator[str]:
    """With no momentum, DgcMomentum's first step applies just the largest of the gradient."""
    hosts = [host.astype(FLOAT32) for host in _tensors(backend, 0)]
    for name, grads in ("distinct values", hosts), ("ties", [np.rint(4 * h) for h in hosts]):
        yield name
        weights = _placed(backend, [0 * host for host in hosts])
        params = [ca.Parameter(weight.array) for weight in weights]
        optimizer = ca.DgcMomentum(params, 1.0, momentum=0.0, sparsity=[0.875], min_elements=1)
        ca.accumulate(params, _arrays(_placed(backend, grads)))
        optimizer.step()
        for i, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
            want = -grad
            want[np.argsort(-abs(grad), kind="stable")[max(1, grad.size // 8) :]] = 0
            expect(f"weight {i}", weight.read(f"weight {i}"), want)
