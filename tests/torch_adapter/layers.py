"""A small model with each kind of fused layer."""

import torch
from torch import nn
from torch.profiler import profile

import cuaccum.torch as cat

from .support import FP32, batch

COUNTS = [3, 0, 5, 2]


def by_expert(x, weight, counts, bias=None):
    """What `fused_grouped_linear` means."""
    biases = [None] * len(weight) if bias is None else bias
    return torch.cat(list(map(nn.functional.linear, x.split(counts), weight, biases)))


class Mixed(nn.Module):
    """An embedding, a layer of one's own, experts and a tied head."""

    def __init__(self, fuse):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(11, 8, padding_idx=2), nn.Linear(8, 11)
        self.head.weight = self.table.weight
        shapes = {"own": (8, 8), "own_bias": (8,), "stack": (4, 8, 8), "stack_bias": (4, 8)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape) / 3))
        self.fuse = fuse
        if fuse:
            assert cat.fuse_linears(self) == ["table", "head"]

    def forward(self, tokens):
        linear = cat.fused_linear if self.fuse else nn.functional.linear
        grouped = cat.fused_grouped_linear if self.fuse else by_expert
        x = linear(self.table(tokens), self.own, self.own_bias).tanh().flatten(0, 1)
        return self.head(grouped(x, self.stack, COUNTS, self.stack_bias).tanh())


def tokens(seed=0):
    return torch.randint(11, (2, 5), generator=torch.Generator().manual_seed(seed))


def loss_of(model, seed=0):
    return (model(tokens(seed)) * batch(seed, FP32, (10, 11))).square().mean()


def largest_allocation(work):
    """In bytes, of torch's."""
    with profile(profile_memory=True) as recorded:
        work()
    return max(event.self_cpu_memory_usage for event in recorded.events())
