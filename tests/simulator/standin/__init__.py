"""A stand-in for the part of CuPy that cuaccum uses, so that the CUDA back end runs with no GPU.

    with Simulator(arch=80) as sim:          # `import cupy` now gives the stand-in
        grads = [sim.array(host)]
        with sim.count() as counted:
            norm = cuaccum.grad_norm(grads)
        assert counted.host_waits == []
        print(counted.kernel_names, counted.bytes_read(grads[0]), sim.host(norm))

What CuPy or CUDA refuses raises what they raise. What they would let through to give a wrong
result raises Hazard, Race or the interpreter's Fault.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from tests.simulator import nvrtc

from . import c_cublas, driver, machine, modules, pointers, runtime
from .array import allocate_like
from .counters import Count, Launch
from .errors import Hazard, Race

__all__ = ["Count", "Hazard", "Launch", "Race", "Simulator"]


class Simulator(machine.Machine):
    """A computer with simulated GPUs, installed for the length of a `with` block.

    `schedule` names one of the interpreter's warp schedules, and may be changed at any time. None
    rotates through them from launch to launch. `cublas` says whether that library is installed.
    """

    name = "sim"

    def __init__(
        self,
        *,
        arch=80,
        sm_count=4,
        devices=2,
        cublas=False,
        schedule=None,
        seed=0,
        nccl_timeout=60.0,
    ):
        if str(arch) not in runtime.ARCHITECTURES:
            raise ValueError(f"arch must be one of {runtime.ARCHITECTURES}, not {arch}")
        super().__init__(str(arch), sm_count, devices, cublas, schedule, seed, nccl_timeout)

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(nvrtc.watching_cubins())
            stack.enter_context(driver.swapped_in())
            stack.enter_context(c_cublas.swapped_in())
            self.xp = stack.enter_context(modules.swapped_in())
            machine.installed.append(self)
            stack.callback(machine.installed.pop)
            self._uninstall = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._uninstall.close()

    def array(self, host):
        """A dense copy in the same axis order, as if uploaded long ago: no stream need wait."""
        host = np.asarray(host)
        result = allocate_like(host, host.dtype, "K", pointers.settled_memory(host.nbytes))
        result._host[...] = host
        return result

    def host(self, array):
        """A NumPy copy, read on the current stream like any other download."""
        return array.get()

    def run_ranks(self, size, function):
        """`[function(rank) for rank in range(size)]`, each on its own thread and device."""

        def on_own_device(rank):
            with runtime.Device(rank):
                return function(rank)

        with ThreadPoolExecutor(size) as pool:
            ranks = [pool.submit(on_own_device, rank) for rank in range(size)]
        failures = [rank.exception() for rank in ranks if rank.exception()]
        if failures:
            # One rank's error leaves the others waiting in vain: report the cause.
            raise min(failures, key=lambda failure: isinstance(failure, Hazard))
        return [rank.result() for rank in ranks]
