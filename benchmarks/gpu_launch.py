"""What a launch costs for the size of its arguments, which is what a table of jobs adds."""

from functools import partial

import numpy as np

from cuaccum.cli.devices import require_gpu
from cuaccum.testing.compare import expect
from cuaccum.testing.timing import Timer

ARGUMENT_BYTES = {"0.5 KB": 512, "4 KB": 4000, "32 KB": 32_000}
_LAUNCHES_IN_A_ROUND = 32
_SOURCE = """
struct Table { int words[WORDS]; };
extern "C" __global__ void last_word(const __grid_constant__ Table table, int* out) {
  *out = table.words[WORDS - 1];
}
"""


def cost(cases, rounds):
    gpu = require_gpu(0)
    timer, out = Timer(gpu, rounds), gpu.zeros((), np.dtype(np.int32))
    for case, size in cases.items():
        words = np.arange(size // 4, dtype=np.int32)
        module = gpu.xp.RawModule(code=f"#define WORDS {len(words)}{_SOURCE}")
        table = np.frombuffer(words, np.dtype((np.void, size)))
        call = partial(module.get_function("last_word"), (1,), (1,), (table, out))
        call()
        expect("the table's last word", gpu.download(out), words[-1])
        yield case, timer.times([call] * _LAUNCHES_IN_A_ROUND, capturable=True), ""
