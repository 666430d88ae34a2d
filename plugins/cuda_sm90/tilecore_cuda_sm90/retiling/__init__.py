"""Chooses the tiles of a plain GEMM whose result does not depend on those that the program chose.

| File | Job |
|---|---|
| product | Proves that a kernel computes each element of its outputs in the same way, whichever tile holds it |
| cost | Lists the tilings that fit, and estimates each one's time |
| open_sizes | Chooses a few of them where several sizes are dynamic, and lets each call pick one |
| rewrite | Writes the kernel again with another tiling |
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import Literal

from tilecore import ir
from tilecore.plugin import Context, Decline, MemoryPressure, Variant

from . import cost, open_sizes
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
            served = product if limit is None else (product.with_count if product.count else product.up_to)(limit)
            return with_tiling(served, tiling, context, room)
        if product.gemm.metadata:
            return with_clipped_loads(kernel, product)
        if product.is_open or product.dynamic or product.count:
            variants = _open_variants if product.is_open else _variants if product.dynamic else _variant_for_many
            context.variants += variants(product, context)
            return with_clipped_loads(kernel, product)
        if (tiling := cost.choose(product, context)) is None:
            return with_clipped_loads(kernel, product)
        _explain(product, tiling, "", context)
        return with_tiling(product, tiling, context)


def _room(product: Product, tilings: Iterable[tuple[cost.Tiling, int]]) -> ir.Buffer:
    """For tilings with their most CTAs. Every workspace costs each call host time, so those that split K share one."""
    sums, acc = [ctas * t.rows * t.columns for t, ctas in tilings if t.parts > 1], product.gemm.c.buffer
    return ir.Buffer(f"{acc.name}_room", (max(sums, default=0),), acc.dtype, "global")


def _open_variants(product: Product, context: Context) -> Iterator[Variant]:
    chosen = open_sizes.choose(product, context)
    room = _room(product, ((tiling, context.target.sm_count) for tiling in chosen))
    for n, (tiling, condition) in enumerate(zip(chosen, open_sizes.conditions(product, chosen, context), strict=True)):
        _explain(product, tiling, "where a call's sizes favour it, ", context)
        yield Variant(f"way{n + 1}_by_{tiling.rows}x{tiling.columns}", condition, (None, tiling, room))


def _variants(product: Product, context: Context) -> Iterator[Variant]:
    ((axis, size),) = product.dynamic.items()
    name, below, chosen = ir.name_of(size), 0, cost.choose_by_size(product, context)
    room = _room(product, ((t, t.tiles(product.up_to(limit)) * t.parts) for limit, t in chosen.items()))
    for limit, tiling in chosen.items():
        _explain(product, tiling, f"where {name} is {below + 1} to {limit}, ", context)
        yield Variant(f"up_to_{limit}", ir.all_of([size > below, size <= limit]), (limit, tiling, room))
        below = limit
    for tiling, ranges in cost.choose_by_waves(product, axis, below, context).items():
        spans = ", ".join(f"{low + 1} to {high}" for low, high in ranges)
        _explain(product, tiling, f"where {name} is {spans}, ", context)
        condition = reduce(partial(ir.make, "or"), (ir.all_of([size > low, size <= high]) for low, high in ranges))
        yield Variant(f"by_{tiling.rows}x{tiling.columns}", condition, (MOST_DYNAMIC, tiling, room))


def _variant_for_many(product: Product, context: Context) -> Iterator[Variant]:
    assert product.count
    block, count = product.count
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
