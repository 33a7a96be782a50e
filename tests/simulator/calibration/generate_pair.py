"""Compiles the fixture of generated_pair.json. Needs Triton 3.9.0, but no GPU."""

import json
import os

import triton
from generate import HERE, compile_fixture, ring_params
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

TILE_P, TILE_Q, DEPTH = map(gl.constexpr, (128, 128, 64))


@gluon.jit
def pair(a, b, c, R):
    """c = a.T @ b, by two blocks that each take half of a tile's rows, and share b by multicast."""
    left = gl.allocate_shared_memory(a.dtype, [DEPTH, TILE_P], a.layout)
    right = gl.allocate_shared_memory(b.dtype, [DEPTH, TILE_Q], b.layout)
    full, free = mbarrier.allocate_mbarrier(), mbarrier.allocate_mbarrier()
    both_done = mbarrier.allocate_mbarrier(two_ctas=True)  # in the first block
    mbarrier.init(full, count=1)
    mbarrier.init(free, count=1)
    mbarrier.init(both_done, count=1)

    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE_Q, 16], [[1, 0]])
    sums = gl.zeros([TILE_P, TILE_Q], gl.float32, layout)
    p, q = gl.program_id(0) * TILE_P, gl.program_id(1) * TILE_Q
    for step in range(gl.cdiv(R, DEPTH)):
        mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [step * DEPTH, p], full, left)
        tma.async_load(b, [step * DEPTH, q], full, right, multicast=True)
        mbarrier.wait(full, step & 1, deps=[left, right])
        sums = hopper.warpgroup_mma(left.permute((1, 0)), right, sums)
        mbarrier.arrive(both_done)
        mbarrier.wait(both_done, step & 1)
        mbarrier.arrive(free, from_cta=0)
        mbarrier.wait(free, step & 1)

    buffer = gl.allocate_shared_memory(gl.float32, [TILE_P, TILE_Q], c.layout, sums)
    hopper.fence_async_shared()
    tma.async_store(c, [p, q], buffer)
    tma.store_wait(0)


def descriptor(element, bits, rows, columns, blocks):
    layout = gl.NVMMASharedLayout(128, bits, rank=2, cga_layout=blocks)
    return f"tensordesc<{element}[{rows.value}, {columns.value}],{layout!r}>"


if __name__ == "__main__":
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # it would hold this file's path
    kinds = {
        "a": descriptor("bf16", 16, DEPTH, TILE_P, [[0, 1]]),
        "b": descriptor("bf16", 16, DEPTH, TILE_Q, [[0, 0]]),
        "c": descriptor("fp32", 32, TILE_P, TILE_Q, [[1, 0]]),
        "R": "i32",
    }
    about = {
        "overwrites": True,
        "cluster": 2,
        "tile": [TILE_P.value, TILE_Q.value, DEPTH.value],
        "size_multiples": {"P": 8, "Q": 8, "R": 1},
    }
    fixture = compile_fixture("atb_pair", GluonASTSource(pair, kinds), 90, ring_params, about)
    manifest = {"triton": triton.__version__, "fixtures": {"atb_pair": fixture}}
    (HERE / "generated_pair.json").write_text(json.dumps(manifest, indent=1) + "\n")
