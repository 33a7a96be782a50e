"""torch's wrappers on real processes, and the example that uses them."""

import re
from pathlib import Path

import pytest

from tests.ranks.worlds import ROOT, launch, pass_on_every_rank, torchrun
from tests.torch_adapter.tiny_gpt2 import write_model_and_text

HERE = Path(__file__).parent


def test_ddp_and_fsdp_on_two_ranks(tmp_path):
    files = HERE / "under_ddp.py", HERE / "under_fsdp.py"
    pass_on_every_rank(torchrun(2), 2, "gloo", files, tmp_path)


def test_a_mesh_with_two_axes(tmp_path):
    chosen = "Lamb or placements or overflow or (layout and hsdp)"
    pass_on_every_rank(torchrun(4), 4, "gloo", [HERE / "under_fsdp.py"], tmp_path, chosen)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_the_example_resumes_to_the_unbroken_runs_loss(engine, tmp_path):
    write_model_and_text(tmp_path)
    options = [tmp_path / "text", "--model", tmp_path, "--length=8", "--lr=0.03", "--steps=6"]
    runs = [["--folder=whole"], ["--folder=broken", "--stop=3"], ["--folder=broken"]]
    script = f"""
import importlib, sys, torch.distributed as dist
sys.path.insert(0, {str(ROOT / "examples")!r})
dist.init_process_group("gloo")  # once for the three runs
dist.init_process_group = dist.destroy_process_group = lambda *_: None
for run in {runs}:
    importlib.import_module("11_ddp_and_fsdp").main([*sys.argv[1:], *run])
"""
    (tmp_path / "runs.py").write_text(script)
    status, output = launch(*torchrun(2), "runs.py", *options, "--with", engine, cwd=tmp_path)
    assert status == 0, output
    found = re.findall(r"loss (\S+) untrained, and (\S+) after", output)
    (untrained, whole), (_, half), (_, resumed) = (map(float, pair) for pair in found)
    assert resumed == whole < half < untrained


def test_the_benchmark_checks_its_sides_and_prints_each_ranks_memory():
    sizes = "--width=64", "--layers=1", "--rounds=1"
    status, output = launch(*torchrun(2), "-m", "benchmarks.fsdp", *sizes)
    assert status == 0, output
    assert re.search(r"step, ms.*\n.*backward, ms.*\n.*rank 0, MB.*\n.*rank 1, MB", output)
