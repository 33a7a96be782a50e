"""Checkpoint folders: `save` and `load`. docs/checkpoints.md specifies the format."""

import errno
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from cuaccum import arrays
from cuaccum.arguments import flag
from cuaccum.checkpoint import folders, index, reading, replacing, writing
from cuaccum.dist.agreement import disagreement
from cuaccum.grads.exchange import require_same_weights
from cuaccum.optim import saved
from cuaccum.optim.state import State
from cuaccum.signals import SignalsHeld

__all__ = ["load", "save"]

_this_thread = threading.local()


@runtime_checkable
class Lender(Protocol):
    """One of our optimizers, or a framework's that is built on one."""

    def lend(self, loading: bool) -> AbstractContextManager[State]: ...


def save(folder: str | os.PathLike[str], opt: Lender, replace: bool = False) -> None:
    """Write the weights and the optimizer's state to `folder`, in place of its checkpoint.

    However the call ends, the folder holds the old checkpoint or the new one, whole. Other files
    in it are left alone. Gradients are not saved. Collective: each rank writes its own share.

    Unless `replace`, it is a ValueError to overwrite a checkpoint that is unreadable or of another
    rule or model, or to overwrite any with trainable weights or state that are not finite.
    """
    with _borrowed(opt, loading=False) as state:
        _save(folder, state, replace)


def _save(folder: object, state: State, replace: bool) -> None:
    topology, comm = state.topology, state.topology.comm
    with topology.together():
        path, replace = _path(folder), flag("replace", replace)
        state.refuse_if_waiting("save")
        state.refuse_inside_window("save")
        with state.running():
            description = saved.describe(state)
        writing.check_keys(description["parameters"])
        saved.match(state, description)  # what could not be loaded must replace nothing
    with state.running() as backend:  # each rank writes a share of them
        require_same_weights(backend, topology, [p.view.array for p in state.parameters])
    token = topology.from_leaders(secrets.token_hex(8))[0]
    stage, stages, limit = topology.stage, topology.stages, index.size_limit(state)

    with ExitStack() as held:
        # Stages take turns, so that of those that share a folder the first commits for all.
        for turn in range(stages):
            with topology.together():
                if comm.rank == 0 and turn == stage and folders.claimant(path, token, turn) is None:
                    held.enter_context(folders.claimed(path, token, stage, limit))
        with topology.together():
            committer = folders.claimant(path, token, stage)
            if committer is None:
                raise ValueError(
                    f"folder must be one that all ranks share, but {path} on rank {comm.rank} "
                    "is not rank 0's, or another save has taken it over"
                )
        sharers = topology.from_leaders(committer).count(committer)
        with topology.together():
            guarded = comm.rank == 0 and not replace and replacing.check(path, state, sharers)
        guarded = comm.gather_objects(guarded)[0]
        with topology.together():
            files = writing.write_share(state, path, folders.stem(token, stage, comm.rank), guarded)
        files = [file for share in comm.gather_objects(files) for file in share]
        entry = index.stage_entry(state, description, files) if comm.rank == 0 else None
        entries = topology.from_leaders((committer, entry))
        with topology.together():
            if comm.rank == 0 and committer == stage:
                folders.commit(path, token, stage, [e for by, e in entries if by == stage], limit)


def load(folder: str | os.PathLike[str], opt: Lender) -> None:
    """Set the weights and the optimizer's state from `folder`, and drop the gradients.

    Any device and number of ranks may have saved it. A folder in which no save has finished is a
    FileNotFoundError. Damage, a misfit or a folder that cannot be reached is a ValueError. Neither
    changes anything. Collective.
    """
    with _borrowed(opt, loading=True) as state:
        _load(folder, state)


def _load(folder: object, state: State) -> None:
    topology, comm = state.topology, state.topology.comm
    with ExitStack() as held:
        with topology.together():
            path = _path(folder)
            saved.refuse_load(state)
            if comm.rank == 0:
                held.enter_context(folders.kept_unchanged(path))
        stages = _find_on_all_ranks(path, state)
        with topology.together(), _reading(path):
            entry = index.choose(stages, topology.stage, topology.stages, path)
            found = saved.match(state, entry.description)
            for file in entry.files[comm.rank :: comm.size]:
                reading.verify(path, file)
        problem = disagreement(comm, {"the checkpoint's first file": entry.files[:1]})
        with topology.together():
            if problem:
                raise ValueError(f"folder must be one that all ranks share, but {problem}")
        saved.agree(state, found)
        with topology.together(), _reading(path):
            reader = reading.Reader(state, found, path, entry)
        with saved.restoring(state, found):
            arrays.mark_written(state.torch_tensors)
            try:
                reader.fill()
            except FileNotFoundError as error:
                raise OSError(f"a file in {path} was removed during the load: {error}") from None


def _find_on_all_ranks(folder: Path, state: State) -> list[index.Stage]:
    """Collective. Programs start afresh on a FileNotFoundError, so it takes all ranks to say so."""
    topology = state.topology
    with topology.together(), _reading(folder):
        stages = folders.find(folder, index.size_limit(state))
    own = topology.comm.gather_objects(None if stages is not None else str(folder))
    ranks = [empty for stage in topology.model_comm.gather_objects(own) for empty in stage]
    if all(ranks):
        raise FileNotFoundError(
            errno.ENOENT, f"no checkpoint in {folder}", str(folder / index.NAME)
        )
    if stages is None or any(ranks):
        empty = next(filter(None, ranks))
        raise ValueError(f"some ranks have a checkpoint, but another finds none in {empty}")
    return stages


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"the checkpoint folder {folder} cannot be read: {error}") from error


@contextmanager
def _borrowed(opt: object, loading: bool) -> Iterator[State]:
    if not isinstance(opt, Lender):
        kind = type(opt)
        raise TypeError(f"opt must be a cuaccum.Optimizer, not {kind.__module__}.{kind.__name__}")
    # A second Ctrl-C is not held, and a handler that saved would wait for this thread's own lock.
    if getattr(_this_thread, "busy", False):
        raise RuntimeError("a signal handler cannot save or load inside another save or load")
    with SignalsHeld():
        try:
            _this_thread.busy = True
            with opt.lend(loading) as state:
                yield state
        finally:
            _this_thread.busy = False


def _path(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a str or a Path, not {type(folder).__name__}")
    if folder == "":
        raise ValueError("folder is an empty string: pass '.' for the working directory")
    try:
        return Path(folder).absolute()
    except FileNotFoundError:
        raise ValueError(f"{folder} cannot be reached: the working directory is gone") from None
