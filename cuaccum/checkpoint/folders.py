"""How a folder passes from one whole checkpoint to the next.

A save claims the folder with an empty file. The ranks write data files under fresh names. The claim
is then filled with the index and renamed over the old one: that is the commit. So data with a claim
is an unfinished save's, and data with neither a claim nor an index is a damaged checkpoint.
Only files with names of these forms are ever deleted, whatever an index says.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from cuaccum.checkpoint import disk, index

LOCK_NAME = "cuaccum.lock"
_CLAIM_NAME = re.compile(r"cuaccum-(?P<token>[0-9a-f]{16})-[0-9]+\.(pending|revoked)")


def stem(token: str, stage: int, rank: int) -> str:
    """How the names of one rank's data files begin. `token` is unique to the save."""
    return f"cuaccum-{token}-{stage}-{rank}"


def _claim(folder: Path, token: str, stage: int) -> Path:
    return folder / f"cuaccum-{token}-{stage}.pending"


def claimant(folder: Path, token: str, last_stage: int) -> int | None:
    """The stage that has claimed this folder for this save."""
    return next((s for s in range(last_stage + 1) if _claim(folder, token, s).exists()), None)


def _names(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir())


def _dangling_link(folder: Path) -> str | None:
    for path in folder, *folder.parents:
        if path.is_symlink() and not path.exists():
            return f"{path} is a link to {path.readlink()}, which is not there"
    return None


def find(folder: Path, limit: int) -> list[index.Stage] | None:
    """The folder's checkpoint, or None if no save has ever finished there."""
    if not os.path.lexists(folder / index.NAME):
        try:
            names = _names(folder)
        except FileNotFoundError:
            if problem := _dangling_link(folder):
                raise ValueError(f"{folder} cannot be reached: {problem}") from None
            return None
        if index.NAME not in names:
            _refuse_remains(folder, names)
            return None
    return index.read(folder, limit)


def _refuse_remains(folder: Path, names: Sequence[str]) -> None:
    """Names are matched by their start, as compressors and data trackers add a suffix."""
    unfinished = {claim["token"] for claim in map(_CLAIM_NAME.fullmatch, names) if claim}
    for name in names:
        data = index.DATA_NAME.match(name)
        if name.startswith(index.NAME) or (data and data["token"] not in unfinished):
            raise ValueError(
                f"{folder} holds {name}, but its {index.NAME} is missing: restore that, "
                "or remove the checkpoint's files to start afresh"
            )


def kept_unchanged(folder: Path) -> AbstractContextManager[None]:
    """Wait for a save in progress, and hold off the next."""
    return disk.taking_turns(folder / LOCK_NAME, exclusive=False)


def _sweep(folder: Path, chosen: Callable[[str], bool], needed: Callable[[], set[str]]) -> None:
    """Delete the chosen saves' files that are not needed. The next save retries what fails.

    The order makes this safe with no lock. Data is listed after its claim was made, a revoked claim
    cannot be committed, and a commit that came first is in the index by the time that is read.
    Claims go last, so that no kill leaves an unfinished save's data without one.
    """
    with suppress(OSError, ValueError):  # an index that cannot be read may need any file
        data = [name for name in _names(folder) if index.DATA_NAME.fullmatch(name) and chosen(name)]
        claims = [folder / n for n in _names(folder) if _CLAIM_NAME.fullmatch(n) and chosen(n)]
        for claim in claims:
            with suppress(FileNotFoundError):
                claim.replace(claim.with_suffix(".revoked"))
        for name in sorted(set(data) - needed()):
            (folder / name).unlink(missing_ok=True)
        if claims:
            disk.sync_names(folder)
        for claim in claims:
            claim.with_suffix(".revoked").unlink(missing_ok=True)


def _files(folder: Path, limit: int) -> set[str]:
    return {file.name for stage in find(folder, limit) or () for file in stage.files}


def _make(folder: Path) -> None:
    if problem := _dangling_link(folder):
        raise NotADirectoryError(f"{folder} cannot be reached: {problem}")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in created:
        disk.sync_names(path.parent)


@contextmanager
def claimed(folder: Path, token: str, stage: int, limit: int) -> Iterator[None]:
    """Hold the folder for one save. If that ends uncommitted, delete what it wrote."""

    def needed_on_disk() -> set[str]:
        files = _files(folder, limit)
        disk.sync_names(folder)  # a killed save may have renamed its index, but not yet on the disk
        return files

    _make(folder)
    claim = _claim(folder, token, stage)
    with disk.taking_turns(folder / LOCK_NAME, exclusive=True):
        _sweep(folder, lambda name: True, needed_on_disk)  # leftovers may be what fills the disk
        try:
            claim.touch(exist_ok=False)
            disk.sync_names(folder)
            yield
        except BaseException:
            # Ask the disk: an interrupt may come between the rename and any flag that records it.
            unfinished = claim.exists() or not (folder / index.NAME).exists()
            _sweep(folder, lambda name: token in name, set if unfinished else needed_on_disk)
            raise


def commit(
    folder: Path, token: str, stage: int, stages: Sequence[Mapping[str, Any]], limit: int
) -> None:
    """Make the data files, which are on the disk already, the folder's checkpoint."""
    claim = _claim(folder, token, stage)
    try:
        for file in (file for entry in stages for file in entry["files"]):
            if (folder / file["name"]).stat().st_size != file["size"]:
                raise OSError(f"{folder / file['name']} changed while it was being saved")
        disk.write_durably(claim, [index.encode(stages)], "r+b")
        disk.sync_names(folder)
        claim.replace(folder / index.NAME)
    except FileNotFoundError as error:
        raise OSError(
            f"{error.filename} was removed while it was being saved, as by another save to a "
            "folder that cannot be locked"
        ) from None
    disk.sync_names(folder)
    _sweep(folder, lambda name: token not in name, lambda: _files(folder, limit))
