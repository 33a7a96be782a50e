"""`check`: each kernel against float64, in a process of its own."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from cuaccum.arrays import CPU, DTYPE_CODES, FLOAT16, device_name
from cuaccum.backend import Backend, backend_for
from cuaccum.cli import devices, info
from cuaccum.cli.options import Refusal
from cuaccum.testing import check_products, check_tensors
from cuaccum.testing.isolation import isolated

_LINE = "{:<23}  {:<7}  {:>5}  {:>7}  {}"


class Check(NamedTuple):
    name: str
    cases: Callable[[Backend], Iterator[str]]
    obstacle: str | None = None  # why the device cannot run it

    def run(self, device: int) -> Iterator[str]:
        backend = backend_for(device)
        with backend.activated():
            yield from self.cases(backend)


def checks(device: int) -> list[Check]:
    found = []
    if device == CPU:
        for dtype in DTYPE_CODES:
            cases = partial(check_products.grad_add, kernel="auto", dtype=dtype)
            found.append(Check(f"grad_add-{dtype}", cases))
    else:
        gpu = devices.require_gpu(device)
        for kernel, obstacle in devices.kernel_obstacles(gpu, FLOAT16).items():
            for dtype in [FLOAT16] if obstacle else DTYPE_CODES:
                cases = partial(check_products.grad_add, kernel=kernel, dtype=dtype)
                if obstacle:
                    found.append(Check(kernel, cases, obstacle))
                elif not devices.kernel_obstacles(gpu, dtype)[kernel]:
                    found.append(Check(f"{kernel}-{dtype}", cases))
    for name in "accumulate", "grad_norm", "unscale", "scatter_rows":
        found.append(Check(name, getattr(check_tensors, name)))
    found += [Check(r, partial(check_tensors.step, rule=r)) for r in check_tensors.RULES]
    if device != CPU:
        found.append(Check("Lamb-cached", check_tensors.cached_lamb))
    for rule, states, bits in ("AdamW", "bfloat16", 16), ("AdamW", "int8", 8), ("Lamb", "int8", 8):
        cases = partial(check_tensors.compact_step, rule=rule, state_dtype=states)
        found.append(Check(f"compact-{rule.lower()}{bits}", cases))
    found.append(Check("top_k", check_tensors.top_k))
    return found


def select(known: list[Check], names: Sequence[str]) -> list[Check]:
    chosen: dict[str, Check] = {}
    for name in names:
        found = [check for check in known if name in (check.name, *check.name.split("-"))]
        if not found:
            choices = ", ".join(check.name for check in known)
            raise Refusal(f"no check here is called {name!r}: choose from {choices}")
        if found[0].obstacle:
            raise Refusal(f"{name} cannot run here: {found[0].obstacle}")
        chosen |= {check.name: check for check in found}
    return list(chosen.values()) or known


def report(device: int, chosen: Sequence[Check], limit: float, jobs: int = 1) -> list[str]:
    """Run the checks, print each row as soon as it is known, and return the names that failed."""
    print(_LINE.format("check", "result", "cases", "seconds", "").rstrip(), flush=True)
    tasks = [partial(check.run, device) for check in chosen if not check.obstacle]
    failures = {}
    pool = ThreadPoolExecutor(jobs)
    try:
        outcomes = pool.map(partial(isolated, limit=limit), tasks)
        for check in chosen:
            if check.obstacle:
                print(_LINE.format(check.name, "skipped", "", "", check.obstacle), flush=True)
                continue
            cases, error, output, seconds = next(outcomes)
            if error:
                failures[check.name] = output
                error = f"[{cases[-1]}] {error}" if cases else error
            row = check.name, "FAILED" if error else "ok", len(cases), f"{seconds:.1f}", error or ""
            print(_LINE.format(*row).rstrip(), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    for name, output in failures.items():
        if output:
            print(f"\nOutput of {name}:\n{textwrap.indent(output[-2000:].rstrip(), '    ')}")
    print(f"\n{len(tasks) - len(failures)} of {len(tasks)} checks passed.", flush=True)
    return list(failures)


def run(names: Sequence[str], device: int | None, limit: float, jobs: int) -> int:
    if device is None:
        reason = devices.why_no_gpu()
        device = CPU if reason else 0
        if reason:
            print(f"There is no GPU: {reason}.")
    chosen = select(checks(device), names)
    about = "the CPU back end" if device == CPU else info.describe(devices.require_gpu(device))
    print(f"Checking {device_name(device)}: {about}\n")
    return 1 if report(device, chosen, limit, jobs) else 0
