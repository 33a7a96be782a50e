"""The command line: `info`, `check` and `tune`."""

import argparse
import sys
from collections.abc import Sequence

from cuaccum.arrays import FLOATS
from cuaccum.cli import check, info, tune
from cuaccum.cli.options import Refusal, device, positive, seconds, shape
from cuaccum.testing.workload import LAYOUTS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m cuaccum")
    commands = parser.add_subparsers(required=True, dest="command")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    informing = command("info", "show versions, devices and the kernels in use")
    informing.add_argument("--require-gpu", action="store_true", help="fail if there is no GPU")

    checking = command("check", "compare each kernel with float64, in a process of its own")
    checking.add_argument(
        "names", nargs="*", metavar="NAME", help="such as mma, mma-float16 or Lamb (default: all)"
    )
    checking.add_argument("--jobs", type=positive, default=1, help="processes at once (default: 1)")

    tuning = command("tune", "check and time the kernels that compete, and store the winners")
    tuning.add_argument(
        "shapes",
        nargs="*",
        type=shape,
        metavar="SHAPE",
        help="ROWSxINxOUT, or COUNTxROWSxINxOUT for drained micro-batches (default: usual ones)",
    )
    tuning.add_argument("--dtype", choices=[dtype.name for dtype in FLOATS], default="bfloat16")
    tuning.add_argument("--layout", choices=LAYOUTS, help="of the weight (default: both)")
    tuning.add_argument("--rounds", type=positive, default=15, help="of timing (default: 15)")

    for each, limit in (checking, 120.0), (tuning, 300.0):
        each.add_argument("--device", type=device, help="cpu, cuda or cuda:N (default: cuda:0)")
        each.add_argument(
            "--limit", type=seconds, default=limit, help=f"seconds a process (default: {limit:g})"
        )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0 if all is well, 1 if a kernel failed, 2 if the command cannot run."""
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    try:
        if command == "info":
            return info.run(**options)
        return check.run(**options) if command == "check" else tune.run(**options)
    except Refusal as refusal:
        print(f"cuaccum {command}: {refusal}", file=sys.stderr)
        return 2
