"""What the torch optimizers share."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from cuaccum import torch_private
from cuaccum.dist.calls import Calls
from cuaccum.grads.parameter import Parameter
from cuaccum.optim import saved
from cuaccum.optim.optimizer import CommonOptions
from cuaccum.optim.optimizer import Optimizer as Core
from cuaccum.optim.result import StepResult
from cuaccum.optim.scaler import LossScaler
from cuaccum.optim.state import State
from cuaccum.signals import SignalsHeld
from cuaccum.torch import shards, state, trainer
from cuaccum.torch.cores import Follower
from cuaccum.torch.grads import as_tensor
from cuaccum.torch.repeats import Repeats
from cuaccum.torch.spent import Alarm, Cause
from cuaccum.torch.state import Group

_COMMON = [inspect.signature(Core).parameters[name] for name in CommonOptions.__annotations__]


def _forwarded(name: str) -> Any:
    def assign(self: Any, value: Any) -> None:
        setattr(self.follower.core, name, value)
        self.follower.common[name] = value

    return property(
        lambda self: getattr(self.follower.core, name), assign, doc="As at construction."
    )


class Optimizer(torch.optim.Optimizer):
    """The base of the update rules for torch. `cuaccum.Optimizer` has their common options.

    `params` is what torch's optimizers take. Each parameter's `.grad` becomes fp32, and 16-bit
    weights get fp32 masters. `last_result` tells what the latest step did.
    """

    _rules: ClassVar[tuple[str, str | None]]
    max_grad_norm, max_skips = _forwarded("max_grad_norm"), _forwarded("max_skips")

    def __init_subclass__(cls, rule: str | None = None, amsgrad: str | None = None) -> None:
        """A rule's second base class takes its arguments, and makes `defaults` of them."""
        if rule is not None:

            def __init__(self: Any, *args: Any, **options: Any) -> None:
                Optimizer.__init__(self, *args, **options)

            own = inspect.signature(cls.__bases__[1]).parameters.values()
            first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
            vars(__init__)["__signature__"] = inspect.Signature([first, *own, *_COMMON])
            cls._rules, cls.__init__, cls.__signature__ = (rule, amsgrad), __init__, None  # type: ignore

    def __init__(self, params: Any, *args: Any, **options: Any) -> None:
        if not hasattr(self, "_rules"):
            raise TypeError("Optimizer is a base class: use a rule, such as cuaccum.torch.AdamW")
        common = {
            key: state.plain(options.pop(key)) for key in options.keys() & {p.name for p in _COMMON}
        }
        if "betas" in options and isinstance(options["betas"], Sequence):
            options["betas"] = _betas(options["betas"])
        self._start(common)
        with Calls(common.get("comm"), common.get("model_comm")).constructing():
            if common.get("stage", 1) != 1 or common.get("overlap"):
                raise ValueError(
                    "stage=2 and overlap are for cuaccum's own tape. In torch, fully_shard shards "
                    "the gradients, and it and DDP reduce them during backward"
                )
            super().__init__(params, *args, **options)
            for group in self.param_groups:
                _tidy(group)
            if self.follower.may_wait(self.param_groups):
                return self._wait()
            prepared = self.follower.prepare(self.param_groups)
        with SignalsHeld():
            self.follower.build(self.param_groups, self.defaults, *prepared)

    def _wait(self) -> None:
        """Build the core when a backward pass or a call first needs it."""
        self.follower.wait(self.param_groups, self.defaults)
        Alarm(self._wake, [tensor for group in self.param_groups for tensor in group["params"]])

    def _wake(self) -> None:
        if self.follower.waits:
            with self._calling("allocate", collective=False):
                pass

    def _start(self, common: dict[str, Any]) -> None:
        self.follower, self._lock = Follower(self._rules, common), threading.RLock()
        self.last_result: StepResult | None = None
        self._repeats = Repeats()

    def __setattr__(self, name: str, value: object) -> None:
        if name in CommonOptions.__annotations__ and not hasattr(type(self), name):
            raise AttributeError(f"{name} cannot be changed: build a new optimizer")
        super().__setattr__(name, value)

    @contextmanager
    def _calling(
        self, name: str, collective: bool = True, mends: bool = False, wanted: Sequence[Group] = ()
    ) -> Iterator[Core]:
        """Around each call: the core, brought up to date with the groups, tensors and `state`."""
        follower = self.follower
        with SignalsHeld(), self._lock, follower.core.shard.sums.lock:
            alone = not follower.core.shard.topology.has_ranks
            if alone:  # else the other ranks must hear of its errors
                follower.follow(self.param_groups, self.defaults, wanted)
            waits = (
                not alone or follower.members.are_spread or name in ("save", "load")
            )  # for other ranks, or for a disk
            with follower.core.shard.acting(name, collective, mends), SignalsHeld(firm=not waits):
                if not alone:
                    follower.follow(self.param_groups, self.defaults, wanted)
                if follower.live.seen and not mends:
                    follower.live.absorb(follower.core.shard, follower.members.tensors)
                yield follower.core

    @property
    def state(self) -> Any:
        """As in torch. The tensors are fp32 views of the optimizer's own, and edits take effect."""
        follower = self.follower
        if hasattr(follower, "core"):
            with self._lock:
                self._wake()
                follower.place_thawed()
                follower.live.show(follower.core.shard, follower.members.tensors)
        return follower.live.entries

    @state.setter
    def state(self, entries: Any) -> None:
        _ = self.state  # so that whatever `entries` lacks counts as removed
        self.follower.live.entries = entries

    def add_param_group(self, param_group: Group) -> None:
        """Take on more parameters, with fresh state. Collective."""
        follower, groups = self.follower, self.param_groups
        if not hasattr(follower, "core"):  # torch's constructor is collecting the first groups
            super().add_param_group(param_group)
            return
        known, shard = len(groups), follower.core.shard
        with SignalsHeld(), self._lock:
            try:
                if follower.waits:
                    super().add_param_group(param_group)
                    return self._wait()
                if not shard.topology.has_ranks and follower.members.have_moved():
                    follower.follow(groups, self.defaults)
                with follower.core.shard.acting("add_param_group"):
                    super().add_param_group(param_group)
                    _tidy(groups[-1])
                    if follower.can_add(groups):
                        return follower.add(groups[-1])
                follower.follow(groups, self.defaults)
            except BaseException:
                del groups[known:]
                raise

    def _keeps_grad_scaler_out(self) -> bool:
        """True makes GradScaler leave `.grad` alone and set `found_inf`, so that `step` refuses.

        It would unscale a window's sum many times, or skip a collective step on one rank only.
        Otherwise it may now skip the step, and the gradients must not outlast that.
        """
        self._wake()
        shard = self.follower.core.shard
        refuses = shard.sums.window > 1 or shard.scaler is not None or shard.topology.has_ranks
        if not refuses:
            self.follower.members.spend(Cause.INSPECTED)
        return refuses

    # torch's constructors assign it for `fused=True`.
    vars()[torch_private.UNSCALES_BY_ITSELF] = property(_keeps_grad_scaler_out, lambda *_: None)

    @torch_private.not_compiled  # type: ignore[untyped-decorator]
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grad_multiplier: Any = 1.0,
        *,
        last: bool = False,
    ) -> Any:
        """Update the weights from their `.grad`s, times `grad_multiplier`. Collective.

        The gradients stay readable, but are spent: the next backward pass drops them first.
        `last=True` ends an accumulation window early. Returns what `closure` does, as in torch.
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
        with self._lock:
            self._step(grad_multiplier, last)
        return loss

    def _step(self, grad_multiplier: Any, last: bool) -> None:
        updates = self.follower.core.ends_window(last)
        with self._calling("step", updates) as core, torch.no_grad():
            members, sums = self.follower.members, core.shard.sums
            if sums.calls and members.release():
                sums.calls = 0
                raise RuntimeError(
                    f"a .grad was cleared or replaced inside a window of accumulation_steps="
                    f"{sums.window}. Clear gradients with the optimizer's zero_grad(), not the "
                    "model's; with transformers.Trainer, leave accumulation_steps at 1"
                )
            if self._repeats.has_nothing_new(core, members, self.last_result) and updates:
                self.last_result = StepResult()
                return
            members.settle(drop=self._repeats.sees_writes)
            if updates:
                self._update(core, grad_multiplier, last)
            else:
                self.last_result = core.step(grad_multiplier)
                members.hold()

    def _update(self, core: Core, multiplier: Any, last: bool) -> None:
        follower, shard, steps = self.follower, core.shard, core.shard.sums.steps
        members, reused = follower.members, shard.topology.comm.size > 1
        if reused and not steps:
            trainer.refuse_saving_on_one_rank()
        members.mend()
        shard.sums.reduced = reused and members.are_averaged(shard.topology.options.average)
        try:
            with shard.running():  # the copies must follow writes from other streams
                shard.place_thawed()
                follower.pass_options(self.param_groups, on_device=True)
                with members.at_home(reused):
                    self.last_result = core.step(multiplier, last=last)
        finally:
            if shard.sums.steps != steps:  # it may raise after the step, as for max_skips
                members.clear() if reused else members.spend(Cause.STEPPED)
        if members.are_spread:  # the core has marked only their parts
            torch_private.mark_written([t for t in members.tensors if t.grad is not None])
        self._repeats.note_step(core, multiplier)
        if follower.live.seen:
            follower.live.show(shard, members.tensors)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop or zero the gradients. Inside an accumulation window, do nothing."""
        with SignalsHeld(), self._lock:
            core = self.follower.core
            with core.shard.sums.lock:
                if core.shard.sums.calls and not core.shard.sums.torn:
                    return
                core.zero_grad()
                self.follower.members.settle(drop=False)
                super().zero_grad(set_to_none)
                self.follower.members.note_zeroed()

    @property
    def lr(self) -> float:
        """The first group's rate. Setting it sets every group's, also in a captured graph."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        with self._calling("set lr", collective=False) as core:
            self.follower.pass_options(self.param_groups)
            core.lr = state.plain(value)
            for group in self.param_groups:
                if isinstance(group["lr"], Tensor):
                    group["lr"].fill_(core.lr)
                else:
                    group["lr"] = core.lr

    @property
    def step_count(self) -> int:
        """The number of applied updates. On a GPU, reading it waits for the device."""
        return self.follower.core.step_count

    @property
    def scaler(self) -> LossScaler | None:
        """The loss scaler that the optimizer was given."""
        return self.follower.core.scaler

    @property
    def loss_scale(self) -> Tensor:
        """The scaler's scale as a 0-d tensor, in the same memory. Multiply the loss by it."""
        if self.scaler is None:
            raise RuntimeError("there is no loss scale: pass scaler=cuaccum.LossScaler()")
        if self.follower.waits or self.follower.members.have_moved():
            with self._calling("read the scale", collective=False):
                pass
        with self.follower.core.shard.running():
            return as_tensor(self.scaler.scale)

    def _parameter(self, tensor: Tensor) -> Parameter:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"parameter must be a tensor, not {type(tensor).__name__}")
        for i, member in enumerate(self.follower.members.tensors):
            if member is tensor:
                return self.follower.core.shard.parameters[i]
        raise ValueError(f"the parameter of shape {tuple(tensor.shape)} is not in this optimizer")

    def master(self, parameter: Tensor) -> Tensor:
        """A copy of the parameter's whole fp32 value, on its device. Collective."""
        with self._calling("master") as core, core.shard.running():
            # Into torch's pool, which orders the reuse of memory across its own streams.
            part = as_tensor(core.master(self._parameter(parameter))).clone()
            return torch_private.spread_like(parameter, part)

    def set_master(self, parameter: Tensor, value: Any) -> None:
        """Set the parameter's fp32 value, and its weight to that rounded. Call it on every rank."""
        with self._calling("set_master", collective=False) as core:
            core.set_master(self._parameter(parameter), shards.part_like(parameter, value))

    @torch_private.not_compiled  # type: ignore[untyped-decorator]
    def state_dict(self) -> dict[str, Any]:
        """As in torch, whose optimizers load it. The tensors are fp32 CPU copies, but with
        DTensors they are views. Collective.
        """
        before, after = torch_private.state_dict_hooks(self)
        for hook in before.values():
            hook(self)
        packed = self._dump()
        for hook in after.values():
            packed = hook(self, packed) or packed
        return packed

    def _dump(self) -> dict[str, Any]:
        if self.follower.waits:
            return {"state": {}, "param_groups": state.pack_groups(self.param_groups)}
        with self._calling("state_dict") as core:
            self.follower.pass_options(self.param_groups)
            return state.dump(core.shard, self.param_groups, self.follower.live.entries)

    @torch_private.not_compiled  # type: ignore[untyped-decorator]
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a `state_dict` of this rule's, ours bit for bit or torch's. Weights are left alone.

        The next backward pass drops the present gradients. Collective.
        """
        if not isinstance(state_dict, Mapping):
            with self._calling("load_state_dict", mends=True):  # so that the other ranks hear
                raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}")
        before, after = torch_private.load_hooks(self)
        state_dict = dict(state_dict)
        for hook in before.values():
            state_dict = hook(self, state_dict) or state_dict
        self._load(state_dict)
        for hook in after.values():
            hook(self)

    def _load(self, given: Mapping[str, Any]) -> None:
        follower, groups = self.follower, self.param_groups
        if follower.waits and given.get("state") == {} and "cuaccum" not in given:
            for group, old in zip(groups, state.saved_groups(given, groups), strict=True):
                group.update(state.options_of(old))
            return
        wanted = [group for group in given.get("param_groups") or () if isinstance(group, dict)]
        with self._calling("load_state_dict", mends=True, wanted=wanted) as core:
            with core.shard.topology.together():
                found = state.saved_groups(given, groups)
                description, foreign = state.convert(core.shard, given, found, groups)
                options = list(map(state.options_of, found))
                description["groups"] = [follower.options(g, core.rule.name) for g in options]
            saved.load_state_dict(core.shard, description)
            for group, values in zip(groups, options, strict=True):
                group.update(values)
                group.update({"decoupled_weight_decay": True} if self._rules[0] == "AdamW" else {})
            follower.live.entries.clear()
            follower.live.entries.update(foreign)
            self._loaded()
            follower.members.spend(Cause.LOADED)

    def _loaded(self) -> None:
        live, members = self.follower.live, self.follower.members
        members.release()
        live.forget_values()
        if live.seen:
            live.show(self.follower.core.shard, members.tensors)

    @contextmanager
    def lend(self, loading: bool) -> Iterator[State]:
        """For `cuaccum.save` and `cuaccum.load`."""
        with self._calling("load" if loading else "save", mends=loading) as core:
            if self.follower.members.are_spread:
                raise TypeError(
                    "a cuaccum checkpoint cannot hold DTensors: save and load those with "
                    "torch.distributed.checkpoint, through its get_state_dict and set_state_dict"
                )
            pairs = list(zip(self.param_groups, core.param_groups, strict=True))
            for group, core_group in pairs:
                own = {key: value for key, value in group.items() if key not in state.MEMBERS}
                core_group.update({key: state.plain(value) for key, value in own.items()})
                if self._rules[0] == "AdamW":
                    del core_group["decoupled_weight_decay"]
            self.follower.pass_options(self.param_groups)
            before = [dict(core_group) for _, core_group in pairs]
            yield core.shard
            if loading:
                for (group, core_group), old in zip(pairs, before, strict=True):
                    for key in core_group.keys() - {"params"}:
                        if key not in old or core_group[key] is not old[key]:
                            _assign(group, key, core_group[key])
                self._loaded()
                self.follower.members.clear()

    def __getstate__(self) -> dict[str, Any]:
        self._wake()
        if self.follower.core.shard.topology.has_ranks or self.follower.members.are_spread:
            raise TypeError("an optimizer with ranks cannot be copied or pickled: use state_dict()")
        common = self.follower.common | {"scaler": self.scaler and True}
        common = {key: value for key, value in common.items() if "comm" not in key}
        own = {"defaults": self.defaults, "param_groups": self.param_groups}
        return own | {"common": common, "packed": self._dump()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if "packed" not in pickled:  # torch's way for a wrapper to hand over state and groups
            for name, value in pickled.items():
                setattr(self, name, value)
            return
        self._start(pickled["common"] | {"scaler": pickled["common"]["scaler"] and LossScaler()})
        own = {key: pickled[key] for key in ("defaults", "param_groups")}
        torch.optim.Optimizer.__setstate__(self, own)
        self.follower.build(
            self.param_groups, self.defaults, *self.follower.prepare(self.param_groups)
        )
        self._load(pickled["packed"])
        self.follower.members.settle(drop=False)


def _betas(given: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(float(beta) if isinstance(beta, Real) else beta for beta in given)


def _tidy(group: Group) -> None:
    """A configuration library's list could not be loaded with `weights_only`."""
    if isinstance(group.get("betas"), Sequence):
        group["betas"] = _betas(group["betas"])


def _assign(group: Group, key: str, value: Any) -> None:
    if isinstance(group.get(key), Tensor):
        group[key].fill_(value)
    else:
        group[key] = value
