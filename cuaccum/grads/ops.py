"""The stateless calls: each checks its arguments once, then calls a back end."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from cuaccum import arrays
from cuaccum.arguments import Arguments, as_fp32, copied, flag, lists
from cuaccum.arrays import Array, sum_dtype
from cuaccum.grads.grouped import add_all
from cuaccum.grads.parameter import Parameter, accumulate_pairs, locked, refuse_overwrite
from cuaccum.grads.products import Product, weight_shape
from cuaccum.tables import Span, span_table

_NAMES = "x", "dy", "dweight", "dbias"


def linear_grad_add(
    x: Any,
    dy: Any,
    dweight: Any = None,
    dbias: Any = None,
    *,
    has_bias: bool = False,
    layout: str = "in_out",
    multi_precision: bool = True,
    overwrite: bool = False,
    kernel: str = "auto",
) -> tuple[Any, Any]:
    """Add `xᵀ·dy` to `dweight` and the column sums of `dy` to `dbias`; return the two.

    `x` is [..., in] and `dy` is [..., out], both fp16, bf16, fp32 or fp64. `dweight` is [in, out],
    or torch's [out, in] with `layout="out_in"`, and `dbias` is [out]. Sums are fp32 (fp64 for fp64
    inputs), with no 16-bit rounding between.

    A given accumulator is added to in place, or set if `overwrite`. None allocates one, for the
    bias only if `has_bias`. Accumulators are fp32; `multi_precision=False` allocates and admits
    the inputs' dtype. A Parameter stands for its `main_grad`. `kernel` can name a CUDA kernel.
    """
    set_matrix = set_bias = overwrite is not False and flag("overwrite", overwrite)
    if overwrite:
        refuse_overwrite("dweight", dweight)
        refuse_overwrite("dbias", dbias)
    product = Product(x, dy, dweight, dbias, layout, multi_precision, _NAMES)
    if dweight is None or (dbias is None and has_bias):
        plan = product.plan
        dtype = sum_dtype(plan.dtype) if multi_precision else plan.dtype
        with plan.backend.activated():
            if dweight is None:
                shape = weight_shape(plan.inputs, plan.outputs, layout)
                dweight, set_matrix = plan.backend.empty(shape, dtype), True
            if dbias is None and has_bias:
                dbias, set_bias = plan.backend.empty(plan.outputs, dtype), True
        product = Product(x, dy, dweight, dbias, layout, multi_precision, _NAMES)
    product.add(kernel, set_matrix, set_bias)
    if isinstance(dweight, Parameter):
        dweight = dweight.visible_grad()
    return dweight, dbias.visible_grad() if isinstance(dbias, Parameter) else dbias


def _main_grad(value: Any) -> Any:
    return value.main_grad if isinstance(value, Parameter) else value


def linear_grad_add_grouped(
    xs: Iterable[Any],
    dys: Iterable[Any],
    dweights: Iterable[Any],
    dbiases: Iterable[Any] | None = None,
    *,
    layout: str = "in_out",
    overwrite: bool = False,
) -> None:
    """`linear_grad_add` for many products, in one launch on a GPU.

    Products may differ in every size, zero rows included. Several may name one accumulator: they
    are summed first, so it is read and written once, and `overwrite` sets it to their sum. The
    accumulators are fp32 (fp64 for fp64 inputs) or Parameters; an item of `dbiases` may be None.
    """
    xs, dys, dweights = lists(xs=xs, dys=dys, dweights=dweights)
    dbiases = [None] * len(xs) if dbiases is None else lists(xs=xs, dbiases=dbiases)[1]
    products = []
    for i, (x, dy, dweight, dbias) in enumerate(zip(xs, dys, dweights, dbiases, strict=True)):
        if dweight is None:
            raise TypeError(f"dweights[{i}] must be an array or a Parameter, not None")
        names = f"xs[{i}]", f"dys[{i}]", f"dweights[{i}]", f"dbiases[{i}]"
        if flag("overwrite", overwrite):
            refuse_overwrite(names[2], dweight)
            refuse_overwrite(names[3], dbias)
        products.append(Product(x, dy, dweight, dbias, layout, True, names))
    add_all(products, overwrite=overwrite)


def accumulate(
    main_grads: Iterable[Any], grads: Iterable[Any], *, scale: Any = 1.0, overwrite: bool = False
) -> None:
    """Add `scale * grads[i]` to `main_grads[i]` in place, or set it to that if `overwrite`.

    `main_grads` are fp32 arrays or Parameters. `grads` have the same shapes, in fp16, bf16 or fp32.
    `scale` is a number, or an array of one element on the same device.
    """
    pairs = enumerate(zip(*lists(main_grads=main_grads, grads=grads), strict=True))
    named = [(f"main_grads[{i}]", main, f"grads[{i}]", grad) for i, (main, grad) in pairs]
    accumulate_pairs(named, scale, flag("overwrite", overwrite))


@contextmanager
def _present(call: Arguments, grads: Iterable[Any]) -> Iterator[list[tuple[str, Any]]]:
    """Each gradient that there is, with its name. No step moves or uses up a sum meanwhile."""
    named, (grads,) = [], lists(grads=grads)
    with locked(grad for grad in grads if isinstance(grad, Parameter)):
        for i, grad in enumerate(grads):
            if isinstance(grad, Parameter):
                call.join(f"grads[{i}]", grad.view)
            if (grad := _main_grad(grad)) is not None:
                named.append((f"grads[{i}]", grad))
        yield named


def grad_norm(grads: Iterable[Any]) -> Array:
    """The L2 norm of all the gradients together, as a 0-d fp32 array on their device.

    `grads` are fp16, bf16 or fp32 arrays of any shapes, or Parameters. None counts as zero.
    """
    call = Arguments()
    with _present(call, grads) as present:
        views = [call.read(*named) for named in present]
        with call.running() as backend:
            dense = [view if arrays.is_dense(view) else copied(backend, view) for view in views]
            return backend.norm(span_table(Span(array, array) for array in dense))


def unscale(grads: Iterable[Any], loss_scale: Any) -> Array:
    """Divide the gradients in place. Return a 0-d bool array: is any result not finite?

    `grads` are as for `grad_norm`. `loss_scale` is a positive number, or an array of one element
    on the same device. An optimizer with a scaler does this itself, inside its step.
    """
    call = Arguments()
    with _present(call, grads) as present:
        views = [call.write(*named) for named in present]
        loss_scale = call.scalar("loss_scale", loss_scale, "(0, inf)")
        with call.running() as backend:
            spans = span_table(Span(view, view) for view in views)
            return backend.unscale(spans, as_fp32(backend, loss_scale))
