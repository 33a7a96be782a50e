"""cuaccum for PyTorch: `fuse_linears(model)`, and the update rules as torch optimizers."""

import torch

if not hasattr(torch.Tensor, "grad_dtype"):
    raise ImportError(
        f"cuaccum.torch needs torch 2.10 or later, but this is {torch.__version__}, which cannot "
        "keep an fp32 gradient for a 16-bit weight: upgrade torch"
    )

from cuaccum.torch.census import coverage
from cuaccum.torch.deferral import deferred
from cuaccum.torch.fuse import fuse_linears
from cuaccum.torch.grouped import fused_grouped_linear
from cuaccum.torch.linear import fused_linear
from cuaccum.torch.optimizer import Optimizer
from cuaccum.torch.rules import SGD, Adam, Adamax, AdamW, DecayedAdagrad, Lamb, Lars

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "DecayedAdagrad",
    "Lamb",
    "Lars",
    "Optimizer",
    "coverage",
    "deferred",
    "fuse_linears",
    "fused_grouped_linear",
    "fused_linear",
]
