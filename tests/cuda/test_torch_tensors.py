"""The path of torch's GPU tensors, with CPU tensors that say they are on a GPU."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cuaccum as ca
from cuaccum import arrays, torch_private
from cuaccum.backend import backend_for
from tests.cuda.test_streams import streams
from tests.support import BF16, DY, G, X, assert_equal, on

pytestmark = pytest.mark.sim


class OnGpu(torch.Tensor):
    is_cpu, is_cuda, device = False, True, torch.device("cuda", 0)


def tensor(array):
    """Shares a simulated array's memory."""
    bits = torch.from_numpy(array._host.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).as_subclass(OnGpu)


@pytest.mark.parametrize(
    "select", [np.s_[...], np.s_[1:, ::2], np.s_[2, 3, 1], np.s_[:, None, 1], np.s_[1:2, :, 3:]]
)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_the_real_cupy_views_a_tensor_as_numpy_does(select, order):
    """A view needs no driver."""
    cupy = importlib.import_module("cupy")
    host = torch.zeros(4, 5, 6, dtype=torch.bfloat16).permute(order)[select]
    views = arrays.view("x", host).array, arrays.view("x", host.as_subclass(OnGpu)).array
    assert isinstance(views[1], cupy.ndarray)
    expected, found = (
        (a.shape, a.dtype, arrays.address(a), arrays.bounds(a), arrays.is_dense(a)) for a in views
    )
    assert found == expected
    if arrays.is_dense(views[0]):
        again = arrays.shaped_like(arrays.flat(views[1]), views[1])
        assert (again.shape, arrays.bounds(again)) == (host.shape, arrays.bounds(views[0]))
        assert arrays.same_order(again, views[1])


@pytest.mark.parametrize("shared", [False, True])
def test_work_goes_to_torchs_stream_and_cupys_is_kept(sim, monkeypatch, shared):
    x, dy, dweight = on(sim, X, BF16), on(sim, DY.T, BF16), on(sim, G)
    ours, other = streams(sim, 2)
    theirs = ours if shared else other
    stream = SimpleNamespace(cuda_stream=theirs.ptr, __cuda_stream__=theirs.__cuda_stream__)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch_private, "raw_stream", lambda device: theirs.ptr)
    ours.use()
    with sim.count() as counted:
        ca.linear_grad_add(tensor(x), tensor(dy).T, tensor(dweight))
    assert {launch.stream for launch in counted.launches} == {theirs.ptr}
    assert sim.xp.cuda.get_current_stream() == ours
    theirs.synchronize()
    assert_equal(sim, dweight, 2 * G)


def test_a_read_during_a_capture_of_torchs_stream_is_refused_by_name(sim, monkeypatch):
    total, (theirs,) = on(sim, G), streams(sim, 1)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: theirs)
    monkeypatch.setattr(torch_private, "raw_stream", lambda device: theirs.ptr)
    theirs.begin_capture()
    with pytest.raises(RuntimeError, match="cannot be read while"):
        backend_for(0, torch=True).download(total)
    theirs.end_capture()  # which would raise if the read had ruined it
