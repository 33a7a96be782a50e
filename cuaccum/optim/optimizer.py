"""What all the optimizers share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypedDict

from cuaccum import arrays
from cuaccum.arguments import Arguments, as_fp32, copied, count, expect_shape, flag, number
from cuaccum.arrays import FLOAT32, FLOAT64, FLOATS, Array
from cuaccum.dist.agreement import together
from cuaccum.dist.communicator import Communicator, SingleRank
from cuaccum.dist.topology import RankOptions, Topology, communicator, require_agreement
from cuaccum.grads.exchange import Dense, Local
from cuaccum.grads.parameter import Parameter
from cuaccum.optim import saved
from cuaccum.optim.groups import Group, Groups, make_groups
from cuaccum.optim.result import OutcomeSlots, StepResult
from cuaccum.optim.scaler import LossScaler
from cuaccum.optim.state import MASTER, State
from cuaccum.optim.step import Policy, Step, check_max_grad_norm, check_tensor_count, step_arrays
from cuaccum.rules import Rule
from cuaccum.tables import Span, span_table


class CommonOptions(TypedDict, total=False):
    """The keyword arguments that every optimizer takes. `Optimizer` explains them."""

    max_grad_norm: float | None
    accumulation_steps: int
    scaler: LossScaler | None
    skip_nonfinite: bool
    comm: Communicator | None
    shard_ranks: int | None
    average: bool
    reduce_dtype: str
    clip_after_reduce: bool
    hierarchical: bool
    model_comm: Communicator | None


class Optimizer:
    """The base of the update rules.

    `params` is a list of Parameters on one device, or of groups such as
    `{"params": [...], "weight_decay": 0.0}`. 16-bit weights get fp32 masters.

    - `max_grad_norm` clips the global norm. `scaler` is divided out and adjusted in each step.
    - With `accumulation_steps=k`, only every k-th call of `step` is one.
    - `skip_nonfinite=False` applies gradients unchecked, which saves a pass if nothing clips.
    - `comm` joins data-parallel ranks, of which every `shard_ranks` (by default all) share one copy
      of the state. Gradients travel in `reduce_dtype`, through the shard groups first if
      `hierarchical`, and `average` divides their sum by `comm.size`. `clip_after_reduce=False`
      clips each rank's own gradient in place of the sum.
    - `model_comm` joins ranks that hold other parameters, for the norm and the overflow flag.
    """

    rule: ClassVar[Rule]

    def __init__(
        self,
        params: Any,
        defaults: Mapping[str, Any],
        *,
        max_grad_norm: float | None = None,
        accumulation_steps: int = 1,
        scaler: LossScaler | None = None,
        skip_nonfinite: bool = True,
        comm: Communicator | None = None,
        shard_ranks: int | None = None,
        average: bool = True,
        reduce_dtype: str = "float32",
        clip_after_reduce: bool = True,
        hierarchical: bool = False,
        model_comm: Communicator | None = None,
    ) -> None:
        comm, model_comm = communicator("comm", comm), communicator("model_comm", model_comm)
        with together(comm, model_comm):
            groups = make_groups(params, defaults)
            members = _check_members([], groups)
            self._policy = _policy(max_grad_norm, skip_nonfinite, scaler)
            window = count("accumulation_steps", accumulation_steps)
            shard_ranks = comm.size if shard_ranks is None else shard_ranks
            options = RankOptions(
                shard_ranks, average, reduce_dtype, clip_after_reduce, hierarchical
            )
            options.check(comm, model_comm, members.device)
            backend = members.backend

        stepping = {
            "max_grad_norm": self._policy.max_grad_norm,
            "skip_nonfinite": self._policy.skip_nonfinite,
            "accumulation_steps": window,
            "scaler": scaler and {"scale": float(scaler.scale), **scaler.settings},
            "clip_after_reduce": options.clip_after_reduce,
        }
        facts = {"the rule": self.rule.name, **vars(options), **_facts(groups, defaults)}
        facts["the kind of device"] = "CPU" if members.device == arrays.CPU else "GPU"
        require_agreement(comm, facts, model_comm, stepping)

        with backend.activated():
            topology = Topology(backend.index, comm, model_comm, options)
            self._exchange = Dense(backend, topology) if comm.size > 1 else Local()
            self._slots = OutcomeSlots(backend, batch=256)
            self.shard = State(backend, self.rule, Groups(defaults), topology, scaler, window)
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
            groups = make_groups([group], self.defaults)
            backend = _check_members(shard.parameters, groups).backend
        require_agreement(comm, _facts(groups, self.defaults), SingleRank(), {})
        shard.backend = backend  # it follows torch from the first tensor on
        with shard.running():
            self._adopt(groups)

    def _adopt(self, groups: Sequence[Group]) -> None:
        new = [parameter for group in groups for parameter in group["params"]]
        self._exchange.broadcast({i: parameter.view.array for i, parameter in enumerate(new)})
        self.shard.extend(groups)
        self._indexes = {parameter: i for i, parameter in enumerate(self.shard.parameters)}
        if self.shard.topology.comm.size > 1:
            arrays.mark_written(self.shard.torch_tensors)

    def _build_step(self) -> Step:
        shard, backend = self.shard, self.shard.backend
        self._exchange.prepare(shard.sums.buckets)
        groups, gradients = shard.groups, {i: shard.sums.arrays[i] for i in shard.pieces}
        tables = step_arrays(
            backend, shard.segments(), groups.of_tensor, groups.table, shard.counts
        )
        parts = shard.topology, self._exchange, self._slots
        return Step(backend, self.rule, tables, *parts, gradients)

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
        for group in self.param_groups:
            group["lr"] = rate
        with self.shard.running() as backend:
            self.shard.groups.upload(backend)

    @property
    def scaler(self) -> LossScaler | None:
        """The loss scaler that the optimizer was given."""
        return self._policy.scaler

    @property
    def step_count(self) -> int:
        """The number of applied updates. On a GPU, reading it waits for the device."""
        return int(self.shard.backend.download(self.shard.counts[:1])[0])

    def step(self, grad_multiplier: Any = 1.0) -> StepResult:
        """Turn the gradient sums into an update of the weights, and use them up. Collective.

        In order: sum over ranks, multiply by `grad_multiplier` (a number or a device scalar, the
        same on every rank), unscale, clip, update, set the 16-bit weights, adjust the scaler. A
        gradient that is not finite skips the update. A parameter with no gradient is left alone.
        """
        with self.shard.acting(
            "step", collective=self.shard.sums.calls + 1 >= self.shard.sums.window
        ):
            return self._take_step(grad_multiplier)

    def _take_step(self, grad_multiplier: Any) -> StepResult:
        shard, sums, call = self.shard, self.shard.sums, Arguments()
        shard.refuse_if_superseded()
        call.place("the optimizer", shard.backend.index, shard.backend.torch)
        multiplier = call.scalar("grad_multiplier", grad_multiplier)
        if sums.calls + 1 < sums.window:
            sums.calls += 1
            return StepResult()
        shard.refuse_if_waiting("update")
        shard.refuse_torn_sums()

        with call.running() as backend:
            sums.join(backend)
            shard.groups.upload(backend)
            shard.place_thawed()
            if self._step_version != shard.version:
                backend.keep_until_done(self._step)  # it may be running on another stream
                self._step, self._step_version = self._build_step(), shard.version
            multiplier, checksum = as_fp32(backend, multiplier), shard.groups.checksum
            result = self._step.run(sums.used(), multiplier, self._policy, checksum)
            sums.consume(backend)
        sums.steps += 1
        arrays.mark_written(shard.torch_tensors)
        self._step.report_disagreement(result)
        return result

    def zero_grad(self) -> None:
        """Drop the gradients without a step. Inside an accumulation window, do nothing."""
        shard = self.shard
        shard.refuse_if_superseded()
        if not shard.sums.calls:
            shard.refuse_if_waiting("zero_grad")
            shard.sums.join(shard.backend)
            shard.sums.consume(shard.backend)

    def _index(self, parameter: Parameter) -> int:
        if not isinstance(parameter, Parameter):
            raise TypeError(f"parameter must be a Parameter, not {type(parameter).__name__}")
        if parameter not in self._indexes:
            raise ValueError(f"{parameter} is not in this optimizer")
        return self._indexes[parameter]

    def master(self, parameter: Parameter) -> Array:
        """A copy of the parameter's whole fp32 value, on its device. Collective."""
        with self.shard.acting("master"), self.shard.running() as backend:
            tensor, weight = self._index(parameter), parameter.view.array
            if weight.dtype == FLOAT32 or tensor not in self.shard.pieces:
                return copied(backend, weight, FLOAT32, like=weight)
            return self.shard.whole(tensor, MASTER)

    def set_master(self, parameter: Parameter, value: Any) -> None:
        """Set the parameter's fp32 value, and its weight to that rounded. Call it on every rank."""
        shard, tensor, call = self.shard, self._index(parameter), Arguments()
        weight = call.join("parameter", parameter.view)
        value = call.read("value", value, (*FLOATS, FLOAT64))
        expect_shape("value", value, weight.shape, "like the parameter")
        with call.running() as backend:
            shard.sums.join(backend)
            master = arrays.flat(copied(backend, value, FLOAT32, like=weight))
            spans = [Span(weight, master)]
            if weight.dtype != FLOAT32:
                shard.place([tensor])
                held = shard.held(tensor, MASTER)
                spans.append(Span(shard.view(tensor, MASTER, held), master[held.start : held.stop]))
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


def _policy(max_grad_norm: Any, skip_nonfinite: Any, scaler: Any) -> Policy:
    if not isinstance(scaler, LossScaler | None):
        raise TypeError(f"scaler must be a LossScaler or None, not {type(scaler).__name__}")
    if not flag("skip_nonfinite", skip_nonfinite) and scaler:
        raise ValueError("skip_nonfinite must be True with a scaler, which works by skipping")
    if scaler and scaler.taken:
        raise ValueError("scaler belongs to another optimizer: give each its own LossScaler")
    return Policy(check_max_grad_norm(max_grad_norm), bool(skip_nonfinite), scaler)


def _check_members(known: Sequence[Parameter], groups: Sequence[Group]) -> Arguments:
    parameters = [*known, *(p for group in groups for p in group["params"])]
    if not parameters:
        raise ValueError("params is empty: an optimizer needs at least one Parameter")
    check_tensor_count(len(parameters))
    call = Arguments()
    seen: dict[object, str] = {}
    for i, parameter in enumerate(parameters):
        label = f"parameter {i}" + (f" ({parameter.name!r})" if parameter.name else "")
        if seen.setdefault(parameter, label) != label:
            raise ValueError(f"{label} is repeated in params: list a tied weight once")
        if parameter.name is not None and seen.setdefault(parameter.name, label) != label:
            raise ValueError(f"{label} has the name of {seen[parameter.name]}; names must differ")
        call.reserve(label, call.join(label, parameter.view))
    call.refuse_overlaps()
    return call


def _facts(groups: Sequence[Group], options: Mapping[str, Any]) -> dict[str, object]:
    """What data-parallel ranks must have alike."""
    facts: dict[str, object] = {"the group sizes": [len(group["params"]) for group in groups]}
    for i, group in enumerate(groups):
        facts |= {f"{name} of group {i}": group[name] for name in options}
    for i, p in enumerate(p for group in groups for p in group["params"]):
        facts[f"parameter {i}"] = {
            "name": p.name,
            "shape": p.view.array.shape,
            "dtype": p.view.array.dtype.name,
            "axis order": arrays.axis_order(p.view.array),
            "requires_grad": p.requires_grad,
        }
    return facts
