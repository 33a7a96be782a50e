"""The gradient half of mixed-precision training."""

from cuaccum import dist
from cuaccum.checkpoint import load, save
from cuaccum.grads.deferred import WeightGradStore
from cuaccum.grads.ops import (
    accumulate,
    grad_norm,
    linear_grad_add,
    linear_grad_add_grouped,
    unscale,
)
from cuaccum.grads.parameter import Parameter
from cuaccum.optim.optimizer import Optimizer
from cuaccum.optim.result import StepResult
from cuaccum.optim.rules import SGD, Adam, Adamax, AdamW, DecayedAdagrad, DgcMomentum, Lamb, Lars
from cuaccum.optim.scaler import LossScaler
from cuaccum.optim.stateless import lamb_step
from cuaccum.tape import Tape, Variable

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "DecayedAdagrad",
    "DgcMomentum",
    "Lamb",
    "Lars",
    "LossScaler",
    "Optimizer",
    "Parameter",
    "StepResult",
    "Tape",
    "Variable",
    "WeightGradStore",
    "accumulate",
    "dist",
    "grad_norm",
    "lamb_step",
    "linear_grad_add",
    "linear_grad_add_grouped",
    "load",
    "save",
    "unscale",
]
