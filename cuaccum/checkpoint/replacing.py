"""Which checkpoints a save may replace without being told to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cuaccum.checkpoint import folders, index
from cuaccum.optim.saved import item, saved_name
from cuaccum.optim.state import State


def refusal(folder: Path, cause: object) -> ValueError:
    return ValueError(
        f"will not overwrite the checkpoint in {folder}: {cause}. "
        "Save to another folder, or pass replace=True"
    )


def check(folder: Path, state: State, sharers: int) -> bool:
    """Refuse a checkpoint that this state does not continue. Returns whether there is one.

    `sharers` is the number of stages that are saving to this folder.
    """
    try:
        stages = folders.find(folder, index.size_limit(state))
        if stages is None:
            return False
        if len(stages) > sharers:
            raise ValueError(f"it has {len(stages)} stages, and this save has {sharers}")
        old = index.choose(stages, state.topology.stage, state.topology.stages, folder).description
        if (rule := item(old, "rule", "it", str)) != state.rule.name:
            raise ValueError(f"it is of the rule {rule}, and this optimizer is {state.rule.name}")
        _refuse_lost_parameters(old["parameters"], state)
    except ValueError as error:
        raise refusal(folder, error) from None
    return True


def _refuse_lost_parameters(old: Mapping[Any, Any], state: State) -> None:
    """Each has its shape still: under its name, or where one is unnamed, in its turn."""
    names = {key: saved_name(key, entry) for key, entry in old.items()}
    shapes = [(p.name, list(p.view.array.shape)) for p in state.parameters]
    known = set(names.values()) - {None}
    by_name = {name: shape for name, shape in shapes if name in known}
    others = ((name, shape) for name, shape in shapes if name not in known)
    for key, name in names.items():
        shape = item(old[key], "shape", f"its parameter {key!r:.200}", list)
        if name in by_name:
            kept = by_name[name] == shape
        else:
            kept = any(own == shape and None in (name, own_name) for own_name, own in others)
        if not kept:
            raise ValueError(
                f"it is of another model, as this one lacks its parameter {name or key!r:.200} "
                f"of shape {tuple(shape)!s:.80}"
            )
