"""Hopper: WGMMA products, TMA copies, and a producer warp."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilecore.hookspecs import hookimpl
from tilecore.plugin import CopyStrategy, LoadEngine, ProductStrategy, Schedule, StorageSpace
from tilecore.target import Target
from tilecore_cuda_common import DeviceFunction
from tilecore_cuda_common.targets import cuda_target

from . import instructions
from .barrier_objects import BarrierObjects
from .engine import TmaEngine
from .peers import Peers
from .retiling import Retile
from .stmatrix import Stmatrix
from .tma_copies import TmaCopy
from .uniform import OpaqueDescriptors, UniformBranches, UniformDescriptors
from .wgmma import Wgmma

API_VERSION = 1
REQUIRES = ("cuda_sm80",)

# The core's barrier objects are mbarriers.
_OF_THE_CORE = {
    "barrier_arrive": "mbarrier_arrive",
    "barrier_arrive_expect": "mbarrier_expect",
    "barrier_arrive_remote": "mbarrier_arrive_remote",
    "barrier_wait": "mbarrier_wait",
}


@hookimpl
def tilecore_targets() -> list[Target]:
    return [cuda_target("sm_90")]


@hookimpl
def tilecore_intrinsic(name: str, constants: tuple[Any, ...], target: Target) -> DeviceFunction | None:
    return instructions.lookup(_OF_THE_CORE.get(name, name), constants, target)


@hookimpl
def tilecore_operations() -> dict[str, Callable[..., Any]]:
    from .operations import OPERATIONS

    return {operation.__name__: operation for operation in OPERATIONS}


@hookimpl
def tilecore_storage_spaces(target: Target) -> list[StorageSpace]:
    spaces: dict[str, StorageSpace] = {"mbarrier": BarrierObjects(), "clusters": Peers()}
    return [space for feature, space in spaces.items() if feature in target.features]


@hookimpl
def tilecore_product_strategies(target: Target) -> list[ProductStrategy]:
    return [Wgmma()] if "wgmma" in target.features else []


@hookimpl
def tilecore_copy_strategies(target: Target) -> list[CopyStrategy]:
    strategies: dict[str, CopyStrategy] = {"tma": TmaCopy(), "stmatrix": Stmatrix()}
    return [strategy for feature, strategy in strategies.items() if feature in target.features]


@hookimpl
def tilecore_load_engines(target: Target) -> list[LoadEngine]:
    """Automatic multicast and the limit on fragments are only for targets with WGMMA, where they were measured."""
    if "wgmma" in target.features:
        return [TmaEngine(multicasts=True, most_held=176)]
    return [TmaEngine(multicasts=False)] if "tma" in target.features else []


@hookimpl
def tilecore_schedules(target: Target) -> list[Schedule]:
    schedules: dict[str, list[Schedule]] = {
        "tma": [UniformDescriptors()],
        "wgmma": [OpaqueDescriptors(), UniformBranches(), Retile()],
    }
    return [schedule for feature, own in schedules.items() if feature in target.features for schedule in own]
