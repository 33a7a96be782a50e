"""A sharded AdamW step beside torch's ZeroRedundancyOptimizer: python -m benchmarks.sharded

Every time is that of writing the fp32 gradients once, summing them over the ranks, and stepping.
The ranks share the cores. The default size needs about 6 GB of memory.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import cuaccum as ca
from benchmarks.cpu_peers import MAX_NORM, OPTIONS, Stepper
from benchmarks.cpu_steps import Problem
from benchmarks.harness import print_machine, race
from benchmarks.shapes import bert_shapes

HEADER = """\
| AdamW | Ranks | State, MB: ours | ZeRO | Step, ms: ours, MPI | ours, gloo | ZeRO, gloo \
| ZeRO / ours, gloo | ZeRO with no all-reduce, ms |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""


def ours(problem, grads, comm):
    """(step, bytes of masters and moments on this rank)"""
    params = [ca.Parameter(weight.copy()) for weight in problem.weights]
    checks = {"max_grad_norm": MAX_NORM} if problem.clipped else {"skip_nonfinite": False}
    opt = ca.AdamW(params, **OPTIONS, **checks, comm=comm)

    def step():
        ca.accumulate(params, grads)
        assert opt.step().updated

    segments = opt.shard.segments()
    state = [a for s in segments for a in (s.master, *s.states) if a is not s.weight]
    stepper = Stepper(step, lambda i: opt.master(params[i]))
    return problem.checked(stepper), sum(array.nbytes for array in state)


def zero(problem, grads):
    """As `ours`. The gradients lie in one buffer and take one all-reduce, as under DDP at best.

    ZeRO has no masters of its own, so 16-bit weights are copies of its fp32 parameters.
    """
    masters = [torch.from_numpy(w.astype(np.float32)).requires_grad_() for w in problem.weights]
    dtype = getattr(torch, problem.weights[0].dtype.name)
    narrow = [] if dtype == torch.float32 else [master.detach().to(dtype) for master in masters]
    source = torch.from_numpy(np.concatenate([grad.ravel() for grad in grads]))
    flat = torch.from_numpy(source.numpy().copy())  # NumPy's memory has huge pages, as ours does
    for master, grad in zip(masters, flat.split([m.numel() for m in masters]), strict=True):
        master.grad = grad.view_as(master)
    opt = ZeroRedundancyOptimizer(
        masters, torch.optim.AdamW, parameters_as_bucket_view=True, fused=True, **OPTIONS
    )

    @torch.no_grad()
    def step(reduce=True):
        torch.mul(source, 1 / dist.get_world_size(), out=flat)
        if reduce and dist.get_world_size() > 1:
            dist.all_reduce(flat)
        if problem.clipped:
            torch.nn.utils.clip_grad_norm_(masters, MAX_NORM, foreach=True)
        opt.step()
        if narrow:
            torch._foreach_copy_(narrow, masters)

    problem.checked(Stepper(step, lambda i: masters[i].detach().numpy()))
    state = [tensor for entry in opt.optim.state.values() for tensor in entry.values()]
    return step, sum(tensor.nbytes for tensor in state + (masters if narrow else []))


def race_together(comm, steps, rounds):
    """Rank 0 runs the race, whose number of calls depends on its clock, and the others follow."""

    def take(index):
        index = comm.gather_objects(index)[0]
        if index is not None:
            steps[index]()
        return index is not None

    if comm.rank:
        while take(None):
            pass
        return None
    seconds = race(*(lambda i=i: take(i) for i in range(len(steps))), rounds=rounds)
    take(None)
    return seconds


def print_row(args, mpi, gloo, dtype):
    clipped = dtype != "float32"
    problem = Problem(bert_shapes(args.width, args.layers), dtype, False, clipped)
    # These average to 1 and differ in sign, so that the check would notice a missing sum.
    grads = [grad * (1 + 4 * mpi.rank - 2 * (mpi.size - 1)) for grad in problem.grads]
    (on_mpi, our_bytes), (on_gloo, _) = ours(problem, grads, mpi), ours(problem, grads, gloo)
    theirs, their_bytes = zero(problem, grads)
    state = np.max(mpi.gather_objects((our_bytes, their_bytes)), axis=0) / 1e6
    seconds = race_together(mpi, [on_mpi, on_gloo, theirs, lambda: theirs(False)], args.rounds)
    if mpi.rank == 0:
        times = [f"{1e3 * s:.0f}" for s in seconds]
        times.insert(3, f"{seconds[2] / seconds[1]:.2f}×")
        work = "bf16, clipped" if clipped else "fp32, unchecked"
        print("|", " | ".join([work, str(mpi.size), *(f"{mb:.1f}" for mb in state), *times]), "|")


def as_one_rank(args):
    mpi = ca.dist.MpiCommunicator()
    dist.init_process_group("gloo", f"file://{args.store}", rank=mpi.rank, world_size=mpi.size)
    for dtype in "bfloat16", "float32":
        print_row(args, mpi, ca.dist.TorchCommunicator(), dtype)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="default: 1 2")
    for name, default in {"width": 768, "layers": 4, "rounds": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--store", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(*args.ranks, args.width, args.layers, args.rounds) < 1:
        parser.error("every number must be at least 1")
    if args.store:
        return as_one_rank(args)

    print_machine("numba", "torch", "mpi4py")
    shapes = bert_shapes(args.width, args.layers)
    print(
        f"{len(shapes)} tensors, {sum(map(np.prod, shapes)):,} parameters\n\n{HEADER}", flush=True
    )
    for ranks in args.ranks:
        threads = str(max(1, os.cpu_count() // ranks))
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = os.environ | {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": loopback}
        mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks), sys.executable]
        with tempfile.TemporaryDirectory() as folder:
            options = [*sys.argv[1:], "--store", Path(folder) / "store"]
            command = [*mpiexec, "-m", "benchmarks.sharded", *options]
            subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
