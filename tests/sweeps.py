"""Interrupts a call at each point in turn, with Ctrl-C, another thread or a failing allocation.

A *run* has `moment()`, which shows all its state and changes none, and `finish()`, which trains on
and returns the bits that it ends with.
"""

import itertools
import os
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import cuaccum as ca
from cuaccum.cpu import CpuBackend

PACKAGE = str(Path(ca.__file__).parent)
ADVICE = "call zero_grad()", "Mend that with cuaccum.load"


def at_point(point, event, call, *args):
    """Run `event` at one of the places in `call` where Python takes signals and changes threads.

    Returns whether there were so many.
    """
    seen = itertools.count()
    reached = []

    def watch(frame, kind, _):
        code = frame.f_code
        ours = code.co_filename.startswith(PACKAGE) and code.co_name not in ("__del__", "<genexpr>")
        if ours and kind in ("call", "c_return") and next(seen) == point:
            sys.setprofile(lambda *_: None)  # not None, which Numba's dispatcher would then call
            reached.append(True)
            event()

    sys.setprofile(watch)
    try:
        with suppress(KeyboardInterrupt):
            call(*args)
    finally:
        sys.setprofile(None)
    return bool(reached)


def points(stride):
    """CUACCUM_EVERY_POINT=1 leaves none out."""
    return itertools.count(0, 1 if os.environ.get("CUACCUM_EVERY_POINT") else stride)


@contextmanager
def on_ctrl_c(handler):
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def ctrl_c(times):
    return lambda: [signal.raise_signal(signal.SIGINT) for _ in range(times)]


@contextmanager
def no_memory_at(point):
    """For each way in which the back end makes or fills an array."""
    calls = itertools.count()

    def failing(name):
        def call(*args, real=getattr(CpuBackend, name)):  # noqa: B008
            if next(calls) == point:
                raise MemoryError
            return real(*args)

        return call

    names = "zeros", "empty", "cast", "download", "upload", "accumulate"
    with mock.patch.multiple(CpuBackend, **{name: failing(name) for name in names}):
        yield


def runs_out(point, call, *args):
    with suppress(MemoryError), no_memory_at(point):
        call(*args)
        return False
    return True


def _retried(make, call, interrupt, places):
    """Each broken run must end as the unbroken one does, or refuse. Counts which it did."""
    whole, seen = make(), Counter()
    call(whole)
    after, right = whole.moment(), whole.finish()
    for point in places:
        run = make()
        if not interrupt(point, call, run):
            return seen
        try:
            if done := run.moment() == after:
                seen["done"] += 1
            else:
                call(run)
            found = run.finish()
        except RuntimeError as error:
            if not any(advice in str(error) for advice in ADVICE):
                raise
            seen["refused"] += 1
        else:
            assert found == right, f"at point {point}"
            seen["retried"] += not done


def sweep_ctrl_c(make, call, stride, times=1):
    def interrupt(point, *args):
        return at_point(point, ctrl_c(times), *args)

    with on_ctrl_c(signal.default_int_handler):
        return _retried(make, call, interrupt, points(stride))


def sweep_no_memory(make, call):
    return _retried(make, call, runs_out, itertools.count())


def sweep_threads(make, call, other, stride):
    """`other` starts on a second thread. The end must be that of one of the two orders."""
    right = []
    for order in (call, other), (other, call):
        run = make()
        for each in order:
            each(run)
        right.append(run.finish())
    with ThreadPoolExecutor(1) as pool:
        for reached, point in enumerate(points(stride)):
            run, beside = make(), []

            def meanwhile(run=run, beside=beside):
                beside.append(pool.submit(other, run))
                wait(beside, timeout=0.004)

            if not at_point(point, meanwhile, call, run):
                return reached
            beside[0].result(timeout=60)
            assert run.finish() in right, f"at point {point}"
