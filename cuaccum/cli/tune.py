"""`tune`: checks the grad-add kernels, times those that pass, and stores their order."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cuaccum.arrays import CPU, Dtype
from cuaccum.cli import check, devices, info
from cuaccum.cli.options import Refusal
from cuaccum.cli.table import microseconds, table
from cuaccum.testing.isolation import isolated
from cuaccum.testing.timing import Timer, Times, l2_bytes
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


Timings = dict[str, dict[Trial, Times]]  # by kernel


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
                workload = Workload(gpu, trial.shape, dtype, trial.layout, l2_bytes(gpu))
                calls = workload.verified_calls(partial(pinned, kernel))
                yield trial, timer.times(calls, capturable=False)
                del calls


def ranked(timings: Timings, trials: Sequence[Trial]) -> list[str]:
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
    from cuaccum.cuda.grad_add import describe, record_ranking, tuned

    # Trials of one class share a stored ranking, so they must choose it together.
    classes: dict[str, list[Trial]] = {}
    for trial in trials:
        if ranked(timings, [trial]):
            work = describe(dtype, *trial.shape.job(dtype, trial.layout))
            classes.setdefault(tuned.shape_class(work), []).append(trial)
    winners: dict[Trial, str] = {}
    for members in classes.values():
        if ranking := ranked(timings, members):
            shape, layout = members[0]
            try:
                record_ranking(gpu, describe(dtype, *shape.job(dtype, layout)), ranking)
            except OSError as error:
                raise Refusal(
                    f"cannot write {tuned.path(gpu.name)} ({error}): set CUACCUM_CACHE_DIR"
                ) from error
            winners |= dict.fromkeys(members, ranking[0])
    return winners


def _print_timings(trials: Sequence[Trial], timings: Timings, winners: dict[Trial, str]) -> None:
    def cell(times: Times | None) -> str:
        return f"{microseconds(times.device)} ({microseconds(times.eager)})" if times else "-"

    rows = [["shape", "layout", *timings, "winner"]]
    for trial in trials:
        cells = (cell(timed.get(trial)) for timed in timings.values())
        rows.append([str(trial.shape), trial.layout, *cells, winners.get(trial, "none")])
    print("\nMicroseconds a call on the GPU (and with the host's time):")
    print(table(rows, numeric=range(2, 2 + len(timings))))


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
    from cuaccum.cuda.grad_add import tuned

    layouts = [layout] if layout else LAYOUTS
    trials = [Trial(s, each) for s in dict.fromkeys(shapes or USUAL_SHAPES) for each in layouts]
    print(f"Tuning {dtype} on cuda:{gpu.index}: {info.describe(gpu)}\n")
    suffix = f"-{dtype}"
    checks = [each for each in check.checks(gpu.index) if each.name.endswith(suffix)]
    failed = [name.removesuffix(suffix) for name in check.report(gpu.index, checks, limit)]

    timings: Timings = {}
    for kernel in (each.name.removesuffix(suffix) for each in checks):
        if kernel not in failed:
            print(f"Timing {kernel}", flush=True)
            task = partial(time_kernel, gpu.index, kernel, inputs, trials, rounds)
            outcome = isolated(task, limit)
            if outcome.error:  # what it did on other shapes no longer counts
                print(f"{kernel} FAILED after {len(outcome.items)} shapes: {outcome.error}")
                failed.append(kernel)
            else:
                timings[kernel] = dict(outcome.items)

    with gpu.activated():
        winners = _store(gpu, inputs, trials, timings)
    _print_timings(trials, timings, winners)
    path = tuned.path(gpu.name)
    print(f"\nStored in {path}" if winners else "\nNothing was stored.")
    if stale := set(failed) & set().union(*tuned.rankings(gpu.name).values()):
        print(f"An earlier run stored {', '.join(sorted(stale))} for other shapes: delete {path}")
    return 1 if failed else 0
