"""Compiling the runtime and the kernels with the host's C++ compiler, through a cache on disk."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tilecore.errors import TargetError

_HERE = Path(__file__).parent
_COMMON_FLAGS = (
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-pipe",
    "-w",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
)
_RUNTIME_FLAGS = ("-O2", "-fno-semantic-interposition", "-fvisibility-inlines-hidden", "-U_FORTIFY_SOURCE")
# A kernel links to nothing, which is much quicker: it finds the runtime and the C library when it is loaded.
_KERNEL_FLAGS = (
    *("-Og", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fno-asynchronous-unwind-tables", "-fno-plt"),
    *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-nostdlib",)),
)


class Rejected(Exception):
    """The compiler found errors. The message is the start of its log."""


def _compiler() -> str:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    for name in names:
        if found := shutil.which(name):
            return found
    raise TargetError(
        f"running a kernel on CPU tensors takes a C++ compiler, and none was found (tried {', '.join(names)}); "
        "install g++ or clang++, or name one in CXX"
    )


def _cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("TILECORE_CACHE_DIR") or caches / "tilecore").expanduser() / "emulator"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(_private_folder().name)
    return folder if os.access(folder, os.W_OK) else Path(_private_folder().name)


@cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tilecore")


@cache
def _contents(folder: str) -> str:
    return "".join(path.read_text() for path in sorted((_HERE / folder).iterdir()))


def _build(text: str, flags: Sequence[str], depends_on: str = "") -> str:
    """The path of the shared object."""
    command = [_compiler(), *_COMMON_FLAGS, *flags]
    key = repr((command, platform.machine(), platform.libc_ver(), _contents("include"), depends_on, text))
    path = _cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            command += [f"-I{_HERE / 'include'}", f"-I{_HERE / 'runtime'}", "-x", "c++", "-", "-o", str(draft)]
            done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
            if done.returncode:
                lines = done.stderr.splitlines()
                raise Rejected("\n".join(([line for line in lines if "error" in line] or lines)[:8]))
            draft.replace(path)
    return str(path)


def build_runtime(*flags: str) -> str:
    parts = "".join(f'#include "{path.name}"\n' for path in sorted((_HERE / "runtime").glob("*.cpp")))
    try:
        return _build(parts, (*_RUNTIME_FLAGS, *flags), _contents("runtime"))
    except Rejected as rejection:
        raise TargetError(f"{_compiler()} cannot build the emulator, which takes C++17:\n{rejection}") from None


@cache
def runtime() -> ctypes.CDLL:
    library = ctypes.CDLL(build_runtime(), ctypes.RTLD_GLOBAL)
    library.emu_launch.restype = ctypes.c_char_p
    return library


def load_kernels(text: str) -> ctypes.CDLL:
    runtime()
    path = _build(text, _KERNEL_FLAGS)
    try:
        return ctypes.CDLL(path)
    except OSError as failure:
        raise Rejected(str(failure)) from None
