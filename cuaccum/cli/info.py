"""`info`: versions, devices and the kernels in use."""

import platform
from collections import Counter
from importlib import metadata
from typing import TYPE_CHECKING

from cuaccum.arrays import CPU, DTYPE_CODES, FLOAT16
from cuaccum.backend import backend_for
from cuaccum.cli import devices
from cuaccum.cli.table import table

if TYPE_CHECKING:
    from cuaccum.cuda import CudaBackend

_REQUIRED = ("cuaccum", "numpy", "ml_dtypes", "numba", "safetensors")
_OPTIONAL = (
    *("cupy", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings"),
    *("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "nvidia-cublas", "nvidia-cublas-cu12"),
    *("torch", "jax", "mpi4py"),
)


def versions(*more: str) -> dict[str, str]:
    """Of Python and the packages that matter, read without importing them."""
    found = {"Python": platform.python_version()}
    for name in (*_REQUIRED, *_OPTIONAL, *more):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            if name not in _OPTIONAL:
                found[name] = "not installed"
    return found


def describe(gpu: "CudaBackend") -> str:
    runtime = gpu.xp.cuda.runtime
    memory = runtime.getDeviceProperties(gpu.index)["totalGlobalMem"]
    driver = devices.cuda_version(runtime.driverGetVersion())
    return (
        f"{gpu.name}, sm_{gpu.arch}, {gpu.multiprocessors} multiprocessors, "
        f"{memory / 2**30:.0f} GiB, driver for CUDA {driver}"
    )


def _kernels(gpu: "CudaBackend") -> list[tuple[str, str]]:
    from cuaccum.cuda import tuned
    from cuaccum.cuda.grad_add import KERNELS

    obstacles = {dtype: devices.kernel_obstacles(gpu, dtype) for dtype in DTYPE_CODES}
    rows = []
    for kernel in KERNELS:
        served = ", ".join(dtype.name for dtype in obstacles if not obstacles[dtype][kernel])
        rows.append((kernel, served or f"no: {obstacles[FLOAT16][kernel]}"))
    wins = Counter(ranking[0] for ranking in tuned.rankings(gpu.name).values())
    summary = ", ".join(f"{kernel} for {count}" for kernel, count in wins.most_common())
    stored = f"{summary} of {wins.total()} shape classes, in {tuned.path(gpu.name)}"
    return [*rows, ("tuned", stored if wins else "nothing yet")]


def run(require_gpu: bool) -> int:
    print(table(versions().items()), end="\n\n")
    try:
        print(f"cpu: {backend_for(CPU).name}")
    except ImportError as error:
        print(f"cpu: the back end does not import: {error}")
    if require_gpu:
        devices.require_gpu(0)
    if reason := devices.why_no_gpu():
        print(f"There is no GPU: {reason}.")
        return 0
    for index in range(devices.require_gpu(0).xp.cuda.runtime.getDeviceCount()):
        gpu = devices.require_gpu(index)
        print(f"cuda:{index}: {describe(gpu)}")
        print(table(("", *row) for row in _kernels(gpu)))
    return 0
