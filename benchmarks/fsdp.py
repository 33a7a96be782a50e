"""The step on FSDP2's shards, beside torch's clipping and fused AdamW:

    torchrun --nproc-per-node 2 -m benchmarks.fsdp

Both sides have fp32 shards of transformer blocks under a bf16 policy. The first row is the step
alone, on gradients that a backward pass has left. The second includes that pass.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import cuaccum.torch as cat
from benchmarks.harness import print_machine
from benchmarks.torch_step import ADAMW, BF16, Block
from cuaccum.cli.table import table

MAX_NORM = 0.01  # low enough to clip


class Side:
    def __init__(self, args, device, ours):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(Block(args.width) for _ in range(args.layers))).to(device)
        for unit in *self.model, self.model:
            fully_shard(unit, mp_policy=MixedPrecisionPolicy(BF16, reduce_dtype=torch.float32))
        torch.manual_seed(dist.get_rank())
        self.x, self.ours = torch.randn(1, args.tokens, args.width, device=device), ours
        self.weights, self.seconds = list(self.model.parameters()), []
        if ours:
            cat.fuse_linears(self.model)
            self.opt = cat.AdamW(self.weights, **ADAMW, max_grad_norm=MAX_NORM)
        else:
            self.opt = torch.optim.AdamW(self.weights, **ADAMW, fused=True)

    def now(self):
        torch.get_device_module(self.x.device).synchronize()
        dist.barrier()
        return time.perf_counter()

    def train(self):
        start = self.now()
        self.model(self.x).float().square().mean().backward()
        middle = self.now()
        if not self.ours:
            nn.utils.clip_grad_norm_(self.weights, MAX_NORM, foreach=True)
        self.opt.step()
        end = self.now()
        self.held = self.bytes_held()
        self.opt.zero_grad()
        self.seconds.append((end - middle, end - start))

    def field(self, name):
        return torch.cat([self.opt.state[p][name].to_local().flatten() for p in self.weights])

    def bytes_held(self):
        """Weights, gradients and state. The first step's is kept, as reading `state` costs ours."""
        if self.seconds:
            return self.held
        state = [v for entry in self.opt.state.values() for k, v in entry.items() if k != "step"]
        tensors = [*self.weights, *(p.grad for p in self.weights), *state]
        return sum(tensor.to_local().nbytes for tensor in tensors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"width": 768, "layers": 6, "tokens": 32, "rounds": 15}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args, device = parser.parse_args(), torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    sides = Side(args, device, True), Side(args, device, False)
    for turn in range(2 + args.rounds):
        for side in sides:
            side.train()
        if turn == 0:
            ours, theirs = (side.field("exp_avg") for side in sides)
            assert (ours - theirs).norm() < 0.02 * theirs.norm(), "the two sides' steps differ"
    held = [None] * dist.get_world_size()
    dist.all_gather_object(held, [side.held for side in sides])
    if dist.get_rank() == 0:
        print_machine("numba", "torch")
        count = sum(p.numel() for p in sides[0].weights)
        print(f"{count:,} parameters on {len(held)} ranks, on {device.type}")
        rows = [("", "ours", "torch", "torch / ours")]
        for i, name in enumerate(["step, ms", "with forward and backward, ms"]):
            a, b = (1e3 * statistics.median(s[i] for s in side.seconds[2:]) for side in sides)
            rows.append((name, f"{a:.1f}", f"{b:.1f}", f"{b / a:.2f}"))
        for rank, (a, b) in enumerate(held):
            rows.append(
                (f"held on rank {rank}, MB", f"{a / 1e6:.0f}", f"{b / 1e6:.0f}", f"{b / a:.2f}")
            )
        print(table(rows, numeric=(1, 2, 3)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
