"""A compiler for GPU kernels written in TileLang's tile language."""

from __future__ import annotations

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING, Any

from . import _compat, errors
from ._compat import cdiv, next_power_of_2, set_log_level

if TYPE_CHECKING:
    from . import autotuner, language, layout, profiler, testing, tvm
    from .autotuner import autotune
    from .profiler import Profiler, TensorSupplyType
    from .runtime.cache import disable_cache, enable_cache
    from .runtime.jit import jit
    from .runtime.kernel import JITKernel, compile, par_compile
    from .runtime.options import PassConfigKey
    from .tvm import DataType

__version__ = "0.1.0"
__all__ = [
    "DataType", "JITKernel", "PassConfigKey", "Profiler", "TensorSupplyType", "autotune", "autotuner", "cdiv",
    "compile", "disable_cache", "enable_cache", "errors", "jit", "language", "layout", "next_power_of_2", "par_compile",
    "profiler", "set_log_level", "testing", "tvm",
]  # fmt: skip

# A name loads when it is first used, since torch and TVM take seconds to import.
_HOMES = {
    "autotuner": ("autotune",),
    "profiler": ("Profiler", "TensorSupplyType"),
    "runtime.cache": ("disable_cache", "enable_cache"),
    "runtime.jit": ("jit",),
    "runtime.kernel": ("JITKernel", "compile", "par_compile"),
    "runtime.options": ("PassConfigKey",),
    "tvm": ("DataType",),
}
_importer = _compat.Importer()
_sys.meta_path.append(_importer)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__ and not _importer.find_spec(f"{__name__}.{name}"):
            raise AttributeError(f"module 'tilecore' has no attribute {name!r}")
        home = next((module for module, names in _HOMES.items() if name in names), None)
        module = _importlib.import_module(f"{__name__}.{home or name}")
        globals()[name] = getattr(module, name) if home else module
        return globals()[name]
