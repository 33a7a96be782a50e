"""Grad-add on a GPU: `matrix += Σ leftᵀ·right` and its bias, for one job or many."""

from collections.abc import Sequence
from functools import lru_cache
from operator import add, and_

import cupy

from cuaccum.arrays import Dtype
from cuaccum.backend import Stream
from cuaccum.cuda import tuned
from cuaccum.cuda.device import Gpu
from cuaccum.cuda.driver import on_device
from cuaccum.cuda.grad_add import blas
from cuaccum.cuda.grad_add.choice import KERNELS, choose, obstacle, shape_class
from cuaccum.cuda.grad_add.kernels import COLUMNS, OURS
from cuaccum.cuda.grad_add.launcher import launch
from cuaccum.cuda.grad_add.recipe import Recipe
from cuaccum.cuda.grad_add.work import Work, describe, rounding
from cuaccum.tables import GradAdd

__all__ = [
    "KERNELS",
    "Replay",
    "candidates",
    "choose",
    "describe",
    "record_ranking",
    "shape_class",
]


class Replay:
    """A `Launch`. It queues its jobs with no upload and no host wait.

    Calls whose numbers round alike share a recipe, which is made from the rounded numbers alone. So
    a call's bits do not depend on which calls came before.
    """

    def __init__(self, gpu: Gpu, dtype: Dtype, jobs: tuple[GradAdd, ...], kernel: str) -> None:
        if kernel != "auto" and kernel not in KERNELS:
            raise ValueError(f"kernel must be 'auto' or one of {KERNELS} on a GPU, not {kernel!r}")
        self.gpu, self.dtype, self.jobs, self.kernel = gpu, dtype, jobs, kernel
        self._addends, self._masks = rounding(dtype, jobs)
        self._recipes = _SINGLE_RECIPES if len(jobs) == len(jobs[0].terms) == 1 else _GROUP_RECIPES

    def __call__(self, stream: Stream, numbers: Sequence[int]) -> None:
        if cupy.cuda.runtime.getDevice() != self.gpu.index:
            with on_device(self.gpu.index):
                return self(stream, numbers)
        rounded = tuple(map(and_, map(add, numbers, self._addends), self._masks))
        self._recipes(self, rounded).run(stream, numbers)


def _recipe(replay: Replay, rounded: tuple[int, ...]) -> Recipe:
    gpu, work = replay.gpu, describe(replay.dtype, replay.jobs, rounded)
    kernel = choose(gpu, work) if replay.kernel == "auto" else _require(replay.kernel, gpu, work)
    recipe = Recipe(gpu)
    with gpu.activated():  # loading a kernel must not ruin a capture
        if kernel == "cublas":
            blas.launch(recipe, work)
        else:
            launch(recipe, OURS[kernel], work.dtype, work.products)
            launch(recipe, COLUMNS, work.dtype, work.biases)
    return recipe


# A group's recipe may take 32 KB, and a single product's takes about one.
_SINGLE_RECIPES, _GROUP_RECIPES = lru_cache(4096)(_recipe), lru_cache(256)(_recipe)


def candidates(gpu: Gpu, work: Work) -> tuple[str, ...]:
    """The kernels that can do this work."""
    return tuple(kernel for kernel in KERNELS if not obstacle(kernel, gpu, work))


def record_ranking(gpu: Gpu, work: Work, kernels: Sequence[str]) -> None:
    """Make "auto" take the first of these that can serve work like this, on this model of card."""
    if not kernels or not set(kernels) <= set(KERNELS):
        raise ValueError(f"kernels must each be one of {KERNELS}, not {kernels!r}")
    if not work.products:
        raise ValueError("jobs must hold a product to tune, but none writes a matrix")
    tuned.record(gpu.name, shape_class(work), [_require(kernel, gpu, work) for kernel in kernels])
    _SINGLE_RECIPES.cache_clear()
    _GROUP_RECIPES.cache_clear()


def _require(kernel: str, gpu: Gpu, work: Work) -> str:
    if reason := obstacle(kernel, gpu, work):
        raise ValueError(f"kernel={kernel!r} cannot serve this call: {reason}; 'auto' can")
    return kernel
