"""However a save ends, the folder holds the old checkpoint or the new one."""

import errno
import fcntl
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest

import cuaccum as ca
from cuaccum.checkpoint import writing
from tests.checkpoint.faults import Fault, watched
from tests.checkpoint.runs import Run


class Versions:
    def __init__(self, folder):
        self.runs = {"old": Run().train(0, 1), "new": Run().train(0, 3)}
        self._snapshots = {name: run.snapshot() for name, run in self.runs.items()}
        self.old_folder, self.new = folder, self.runs["new"].opt
        ca.save(folder, self.runs["old"].opt)

    def held_by(self, folder):
        run = Run(seed=1)
        ca.load(folder, run.opt)
        (name,) = (name for name, bits in self._snapshots.items() if bits == run.snapshot())
        return name


@pytest.fixture
def versions(tmp_path, small_files):
    return Versions(tmp_path / "old")


def leftovers(folder):
    (stage,) = json.loads((folder / "cuaccum-index.json").read_text())["stages"]
    needed = {"cuaccum-index.json", "cuaccum.lock", *(file["name"] for file in stage["files"])}
    return {path.name for path in folder.iterdir()} - needed


def assert_old_then_new(outcomes):
    assert [name for name, _ in itertools.groupby(outcomes)] == ["old", "new"]
    assert outcomes.count("old") > 20


@pytest.mark.parametrize(
    ("error", "lasting"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), False),
        (OSError(errno.EIO, "Input/output error"), True),
        (KeyboardInterrupt(), False),
    ],
    ids=["full disk", "dead disk", "ctrl-c"],
)
def test_failure_at_every_file_operation(versions, tmp_path, error, lasting):
    def strike():
        raise error

    outcomes = []
    for point in itertools.count():
        folder = shutil.copytree(versions.old_folder, tmp_path / str(point))
        fault, raised = Fault(point, strike, lasting), None
        try:
            with watched(fault):
                ca.save(folder, versions.new)
        except type(error) as caught:
            raised = caught
        if not fault.struck:
            break
        if not raised:  # a failure to tidy up, or to make a folder that exists
            assert versions.held_by(folder) == "new"
            continue
        outcomes.append(versions.held_by(folder))
        if outcomes[-1] == "old":
            assert raised is error
            assert lasting or not leftovers(folder)
    assert_old_then_new(outcomes)


def test_sigkill_at_every_file_operation(versions, tmp_path):
    command = [sys.executable, "-m", "tests.checkpoint.faults", versions.old_folder, tmp_path / "n"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=300)
    folders = sorted((tmp_path / "n").iterdir(), key=lambda folder: int(folder.name))
    assert_old_then_new([versions.held_by(folder) for folder in folders])
    littered = [folder for folder in folders if leftovers(folder)]
    assert littered
    for folder in littered:
        ca.save(folder, versions.runs["old"].opt)
        assert not leftovers(folder)


def test_what_an_unfinished_first_save_leaves_is_no_checkpoint(versions, tmp_path):
    """The folder as a kill would leave it at each point, of a save and of its tidying up."""
    folder, seen, run = tmp_path / "first", set(), Run()

    def copy_and_fail(operation, target):
        with suppress(FileNotFoundError):
            seen.add(frozenset(path.name for path in folder.iterdir()))
        if operation == "write" and str(target).endswith(".pending"):
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"No space.*pending"), watched(copy_and_fail):
        ca.save(folder, versions.new)
    assert [path.name for path in folder.iterdir()] == ["cuaccum.lock"]
    assert len(seen) > 8
    for i, names in enumerate(seen):
        (killed := tmp_path / str(i)).mkdir()
        for name in names:
            (killed / name).touch()
        with pytest.raises(FileNotFoundError):
            ca.load(killed, run.opt)
        ca.save(killed, run.opt)
        assert not leftovers(killed)


def test_with_no_lock_a_save_at_any_point_of_another_leaves_a_checkpoint(
    versions, tmp_path, monkeypatch
):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOSYS, "Not implemented")))
    monkeypatch.setattr(writing, "FILE_BYTES", 1 << 20)
    third, failures = Run().train(0, 1).opt, 0
    for point in itertools.count():
        folder = shutil.copytree(versions.old_folder, tmp_path / str(point))
        rival, visits = [], itertools.count()

        def interpose(*_, folder=folder, point=point, rival=rival, visits=visits):
            if next(visits) == point:
                with ThreadPoolExecutor(1) as pool:
                    rival.append(pool.submit(ca.save, folder, third))

        with watched(interpose), ThreadPoolExecutor(1) as pool:
            error = pool.submit(ca.save, folder, versions.new).exception()
        if not rival:
            break
        rival[0].result()
        assert versions.held_by(folder) in (["old"] if error else ["old", "new"])
        assert not error or "another save" in str(error)
        assert not leftovers(folder)
        failures += bool(error)
    assert failures > 5


def test_leftovers_go_before_anything_is_written(versions):
    leftover = versions.old_folder / f"cuaccum-{'0' * 16}-0-0-0.safetensors"
    leftover.write_bytes(b"half a file")
    seen = []
    with watched(lambda operation, _: operation == "write" and seen.append(leftover.exists())):
        ca.save(versions.old_folder, versions.new)
    assert set(seen) == {False}


def test_failed_save_keeps_the_files_of_an_index_that_it_cannot_read(versions):
    folder = versions.old_folder
    (folder / "cuaccum-index.json").write_text('{"format": "cuaccum-checkpoint", "version": 2}')
    before = sorted(folder.iterdir())

    def full(operation, _):
        if operation == "write":
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"), watched(full):
        ca.save(folder, versions.new, replace=True)
    assert sorted(folder.iterdir()) == before


def test_all_is_on_the_disk_before_the_commit_and_the_commit_before_deletions(versions):
    """The order that a power cut needs, which no kill of a process can show."""
    folder, events = versions.old_folder, []

    def record(operation, target):
        if operation == "after fsync":
            events.append(os.fstat(target).st_ino)
        elif operation in ("replace", "unlink"):
            events.append(operation)

    with watched(record):
        ca.save(folder, versions.new)
    commit, directory = events.index("replace"), folder.stat().st_ino
    files = {path.stat().st_ino for path in folder.iterdir() if path.suffix != ".lock"}
    assert files <= set(events[:commit])
    assert events[commit - 1 : commit + 3] == [directory, "replace", directory, "unlink"]


def test_savers_and_a_loader_may_share_a_folder(versions):
    folder, start = versions.old_folder, threading.Barrier(3, timeout=60)

    def repeat(action, *args):
        start.wait()
        return {action(folder, *args) for _ in range(15)}

    with ThreadPoolExecutor(3) as pool:
        savers = [pool.submit(repeat, ca.save, run.opt) for run in versions.runs.values()]
        loader = pool.submit(repeat, versions.held_by)
    assert [saver.result() for saver in savers] == [{None}] * 2
    assert loader.result() | {versions.held_by(folder)} <= {"old", "new"}
    assert not leftovers(folder)
