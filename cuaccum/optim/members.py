"""Checks on the parameters that an optimizer takes on."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from typing import Any

from cuaccum import arrays
from cuaccum.arguments import Arguments, Extent, plain, refuse_overlaps
from cuaccum.backend import Backend
from cuaccum.grads.parameter import Parameter
from cuaccum.optim.groups import Group
from cuaccum.optim.step import check_tensor_count


class Members:
    """Those that it has. Adding more takes time for those alone."""

    def __init__(self) -> None:
        self.indexes: dict[Parameter, int] = {}
        self._labels: dict[str, str] = {}  # by name
        self._extents: list[Extent] = []  # sorted

    def _labelled(self, groups: Sequence[Group]) -> list[tuple[str, Parameter]]:
        new = enumerate((p for group in groups for p in group["params"]), len(self.indexes))
        return [(f"parameter {i}" + (f" ({p.name!r})" if p.name else ""), p) for i, p in new]

    def check(self, groups: Sequence[Group], backend: Backend | None = None) -> Backend:
        """Returns the back end for them and for those that `backend` serves."""
        new, call = self._labelled(groups), Arguments()
        if not new and not self.indexes:
            raise ValueError("params is empty: an optimizer needs at least one Parameter")
        check_tensor_count(len(self.indexes) + len(new))
        if backend:
            call.place("parameter 0", backend.index, backend.torch)
        seen: dict[object, str] = {}
        for label, parameter in new:
            name = parameter.name
            if parameter in self.indexes or seen.setdefault(parameter, label) != label:
                raise ValueError(f"{label} is repeated in params: list a tied weight once")
            if name is not None and (
                (first := self._labels.get(name) or seen.setdefault(name, label)) != label
            ):
                raise ValueError(f"{label} has the name of {first}; names must differ")
            call.join(label, parameter.view)
            parameter.refuse_if_moved()
        extents = _extents(new)
        places = {bisect_left(self._extents, extent) for extent in extents}
        near = {extent for at in places for extent in self._extents[max(at - 1, 0) : at + 1]}
        refuse_overlaps([*extents, *near])
        return call.backend

    def add(self, groups: Sequence[Group]) -> None:
        new = self._labelled(groups)
        for extent in _extents(new):
            insort(self._extents, extent)
        for label, parameter in new:
            self.indexes[parameter] = len(self.indexes)
            if parameter.name is not None:
                self._labels[parameter.name] = label


def _extents(labelled: list[tuple[str, Parameter]]) -> list[Extent]:
    weights = ((label, parameter.view.array) for label, parameter in labelled)
    return sorted((*arrays.bounds(weight), True, label) for label, weight in weights if weight.size)


def facts_of(groups: Sequence[Group], options: Mapping[str, Any]) -> dict[str, object]:
    """What data-parallel ranks must have alike."""
    facts: dict[str, object] = {"the group sizes": [len(group["params"]) for group in groups]}
    for i, group in enumerate(groups):
        facts |= {f"{name} of group {i}": plain(name, group[name]) for name in options}
    for i, p in enumerate(p for group in groups for p in group["params"]):
        facts[f"parameter {i}"] = {
            "name": p.name,
            "shape": p.view.array.shape,
            "dtype": p.view.array.dtype.name,
            "axis order": arrays.axis_order(p.view.array),
            "requires_grad": p.requires_grad,
        }
    return facts
