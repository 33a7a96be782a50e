"""An optimizer's tensors, and what each step does with all their `.grad`s."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from torch import Tensor

from cuaccum import torch_private
from cuaccum.grads.parameter import Parameter, shape_and_dtype
from cuaccum.grads.sums import Sums
from cuaccum.torch import ddp, grads, shards
from cuaccum.torch.spent import Cause, Spent

_grad_of = attrgetter("grad")


class Members:
    """In flat lists, as a model may have thousands of tensors."""

    def __init__(self, sums: Sums, ranks: int) -> None:
        """`ranks` is the size of the optimizer's `comm`."""
        self._sums, self._ranks, self._since = sums, ranks, 0
        self.are_spread = False
        self.tensors: list[Tensor] = []
        self._observers: list[grads.Grad] = []
        self._addresses: list[int] = []
        self._insides: list[int] = []
        self._strides: list[tuple[int, ...]] = []
        self._forms: list[object] = []
        self._frozen: list[tuple[Parameter, Tensor]] = []

    def extend(self, parameters: Sequence[Parameter]) -> None:
        for parameter in parameters:
            observer = grads.adopt(parameter, watched=self._ranks > 1)
            self.are_spread |= shards.is_spread(observer.tensor)
            self._observers.append(observer)
            self.tensors.append(observer.tensor)
            self._addresses.append(observer.address)
            self._insides.append(torch_private.insides(observer.tensor))
            self._strides.append(observer.part.stride())
            self._forms.append(parameter.wrapped_as)
            if not observer.tensor.requires_grad:
                self._frozen.append((parameter, observer.tensor))

    def have_moved(self) -> bool:
        """The old memory is still held, so the same address means a view of it."""
        parts = list(map(torch_private.local, self.tensors)) if self.are_spread else self.tensors
        return (
            list(map(Tensor.data_ptr, parts)) != self._addresses
            or list(map(Tensor.stride, parts)) != self._strides
            or list(map(shape_and_dtype, parts)) != self._forms
        )

    def follow_swaps(self) -> None:
        """A load may give a tensor new insides on the same memory, with none of our settings."""
        if (insides := list(map(torch_private.insides, self.tensors))) != self._insides:
            for tensor in self.tensors:
                grads.sum_in_fp32(tensor)
                torch_private.reattach_hooks(tensor)
            self._insides = insides

    def thaw(self) -> None:
        """Follow `requires_grad_(True)`. As in torch, a `.grad` set by hand counts too."""
        for parameter, tensor in self._frozen:
            if not parameter.trains and (tensor.requires_grad or tensor.grad is not None):
                parameter.requires_grad = True
            grads.observer_of(parameter).hook(self._sums.window)
        self._frozen = [pair for pair in self._frozen if not pair[1].requires_grad]

    def spent(self) -> set[Spent]:
        """Some may be an older optimizer's."""
        return {observer.spent for observer in self._observers if observer.spent}

    def spend(self, cause: Cause) -> None:
        earlier = self.spent()
        if not any(spent.cause is Cause.STEPPED for spent in earlier):
            for spent in earlier:
                spent.release()
            Spent(list(self._observers), self._sums.lock, cause)

    def settle(self, drop: bool) -> None:
        """Before a step: drop the gradients that one has used, if asked, and keep all others."""
        for spent in self.spent():
            if drop and spent.cause is Cause.STEPPED:
                spent()
            spent.release()

    def mend(self) -> None:
        """A torn sum is gone once its `.grad` is cleared."""
        for index in [i for i in self._sums.torn if self.tensors[i].grad is None]:
            self._sums.drop(index)

    def are_averaged(self, average: bool) -> bool:
        """Whether DDP has left nothing for `comm` to reduce. `average` is the optimizer's."""
        present = [
            o for o in self._observers if o.tensor.requires_grad or o.tensor.grad is not None
        ]
        done = ddp.averaged([o.tensor for o in present], self._ranks, self._since)
        # DDP's average is an edit. With none since a backward pass, that pass was not reduced.
        done = [
            averaged and (o.tensor.grad is None or o.was_edited())
            for o, averaged in zip(present, done, strict=True)
        ]
        if any(done) and not all(done) and not average:  # a second average would change nothing
            raise RuntimeError(
                "DistributedDataParallel has averaged only some of these gradients, so "
                "average=False would count those again: wrap all the parameters, or none"
            )
        if any(o.was_edited() for o, averaged in zip(present, done, strict=True) if not averaged):
            raise RuntimeError(
                "a .grad was edited in place, as by clip_grad_norm_, but with comm it is only this "
                "rank's until the step: clip with max_grad_norm, and scale with grad_multiplier"
            )
        return all(done)

    def note_zeroed(self) -> None:
        for observer in self._observers if self._ranks > 1 else ():
            observer.note_written()

    @contextmanager
    def at_home(self, reused: bool) -> Iterator[None]:
        """Copy every `.grad` to where the step reads it. Memory there that the caller still sees,
        as a `.grad` that it kept, gets its values back. With `reused`, the step overwrites it all.
        """
        found: list[Any] = list(map(_grad_of, self.tensors))
        self._sums.adopt([grad is not None for grad in found])
        strays = [
            (observer, grad)
            for observer, grad in zip(self._observers, found, strict=True)
            if grad is not None and not (grad is observer.home and observer.is_intact())
        ]
        del found
        for observer, grad in strays:
            grads.refuse_rounded(grad)
            observer.hook(self._sums.window)
        written = self._observers if reused else [observer for observer, _ in strays]
        kept = [(o.memory, o.memory.clone()) for o in written if o.home_is_kept()]
        try:
            dense = [shards.part_like(o.tensor, grad).detach().to_dense() for o, grad in strays]
            if strays:  # one may lie in another's home
                sources = [grad.clone() for grad in dense] if kept else dense
                torch_private.copy_all([observer.memory for observer, _ in strays], sources)
            yield
        finally:
            for memory, values in kept:
                memory.copy_(values)
        for observer, grad in strays:  # a new object, so that assigning the old one again shows
            observer.tensor.grad = grad.detach()

    def hold(self) -> None:
        """Inside an accumulation window: from now on, notice a sum that is taken away."""
        for observer in self._observers:
            observer.hold()

    def release(self) -> bool:
        """Stop holding, and say whether a sum was taken away."""
        lost = False
        for observer, grad in zip(self._observers, map(_grad_of, self.tensors), strict=True):
            lost |= observer.lost or (observer.held is not None and grad is None)
            observer.held, observer.lost = None, False
        return lost

    def clear(self) -> None:
        self.settle(drop=False)
        self._since = ddp.now()
        for tensor in self.tensors:
            tensor.grad = None
        self.note_zeroed()
