"""Many products at once, in one pass over each accumulator."""

from collections.abc import Sequence

from cuaccum.arguments import Arguments, Extent, refuse_overlaps
from cuaccum.arrays import Dtype
from cuaccum.grads.parameter import Parameter, locked, writing
from cuaccum.grads.products import Product, launch_for
from cuaccum.tables import GradAdd

Placed = tuple[Product, int, int]  # with the addresses of its matrix and its bias, or 0
Merged = tuple[GradAdd, int, int, list[tuple[int, ...]], list[int]]  # also its terms, as two lists


def add_all(products: Sequence[Product], kernel: str = "auto", overwrite: bool = False) -> None:
    """`overwrite` sets each array to the sum of the products that name it."""
    outputs = (output for product in products for output in product.outputs)
    with locked(output for output in outputs if isinstance(output, Parameter)):
        _add_all(products, kernel, overwrite)


def _add_all(products: Sequence[Product], kernel: str, overwrite: bool) -> None:
    call = Arguments()
    for product in products:
        call.place(product.names[0], product.plan.backend.index, product.plan.backend.torch)
    backend = call.backend
    stream = backend.stream()
    begun: dict[int | Parameter, tuple[int, bool]] = {}
    extents: dict[object, Extent] = {}
    by_dtype: dict[Dtype, list[Placed]] = {}
    for product in products:
        plan, (weight, bias) = product.plan, product.outputs
        if product.borrowed:
            backend.follow(product.borrowed[0])
        for output in weight, bias:
            if isinstance(output, int):
                begun[output] = output, overwrite
            elif output not in begun:
                begun[output] = output.sums.begin(output.index, backend, stream)
        matrix_at = begun[weight][0] if plan.matrix_bytes else 0
        bias_at = begun[bias][0] if plan.bias_bytes else 0
        for extent in plan.extents(
            product.x_at, product.dy_at, product.rows, matrix_at, bias_at, product.names
        ):
            # An accumulator may come again, in the same form or transposed.
            form = plan.job[:2] if extent[3] is product.names[2] else ()
            stored = plan.job.matrix if form else plan.job.bias
            extents.setdefault((*extent[:3], form, stored), extent)
        if matrix_at or bias_at:
            by_dtype.setdefault(plan.dtype, []).append((product, matrix_at, bias_at))
    refuse_overlaps(extents.values())

    empty = {start for start, is_empty in begun.values() if is_empty}
    launches = []
    for dtype, placed in by_dtype.items():
        jobs, numbers = [], list[int]()
        for job, matrix_at, bias_at, strides, terms in _merged(placed):
            jobs.append(job._replace(terms=tuple(strides)))
            numbers += matrix_at, matrix_at in empty, bias_at, bias_at in empty, *terms
            empty -= {matrix_at, bias_at}
        launches.append((launch_for(backend, dtype, tuple(jobs), kernel), numbers))
    with writing(begun):
        for launch, numbers in launches:
            launch(stream, numbers)
        for output in begun:
            if isinstance(output, Parameter):
                output.sums.commit(output.index)
    for product in products:
        product.finish(backend)


def _merged(placed: list[Placed]) -> list[Merged]:
    """One job per accumulator. A bias stays with its weight only if the two always go together."""
    pairings: dict[int, set[object]] = {}
    for product, matrix_at, bias_at in placed:
        for start in matrix_at, bias_at:
            pairing = matrix_at, bias_at, bias_at and product.plan.dy_left
            pairings.setdefault(start, set()).add(pairing)

    merged: dict[int, Merged] = {}
    for product, matrix_at, bias_at in placed:
        plan, x, dy = product.plan, product.x_at, product.dy_at
        sides = dy if plan.dy_left else x, dy if plan.dy_right else x
        parts = [(plan.job, matrix_at, bias_at, sides)]
        if matrix_at and bias_at and len(pairings[matrix_at] | pairings[bias_at]) > 1:
            parts = [(plan.job._replace(bias=None), matrix_at, 0, sides)]
            parts.append((plan.bias_job, 0, bias_at, (dy, dy)))
        for job, matrix, bias, operands in parts:
            *_, strides, terms = merged.setdefault(matrix or bias, (job, matrix, bias, [], []))
            strides += job.terms
            terms += product.rows, *operands
    return list(merged.values())
