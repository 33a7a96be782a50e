"""The part of `tune` that times LAMB's two orders, on weights of each size."""

from collections.abc import Iterator, Sequence

import numpy as np

import cuaccum as ca
from cuaccum.arrays import FLOAT32, Dtype
from cuaccum.cli import devices
from cuaccum.tables import CHUNK
from cuaccum.testing.compare import expect
from cuaccum.testing.timing import Timer, Times

_MODEL_IN_L2S = 2  # in elements, so that nothing stays cached from one step to the next


def time_order(
    device: int, order: str, dtype: Dtype, sizes: Sequence[int], rounds: int
) -> Iterator[tuple[int, Times]]:
    from cuaccum.cuda import lamb_order

    gpu = devices.require_gpu(device)
    with gpu.activated(), lamb_order.pinned(gpu, order):
        timer = Timer(gpu, rounds)
        for size in sizes:
            count = -(-_MODEL_IN_L2S * gpu.l2_bytes // max(size, CHUNK))
            params = [ca.Parameter(gpu.xp.ones(size, dtype)) for _ in range(count)]
            optimizer = ca.Lamb(params, lr=0.25, max_grad_norm=1.0)
            ca.accumulate(params, [gpu.xp.ones(size, FLOAT32)] * count)

            def step(optimizer: ca.Lamb = optimizer, count: int = count) -> None:
                optimizer.shard.sums.adopt([True] * count)  # a step leaves their memory alone
                optimizer.step()

            step()  # equal elements all move by the rate
            for param in params[0], params[-1]:
                expect("a weight", gpu.download(optimizer.master(param)), np.full(size, 0.75), 1e-5)
            yield size, timer.times([step], capturable=False)
