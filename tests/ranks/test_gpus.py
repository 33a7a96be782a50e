"""What only GPU ranks have: streams, graphs, and a host that must not wait."""

import gc
import importlib
import sys
import textwrap
import weakref
from unittest import mock

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.dist.communicator import SingleRank
from tests.checkpoint.runs import bits
from tests.cuda.test_graphs import capture
from tests.ranks.test_calls import CALLS, Run, assert_every_pair_is_refused
from tests.ranks.test_step import expect
from tests.ranks.training import Model, alike, assert_matches, gradients
from tests.ranks.worlds import Simulated, launch, torchrun
from tests.simulator.standin import nccl
from tests.support import FLOATS, FP64, assert_equal, give, on, parameter


@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize("reduce_dtype", ["float32", "bfloat16"])
def test_gpu_buffers_pass_through_a_host_transport(sim, reduce_dtype):
    world = Simulated(sim, 2, nccl=False)
    reports = world.run(lambda c: Model(sim, c, reduce_dtype=reduce_dtype).train().report())
    assert_matches(alike(reports), *expect(2))


@pytest.mark.parametrize(
    "options", [{}, {"reduce_dtype": "float16", "clip_after_reduce": False}], ids=str
)
def test_with_nccl_a_step_neither_waits_nor_allocates(sim, options):
    world = Simulated(sim, 2)
    models = world.run(lambda comm: Model(sim, comm, max_grad_norm=1, **options).train([0]))
    world.run(lambda comm: give(sim, models[comm.rank].params, gradients(1, comm.rank, 2)))
    with sim.count() as counted:
        results = world.run(lambda comm: models[comm.rank].opt.step())
    assert (counted.host_waits, counted.allocations, counted.uploads) == ([], [], [])
    assert len(counted.collectives) == 2 * (2 * len(FLOATS) + 3)
    assert all(result.updated for result in results)


def test_a_sharded_step_replays_from_a_graph_on_a_side_stream(sim):
    def rank(comm, captured):
        with sim.xp.cuda.Stream(non_blocking=True) as stream:
            model = Model(sim, comm, max_grad_norm=1, reduce_dtype="bfloat16")
            grads = [on(sim, np.full(p.data.shape, 1 + comm.rank)) for p in model.params]

            def window():
                ca.accumulate(model.params, grads)
                model.opt.step()

            window()
            repeat = capture(stream, window)[0].launch if captured else window
            repeat()
            repeat()
            assert model.opt.step_count == 3
            return model.snapshot()

    world = Simulated(sim, 2)
    alike(world.run(lambda c: rank(c, False)) + world.run(lambda c: rank(c, True)))


def test_parameters_that_nccl_cannot_reach_are_an_error_on_every_rank(sim):
    def rank(comm):
        p = ca.Parameter(np.ones(3, np.float32)) if comm.rank else parameter(sim, np.ones(3))
        with pytest.raises(ValueError, match="NcclCommunicator reaches only cuda:1"):
            ca.SGD([p], comm=comm)

    Simulated(sim, 2).run(rank)


def test_nccl_names_what_it_lacks(sim, monkeypatch):
    with pytest.raises(TypeError, match="bootstrap must be a communicator"):
        ca.dist.NcclCommunicator(0)
    monkeypatch.setattr(importlib.import_module("cupy.cuda.nccl"), "available", False)
    with pytest.raises(RuntimeError, match="install nvidia-nccl"):
        ca.dist.NcclCommunicator(SingleRank())


def check_one_rank(gpu, comm):
    """A step skips the collectives of one rank, so they are called directly, in every dtype."""
    with gpu.xp.cuda.Stream(non_blocking=True):
        calls = dict.fromkeys((*FLOATS, FP64, np.int32), (comm.all_reduce, comm.reduce_scatter))
        calls[np.uint8] = comm.all_gather, comm.broadcast
        for dtype, collectives in calls.items():
            buffer = on(gpu, np.arange(200), dtype)
            for collective in collectives:
                collective(buffer)
            assert_equal(gpu, buffer, np.arange(200))
        assert bits(Model(gpu, comm).train().report()) == bits(Model(gpu, None).train().report())


def test_nccl_on_one_rank(gpu):
    """On `cuda`, this is the real library."""
    check_one_rank(gpu, ca.dist.NcclCommunicator(SingleRank()))


@pytest.mark.cuda
def test_torchs_nccl_on_one_rank():
    script = """
        import torch.distributed as dist

        import cuaccum as ca
        from tests.devices import Cuda
        from tests.ranks.test_gpus import check_one_rank

        dist.init_process_group("nccl")
        check_one_rank(Cuda(), ca.dist.TorchCommunicator())
        dist.destroy_process_group()
    """
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    status, output = launch(
        *torchrun(1), "--no-python", sys.executable, "-c", textwrap.dedent(script)
    )
    assert status == 0, output


def test_with_nccl_every_pair_of_calls_that_wait_is_an_error_on_every_rank(sim, tmp_path):
    def rank(comm):
        run = Run(sim, comm)  # its first step waits too
        assert_every_pair_is_refused(comm, run.calls(tmp_path))
        run.step().expect(0)

    Simulated(sim, 2).run(rank)


@pytest.mark.parametrize("odd", [CALLS[0], *CALLS[2:], "a refused step", "another order"])
def test_with_nccl_a_rank_that_misses_a_steady_step_raises_and_sends_no_more(
    simulator, tmp_path, odd
):
    sim = simulator(devices=2)
    world = Simulated(sim, 2)

    def prepare(comm):
        runs = Run(sim, comm), Run(sim, comm, size=1000)
        for run in runs * 2:
            run.step()
        calls = runs[0].calls(tmp_path)
        return calls | {
            "a refused step": lambda: runs[0].opt.step(np.nan),
            "another order": runs[1].step,
        }

    def rank(comm):
        if comm.rank == 0:  # a real GPU would wait in the second collective until the job ends
            with (
                mock.patch.object(comm, "reduce_scatter", side_effect=TimeoutError),
                pytest.raises(TimeoutError),
            ):
                calls[0]["step"]()
            return
        with pytest.raises((ValueError, RuntimeError)) as raised:
            calls[1][odd]()
        own = {"a refused step": "failed in step", "another order": "is in step of another"}
        raised.match(f"went ahead with a step, but rank 1 {own.get(odd, f'is in {odd}:')}")
        with pytest.raises(RuntimeError, match="step cannot reach the other ranks any more"):
            calls[1]["step"]()

    calls = world.run(prepare)
    with sim.count() as counted:
        world.run(rank)
    assert len(counted.collectives) == 2  # one on each rank


def test_with_nccl_a_refusal_on_all_ranks_does_no_harm(sim):
    def rank(comm):
        run = Run(sim, comm).step()
        with pytest.raises(ValueError, match="grad_multiplier"):
            run.opt.step(np.nan)
        run.step().expect(-1)

    Simulated(sim, 2).run(rank)


def test_with_nccl_two_optimizers_stop_waiting_once_their_order_is_known(sim):
    world = Simulated(sim, 2)
    runs = world.run(lambda comm: [Run(sim, comm), Run(sim, comm)])
    world.run(lambda comm: [run.step() for run in runs[comm.rank] * 2])
    with sim.count() as counted:
        world.run(lambda comm: [run.opt.step() for run in runs[comm.rank]])
    assert counted.host_waits == []


def test_with_nccl_like_optimizers_in_two_known_orders_do_not_mix(sim):
    def rank(comm):
        runs = Run(sim, comm), Run(sim, comm)
        for i in 0, 1, 1, 0, 0:
            runs[i].step(0.0)
        with pytest.raises(RuntimeError, match="which optimizer is stepping"):
            _ = runs[comm.rank].give().opt.step().updated
        runs[comm.rank].expect(1)

    Simulated(sim, 2).run(rank)


def test_with_nccl_the_hosts_of_a_steady_step_do_not_meet(sim):
    def rank(comm):
        run = Run(sim, comm).step()
        with mock.patch.object(comm, "gather_objects", side_effect=AssertionError):
            run.step().expect(-1)

    Simulated(sim, 2).run(rank)


def test_a_job_ends_after_a_captured_step_or_one_ranks_error(sim):
    def rank(comm):
        with sim.xp.cuda.Stream(non_blocking=True) as stream:
            run = Run(sim, ca.dist.NcclCommunicator(comm)).step()
            return run, capture(stream, run.opt.step)[0]

    runs, _graphs = map(list, zip(*Simulated(sim, 2, nccl=False).run(rank), strict=True))
    while runs:  # as each rank's frames unwind
        gone = weakref.ref(runs.pop().comm)
        gc.collect()
        assert (gone(), nccl.hangs()) == (None, [])


def test_the_stand_in_hangs_where_nccls_destructor_does(sim):
    def rank(number):
        comm, buffer = nccl.NcclCommunicator(2, unique_id, number), on(sim, [1])
        with sim.xp.cuda.Stream(non_blocking=True) as stream:
            where = buffer.data.ptr, buffer.data.ptr, 1, nccl.NCCL_FLOAT32, nccl.NCCL_SUM
            return [comm, capture(stream, lambda: comm.allReduce(*where, stream.ptr))[0]]

    unique_id = nccl.get_unique_id()
    held = sim.run_ranks(2, rank)
    del held[0][0]
    gc.collect()
    assert nccl.hangs() == [
        "rank 0 waits for a graph to be destroyed",
        "ranks [0] wait for the others to destroy theirs",
    ]


def test_nccls_destructor_does_not_run_at_exit():
    script = """
        import os

        import cuaccum as ca
        from cuaccum.dist.communicator import SingleRank
        from tests.simulator.standin import Simulator, nccl

        nccl.NcclCommunicator.__del__ = lambda self, end=os._exit: end(3)
        with Simulator():
            comm = ca.dist.NcclCommunicator(SingleRank())
            del comm
    """
    status, output = launch(sys.executable, "-c", textwrap.dedent(script))
    assert status == 0, output
