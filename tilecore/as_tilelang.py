"""Importing this makes `import tilelang` give tilecore, in this process only.

`python -m tilecore run script.py` and `pytest -p tilecore.as_tilelang` do so.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__: list[str] = []


def _ours(name: str) -> str:
    return name.replace("tilelang", "tilecore", 1)


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "tilelang" and importlib.util.find_spec(_ours(name)):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        """The import statement takes its result from sys.modules, so both names are one module, not two copies."""
        sys.modules[module.__name__] = importlib.import_module(_ours(module.__name__))


if "tilelang" in sys.modules:
    raise ImportError("TileLang itself is already imported, so tilecore cannot take its name")
sys.meta_path.insert(0, _Alias())
