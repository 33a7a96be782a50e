"""A block of a bf16 product on Intel's AMX, as squares of 32 × 32 sums in four tile registers.

A square starts from zero and is added to the matrix with vectors. Loading the matrix into the tiles
would be no faster, would round worse, and would erase its subnormals.
"""

import ctypes
import platform
import sys
from functools import cache
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, registry

from cuaccum.cpu.jit import Jitted, has_feature, inlined, intrinsic, subroutine
from cuaccum.cpu.lanes import FLOATS, LANES, call, indexes, repeat
from cuaccum.cpu.memory import load_fp32, prefetch, store_fp32
from cuaccum.cpu.tiles import LINE, at
from cuaccum.cpu.vectors import Vectors, add_line

TILE = LANES * LINE  # bytes
SQUARE = 2 * LANES

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_BYTE, _LONG = ir.IntType(8), ir.IntType(64)
# Palette 1, then the bytes in a line and the lines in a tile, for each of the eight.
SHAPES = bytes([1, *[0] * 15, *[LINE, 0] * 8, *[0] * 16, *[LANES] * 8, *[0] * 8])


@cache
def is_usable() -> bool:
    """Each process must ask Linux, which refuses one whose signal stack is small."""
    context = registry.cpu_target.target_context
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return False
    if not has_feature(context, "amx-bf16"):
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return ctypes.CDLL(None).syscall(*request) == 0


class Instructions:
    """Emits them. The tests have a model of each in its place."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def _emit(self, name: str, *args: Any) -> None:
        call(self.builder, f"llvm.x86.{name}", ir.VoidType(), *args)

    def configure(self, shapes: Any) -> None:
        self._emit("ldtilecfg", shapes)

    def release(self) -> None:
        self._emit("tilerelease")

    def zero(self, tile: int) -> None:
        self._emit("tilezero", _BYTE(tile))

    def load(self, tile: int, source: Any, pitch: int, streamed: bool) -> None:
        self._emit(
            "tileloaddt164" if streamed else "tileloadd64", _BYTE(tile), source, _LONG(pitch)
        )

    def add_product(self, sums: int, left: int, right: int) -> None:
        self._emit("tdpbf16ps", _BYTE(sums), _BYTE(left), _BYTE(right))

    def store(self, tile: int, target: Any, pitch: int) -> None:
        self._emit("tilestored64", _BYTE(tile), target, _LONG(pitch))


def _emit_start(tiles: Instructions) -> None:
    shapes = cgutils.alloca_once_value(tiles.builder, cgutils.make_bytearray(SHAPES))
    tiles.configure(tiles.builder.bitcast(shapes, _BYTE.as_pointer()))


def _emit_square(
    tiles: Instructions, sums: Any, left: Any, right: Any, strip: Any, end: Any
) -> None:
    """Tiles 0 to 3 are the sums, 4 and 5 the left's two strips, and 6 and 7 the right's."""
    b = tiles.builder
    for tile in range(4):
        tiles.zero(tile)
    strips = left, b.add(left, strip), right, b.add(right, strip)
    with cgutils.for_range_slice(b, _LONG(0), end, _LONG(TILE)) as (offset, _):
        loaded: set[int] = set()
        for down, across in product((4, 5), (6, 7)):
            for tile in sorted({down, across} - loaded):
                # The left stays in the first-level cache, while the right streams past it.
                tiles.load(tile, at(b, b.add(strips[tile - 4], offset), 0, _BYTE), LINE, tile >= 6)
                loaded.add(tile)
            tiles.add_product(2 * (down - 4) + across - 6, down, across)
    for tile in range(4):
        tiles.store(tile, at(b, sums, tile // 2 * 2 * TILE + tile % 2 * LINE, _BYTE), 2 * LINE)


def _emitter(emit: Any) -> Jitted:
    """`f(unit, a tuple of integers)`, with the instructions of the unit's class."""

    def define(_: Any, unit: Any, values: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
            tiles = unit.instance_class.instructions(builder)
            emit(tiles, *cgutils.unpack_tuple(builder, args[1]))

        return types.void(unit, values), codegen

    return intrinsic(define)


_start, _square = _emitter(_emit_start), _emitter(_emit_square)
_release = _emitter(lambda tiles: tiles.release())


@intrinsic
def _transpose(_: Any, tile: Any) -> Any:
    """In place. Zipping the two halves of the lines four times over does it."""

    def codegen(context: Any, b: Any, signature: Any, args: Any) -> None:
        places, half = [at(b, args[0], row * LINE, FLOATS) for row in range(LANES)], LANES // 2
        lines = [b.load(place, align=LINE) for place in places]
        low = [lane + side for lane in range(half) for side in (0, LANES)]
        orders = indexes(low), indexes([lane + half for lane in low])
        for _ in range(4):
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [b.shuffle_vector(*pair, order) for pair in pairs for order in orders]
        for line, place in zip(lines, places, strict=True):
            b.store(line, place, align=LINE)

    return types.void(types.int64), codegen


@inlined
def _pad(strips: int, strip: int, columns: int, depth: int, end: int) -> None:
    """With zeros on both sides, as stale bytes may be NaN."""
    for start in range(strips, strips + -(-columns // LANES) * strip, strip):
        for line in range(start + depth * LINE, start + end, LINE):
            store_fp32(line, LANES, repeat(0))


@subroutine
def _multiply(unit: Any, block: Any, packed: Any, sums: int, depth: int, overwrite: bool) -> None:
    """A square at an edge may take in a stale strip, whose sums are not used."""
    (out, pitch, height, width), (left, right, strip) = block, packed
    end = -(-depth // LANES) * TILE
    _pad(left, strip, height, depth, end)
    _pad(right, strip, width, depth, end)
    _start(unit, ())  # each time: the shapes are a thread's, and other libraries change them
    for top in range(0, height, SQUARE):
        rows, lefts = min(SQUARE, height - top), left + top // LANES * strip
        for start in range(lefts, lefts + -(-rows // LANES) * strip, strip):
            for tile in range(start, start + end, TILE):
                _transpose(tile)
        for side in range(0, width, SQUARE):
            corner, columns = out + top * pitch + 4 * side, min(SQUARE, width - side)
            for row in range(rows):
                prefetch(corner + row * pitch + LINE - 4)
                prefetch(corner + row * pitch + 2 * LINE - 4)
            _square(unit, (sums, lefts, right + side // LANES * strip, strip, end))
            if columns == SQUARE:  # with constant counts
                _add_square(corner, pitch, rows, SQUARE, sums, overwrite)
            else:
                _add_square(corner, pitch, rows, columns, sums, overwrite)
    _release(unit, ())


@inlined
def _add_square(out: int, pitch: int, rows: int, columns: int, sums: int, overwrite: bool) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            values = load_fp32(sums + 2 * row * LINE + 4 * column, LANES)
            add_line(
                out + row * pitch + 4 * column, min(LANES, columns - column), values, overwrite
            )


class Amx(Vectors):
    instructions: type[Instructions] = Instructions

    def rows_per_line(self, dtype: int) -> Any:
        return 2

    def multiply(self, block: Any, packed: Any, room: int, depth: int, how: Any) -> Any:
        _multiply(self, block, packed, room, depth, how[0])
