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
    optional: tuple[str, ...] = ()  # further options, which are off unless a group has them
    squares: bool = True  # whether a state holds squared gradients
    private: bool = False  # whether each rank has states of its own
    master_dtype: str = "float32"  # an optimizer's rule has its formats
    state_dtype: str = "float32"

    def named(self, *values: Any) -> dict[str, Any]:
        return dict(zip(self.options, values, strict=True))


MASTER_DTYPES, STATE_DTYPES = ("float32", "int16"), ("float32", "bfloat16", "int8")

_MOMENTS, _ADAM = ("moment1", "moment2"), ("lr", "betas", "eps", "weight_decay")
_WITH_PEAK, _COUPLED = (*_MOMENTS, "max_moment2"), ("maximize", "decoupled_weight_decay")
_SGD = ("lr", "momentum", "nesterov", "weight_decay")
_PENDING = ("velocity", "residual")
_TRUST = ("always_adapt", "trust_clip", "use_master_param_norm")
_LARS = ("lr", "momentum", "lars_coeff", "weight_decay", "eps")
RULES = {
    rule.name: rule
    for rule in (
        Rule("Lamb", _MOMENTS, (*_ADAM, *_TRUST), Probe.DESCENT),
        Rule("AdamW", _MOMENTS, _ADAM, optional=("maximize",)),
        Rule("Adam", _MOMENTS, _ADAM, optional=_COUPLED),
        Rule("AmsgradW", _WITH_PEAK, _ADAM, optional=("maximize", "amsgrad")),
        Rule("Amsgrad", _WITH_PEAK, _ADAM, optional=(*_COUPLED, "amsgrad")),
        Rule("Adamax", ("moment1", "infinity_norm"), _ADAM, optional=("maximize",), squares=False),
        Rule("SGD", ("velocity",), _SGD, optional=("maximize", "dampening"), squares=False),
        Rule("Lars", ("velocity",), _LARS, Probe.GRADIENT, squares=False),
        Rule("DecayedAdagrad", ("mean_square",), ("lr", "decay", "eps")),
        Rule("DgcMomentum", _PENDING, _SGD, Probe.GRADIENT, squares=False, private=True),
    )
}
