"""A clipped step in each compact format, beside full state: python -m benchmarks.compact

If torchao is installed, its 8-bit AdamW is timed too, on bf16 weights and gradients with no master.
"""

import argparse
import importlib.util

import numpy as np
import torch

from benchmarks.cpu_peers import MAX_NORM, OPTIONS
from benchmarks.cpu_steps import Problem
from benchmarks.harness import print_machine, race
from benchmarks.shapes import bert_shapes
from cuaccum.cli.table import table

FORMATS = [{"master_dtype": "int16", "state_dtype": s} for s in ("float32", "bfloat16", "int8")]


def torchao_step(problem):
    from torchao.optim import AdamW8bit

    weights = [torch.from_numpy(w.astype(np.float32)).bfloat16() for w in problem.weights]
    for weight, grad in zip(weights, problem.grads, strict=True):
        weight.requires_grad_().grad = torch.from_numpy(grad).bfloat16()
    opt = AdamW8bit(weights, **OPTIONS)

    def step():
        torch.nn.utils.clip_grad_norm_(weights, MAX_NORM, foreach=True)
        opt.step()

    return step


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"width": 768, "layers": 12, "rounds": 15}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args(arguments)
    print_machine("numba", "torchao")
    rows = [("rule", "state", "ms", "beside full state")]
    for rule in "AdamW", "LAMB":
        problem = Problem(bert_shapes(args.width, args.layers), "bfloat16", rule == "LAMB", True)
        steps = {"full": problem.ours()}
        steps |= {", ".join(formats.values()): problem.ours(**formats) for formats in FORMATS}
        if rule == "AdamW" and importlib.util.find_spec("torchao"):
            steps["torchao's 8 bits"] = torchao_step(problem)
        seconds = race(*steps.values(), rounds=args.rounds)
        for name, taken in zip(steps, seconds, strict=True):
            rows.append((rule, name, f"{1e3 * taken:.1f}", f"{seconds[0] / taken:.2f}"))
        del steps
    print(table(rows, numeric=(2, 3)))


if __name__ == "__main__":
    main()
