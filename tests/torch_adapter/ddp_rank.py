"""One of two ranks for test_ddp.py. It runs every case, and saves each failure's traceback."""

import json
import sys
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import cuaccum as ca
import cuaccum.torch as cat
from tests.torch_adapter.support import (
    BF16,
    assert_close,
    assert_same_weights,
    fused,
    loss_of,
    mlp,
    twins,
)


class Model(nn.Module):
    def __init__(self, tied=False, sparse=False, reentrant=None):
        super().__init__()
        self.body, self.reentrant = mlp(), reentrant
        self.embedding, self.head = nn.Embedding(7, 6, sparse=sparse), nn.Linear(6, 7)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, seed):
        h = self.embedding(torch.tensor([seed % 7, 3 * seed % 7, 2]))
        if self.reentrant is None:
            y = self.body(h)
        else:
            y = checkpoint(self.body, h, use_reentrant=self.reentrant)
        return y.square().mean() + self.head(h).square().mean()


def matches_one_process(rank, model=None, adopt=True, sync_always=False, **options):
    ours, theirs = twins(Model(**model or {}))
    ddp = DistributedDataParallel(ours, **options)
    opt = (cat.SGD if adopt else torch.optim.SGD)(ours.parameters(), lr=0.1)
    reference = torch.optim.SGD(theirs.parameters(), lr=0.1)
    for step in range(3):
        for micro in range(step + 1):
            with nullcontext() if micro == step or sync_always else ddp.no_sync():
                ddp(4 * step + 2 * micro + rank).backward()
            for other in range(2):
                (theirs(4 * step + 2 * micro + other) / 2).backward()
        for stepper in opt, reference:
            stepper.step()
            stepper.zero_grad()
    assert_same_weights(ours, theirs)


def bf16_is_refused_but_no_sync_works(rank):
    ours, alone = fused(mlp(BF16)), fused(mlp(BF16))
    _opts = cat.SGD(ours.parameters()), cat.SGD(alone.parameters())
    ddp = DistributedDataParallel(ours)
    with ddp.no_sync():
        loss_of(ddp, rank).backward()
    for other in range(2):
        loss_of(alone, other).backward()
    for p, q in zip(ours.parameters(), alone.parameters(), strict=True):
        distributed.all_reduce(p.grad)
        assert_close(p.grad, q.grad)
    with pytest.raises(RuntimeError, match=r"comm=cuaccum\.dist\.TorchCommunicator"):
        loss_of(ddp)


def unfused_bf16_is_refused(rank):
    model = mlp(BF16)
    _opt, ddp = cat.SGD(model.parameters()), DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match=r"Expected .*BFloat16.*, got .*Float"):
        loss_of(ddp).backward()


def deferral_is_refused(rank, **model):
    ours = Model(**model)
    fused(ours.body)
    ddp = DistributedDataParallel(ours)
    with (
        pytest.raises(RuntimeError, match="would miss deferred"),
        cat.deferred(ca.WeightGradStore()),
    ):
        ddp(rank).backward()


def fsdp_is_right_in_fp32_and_refuses_the_rest(rank):
    models, store = twins(mlp()), ca.WeightGradStore()
    for model in models:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        for micro in range(2):
            loss_of(model, 2 * micro + rank).backward()
    ours, theirs = ([p.grad.full_tensor() for p in model.parameters()] for model in models)
    for grad, expected in zip(ours, theirs, strict=True):
        assert_close(grad, expected)
    with pytest.raises(ValueError, match="no memory of its own"):
        cat.SGD(models[0].parameters())
    with cat.deferred(store):
        loss_of(models[0]).backward()
    with pytest.raises(RuntimeError, match="was freed, as FSDP does"):
        store.drain()
    store.clear()


def comm_does_what_ddp_cannot(rank):
    ours, alone, store = fused(mlp(BF16)), fused(mlp(BF16)), ca.WeightGradStore()
    opt = cat.SGD(ours.parameters(), lr=0.1, comm=ca.dist.TorchCommunicator())
    reference = cat.SGD(alone.parameters(), lr=0.1)
    with cat.deferred(store):
        loss_of(ours, rank).backward()
    store.drain()
    opt.step()
    for other in range(2):
        loss_of(alone, other).backward()
    reference.step(grad_multiplier=0.5)
    for p, q in zip(ours.parameters(), alone.parameters(), strict=True):
        assert_close(opt.master(p), reference.master(q))

    ours.float()
    with pytest.raises(RuntimeError, match=r"cannot follow with comm"):
        opt.step()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(ours) * (torch.inf if rank else 1)).backward()
    with pytest.raises(RuntimeError, match="GradScaler cannot be combined"):
        scaler.step(opt)


def one_ranks_bad_parameter_stops_both(rank):
    weight = torch.ones(2, dtype=torch.float64 if rank else torch.float32)
    with pytest.raises(TypeError, match="parameter 0 cannot be optimized"):
        cat.SGD([weight], comm=ca.dist.TorchCommunicator())


CASES = {
    "no_sync": matches_one_process,
    "stock optimizer": partial(matches_one_process, adopt=False),
    "bucket views": partial(matches_one_process, gradient_as_bucket_view=True),
    "bucket views, stock optimizer": partial(
        matches_one_process, adopt=False, gradient_as_bucket_view=True
    ),
    "find unused": partial(matches_one_process, find_unused_parameters=True),
    "static graph": partial(matches_one_process, sync_always=True, static_graph=True),
    "tied": partial(matches_one_process, model={"tied": True}),
    "sparse": partial(matches_one_process, model={"sparse": True}),
    "checkpoint": partial(matches_one_process, model={"reentrant": False}),
    "reentrant checkpoint": partial(matches_one_process, model={"reentrant": True}),
    "bf16": bf16_is_refused_but_no_sync_works,
    "unfused bf16": unfused_bf16_is_refused,
    "deferral": deferral_is_refused,
    "deferral in a checkpoint": partial(deferral_is_refused, reentrant=True),
    "fsdp": fsdp_is_right_in_fp32_and_refuses_the_rest,
    "comm": comm_does_what_ddp_cannot,
    "bad parameter": one_ranks_bad_parameter_stops_both,
}


def main(rank, folder):
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    failures = dict.fromkeys(CASES)
    for name, case in CASES.items():
        try:
            case(rank)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
