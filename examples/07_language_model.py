"""Train a character-level language model: 16-bit weights, fp32 gradient sums, clipped LAMB.

Under `mpiexec -n 2` the ranks share out the micro-batches and the optimizer's state.
"""

import argparse
import contextlib
import signal
import sys
import threading

import numpy as np
from char_model import CONTEXT, CharModel, Corpus
from course import add_training_options, choose_device, positive, read_text, world
from tqdm import tqdm

import cuaccum as ca

MICRO_BATCHES = 4
SAVE_EVERY = 100


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="a UTF-8 file (default: Python's own reference)")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="save there, and resume from there")
    sizes = {
        "steps": 600,
        "batch": 128,
        "width": 256,
        "blocks": 2,
        "held-out": 20000,
        "sample": 300,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    add_training_options(parser)
    parser.add_argument("--stage", type=int, choices=[1, 2], default=1, help="2 also overlaps")
    parser.add_argument("--sparsity", type=float, help="DGC in place of LAMB; 0 sends everything")
    return parser.parse_args(argv)


def optimizer(args, model, comm):
    matrices = [p for p in model.parameters if p.data.ndim == 2]
    vectors = [p for p in model.parameters if p.data.ndim == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    common = {"comm": comm, "stage": args.stage, "overlap": args.stage == 2}
    common |= {"master_dtype": args.master_dtype, "state_dtype": args.state_dtype}
    common["scaler"] = ca.LossScaler() if args.dtype == "float16" else None
    common["bucket_elements"] = 1 << 18  # this model is small
    if args.sparsity is None:
        return ca.Lamb(groups, 0.02, always_adapt=False, max_grad_norm=1.0, **common)
    ramp = {"sparsity": [args.sparsity]} if args.sparsity else {"rampup_begin_step": args.steps}
    return ca.DgcMomentum(groups, 0.05, clip_norm=1.0, **ramp, **common)


def train(args, corpus, model, opt, comm, interrupted):
    """Batches and rates follow from the step count alone, so a resumed run repeats no work."""
    losses, skipped = [], 0
    with tqdm(total=args.steps, initial=opt.step_count, unit="step", disable=comm.rank > 0) as bar:
        while (step := opt.step_count) < args.steps:
            opt.lr = opt.defaults["lr"] * min((step + 1) / 20, 1) * (1 - step / args.steps)
            for first in range(0, MICRO_BATCHES, comm.size):
                tape = ca.Tape(copy=False)  # nothing changes between forward and backward
                micro_batch = first + comm.rank
                with opt.reducing(tape) if args.stage == 2 else contextlib.nullcontext():
                    if micro_batch < MICRO_BATCHES:
                        batch = corpus.batch((step, micro_batch, args.seed), args.batch)
                        loss = model.loss(tape, batch)
                        tape.backward(loss, scale=opt.scaler.scale if opt.scaler else 1.0)
                        losses.append(float(loss.data))
            updated = opt.step(grad_multiplier=comm.size / MICRO_BATCHES).updated  # it averages
            skipped = 0 if updated else skipped + 1
            if skipped == 50:
                sys.exit("error: the gradients have not been finite for 50 steps")
            bar.set_postfix(loss=f"{np.mean(losses[-40:] or [0]):.3f}", refresh=False)
            bar.update(updated)

            stop = any(comm.gather_objects(interrupted.is_set()))
            if args.checkpoint and (stop or (step + 1) % SAVE_EVERY == 0 or step + 1 == args.steps):
                ca.save(args.checkpoint, opt)
            if stop:
                break
    return losses


def main(argv=None):
    args, comm = parse_arguments(argv), world()
    say = print if comm.rank == 0 else lambda *_: None
    corpus = Corpus(read_text(args.text, shortest=1000))
    xp, device = choose_device(comm.rank)
    model = CharModel(xp, corpus.alphabet, args.width, args.blocks, args.dtype)
    try:
        opt = optimizer(args, model, comm)
    except ValueError as error:
        sys.exit(f"error: {error}")
    size = sum(p.data.size for p in model.parameters)
    say(f"{size:,} {args.dtype} parameters on {device}, {comm.size} rank{'s' * (comm.size > 1)}")

    interrupted = threading.Event()  # Ctrl-C takes effect between steps, when all is consistent
    usual_handler = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        if args.checkpoint:
            with contextlib.suppress(FileNotFoundError):
                ca.load(args.checkpoint, opt)
                say(f"resuming after step {opt.step_count}")
        losses = train(args, corpus, model, opt, comm, interrupted)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    finally:
        signal.signal(signal.SIGINT, usual_handler)
    if opt.step_count < args.steps:
        say(f"stopped after step {opt.step_count}" + ", saved" * bool(args.checkpoint))
        sys.exit(130)

    windows = corpus.held_out_windows(args.held_out)
    held_out, bigram = model.mean_loss(windows), corpus.bigram_loss(windows)
    say(f"held-out loss {held_out:.4f} nats per character; bigram baseline {bigram:.4f}\n")
    say(model.sample(corpus.held_out[:CONTEXT], args.sample))
    return losses, held_out, bigram


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # the sample may not fit the terminal's encoding
    main()
