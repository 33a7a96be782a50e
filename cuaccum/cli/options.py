"""Command-line values, parsed and checked."""

import math
import re
from argparse import ArgumentTypeError

from cuaccum.arrays import CPU
from cuaccum.testing.workload import Shape


class Refusal(Exception):
    """A command cannot run as it was asked to. The message is for the user."""


def device(text: str) -> int:
    if text == "cpu":
        return CPU
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", text):
        return int(match[1] or 0)
    raise ArgumentTypeError(f"must be cpu, cuda or cuda:N, not {text!r}")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"must be a finite number of seconds above 0, not {text!r}")
    return float(text)


def shape(text: str) -> Shape:
    if not re.fullmatch(r"([1-9][0-9]*x){2,3}[1-9][0-9]*", text):
        raise ArgumentTypeError(
            f"must be ROWSxINxOUT or COUNTxROWSxINxOUT, such as 4096x1024x4096, not {text!r}"
        )
    *count, rows, inputs, outputs = map(int, text.split("x"))
    return Shape(rows, inputs, outputs, count[0] if count else 1)
