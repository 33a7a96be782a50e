"""Each grad-add kernel, pinned, against float64."""

import numpy as np
import pytest

from cuaccum.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.cuda.grad_add_cases import (
    CUBLAS,
    LAYOUTS,
    MMA,
    SIMT,
    WITH_PAIR,
    Case,
    Job,
    backend,
    launch,
    module,
    queue,
    run_and_check,
)
from tests.simulator.ptx import SCHEDULES

ALL = [*WITH_PAIR, CUBLAS]


def random_case(gpu, kernel, rng, dtype, terms=1):
    """Any job that the kernel serves."""

    def pick(choices):
        return choices[rng.integers(len(choices))]

    p, q = (pick([1, 7, 8, 40, 64, 129, 136, 264]) for _ in "pq")
    rows = [pick([1, 5, 16, 33, 70]) for _ in range(terms)]
    layouts = LAYOUTS[:4] if kernel == "cublas" else LAYOUTS
    narrow, shift = dtype.itemsize == 2 and rng.random() < 0.3, pick([0, 0, 1])
    if "wgmma" in kernel:
        q, narrow, shift = -(-q // 4) * 4, False, 0
    return Case(
        gpu, p, q, rows, dtype,
        bias=pick(["left", "right", None]),
        narrow=narrow and not (kernel == "cublas" and terms > 1),
        layouts=(pick(layouts), pick(layouts)),
        overwrite=(pick([False, True]), pick([False, True])),
        shift=shift,
    )  # fmt: skip


def with_dtypes(kernel, *dtypes):
    return [
        pytest.param(*kernel.values, dtype, marks=kernel.marks, id=f"{kernel.values[0]}-{dtype}")
        for dtype in dtypes
    ]


EVERY_DTYPE = [
    *(pair for kernel in ALL for pair in with_dtypes(kernel, BFLOAT16, FLOAT16)),
    *(pair for kernel in (SIMT, CUBLAS) for pair in with_dtypes(kernel, FLOAT32, FLOAT64)),
]


@pytest.mark.parametrize(("kernel", "dtype"), EVERY_DTYPE)
def test_random_single_products(gpu, kernel, dtype):
    rng = np.random.default_rng(list(f"{kernel} {dtype}".encode()))
    for _ in range(100 if gpu.name == "cuda" else 4):
        run_and_check(gpu, kernel, random_case(gpu, kernel, rng, dtype))


@pytest.mark.parametrize("kernel", ALL)
def test_random_groups(gpu, kernel):
    rng = np.random.default_rng(list(kernel.encode()))
    for _ in range(50 if gpu.name == "cuda" else 1):
        cases = [random_case(gpu, kernel, rng, BFLOAT16, terms) for terms in (1, 3, 2, 1, 2)]
        run_and_check(gpu, kernel, *cases)


@pytest.mark.parametrize("kernel", [SIMT, MMA])
def test_every_layout_on_either_side(gpu, kernel):
    pairs = zip(LAYOUTS, LAYOUTS[1:] + LAYOUTS[:1], strict=True)
    run_and_check(gpu, kernel, *(Case(gpu, 72, 21, [11], layouts=pair) for pair in pairs))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("kernel", WITH_PAIR)
def test_the_pipeline_under_every_warp_schedule(sim, kernel, schedule):
    """More steps than stages, across terms, with a second tile for the persistent kernel."""
    sim.schedule, backend().multiprocessors = schedule, 1
    rows = [9, 12] if kernel == "simt" else [70, 129]
    run_and_check(sim, kernel, Case(sim, 136, 72, rows))


@pytest.mark.sim(arch=89)
def test_the_shallower_ring_of_cards_with_less_shared_memory(sim):
    with sim.count() as counted:
        run_and_check(sim, "mma", Case(sim, 64, 136, [170]))
    assert 2 * (counted.launches[0].shared_bytes + 1024) <= 100 * 1024


@pytest.mark.parametrize("kernel", WITH_PAIR)
def test_more_tiles_than_a_band_holds(gpu, kernel):
    run_and_check(gpu, kernel, Case(gpu, 13 * 128 + 8, 264, [3], bias="left"))


@pytest.fixture
def eager_splits(gpu, monkeypatch):
    """Makes splitting look free, so that a few rows are enough for it."""
    kernels = module("grad_add.kernels")
    for kernel in kernels.OURS.values():
        monkeypatch.setitem(vars(kernel), "overhead", 1)
    module("grad_add")._GROUP_RECIPES.cache_clear()
    module("grad_add")._SINGLE_RECIPES.cache_clear()


@pytest.mark.parametrize("bias", ["left", "right"])
@pytest.mark.parametrize("kernel", WITH_PAIR)
def test_split_rows_give_the_same_bits_on_every_run(gpu, kernel, bias, eager_splits):
    rows = [20, 7, 35] if kernel == "simt" else [150, 7, 270]
    runs = [Case(gpu, 136, 40, rows, bias=bias, overwrite=(bias == "left", False)) for _ in "ab"]
    for case in runs:
        run_and_check(gpu, kernel, case)
    assert runs[0].bits() == runs[1].bits()


@pytest.mark.parametrize("kernel", WITH_PAIR)
def test_a_busy_expert_is_split_within_its_group(sim, kernel, eager_splits):
    backend().multiprocessors = 8
    rows = 8 if kernel == "simt" else 64
    cases = [Case(sim, 24, 40, [count]) for count in (3, 9 * rows + 1, 0, rows)]
    with sim.count() as counted:
        run_and_check(sim, kernel, *cases)
    assert counted.kernel_names == [
        module("grad_add.kernels").OURS[kernel].name,
        "grad_add_columns",
    ]


@pytest.mark.parametrize(("dtype", "narrow"), [(FLOAT16, True), (FLOAT64, False)])
def test_split_rows_into_other_accumulators(gpu, dtype, narrow, eager_splits):
    run_and_check(gpu, "simt", Case(gpu, 5, 9, [60], dtype, narrow=narrow, shift=1))


@pytest.mark.parametrize("kernel", ALL)
def test_experts_without_rows_are_zeroed_or_left_alone(gpu, kernel):
    flags = [(False, False), (False, True), (True, False), (True, True)]
    idle = [Case(gpu, 24, 16, [0, 0], overwrite=overwrite) for overwrite in flags]
    run_and_check(gpu, kernel, Case(gpu, 24, 16, [0, 9, 0]), *idle)
    run_and_check(gpu, kernel, Case(gpu, 24, 16, [0], overwrite=(True, True)))


@pytest.mark.parametrize("kernel", ALL)
def test_an_empty_matrix_still_has_a_bias(gpu, kernel):
    cases = [Case(gpu, 0, 9, [5]), Case(gpu, 9, 0, [5], bias="left"), Case(gpu, 9, 0, [5])]
    run_and_check(gpu, kernel, *cases)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32, FLOAT64], ids=str)
def test_a_bias_alone(gpu, dtype):
    cases = [
        Case(gpu, width, width, rows, dtype, matrix=False, bias=side, layouts=(layout, layout))
        for width, rows, side, layout in [
            (136, [1100, 3], "right", "dense"),
            (2051, [2], "left", "padded"),
            (21, [40, 0, 9], "left", "reversed"),
            (1, [300], "right", "shifted"),
        ]
    ]
    run_and_check(gpu, "auto", *cases)


@pytest.mark.parametrize("kernel", ALL)
def test_inf_and_nan_stay_in_their_row_and_column(gpu, kernel):
    left, right = np.ones((19, 72), BFLOAT16), np.ones((19, 136), BFLOAT16)
    left[18, 70], right[3, 9] = np.inf, np.nan
    terms = [(gpu.array(left), gpu.array(right))]
    left, right = left.astype(np.float32), right.astype(np.float32)
    jobs = [
        Job(terms, gpu.xp.zeros((72, 136), FLOAT32), gpu.xp.zeros(size, FLOAT32), size == 72)
        for size in (72, 136)
    ]
    queue(gpu, kernel, jobs)
    for job, side in zip(jobs, (left, right), strict=True):
        np.testing.assert_array_equal(gpu.host(job.matrix), np.einsum("rp,rq->pq", left, right))
        np.testing.assert_array_equal(gpu.host(job.bias), side.sum(0))


@pytest.mark.parametrize("kernel", [SIMT, CUBLAS])
def test_float32_keeps_every_bit(gpu, kernel):
    """TF32 would drop the low 13."""
    values = np.random.default_rng(0).standard_normal((16, 16)).astype(FLOAT32)
    matrix = gpu.xp.zeros((16, 16), FLOAT32)
    queue(gpu, kernel, [Job([(gpu.array(np.eye(16, dtype=FLOAT32)), gpu.array(values))], matrix)])
    np.testing.assert_array_equal(gpu.host(matrix), values)


@pytest.fixture
def small_tables(gpu, monkeypatch):
    """Tables of 2 jobs and 3 terms, so that a small group overflows them."""
    kernels = module("grad_add.kernels")
    for kernel in (*kernels.OURS.values(), kernels.COLUMNS):
        monkeypatch.setitem(vars(kernel), "capacity", kernels.Capacity(2, 3))


@pytest.mark.parametrize("kernel", WITH_PAIR)
def test_groups_larger_than_a_table(gpu, kernel, small_tables):
    cases = [Case(gpu, 8, 16, [3] * terms, overwrite=(True, True)) for terms in (1, 1, 1, 7, 2)]
    run_and_check(gpu, kernel, *cases)


@pytest.mark.parametrize("matrix", [True, False])
def test_a_16_bit_accumulator_is_rounded_once_however_many_terms(gpu, small_tables, matrix):
    """512 + 1 rounds back to 512 in bfloat16, and so does 512 + 2; four ones make 516."""
    one = gpu.array(np.ones((1, 8), BFLOAT16))
    zero = gpu.array(np.zeros((1, 8), BFLOAT16))
    weight, bias = (gpu.array(np.full(shape, 512, BFLOAT16)) for shape in [(8, 8), 8])
    terms = [(one, one), (zero, zero), (zero, zero)] * 4
    queue(gpu, "simt", [Job(terms, weight if matrix else None, bias)])
    assert (gpu.host(bias) == 516).all()
    assert (gpu.host(weight) == (516 if matrix else 512)).all()


@pytest.mark.parametrize("kernel", WITH_PAIR)
def test_a_captured_group_replays(gpu, kernel, eager_splits):
    """With a split and a repacked input, whose temporaries must outlive the capture."""
    rows = [60] if kernel == "simt" else [400]

    def cases():
        return [Case(gpu, 8, 16, rows), Case(gpu, 8, 8, [5], layouts=("transposed", "dense"))]

    eager, captured = cases(), cases()
    run_and_check(gpu, kernel, *eager)
    before = [case.bits() for case in captured]
    with gpu.xp.cuda.Stream() as stream:
        stream.begin_capture()
        with backend().activated():
            launch([case.job for case in captured], kernel)
        graph = stream.end_capture()
        assert [case.bits() for case in captured] == before
        graph.launch()
        assert [case.bits() for case in captured] == [case.bits() for case in eager]


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["simt", "mma", "wgmma", "cublas"])
def test_offsets_past_32_bits(kernel):
    from tests.devices import Cuda

    gpu, side = Cuda(), 2**16
    if gpu.xp.cuda.runtime.memGetInfo()[0] < 10 * 2**30:
        pytest.skip("needs 10 GB")
    p = side // 2 + 128
    left = gpu.array((np.arange(p) % 251).astype(FLOAT16)[None])
    right = gpu.array((np.arange(side) % 241).astype(FLOAT16)[None])
    matrix = gpu.xp.empty((p, side), FLOAT32)
    queue(gpu, kernel, [Job([(left, right)], matrix, overwrite_matrix=True)])
    for row in (1, side // 4 + 1, p - 1):
        np.testing.assert_array_equal(gpu.host(matrix[row]), row % 251 * (np.arange(side) % 241))
