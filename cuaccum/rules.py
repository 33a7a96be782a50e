"""What each update rule takes and keeps. The back ends' equations are compiled against this."""

from enum import IntEnum
from typing import Any, NamedTuple


class Probe(IntEnum):
    """Whose norm a layerwise rule needs besides the weight's, before it can update."""

    NOTHING = 0
    GRADIENT = 1
    DESCENT = 2


class Rule(NamedTuple):
    """An update rule, by the name that it has in cpu/rules.py and raw_kernels/rules.cuh."""

    name: str
    states: tuple[str, ...]
    options: tuple[str, ...] = ()
    probe: Probe = Probe.NOTHING

    def named(self, *values: Any) -> dict[str, Any]:
        return dict(zip(self.options, values, strict=True))


_MOMENTS, _ADAM = ("moment1", "moment2"), ("lr", "betas", "eps", "weight_decay")
_TRUST = ("always_adapt", "trust_clip", "use_master_param_norm")
_LARS = ("lr", "momentum", "lars_coeff", "weight_decay", "eps")
RULES = {
    rule.name: rule
    for rule in (
        Rule("Lamb", _MOMENTS, (*_ADAM, *_TRUST), Probe.DESCENT),
        Rule("AdamW", _MOMENTS, _ADAM),
        Rule("Adam", _MOMENTS, _ADAM),
        Rule("Adamax", ("moment1", "infinity_norm"), _ADAM),
        Rule("SGD", ("velocity",), ("lr", "momentum", "nesterov", "weight_decay")),
        Rule("Lars", ("velocity",), _LARS, Probe.GRADIENT),
        Rule("DecayedAdagrad", ("mean_square",), ("lr", "decay", "eps")),
    )
}
