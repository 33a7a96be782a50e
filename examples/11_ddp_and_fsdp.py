"""Fine-tune in bf16 on several ranks, with the same two lines, and resume where a run stopped.

    torchrun --nproc-per-node 2 examples/11_ddp_and_fsdp.py --with ddp --folder run
    torchrun --nproc-per-node 2 examples/11_ddp_and_fsdp.py --with fsdp --folder run

`ddp` is transformers' Trainer with AdamW. `fsdp` is a plain loop with FSDP2 and LAMB.
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from course import positive
from fine_tuning import formats, loss_of, make_parser, measure, prepare
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import cuaccum.torch as cat

MICRO_BATCHES = 2


def with_trainer(model, training, args):
    class Stop(TrainerCallback):
        def on_step_end(self, _, state, control, **__):
            control.should_training_stop = control.should_save = state.global_step >= args.stop

    arguments = TrainingArguments(
        args.folder,
        max_steps=args.steps,
        learning_rate=args.lr,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=MICRO_BATCHES,
        use_cpu=not torch.cuda.is_available(),
        seed=args.seed,
        disable_tqdm=True,
    )
    options = Trainer.get_optimizer_cls_and_kwargs(arguments)[1]  # its rate, betas and epsilon
    cat.fuse_linears(model)
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in training],
        optimizer_cls_and_kwargs=(cat.AdamW, options | formats(args)),
        callbacks=[Stop()],
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.folder))


def with_fsdp(model, training, args):
    for block in model.modules():
        if type(block).__name__ in model._no_split_modules:  # noqa: SLF001
            fully_shard(block)
    fully_shard(model)

    cat.fuse_linears(model)
    opt = cat.Lamb(model.parameters(), lr=args.lr, max_grad_norm=1.0, **formats(args))

    def state():
        return dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))

    if (args.folder / ".metadata").exists():
        dcp.load(saved := state(), checkpoint_id=args.folder)
        set_state_dict(model, opt, model_state_dict=saved["model"], optim_state_dict=saved["opt"])
    model.train()
    for step in range(opt.step_count, args.stop):
        torch.manual_seed(hash((args.seed, step, dist.get_rank())))  # batches and dropout
        for index in torch.randint(len(training), (MICRO_BATCHES, 1)):
            loss_of(model, training[index]).backward()
        opt.lr = args.lr * (1 - step / args.steps)
        opt.step(grad_multiplier=1 / MICRO_BATCHES)
    dcp.save(state(), checkpoint_id=args.folder)


def main(argv=None):
    parser = make_parser(__doc__, lr=3e-4)
    parser.add_argument("--with", dest="engine", choices=["ddp", "fsdp"], required=True)
    parser.add_argument("--folder", type=Path, required=True, help="for checkpoints")
    parser.add_argument("--stop", type=positive, help="save and stop after this step")
    args, model, training, held_out = prepare(parser, argv)
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    args.stop, args.folder = min(args.stop or args.steps, args.steps), args.folder / args.engine
    args.folder.mkdir(parents=True, exist_ok=True)
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        model.cuda()
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    before = measure(model, held_out)
    (with_trainer if args.engine == "ddp" else with_fsdp)(model, training, args)
    after = measure(model, held_out)
    if dist.get_rank() == 0:
        print(f"held-out loss {before:.6f} untrained, and {after:.6f} after step {args.stop}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
