"""docs/ranks.md, the zero-bubble example and the benchmark."""

import importlib
import re
import sys

import pytest

from tests.ranks.costs import sent_bytes, state_bytes
from tests.ranks.worlds import ROOT, launch, mpiexec

PAGE = (ROOT / "docs" / "ranks.md").read_text(encoding="utf-8")


def rows(text, first_cell):
    lines = re.findall(rf"^\| ((?:{first_cell}) \| .*) \|$", text, re.MULTILINE)
    return [line.split(" | ") for line in lines]


def test_the_first_example_prints_what_it_says():
    script = re.search(r"```py\n(.*?)```", PAGE, re.DOTALL)[1]
    status, output = launch(*mpiexec(2), "-c", script)
    assert status == 0, output
    assert output.count(script.rpartition("# ")[2].strip()) == 2


def test_the_figures_for_7_g_parameters_follow_from_the_formulas():
    table = rows(PAGE.partition("## Speed")[0], r"\d+")
    assert {row[0] for row in table} == {"8", "64", "1024"}
    for ranks, shard_ranks, hierarchical, *figures in table:
        state = state_bytes(7, int(shard_ranks))
        grid = 7, int(ranks), int(shard_ranks), hierarchical == "yes"
        expected = state, 7 * (2 + 4) + state, sent_bytes(*grid), sent_bytes(*grid, gradient=2)
        assert figures == [f"{gigabytes:.2f}" for gigabytes in expected]


def test_the_figures_for_both_stages_follow_from_the_formulas():
    table = rows(PAGE, r"\d+ G")
    assert len(table) == 6
    for size, ranks, *figures in table:
        n, ranks = int(size.split()[0]), int(ranks)
        state = state_bytes(n, ranks)
        held = 6 * n + state, 2 * n + 4 * n / ranks + state, 6 * n / ranks + state
        sent = (sent_bytes(n, ranks, ranks, gradient=4 * rounds) for rounds in (1, 8))
        assert figures == [f"{gigabytes:.1f}" for gigabytes in (*held, *sent)]


@pytest.fixture
def schedules(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("pipeline_schedules")


def test_the_published_bubble_rates(schedules):
    rates = [
        schedules.bubble_rate(schedules.simulate(name, stages, micro_batches, costs))
        for stages, micro_batches, costs, _ in schedules.PUBLISHED
        for name in ("1F1B", "ZB-H1")
    ]
    assert [round(rate, 4) for rate in rates] == [0.2431, 0.1585, 0.2552, 0.1397]


@pytest.mark.parametrize(("stages", "micro_batches"), [(1, 3), (4, 2), (4, 8)])
def test_a_schedule_runs_every_pass_once_and_in_order(schedules, stages, micro_batches):
    costs = {"F": 1, "B": 1, "W": 1, "hop": 0}
    for name in schedules.SCHEDULES:
        for timeline in schedules.simulate(name, stages, micro_batches, costs):
            order = [entry[:2] for entry in timeline]
            for i in range(micro_batches):
                assert [kind for kind, batch in order if batch == i] == ["F", "B", "W"]


def test_both_schedules_give_the_unpipelined_losses(tmp_path):
    example = ROOT / "examples" / "06_zero_bubble.py"
    sizes = "--steps=4", "--micro-batches=5", "--batch=8", "--width=16"
    # Even on a machine with GPUs, as three ranks may be too many for them.
    status, output = launch(*mpiexec(3), example, *sizes, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert status == 0, output
    first, last = map(float, re.search(r"unpipelined: loss (\S+) -> (\S+)", output).groups())
    assert last < first
    assert re.findall(r"(\S+) +on 3 stage.*the 20 losses differ by 0\n", output) == [
        "1F1B",
        "ZB-H1",
    ]
    assert len(re.findall(r"bubble rate (\S+), published \1\n", output)) == 4
    assert (tmp_path / "figures" / "06_zero_bubble.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_verifies_its_contestants_and_counts_their_state():
    sizes = "--ranks=2", "--width=16", "--layers=1", "--rounds=1"
    status, output = launch(sys.executable, "-m", "benchmarks.sharded", *sizes)
    assert status == 0, output
    count = int(re.search(r"([\d,]+) parameters", output)[1].replace(",", ""))
    bf16, fp32 = rows(output, "bf16, clipped|fp32, unchecked")
    assert float(bf16[2]) == pytest.approx(state_bytes(count, 2) / 1e6, abs=0.06)
    assert float(fp32[2]) == pytest.approx(8 * count / 2e6, abs=0.06)
    assert float(bf16[2]) < float(bf16[3])
    assert re.search(r"^\| AdamW .*$", output, re.MULTILINE)[0] in PAGE


def test_the_benchmark_of_rounds_trains_the_demo_at_stage_2_and_with_dgc():
    command = *mpiexec(2), "-m", "benchmarks.rounds", "--width=64", "--layers=3", "--rounds=1"
    status, output = launch(*command)
    assert status == 0, output
    assert len(re.findall(r"^2 +yes .*%$", output, re.MULTILINE)) == 1
    status, output = launch(*command, "--dgc", "--steps=8")
    assert status == 0, output
    rows = re.findall(r"^--\S+ +(\S+) +(\d+)$", output, re.MULTILINE)
    (first, second, dense, sparse) = ([float(x) for x in row] for row in rows)
    assert second[0] == pytest.approx(first[0], abs=0.01)
    assert sparse[1] < dense[1] / 5
