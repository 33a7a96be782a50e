"""The formulas of docs/ranks.md, and the counting that they are checked against."""

from collections import Counter

from cuaccum.dist.host import HostCommunicator


def state_bytes(parameters, shard_ranks):
    """Masters and two moments of 16-bit weights, on one rank."""
    return 12 * parameters / shard_ranks


def sent_bytes(parameters, ranks, shard_ranks, hierarchical=False, gradient=4, weight=2):
    """By one rank in one step."""
    inside = (shard_ranks - 1) / shard_ranks
    if shard_ranks == ranks:
        reduced = inside
    elif hierarchical:
        copies = ranks // shard_ranks
        reduced = inside + 2 * (copies - 1) / copies / shard_ranks
    else:
        reduced = 2 * (ranks - 1) / ranks
    return parameters * (gradient * reduced + weight * inside)


class Counted:
    """A communicator that counts its calls, and those of the ones split from it."""

    def __init__(self, comm, calls=None):
        self._comm, self.rank, self.size = comm, comm.rank, comm.size
        self.calls = Counter() if calls is None else calls
        self.check = comm.check
        self.through_host = getattr(comm, "through_host", False)
        for name in "all_reduce", "reduce_scatter", "all_gather", "broadcast", "gather_objects":
            setattr(self, name, self._counting(name))

    def _counting(self, name):
        def call(argument):
            self.calls[name] += 1
            return getattr(self._comm, name)(argument)

        return call

    def split(self, color, device):
        return Counted(self._comm.split(color, device), self.calls)


class Metered:
    """A channel that counts the bytes it sends, and `comm`, a communicator on it."""

    def __init__(self, comm):
        self._channel, self.sent = getattr(comm, "_host", comm)._channel, 0
        self.piece_bytes = self._channel.piece_bytes
        self.comm = HostCommunicator(self, range(comm.size), comm.rank)

    def exchange(self, send, receive):
        self.sent += send[1].nbytes if send else 0
        self._channel.exchange(send, receive)
