"""Chooses the tiles of a plain GEMM whose result does not depend on those that the program chose.

| File | Job |
|---|---|
| product | Proves that a kernel computes each element of its outputs in the same way, whichever tile holds it |
| cost | Lists the tilings that fit, and estimates each one's time |
| rewrite | Writes the kernel again with another tiling |
"""

from __future__ import annotations

from typing import Literal

from tilecore import ir
from tilecore.plugin import Context, Decline, MemoryPressure

from . import cost
from .product import find_product
from .rewrite import with_clipped_loads, with_tiling

_NEEDED = "tensor_cores", "wgmma", "tma", "copy_strategies", "warp_specialization", "persistent"


class Retile:
    name = "retile"
    stage: Literal["program"] = "program"
    rank = 50

    def apply(self, kernel: ir.Kernel, context: Context) -> ir.Kernel | Decline | None:
        options = context.options
        if context.memory_pressure > MemoryPressure.NONE or not options.disabled.isdisjoint(_NEEDED):
            return None
        if (product := find_product(kernel, context)) is None or isinstance(product, Decline):
            return product
        if product.gemm.metadata or (tiling := cost.choose(product, context)) is None:
            return with_clipped_loads(product)
        text = f"the tiles are {tiling.rows}x{tiling.columns}x{tiling.depth} on {tiling.threads} threads"
        text += ", multiplied with A and B exchanged" * tiling.is_swapped
        context.note("schedule", f"retile: {text}, which suits these sizes better", kernel.location)
        if tiling.parts > 1:
            text = f"split_k: {tiling.parts} CTAs share each sum, so its order depends on the sizes"
            context.note("schedule", text, product.loop.location)
        return with_tiling(product, tiling, context)
