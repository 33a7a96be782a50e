"""The index: a small JSON file that describes a checkpoint and names its data files."""

import json
import re
import stat
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cuaccum import arrays
from cuaccum.optim.saved import VERSION, check_version, item
from cuaccum.optim.state import State

NAME = "cuaccum-index.json"
FORMAT = "cuaccum-checkpoint"
DATA_NAME = re.compile(r"cuaccum-[0-9a-f]{16}-[0-9]+-[0-9]+-[0-9]+\.safetensors")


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
    return {
        "model_rank": state.topology.stage,
        "model_size": state.topology.stages,
        "state": {**description, "parameters": parameters},
        "files": [file._asdict() for file in files],
    }


def _checksum(content: Mapping[str, Any]) -> int:
    """Of the values and not the text, which a checkout may give other line ends."""
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def encode(stages: Sequence[Mapping[str, Any]]) -> bytes:
    content = {"format": FORMAT, "version": VERSION, "stages": stages}
    return json.dumps({**content, "crc32": _checksum(content)}, indent=1).encode() + b"\n"


def plain_file_size(path: Path) -> int:
    """A link could lead out of the folder, and reading a pipe might never end."""
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(
            f"{path} must be a plain file, not a symbolic link or a special file: "
            "copy the checkpoint with its links resolved"
        )
    return status.st_size


def read(folder: Path) -> list[Stage]:
    path = folder / NAME
    try:
        plain_file_size(path)
    except FileNotFoundError as error:
        raise FileNotFoundError(error.errno, f"no checkpoint in {folder}", str(path)) from None
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or truncated: it is not JSON ({error})") from None
    where = str(path)
    if item(content, "format", where) != FORMAT:
        raise ValueError(f"{path} is not the index of a cuaccum checkpoint")
    check_version(content, where)  # first, as a later version may have another checksum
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
        f"{folder} was saved by the model_comm ranks {saved or '(none)'}, "
        f"but this is rank {model_rank} of {model_size}"
    )
