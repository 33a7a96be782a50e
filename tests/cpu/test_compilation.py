"""What is loaded and compiled, where it is cached, and for which processors."""

import os
import platform
import shutil

import pytest

from tests.cpu.workload import ROOT, python

ADAMW_STEP = """
import numpy as np, cuaccum as ca
p = ca.Parameter(np.ones(3, np.float32))
opt = ca.AdamW([p], lr=0.5, weight_decay=0)
p.accumulate(np.ones(3, np.float32))
opt.step()
assert np.allclose(p.data, 0.5)
print(ca.__file__)
"""
FP16_MACHINE_CODE = """
import numpy as np
from cuaccum.cpu import convert
convert.cast(np.ones(3, np.float32), np.dtype(np.float16))
print(*convert._convert_small.inspect_asm().values())
"""
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="about x86-64's instructions")


def test_the_import_loads_no_heavy_package():
    loaded = python("-c", "import sys, cuaccum; print(*sys.modules)").split()
    assert {"cupy", "numba", "scipy", "torch", "jax", "mpi4py"}.isdisjoint(loaded)


@pytest.fixture
def read_only_install(tmp_path):
    """Files stand where cache folders would, since permissions do not stop root."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "cuaccum", tmp_path / "cuaccum", ignore=ignored)
    for marker in tmp_path.rglob("__init__.py"):
        marker.with_name("__pycache__").touch()
    return tmp_path


def step_with_home(install, home):
    env = {k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    imported = python("-c", ADAMW_STEP, env=env | {"HOME": str(home)}, cwd=install)
    assert imported.startswith(str(install))


def test_a_read_only_install_caches_only_the_kernels_in_use_at_home(read_only_install):
    home = read_only_install / "home"
    step_with_home(read_only_install, home)
    cached = {path: path.stat().st_mtime_ns for path in home.rglob("*.nbc")}
    kernels = sorted(path.name.split(".")[1].rpartition("_")[0] for path in cached)
    assert kernels == [
        *(f"_{name}_chunks" for name in ("accumulate_span", "measure", "update_alone")),
        "decide",
        "weigh",
    ]
    step_with_home(read_only_install, home)
    assert {path: path.stat().st_mtime_ns for path in home.rglob("*.nbc")} == cached


def test_code_that_a_race_filed_under_another_signature_is_not_run(tmp_path):
    (tmp_path / "halving.py").write_text(
        "from cuaccum.cpu.jit import kernel\nhalf = kernel(lambda values: values[0] / 2)\n"
    )
    code = "import numpy, halving; print(*(halving.half(numpy.ones(1, t)) for t in 'fi'))"
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    assert python("-c", code, env=env).split() == ["0.5", "0.5"]
    first, second = tmp_path.rglob("*lambda*.nbc")
    first.write_bytes(second.read_bytes())
    assert python("-c", code, env=env).split() == ["0.5", "0.5"]
    assert first.read_bytes() != second.read_bytes()


def test_it_works_with_nowhere_to_write(read_only_install):
    step_with_home(read_only_install, read_only_install / "cuaccum" / "py.typed")


@on_x86
def test_fp16_is_converted_by_the_hardware_at_full_width(tmp_path):
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    code = python("-c", FP16_MACHINE_CODE, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
    register = "%zmm" if features["avx512f"] else "%ymm"
    for instruction in "vcvtps2ph", "vcvtph2ps":
        used = any(instruction in line and register in line for line in code.splitlines())
        assert used == features["f16c"]


@on_x86
@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma,+f16c"], ids=["sse2", "avx2"])
def test_older_processors(features, tmp_path):
    """They get other tiles and conversions, so the tests of those run again."""
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    tests = "tests/cpu/test_conversions.py", "tests/cpu/test_products.py"
    env = os.environ | target | {"NUMBA_CACHE_DIR": str(tmp_path)}
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, env=env)
