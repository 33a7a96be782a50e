"""Sizes past 2³¹."""

import mmap

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.tables import CHUNK, Span, span_table
from tests.cuda.grad_add_cases import CUBLAS, OURS, Job, queue
from tests.support import BF16, assert_equal, on

SIZE = 2**31 + 8
NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE


@pytest.mark.cuda
def test_a_tensor_over_2_to_the_31():
    import cupy

    if cupy.cuda.runtime.memGetInfo()[0] < 26 * SIZE:
        pytest.skip("needs 52 GiB of free GPU memory")
    p, grad = ca.Parameter(cupy.ones(SIZE, BF16)), cupy.ones(SIZE, BF16)
    opt = ca.Lamb([p], lr=0.25, weight_decay=0)
    p.accumulate(grad)
    assert float(ca.grad_norm([grad])) == pytest.approx(SIZE**0.5, rel=1e-6)
    assert opt.step().grad_norm == pytest.approx(SIZE**0.5, rel=1e-6)
    assert p.data[[0, 2**31 - 1, SIZE - 1]].get().tolist() == [0.75] * 3
    del p, grad, opt
    cupy.get_default_memory_pool().free_all_blocks()


def test_the_last_chunk_of_a_huge_span_is_addressed_in_64_bits(sim):
    """Only the tail exists: the row's base lies 2³² elements before it, and one block runs."""
    from cuaccum.cuda import multi_tensor
    from cuaccum.cuda.compiler import kernel

    main, grad, before = on(sim, np.ones(8)), on(sim, np.arange(8), BF16), 2**32
    spans = span_table([Span(main, grad, False)] * 2)
    spans["first_chunk"][0], spans["first_chunk"][1] = before // CHUNK, 0
    spans["size"][1] += before
    spans["target"][1] -= 4 * before
    spans["source"][1] -= 2 * before
    batch = np.zeros(1, multi_tensor._SPANS)
    batch["rows"][0, :2], batch["count"] = spans, 2
    accumulate = kernel("accumulate.cu", "accumulate", SPAN_CAPACITY=multi_tensor.SPAN_CAPACITY)
    accumulate((1,), (multi_tensor.THREADS,), (batch, np.float32(1), None))
    assert_equal(sim, main, 1 + np.arange(8))


def far_apart(gpu, values, shift):
    """The rows, 1 GiB apart. On the simulator, the pages between them never exist."""
    size = (len(values) - 1 << 30) + 4096
    if gpu.name == "cuda":
        memory = gpu.xp.cuda.alloc(size)
    else:
        pages = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_SHARED | NO_RESERVE), np.uint8)
        start = gpu.heap.adopt(pages).start
        memory = gpu.xp.cuda.MemoryPointer(gpu.xp.cuda.UnownedMemory(start, size, pages, 0), 0)
    rows = gpu.xp.ndarray(values.shape, values.dtype, memory + shift, (1 << 30, values.itemsize))
    rows[...] = gpu.array(values)
    return rows


@pytest.mark.parametrize("shift", [0, 2], ids=["aligned", "repacked"])
@pytest.mark.parametrize("kernel", [*OURS, CUBLAS])
def test_an_input_whose_rows_span_over_4_gib(gpu, kernel, shift):
    values = np.random.default_rng(0).integers(-8, 9, (10, 16))
    rows = far_apart(gpu, values.astype(BF16), shift)
    matrix, bias = on(gpu, np.zeros((16, 16))), on(gpu, np.zeros(16))
    queue(gpu, kernel, [Job([(rows, rows)], matrix, bias)])
    assert_equal(gpu, matrix, values.T @ values)
    assert_equal(gpu, bias, values.sum(0))
