"""The inputs that a backward pass will read again, as they were in the forward pass."""

from typing import Any

from cuaccum import arrays
from cuaccum.arguments import copied
from cuaccum.arrays import Array
from cuaccum.backend import Backend
from cuaccum.grads.parameter import Parameter


class Saved:
    """Copies what could change unseen, and notices changes to the rest. `copy` overrides that."""

    def __init__(self, copy: bool | None) -> None:
        self.copy = copy
        self._tensors: list[tuple[str, Any, object]] = []  # each with its name and its stamp
        self._weights: dict[Parameter, Array] = {}  # the latest copy of each

    def keep(self, backend: Backend, name: str, given: Any, array: Array) -> Any:
        """`given`, whose view is `array`, as an array of any kind that will hold these values."""
        source = given.data if isinstance(given, Parameter) else given
        if self.copy or (self.copy is None and arrays.may_change_unseen(source)):
            if isinstance(given, Parameter):
                return self._copy_weight(backend, given, array)
            return copied(backend, array)
        if not arrays.is_tensor(source):
            return source
        tensor = source.detach()  # which its owner cannot point at other memory
        self._tensors.append((name, tensor, _stamp(tensor)))
        return tensor

    def _copy_weight(self, backend: Backend, parameter: Parameter, array: Array) -> Array:
        """The uses of a layer, as in a recurrent network, share a copy while it still matches."""
        earlier, bits = self._weights.get(parameter), f"u{array.itemsize}"
        if earlier is not None and backend.stream() is None:  # else the host would have to wait
            then, now = (arrays.flat(weight).view(bits) for weight in (earlier, array))
            if (then == now).all():
                return earlier
        self._weights[parameter] = copy = copied(backend, array, like=array)
        return copy

    def refuse_changed(self) -> None:
        for name, tensor, stamp in self._tensors:
            if _stamp(tensor) != stamp:
                raise RuntimeError(
                    f"the tensor given as {name} was changed in place or moved after the forward "
                    "pass: record that again, with Tape(copy=True) if the tensor must change"
                )

    def clear(self) -> None:
        self._tensors.clear()
        self._weights.clear()


def _stamp(tensor: Any) -> object:
    return arrays.torch_version(tensor), tensor.data_ptr()
