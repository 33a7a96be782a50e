import sys

import pytest

from cuaccum.testing.isolation import isolated
from tests.cli import tasks


def test_items_come_back(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pickle.py").write_text("raise SystemExit('the working folder was imported')")
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    assert isolated(tasks.count, 600)[:2] == ([1, "two", {3: 4}], None)


def test_an_exception_is_one_line_and_its_traceback_is_kept():
    items, error, output, _ = isolated(tasks.fail, 600)
    assert (items, error) == (["first"], "ValueError: one line")
    assert "some output" in output
    assert "and another" in output


@pytest.mark.parametrize(
    ("task", "error"), [(tasks.crash, "(signal 9)"), (tasks.leave, "ended early, with status 0")]
)
def test_a_process_that_does_not_finish_has_failed(task, error):
    outcome = isolated(task, 600)
    assert len(outcome.items) == 1
    assert error in outcome.error
