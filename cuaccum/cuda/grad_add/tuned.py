"""Kernels in order of measured speed, in the user's cache: a JSON file for each card model."""

import json
import re
import warnings
from functools import cache
from pathlib import Path

from cuaccum.cuda import user_cache
from cuaccum.cuda.grad_add import repack
from cuaccum.cuda.grad_add.work import Work, is_16_bit

_VERSION = 1


def shape_class(work: Work) -> str:
    """Names the calls that share a ranking: those alike once sizes round up to powers of two."""
    largest = max(work.products, key=lambda it: it.p * it.q * sum(term[2] for term in it.terms))
    terms = len(largest.terms)
    rows = sum(term[2] for term in largest.terms) // max(terms, 1)
    sizes = (largest.p, largest.q, rows, terms, len(work.products))
    name = "{} {}x{} rows={} terms={} jobs={}".format(
        work.dtype.name, *(1 << max(size - 1, 0).bit_length() for size in sizes)
    )
    if is_16_bit(largest.matrix):
        name += " 16-bit-output"
    if work.dtype.itemsize == 2 and not repack.is_packed(largest):
        name += " strided"
    return name


def path(card: str) -> Path:
    return user_cache.folder() / f"tuned-{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json"


@cache
def rankings(card: str) -> dict[str, list[str]]:
    """Kernel names by shape class, the fastest first. A process reads the file once."""
    return {shapes: names.split() for shapes, names in _read(path(card)).items() if names.strip()}


def ranking(card: str, work: Work) -> list[str]:
    known = rankings(card)
    return known.get(shape_class(work), []) if known and work.products else []


def record(card: str, work: Work, kernels: list[str]) -> None:
    new = {shape_class(work): " ".join(kernels)}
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
