"""Deep Gradient Compression on examples small enough to work out by hand."""

import cuaccum as ca
from tests.ranks.training import alike
from tests.support import on, parameter, wide


def worked(ranks, start, grads, steps, **options):
    def rank(comm):
        p, seen = parameter(ranks.device, start), []
        opt = ca.DgcMomentum([p], 1.0, momentum=0.5, min_elements=4, comm=comm, **options)
        for _ in range(steps):
            p.accumulate(on(ranks.device, grads[2 * comm.rank // comm.size]))
            opt.step()
            seen.append(wide(ranks.device, p.data).tolist())
        return seen, opt.state_dict()["parameters"][0]["velocity"].tolist()

    return alike(ranks.run(rank))


def test_worked_example_with_a_tie(ranks):
    """It is for two ranks, but two of each kind give the same."""
    seen, u = worked(ranks, [0] * 4, [[4, -1, 0, 2], [1, 0, -3, 3]], 2, sparsity=[0.75])
    assert seen == [[-2, 0, 1.5, 0], [-2, 0, 1.5, -6.25]]
    assert (u[0], u[-1]) == ([4, -1.5, 0, 0], [1.5, 0, -3, 0])


def test_worked_example_with_nesterov_a_clip_and_a_ramp(four):
    options = {"nesterov": True, "weight_decay": 0.5, "clip_norm": 2.5, "sparsity": [0.5, 0.75]}
    grads, ramp = [[6, 8, 0, 0], [0, 0, 2, -4]], {"rampup_begin_step": 1, "rampup_step": 2}
    assert worked(four, [2, 0, 0, 0], grads, 3, **options, **ramp)[0] == [
        [-4, -6, -1.5, 3],
        [-5.75, -6.5, -1.5, 5.375],
        [-5.75, -4.0625, -1.5, 2.796875],
    ]
