"""Checkpoint folders: `save` and `load`. docs/checkpoints.md specifies the format."""

import os
import secrets
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from cuaccum import arrays
from cuaccum.checkpoint import folders, index, reading, writing
from cuaccum.dist.agreement import disagreement
from cuaccum.optim import saved
from cuaccum.optim.state import State

__all__ = ["load", "save"]


@runtime_checkable
class Lender(Protocol):
    """One of our optimizers, or a framework's that is built on one."""

    def lend(self, loading: bool) -> AbstractContextManager[State]: ...


def save(folder: str | os.PathLike[str], opt: Lender) -> None:
    """Write the weights and the optimizer's state to `folder`, replacing its checkpoint.

    However the call ends, the folder holds the old checkpoint or the new one, whole. Other files
    in it are left alone. Gradients are not saved. Collective: each rank writes its own share.
    """
    with _lender(opt).lend(loading=False) as state:
        _save(folder, state)


def _save(folder: object, state: State) -> None:
    topology, comm = state.topology, state.topology.comm
    with topology.together():
        path = _path(folder)
        state.refuse_if_waiting("save")
        state.refuse_inside_window("save")
        with state.running():
            description = saved.describe(state)
        writing.check_keys(description["parameters"])
    token = topology.from_leaders(secrets.token_hex(8))[0]
    stage, stages = topology.stage, topology.stages

    with ExitStack() as held:
        # Stages take turns, so that of those that share a folder the first commits for all.
        for turn in range(stages):
            with topology.together():
                if comm.rank == 0 and turn == stage and folders.claimant(path, token, turn) is None:
                    held.enter_context(folders.claimed(path, token, stage))
        with topology.together():
            committer = folders.claimant(path, token, stage)
            if committer is None:
                raise ValueError(
                    f"folder must be one that all ranks share, but {path} on rank {comm.rank} "
                    "is not rank 0's"
                )
            files = writing.write_share(state, path, folders.stem(token, stage, comm.rank))
        files = [file for share in comm.gather_objects(files) for file in share]
        entry = index.stage_entry(state, description, files) if comm.rank == 0 else None
        entries = topology.from_leaders((committer, entry))
        with topology.together():
            if comm.rank == 0 and committer == stage:
                folders.commit(path, token, stage, [e for by, e in entries if by == stage])


def load(folder: str | os.PathLike[str], opt: Lender) -> None:
    """Set the weights and the optimizer's state from `folder`, and drop the gradients.

    Any device and number of ranks may have saved it. Damage or a misfit is a ValueError, and a
    folder with no checkpoint a FileNotFoundError; neither changes anything. Collective.
    """
    with _lender(opt).lend(loading=True) as state:
        _load(folder, state)


def _load(folder: object, state: State) -> None:
    topology, comm = state.topology, state.topology.comm
    stage, stages = topology.stage, topology.stages
    with ExitStack() as held:
        with topology.together():
            path = _path(folder)
            saved.refuse_load(state)
            if comm.rank == 0:
                held.enter_context(folders.kept_unchanged(path))
        with topology.together():
            entry = index.choose(index.read(path), stage, stages, path)
            found = saved.match(state, entry.description)
            for file in entry.files[comm.rank :: comm.size]:
                reading.verify(path, file)
        problem = disagreement(comm, {"the checkpoint's first file": entry.files[:1]})
        with topology.together():
            if problem:
                raise ValueError(f"folder must be one that all ranks share, but {problem}")
        saved.agree(state, found)
        with topology.together():
            reader = reading.Reader(state, found, path, entry.files)
        with saved.restoring(state, found):
            arrays.mark_written(state.torch_tensors)
            reader.fill()


def _lender(opt: object) -> Lender:
    if not isinstance(opt, Lender):
        kind = type(opt)
        raise TypeError(f"opt must be a cuaccum.Optimizer, not {kind.__module__}.{kind.__name__}")
    return opt


def _path(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a str or a Path, not {type(folder).__name__}")
    if folder == "":
        raise ValueError("folder is an empty string: pass '.' for the working directory")
    return Path(folder).absolute()
