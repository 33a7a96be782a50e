"""What `load` refuses, always with the optimizer as it was."""

import errno
import json
import os
import sys
import zlib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.numpy

import cuaccum as ca
from cuaccum import checkpoint
from tests.checkpoint.runs import TENSORS, Run

INDEX = "cuaccum-index.json"


@pytest.fixture
def folder(tmp_path, small_files):
    ca.save(tmp_path / "saved", Run().train(0, 3).opt)
    return tmp_path / "saved"


def refused(folder, message, run=None, error=ValueError):
    run = run or Run(seed=1)
    before = run.snapshot()
    with pytest.raises(error, match=message):
        ca.load(folder, run.opt)
    assert run.snapshot() == before


def rewrite_index(folder, change):
    """Edit the one stage, and checksum the index as the documentation says."""
    index = json.loads((folder / INDEX).read_text())
    del index["crc32"]
    change(index["stages"][0])
    index["crc32"] = zlib.crc32(json.dumps(index, sort_keys=True, separators=(",", ":")).encode())
    (folder / INDEX).write_text(json.dumps(index))


def data_files(folder):
    return sorted(folder.glob("*.safetensors"))


def test_damage_to_any_data_file_is_named(folder):
    assert len(data_files(folder)) > 2
    for path in data_files(folder):
        data = path.read_bytes()
        for damaged, cause in [
            (b"", "is truncated"),
            (data[:-1], "is truncated"),
            (data + b"\0", "was altered"),
            *((flipped(data, at), "checksum") for at in (0, 20, len(data) - 1)),
        ]:
            path.write_bytes(damaged)
            refused(folder, f"{path.name} .*{cause}")
        path.unlink()
        refused(folder, f"{path.name} is missing")
        path.write_bytes(data)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_damage_anywhere_in_the_index_is_found(folder):
    text, run = (folder / INDEX).read_bytes(), Run(seed=1)
    before = run.snapshot()
    for at in range(0, len(text) - 2, 7):
        for damaged in text[:at], flipped(text, at):
            (folder / INDEX).write_bytes(damaged)
            with pytest.raises(ValueError, match=INDEX):
                ca.load(folder, run.opt)
    assert run.snapshot() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "cuaccum-checkpoint", "version": 3}', "version 3.*newer"),
        ('{"format": "other"}', "not the index of a cuaccum checkpoint"),
        ("[]", "no 'format'"),
        ("version https://git-lfs.github.com/spec/v1", "not JSON"),
    ],
)
def test_other_index_is_refused(folder, text, message):
    (folder / INDEX).write_text(text)
    refused(folder, message)


def test_index_survives_a_change_of_line_ends_and_encoding(folder):
    text = (folder / INDEX).read_text()
    (folder / INDEX).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    run = Run(seed=1)
    ca.load(folder, run.opt)
    assert run.snapshot() == Run().train(0, 3).snapshot()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "Lamb"}, "rule AdamW, but this optimizer is Lamb"),
        ({"scaler": False}, "this optimizer has none"),
        ({"named": False}, "keyed by name"),
        ({"tensors": {**TENSORS, "head:0": ((19, 7), np.float16)}}, r"shape \(7, 19\)"),
        ({"tensors": {**TENSORS, "bias": ((70,), np.float16)}}, "'bias' has dtype float32"),
        ({"tensors": {**TENSORS, "new": ((1,), np.float16)}}, "lacks the parameters 'new'"),
        ({"tensors": {"bias": TENSORS["bias"]}}, "unknown parameters 'conv', .* and 2 more"),
    ],
)
def test_other_optimizer_is_refused(folder, options, message):
    refused(folder, message, Run(**options))


def test_folder_with_no_checkpoint_is_not_found(tmp_path):
    refused(tmp_path, "no checkpoint in", error=FileNotFoundError)
    refused(tmp_path / "absent", "no checkpoint in", error=FileNotFoundError)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("loss", ["index deleted", "index renamed", "all compressed", "data gone"])
def test_remains_of_a_checkpoint_are_damage_that_no_save_deletes_unasked(folder, loss):
    if loss == "index deleted":
        (folder / INDEX).unlink()
    elif loss == "index renamed":
        (folder / INDEX).rename(folder / "cuaccum-index (1).json")
    else:
        for path in list(folder.iterdir()):
            path.rename(f"{path}.gz")
        for path in folder.glob("*.safetensors.gz") if loss == "data gone" else ():
            path.unlink()
    (folder / f"cuaccum-{'0' * 16}-0.pending").touch()  # explains only its own save's data
    before, run = set(folder.glob("*.safetensors*")), Run().train(0, 1)
    refused(folder, f"its {INDEX} is missing")
    with pytest.raises(ValueError, match=r"is missing.*replace=True"):
        ca.save(folder, run.opt)
    assert set(folder.glob("*.safetensors*")) == before
    ca.save(folder, run.opt, replace=True)
    ca.load(folder, run.opt)


def test_folder_that_cannot_be_reached_is_not_a_fresh_start(tmp_path, monkeypatch):
    (tmp_path / "unmounted").symlink_to("/no/such/volume")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()
    for name in "unmounted", "unmounted/run/last", "loop", "file", "file/run":
        refused(tmp_path / name, "cannot be (reached|read)")
    with pytest.raises(OSError, match="is a link to /no/such/volume"):
        ca.save(tmp_path / "unmounted/run", Run().opt)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "iterdir", Mock(side_effect=OSError(errno.ESTALE, "Stale file handle")))
        refused(tmp_path, "cannot be read.*Stale")

    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    refused("run", "working directory is gone")


@pytest.mark.parametrize("call", [ca.save, ca.load])
def test_bad_arguments(call, tmp_path):
    opt = Run().opt
    with pytest.raises(TypeError, match="opt must be"):
        call(opt, tmp_path)
    with pytest.raises(TypeError, match="folder must be"):
        call(None, opt)
    with pytest.raises(ValueError, match="empty string"):
        call("", opt)


@pytest.mark.parametrize("form", ["../{name}", "{outside}", "sub/../../{name}"])
def test_index_cannot_point_outside_its_folder(folder, form):
    first = data_files(folder)[0]
    outside = first.rename(folder.parent / first.name)
    (folder / "sub").mkdir()
    name = form.format(name=first.name, outside=outside)
    rewrite_index(folder, lambda stage: stage["files"][0].update(name=name))
    refused(folder, "not a data file in its folder")
    ca.save(folder, Run().opt, replace=True)
    assert outside.exists()


@pytest.mark.parametrize("pattern", [INDEX, "*-0.safetensors"])
def test_pipes_devices_and_dangling_links_are_refused(folder, pattern):
    (path,) = folder.glob(pattern)
    path.unlink()
    os.mkfifo(path)
    refused(folder, "must be a plain file")
    for target, message in (os.devnull, "must be a plain file"), ("gone", "missing: it is a link"):
        path.unlink()
        path.symlink_to(target)
        refused(folder, message)


def test_nesting_past_the_limit_is_refused(folder):
    run, deepest = Run(), sys.getrecursionlimit()
    for depth in 32, *range(deepest - 150, deepest), 100_000:
        nest = "[" * depth + "]" * depth
        (folder / INDEX).write_text(f'{{"format":"cuaccum-checkpoint","version":1,"x":{nest}}}')
        with pytest.raises(ValueError, match="deeper than the limit of 32"):
            ca.load(folder, run.opt)


def test_index_past_the_size_limit_is_neither_read_nor_written(folder, monkeypatch):
    run, limit = Run(), (32 << 20) + 1024 * len(TENSORS)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.index, "BASE_BYTES", 0)
        run.opt.param_groups[0]["notes"] = "x" * 1024 * len(TENSORS)
        with pytest.raises(ValueError, match="the index would have"):
            ca.save(folder, run.opt)
    ca.load(folder, run.opt)
    assert run.opt.step_count == 2

    os.truncate(folder / INDEX, limit + 1)
    monkeypatch.delattr(Path, "read_bytes")
    refused(folder, f"the limit for this optimizer is {limit}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stage: stage["files"].pop(), "lack or repeat elements"),
        (lambda stage: stage["files"].append(stage["files"][0]), "names a file twice"),
        (lambda stage: stage.update(files=[None]), "has no 'name'"),
        (lambda stage: stage["state"]["parameters"][0].update(key=[]), "unusable parameter key"),
        (lambda stage: stage["state"]["parameters"][0].update(axis_order=[0]), "axis_order"),
        (lambda stage: stage["state"]["parameters"][0].update(has_state=False), "not describe"),
    ],
)
def test_inconsistent_index_is_refused(folder, change, message):
    rewrite_index(folder, change)
    refused(folder, message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"bias:weight:3": np.ones(2, np.float32)}, "repeat elements of the weight of .*'bias'"),
        ({"bias:moment1:69": np.ones(2, np.float32)}, "within 70 elements"),
        ({"bias:moment1:0": np.ones(2, np.float16)}, "must be a flat F32"),
        ({"bias:moment1:-1": np.ones(1, np.float32)}, "does not describe"),
        ({"bias": np.ones(1, np.float32)}, "does not describe"),
        (None, "not a safetensors file"),
    ],
)
def test_stray_piece_is_refused(folder, content, message):
    data = safetensors.numpy.save(content) if content else b"not safetensors"
    name = f"cuaccum-{'0' * 16}-0-0-0.safetensors"
    (folder / name).write_bytes(data)
    entry = {"name": name, "size": len(data), "crc32": zlib.crc32(data)}
    rewrite_index(folder, lambda stage: stage["files"].append(entry))
    refused(folder, message)


def test_save_spares_other_files_even_if_the_index_names_them(folder):
    names = ["index.json", "model.safetensors", "cuaccum-best.safetensors", "notes.pending"]
    for name in names:
        (folder / name).write_text(name)
    entries = [{"name": name, "size": len(name), "crc32": 0} for name in names]
    rewrite_index(folder, lambda stage: stage["files"].extend(entries))
    old = [path for path in data_files(folder) if path.name not in names]
    ca.save(folder, Run().opt, replace=True)
    assert [(folder / name).read_text() for name in names] == names
    assert not any(path.exists() for path in old)
    ca.load(folder, Run().opt)
