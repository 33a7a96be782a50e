"""The GPU benchmark's ratios, goals and tables. All of them follow from the measured rows."""

from collections import defaultdict
from typing import NamedTuple

from cuaccum.cli.table import microseconds, table

GRAD_ADD, COPY = "grad-add", "copy"
# gemmEx with beta 1 plus any bias sum, in two ways. Ratios are against the faster.
BASELINES = "cuBLAS gemmEx", "torch.addmm"
DEFAULT = "ours"  # as opposed to a pinned kernel
DRAIN_ROWS, DRAIN_GOAL, BIAS_GOAL, NO_BIAS_GOAL, BANDWIDTH_GOAL = 512, 1.8, 1.2, 0.97, 0.9


class Row(NamedTuple):
    """One contestant on one case. Times are seconds for a call, as in cuaccum.testing.timing."""

    work: str
    case: str
    contestant: str
    status: str  # "ok", "skipped", "failed", or "not run" for want of time
    note: str = ""
    eager: float | None = None
    device: float | None = None
    graph: float | None = None
    operations: int | None = None  # floating-point
    moved_bytes: int | None = None

    @property
    def is_ours(self):
        return self.contestant.startswith(DEFAULT)


class Goal(NamedTuple):
    """`default` is what "auto" gave, `best` what the fastest kernel gave."""

    work: str
    case: str
    target: float
    default: float | None
    best: float | None
    best_contestant: str | None

    @property
    def verdict(self):
        if self.default is not None and self.default >= self.target:
            return "met"
        if self.best is None:
            return "not measured"
        return f"met only by {self.best_contestant}" if self.best >= self.target else "SHORT"


def _by_case(rows):
    cases = defaultdict(list)
    for row in rows:
        cases[row.work, row.case].append(row)
    return cases


def speedup(row, rivals, clock):
    """Over the fastest rival, on one clock: "device" or "eager"."""
    theirs = [seconds for rival in rivals if (seconds := getattr(rival, clock))]
    ours = getattr(row, clock)
    return min(theirs) / ours if theirs and ours else None


def _rivals(rows):
    """For grad-add the baselines, for a step every peer."""
    return [r for r in rows if (r.contestant in BASELINES if r.work == GRAD_ADD else not r.is_ours)]


def bandwidth(row):
    return row.moved_bytes / row.device if row.moved_bytes and row.device else None


def goals(rows, shapes):
    """Judged by the GPU's time alone."""
    copy = next((bandwidth(row) for row in rows if row.work == COPY), None)
    found = []
    for (work, case), group in _by_case(rows).items():
        ours = [row for row in group if row.is_ours]
        if work == GRAD_ADD:
            is_short = shapes[case].micro_batches > 1 and shapes[case].rows <= DRAIN_ROWS
            target = DRAIN_GOAL if is_short else BIAS_GOAL if shapes[case].bias else NO_BIAS_GOAL
            ratios = {row.contestant: speedup(row, _rivals(group), "device") for row in ours}
        elif work in ("Lamb", "AdamW"):
            target = BANDWIDTH_GOAL
            ratios = {r.contestant: bandwidth(r) / copy for r in ours if copy and bandwidth(r)}
        else:
            continue
        best = max((name for name in ratios if ratios[name]), key=ratios.get, default=None)
        found.append(Goal(work, case, target, ratios.get(DEFAULT), ratios.get(best), best))
    return found


def _ratio(value):
    # Rounded down, so that a goal that is missed never reads as reached.
    return "-" if value is None else f"{int(value * 100 + 1e-9) / 100:.2f}"


def _rate(row):
    if row.operations and row.device:
        return f"{row.operations / row.device / 1e12:.0f} TFLOP/s"
    return f"{bandwidth(row) / 1e9:.0f} GB/s" if bandwidth(row) else "-"


def times_table(rows):
    lines = [["", "GPU µs", "eager µs", "graph µs", "rate", "ratio", "eager ratio", ""]]
    for (work, case), group in _by_case(rows).items():
        lines.append([f"{work}: {case}", *[""] * 7])
        for row in (row for row in group if row.status == "ok"):
            times = map(microseconds, (row.device, row.eager, row.graph))
            ratios = (_ratio(speedup(row, _rivals(group), clock)) for clock in ("device", "eager"))
            lines.append([f"  {row.contestant}", *times, _rate(row), *ratios, row.note])
    return table(lines, numeric=range(1, 7))


def missing_table(rows):
    cases = defaultdict(list)
    for row in rows:
        if row.status != "ok":
            cases[f"{row.work}: {row.contestant}", row.status, row.note].append(row.case)
    return table(
        (who, status, names[0] + (f" and {len(names) - 1} more" if names[1:] else ""), note)
        for (who, status, note), names in cases.items()
    )


def goals_table(found):
    lines = [["goal", "target", "auto", "best kernel", ""]]
    for goal in found:
        ratios = map(_ratio, (goal.target, goal.default, goal.best))
        lines.append([f"{goal.work}: {goal.case}", *ratios, goal.verdict])
    return table(lines, numeric=range(1, 4))
