"""Chooses the tiles of a plain GEMM whose result does not depend on those that the program chose.

| File | Job |
|---|---|
| product | Proves that a kernel computes each element of its outputs in the same way, whichever tile holds it |
| cost | Lists the tilings that fit, and estimates each one's time |
| rewrite | Writes the kernel again with another tiling |
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce
from typing import Literal

from tilecore import ir
from tilecore.plugin import Context, Decline, MemoryPressure, Variant

from . import cost
from .product import MOST_DYNAMIC, Product, find_product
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
        if context.variant:
            limit, tiling, room = context.variant.choice
            return with_tiling((product.with_count if product.count else product.up_to)(limit), tiling, context, room)
        if product.dynamic and not product.gemm.metadata:
            context.variants += _variants(product, *product.dynamic, context)
        if product.count and not product.gemm.metadata:
            context.variants += _variant_for_many(product, *product.count, context)
        keeps_tiles = product.dynamic or product.count or product.gemm.metadata
        if keeps_tiles or (tiling := cost.choose(product, context)) is None:
            return with_clipped_loads(kernel, product)
        _explain(product, tiling, "", context)
        return with_tiling(product, tiling, context)


def _variants(product: Product, axis: int, size: ir.Var, context: Context) -> Iterator[Variant]:
    name, below, acc = ir.name_of(size), 0, product.gemm.c.buffer
    chosen = cost.choose_by_size(product, context)
    # Every workspace costs each call host time, so those that split K share one.
    sums = [t.tiles(product.up_to(limit)) * t.parts * t.rows * t.columns for limit, t in chosen.items() if t.parts > 1]
    room = ir.Buffer(f"{acc.name}_room", (max(sums, default=0),), acc.dtype, "global")
    for limit, tiling in chosen.items():
        _explain(product, tiling, f"where {name} is {below + 1} to {limit}, ", context)
        yield Variant(f"up_to_{limit}", ir.all_of([size > below, size <= limit]), (limit, tiling, room))
        below = limit
    for tiling, ranges in cost.choose_by_waves(product, axis, below, context).items():
        spans = ", ".join(f"{low + 1} to {high}" for low, high in ranges)
        _explain(product, tiling, f"where {name} is {spans}, ", context)
        condition = reduce(partial(ir.make, "or"), (ir.all_of([size > low, size <= high]) for low, high in ranges))
        yield Variant(f"by_{tiling.rows}x{tiling.columns}", condition, (MOST_DYNAMIC, tiling, room))


def _variant_for_many(product: Product, block: ir.Var, count: ir.Expr, context: Context) -> Iterator[Variant]:
    if chosen := cost.choose_by_count(product, context):
        tiling, least, most = chosen
        _explain(product, tiling, f"where {ir.name_of(block)} has {least} to {most} values, ", context)
        yield Variant(f"from_{least}", ir.all_of([count >= least, count <= most]), (most, tiling, None))


def _explain(product: Product, tiling: cost.Tiling, where: str, context: Context) -> None:
    text = f"the tiles are {tiling.rows}x{tiling.columns}x{tiling.depth} on {tiling.threads} threads"
    text += ", multiplied with A and B exchanged" * tiling.is_swapped
    why = "which suits these sizes better" if context.options.tiling is None else "as tilecore.tiling asks"
    context.note("schedule", f"retile: {where}{text}, {why}", product.kernel.location)
    if tiling.parts > 1:
        text = f"split_k: {where}{tiling.parts} CTAs share each sum, so its order depends on the sizes"
        context.note("schedule", text, product.loop.location)
