"""FSDP2 and DTensors. test_torch_launches.py runs this file on each of two ranks, and of four."""

import gc
import weakref
from contextlib import nullcontext
from copy import deepcopy
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import cuaccum as ca
import cuaccum.torch as cat
from cuaccum.grads import buckets
from tests.ranks.torch_models import Model, assert_same, backward, grads, masters, whole
from tests.torch_adapter.support import BF16, FP32, fused

pytestmark = [pytest.mark.usefixtures("ranks"), pytest.mark.filterwarnings("ignore::UserWarning")]
RULES = cat.Lamb, cat.Lars, cat.AdamW, cat.Adam, cat.Adamax, cat.SGD, cat.DecayedAdagrad
POLICY = MixedPrecisionPolicy(param_dtype=BF16, reduce_dtype=FP32)


@cache
def mesh(axes=1):
    size = dist.get_world_size()
    return init_device_mesh(
        "cpu", (size // 2, 2) if axes == 2 else (size,), mesh_dim_names=("a", "b")[:axes]
    )


def shard(model, axes=1, **options):
    for unit in model.body, model:
        fully_shard(unit, mesh=mesh(axes), **options)
    return model


def start(model, rule=cat.Lamb, **options):
    return model, rule(model.parameters(), lr=0.05, max_grad_norm=0.3, **options)


def train(model, opt, steps, ranks=None):
    for step in steps:
        backward(model, step, ranks)
        opt.step()


def compare(ours, alone, syncing=lambda _: nullcontext()):
    """Each is a model and its optimizer. In every step, both start from the same weights."""
    for step in range(3):
        backward(ours[0], step, syncing=syncing)
        backward(alone[0], step, dist.get_world_size())
        assert {grad.dtype for grad in grads(ours[0]) if grad is not None} == {FP32}
        assert_same(grads(ours[0]), grads(alone[0]), 2e-6)
        ours[1].step()
        alone[1].step()
        norms = ours[1].last_result.grad_norm, alone[1].last_result.grad_norm
        assert norms[0] == pytest.approx(norms[1], rel=1e-6)
        assert_same(masters(ours[1]), masters(alone[1]), 1e-5)
        for p, master in zip(alone[0].parameters(), masters(ours[1]), strict=True):
            alone[1].set_master(p, whole(master))


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_steps_bf16_shards(rule, axes):
    ours = start(fused(shard(Model(tied=True).bfloat16(), axes)), rule)
    compare(ours, start(fused(Model(tied=True).bfloat16()), rule))


@pytest.mark.parametrize("order", ["fuse first", "shard first", "unfused"])
@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("syncs_always", [True, False])
def test_fp32_sums_reach_fsdp(order, reentrant, syncs_always):
    model, alone = (Model(tied=True, reentrant=reentrant).bfloat16() for _ in range(2))
    model = shard(fused(model) if order == "fuse first" else model)
    if order == "shard first":
        assert len(cat.fuse_linears(model)) == 5
        assert cat.coverage(model).share > 0.9

    def syncing(last):
        model.set_requires_gradient_sync(last or syncs_always)
        return nullcontext()

    compare(start(model), start(alone if order == "unfused" else fused(alone)), syncing)


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("compiles", [True, False])
def test_fp32_shards_under_a_bf16_policy(ours, compiles):
    model, alone = fused(Model(tied=True)), fused(Model(tied=True).bfloat16())
    for network in (model, alone) if compiles else ():
        network.body = nn.Sequential(torch.compile(network.body, backend="aot_eager"))
    shard(model, mp_policy=POLICY)
    _opts = ours and cat.SGD(model.parameters()), cat.SGD(alone.parameters())
    backward(model, 0)
    backward(alone, 0, dist.get_world_size())
    assert_same(grads(model), grads(alone), 2e-6)


@pytest.mark.skipif(
    not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="an older torch"
)
def test_unused_parameters_may_be_reduced_as_zeros():
    model = fused(shard(Model(unused=True).bfloat16()))
    alone = start(fused(Model(unused=True).bfloat16()))
    model.set_reduce_scatter_unused_params(True)
    _opt = start(model)
    backward(model, 0)
    backward(alone[0], 0, dist.get_world_size())
    assert_same(grads(model)[:-2], grads(alone[0])[:-2], 2e-6)


class Parallel(nn.Module):
    """For tensor parallelism. The gradients of its norm are partial sums, and its head is plain."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.LayerNorm(6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)
        self.body, self.head = nn.Sequential(*layers), nn.Linear(6, 3)

    def forward(self, seed):
        x = torch.randn(1, 4, 6, generator=torch.Generator().manual_seed(seed))
        spread = hasattr(self.body[0].weight, "placements")
        x = x.chunk(2, 1)[mesh(2)["b"].get_local_rank()] if spread else x
        return (self.head(self.body(x)) - 1).square().mean()


@pytest.mark.parametrize("with_fsdp", [True, False])
@pytest.mark.parametrize("rule", [cat.Lamb, cat.Lars])
def test_tensor_parallel_placements(rule, with_fsdp):
    model, alone = Parallel(), start(Parallel(), rule)
    plan = {"0": SequenceParallel(), "1": ColwiseParallel(input_layouts=Shard(1))}
    parallelize_module(model.body, mesh(2)["b"], plan | {"3": RowwiseParallel()})
    if with_fsdp:
        for unit in model.body, model:
            fully_shard(unit, mesh=mesh(2)["a"])
    assert cat.fuse_linears(model) == ["head"]
    ours, batches = start(model, rule), mesh(2)["a"].size() if with_fsdp else 1
    for step in range(3):
        model(8 * step + (mesh(2)["a"].get_local_rank() if with_fsdp else 0)).backward()
        for batch in range(batches):
            (alone[0](8 * step + batch) / batches).backward()
        for _, opt in ours, alone:
            opt.step()
        assert ours[1].last_result.grad_norm == pytest.approx(alone[1].last_result.grad_norm, 1e-5)
    assert_same(model.parameters(), alone[0].parameters(), 1e-4)


@pytest.mark.parametrize("axes", [1, 2])
def test_one_ranks_overflow_skips_the_step_on_all(axes):
    model, opt = start(fused(shard(Model(), axes)), scaler=ca.LossScaler(4.0))
    (model(0) * opt.loss_scale).backward()
    if dist.get_rank() == dist.get_world_size() - 1:
        model.embedding.weight.grad.to_local()[0, 0] = torch.inf
    opt.step()
    assert (opt.last_result.found_inf, float(opt.loss_scale)) == (True, 2)
    assert_same(model.parameters(), Model().parameters(), 0)


def test_torchs_clipping_a_window_and_edits_of_state():
    runs = [shard(fused(Model())), Model()]
    opts = (
        cat.AdamW(runs[0].parameters(), eps=1e-3, accumulation_steps=2),
        torch.optim.AdamW(runs[1].parameters(), eps=1e-3),
    )
    for step in range(0, 6, 2):
        backward(runs[0], step)
        opts[0].step()
        backward(runs[0], step + 1)
        opts[1].zero_grad()
        for part in step, step + 1:
            backward(runs[1], part, dist.get_world_size())
        for model, opt in zip(runs, opts, strict=True):
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            opt.step()
            entry = opt.state[model.head.weight]
            entry["exp_avg"] = entry["exp_avg"] * -2
            del opt.state[model.head.bias]
    assert_same(*(model.parameters() for model in runs), 1e-5)


def test_accelerates_order_allocates_only_shards():
    with torch.device("meta"):
        on_meta = Model()
    cat.AdamW(on_meta.parameters())
    model = fused(Model(tied=True))
    with mock.patch.object(buckets, "allocate", wraps=buckets.allocate) as allocate:
        _, opt = start(model)
        opt.load_state_dict(opt.state_dict())
        old = weakref.ref(model.head.weight.untyped_storage())
        opt.param_groups[0]["params"] = list(shard(model).parameters())
        gc.collect()
        assert old() is None
        compare((model, opt), alone := start(fused(Model(tied=True))))
    sizes = [sum(w.size for w in call.args[1].values()) for call in allocate.call_args_list]
    assert sizes.count(sum(p.numel() for p in alone[0].parameters())) == 1  # the reference's
    assert sum(p.to_local().numel() for p in model.parameters()) in sizes


def test_shards_that_move_on_some_ranks_are_followed():
    model = fused(shard(Model()))
    ours, before = start(model), model.head.bias.to_local().data_ptr()
    if dist.get_rank() == 1:  # FSDP will pad and move it
        model.head.bias._local_tensor = model.head.bias.to_local().detach().clone()
    compare(ours, start(fused(Model())))
    assert (model.head.bias.to_local().data_ptr() != before) == (dist.get_rank() == 1)


def as_dict(model, opt, **options):
    found = get_state_dict(model, opt, options=StateDictOptions(**options))
    return dict(zip(("model", "opt"), found, strict=True))


def load(folder, model, opt, **planner):
    planner = dcp.DefaultLoadPlanner(**planner)
    dcp.load(found := as_dict(model, opt), checkpoint_id=folder, planner=planner)
    set_state_dict(model, opt, model_state_dict=found["model"], optim_state_dict=found["opt"])


def state_of(model, opt):
    return [value for p in model.parameters() for _, value in sorted(opt.state[p].items())]


LAYOUTS = {
    "sharded": shard,
    "hsdp": lambda model: shard(model, 2),
    "columns": lambda model: shard(
        model, shard_placement_fn=lambda p: Shard(1) if p.shape[1:] == (8,) else None
    ),
    "one process": lambda model: model,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_checkpoints_resume_in_any_layout_and_back(layout, dtype, folder):
    def run(arrange):
        return start(fused(arrange(Model(tied=True).to(dtype))))

    first, between, last = run(shard), run(LAYOUTS[layout]), run(shard)
    train(*first, range(2))
    for name, old, new in ("1", first, between), ("2", between, last):
        dcp.save(as_dict(*old), checkpoint_id=folder / name)
        load(folder / name, *new)
        assert_same(state_of(*new), state_of(*old), 0)
    for each in first, last:
        train(*each, range(2, 4))
    assert last[1].step_count == 4
    assert_same(masters(last[1]), masters(first[1]), 0)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_compact_state_trains_and_resumes(dtype, folder):
    def run(arrange=shard, **formats):
        return start(fused(arrange(Model().bfloat16())), cat.AdamW, **formats)

    first, last = (run(master_dtype="int16", state_dtype=dtype) for _ in range(2))
    full, converted = run(), run(LAYOUTS["one process"])
    for each in first, full:
        train(*each, range(2))
    assert_same(masters(first[1]), masters(full[1]), 0.01)
    dcp.save(as_dict(*first), checkpoint_id=folder)
    load(folder, *last)
    load(folder, *converted)
    assert_same(masters(converted[1]), masters(first[1]), 0)
    for each in first, last:
        train(*each, range(2, 4))
    assert_same(masters(last[1]), masters(first[1]), 0)


def test_a_full_state_dict_goes_both_ways():
    first, alone, last = (start(m) for m in (shard(Model()), Model(), shard(Model())))
    train(*first, range(2))
    for old, (model, opt) in (first, alone), (alone, last):
        found, options = as_dict(*old, full_state_dict=True), StateDictOptions(full_state_dict=True)
        set_state_dict(
            model,
            opt,
            model_state_dict=found["model"],
            optim_state_dict=found["opt"],
            options=options,
        )
    assert_same(state_of(*last), state_of(*first), 0)


def test_checkpoints_are_exchanged_with_torchs_adamw(folder):
    def run(rule, dtype=FP32):
        model = shard(Model().to(dtype))
        return model, rule(model.parameters(), lr=0.01, eps=1e-3)

    def train_in_torch(model, opt, steps):
        for step in steps:
            opt.zero_grad()
            train(model, opt, [step])

    unbroken, old = run(torch.optim.AdamW), None
    train_in_torch(*unbroken, range(3))
    for step, rule in enumerate([torch.optim.AdamW, cat.AdamW, torch.optim.AdamW]):
        new = run(rule)
        if old:
            load(folder / str(step - 1), *new)
        train_in_torch(*new, [step])
        dcp.save(as_dict(*(old := new)), checkpoint_id=folder / str(step))
    assert_same(new[0].parameters(), unbroken[0].parameters(), 1e-5)

    narrow = run(cat.AdamW, BF16)
    load(folder / "2", *narrow, allow_partial_load=True)  # torch's has no masters
    assert_same(masters(narrow[1]), (p.bfloat16() for p in new[0].parameters()), 2**-8)
    assert narrow[1].step_count == 3


def test_refusals(folder):
    model, store = fused(shard(Model())), ca.WeightGradStore()
    with pytest.raises(ValueError, match="cannot be used with DTensors"):
        cat.SGD(model.parameters(), comm=ca.dist.TorchCommunicator())
    _, opt = start(model)
    for call in ca.save, ca.load:
        with pytest.raises(TypeError, match=r"with torch\.distributed\.checkpoint"):
            call(folder, opt)
    with pytest.raises(TypeError, match="cannot be copied"):
        deepcopy(opt)
    with pytest.raises(ValueError, match="pass a DTensor, or the whole value"):
        opt.set_master(model.head.weight, torch.ones(1, 6))
    opt.set_master(model.head.weight, value := torch.arange(42.0).view(7, 6))
    assert torch.equal(model.head.weight.redistribute(placements=[Replicate()]).to_local(), value)
    with pytest.raises(RuntimeError, match="FSDP reduces during backward"), cat.deferred(store):
        model(0).backward()


def test_the_older_fsdp_is_refused():
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened

    _set_fsdp_flattened(weight := nn.Parameter(torch.ones(2)))
    with pytest.raises(ValueError, match=r"shard with torch\.distributed\.fsdp\.fully_shard"):
        cat.SGD([weight])
