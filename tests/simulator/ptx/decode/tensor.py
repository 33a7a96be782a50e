"""Tensor-core and TMA instructions: only the forms that a calibration fixture covers."""

import re

from ..engine import op
from ..engine.state import WHOLE_WARP
from ..errors import Unsupported
from .memory import drop_hints, group_operation, place
from .statement import B16, PRED, U32, U64, decodes


def _registers(s, text, count):
    if len(s.vector(text)) != count:
        raise Unsupported(f"{text} should be {count} registers")
    return [s.register(name) for name in s.vector(text)]


@decodes("ldmatrix")
def load_matrices(s):
    s.need_all("sync.aligned.m8n8.x4.b16")
    data, address = s.unpack(2)
    fields = place(s, address, "shared", "shared::cta")
    if fields["space"] != op.SHARED:
        raise Unsupported("needs .shared")
    flags = op.TRANSPOSE_A * bool(s.take("trans"))
    s.emit(op.LOAD_MATRIX, outputs=_registers(s, data, 4), e=WHOLE_WARP, flags=flags, **fields)


@decodes("mma")
def multiply(s):
    s.need_all("sync.aligned.m16n8k16.row.col.f32.f32")
    kind = s.type("f16", "bf16")
    s.need(kind.name)
    d, *sources = s.unpack(4)
    if [len(s.vector(text)) for text in sources] != [4, 2, 4]:
        raise Unsupported("A, B and C should be 4, 2 and 4 registers")
    inputs = [s.value(name, U32) for text in sources for name in s.vector(text)]
    s.emit(op.MMA, outputs=_registers(s, d, 4), inputs=inputs, e=WHOLE_WARP, format=kind.format)


@decodes("wgmma")
def multiply_warpgroup(s):
    s.need_all("sync.aligned")
    action = s.need("fence", "commit_group", "wait_group", "mma_async")
    if action == "wait_group":
        return s.emit(op.WGMMA_WAIT, e=WHOLE_WARP, count=s.number(s.unpack(1)[0]))
    if action != "mma_async":
        return s.emit(op.WGMMA_FENCE if action == "fence" else op.WGMMA_COMMIT, e=WHOLE_WARP)
    n = int(s.need(*(f"m64n{n}k16" for n in (16, 32, 128, 256)))[4:-3])
    s.need("f32")
    kind = s.type("f16", "bf16")
    s.need(kind.name)
    d, a, b, keeps, *immediates = s.unpack(8)
    scale_a, scale_b, mn_major_a, mn_major_b = map(s.number, immediates)
    if (scale_a, scale_b) != (1, 1) or max(mn_major_a, mn_major_b) > 1:
        raise Unsupported("a scale other than 1, or a transpose other than 0 or 1")
    sums = _registers(s, d, n // 2)
    sources = s.value(a, U64), s.value(b, U64), s.value(keeps, PRED), WHOLE_WARP
    flags = mn_major_a * op.TRANSPOSE_A | mn_major_b * op.TRANSPOSE_B
    fields = {"count": n // 2, "flags": flags, "format": kind.format}
    return s.emit(op.WGMMA, U64, None, *sources, outputs=sums, inputs=sums, **fields)


def _sum(s, address):
    base, offset, _ = s.address(address)
    return s.compute(op.ADD, U64, base, offset) if offset else base


@decodes("cp")
def copy_tensor(s):
    if not s.take("bulk"):
        return False
    s.need("async")
    if name := group_operation(s, op.BULK_COPIES):
        return s.take("read") if name == "wait_group" else None
    s.need_all("tensor.2d")
    s.take("tile")
    drop_hints(s)
    if s.take("prefetch"):
        s.need_all("L2.global")
        code, (tensor,), shared, fields = op.TENSOR_PREFETCH, s.unpack(1), "[0]", {}
    elif s.take("reduce"):
        s.need_all("add.global.shared::cta.bulk_group")
        code, (tensor, shared), fields = op.TENSOR_ADD, s.unpack(2), {}
    elif s.need("global", "shared::cta", "shared::cluster") == "global":
        s.need_all("shared::cta.bulk_group")
        code, (tensor, shared), fields = op.TENSOR_STORE, s.unpack(2), {}
    else:
        s.need_all("global.mbarrier::complete_tx::bytes")
        code, fields = op.TENSOR_LOAD, {}
        if s.take("multicast::cluster"):
            fields = {"e": s.value(s.operands.pop(), B16), "flags": op.IN_CLUSTER}
        shared, tensor, barrier = s.unpack(3)
        fields["c"] = _sum(s, barrier)
    match = re.fullmatch(r"\[([^,]*),\s*\{([^,]*),([^,]*)\}\s*\]", tensor)
    if not match:
        raise Unsupported(f"tensor operand {tensor}")
    base, offset, _ = s.address(shared)
    coordinates = [s.value(text.strip(), U32) for text in match.groups()[1:]]
    return s.emit(
        code, a=base, offset=offset, b=_sum(s, f"[{match[1]}]"), inputs=coordinates, **fields
    )
