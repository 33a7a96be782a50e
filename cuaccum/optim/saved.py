"""An optimizer's state as plain values: taking it, checking it and putting it back.

A *description* is a state dict without its arrays. Checkpoint folders hold the same one.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from cuaccum import arrays
from cuaccum.arguments import flag, number, plain, typed_view
from cuaccum.arrays import CPU, FLOAT32
from cuaccum.backend import backend_for
from cuaccum.dist.topology import require_agreement
from cuaccum.optim.groups import OFF
from cuaccum.optim.scaler import STREAKS, LossScaler
from cuaccum.optim.sparse import TRIED
from cuaccum.optim.state import State

VERSION = 1

Key = str | int

_MEMBERS = ("params", "param_names")
_EXTRA_DEPTH = 16


class Saved(NamedTuple):
    """A description that fits an optimizer, in that optimizer's order of groups and tensors."""

    keys: list[Key]  # as saved
    options: list[dict[str, Any]]
    extras: list[dict[str, Any]]
    counts: list[int]
    scaler: dict[str, Any] | None
    entries: list[Mapping[str, Any]]
    with_state: list[int]


def keys(state: State) -> list[Key]:
    names: list[Key] = [p.name for p in state.parameters if p.name is not None]
    _refuse_repeats(names, "parameters")
    return names if len(names) == len(state.parameters) else list(range(len(state.parameters)))


def _refuse_repeats(names: Sequence[Key | None], what: str) -> None:
    for name, times in Counter(names).items():
        if times > 1 and name is not None:
            raise ValueError(f"two {what} have been named {name!r:.200}; names must differ")


def saved_name(key: Key, entry: Any) -> str | None:
    """Where keys are positions, the entries of named parameters hold their names."""
    if isinstance(key, str):
        return key
    named = isinstance(entry, Mapping) and "name" in entry
    return str(item(entry, "name", f"saved parameter {key}", str)) if named else None


def refuse_load(state: State) -> None:
    state.refuse_if_superseded()
    state.refuse_if_waiting("load")
    if state.backend.capturing():
        raise RuntimeError("cannot load while a CUDA graph is being captured")


def describe(state: State) -> dict[str, Any]:
    step_count, *counts = state.backend.download(state.counts).tolist()
    return {
        "version": VERSION,
        "rule": state.rule.name,
        "step_count": step_count,
        "groups": [
            _options(state, group, f"group {i}") | _extras(state, group)
            for i, group in enumerate(state.groups.dicts)
        ],
        "scaler": state.scaler and state.scaler.read(state.backend),
        "parameters": {
            key: {
                "shape": list(state.weight(i).shape),
                "dtype": state.weight(i).dtype.name,
                "group": state.groups.of_tensor[i],
                "step_count": counts[i],
                "has_state": i in state.pieces,
                **({} if p.name in (None, key) else {"name": p.name}),
            }
            for i, (key, p) in enumerate(zip(keys(state), state.parameters, strict=True))
        },
    }


def state_dict(state: State) -> dict[str, Any]:
    state.refuse_inside_window("take a state_dict")
    with state.running() as backend:
        found = describe(state)
        for tensor, entry in enumerate(found["parameters"].values()):
            for field in state.fields(tensor) if entry["has_state"] else ():
                if state.is_private(field):
                    entry[field] = state.of_each_rank(tensor, field)
                    continue
                entry[field] = np.asarray(backend.download(state.whole(tensor, field)), order="C")
    return found


def load_state_dict(state: State, given: Mapping[str, Any]) -> None:
    with state.topology.together():
        refuse_load(state)
        if not isinstance(given, Mapping):
            raise TypeError(f"state must be a dict from state_dict(), not {type(given).__name__}")
        saved = match(state, given)
        names = saved.keys
        sources = {
            tensor: {
                field: _array(state, saved.entries[tensor], field, f"parameter {names[tensor]!r}")
                for field in state.fields(tensor)
            }
            for tensor in saved.with_state
        }
    agree(state, saved)
    with restoring(state, saved):
        for tensor, fields in sources.items():
            order = arrays.axis_order(state.weight(tensor))
            state.write(tensor, 0, {name: _flat(view, order) for name, view in fields.items()})


def _flat(view: arrays.View, order: Sequence[int]) -> Any:
    host = view.array if view.device == CPU else backend_for(view.device).download(view.array)
    return host.transpose(order).reshape(-1)


def agree(state: State, saved: Saved) -> None:
    """Collective. Ranks that loaded different moments of a run would drift apart."""
    common = {"the saved step_count": saved.counts[0], "the saved scaler": saved.scaler}
    alike = {
        "the saved options": saved.options,
        "the saved counts": saved.counts,
        "the parameters with saved state": saved.with_state,
    }
    require_agreement(state.topology.comm, alike, state.topology.model_comm, common)


@contextmanager
def restoring(state: State, saved: Saved) -> Iterator[None]:
    """Collective. The block fills the fields of `saved.with_state`; the rest is done here.

    All is written in place, as captured graphs hold the addresses.
    """
    # If only some ranks could allocate, they no longer have the same buckets.
    risky = state.topology.has_ranks and not state.pieces.keys() >= set(saved.with_state)
    placing = state.changing("an allocation") if risky else nullcontext()
    with placing, state.topology.together(), state.running():
        state.place(saved.with_state)
    # On every rank, so that one rank's disk error stops them all.
    with state.changing("load"), state.topology.together(), state.running() as backend:
        yield
        state.reset(list(state.pieces.keys() - set(saved.with_state)))
        backend.upload(state.counts, np.array(saved.counts, np.int64))
        groups = zip(state.groups.dicts, saved.options, saved.extras, strict=True)
        for group, options, extras in groups:
            group.update({k: tuple(v) if isinstance(v, list) else v for k, v in options.items()})
            group.update(extras)
        with suppress(ValueError):  # an option out of its range, which the next step refuses
            state.groups.upload(backend)
        if state.scaler and saved.scaler:
            state.scaler.write(backend, saved.scaler)
        state.sums.consume(backend)


def item(container: Any, name: str, where: str, kind: Any = object) -> Any:
    """`container[name]`, from saved data that may have any form. An int is a count or a size."""
    if not isinstance(container, Mapping) or name not in container:
        raise ValueError(f"{where} has no {name!r}")
    value = container[name]
    if kind is int:
        whole = isinstance(value, Integral) and not isinstance(value, bool)
        if not whole or not 0 <= int(value) < 2**63:
            raise ValueError(f"{name!r} of {where} must be an integer from 0, not {value!r:.80}")
        return int(value)
    if not isinstance(value, kind) or (kind is Sequence and isinstance(value, str)):
        raise ValueError(f"{name!r} of {where} must be a {kind.__name__}, not {value!r:.80}")
    return value


def check_version(container: Any, where: str, newest: int = VERSION) -> None:
    version = item(container, "version", where, int)
    if not 1 <= version <= newest:
        raise ValueError(
            f"{where} has format version {version}, but this cuaccum reads up to version {newest}"
            + (": it is newer, so upgrade cuaccum" if version > newest else "")
        )


def match(state: State, description: Any) -> Saved:
    """Check all of a description against the optimizer. A misfit is a ValueError."""
    where = "the saved state"
    check_version(description, where)
    if (rule := item(description, "rule", where, str)) != state.rule.name:
        raise ValueError(f"{where} is of the rule {rule}, but this optimizer is {state.rule.name}")
    parameters = item(description, "parameters", where, Mapping)
    names = _match_keys(state, parameters)
    entries = [parameters[key] for key in names]
    counts, with_state, groups = [item(description, "step_count", where, int)], [], []
    for tensor, (key, entry) in enumerate(zip(names, entries, strict=True)):
        weight, label = state.weight(tensor), f"saved parameter {key!r}"
        shape = tuple(item(entry, "shape", label, Sequence))
        if shape != weight.shape:
            raise ValueError(f"{label} has shape {shape!s:.80}, but here it has {weight.shape}")
        if (dtype := item(entry, "dtype", label, str)) != weight.dtype.name:
            raise ValueError(f"{label} has dtype {dtype}, but here it has {weight.dtype.name}")
        counts.append(item(entry, "step_count", label, int))
        groups.append(item(entry, "group", label, int))
        if item(entry, "has_state", label, bool):
            with_state.append(tensor)
    paired = _match_groups(state, item(description, "groups", where, Sequence), groups)
    with _as_damage("a saved group"):
        options = [_options(state, group, f"group {i}") for i, group in paired]
        extras = [_extras(state, group) for _, group in paired]
    for own, found in zip(state.groups.dicts, extras, strict=True):
        for name in own.keys() & set(state.rule.optional):  # one that was not saved was off
            found.setdefault(name, OFF.get(name, False))
    if state.rule.private:  # the groups may have been saved in another order, or before any step
        tried = {i: found.pop(TRIED, 0) for (i, _), found in zip(paired, extras, strict=True)}
        extras[0][TRIED] = tried[0]
    scaler = _match_scaler(state.scaler, item(description, "scaler", where))
    return Saved(names, options, extras, counts, scaler, entries, with_state)


def _match_keys(state: State, parameters: Mapping[Key, Any]) -> list[Key]:
    """The saved key of each tensor."""
    names = keys(state)
    named = isinstance(names[0], str)
    if parameters and named != all(isinstance(key, str) for key in parameters):
        raise ValueError(
            "the saved state is keyed by position, but all parameters here have names"
            if named
            else "the saved state is keyed by name, but not all parameters here have one"
        )
    if not named and len(parameters) != len(names):
        raise ValueError(
            f"the saved state has {len(parameters)} parameters, but this optimizer has {len(names)}"
        )
    known, problems = set(names), []
    if missing := [key for key in names if key not in parameters]:
        problems.append(f"lacks the parameters {_some(missing)}")
    if unknown := [key for key in parameters if key not in known]:
        problems.append(f"has the unknown parameters {_some(unknown)}")
    if problems:
        raise ValueError(f"the saved state {', and '.join(problems)}")
    if named:
        return names
    theirs = [saved_name(key, parameters[key]) for key in names]
    return _match_positions([p.name for p in state.parameters], theirs)


def _match_positions(ours: list[str | None], theirs: list[str | None]) -> list[Key]:
    """Names that both sides have pair up, and the rest do in order."""
    _refuse_repeats(theirs, "saved parameters")
    shared = (set(ours) & set(theirs)) - {None}
    by_name = {name: i for i, name in enumerate(theirs) if name in shared}
    others = (i for i, name in enumerate(theirs) if name not in shared)
    positions = [by_name[name] if name in shared else next(others) for name in ours]
    for name, i in zip(ours, positions, strict=True):
        if name is not None and theirs[i] not in (name, None):
            raise ValueError(f"the saved state has {theirs[i]!r:.200} in place of {name!r}")
    return list(positions)


def _some(names: list[Key]) -> str:
    shown = ", ".join(map(repr, names[:3]))
    return f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown


def _match_groups(
    state: State, groups: Sequence[Any], tensor_groups: list[int]
) -> list[tuple[int, Any]]:
    """Each group's saved number and form. They pair up by their members, empty ones in order."""
    if len(groups) != len(state.groups.dicts):
        raise ValueError(
            f"the saved state has {len(groups)} parameter groups, "
            f"but this optimizer has {len(state.groups.dicts)}"
        )
    saved_for: dict[int, int] = {}
    own_for: dict[int, int] = {}
    for key, own, saved in zip(keys(state), state.groups.of_tensor, tensor_groups, strict=True):
        paired = saved_for.setdefault(own, saved), own_for.setdefault(saved, own)
        if paired != (saved, own) or saved >= len(groups):
            raise ValueError(
                f"parameter {key!r} was saved in group {saved}, whose members are not those of "
                f"its group here, {own}"
            )
    empty = (i for i in range(len(groups)) if i not in own_for)
    order = [saved_for[i] if i in saved_for else next(empty) for i in range(len(groups))]
    return [(i, groups[i]) for i in order]


def _options(state: State, group: Any, where: str) -> dict[str, Any]:
    """A group's options, as Python floats and flags. Only a step needs them to be in range."""
    defaults = state.groups.defaults
    return {name: _like(defaults[name], name, item(group, name, where)) for name in defaults}


def _like(default: Any, name: str, value: Any) -> Any:
    if isinstance(default, bool | np.bool_):
        return flag(name, value)
    if isinstance(default, Sequence):
        if not isinstance(value, Sequence) or len(value) != len(default):
            raise ValueError(f"{name} must be {len(default)} numbers, not {value!r:.80}")
        return [_like(0.0, f"{name}[{i}]", part) for i, part in enumerate(value)]
    return value if type(value) is float and math.isfinite(value) else number(name, value)


def _extras(state: State, group: Mapping[Any, Any]) -> dict[str, Any]:
    """Copies of a group's other plain values, such as its name or a scheduler's `initial_lr`."""
    extras = {}
    for name, value in list(group.items()):
        if isinstance(name, str) and name not in (*_MEMBERS, *state.groups.defaults):
            value = plain(name, value) if name in state.rule.optional else value
            with suppress(TypeError):
                extras[name] = _plain(value, _EXTRA_DEPTH)
    return extras


def _plain(value: Any, depth: int) -> Any:
    """A copy in JSON's types, or a TypeError."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if depth and type(value) in (list, tuple):
        return [_plain(part, depth - 1) for part in value]
    if depth and type(value) is dict and all(type(key) is str for key in value):
        return {key: _plain(part, depth - 1) for key, part in value.items()}
    raise TypeError(f"{type(value).__name__} is not plain")


def _match_scaler(scaler: LossScaler | None, saved: Any) -> dict[str, Any] | None:
    if scaler is None and saved is None:
        return None
    if scaler is None:
        raise ValueError("the saved state has a loss scaler, but this optimizer has none")
    if saved is None:
        raise ValueError("this optimizer has a loss scaler, but the saved state has none")
    with _as_damage("the saved scaler"):
        settings = {name: item(saved, name, "it") for name in scaler.settings}
        checked = LossScaler(float(np.finfo(np.float32).max), **settings).settings
        scale = number(
            "scale", item(saved, "scale", "it"), f"[{np.finfo(np.float32).tiny:.17g}, inf)"
        )
        return {"scale": scale, **{k: item(saved, k, "it", int) for k in STREAKS}, **checked}


def _array(state: State, entry: Mapping[str, Any], field: str, label: str) -> arrays.View:
    value, stacked = item(entry, field, f"saved {label}"), int(state.is_private(field))
    with _as_damage(f"saved {label}"):
        found = typed_view(field, value, (FLOAT32,), written=False)
        shape = (
            *(max(n, 1) for n in found.array.shape[:stacked] or [1] * stacked),
            *entry["shape"],
        )
        if found.array.shape != shape:
            raise ValueError(f"{field} has shape {found.array.shape}, but must be {shape}")
    if stacked:
        return found._replace(
            array=state.own_copy(len(found.array), lambda rank: found.array[rank, ...])
        )
    return found


@contextmanager
def _as_damage(what: str) -> Iterator[None]:
    """In saved data, a value of the wrong type is damage too."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{what} is not valid: {error}") from None
