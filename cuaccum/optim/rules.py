"""The update rules' options. Their arithmetic is in cpu/rules.py and raw_kernels/rules.cuh.

Below, g is the gradient, p the fp32 weight, λ the weight decay, and m̂ and v̂ are the
bias-corrected moments. States are fp32 and start at zero. `Optimizer` has the common options.
"""

from typing import Any, Unpack

from cuaccum.optim.optimizer import CommonOptions, Optimizer
from cuaccum.rules import RULES


class Lamb(Optimizer):
    """`u = m̂ / (√v̂ + eps) + λ·p` and `p -= lr · ‖p‖/‖u‖ · u`, with the norms of whole tensors.

    The ratio is 1 where a norm is zero, and with `always_adapt=False` where λ is. `trust_clip`
    caps it at 1. `use_master_param_norm=False` takes ‖p‖ from a 16-bit weight, not its master.
    """

    rule = RULES["Lamb"]

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        always_adapt: bool = True,
        trust_clip: bool = False,
        use_master_param_norm: bool = True,
        **common: Unpack[CommonOptions],
    ) -> None:
        options = self.rule.named(
            lr, betas, eps, weight_decay, always_adapt, trust_clip, use_master_param_norm
        )
        super().__init__(params, options, **common)


class AdamW(Optimizer):
    """`p -= lr · (m̂ / (√v̂ + eps) + λ·p)`."""

    rule = RULES["AdamW"]

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        **common: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, self.rule.named(lr, betas, eps, weight_decay), **common)


class _CoupledDecay(Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **common: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, self.rule.named(lr, betas, eps, weight_decay), **common)


class Adam(_CoupledDecay):
    """`g += λ·p`, then `p -= lr · m̂ / (√v̂ + eps)`."""

    rule = RULES["Adam"]


class Adamax(_CoupledDecay):
    """`g += λ·p`, `z = max(|g| + eps, β2·z)` and `p -= lr · m̂ / z`, as in torch."""

    rule = RULES["Adamax"]


class SGD(Optimizer):
    """`g += λ·p`, `w = momentum·w + g` and `p -= lr·w`.

    With `nesterov`, `p -= lr·(g + momentum·w)`.
    """

    rule = RULES["SGD"]

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        **common: Unpack[CommonOptions],
    ) -> None:
        options = self.rule.named(lr, momentum, nesterov, weight_decay)
        super().__init__(params, options, **common)


class Lars(Optimizer):
    """`w = momentum·w + η·(g + λ·p)` and `p -= w`.

    `η = lr · lars_coeff · ‖p‖ / (‖g‖ + λ‖p‖ + eps)`, or just `lr` where a norm or λ is zero.
    """

    rule = RULES["Lars"]

    def __init__(
        self,
        params: Any,
        lr: float,
        *,
        momentum: float = 0.9,
        lars_coeff: float = 1e-3,
        weight_decay: float = 5e-4,
        eps: float = 0.0,
        **common: Unpack[CommonOptions],
    ) -> None:
        options = self.rule.named(lr, momentum, lars_coeff, weight_decay, eps)
        super().__init__(params, options, **common)


class DecayedAdagrad(Optimizer):
    """`h = decay·h + (1 - decay)·g²` and `p -= lr · g / (√h + eps)`."""

    rule = RULES["DecayedAdagrad"]

    def __init__(
        self,
        params: Any,
        lr: float,
        *,
        decay: float = 0.95,
        eps: float = 1e-6,
        **common: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, self.rule.named(lr, decay, eps), **common)
