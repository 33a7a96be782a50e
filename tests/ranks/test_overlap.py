"""Rounds on a side stream, on simulated GPUs."""

import numpy as np
import pytest

from cuaccum.grads.senders import Sender
from tests.ranks.test_rounds import Net
from tests.simulator.standin import Hazard


def test_sends_are_on_another_stream_and_the_host_does_not_wait(ranks):
    nets = ranks.run(lambda comm: Net(ranks.device, comm, stage=2, overlap=True).train(1))
    with ranks.device.count() as counted:
        ranks.run(lambda comm: rounds_and_a_step(nets[comm.rank]))
    assert counted.host_waits == []
    assert len({launch.stream for launch in counted.launches}) == 1 + ranks.size


def rounds_and_a_step(net):
    for seed in range(2):
        tape, loss = net.forward(seed, net.rank)
        with net.opt.reducing(tape):
            tape.backward(loss)
    net.opt.step()


@pytest.mark.parametrize(
    "missing", ["before a send", "before a buffer is used again", "at the end"]
)
def test_a_missing_wait_is_caught(simulator, world, missing, monkeypatch):
    ranks, wait = world(2), Sender.wait
    from cuaccum.cuda import device as cuda_device

    ranks.device.nccl_timeout = 3
    if missing == "before a send":
        real = cuda_device.Gpu.wait
        monkeypatch.setattr(
            cuda_device.Gpu, "wait", lambda gpu, e: gpu.stream().ptr or real(gpu, e)
        )
    else:
        drops = {"at the end": lambda ticket: not ticket}.get(missing, bool)
        monkeypatch.setattr(Sender, "wait", lambda s, t=None: drops(t) or wait(s, t))
    with pytest.raises(Hazard):
        ranks.run(lambda comm: Net(ranks.device, comm, stage=2, overlap=True).train(2))


def test_a_graph_replays_the_rounds(ranks):
    def rank(comm):
        gpu = ranks.device
        with gpu.xp.cuda.Stream(non_blocking=True) as stream:
            eager, replayed = (Net(gpu, comm, stage=2, overlap=True) for _ in range(2))
            grad = gpu.array(np.full((16, 16), 1.0 + comm.rank, np.float32))

            def window(net):
                for _ in range(2):
                    with net.opt.reducing():
                        for weight in net.weights:
                            weight.accumulate(grad)
                net.opt.step()

            for net in eager, eager, eager, replayed:
                window(net)
            stream.synchronize()
            stream.begin_capture()
            window(replayed)
            graph = stream.end_capture()
            graph.launch()
            graph.launch()
            stream.synchronize()
            for ours, theirs in zip(replayed.params, eager.params, strict=True):
                assert gpu.host(ours.data).tobytes() == gpu.host(theirs.data).tobytes()
            assert replayed.opt.step_count == 3

    ranks.run(rank)
