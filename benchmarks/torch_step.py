"""A whole training step beside plain torch: python -m benchmarks.torch_step [--help]

A bf16 transformer block takes 8 micro-batches, whose gradients are summed in fp32, clipped, and
given to AdamW on fp32 masters. Both sides must take the same first step before they are timed.
"""

import argparse
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from itertools import product
from pathlib import Path

import torch
from torch import nn

import cuaccum.torch as cat
from benchmarks.harness import print_machine, race
from benchmarks.plain_torch import MasterAdamW

MICRO_BATCHES, HEAD = 8, 64
BF16 = torch.bfloat16
STATUS = Path("/proc/self/status")
LINE = "{:>5} {:>6} {:>8}" + 4 * " {:>15}"
ADAMW = {"lr": 1e-4, "weight_decay": 0.01}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class Training:
    max_norm = 0.01  # low enough to clip at every size

    def __init__(self, width, tokens):
        torch.manual_seed(0)
        self.model = Block(width).to(BF16)
        self.weights = list(self.model.parameters())
        self.batches = torch.randn(MICRO_BATCHES, 2, 1, tokens, width).to(BF16)

    def backward(self):
        for x, target in self.batches:
            loss = nn.functional.mse_loss(self.model(x).float(), target.float())
            (loss / MICRO_BATCHES).backward()


class Ours(Training):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        cat.fuse_linears(self.model)
        self.opt = cat.AdamW(self.weights, **ADAMW, max_grad_norm=self.max_norm)

    def step(self):
        self.backward()
        self.opt.step()

    def state(self):
        saved = self.opt.state_dict()["state"].values()
        return map(self.opt.master, self.weights), (entry["exp_avg"] for entry in saved)


class Plain(Training):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.opt = MasterAdamW(self.weights, **ADAMW)

    def step(self):
        self.backward()
        self.opt.step(self.max_norm)

    def state(self):
        return self.opt.masters, (self.opt.inner.state[m]["exp_avg"] for m in self.opt.masters)


def error(values, exact):
    return float((values - exact).norm() / exact.norm())


def checked_pair(*sizes):
    pair, results = (Ours(*sizes), Plain(*sizes)), []
    start = nn.utils.parameters_to_vector(pair[0].weights).detach()
    for side in pair:
        side.step()
        masters, moments = map(nn.utils.parameters_to_vector, side.state())
        results.append((masters - start, moments))
    moves, moments = map(error, *results)
    # Adam's first move is about the gradient's sign, which rounding flips where it is near zero.
    assert moves < 0.1, f"the masters' moves differ by {moves:.1%}"
    assert moments < 0.01, f"the clipped gradients differ by {moments:.1%}"
    return pair


def cpu_seconds(step):
    """Summed over threads. Other programs disturb it less than they do the clock."""
    start = time.process_time()
    step()
    return time.process_time() - start


def _megabytes(field):
    """Not getrusage, whose peak a child inherits from its parent."""
    return int(re.search(rf"{field}:\s*(\d+)", STATUS.read_text())[1]) * 1.024e-3


def _peak_megabytes(side, *sizes):
    side(HEAD, 1).step()  # loads the libraries and kernels
    before, training = _megabytes("VmRSS"), side(*sizes)
    for _ in range(3):
        training.step()
    return _megabytes("VmHWM"), _megabytes("VmHWM") - before


def peak_megabytes(side, *sizes):
    """The most resident memory of a fresh process, with and without its libraries. Linux only."""
    if not STATUS.exists():
        return torch.nan, torch.nan
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak_megabytes, side, *sizes).result()


def sum_errors(width, tokens):
    """One layer's gradient sum against fp64: on its bf16 x and dy, and on those before rounding."""
    training, recorded = Training(width, tokens), []
    layer = training.model.float().up

    def record(_, inputs, y):
        y.register_hook(lambda dy: recorded.append((inputs[0].detach(), dy)))

    training.batches = training.batches.float()
    with layer.register_forward_hook(record):
        training.backward()
    rounded = [(x.to(BF16), dy.to(BF16)) for x, dy in recorded]
    exact = [sum(dy[0].double().T @ x[0].double() for x, dy in p) for p in (rounded, recorded)]

    layer.zero_grad()
    in_bf16, added, ours = (deepcopy(layer).to(BF16) for _ in range(3))
    added.weight.grad_dtype = torch.float32
    cat.fuse_linears(ours)
    errors = {}
    ways = {"torch, bf16 .grad": in_bf16, "torch, fp32 .grad": added, "ours": ours}
    for name, copy in ways.items():
        for x, dy in rounded:
            copy(x).backward(dy)
        errors[name] = [error(copy.weight.grad, reference) for reference in exact]
    return errors


def print_row(width, tokens, rounds):
    steps = [side.step for side in checked_pair(width, tokens)]
    ours, theirs = race(*steps, rounds=rounds)
    cpu = [1e3 * cpu_seconds(step) for step in steps]
    del steps
    peaks = zip(*(peak_megabytes(side, width, tokens) for side in (Ours, Plain)), strict=True)
    pairs = (f"{a:.0f} / {b:.0f}" for a, b in [(1e3 * ours, 1e3 * theirs), cpu, *peaks])
    print(LINE.format(width, tokens, f"{theirs / ours:.2f}x", *pairs), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[1024, 2048])
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 128, 512])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if min(args.rounds, *args.widths, *args.tokens) < 1 or any(w % HEAD for w in args.widths):
        parser.error(f"sizes must be positive, and widths multiples of {HEAD}")

    print_machine("numba", "torch")
    print(f"\n{MICRO_BATCHES} micro-batches of `tokens` each. Pairs are ours / torch's.")
    titles = "speed-up", "step, ms", "CPU time, ms", "peak, MB", "less libraries"
    print(LINE.format("width", "tokens", *titles))
    for sizes in product(args.widths, args.tokens):
        print_row(*sizes, args.rounds)

    width, tokens = args.widths[0], args.tokens[0]
    print(
        f"\nRelative error of a layer's gradient sum against fp64: width {width}, {tokens} tokens"
    )
    print(f"{'':18} {'same bf16 inputs':>17} {'unrounded inputs':>17}")
    for name, (same, unrounded) in sum_errors(width, tokens).items():
        print(f"{name:18} {same:17.1e} {unrounded:17.1e}")


if __name__ == "__main__":
    main()
