"""Stops transformers' Trainer at its first step, where its first checkpoint would hang."""

import sys
from traceback import walk_stack


def refuse_saving_on_one_rank() -> None:
    """For an optimizer whose `state_dict` is collective. Trainer tells it nothing, but calls it."""
    if (module := sys.modules.get("transformers.trainer")) is None:
        return
    for frame, _ in walk_stack(None):
        caller = frame.f_locals.get("self") if frame.f_globals is vars(module) else None
        if isinstance(caller, module.Trainer):
            args = caller.args
            if args.save_strategy != "no" and not args.save_only_model and not args.should_save:
                raise RuntimeError(
                    "Trainer saves the optimizer on one rank, but with comm each rank has a part "
                    "of its state: leave comm out, or set save_only_model=True or "
                    "save_strategy='no'"
                )
