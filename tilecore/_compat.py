"""TileLang's small helpers, and the modules that exist only so that its import paths work."""

from __future__ import annotations

import importlib
import importlib.abc
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def cdiv(a: Any, b: Any) -> Any:
    """a / b, rounded up."""
    from .language._scalar import ceildiv
    from .language._values import Value

    return ceildiv(a, b) if isinstance(a, Value) or isinstance(b, Value) else -(-a // b)


def next_power_of_2(x: int) -> int:
    """The least power of two that is at least x."""
    return 1 << max(x - 1, 0).bit_length()


def set_log_level(level: int | str) -> None:
    """Of the logger "tilecore". At "INFO" the tuner reports each trial; at "ERROR" there is no notice of emulation."""
    logging.getLogger("tilecore").setLevel(level.upper() if isinstance(level, str) else level)


def simplify_prim_func(factory: F) -> F:
    """Lowering always simplifies, so this changes nothing."""
    return factory


def get_num_sms(device_id: int = 0) -> int:
    """The GPU's number of SMs. Without a GPU it is small, so that a persistent grid emulates quickly."""
    import torch

    return int(torch.cuda.get_device_properties(device_id).multi_processor_count) if torch.cuda.is_available() else 4


def get_target_compute_version(target: Any = None) -> str:
    """That of the target, or of the default one, such as "9.0"."""
    from .runtime.plugins import registry

    return "{}.{}".format(*registry().resolve(target).version)


def determine_target(target: Any = "auto", return_object: bool = False) -> Any:
    """The target that `compile(target=...)` would take, or its name."""
    from .runtime.plugins import registry

    found = registry().resolve(target)
    return found if return_object else found.name


def get_current_device() -> int | None:
    """The index of torch's current GPU, if there is one."""
    import torch

    return torch.cuda.current_device() if torch.cuda.is_available() else None


@contextmanager
def suppress_stdout_stderr() -> Iterator[None]:
    """Discards what is written to the process's output and error streams, by native code too."""
    with open(os.devnull, "w") as sink, ExitStack() as undo:
        for stream, descriptor in (sys.stdout, 1), (sys.stderr, 2):
            stream.flush()
            saved = os.dup(descriptor)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(sink.fileno(), descriptor)
        with redirect_stdout(sink), redirect_stderr(sink):
            yield


def parse_compute_version(version: str) -> tuple[int, int]:
    major, minor = version.split(".")
    return int(major), int(minor)


def make_mma_swizzle_layout(shared_buf: Any, is_smooth: bool = False) -> Any:
    """The same as `tilecore.layout.make_swizzled_layout`."""
    return importlib.import_module("tilecore.layout").make_swizzled_layout(shared_buf)


def _from(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"tilecore.{module}"), name)


def _named(*things: Any) -> dict[str, Any]:
    return {thing.__name__: thing for thing in things}


_MODULES: dict[str, Callable[[], dict[str, Any]]] = {
    "autotuner.tuner": lambda: _named(_from("autotuner", "AutoTuner"), _from("autotuner", "autotune")),
    "carver.arch.driver": lambda: _named(get_num_sms),
    "contrib.nvcc": lambda: _named(get_target_compute_version, parse_compute_version),
    "cuda.intrinsics": lambda: _named(make_mma_swizzle_layout),
    "cuda.intrinsics.layout.mma_layout": lambda: _named(make_mma_swizzle_layout),
    "env": lambda: {"TILELANG_CACHE_DIR": str(_from("runtime.cache", "cache_directory")())},
    "math": lambda: _named(cdiv, next_power_of_2),
    "profiler.bench": lambda: {"do_bench": _from("profiler", "do_bench"), **_named(suppress_stdout_stderr)},
    "tileop.base": lambda: _named(_from("language", "GemmWarpPolicy")),
    "transform": lambda: _named(simplify_prim_func, _from("runtime.options", "PassConfigKey")),
    "utils.device": lambda: _named(get_current_device),
    "utils.target": lambda: _named(determine_target),
    "utils.tensor": lambda: _named(
        _from("profiler", "TensorSupplyType"),
        _from("profiler", "get_tensor_supply"),
        _from("testing", "torch_assert_close"),
    ),
}


class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes the modules of the table above, and the packages that lead to them, when they are imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith("tilecore.") and any(f"tilecore.{each}.".startswith(f"{name}.") for each in _MODULES):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.removeprefix("tilecore.")
        vars(module).update(_MODULES.get(name, dict)())
        for each in _MODULES:
            if each.startswith(f"{name}."):
                importlib.import_module(f"tilecore.{each}")
