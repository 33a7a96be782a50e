"""Ranks of a torch.distributed process group, as started by `torchrun`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cuaccum.arrays import CPU, Array, Dtype, import_cupy
from cuaccum.dist.communicator import Communicator
from cuaccum.dist.host import HostCommunicator, Message
from cuaccum.dist.nccl import NcclCommunicator

_TAG = 0x6361  # keeps these messages apart from the caller's own


class TorchCommunicator:
    """The ranks of a process group, by default the whole world. Making one is collective.

    If the group has NCCL, GPU buffers go through it without a copy, in the order of the current
    stream, and the host never waits. Everything else goes through its CPU back end, such as gloo.
    """

    def __init__(self, group: Any = None) -> None:
        try:
            import torch
        except ImportError as error:
            raise RuntimeError(
                f"TorchCommunicator needs PyTorch: install cuaccum's torch extra ({error})"
            ) from error
        self._torch: Any = torch
        self._dist = dist = self._torch.distributed
        if not dist.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group before TorchCommunicator")
        self._group = group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that has this rank, not {group!r:.80}")
        self.rank: int = group.rank()
        self.size: int = group.size()
        backends = dist.get_backend_config(group)  # such as "cpu:gloo,cuda:nccl"
        self._has_cpu, self._has_nccl = "cpu:" in backends, "cuda:nccl" in backends
        self.through_host = not self._has_nccl
        channel = _GroupChannel(torch, group) if self._has_cpu else _StoreChannel(group)
        self._host = HostCommunicator(channel, range(self.size), self.rank)
        self._splits: dict[tuple[int, ...], Communicator] = {}

    def __repr__(self) -> str:
        return f"TorchCommunicator(rank={self.rank}, size={self.size})"

    def check(self, device: int, reduce_dtype: Dtype) -> None:
        if not self._has_cpu and not (self._has_nccl and device != CPU):
            raise ValueError(
                f"the process group has only {self._dist.get_backend_config(self._group)}: "
                "parameters on the CPU need gloo, and those on a GPU need nccl or gloo"
            )

    def all_reduce(self, buffer: Array) -> None:
        if not self._by_nccl(buffer):
            return self._host.all_reduce(buffer)
        with self._as_tensor(buffer) as tensor:
            self._dist.all_reduce(tensor, group=self._group)

    def reduce_scatter(self, buffer: Array) -> None:
        if not self._by_nccl(buffer):
            return self._host.reduce_scatter(buffer)
        call = self._renamed("reduce_scatter_single", "reduce_scatter_tensor")
        with self._as_tensor(buffer) as tensor:
            call(tensor.view(self.size, -1)[self.rank], tensor, group=self._group)

    def all_gather(self, buffer: Array) -> None:
        if not self._by_nccl(buffer):
            return self._host.all_gather(buffer)
        call = self._renamed("all_gather_single", "all_gather_into_tensor")
        with self._as_tensor(buffer) as tensor:
            call(tensor, tensor.view(self.size, -1)[self.rank], group=self._group)

    def broadcast(self, buffer: Array) -> None:
        if not self._by_nccl(buffer):
            return self._host.broadcast(buffer)
        with self._as_tensor(buffer) as tensor:
            self._dist.broadcast(tensor, group=self._group, group_src=0)

    def gather_objects(self, value: Any) -> list[Any]:
        return self._host.gather_objects(value)

    def split(self, color: int, device: int) -> Communicator:
        # Not `new_group`, which waits for every rank of the world, also those outside this group.
        if device == CPU or not self._has_nccl:
            return self._host.split(color, device)
        colors = tuple(self.gather_objects(color))
        if colors not in self._splits:
            with import_cupy().cuda.Device(device):
                self._splits[colors] = NcclCommunicator(self._host.split(color, CPU))
        return self._splits[colors]

    def aside(self, device: int) -> Communicator:
        if device == CPU or not self._has_nccl:
            return self._host.aside(device)
        return self.split(0, device)

    def _by_nccl(self, buffer: Array) -> bool:
        return self._has_nccl and not isinstance(buffer, np.ndarray)

    def _renamed(self, name: str, before_torch_2_13: str) -> Any:
        return getattr(self._dist, name if hasattr(self._dist, name) else before_torch_2_13)

    @contextmanager
    def _as_tensor(self, buffer: Any) -> Iterator[Any]:
        """A tensor on a CuPy array's memory, with CuPy's current stream as torch's."""
        torch, device = self._torch, buffer.device.id
        pointer = import_cupy().cuda.get_current_stream(device).ptr
        stream = torch.cuda.current_stream(device)
        if stream.cuda_stream != pointer:
            # Given a null pointer, ExternalStream would take a new stream from torch's pool.
            default = torch.cuda.default_stream(device)
            stream = torch.cuda.ExternalStream(pointer, device) if pointer else default
        with torch.cuda.stream(stream):
            # As bytes, because the CUDA array interface has no name for bf16.
            tensor = torch.as_tensor(buffer.view(np.uint8), device=f"cuda:{device}")
            yield tensor.view(getattr(torch, buffer.dtype.name))


class _GroupChannel:
    piece_bytes = 1 << 23  # each of gloo's messages costs a round trip between threads

    def __init__(self, torch: Any, group: Any, tag: int = _TAG) -> None:
        self._torch, self._group, self._tag = torch, group, tag

    def aside(self) -> "_GroupChannel":
        return _GroupChannel(self._torch, self._group, _TAG + 1)

    def exchange(self, send: Message | None, receive: Message | None) -> None:
        sides = (self._group.recv, receive), (self._group.send, send)
        started = [
            start([self._torch.from_numpy(message[1])], message[0], self._tag)
            for start, message in sides
            if message
        ]
        for work in started:
            work.wait()


class _StoreChannel:
    """For a group with NCCL alone: Python values go through its key-value store, with no GPU."""

    piece_bytes = 1 << 20

    def __init__(self, group: Any) -> None:
        self._group, self._store, self._rank = group, group.get_group_store(), group.rank()
        self._number = self._store.add(f"cuaccum/channels/{self._rank}", 1)
        self._messages: Counter[tuple[int, int]] = Counter()

    def aside(self) -> "_StoreChannel":
        return _StoreChannel(self._group)

    def _next_key(self, source: int, target: int) -> str:
        self._messages[source, target] += 1
        return f"cuaccum/{self._number}/{source}/{target}/{self._messages[source, target]}"

    def exchange(self, send: Message | None, receive: Message | None) -> None:
        if send:
            self._store.set(self._next_key(self._rank, send[0]), send[1].tobytes())
        if receive:
            key = self._next_key(receive[0], self._rank)
            receive[1][...] = np.frombuffer(self._store.get(key), np.uint8)
            self._store.delete_key(key)
