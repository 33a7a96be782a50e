"""Lays out a kernel's registers and memory, and collects its decoded instructions."""

import re
from collections import ChainMap
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from . import flow
from .decode import Statement, decode
from .decode.statement import SPACES, Register, Symbol, Target, literal, type_named
from .engine import op
from .engine.state import (
    ABSENT,
    INSTRUCTION,
    MAX_CLUSTER,
    POISON,
    RANK_SHIFT,
    ROW_BYTES,
    SHARED_START,
    SPECIAL_REGISTERS,
)
from .errors import Unsupported
from .parse import Label, variable

_DYNAMIC = "dynamic shared memory"
_ZERO = -ROW_BYTES  # the first constant
_BLANK = dict.fromkeys(INSTRUCTION.names, 0) | dict.fromkeys("abce", _ZERO) | {"guard": ABSENT}


def _aligned(offset, alignment):
    return -(-offset // alignment) * alignment


def _int64(value):
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


class ModuleMemory:
    """The .global and .const variables of a module, which its kernels share."""

    def __init__(self, variables):
        self.symbols, data = {}, bytearray()
        for v in variables:
            if v.space == "shared":
                continue
            kind = type_named(v.element)
            items = re.findall(r"[^\s{},]+", v.initial or "")
            values = b"".join(literal(x, kind).to_bytes(kind.bits // 8, "little") for x in items)
            data += bytes(-len(data) % v.alignment)
            window = op.VARIABLES << op.SPACE_SHIFT if v.space == "global" else 0
            self.symbols[v.name] = Symbol(SPACES[v.space], window + len(data), v.size)
            data += values.ljust(v.size, b"\0")
        self.data = np.frombuffer(data, np.uint8)


@dataclass
class Frame:
    """A kernel, or a function that is being inlined into one."""

    callers: tuple
    end: Target | None = None


class Program:
    def __init__(self, kernel, functions, variables, memory):
        self.functions, self.steps = functions, []
        self.register_bits = [32] * len(SPECIAL_REGISTERS)
        self.constants = {0: _ZERO}
        self.static_shared_bytes = self.local_bytes = self.parameter_bytes = 0
        self._dynamic_alignment, self._temporaries = 1, []
        self.sink, self.carry = Register(64), Register(1)
        self.shared_write_sizes, self.generic_write_sizes, self.has_generic_shared = (
            {16},
            {16},
            False,
        )

        names = {name: Register(32, i * ROW_BYTES) for i, name in enumerate(SPECIAL_REGISTERS)}
        names |= memory.symbols | {v.name: v for v in variables if v.space == "shared"}
        self.globals, self.parameter_offsets = names, []
        for parameter in kernel.parameters:
            offset = _aligned(self.parameter_bytes, parameter.alignment)
            self.parameter_offsets.append(offset)
            names[parameter.name] = Symbol(op.PARAMETERS, offset, parameter.size)
            self.parameter_bytes = offset + parameter.size
        self.add_scope(kernel.body, ChainMap(names), Frame((kernel.name,)))
        self.add_scope(["ret"], ChainMap(), Frame(()))
        self._link()

    def row(self, register):
        if register.row is None:
            register.row = len(self.register_bits) * ROW_BYTES
            self.register_bits.append(register.bits)
        return register.row

    def temporary(self, index):
        self._temporaries += [Register(64) for _ in range(index + 1 - len(self._temporaries))]
        return self._temporaries[index]

    def constant(self, value):
        key = value if value == _DYNAMIC else _int64(value)
        return self.constants.setdefault(key, -ROW_BYTES * (len(self.constants) + 1))

    def allocate(self, v):
        if v.space == "shared" and not v.size:
            self._dynamic_alignment = max(self._dynamic_alignment, v.alignment)
            return Symbol(op.SHARED, _DYNAMIC, 0)
        if v.space == "shared":
            offset = _aligned(self.static_shared_bytes, v.alignment)
            self.static_shared_bytes = offset + v.size
            return Symbol(op.SHARED, SHARED_START + offset, v.size)
        if v.space not in ("local", "param"):
            raise Unsupported(f"{v.space} variable {v.name} inside a function")
        offset = _aligned(self.local_bytes, v.alignment)  # a call's parameters are local memory
        self.local_bytes = _aligned(offset + v.size, 16)
        return Symbol(op.LOCAL, offset, v.size)

    def add_scope(self, items, outer, frame):
        names = outer.new_child({item.name: Target() for item in items if isinstance(item, Label)})
        label = None
        for item in items:
            if isinstance(item, list):
                self.add_scope(item, names, frame)
            elif isinstance(item, Label):
                label = names[item.name]
                label.pc = len(self.steps)
            elif item.startswith(".branchtargets"):
                label.choices += [names[name] for name in re.findall(r"[\w$]+", item)[1:]]
            elif item.startswith(".reg"):
                self._declare_registers(item, names.maps[0])
            elif item.startswith("."):
                if not item.startswith(".pragma"):
                    v = variable(item)
                    names[v.name] = self.allocate(v)
            else:
                try:
                    decode(Statement(item, self, names, frame))
                except Unsupported as error:
                    raise Unsupported(f"{frame.callers[-1]}: `{item}`: {error}") from None

    def inline(self, name, results, arguments, frame):
        if name not in self.functions or name in frame.callers:
            raise Unsupported("the function is recursive, or not in this module")
        function, end = self.functions[name], Target()
        formal = [v.name for v in function.results + function.parameters]
        names = ChainMap(dict(zip(formal, results + arguments, strict=True)), self.globals)
        self.add_scope(function.body, names, Frame((*frame.callers, name), end))
        end.pc = len(self.steps)

    @staticmethod
    def _declare_registers(text, names):
        match = re.fullmatch(r"\.reg\s*\.(\w+)\s*([\w$%<>, ]+)", text)
        if not match:
            raise Unsupported(f"declaration `{text}`")
        bits = type_named(match[1]).bits
        for name, count in re.findall(r"([\w$%]+)(?:<(\d+)>)?", match[2]):
            for suffix in range(int(count)) if count else [""]:
                names[f"{name}{suffix}"] = Register(bits)

    def _basic_blocks(self):
        """The end and the successors of each block, by its start."""
        jumps = {}
        for pc, step in enumerate(self.steps):
            if step.fields["op"] // op.FAMILY == op.BRANCHING:
                falls_through = [pc + 1] if "guard" in step.fields else []
                jumps[pc] = [target.pc for target in step.operands] + falls_through
        starts = sorted({0, *(pc + 1 for pc in jumps), *(pc for to in jumps.values() for pc in to)})
        ends = dict(pairwise(starts))
        return ends, {start: jumps.get(end - 1, [end]) for start, end in ends.items()}

    def _registers_to_poison(self, ends, successors):
        reads, writes = dict.fromkeys(ends, 0), dict.fromkeys(ends, 0)
        for start, end in ends.items():
            for step in self.steps[start:end]:
                for row in step.reads:
                    reads[start] |= 1 << row // ROW_BYTES & ~writes[start]
                for row in step.writes if "guard" not in step.fields else ():
                    writes[start] |= 1 << row // ROW_BYTES
        live = flow.maybe_unwritten(successors, reads, writes)
        return [
            (index * ROW_BYTES, POISON & (1 << bits) - 1)
            for index, bits in enumerate(self.register_bits)
            if live >> index & 1 and index >= len(SPECIAL_REGISTERS)
        ]

    def _accumulators(self):
        """The registers of wgmma results, and those that are moved to or from them."""
        rows = {row for s in self.steps if s.fields["op"] == op.WGMMA for row in s.operands}
        moves = [
            {s.fields["a"], s.fields["d"]}
            for s in self.steps
            if rows and s.fields["op"] == op.MOVE and s.fields["a"] >= 0
        ]
        while linked := [pair for pair in moves if len(pair & rows) == 1 and len(pair) == 2]:
            rows.update(*linked)
        return rows

    def _link(self):
        ends, successors = self._basic_blocks()
        in_order = (pc for b in flow.convergence_order(successors) for pc in range(b, ends[b]))
        ranks = {pc: rank for rank, pc in enumerate(in_order)}
        accumulators, lists, records = self._accumulators(), [], []
        for pc, step in enumerate(self.steps):
            fields = _BLANK | step.fields | {"rank": ranks.get(pc, 0), "list": len(lists)}
            lists += [item.pc if isinstance(item, Target) else item for item in step.operands]
            if fields["op"] == op.BRANCH:
                fields["offset"] = lists[-1]
            elif accumulators and fields["op"] != op.WGMMA:
                watched = accumulators.intersection(step.reads + step.writes)
                fields |= {"watch": len(lists), "watch_count": len(watched)}
                lists += watched
            fields["keep"], fields["sign"] = _int64(fields["keep"]), _int64(fields["sign"])
            records.append(tuple(fields.values()))
        self.code, self.lists = np.array(records, INSTRUCTION), np.array(lists, np.int64)
        self.texts = [step.text for step in self.steps]
        self.poisoned = np.array(self._registers_to_poison(ends, successors), np.int64)
        self.uses_wgmma = bool(accumulators)

        self.static_shared_bytes = _aligned(self.static_shared_bytes, self._dynamic_alignment)
        dynamic_start = SHARED_START + self.static_shared_bytes
        starts = [dynamic_start | rank << RANK_SHIFT for rank in range(MAX_CLUSTER)]
        values = [[at if v == _DYNAMIC else v for v in reversed(self.constants)] for at in starts]
        self.constant_rows = np.repeat(np.array(values, np.int64), 32, axis=1)  # for each rank
        sizes = self.shared_write_sizes | (
            self.generic_write_sizes if self.has_generic_shared else set()
        )
        self.granule_shift = min(sizes).bit_length() - 1
        del self.steps
