"""Runs a round's sends in order, beside the caller's work."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from cuaccum.backend import Backend, Event, Stream, backend_for

Ticket = Future[Event]  # done when its send has run, or on a GPU has been queued


class Sender:
    """On a GPU they go to `stream`. If the transport makes its host wait, a thread does that."""

    def __init__(self, backend: Backend, stream: Stream, threaded: bool) -> None:
        self._backend, self._stream = backend, stream
        self._own = backend_for(backend.index)  # neither torch's stream nor its threads
        self._last: Ticket | None = None
        self._error: BaseException | None = None
        self._jobs: SimpleQueue[Callable[[], None] | None] | None = None
        if threaded:
            self._jobs = SimpleQueue()
            # A daemon, as it may be waiting for a rank that has died.
            threading.Thread(target=_work, args=[self._jobs], daemon=True).start()

    def submit(self, send: Callable[[Backend], None]) -> Ticket:
        """`send` follows the work so far on the current stream."""
        ready, ticket = self._backend.record(self._backend.stream()), Ticket()

        def job() -> None:
            try:
                if self._error:  # no message can be paired after that
                    raise self._error
                with self._own.using(self._stream):
                    self._own.wait(ready)
                    send(self._own)
                    ticket.set_result(self._own.record(self._stream))
            except BaseException as error:
                self._error = error
                ticket.set_exception(error)

        self._last = ticket
        self._jobs.put(job) if self._jobs else job()
        return ticket

    def wait(self, ticket: Ticket | None = None) -> None:
        """Order later work on the current stream after this send, or after all of them."""
        if ticket := ticket or self._last:
            self._backend.wait(ticket.result())

    def close(self) -> None:
        if self._jobs:
            self._jobs.put(None)
        self.wait()


def _work(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
