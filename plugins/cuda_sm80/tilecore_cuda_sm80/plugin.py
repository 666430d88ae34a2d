"""Turing, Ampere and Ada: `mma.sync` products fed by `ldmatrix`, and `cp.async` pipelines."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilecore.hookspecs import hookimpl
from tilecore.plugin import CopyStrategy, LoadEngine, ProductStrategy, Schedule, StorageSpace
from tilecore.target import Target
from tilecore_cuda_common import DeviceFunction
from tilecore_cuda_common.targets import cuda_target

from .async_copy import AsyncCopy
from .async_loops import AsyncLoops
from .engine import AsyncCopyEngine
from .instructions import BY_NAME
from .mma import MMA
from .own_copies import OwnCopies
from .scaled import ScaledMma

API_VERSION = 1
REQUIRES = ("cuda_sm70",)  # sm_75 has no cp.async, so it uses that plugin's pipelining through registers


@hookimpl
def tilecore_targets() -> list[Target]:
    return [cuda_target(f"sm_{name}") for name in "80 75 86 87 89 120 120f 121 121f".split()]


@hookimpl
def tilecore_intrinsic(name: str, constants: tuple[Any, ...]) -> DeviceFunction | None:
    return BY_NAME[name](*constants) if name in BY_NAME else None


@hookimpl
def tilecore_operations() -> dict[str, Callable[..., Any]]:
    from .operations import OPERATIONS

    return {operation.__name__: operation for operation in OPERATIONS}


@hookimpl
def tilecore_product_strategies(target: Target) -> list[ProductStrategy]:
    strategies: dict[str, ProductStrategy] = {"ldmatrix": MMA, "mma.block_scale": ScaledMma()}
    return [strategy for feature, strategy in strategies.items() if feature in target.features]


@hookimpl
def tilecore_copy_strategies(target: Target) -> list[CopyStrategy]:
    return [AsyncCopy()] if "cp.async" in target.features else []


@hookimpl
def tilecore_schedules(target: Target) -> list[Schedule]:
    return [AsyncLoops()] if "cp.async" in target.features else []


@hookimpl
def tilecore_load_engines(target: Target) -> list[LoadEngine]:
    return [AsyncCopyEngine()] if "cp.async" in target.features else []


@hookimpl
def tilecore_storage_spaces(target: Target) -> list[StorageSpace]:
    return [OwnCopies()] if "cp.async" in target.features else []
