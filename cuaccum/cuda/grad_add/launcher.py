"""Packs jobs into the tables of grad_add_table.cuh, and adds our kernels' launches to a recipe."""

from collections.abc import Iterator
from dataclasses import replace

from cuaccum.arrays import DTYPE_CODES, Dtype, round_up, sum_dtype
from cuaccum.cuda.grad_add import repack, tensor_maps
from cuaccum.cuda.grad_add.kernels import COLUMNS, MMA, Capacity, Kernel, load
from cuaccum.cuda.grad_add.plan import Plan, plan
from cuaccum.cuda.grad_add.recipe import Argument, Recipe
from cuaccum.cuda.grad_add.work import NO_OUTPUT, Job, Output, column_sums, is_16_bit

_JOB_WORDS, _TERM_WORDS = 10, 7
_SLICE_ROWS = 16


def launch(
    recipe: Recipe, kernel: Kernel, dtype: Dtype, jobs: list[Job], may_split: bool = True
) -> None:
    """One launch if the kernel's table holds the jobs, and one more if any is split."""
    for batch in _batches(recipe, jobs, kernel.capacities[-1]):
        _launch_batch(recipe, kernel, dtype, batch, may_split)


def _batches(recipe: Recipe, jobs: list[Job], capacity: Capacity) -> Iterator[list[Job]]:
    batch: list[Job] = []
    terms = 0
    for job in jobs:
        for piece in _pieces(recipe, job, capacity.terms):
            # All pieces but the last fill a table, so no two of a job meet in one launch.
            if len(batch) == capacity.jobs or terms + len(piece.terms) > capacity.terms:
                yield batch
                batch, terms = [], 0
            batch.append(piece)
            terms += len(piece.terms)
    if batch:
        yield batch


def _pieces(recipe: Recipe, job: Job, most: int) -> list[Job]:
    """Jobs of at most `most` terms that, run in order, do what this one does."""
    if len(job.terms) <= most:
        return [job]
    if is_16_bit(job.matrix) or is_16_bit(job.bias):  # each piece would round it again
        return [repack.with_fewer_terms(recipe, job, most)]
    later = replace(job, matrix=(*job.matrix[:2], False), bias=(*job.bias[:2], False))
    return [
        replace(later if start else job, terms=job.terms[start : start + most])
        for start in range(0, len(job.terms), most)
    ]


def _launch_batch(
    recipe: Recipe, kernel: Kernel, dtype: Dtype, batch: list[Job], may_split: bool
) -> None:
    gpu, terms = recipe.gpu, sum(len(job.terms) for job in batch)
    capacity = next(c for c in kernel.capacities if len(batch) <= c.jobs and terms <= c.terms)
    function, shared_bytes = load(gpu, kernel, dtype, capacity)
    shapes = [_shape(job, kernel) for job in batch]
    layout = plan(kernel, dtype, shapes, gpu.multiprocessors if may_split else 0)
    combines: list[Job] = []
    placed, heights = [], []
    for placement in layout.placements:
        job, splits = batch[placement.product], placement.splits
        if kernel is MMA or kernel.uses_tma:
            job = repack.packed(recipe, job)
        placed.append(_into_slices(recipe, dtype, job, splits, combines) if splits > 1 else job)
        heights.append(round_up(job.p, _SLICE_ROWS) * splits if splits > 1 else job.p)

    blocks, arguments = layout.blocks, [_table(capacity, placed, layout)]
    if kernel.uses_tma:
        blocks = min(blocks, max(gpu.multiprocessors // kernel.cluster, 1) * kernel.cluster)
        arguments.insert(0, tensor_maps.argument(gpu, dtype, capacity, placed, heights))
    recipe.launch(function, blocks, kernel.threads, arguments, shared_bytes)
    launch(recipe, COLUMNS, sum_dtype(dtype), combines, may_split=False)


def _shape(job: Job, kernel: Kernel) -> tuple[int, int, int]:
    rows = 0
    for term in job.terms:
        rows = round_up(rows, kernel.depth) + term[2]
    return job.p, job.q, rows


def _into_slices(recipe: Recipe, dtype: Dtype, job: Job, splits: int, combines: list[Job]) -> Job:
    """Redirect a job to one slice of workspace for each split, and note how to sum them."""
    dtype = sum_dtype(dtype)

    def redirect(output: Output, size: int, pitch: int) -> Output:
        if not output[0]:
            return NO_OUTPUT
        address = recipe.temporary(splits * pitch * dtype.itemsize)
        slices = (address, pitch * dtype.itemsize, dtype.itemsize)
        combines.append(column_sums([(slices, splits)], size, output))
        return address, DTYPE_CODES[dtype], True

    p, q = job.p, job.q
    length = p if job.bias_of_left else q
    matrix = redirect(job.matrix, p * q, round_up(p, _SLICE_ROWS) * q)
    return Job(job.terms, p, q, matrix, redirect(job.bias, length, length), job.bias_of_left)


def _table(capacity: Capacity, jobs: list[Job], layout: Plan) -> Argument:
    """Two int32 fields share a word, the first in its low half."""
    words = [len(jobs) | layout.blocks << 32]
    terms: list[int] = []
    for job, part in zip(jobs, layout.placements, strict=True):
        for address, code, overwrite in job.matrix, job.bias:
            words += address, code | overwrite << 32
        words += job.p, job.q, part.first_block | len(terms) // _TERM_WORDS << 32
        words += part.steps | part.steps_per_split << 32, part.tiles_p | part.tiles_q << 32
        words.append(job.bias_of_left | part.tile_q << 32)
        for left, right, rows in job.terms:
            terms += *left, *right, rows
    return Argument((words, 1 + capacity.jobs * _JOB_WORDS), (terms, capacity.terms * _TERM_WORDS))
