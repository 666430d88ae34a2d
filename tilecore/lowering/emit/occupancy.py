"""Sets `min_blocks` to 1, so that the assembler may use more registers, and a thread has more loads in flight.

Otherwise the assembler saves registers for a full SM. That is no use where the grid or the shared memory, which it does
not see, leaves an SM few blocks. It pays only with large fragments, for which it would take up to three times as many.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ... import ir
from ..context import Context

_NEARLY_FULL = 0.8
_LARGE_SLOTS = 16  # elements of one fragment that a thread holds


def free_the_registers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    target = context.target
    # Without a register limit, a kernel with products may take so many that a second block no longer fits the SM.
    if kernel.min_blocks or not target.sm_threads or any(isinstance(s, ir.Gemm) for s in ir.walk(context.source.body)):
        return kernel
    blocks, _ = target.occupancy(kernel.threads, kernel.shared_bytes)
    if None not in (grid := [ir.value_of(extent) for extent in kernel.grid]):
        blocks = min(blocks, -(-math.prod(grid) // target.sm_count))
    is_sparse = blocks < _NEARLY_FULL * target.occupancy(kernel.threads, 0)[0]
    is_light = all(layout.slots < _LARGE_SLOTS for layout in context.layouts.values())
    pays = blocks == 1 or ((is_sparse or is_light) and not kernel.cooperative)
    return replace(kernel, min_blocks=1) if pays and context.options.allows("spare_registers") else kernel
