"""Hopper's instructions: for each, its PTX and its model for the emulator.

Each function maps an `ir.Call`'s constants to a `DeviceFunction`. Its docstring reads "(arguments) effect".
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilecore.target import Target
from tilecore_cuda_common import DeviceFunction
from tilecore_cuda_sm80.api import by_name

from . import accumulator, mbarrier, remote, stmatrix, threads, tma, wgmma

__all__ = ["lookup"]

# By the feature that they need.
_FAMILIES: dict[str, dict[str, Callable[..., DeviceFunction]]] = {
    "mbarrier": mbarrier.INSTRUCTIONS,
    "tma": tma.INSTRUCTIONS,
    "wgmma": wgmma.INSTRUCTIONS | accumulator.INSTRUCTIONS,
    "stmatrix": by_name(stmatrix.stmatrix),
    "setmaxnreg": by_name(threads.set_max_registers),
    "clusters": threads.CLUSTERS | remote.INSTRUCTIONS,
    "griddepcontrol": threads.DEPENDENT_LAUNCH,
    "": by_name(wgmma.matrix_descriptor, threads.keep_registers, threads.SCHEDULE_FENCE, *threads.NAMED_BARRIERS),
}


def lookup(name: str, constants: tuple[Any, ...], target: Target) -> DeviceFunction | None:
    """The instruction's definition, or None if the name is unknown here or the target lacks the feature for it."""
    for feature, family in _FAMILIES.items():
        if name in family and target.backend == "cuda" and feature in ("", *target.features):
            return family[name](*constants)
    return None
