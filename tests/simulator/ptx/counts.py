"""What a launch is counted to have done."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Waste(NamedTuple):
    """An instruction that touched more sectors, or took more wavefronts, than it had to."""

    text: str
    requests: int
    excess_sectors: int
    bank_conflicts: int


@dataclass(frozen=True)
class Counts:
    """A request is one instruction of one warp. TMA copies count as bytes but not as requests."""

    bytes_read: int  # global memory; an atomic both reads and writes
    bytes_written: int
    read_by_allocation: np.ndarray
    written_by_allocation: np.ndarray
    bytes_by_width: dict[int, int]  # by one thread's access; TMA counts as 16
    global_requests: int
    sectors: int  # of 32 bytes, touched by each request
    ideal_sectors: int  # the fewest that the distinct bytes of each request could take
    shared_requests: int
    bank_conflicts: int  # wavefronts beyond one for each phase of a request
    instructions: int  # executed by warps
    by_instruction: list[Waste]  # the worst first
    accesses: np.ndarray | None  # if traced: the global ones, in order, as records of ACCESS
