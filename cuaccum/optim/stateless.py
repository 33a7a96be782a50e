"""The LAMB step on the caller's own lists."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from cuaccum.arguments import Arguments, count, expect_shape, lists, ordered_like
from cuaccum.arrays import FLOAT32, Array
from cuaccum.backend import to_device
from cuaccum.dist.calls import Calls
from cuaccum.dist.topology import RankOptions, Topology
from cuaccum.grads.exchange import Local
from cuaccum.optim.groups import hyperparameter_row
from cuaccum.optim.result import OutcomeSlots, StepResult
from cuaccum.optim.step import Policy, Step, check_max_grad_norm, check_tensor_count, step_arrays
from cuaccum.rules import RULES
from cuaccum.tables import Segment


def lamb_step(
    params: Iterable[Any],
    grads: Iterable[Any],
    moment1: Iterable[Any],
    moment2: Iterable[Any],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.01,
    always_adapt: bool = True,
    trust_clip: bool = False,
    max_grad_norm: float | None = None,
    masters: Iterable[Any] | None = None,
) -> StepResult:
    """`Lamb.step` on lists of arrays: updates `params`, the moments and `masters` in place.

    Item i of each list has one shape. `params` and `grads` are fp16, bf16 or fp32, and the rest
    fp32. A 16-bit parameter needs a master; an fp32 one takes None there. A gradient of None
    leaves its parameter alone, and gradients are never changed. `step` counts applied updates from
    1, so do not advance it after a result that is not `updated`.
    """
    columns = lists(params=params, grads=grads, moment1=moment1, moment2=moment2)
    tensors = len(columns[0])
    check_tensor_count(tensors)
    columns += (
        [[None] * tensors] if masters is None else lists(params=columns[0], masters=masters)[1:]
    )
    options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
    options |= {"always_adapt": always_adapt, "trust_clip": trust_clip}
    hyperparameters = np.array([hyperparameter_row(options)])
    counts = np.full(1 + tensors, count("step", step) - 1, np.int64)
    policy = Policy(check_max_grad_norm(max_grad_norm))
    call = Arguments()
    given = [_check_row(call, i, *row) for i, row in enumerate(zip(*columns, strict=True))]

    with call.running() as backend:
        segments, reordered = [], []
        for i, (weight, grad, *states) in enumerate(given):
            if grad is not None:
                ordered = [ordered_like(backend, state, weight) for state in states]
                reordered += [(a, b) for a, b in zip(states, ordered, strict=True) if a is not b]
                grad = ordered_like(backend, grad, weight)
                segments.append(Segment(i, grad, weight, ordered[0], ordered[1:]))
        on_device = (to_device(backend, host) for host in (hyperparameters, counts))
        tables = step_arrays(backend, segments, [0] * tensors, *on_device)
        alone = Topology(backend, Calls(), RankOptions())
        used = np.array([row[1] is not None for row in given], bool)
        runner = Step(backend, RULES["Lamb"], tables, alone, Local(), OutcomeSlots(backend, 1), {})
        result = runner.run(used, 1.0, policy)
        for state, copy in reordered:
            state[...] = copy
    return result


def _check_row(
    call: Arguments, i: int, param: Any, grad: Any, moment1: Any, moment2: Any, master: Any
) -> tuple[Array, ...]:
    """(weight, gradient or None, master, moment1, moment2)."""
    weight = call.write(f"params[{i}]", param)

    def state(name: str, value: Any) -> Array:
        array = call.write(f"{name}[{i}]", value, (FLOAT32,))
        expect_shape(f"{name}[{i}]", array, weight.shape, f"like params[{i}]")
        return array

    if grad is not None:
        grad = call.read(f"grads[{i}]", grad)
        expect_shape(f"grads[{i}]", grad, weight.shape, f"like params[{i}]")
    if weight.dtype == FLOAT32:
        if master is not None and master is not param:
            raise ValueError(f"masters[{i}] must be None, as params[{i}] is float32 already")
        master = weight
    elif master is None:
        raise ValueError(f"params[{i}] is {weight.dtype}, so masters[{i}] must be its float32 copy")
    else:
        master = state("masters", master)
    return weight, grad, master, state("moment1", moment1), state("moment2", moment2)
