import copy
import json

import numpy as np
import pytest
from ml_dtypes import bfloat16

import cuaccum as ca
from tests.checkpoint.runs import RULES, TENSORS, Run, bits
from tests.checkpoint.threads import on_ranks
from tests.support import Prescaled


def map_arrays(function, tree):
    if isinstance(tree, dict):
        return {key: map_arrays(function, value) for key, value in tree.items()}
    return function(tree) if isinstance(tree, np.ndarray) else tree


def resumed(source, target, state=None):
    target.set_weights(source.weights())
    target.opt.load_state_dict(state or source.opt.state_dict())
    return target


@pytest.mark.parametrize("rule", RULES)
def test_resumed_run_has_the_bits_of_an_unbroken_one(device, rule):
    unbroken = Run(device, rule).train(0, 3)
    second = resumed(unbroken, Run(device, rule, seed=1))
    assert second.train(3, 5).snapshot() == unbroken.train(3, 5).snapshot()
    assert second.opt.step_count == 4
    assert float(second.opt.scaler.scale) == 8  # halved at step 1, doubled by steps 2 to 4


def test_weights_may_be_loaded_after_the_state(device):
    first, second = Run(device).train(0, 3), Run(device, seed=1)
    before = bits(second.weights())
    second.opt.load_state_dict(first.opt.state_dict())
    assert bits(second.weights()) == before
    second.opt.state_dict()  # sees masters that do not match the weights, and must not spoil them
    second.set_weights(first.weights())
    assert second.train(3, 4).snapshot() == first.train(3, 4).snapshot()


def test_fresh_state_round_trips(device):
    run = Run(device)
    run.opt.load_state_dict(run.opt.state_dict())
    assert run.train(0, 1).snapshot() == Run(device).train(0, 1).snapshot()


def test_master_is_not_rounded_and_gives_way_to_an_edited_weight(device):
    def build():
        p = ca.Parameter(device.array(np.ones(2, bfloat16)))
        return p, ca.AdamW([p])

    (p, opt), (q, other) = build(), build()
    opt.set_master(p, device.array(np.full(2, 1 + 2**-12, np.float32)))
    other.load_state_dict(opt.state_dict())
    assert device.host(other.master(q)).tolist() == [1 + 2**-12] * 2
    p.data[1:] = device.array(np.array([5], bfloat16))
    assert opt.state_dict()["parameters"][0]["master"].tolist() == [1 + 2**-12, 5]


def test_state_is_plain_values_and_copies(device):
    run = Run(device).train(0, 1)
    run.opt.param_groups[0]["lr"] = np.float32(0.5)
    state, before = run.opt.state_dict(), run.snapshot()
    assert json.loads(json.dumps(map_arrays(np.ndarray.tolist, state)))["groups"][0]["lr"] == 0.5
    assert state["parameters"].keys() == TENSORS.keys()
    map_arrays(lambda array: array.fill(7), state)
    assert run.snapshot() == before

    state = run.opt.state_dict()
    run.opt.load_state_dict(state)
    map_arrays(lambda array: array.fill(7), state)
    state["groups"][0]["betas"][0] = 0.0
    assert run.snapshot() == before


def test_one_unnamed_parameter_keys_all_by_position():
    named, unnamed = (ca.Parameter(np.ones(1, np.float32), name) for name in ("w", None))
    assert list(ca.SGD([named, unnamed]).state_dict()["parameters"]) == [0, 1]


def test_state_moves_between_cpu_and_gpu(gpu):
    first = Run().train(0, 3)
    on_gpu = resumed(first, Run(gpu, seed=1, channels_last=True))
    assert on_gpu.snapshot() == first.snapshot()
    assert resumed(on_gpu, Run(seed=2)).train(3, 4).snapshot() == first.train(3, 4).snapshot()


def test_arrays_may_be_on_the_gpu(gpu):
    first = Run().train(0, 1)
    state = map_arrays(gpu.array, first.opt.state_dict())
    assert resumed(first, Run(seed=1), state).snapshot() == first.snapshot()


@pytest.mark.parametrize("framework", ["torch", "jax.numpy"])
def test_arrays_may_be_of_any_framework(framework):
    first = Run().train(0, 1)
    state = map_arrays(pytest.importorskip(framework).asarray, first.opt.state_dict())
    assert resumed(first, Run(seed=1), state).snapshot() == first.snapshot()


def test_named_parameters_and_groups_may_come_in_another_order():
    first, second = Run().train(0, 1), Run(seed=1, tensors=dict(reversed(TENSORS.items())))
    first.opt.param_groups[1]["lr"] = 0.5
    assert resumed(first, second).snapshot() == first.snapshot()

    second.opt = ca.AdamW(second.opt.param_groups[::-1], scaler=Prescaled())
    assert [group["lr"] for group in resumed(first, second).opt.param_groups] == [0.5, 0.01 * 0.9]


def test_state_of_a_parameter_that_is_frozen_here_is_kept(device):
    first = Run(device, frozen=()).train(0, 1)
    second = resumed(first, Run(device, seed=1, frozen=TENSORS))
    for p in second.params.values():
        assert not p.requires_grad
        p.requires_grad = True
    assert second.train(2, 3).snapshot() == first.train(2, 3).snapshot()


def test_parameter_that_was_frozen_there_starts_afresh(device):
    first, second = Run(device).train(0, 1), Run(device, frozen=()).train(0, 1)
    second.params["frozen"].data[...] = first.params["frozen"].data
    nudged = device.host(second.params["frozen"].data).astype(np.float32) * (1 + 2**-12)
    second.opt.set_master(second.params["frozen"], device.array(nudged))
    resumed(first, second)
    first.params["frozen"].requires_grad = True
    assert second.train(2, 3).snapshot() == first.train(2, 3).snapshot()


def test_loading_drops_gradients_and_restarts_the_window():
    run = Run(accumulation_steps=2)
    state = run.opt.state_dict()
    run.train(2, 3)
    with pytest.raises(RuntimeError, match="after 1 of 2 accumulation steps"):
        run.opt.state_dict()
    run.opt.load_state_dict(state)
    assert run.params["conv"].main_grad is None
    assert run.train(2, 4).snapshot() == Run(accumulation_steps=2).train(2, 4).snapshot()


def test_loading_is_refused_at_the_wrong_time():
    run, store = Run(), ca.WeightGradStore()
    state = run.opt.state_dict()
    store.put(np.ones((1, 7), np.float16), np.ones((1, 19), np.float16), run.params["head:0"])
    with pytest.raises(RuntimeError, match="waits in a WeightGradStore"):
        run.opt.load_state_dict(state)
    store.clear()
    ca.SGD(list(run.params.values()))
    with pytest.raises(RuntimeError, match="newer optimizer"):
        run.opt.load_state_dict(state)


def test_captured_graph_sees_loaded_state(gpu):
    first, second = Run(gpu).train(0, 3), Run(gpu, seed=1).train(0, 1)
    grad = gpu.array(np.ones((4, 5, 3, 3), np.float32))
    state = first.opt.state_dict()
    gpu.xp.cuda.Device().synchronize()
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="being captured"):
            second.opt.load_state_dict(state)
        second.params["conv"].accumulate(grad)
        second.opt.step()
        graph = stream.end_capture()
        resumed(first, second, state)
        graph.launch()
        stream.synchronize()
    first.params["conv"].accumulate(grad)
    first.opt.step()
    assert second.snapshot() == first.snapshot()


GONE = object()


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("version", 2, "version 2.*newer"),
        ("version", GONE, "no 'version'"),
        ("rule", "Adam", "rule Adam, but this optimizer is AdamW"),
        ("step_count", -1, "'step_count'.*integer from 0"),
        ("step_count", 2**63, "'step_count'.*integer from 0"),
        ("groups", [], "0 parameter groups"),
        ("groups/1/lr", float("nan"), "lr must be in"),
        ("groups/1/lr", "0.1", "lr must be a number"),
        ("groups/1/betas", GONE, "no 'betas'"),
        ("scaler", None, "saved state has none"),
        ("scaler/scale", 0.0, "scale must be in"),
        ("scaler/scale", 1e-60, "scale must be in"),  # zero in float32
        ("scaler/growth_interval", 0, "growth_interval must be"),
        ("scaler/clean_steps", 0.5, "'clean_steps'"),
        ("parameters", [], "'parameters'.*must be a Mapping"),
        ("parameters/bias", GONE, "lacks the parameters 'bias'"),
        ("parameters/other", {}, "unknown parameters 'other'"),
        ("parameters/bias/shape", [7, 10], r"'bias' has shape \(7, 10\)"),
        ("parameters/bias/dtype", "float16", "'bias' has dtype float16"),
        ("parameters/bias/group", 0, "'bias' was saved in group 0"),
        ("parameters/bias/group", 9, "'bias' was saved in group 9"),
        ("parameters/bias/moment2", GONE, "'bias' has no 'moment2'"),
        ("parameters/bias/moment2", np.zeros(70, bfloat16), "moment2 has dtype bfloat16"),
        ("parameters/bias/moment2", np.zeros(1, np.float32), r"moment2 has shape \(1,\)"),
        ("parameters/bias/moment2", [0.0] * 70, "moment2 must be a NumPy"),
    ],
)
def test_bad_state_is_refused_with_nothing_changed(path, value, message):
    state, run = copy.deepcopy(Run().train(0, 3).opt.state_dict()), Run(seed=1)
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("/"))
    node = state
    for key in parents:
        node = node[key]
    if value is GONE:
        del node[last]
    else:
        node[last] = value
    run.backward(0)
    before = run.snapshot()
    with pytest.raises(ValueError, match=message):
        run.opt.load_state_dict(state)
    assert run.snapshot() == before
    assert run.params["bias"].main_grad is not None


def test_smallest_scale_round_trips():
    scaler = Prescaled(2.0**-126, min_scale=0)
    opt = ca.SGD([ca.Parameter(np.ones(2, np.float16))], scaler=scaler)
    state = opt.state_dict()
    scaler.scale[...] = 1
    opt.load_state_dict(state)
    assert scaler.scale == 2.0**-126


def test_state_that_is_no_dict_is_a_type_error():
    with pytest.raises(TypeError, match="state must be a dict"):
        Run().opt.load_state_dict("state.pt")


def test_state_is_whole_on_every_rank_and_loads_on_any_number():
    first = Run().train(0, 3)

    def rank(comm):
        run = resumed(first, Run(seed=1, comm=comm, frozen=("conv", "frozen")))
        return run.snapshot()

    assert on_ranks(3, rank) == [first.snapshot()] * 3


def test_ranks_that_load_different_states_all_refuse():
    states = [Run().train(0, steps).opt.state_dict() for steps in (1, 3)]

    def rank(comm):
        opt = Run(comm=comm).opt
        with pytest.raises(ValueError, match="disagree on the saved step_count"):
            opt.load_state_dict(states[comm.rank])
        with pytest.raises(ValueError, match="no 'version'"):
            opt.load_state_dict({} if comm.rank else states[0])
        return opt.step_count

    assert on_ranks(2, rank) == [0, 0]


@pytest.mark.parametrize(
    ("saved", "built"),
    [({}, {"maximize": True}), ({}, {"dampening": 0.5}), ({"dampening": np.array(0.5)}, {})],
)
def test_options_that_a_group_may_lack_are_restored(saved, built):
    weights = [ca.Parameter(np.zeros(1, np.float32)) for _ in range(2)]
    first, second = (
        ca.SGD([{"params": [p], **options}], lr=1, momentum=0.5)
        for p, options in zip(weights, (saved, built), strict=True)
    )
    second.load_state_dict(first.state_dict())
    for p, opt in [*zip(weights, (first, second), strict=True)] * 2:
        p.accumulate(np.ones(1, np.float32))
        opt.step()
    assert weights[0].data == weights[1].data == (-2 if saved else -2.5)


@pytest.mark.parametrize("steps", [0, 3])
def test_dgcs_ramp_is_restored_into_a_used_optimizer_with_its_groups_reversed(steps):
    def run(names, steps):
        groups = [{"params": ca.Parameter(np.zeros(2, np.float32), name)} for name in names]
        opt = ca.DgcMomentum(groups, 0.1)
        for _ in range(steps):
            opt.step()
        return opt

    used = run("ba", 5)
    used.load_state_dict(run("ab", steps).state_dict())
    assert [group.get("tried_steps") for group in used.param_groups] == [steps, None]
