"""A compiler for GPU kernels written in TileLang's tile language."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import errors, language, layout, tvm
    from .runtime.cache import disable_cache, enable_cache
    from .runtime.jit import jit
    from .runtime.kernel import JITKernel, compile, par_compile
    from .runtime.options import PassConfigKey
    from .tvm import DataType

__version__ = "0.1.0"
__all__ = [
    "DataType", "JITKernel", "PassConfigKey", "compile", "disable_cache", "enable_cache", "errors", "jit", "language",
    "layout", "par_compile", "tvm",
]  # fmt: skip

# Names load when first used: torch and TVM take seconds to import, and the command line and pytest's start need neither.
_HOMES = {
    "runtime.cache": ("disable_cache", "enable_cache"),
    "runtime.jit": ("jit",),
    "runtime.kernel": ("JITKernel", "compile", "par_compile"),
    "runtime.options": ("PassConfigKey",),
    "tvm": ("DataType",),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'tilecore' has no attribute {name!r}")
        home = next((module for module, names in _HOMES.items() if name in names), None)
        module = importlib.import_module(f"{__name__}.{home or name}")
        globals()[name] = getattr(module, name) if home else module
        return globals()[name]
