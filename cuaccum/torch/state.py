"""A core's state in torch's form: tensors and plain values, which `weights_only=True` loads."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from cuaccum.arrays import FLOAT32, shaped_like
from cuaccum.optim import saved as core_state
from cuaccum.optim.optimizer import Optimizer as Core
from cuaccum.optim.saved import item
from cuaccum.optim.state import MASTER, State

Group = dict[str, Any]

_MEMBERS = ("params", "param_names")


def dump(shard: State) -> dict[str, Any]:
    """All of a state dict but its "param_groups"."""
    common = core_state.state_dict(shard)
    del common["groups"]
    entries = [
        {key: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for key, v in entry.items()}
        for entry in common.pop("parameters").values()
    ]
    return {"state": dict(enumerate(entries)), "cuaccum": common}


def load(shard: State, saved: Mapping[str, Any], groups: Sequence[Group]) -> list[Group]:
    """Load the core, and return what was saved for each of `groups`, foreign keys included."""
    with shard.topology.together():
        where = "state_dict"
        if "cuaccum" not in saved:
            raise ValueError(
                f"{where} has no 'cuaccum' entry: it must come from a cuaccum.torch optimizer"
            )
        saved_groups = list(item(saved, "param_groups", where, Sequence))
        entries, keys = item(saved, "state", where, Mapping), core_state.keys(shard)
        ids = [i for group in saved_groups for i in item(group, "params", "a group", Sequence)]
        names = [name for group in saved_groups for name in group.get("param_names", ())]
        by_name = isinstance(keys[0], str) and len(names) == len(ids)
        if by_name:
            keys = names
        elif len(ids) != len(keys):
            raise ValueError(
                f"{where} has {len(ids)} parameters, but this optimizer has {len(keys)}"
            )
        description = {
            **item(saved, "cuaccum", where, Mapping),
            "groups": [{key: _plain(value) for key, value in g.items()} for g in saved_groups],
            "parameters": {
                key: item(entries, i, "its state") for key, i in zip(keys, ids, strict=True)
            },
        }
    core_state.load_state_dict(shard, description)

    if by_name:  # groups may come in another order, and the core has checked that they pair up
        by_members = {frozenset(g.get("param_names", ())): g for g in saved_groups}
        saved_groups = [by_members[frozenset(g.get("param_names", ()))] for g in groups]
    return [deepcopy({k: v for k, v in g.items() if k not in _MEMBERS}) for g in saved_groups]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(part) for part in value]
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def carried_over(old: State, groups: Sequence[Group], build: Callable[[], Core]) -> Core:
    """`build` a core on `groups` that goes on where `old`, on one rank, left off.

    The old weights are not read: `share_memory()` frees them.
    """
    parameters = [parameter for group in groups for parameter in group["params"]]
    with old.running() as backend:
        saved = core_state.describe(old)
        entries = zip(saved["parameters"].values(), parameters, strict=True)
        for tensor, (entry, parameter) in enumerate(entries):
            weight = parameter.view.array
            if list(weight.shape) != entry["shape"]:
                raise RuntimeError(
                    f"parameter {tensor} had shape {tuple(entry['shape'])}, but now has "
                    f"{weight.shape}: build a new optimizer"
                )
            entry["dtype"] = weight.dtype.name
            for field in old.fields(tensor) if entry["has_state"] else ():
                values = backend.download(old.view(tensor, field, old.held(tensor, field)))
                entry[field] = shaped_like(values, old.weight(tensor))
            if entry["has_state"] and weight.dtype != FLOAT32 and MASTER not in entry:
                entry[MASTER] = parameter.data.float()
        if old.scaler:
            old.scaler.taken = False
    new = build()
    new.load_state_dict(saved)
    new.shard.sums.calls = old.sums.calls
    return new
