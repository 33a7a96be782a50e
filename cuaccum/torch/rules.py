"""The update rules. Those that torch has take its arguments, and the others their namesake's."""

import inspect
from typing import Any

import torch

from cuaccum.optim import rules
from cuaccum.torch.optimizer import Optimizer


def _stock_for(core: type) -> Any:
    """What torch's optimizer for this rule would be, as far as its constructor goes."""
    *own, _common = inspect.signature(core).parameters.values()
    signature = inspect.Signature(own)

    def __init__(self: Any, *args: Any, **options: Any) -> None:
        bound = signature.bind(*args, **options)
        bound.apply_defaults()
        torch.optim.Optimizer.__init__(self, bound.arguments.pop("params"), bound.arguments)

    return type(
        "Stock", (torch.optim.Optimizer,), {"__init__": __init__, "__signature__": signature}
    )


class AdamW(Optimizer, torch.optim.AdamW, rule="AdamW", amsgrad="AmsgradW"):
    """`torch.optim.AdamW`, with the options that `cuaccum.Optimizer` adds."""


class Adam(Optimizer, torch.optim.Adam, rule="Adam", amsgrad="Amsgrad"):
    """`torch.optim.Adam`, with the options that `cuaccum.Optimizer` adds."""


class Adamax(Optimizer, torch.optim.Adamax, rule="Adamax"):
    """`torch.optim.Adamax`, with the options that `cuaccum.Optimizer` adds."""


class SGD(Optimizer, torch.optim.SGD, rule="SGD"):
    """`torch.optim.SGD`, with the options that `cuaccum.Optimizer` adds."""


class Lamb(Optimizer, _stock_for(rules.Lamb), rule="Lamb"):  # type: ignore[misc]
    """`cuaccum.Lamb` for torch parameters."""


class Lars(Optimizer, _stock_for(rules.Lars), rule="Lars"):  # type: ignore[misc]
    """`cuaccum.Lars` for torch parameters."""


class DecayedAdagrad(Optimizer, _stock_for(rules.DecayedAdagrad), rule="DecayedAdagrad"):  # type: ignore[misc]
    """`cuaccum.DecayedAdagrad` for torch parameters."""
