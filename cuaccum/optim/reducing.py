"""The block around one round of reduction."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from cuaccum.grads.deferred import WeightGradStore
from cuaccum.grads.exchange import Local
from cuaccum.optim.state import State
from cuaccum.signals import SignalsHeld


@contextmanager
def reducing(state: State, exchange: Local, tape: Any, store: Any) -> Iterator[None]:
    """The caller's code runs with no lock held. However it ends, the round is finished."""
    sums, call = state.sums, ExitStack()

    def end() -> None:
        sums.in_round = False
        with state.running():
            exchange.end_round()

    began = False
    try:
        with SignalsHeld(), sums.lock:
            if sums.in_round:
                raise RuntimeError("reducing cannot be called inside reducing")
            call.enter_context(state.topology.calling("reducing"))
            with state.acting("reducing", collective=False), state.running() as backend:
                _check(state, tape, store)
                call.enter_context(state.topology.round(backend))
                call.callback(end)
                sums.in_round, sums.rounds, began = True, sums.rounds + 1, True
                exchange.begin_round([writer for writer in (tape, store) if writer is not None])
        yield
    except BaseException as error:
        _close(state, call, began, error)
        raise
    _close(state, call, began, None)


def _close(state: State, call: ExitStack, began: bool, error: BaseException | None) -> None:
    """Other ranks hear of an error here, and theirs is raised here."""
    with SignalsHeld(), state.sums.lock:
        whole = False
        try:
            call.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]
            whole = error is None
        finally:
            if began and not whole:
                state.sums.tear(0, "may have left incomplete, as an error ended reducing")


def _check(state: State, tape: Any, store: Any) -> None:
    options = state.topology.options
    if tape is not None and not hasattr(tape, "may_write"):
        raise TypeError(f"tape must be a Tape or None, not {type(tape).__name__}")
    if not isinstance(store, WeightGradStore | None):
        raise TypeError(f"store must be a WeightGradStore or None, not {type(store).__name__}")
    state.refuse_if_superseded()
    if state.rule.private or not options.clip_after_reduce:
        cause = state.rule.name if state.rule.private else "clip_after_reduce=False"
        raise RuntimeError(
            f"reducing cannot be used with {cause}, which needs a rank's own gradient"
        )
    if options.stage == 1 and state.sums.rounds:
        raise RuntimeError(
            "stage 1 takes one round in a step: put reducing around the last micro-batch alone, "
            "or use stage=2"
        )
