"""A whole bf16 training step on a GPU, beside plain torch: python -m benchmarks.gpu_training

Both sides sum 4 micro-batches in fp32, clip, and give them to AdamW on fp32 masters. The clock runs
from the first call until the card is idle. The exit status is 1 if a row failed.
"""

import argparse
import gc
import statistics
import sys
import time
import traceback
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

import cuaccum.torch as cat
from benchmarks.gpu_models import Gpt2, LlamaBlocks
from benchmarks.harness import processor
from benchmarks.plain_torch import MasterAdamW
from cuaccum.testing.isolation import describe

MODELS = {"GPT-2": Gpt2, "Llama": LlamaBlocks}
TOY_MODELS = {"GPT-2": partial(Gpt2, 8, 4, 1, 16), "Llama": partial(LlamaBlocks, 16, 4, 1, 24)}
MICRO_BATCHES, MAX_NORM = 4, 0.01  # low enough to clip at every size
ADAMW = {"lr": 1e-4, "weight_decay": 0.01}
_STEPS_IN_A_ROUND, _SAMPLE = 2, 2**16
_LINE = "{:<6} {:>5} {:<9} {:>8} {:>17} {:>15} {:>15}"


class Training:
    def __init__(self, make_model, rows, device):
        torch.manual_seed(0)
        with torch.device(device):
            self.model = make_model().bfloat16()
            self.batches = [self.model.batch(rows) for _ in range(MICRO_BATCHES)]
        self.weights = list(self.model.parameters())

    def backward(self):
        for batch in self.batches:
            (self.model(*batch) / MICRO_BATCHES).backward()


class Ours(Training):
    def __init__(self, *setting):
        super().__init__(*setting)
        cat.fuse_linears(self.model)
        self.opt = cat.AdamW(self.weights, **ADAMW, max_grad_norm=MAX_NORM)

    def step(self):
        self.backward()
        self.opt.step()

    def masters(self):
        return map(self.opt.master, self.weights)


class Plain(Training):
    def __init__(self, make_model, rows, device):
        super().__init__(make_model, rows, device)
        self.opt = MasterAdamW(self.weights, **ADAMW, capturable=device != "cpu")

    def step(self):
        self.backward()
        self.opt.step(MAX_NORM)

    def masters(self):
        return self.opt.masters


class Measured(NamedTuple):
    seconds: float
    host_seconds: float  # until the last call returned
    peak_bytes: int
    moves: list[torch.Tensor]  # of a sample of each master, in the first two steps


def _sample(tensors):
    return [tensor.detach().flatten()[:_SAMPLE].to("cpu", torch.float64) for tensor in tensors]


def _captured(step):
    """Takes one step, and returns what replays the next."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def _start_counting_memory(device):
    """Returns what gives the peak from now on: torch's, and all that CuPy's pool has taken."""
    gc.collect()
    if device == "cpu":
        return lambda: 0
    import cupy

    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return lambda: torch.cuda.max_memory_allocated() + pool.total_bytes()


def measure(side, make_model, rows, captured, device, rounds):
    peak, wait = _start_counting_memory(device), torch.get_device_module(device).synchronize
    training = side(make_model, rows, device)
    start, step = _sample(training.weights), training.step
    if captured:
        step = _captured(step)
    else:
        step()
    step()
    moves = [now - then for now, then in zip(_sample(training.masters()), start, strict=True)]
    samples = []
    for _ in range(rounds):
        wait()
        began = time.perf_counter()
        for _ in range(_STEPS_IN_A_ROUND):
            step()
        queued = time.perf_counter()
        wait()
        samples.append((time.perf_counter() - began, queued - began))
    medians = (statistics.median(each) / _STEPS_IN_A_ROUND for each in zip(*samples, strict=True))
    return Measured(*medians, peak(), moves)


def require_agreement(ours, theirs):
    """Adam's first moves are about the gradients' signs, which rounding flips near zero."""
    for name, a, b, most in [
        ("all masters", torch.cat(ours), torch.cat(theirs), 0.25),
        *((f"master {i}", a, b, 0.9) for i, (a, b) in enumerate(zip(ours, theirs, strict=True))),
    ]:
        if not (a - b).norm() <= most * b.norm():
            raise AssertionError(f"the moves of {name} differ by {(a - b).norm() / b.norm():.0%}")


def compare(*setting):
    ours, theirs = (measure(side, *setting) for side in (Ours, Plain))
    require_agreement(ours.moves, theirs.moves)
    return (
        f"{theirs.seconds / ours.seconds:.3f}x",
        f"{1e3 * ours.seconds:.1f} / {1e3 * theirs.seconds:.1f}",
        f"{1e3 * ours.host_seconds:.1f} / {1e3 * theirs.host_seconds:.1f}",
        f"{ours.peak_bytes / 1e6:.0f} / {theirs.peak_bytes / 1e6:.0f}",
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_training", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[512, 2048, 8192])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--toy", action="store_true", help="tiny models on the CPU, eager only")
    options = parser.parse_args(arguments)
    if min(options.rounds, *options.rows) < 1:
        parser.error("--rows and --rounds must be positive")
    if not (options.toy or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} can use no GPU")
    models, device = (TOY_MODELS, "cpu") if options.toy else (MODELS, "cuda")
    card = "no GPU" if options.toy else torch.cuda.get_device_name()
    print(f"{card}; {processor()}; torch {torch.__version__}. Pairs are ours / torch's.")
    print(_LINE.format("model", "rows", "", "speed-up", "step, ms", "host, ms", "peak, MB"))

    failed = False
    # Captures come last, as one that fails can ruin the process.
    modes = ["eager"] if options.toy else ["eager", "captured"]
    for mode, name, rows in product(modes, models, options.rows):
        try:
            cells = compare(models[name], rows, mode == "captured", device, options.rounds)
        except Exception as error:
            traceback.print_exc()
            failed, cells = True, (f"FAILED: {describe(error)}", "", "", "")
        print(_LINE.format(name, rows, mode, *cells).rstrip(), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
