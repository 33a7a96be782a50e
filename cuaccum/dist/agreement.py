"""Makes one rank's error every rank's, so that none is left waiting in a collective."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from cuaccum.dist.communicator import Communicator

_KINDS = (TypeError, ValueError, OSError, RuntimeError)

Report: TypeAlias = tuple[int, str]  # an error as it travels: its kind and its message


def report_of(error: BaseException) -> Report:
    kind = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), -1)
    return kind, str(error) or type(error).__name__


def error_of(report: Report) -> Exception:
    return _KINDS[report[0]](report[1])


def passed_on(reports: Sequence[Report | None], where: str = "") -> Report | None:
    """The first of the ranks' reports, with its rank."""
    heard = ((r[0], f"rank {rank} failed{where}: {r[1]}") for rank, r in enumerate(reports) if r)
    return next(heard, None)


@contextmanager
def together(*comms: Communicator) -> Iterator[None]:
    """If the block raises on one rank, it raises on all. It must hold no collective itself.

    Several communicators pass the news on in turn, so that it crosses a grid of ranks.
    """
    own: BaseException | None = None
    report = None
    try:
        yield
    except BaseException as error:
        own, report = error, report_of(error)
    for comm in comms:
        heard = passed_on(comm.gather_objects(report))
        report = report or heard
    if own:
        raise own
    if report:
        raise error_of(report)


def _plain(value: object) -> object:
    """So that equal values read alike: 1, 1.0 and NumPy's 1, or a list and a tuple."""
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def disagreement(comm: Communicator, facts: Mapping[str, object]) -> str | None:
    """Collective. Describes the first fact on which the ranks differ, if there is one."""
    texts = {name: repr(_plain(value)) for name, value in facts.items()}
    # Digests first: with many ranks and tensors, the facts themselves are large.
    digests = comm.gather_objects(hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest())
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    # Even if these ranks agree: those of a grid must all make the same number of collectives.
    gathered = comm.gather_objects(texts if other and comm.rank in (0, other) else None)
    if other is None:
        return None
    first, second = gathered[0], gathered[other]
    name = next(name for name in {**first, **second} if first.get(name) != second.get(name))
    return (
        f"the ranks disagree on {name}: {first.get(name, 'absent')} on rank 0, "
        f"but {second.get(name, 'absent')} on rank {other}"
    )
