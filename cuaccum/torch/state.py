"""State dicts in torch's form: tensors and plain values, which `weights_only=True` loads."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from cuaccum.optim import saved as core_state
from cuaccum.optim.codings import MASTER
from cuaccum.optim.saved import item
from cuaccum.optim.state import State
from cuaccum.torch import shards
from cuaccum.torch.live import OUR_KEYS, TORCH_NAMES, count_of, field_views
from cuaccum.torch_private import local

Group = dict[str, Any]

MEMBERS = ("params", "param_names")
_SCALER = "loss_scaler"  # in the first group, as torch's distributed checkpoints keep only groups
_STATES = OUR_KEYS - {"step", TORCH_NAMES[MASTER]}
_WITHOUT_PEAK = {"Amsgrad": "Adam", "AmsgradW": "AdamW"}


def plain(value: Any) -> Any:
    """torch lets a rate or a beta be a tensor, and betas any sequence."""
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else value
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    return tuple(map(plain, value)) if is_sequence else value


def dump(shard: State, groups: Sequence[Group], entries: Mapping[Any, Any]) -> dict[str, Any]:
    """`entries` is `opt.state`, for the keys that wrappers have added.

    With DTensors, the state is given as views: a copy would have to be on the device too.
    """
    shard.refuse_inside_window("take a state_dict")
    spread, state = shard.topology.mesh is not None, {}
    found = core_state.describe(shard) if spread else core_state.state_dict(shard)
    tensors = [tensor for group in groups for tensor in group["params"]]
    for i, (tensor, entry) in enumerate(zip(tensors, found["parameters"].values(), strict=True)):
        ours = {}
        if entry["has_state"]:
            ours["step"] = torch.tensor(float(entry["step_count"]), dtype=torch.float32)
            copies = ((TORCH_NAMES[f], torch.from_numpy(entry[f])) for f in shard.fields(i))
            ours.update(field_views(shard, i, tensor, copies=True) if spread else copies)
        foreign = {k: v for k, v in entries.get(tensor, {}).items() if k not in OUR_KEYS}
        if ours or foreign:
            state[i] = ours | foreign
    state |= {key: value for key, value in entries.items() if not isinstance(key, Tensor)}
    packed = pack_groups(groups)
    if found["scaler"]:
        packed[0][_SCALER] = found["scaler"]
    common = {key: found[key] for key in ("version", "rule", "step_count")}
    return {"state": state, "param_groups": packed, "cuaccum": common}


def pack_groups(groups: Sequence[Group]) -> list[Group]:
    packed, first = [], 0
    for group in groups:
        packed.append({**group, "params": list(range(first, first + len(group["params"])))})
        packed[-1].pop(_SCALER, None)
        first += len(group["params"])
    return packed


def saved_groups(given: Mapping[str, Any], groups: Sequence[Group]) -> list[Group]:
    """What was saved for each of `groups`. Named ones pair up by their members."""
    saved = list(item(given, "param_groups", "state_dict", Sequence))
    sizes = [len(item(group, "params", "a saved group", Sequence)) for group in saved]
    own_sizes = [len(group["params"]) for group in groups]
    if sum(sizes) != sum(own_sizes):
        raise ValueError(
            f"state_dict has {sum(sizes)} parameters, but this optimizer has {sum(own_sizes)}"
        )
    if len(saved) != len(groups):
        raise ValueError(
            "state_dict has a different number of parameter groups: "
            f"{len(saved)}, not {len(groups)}"
        )
    members = [
        [frozenset(group.get("param_names", ())) for group in side] for side in (saved, groups)
    ]
    if all(members[1]) and set(members[0]) == set(members[1]):
        saved = [saved[members[0].index(names)] for names in members[1]]
    elif sizes != own_sizes:
        raise ValueError(
            "state_dict contains a parameter group that doesn't match the size of optimizer's "
            f"group: {sizes}, not {own_sizes}"
        )
    return saved


def _ids(saved: Group, group: Group) -> list[Any]:
    """The saved state's key for each of the group's parameters."""
    names, own = list(saved.get("param_names", ())), group.get("param_names", ())
    if not names or set(names) != set(own):  # by position, as torch does whatever the names
        return list(saved["params"])
    by_name = dict(zip(names, saved["params"], strict=True))
    return [by_name[name] for name in own]


def convert(
    shard: State, given: Mapping[str, Any], saved: list[Group], groups: Sequence[Group]
) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The core's state dict but for its groups, and what else belongs in `opt.state`."""
    entries, common = dict(item(given, "state", "state_dict", Mapping)), given.get("cuaccum", {})
    name = _WITHOUT_PEAK.get(shard.rule.name, shard.rule.name)
    if _WITHOUT_PEAK.get(rule := common.get("rule", name), rule) != name:
        raise ValueError(f"state_dict is of the rule {rule}, but this optimizer is {name}")
    ids = [key for pair in zip(saved, groups, strict=True) for key in _ids(*pair)]
    tensors = [tensor for group in groups for tensor in group["params"]]
    parameters = {}
    foreign: dict[Any, Any] = {}
    for i, (key, tensor) in enumerate(zip(core_state.keys(shard), tensors, strict=True)):
        entry = entries.pop(ids[i], {})
        if not isinstance(entry, Mapping):
            raise ValueError(f"the saved state of parameter {key!r} is not a dict")
        if "has_state" not in entry:  # else it has the core's form, as in release 0.1
            extra = {k: _like(tensor, v) for k, v in entry.items() if k not in OUR_KEYS}
            foreign |= {tensor: extra} if extra else {}
            entry = _core_entry(shard, i, tensor, entry, f"saved parameter {key!r}")
        parameters[key] = {**entry, "group": shard.groups.of_tensor[i]}
        if parameters[key].get("has_state") and "max_moment2" in shard.rule.states:
            parameters[key].setdefault(
                "max_moment2", torch.zeros(local(tensor).shape, dtype=torch.float32)
            )
    counts = [entry.get("step_count", 0) for entry in parameters.values()]
    scalers = (group[_SCALER] for group in saved if _SCALER in group)
    description = {
        "version": core_state.VERSION,
        "step_count": max(counts),
        "scaler": next(scalers, None),
        **common,
        "rule": shard.rule.name,
        "parameters": parameters,
    }
    return description, foreign | deepcopy(entries)


def options_of(saved: Group) -> Group:
    return deepcopy({k: v for k, v in saved.items() if k not in (*MEMBERS, _SCALER)})


def _core_entry(
    shard: State, i: int, tensor: Tensor, entry: Mapping[str, Any], label: str
) -> dict[str, Any]:
    values = {field: entry.get(TORCH_NAMES[field]) for field in shard.fields(i)}
    values = {f: _widened(shards.part_like(tensor, v)) for f, v in values.items() if v is not None}
    has_stepped = entry.get("step") or any(entry.get(name) is not None for name in _STATES)
    if has_stepped and not values.keys() - {MASTER}:
        raise ValueError(f"{label} has none of the states of {shard.rule.name}")
    if values and MASTER in shard.fields(i):
        values.setdefault(MASTER, local(tensor).detach().float())
    weight = shard.weight(i)
    return {
        "shape": weight.shape,
        "dtype": weight.dtype.name,
        "step_count": count_of(entry, shard.rule.states, label) if values else 0,
        "has_state": bool(values),
        **values,
    }


def _widened(value: Any) -> Any:
    """torch keeps a 16-bit weight's moments in 16 bits."""
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.detach().to_dense().float() if is_float else value


def _like(tensor: Tensor, value: Any) -> Any:
    """A copy of a wrapper's own state, placed as torch would."""
    if isinstance(value, Tensor):
        dtype = tensor.dtype if value.is_floating_point() else value.dtype
        return value.to(tensor.device, dtype, copy=True)
    return deepcopy(value)
