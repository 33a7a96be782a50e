"""Checks a checkpoint's data files, then copies from them what this rank holds."""

import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from cuaccum import arrays
from cuaccum.arrays import FLOAT32, Array
from cuaccum.backend import to_device
from cuaccum.checkpoint.index import COPIES, FORMATS, DataFile, Stage, plain_file_size
from cuaccum.checkpoint.pieces import DTYPE_NAMES, boxes, copy_name, copy_overlap, same_order, steps
from cuaccum.optim.codings import WEIGHT, Values, codings, extent, stored_dtypes, with_formats
from cuaccum.optim.saved import Saved, item
from cuaccum.optim.state import State

_MOST_RANKS = 1 << 16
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
    """`start` and `stop` count a stored field's entries."""

    start: int
    stop: int
    path: Path
    offset: int  # in bytes


class Reader:
    """Construction checks that the files' pieces fill this rank's arrays, each element once."""

    def __init__(self, state: State, saved: Saved, folder: Path, stage: Stage) -> None:
        self._state, self._keys = state, saved.keys
        self._rule = with_formats(
            state.rule, *(stage.description.get(k, "float32") for k in FORMATS)
        )
        self._copies = (
            item(stage.description, COPIES, "the index", int) if state.rule.private else 0
        )
        if state.rule.private and not 1 <= self._copies <= _MOST_RANKS:
            raise ValueError(f"the index is of {self._copies} ranks, not of 1 to {_MOST_RANKS}")
        self._weights = [parameter.view.array for parameter in state.parameters]
        self._tensors = {str(key): tensor for tensor, key in enumerate(self._keys)}
        self._dtypes = [{WEIGHT: weight.dtype} for weight in self._weights]
        for tensor in saved.with_state:
            for field, dtype in stored_dtypes(self._rule, self._weights[tensor].dtype).items():
                copies = [copy_name(field, rank) for rank in range(self._copies)]
                self._dtypes[tensor] |= dict.fromkeys(
                    copies if state.is_private(field) else [field], dtype
                )
        self._other_orders: dict[int, list[int]] = {}
        for tensor, entry in enumerate(saved.entries):
            self._note_order(tensor, entry)
        self._pieces: defaultdict[tuple[int, str], list[Piece]] = defaultdict(list)
        for file in stage.files:
            self._scan(folder / file.name)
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
        return extent(field, self._state.held(tensor, WEIGHT if everything else field))

    def _scan(self, path: Path) -> None:
        try:
            with safe_open(path, "numpy") as checked, path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                names = checked.keys()
                for name in names:
                    self._note_piece(path, name, header[name], file.tell())
        except SafetensorError as error:
            raise ValueError(f"{path} is not a safetensors file: {error}") from None

    def _note_piece(self, path: Path, name: str, stored: Any, data_at: int) -> None:
        key, field, start = ["", "", *name.rsplit(":", 2)][-3:]
        tensor = self._tensors.get(key)
        if tensor is None or field not in self._dtypes[tensor] or not start.isdecimal():
            raise ValueError(f"{path} holds {name!r}, which its index does not describe")
        dtype, shape = DTYPE_NAMES[self._dtypes[tensor][field]], stored["shape"]
        length = len(extent(field, range(self._weights[tensor].size)))
        if stored["dtype"] != dtype or len(shape) != 1 or int(start) + shape[0] > length:
            raise ValueError(
                f"{name!r} in {path} is {stored['dtype']} {shape}, but must be a flat "
                f"{dtype} run within {length} elements"
            )
        piece = Piece(int(start), int(start) + shape[0], path, data_at + stored["data_offsets"][0])
        if _common(piece, self._needed(tensor, field)):
            self._pieces[tensor, field].append(piece)

    def _check_coverage(self, folder: Path) -> None:
        for tensor, fields in enumerate(self._dtypes):
            for field in fields:
                pieces, needed = sorted(self._pieces[tensor, field]), self._needed(tensor, field)
                found = sum(len(_common(piece, needed)) for piece in pieces)
                if found != len(needed) or any(a.stop > b.start for a, b in pairwise(pieces)):
                    raise ValueError(
                        f"the files in {folder} lack or repeat elements of the {field} of "
                        f"parameter {self._keys[tensor]!r}"
                    )

    def _stored(self, tensor: int, run: range, field: str) -> Array:
        """By plain reads: a mapped file that is cut short meanwhile would kill the process."""
        if self._state.is_private(field):
            return self._state.own_copy(
                self._copies, lambda rank: self._stored(tensor, run, copy_name(field, rank))
            )
        run = extent(field, run)
        values = np.empty(len(run), self._dtypes[tensor][field])
        for piece in self._pieces[tensor, field]:
            if part := _common(piece, run):
                into = values[part.start - run.start : part.stop - run.start].view(np.uint8)
                with piece.path.open("rb") as file:
                    file.seek(piece.offset + (part.start - piece.start) * values.itemsize)
                    if file.readinto(into.data) < len(into):
                        raise OSError(f"{piece.path} was cut short during the load")
        return values

    def _values(self, tensor: int, fields: Sequence[str], run: range) -> Values:
        read = partial(self._stored, tensor, run)
        found = {WEIGHT: read(WEIGHT)} if WEIGHT in fields else {}
        for coding in codings(self._rule, self._weights[tensor].dtype):
            if not set(coding.fields).isdisjoint(fields):
                found |= coding.decode(read)
        return {field: found[field] for field in fields}

    def fill(self) -> None:
        state = self._state
        for tensor, weight in enumerate(self._weights):
            stored = codings(state.rule, weight.dtype) if len(self._dtypes[tensor]) > 1 else []
            for fields in (WEIGHT,), *(coding.fields for coding in stored):
                if tensor in self._other_orders:
                    self._reorder(tensor, fields)
                    continue
                for run in steps(state.held(tensor, fields[0])):
                    state.write(tensor, run.start, self._values(tensor, fields, run))

    def _reorder(self, tensor: int, fields: Sequence[str]) -> None:
        """Compact fields are encoded again, and so first collected in fp32."""
        state, weight = self._state, self._weights[tensor]
        held, own_order = state.held(tensor, fields[0]), arrays.axis_order(weight)
        memory = {field: state.view(tensor, field, held) for field in fields}
        if compact := fields[0] != WEIGHT and memory[fields[0]].dtype != FLOAT32:
            memory = {field: np.empty(len(held), FLOAT32) for field in fields}
        for run in steps(range(weight.size)) if held else ():
            for field, host in self._values(tensor, fields, run).items():
                bits = np.dtype(f"u{host.itemsize}")  # so that no copy can touch those of a NaN
                values = host.view(bits) if compact else to_device(state.backend, host.view(bits))
                targets = list(boxes(memory[field].view(bits), held.start, weight.shape, own_order))
                for source in boxes(values, run.start, weight.shape, self._other_orders[tensor]):
                    for target in targets:
                        copy_overlap(target, source)
        if compact:
            state.write(tensor, held.start, memory)


def _common(piece: Piece, run: range) -> range:
    return range(max(piece.start, run.start), min(piece.stop, run.stop))
