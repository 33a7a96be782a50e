"""An embedding's gradient in the back ends."""

import numpy as np
import pytest

from cuaccum import arrays
from cuaccum.arrays import FLOAT32, FLOATS
from cuaccum.backend import backend_for


def scatter(table, indexes, rows, overwrite=False, skip=-1):
    backend = backend_for(arrays.view("table", table).device)
    with backend.activated():
        backend.scatter_rows(table, indexes, rows, overwrite, skip)


def in_order(table, indexes, rows):
    table = table.copy()
    for index, row in zip(indexes, rows, strict=True):
        table[index] += row.astype(FLOAT32)
    return table


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("width", "order"), [(512, "C"), (264, "C"), (259, "C"), (256, "F")])
def test_rows_are_added_in_their_order_on_every_device(device, dtype, width, order):
    rng = np.random.default_rng(0)
    indexes = np.concatenate([rng.integers(0, 21, 50), np.full(40, 7), [-1, 21, 2**40]])
    rows = rng.standard_normal((len(indexes), width)).astype(dtype)
    start = rng.standard_normal((21, width)).astype(FLOAT32)
    table = device.array(start) if order == "C" else device.array(start.T.copy()).T
    scatter(table, device.array(indexes), device.array(rows), skip=int(indexes[0]))
    kept = (indexes != indexes[0]) & (indexes >= 0) & (indexes < 21)
    np.testing.assert_array_equal(device.host(table), in_order(start, indexes[kept], rows[kept]))


def test_threads_do_not_change_the_order():
    rng = np.random.default_rng(0)
    indexes, rows = rng.zipf(1.3, 3000) % 500, rng.standard_normal((3000, 100)).astype(FLOAT32)
    table = np.full((500, 100), np.nan, FLOAT32)
    scatter(table, indexes, rows, overwrite=True)
    np.testing.assert_array_equal(table, in_order(np.zeros_like(table), indexes, rows))


def test_no_rows_still_overwrite(device):
    table = device.array(np.full((3, 5), np.nan, FLOAT32))
    scatter(table, device.array(np.zeros(0, np.int64)), device.array(np.zeros((0, 5), "f4")), True)
    assert not device.host(table).any()


def test_the_work_follows_the_indexes_and_not_the_table(sim):
    rng = np.random.default_rng(0)
    chosen = np.concatenate([rng.choice(8192, 64, replace=False), np.full(64, 5)])
    table, indexes = sim.array(np.zeros((8192, 256), FLOAT32)), sim.array(chosen)
    rows = sim.array(np.ones((128, 256), np.float16))
    with sim.count() as counted:
        scatter(table, indexes, rows)
    assert len(counted.launches) == 1
    assert counted.host_waits == counted.allocations == counted.uploads == []
    assert counted.bytes_read(rows) == rows.nbytes
    assert counted.bytes_read(table) == counted.bytes_written(table) == 65 * 1024
    assert counted.bytes_read(indexes) <= (128 + 32) * indexes.nbytes


def test_it_can_be_captured(sim):
    table, indexes = sim.array(np.ones((4, 8), FLOAT32)), sim.array(np.array([1, 1, 3]))
    rows = sim.array(np.ones((3, 8), FLOAT32))
    with sim.xp.cuda.Stream() as stream:
        stream.begin_capture()
        scatter(table, indexes, rows, overwrite=True)
        graph = stream.end_capture()
        indexes.set(np.array([0, 2, 2]))
        graph.launch(stream)
        stream.synchronize()
    assert sim.host(table)[:, 0].tolist() == [1, 0, 2, 0]
