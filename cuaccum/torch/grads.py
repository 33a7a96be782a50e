"""Shows a gradient sum as a tensor's `.grad`. Nothing else in the adapter reads or sets that.

Torch code may clear, scale or replace `.grad`, so it is looked at before each write and each step.
With an optimizer, a sum lives in its bucket: at *home*. Without, `.grad` is torch's own.
"""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from cuaccum import arrays, torch_private
from cuaccum.arrays import Array
from cuaccum.grads.parameter import Parameter
from cuaccum.grads.sums import Sums

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
WORTH_A_HOOK = 1 << 16  # elements

_grad_of = attrgetter("grad")


def as_tensor(array: Array) -> Tensor:
    """Share the memory of an fp32 NumPy or CuPy array."""
    return torch.from_dlpack(array)  # type: ignore[attr-defined]


def _refuse_rounded(grad: Tensor) -> None:
    if grad.dtype is not torch.float32:
        raise RuntimeError(
            f"the gradient sum of a parameter of shape {tuple(grad.shape)} is {grad.dtype}, not "
            "float32. Casting a model also rounds its gradients: cast it between steps, or call "
            "zero_grad() to drop them"
        )


def sum_in_fp32(tensor: Tensor) -> None:
    """Make autograd keep this leaf's `.grad` in fp32, starting with what it has."""
    grad = tensor.grad
    if grad is not None and tensor.grad_dtype is torch.float32:
        _refuse_rounded(grad)
    tensor.grad = None
    tensor.grad_dtype = torch.float32
    tensor.grad = None if grad is None else grad.float()


def _copy(target: Tensor, grad: Tensor) -> Tensor:
    _refuse_rounded(grad)
    grad = grad.detach()
    return target.copy_(grad) if grad.layout is torch.strided else target.zero_().add_(grad)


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


class Grad:
    """The observer of one tensor's sum."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.address = tensor, tensor.data_ptr()
        self.layout = tensor.device, tensor.shape, tensor.stride()
        self.home: Tensor | None = None
        self.home_address = 0
        self.held = False  # an accumulation window counts on the sum that is at home
        self.lost = False  # and that sum was taken away
        self._memory: Any = None  # at home, but never handed out
        self._own_references = 0, 0, 0
        self._fresh: Tensor | None = None  # being written in place of home
        self._hook: Any = None

    def moved(self, array: Array | None) -> None:
        # A sum stays where it is, as `.grad`, until a write or a step brings it home.
        self._memory = self.home = None
        self.held = False
        if array is not None:
            device, shape, strides = self.layout
            if array.size:
                self._memory = as_tensor(arrays.flat(array)).as_strided(shape, strides)
            else:
                self._memory = torch.empty(shape, dtype=torch.float32, device=device)
            self.home, self.home_address = self._memory.detach(), self._memory.data_ptr()
            self._own_references = torch_private.references(self.home)

    def is_intact(self) -> bool:
        """Not after `.grad.data =`, as in Module.to."""
        return self.home is not None and self.home.data_ptr() == self.home_address

    def intact_home(self) -> Tensor:
        if self.home is None or self.home.data_ptr() != self.home_address:
            self.home = self._memory.detach()
        return self.home

    def may_use_home(self, grad: Tensor | None) -> bool:
        """Not while the caller keeps a cleared `.grad`, which torch would never overwrite."""
        if self.held:
            self.held, self.lost = False, grad is not self.home
        return self.home is not None and (
            grad is self.intact_home()
            or torch_private.references(self.home) == self._own_references
        )

    def bring_home(self, grad: Tensor) -> None:
        if grad is not self.intact_home():
            self.tensor.grad = _copy(self.intact_home(), grad)

    def hook(self, window: int) -> None:
        """Have autograd's new `.grad`s come home at once, where that saves memory or a window
        needs it. Small ones cost the host less if the step fetches them all together.
        """
        tensor = self.tensor
        wanted = tensor.requires_grad and (window > 1 or tensor.numel() >= WORTH_A_HOOK)
        if wanted and _after_accumulation not in _hooks(tensor):
            self._hook = tensor.register_post_accumulate_grad_hook(_after_accumulation)  # type: ignore[no-untyped-call]

    def stamp(self) -> object:
        return torch_private.version(self.tensor)

    def refuse_if_too_late(self, stamp: object) -> None:
        tensor = self.tensor
        if tensor.numel() and not tensor.untyped_storage().size():
            raise RuntimeError(
                f"a parameter of shape {tuple(tensor.shape)} was freed, as FSDP does, while its "
                "gradient waited in a WeightGradStore: clear() the store, and do not defer"
            )
        if torch_private.version(tensor) != stamp:
            raise RuntimeError(
                f"a parameter of shape {tuple(tensor.shape)} was updated while its gradient waited "
                "in a WeightGradStore: clear() the store, and drain() it before each step"
            )

    def before_write(self, sums: Sums, index: int) -> tuple[int, bool]:
        if self._hook is not None and sums.window == 1:  # it would only slow a fused layer
            self._hook = self._hook.remove()
        grad, self._fresh = self.tensor.grad, None
        if grad is not None and grad is self.home and grad.data_ptr() == self.home_address:
            self.held = False
            return self.home_address, False
        if not self.may_use_home(grad):
            self._fresh, empty = own_target(self.tensor)
            return self._fresh.data_ptr(), empty
        if grad is not None:
            self.bring_home(grad)
        return self.home_address, grad is None

    def after_write(self) -> None:
        tensor, fresh, self._fresh = self.tensor, self._fresh, None
        if tensor.grad is None:
            tensor.grad = self.home if fresh is None else fresh
        torch_private.mark_written((tensor.grad,))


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


def _new_parameter(tensor: Tensor) -> Parameter:
    # `detach` shares the version counter, and keeps this memory alive if `.data` is replaced.
    parameter = Parameter(tensor.detach(), requires_grad=tensor.requires_grad)
    parameter.sums.observers[parameter.index] = Grad(tensor)
    return parameter


def lasting(tensor: Tensor) -> Parameter:
    """For a product that is to wait, with an optimizer or without."""
    return find(tensor) or _register(tensor, _new_parameter(tensor))


def wrap(tensor: Tensor, label: str) -> Parameter:
    """The Parameter that a store or an older optimizer has for this tensor, or else a new one."""
    if tensor.grad is not None and tensor.grad_dtype is torch.float32:
        _refuse_rounded(tensor.grad)
    found = find(tensor)
    if found is not None and observer_of(found).address == tensor.data_ptr():
        found.requires_grad = tensor.requires_grad
        return found
    try:
        return _new_parameter(tensor)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{label} cannot be optimized: {error}") from None


def is_watched(tensor: Tensor) -> bool:
    """In a backward pass: whether the user has a hook on this tensor's gradient."""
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
    # DDP expects a sparse gradient to stay sparse, so that waits for the step.
    strays = observer.may_use_home(grad) and grad is not observer.home
    if strays and grad.layout is torch.strided:
        observer.bring_home(grad)


class Grads:
    """The observers of an optimizer's sums, in flat lists, as a model may have thousands."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._observers = [observer_of(parameter) for parameter in parameters]
        self.tensors = [observer.tensor for observer in self._observers]
        self._addresses = [observer.address for observer in self._observers]
        self._strides = [observer.layout[2] for observer in self._observers]
        self._unhooked = list(zip(parameters, self.tensors, strict=True))
        for parameter, tensor in self._unhooked:
            _register(tensor, parameter)
            sum_in_fp32(tensor)
        self.thaw()

    def have_moved(self) -> bool:
        """The old memory is still held, so a new dtype or device always means a new address."""
        return (
            list(map(Tensor.data_ptr, self.tensors)) != self._addresses
            or list(map(Tensor.stride, self.tensors)) != self._strides
        )

    def thaw(self) -> None:
        """Follow `requires_grad_(True)`. As in torch, a `.grad` set by hand counts too."""
        for parameter, tensor in self._unhooked:
            if not parameter.requires_grad and (tensor.requires_grad or tensor.grad is not None):
                parameter.requires_grad = True
            observer_of(parameter).hook(parameter.sums.window)
        self._unhooked = [pair for pair in self._unhooked if not pair[1].requires_grad]

    def gather(self) -> list[bool]:
        """Bring every `.grad` home, and say which tensors have one."""
        grads: list[Any] = list(map(_grad_of, self.tensors))
        homes, strays = [], []
        for observer, grad in zip(self._observers, grads, strict=True):
            if grad is None or (observer.home is grad and observer.is_intact()):
                continue
            _refuse_rounded(grad)
            if grad.layout is torch.strided:
                homes.append(observer.intact_home())
                strays.append(grad.detach() if grad.requires_grad else grad)
                observer.hook(1)
            else:
                observer.bring_home(grad)
        if homes:
            torch_private.copy_all(homes, strays)
        return [grad is not None for grad in grads]

    def hold(self) -> None:
        """Inside an accumulation window: from now on, notice a sum that is taken away."""
        for observer, grad in zip(self._observers, map(_grad_of, self.tensors), strict=True):
            if grad is not None and observer.home is not None and not grad.requires_grad:
                observer.bring_home(grad)
                observer.held = True

    def release(self) -> bool:
        """Stop holding, and say whether a sum was taken away."""
        lost = False
        for observer, grad in zip(self._observers, map(_grad_of, self.tensors), strict=True):
            lost |= observer.lost or (observer.held and grad is None)
            observer.held = observer.lost = False
        return lost

    def clear(self) -> None:
        for tensor in self.tensors:
            tensor.grad = None
