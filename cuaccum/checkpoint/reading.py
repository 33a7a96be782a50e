"""Checks a checkpoint's data files, then copies from them what this rank holds."""

import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from cuaccum import arrays
from cuaccum.arrays import FLOAT32, Array, Dtype
from cuaccum.backend import to_device
from cuaccum.checkpoint.index import DataFile, plain_file_size
from cuaccum.checkpoint.pieces import DTYPE_NAMES, boxes, copy_overlap, same_order, steps
from cuaccum.optim.saved import Saved, item
from cuaccum.optim.state import WEIGHT, State

_CHECKSUM_BYTES = 1 << 18  # stays in the cache between the read and the sum


def verify(folder: Path, file: DataFile) -> None:
    path = folder / file.name
    size = plain_file_size(path)
    if size != file.size:
        cause = "is truncated" if size < file.size else "was altered"
        raise ValueError(f"{path} {cause}: it has {size} bytes, but was saved with {file.size}")
    checksum = 0
    with path.open("rb") as stream:
        while block := stream.read(_CHECKSUM_BYTES):
            checksum = zlib.crc32(block, checksum)
    if checksum != file.crc32:
        raise ValueError(f"{path} is damaged or was altered: its checksum is wrong")


class Piece(NamedTuple):
    tensor: int
    field: str
    start: int
    stop: int
    dtype: Dtype
    offset: int  # in its file


def _read(file: Any, piece: Piece, run: range) -> Array:
    file.seek(piece.offset + (run.start - piece.start) * piece.dtype.itemsize)
    values = np.fromfile(file, piece.dtype, len(run))
    if len(values) < len(run):
        raise OSError(f"{file.name} was cut short during the load")
    return values


class Reader:
    """Construction checks that the files' pieces fill this rank's arrays, each element once."""

    def __init__(self, state: State, saved: Saved, folder: Path, files: Sequence[DataFile]) -> None:
        self._state, self._keys = state, saved.keys
        self._weights = [parameter.view.array for parameter in state.parameters]
        self._tensors = {str(key): tensor for tensor, key in enumerate(self._keys)}
        self._fields: list[tuple[str, ...]] = [(WEIGHT,)] * len(self._keys)
        for tensor in saved.with_state:
            self._fields[tensor] += state.fields(tensor)
        self._other_orders: dict[int, list[int]] = {}
        for tensor, entry in enumerate(saved.entries):
            self._note_order(tensor, entry)
        self._pieces = {folder / file.name: self._scan(folder / file.name) for file in files}
        self._check_coverage(folder)

    def _note_order(self, tensor: int, entry: Any) -> None:
        weight, label = self._weights[tensor], f"saved parameter {self._keys[tensor]!r}"
        order = item(entry, "axis_order", label, list)
        if any(type(axis) is not int for axis in order) or sorted(order) != [*range(weight.ndim)]:
            raise ValueError(f"{label} has the axis_order {order!s:.80}, not an order of its axes")
        if not same_order(weight.shape, order, arrays.axis_order(weight)):
            self._other_orders[tensor] = order

    def _needed(self, tensor: int, field: str) -> range:
        """Or may be: a frozen tensor is not cut into shards until the load goes ahead."""
        everything = tensor in self._other_orders or tensor not in self._state.pieces
        return self._state.held(tensor, WEIGHT if everything else field)

    def _needed_of(self, piece: Piece) -> range:
        needed = self._needed(piece.tensor, piece.field)
        return range(max(piece.start, needed.start), min(piece.stop, needed.stop))

    def _scan(self, path: Path) -> list[Piece]:
        """The file's pieces that this rank needs."""
        try:
            with safe_open(path, "numpy") as checked, path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                names = checked.keys()
                pieces = [self._piece(path, name, header[name], file.tell()) for name in names]
        except SafetensorError as error:
            raise ValueError(f"{path} is not a safetensors file: {error}") from None
        return [p for p in pieces if self._needed_of(p)]

    def _piece(self, path: Path, name: str, stored: Any, data_at: int) -> Piece:
        key, field, start = ["", "", *name.rsplit(":", 2)][-3:]
        tensor = self._tensors.get(key)
        if tensor is None or field not in self._fields[tensor] or not start.isdecimal():
            raise ValueError(f"{path} holds {name!r}, which its index does not describe")
        weight, shape = self._weights[tensor], stored["shape"]
        dtype = weight.dtype if field == WEIGHT else FLOAT32
        flat = stored["dtype"] == DTYPE_NAMES[dtype] and len(shape) == 1
        if not flat or int(start) + shape[0] > weight.size:
            raise ValueError(
                f"{name!r} in {path} is {stored['dtype']} {shape}, but must be a flat "
                f"{DTYPE_NAMES[dtype]} run within {weight.size} elements"
            )
        offset = data_at + stored["data_offsets"][0]
        return Piece(tensor, field, int(start), int(start) + shape[0], dtype, offset)

    def _check_coverage(self, folder: Path) -> None:
        by_field: defaultdict[tuple[int, str], list[Piece]] = defaultdict(list)
        for pieces in self._pieces.values():
            for piece in pieces:
                by_field[piece.tensor, piece.field].append(piece)
        for tensor, fields in enumerate(self._fields):
            for field in fields:
                pieces = sorted(by_field[tensor, field], key=lambda p: (p.start, p.stop))
                found = sum(len(self._needed_of(piece)) for piece in pieces)
                needed = len(self._needed(tensor, field))
                if found != needed or any(a.stop > b.start for a, b in pairwise(pieces)):
                    raise ValueError(
                        f"the files in {folder} lack or repeat elements of the {field} of "
                        f"parameter {self._keys[tensor]!r}"
                    )

    def fill(self) -> None:
        """By plain reads: a mapped file that is cut short meanwhile would kill the process."""
        for path, pieces in self._pieces.items():
            with path.open("rb", buffering=0) if pieces else nullcontext() as file:
                for piece in pieces:
                    copy = self._reorder if piece.tensor in self._other_orders else self._copy
                    copy(piece, partial(_read, file, piece))

    def _copy(self, piece: Piece, read: Callable[[range], Array]) -> None:
        for run in steps(self._needed_of(piece)):
            self._state.write(piece.tensor, piece.field, run.start, read(run))

    def _reorder(self, piece: Piece, read: Callable[[range], Array]) -> None:
        state, weight = self._state, self._weights[piece.tensor]
        held = state.held(piece.tensor, piece.field)
        memory = state.view(piece.tensor, piece.field, held)
        bits = np.dtype(f"u{memory.itemsize}")  # so that no copy can touch the bits of a NaN
        targets = list(
            boxes(memory.view(bits), held.start, weight.shape, arrays.axis_order(weight))
        )
        order = self._other_orders[piece.tensor]
        for run in steps(range(piece.start, piece.stop)) if targets else ():
            values = to_device(state.backend, read(run).view(bits))
            for source in boxes(values, run.start, weight.shape, order):
                for target in targets:
                    copy_overlap(target, source)
