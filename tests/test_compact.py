"""Masters as remainders, and states in 16 and 8 bits."""

import json
import os
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.optim.codings import codings, with_formats
from cuaccum.rules import RULES
from tests.cpu.workload import python
from tests.support import BF16, FP16, FP32, on, parameter, wide

FULL, SMALL, SMALLEST = ("float32", "float32"), ("int16", "bfloat16"), ("int16", "int8")
FORMATS = FULL, ("int16", "float32"), SMALL, SMALLEST
SAMPLE = Path(__file__).parent / "data" / "checkpoint_v2"
TENSORS = {
    "w": ((9, 31), BF16),
    "half": ((70,), FP16),
    "single": ((3,), FP32),
    "none": ((0,), BF16),
}


def build(rule, params, formats, **options):
    return rule(params, **{"lr": 0.01} | options, master_dtype=formats[0], state_dtype=formats[1])


class Run:
    def __init__(self, device, formats, rule=ca.AdamW, tensors=TENSORS, order="C", **options):
        rng, self.device = np.random.default_rng(0), device
        self.params = []
        for name, (shape, dtype) in tensors.items():
            values = rng.normal(size=shape)
            weight = (
                on(device, values, dtype) if order == "C" else on(device, values.T.copy(), dtype).T
            )
            self.params.append(ca.Parameter(weight, name))
        self.opt = build(rule, self.params, formats, **options)

    def train(self, *steps, times=1):
        for step in steps:
            rng = np.random.default_rng(step)
            # In eighths, so that a sum over ranks is exact.
            grads = [np.rint(8 * rng.normal(0.5, size=p.data.shape)) / 8 for p in self.params]
            grads = [on(self.device, times * grad) for grad in grads]
            ca.accumulate(self.params, grads)
            self.opt.step()
        return self

    def field(self, name):
        entries = self.opt.state_dict()["parameters"].values()
        return np.concatenate([entry[name].ravel() for entry in entries if name in entry])

    def masters(self):
        return np.concatenate([self.device.host(self.opt.master(p)).ravel() for p in self.params])

    def bits(self):
        pieces = self.opt.shard.pieces.values()
        return [self.device.host(a).tobytes() for piece in pieces for a in piece.fields.values()]


@pytest.mark.parametrize(("formats", "held"), list(zip(FORMATS, [18, 16, 12, 10.125], strict=True)))
def test_bytes_held(formats, held):
    weight = ca.Parameter(np.ones(1 << 12, BF16))
    (piece,) = build(ca.Lamb, [weight], formats).shard.pieces.values()
    assert piece.grad.nbytes + sum(a.nbytes for a in piece.fields.values()) == held * (1 << 12)


@pytest.mark.parametrize(
    ("rule", "formats", "tolerance"),
    [
        (ca.AdamW, FORMATS[1], 1e-5),
        *[(rule, SMALL, 0.004) for rule in (ca.AdamW, ca.Lamb, ca.Lars, ca.SGD)],
        *[(rule, SMALLEST, 0.015) for rule in (ca.AdamW, ca.Lamb, ca.Adamax, ca.DecayedAdagrad)],
    ],
)
def test_a_run_follows_that_with_full_state(device, rule, formats, tolerance):
    options = {"momentum": 0.9, "lr": 1.0} if rule in (ca.SGD, ca.Lars) else {}
    start, full, compact = (Run(device, f, rule, **options) for f in (FULL, FULL, formats))
    moved, expected = (run.train(*range(6)).masters() - start.masters() for run in (compact, full))
    assert np.linalg.norm(moved - expected) < tolerance * np.linalg.norm(expected)
    for p in compact.params:
        rounded = device.host(compact.opt.master(p)).astype(p.data.dtype)
        assert rounded.tobytes() == device.host(p.data).tobytes()


def test_a_remainder_keeps_updates_far_below_a_bf16_step(device):
    p = parameter(device, [1, -3], BF16)
    opt = build(ca.SGD, [p], FORMATS[1], lr=2.0**-20)
    for _ in range(5):
        p.accumulate(on(device, [1, 1]))
        opt.step()
    assert wide(device, opt.master(p)).tolist() == [1 - 5 * 2.0**-20, -3 - 5 * 2.0**-20]


@pytest.mark.parametrize("remainder", [-32767, -1, 1, 32767])
def test_any_edited_weight_is_the_truth(device, remainder):
    weights = np.arange(0, 1 << 16, 1 if device.xp is np else 127, np.uint16).view(BF16)
    weights = np.append(
        weights[weights.view(np.uint16) & 0x7FFF <= 0x7F80], np.array([0, -0.0, -np.inf], BF16)
    )
    p = parameter(device, np.ones(len(weights)), BF16)
    opt = build(ca.SGD, [p], FORMATS[1], lr=0.0)
    opt.set_master(
        p, on(device, (np.ones(len(weights), FP32).view(np.int32) + remainder).view(FP32))
    )
    p.data[...] = device.array(weights)
    assert device.host(opt.master(p)).astype(BF16).tobytes() == weights.tobytes()
    p.accumulate(on(device, np.zeros(len(weights))))
    opt.step()
    normal = np.isfinite(weights) & ((abs(weights) > 1e-37) | (weights == 0))  # a GPU flushes
    np.testing.assert_array_equal(device.host(p.data)[normal], weights[normal])


@pytest.mark.parametrize("formats", [SMALL, SMALLEST])
def test_a_slow_second_moment_never_stalls(formats):
    """A sixteenth of the gradients stay large, and hold their blocks' scales up."""
    rng, fallen = np.random.default_rng(0), np.arange(1024) % 16 > 0
    runs = [build(ca.AdamW, [ca.Parameter(np.ones(1024, BF16))], f) for f in (FULL, formats)]
    for step in range(5500):
        grad = (rng.normal(size=1024) * np.where(fallen & (step >= 500), 0.1, 1)).astype(FP32)
        for opt in runs:
            opt.shard.parameters[0].accumulate(grad)
            opt.step()
    full, compact = (opt.state_dict()["parameters"][0]["moment2"][fallen] for opt in runs)
    assert np.median(np.sqrt(compact / full)) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("huge", [1e6, 1e18, 1e30, np.inf, np.nan])
@pytest.mark.parametrize("when", [0, 3])
def test_one_huge_gradient_does_not_spoil_its_block(device, huge, when):
    moves = []
    for formats in FULL, SMALLEST:
        rng, p = np.random.default_rng(0), parameter(device, np.zeros(64), BF16)
        opt = build(ca.AdamW, [p], formats, skip_nonfinite=False)
        for step in range(8):
            grad = rng.normal(1, 0.5, 64)
            grad[5] = huge if step == when else grad[5]
            p.accumulate(on(device, grad))
            opt.step()
        moves.append(wide(device, opt.master(p)))
    np.testing.assert_allclose(*(np.delete(move, 5) for move in moves), rtol=0.2)
    assert np.isfinite(moves[1][5]) or huge != 1e18


@pytest.mark.parametrize("rule", [ca.AdamW, ca.Lamb])
@pytest.mark.parametrize("formats", [SMALL, SMALLEST])
def test_bits_do_not_depend_on_alignment(device, rule, formats):
    runs = [Run(device, formats, rule, {"w": ((9000,), BF16)}) for _ in range(2)]
    shifted = on(device, np.append(0, wide(device, runs[1].params[0].data)), BF16)[1:]
    runs[1].params = [ca.Parameter(shifted)]
    runs[1].opt = build(rule, runs[1].params, formats)
    assert runs[0].train(0, 1).bits() == runs[1].train(0, 1).bits()


@pytest.mark.parametrize("rule", ["AdamW", "Adamax", "DecayedAdagrad"])
def test_what_was_decoded_encodes_to_the_same_bits(rule):
    rng, (coding,) = np.random.default_rng(0), codings(with_formats(RULES[rule], *SMALLEST), FP32)
    size = 10 ** rng.uniform(-24, 18, (4000, 1)) * 10 ** rng.uniform(-3, 0, (4000, 64))
    values = {name: (size * rng.normal(size=size.shape)).ravel()[:-7] for name in coding.fields}
    values[coding.fields[-1]] = np.ravel(size**2 if RULES[rule].squares else size)[:-7]
    stored = coding.encode({name: array.astype(FP32) for name, array in values.items()})
    again = coding.encode(coding.decode(stored.get))
    assert all(again[name].tobytes() == stored[name].tobytes() for name in stored)


@pytest.mark.parametrize("form", ["folder", "state dict"])
@pytest.mark.parametrize(("rule", "formats"), [(ca.Lamb, SMALL), (ca.AdamW, SMALLEST)])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(device, form, rule, formats, tmp_path):
    tensors = TENSORS | {"long": ((1 << 18 if device.xp is np else 300,), BF16)}
    whole, resumed = (Run(device, formats, rule, tensors) for _ in range(2))
    whole.train(0, 1, 2)
    if form == "folder":
        ca.save(tmp_path, whole.opt)
        ca.load(tmp_path, resumed.opt)
    else:
        resumed.opt.load_state_dict(whole.opt.state_dict())
        for p, q in zip(resumed.params, whole.params, strict=True):
            p.data[...] = q.data
    assert resumed.bits() == whole.bits()
    assert resumed.train(3, 4).bits() == whole.train(3, 4).bits()


@pytest.mark.parametrize(("saved", "loaded"), list(product([FULL, SMALL, SMALLEST], repeat=2)))
@pytest.mark.parametrize("order", "CF")
def test_a_checkpoint_of_any_format_loads_into_any_other(device, saved, loaded, order, tmp_path):
    old, new = Run(device, saved).train(0, 1, 2), Run(device, loaded, order=order)
    ca.save(tmp_path, old.opt)
    ca.load(tmp_path, new.opt)
    np.testing.assert_allclose(new.masters(), old.masters(), rtol=2**-22)
    for name in "moment1", "moment2":
        error = np.linalg.norm(new.field(name) - old.field(name)) / np.linalg.norm(old.field(name))
        assert error <= {FULL: 0, SMALL: 0.004, SMALLEST: 0.01}[loaded]
    index = json.loads((tmp_path / "cuaccum-index.json").read_text())
    assert index["version"] == (1 if saved == FULL else 2)


def test_a_checkpoint_stores_the_compact_form(tmp_path):
    ca.save(tmp_path, build(ca.AdamW, [ca.Parameter(np.ones(1 << 18, BF16))], SMALLEST))
    stored = sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))
    assert stored / (1 << 18) == pytest.approx(6.125, abs=0.01)


@pytest.mark.parametrize("formats", [SMALL, SMALLEST])
def test_the_samples_of_version_2_still_load(device, formats, tmp_path):
    run, folder = Run(device, formats), SAMPLE / formats[1]
    ca.load(shutil.copytree(folder, tmp_path / "copy"), run.opt)
    for name, values in np.load(SAMPLE / f"{formats[1]}.npz").items():
        np.testing.assert_array_equal(run.field(name), values)


@pytest.mark.parametrize(
    ("rule", "formats", "message"),
    [
        (ca.AdamW, ("bfloat16", "float32"), "master_dtype must be one of"),
        (ca.AdamW, ("float32", np.int8), "state_dtype must be one of"),
        (ca.SGD, SMALLEST, "SGD has no second moment: use 'bfloat16'"),
        (ca.Lars, SMALLEST, "Lars has no second moment"),
    ],
)
def test_what_cannot_be_right_is_refused(rule, formats, message):
    with pytest.raises(ValueError, match=message):
        build(rule, [ca.Parameter(np.ones(2, BF16))], formats)


@pytest.mark.parametrize(
    ("formats", "adamw", "lamb"), [(FORMATS[1], 32, 44), (SMALL, 24, 32), (SMALLEST, 20.25, 26.375)]
)
def test_bytes_moved_are_coalesced(sim, formats, adamw, lamb):
    for rule, expected in (ca.AdamW, adamw), (ca.Lamb, lamb):
        run = Run(sim, formats, rule, {"w": ((1 << 15,), BF16)})
        run.params[0].accumulate(on(sim, np.ones(1 << 15)))
        with sim.count() as counted:
            run.opt.step()
        (piece,) = run.opt.shard.pieces.values()
        arrays = piece.grad, *piece.fields.values()
        moved = sum(counted.bytes_read(a) + counted.bytes_written(a) for a in arrays)
        assert moved == expected * (1 << 15)
        assert counted.host_waits == counted.allocations == []
        for launch in counted.launches:
            assert launch.counts.sectors == launch.counts.ideal_sectors


def test_bits_do_not_depend_on_the_threads():
    program = """
import hashlib
from tests.devices import Cpu
from tests.test_compact import *
for rule, formats in (ca.Lamb, SMALL), (ca.AdamW, SMALLEST):
    run = Run(Cpu(), formats, rule, {"w": ((1 << 20,), BF16)}).train(0, 1)
    print(hashlib.sha256(b"".join(run.bits())).hexdigest())
"""
    one, three = (python("-c", program, env=os.environ | {"NUMBA_NUM_THREADS": n}) for n in "13")
    assert one == three


def test_blocks_that_have_had_no_gradient_resume_to_the_same_bits(device):
    weights = [parameter(device, np.zeros(64), BF16) for _ in range(2)]
    first, second = (build(ca.AdamW, [p], SMALLEST) for p in weights)
    second.load_state_dict(first.state_dict())
    for p, opt in zip(weights, (first, second), strict=True):
        p.accumulate(on(device, [1e-9] + [1e-16] * 63))
        opt.step()
    moments = [opt.state_dict()["parameters"][0]["moment2"] for opt in (first, second)]
    np.testing.assert_array_equal(*moments)
