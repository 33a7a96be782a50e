"""A weight and its fp32 gradient sum."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any, NoReturn

from cuaccum import arrays
from cuaccum.arguments import Arguments, as_fp32, expect_shape, flag, ordered_like, typed_view
from cuaccum.arrays import FLOAT32, FLOATS, Array
from cuaccum.backend import backend_for
from cuaccum.grads.sums import Sums
from cuaccum.signals import SignalsHeld
from cuaccum.tables import Span, span_table

shape_and_dtype = attrgetter("shape", "dtype")


class Parameter:
    """A weight, updated in place, with the fp32 sum of its gradients.

    `array` is fp16, bf16 or fp32, of any shape, writable, and dense in any axis order. `name` keys
    it in saved state. With `requires_grad=False` it gets no gradient and no update.
    """

    __slots__ = (  # so that `__dict__` has only what a user has added, for copies to keep
        *("name", "view", "sums", "index", "address", "can_move", "trains"),
        *("strides", "wrapped_as", "_data", "_form", "__dict__", "__weakref__"),
    )

    def __init__(self, array: Any, name: str | None = None, requires_grad: bool = True) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string or None, not {type(name).__name__}")
        self.name = name
        self._data = array
        self.view = view = typed_view("array", array, FLOATS, written=True)
        self.sums = Sums()  # an optimizer's, once it has one
        self.index = self.sums.append(view.array)
        # As text, whose hash is kept.
        self._form = repr(
            (view.array.shape, view.array.flags.c_contiguous, view.device, view.owner)
        )
        self.address = arrays.address(view.array)
        self.can_move = view.array.size > 0 and hasattr(array, "data_ptr")  # torch's and Paddle's
        self.strides = array.stride() if view.owner == "torch" and array.ndim > 1 else None
        self.wrapped_as = shape_and_dtype(array) if view.owner == "torch" else None
        self.requires_grad = requires_grad

    def __reduce__(self) -> Any:
        """A copy has its own weight and sum, and no optimizer."""
        held = self.sums.is_filled(self.index) or self.sums.was_sent(self.index)
        total = self.main_grad if held else None
        return _rebuilt, (type(self), self._data, self.name, self.trains, total), vars(self)

    def refuse_if_moved(self) -> None:
        """torch can give a tensor new memory and free the old, as `share_memory_` does."""
        if self.can_move and self._data.data_ptr() != self.address:
            raise RuntimeError(
                f"the tensor of {self} has moved to other memory: move it before you wrap it "
                "in a Parameter, or use cuaccum.torch's optimizers, which follow"
            )
        if self.strides and self._data.stride() != self.strides:
            raise RuntimeError(
                f"the tensor of {self} was transposed or reshaped in place: do that before you "
                "wrap it in a Parameter"
            )
        if self.wrapped_as and shape_and_dtype(self._data) != self.wrapped_as:
            raise RuntimeError(
                f"the tensor of {self} was given another shape or dtype in place: do that before "
                "you wrap it in a Parameter"
            )

    def follow_storage(self) -> None:
        """After `share_memory_`, which frees the old memory: keep the weight readable."""
        if self.can_move and self._data.data_ptr() != self.address:
            self.view = typed_view("array", self._data, FLOATS, written=True)

    @property
    def grad(self) -> NoReturn:
        """There is none. It is here so that assigning it fails."""
        raise AttributeError("a Parameter has no grad: use main_grad and accumulate")

    def __repr__(self) -> str:
        weight, device = self.view.array, arrays.device_name(self.view.device)
        return f"Parameter(name={self.name!r}, shape={weight.shape}, {weight.dtype}, {device})"

    @property
    def data(self) -> Any:
        """The array that was given. Change it in place; it cannot be replaced."""
        return self._data

    @data.setter
    def data(self, value: Any) -> None:
        if value is not self._data:  # `p.data *= 2` assigns the same array
            raise AttributeError("data cannot be replaced: write into it with p.data[...] = value")

    @property
    def requires_grad(self) -> bool:
        """Whether the parameter trains. Freezing it drops its gradient."""
        return self.trains

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.trains = flag("requires_grad", value)
        if value:
            self.sums.thawed = True
        else:
            self.sums.drop(self.index)

    def visible_grad(self) -> Array | None:
        """`main_grad`, or None where that cannot be read."""
        sums = self.sums
        if not sums.is_filled(self.index) or (sums.traffic and sums.traffic.hides(self.index)):
            return None
        return sums.open(self.index, backend_for(self.view.device, self.view.owner == "torch"))[0]

    @property
    def main_grad(self) -> Array | None:
        """The fp32 sum so far, in the weight's shape, or None while there is none.

        It is a writable view of this rank's loss-scaled sum, good until the next step or until an
        optimizer takes the parameter. There is none at stage 2, or once `reducing` has sent it.
        """
        if self.sums.traffic and self.sums.traffic.hides(self.index):
            raise RuntimeError(
                f"{self} has no main_grad at stage 2, or after reducing, as a rank then keeps only "
                "its shard of the sum: read the step's grad_norm, or use stage 1"
            )
        return self.visible_grad()

    @main_grad.setter
    def main_grad(self, value: Array | None) -> None:
        if value is None:
            self.sums.drop(self.index)
        elif value is not self.main_grad:
            raise AttributeError("main_grad cannot be replaced: set it to None, then accumulate")

    def accumulate(self, grad: Any) -> None:
        """Add `grad`, fp16, bf16 or fp32 and of the weight's shape, to `main_grad`."""
        accumulate_pairs([("the parameter", self, "grad", grad)], 1.0, overwrite=False)

    def outline(self) -> Any:
        """As an accumulator, in the form of cuaccum.outlines. It stands for its sum's address."""
        return (self, (), self._form) if self.trains else (0, (), ("frozen", self._form))


def _rebuilt(kind: type[Parameter], data: Any, name: str, trains: bool, total: Any) -> Parameter:
    parameter = kind.__new__(kind)
    Parameter.__init__(parameter, data, name, trains)
    if total is not None:
        parameter.accumulate(total)
    return parameter


@contextmanager
def locked(parameters: Iterable[Parameter]) -> Iterator[None]:
    """Keeps signal handlers and other threads away from these parameters' sums."""
    with SignalsHeld(), ExitStack() as locks:
        for sums in sorted({parameter.sums for parameter in parameters}, key=id):
            locks.enter_context(sums.lock)
            sums.refuse_reentry()
        yield


def report_progress(parameters: Iterable[Parameter]) -> None:
    """A writer has finished with these, so their buckets may leave."""
    for traffic in {p.sums.traffic for p in parameters if p.sums.in_round} - {None}:
        traffic.progress()  # type: ignore[union-attr]


def tear(*outputs: object) -> None:
    for output in outputs:
        if isinstance(output, Parameter) and output.trains:
            output.sums.tear(output.index)


@contextmanager
def writing(outputs: Iterable[object]) -> Iterator[None]:
    """If the block fails, the Parameters' sums are *torn*: a step refuses them."""
    try:
        yield
    except BaseException:
        tear(*outputs)
        raise


def refuse_overwrite(name: str, accumulator: object) -> None:
    if isinstance(accumulator, Parameter):
        raise ValueError(
            f"overwrite=True cannot be used as {name} is a Parameter, which knows by itself "
            "whether its gradient is empty"
        )


def check_accumulator(call: Arguments, name: str, parameter: Parameter) -> Array:
    """Make a Parameter stand for its `main_grad` in a call, and return its weight."""
    if (array := parameter.sums.arrays[parameter.index]) is not None:
        call.reserve(name, array)
    return call.join(name, parameter.view)


def accumulate_pairs(pairs: list[tuple[str, Any, str, Any]], scale: Any, overwrite: bool) -> None:
    """`accumulate` on (target's name, array or Parameter, source's name, array)."""
    call = Arguments()
    checked = []
    seen: dict[Parameter, str] = {}
    for target_name, target, source_name, source in pairs:
        if isinstance(target, Parameter):
            if seen.setdefault(target, target_name) != target_name:
                raise ValueError(f"{seen[target]} and {target_name} are the same Parameter")
            if overwrite:
                refuse_overwrite(target_name, target)
            shape = check_accumulator(call, target_name, target).shape
        else:
            target = call.write(target_name, target, (FLOAT32,))
            shape = target.shape
        source = call.read(source_name, source)
        expect_shape(source_name, source, shape, f"like {target_name}")
        if not isinstance(target, Parameter) or target.requires_grad:
            checked.append((target, source))
    scale = call.scalar("scale", scale)

    with locked(seen), call.running() as backend:
        spans = []
        for target, source in checked:
            replace = overwrite
            if isinstance(target, Parameter):
                target, replace = target.sums.open(target.index, backend)
            spans.append(Span(target, ordered_like(backend, source, target), replace))
        table, scale = span_table(spans), as_fp32(backend, scale)
        with writing(seen):
            backend.accumulate(table, scale)
            for parameter in seen:
                if parameter.requires_grad:
                    parameter.sums.commit(parameter.index)
