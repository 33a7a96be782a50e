"""The host's time for a product and for a fused model: python -m benchmarks.host [--device cuda]

The arrays are so small that the arithmetic takes almost none of it. On a GPU the clock stops
before the card is waited for.
"""

import argparse
import itertools
import statistics
import time
from copy import deepcopy

import torch
import transformers

import cuaccum as ca
import cuaccum.torch as cat
from benchmarks.harness import print_machine
from cuaccum.cli.table import table

WIDTH, ROWS, VOCABULARY = 16, 8, 32


def race(device, rounds, repeats, *contestants):
    """Median seconds a call. They take short turns, so that a change of load falls on all."""
    seconds = [[] for _ in contestants]
    for _ in range(rounds + 1):
        for call, times in zip(contestants, seconds, strict=True):
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            times.append((time.perf_counter() - start) / repeats)
    return [statistics.median(times[1:]) for times in seconds]


def products(device, rounds):
    """Beside the quicker of torch's fp32 and bf16 `addmm_`."""
    x, dy = (torch.randn(ROWS, WIDTH, device=device).bfloat16() for _ in range(2))
    dweight, dbias = torch.zeros(WIDTH, WIDTH, device=device), torch.zeros(WIDTH, device=device)
    ca.linear_grad_add(x, dy, dweight, dbias)
    torch.testing.assert_close(dweight, x.float().T @ dy.float())
    narrow, wide = (dweight.bfloat16(), x.T, dy), (dweight.clone(), x.float().T, dy.float())
    long = torch.randn(4096, 8, device=device).bfloat16()
    lengths = itertools.cycle([long[:rows] for rows in range(1, 65)])
    small = torch.zeros(8, 8, device=device)
    weight, store = ca.Parameter(dweight.bfloat16()), ca.WeightGradStore()

    def deferred():
        store.put(x, dy, weight)
        store.flush()
        store.pop()

    ours = {
        "linear_grad_add": lambda: ca.linear_grad_add(x, dy, dweight),
        "with a bias": lambda: ca.linear_grad_add(x, dy, dweight, dbias),
        "into a Parameter": lambda: ca.linear_grad_add(x, dy, weight),
        "1 to 64 rows in turn": lambda: ca.linear_grad_add(rows := next(lengths), rows, small),
        "put, flush and pop": deferred,
    }
    peers = [lambda out=out, a=a, b=b: out.addmm_(a, b) for out, a, b in (narrow, wide)]
    *seconds, first, second = race(device, rounds, 128, *ours.values(), *peers)
    return [(name, s, min(first, second)) for name, s in zip(ours, seconds, strict=True)]


def tiny_models():
    common = {"vocab_size": VOCABULARY, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    llama = transformers.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=32,
        num_attention_heads=2,
        **common,
    )
    gpt2 = transformers.GPT2Config(n_embd=WIDTH, n_layer=12, n_head=2, n_positions=ROWS, **common)
    return {
        "Llama": transformers.LlamaForCausalLM(llama),
        "GPT-2": transformers.GPT2LMHeadModel(gpt2),
    }


def passes(device, rounds):
    """Four micro-batches and a clearing of the gradients, beside the model as it came."""
    tokens = torch.randint(VOCABULARY, (1, ROWS), device=device)

    def window(model, _optimizer=None):
        for _ in range(4):
            model(tokens).logits.sum().backward()
        model.zero_grad()

    for name, plain in tiny_models().items():
        plain.to(device, torch.bfloat16)
        fused, alone = deepcopy(plain), deepcopy(plain)
        cat.fuse_linears(fused)
        cat.fuse_linears(alone)
        optimizer = cat.AdamW(fused.parameters())
        calls = [lambda m=m, opt=optimizer: window(m, opt) for m in (fused, alone, plain)]
        ours, unadopted, theirs = (s / 4 for s in race(device, rounds, 1, *calls))
        yield f"{name}, forward and backward", ours, theirs
        yield "with no optimizer of ours", unadopted, theirs


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args(arguments)
    device = torch.device(options.device)
    print_machine("torch", "transformers")
    if device.type == "cuda":
        print(torch.cuda.get_device_name(device))
    rows = [*products(device, options.rounds), *passes(device, options.rounds)]
    lines = [(name, f"{a * 1e6:.1f}", f"{b * 1e6:.1f}", f"{a / b:.2f}") for name, a, b in rows]
    print(table([("host time", "ours, µs", "torch, µs", "ratio"), *lines], numeric=(1, 2, 3)))


if __name__ == "__main__":
    main()
