"""A step's bytes to and from DRAM, by Nsight Compute: python -m benchmarks.gpu_dram NCU

It runs itself under that program. Both metrics are read in one pass, with the caches left alone.
"""

import csv
import subprocess
import sys

from benchmarks import gpu_steps
from benchmarks.gpu_problem import Problem
from cuaccum.cli.devices import require_gpu

STEPS = ("AdamW", "passes"), ("Lamb", "passes"), ("Lamb", "cached")
_KERNELS = "regex:^(measure|decide|probe|sum_norms|update|probe_and_update)$"
_METRICS = "dram__bytes_read.sum,dram__bytes_write.sum"


def take_steps(shapes):
    from cuaccum.cuda import lamb_order

    gpu, problem = require_gpu(0), Problem(shapes)
    for rule, order in STEPS:
        with lamb_order.pinned(gpu, order):
            problem.verify(rule, gpu_steps.our_stepper(gpu, rule, problem))


def bytes_of_each_step(report):
    """Each step starts with `measure`. The profiler's messages are the lines with no quotes."""
    totals, first_metric = [], _METRICS.split(",")[0]
    for row in csv.DictReader(line for line in report.splitlines() if line.startswith('"')):
        if (row["Kernel Name"], row["Metric Name"]) == ("measure", first_metric):
            totals.append(0)
        totals[-1] += float(row["Metric Value"].replace(",", ""))
    return totals


def main(ncu, shapes):
    options = ["--csv", "--print-units", "base", "--print-kernel-base", "function"]
    options += ["--cache-control", "none", "--kernel-name", _KERNELS, "--metrics", _METRICS]
    command = [ncu, *options, sys.executable, "-m", "benchmarks.gpu_dram"]
    done = subprocess.run(command, capture_output=True, text=True)
    totals = [] if done.returncode else bytes_of_each_step(done.stdout)
    if len(totals) != len(STEPS):
        print(done.stdout, done.stderr)
        return 1
    for (rule, order), total in zip(STEPS, totals, strict=True):
        print(f"{rule}, {order}: {total / gpu_steps.parameter_count(shapes):.1f} bytes a parameter")
    return 0


if __name__ == "__main__":
    model = gpu_steps.MODELS["BERT-base"]
    sys.exit(main(sys.argv[1], model) if sys.argv[1:] else take_steps(model))
