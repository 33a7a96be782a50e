"""What the torch optimizers share. Each keeps a cuaccum optimizer, its *core*, in step with it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any, ClassVar

import torch
from torch import Tensor

from cuaccum import torch_private
from cuaccum.dist.agreement import together
from cuaccum.dist.topology import communicator
from cuaccum.grads.parameter import Parameter
from cuaccum.optim.optimizer import CommonOptions
from cuaccum.optim.optimizer import Optimizer as Core
from cuaccum.optim.result import StepResult
from cuaccum.optim.scaler import LossScaler
from cuaccum.optim.state import State
from cuaccum.torch import state
from cuaccum.torch.grads import Grads, as_tensor, wrap

Group = dict[str, Any]

# Other keys of a group are kept for schedulers and the like. These would seem to change the update.
_NOT_HONOURED = ("amsgrad", "maximize", "dampening", "differentiable", "max_grad_norm")


class Optimizer(torch.optim.Optimizer):
    """The base of the update rules for torch. `cuaccum.Optimizer` has their common options.

    `params` is what torch's optimizers take. Each parameter's `.grad` becomes an fp32 view of the
    optimizer's buffer, and 16-bit weights get fp32 masters. `last_result` tells what the latest
    step did.
    """

    _core_type: ClassVar[Callable[..., Core]]
    _option_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, core: type[Core] | None = None) -> None:
        if core is not None:
            cls._core_type, cls._option_names = staticmethod(core), core.rule.options
            cls.__signature__ = inspect.signature(core)  # type: ignore[attr-defined]

    def __init__(self, params: Any, *args: Any, **options: Any) -> None:
        kind = type(self)
        if not hasattr(self, "_core_type"):
            raise TypeError("Optimizer is a base class: use a rule, such as cuaccum.torch.AdamW")
        known = [*self._option_names, *CommonOptions.__annotations__]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(
                f"{kind.__name__} has no option {unknown[0]!r}; it takes {', '.join(known)}"
            )
        self._args = [_number(value) for value in args]
        self._options = {name: _number(value) for name, value in options.items()}
        self.last_result: StepResult | None = None
        with together(*(communicator(key, options.get(key)) for key in ("comm", "model_comm"))):
            super().__init__(params, {})
            groups = self._core_groups(self.param_groups)
        self._take(self._core_type(groups, *self._args, **self._options))
        self.defaults.update(self._core.defaults)
        for group in self.param_groups:
            group.update(self.defaults | group)
        self.register_state_dict_post_hook(_add_state, prepend=True)

    def _core_groups(self, groups: Sequence[Group], first: int = 0) -> list[Group]:
        core_groups = []
        wrapped: dict[int, Parameter] = {}  # so that the core recognizes a repeat
        for group in groups:
            if refused := [key for key in _NOT_HONOURED if group.get(key)]:
                raise ValueError(
                    f"a parameter group sets {refused[0]}, but it can set only "
                    f"{', '.join(self._option_names)} of {type(self).__name__}'s options"
                )
            parameters = []
            names = group.get("param_names", [None] * len(group["params"]))
            for i, (name, tensor) in enumerate(zip(names, group["params"], strict=True), first):
                parameter = wrap(tensor, f"parameter {name or i!r}")
                parameters.append(wrapped.setdefault(id(tensor), parameter))
                parameters[-1].name = name
            first += len(parameters)
            options = {name: _number(group[name]) for name in self._option_names if name in group}
            core_groups.append({**options, "params": parameters})
        return core_groups

    def _take(self, core: Core) -> None:
        self._core = core
        self._grads = Grads(core.shard.parameters)

    def add_param_group(self, param_group: Group) -> None:
        """Take on more parameters, with fresh state. Collective."""
        if not hasattr(self, "_core"):  # torch's constructor is collecting the first groups
            super().add_param_group(param_group)
            return
        core, groups = self._current(), len(self.param_groups)
        try:
            with together(core.shard.topology.comm):
                super().add_param_group(param_group)
                (group,) = self._core_groups([param_group], len(self._grads.tensors))
            core.add_param_group(group)
        except Exception:
            del self.param_groups[groups:]
            raise
        self._take(core)

    def _current(self) -> Core:
        """The core, brought up to date with the groups and the parameters."""
        core = self._core
        listed = list(chain.from_iterable(group["params"] for group in self.param_groups))
        if len(listed) != len(self._grads.tensors) or not all(
            map(is_, listed, self._grads.tensors)
        ):
            raise RuntimeError(
                "the parameters in param_groups were changed: add more with add_param_group, "
                "or build a new optimizer"
            )
        for core_group, group in zip(core.param_groups, self.param_groups, strict=True):
            for name in self._option_names:
                core_group[name] = _number(group[name])
        if self._grads.have_moved():
            self._follow_move()
        self._grads.thaw()
        return self._core

    def _follow_move(self) -> None:
        """After `model.to()` or `p.data =`: a new core on the new memory, with the same state."""
        old = self._core.shard
        old.refuse_if_superseded()
        old.refuse_if_waiting("follow parameters to new memory")
        if old.topology.has_ranks:
            raise RuntimeError(
                "parameters were moved or cast after this optimizer was built, which it cannot "
                "follow with comm or model_comm: call model.to() first"
            )
        groups = self._core_groups(self.param_groups)
        new = state.carried_over(
            old, groups, lambda: self._core_type(groups, *self._args, **self._options)
        )
        self._take(new)

    def _keeps_grad_scaler_out(self) -> bool:
        """True makes GradScaler leave `.grad` alone and set `found_inf`, so that `step` refuses.

        It would unscale a window's sum many times, or skip a collective step on one rank only.
        """
        shard = self._core.shard
        return shard.sums.window > 1 or shard.scaler is not None or shard.topology.has_ranks

    vars()[torch_private.UNSCALES_BY_ITSELF] = property(_keeps_grad_scaler_out)

    @torch_private.not_compiled  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None, grad_multiplier: Any = 1.0) -> Any:
        """Update the weights from their `.grad`s, times `grad_multiplier`, and set those to None.

        Returns what `closure` does, as in torch. Collective.
        """
        if "found_inf" in vars(self):
            raise RuntimeError(
                "torch's GradScaler cannot be combined with accumulation_steps, scaler or comm: "
                "use scaler=cuaccum.LossScaler() in its place"
            )
        loss = None
        if closure is not None:
            if not callable(closure):
                raise TypeError(
                    f"closure must be callable or None, not {type(closure).__name__}: "
                    "pass grad_multiplier by keyword"
                )
            with torch.enable_grad():
                loss = closure()

        core = self._current()
        shard, sums = core.shard, core.shard.sums
        shard.refuse_if_superseded()
        if sums.calls and self._grads.release():
            sums.calls = 0
            raise RuntimeError(
                f"a .grad was cleared or replaced inside a window of accumulation_steps="
                f"{sums.window}. Clear gradients with the optimizer's zero_grad(), not the "
                "model's; with transformers.Trainer, leave accumulation_steps at 1"
            )
        if sums.calls + 1 < sums.window:
            self.last_result = core.step(grad_multiplier)
            self._grads.hold()
            return loss
        with shard.running():  # the copies must follow writes from other streams
            shard.place_thawed()
            sums.adopt(self._grads.gather())
        self.last_result = core.step(grad_multiplier)
        self._grads.clear()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop or zero the gradients. Inside an accumulation window, do nothing."""
        if self._core.shard.sums.calls:
            return
        self._core.zero_grad()
        if set_to_none:
            self._grads.clear()
        else:
            super().zero_grad(set_to_none=False)

    @property
    def lr(self) -> float:
        """The first group's rate. Setting it sets every group's, also in a captured graph."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        core = self._current()
        core.lr = _number(value)
        for group in self.param_groups:
            group["lr"] = core.lr

    @property
    def step_count(self) -> int:
        """The number of applied updates. On a GPU, reading it waits for the device."""
        return self._core.step_count

    @property
    def scaler(self) -> LossScaler | None:
        """The loss scaler that the optimizer was given."""
        return self._core.scaler

    @property
    def loss_scale(self) -> Tensor:
        """The scaler's scale as a 0-d tensor, in the same memory. Multiply the loss by it."""
        if self._grads.have_moved():
            self._current()
        if self.scaler is None:
            raise RuntimeError("there is no loss scale: pass scaler=cuaccum.LossScaler()")
        with self._core.shard.running():
            return as_tensor(self.scaler.scale)

    def _parameter(self, tensor: Tensor) -> Parameter:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"parameter must be a tensor, not {type(tensor).__name__}")
        for member, parameter in zip(self._grads.tensors, self._core.shard.parameters, strict=True):
            if member is tensor:
                return parameter
        raise ValueError(f"the parameter of shape {tuple(tensor.shape)} is not in this optimizer")

    def master(self, parameter: Tensor) -> Tensor:
        """A copy of the parameter's whole fp32 value, on its device. Collective."""
        core = self._current()
        with core.shard.running():
            # Into torch's pool, which orders the reuse of memory across its own streams.
            return as_tensor(core.master(self._parameter(parameter))).clone()

    def set_master(self, parameter: Tensor, value: Any) -> None:
        """Set the parameter's fp32 value, and its weight to that rounded. Call it on every rank."""
        self._current().set_master(self._parameter(parameter), value)

    def state_dict(self) -> dict[str, Any]:
        """As in torch, with CPU copies of the fp32 masters and states. Collective."""
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a `state_dict`, bit for bit, and drop the gradients. Weights are left alone."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}")
        state_dict = dict(state_dict)
        pre_hooks, post_hooks = torch_private.load_hooks(self)
        for before in pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        with self.lend(loading=True) as shard:
            groups = state.load(shard, state_dict, self.param_groups)
            for group, saved in zip(self.param_groups, groups, strict=True):
                group.update(saved)
        for after in post_hooks.values():
            after(self)

    @contextmanager
    def lend(self, loading: bool) -> Iterator[State]:
        """For a save or a load, `cuaccum.save` and `cuaccum.load` among them."""
        core = self._current()
        yield core.shard
        if loading:
            for group, core_group in zip(self.param_groups, core.param_groups, strict=True):
                group.update({name: core_group[name] for name in self._option_names})
            self._grads.release()
            self._grads.clear()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            f"{type(self).__name__} shares its parameters' memory, so it cannot be copied or "
            "pickled: save its state_dict()"
        )


def _add_state(optimizer: Any, packed: dict[str, Any]) -> None:
    """A hook, so that the user's own hooks see the whole dict."""
    with optimizer.lend(loading=False) as shard:
        packed.update(state.dump(shard))


def _number(value: Any) -> Any:
    """torch lets a rate or a beta be a tensor."""
    if isinstance(value, tuple):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
