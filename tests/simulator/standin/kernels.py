"""RawModule and its kernels: compiled by the real NVRTC, run by the PTX interpreter."""

import math
import re
from functools import cache
from itertools import pairwise
from operator import index
from pathlib import Path

import numpy as np

from tests.simulator import nvrtc

from . import errors
from .array import ndarray
from .counters import Launch
from .errors import CompileException, CUDADriverError, Hazard
from .heap import Use
from .machine import Done, Work, current
from .pointers import MemoryPointer
from .runtime import Device


@cache
def _parse(text):
    from tests.simulator import ptx  # slow to import, and many tests launch nothing

    return ptx.Module(text)


_resources = cache(nvrtc.Resources)


def pack(argument):
    """The bytes that CuPy passes for an argument. It never looks at the kernel's signature."""
    if argument is None:
        return bytes(8)
    if isinstance(argument, ndarray):
        argument = argument.data
    if isinstance(argument, MemoryPointer):
        return np.uint64(argument.ptr).tobytes()
    if isinstance(argument, np.ndarray) and argument.size != 1:
        raise TypeError(f"a numpy.ndarray of shape {argument.shape} cannot be passed by value")
    if isinstance(argument, np.ndarray | np.generic):
        return argument.tobytes()
    if type(argument) is int:
        return (np.uint64 if argument >= 2**63 else np.int64)(argument).tobytes()
    if type(argument) in (bool, float, complex):
        return np.array(argument).tobytes()
    raise TypeError(f"Unsupported type {type(argument)}")


class RawModule:
    def __init__(self, *, code=None, path=None, options=()):
        if (code is None) == (path is None):
            raise TypeError("Exactly one of `code` and `path` keyword arguments must be given.")
        if type(path if code is None else code) is not str or type(options) is not tuple:
            raise TypeError("code and path must be str, and options a tuple")
        self.code, self.file_path, self.options = code, path, options
        self._build = None

    def compile(self, log_stream=None):
        if self._build is None:
            self._build = self._load() if self.code is None else self._compile()

    def _compile(self):
        try:
            return nvrtc.build(self.code, current().arch, self.options)
        except nvrtc.CompileError as error:
            raise CompileException(str(error)) from None

    def _load(self):
        path = Path(self.file_path)
        if not path.is_file():
            raise CUDADriverError(errors.FILE_NOT_FOUND, self.file_path)
        build = nvrtc.build_of_cubin(path.read_bytes())
        if build is None:
            raise Hazard(f"{path} is not a whole cubin that NVRTC made under a simulator")
        target = re.search(r"^\.target sm_(\d+)", build.ptx, re.MULTILINE)[1]
        if target != current().arch:
            reason = f"the cubin is for sm_{target}, and the device is sm_{current().arch}"
            raise CUDADriverError(errors.NO_BINARY_FOR_GPU, reason)
        return build

    def get_function(self, name):
        self.compile()
        if name not in _parse(self._build.ptx).kernels:
            raise CUDADriverError(errors.NOT_FOUND, f"there is no kernel {name}")
        return RawKernel(self._build, name)


class RawKernel:
    """Only `RawModule.get_function` makes these."""

    def __init__(self, build, name):
        self.name = name
        self._kernel = _parse(build.ptx).kernels[name]
        self._usage = _resources(build.log)[name]

    def __call__(self, grid, block, args, *, shared_mem=0, stream=None):
        if not (isinstance(grid, tuple) and isinstance(block, tuple)):
            raise TypeError("grid and block must be tuples")
        # CuPy turns a dimension of 0 into 1, silently.
        grid, block = ([max(1, index(n)) for n in (*shape, 1, 1)[:3]] for shape in (grid, block))
        packed = [pack(argument) for argument in args]
        self._check(grid, block, packed, index(shared_mem))
        launch = _Launcher(self, tuple(grid), tuple(block), packed, shared_mem)
        current().submit(Work(f"kernel {self.name}", launch), stream)

    def _check(self, grid, block, packed, shared_mem):
        sizes, declared = [len(data) for data in packed], list(self._kernel.parameter_sizes)
        if sizes != declared:
            raise Hazard(f"{self.name} takes arguments of {declared} bytes, and is given {sizes}")
        limits = Device().attributes
        for kind, shape in (("Grid", grid), ("Block", block)):
            for axis, length in zip("XYZ", shape, strict=True):
                if length > limits[f"Max{kind}Dim{axis}"]:
                    raise CUDADriverError(errors.INVALID_VALUE, f"{kind} {shape} is too large")
        if math.prod(block) > self.max_threads_per_block:
            reason = f"{self.name} takes at most {self.max_threads_per_block} threads, not {block}"
            raise CUDADriverError(errors.INVALID_VALUE, reason)
        if not 0 <= shared_mem <= self.max_dynamic_shared_size_bytes:
            reason = (
                f"{self.name} asks for {shared_mem} bytes of dynamic shared memory, and its "
                f"max_dynamic_shared_size_bytes is {self.max_dynamic_shared_size_bytes}"
            )
            raise CUDADriverError(errors.INVALID_VALUE, reason)

    @property
    def _on_this_device(self):
        return id(self._kernel), current().thread.device

    @property
    def max_dynamic_shared_size_bytes(self):
        default = Device().attributes["MaxSharedMemoryPerBlock"] - self.shared_size_bytes
        return current().shared_memory_limits.get(self._on_this_device, default)

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size):
        room = Device().attributes["MaxSharedMemoryPerBlockOptin"] - self.shared_size_bytes
        if not 0 <= size <= room:
            reason = f"{self.name} has room for {room} bytes of dynamic shared memory, not {size}"
            raise CUDADriverError(errors.INVALID_VALUE, reason)
        current().shared_memory_limits[self._on_this_device] = size

    @property
    def shared_size_bytes(self):
        return self._usage.static_shared_bytes

    @property
    def local_size_bytes(self):
        return self._usage.stack_bytes

    @property
    def num_regs(self):
        return self._usage.registers

    @property
    def max_threads_per_block(self):
        # Each quarter of a multiprocessor gives its warps registers in eights.
        warps = 4 * (16384 // (32 * math.ceil(self.num_regs / 8) * 8))
        return min(self._kernel.max_threads or 1024, 32 * warps, 1024)

    @property
    def attributes(self):
        names = (
            "max_threads_per_block",
            "shared_size_bytes",
            "local_size_bytes",
            "num_regs",
            "max_dynamic_shared_size_bytes",
        )
        return {name: getattr(self, name) for name in names}


class _Launcher:
    """One launch with its arguments frozen, which a graph may run many times."""

    def __init__(self, function, grid, block, packed, shared_bytes):
        self.name, self.kernel, self.usage = function.name, function._kernel, function._usage
        self.grid, self.block = grid, block
        self.packed, self.shared_bytes = packed, shared_bytes

    def __call__(self, timeline):
        from tests.simulator import ptx

        machine = current()
        with machine.lock:
            live = machine.heap.live(timeline.device)
            seed = machine.seed + next(machine.launch_numbers)
        schedules = list(ptx.SCHEDULES)
        schedule = machine.schedule or schedules[seed % len(schedules)]
        pieces = [(whole, *piece) for whole in live for piece in pairwise(whole.cuts)]
        ranges = [(whole.start + start, whole.start + end) for whole, start, end in pieces]
        ranges += [np.lib.array_utils.byte_bounds(host) for host in machine.pinned]
        order = sorted(range(len(ranges)), key=ranges.__getitem__)
        pieces = [pieces[i] if i < len(pieces) else None for i in order]
        ranges = np.array(sorted(ranges), np.int64).reshape(-1, 2)
        counts = self.kernel.launch(
            self.grid, self.block, self.packed, self.shared_bytes, ranges, schedule, seed,
            traced=machine.traced,
        )  # fmt: skip
        record = Launch(
            self.name, self.grid, self.block, self.shared_bytes, timeline.ptr, counts, self.usage
        )
        return Done(_uses(pieces, counts), "launches", record, int(counts.instructions))


def _uses(pieces, counts):
    uses = []
    for writes, traffic in enumerate([counts.read_by_allocation, counts.written_by_allocation]):
        for number in np.flatnonzero(traffic):
            if pieces[number] is None:  # pinned host memory, which kernels can reach
                continue
            allocation, start, end = pieces[number]
            view = allocation.bytes[start:end]
            uses.append(Use(allocation, view, bool(writes), int(traffic[number])))
    return uses
