"""How fp32 masters and states are stored, and the way there and back on the host.

cpu/compact.py and raw_kernels/compact.cuh do the same in a step, where they round stochastically.
Here rounding is to nearest, and what was decoded encodes to the very same bits. So fp32 values can
stand for compact ones in a state dict, and a resumed run is still exact.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cuaccum.arrays import BFLOAT16, FLOAT32, Array, Dtype
from cuaccum.rules import MASTER_DTYPES, STATE_DTYPES, Rule
from cuaccum.tables import BLOCK, LARGEST_RATIO, LARGEST_ROOT, LEAST_RATIO, LEAST_ROOT

WEIGHT, MASTER, SCALES = "weight", "master", "scales"

Read = Callable[[str], Array]  # one run of a stored field, by its name
Values = Mapping[str, Array]


def with_formats(rule: Rule, master_dtype: Any, state_dtype: Any) -> Rule:
    for name, value, known in (
        ("master_dtype", master_dtype, MASTER_DTYPES),
        ("state_dtype", state_dtype, STATE_DTYPES),
    ):
        if not isinstance(value, str) or value not in known:
            raise ValueError(f"{name} must be one of {list(known)}, not {value!r:.80}")
    if rule.private and (master_dtype, state_dtype) != ("float32", "float32"):
        raise ValueError(
            f"{rule.name} must keep every pending update whole, so master_dtype and state_dtype "
            "must be 'float32'"
        )
    if state_dtype == "int8" and not (len(rule.states) == 2 or rule.states == ("mean_square",)):
        cause = "has a third state" if len(rule.states) > 2 else "has no second moment"
        raise ValueError(
            f"state_dtype='int8' keeps a momentum relative to its second moment, but {rule.name} "
            f"{cause}: use 'bfloat16'"
        )
    return rule._replace(master_dtype=master_dtype, state_dtype=state_dtype)


def extent(name: str, run: range) -> range:
    """Where a run of elements is in a stored field. For SCALES, it must start a block."""
    if name != SCALES:
        return run
    return range(2 * (run.start // BLOCK), 2 * -(-run.stop // BLOCK)) if run else range(0)


class Coding:
    """Of fields that are stored together. This one is of a single field, as floats."""

    def __init__(self, fields: tuple[str, ...], dtypes: dict[str, Dtype]) -> None:
        self.fields, self.dtypes = fields, dtypes

    def decode(self, read: Read) -> Values:
        return {name: read(name).astype(FLOAT32, copy=False) for name in self.fields}

    def encode(self, values: Values) -> Values:
        return {name: values[name].astype(t, copy=False) for name, t in self.dtypes.items()}


class _Remainder(Coding):
    """The master's bits less those of its bf16 weight."""

    def decode(self, read: Read) -> Values:
        weights = read(WEIGHT).view(np.uint16).astype(np.int32)
        ordinary = ((weights & 0x7FFF) > 0) & ((weights & 0x7FFF) < 0x7F80)
        return {MASTER: ((weights << 16) + ordinary * read(MASTER)).view(FLOAT32)}

    def encode(self, values: Values) -> Values:
        master = np.ascontiguousarray(values[MASTER])
        with np.errstate(all="ignore"):
            rest = master.view(np.int32) - master.astype(BFLOAT16).astype(FLOAT32).view(np.int32)
        return {MASTER: rest.clip(-32767, 32767).astype(np.int16)}


class _Blocks(Coding):
    """A byte for the root of each second moment, and one for the momentum over that root's square.

    Each block has a scale for either, with which its largest takes the largest code.
    """

    def __init__(self, rule: Rule) -> None:
        *self._first, self._second = rule.states
        dtypes = {name: np.dtype(np.int8) for name in self._first}
        super().__init__(rule.states, dtypes | {self._second: np.dtype(np.uint8), SCALES: FLOAT32})
        self._squares = rule.squares

    def decode(self, read: Read) -> Values:
        codes, scales = read(self._second), read(SCALES).reshape(-1, 2)
        size = np.square(_in_blocks(codes) * scales[:, :1])
        found = {name: _in_blocks(read(name)) * scales[:, 1:] * size for name in self._first}
        found[self._second] = np.square(size) if self._squares else size
        return {name: values.reshape(-1)[: len(codes)] for name, values in found.items()}

    def encode(self, values: Values) -> Values:
        with np.errstate(all="ignore"):
            second = _in_blocks(values[self._second])
            roots = np.nan_to_num(np.sqrt(np.sqrt(second) if self._squares else second))
            codes, scale = _quantized(roots, 255, LEAST_ROOT, LARGEST_ROOT)
            codes = np.maximum(codes, roots > 0)
            found, ratio_scale = {self._second: codes}, np.zeros_like(scale)
            for name in self._first:
                size = np.square(np.where(roots > LARGEST_ROOT, roots, codes * scale))
                ratios = np.nan_to_num(np.where(size > 0, _in_blocks(values[name]) / size, 0))
                found[name], ratio_scale = _quantized(ratios, 127, LEAST_RATIO, LARGEST_RATIO)
        length = len(values[self._second])
        stored = {k: v.reshape(-1)[:length].astype(self.dtypes[k]) for k, v in found.items()}
        return stored | {SCALES: np.hstack([scale, ratio_scale]).reshape(-1)}


def _in_blocks(values: Array) -> Array:
    return np.pad(values.astype(FLOAT32, copy=False), (0, -len(values) % BLOCK)).reshape(-1, BLOCK)


def _quantized(blocks: Array, most: int, least: float, largest: float) -> tuple[Array, Array]:
    top = abs(blocks).max(axis=1, keepdims=True).clip(least, largest)
    # Four bits fewer, so that the roundings of a round trip cannot change it.
    scale = ((top / np.float32(most)).view(np.int32) + 8 & ~15).view(FLOAT32)
    return np.rint(blocks / scale).clip(-most, most), scale


def codings(rule: Rule, weight: Dtype) -> list[Coding]:
    """Of all the fields that a tensor has beside its weight. An fp32 weight is its own master."""
    found: list[Coding] = []
    if weight == BFLOAT16 and rule.master_dtype == "int16":
        found.append(_Remainder((MASTER,), {MASTER: np.dtype(np.int16)}))
    elif weight != FLOAT32:
        found.append(Coding((MASTER,), {MASTER: FLOAT32}))
    if rule.state_dtype == "int8":
        return [*found, _Blocks(rule)]
    return found + [Coding((name,), {name: np.dtype(rule.state_dtype)}) for name in rule.states]


def stored_dtypes(rule: Rule, weight: Dtype) -> dict[str, Dtype]:
    return {name: t for coding in codings(rule, weight) for name, t in coding.dtypes.items()}
