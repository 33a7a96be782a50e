"""Loads and stores of `Lanes` at raw addresses, converting from and to fp16 and bf16."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cuaccum import arrays
from cuaccum.cpu.jit import Jitted, inlined, intrinsic, is_amd, lacks_x86_feature
from cuaccum.cpu.lanes import FLOATS, LANES, WORDS, Lanes, call, lanes_type, words

FLOAT32, FLOAT16, BFLOAT16 = (
    arrays.DTYPE_CODES[dtype] for dtype in (arrays.FLOAT32, arrays.FLOAT16, arrays.BFLOAT16)
)

_AHEAD = 512  # elements
_NOT_KEPT, _INTO_L2, _INTO_L1 = 0, 2, 3  # the localities of llvm.prefetch
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)


def _converts_fp16(context: Any) -> bool:
    """Without F16C, LLVM would call conversion routines that Numba does not link."""
    return not lacks_x86_feature(context, "f16c")


def _widen_fp16(context: Any, b: Any, bits: Any) -> Any:
    if _converts_fp16(context):
        return b.fpext(b.bitcast(bits, _HALVES), FLOATS)
    whole = b.zext(bits, WORDS)
    magnitude = b.shl(b.and_(whole, words(0x7FFF)), words(13))
    # One product moves the exponent's bias, and normalises subnormals.
    finite = b.bitcast(b.fmul(b.bitcast(magnitude, FLOATS), FLOATS([2.0**112] * LANES)), WORDS)
    special = b.icmp_unsigned(">=", magnitude, words(0x7C00 << 13))
    unsigned = b.select(special, b.or_(magnitude, words(0x7F800000)), finite)
    return b.bitcast(b.or_(unsigned, b.shl(b.and_(whole, words(0x8000)), words(16))), FLOATS)


def _shift_rounding(b: Any, whole: Any, places: int) -> Any:
    """whole >> places, to nearest even."""
    odd = b.and_(b.lshr(whole, words(places)), words(1))
    return b.lshr(b.add(b.add(whole, words((1 << places - 1) - 1)), odd), words(places))


def _narrow_fp16(context: Any, b: Any, values: Any) -> Any:
    if _converts_fp16(context):
        return b.bitcast(b.fptrunc(values, _HALVES), _SHORTS)
    whole = b.bitcast(values, WORDS)
    magnitude = b.and_(whole, words(0x7FFFFFFF))
    result = _shift_rounding(b, b.sub(magnitude, words(112 << 23)), 13)
    # At 0.5, fp32's spacing is that of fp16's subnormals, so this sum does their rounding.
    shifted = b.bitcast(b.fadd(b.bitcast(magnitude, FLOATS), FLOATS([0.5] * LANES)), WORDS)
    for comparison, limit, special in (
        ("<", 113 << 23, b.sub(shifted, words(126 << 23))),
        (">=", 143 << 23, words(0x7C00)),
        (">", 0x7F800000, words(0x7E00)),
    ):
        result = b.select(b.icmp_unsigned(comparison, magnitude, words(limit)), special, result)
    return b.trunc(b.or_(result, b.and_(b.lshr(whole, words(16)), words(0x8000))), _SHORTS)


def _widen_bf16(context: Any, b: Any, bits: Any) -> Any:
    return b.bitcast(b.shl(b.zext(bits, WORDS), words(16)), FLOATS)


def _narrow_bf16(context: Any, b: Any, values: Any) -> Any:
    nearest = _shift_rounding(b, b.bitcast(values, WORDS), 16)
    is_nan = b.fcmp_unordered("uno", values, values)
    return b.trunc(b.select(is_nan, words(0x7FC0), nearest), _SHORTS)


def _unchanged(context: Any, b: Any, values: Any) -> Any:
    return values


def accessors(
    stored: Any, itemsize: int, widen: Any, narrow: Any, length: int = LANES
) -> tuple[Jitted, ...]:
    """load(address, count), store(address, count, values) and round(values) for one dtype.

    Fewer than `length` elements go through a buffer on the stack, and missing ones load as zero.
    """

    def is_whole(builder: Any, count: Any) -> Any:
        return builder.icmp_signed("==", count, count.type(length))

    def emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, count = builder.inttoptr(args[0], stored.as_pointer()), args[1]
        buffer = cgutils.alloca_once(builder, stored)
        with builder.if_then(builder.not_(is_whole(builder, count))):
            builder.store(stored(None), buffer)
            cgutils.raw_memcpy(builder, buffer, pointer, count, itemsize)
        source = builder.select(is_whole(builder, count), pointer, buffer)
        return widen(context, builder, builder.load(source, align=1))

    def emit_store(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, count = builder.inttoptr(args[0], stored.as_pointer()), args[1]
        buffer = cgutils.alloca_once(builder, stored)
        target = builder.select(is_whole(builder, count), pointer, buffer)
        builder.store(narrow(context, builder, args[2]), target, align=1)
        with builder.if_then(builder.not_(is_whole(builder, count))):
            cgutils.raw_memcpy(builder, pointer, buffer, count, itemsize)

    def emit_round(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return widen(context, builder, narrow(context, builder, args[0]))

    integer = types.int64
    return (
        intrinsic(lambda _, address, count: (lanes_type(integer, integer), emit_load)),
        intrinsic(lambda _, address, count, x: (types.void(integer, integer, x), emit_store)),
        intrinsic(lambda _, x: (lanes_type(x), emit_round)),
    )


load_fp32, store_fp32, _ = accessors(FLOATS, 4, _unchanged, _unchanged)
load_pairs = accessors(FLOATS, 2, _unchanged, _unchanged, 2 * LANES)[0]  # 16-bit, as they are
_load_fp16, _store_fp16, _round_fp16 = accessors(_SHORTS, 2, _widen_fp16, _narrow_fp16)
_load_bf16, _store_bf16, _round_bf16 = accessors(_SHORTS, 2, _widen_bf16, _narrow_bf16)


@inlined
def load(base: int, dtype: int, index: int, count: int) -> Lanes:
    if dtype == FLOAT32:
        return load_fp32(base + 4 * index, count)
    if dtype == BFLOAT16:
        return _load_bf16(base + 2 * index, count)
    return _load_fp16(base + 2 * index, count)


@inlined
def store(base: int, dtype: int, index: int, count: int, values: Lanes) -> None:
    if dtype == FLOAT32:
        store_fp32(base + 4 * index, count, values)
    elif dtype == BFLOAT16:
        _store_bf16(base + 2 * index, count, values)
    else:
        _store_fp16(base + 2 * index, count, values)


@inlined
def rounded(values: Lanes, dtype: int) -> Lanes:
    """The nearest values that `dtype` can hold."""
    if dtype == FLOAT32:
        return values
    return _round_bf16(values) if dtype == BFLOAT16 else _round_fp16(values)


def swept(body: Jitted) -> Jitted:
    """From `carry = body(carry, index, count, args)` on up to LANES elements, make
    `sweep(carry, start, stop, args)` on a range. The main loop sees a constant count.
    """
    step = inlined(body)

    def sweep(carry: Any, start: int, stop: int, args: Any) -> Any:
        while start + LANES <= stop:
            carry = step(carry, start, LANES, args)
            start += LANES
        return step(carry, start, stop - start, args) if start < stop else carry

    sweep.__qualname__ = f"{body.__qualname__}_sweep"  # cached machine code is linked by name
    return inlined(sweep)


def _prefetcher(on_amd: int, elsewhere: int) -> Jitted:
    """`f(address)` asks for a cache line. The address need not be valid."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.inttoptr(args[0], ir.IntType(8).as_pointer())
        locality = on_amd if is_amd(context) else elsewhere
        for_reading, level, as_data = map(ir.IntType(32), (0, locality, 1))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, level, as_data)

    return intrinsic(lambda _, address: (types.void(types.int64), codegen))


prefetch = _prefetcher(_INTO_L2, _INTO_L2)
_prefetch_stream = _prefetcher(_INTO_L2, _INTO_L1)
_prefetch_once = _prefetcher(_NOT_KEPT, _INTO_L1)  # on Intel, _NOT_KEPT slows a step by a third


@inlined
def look_ahead(base: int, dtype: int, index: int, last_use: bool) -> None:
    """Ask for an array's coming elements. On their last use they need not stay in cache."""
    address = base + (4 if dtype == FLOAT32 else 2) * (index + _AHEAD)
    if last_use:
        _prefetch_once(address)
    else:
        _prefetch_stream(address)


@intrinsic
def pointer_to(_: Any, address: Any, element: Any) -> Any:
    """`address` as a pointer to a NumPy scalar type, which can be indexed."""
    pointer = types.CPointer(element.instance_type)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(address, element), codegen
