"""Where the command line's child processes run, in tests."""

import json
from pathlib import Path

from cuaccum.testing.isolation import Outcome, describe


def simulate_children(monkeypatch, **options):
    """Each Python process that starts from now on has a simulator of its own."""
    monkeypatch.syspath_prepend(Path(__file__).parent / "children")
    monkeypatch.setenv("SIMULATOR", json.dumps(options))


def run_children_here(monkeypatch, *modules):
    """Quicker, and the tasks see this process's simulator and patches."""

    def here(task, limit):
        items = []
        try:
            items.extend(task())
        except Exception as error:
            return Outcome(items, describe(error), "", 0.0)
        return Outcome(items, None, "", 0.0)

    for module in modules:
        monkeypatch.setattr(module, "isolated", here)


def plant_bug(monkeypatch, filename, sound, broken):
    """Edit a kernel's source for the simulator that is installed."""
    from cuaccum.cuda import compiler

    source = compiler.source

    def edited(name, **defines):
        code = source(name, **defines)
        assert name != filename or sound in code
        return code.replace(sound, broken) if name == filename else code

    monkeypatch.setattr(compiler, "source", edited)


def rows_of(printed):
    """Each printed line's words, by its first word."""
    return {words[0]: words[1:] for line in printed.splitlines()[::-1] if (words := line.split())}
