"""A block of a product on the vector registers, which every processor has."""

from collections import namedtuple
from operator import attrgetter
from typing import Any

from cuaccum.cpu.jit import by_class, inlined, subroutine
from cuaccum.cpu.lanes import LANES
from cuaccum.cpu.memory import BFLOAT16, load_fp32, prefetch, store_fp32
from cuaccum.cpu.tiles import LINE, multiply_tiles, prefers_pairs, tiles_at_once


class Vectors(namedtuple("Vectors", "unused", defaults=[0])):
    """A *unit*, which multiplies packed panels. Numba compiles a kernel for each such class."""

    def rows_per_line(self, dtype: int) -> Any:
        return 2 if prefers_pairs() and dtype == BFLOAT16 else 1

    def multiply(self, block: Any, packed: Any, room: int, depth: int, how: Any) -> Any:
        """`block` (its address, pitch, height and width) `+= leftᵀ·right`, whose strips `packed`
        gives, with the bytes between them. `how` says whether to overwrite, and if lines are pairs.
        """
        _multiply(block, packed, room, depth, how[0], how[1])


rows_per_line, multiply = (
    by_class(name, attrgetter(name)) for name in ("rows_per_line", "multiply")
)


@inlined
def add_line(out: int, count: int, values: Any, overwrite: bool) -> None:
    store_fp32(out, count, values if overwrite else load_fp32(out, count) + values)


@subroutine
def _multiply(
    block: Any, packed: Any, tile: int, depth: int, overwrite: bool, paired: bool
) -> None:
    (out, pitch, height, width), (left, first_right, strip) = block, packed
    for top in range(0, height, LANES):
        side, rows = 0, min(LANES, height - top)
        while side < width:
            corner, columns = out + top * pitch + 4 * side, min(LANES, width - side)
            whole = rows == LANES and columns == LANES
            count = tiles_at_once() if whole and width - side >= tiles_at_once() * LANES else 1
            right, side = first_right + side // LANES * strip, side + count * LANES
            following = corner + count * LINE if side < width else out + (top + LANES) * pitch
            for row in range(LANES):
                for i in range(1, 1 + tiles_at_once()):
                    prefetch(following + row * pitch + i * LINE - 4)
            target, step = (corner, pitch) if whole else (tile, LINE)
            operands = target, step, left, right, strip, depth, overwrite or not whole
            multiply_tiles(operands, count, paired)
            for row in range(0 if whole else rows):
                values = load_fp32(tile + row * LINE, LANES)
                add_line(corner + row * pitch, columns, values, overwrite)
        left += strip
