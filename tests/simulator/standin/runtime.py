"""cupy.cuda.runtime, and the Device class."""

from operator import index

from . import errors
from .errors import CUDARuntimeError
from .machine import GLOBAL, RELAXED, THREAD_LOCAL, current

CUDA_R_32F = 0
CUDA_R_64F = 1
CUDA_R_16F = 2
CUDA_R_16BF = 14
streamCaptureModeGlobal = GLOBAL
streamCaptureModeThreadLocal = THREAD_LOCAL
streamCaptureModeRelaxed = RELAXED
is_hip = False

_CUDA_VERSION = 13000
_MEMORY_BYTES = 16 << 30
# Per multiprocessor: shared memory in KiB, and threads.
_MULTIPROCESSORS = {
    "75": (64, 1024),
    "80": (164, 2048),
    "86": (100, 1536),
    "89": (100, 1536),
    "90": (228, 2048),
    "100": (228, 2048),
    "120": (100, 1536),
}
ARCHITECTURES = tuple(_MULTIPROCESSORS)


def _checked(device):
    if not 0 <= index(device) < current().device_count:
        raise CUDARuntimeError(errors.INVALID_DEVICE, f"there is no device {device}")
    return index(device)


def getDeviceCount():
    return current().device_count


def getDevice():
    return current().thread.device


def setDevice(device):
    thread = current().thread
    thread.device, thread.has_context = _checked(device), True
    current().contexts.add(thread.device)


def deviceSynchronize():
    machine = current()
    machine.synchronize("deviceSynchronize", machine.timelines(getDevice()))


def streamIsCapturing(stream):
    machine = current()
    timeline = machine.timeline(index(stream))
    if timeline.ptr == 0 and any(s.blocking and s.capture for s in machine.timelines(getDevice())):
        reason = "the default stream is queried while a blocking stream is captured"
        raise CUDARuntimeError(errors.CAPTURE_IMPLICIT, reason)
    if timeline.capture and timeline.capture.invalid:
        raise RuntimeError("an error has ruined the stream's capture")
    return timeline.capture is not None


def driverGetVersion():
    return _CUDA_VERSION


def runtimeGetVersion():
    return _CUDA_VERSION


def memGetInfo():
    machine = current()
    with machine.lock:
        used = sum(allocation.size for allocation in machine.heap.live(getDevice()))
    return _MEMORY_BYTES - used, _MEMORY_BYTES


def getDeviceProperties(device):
    arch, attributes = current().arch, Device(device).attributes
    return {
        "name": f"Simulated sm_{arch}".encode(),
        "totalGlobalMem": _MEMORY_BYTES,
        "major": int(arch[:-1]),
        "minor": int(arch[-1]),
        "multiProcessorCount": attributes["MultiProcessorCount"],
        "l2CacheSize": attributes["L2CacheSize"],
        "warpSize": attributes["WarpSize"],
        "maxThreadsPerBlock": attributes["MaxThreadsPerBlock"],
        "maxThreadsPerMultiProcessor": attributes["MaxThreadsPerMultiProcessor"],
        "regsPerMultiprocessor": attributes["MaxRegistersPerMultiprocessor"],
        "sharedMemPerBlock": attributes["MaxSharedMemoryPerBlock"],
        "sharedMemPerBlockOptin": attributes["MaxSharedMemoryPerBlockOptin"],
        "sharedMemPerMultiprocessor": attributes["MaxSharedMemoryPerMultiprocessor"],
    }


class Device:
    def __init__(self, device=None):
        self.id = getDevice() if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    __hash__ = None

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        outer = getDevice()
        if outer != self.id:
            setDevice(self.id)
        current().thread.outer_devices.append(outer)
        return self

    def __exit__(self, *args):
        setDevice(current().thread.outer_devices.pop())

    def use(self):
        setDevice(self.id)
        return self

    def synchronize(self):
        with self:
            deviceSynchronize()

    @property
    def compute_capability(self):
        _checked(self.id)
        return current().arch

    @property
    def mem_info(self):
        with self:
            return memGetInfo()

    @property
    def attributes(self):
        arch = self.compute_capability
        shared_kib, threads = _MULTIPROCESSORS[arch]
        reserved = 0 if arch == "75" else 1024
        return {
            "MultiProcessorCount": current().sm_count,
            "L2CacheSize": 64 << 10,  # tiny, so that a benchmark's inputs outgrow it at toy size
            "WarpSize": 32,
            "MaxThreadsPerBlock": 1024,
            "MaxThreadsPerMultiProcessor": threads,
            "MaxRegistersPerMultiprocessor": 65536,
            "MaxGridDimX": 2**31 - 1,
            "MaxGridDimY": 65535,
            "MaxGridDimZ": 65535,
            "MaxBlockDimX": 1024,
            "MaxBlockDimY": 1024,
            "MaxBlockDimZ": 64,
            "MaxSharedMemoryPerBlock": 48 << 10,
            "MaxSharedMemoryPerBlockOptin": (shared_kib << 10) - reserved,
            "MaxSharedMemoryPerMultiprocessor": shared_kib << 10,
            "ReservedSharedMemoryPerBlock": reserved,
        }


def get_device_id():
    return getDevice()


def get_compute_capability():
    return current().arch


def is_available():
    return getDeviceCount() > 0
