"""Ranks that differ get an error on every rank: never a hang, and never a drift."""

import numpy as np
import pytest

import cuaccum as ca
from tests.ranks.training import Model, alike, gradients
from tests.support import BF16, FP32, Prescaled, assert_equal, give, on, parameter


def build(device, comm, rule=ca.Lamb, shape=(2, 3), dtype=FP32, tensors=1, member=None, **options):
    transposed = options.pop("transposed", False)
    array = (
        on(device, np.ones(shape[::-1]), dtype).T
        if transposed
        else on(device, np.ones(shape), dtype)
    )
    others = [parameter(device, [1]) for _ in range(tensors - 1)]
    return rule([ca.Parameter(array, **member or {}), *others], comm=comm, **options)


@pytest.mark.parametrize(
    ("odd", "error", "message"),
    [
        ({"shape": (3, 2)}, ValueError, r"parameter 0: .*\(2, 3\).* on rank 0, but .*\(3, 2\)"),
        ({"dtype": BF16}, ValueError, "float32.* on rank 0, but .*bfloat16"),
        ({"transposed": True}, ValueError, "disagree on parameter 0"),
        ({"member": {"name": "w"}}, ValueError, "disagree on parameter 0"),
        ({"member": {"requires_grad": False}}, ValueError, "disagree on parameter 0"),
        ({"tensors": 2}, ValueError, "disagree on the group sizes"),
        ({"rule": ca.AdamW}, ValueError, "disagree on the rule"),
        *(
            ({name: value}, ValueError, f"disagree on {name}")
            for name, value in {
                "lr": 0.5,
                "use_master_param_norm": False,
                "max_grad_norm": 1.0,
                "accumulation_steps": 2,
                "skip_nonfinite": False,
                "scaler": Prescaled(),
                "shard_ranks": 1,
                "average": False,
                "reduce_dtype": "float16",
                "clip_after_reduce": False,
                "hierarchical": True,
            }.items()
        ),
        ({"lr": -1.0}, ValueError, "lr must be"),
        ({"shard_ranks": 5}, ValueError, "shard_ranks must divide the number of ranks"),
        ({"reduce_dtype": "int8"}, ValueError, "reduce_dtype must be one of"),
        ({"scaler": 1024}, TypeError, "scaler must be a LossScaler"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_one_odd_rank_at_construction(ranks, odd, error, message):
    def rank(comm):
        with pytest.raises(error, match=message):
            build(ranks.device, comm, **odd if comm.rank == comm.size - 1 else {})

    ranks.run(rank)


@pytest.mark.parametrize("name", ["comm", "model_comm"])
def test_what_is_no_communicator_is_refused(name):
    with pytest.raises(TypeError, match=f"^{name} must be a communicator from cuaccum.dist"):
        ca.SGD([ca.Parameter(np.ones(1, FP32))], **{name: "world"})


def test_equal_options_of_different_types_agree(ranks):
    def rank(comm):
        number = (float, np.array, np.float32, int)[comm.rank % 4]
        shard_ranks = np.int64(1) if comm.rank else 1
        betas = [0.5, 0.5] if comm.rank else (0.5, 0.5)
        return build(ranks.device, comm, lr=number(1), betas=betas, shard_ranks=shard_ranks).lr

    assert ranks.run(rank) == [1.0] * ranks.size


def test_an_odd_added_group_is_refused_and_the_optimizer_goes_on(ranks):
    def rank(comm):
        model = Model(ranks.device, comm)
        with pytest.raises(ValueError, match="disagree on parameter 0"):
            model.opt.add_param_group({"params": [parameter(ranks.device, [1] * (1 + comm.rank))]})
        return model.train([0]).snapshot()

    assert alike(ranks.run(rank))["state"]["step_count"] == 1


def refused(step):
    with pytest.raises(RuntimeError, match="the ranks disagree on grad_multiplier"):
        _ = step().updated


@pytest.mark.parametrize("what", ["multiplier", "device multiplier", "lr", "scale"])
def test_a_step_on_which_ranks_disagree_changes_nothing(ranks, what):
    def rank(comm):
        device, odd = ranks.device, 2.0 if comm.rank == 1 else 1.0
        model, unbroken = (Model(device, comm, scaler=Prescaled(4)).train([0]) for _ in "ab")
        opt, lr = model.opt, model.opt.lr
        opt.lr = lr * odd if what == "lr" else lr
        opt.scaler.scale[...] = 4 * odd if what == "scale" else 4
        multiplier = {"multiplier": odd, "device multiplier": on(device, odd)}.get(what, 1.0)
        refused(lambda: model.step(gradients(1, comm.rank, comm.size), multiplier))
        opt.lr, opt.scaler.scale[...] = lr, 4
        return alike([model.train([2]).snapshot(), unbroken.train([2]).snapshot()])

    alike(ranks.run(rank))


def test_differences_do_not_cancel(ranks):
    """Multipliers a bit or two apart raise one rank's checksum by what they lower another's."""

    def rank(comm):
        opt = build(ranks.device, comm, ca.SGD, average=False)
        for lr in 0.1, 0.2, 0.3:
            opt.lr = lr
            for multipliers in (1, 1.25, 1.5, 1.75), (1.25, 1, 1.5, 1.25), (1.5, 1.25, 1.75, 1.5):
                refused(lambda values=multipliers: opt.step(values[comm.rank]))

    ranks.run(rank)


def test_the_first_step_raises_even_if_nobody_reads_its_result(ranks):
    def rank(comm):
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            build(ranks.device, comm).step(1 / (10 + comm.rank))

    ranks.run(rank)


def test_a_parameter_unfrozen_on_one_rank(ranks):
    def rank(comm):
        device = ranks.device
        params = [parameter(device, np.zeros(300), requires_grad=i == 0) for i in range(2)]
        opt = ca.SGD(params, 1.0, comm=comm)
        params[1].requires_grad = comm.rank == 1
        for _ in range(2):
            give(device, params, np.ones((2, 300)))
            refused(opt.step)
        params[1].requires_grad = True
        give(device, params, np.ones((2, 300)))
        assert opt.step().updated
        for p in params:
            assert_equal(device, p.data, np.full(300, -1))

    ranks.run(rank)
