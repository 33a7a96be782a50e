"""A call's launches, worked out once with blanks for its addresses and rows."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuaccum.arrays import round_up
from cuaccum.backend import Launch, Stream
from cuaccum.cuda.device import Gpu
from cuaccum.signals import SignalsHeld

MAP_WORDS = 16
_ALIGNMENT = 256


class Blank(int):
    """Stands for `numbers[index] + offset`. Its own value is one of those that it can stand for."""

    index: int
    offset: int

    def __new__(cls, example: int, index: int, offset: int = 0) -> "Blank":
        blank = super().__new__(cls, example)
        blank.index, blank.offset = index, offset
        return blank

    def plus(self, offset: int) -> "Blank":
        return Blank(self + offset, self.index, self.offset + offset)


def filled(word: int, numbers: Sequence[int]) -> int:
    return numbers[word.index] + word.offset if isinstance(word, Blank) else word


class TensorMap(NamedTuple):
    """MAP_WORDS words, which `encode` makes of an address and a number of rows."""

    encode: Callable[[int, int], bytes]
    address: int
    rows: int


Word: TypeAlias = int | TensorMap


class Argument:
    """A kernel's argument, in 64-bit words. Each part is padded with zeros to its length."""

    def __init__(self, *parts: tuple[Sequence[Word], int]) -> None:
        words = array("q", bytes(8 * sum(length for _, length in parts)))
        self._blanks, self._maps = [], []
        start = 0
        for part, length in parts:
            at, start = start, start + length
            for word in part:
                if isinstance(word, TensorMap):
                    self._maps.append((slice(8 * at, 8 * (at + MAP_WORDS)), *word))
                    at += MAP_WORDS - 1
                elif isinstance(word, Blank):
                    self._blanks.append((at, word.index, word.offset))
                else:
                    words[at] = word
                at += 1
        self._words, self._dtype = words, np.dtype((np.void, 8 * len(words)))

    def fill(self, numbers: Sequence[int]) -> Any:
        words = self._words[:]
        for at, index, offset in self._blanks:
            words[at] = numbers[index] + offset
        for place, encode, address, rows in self._maps:
            encoded = encode(filled(address, numbers), filled(rows, numbers))
            memoryview(words).cast("B")[place] = encoded
        return np.frombuffer(words, self._dtype)


class Recipe:
    """Steps to run in order. Their temporaries are parts of one workspace, the last number."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.steps: list[Launch] = []
        self._workspace_bytes = 0

    def temporary(self, size: int) -> Blank:
        start = self._workspace_bytes
        self._workspace_bytes += round_up(size, _ALIGNMENT)
        return Blank(_ALIGNMENT, -1).plus(start)

    def launch(
        self, function: Any, blocks: int, threads: int, arguments: list[Argument], shared: int = 0
    ) -> None:
        grid, block = (blocks,), (threads,)

        def step(stream: Stream, numbers: Sequence[int]) -> None:
            values = tuple([argument.fill(numbers) for argument in arguments])
            function(grid, block, values, shared_mem=shared, stream=stream)

        self.steps.append(step)

    def run(self, stream: Stream, numbers: Sequence[int]) -> None:
        if self._workspace_bytes:
            _workspace, start = self.gpu.scratch(self._workspace_bytes)
            numbers = (*numbers, start)
        if len(self.steps) == 1:
            return self.steps[0](stream, numbers)
        with SignalsHeld():
            for step in self.steps:
                step(stream, numbers)
