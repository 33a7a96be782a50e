"""Kernels in order of measured speed, in the user's cache: a JSON file for each card model."""

import json
import re
import warnings
from functools import cache
from pathlib import Path

from cuaccum.cuda import user_cache

_VERSION = 1


def path(card: str) -> Path:
    return user_cache.folder() / f"tuned-{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json"


@cache
def rankings(card: str) -> dict[str, list[str]]:
    """Kernel names by shape class, the fastest first. A process reads the file once."""
    return {shapes: names.split() for shapes, names in _read(path(card)).items() if names.strip()}


def record(card: str, shapes: str, kernels: list[str]) -> None:
    new = {shapes: " ".join(kernels)}
    content = {"version": _VERSION, "winners": _read(path(card)) | new}
    user_cache.write(path(card), json.dumps(content, indent=1, sort_keys=True).encode())
    rankings.cache_clear()


def _read(file: Path) -> dict[str, str]:
    try:
        content = json.loads(file.read_bytes())
        if not isinstance(content, dict) or content.get("version") != _VERSION:
            raise ValueError(f"it is not in format version {_VERSION}")
        found = content.get("winners")
        if not isinstance(found, dict) or not all(isinstance(v, str) for v in found.values()):
            raise ValueError("it has no table of kernel names")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        warnings.warn(
            f"ignoring the tuning results in {file} ({error}): delete the file or tune again",
            RuntimeWarning,
            stacklevel=2,
        )
        return {}
    return found
