"""Shows a gradient sum as a tensor's `.grad`.

Torch code may clear, scale or replace `.grad`, so it is looked at before each write and each step.
With an optimizer, a sum lives in its bucket: at *home*. Without, `.grad` is torch's own.
"""

from functools import cache, partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from cuaccum import arrays, torch_private
from cuaccum.arrays import Array
from cuaccum.grads.parameter import Parameter
from cuaccum.grads.sums import Sums
from cuaccum.torch import shards, stock
from cuaccum.torch.spent import KEY, Alarm, Spent
from cuaccum.torch_private import local

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
WORTH_A_HOOK = 1 << 16  # elements


def as_tensor(array: Array) -> Tensor:
    """Share the memory of a NumPy or CuPy array."""
    return torch.from_dlpack(array)  # type: ignore[attr-defined]


def refuse_rounded(grad: Tensor) -> None:
    if grad.dtype is not torch.float32:
        raise RuntimeError(
            f"the gradient sum of a parameter of shape {tuple(grad.shape)} is {grad.dtype}, not "
            "float32. Casting a model also rounds its gradients: cast it between steps, or call "
            "zero_grad() to drop them"
        )


def sum_in_fp32(tensor: Tensor) -> None:
    """Make autograd keep this leaf's `.grad` in fp32, starting with what it has."""
    stock.watch()
    if tensor.grad is not None and tensor.grad.dtype is not torch.float32:
        take_over(tensor)  # which drops a spent one that a cast of the model has rounded
    grad = tensor.grad
    if grad is not None and tensor.grad_dtype is torch.float32:
        refuse_rounded(grad)
    tensor.grad = None
    tensor.grad_dtype = torch.float32  # on fp32 weights too, so that a cast does not change it
    tensor.grad = None if grad is None else grad.float()


def _copy(target: Tensor, grad: Tensor) -> Tensor:
    refuse_rounded(grad)
    grad, part = local(grad).detach(), local(target)
    part.copy_(grad) if grad.layout is torch.strided else part.zero_().add_(grad)
    return target


def own_target(tensor: Tensor) -> tuple[Tensor, bool]:
    """Memory of torch's to which a product can add, and whether it is empty. Then `publish` it."""
    grad = tensor.grad
    if grad is None:
        return torch.empty_like(tensor, dtype=torch.float32), True
    dense = grad.layout is torch.strided and grad.stride() == tensor.stride()
    dense = dense and grad.shape == tensor.shape and grad.device == tensor.device  # after `.data =`
    if not dense or grad.dtype is not torch.float32 or grad.is_neg():
        tensor.grad = grad = _copy(torch.empty_like(tensor, dtype=torch.float32), grad)
    return grad, False


def publish(tensor: Tensor, grad: Tensor) -> None:
    if tensor.grad is None:
        tensor.grad = grad
    torch_private.mark_written((grad,))


def _references_to_grad(tensor: Any) -> object:
    is_dense = tensor.grad.layout is torch.strided  # else nothing is written in place
    return torch_private.references(tensor.grad) if is_dense else _when_alone()


@cache
def _when_alone() -> object:
    """What that gives if nothing but `.grad` sees the memory."""
    tensor = torch.empty(1, device="cpu")
    tensor.grad = torch.empty(1, device="cpu")
    return _references_to_grad(tensor)


class Grad:
    """The observer of one tensor's sum."""

    def __init__(self, tensor: Tensor) -> None:
        part = local(tensor)
        self.tensor, self.address, self.part = tensor, part.data_ptr(), part.detach()
        self.layout = tensor.device, tensor.shape, tensor.stride()
        self._is_spread = part is not tensor
        self.home: Tensor | None = None
        self.home_address = 0
        self.memory: Any = None  # at home, but never handed out
        self.spent: Spent | None = None
        self.held: Tensor | bool | None = None  # a window counts on this `.grad`; True for home
        self.lost = False  # and it was taken away
        self.watched = False  # for edits, with ranks that have yet to reduce it
        self._written = 0, 0  # the `.grad` and its version, as a backward pass left them
        self._own_references: tuple[int, ...] = ()
        self._fresh: Tensor | None = None  # being written in place of home
        self._hook: Any = None
        self._array: Any = None

    def moved(self, array: Array | None) -> None:
        # A sum stays where it is, as `.grad`, until a write or a step brings it home.
        if self.spent:
            self.spent()
        self.memory = self.home = self.held = None
        self._array = array
        if array is not None:
            self._view_home(array)
            self._own_references = self._references()

    def _view_home(self, array: Array) -> None:
        device, shape, strides = self.part.device, self.part.shape, self.part.stride()
        with torch.inference_mode(False):
            if array.size:
                self.memory = as_tensor(arrays.flat(array)).as_strided(shape, strides)
            else:
                self.memory = torch.empty(shape, dtype=torch.float32, device=device)
            self.home, self.home_address = self._new_home(), self.memory.data_ptr()
        self._strides = self.memory.stride()

    def _new_home(self) -> Tensor:
        return torch_private.spread_like(self.tensor, self.memory.detach())

    def _references(self) -> tuple[int, ...]:
        found = torch_private.references(self.home)
        return found + torch_private.references(local(self.home)) if self._is_spread else found

    def is_intact(self) -> bool:
        """Home is not after `.grad.data =`, as in Module.to, or `.grad.t_()`."""
        home = local(self.home)
        return home is not None and (home.data_ptr(), home.stride()) == (
            self.home_address,
            self._strides,
        )

    def home_is_kept(self) -> bool:
        """Whether anything but `.grad` sees the memory, which torch would then not overwrite."""
        if self.home is None:
            return False
        if self.memory.data_ptr() != self.home_address:  # `share_memory_` moves every view
            self._view_home(self._array)
        elif not self.is_intact():
            self.home = self._new_home()
        if self.tensor.grad is not self.home:
            return self._references() != self._own_references
        self.tensor.grad = None
        try:
            return self._references() != self._own_references
        finally:
            self.tensor.grad = self.home

    def notice(self, grad: Tensor | None) -> None:
        """Before a write inside a window."""
        expected, self.held = self.home if self.held is True else self.held, None
        self.lost |= grad is not expected

    def bring_home(self, is_new: bool = False) -> bool:
        """Unless the caller keeps either place's memory, or it would take a collective.

        Call it with no reference to `.grad`. One that autograd has just made `is_new`.
        """
        if self.tensor.grad is self.home and self.is_intact():
            return True
        if self.home is None or self.home_is_kept():
            return False
        if not (is_new or self._is_spread or _references_to_grad(self.tensor) == _when_alone()):
            return False  # as with a view of a flat buffer, which its owner will read and clip
        grad: Any = self.tensor.grad
        if not shards.is_placed_like(self.tensor, grad):
            return False
        self.tensor.grad = _copy(self.home, grad)
        return True

    def hold(self) -> None:
        tensor: Any = self.tensor
        if tensor.grad is not None and not tensor.grad.requires_grad:
            self.held = (tensor.grad.layout is torch.strided and self.bring_home()) or tensor.grad
            self.note_written()

    def note_written(self) -> None:
        if self.watched:
            grad = self.tensor.grad
            self._written = (0, 0) if grad is None else (id(grad), torch_private.version(grad))

    def was_edited(self) -> bool:
        """In place, since it was last added to, or if it was assigned, ever."""
        grad, (known, version) = self.tensor.grad, self._written
        return grad is not None and torch_private.version(grad) != version * (id(grad) == known)

    def hook(self, window: int) -> None:
        """Have autograd's new `.grad`s come home at once, where that saves memory or a window
        needs it. Small ones cost the host less if the step fetches them all together.
        """
        tensor = self.tensor
        # FSDP's gradients for a unit share their memory, so a small one would hold it all.
        wanted = window > 1 or tensor.numel() >= WORTH_A_HOOK or self._is_spread or self.watched
        if wanted and tensor.requires_grad and _after_accumulation not in _hooks(tensor):
            self._hook = tensor.register_post_accumulate_grad_hook(_after_accumulation)  # type: ignore[no-untyped-call]

    def stamp(self) -> object:
        return torch_private.version(self.tensor)

    def refuse_if_too_late(self, stamp: object) -> None:
        tensor = self.tensor
        if torch_private.version(tensor) != stamp:
            raise RuntimeError(
                f"a parameter of shape {tuple(tensor.shape)} was updated while its gradient waited "
                "in a WeightGradStore: clear() the store, and drain() it before each step"
            )

    def before_write(self, sums: Sums, index: int) -> tuple[int, bool]:
        if self.spent is not None:
            self.spent()
        grad, home, self._fresh = self.tensor.grad, self.home, None
        if self.held is not None:
            self.notice(grad)
        at_home = home is not None and home.data_ptr() == self.home_address
        at_home = at_home and home.stride() == self._strides  # type: ignore[union-attr]
        if grad is home and at_home:
            return self.home_address, False
        del home
        if self._hook is not None and sums.window == 1 and not self.watched:
            self._hook = self._hook.remove()  # it would only slow a fused layer
        is_empty, grad = grad is None, None
        if is_empty:
            if sums.torn:
                sums.drop(index)
            if at_home and torch_private.references(self.home) == self._own_references:
                return self.home_address, True
            if self.home is not None and not self.home_is_kept():
                return self.home_address, True
        elif self.bring_home():
            return self.home_address, False
        self._fresh, empty = own_target(self.tensor)
        return self._fresh.data_ptr(), empty

    def after_write(self) -> None:
        tensor, fresh, self._fresh = self.tensor, self._fresh, None
        if tensor.grad is None:
            tensor.grad = self.home if fresh is None else fresh
        torch_private.mark_written((tensor.grad,))
        if self.watched:
            self.note_written()


# By the tensor's id, which is not reused while its Parameter holds it. That lives for as long as an
# optimizer or a waiting product does. Nothing is kept on the tensor, where pickle would find it.
_parameters: dict[int, ref[Parameter]] = {}


def _register(tensor: Tensor, parameter: Parameter) -> Parameter:
    # A reference that is replaced here is dropped, and so never calls back.
    _parameters[id(tensor)] = ref(parameter, partial(_parameters.pop, id(tensor)))
    return parameter


def observer_of(parameter: Parameter) -> Grad:
    observer: Grad = parameter.sums.observers[parameter.index]  # type: ignore[assignment]
    return observer


def find(tensor: Tensor, layout: object = None) -> Parameter | None:
    """None also once `.to()` or `.data =` has left the tensor needing another kind of gradient."""
    if (known := _parameters.get(id(tensor))) is None or (parameter := known()) is None:
        return None
    observer: Any = parameter.sums.observers[parameter.index]
    if (layout or (tensor.device, tensor.shape, tensor.stride())) != observer.layout:
        return None
    if not parameter.trains and tensor.requires_grad:
        parameter.requires_grad = True
    return parameter


def is_owned(tensor: Tensor) -> bool:
    return id(tensor) in _parameters


def _new_parameter(tensor: Tensor) -> Parameter:
    # `detach` shares the version counter, and keeps this memory alive if `.data` is replaced.
    parameter = Parameter(local(tensor).detach(), requires_grad=tensor.requires_grad)
    parameter.sums.observers[parameter.index] = Grad(tensor)
    return parameter


def lasting(tensor: Tensor) -> Parameter:
    """For a product that is to wait, with an optimizer or without."""
    return find(tensor) or _register(tensor, _new_parameter(tensor))


def wrap(tensor: Tensor, label: str, fresh: bool) -> Parameter:
    """The Parameter that a store or an older optimizer has for this tensor, unless `fresh`."""
    if torch_private.is_flattened(tensor):
        raise ValueError(
            f"{label} belongs to FullyShardedDataParallel, whose flat shards hide the tensors and "
            "the global norm: shard with torch.distributed.fsdp.fully_shard"
        )
    take_over(tensor)
    if tensor.grad is not None and tensor.grad_dtype is torch.float32:
        refuse_rounded(tensor.grad)
    found = None if fresh else find(tensor)
    if found is not None and observer_of(found).address == local(tensor).data_ptr():
        found.requires_grad = tensor.requires_grad
        return found
    try:
        return _new_parameter(tensor)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{label} cannot be optimized: {error}") from None


def adopt(parameter: Parameter, watched: bool) -> Grad:
    """Once an optimizer has taken it."""
    observer = observer_of(parameter)
    _register(observer.tensor, parameter)
    sum_in_fp32(observer.tensor)
    observer.watched = watched
    observer.note_written()
    observer.hook(parameter.sums.window)
    torch_private.reattach_hooks(observer.tensor)
    return observer


def drop_spent(tensor: Tensor) -> None:
    """A backward pass has reached it, so its optimizer's spent gradients must go."""
    if spent := (torch_private.tensor_hooks(tensor) or {}).get(KEY):
        spent()


def take_over(tensor: Tensor) -> None:
    """As `drop_spent`, outside a backward pass: an optimizer that waits for one is not woken."""
    hook = (torch_private.tensor_hooks(tensor) or {}).get(KEY)
    hook.cancel() if isinstance(hook, Alarm) else drop_spent(tensor)


def is_watched(tensor: Tensor) -> bool:
    """In a backward pass: whether the user has a hook on this tensor's gradient. Ours runs now."""
    drop_spent(tensor)
    return bool(torch_private.tensor_hooks(tensor))


def has_accumulation_hooks(*tensors: Tensor | None) -> bool:
    """Whether the user's code runs when autograd has finished one of these gradients."""
    hooks = (hook for tensor in tensors if tensor is not None for hook in _hooks(tensor))
    return any(hook is not _after_accumulation for hook in hooks)


def _hooks(tensor: Tensor) -> list[object]:
    return list((torch_private.accumulation_hooks(tensor) or {}).values())


def _after_accumulation(tensor: Tensor) -> None:
    """Move each new `.grad` home, where autograd then adds to it."""
    if torch.compiler.is_compiling():
        return
    parameter, grad = find(tensor), tensor.grad
    if parameter is None or grad is None or grad.requires_grad:
        return
    observer = observer_of(parameter)
    if observer.held is not None:
        observer.notice(grad)
    is_dense, is_new = grad.layout is torch.strided, torch_private.version(grad) == 0
    del grad
    if is_dense:  # DDP expects a sparse gradient to stay sparse
        observer.bring_home(is_new)
    observer.note_written()
