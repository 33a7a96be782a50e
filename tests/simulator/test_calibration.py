"""The interpreter against PTX that Triton wrote, and our kernels against what that PTX covers."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.cuda.variants import variants
from tests.simulator import nvrtc, ptx
from tests.simulator.launching import aligned, launch

pytestmark = pytest.mark.sim
FOLDER = Path(__file__).parent / "calibration"
FIXTURES = {
    name: fixture
    for manifest in ("manifest.json", "generated.json", "generated_pair.json")
    for name, fixture in json.loads((FOLDER / manifest).read_text())["fixtures"].items()
}
PRODUCTS = [name for name, fixture in FIXTURES.items() if fixture["kind"] == "gemm"]
MAP_TYPES = {"float16": 6, "float32": 7, "bfloat16": 9}
MAP_SWIZZLES = {32: 1, 64: 2, 128: 3}
SCALARS = {"u32": np.uint32, "u64": np.uint64, "f32": np.float32}
# Tensor, copy and barrier instructions: those whose meaning is easy to misread.
DELICATE = re.compile(
    r"(?<![\w.%$])((?:w?mma|wgmma|tcgen05|(?:ld|st|mov)matrix|cp|tensormap|mbarrier|bar|barrier"
    r"|fence|setmaxnreg|elect)\.[\w.:]+)([^;]*);"
)
# Triton never emits it, and it cannot change a result.
PREFETCH = "cp.async.bulk.prefetch.tensor.2d.L2.global with 1 operands"


def text_of(name):
    return (FOLDER / f"{name}.ptx").read_text()


@cache
def kernel_of(text):
    (kernel,) = ptx.Module(text).kernels.values()
    return kernel


def argument(parameter, value):
    if parameter["type"] == "tensormap":
        box, swizzle = parameter["box_rows_cols"][::-1], MAP_SWIZZLES[parameter["swizzle_bytes"]]
        place = value.ctypes.data, value.shape[::-1], value.strides[:1]
        return ptx.encode_tensor_map(MAP_TYPES[value.dtype.name], *place, box, swizzle)
    return value if isinstance(value, np.ndarray) else SCALARS[parameter["type"]](value)


def run(name, text, grid, values, schedule):
    fixture, values = FIXTURES[name], {"global_scratch": 0, "profile_scratch": 0, **values}
    launch(
        kernel_of(text),
        grid,
        fixture["block"],
        *(argument(parameter, values[parameter["name"]]) for parameter in fixture["params"]),
        shared_bytes=fixture["shared_bytes"],
        reachable=[value for value in values.values() if isinstance(value, np.ndarray)],
        schedule=schedule,
    )


def check_product(name, text, schedule):
    """A whole tile and a ragged one each way, and enough steps to go round any ring twice.

    The inputs are small integers, so every order of summing gives the same bits.
    """
    fixture, rng = FIXTURES[name], np.random.default_rng(0)
    p, q, r = (
        tiles * side + fixture["size_multiples"][axis] * (3 if side > 48 else 1)
        for axis, side, tiles in zip("PQR", fixture["tile"], (1, 1, 6), strict=True)
    )
    left, right, start = (rng.integers(-8, 9, s).astype(float) for s in ((p, r), (r, q), (p, q)))
    dtype = np.float16 if fixture.get("dtype") == "fp16" else bfloat16
    arrays = {
        "a": aligned(left.T if fixture["majors"][0] == "MN" else left, dtype),
        "b": aligned(right if fixture["majors"][1] == "MN" else right.T, dtype),
        "c": aligned(start, np.float32),
    }
    values = {"P": p, "Q": q, "R": r, **arrays}
    for key, array in arrays.items():
        rows, columns = array.shape
        sizes = {"rows": rows, "cols": columns, "row_stride": columns, "col_stride": 1}
        values |= {f"{key}_{part}": size for part, size in sizes.items()}
    run(name, text, (2 * fixture.get("cluster", 1), 2), values, schedule)
    expected = left @ right + (0 if fixture.get("overwrites") else start)
    np.testing.assert_array_equal(arrays["c"], expected)


@pytest.mark.parametrize("schedule", ptx.SCHEDULES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_product_fixture_matches_numpy(name, schedule):
    check_product(name, text_of(name), schedule)


@pytest.mark.parametrize("schedule", ptx.SCHEDULES)
def test_vector_fixture_matches_numpy(schedule):
    x, y = np.random.default_rng(0).integers(-8, 9, (2, 2500))
    values = {"x": aligned(x, bfloat16), "y": aligned(y, np.float32), "alpha": 2, "n": x.size}
    values["total"] = aligned([5], np.float32)
    run("axpy_sm80", text_of("axpy_sm80"), 3, values, schedule)
    np.testing.assert_array_equal(values["y"], y + 2 * x)
    assert values["total"][0] == 5 + np.sum((y + 2 * x) ** 2)


def test_every_fixture_is_run_and_holds_no_path():
    assert {path.stem for path in FOLDER.glob("*.ptx")} == {*PRODUCTS, "axpy_sm80"}
    assert [name for name in FIXTURES if "/" in text_of(name)] == []


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "error"),
    [
        ("atb_sm80_f16", r"\.f16\.f16", ".bf16.bf16", AssertionError),
        ("atb_sm80_f16", r"\.trans", "", AssertionError),
        ("atb_ring_f16", r"\.f16\.f16", ".bf16.bf16", AssertionError),
        ("atb_ring_f16", r"(mbarrier\.init.*), 2;", r"\1, 3;", ptx.Deadlock),
        ("atb_ring_f16", r"(mbarrier\.init.*), 2;", r"\1, 1;", ptx.Fault),
        ("atb_ring_f16", r"(wgmma\.wait_group\S*) 1;", r"\1 2;", ptx.Race),
        ("atb_ring_f16", r"(wgmma\.wait_group\S*) 0;", r"\1 1;", ptx.Race),
        ("atb_ring_f16", r"(wait_group\.read\s*)1;", r"\g<1>2;", ptx.Race),
        ("atb_ring_f16", r"(wait_group\.read\s*)0;", r"\g<1>1;", ptx.Race),
        ("atb_ring_f16", r"wgmma\.fence.*;", "", ptx.Race),
        ("atb_ring_f16", r"fence\.proxy.*;", "", ptx.Race),
        ("atb_ring_f16", r"(setmaxnreg\.inc\S*\s*)232", r"\g<1>256", ptx.Deadlock),
        ("atb_pair", r"(mov\.b16\s+%rs1), 3;", r"\1, 1;", ptx.Deadlock),
        ("atb_pair", r"(mov\.b16\s+%rs1), 3;", r"\1, 7;", ptx.Fault),
        ("atb_pair", r"(mbarrier\.init.*), 2;", r"\1, 1;", ptx.Fault),
        ("atb_pair", r".*fence\.mbarrier_init.*;", "", ptx.Race),
        ("atb_pair", r"barrier\.cluster.*;", "", ptx.Fault),
        ("atb_pair", r"arrive\.shared::cluster", "arrive.shared::cta", ptx.BadAccess),
    ],
)
def test_broken_fixture_is_caught(name, pattern, replacement, error):
    with pytest.raises(error):
        check_product(name, re.sub(pattern, replacement, text_of(name)), "forward")


def forms(text):
    """Each delicate instruction with its modifiers, and the operands that change its meaning."""
    found = set()
    for form, operands in DELICATE.findall(re.sub(r"//.*", "", text)):
        operands = [part.strip() for part in re.sub(r"\{.*?\}|\[.*?\]", "[]", operands).split(",")]
        if form.startswith("wgmma.mma_async"):  # where A lies, the signs and the transposes
            form += f" {'registers' if operands[1] == '[]' else 'shared'} {' '.join(operands[4:])}"
        elif form.startswith(("bar", "cp", "mbarrier")):  # optional counts, masks and sizes
            form += f" with {len([*filter(None, operands)])} operands"
        found.add(form)
    return found


def uncovered(text):
    return forms(text) - {PREFETCH} - set().union(*(forms(text_of(name)) for name in FIXTURES))


def test_our_kernels_use_only_forms_that_a_fixture_has(sim):
    from cuaccum.cuda.compiler import source

    # No source chooses its instructions by architecture, so one of those that run them all will do.
    text = "".join(
        nvrtc.compile_ptx(source(filename, **defines), exact or 80)
        for filename, defines, _, exact in variants()
    )
    assert {"mma", "wgmma", "cp", "mbarrier", "bar"} <= {f.split(".")[0] for f in forms(text)}
    assert uncovered(text) == set(), "add a fixture: see calibration/README.md"


@pytest.mark.parametrize(
    "statement",
    [
        "@%p1 bar.arrive 1, 64;",
        "mbarrier.arrive.shared::cta.b64 _, [%r1], 2;",
        "{ stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r1], {%r2}; }",
        "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {%f1}, %rd1, %rd2, 1, 1, 1, 1, 0;",
    ],
)
def test_a_new_form_is_noticed(statement):
    assert len(uncovered(statement)) == 1
