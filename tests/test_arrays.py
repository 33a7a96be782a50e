"""Other frameworks' arrays."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import cuaccum as ca
from tests.support import DB, DY, FP32, G, X, on

TORCH_FLOATS = [torch.bfloat16, torch.float16, torch.float32]


class Foreign:
    """An array that speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class InAutograd(Foreign):
    """As Paddle's tensors: while it needs a gradient, only its detached twin can be exported."""

    def __init__(self, array):
        self.__dlpack_device__, self.detach = array.__dlpack_device__, lambda: Foreign(array)

    def __dlpack__(self, **options):
        raise BufferError("this tensor needs a gradient")


@pytest.mark.parametrize(
    "wrap", [lambda tensor: tensor, Foreign, InAutograd], ids=["torch", "dlpack", "in autograd"]
)
@pytest.mark.parametrize("dtype", TORCH_FLOATS, ids=str)
def test_tensors_are_shared_not_copied(dtype, wrap):
    x, dy = torch.tensor(X.T, dtype=dtype).contiguous().T, torch.tensor(DY, dtype=dtype)
    dweight, weight = torch.ones(2, 2), torch.ones(2, 2, dtype=dtype)
    given = wrap(dweight)
    assert ca.linear_grad_add(wrap(x), wrap(dy), given)[0] is given
    assert dweight.tolist() == (G + 1).tolist()

    p = ca.Parameter(wrap(weight))
    p.accumulate(given)
    ca.SGD([p], lr=1).step()
    assert weight.tolist() == (-G).tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_jax_arrays_are_inputs_only(dtype):
    import jax

    x, dy = (jax.device_put(a.astype(dtype), jax.devices("cpu")[0]) for a in (X, DY))
    dweight, dbias = ca.linear_grad_add(x, dy, has_bias=True)
    assert (dweight.tolist(), dbias.tolist()) == (G.tolist(), DB.tolist())
    with pytest.raises(ValueError, match=r"grads\[0\] is read-only"):
        ca.unscale([x], 2)


def test_what_jax_cannot_share_is_refused_by_name():
    import jax

    x = X.astype(FP32)
    with jax.default_device(jax.devices("cpu")[0]):
        for dtype in "float8_e4m3fn", "int4", "complex64", "int32":
            with pytest.raises(TypeError, match=f"dy( has|, of) dtype {dtype}"):
                ca.linear_grad_add(x, jax.numpy.ones((2, 2), dtype))
        for transform in jax.jit, jax.grad, jax.vmap:
            with pytest.raises(TypeError, match="dy is a JAX tracer"):
                transform(lambda dy: ca.linear_grad_add(x, dy))(x)
        with pytest.raises(TypeError, match="lr is a JAX tracer"):
            jax.jit(lambda lr: ca.SGD([ca.Parameter(x)], lr))(0.5)
        deleted = jax.numpy.ones((2, 2))
    deleted.delete()
    with pytest.raises(TypeError, match=r"^dy.* cannot be shared"):
        ca.linear_grad_add(x, deleted)


@pytest.mark.parametrize("wrap", [Foreign, InAutograd])
def test_a_dlpack_array_on_a_gpu(gpu, wrap):
    dweight = on(gpu, G)
    ca.linear_grad_add(wrap(on(gpu, X, "bfloat16")), on(gpu, DY, "bfloat16"), wrap(dweight))
    assert gpu.host(dweight).tolist() == (2 * G).tolist()


def test_a_rate_may_be_any_0_d_array(device):
    import jax
    import optax

    with jax.default_device(jax.devices("cpu")[0]):
        scheduled = optax.linear_schedule(1.0, 0.0, 4)(jax.numpy.array(3))
    tensor = torch.tensor(0.25, requires_grad=True)
    for rate in scheduled, tensor, on(device, 0.25, "bfloat16"), InAutograd(on(device, 0.25)):
        p, one = ca.Parameter(on(device, [0])), on(device, [1])
        opt = ca.SGD([p], lr=rate)
        for change in lambda: None, lambda: setattr(opt, "lr", rate):  # noqa: B023
            change()
            p.accumulate(one)
            opt.step()
        assert (device.host(p.data).tolist(), opt.lr) == ([-0.5], 0.25)
        assert ca.SGD([p], lr=rate).state_dict()["groups"][0]["lr"] == 0.25

    opt = ca.SGD([p], lr=(rate := on(device, 0)))
    for value in 1, 2:
        rate.fill(value)
        p.accumulate(one)
        opt.step()
    assert device.host(p.data).tolist() == [-3.5]

    for rate, error, message in [
        (on(device, [0.25]), TypeError, r"lr must be a number, not an array of shape \(1,\)"),
        (on(device, 1, bool), TypeError, "lr has dtype bool"),
        (on(device, np.nan), ValueError, "lr must be in"),
    ]:
        with pytest.raises(error, match=message):
            opt.lr = rate


def test_a_producers_weight_that_has_moved_is_refused():
    """As Paddle's does when its layer is cast."""
    tensor = torch.ones(2)
    weight = InAutograd(tensor.detach())
    weight.data_ptr = tensor.data_ptr
    opt = ca.SGD([ca.Parameter(weight)])
    opt.step()
    tensor.data = tensor.half()
    with pytest.raises(RuntimeError, match="has moved to other memory"):
        opt.step()


def test_a_lazily_negated_tensor_has_its_sign():
    negated = torch.tensor([1 + 2j]).conj().imag
    main = np.zeros(1, FP32)
    ca.accumulate([main], [negated])
    assert main.tolist() == [-2]
    with pytest.raises(ValueError, match="read-only"):
        ca.unscale([negated], 2)


@pytest.mark.parametrize("writer", ["unscale", "step"])
def test_autograd_learns_of_our_writes(writer):
    weight = torch.ones(2, requires_grad=True)
    p = ca.Parameter(weight)
    opt, loss = ca.AdamW([p]), (weight * weight).sum()
    p.accumulate(torch.ones(2))
    opt.step() if writer == "step" else ca.unscale([weight], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_input_may_start_at_any_byte():
    odd = np.zeros(17, np.uint8)[1:].view(FP32).reshape(2, 2)
    odd[...] = X
    assert ca.linear_grad_add(odd, DY.astype(FP32))[0].tolist() == G.tolist()
    with pytest.raises(ValueError, match="multiple of its 4-byte items"):
        ca.unscale([odd], 2)


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        (np.broadcast_to(np.float32(1), 3), ValueError, "read-only"),
        (np.float32(1), ValueError, "read-only"),
        (torch.ones(1).expand(3), ValueError, "must be dense"),
        (np.ones(2, ">f4"), TypeError, "has dtype >f4"),
        (np.ones(2), TypeError, "has dtype float64"),
        (torch.ones(2).to_sparse(), TypeError, "sparse"),
        (torch.ones(2, dtype=torch.complex64), TypeError, "complex64"),
        (torch.ones(2, device="meta"), ValueError, "not on meta"),
    ],
    ids=range(8),
)
def test_what_cannot_be_a_weight(array, error, message):
    with pytest.raises(error, match=message):
        ca.Parameter(array)


def test_two_gpus_do_not_mix_and_either_works(sim):
    with sim.xp.cuda.Device(1):
        x, dy = on(sim, X), on(sim, DY)
    dweight, _ = ca.linear_grad_add(x, dy)
    assert dweight.device.id == 1
    assert sim.xp.cuda.Device().id == 0
    assert sim.host(dweight).tolist() == G.tolist()
    with pytest.raises(ValueError, match="dy is on cuda:0, but x is on cuda:1"):
        ca.linear_grad_add(x, on(sim, DY))


def test_importing_loads_no_heavy_library():
    code = "import sys, cuaccum; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"cupy", "numba", "scipy", "torch", "mpi4py"} & set(loaded)
