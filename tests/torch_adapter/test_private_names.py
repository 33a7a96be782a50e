"""What torch_private.py takes from torch. If one of these fails, torch has changed that name."""

import ast
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from cuaccum import torch_private

SOURCE = ast.parse(Path(torch_private.__file__).read_text())
OURS = {"_C"}
ONLY_WITH_CUDA = {"_cuda_getCurrentRawStream"}
ONLY_IN_SOME_VERSIONS = {"_fsdp_param_groups", "_orig_dtype"}  # under_fsdp.py tests their effect
IN_SOURCE = {
    "_divide_by_initial_world_size": "nn/parallel/distributed.py",
    "_step_supports_amp_scaling": "amp/grad_scaler.py",
    "_fsdp_flattened": "distributed/fsdp/_common_utils.py",
    "_is_flat_param": "distributed/fsdp/_flat_param.py",
}


def private_names():
    for node in ast.walk(SOURCE):
        name = getattr(node, "attr", None) or (isinstance(node, ast.Constant) and node.value)
        if isinstance(name, str) and name.isidentifier() and name[0] == "_" and name[-1] != "_":
            yield name


@pytest.fixture(scope="module")
def owners():
    """One of each kind of object on which the names are looked up."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded, tensor = fully_shard(nn.Linear(2, 2)), torch.ones(1)
        ddp = DistributedDataParallel(nn.Linear(2, 2))
        sharded(torch.ones(2)).sum().backward()
        (unit,) = [u for u in torch_private.fsdp_units() if sharded in u.modules]
        yield [
            *(torch, torch._C, torch.autograd.forward_ad, torch.autograd.Variable, tensor),
            *(tensor.untyped_storage(), type("F", (torch.autograd.Function,), {}), ddp),
            *(torch.optim.SGD([tensor]), ddp.reducer, sharded.weight, dist._composable_state),
            *(sharded.weight._spec.tensor_meta, sharded._get_fsdp_state(), unit, *unit.fsdp_params),
        ]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "name", sorted(set(private_names()) - OURS - ONLY_WITH_CUDA - ONLY_IN_SOME_VERSIONS)
)
def test_torch_still_has(name, owners):
    if name in IN_SOURCE:
        assert name in (Path(torch.__file__).parent / IN_SOURCE[name]).read_text()
    else:
        assert any(hasattr(owner, name) for owner in owners), f"torch has no {name} any more"


def test_a_unit_of_fsdp_has_the_method_that_we_wrap(owners):
    assert any(hasattr(o, "pre_backward") and hasattr(o, "fsdp_params") for o in owners)
