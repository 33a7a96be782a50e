"""bf16 products by way of AMX: on its model everywhere, and on the hardware where there is some."""

import os
import platform
import re
import struct

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.cpu import amx
from cuaccum.grads import products
from tests.cpu import amx_model, test_products
from tests.cpu.workload import python
from tests.support import BF16, FP32

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="about x86-64's instructions")


def forget_plans():
    products.PLANS.clear()
    products.launch_for.cache_clear()


@pytest.fixture
def model(monkeypatch):
    forget_plans()
    amx_model.install(monkeypatch)
    yield
    forget_plans()


@pytest.mark.parametrize("shape", [*test_products.SHAPES, (31, 33, 31), (1100, 49, 17)])
def test_edges_strides_the_bias_and_overwriting(model, shape):
    nan = np.full((600, 1100), np.nan, BF16)
    ca.linear_grad_add(nan[:, :80], nan)  # to leave in the workspace
    test_products.test_every_layout_of_every_operand(*shape, BF16)
    test_products.test_a_16_bit_accumulator_is_rounded_once(*shape, BF16)


@pytest.mark.parametrize("order", "CF")
def test_several_terms(model, order):
    test_products.test_short_terms_share_panels(BF16, order)


def test_all_of_the_tapes_products_take_it_and_flush_only_their_own_subnormals(model):
    weight = ca.Parameter(np.diag([1, 2.0**-130]).astype(BF16))
    weight.accumulate(np.full((2, 2), 2.0**-140, FP32))
    tape = ca.Tape()
    x = tape.watch(np.array([[2.0**-130, 2**20]], BF16))
    y = tape.linear(x, weight)
    tape.backward(y, grad=np.array([[1, 2**20]], BF16))
    assert (y.data.tolist(), x.grad.tolist()) == ([[0, 0]], [[1, 0]])
    assert weight.main_grad.tolist() == [[2.0**-140] * 2, [2**20, 2**40]]


PRODUCT = """
import hashlib, numpy as np, pytest, cuaccum as ca
from tests.cpu import amx_model
{}
rng = np.random.default_rng(0)
x, dy = (rng.normal(size=(700, n)) * 2.0 ** rng.integers(-66, 20, n) for n in (150, 530))
sums = ca.linear_grad_add(x.astype("bfloat16"), dy.astype("bfloat16"), has_bias=True)
print(hashlib.sha256(b"".join((total + 0).tobytes() for total in sums)).hexdigest())
"""
MODELLED = PRODUCT.format("amx_model.install(pytest.MonkeyPatch())")


def test_bits_do_not_depend_on_the_threads():
    one, three = (python("-c", MODELLED, env=os.environ | {"NUMBA_NUM_THREADS": n}) for n in "13")
    assert one == three


@pytest.mark.skipif(not amx.is_usable(), reason="this processor has no AMX")
def test_the_hardware_has_the_models_bits():
    assert python("-c", PRODUCT.format("")) == python("-c", MODELLED)


@on_x86
def test_a_process_that_linux_refuses_takes_the_vector_path():
    refused = """
import ctypes
from cuaccum.cpu import amx, gemm
room = ctypes.create_string_buffer(8192)
stack = (ctypes.c_size_t * 3)(ctypes.addressof(room), 0, 8192)
assert not ctypes.CDLL(None).sigaltstack(stack, None)
amx.has_feature, gemm.on_amx = lambda *_: True, None
assert not amx.is_usable()
"""
    assert python("-c", PRODUCT.format(refused))


def test_the_shapes():
    palette, first_row, *rest = struct.unpack("<BB14x16H16B", amx.SHAPES)
    assert (palette, first_row, rest) == (1, 0, [64] * 8 + [0] * 8 + [16] * 8 + [0] * 8)


@on_x86
def test_the_machine_code_of_the_inner_loop(tmp_path):
    """Four loads and four products for each 32 rows, and no other access to memory."""
    program = """
from cuaccum.cpu import gemm
gemm.on_amx.compile("(int64, int64, int64)")
print(*gemm.on_amx.inspect_asm().values())
"""
    features = "avx2 fma f16c avx512f avx512bw avx512dq avx512vl amx-tile amx-bf16"
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CACHE_DIR": str(tmp_path)}
    target["NUMBA_CPU_FEATURES"] = ",".join(f"+{feature}" for feature in features.split())
    code = python("-c", program, env=os.environ | target)
    loops = [part for part in re.split(r"^\.L\w+:|\tj\w+", code, flags=re.M) if "tdpbf16ps" in part]
    assert loops
    for loop in loops:
        lines = [line.split() for line in loop.splitlines()[1:] if line.strip()]
        names = [line[0] for line in lines]
        assert (
            names.count("tdpbf16ps")
            == 2 * names.count("tileloadd")
            == 2 * names.count("tileloaddt1")
        )
        assert all(line[0].startswith(("tileload", "lea")) for line in lines if "(" in str(line))
    assert code.count("ldtilecfg") >= 1 <= code.count("tilerelease")
