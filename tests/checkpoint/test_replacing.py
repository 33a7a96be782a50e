"""What a save will not overwrite, and what a save and a load keep."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import cuaccum as ca
from tests.checkpoint.runs import Run


def model(*specs, rule=ca.SGD, dtype=np.float32):
    """A spec is a size, or a name and a size. Each weight starts at its position."""
    pairs = [spec if isinstance(spec, tuple) else (None, spec) for spec in specs]
    return rule([ca.Parameter(np.full(n, i, dtype), name) for i, (name, n) in enumerate(pairs)], 1)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_needs_replace(folder, opt, message):
    before = contents(folder)
    with pytest.raises(ValueError, match=f"{message}.*replace=True"):
        ca.save(folder, opt)
    assert contents(folder) == before
    ca.save(folder, opt, replace=True)
    assert contents(folder).keys() & before.keys() == {"cuaccum-index.json", "cuaccum.lock"}
    ca.load(folder, opt)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([4], [8]),
        ([4, 4], [4]),
        ([4, 8], [8, 4]),
        ([("a", 4)], [("b", 4)]),
        ([("a", 4)], [("a", 8), 4]),
        ([("a", 4), 2], [("b", 4), 2]),
        ([("a", 4), 4], [("a", 4)]),
    ],
    ids=str,
)
def test_another_model_is_not_overwritten(tmp_path, old, new):
    ca.save(tmp_path, model(*old))
    assert_needs_replace(tmp_path, model(*new), "another model")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([4], [4, 8]),
        ([4, 2], [8, 4, 8, 2]),
        ([("a", 4), ("b", 2)], [("c", 1), ("b", 2), ("a", 4)]),
        ([("a", 4)], [1, ("a", 4)]),
        ([4, 2], [("a", 4), ("b", 2)]),
    ],
    ids=str,
)
def test_model_that_has_grown_or_been_cast_is_the_same_model(tmp_path, old, new):
    ca.save(tmp_path, model(*old))
    ca.save(tmp_path, model(*new, dtype=bfloat16))
    ca.load(tmp_path, model(*new, dtype=bfloat16))


def test_another_rule_or_format_is_not_overwritten(tmp_path):
    ca.save(tmp_path, model(4))
    assert_needs_replace(tmp_path, model(4, rule=ca.Lars), "rule SGD")
    (tmp_path / "cuaccum-index.json").write_text('{"format": "cuaccum-checkpoint", "version": 3}')
    assert_needs_replace(tmp_path, model(4), "newer")
    with pytest.raises(TypeError, match="replace must be True or False"):
        ca.save(tmp_path, model(4), replace="no")


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_weights_that_are_not_finite_replace_nothing(tmp_path, small_files, dtype, value):
    largest = np.nextafter(dtype(np.inf), dtype(0))
    weight = np.resize(np.array([largest, -largest, -0.0], dtype), 3000)
    mask = ca.Parameter(np.full(2, value, dtype), requires_grad=False)
    opt = ca.SGD([mask, ca.Parameter(weight)])
    for _ in range(2):
        ca.save(tmp_path / "run", opt)
    weight[-1] = value
    assert_needs_replace(tmp_path / "run", opt, "weight of parameter 1 is no longer finite")
    ca.save(tmp_path / "post mortem", opt)


def test_state_that_is_not_finite_replaces_nothing(device, tmp_path):
    run = Run(device)
    ca.save(tmp_path, run.opt)
    state = run.opt.state_dict()
    state["parameters"]["conv"]["moment2"][1, 1, 1, 1] = np.inf
    run.opt.load_state_dict(state)
    assert_needs_replace(tmp_path, run.opt, "moment2 of parameter 'conv'")


def test_state_that_could_not_be_loaded_is_not_saved(tmp_path):
    run = Run()
    run.opt.scaler.scale[...] = 0
    with pytest.raises(ValueError, match="scale must be in"):
        ca.save(tmp_path, run.opt)
    assert not contents(tmp_path)


@pytest.fixture(params=["folder", "state dict"])
def carry(request, tmp_path):
    def through_a_folder(source, target):
        ca.save(tmp_path, source)
        ca.load(tmp_path, target)

    if request.param == "folder":
        return through_a_folder
    return lambda source, target: target.load_state_dict(source.state_dict())


def masters(opt):
    return [float(opt.master(p)[0]) for p in opt.param_groups[0]["params"]]


@pytest.mark.parametrize(
    ("names", "order"),
    [
        ("ba--", [1, 0, 2, 3]),
        ("--ba", [2, 3, 1, 0]),
        ("----", [0, 1, 2, 3]),
        ("b-c-", [1, 0, 2, 3]),
    ],
)
def test_partly_named_parameters_are_matched_by_the_names_they_have(carry, names, order):
    def build(names):
        return model(*((None if name == "-" else name, 2) for name in names), dtype=bfloat16)

    source, target = build("ab--"), build(names)
    values = [1 + 2.0**-12 * i for i in range(4)]  # one bf16 weight, so a state dict holds it all
    for p, q, value in zip(source.shard.parameters, target.shard.parameters, values, strict=True):
        source.set_master(p, np.full(2, value))
        q.data[...] = 1
    carry(source, target)
    assert masters(target) == [values[i] for i in order]


def test_parameter_of_another_name_is_refused_among_unnamed_ones(carry):
    with pytest.raises(ValueError, match="has 'a' in place of 'b'"):
        carry(model(("a", 2), 2), model(("b", 2), 2))


def test_plain_values_of_a_group_are_kept(carry):
    source, target, cycle = model(2), model(2), []
    cycle.append(cycle)
    plain = {"name": "é", "initial_lr": 0.5, "best": np.inf, "tags": {"a": [1, None, True]}}
    others = {"hook": print, "mask": np.ones(2), "by_number": {1: 2}, "cycle": cycle, 3: 4}
    source.param_groups[0].update(plain | others | {"epoch": np.int64(3), "pair": (1, 2)})
    members = target.param_groups[0]["params"]
    target.param_groups[0].update(name="other", hook=len)
    carry(source, target)
    (group,) = target.param_groups
    assert group.pop("params") is members
    assert group == target.defaults | plain | {"epoch": 3, "pair": [1, 2], "hook": len}
    assert group["tags"] is not plain["tags"]


@pytest.mark.parametrize(("name", "value"), [("lr", -1e-9), ("lr", 1e39), ("momentum", -0.5)])
def test_option_out_of_range_is_saved_and_loaded_but_not_stepped_with(carry, name, value):
    source, target = model(2), model(2)
    source.param_groups[0][name] = value
    carry(source, target)
    (group,) = target.param_groups
    assert group[name] == value
    group["params"][0].accumulate(np.ones(2, np.float32))
    with pytest.raises(ValueError, match=f"{name} must be in"):
        target.step()
    group[name] = 0.5
    target.step()
    assert masters(target) == [-group["lr"]]
