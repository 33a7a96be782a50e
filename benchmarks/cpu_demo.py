"""The demo's whole training step, beside the same model in eager torch."""

import sys
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import cuaccum as ca
from benchmarks.cpu_peers import timm_lamb_class
from benchmarks.harness import Result, busy_neighbour, race

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from char_model import CharModel, Corpus
from course import read_text

MICRO_BATCHES, BATCH, WIDTH, BLOCKS = 4, 128, 256, 2  # the demo's defaults
OPTIONS = {"lr": 0.01, "max_grad_norm": 1.0, "always_adapt": False}


def _groups(parameters):
    matrices, vectors = ([p for p in parameters if p.data.ndim == n] for n in (2, 1))
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


def _ours(model, batches):
    optimizer = ca.Lamb(_groups(model.parameters), **OPTIONS)
    batches = cycle(batches)

    def step():
        for windows in islice(batches, MICRO_BATCHES):
            tape = ca.Tape(copy=False)
            loss = model.loss(tape, windows)
            tape.backward(loss)
        optimizer.step(grad_multiplier=1 / MICRO_BATCHES)
        return float(loss.data)

    return step


def _torch_loss(model, twins, windows):
    def linear(x, weight, bias):
        return torch.addmm(twins[bias], x, twins[weight])

    h = linear(
        functional.embedding(windows[:, :-1], twins[model.embedding]).flatten(1), *model.entry
    )
    for gain, up, down in model.blocks:
        normal = functional.layer_norm(h, (WIDTH,), twins[gain])
        h = h + linear(functional.gelu(linear(normal, *up)), *down)
    h = linear(functional.layer_norm(h, (WIDTH,)), *model.exit)
    return functional.cross_entropy((h @ twins[model.embedding].T).float(), windows[:, -1])


def _theirs(model, batches, dtype):
    """In bf16, gradients are summed in fp32 and the optimizer has masters, as with us."""
    masters = [torch.tensor(p.data.astype(np.float32)) for p in model.parameters]
    weights = [master.to(dtype).requires_grad_() for master in masters]  # in fp32, the masters
    twins = dict(zip(model.parameters, weights, strict=True))
    for weight in weights:
        weight.grad_dtype = torch.float32
    optimizer = timm_lamb_class()(_groups(masters), foreach=True, **OPTIONS)
    batches = cycle(map(torch.from_numpy, batches))

    def step():
        for windows in islice(batches, MICRO_BATCHES):
            loss = _torch_loss(model, twins, windows)
            (loss / MICRO_BATCHES).backward()
        for master, weight in zip(masters, weights, strict=True):
            master.grad = weight.grad
        optimizer.step()
        with torch.no_grad():
            if dtype != torch.float32:
                torch._foreach_copy_(weights, masters)
        for weight in weights:
            weight.grad = None
        return loss.item()

    return step


def _contest(dtype, note="", target=None, rounds=15):
    corpus = Corpus(read_text(None, shortest=1000))
    batches = [corpus.batch(seed, BATCH) for seed in range(1000)]
    model = CharModel(np, corpus.alphabet, WIDTH, BLOCKS, "bfloat16")
    theirs = _theirs(model, batches, dtype)
    ours = _ours(model, batches)
    for _ in range(3):
        np.testing.assert_allclose(ours(), theirs(), rtol=5e-3)
    peer = f"eager torch, {'bf16' if dtype == torch.bfloat16 else 'all in fp32'}"
    return Result(
        f"the demo's training step{note}", peer, *race(ours, theirs, rounds=rounds), target
    )


def demo():
    # Torch's bf16 products are slow without AVX-512, so fp32 is often its best setting.
    results = _contest(torch.float32), _contest(torch.bfloat16, rounds=5)
    closest, other = sorted(results, key=lambda result: result.ratio)
    return [closest._replace(target=1.2), other]


def busy_demo():
    with busy_neighbour():
        return [_contest(torch.float32, ", busy")]
