"""A small model for torch's wrappers, and the one process that ranks are compared with."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.torch_adapter.support import assert_close


class Model(nn.Module):
    """Its sizes give two or four ranks uneven shards, and empty ones of `score`."""

    def __init__(self, tied=False, sparse=False, reentrant=None, unused=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.reentrant = nn.Embedding(7, 6, sparse=sparse), reentrant
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6), nn.LayerNorm(6))
        self.head, self.score = nn.Linear(6, 7), nn.Linear(6, 1)
        self.never = nn.Linear(2, 2) if unused else None
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, seed):
        h = self.embedding(torch.tensor([seed % 7, 3 * seed % 7, 2, 2]))
        if self.reentrant is None:
            y = self.body(h)
        else:
            y = checkpoint(self.body, h, use_reentrant=self.reentrant)
        loss = (self.head(y).float() - 1).square().mean()
        if self.never is None or seed % 4 in (0, 3):  # on one rank, in some micro-batches
            loss = loss + self.score(h).float().square().mean()
        return loss


def backward(model, step, ranks=None, syncing=lambda _: nullcontext()):
    """Two micro-batches: this rank's, or else the mean over those of `ranks`."""
    for micro in range(2):
        for rank in [dist.get_rank()] if ranks is None else range(ranks):
            with syncing(micro == 1):
                (model(8 * step + 2 * micro + rank) / (ranks or 1)).backward()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same(ours, theirs, tolerance=1e-6):
    for one, other in zip(ours, theirs, strict=True):
        assert_close(whole(one), whole(other), tolerance)


def grads(model):
    return [p.grad for p in model.parameters()]


def masters(opt):
    return [opt.master(p) for group in opt.param_groups for p in group["params"]]
