"""Finding the layers of a model that can be fused."""

import copyreg
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils.parametrize import is_parametrized

from cuaccum import torch_private
from cuaccum.torch import fsdp
from cuaccum.torch.embedding import FusedEmbedding
from cuaccum.torch.grads import DTYPES, sum_in_fp32
from cuaccum.torch.linear import FusedLinear


class _Layer(NamedTuple):
    fused_type: type[nn.Module]
    weights: Callable[[Any], list[Any]]  # those whose gradients a module of that type adds


def _own(module: nn.Module, *names: str) -> list[Any]:
    """Pruning and parametrizations give a temporary or a property in place of a Parameter."""
    own = torch_private.own_parameters(module)
    if any(name not in own or getattr(module, name) is not own[name] for name in names):
        return []
    return [own[name] for name in names if own[name] is not None]


def _affine_weights(module: nn.Module) -> list[Any]:
    return _own(module, "weight", "bias")


def _embedding_weights(module: nn.Embedding) -> list[Any]:
    return [] if module.sparse else _own(module, "weight")


@cache
def _subclass(base: Any, forward: Callable[..., Any]) -> type[nn.Module]:
    def reduce(module: nn.Module, protocol: int) -> Any:
        """Pickle cannot find this class by its name, so a copy makes it again."""
        recipe: Any = base.__reduce_ex__(module, max(protocol, 2))
        if recipe[0] is copyreg.__newobj__:  # type: ignore[attr-defined]
            return blank_module, (base, *recipe[1][1:]), *recipe[2:]
        return recipe

    # The name stays, as libraries pick layers to shard or to initialize by it.
    members = {"forward": forward, "unfused_forward": base.forward, "__reduce_ex__": reduce}
    return type(base.__name__, (base,), members | {"__module__": __name__})


def blank_module(base: type[nn.Module], *args: Any) -> nn.Module:
    """Pickles name this function."""
    layer = _layer_for(base)
    kind = layer.fused_type if layer else base
    return kind.__new__(kind, *args)


def _layer_for(kind: Any) -> _Layer | None:
    """For a class that is fused, or that keeps the forward of one that can be."""
    if issubclass(kind, NonDynamicallyQuantizableLinear):  # attention never calls its forward
        return None
    layers: dict[type[nn.Module], _Layer] = {
        nn.Linear: _Layer(FusedLinear, _affine_weights),
        nn.Embedding: _Layer(FusedEmbedding, _embedding_weights),
    }
    if utilities := sys.modules.get("transformers.pytorch_utils"):
        from cuaccum.torch.conv1d import FusedConv1D

        layers[utilities.Conv1D] = _Layer(FusedConv1D, _affine_weights)
    for base, layer in layers.items():
        if kind is base:
            return layer
        if kind.forward is layer.fused_type.forward:
            return layer._replace(fused_type=kind)
        if kind.forward is base.forward:
            return layer._replace(fused_type=_subclass(kind, layer.fused_type.forward))
    if "transformers.integrations.moe" in sys.modules:
        from cuaccum.torch import experts

        if kind.forward is experts.forward:
            return _Layer(kind, experts.weights)
        if experts.keeps_transformers_forward(kind):
            return _Layer(_subclass(kind, experts.forward), experts.weights)
    return None


def _is_plain(weight: Any) -> bool:
    """When its layer runs."""
    return type(weight) is nn.Parameter or weight in fsdp.SHARDS_OF_PLAIN


def fusible(module: nn.Module) -> tuple[type[nn.Module], list[nn.Parameter]]:
    """The class that the module has once it is fused, and the parameters that this would fuse."""
    # A `forward` on the instance, as offloading hooks set, would hide the class's.
    if "forward" not in vars(module) and not is_parametrized(module):
        layer = _layer_for(type(module))
        weights = layer.weights(module) if layer else []
        if layer and all(_is_plain(w) and w.dtype in DTYPES for w in weights):
            return layer.fused_type, weights
    return type(module), []


def expect_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def fuse_linears(model: nn.Module) -> list[str]:
    """Make the model's layers add their gradients straight into an fp32 `.grad`.

    It changes, in place, each `nn.Linear`, `nn.Embedding`, and transformers `Conv1D` or stack of
    experts, and each subclass that keeps their forward. It returns the names of all that are now
    fused. Parameters, state-dict keys and forward results stay as they were.
    """
    expect_module(model)
    fsdp.follow()
    names = []
    for name, module in model.named_modules():
        fused_type, weights = fusible(module)
        for weight in weights:
            if type(weight) is nn.Parameter:  # a shard's gradient is its optimizer's concern
                sum_in_fp32(weight)
        if weights:
            module.__class__ = fused_type  # so that copies and pickles stay fused
            names.append(name)
    return names
