"""`tune`: checks the grad-add kernels and LAMB's orders, and ranks those that pass by time."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cuaccum.arrays import CPU, FLOATS, Dtype
from cuaccum.cli import check, devices, info, tune_lamb
from cuaccum.cli.options import Refusal
from cuaccum.cli.table import microseconds, table
from cuaccum.tables import CHUNK
from cuaccum.testing.isolation import isolated
from cuaccum.testing.timing import Timer, Times
from cuaccum.testing.workload import LAYOUTS, Shape, Workload, pinned

if TYPE_CHECKING:
    from cuaccum.cuda import CudaBackend

# A transformer's square, widening and narrowing layers, whole and in drained micro-batches.
USUAL_SHAPES = [
    Shape(rows, inputs, outputs, micro_batches)
    for width in (1024, 2048, 4096)
    for inputs, outputs in ((width, width), (width, 4 * width), (4 * width, width))
    for rows, micro_batches in ((512, 1), (2048, 1), (4096, 1), (8192, 1), (512, 8))
]


class Trial(NamedTuple):
    shape: Shape
    layout: str


Timings = dict[str, dict[Any, Times]]  # by kernel, and then by trial or by size


def time_kernel(
    device: int, kernel: str, dtype: Dtype, trials: Sequence[Trial], rounds: int
) -> Iterator[tuple[Trial, Times]]:
    """Each trial that the kernel can serve, verified and then timed."""
    from cuaccum.cuda.grad_add import candidates, describe

    gpu = devices.require_gpu(device)
    with gpu.activated():
        timer = Timer(gpu, rounds)
        for trial in trials:
            if kernel in candidates(gpu, describe(dtype, *trial.shape.job(dtype, trial.layout))):
                workload = Workload(gpu, trial.shape, dtype, trial.layout, gpu.l2_bytes)
                calls = workload.verified_calls(partial(pinned, kernel))
                yield trial, timer.times(calls, capturable=False)
                del calls


def ranked(timings: Timings, trials: Sequence[Hashable]) -> list[str]:
    """The kernels that served all the trials, by how much of the GPU's time they took."""
    times = {
        kernel: [timed[trial] for trial in trials]
        for kernel, timed in timings.items()
        if all(trial in timed for trial in trials)
    }
    # Eager time is never less, so a kernel that has only that gains nothing by it.
    return sorted(times, key=lambda k: sum(t.device or t.eager for t in times[k]))


def _store(
    gpu: "CudaBackend", dtype: Dtype, trials: Sequence[Trial], timings: Timings
) -> dict[Trial, str]:
    from cuaccum.cuda.grad_add import describe, record_ranking, shape_class

    # Trials of one class share a stored ranking, so they must choose it together.
    classes: dict[str, list[Trial]] = {}
    for trial in trials:
        if ranked(timings, [trial]):
            work = describe(dtype, *trial.shape.job(dtype, trial.layout))
            classes.setdefault(shape_class(work), []).append(trial)
    winners: dict[Trial, str] = {}
    for members in classes.values():
        if ranking := ranked(timings, members):
            shape, layout = members[0]
            record_ranking(gpu, describe(dtype, *shape.job(dtype, layout)), ranking)
            winners |= dict.fromkeys(members, ranking[0])
    return winners


def _store_orders(gpu: "CudaBackend", sizes: Sequence[int], timings: Timings) -> dict[int, str]:
    from cuaccum.cuda import lamb_order, tuned

    classes: dict[str, list[int]] = {}
    for size in sizes:
        classes.setdefault(lamb_order.shape_class([-(-size // CHUNK)]), []).append(size)
    winners: dict[int, str] = {}
    for name, members in classes.items():
        if ranking := ranked(timings, members):
            tuned.record(gpu.name, name, ranking)
            winners |= dict.fromkeys(members, ranking[0])
    return winners


def _print_timings(
    heading: list[str], labels: dict[Any, list[str]], timings: Timings, winners: dict[Any, str]
) -> None:
    def cell(times: Times | None) -> str:
        return f"{microseconds(times.device)} ({microseconds(times.eager)})" if times else "-"

    rows = [[*heading, *timings, "winner"]]
    for trial, label in labels.items():
        cells = (cell(timed.get(trial)) for timed in timings.values())
        rows.append([*label, *cells, winners.get(trial, "none")])
    print(f"\n{table(rows, numeric=range(len(heading), len(heading) + len(timings)))}")


def run(
    shapes: Sequence[Shape],
    dtype: str,
    layout: str | None,
    rounds: int,
    device: int | None,
    limit: float,
) -> int:
    if device == CPU:
        raise Refusal("the CPU back end has no kernels to choose among: tuning needs a GPU")
    gpu, inputs = devices.require_gpu(device or 0), np.dtype(dtype)
    from cuaccum.cuda import lamb_order, tuned

    layouts = [layout] if layout else LAYOUTS
    trials = [Trial(s, each) for s in dict.fromkeys(shapes or USUAL_SHAPES) for each in layouts]
    print(f"Tuning {dtype} on cuda:{gpu.index}: {info.describe(gpu)}\n")
    sizes = sorted({trial.shape.inputs * trial.shape.outputs for trial in trials})
    known = {each.name: each for each in check.checks(gpu.index)}
    suffix = f"-{dtype}"
    checks = {name.removesuffix(suffix): known[name] for name in known if name.endswith(suffix)}
    if inputs in FLOATS:
        checks |= {lamb_order.PASSES: known["Lamb"], lamb_order.CACHED: known["Lamb-cached"]}
    wrong = check.report(gpu.index, list(checks.values()), limit)
    failed = [name for name, each in checks.items() if each.name in wrong]

    products: Timings = {}
    steps: Timings = {}
    for name in [name for name in checks if name not in failed]:
        print(f"Timing {name}", flush=True)
        task: Any = partial(time_kernel, gpu.index, name, inputs, trials, rounds)
        if is_order := name in lamb_order.ORDERS:
            task = partial(tune_lamb.time_order, gpu.index, name, inputs, sizes, rounds)
        outcome = isolated(task, limit)
        if outcome.error:  # what it did on other shapes no longer counts
            print(f"{name} FAILED after {len(outcome.items)} shapes: {outcome.error}")
            failed.append(name)
        else:
            (steps if is_order else products)[name] = dict(outcome.items)

    path = tuned.path(gpu.name)
    try:
        with gpu.activated():
            winners = _store(gpu, inputs, trials, products)
        orders = _store_orders(gpu, sizes, steps)
    except OSError as error:
        raise Refusal(f"cannot write {path} ({error}): set CUACCUM_CACHE_DIR") from error
    print("\nMicroseconds a call on the GPU (and with the host's time):")
    labels = {trial: [str(trial.shape), trial.layout] for trial in trials}
    _print_timings(["shape", "layout"], labels, products, winners)
    if steps:
        _print_timings(["LAMB's tensors"], {size: [str(size)] for size in sizes}, steps, orders)
    print(f"\nStored in {path}" if winners or orders else "\nNothing was stored.")
    if stale := set(failed) & set().union(*tuned.rankings(gpu.name).values()):
        print(f"An earlier run stored {', '.join(sorted(stale))} for other shapes: delete {path}")
    return 1 if failed else 0
