"""Lowers a program again, with simpler plans, if the assembler reports register spills or serialised products."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress

from .. import ir
from ..backend import Module, Shortfall
from ..errors import TilecoreError, is_repeating
from ..lowered import FALLBACKS, Fallback, Lowered
from ..target import Target

Fallbacks = tuple[tuple[str, ...], ...]  # as in `Lowered`

_MOST_SQUEEZE = 1.5  # the assembler is not asked to save more than a third of a thread's registers
_SERIAL_BYTES = 256  # serialised products count as this many spilled bytes
_LEAST_GAIN = 0.25  # a simpler plan costs speed too, so it must remove this share of the fault


def _cost(shortfall: Shortfall) -> int:
    return shortfall.spilled_bytes + _SERIAL_BYTES * shortfall.has_serial_products


def _may_cure(fallback: Fallback, found: Shortfall, kernel: ir.Kernel, target: Target) -> bool:
    if fallback.ctas:
        limits = found.registers, int(found.registers / _MOST_SQUEEZE)
        now, squeezed = (target.occupancy(kernel.threads, kernel.shared_bytes, each)[0] for each in limits)
        return now + 1 == fallback.ctas <= squeezed
    spills = fallback.cures_spills and found.spilled_bytes > fallback.harmless_bytes
    return spills or (fallback.cures_serial_products and found.has_serial_products)


def best_build(
    lowered: Lowered,
    module: Module,
    target: Target,
    lower: Callable[[Fallbacks], Lowered],
    assemble: Callable[[Lowered], Module],
) -> tuple[Lowered, Module]:
    """Keep each fallback that helps. Each is tried once per kernel, if it changes the kernel and may cure its fault."""
    for kernel in range(len(module.shortfalls())):
        for name, fallback in FALLBACKS.items():
            found, is_open = module.shortfalls()[kernel], name in lowered.open_fallbacks[kernel]
            if not is_open or not _may_cure(fallback, found, lowered.program.kernels[kernel], target):
                continue
            most = fallback.harmless_bytes if fallback.ctas else _cost(found) * (1 - _LEAST_GAIN)
            token = is_repeating.set(True)
            try:
                other = lower(tuple((*own, name) if n == kernel else own for n, own in enumerate(lowered.fallbacks)))
                is_alike = len(other.fallbacks) == len(lowered.fallbacks)  # another plan may have other variants
                # The assembler rejects a limit on registers that a single instruction exceeds.
                with suppress(TilecoreError) if fallback.ctas else nullcontext():
                    if is_alike and _cost((assembled := assemble(other)).shortfalls()[kernel]) <= most:
                        lowered, module = other, assembled
            finally:
                is_repeating.reset(token)
    return lowered, module
