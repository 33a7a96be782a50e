"""What grad-add is counted to cost on the simulator, and what ptxas makes of the Hopper kernel."""

import re

import numpy as np
import pytest

from cuaccum.arrays import BFLOAT16, FLOAT32, FLOAT64
from tests.cuda.grad_add_cases import (
    MMA,
    OURS,
    SIMT,
    Case,
    launch,
    module,
)
from tests.cuda.variants import grad_add_variants
from tests.simulator import nvrtc
from tests.simulator.ptx.engine import op


def count(sim, kernel, *cases):
    with sim.count() as counted:
        launch([case.job for case in cases], kernel)
    for case in cases:
        case.check()
    assert counted.host_waits == counted.uploads == []
    return counted


def assert_no_waste(counted):
    for counts in (each.counts for each in counted.launches):
        assert counts.shared_requests > 0
        assert counts.bank_conflicts == 0, counts.by_instruction[:3]
        assert counts.sectors == counts.ideal_sectors, counts.by_instruction[:3]


@pytest.mark.parametrize("bias", ["left", "right"])
@pytest.mark.parametrize("kernel", OURS)
def test_one_launch_adds_to_weight_and_bias_with_no_waste(sim, kernel, bias):
    case = Case(sim, 128, 256, [64], bias=bias)
    counted = count(sim, kernel, case)
    assert counted.kernel_names == [f"grad_add_{kernel}"]
    assert counted.allocations == counted.array_operations == []
    assert_no_waste(counted)
    for output in case.outputs:
        once = output.array.nbytes
        assert counted.bytes_read(output.whole) == counted.bytes_written(output.whole) == once
    # Inputs are read once for each tile that needs them: the bias costs no further read.
    tile_p, tile_q = {"simt": (64, 128), "mma": (128, 128), "wgmma": (128, 256)}[kernel]
    left, right = case.job.terms[0]
    assert counted.bytes_read(left) == left.nbytes * 256 // tile_q
    assert counted.bytes_read(right) == right.nbytes * 128 // tile_p


@pytest.mark.sim(arch=90)
@pytest.mark.parametrize(("kernel", "kilobytes"), [("wgmma", 48), ("wgmma_pair", 32)])
def test_a_pair_shares_its_loads(sim, kernel, kilobytes):
    case, blocks, steps = Case(sim, 256, 256, [128]), 2, 2
    counted = count(sim, kernel, case)
    assert sum(map(counted.bytes_read, case.job.terms[0])) == 1024 * kilobytes * blocks * steps
    assert_no_waste(counted)


@pytest.mark.sim(arch=90)
@pytest.mark.parametrize("rows", [8, 600])
@pytest.mark.parametrize("kernel", ["wgmma_prefetch", "wgmma_pair"])
def test_what_is_added_to_was_prefetched_once(sim, kernel, rows):
    sim.traced = True
    added, overwritten = (Case(sim, 264, 40, [rows], overwrite=(o, o)) for o in (False, True))
    (ran,) = count(sim, kernel, added, overwritten).launches
    start, size = added.matrix.array.data.ptr, added.matrix.array.nbytes
    prefetches = np.zeros(size, int)
    for address, length, flags in ran.counts.accesses.tolist():
        if flags == op.PREFETCH:
            assert start <= address <= start + size - length
            prefetches[address - start :][:length] += 1
        elif start <= address < start + size:
            assert prefetches[address - start :][:length].all()
    assert (prefetches == 1).all()


def test_the_tensor_core_kernel_moves_all_but_the_bias_16_bytes_at_a_time(sim):
    case = Case(sim, 128, 128, [64])
    by_width = count(sim, "mma", case).launches[0].counts.bytes_by_width
    assert {width: size for width, size in by_width.items() if width < 16} == {4: 2 * 128 * 4}


@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_the_plain_kernel_has_no_waste_along_either_axis(sim, dtype, layout):
    assert_no_waste(count(sim, "simt", Case(sim, 64, 128, [16], dtype, layouts=(layout, layout))))


def test_a_16_bit_output_and_a_transposed_input_have_no_waste(sim):
    case = Case(
        sim, 128, 128, [64], bias=None, narrow=True,
        layouts=("transposed", "dense"), overwrite=(True, False),
    )  # fmt: skip
    counted = count(sim, "mma", case)
    assert counted.kernel_names == ["grad_add_repack", "grad_add_mma"]
    assert counted.allocations == [128 * 64 * 2]
    assert_no_waste(counted)


@pytest.mark.parametrize("kernel", OURS)
def test_eight_micro_batches_touch_each_accumulator_once(sim, kernel):
    layers = [Case(sim, 64, 128, [8] * 8), Case(sim, 72, 64, [8] * 8, overwrite=(True, True))]
    counted = count(sim, kernel, *layers, Case(sim, 8, 8, [0], overwrite=(True, True)))
    assert counted.kernel_names == [f"grad_add_{kernel}"]
    for layer, reads in zip(layers, (1, 0), strict=True):
        for output in layer.outputs:
            assert counted.bytes_read(output.whole) == reads * output.array.nbytes
            assert counted.bytes_written(output.whole) == output.array.nbytes


@pytest.mark.parametrize("kernel", [SIMT, MMA])
def test_a_full_table_is_one_launch(sim, kernel):
    terms = module("grad_add.kernels").GROUP.terms
    rows = [[1] * (terms - 1), [1]]
    module().backend(0, False).multiprocessors = 0  # no split
    assert len(count(sim, kernel, *(Case(sim, 8, 8, each) for each in rows)).launches) == 1


@pytest.mark.parametrize("kernel", OURS)
def test_a_small_weight_with_many_rows_is_split_and_combined(sim, kernel):
    case = Case(sim, 64, 64, [256 if kernel == "simt" else 2048])
    counted = count(sim, kernel, case)
    assert counted.kernel_names == [f"grad_add_{kernel}", "grad_add_columns"]
    assert counted.launches[0].grid == (4, 1, 1)
    assert counted.bytes_written(case.matrix.whole) == case.matrix.array.nbytes
    assert_no_waste(counted)


@pytest.mark.sim(cublas=True)
def test_cublas_leaves_all_the_biases_to_one_launch(sim):
    counted = count(sim, "cublas", Case(sim, 64, 128, [128, 64]), Case(sim, 64, 64, [128]))
    assert counted.array_operations == ["gemmEx"] * 3
    assert counted.kernel_names == ["grad_add_columns"]
    assert_no_waste(counted)


def test_plans_cover_every_step_and_bound_the_workspace(sim):
    kernels, plan = module("grad_add.kernels"), module("grad_add.plan").plan
    rng, splits_seen = np.random.default_rng(0), 0
    for kernel in (kernels.SIMT, kernels.MMA, kernels.WGMMA):
        for _ in range(300):
            sizes = 2 ** rng.uniform(0, (12, 12, 20), (rng.integers(1, 6), 3))
            shapes = tuple(map(tuple, sizes.astype(int).tolist()))
            parts = plan(kernel, BFLOAT16, shapes, 132).placements
            assert sorted(part.product for part in parts) == list(range(len(shapes)))
            for part in parts:
                each = part.steps_per_split
                assert (part.splits - 1) * each < part.steps <= part.splits * each
            tiles = sum(p.splits * p.tiles_p * p.tiles_q for p in parts if p.splits > 1)
            tile_p, tile_q = kernel.tile(BFLOAT16, 0)
            assert tiles * tile_p * tile_q * 4 <= 33 * 2**20
            splits_seen += tiles > 0
    assert splits_seen > 100
    large = plan(kernels.MMA, BFLOAT16, ((4096, 4096, 2**20),), 132)
    assert large.placements[0].splits == 1


def test_ptxas_neither_spills_nor_serialises_the_wgmmas(sim):
    compiler = module("compiler")
    variants = [variant for variant in grad_add_variants() if variant[3]]
    assert variants
    complaint = re.compile(r"wgmma\.\w+.* (serialized|injected)|warpgroup\.\w+ is injected")
    for filename, defines, _, arch in variants:
        built = nvrtc.resources(compiler.source(filename, **defines), arch)
        assert built["grad_add_wgmma"].spill_bytes == built["grad_add_wgmma"].stack_bytes == 0
        assert not complaint.search(built.log)

    # What ptxas says when it does, here because the sums are touched in flight.
    wait = "wait_for_wgmmas<1>(sums);"
    code = compiler.source(filename, **defines).replace(wait, f"sums[0] *= 2; {wait}")
    assert complaint.search(nvrtc.resources(code, arch).log)


@pytest.mark.sim(arch=90)
def test_the_hopper_cubin_is_named_by_its_content(sim, tmp_path, monkeypatch):
    compiler = module("compiler")
    monkeypatch.setenv("CUACCUM_CACHE_DIR", str(tmp_path))
    for body in ("*out = 1;", "*out = 2;", "*out = 1;"):
        code = f'extern "C" __global__ void put(int* out) {{ {body} }}'
        monkeypatch.setattr(compiler, "source", lambda filename, code=code: code)
        compiler.kernel_for.cache_clear()
        out = sim.array(np.zeros(1, np.int32))
        compiler.kernel_for("90a", "put.cu", "put")((1,), (1,), (out,))
        assert body == f"*out = {sim.host(out)[0]};"
    assert len(list(tmp_path.iterdir())) == 2
    monkeypatch.setattr(compiler, "source", lambda filename: "nonsense")
    with pytest.raises(RuntimeError, match=r"bad\.cu did not compile"):
        compiler.kernel_for("90a", "bad.cu", "put")
