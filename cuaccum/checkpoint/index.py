"""The index: a small JSON file that describes a checkpoint and names its data files."""

import json
import re
import stat
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cuaccum import arrays
from cuaccum.optim.saved import check_version, item
from cuaccum.optim.state import State

NAME = "cuaccum-index.json"
FORMAT = "cuaccum-checkpoint"
DATA_NAME = re.compile(r"cuaccum-(?P<token>[0-9a-f]{16})-[0-9]+-[0-9]+-[0-9]+\.safetensors")
BASE_BYTES, PARAMETER_BYTES = 1 << 25, 1 << 10
DEPTH = 32
FORMATS = ("master_dtype", "state_dtype")
COPIES = "ranks"  # of a rule whose states are private
NEWEST = 2  # it adds those keys, and is written only where one is needed


class DataFile(NamedTuple):
    name: str
    size: int
    crc32: int


class Stage(NamedTuple):
    """What one rank of `model_comm` saved."""

    model_rank: int
    model_size: int
    description: dict[str, Any]
    files: list[DataFile]


def stage_entry(
    state: State, description: Mapping[str, Any], files: Sequence[DataFile]
) -> dict[str, Any]:
    parameters = [  # a list, as JSON has no integer keys
        {"key": key, **entry, "axis_order": list(arrays.axis_order(state.weight(tensor)))}
        for tensor, (key, entry) in enumerate(description["parameters"].items())
    ]
    formats = {name: value for name in FORMATS if (value := getattr(state.rule, name)) != "float32"}
    formats |= {COPIES: state.topology.comm.size} if state.rule.private else {}
    return {
        "model_rank": state.topology.stage,
        "model_size": state.topology.stages,
        "state": {**description, **formats, "parameters": parameters},
        "files": [file._asdict() for file in files],
    }


def _checksum(content: Mapping[str, Any]) -> int:
    """Of the values and not the text, which a checkout may give other line ends."""
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def _size_limit(parameters: int, stages: int) -> int:
    return BASE_BYTES + PARAMETER_BYTES * parameters * stages


def size_limit(state: State) -> int:
    """The largest index that is read for this optimizer."""
    return _size_limit(len(state.parameters), state.topology.stages)


def encode(stages: Sequence[Mapping[str, Any]]) -> bytes:
    compact = any(name in stage["state"] for stage in stages for name in (*FORMATS, COPIES))
    content = {"format": FORMAT, "version": NEWEST if compact else 1, "stages": stages}
    text = json.dumps({**content, "crc32": _checksum(content)}, indent=1).encode() + b"\n"
    limit = min(_size_limit(len(s["state"]["parameters"]), s["model_size"]) for s in stages)
    if len(text) > limit:
        raise ValueError(
            f"the index would have {len(text)} bytes, and the limit is {limit}: "
            "keep large values out of param_groups"
        )
    return text


def plain_file_size(path: Path) -> int:
    """Links are followed, but reading a pipe or a device might never end."""
    try:
        status = path.stat()
    except FileNotFoundError:
        link = f": it is a link to {path.readlink()}" if path.is_symlink() else ""
        raise ValueError(f"the checkpoint's file {path} is missing{link}") from None
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} must be a plain file, or a link to one")
    return status.st_size


def _too_deep(content: Any) -> bool:
    level = [content]
    for _ in range(DEPTH):
        nests = (x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list))
        level = [part for nest in nests for part in nest]
    return bool(level)


def _parsed(path: Path, limit: int) -> Any:
    if (size := plain_file_size(path)) > limit:
        raise ValueError(f"{path} has {size} bytes, but the limit for this optimizer is {limit}")
    try:
        with suppress(RecursionError):
            if not _too_deep(content := json.loads(path.read_bytes())):
                return content
    except ValueError as error:
        raise ValueError(f"{path} is damaged or truncated: it is not JSON ({error})") from None
    raise ValueError(f"{path} is nested deeper than the limit of {DEPTH} levels")


def read(folder: Path, limit: int) -> list[Stage]:
    path = folder / NAME
    content = _parsed(path, limit)
    where = str(path)
    if item(content, "format", where) != FORMAT:
        raise ValueError(f"{path} is not the index of a cuaccum checkpoint")
    check_version(content, where, NEWEST)  # first, as a later version may have another checksum
    if content.pop("crc32", None) != _checksum(content):
        raise ValueError(f"{path} is damaged or was edited: its checksum is wrong")
    return [_stage(entry, where) for entry in item(content, "stages", where, list)]


def _stage(entry: Any, where: str) -> Stage:
    description = item(entry, "state", where, dict)
    listed = item(description, "parameters", where, list)
    parameters = {}
    for parameter in listed:
        key = item(parameter, "key", f"a parameter in {where}")
        if not isinstance(key, str | int) or key in parameters:
            raise ValueError(f"{where} has a repeated or unusable parameter key, {key!r:.80}")
        parameters[key] = parameter
    files = []
    for file in item(entry, "files", where, list):
        name = item(file, "name", where, str)
        if not DATA_NAME.fullmatch(name):
            raise ValueError(f"{where} names {name!r:.200}, which is not a data file in its folder")
        files.append(DataFile(name, *(item(file, key, where, int) for key in ("size", "crc32"))))
    if len({file.name for file in files}) < len(files):
        raise ValueError(f"{where} names a file twice")
    model_rank, model_size = (item(entry, key, where, int) for key in ("model_rank", "model_size"))
    return Stage(model_rank, model_size, {**description, "parameters": parameters}, files)


def choose(stages: Sequence[Stage], model_rank: int, model_size: int, folder: Path) -> Stage:
    """The stage that this rank of `model_comm` is to load."""
    if len(stages) == 1 and 1 in (model_size, stages[0].model_size):
        return stages[0]
    for stage in stages:
        if (stage.model_rank, stage.model_size) == (model_rank, model_size):
            return stage
    saved = ", ".join(f"{stage.model_rank} of {stage.model_size}" for stage in stages)
    raise ValueError(
        f"{folder} was saved by the model_comm ranks {saved or '(none)':.200}, "
        f"but this is rank {model_rank} of {model_size}"
    )
