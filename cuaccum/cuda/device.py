"""One GPU: its properties, streams and memory."""

import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import cupy
import numpy as np

from cuaccum.arrays import Array, Dtype
from cuaccum.cuda import memory
from cuaccum.cuda.driver import capture_id, on_device, relaxed_capture

_OLDEST_CUPY = "14.2.0"  # 13 has no bfloat16, and 14.0 cannot pass a table by value
_OLDEST_DRIVER = 12010  # older ones take only 4 KB of kernel parameters

# By device and address: those that our work has gone to, whether torch's or CuPy's.
USED_STREAMS: defaultdict[int, weakref.WeakValueDictionary[int, Any]] = defaultdict(
    weakref.WeakValueDictionary
)


def is_capturing(stream: Any) -> bool:
    # The legacy stream cannot capture, and asking it while another stream does is an error.
    return bool(stream.ptr and stream.is_capturing())


class Gpu:
    xp: Any = cupy

    def __init__(self, index: int, torch: bool) -> None:
        if np.lib.NumpyVersion(cupy.__version__) < _OLDEST_CUPY:
            raise RuntimeError(
                f"GPU arrays need CuPy {_OLDEST_CUPY} or later, not {cupy.__version__}: "
                "install cuaccum's cuda12 or cuda13 extra"
            )
        try:
            properties = cupy.cuda.runtime.getDeviceProperties(index)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise RuntimeError(f"cuda:{index} cannot be used: {error}") from error
        if cupy.cuda.runtime.driverGetVersion() < _OLDEST_DRIVER:
            raise RuntimeError(f"cuda:{index} needs an NVIDIA driver for CUDA 12.1 (R530) or later")
        self.index, self.torch = index, torch
        self.name: str = properties["name"].decode()
        self.arch: int = 10 * properties["major"] + properties["minor"]
        self.multiprocessors: int = properties["multiProcessorCount"]
        self.max_shared_bytes: int = properties["sharedMemPerBlockOptin"]
        self.l2_bytes: int = properties["l2CacheSize"]
        self.lamb_order: str | None = None  # pins one, for checks and timings
        self._in_flight: deque[tuple[Any, object]] = deque()
        self._in_flight_lock = threading.Lock()
        self._in_graphs: list[object] = []  # a graph may replay at any time, so kept for good
        self._mailboxes: list[Array] = []
        self._graph_memory = memory.GraphMemory(index)
        self._torch_streams: dict[int, Any] = {}
        if torch:
            from cuaccum import torch_private

            self._torch_private = torch_private

    @contextmanager
    def activated(self) -> Iterator[None]:
        with on_device(self.index), self._on_torchs_terms() if self.torch else nullcontext():
            stream = self.stream()
            USED_STREAMS[self.index][stream.ptr] = stream
            if is_capturing(stream):
                with relaxed_capture(), nullcontext() if self.torch else self._for_graphs(stream):
                    yield
            else:
                if self._in_flight:
                    self._release_finished()
                yield

    def _for_graphs(self, stream: Any) -> Any:
        allocator = self._graph_memory.allocator(capture_id(stream.ptr), stream.ptr)
        return cupy.cuda.using_allocator(allocator)

    @contextmanager
    def _on_torchs_terms(self) -> Iterator[None]:
        """Its stream, and its allocator, which in a capture draws on that graph's own pool."""
        cupys = cupy.cuda.get_current_stream(self.index)
        self.stream().use()
        try:
            with cupy.cuda.using_allocator(self._from_torch):
                yield
        finally:
            cupys.use()

    def _from_torch(self, size: int) -> Any:
        tensor, address = self.scratch(size)
        return memory.pointer(address, size, tensor, self.index)

    def stream(self) -> Any:
        if not self.torch:
            return cupy.cuda.get_current_stream(self.index)
        address = self._torch_private.raw_stream(self.index)
        if address not in self._torch_streams:
            torchs = sys.modules["torch"].cuda.current_stream(self.index)
            self._torch_streams[address] = cupy.cuda.Stream.from_external(torchs)
        return self._torch_streams[address]

    def new_stream(self) -> Any:
        with on_device(self.index):
            return cupy.cuda.Stream(non_blocking=True)

    @contextmanager
    def using(self, stream: Any) -> Iterator[None]:
        with on_device(self.index):
            before = cupy.cuda.get_current_stream(self.index)
            stream.use()
            try:
                with self.activated():
                    yield
            finally:
                before.use()

    def scratch(self, size: int) -> tuple[object, int]:
        """Memory for the current stream's work, and its address. It may go once that is queued."""
        if self.torch:
            tensor = self._torch_private.allocate(size, self.index)
            return tensor, tensor.data_ptr()
        with self.activated() if self.capturing() else nullcontext():
            block = cupy.cuda.alloc(size)
        return block, block.ptr

    def capturing(self) -> bool:
        return is_capturing(self.stream())

    def follow(self, stream: Any) -> None:
        current = self.stream()
        if stream is current:
            return
        USED_STREAMS[self.index][current.ptr] = current
        if stream is None or stream.ptr == current.ptr:
            return
        # A graph cannot wait for work outside it; whoever launches the graph orders the two.
        if is_capturing(stream) == self.capturing():
            self.wait(self.record(stream))

    def record(self, stream: Any) -> Any:
        with on_device(self.index):
            return stream.record(cupy.cuda.Event(disable_timing=True))

    def wait(self, event: Any) -> None:
        with on_device(self.index):
            self.stream().wait_event(event)

    def keep_until_done(self, owner: object) -> None:
        if self.capturing():
            self._in_graphs.append(owner)
        else:
            self._in_flight.append((self.record(self.stream()), owner))

    def guard(self, owner: object) -> None:
        weakref.finalize(owner, self._order_all_streams).atexit = False

    def _order_all_streams(self) -> None:
        """A pool hands freed memory to the stream that allocated it, whoever still uses it."""
        streams = list(USED_STREAMS[self.index].values())
        if len(streams) < 2:
            return
        with on_device(self.index):
            if any(map(is_capturing, [self.stream(), *streams])):  # an event could ruin it
                return
            hub, *others = streams
            for other in others:
                hub.wait_event(self.record(other))
            done = self.record(hub)
            for other in others:
                other.wait_event(done)

    def _release_finished(self) -> None:
        with self._in_flight_lock, relaxed_capture():  # another stream may be being captured
            while self._in_flight and self._in_flight[0][0].done:
                self._in_flight.popleft()

    def empty(self, shape: int | tuple[int, ...], dtype: Dtype) -> Array:
        return cupy.empty(shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: Dtype) -> Array:
        array = self.empty(shape, dtype)
        array.fill(0)
        return array

    def mailbox(self, cells: int) -> Array:
        from cupyx import empty_pinned  # pinned memory has one address on the host and the GPUs

        # Never freed: a pool would hand it out again while kernels that write it are still queued.
        self._mailboxes.append(mailbox := empty_pinned(cells, np.int64))
        mailbox[...] = 0
        return mailbox

    def upload(self, target: Any, host: Array) -> None:
        if self.capturing():
            raise RuntimeError(
                "this call must copy a table or a rate to the GPU, which a CUDA graph cannot "
                "capture: run one whole step, and set the rates, before the capture"
            )
        if host.size:
            # CUDA is done with pageable memory when the call returns. The caller's may be pinned.
            host = np.array(host, order="C")
            target.data.copy_from_host_async(host.ctypes.data, host.nbytes, self.stream())

    def download(self, array: Any) -> Array:
        with self.activated():
            if self.capturing():
                raise RuntimeError("values cannot be read while a CUDA graph is being captured")
            cupy.cuda.runtime.deviceSynchronize()
            # `get` would reorder inside a stream's block, which forgets one set with `use`.
            return (array if array.flags.c_contiguous else array.copy()).get()
