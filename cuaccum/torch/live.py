"""`opt.state`: views of the core's state under torch's names, and the taking in of edits to it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuaccum import arrays, torch_private
from cuaccum.arrays import BFLOAT16
from cuaccum.optim.codings import MASTER
from cuaccum.optim.state import State
from cuaccum.torch import shards
from cuaccum.torch.grads import as_tensor
from cuaccum.torch_private import local

TORCH_NAMES = {
    "moment1": "exp_avg",
    "moment2": "exp_avg_sq",
    "max_moment2": "max_exp_avg_sq",
    "infinity_norm": "exp_inf",
    "velocity": "momentum_buffer",
    "mean_square": "mean_square",
    MASTER: "master",
}
OUR_KEYS = {"step", *TORCH_NAMES.values()}


def count_of(entry: Mapping[str, Any], fields: Sequence[str], label: str) -> int:
    """torch's SGD keeps no count, but has stepped if it has a buffer."""
    step = entry.get("step")
    if step is None:
        return int(any(entry.get(TORCH_NAMES[field]) is not None for field in fields))
    if not float(step).is_integer() or step < 0:
        raise ValueError(f"the step of {label} must be a whole number from 0, not {step}")
    return int(step)


def _is_at(view: Any, address: int) -> bool:
    return local(view).data_ptr() == address


def field_views(shard: State, i: int, tensor: Tensor, copies: bool = False) -> dict[str, Tensor]:
    """There are none where `comm` has cut through the tensors, nor of fields that are stored as
    integers. For those, `copies` asks for fp32 copies on the host.
    """
    views, weight = {}, shard.weight(i)
    for field in shard.fields(i) if shard.topology.shards.size == 1 else ():
        # Each has a storage of its own, or saving one would save its whole bucket.
        values = shard.view(i, field, range(weight.size))
        if values.dtype.kind in "iu" and not copies:
            continue
        if not weight.size:
            memory = local(tensor).new_empty(
                0, dtype=torch.bfloat16 if values.dtype == BFLOAT16 else torch.float32
            )
        elif values.dtype.kind in "iu":
            memory = torch.from_numpy(shard.decoded(i, field, range(weight.size))[field])
        elif values.dtype == BFLOAT16:
            memory = as_tensor(values.view(np.int16)).view(torch.bfloat16)
        else:
            memory = as_tensor(values)
        strides = [stride // weight.itemsize for stride in weight.strides]
        part = memory.as_strided(weight.shape, strides)
        views[TORCH_NAMES[field]] = torch_private.spread_like(tensor, part)
    return views


class LiveState:
    """It costs a step nothing until somebody has looked."""

    def __init__(self) -> None:
        self.entries: Any = defaultdict(dict)
        self.seen = False
        self._shown: dict[int, dict[str, tuple[Tensor, int]]] = {}  # our views, and their addresses
        self._steps, self._steps_version = torch.empty(0), 0

    def show(self, shard: State, tensors: Sequence[Tensor]) -> None:
        """Give each placed tensor that has had none its entry, and bring the steps up to date."""
        self.seen = True
        with shard.running(), torch.inference_mode(False):
            counts = as_tensor(shard.counts)[1:]
            if len(counts) != len(self._steps) or not self._shown:
                self._renew_steps(counts, tensors)
            elif torch_private.version(self._steps) == self._steps_version:  # else it was edited
                self._steps_version = torch_private.version(self._steps.copy_(counts))
            for i in sorted(shard.pieces.keys() - self._shown.keys()):
                views = {"step": self._steps[i], **field_views(shard, i, tensors[i])}
                self._shown[i] = {
                    name: (view, local(view).data_ptr()) for name, view in views.items()
                }
                # A flattened checkpoint of torch's gives back only the keys that are here.
                names = dict.fromkeys(["step", *(TORCH_NAMES[f] for f in shard.fields(i))])
                self.entries[tensors[i]] = names | views | self.entries.get(tensors[i], {})

    def _renew_steps(self, counts: Tensor, tensors: Sequence[Tensor]) -> None:
        old, edited = self._steps, torch_private.version(self._steps) != self._steps_version
        self._steps = counts.float()
        self._steps_version = torch_private.version(self._steps)
        if edited and self._shown:
            self._steps[: len(old)] = old
        for i, shown in self._shown.items():
            step, entry = self._steps[i], self.entries.get(tensors[i], {})
            if entry.get("step") is shown["step"][0]:
                entry["step"] = step
            shown["step"] = step, step.data_ptr()

    def show_all(self, shard: State, tensors: Sequence[Tensor]) -> None:
        """With copies of the fields that have no view, for a new core to take."""
        self.show(shard, tensors)
        with shard.running():
            for i, shown in self._shown.items():
                entry = self.entries.get(tensors[i], {})
                for name, value in field_views(shard, i, tensors[i], copies=True).items():
                    if name not in shown and "step" in entry and entry.get(name) is None:
                        entry[name] = value

    def forget_views(self) -> None:
        """They are of an older core, and from now on count as values that the caller gave."""
        self._shown = {}

    def hide(self) -> None:
        self.entries.clear()
        self.seen, self._shown = False, {}

    def forget_values(self) -> None:
        """After a load, which has replaced whatever the entries said."""
        for entry in self.entries.values():
            for key in OUR_KEYS.intersection(entry) if isinstance(entry, dict) else ():
                del entry[key]
        self._shown = {}

    def absorb(self, shard: State, tensors: Sequence[Tensor]) -> None:
        """Give the core what the caller has replaced or removed. What is missing starts afresh."""
        edited = {}
        for i, tensor in enumerate(tensors):
            entry, shown = self.entries.get(tensor, {}), self._shown.get(i)
            if shown is None and OUR_KEYS.isdisjoint(entry):
                continue
            if shown is None or not all(
                entry.get(name) is view and _is_at(view, address)
                for name, (view, address) in shown.items()
            ):
                edited[i] = self._values(shard, i, tensor, entry, shown or {})
        steps_edited = self._shown and torch_private.version(self._steps) != self._steps_version
        if not edited and not steps_edited:
            return
        with shard.running() as backend:
            shard.place(list(edited))
            counts = backend.download(shard.counts)
            if steps_edited:
                counts[1 : 1 + len(self._steps)] = self._steps.cpu().numpy()
            for i, (count, values) in edited.items():
                counts[1 + i] = count
                _write(shard, i, values)
            backend.upload(shard.counts, counts)
        self._steps_version = torch_private.version(self._steps)
        for i in edited:
            entry, _ = self.entries.get(tensors[i], {}), self._shown.pop(i, None)
            self.entries[tensors[i]] = entry
            for key in OUR_KEYS.intersection(entry):
                del entry[key]
        self.show(shard, tensors)

    def _values(
        self,
        shard: State,
        i: int,
        tensor: Tensor,
        entry: Mapping[str, Any],
        shown: Mapping[str, tuple[Tensor, int]],
    ) -> tuple[int, dict[str, Tensor | None]]:
        """A count, and host copies of the changed fields: a value may be another entry's view."""
        shape, label = shard.weight(i).shape, f"parameter {i}"
        values: dict[str, Tensor | None] = {}
        for field in shard.fields(i):
            name = TORCH_NAMES[field]
            value, (view, address) = entry.get(name), shown.get(name, (None, 0))
            if value is None and view is None and shown and entry.get("step") is not None:
                if float(entry["step"]) not in (0, float(self._steps[i])):
                    raise RuntimeError(
                        f"opt.state of {label} was given another step but no {name}, which is "
                        "compact or sharded: copy state with state_dict and load_state_dict"
                    )
                continue  # it has no view, and so was never shown
            if view is not None and value is view and _is_at(view, address):
                continue
            value = shards.part_like(tensor, value)
            if value is not None and getattr(value, "shape", None) != shape:
                if field != MASTER:  # which code that resizes the others does not know of
                    raise RuntimeError(
                        f"the {name} of {label} had shape {tuple(getattr(value, 'shape', ()))}, "
                        f"but now has {shape} as its parameter's: resize or delete its opt.state"
                    )
                value = None
            values[field] = None if value is None else value.detach().to("cpu", copy=True).float()
        return count_of(entry, shard.rule.states, label), values


def _write(shard: State, i: int, values: Mapping[str, Tensor | None]) -> None:
    shard.reset([i], [field for field, value in values.items() if value is None])
    order = arrays.axis_order(shard.weight(i))
    given = ((field, value.to_dense()) for field, value in values.items() if value is not None)
    shard.write(i, 0, {field: value.permute(order).reshape(-1).numpy() for field, value in given})
