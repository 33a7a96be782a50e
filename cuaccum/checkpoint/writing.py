"""Writes one rank's share of a checkpoint, a bounded file at a time."""

import json
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cuaccum.arrays import FLOATS, Array
from cuaccum.checkpoint import replacing
from cuaccum.checkpoint.disk import write_durably
from cuaccum.checkpoint.index import DataFile
from cuaccum.checkpoint.pieces import DTYPE_NAMES, copy_name, piece_name, steps
from cuaccum.optim import saved
from cuaccum.optim.codings import MASTER, WEIGHT, extent
from cuaccum.optim.state import State

FILE_BYTES = 1 << 25  # a few times this is the host memory that a save needs
FILE_PIECES = 1 << 12
_WRITERS = 2


def check_keys(keys: Iterable[saved.Key]) -> None:
    """A safetensors header is UTF-8. Any other name could be written, but never read back."""
    for key in keys:
        try:
            str(key).encode()
        except UnicodeEncodeError:
            raise ValueError(
                f"the parameter name {key!r} is not valid Unicode: rename it"
            ) from None


def write_share(state: State, folder: Path, stem: str, only_finite: bool) -> list[DataFile]:
    written: list[Future[DataFile]] = []
    # Files are checksummed, written and flushed while the next is collected.
    try:
        with state.running():
            for number, batch in enumerate(_batches(_own_pieces(state, folder, only_finite))):
                if number >= _WRITERS:
                    written[number - _WRITERS].result()
                path = folder / f"{stem}-{number}.safetensors"
                written.append(Future())
                _in_background(written[-1], partial(_write, path, batch))
        return [future.result() for future in written]
    finally:
        wait([future for future in written if not future.cancel()])  # none outlives a failed save


def _in_background(future: Future[DataFile], write: Callable[[], DataFile]) -> None:
    """An executor takes no work once the main thread has ended, which is when a last save runs."""

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(write())
            except BaseException as error:
                future.set_exception(error)

    try:
        threading.Thread(target=run).start()
    except RuntimeError:  # Python is shutting down, or is out of threads
        run()


def _finite(values: Array) -> bool:
    """By the bits, with no temporary: NaNs and infinities are the largest of each sign."""
    for kind, infinity in ("i", np.inf), ("u", -np.inf):
        bits = f"{kind}{values.itemsize}"
        if values.view(bits).max() >= np.array(infinity, values.dtype).view(bits):
            return False
    return True


def _write(path: Path, pieces: Mapping[str, Array]) -> DataFile:
    """A safetensors file. The library would copy the data twice before it could be checksummed."""
    header, blocks, size = {}, list[Any](), 0
    for name, values in sorted(pieces.items(), key=lambda piece: -piece[1].itemsize):  # aligned
        header[name] = {
            "dtype": DTYPE_NAMES[values.dtype],
            "shape": [values.size],
            "data_offsets": [size, size + values.nbytes],
        }
        blocks.append(values.view(np.uint8).data)
        size += values.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    blocks.insert(0, len(text).to_bytes(8, "little") + text)
    checksum = 0
    for block in blocks:
        checksum = zlib.crc32(block, checksum)
    write_durably(path, blocks)
    return DataFile(path.name, len(blocks[0]) + size, checksum)


def _batches(pieces: Iterable[tuple[str, Array]]) -> Iterator[dict[str, Array]]:
    batch: dict[str, Array] = {}
    size = 0
    for name, values in pieces:
        batch[name] = values
        size += values.nbytes
        if size >= FILE_BYTES or len(batch) >= FILE_PIECES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _own_pieces(state: State, folder: Path, only_finite: bool) -> Iterator[tuple[str, Array]]:
    comm, runs = state.topology.comm, []
    # Every rank has all the weights, so each takes an equal run of them, laid end to end.
    sizes = [parameter.view.array.size for parameter in state.parameters]
    low, high = (sum(sizes) * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    for tensor, size in enumerate(sizes):
        runs.append((tensor, WEIGHT, range(max(low, 0), min(high, size))))
        low, high = low - size, high - size
    first_copy = comm.rank < state.topology.shards.size
    for tensor, piece in sorted(state.pieces.items()):
        own = (f for f in piece.fields if f != WEIGHT and (first_copy or state.is_private(f)))
        runs += [(tensor, field, state.held(tensor, field)) for field in own]

    keys = saved.keys(state)
    for tensor, field, run in runs:
        # A frozen weight may be a mask of infinities.
        exempt = field in (WEIGHT, MASTER) and not state.parameters[tensor].requires_grad
        for part in steps(run):
            values = state.backend.download(state.stored(tensor, field, part))
            if only_finite and not exempt and values.dtype in FLOATS and not _finite(values):
                cause = f"the {field} of parameter {keys[tensor]!r} is no longer finite"
                raise replacing.refusal(folder, cause)
            name = copy_name(field, comm.rank) if state.is_private(field) else field
            yield piece_name(keys[tensor], name, extent(field, part).start), values
