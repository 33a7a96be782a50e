"""An embedding whose backward adds the rows that were used straight into its fp32 `.grad`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from cuaccum import arrays
from cuaccum.backend import backend_for
from cuaccum.torch.kinds import KINDS, Backward, fused
from cuaccum.torch.routing import adding_to, may_fuse


def forward(module: Any, input: Tensor) -> Tensor:
    weight, padding = module.weight, module.padding_idx
    # A sparse gradient has no dense temporary to save, and its optimizer may need it sparse.
    if module.sparse or weight.ndim != 2 or not -len(weight) <= (padding or 0) < len(weight):
        return nn.Embedding.forward(module, input)
    kind = "embedding by frequency" if module.scale_grad_by_freq else "embedding"
    skip = -1 if padding is None else padding % len(weight)
    if is_dynamo_compiling():
        from cuaccum.torch import compiled

        if module.max_norm is None and compiled.may_fuse(input, weight, None):
            return compiled.fused(kind, input, weight, None, None, skip)
    elif may_fuse(input, weight, None):
        if module.max_norm is not None:
            with torch.no_grad():
                torch.embedding_renorm_(
                    weight, input.contiguous(), module.max_norm, module.norm_type
                )
        return fused(kind, input, weight, None, None, skip)
    return nn.Embedding.forward(module, input)


class FusedEmbedding(nn.Embedding):
    """What `fuse_linears` turns an `nn.Embedding` into."""

    forward = forward


class _Lookup:
    """Its option is the padding index, or -1."""

    def __init__(self, by_frequency: bool) -> None:
        self.by_frequency = by_frequency

    def forward(self, x: Tensor, weight: Tensor, bias: Any, ends: Any, option: int) -> Tensor:
        return torch.embedding(weight, x, option, self.by_frequency)

    def _terms(self, step: Backward, weight: Tensor) -> tuple[Tensor, Tensor]:
        indexes = step.x.reshape(-1).long().contiguous()
        rows = step.dy.reshape(len(indexes), weight.size(1))
        if self.by_frequency:  # `bincount` would make the host wait
            uses = indexes.new_zeros(len(weight)).index_add_(0, indexes, torch.ones_like(indexes))
            rows = rows.float() / uses[indexes, None]
        return indexes, rows

    def weight_gradient(self, step: Backward, weight: Tensor) -> Tensor:
        indexes, rows = self._terms(step, weight)
        dense: Tensor = torch.ops.aten.embedding_dense_backward(
            rows.float(), indexes, len(weight), step.option, False
        )
        return dense

    def add(self, step: Backward, weight: Tensor, bias: Tensor | None) -> None:
        indexes, rows = self._terms(step, weight)
        inputs = {"the indexes": indexes, "dy": rows.resolve_neg().contiguous()}
        table, views = arrays.view("weight", weight), [arrays.view(*i) for i in inputs.items()]
        if any(view.device != table.device for view in views):
            raise ValueError(f"the indexes and dy must be on {weight.device}, like the weight")
        backend = backend_for(table.device, torch=True)
        with adding_to(backend, [weight], inputs) as ((start, empty),):
            total = backend.sum_at(start, table.array)
            backend.scatter_rows(total, views[0].array, views[1].array, empty, step.option)


KINDS["embedding"], KINDS["embedding by frequency"] = _Lookup(False), _Lookup(True)
