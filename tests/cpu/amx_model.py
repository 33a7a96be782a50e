"""AMX's instructions in software, so that the code around them runs on any processor.

TDPBF16PS sums the even and the odd rows apart, adds the two, and adds that to the sum. Subnormals
are flushed at every stage.
"""

from llvmlite import ir
from numba.core import cgutils

from cuaccum.cpu import amx, gemm
from cuaccum.cpu.jit import kernel
from cuaccum.cpu.lanes import FLOATS, LANES, WORDS, call, spread, words
from cuaccum.cpu.sharing import share, this_call

DOUBLES, LONG = ir.VectorType(ir.DoubleType(), LANES), ir.IntType(64)


class Modelled(amx.Instructions):
    def __init__(self, builder):
        super().__init__(builder)
        self.lines = cgutils.alloca_once(builder, FLOATS, 8 * LANES)

    def configure(self, shapes):
        """`test_the_shapes` reads them."""

    def release(self):
        pass

    def each_line(self):
        return cgutils.for_range(self.builder, LONG(LANES))

    def line(self, tile, row):
        return self.builder.gep(self.lines, [self.builder.add(row, LONG(tile * LANES))])

    def in_memory(self, start, row, pitch):
        b = self.builder
        return b.bitcast(b.gep(start, [b.mul(row, LONG(pitch))]), FLOATS.as_pointer())

    def zero(self, tile):
        with self.each_line() as row:
            self.builder.store(FLOATS(None), self.line(tile, row.index))

    def load(self, tile, source, pitch, streamed):
        with self.each_line() as row:
            values = self.builder.load(self.in_memory(source, row.index, pitch), align=1)
            self.builder.store(values, self.line(tile, row.index))

    def store(self, tile, target, pitch):
        with self.each_line() as row:
            values = self.builder.load(self.line(tile, row.index))
            self.builder.store(values, self.in_memory(target, row.index, pitch), align=1)

    def flushed(self, values):
        b = self.builder
        size = call(b, f"llvm.fabs.v{LANES}f32", FLOATS, values)
        return b.select(
            b.fcmp_ordered("<", size, FLOATS([2.0**-126] * LANES)), FLOATS(None), values
        )

    def halves(self, pairs):
        b = self.builder
        bits = b.bitcast(pairs, WORDS)
        parts = b.shl(bits, words(16)), b.and_(bits, words(0xFFFF0000))
        return [b.fpext(self.flushed(b.bitcast(part, FLOATS)), DOUBLES) for part in parts]

    def add_product(self, sums, left, right):
        b = self.builder
        with self.each_line() as row:
            cells = [cgutils.alloca_once_value(b, FLOATS(None)) for _ in range(2)]
            with self.each_line() as k:
                pair = b.extract_element(b.load(self.line(left, row.index)), k.index)
                sides = self.halves(spread(b, pair)), self.halves(b.load(self.line(right, k.index)))
                for cell, p, q in zip(cells, *sides, strict=True):
                    exact = b.fadd(b.fmul(p, q), b.fpext(b.load(cell), DOUBLES))
                    b.store(self.flushed(b.fptrunc(exact, FLOATS)), cell)
            both, line = self.flushed(b.fadd(*map(b.load, cells))), self.line(sums, row.index)
            b.store(self.flushed(b.fadd(b.load(line), both)), line)


class Model(amx.Amx):
    instructions = Modelled


MODEL = Model()


@kernel
def on_the_model(team, job_at, call_at):
    if team:
        share(team, this_call())
        return
    gemm.add_blocks(MODEL, job_at, call_at)


def install(monkeypatch):
    monkeypatch.setattr(amx, "is_usable", lambda: True)
    monkeypatch.setattr(gemm, "on_amx", on_the_model)
