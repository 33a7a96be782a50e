"""Compiles the fixtures of generated.json. Needs Triton 3.6.0, but no GPU."""

import json
import os
import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

HERE = Path(__file__).parent
TILE_P, TILE_Q, DEPTH, STAGES = map(tl.constexpr, (128, 256, 64, 3))
GROUP_ROWS, OUT_ROWS, OUT_COLUMNS = map(tl.constexpr, (64, 64, 32))
SMALL_TILE, SMALL_DEPTH = map(tl.constexpr, (64, 32))


@triton.jit
def _load_rows(matrix, rows, columns, height, width):
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None] * width + columns[None, :], inside, 0.0)


@triton.jit
def plain(a, b, c, R, P, Q):
    """c += a.T @ b, through pointers."""
    p = tl.program_id(0) * SMALL_TILE + tl.arange(0, SMALL_TILE)
    q = tl.program_id(1) * SMALL_TILE + tl.arange(0, SMALL_TILE)
    sums = _load_rows(c, p, q, P, Q)
    for step in range(tl.cdiv(R, SMALL_DEPTH)):
        rows = step * SMALL_DEPTH + tl.arange(0, SMALL_DEPTH)
        sums = tl.dot(_load_rows(a, rows, p, R, P).T, _load_rows(b, rows, q, R, Q), sums)
    tl.store(c + p[:, None] * Q + q[None, :], sums, (p < P)[:, None] & (q < Q)[None, :])


@gluon.jit
def _produce(a, b, lefts, rights, full, empty, R):
    for step in range(gl.cdiv(R, DEPTH)):
        stage, row = step % STAGES, step * DEPTH
        landed = full.index(stage)
        mbarrier.wait(empty.index(stage), (step // STAGES & 1) ^ 1)
        mbarrier.expect(landed, 2 * a.block_type.nbytes + b.block_type.nbytes)
        for group in gl.static_range(2):
            p = gl.program_id(0) * TILE_P + group * GROUP_ROWS
            tma.async_copy_global_to_shared(a, [row, p], landed, lefts.index(2 * stage + group))
        tma.async_copy_global_to_shared(
            b, [row, gl.program_id(1) * TILE_Q], landed, rights.index(stage)
        )


@gluon.jit
def _consume(c, lefts, rights, full, empty, R, group: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE_Q, 16])
    sums = gl.zeros([GROUP_ROWS, TILE_Q], gl.float32, layout)
    for step in range(gl.cdiv(R, DEPTH)):
        stage = step % STAGES
        mbarrier.wait(full.index(stage), step // STAGES & 1)
        left = lefts.index(2 * stage + group).permute((1, 0))
        started = hopper.warpgroup_mma(left, rights.index(stage), sums, is_async=True)
        sums = hopper.warpgroup_mma_wait(1, deps=[started])
        mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES), pred=step > 0)
    sums = hopper.warpgroup_mma_wait(0, deps=[sums])

    # The sums leave in narrow boxes, through two buffers.
    buffers = gl.allocate_shared_memory(gl.float32, [2, OUT_ROWS, OUT_COLUMNS], c.layout)
    boxes = (sums,)
    for _ in gl.static_range(3):
        halves = ()
        for i in gl.static_range(len(boxes)):
            pairs = boxes[i].reshape([GROUP_ROWS, 2, boxes[i].shape[1] // 2]).permute((0, 2, 1))
            halves += gl.split(pairs)
        boxes = halves
    p = gl.program_id(0) * TILE_P + group * GROUP_ROWS
    for i in gl.static_range(len(boxes)):
        buffer = buffers.index(i % 2)
        tma.store_wait(1)
        buffer.store(boxes[i])
        hopper.fence_async_shared()
        tma.async_copy_shared_to_global(c, [p, gl.program_id(1) * TILE_Q + i * OUT_COLUMNS], buffer)
    tma.store_wait(0)


@gluon.jit
def ring(a, b, c, R):
    """c = a.T @ b, by a producer warp and two consumer warpgroups that meet at mbarriers."""
    lefts = gl.allocate_shared_memory(a.dtype, [2 * STAGES, DEPTH, GROUP_ROWS], a.layout)
    rights = gl.allocate_shared_memory(b.dtype, [STAGES, DEPTH, TILE_Q], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    gl.warp_specialize(
        [
            (_consume, (c, lefts, rights, full, empty, R, 0)),
            (_consume, (c, lefts, rights, full, empty, R, 1)),
            (_produce, (a, b, lefts, rights, full, empty, R)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 24],
    )


def compile_fixture(name, source, arch, params, about):
    options = {"num_warps": 4, "num_ctas": about.get("cluster", 1)}
    kernel = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    lines = (line.split("//")[0].rstrip() for line in kernel.asm["ptx"].splitlines())
    ptx = "\n".join(filter(None, lines)) + "\n"
    (HERE / f"{name}.ptx").write_text(ptx)
    scratch = [{"name": f"{kind}_scratch", "type": "u64"} for kind in ("global", "profile")]
    return {
        "entry": kernel.metadata.name,
        "block": [int(re.search(r"\.(?:req|max)ntid (\d+)", ptx)[1]), 1, 1],
        "shared_bytes": kernel.metadata.shared,
        "kind": "gemm",
        "majors": ["MN", "MN"],
        **about,
        "params": params(kernel.metadata) + scratch,
    }


def plain_fixture(name, dtype, arch):
    kinds = {"a": f"*{dtype}", "b": f"*{dtype}", "c": "*fp32", "R": "i32", "P": "i32", "Q": "i32"}
    aligned = {(i,): [["tt.divisibility", 16]] for i, key in enumerate(kinds) if key != "R"}
    params = [{"name": key, "type": "u64" if key in "abc" else "u32"} for key in kinds]
    about = {
        "dtype": dtype,
        "tile": [SMALL_TILE.value, SMALL_TILE.value, SMALL_DEPTH.value],
        "size_multiples": {"P": 16, "Q": 16, "R": 1},
    }
    source = ASTSource(plain, kinds, attrs=aligned)
    return compile_fixture(name, source, arch, lambda _: params, about)


def ring_params(metadata):
    params = []
    for name, descriptor in zip("abc", metadata.tensordesc_meta, strict=True):
        box = {
            "box_rows_cols": list(descriptor["block_size"]),
            "swizzle_bytes": 16 << descriptor["swizzle"],
        }
        params.append({"name": name, "type": "tensormap", **box})
        for kind, parts in ("u32", ("rows", "cols")), ("u64", ("row_stride", "col_stride")):
            params += [{"name": f"{name}_{part}", "type": kind} for part in parts]
    return [*params, {"name": "R", "type": "u32"}]


def ring_fixture(name, dtype):
    def descriptor(element, bits, rows, columns):
        layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=bits, rank=2)
        return f"tensordesc<{element}[{rows.value}, {columns.value}],{layout!r}>"

    kinds = {
        "a": descriptor(dtype, 16, DEPTH, GROUP_ROWS),
        "b": descriptor(dtype, 16, DEPTH, TILE_Q),
        "c": descriptor("fp32", 32, OUT_ROWS, OUT_COLUMNS),
        "R": "i32",
    }
    about = {
        "dtype": dtype,
        "overwrites": True,
        "tile": [TILE_P.value, TILE_Q.value, DEPTH.value],
        "size_multiples": {"P": 8, "Q": 8, "R": 1},
    }
    source = GluonASTSource(ring, kinds)
    return compile_fixture(name, source, 90, ring_params, about)


if __name__ == "__main__":
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # it would hold this file's path
    fixtures = {
        "atb_sm80_f16": plain_fixture("atb_sm80_f16", "fp16", 80),
        "atb_ring_f16": ring_fixture("atb_ring_f16", "fp16"),
    }
    manifest = {"triton": triton.__version__, "fixtures": fixtures}
    (HERE / "generated.json").write_text(json.dumps(manifest, indent=1) + "\n")
