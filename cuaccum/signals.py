"""Keeps Ctrl-C and other signal handlers from running in the middle of a change."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost
import threading
from collections.abc import Callable
from contextlib import ExitStack
from itertools import compress
from typing import Any

_NUMBERS = sorted(_signal.valid_signals())


class SignalsHeld:
    """Python's handlers run when the outermost such block ends.

    A second Ctrl-C is the way out of a long wait, so only a `firm` block holds that back.
    """

    outermost: "SignalsHeld | None" = None
    _holds, _firm_blocks = False, 0

    def __init__(self, firm: bool = False) -> None:
        self._firm = firm

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            self._firm = False
            return
        if not SignalsHeld.outermost:
            self._hold()
        SignalsHeld._firm_blocks += self._firm

    def _hold(self) -> None:
        handlers = list(map(_signal.getsignal, _NUMBERS))
        pairs = compress(zip(_NUMBERS, handlers, strict=True), map(callable, handlers))
        self._handlers: dict[int, Callable[[int, Any], object]] = dict(pairs)
        self._pending: dict[int, Any] = {}
        for number in self._handlers:
            _signal.signal(number, self._receive)
        SignalsHeld.outermost, self._holds = self, True

    def _receive(self, number: int, frame: Any) -> None:
        # Outside the block it passes signals on, so an interrupt may safely leave it installed.
        second = number == _signal.SIGINT in self._pending
        if SignalsHeld.outermost is self and (SignalsHeld._firm_blocks or not second):
            self._pending[number] = frame
            return
        self._pending.pop(number, None)
        try:
            self._handlers[number](number, frame)
        except BaseException:
            if SignalsHeld.outermost is self:  # the error may keep `__exit__` from running
                SignalsHeld.outermost = None
            raise

    def __exit__(self, *error: object) -> None:
        SignalsHeld._firm_blocks -= self._firm
        if not self._holds:
            return
        SignalsHeld.outermost = None
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        if self._pending:
            with ExitStack() as stack:  # each runs, even if an earlier one raises
                for number, frame in reversed(self._pending.items()):
                    stack.callback(self._handlers[number], number, frame)
