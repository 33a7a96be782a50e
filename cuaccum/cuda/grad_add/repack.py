"""Copies 16-bit inputs whose layout the tensor cores' loads cannot follow."""

from dataclasses import replace

from cuaccum.arrays import round_up
from cuaccum.cuda import compiler
from cuaccum.cuda.grad_add.recipe import Argument, Recipe
from cuaccum.cuda.grad_add.work import NO_OPERAND, Job, Operand

SOURCE = "grad_add_repack.cu"
_TILE, _THREADS = 64, 256


def _is_packed(operand: Operand, columns: int) -> bool:
    address, row_stride, column_stride = operand
    width = 2 * columns
    return column_stride == 2 and row_stride >= width and not (address | row_stride | width) % 16


def is_packed(job: Job) -> bool:
    """Whether every input row is dense and made of whole, aligned 16-byte chunks."""
    return all(_is_packed(left, job.p) and _is_packed(right, job.q) for left, right, _ in job.terms)


def packed(recipe: Recipe, job: Job) -> Job:
    """The same job, with copies of the inputs that are not packed."""

    def pack(operand: Operand, rows: int, columns: int) -> Operand:
        if _is_packed(operand, columns):
            return operand
        return _stack(recipe, [(operand, rows)], columns)

    terms = [(pack(a, rows, job.p), pack(b, rows, job.q), rows) for a, b, rows in job.terms]
    return replace(job, terms=terms)


def with_fewer_terms(recipe: Recipe, job: Job, most: int) -> Job:
    """The same job in `most` terms, of which the last is a copy of all the rest."""
    kept, rest = job.terms[: most - 1], job.terms[most - 1 :]
    left = _stack(recipe, [(t[0], t[2]) for t in rest], job.p) if job.matrix[0] else NO_OPERAND
    right = _stack(recipe, [(term[1], term[2]) for term in rest], job.q)
    return replace(job, terms=[*kept, (left, right, sum(term[2] for term in rest))])


def _stack(recipe: Recipe, parts: list[tuple[Operand, int]], columns: int) -> Operand:
    kernel = compiler.kernel(SOURCE, "grad_add_repack")
    pitch = 2 * round_up(columns, 8)
    copy = target = recipe.temporary(sum(rows for _, rows in parts) * pitch)
    for operand, rows in parts:
        tiles = -(-rows // _TILE) * -(-columns // _TILE)
        words = *operand, target, pitch, rows, columns
        recipe.launch(kernel, tiles, _THREADS, [Argument(([word], 1)) for word in words])
        target = target.plus(pitch * rows)
    return copy, pitch, 2
