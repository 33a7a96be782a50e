"""Fine-tune a language model from the Hugging Face hub, with bf16 weights and fp32 gradient sums.

Two lines differ from plain PyTorch: `fuse_linears`, and the optimizer.
"""

import torch
from fine_tuning import formats, loss_of, make_parser, measure, prepare

import cuaccum.torch as cat

MICRO_BATCHES = 4
REPORT_EVERY = 5


def main(argv=None):
    args, model, training, held_out = prepare(make_parser(__doc__, lr=1e-4), argv)
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    fused = cat.fuse_linears(model)
    opt = cat.AdamW(model.parameters(), lr=args.lr, max_grad_norm=1.0, **formats(args))

    schedule = torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.0, total_iters=args.steps)
    print(f"{args.model} in {model.dtype} on {model.device}, {len(fused)} layers fused")
    losses = [measure(model, held_out)]
    print(f"step   0  held-out loss {losses[0]:.3f}")
    for step in range(1, args.steps + 1):
        model.train()
        for index in torch.randint(len(training), (MICRO_BATCHES, 1)):
            loss_of(model, training[index]).backward()
        opt.step(grad_multiplier=1 / MICRO_BATCHES)  # the next backward pass starts afresh
        schedule.step()
        if step % REPORT_EVERY == 0 or step == args.steps:
            losses.append(measure(model, held_out))
            print(f"step {step:3}  held-out loss {losses[-1]:.3f}", flush=True)
    return losses


if __name__ == "__main__":
    main()
