"""Syncs and locks, as far as the file system has them."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The error of a write or a sync does not say of what."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def write_durably(path: Path, blocks: Iterable[bytes], mode: str = "xb") -> None:
    with _naming(path), path.open(mode) as file:
        file.writelines(blocks)
        file.flush()
        _sync(file.fileno())


def sync_names(folder: Path) -> None:
    with _naming(folder), suppress(PermissionError):  # a parent may let us write, but not read
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def taking_turns(lock: Path, exclusive: bool) -> Iterator[None]:
    """Hold the lock if there can be one: it spares failures, and no checkpoint depends on it.

    The system frees the lock of a process that dies, so none is ever stale.
    """
    import fcntl  # POSIX only, and the rest of cuaccum does without it

    def release() -> None:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor

    access = os.O_RDWR | os.O_CREAT if exclusive else os.O_RDONLY
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(lock, access | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
            stack.callback(os.close, descriptor)
            stack.callback(release)
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
