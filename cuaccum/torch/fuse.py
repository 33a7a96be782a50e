"""Finding a model's linear layers."""

import sys

from torch import nn

from cuaccum.torch.grads import DTYPES, sum_in_fp32
from cuaccum.torch.linear import FusedLinear


def fuse_linears(model: nn.Module) -> list[str]:
    """Make the model's linear layers add their gradients straight into an fp32 `.grad`.

    It changes, in place, each module that is exactly an `nn.Linear` or a transformers `Conv1D`, and
    returns the names of all that are now fused. Parameters, state-dict keys and forward results
    stay as they were. Subclasses and parametrized layers are left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    fused_types: dict[type, type[nn.Module]] = {nn.Linear: FusedLinear, FusedLinear: FusedLinear}
    if utilities := sys.modules.get("transformers.pytorch_utils"):
        from cuaccum.torch.conv1d import FusedConv1D

        fused_types |= {utilities.Conv1D: FusedConv1D, FusedConv1D: FusedConv1D}

    names = []
    for name, module in model.named_modules():
        # A `forward` on the instance, as offloading hooks set, would hide the class's.
        if type(module) not in fused_types or "forward" in vars(module):
            continue
        # Pruning and parametrizations give a temporary in place of a Parameter.
        kinds = {type(module.weight), type(module.weight if module.bias is None else module.bias)}
        if kinds == {nn.Parameter} and module.weight.dtype in DTYPES:
            for parameter in module.parameters(recurse=False):
                sum_in_fp32(parameter)
            module.__class__ = fused_types[type(module)]  # so that copies and pickles stay fused
            names.append(name)
    return names
