"""A Numba type for 16 fp32 values in vector registers, with the arithmetic of a float.

Kernels written on it are vectorised whatever the optimiser can prove about their pointers, and
their sums have one order on every machine.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from cuaccum.cpu.jit import OPTIONS, Jitted, intrinsic

LANES = 16

FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES // 2)

Lanes = Any  # in annotations: a value of `lanes_type`


def _vector_type(name: str, llvm_type: Any) -> Any:
    kind = type(name, (types.Type,), {})
    extending.register_model(kind)(
        lambda manager, numba_type: extending.models.PrimitiveModel(manager, numba_type, llvm_type)
    )
    return kind(name)


lanes_type = _vector_type("Lanes", FLOATS)
_sums_type = _vector_type("Sums", _DOUBLES)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def indexes(values: Any) -> Any:
    return ir.Constant(ir.VectorType(ir.IntType(32), len(values)), list(values))


def words(value: int) -> Any:
    return WORDS([value] * LANES)


def spread(builder: Any, scalar: Any) -> Any:
    """One fp32 in every lane."""
    first = builder.insert_element(FLOATS(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, indexes([0] * LANES))


def _as_lanes(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == lanes_type:
        return value
    return spread(builder, context.cast(builder, value, numba_type, types.float32))


def elementwise(emit: Callable[..., Any], result: Any = lanes_type) -> Callable[..., Any]:
    """An intrinsic's definition for these argument types, with numbers repeated over the lanes."""

    def define(*arg_types: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(args, signature.args, strict=True)
            return emit(builder, *(_as_lanes(context, builder, *pair) for pair in pairs))

        return result(*arg_types), codegen

    return define


def _unary(emit: Callable[..., Any], result: Any = lanes_type) -> Jitted:
    return intrinsic(lambda _, a: elementwise(emit, result)(a))


def _binary(emit: Callable[..., Any], result: Any = lanes_type) -> Jitted:
    return intrinsic(lambda _, a, b: elementwise(emit, result)(a, b))


def _overload(operation: Any, instruction: str) -> None:
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b))
    extending.overload(operation, jit_options={"forceinline": True, **OPTIONS})(
        lambda a, b: (lambda a, b: apply(a, b)) if lanes_type in (a, b) else None
    )


_overload(operator.add, "fadd")
_overload(operator.sub, "fsub")
_overload(operator.mul, "fmul")
_overload(operator.truediv, "fdiv")


def _differ(builder: Any, a: Any, b: Any) -> Any:
    mask = builder.icmp_unsigned("!=", builder.bitcast(a, WORDS), builder.bitcast(b, WORDS))
    return builder.icmp_unsigned(
        "!=", builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(LANES)(0)
    )


def _sum_lanes(builder: Any, a: Any) -> Any:
    for half in 8, 4, 2, 1:
        others = builder.shuffle_vector(a, a, indexes([lane ^ half for lane in range(LANES)]))
        a = builder.fadd(a, others)
    return builder.extract_element(a, ir.IntType(32)(0))


def _where_same(builder: Any, a: Any, b: Any, same: Any) -> Any:
    mask = builder.icmp_unsigned("==", builder.bitcast(a, WORDS), builder.bitcast(b, WORDS))
    return builder.select(mask, same, b)


_multiply_add = elementwise(lambda b, *abc: call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, *abc))
multiply_add = intrinsic(lambda _, a, b, c: _multiply_add(a, b, c))  # fused, where that is faster
repeat = _unary(lambda builder, a: a)
sqrt = _unary(lambda builder, a: call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, a))
absolute = _unary(lambda builder, a: call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, a))
sum_lanes = _unary(_sum_lanes, types.float32)
# Both give `a` where it is NaN.
maximum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
minimum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
any_bit_differs = _binary(_differ, types.boolean)
# (a, b, c): c where a and b have the same bits, and b elsewhere.
where_same = intrinsic(lambda _, a, b, c: elementwise(_where_same)(a, b, c))


@intrinsic
def no_sums(_: Any) -> Any:
    """Eight fp64 running sums, at zero."""
    return _sums_type(), lambda *_: _DOUBLES(None)


@intrinsic
def add_squares(_: Any, sums: Any, values: Any) -> Any:
    """Squares are exact in fp64, and neither overflow nor underflow there."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, x = args
        for part in range(LANES // 2), range(LANES // 2, LANES):
            wide = builder.fpext(builder.shuffle_vector(x, x, indexes(part)), _DOUBLES)
            total = call(builder, f"llvm.fmuladd.v{LANES // 2}f64", _DOUBLES, wide, wide, total)
        return total

    return _sums_type(sums, values), codegen


@intrinsic
def total(_: Any, sums: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        double = ir.DoubleType()
        return call(builder, f"llvm.vector.reduce.fadd.v{LANES // 2}f64", double, double(0), *args)

    return types.float64(sums), codegen
