"""One suite, three devices.

`device` runs a test on cpu, sim and cuda, `gpu` on the last two, and `sim` on the simulator alone.
Options of the simulator go in the marker, as in `@pytest.mark.sim(arch=90, cublas=True)`, which may
also be put on a `pytest.param`. For options known only inside the test, `simulator(arch=75)`
installs one until the test ends.
"""

import gc
import os
from contextlib import ExitStack

import pytest

from tests import devices
from tests.simulator import nvrtc
from tests.simulator.standin import Simulator


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests that need 13 GB")


def pytest_generate_tests(metafunc):
    gpus = [pytest.param("sim", marks=pytest.mark.sim)]
    if devices.has_gpu():
        gpus.append(pytest.param("cuda", marks=pytest.mark.cuda))
    chosen = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    for fixture, choices in (("device", ["cpu", *gpus]), ("gpu", gpus)):
        if fixture in metafunc.fixturenames and fixture not in chosen:
            metafunc.parametrize(fixture, choices, indirect=True)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "simulator" in getattr(item, "fixturenames", ()):
            item.add_marker("sim")
    for marker, wanted in ("cuda", devices.has_gpu()), ("huge", config.getoption("huge")):
        if not wanted:
            config.hook.pytest_deselected(items=[i for i in items if _is_marked(i, marker)])
            items[:] = [item for item in items if not _is_marked(item, marker)]


def pytest_collection_finish():
    gc.freeze()  # else every full collection walks all of torch, transformers and JAX


def pytest_runtest_setup(item):
    if _is_marked(item, "sim") and not _is_marked(item, "cuda"):
        _require_nvrtc()


def _require_nvrtc():
    if reason := nvrtc.unavailable():
        if os.environ.get("CI") == "true":
            pytest.fail(f"CI must run the simulator, but {reason}", pytrace=False)
        pytest.skip(reason)


def _is_marked(item, name):
    return item.get_closest_marker(name) is not None


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests neither read nor write the user's compiled kernels and tuning results."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUACCUM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def simulator():
    _require_nvrtc()
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Simulator(**options))


@pytest.fixture
def sim(request, simulator):
    options = {}
    for node in request.node.listchain():  # the module, then the test, then its parameters
        for mark in node.own_markers:
            options.update(mark.kwargs if mark.name == "sim" else {})
    return simulator(**options)


def _device(request):
    if request.param == "sim":
        return request.getfixturevalue("sim")
    return devices.Cpu() if request.param == "cpu" else devices.Cuda()


@pytest.fixture
def device(request):
    return _device(request)


@pytest.fixture
def gpu(request):
    return _device(request)
