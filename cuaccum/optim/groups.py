"""Parameter groups: their options, checked and turned into rows for the device."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cuaccum.arguments import flag, lists, number
from cuaccum.arrays import FLOAT64, Array
from cuaccum.backend import Backend, to_device
from cuaccum.grads.parameter import Parameter
from cuaccum.tables import HYPERPARAMETERS

Group = dict[str, Any]

_SMALLEST_EPS = float(np.finfo(np.float32).tiny)  # so that a zero gradient never gives 0 / 0

# Option -> its column of HYPERPARAMETERS and its range. The others are `betas` and the flags.
_NUMBERS = {
    "lr": ("lr", "[0, inf)"),
    "eps": ("eps", "[0, inf)"),
    "weight_decay": ("weight_decay", "[0, inf)"),
    "lars_coeff": ("lars_coeff", "(0, inf)"),
    "momentum": ("beta1", "[0, 1)"),
    "decay": ("beta2", "[0, 1)"),
}


def hyperparameter_row(options: Mapping[str, Any]) -> list[float]:
    row = dict.fromkeys(HYPERPARAMETERS, 0.0) | {"use_master_param_norm": 1.0}
    for name, value in options.items():
        if name == "betas":
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise ValueError(f"betas must be a pair of numbers in [0, 1), not {value!r}")
            row["beta1"], row["beta2"] = (number(f"betas[{i}]", value[i], "[0, 1)") for i in (0, 1))
        elif name in _NUMBERS:
            column, interval = _NUMBERS[name]
            row[column] = number(name, value, interval)
        else:
            row[name] = flag(name, value)
    row["eps"] = max(row["eps"], _SMALLEST_EPS)
    return list(row.values())


def hyperparameter_table(groups: Sequence[Group], names: Sequence[str]) -> Array:
    return np.array(
        [hyperparameter_row({name: g[name] for name in names}) for g in groups], FLOAT64
    )


def make_groups(params: Any, defaults: Mapping[str, Any]) -> list[Group]:
    """From a list of Parameters or of dicts: groups with every option filled in and checked."""
    (items,) = lists(params=params)
    groups = []
    for given in items if items and isinstance(items[0], dict) else [{"params": items}]:
        if not isinstance(given, dict) or "params" not in given:
            raise TypeError(
                f"a parameter group must be a dict with the key 'params', not {given!r:.80}"
            )
        if unknown := sorted(given.keys() - defaults.keys() - {"params", "name"}):
            raise ValueError(
                f"a parameter group has the unknown option {unknown[0]!r}; "
                f"it can set {', '.join(defaults)} and name"
            )
        members = given["params"]
        members = [members] if isinstance(members, Parameter) else lists(params=members)[0]
        for member in members:
            if not isinstance(member, Parameter):
                raise TypeError(
                    f"params must hold Parameters, not {type(member).__name__}: "
                    "wrap each array in cuaccum.Parameter"
                )
        groups.append({**defaults, **given, "params": members})
    hyperparameter_table([dict(defaults), *groups], list(defaults))
    return groups


class Groups:
    """The caller's dicts, which it may edit, and a copy of their options on the device."""

    table: Array

    def __init__(self, defaults: Mapping[str, Any]) -> None:
        self.defaults = dict(defaults)
        self.dicts: list[Group] = []
        self.of_tensor: list[int] = []
        self.checksum = 0
        self._uploaded: list[list[Any]] = []

    def _options(self) -> list[list[Any]]:
        return [
            [tuple(v) if isinstance(v := group[name], list) else v for name in self.defaults]
            for group in self.dicts
        ]

    def extend(self, backend: Backend, groups: Sequence[Group]) -> None:
        host = hyperparameter_table([*self.dicts, *groups], list(self.defaults))
        self.table = to_device(backend, host)
        for group in groups:
            self.of_tensor += [len(self.dicts)] * len(group["params"])
            self.dicts.append(group)
        self._uploaded, self.checksum = self._options(), zlib.crc32(host.tobytes())

    def upload(self, backend: Backend) -> None:
        """If they have changed."""
        if (options := self._options()) != self._uploaded:
            if len(options) != len(self._uploaded):
                raise RuntimeError("param_groups changed length: add a group with add_param_group")
            host = hyperparameter_table(self.dicts, list(self.defaults))
            backend.upload(self.table, host)
            self._uploaded, self.checksum = options, zlib.crc32(host.tobytes())
