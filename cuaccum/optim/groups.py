"""Parameter groups: their options, checked and turned into rows for the device."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cuaccum.arguments import flag, lists, number, plain
from cuaccum.arrays import FLOAT64, Array
from cuaccum.backend import Backend, to_device
from cuaccum.grads.parameter import Parameter
from cuaccum.rules import RULES, Rule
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
    "dampening": ("dampening", "(-inf, inf)"),
}
OFF = {"dampening": 0.0}  # a rule's optional options when absent, where that is not False
# A group may hold anything for its owner, but not what would seem to change the update.
NOT_OF_EVERY_GROUP = frozenset(
    {"max_grad_norm", "accumulation_steps", "skip_nonfinite", "max_skips", "differentiable"}
    | {name for rule in RULES.values() for name in rule.optional}
)


def hyperparameter_row(options: Mapping[str, Any], edited: bool = False) -> list[float]:
    row = dict.fromkeys(HYPERPARAMETERS, 0.0) | {"use_master_param_norm": 1.0}
    for name, value in options.items():
        if name == "betas":
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise ValueError(f"betas must be a pair of numbers in [0, 1), not {value!r}")
            row["beta1"], row["beta2"] = (number(f"betas[{i}]", value[i], "[0, 1)") for i in (0, 1))
        elif name in _NUMBERS:
            column, interval = _NUMBERS[name]
            scheduled = edited and name == "momentum"  # torch's cyclic schedules may pass 1
            row[column] = number(name, value, "[0, inf)" if scheduled else interval)
        else:
            row[name] = flag(name, value)
    if row.pop("decoupled_weight_decay", False):
        row["decoupled_decay"], row["weight_decay"] = row["weight_decay"], 0.0
    row["eps"] = max(row["eps"], _SMALLEST_EPS)
    return list(row.values())


def _options(group: Group, names: Iterable[str], rule: Rule) -> dict[str, Any]:
    for key in NOT_OF_EVERY_GROUP.intersection(group).difference(rule.optional):
        if group[key]:
            raise ValueError(
                f"a parameter group sets {key}, but for {rule.name} it can set only "
                f"{', '.join([*names, *rule.optional])}"
            )
    options = {name: group[name] for name in (*names, *filter(group.__contains__, rule.optional))}
    return {name: v if type(v) in (float, bool) else plain(name, v) for name, v in options.items()}


def make_groups(params: Any, defaults: Mapping[str, Any], rule: Rule) -> list[Group]:
    """From a list of Parameters or of dicts: groups with every option filled in and checked."""
    (items,) = lists(params=params)
    groups = []
    for given in items if items and isinstance(items[0], dict) else [{"params": items}]:
        if not isinstance(given, dict) or "params" not in given:
            raise TypeError(
                f"a parameter group must be a dict with the key 'params', not {given!r:.80}"
            )
        _options({**defaults, **given}, defaults, rule)
        if unknown := sorted(given.keys() - defaults.keys() - {"params", "name", *rule.optional}):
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
    for group in dict(defaults), *groups:
        hyperparameter_row(_options(group, defaults, rule))
    return groups


class Groups:
    """The caller's dicts, which it may edit, and a copy of their options on the device."""

    table: Array

    def __init__(self, defaults: Mapping[str, Any], rule: Rule) -> None:
        self.defaults, self._rule = dict(defaults), rule
        self.dicts: list[Group] = []
        self.of_tensor: list[int] = []
        self.checksum = 0
        self._members: list[list[Parameter]] = []
        self._uploaded: list[dict[str, Any]] = []

    def extend(self, groups: Sequence[Group]) -> None:
        """The next `upload` makes a new table."""
        for group in groups:
            self.of_tensor += [len(self.dicts)] * len(group["params"])
            self.dicts.append(group)
            self._members.append(list(group["params"]))

    def upload(self, backend: Backend) -> None:
        """If they have changed."""
        if len(self.dicts) != len(self._members):
            raise RuntimeError("param_groups changed length: add a group with add_param_group")
        if [group["params"] for group in self.dicts] != self._members:
            raise RuntimeError(
                "the parameters in param_groups were changed: add more with add_param_group"
            )
        options = [_options(group, self.defaults, self._rule) for group in self.dicts]
        if options != self._uploaded:
            host = np.array([hyperparameter_row(each, edited=True) for each in options], FLOAT64)
            if len(options) == len(self._uploaded):
                backend.upload(self.table, host)
            else:
                self.table = to_device(backend, host)
            self._uploaded, self.checksum = options, zlib.crc32(host.tobytes())
