"""What an optimizer needs of a transport."""

from typing import Any, Protocol, runtime_checkable

from cuaccum.arrays import Array, Dtype


@runtime_checkable
class Communicator(Protocol):
    """A group of ranks. Every method but `check` is collective.

    Buffers are 1-D, dense NumPy or CuPy arrays, changed in place, in the order of the current
    stream. A rank's slice of a buffer is the rank-th of `size` equal parts.

    For `overlap`, it also needs `aside(device)`, which gives a communicator of the same ranks that
    another thread or stream can use meanwhile.
    """

    @property
    def rank(self) -> int:
        """This process's number in the group, from 0."""

    @property
    def size(self) -> int:
        """The number of ranks."""

    def check(self, device: int, reduce_dtype: Dtype) -> None:
        """Raise ValueError if this transport cannot sum that dtype on that device."""

    def all_reduce(self, buffer: Array) -> None:
        """Set floats, or int32, to their sum over the ranks, with the same bits on each."""

    def reduce_scatter(self, buffer: Array) -> None:
        """Set this rank's slice to its sum over the ranks. The rest is left undefined."""

    def all_gather(self, buffer: Array) -> None:
        """Set each rank's slice of a uint8 buffer to what that rank has there."""

    def broadcast(self, buffer: Array) -> None:
        """Set a uint8 buffer to rank 0's."""

    def gather_objects(self, value: Any) -> list[Any]:
        """Each rank's small Python value, by rank."""

    def split(self, color: int, device: int) -> "Communicator":
        """The ranks that pass the same color, in their order here, for buffers on `device`."""


class SingleRank:
    """The group of one, in which every collective is already done."""

    rank = 0
    size = 1

    def check(self, device: int, reduce_dtype: Dtype) -> None: ...

    def all_reduce(self, buffer: Array) -> None: ...

    def reduce_scatter(self, buffer: Array) -> None: ...

    def all_gather(self, buffer: Array) -> None: ...

    def broadcast(self, buffer: Array) -> None: ...

    def gather_objects(self, value: Any) -> list[Any]:
        return [value]

    def split(self, color: int, device: int) -> Communicator:
        return self


def communicator(name: str, comm: Any) -> Communicator:
    if comm is None:
        return SingleRank()
    if not isinstance(comm, Communicator):
        raise TypeError(
            f"{name} must be a communicator from cuaccum.dist, not {type(comm).__name__}"
        )
    return comm
