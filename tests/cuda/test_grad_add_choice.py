"""Which kernel "auto" takes, what a pinned one refuses, and the store of tuned winners."""

import json
from types import SimpleNamespace

import pytest

from cuaccum.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.cuda.grad_add_cases import (
    Case,
    Job,
    backend,
    candidates,
    launch,
    module,
    run_and_check,
    work_of,
)


def outline(shape, dtype, transposed=False):
    """All that choosing looks at, so that large shapes need no memory."""
    size = dtype.itemsize
    strides = (size, shape[0] * size) if transposed else (shape[1] * size, size)
    return SimpleNamespace(
        shape=shape,
        strides=strides,
        dtype=dtype,
        itemsize=size,
        flags=SimpleNamespace(c_contiguous=not transposed),
        size=shape[0] * shape[1],
        data=SimpleNamespace(ptr=4096),
    )


def jobs(p, q, rows, dtype=BFLOAT16, *, terms=1, count=1, transposed=False, stored=FLOAT32):
    term = (outline((rows, p), dtype, transposed), outline((rows, q), dtype))
    return [Job([term] * terms, outline((p, q), stored))] * count


def chosen(jobs):
    return module("grad_add").choose(backend(), work_of(jobs))


@pytest.mark.parametrize(
    ("arch", "work", "with_cublas", "without"),
    [
        (80, jobs(4096, 4096, 8192), "cublas", "mma"),
        (80, jobs(4096, 4096, 512, terms=8), "mma", "mma"),
        (90, jobs(4096, 4096, 8192), "cublas", "wgmma"),
        (90, jobs(4096, 4096, 256), "cublas", "wgmma"),
        (90, jobs(4096, 4096, 512, terms=8), "wgmma", "wgmma"),
        (90, jobs(4096, 4096, 128, count=64), "wgmma", "wgmma"),
        (90, jobs(4096, 4096, 4096, terms=8), "cublas", "wgmma"),
        (90, jobs(4096, 4095, 512, terms=8), "cublas", "mma"),
        (90, jobs(4096, 4096, 4096, terms=8, stored=BFLOAT16), "mma", "mma"),
        (90, jobs(256, 256, 256), "mma", "mma"),
        (100, jobs(4096, 4096, 512, terms=8), "cublas", "mma"),
        (100, jobs(4096, 4096, 128, terms=8), "mma", "mma"),
        (80, jobs(256, 256, 256), "mma", "mma"),
        (80, jobs(4096, 4096, 0), "mma", "mma"),
        (80, jobs(256, 256, 256, transposed=True), "mma", "mma"),
        (80, jobs(64, 64, 64, transposed=True), "simt", "simt"),
        (80, jobs(63, 64, 64), "simt", "simt"),
        (80, jobs(768, 50257, 1024), "cublas", "mma"),
        (80, jobs(1024, 1024, 1024, FLOAT32), "cublas", "simt"),
        (80, jobs(1024, 1024, 1024, FLOAT64, stored=FLOAT64), "cublas", "simt"),
        (80, jobs(4096, 4096, 16, FLOAT32, terms=16), "simt", "simt"),
        (75, jobs(1024, 1024, 1024, FLOAT16), "cublas", "simt"),
        (75, jobs(1024, 1024, 1024, BFLOAT16), "simt", "simt"),
    ],
)
def test_the_untuned_choice(simulator, arch, work, with_cublas, without):
    for installed, expected in ((True, with_cublas), (False, without)):
        sim = simulator(arch=arch, cublas=installed)
        with sim.count() as counted:
            assert chosen(work) == expected
        assert counted.launches == counted.array_operations == counted.host_waits == []
        with sim.xp.cuda.Stream() as stream:
            stream.begin_capture()
            assert chosen(work) == expected


@pytest.mark.sim(arch=90)
def test_the_hopper_kernel_needs_no_cache_folder(sim, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUACCUM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    run_and_check(sim, "wgmma", Case(sim, 8, 8, [8]))
    module("compiler")._spare_folder().cleanup()


@pytest.mark.parametrize(
    ("kernel", "options", "odd", "message"),
    [
        ("fastest", {}, {}, "must be 'auto' or one of"),
        ("mma", {"arch": 75}, {}, "needs sm_80"),
        ("mma", {}, {"dtype": FLOAT32}, "float16 or bfloat16"),
        ("wgmma", {"arch": 100}, {}, "needs sm_90"),
        ("wgmma", {"arch": 90}, {"narrow": True}, "float32 accumulator"),
        ("wgmma", {"arch": 90}, {"shift": 1}, "multiple of 16 bytes"),
        ("cublas", {}, {}, "not installed"),
        ("cublas", {"cublas": True}, {"layouts": ("dense", "spaced")}, "dense along one axis"),
        ("cublas", {"cublas": True}, {"narrow": True}, "round a 16-bit accumulator"),
    ],
)
def test_a_pinned_kernel_refuses_before_anything_is_written(
    simulator, kernel, options, odd, message
):
    sim = simulator(**options)
    plain = Case(sim, 8, 8, [4], odd.get("dtype", BFLOAT16))
    both = [plain.job, Case(sim, 8, 8, [4, 4], **odd).job]
    assert kernel not in candidates(both)
    with sim.count() as counted, pytest.raises(ValueError, match=message):
        launch(both, kernel)
    assert counted.bytes_written() == 0


@pytest.mark.sim(arch=90, cublas=True)
class TestTuning:
    @pytest.fixture(autouse=True)
    def no_results_yet(self, tmp_path, monkeypatch):
        monkeypatch.setenv("CUACCUM_CACHE_DIR", str(tmp_path))

    def record(self, work, *kernels):
        module("grad_add").record_ranking(backend(), work_of(work), kernels)

    def test_a_winner_holds_for_its_class_and_card_in_later_processes(self, sim, simulator):
        assert candidates(jobs(8, 8, 8)) == module("grad_add").KERNELS
        self.record(jobs(4096, 4096, 8192), "wgmma")
        self.record(jobs(4096, 4096, 512, terms=8), "cublas")
        simulator(arch=90, cublas=True)
        assert chosen(jobs(4096, 3072, 5000)) == "wgmma"
        assert chosen(jobs(4096, 4096, 512, terms=8)) == "cublas"
        assert chosen(jobs(4096, 4096, 4096)) == "cublas"
        assert chosen(jobs(4096, 4096, 8192, FLOAT16)) == "cublas"
        assert chosen(jobs(4096, 4096, 8192, transposed=True)) == "cublas"
        backend().name = "Another card"
        assert chosen(jobs(4096, 4096, 8192)) == "cublas"

    def test_auto_runs_the_winner(self, sim):
        case = Case(sim, 16, 16, [8])
        assert chosen([case.job]) == "mma"
        self.record([case.job], "simt")
        with sim.count() as counted:
            run_and_check(sim, "auto", case)
        assert counted.kernel_names == ["grad_add_simt"]

    def test_a_winner_that_cannot_serve_is_passed_over(self, sim):
        self.record([Case(sim, 16, 16, [8]).job], "wgmma")
        assert chosen([Case(sim, 16, 16, [8], shift=1).job]) == "mma"
        self.record([Case(sim, 16, 16, [8]).job], "wgmma", "cublas", "mma")
        assert chosen([Case(sim, 16, 16, [8], shift=1).job]) == "cublas"

    def test_only_a_possible_winner_is_recorded(self, sim):
        with pytest.raises(ValueError, match="one of"):
            self.record(jobs(8, 8, 8), "auto")
        with pytest.raises(ValueError, match="cannot serve"):
            self.record(jobs(8, 8, 8, FLOAT32), "mma")
        with pytest.raises(ValueError, match="must hold a product"):
            self.record(jobs(8, 8, 0), "mma")

    @pytest.mark.parametrize(
        "content",
        [b'{"version": 1, "winn', b"\xff\x00\xfe", b"[]", b'{"version": 2}', b'{"version": 1}'],
    )
    def test_a_damaged_file_warns_and_is_replaced(self, sim, content):
        file = module("tuned").path(backend().name)
        file.write_bytes(content)
        with pytest.warns(RuntimeWarning, match=file.name):
            assert chosen(jobs(64, 64, 64)) == "mma"
        with pytest.warns(RuntimeWarning):
            self.record(jobs(64, 64, 64), "simt")
        assert chosen(jobs(64, 64, 64)) == "simt"

    def test_a_failed_write_keeps_the_old_file(self, sim, monkeypatch):
        self.record(jobs(64, 64, 64), "simt")
        file = module("tuned").path(backend().name)

        def disk_is_full(descriptor):
            raise OSError("No space left on device")

        monkeypatch.setattr("os.fsync", disk_is_full)
        with pytest.raises(OSError, match="No space"):
            self.record(jobs(64, 64, 64), "wgmma")
        assert list(json.loads(file.read_bytes())["winners"].values()) == ["simt"]
        assert not list(file.parent.glob("*.tmp"))
