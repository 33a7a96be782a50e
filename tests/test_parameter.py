import copy
import pickle

import numpy as np
import pytest

import cuaccum as ca
from tests.support import BF16, DY, G, X, assert_close, assert_equal, on, parameter


def test_the_first_write_replaces_whatever_the_memory_held(device):
    p = parameter(device, X, BF16)
    opt = ca.AdamW([p])
    p.accumulate(on(device, np.full((2, 2), np.nan)))
    opt.zero_grad()
    assert p.main_grad is None
    ca.linear_grad_add(on(device, X), on(device, DY), p)
    p.accumulate(on(device, G, BF16))
    assert_equal(device, p.main_grad, 2 * G)


def test_main_grad_is_a_writable_view_until_the_step(device):
    p = parameter(device, [0, 0])
    opt = ca.SGD([p], lr=1)
    p.accumulate(on(device, [3, 4]))
    p.main_grad *= 2
    assert opt.step().grad_norm == 10
    assert p.main_grad is None
    assert_equal(device, p.data, [-6, -8])


def test_data_is_the_callers_memory_and_cannot_be_replaced(device):
    array = on(device, [1, 2])
    p = ca.Parameter(array, name="w")
    p.data *= 2
    assert p.data is array
    assert_equal(device, array, [2, 4])
    with pytest.raises(AttributeError, match="write into it"):
        p.data = on(device, [1, 2])
    with pytest.raises(AttributeError, match="cannot be replaced"):
        p.main_grad = array


def test_an_optimizer_adopts_the_sum_and_a_newer_one_takes_over(device):
    p, other = ca.Parameter(on(device, np.zeros((2, 2))).T), parameter(device, [1])
    p.accumulate(on(device, G))
    older = ca.SGD([p, other], lr=1)
    p.accumulate(on(device, G))
    newer = ca.SGD([p], lr=2)
    for refused in older.step, older.zero_grad:
        with pytest.raises(RuntimeError, match="newer optimizer"):
            refused()
    newer.step()
    assert_equal(device, p.data, -4 * G)


def test_a_failed_optimizer_takes_nothing_over(device):
    p = parameter(device, [1])
    opt = ca.SGD([p], lr=1)
    with pytest.raises(ValueError, match="lr"):
        ca.SGD([p], lr=-1)
    p.accumulate(on(device, [1]))
    assert opt.step().updated


def test_freezing_and_thawing(device):
    late, early = parameter(device, [1], BF16, requires_grad=False), parameter(device, [1])
    opt = ca.AdamW([late, early], lr=0.1, weight_decay=0)

    def step():
        ca.accumulate([late, early], [on(device, [1])] * 2)
        opt.step()

    step()
    assert_equal(device, opt.master(late), [1])
    late.requires_grad = True
    step()
    assert_close(device, opt.master(late), [0.9])
    assert_close(device, early.data, [0.8])

    early.accumulate(on(device, [1]))
    early.requires_grad = False
    assert early.main_grad is None
    step()
    assert_close(device, opt.master(late), [0.8])
    assert_close(device, early.data, [0.8])


def test_a_view_of_a_sum_that_an_optimizer_has_taken_cannot_be_edited():
    p = ca.Parameter(np.zeros(2, np.float32))
    p.accumulate(np.ones(2, np.float32))
    view, _ = p.main_grad, ca.SGD([p], lr=1)
    with pytest.raises(ValueError, match="read-only"):
        view *= 0.25
    p.main_grad *= 0.25
    assert p.main_grad.tolist() == [0.25, 0.25]


def test_copies_keep_the_attributes_that_a_user_has_added():
    p = ca.Parameter(np.ones(2, np.float32), "w")
    p.decays = False
    for other in copy.deepcopy(p), pickle.loads(pickle.dumps(p)):
        assert (other.name, other.decays) == ("w", False)
        assert other.sums is not p.sums


def test_a_tensor_that_was_transposed_in_place_is_refused():
    import torch

    p = ca.Parameter(torch.zeros(2, 2))
    opt = ca.SGD([p], lr=1)
    p.data.t_()
    p.accumulate(torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="transposed or reshaped in place"):
        opt.step()
    assert not p.data.any()


@pytest.mark.parametrize("shape", [(4,), (4, 4)])
@pytest.mark.parametrize("change", ["shape", "dtype"])
def test_so_is_one_with_another_shape_or_dtype_on_the_same_memory(shape, change):
    import torch

    tensor = torch.zeros(shape, dtype=torch.bfloat16)
    opt = ca.SGD([p := ca.Parameter(tensor)], lr=1)
    p.accumulate(torch.ones(shape))
    tensor.data = tensor.data[:1] if change == "shape" else tensor.data.view(torch.float16)
    with pytest.raises(RuntimeError, match="another shape or dtype in place"):
        opt.step()
    assert not tensor.any()
