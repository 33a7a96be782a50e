import errno
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

import cuaccum as ca
from cuaccum.checkpoint import reading
from tests.checkpoint.faults import watched
from tests.checkpoint.runs import Run
from tests.checkpoint.threads import on_ranks
from tests.support import default_bucket

pytestmark = pytest.mark.usefixtures("small_files")


def saved_by(size, folder, **options):
    def rank(comm):
        run = Run(comm=comm, **options).train(0, 3)
        ca.save(folder, run.opt)
        return run.snapshot()

    return on_ranks(size, rank)[0]


def loaded_by(size, folder, **options):
    def rank(comm):
        run = Run(seed=1, comm=comm, **options)
        ca.load(folder, run.opt)
        return run.snapshot()

    return on_ranks(size, rank)


def test_state_is_not_saved_by_shard(tmp_path):
    def adamw(comm, steps, resume):
        params = [ca.Parameter(np.ones(size, np.float32)) for size in (5, 1, 7)]
        opt = ca.AdamW(params, 0.1, weight_decay=0, comm=comm)
        if resume:
            ca.load(tmp_path, opt)
        for _ in range(steps):
            for p in params:
                p.accumulate(np.ones_like(p.data))
            opt.step()
        ca.save(tmp_path, opt)
        return np.concatenate([p.data for p in params])

    on_ranks(3, lambda comm: adamw(comm, 2, resume=False))
    np.testing.assert_allclose(on_ranks(2, lambda comm: adamw(comm, 1, resume=True)), 0.7, 1e-6)


@pytest.mark.parametrize("bucket", [64, 1 << 24])
@pytest.mark.parametrize(("savers", "shard_ranks"), [(1, 1), (3, 3), (4, 2), (2, 1)])
def test_any_number_of_ranks_loads_any_save(tmp_path, monkeypatch, bucket, savers, shard_ranks):
    default_bucket(monkeypatch, bucket)
    saved = saved_by(savers, tmp_path, shard_ranks=shard_ranks)
    assert loaded_by(1, tmp_path) == [saved]
    assert loaded_by(2, tmp_path) == [saved] * 2
    assert loaded_by(2, tmp_path, channels_last=True) == [saved] * 2
    assert loaded_by(4, tmp_path, shard_ranks=2, frozen=("conv", "frozen")) == [saved] * 4


def test_resumed_ranks_have_the_bits_of_unbroken_ones(tmp_path):
    def rank(comm):
        first, second = Run(rule="Lamb", comm=comm).train(0, 3), Run(None, "Lamb", 1, comm=comm)
        ca.save(tmp_path, first.opt)
        ca.load(tmp_path, second.opt)
        assert second.train(3, 5).snapshot() == first.train(3, 5).snapshot()

    on_ranks(3, rank)


def test_each_element_is_written_once_and_checksummed_once(tmp_path, monkeypatch):
    saved_by(4, tmp_path, shard_ranks=2)
    files, weights, moments = sorted(tmp_path.glob("*.safetensors")), Counter(), Counter()
    for path in files:
        rank = int(path.name.split("-")[3])
        for name, values in load_file(path).items():
            weights[rank] += values.size * (":weight:" in name)
            moments[rank] += values.size * (":moment1:" in name)
    assert sorted(weights.values()) == [99] * 4
    assert (moments[0] + moments[1], moments[2], moments[3]) == (4 * 99 - 12, 0, 0)

    verified, verify = [], reading.verify
    monkeypatch.setattr(
        reading, "verify", lambda folder, file: verified.append(file.name) or verify(folder, file)
    )
    loaded_by(3, tmp_path)
    assert sorted(verified) == [path.name for path in files]


@pytest.mark.parametrize("failing", ["-0-0-0.safetensors", "-0-2-0.safetensors", ".pending"])
def test_rank_that_fails_leaves_the_old_checkpoint_and_all_raise(tmp_path, failing):
    old, before = saved_by(2, tmp_path), sorted(tmp_path.iterdir())

    def full(operation, target):
        if operation == "inside write" and str(target).endswith(failing):
            raise OSError(errno.ENOSPC, "No space left on device")

    runs = on_ranks(3, lambda comm: Run(seed=1, comm=comm))

    def rank(comm):
        with pytest.raises(OSError, match="No space left"):
            ca.save(tmp_path, runs[comm.rank].opt)

    with watched(full):
        on_ranks(3, rank)
    assert sorted(tmp_path.iterdir()) == before
    assert loaded_by(1, tmp_path) == [old]


def test_damage_that_one_rank_finds_stops_all(tmp_path):
    saved_by(3, tmp_path)
    (path,) = tmp_path.glob("*-0-1-0.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"four")

    def rank(comm):
        run = Run(seed=1, comm=comm)
        before = run.snapshot()
        with pytest.raises(ValueError, match="checksum"):
            ca.load(tmp_path, run.opt)
        with pytest.raises(FileNotFoundError):
            ca.load(tmp_path / "absent", run.opt)
        assert run.snapshot() == before

    on_ranks(3, rank)


def test_data_parallel_ranks_must_share_the_folder(tmp_path):
    for rank in range(2):
        saved_by(1, tmp_path / str(rank), seed=rank)
    before = sorted(tmp_path.rglob("*"))

    def rank(comm):
        opt = Run(comm=comm).opt
        for call in ca.save, ca.load:
            with pytest.raises(ValueError, match="one that all ranks share"):
                call(tmp_path / str(comm.rank), opt)

    on_ranks(2, rank)
    assert sorted(tmp_path.rglob("*")) == before


def test_checkpoint_that_only_some_ranks_find_is_no_fresh_start(tmp_path):
    saved_by(1, tmp_path / "0")

    def rank(world, kind):
        opt = Run(**{kind: world}).opt
        with pytest.raises(ValueError, match="another finds none"):
            ca.load(tmp_path / str(world.rank), opt)

    for kind in "comm", "model_comm":
        on_ranks(2, partial(rank, kind=kind))


def test_state_that_is_not_finite_on_one_rank_stops_all(tmp_path):
    old, before = saved_by(2, tmp_path), sorted(tmp_path.iterdir())

    def rank(comm):
        run = Run(comm=comm)
        state = run.opt.state_dict()
        state["parameters"]["bias"]["moment2"][-1] = np.inf
        run.opt.load_state_dict(state)
        with pytest.raises(ValueError, match="moment2 of parameter 'bias'"):
            ca.save(tmp_path, run.opt)

    on_ranks(2, rank)
    assert sorted(tmp_path.iterdir()) == before
    assert loaded_by(1, tmp_path) == [old]


def test_ranks_of_which_one_cannot_allocate_in_a_load_all_stop(tmp_path):
    saved_by(1, tmp_path, frozen=())

    def rank(comm):
        run = Run(comm=comm)
        with mock.patch.object(run.opt.shard, "place", wraps=run.opt.shard.place) as place:
            place.side_effect = MemoryError if comm.rank else None
            with pytest.raises(MemoryError if comm.rank else RuntimeError):
                ca.load(tmp_path, run.opt)
        with pytest.raises(RuntimeError, match="half changed"):
            run.opt.step()
        ca.load(tmp_path, run.opt)
        return run.snapshot()

    assert on_ranks(2, rank) == loaded_by(1, tmp_path) * 2


def stage_run(world, seed=0):
    """Two stages of equal shapes and names, so that only the values can show a mix-up."""
    stage, replica = divmod(world.rank, world.size // 2)
    comms = {"comm": world.split(stage), "model_comm": world.split(replica)}
    return stage, Run(seed=seed + stage, **comms)


@pytest.mark.parametrize("names", [("a", "a"), ("a", "b"), ("a", "link")])
def test_stages_may_share_a_folder_or_not(tmp_path, names):
    (tmp_path / "a").mkdir()
    (tmp_path / "link").symlink_to("a")

    def save(world):
        stage, run = stage_run(world)
        ca.save(tmp_path / names[stage], run.opt)
        ca.save(tmp_path / names[stage], run.train(0, 3).opt)
        return run.snapshot()

    def load(world):
        stage, run = stage_run(world, seed=5)
        ca.load(tmp_path / names[stage], run.opt)
        return run.snapshot()

    saved = on_ranks(4, save)
    assert saved[0] != saved[2]
    assert on_ranks(2, load) == saved[::2]


def test_stages_do_not_load_what_is_not_theirs(tmp_path):
    def rank(world):
        stage, run = stage_run(world)
        ca.save(tmp_path / "both", run.opt)
        ca.save(tmp_path / f"early{stage}", run.opt)
        ca.save(tmp_path / f"late{stage}", run.train(0, 1).opt)
        with pytest.raises(ValueError, match="ranks 0 of 2, but this is rank 1 of 2"):
            ca.load(tmp_path / "early0", run.opt)
        with pytest.raises(ValueError, match="disagree on the saved step_count"):
            ca.load(tmp_path / ("early0", "late1")[stage], run.opt)
        with pytest.raises(ValueError, match="it has 2 stages, and this save has 1"):
            ca.save(tmp_path / ("both", "own")[stage], run.opt)
        return run.snapshot()

    saved = on_ranks(2, rank)
    assert loaded_by(1, tmp_path / "late1") == saved[1:]
    with pytest.raises(ValueError, match="ranks 0 of 2, 1 of 2, but this is rank 0 of 1"):
        ca.load(tmp_path / "both", Run().opt)
