"""Runs a task in a process of its own, so that a hang, trap or crash ends only that task.

A trap or a bad access also ruins a process's CUDA context for good.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

Task: TypeAlias = Callable[[], Iterable[Any]]  # it and what it yields must pickle

_SERVE = "import sys; from cuaccum.testing.isolation import serve; serve(sys.argv[1])"
_SECONDS_TO_DIE = 2  # a process that is stuck in the driver may never


class Outcome(NamedTuple):
    items: list[Any]  # all that the task yielded, even if it failed afterwards
    error: str | None
    output: str
    seconds: float


class _End(NamedTuple):
    error: str | None


def describe(error: BaseException) -> str:
    """The exception in one line."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line}"


def isolated(task: Task, limit: float) -> Outcome:
    """Run the task to its end, or for `limit` seconds."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="cuaccum-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "task").write_bytes(pickle.dumps(task))
        status = _run_child(folder, limit)
        items = list(_read(folder / "items"))
        output = (folder / "output").read_text(errors="replace")
    end = items.pop() if items and isinstance(items[-1], _End) else None

    error = None
    if end and end.error:
        error = end.error
    elif status is None:
        error = f"timed out after {limit:.3g} s"
    elif status < 0:
        error = f"crashed: {signal.strsignal(-status)} (signal {-status})"
    elif status or not end:
        error = f"the process ended early, with status {status}"
    return Outcome(items, error, output, time.monotonic() - started)


def _run_child(folder: Path, limit: float) -> int | None:
    """Its exit status, or None if it ran out of time."""
    with (folder / "output").open("wb") as output:
        child = subprocess.Popen(
            [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", _SERVE, str(folder)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            # It must import the modules that we did, whether they are installed or not.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
        )
    try:
        return child.wait(limit)
    except subprocess.TimeoutExpired:
        return None
    finally:
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS_TO_DIE)


def _read(path: Path) -> Iterator[Any]:
    """The child may have died before its first item, or in the middle of one."""
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            yield pickle.load(file)


def serve(folder: str) -> None:
    """The child's side."""
    with Path(folder, "items").open("wb", buffering=0) as items:
        try:
            for item in pickle.loads(Path(folder, "task").read_bytes())():
                items.write(pickle.dumps(item))
        except Exception as error:
            traceback.print_exc()
            items.write(pickle.dumps(_End(describe(error))))
        else:
            items.write(pickle.dumps(_End(None)))
