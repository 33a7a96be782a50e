"""A small reverse-mode autograd tape."""

from cuaccum.tape.ops import Tape
from cuaccum.tape.variable import Variable

__all__ = ["Tape", "Variable"]
