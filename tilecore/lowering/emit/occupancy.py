"""Sets `min_blocks`, so that the assembler may use more registers, and a thread has more loads in flight.

Otherwise the assembler saves registers for a full SM. That is no use where the grid or the shared memory, which it does
not see, leaves an SM few blocks. It pays only with barriers, or with large fragments, for which it would take up to
three times as many.

It is set to 1, except that a grid which fits the GPU at once keeps room for all its blocks, to avoid a second wave.

Where a few registers too many leave an SM one or two blocks with barriers, a fallback raises it to fit another.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ... import ir
from ..analysis.latency import ctas_for_an_sm
from ..analysis.polling import waits_for_other_ctas
from ..context import Context

_NEARLY_FULL = 0.8
_LEAST_REGISTERS = 64  # a thread's; a lower limit is likely to spill
_LARGE_SLOTS = 16  # elements of one fragment that a thread holds


def _with_a_further_cta(kernel: ir.Kernel, context: Context) -> int | None:
    """The CTAs that a fallback asks to fit an SM. Not where a schedule counts on the registers, or on being alone."""
    producer = context.plan.producer if context.plan else None
    if context.budgets or (producer and producer.resources.producer_registers) or kernel.zeroed:
        return None
    if context.source.min_blocks or kernel.min_blocks > 1 or not ir.contains(kernel.body, ir.Barrier):
        return None
    total = ctas_for_an_sm(context.source, context)
    for ctas, name in (3, "third_cta"), (2, "second_cta"):
        saves_a_wave = total is None or -(-total // ctas) < -(-total // (ctas - 1))
        if context.target.sm_threads and saves_a_wave and context.falls_back(name):
            return ctas
    return None


def free_the_registers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    target = context.target
    if ctas := _with_a_further_cta(kernel, context):
        return replace(kernel, min_blocks=ctas)
    # Without a register limit, a kernel with products may take so many that a second block no longer fits the SM.
    if kernel.min_blocks or not target.sm_threads or ir.contains(context.source.body, ir.Gemm):
        return kernel
    blocks, _ = target.occupancy(kernel.threads, kernel.shared_bytes)
    grid = [ir.value_of(extent) for extent in kernel.grid]
    if is_one_wave := None not in grid and math.prod(grid) <= blocks * target.sm_count:
        blocks = -(-math.prod(grid) // target.sm_count)
    is_sparse = blocks < _NEARLY_FULL * target.occupancy(kernel.threads, 0)[0]
    # While a block waits at a barrier, only other blocks keep the memory busy.
    has_barriers = ir.contains(kernel.body, ir.Barrier)
    is_light = not has_barriers and all(layout.slots < _LARGE_SLOTS for layout in context.layouts.values())
    pays = blocks == 1 or ((is_sparse or is_light) and not kernel.cooperative)
    if not (pays and context.options.allows("spare_registers")):
        return kernel
    has_room = 0 < blocks * kernel.threads * _LEAST_REGISTERS <= target.block_registers
    stays_one_wave = is_one_wave and blocks > 1 and has_room
    if stays_one_wave and not waits_for_other_ctas(context.source):  # such a grid would hang in two waves
        stays_one_wave = not context.falls_back("second_wave")
    return replace(kernel, min_blocks=blocks if stays_one_wave else 1)
