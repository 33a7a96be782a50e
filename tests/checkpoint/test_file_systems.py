"""Folders as caches, mirrors and network file systems have them."""

import errno
import fcntl
import os
import shutil
import stat
from unittest.mock import Mock

import pytest

import cuaccum as ca
from tests.checkpoint.runs import Run


def assert_holds(folder, run):
    other = Run(seed=1)
    ca.load(folder, other.opt)
    assert other.snapshot() == run.snapshot()


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_to_blobs_load_and_a_save_leaves_the_blobs_alone(tmp_path, small_files, link):
    run, blobs, view = Run().train(0, 1), tmp_path / "blobs", tmp_path / "view"
    ca.save(blobs, run.opt)
    view.mkdir()
    for i, path in enumerate(list(blobs.iterdir())):
        link(path.rename(blobs / str(i)), view / path.name)
    before = {path: path.read_bytes() for path in blobs.iterdir()}
    assert_holds(view, run)
    ca.save(view, run.train(2, 3).opt)
    assert_holds(view, run)
    assert {path: path.read_bytes() for path in blobs.iterdir()} == before


def test_mirror_that_never_deletes_loads_the_newest(tmp_path):
    run, mirror = Run(), tmp_path / "mirror"
    for step in 2, 3:
        ca.save(tmp_path / "run", run.train(step, step + 1).opt)
        shutil.copytree(tmp_path / "run", mirror, dirs_exist_ok=True)
        for data in mirror.glob("*.safetensors"):  # as if copied during each save too
            (mirror / data.name.replace("-0-0.safetensors", ".pending")).touch()
    assert_holds(mirror, run)
    ca.save(mirror, run.opt)
    assert len(list(mirror.iterdir())) == 3


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_no_flock(tmp_path, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(code, os.strerror(code))))
    run = Run()
    for step in 2, 3:
        ca.save(tmp_path, run.train(step, step + 1).opt)
    assert_holds(tmp_path, run)
    assert len(list(tmp_path.iterdir())) == 3


def test_folder_that_cannot_be_synced_works_but_a_failed_sync_is_an_error(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    run, folder, code = Run().train(0, 1), tmp_path / "new", errno.EINVAL
    ca.save(folder, run.opt)
    code = errno.EIO
    with pytest.raises(OSError, match=f"Input/output error: '{folder}'"):
        ca.save(folder, Run().opt)
    assert_holds(folder, run)


def test_folder_name_that_is_not_utf8(tmp_path):
    run, folder = Run().train(0, 1), tmp_path / os.fsdecode(b"caf\xe9")
    ca.save(folder, run.opt)
    assert_holds(folder, run)
