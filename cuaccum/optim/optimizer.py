"""What all the optimizers share."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, ClassVar, NoReturn, TypedDict

from cuaccum import arrays
from cuaccum.arguments import Arguments, as_fp32, copied, count, expect_shape, flag, number
from cuaccum.arrays import FLOAT32, FLOAT64, FLOATS, Array
from cuaccum.backend import Backend, Scalar
from cuaccum.dist.agreement import together
from cuaccum.dist.calls import Calls
from cuaccum.dist.communicator import Communicator, SingleRank
from cuaccum.dist.topology import BUCKET_ELEMENTS, RankOptions, Topology, require_agreement
from cuaccum.grads.exchange import Dense, Local
from cuaccum.grads.parameter import Parameter
from cuaccum.grads.sums import Sums
from cuaccum.optim import saved
from cuaccum.optim.codings import MASTER, with_formats
from cuaccum.optim.groups import Group, Groups, make_groups
from cuaccum.optim.members import Members, facts_of
from cuaccum.optim.reducing import reducing
from cuaccum.optim.result import OutcomeSlots, StepResult
from cuaccum.optim.scaler import LossScaler
from cuaccum.optim.sparse import TRIED, Compressor, Ramp
from cuaccum.optim.state import State
from cuaccum.optim.step import Policy, Step, check_max_grad_norm, step_arrays
from cuaccum.rules import Rule
from cuaccum.signals import SignalsHeld
from cuaccum.tables import SKIPS, Span, span_table


class CommonOptions(TypedDict, total=False):
    """The keyword arguments that every optimizer takes. `Optimizer` explains them."""

    max_grad_norm: float | None
    accumulation_steps: int
    scaler: LossScaler | None
    skip_nonfinite: bool
    max_skips: int | None
    master_dtype: str
    state_dtype: str
    comm: Communicator | None
    shard_ranks: int | None
    average: bool
    reduce_dtype: str
    clip_after_reduce: bool
    hierarchical: bool
    stage: int
    overlap: bool
    bucket_elements: int
    model_comm: Communicator | None


class Optimizer:
    """The base of the update rules.

    `params` is a list of Parameters on one device, or of groups such as
    `{"params": [...], "weight_decay": 0.0}`. 16-bit weights get fp32 masters.

    - `max_grad_norm` clips the global norm. `scaler` is divided out and adjusted in each step.
    - With `accumulation_steps=k`, only every k-th call of `step` is one.
    - `skip_nonfinite=False` applies gradients unchecked, which saves a pass if nothing clips.
    - After `max_skips` skipped steps in a row, `step` raises. Those in which a loss scale could
      still fall do not count. None never stops.
    - `master_dtype="int16"` keeps a bf16 weight's master as a 16-bit remainder. `state_dtype` may
      be "bfloat16" or "int8", which are rounded stochastically.
    - `comm` joins data-parallel ranks, of which every `shard_ranks` (by default all) share one copy
      of the state. Gradients travel in `reduce_dtype`, through the shard groups first if
      `hierarchical`, and `average` divides their sum by `comm.size`. `clip_after_reduce=False`
      clips each rank's own gradient in place of the sum.
    - Gradients travel in buckets of `bucket_elements`. At `stage` 2 their sums are sharded too, and
      with `overlap` they travel beside the backward pass. Both are for use with `reducing`.
    - `model_comm` joins ranks that hold other parameters, for the norm and the overflow flag.
    """

    rule: ClassVar[Rule]
    ramp: Ramp | None = None  # a rule that compresses sets it before this constructor runs

    def __init__(
        self,
        params: Any,
        defaults: Mapping[str, Any],
        *,
        max_grad_norm: float | None = None,
        accumulation_steps: int = 1,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool = True,
        max_skips: int | None = 100,
        master_dtype: str = "float32",
        state_dtype: str = "float32",
        comm: Communicator | None = None,
        shard_ranks: int | None = None,
        average: bool = True,
        reduce_dtype: str = "float32",
        clip_after_reduce: bool = True,
        hierarchical: bool = False,
        stage: int = 1,
        overlap: bool = False,
        bucket_elements: int = BUCKET_ELEMENTS,
        model_comm: Communicator | None = None,
    ) -> None:
        calls = Calls(comm, model_comm)
        comm, model_comm = calls.communicators()
        with calls.constructing():
            with together(comm, model_comm):
                groups = make_groups(params, defaults, self.rule)
                rule, self._members = with_formats(self.rule, master_dtype, state_dtype), Members()
                backend = self._members.check(groups)
                self._policy = _policy(max_grad_norm, skip_nonfinite, scaler)
                self.max_skips = max_skips
                window = count("accumulation_steps", accumulation_steps)
                shard_ranks = comm.size if shard_ranks is None else shard_ranks
                reduction = average, reduce_dtype, clip_after_reduce, hierarchical
                options = RankOptions(shard_ranks, *reduction, stage, overlap, bucket_elements)
                options.check(comm, model_comm, backend.index)

            stepping = {
                "max_grad_norm": self._policy.max_grad_norm,
                "skip_nonfinite": self._policy.skip_nonfinite,
                "max_skips": max_skips,
                "accumulation_steps": window,
                "scaler": scaler and scaler.read(),
                "clip_after_reduce": options.clip_after_reduce,
            }
            facts = {"the rule": self.rule.name, **vars(options), **facts_of(groups, defaults)}
            facts |= {"master_dtype": master_dtype, "state_dtype": state_dtype}
            facts |= vars(self.ramp) if self.ramp else {}
            facts["the kind of device"] = "CPU" if backend.index == arrays.CPU else "GPU"
            require_agreement(comm, facts, model_comm, stepping)

            with SignalsHeld(), backend.activated():
                topology = Topology(backend, calls, options)
                self._mailbox = backend.mailbox(2)
                sums, large = Sums(window), self.ramp.min_elements if self.ramp else 0
                self._exchange = Dense(backend, topology, sums) if comm.size > 1 else Local()
                self._slots = OutcomeSlots(backend, batch=256)
                self.shard = State(
                    backend, rule, Groups(defaults, rule), topology, scaler, sums, large
                )
                self._adopt(groups)
                self._step, self._step_version = self._build_step(), self.shard.version
                if scaler:
                    scaler.attach(backend)

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Take on more parameters, with fresh state. Collective."""
        with self.shard.acting("add_param_group"):
            self._add_group(group)

    def _add_group(self, group: Mapping[str, Any]) -> None:
        shard, comm = self.shard, self.shard.topology.comm
        shard.refuse_if_superseded()
        with together(comm):
            groups = make_groups([group], self.defaults, self.rule)
            backend = self._members.check(groups, shard.backend)
        require_agreement(comm, facts_of(groups, self.defaults), SingleRank(), {})
        shard.backend = backend  # it follows torch from the first tensor on
        with shard.running():
            self._adopt(groups)

    def _adopt(self, groups: Sequence[Group]) -> None:
        new = [parameter for group in groups for parameter in group["params"]]
        self._exchange.broadcast({i: parameter.view.array for i, parameter in enumerate(new)})
        with SignalsHeld(firm=True):
            self.shard.extend(groups)
            self._members.add(groups)
        if self.shard.topology.comm.size > 1:
            arrays.mark_written(self.shard.torch_tensors)

    def _build_step(self) -> Step:
        shard, backend = self.shard, self.shard.backend
        shard.groups.upload(backend)
        self._exchange.prepare([p.view.array for p in shard.parameters])
        groups, gradients = shard.groups, {i: shard.sums.arrays[i] for i in shard.pieces}
        tables = step_arrays(
            backend, shard.segments(), groups.of_tensor, groups.table, shard.counts
        )
        parts = shard.topology, self._exchange, self._slots
        compressor = None
        if self.ramp:
            sizes = {i: shard.weight(i).size for i in shard.pieces}
            compressor = Compressor(backend, self.ramp, tables, sizes, shard.topology.comm)
        return Step(backend, shard.rule, tables, *parts, gradients, compressor)

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that a new group starts with."""
        return self.shard.groups.defaults

    @property
    def param_groups(self) -> list[Group]:
        """Each group's parameters and options. Edits to the options reach the next step."""
        return self.shard.groups.dicts

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self.shard.groups.dicts = groups

    @property
    def lr(self) -> float:
        """The first group's rate. Setting it sets every group's, also in a captured graph."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        rate = number("lr", value, "[0, inf)")
        with self.shard.acting("set lr", collective=False), self.shard.running() as backend:
            for group in self.param_groups:
                group["lr"] = rate
            self.shard.groups.upload(backend)

    @property
    def max_grad_norm(self) -> float | None:
        """As at construction. A new value reaches the next step, but not a captured graph."""
        return self._policy.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if self.ramp and value is not None:
            raise ValueError(f"max_grad_norm must be None for {self.rule.name}: use clip_norm")
        self._policy = self._policy._replace(max_grad_norm=check_max_grad_norm(value))

    @property
    def max_skips(self) -> int | None:
        """As at construction."""
        return self._max_skips

    @max_skips.setter
    def max_skips(self, value: int | None) -> None:
        self._max_skips = None if value is None else count("max_skips", value)

    def __setattr__(self, name: str, value: object) -> None:
        refuse_assignment(type(self), self.rule, name)
        super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} holds the addresses of its parameters, so it cannot be copied "
            "or pickled: build another on copies of them, and give it this one's state_dict()"
        )

    @property
    def scaler(self) -> LossScaler | None:
        """The loss scaler that the optimizer was given."""
        return self._policy.scaler

    @property
    def step_count(self) -> int:
        """The number of applied updates. On a GPU, reading it waits for the device."""
        return int(self.shard.backend.download(self.shard.counts[:1])[0])

    def step(self, grad_multiplier: Any = 1.0, *, last: bool = False) -> StepResult:
        """Turn the gradient sums into an update of the weights, and use them up. Collective.

        In order: sum over ranks, multiply by `grad_multiplier` (a number or a device scalar, the
        same on every rank), unscale, clip, update, set the 16-bit weights, adjust the scaler. A
        gradient that is not finite skips the update. A parameter with no gradient is left alone.
        `last=True` ends an accumulation window early.
        """
        shard, sums, call = self.shard, self.shard.sums, Arguments()
        with sums.lock, shard.acting("step", collective=(updates := self.ends_window(last))):
            shard.refuse_if_superseded()
            call.place("the optimizer", shard.backend.index, shard.backend.torch)
            multiplier = call.scalar("grad_multiplier", grad_multiplier)
            if not updates:
                sums.calls += 1
                return StepResult()
            shard.refuse_if_waiting("update")
            # Ranks that go ahead would wait for good, so they learn of it from the checksum.
            if (unsound := shard.unsound_sum()) and not shard.topology.is_steady(shard.backend):
                raise RuntimeError(unsound)
            self._refuse_unscaled_loss()
            with call.running() as backend:
                result = self._update(backend, as_fp32(backend, multiplier), bool(unsound))
            if unsound:
                shard.backend.download(shard.counts[:1])  # until the mailbox has this step's news
                with suppress(RuntimeError):
                    self._step.report_disagreement(self._mailbox)
                raise RuntimeError(f"{unsound}. On all ranks, the step has dropped its gradients")
            self._step.report_disagreement(self._mailbox)
            if self._max_skips and self._mailbox[SKIPS] >= self._max_skips:
                self._mailbox[SKIPS] = 0
                raise RuntimeError(
                    f"max_skips={self._max_skips} steps in a row were skipped, as their gradients "
                    "were not finite or too large to square: the model is not training"
                )
            return result

    def reducing(self, tape: Any = None, store: Any = None) -> AbstractContextManager[None]:
        """Collective. One round of reduction, around a backward pass.

        Each bucket leaves as soon as neither `tape` nor `store` can add to it, and the rest at the
        block's end. Stage 2 takes a round for each micro-batch, and stage 1 at most one in a step,
        around the last. A later gradient waits for the next round; with none, the step raises.
        """
        return reducing(self.shard, self._exchange, tape, store)

    def ends_window(self, last: bool = False) -> bool:
        """Whether the next `step(last=last)` is one that updates."""
        return flag("last", last) or self.shard.sums.calls + 1 >= self.shard.sums.window

    def _refuse_unscaled_loss(self) -> None:
        scaler, shard = self.scaler, self.shard
        # In a pipeline, only the stage that has the loss reads the scale.
        if (
            scaler
            and not scaler.was_read
            and shard.topology.stages == 1
            and shard.sums.used().any()
        ):
            raise RuntimeError(
                "this optimizer has a loss scaler, but its scale has never been read, so the loss "
                "cannot have been scaled: multiply the loss by scaler.scale (in torch, by "
                "opt.loss_scale), after building the optimizer"
            )

    def _update(self, backend: Backend, multiplier: Scalar, vetoes: bool) -> StepResult:
        shard, sums = self.shard, self.shard.sums
        sums.join(backend)
        shard.groups.upload(backend)
        shard.place_thawed()
        if self._step_version != shard.version:
            backend.keep_until_done(self._step)  # it may be running on another stream
            self._step, self._step_version = self._build_step(), shard.version
        policy = self._policy._replace(mailbox=self._mailbox)
        checksum = zlib.crc32(repr(policy.max_grad_norm).encode(), shard.groups.checksum)
        if compressor := self._step.compressor:
            compressor.begin(self.param_groups[0].setdefault(TRIED, 0))
            checksum ^= compressor.stage + 1
        if vetoes:
            checksum = zlib.crc32(str(shard.topology.comm.rank).encode(), checksum)
        return self._step.run(
            sums.used(), multiplier, policy, checksum, self._updating, sums.reduced
        )

    @contextmanager
    def _updating(self) -> Iterator[None]:
        shard = self.shard
        with shard.changing("step"):
            yield
            written = shard.updated_tensors()
            shard.sums.consume(shard.backend)
            shard.sums.steps += 1
            if self.ramp:
                self.param_groups[0][TRIED] += 1
            arrays.mark_written(written)

    def zero_grad(self) -> None:
        """Drop the gradients without a step. Inside an accumulation window, do nothing, unless
        a gradient there was left half written: that ends the window.
        """
        shard = self.shard
        with SignalsHeld(), shard.sums.lock:
            shard.refuse_if_superseded()
            shard.sums.refuse_reentry()
            if shard.sums.in_round:
                raise RuntimeError("zero_grad cannot be called inside reducing")
            if not shard.sums.calls or shard.sums.torn:
                shard.refuse_if_waiting("zero_grad")
                shard.sums.join(shard.backend)
                shard.sums.consume(shard.backend)

    def _index(self, parameter: Parameter) -> int:
        if not isinstance(parameter, Parameter):
            raise TypeError(f"parameter must be a Parameter, not {type(parameter).__name__}")
        if parameter not in self._members.indexes:
            raise ValueError(f"{parameter} is not in this optimizer")
        return self._members.indexes[parameter]

    def master(self, parameter: Parameter) -> Array:
        """A copy of the parameter's whole fp32 value, on its device. Collective."""
        with self.shard.acting("master"), self.shard.running() as backend:
            tensor, weight = self._index(parameter), parameter.view.array
            self.shard.topology.require_same(f"parameter {tensor}")
            if weight.dtype == FLOAT32 or tensor not in self.shard.pieces:
                return copied(backend, weight, FLOAT32, like=weight)
            return self.shard.whole(tensor, MASTER)

    def set_master(self, parameter: Parameter, value: Any) -> None:
        """Set the parameter's fp32 value, and its weight to that rounded. Call it on every rank."""
        shard, tensor, call = self.shard, self._index(parameter), Arguments()
        weight = call.join("parameter", parameter.view)
        value = call.read("value", value, (*FLOATS, FLOAT64))
        expect_shape("value", value, weight.shape, "like the parameter")
        with shard.acting("set_master", collective=False), call.running() as backend:
            shard.sums.join(backend)
            master = arrays.flat(copied(backend, value, FLOAT32, like=weight))
            spans = [Span(weight, master)]
            if weight.dtype != FLOAT32:
                shard.place([tensor])
                held = shard.held(tensor, MASTER)
                if (own := shard.view(tensor, MASTER, held)).dtype == FLOAT32:
                    spans.append(Span(own, master[held.start : held.stop]))
                else:
                    shard.write(tensor, 0, {MASTER: backend.download(master)})
            backend.accumulate(span_table(spans))
            arrays.mark_written([parameter.data] if parameter.view.owner == "torch" else [])

    def state_dict(self) -> dict[str, Any]:
        """Options, counts, scaler, masters and states, as Python values and NumPy copies.

        Weights and gradients are not in it. Collective: every rank gets the whole state.
        """
        with self.shard.acting("state_dict"):
            return saved.state_dict(self.shard)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a `state_dict` from any device and number of ranks, and drop the gradients.

        Weights are left alone: load them before or after. A state that does not fit is a
        ValueError, and changes nothing. Collective.
        """
        with self.shard.acting("load_state_dict", mends=True):
            saved.load_state_dict(self.shard, state)

    @contextmanager
    def lend(self, loading: bool) -> Iterator[State]:
        """For `cuaccum.save` and `cuaccum.load`."""
        with self.shard.acting("load" if loading else "save", mends=loading):
            yield self.shard


def refuse_assignment(kind: type, rule: Rule, name: str) -> None:
    """An attribute named like an option would seem to change it."""
    if not hasattr(kind, name):
        if name in rule.options or name in rule.optional:
            raise AttributeError(f"{name} is an option of each group: set it in param_groups")
        if name in CommonOptions.__annotations__ or (rule.private and name in Ramp.OPTIONS):
            raise AttributeError(f"{name} cannot be changed: build a new optimizer")


def _policy(max_grad_norm: Any, skip_nonfinite: Any, scaler: Any) -> Policy:
    if not isinstance(scaler, LossScaler | None):
        raise TypeError(f"scaler must be a LossScaler or None, not {type(scaler).__name__}")
    if not flag("skip_nonfinite", skip_nonfinite) and scaler:
        raise ValueError("skip_nonfinite must be True with a scaler, which works by skipping")
    if scaler and scaler.taken:
        raise ValueError("scaler belongs to another optimizer: give each its own LossScaler")
    return Policy(check_max_grad_norm(max_grad_norm), bool(skip_nonfinite), scaler)
