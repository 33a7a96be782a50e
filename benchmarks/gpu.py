"""The CUDA back end beside its peers, on cuda:0: python -m benchmarks.gpu [WORK ...]

Each contestant has a process of its own, and is verified before it is timed. The exit status is 1
if one of ours failed or ran out of time. A missed goal or a failed peer is only reported.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import gpu_launch, gpu_products, gpu_report, gpu_steps
from benchmarks.gpu_report import BASELINES, COPY, DEFAULT, GRAD_ADD, Row
from benchmarks.harness import processor
from cuaccum.cli import devices, info
from cuaccum.cli.options import Refusal, seconds
from cuaccum.cli.table import microseconds
from cuaccum.testing.isolation import isolated

WORKS = GRAD_ADD, "Lamb", "AdamW", COPY, "launch"
CACHED = f"{DEFAULT}, cached"  # its rate is reckoned from the bytes of the plain order
_SECONDS_TO_START = 1


class Contestant(NamedTuple):
    work: str
    name: str
    measure: Callable  # (cases, rounds) -> (case, Times, note) for each in turn
    obstacle: str | None = None
    share: float = 0.2  # of the time limit, so that one that hangs leaves time for the rest


def contestants():
    """Those that the goals need come first, and the slowest to compile comes last."""

    def pinned(kernel):
        measure = partial(gpu_products.ours, kernel)
        return Contestant(GRAD_ADD, f"{DEFAULT}, {kernel}", measure, gpu_products.obstacle(kernel))

    def compact(dtype):
        measure = partial(gpu_steps.ours, "AdamW", state_dtype=dtype)
        return Contestant("AdamW", f"{DEFAULT}, {dtype}", measure)

    return [
        Contestant(COPY, "cudaMemcpyAsync", gpu_steps.copy),
        Contestant("Lamb", DEFAULT, partial(gpu_steps.ours, "Lamb")),
        Contestant(GRAD_ADD, DEFAULT, partial(gpu_products.ours, "auto")),
        Contestant(GRAD_ADD, BASELINES[0], gpu_products.cublas, gpu_products.obstacle("cublas")),
        Contestant(GRAD_ADD, BASELINES[1], partial(gpu_products.in_torch, "addmm")),
        Contestant("AdamW", DEFAULT, partial(gpu_steps.ours, "AdamW")),
        Contestant("Lamb", CACHED, gpu_steps.cached_lamb),
        *map(pinned, ("wgmma", "wgmma_prefetch", "wgmma_pair", "mma", "cublas")),
        *map(compact, gpu_steps.COMPACT_BYTES),
        Contestant("launch", "a kernel that does nothing", gpu_launch.cost),
        Contestant(GRAD_ADD, "torch, unfused", partial(gpu_products.in_torch, "unfused")),
        Contestant("AdamW", "torch, fused", partial(gpu_steps.in_torch, "AdamW")),
        Contestant("Lamb", "timm", partial(gpu_steps.in_torch, "Lamb")),
        Contestant("Lamb", "optax", gpu_steps.in_optax, share=1.0),
    ]


def _amounts(contestant, size):
    if contestant.work == GRAD_ADD:
        return {"operations": 2 * size.micro_batches * size.rows * size.inputs * size.outputs}
    if contestant.work == COPY:
        return {"moved_bytes": size}
    if contestant.name in (DEFAULT, CACHED):
        return {"moved_bytes": gpu_steps.BYTES[contestant.work] * gpu_steps.parameter_count(size)}
    if each := gpu_steps.COMPACT_BYTES.get(contestant.name.removeprefix(f"{DEFAULT}, ")):
        return {"moved_bytes": round(each * gpu_steps.parameter_count(size))}
    return {}


def compete(contestant, cases, rounds, limit):
    """A row for every case, whatever happens, and the output of a process that failed."""
    measured, output = {}, ""
    if contestant.obstacle:
        status, reason = "skipped", contestant.obstacle
    elif limit < _SECONDS_TO_START:
        status, reason = "not run", "the time limit was reached"
    else:
        outcome = isolated(partial(contestant.measure, cases, rounds), limit)
        measured = {case: (note, *times) for case, times, note in outcome.items}
        status, reason = "failed", outcome.error
        if outcome.error:
            output = outcome.output
            if len(measured) == len(cases):  # it failed afterwards, so none can be trusted
                measured = {}
    rows = []
    for case, size in cases.items():
        rest = ("ok", *measured[case]) if case in measured else (status, reason)
        rows.append(
            Row(contestant.work, case, contestant.name, *rest, **_amounts(contestant, size))
        )
    return rows, output


def _options(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of: {', '.join(WORKS)}")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--limit", type=seconds, default=900.0, help="seconds in all")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the code")
    options = parser.parse_args(arguments)
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"there is no work {min(unknown)!r}: choose from {', '.join(WORKS)}")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, not {options.json}")
    return options


def main(arguments=None):
    options = _options(arguments)
    deadline = time.monotonic() + options.limit
    try:
        gpu = devices.require_gpu(0)
    except Refusal as refusal:
        print(f"The benchmark cannot run: {refusal}", file=sys.stderr)
        return 2
    shapes = gpu_products.TOY_SHAPES if options.toy else gpu_products.SHAPES
    models = gpu_steps.TOY_MODELS if options.toy else gpu_steps.MODELS
    copies = {"device to device": gpu_steps.copy_bytes(gpu)}
    cases = {GRAD_ADD: shapes, "Lamb": models, "AdamW": models, COPY: copies}
    cases["launch"] = gpu_launch.ARGUMENT_BYTES
    works = {*(options.works or WORKS), *([COPY] if {"Lamb", "AdamW"} & {*options.works} else [])}
    versions = info.versions("optax", "timm")
    machine = {"gpu": info.describe(gpu), "host": processor(), "versions": versions}
    print(f"{machine['gpu']}\n{machine['host']}\n{', '.join(map(' '.join, versions.items()))}\n")

    rows, outputs, rounds = [], {}, 1 if options.toy else 9
    for contestant in (each for each in contestants() if each.work in works):
        label, started = f"{contestant.work}: {contestant.name}", time.monotonic()
        limit = min(contestant.share * options.limit, deadline - started)
        new, output = compete(contestant, cases[contestant.work], rounds, limit)
        print(f"{label}: {new[-1].status}, {time.monotonic() - started:.0f} s")
        for row in (row for row in new if row.status == "ok"):
            print(f"  {row.case}: {microseconds(row.device or row.eager)} µs", flush=True)
        rows += new
        outputs |= {label: output} if output else {}
        goals = gpu_report.goals(rows, shapes)
        if options.json:  # after each, so that an interruption loses little
            results = machine | {
                "shapes": {case: shape._asdict() for case, shape in shapes.items()},
                "rows": [row._asdict() for row in rows],
                "goals": [goal._asdict() | {"verdict": goal.verdict} for goal in goals],
                "output_of_failures": outputs,
            }
            options.json.write_text(json.dumps(results, indent=1))

    print(f"\n{gpu_report.times_table(rows)}")
    print("\nA ratio above 1 is faster than cuBLAS with any bias sum, or than a step's best peer.")
    if goals:
        print(f"\n{gpu_report.goals_table(goals)}")
        print("\nThe goal for a step is a share of the copy's bandwidth.")
    if missing := gpu_report.missing_table(rows):
        print(f"\n{missing}")
    return int(any(row.is_ours and row.status in ("failed", "not run") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
