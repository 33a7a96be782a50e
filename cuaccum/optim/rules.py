"""The update rules' options. Their arithmetic is in cpu/rules.py and raw_kernels/rules.cuh.

Below, g is the gradient, p the fp32 weight, λ the weight decay, and m̂ and v̂ are the
bias-corrected moments. States are fp32 and start at zero. `Optimizer` has the common options.
"""

from collections.abc import Sequence
from typing import Any, Unpack

from cuaccum.dist.calls import Calls
from cuaccum.optim.optimizer import CommonOptions, Optimizer
from cuaccum.optim.sparse import Ramp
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


class DgcMomentum(Optimizer):
    """SGD with momentum and Deep Gradient Compression, as Paddle's `dgc_momentum`.

    From step `rampup_begin_step` on, a tensor with `min_elements` or more is compressed. Each rank
    adds its own velocity to a residual, and sends only the residual's largest elements. The share
    that it keeps back goes through `sparsity` over `rampup_step` steps. `clip_norm` clips each
    smaller tensor's mean gradient, and a compressed one's own to √ranks times that.

    The state is whole on each rank, so the options of sharding are refused, as is `max_grad_norm`.
    """

    rule = RULES["DgcMomentum"]

    def __init__(
        self,
        params: Any,
        lr: float,
        *,
        momentum: float = 0.9,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        rampup_begin_step: int = 0,
        rampup_step: int = 1,
        sparsity: Sequence[float] = (0.999,),
        clip_norm: float | None = None,
        min_elements: int = 16384,
        **common: Unpack[CommonOptions],
    ) -> None:
        fixed: Any = {"shard_ranks": 1, "stage": 1, "overlap": False, "hierarchical": False}
        fixed |= {"max_grad_norm": None, "clip_after_reduce": True, "average": True}
        with Calls(common.get("comm"), common.get("model_comm")).constructing():
            for name, value in fixed.items():
                if (given := common.get(name, value)) is not None and given != value:
                    raise ValueError(f"{name} must be {value} for DgcMomentum, not {given!r:.80}")
            self.ramp = Ramp(rampup_begin_step, rampup_step, sparsity, clip_norm, min_elements)
        options = self.rule.named(lr, momentum, nesterov, weight_decay)
        super().__init__(params, options, **common | fixed)
