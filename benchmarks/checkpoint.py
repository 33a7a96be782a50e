"""The time and extra resident memory of `save` and `load`: python -m benchmarks.checkpoint

The state is one bf16 weight under SGD, 10 bytes a parameter, in memory and in TMPDIR. Linux only.
"""

import argparse
import gc
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import cuaccum as ca
from benchmarks.harness import print_machine

COLUMNS, BYTES_PER_PARAMETER = 32768, 10


def resident_megabytes(kind):
    return int(re.search(rf"{kind}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 976.56


def measure(label, call, *args):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident_megabytes("VmRSS"), time.perf_counter()
    call(*args)
    seconds, extra = time.perf_counter() - start, resident_megabytes("VmHWM") - before
    print(f"{label:28} {seconds:6.1f} s {extra:6.0f} MB extra", flush=True)


def optimizer(rows, order):
    opt = ca.SGD([ca.Parameter(np.ones((rows, COLUMNS), bfloat16, order))], momentum=0.9)
    for segment in opt.shard.segments():
        for state in segment.states:
            state.fill(0.5)  # untouched pages are not resident, and would count as extra
    return opt


def write_plainly(path, size):
    block = bytes(range(256)) * (1 << 16)
    with path.open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=COLUMNS, help=f"of {COLUMNS} parameters each")
    rows = parser.parse_args().rows
    print_machine("safetensors")
    print(f"{rows * COLUMNS:,} parameters")
    with tempfile.TemporaryDirectory() as folder:
        opt, plain = optimizer(rows, "C"), Path(folder, "plain")
        measure(
            "write and fsync, as large", write_plainly, plain, rows * COLUMNS * BYTES_PER_PARAMETER
        )
        plain.unlink()
        measure("save", ca.save, folder, opt)
        measure("load", ca.load, folder, opt)
        del opt
        gc.collect()  # there may be no room for two
        measure("load, transposed", ca.load, folder, optimizer(rows, "F"))


if __name__ == "__main__":
    main()
