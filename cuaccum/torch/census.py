"""How much of a model is fused."""

from dataclasses import dataclass

from torch import nn

from cuaccum.torch import fsdp
from cuaccum.torch.fuse import expect_module, fusible
from cuaccum.torch.routing import OWN_LAYERS

_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Coverage:
    """Counts of trainable elements. `unfused` has each other parameter's, largest first."""

    fused: int
    unfused: dict[str, int]

    @property
    def total(self) -> int:
        return self.fused + sum(self.unfused.values())

    @property
    def share(self) -> float:
        """From 0 to 1. With nothing to train, 0."""
        return self.fused / max(self.total, 1)

    def __repr__(self) -> str:
        rest = [(f"not fused: {name}", size) for name, size in self.unfused.items()]
        rows = [("fused", self.fused), *rest[:_SHOWN]]
        if others := rest[_SHOWN:]:
            rows.append((f"not fused: {len(others)} more", sum(size for _, size in others)))
        width, digits = max(len(name) for name, _ in rows), len(f"{self.total:,}")
        return "\n".join(
            f"{name:{width}}  {size:{digits},}  {size / max(self.total, 1):6.1%}"
            for name, size in rows
        )


def coverage(model: nn.Module) -> Coverage:
    """The share of the model's trainable weights that is fused, and the largest that are not.

    A tied weight counts once. One that goes through `fused_linear` or `fused_grouped_linear` counts
    once a training pass has used it.
    """
    expect_module(model)
    fsdp.follow()
    ids = set(OWN_LAYERS)
    ids.update([id(shard) for whole, shard in fsdp.GATHERED.items() if id(whole) in ids])
    for module in model.modules():
        fused_type, weights = fusible(module)
        if fused_type is type(module):
            ids.update(map(id, weights))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    unfused = [(name, p.numel()) for name, p in trained.items() if id(p) not in ids]
    fused = sum(p.numel() for p in trained.values() if id(p) in ids)
    return Coverage(fused, dict(sorted(unfused, key=lambda pair: -pair[1])))
