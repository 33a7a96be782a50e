"""What the examples share: the device that they run on, their text, and where figures go."""

import os
import sys
import unicodedata
from pathlib import Path

import numpy as np

import cuaccum as ca
from cuaccum.dist.communicator import SingleRank


def choose_device(rank=0):
    """(array module, name): CuPy and a GPU if there is one, else NumPy and the CPU."""
    try:
        import cupy

        index = rank % cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError):
        return np, "CPU"
    cupy.cuda.Device(index).use()
    return cupy, cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()


def world():
    """The ranks that mpiexec started, or this process alone."""
    ranks = int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1)
    if ranks == 1:
        return SingleRank()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // ranks)))
    return ca.dist.MpiCommunicator()


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def whole(text):
    return positive(int(text) + 1) - 1


def to_host(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def relative_error(array, exact):
    """‖array − exact‖ / ‖exact‖ in float64, for arrays on any device."""
    array, exact = to_host(array).astype(float), to_host(exact).astype(float)
    return float(np.linalg.norm(array - exact) / np.linalg.norm(exact))


def read_text(path, shortest):
    """A UTF-8 file, or with None the Python language reference. Exits if it will not do."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        text = unicodedata.normalize("NFC", Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 text (at byte {error.start}): save it as UTF-8")
    if len(text) < shortest:
        sys.exit(f"error: {path} has {len(text)} characters, but at least {shortest} are needed")
    return text


def save_figure(figure, name):
    path = Path("figures") / f"{name}.png"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=120, bbox_inches="tight")
    print(f"drew {path}")


def add_training_options(parser):
    parser.add_argument("--master-dtype", choices=["float32", "int16"], default="float32")
    parser.add_argument("--state-dtype", choices=["float32", "bfloat16", "int8"], default="float32")
    parser.add_argument("--seed", type=whole, default=0)
