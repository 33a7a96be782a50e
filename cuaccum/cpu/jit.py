"""How the CPU kernels are compiled: on first use, without the GIL, and cached on disk."""

import hashlib
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import extending

Jitted = Callable[..., Any]

_FOLDER = Path(__file__).parent
_SOURCES = [
    *sorted(_FOLDER.glob("*.py")),
    _FOLDER.parent / "tables.py",
    _FOLDER.parent / "rules.py",
]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

# No reference counts, since kernels allocate nothing; IEEE results in place of ZeroDivisionError.
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


class _LabelledFiles:
    """Numba's cache files, each with its key inside.

    Numba numbers them, and writes the index first. So of processes that start together, as ranks
    do, one can be handed the code for another signature or processor.
    """

    def __init__(self, files: Any) -> None:
        self.files, self.flush = files, files.flush

    def save(self, key: object, code: object) -> None:
        self.files.save(key, ((numba.__version__, key), code))

    def load(self, key: object) -> object:
        label, code = self.files.load(key) or (None, None)
        return code if label == (numba.__version__, key) else None


def kernel(function: Jitted) -> Jitted:
    """An entry point, called from Python."""
    # Numba checks only the function's own file, and would miss an edit to a rule or a helper.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        compiled = numba.njit(nogil=True, cache=True, **OPTIONS)(function)
    except RuntimeError:  # neither the package nor the user's cache folder is writable
        compiled = numba.njit(nogil=True, **OPTIONS)(function)
    else:
        cache = compiled._cache  # noqa: SLF001
        cache._cache_file = _LabelledFiles(cache._cache_file)  # noqa: SLF001
    entry: Jitted = compiled
    return entry


def inlined(function: Jitted) -> Jitted:
    """A part of kernels."""
    registered: Jitted = extending.register_jitable(forceinline=True, **OPTIONS)(function)
    return registered


def subroutine(function: Jitted) -> Jitted:
    """A part of kernels that is large, and so is compiled once however often it is called."""
    function.__qualname__ += f"_{_DIGEST}"
    registered: Jitted = extending.register_jitable(**OPTIONS)(function)
    return registered


def has_feature(context: Any, feature: str) -> bool:
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


def is_amd(context: Any) -> bool:
    return has_feature(context, "sse4a")


def lacks_x86_feature(context: Any, feature: str) -> bool:
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return on_x86 and not has_feature(context, feature)


def intrinsic(definition: Jitted) -> Jitted:
    """A part of kernels written in LLVM IR: `definition` returns a signature and an emitter."""
    defined: Jitted = extending.intrinsic(definition)
    return defined


def by_class(name: str, choose: Callable[[Any], Jitted]) -> Jitted:
    """In a kernel, `f(x, ...)` calls what `choose` gives for the class of x, a named tuple."""

    def stub(*args: Any) -> Any:
        raise NotImplementedError("only for use in a kernel")

    stub.__qualname__ = name
    overload = extending.overload(stub, strict=False, jit_options={"forceinline": True, **OPTIONS})
    overload(lambda *args: choose(args[0].instance_class))
    return stub
