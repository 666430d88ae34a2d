"""Sets `min_blocks` to 1 in a kernel with no product, so that the assembler may use more registers.

Otherwise it saves registers for a full SM, and a thread has fewer loads in flight than it could.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ... import ir
from ..context import Context


def free_the_registers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    target = context.target
    # Without a register limit, a kernel with products may take so many that a second block no longer fits the SM.
    if kernel.min_blocks or not target.sm_threads or any(isinstance(s, ir.Gemm) for s in ir.walk(context.source.body)):
        return kernel
    grid = [ir.value_of(extent) for extent in kernel.grid]
    if kernel.cooperative and (None in grid or math.prod(grid) > target.sm_count):  # all its blocks must fit at once
        return kernel
    return replace(kernel, min_blocks=1) if context.options.allows("spare_registers") else kernel
