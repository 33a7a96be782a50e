"""Keeps a cuaccum optimizer, the *core*, in step with a torch optimizer's groups and tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import is_
from typing import Any

import torch
from torch import Tensor, distributed

from cuaccum.grads.parameter import Parameter
from cuaccum.optim.groups import NOT_OF_EVERY_GROUP, OFF
from cuaccum.optim.optimizer import Optimizer as Core
from cuaccum.rules import RULES
from cuaccum.signals import SignalsHeld
from cuaccum.torch import fsdp, grads, shards
from cuaccum.torch.live import LiveState
from cuaccum.torch.members import Members
from cuaccum.torch.state import Group, plain
from cuaccum.torch_private import is_flattened

_ON_THE_DEVICE = 2.0**-149  # stands in the core's group for a rate that is copied to its table
_ROUNDING = 1e-12  # by which a schedule may undershoot zero


@cache
def _core_type(rule: str) -> type[Core]:
    return type(rule, (Core,), {"rule": RULES[rule]})


class Follower:
    """When tensors move or the groups' members change, it builds a new core with the same state."""

    def __init__(self, rules: tuple[str, str | None], common: dict[str, Any]) -> None:
        """`rules` are the usual one, and the one that a group with `amsgrad` needs."""
        (self._rule, self._amsgrad), self.common = rules, common
        self.live = LiveState()
        self.waits = False  # the core has only a placeholder
        self._listed: list[list[Tensor]] = []

    def options(self, group: Group, rule: str, on_device: bool = False) -> Group:
        """Those of a torch group's values that the core looks at."""
        own = (*RULES[rule].options, *RULES[rule].optional)
        if self._rule == "AdamW":  # which has this key only because torch's does
            group = dict(group)
            if not group.pop("decoupled_weight_decay", True) and group.get("weight_decay"):
                raise ValueError("AdamW cannot have decoupled_weight_decay=False: use Adam")
        if group.get("differentiable"):
            raise ValueError(
                "differentiable=True is not possible, as the step is no torch operation"
            )
        names = (*own, *filter(group.get, NOT_OF_EVERY_GROUP.difference(own)))
        if on_device and _has_device_rate(group):
            group = group | {"lr": _ON_THE_DEVICE}
        options = {name: plain(group[name]) for name in names if name in group}
        if isinstance(rate := options.get("lr"), float) and -_ROUNDING < rate < 0:
            options["lr"] = 0.0
        return {name: OFF.get(name, False) for name in RULES[rule].optional} | options

    def _core_groups(
        self, groups: Sequence[Group], rule: str, fresh: bool, first: int
    ) -> list[Group]:
        core_groups = []
        wrapped: dict[int, Parameter] = {}  # so that the core recognizes a repeat
        for group in groups:
            options = self.options(group, rule)
            parameters, names = [], list(group.get("param_names", ()))
            if len(names) != len(group["params"]):  # the members may have been edited
                names = [None] * len(group["params"])
            for i, (name, tensor) in enumerate(zip(names, group["params"], strict=True), first):
                if shards.is_spread(tensor) and self._has_communicator():
                    raise ValueError(
                        "comm and model_comm cannot be used with DTensors, whose gradients are "
                        "reduced by FSDP or tensor parallelism: leave them out"
                    )
                parameter = grads.wrap(tensor, f"parameter {name or i!r}", fresh)
                parameters.append(wrapped.setdefault(id(tensor), parameter))
                parameters[-1].name = name
            first += len(parameters)
            core_groups.append({**options, "params": parameters})
        return core_groups

    def _has_communicator(self) -> bool:
        return any(self.common.get(name) is not None for name in ("comm", "model_comm"))

    def may_wait(self, groups: Sequence[Group]) -> bool:
        """Whether the parameters may yet be swapped for shards, as accelerate does."""
        spread = any(shards.is_spread(tensor) for group in groups for tensor in group["params"])
        in_a_job = distributed.is_available() and distributed.is_initialized()
        return in_a_job and not spread and not self._has_communicator()

    def wait(self, groups: Sequence[Group], defaults: Group) -> None:
        """Check the options and dtypes, but allocate nothing, and hold no parameter's memory."""
        tensors = [tensor for group in groups for tensor in group["params"]]
        for i, tensor in enumerate(tensors):
            empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
            grads.wrap(tensor if is_flattened(tensor) else empty, f"parameter {i}", True)
        stand_ins = [
            group | {"params": [torch.zeros(1, device="cpu")], "param_names": ()}
            for group in groups
        ]
        with self._scaler_freed():
            self.build(stand_ins, defaults, *self.prepare(stand_ins))
        self.waits = True
        for tensor in tensors:
            grads.take_over(tensor)
            grads.sum_in_fp32(tensor)

    def _rule_for(self, groups: Sequence[Group]) -> str:
        wanted = self._amsgrad and any(group.get("amsgrad") for group in groups)
        return self._amsgrad if self._amsgrad and wanted else self._rule

    def prepare(self, groups: Sequence[Group], fresh: bool = False) -> tuple[str, list[Group]]:
        rule = self._rule_for(groups)
        return rule, self._core_groups(groups, rule, fresh, 0)

    def build(
        self, groups: Sequence[Group], defaults: Group, rule: str, given: list[Group]
    ) -> None:
        options = self.options(defaults, rule)
        core = _core_type(rule)(given, {k: options[k] for k in RULES[rule].options}, **self.common)
        members = Members(core.shard.sums, core.shard.topology.comm.size)
        members.extend(core.shard.parameters)
        _find_mesh(core, members)
        self.core, self.members, self.waits = core, members, False
        self._listed = [list(group["params"]) for group in groups]

    def add(self, group: Group) -> None:
        """Collective. `group` is the torch optimizer's newest."""
        core, known = self.core, len(self.members.tensors)
        (given,) = self._core_groups([group], core.rule.name, False, known)
        with SignalsHeld(firm=not core.shard.topology.has_ranks):
            core.add_param_group(given)
            self.members.extend(core.shard.parameters[known:])
            _find_mesh(core, self.members)
            self._listed.append(list(group["params"]))

    def can_add(self, groups: Sequence[Group]) -> bool:
        """Whether the core lacks just the last of these."""
        same_rule = self._rule_for(groups[-1:]) in (self._rule, self.core.rule.name)
        return same_rule and not self.waits and self._has_members_of(groups[:-1])

    def _has_members_of(self, groups: Sequence[Group]) -> bool:
        return len(groups) == len(self._listed) and all(
            len(group["params"]) == len(listed) and all(map(is_, group["params"], listed))
            for group, listed in zip(groups, self._listed, strict=True)
        )

    def follow(
        self, groups: Sequence[Group], defaults: Group, wanted: Sequence[Group] = ()
    ) -> None:
        """`wanted` are groups whose options are about to be loaded."""
        self.core.shard.refuse_if_superseded()
        same, rule = self._has_members_of(groups), self._rule_for([*groups, *wanted])
        if not same or rule not in (self._rule, self.core.rule.name) or self.members.have_moved():
            with SignalsHeld(firm=True):
                self._rebuild(groups, defaults, rule)
        self.members.follow_swaps()
        self.members.thaw()

    def place_thawed(self) -> None:
        """With no state at all, torch's checkpoints would take a step to make some."""
        shard = self.core.shard
        if not shard.pieces and not shard.topology.has_ranks and not self.members.have_moved():
            with SignalsHeld(), shard.sums.lock, shard.running():
                self.members.thaw()
                shard.place_thawed()

    def _rebuild(self, groups: Sequence[Group], defaults: Group, rule: str) -> None:
        old, live = self.core.shard, self.live
        old.refuse_if_waiting("follow parameters to new memory")
        if old.topology.has_ranks:
            raise RuntimeError(
                "parameters were moved, cast or regrouped after this optimizer was built, or "
                "amsgrad was turned on, which it cannot follow with comm or model_comm: do that "
                "first"
            )
        self.members.settle(drop=True)
        given, seen = self._core_groups(groups, rule, True, 0), live.seen
        for parameter in old.parameters:
            parameter.follow_storage()  # a remainder is read with its weight
        # The old views carry the state over, and keep it if anything below fails.
        live.show_all(old, self.members.tensors)
        if self.waits:
            live.hide()
        step_count = old.backend.download(old.counts[:1])
        with self._scaler_freed():
            self.build(groups, defaults, rule, given)
        new = self.core.shard
        live.forget_views()
        with new.changing("a move"), new.running() as backend:
            backend.upload(new.counts[:1], step_count)
        new.sums.calls = old.sums.calls
        live.absorb(new, self.members.tensors)
        if not seen:
            live.hide()

    @contextmanager
    def _scaler_freed(self) -> Iterator[None]:
        """For a new core to take from the old."""
        if scaler := hasattr(self, "core") and self.core.scaler:
            scaler.taken = False
        try:
            yield
        finally:
            if scaler:
                scaler.taken = True

    def pass_options(self, groups: Sequence[Group], on_device: bool = False) -> None:
        """With `on_device`, a tensor rate reaches the core's table with no wait for the host."""
        shard, rule = self.core.shard, self.core.rule.name
        on_device = on_device and not shard.topology.has_ranks  # which must compare their rates
        for core_group, group in zip(self.core.param_groups, groups, strict=True):
            for stale in NOT_OF_EVERY_GROUP.intersection(core_group):
                del core_group[stale]
            core_group.update(self.options(group, rule, on_device))
        if on_device and any(map(_has_device_rate, groups)):
            shard.groups.upload(shard.backend)
            table = grads.as_tensor(shard.groups.table)
            for row, group in enumerate(groups):
                if _has_device_rate(group):
                    table[row, 0].copy_(group["lr"].detach().reshape(()))


def _find_mesh(core: Core, members: Members) -> None:
    if members.are_spread:
        with core.shard.running() as backend:
            core.shard.topology.mesh = shards.mesh_of(members.tensors, backend)
        core.shard.version += 1
        fsdp.follow()


def _has_device_rate(group: Group) -> bool:
    rate, tensors = group.get("lr"), group.get("params")
    return isinstance(rate, Tensor) and bool(tensors) and rate.device == group["params"][0].device
