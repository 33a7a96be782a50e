"""What a tape does whatever its ops are: it records them, and runs their derivatives."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cuaccum.arguments import Arguments, as_fp32, copied, expect_shape, flag
from cuaccum.arrays import BOOL, FLOAT32, FLOAT64, FLOATS, INTEGERS, Array, Dtype
from cuaccum.backend import Backend
from cuaccum.grads.deferred import WeightGradStore
from cuaccum.grads.parameter import Parameter, locked, report_progress, tear
from cuaccum.grads.sums import Sums
from cuaccum.signals import SignalsHeld
from cuaccum.tape.saved import Saved
from cuaccum.tape.variable import Node, Variable

_ANY_FLOAT = (*FLOATS, FLOAT64)


class _Record(NamedTuple):
    node: Node
    derive: Callable[[Array], None]
    writes: bool  # to a Parameter's sum


class Recorder:
    def __init__(self, *, copy: bool | None = None) -> None:
        self._token = object()  # nodes name their tape by this, so there is no reference cycle
        self._records: list[_Record] = []
        self._stores: list[WeightGradStore] = []  # holds one during a split backward
        self._backend: Backend | None = None
        self._weights: dict[Parameter, tuple[Sums, int]] = {}  # and their step counts
        self._first_records: dict[tuple[Sums, int], int] = {}  # that may write each sum
        self._watched: list[Node] = []
        self._saved = Saved(copy if copy is None else flag("copy", copy))
        self._lock = threading.RLock()
        self._finished = False

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Tape cannot be copied or pickled: record the pass again on a new one")

    def _call(self) -> Arguments:
        if self._finished:
            raise RuntimeError(
                "this tape has run backward already: record the next pass on a new one"
            )
        call = Arguments()
        if self._backend:
            call.place("the tape", self._backend.index, self._backend.torch)
        return call

    @contextmanager
    def _running(self, call: Arguments) -> Iterator[Backend]:
        """An op writes only new arrays, so it has no overlaps to refuse or signals to hold."""
        backend = call.backend
        # An overflow is no mistake here: it is how a loss scaler finds its scale.
        with call.running() if call.borrowed else backend.activated(), np.errstate(all="ignore"):
            yield backend
            self._backend = backend

    def _input(
        self, call: Arguments, name: str, x: Any, dtypes: Sequence[Dtype] = _ANY_FLOAT
    ) -> tuple[Array, Node]:
        if isinstance(x, Variable):
            if x.node.tape is not self._token:
                raise ValueError(f"{name} is from another tape: pass its .data, or watch that")
            return x.data, x.node
        if isinstance(x, Parameter):
            data = self._weight(call, name, x, ndim=None)
            return data, Node(self._token, data.dtype, x.requires_grad, x)
        data = call.read(name, x, dtypes)
        return data, Node(self._token, data.dtype, needed=False)

    def _weight(self, call: Arguments, name: str, parameter: Any, ndim: int | None = 1) -> Array:
        if not isinstance(parameter, Parameter):
            raise TypeError(f"{name} must be a Parameter, not {type(parameter).__name__}")
        parameter.refuse_if_moved()
        array, sums = call.join(name, parameter.view), parameter.sums
        if ndim not in (None, array.ndim):
            raise ValueError(f"{name} has shape {array.shape}, but must be {ndim}-D")
        self._weights.setdefault(parameter, (sums, sums.steps))
        self._first_records.setdefault((sums, parameter.index), len(self._records))
        return array

    def _keep(self, backend: Backend, name: str, given: Any, array: Array) -> Any:
        """An input for a derivative to read, as an array of any kind."""
        return self._saved.keep(
            backend, name, array if isinstance(given, Variable) else given, array
        )

    def _own(self, backend: Backend, array: Array) -> Array:
        """An input's values for a result, which must not follow later changes to it."""
        return array if self._saved.copy is False else copied(backend, array)

    def _record(
        self,
        data: Array,
        derive: Callable[[Array], None],
        inputs: Sequence[Node],
        trains: bool = False,
    ) -> Variable:
        """`trains` says that `derive` writes to sums other than through the `inputs`."""
        node = Node(self._token, data.dtype, trains or any(i.needed for i in inputs))
        if node.needed:
            writes = trains or any(i.leaf and i.needed for i in inputs)
            self._records.append(_Record(node, derive, writes))
        return Variable(data, node)

    def watch(self, array: Any) -> Variable:
        """Use `array` as an input whose `.grad`, of its shape and dtype, `backward` will set."""
        call = self._call()
        data = call.read("array", array)
        node = Node(self._token, data.dtype, needed=True)
        node.watched = True
        with self._running(call) as backend:
            self._watched.append(node)
            return Variable(self._own(backend, data), node)

    def op(self, function: Callable[..., Any], *inputs: Any) -> Variable:
        """An op of your own, on arrays, Parameters and earlier results.

        `function` takes a NumPy or CuPy copy of each input, in its dtype. It returns the result,
        and a function from the result's gradient to a tuple of the inputs' gradients, each in its
        input's shape or None. A float64 result is rounded to fp32. Inputs may also be integer or
        bool arrays, which get no gradient.
        """
        call = self._call()
        if not callable(function):
            raise TypeError(f"function must be callable, not {type(function).__name__}")
        name, dtypes = getattr(function, "__name__", "the op"), (*_ANY_FLOAT, *INTEGERS, BOOL)
        if not inputs:
            raise TypeError(f"{name} needs at least one input")
        found = [self._input(call, f"input {i} of {name}", x, dtypes) for i, x in enumerate(inputs)]
        shapes, nodes = [data.shape for data, _ in found], [node for _, node in found]

        # All that crosses to or from the caller's code is copied, so that may work in place.
        def derive(dy: Array) -> None:
            grads = route(copied(backend, dy))
            grads = grads if isinstance(grads, tuple | list) else (grads,)
            if len(grads) != len(nodes):
                raise ValueError(
                    f"{name} must give a gradient or None for each of its {len(nodes)} inputs, "
                    f"but gave {len(grads)}"
                )
            checked = []
            for i, (grad, shape, node) in enumerate(zip(grads, shapes, nodes, strict=True)):
                if grad is not None:
                    label = f"the gradient for input {i} of {name}"
                    checked.append((node, _received(backend, label, grad)))
                    expect_shape(label, checked[-1][1], shape, "like that input")
            for node, grad in checked:
                node.add(backend, grad)

        with self._running(call) as backend:
            pair = function(*(copied(backend, data) for data, _ in found))
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[1])):
                raise TypeError(
                    f"{name} must return its result and a function that gives the gradients, "
                    f"not {type(pair).__name__} {pair!r:.80}"
                )
            route = pair[1]
            return self._record(_received(backend, f"the result of {name}", pair[0]), derive, nodes)

    def backward(
        self,
        output: Variable,
        scale: Any = 1.0,
        store: WeightGradStore | None = None,
        *,
        grad: Any = None,
    ) -> None:
        """Add the gradients of `scale * output` to the Parameters' `main_grad`s.

        `output` is a 0-d loss, or has any shape if `grad` gives its gradient. `scale` is a number
        or a device scalar. With a `store`, linear layers put their weight and bias gradients there.
        If an error stops it after some were added, the optimizer refuses to step until `zero_grad`.
        """
        if not isinstance(output, Variable):
            raise TypeError(f"output must be the result of an op, not {type(output).__name__}")
        if not isinstance(store, WeightGradStore | None):
            raise TypeError(f"store must be a WeightGradStore or None, not {type(store).__name__}")
        store_lock = nullcontext() if store is None else store.lock
        with SignalsHeld(), self._lock, store_lock, locked(self._weights):
            call = self._call()
            data, node = self._input(call, "output", output)
            scale = call.scalar("scale", scale)
            if grad is not None:
                grad = call.read("grad", grad, _ANY_FLOAT)
                expect_shape("grad", grad, data.shape, "like output")
            elif data.ndim:
                raise ValueError(f"output has shape {data.shape}: give a 0-d loss, or its grad=")
            self._refuse_if_stale()
            with self._running(call) as backend:
                start = backend.xp.ones((), FLOAT32) if grad is None else grad
                start = backend.cast(start, FLOAT32) * as_fp32(backend, scale)
                self._unwind(backend, node, start, store)

    def may_write(self, sums: Sums, indexes: Collection[int]) -> bool:
        """Whether the backward pass may yet add to one of these sums."""
        first, left = self._first_records, len(self._records)
        return not self._finished or any(first.get((sums, i), left) < left for i in indexes)

    def _refuse_if_stale(self) -> None:
        for parameter, (sums, steps) in self._weights.items():
            parameter.refuse_if_moved()
            newer = parameter.sums is not sums and parameter.sums.steps  # an optimizer made since
            if (sums.steps != steps or newer) and parameter.requires_grad:
                raise RuntimeError(f"{parameter} has been through a step since the forward pass")
        self._saved.refuse_changed()

    def _unwind(
        self, backend: Backend, node: Node, start: Array, store: WeightGradStore | None
    ) -> None:
        self._finished, written = True, False
        listening = {p.sums: p for p in self._weights if p.sums.in_round}.values()
        try:
            self._stores += [] if store is None else [store]
            self._saved.clear()
            node.add(backend, start)
            while self._records:
                node, derive, writes = self._records.pop()
                dy, node.grad = node.grad, None
                if dy is not None:
                    written |= writes
                    derive(dy)
                report_progress(listening)
        except BaseException:
            if written:
                tear(*self._weights)
            for node in self._watched:
                node.grad = None
            raise
        finally:
            self._records.clear()
            self._stores.clear()


def _received(backend: Backend, name: str, value: Any) -> Array:
    """A copy of an array that an op of the caller's has made."""
    call = Arguments()
    call.place("the tape", backend.index, backend.torch)
    array = call.read(name, value, _ANY_FLOAT)
    with call.running():
        return copied(backend, array, FLOAT32 if array.dtype == FLOAT64 else None)
