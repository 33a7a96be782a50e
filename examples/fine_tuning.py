"""What the examples that fine-tune a language model share: options, the model and its data."""

import argparse
import sys

import torch
from course import add_training_options, positive, read_text
from transformers import AutoModelForCausalLM, AutoTokenizer

HELD_OUT = 8  # sequences


def make_parser(description, lr):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", nargs="?", help="a UTF-8 file (default: Python's own reference)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--length", type=positive, default=64, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=lr)
    add_training_options(parser)
    return parser


def prepare(parser, argv):
    """The arguments, the model in bf16, and the sequences to train on and to measure on."""
    args = parser.parse_args(argv)
    if args.length < 2 or not 0 < args.lr <= 1:
        parser.error("--length must be at least 2, and --lr above 0 and at most 1")
    text = read_text(args.text, shortest=1000)
    torch.manual_seed(args.seed)
    model, tokenizer = load(args.model)
    if args.length > (longest := getattr(model.config, "max_position_embeddings", args.length)):
        sys.exit(f"error: --length is {args.length}, but {args.model} takes at most {longest}")
    return args, model, *split(tokenizer(text, verbose=False).input_ids, args.length)


def formats(args):
    return {"master_dtype": args.master_dtype, "state_dtype": args.state_dtype}


def load(name):
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        return model, AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {name}: {str(error).splitlines()[0]}")


def split(tokens, length):
    """Sequences to train on and, from the end of the text, sequences to measure on."""
    if len(tokens) < (needed := 2 * HELD_OUT * length):
        sys.exit(f"error: the text has {len(tokens)} tokens, but at least {needed} are needed")
    sequences = torch.tensor(tokens).unfold(0, length, length)
    return sequences[:-HELD_OUT], sequences[-HELD_OUT:]


def loss_of(model, sequences):
    sequences = sequences.to(model.device)
    return model(input_ids=sequences, labels=sequences).loss


@torch.no_grad()
def measure(model, sequences):
    return loss_of(model.eval(), sequences).item()
