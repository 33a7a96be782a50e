"""Which GPUs there are and what they can run. Nothing here creates a CUDA context."""

import os
from typing import TYPE_CHECKING

from cuaccum.arrays import Dtype
from cuaccum.cli.options import Refusal

if TYPE_CHECKING:
    from cuaccum.cuda import CudaBackend

_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100  # values of cudaError_t


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def why_no_gpu() -> str | None:
    """None if there is one."""
    try:
        import cupy
    except Exception as error:  # a broken installation can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return "CuPy is not installed (it comes with cuaccum's cuda12 or cuda13 extra)"
        return f"CuPy does not import: {' '.join(str(error).split())}"
    runtime = cupy.cuda.runtime
    try:
        if runtime.getDeviceCount():
            return None
    except runtime.CUDARuntimeError as error:
        if error.status == _INSUFFICIENT_DRIVER:
            if not (driver := runtime.driverGetVersion()):
                return "no NVIDIA driver was found"
            return (
                f"the NVIDIA driver is for CUDA {cuda_version(driver)}, too old for this CuPy's "
                f"{cuda_version(runtime.runtimeGetVersion())}"
            )
        if error.status != _NO_DEVICE:
            return f"CUDA does not start: {error}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hint = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
    return f"the NVIDIA driver finds no device{hint}"


def require_gpu(index: int) -> "CudaBackend":
    if reason := why_no_gpu():
        raise Refusal(f"there is no GPU: {reason}")
    import cupy

    from cuaccum.cuda import CudaBackend, backend

    if index >= (count := cupy.cuda.runtime.getDeviceCount()):
        raise Refusal(f"there is no cuda:{index}: the last GPU is cuda:{count - 1}")
    gpu = backend(index, False)
    assert isinstance(gpu, CudaBackend)
    return gpu


def kernel_obstacles(gpu: "CudaBackend", dtype: Dtype) -> dict[str, str | None]:
    """For each grad-add kernel, why it serves no inputs of this dtype here, or None."""
    from cuaccum.cuda.grad_add.choice import KERNELS, obstacle
    from cuaccum.cuda.grad_add.work import Work

    return {kernel: obstacle(kernel, gpu, Work(dtype, [], [])) for kernel in KERNELS}
