"""Builds the kernels in raw_kernels/ with CuPy, each on its first use."""

import hashlib
import re
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import cupy

from cuaccum.cuda import user_cache

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


def source(filename: str, **defines: object) -> str:
    """The file with our headers pasted in, because CuPy's cache does not notice edits to them."""
    pasted = set()

    def paste(name: str) -> str:
        if name in pasted:
            return ""
        pasted.add(name)
        text = (files("cuaccum") / "raw_kernels" / name).read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda match: paste(match[1]), text.replace("#pragma once\n", ""))

    return "".join(f"#define {name} {value}\n" for name, value in defines.items()) + paste(filename)


@cache
def _module(filename: str, **defines: object) -> Any:
    return cupy.RawModule(code=source(filename, **defines))


@cache
def kernel(filename: str, name: str, **defines: object) -> Any:
    """The `extern "C"` kernel `name` of a file, compiled with the given macros."""
    return _module(filename, **defines).get_function(name)


@cache
def kernel_for(arch: str, filename: str, name: str, **defines: object) -> Any:
    """Like `kernel`, for a target such as "90a" that RawModule has no dependable flag for."""
    from cuda.bindings import nvrtc

    code = source(filename, **defines)
    # CuPy remembers modules by path, so the path must change whenever the content would.
    digest = hashlib.sha256(repr((code, _options(arch), nvrtc.nvrtcVersion()[1:])).encode())
    path = user_cache.folder() / f"{name}-{digest.hexdigest()[:32]}.cubin"
    try:
        if not path.exists():
            user_cache.write(path, _cubin(arch, filename, code))
    except OSError:  # a read-only home must not stop a kernel that "auto" chose
        path = Path(_spare_folder().name, path.name)
        path.write_bytes(_cubin(arch, filename, code))
    return cupy.RawModule(path=str(path)).get_function(name)


@cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process, because CuPy reads the file again for each device."""
    return tempfile.TemporaryDirectory(prefix="cuaccum-")


def _options(arch: str) -> list[bytes]:
    """What RawModule would pass, so that both routes give the same arithmetic."""
    from cuda.pathfinder import find_nvidia_header_directory

    options = [f"-arch=sm_{arch}", "--std=c++17", "-ftz=true"]
    options += [
        "--device-as-default-execution-space",
        f"-I{find_nvidia_header_directory('cudart')}",
    ]
    return [option.encode() for option in options]


def _cubin(arch: str, filename: str, code: str) -> bytes:
    from cuda.bindings import nvrtc

    options = _options(arch)
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), filename.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"{filename} did not compile for sm_{arch}:\n{log[:-1].decode()}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
