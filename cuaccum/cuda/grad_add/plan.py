"""Deals the tiles and rows of one launch out to blocks."""

from typing import NamedTuple

from cuaccum.arrays import Dtype, round_up
from cuaccum.cuda.grad_add.kernels import Kernel

Shape = tuple[int, int, int]  # p, q, rows with each term's rounded up to whole steps


class Placement(NamedTuple):
    product: int  # an index into the shapes
    first_block: int
    splits: int
    steps: int
    steps_per_split: int
    tiles_p: int
    tiles_q: int
    tile_q: int


class Plan(NamedTuple):
    placements: tuple[Placement, ...]
    blocks: int


def plan(kernel: Kernel, dtype: Dtype, shapes: list[Shape], multiprocessors: int) -> Plan:
    """Split rows where that puts idle multiprocessors to use. With 0 of them, never split."""
    whole = []
    for index, (p, q, rows) in enumerate(shapes):
        tile_p, tile_q = kernel.tile(dtype, rows)
        steps = -(-rows // kernel.depth)
        tiles_p = round_up(-(-p // tile_p), kernel.cluster)  # a spare tile is all zeros
        whole.append(Placement(index, 0, 1, steps, steps, tiles_p, -(-q // tile_q), tile_q))
    work = sum(part.steps * part.tiles_p * part.tiles_q for part in whole)
    wave = kernel.saturating_blocks * multiprocessors

    def spread(slots: int) -> Plan:
        # A product gets slots by its share of the work. So the split ones have at most `slots`
        # tiles between them, which bounds the workspace whatever the shapes.
        parts = [
            _split(part, min(part.steps * slots // max(work, 1), part.steps // kernel.overhead))
            for part in whole
        ]
        placements, blocks = [], 0
        # The longest blocks start first, so that short ones fill the gaps at the end.
        for part in sorted(parts, key=lambda part: -part.steps_per_split):
            placements.append(part._replace(first_block=blocks))
            blocks += part.splits * part.tiles_p * part.tiles_q
        return Plan(tuple(placements), blocks)

    def duration(candidate: Plan) -> float:
        longest = candidate.placements[0].steps_per_split + kernel.overhead
        in_waves = -(-candidate.blocks // wave) * (work / candidate.blocks + kernel.overhead)
        combines = any(part.splits > 1 for part in candidate.placements)
        return max(longest, in_waves) + combines * kernel.overhead

    return min(map(spread, (0, wave, 2 * wave)), key=duration) if wave else spread(0)


def _split(part: Placement, splits: int) -> Placement:
    if splits < 2:
        return part
    each = -(-part.steps // splits)
    return part._replace(splits=-(-part.steps // each), steps_per_split=each)
