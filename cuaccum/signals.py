"""Keeps Ctrl-C and other signal handlers from running in the middle of a change."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost
import threading
from collections.abc import Callable
from contextlib import ExitStack
from itertools import compress
from typing import Any

_NUMBERS = sorted(_signal.valid_signals())


class SignalsHeld:
    """Python's handlers run when the outermost such block ends. A second Ctrl-C is not held."""

    outermost: "SignalsHeld | None" = None

    def __enter__(self) -> None:
        if SignalsHeld.outermost or threading.current_thread() is not threading.main_thread():
            return
        handlers = list(map(_signal.getsignal, _NUMBERS))
        pairs = compress(zip(_NUMBERS, handlers, strict=True), map(callable, handlers))
        self._handlers: dict[int, Callable[[int, Any], object]] = dict(pairs)
        self._pending: dict[int, Any] = {}
        for number in self._handlers:
            _signal.signal(number, self._receive)
        SignalsHeld.outermost = self

    def _receive(self, number: int, frame: Any) -> None:
        # Outside the block it passes signals on, so an interrupt may safely leave it installed.
        if SignalsHeld.outermost is self and not (number == _signal.SIGINT in self._pending):
            self._pending[number] = frame
        else:
            self._pending.pop(number, None)
            self._handlers[number](number, frame)

    def __exit__(self, *error: object) -> None:
        if SignalsHeld.outermost is not self:
            return
        SignalsHeld.outermost = None
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        if self._pending:
            with ExitStack() as stack:  # each runs, even if an earlier one raises
                for number, frame in reversed(self._pending.items()):
                    stack.callback(self._handlers[number], number, frame)
