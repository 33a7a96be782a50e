"""Steps that find no gradient but those that an earlier step has used."""

import math

from cuaccum.grads.ops import grad_norm
from cuaccum.optim.optimizer import Optimizer as Core
from cuaccum.optim.result import StepResult
from cuaccum.torch.members import Members
from cuaccum.torch.spent import Cause


class Repeats:
    """Writes through `.data`, or by a CUDA graph, leave no trace but in the gradients' norm.

    Once a program has been seen to write so, its steps use whatever `.grad` holds, as torch's do.
    """

    def __init__(self) -> None:
        self.sees_writes = True
        self._multiplier: float | None = None  # of the latest step, if its norm tells of `.grad`
        self._norm, self._count = math.nan, 0

    def note_step(self, core: Core, multiplier: object) -> None:
        self._count, self._multiplier = 0, None
        if isinstance(multiplier, float) and not core.scaler:
            self._multiplier = multiplier

    def has_nothing_new(self, core: Core, members: Members, latest: StepResult | None) -> bool:
        stepped = [spent for spent in members.spent() if spent.cause is Cause.STEPPED]
        others_wait = core.shard.topology.has_ranks or members.are_spread
        if not stepped or not self.sees_writes or others_wait:
            return False
        grads = [tensor.grad for tensor in members.tensors if tensor.grad is not None]
        if not grads or sum(len(spent.unchanged()) for spent in stepped) < len(grads):
            return False
        core.shard.refuse_if_waiting("update")
        if not self._count:
            self._norm = math.nan if not latest or latest.grad_norm is None else latest.grad_norm
        all_there = len(grads) == sum(spent.count for spent in stepped)
        if all_there and math.isfinite(self._norm) and self._multiplier:
            norm = float(grad_norm([grad.to_dense() for grad in grads])) * abs(self._multiplier)
            if not math.isclose(norm, self._norm, rel_tol=1e-6):
                self.sees_writes = False
                return False
        self._count += 1
        if core.max_skips and self._count % core.max_skips == 0:
            raise RuntimeError(
                f"max_skips={core.max_skips} steps in a row found only gradients that an earlier "
                "step had used: run backward, or assign .grad or write to it, not to its .data"
            )
        return True
