import pytest

from cuaccum.cpu.gemm import Gemm
from cuaccum.grads import products as plans

from . import on_simulator


@pytest.fixture
def products(monkeypatch):
    """The CPU kernel's matrices: a right result alone does not show that a layer was fused."""
    seen, launch = [], Gemm.launch

    def counting(self, stream, numbers):
        seen.extend([(self._height, self._width)] if self._height else [])
        launch(self, stream, numbers)

    def forget():
        plans.PLANS.clear()
        plans.launch_for.cache_clear()

    forget()
    monkeypatch.setattr(Gemm, "launch", counting)
    yield seen
    forget()


@pytest.fixture(params=["cpu", pytest.param("sim", marks=pytest.mark.sim)])
def back_end(request, monkeypatch):
    """The tensors are on the CPU. With "sim", cuaccum treats them as a GPU's."""
    if request.param == "sim":
        on_simulator.install(request.getfixturevalue("sim"), monkeypatch)
    return request.param
