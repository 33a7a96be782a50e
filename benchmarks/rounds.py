"""Stages, overlap and DGC on two ranks: mpiexec -n 2 python -m benchmarks.rounds [--dgc]

The model is a stack of square linear layers on the tape. Its transport sleeps for as long as each
message would take at `--bandwidth`. With `--dgc` it trains the demo instead, and counts its bytes.
"""

import argparse
import contextlib
import importlib
import io
import os
import statistics
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np

import cuaccum as ca
from benchmarks.harness import print_machine
from cuaccum.cli.table import table
from cuaccum.dist.host import HostCommunicator

_SCHEDULER = Path("/proc/thread-self/schedstat")


class Slowed:
    """A channel that counts what it sends, with those set aside from it."""

    queued = 0.0  # the seconds for which the latest round's thread was ready, but had no core

    def __init__(self, channel, bytes_a_second, sent):
        self.channel, self.rate, self.sent = channel, bytes_a_second, sent
        self.piece_bytes = channel.piece_bytes

    def aside(self):
        return Slowed(self.channel.aside(), self.rate, self.sent)

    def exchange(self, send, receive):
        if send:
            self.sent[0] += send[1].nbytes
            if send[1].nbytes > 10_000:
                time.sleep(send[1].nbytes / self.rate)
        self.channel.exchange(send, receive)
        if threading.current_thread() is not threading.main_thread() and _SCHEDULER.exists():
            Slowed.queued = int(_SCHEDULER.read_text().split()[1]) / 1e9


def slowed(mpi, bytes_a_second):
    sent = [0]
    return HostCommunicator(
        Slowed(mpi._channel, bytes_a_second, sent), range(mpi.size), mpi.rank
    ), sent


class Training:
    def __init__(self, args, comm, **options):
        rng, shape = np.random.default_rng(0), (args.width, args.width)
        draws = (
            rng.standard_normal(shape, np.float32) * args.width**-0.5 for _ in range(args.layers)
        )
        self.weights = [ca.Parameter(draw.astype("bfloat16")) for draw in draws]
        self.x = rng.standard_normal((args.rows, args.width)).astype("bfloat16")
        self.opt = ca.AdamW(self.weights, comm=comm, bucket_elements=args.width**2, **options)
        self.comm, self.every, self.times = comm, options["stage"] == 2, []

    def step(self, micro_batches=2):
        """Notes the seconds of the step, its last and first backward passes, and `queued`."""
        self.comm.gather_objects(None)
        start, passes = time.perf_counter(), []
        for micro_batch in range(micro_batches):
            tape, h = ca.Tape(copy=False), self.x
            for weight in self.weights:
                h = tape.linear(h, weight)
            loss, is_round = tape.mse(h, self.x), self.every or micro_batch == micro_batches - 1
            begun, Slowed.queued = time.perf_counter(), 0.0
            with self.opt.reducing(tape) if is_round else contextlib.nullcontext():
                tape.backward(loss)
            passes.append(time.perf_counter() - begun)
        assert self.opt.step().updated
        self.times.append((time.perf_counter() - start, passes[-1], passes[0], Slowed.queued))

    def median(self, column):
        return statistics.median(row[column] for row in self.times[1:])


def stages(args, mpi):
    comm, _ = slowed(mpi, 1e6 * args.bandwidth)
    Training(args, comm, stage=2).step()  # so that no compiler's memory is counted
    runs, peaks = {}, {}
    for key in [(stage, overlap) for stage in (1, 2) for overlap in (False, True)]:
        tracemalloc.start()
        runs[key] = Training(args, comm, stage=key[0], overlap=key[1])
        runs[key].step()
        peaks[key] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    for _ in range(args.rounds):
        for run in runs.values():
            run.step()
    backward = runs[1, False].median(2)
    rows = [("stage", "overlap", "peak MB", "step, ms", "backward and round", "queued", "hidden")]
    for (stage, overlap), run in runs.items():
        in_turn = runs[stage, False].median(1)
        hidden = (in_turn - run.median(1)) / min(backward, in_turn - backward)
        milliseconds = (1e3 * run.median(column) for column in (0, 1, 3))
        figures = (f"{x:.0f}" for x in (peaks[stage, overlap] / 1e6, *milliseconds))
        rows.append((str(stage), "yes" if overlap else "no", *figures, f"{hidden:.0%}" * overlap))
    size = f"{args.layers * args.width**2:,} parameters at {args.bandwidth} MB/s"
    return f"{size}; a bare backward pass takes {1e3 * backward:.0f} ms\n{table(rows, range(2, 7))}"


def demo(args, mpi):
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    lesson, rows = (
        importlib.import_module("07_language_model"),
        [("", "held-out loss", "kB a step")],
    )
    for option in "--stage=1", "--stage=2", "--sparsity=0", "--sparsity=0.99":
        comm, sent = slowed(mpi, float("inf"))
        lesson.world = lambda comm=comm: comm
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            loss = lesson.main([option, f"--steps={args.steps}", "--sample=1"])[1]
        rows.append((option, f"{loss:.4f}", f"{sent[0] / args.steps / 1e3:.0f}"))
    return table(rows, (1, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"width": 1024, "layers": 24, "rows": 256, "bandwidth": 200, "rounds": 15, "steps": 600}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--dgc", action="store_true")
    args, mpi = parser.parse_args(), ca.dist.MpiCommunicator()
    if mpi.size < 2:
        parser.error("start this with mpiexec -n 2")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // mpi.size)))
    report = (demo if args.dgc else stages)(args, mpi)
    if mpi.rank == 0:
        print_machine("numba", "mpi4py")
        print(report)


if __name__ == "__main__":
    main()
