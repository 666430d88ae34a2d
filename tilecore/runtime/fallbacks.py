"""Lowers a program again, with simpler plans, if the assembler reports register spills or serialised products."""

from __future__ import annotations

from collections.abc import Callable

from ..backend import Module, Shortfall
from ..errors import is_repeating
from ..lowered import FALLBACKS, Lowered

Fallbacks = tuple[tuple[str, ...], ...]  # as in `Lowered`

_HARMLESS_BYTES = 96  # spills up to this size are mostly of registers that the inner loop does not use
_SERIAL_BYTES = 256  # serialised products count as this many spilled bytes
_LEAST_GAIN = 0.25  # a simpler plan costs speed too, so it must remove this share of the fault


def _cost(shortfall: Shortfall) -> int:
    return shortfall.spilled_bytes + _SERIAL_BYTES * shortfall.has_serial_products


def best_build(
    lowered: Lowered, module: Module, lower: Callable[[Fallbacks], Lowered], assemble: Callable[[Lowered], Module]
) -> tuple[Lowered, Module]:
    """Keep each fallback that helps. Each is tried once per kernel, if it changes the kernel and may cure its fault."""
    for kernel in range(len(module.shortfalls())):
        for name, fallback in FALLBACKS.items():
            found = module.shortfalls()[kernel]
            may_cure = fallback.cures_spills and found.spilled_bytes > _HARMLESS_BYTES
            may_cure |= fallback.cures_serial_products and found.has_serial_products
            if not may_cure or name not in lowered.open_fallbacks[kernel]:
                continue
            token = is_repeating.set(True)
            try:
                other = lower(tuple((*own, name) if n == kernel else own for n, own in enumerate(lowered.fallbacks)))
                assembled = assemble(other)
            finally:
                is_repeating.reset(token)
            is_alike = len(other.fallbacks) == len(lowered.fallbacks)  # another plan may have other variants
            if is_alike and _cost(assembled.shortfalls()[kernel]) <= _cost(found) * (1 - _LEAST_GAIN):
                lowered, module = other, assembled
    return lowered, module
