"""An op of your own: causal attention, and a small transformer trained with it.

The tape has no attention, but `tape.op` takes any function that returns its result and the route
from the result's gradient to the inputs'. Attention is p = softmax(q·kᵀ/√d) and y = p·v, with each
position blind to later ones. Backwards, the two products go as in a linear layer, and the softmax
turns dp into p·(dp − Σ p·dp). Masked scores have p = 0, so the mask needs no rule of its own.

A derivative written by hand wants a check: torch differentiates the same model in float64.
"""

import argparse

import numpy as np
import torch
from char_model import Corpus
from course import choose_device, positive, read_text, relative_error, to_host
from torch.nn import functional

import cuaccum as ca

HEADS = 4


def causal_attention(xp):
    def attention(q, k, v):
        """Each is [batch, time, heads, d]. Like the tape's own ops, it computes in fp32."""
        dtype, times, scale = q.dtype, xp.arange(q.shape[1]), q.shape[-1] ** -0.5
        q, k, v = (a.astype("float32").swapaxes(1, 2) for a in (q, k, v))
        scores = xp.where(times[:, None] >= times, q @ k.swapaxes(2, 3) * scale, -np.inf)
        p = xp.exp(scores - scores.max(axis=-1, keepdims=True))
        p /= p.sum(axis=-1, keepdims=True)

        def route(dy):
            dy = dy.astype("float32").swapaxes(1, 2)
            dp = dy @ v.swapaxes(2, 3)
            ds = p * (dp - (p * dp).sum(axis=-1, keepdims=True)) * scale
            grads = ds @ k, ds.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ dy
            return [grad.swapaxes(1, 2) for grad in grads]

        return (p @ v).swapaxes(1, 2).astype(dtype), route

    return attention


def make_weights(xp, dtype, alphabet, args):
    rng, width = np.random.default_rng(0), HEADS * args.head_width
    shapes = {"token": (alphabet, width), "position": (args.context, width)}
    for i in range(args.blocks):
        shapes |= {f"{name}{i}": (width, width) for name in ("q", "k", "v", "out")}
        shapes |= {f"up{i}": (width, 4 * width), f"down{i}": (4 * width, width)}
    values = {name: rng.normal(0, width**-0.5 / 2, shape) for name, shape in shapes.items()}
    return {name: ca.Parameter(xp.asarray(v.astype(dtype)), name) for name, v in values.items()}


def transformer(tape, attention, w, windows, blocks):
    """The loss of predicting each character of `windows` from those before it."""
    tokens, labels = windows[:, :-1], windows[:, 1:]
    h = tape.add(tape.embedding(tokens, w["token"]), w["position"])
    for i in range(blocks):
        x, heads = tape.layer_norm(h), (*tokens.shape, HEADS, -1)
        q, k, v = (tape.reshape(tape.linear(x, w[f"{name}{i}"]), heads) for name in "qkv")
        mixed = tape.reshape(tape.op(attention, q, k, v), (*tokens.shape, -1))
        h = tape.add(h, tape.linear(mixed, w[f"out{i}"]))
        hidden = tape.gelu(tape.linear(tape.layer_norm(h), w[f"up{i}"]))
        h = tape.add(h, tape.linear(hidden, w[f"down{i}"]))
    return tape.cross_entropy(tape.linear(tape.layer_norm(h), w["token"], layout="out_in"), labels)


def torch_gradients(weights, windows, blocks):
    w = {name: torch.tensor(to_host(p.data)).double() for name, p in weights.items()}
    w = {name: weight.requires_grad_() for name, weight in w.items()}
    tokens, labels = torch.tensor(windows[:, :-1]), torch.tensor(windows[:, 1:])
    h = w["token"][tokens] + w["position"]
    for i in range(blocks):
        x = functional.layer_norm(h, h.shape[-1:])
        qkv = ((x @ w[f"{name}{i}"]).unflatten(2, (HEADS, -1)).transpose(1, 2) for name in "qkv")
        mixed = functional.scaled_dot_product_attention(*qkv, is_causal=True)
        h = h + mixed.transpose(1, 2).flatten(2) @ w[f"out{i}"]
        x = functional.layer_norm(h, h.shape[-1:])
        h = h + functional.gelu(x @ w[f"up{i}"]) @ w[f"down{i}"]
    logits = functional.layer_norm(h, h.shape[-1:]) @ w["token"].T
    functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    return {name: weight.grad.numpy() for name, weight in w.items()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"steps": 600, "batch": 32, "context": 32, "head-width": 16, "blocks": 2}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    args, (xp, device) = parser.parse_args(argv), choose_device()
    corpus, rng = Corpus(read_text(None, shortest=0)), np.random.default_rng(0)
    if args.context >= len(corpus.held_out):
        parser.error(f"--context must be below {len(corpus.held_out)}, the held-out text's length")

    def draw(codes, count):
        windows = np.lib.stride_tricks.sliding_window_view(codes, args.context + 1)
        return windows[rng.integers(len(windows), size=count)]

    def loss(tape, weights, windows):
        return transformer(tape, causal_attention(xp), weights, xp.asarray(windows), args.blocks)

    tape, windows = ca.Tape(), draw(corpus.train, args.batch)
    weights = make_weights(xp, "float32", len(corpus.alphabet), args)
    tape.backward(loss(tape, weights, windows))
    exact = torch_gradients(weights, windows, args.blocks)
    errors = {name: relative_error(p.main_grad, exact[name]) for name, p in weights.items()}
    print(f"fp32 gradients on {device} beside torch's: within {max(errors.values()):.1e}\n")

    weights = make_weights(xp, "bfloat16", len(corpus.alphabet), args)
    opt, losses = ca.AdamW(list(weights.values()), max_grad_norm=1.0), []
    for step in range(args.steps):
        tape, opt.lr = ca.Tape(), 0.01 * min((step + 1) / 20, 1) * (1 - step / args.steps)
        tape.backward(result := loss(tape, weights, draw(corpus.train, args.batch)))
        opt.step()
        losses.append(float(result))
        if step % 100 == 0:
            print(f"step {step:4}, in bf16: loss {losses[-1]:.3f}")

    batches = [draw(corpus.held_out, args.batch) for _ in range(min(args.steps, 16))]
    held_out = np.mean([float(loss(ca.Tape(), weights, windows)) for windows in batches])
    pairs = np.lib.stride_tricks.sliding_window_view(np.concatenate(batches), 2, axis=1)
    bigram = corpus.bigram_loss(pairs.reshape(-1, 2))
    print(f"\nheld-out loss {held_out:.3f} nats per character; bigram baseline {bigram:.3f}")
    return errors, losses, held_out, bigram


if __name__ == "__main__":
    main()
