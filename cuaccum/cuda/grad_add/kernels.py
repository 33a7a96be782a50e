"""Our grad-add kernels as the host sees them. The numbers repeat those in the .cu files."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from cuaccum.arrays import BFLOAT16, DTYPE_CODES, FLOAT16, FLOAT64, Dtype
from cuaccum.cuda import compiler
from cuaccum.cuda.device import Gpu


class Capacity(NamedTuple):
    """How much a kernel's table holds. A launch copies all of it, used or not."""

    jobs: int
    terms: int


SINGLE, FEW = Capacity(1, 1), Capacity(8, 8)
GROUP = Capacity(128, 400)  # a kernel's parameters may total 32,764 bytes


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    dtypes: tuple[Dtype, ...]
    lowest_arch: int
    threads: int
    depth: int  # rows in a step
    # Two estimates, which only decide where rows are split:
    saturating_blocks: int  # how many keep one multiprocessor busy
    overhead: int  # the time to start and finish a block, or to combine slices, in steps
    capacities: tuple[Capacity, ...] = (SINGLE, FEW, GROUP)  # a launch takes the first that fits
    exact_arch: str | None = None
    prefetches: bool = False  # its part of the accumulator, into L2
    cluster: int = 1  # blocks that share their loads of the right input

    @property
    def uses_tma(self) -> bool:
        return self.name == WGMMA.name

    @property
    def filename(self) -> str:
        return f"{self.name}.cu"

    def tile(self, dtype: Dtype, rows: int) -> tuple[int, int]:
        """The part of the output that one block sums."""
        if self is COLUMNS:
            # Four rows for each thread, but at least 128 bytes of each row for the block.
            layers = min(32, 1 << (max(rows - 1, 0) // 4).bit_length())
            return 1, self.threads // layers * 16 // dtype.itemsize
        if self.uses_tma:
            return 128, 256
        if self is MMA:
            return 128, 128
        return (32, 64) if dtype == FLOAT64 else (64, 128)


_HALVES = (FLOAT16, BFLOAT16)
SIMT = Kernel(
    "grad_add_simt",
    tuple(DTYPE_CODES),
    lowest_arch=75,
    threads=128,
    depth=8,
    saturating_blocks=2,
    overhead=8,
)
MMA = Kernel(
    "grad_add_mma",
    _HALVES,
    lowest_arch=80,
    threads=128,
    depth=32,
    saturating_blocks=1,
    overhead=16,
)
WGMMA = Kernel(
    "grad_add_wgmma",
    _HALVES,
    lowest_arch=90,
    threads=352,
    depth=64,
    saturating_blocks=1,
    overhead=8,
    capacities=(SINGLE, FEW, Capacity(32, 80)),  # each job and operand has a 128-byte tensor map
    exact_arch="90a",
)
COLUMNS = Kernel(
    "grad_add_columns",
    tuple(DTYPE_CODES),
    lowest_arch=75,
    threads=256,
    depth=256,
    saturating_blocks=2,
    overhead=2,
)
OURS = {
    "simt": SIMT,
    "mma": MMA,
    "wgmma": WGMMA,
    "wgmma_prefetch": replace(WGMMA, prefetches=True),
    "wgmma_pair": replace(WGMMA, prefetches=True, cluster=2),
}

MMA_STAGES = (3, 4)
_MMA_STAGE_BYTES = 16 * 1024
_WGMMA_SHARED_BYTES = (4 * 48 + 32 + 1) * 1024 + 64  # ring, sums, slack for alignment, barriers


def macros(kernel: Kernel, dtype: Dtype, capacity: Capacity) -> dict[str, object]:
    hopper = {"PREFETCH": int(kernel.prefetches), "CLUSTER": kernel.cluster}
    table = {"INPUT": DTYPE_CODES[dtype], "JOBS": capacity.jobs, "TERMS": capacity.terms}
    return {**table, **(hopper if kernel.uses_tma else {})}


@cache
def load(gpu: Gpu, kernel: Kernel, dtype: Dtype, capacity: Capacity) -> tuple[Any, int]:
    """The compiled kernel, ready to launch on this GPU, and its bytes of dynamic shared memory."""
    defines, shared_bytes = macros(kernel, dtype, capacity), 0
    if kernel is MMA:
        # As deep a ring as lets two blocks share a multiprocessor. CUDA keeps 1 KB for each.
        fitting = (gpu.max_shared_bytes - 1024) // (2 * _MMA_STAGE_BYTES)
        defines["STAGES"] = stages = max(min(fitting, MMA_STAGES[-1]), MMA_STAGES[0])
        shared_bytes = stages * _MMA_STAGE_BYTES
    elif kernel.uses_tma:
        shared_bytes = _WGMMA_SHARED_BYTES
    if kernel.exact_arch:
        function = compiler.kernel_for(kernel.exact_arch, kernel.filename, kernel.name, **defines)
    else:
        function = compiler.kernel(kernel.filename, kernel.name, **defines)
    if shared_bytes:
        function.max_dynamic_shared_size_bytes = shared_bytes
    return function, shared_bytes
