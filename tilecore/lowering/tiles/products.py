"""Chooses a strategy for each matrix product, and copies operands into the forms that it needs."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from ... import ir
from ...errors import InternalError, located
from ...layout.sites import position_vars
from ...strategy import Operand, ProductOffer, ProductStrategy, reasons_in
from ..analysis.copies import Copies, available_copies, without_dead_copies
from ..build import completed, rewrite_knowing, tile_copy
from ..context import Context, from_plugins
from .fma import FmaProduct
from .normalize import new_fragment
from .sparsity import expanded_first, with_metadata_held


def choose_products(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    strategies: list[ProductStrategy] = [FmaProduct()]
    if context.options.allows("tensor_cores"):
        strategies += [
            each for each in from_plugins(context, "tilecore_product_strategies") if context.options.allows(each.name)
        ]

    copies = available_copies(kernel) if context.options.automatic_barriers else {}

    def change(stmt: ir.Stmt) -> Iterable[ir.Stmt] | None:
        if not isinstance(stmt, ir.Gemm) or stmt.offer:
            return None
        # Plugins' strategies assume that a team's first threads are one warp, so an unaligned team gets only FMA.
        usable = strategies if context.team.is_aligned(context.target.warp_size) else strategies[:1]
        return _choose(stmt, usable, context, {} if stmt.strategy else copies.get(stmt, {}))

    context.known = context.facts()
    body = rewrite_knowing(kernel.body, context.known, change)
    return replace(kernel, body=without_dead_copies(body, copies))


def _choose(gemm: ir.Gemm, strategies: list[ProductStrategy], context: Context, copies: Copies) -> list[ir.Stmt]:
    asked = [each for each in strategies if not gemm.scales or getattr(each, "applies_scales", False)]
    if gemm.metadata:
        is_allowed = context.options.allows("sparse_products")
        asked = [each for each in asked if is_allowed and getattr(each, "applies_sparsity", False)]
    answers = {strategy.name: strategy.offer(gemm, context) for strategy in asked}
    offers = {name: answer for name, answer in answers.items() if isinstance(answer, ProductOffer)}
    declined = reasons_in(answers)
    if not offers and gemm.metadata:
        context.note("product", f"{gemm.a.buffer.name} is expanded to a dense tile first{declined}", gemm.location)
        expansion, plain = expanded_first(gemm, context)
        return [expansion, *_choose(plain, strategies, context, {})]
    if not offers:
        context.note("product", f"the operands are scaled into bfloat16 tiles first{declined}", gemm.location)
        *scaling, plain = _scaled_first(gemm, context)
        return [*scaling, *_choose(plain, strategies, context, {})]
    forms = dict.fromkeys(offers, gemm)
    for strategy in (each for each in asked if each.name in offers):
        form = _propagated(gemm, offers[strategy.name], copies, context)
        if form is not gemm and isinstance(again := strategy.offer(form, context), ProductOffer):
            forms[strategy.name], offers[strategy.name] = form, again
    cycles = {name: offer.cycles + _staging_cycles(forms[name], offer, context) for name, offer in offers.items()}
    name = min(offers, key=lambda name: (name != gemm.strategy, cycles[name], name))
    for held, tile in (gemm.a, forms[name].a), (gemm.b, forms[name].b):
        if tile is not held:
            text = f"{held.buffer.name} is read from {tile.buffer.name}, which holds the same values"
            context.note("product", text, gemm.location)
    gemm, offer = forms[name], offers[name]
    layouts = (offer.a.layout, offer.b.layout, offer.c.layout, offer.metadata)
    if (threads := max((layout.threads for layout in layouts if layout), default=0)) > context.threads:
        problem = f"the strategy {name} offers a layout for {threads} threads, and the product has {context.threads}"
        raise InternalError(located(problem, gemm.location))
    remark = f" ({offer.remark})" if offer.remark else ""
    context.note("product", f"{'x'.join(map(str, gemm.mnk))} by {name}{remark}{declined}", gemm.location)

    before: list[ir.Stmt] = []
    if offer.metadata:
        load, gemm = with_metadata_held(gemm, offer.metadata, context)
        before.append(load)
    c, _ = _staged(gemm, gemm.c, False, offer.c, [] if ir.value_of(gemm.clear) else before, context)
    needs = [
        replace(need, fresh=True) if r.buffer.root is c.buffer else need
        for r, need in ((gemm.a, offer.a), (gemm.b, offer.b))
    ]
    a, transpose_a = _staged(gemm, gemm.a, gemm.transpose_a, needs[0], before, context)
    b, transpose_b = _staged(gemm, gemm.b, gemm.transpose_b, needs[1], before, context)
    product = replace(gemm, a=a, b=b, c=c, transpose_a=transpose_a, transpose_b=transpose_b, offer=offer)
    after = [] if c is gemm.c else [tile_copy(c, gemm.c, gemm)]
    if gemm.strategy and (before or after or name != gemm.strategy):
        why = f"{gemm.strategy} does not take it" if name != gemm.strategy else "an operand had to be copied"
        context.note("product", f"it is complete at once, since {why}", gemm.location)
        product, after = replace(product, strategy="", token=None), [*after, *completed(gemm)]
        before[:0] = completed(gemm) if gemm.token else ()  # an earlier product may still be adding to C
    return [*before, product, *after]


def _propagated(gemm: ir.Gemm, offer: ProductOffer, copies: Copies, context: Context) -> ir.Gemm:
    """The product on the tiles that equal its fragments, where the offer takes them from shared memory."""

    def source(held: ir.Region, need: Operand) -> ir.Region:
        tile = copies.get(held.buffer) if need.layout is None else None
        return tile if tile and tile.shape == held.shape and context.options.allows("copy_propagation") else held

    a, b = source(gemm.a, offer.a), source(gemm.b, offer.b)
    return gemm if a is gemm.a and b is gemm.b else replace(gemm, a=a, b=b)


def _scaled_first(gemm: ir.Gemm, context: Context) -> tuple[ir.Stmt, ir.Stmt, ir.Gemm]:
    """Applies the block scales first, into bfloat16 tiles, whose 8 significant bits hold a scaled 8- or 4-bit float."""

    def scaled(region: ir.Region, scales: ir.Region) -> tuple[ir.Region, ir.Stmt]:
        tile = context.new_scratch(f"{region.buffer.name}_scaled", region.shape, "bfloat16", gemm.location)
        row, k = position = position_vars(2)
        scale = ir.load(scales.buffer, scales.at([row, k // (region.shape[1] // scales.shape[1])]))
        if scales.buffer.dtype == "uint8":  # E8M0: float32's exponent field, but 0 and 255 need a fraction bit
            field = ir.cast(scale, "int32")
            bits = field * (1 << 23) + ir.cast(ir.make("eq", field % 255, 0), "int32") * (1 << 22)
            scale = ir.call("reinterpret", "float32", bits)
        else:
            scale = ir.call("abs", "float32", ir.cast(scale, "float32"))
        value = ir.make("mul", ir.cast(ir.load(region.buffer, region.at(position)), "float32"), scale)
        body = (ir.Store(tile, position, ir.cast(value, tile.dtype), location=gemm.location),)
        loop = ir.Parallel(position, region.shape, body, label=f"scale {region.buffer.name}", location=gemm.location)
        return ir.Region.whole(tile), loop

    (a, first), (b, second) = map(scaled, (gemm.a, gemm.b), gemm.scales)
    return first, second, replace(gemm, a=a, b=b, scales=())


def _has_form(region: ir.Region, transposed: bool, need: Operand, context: Context) -> bool:
    buffer = region.buffer
    if need.fresh or need.dtype not in (None, buffer.dtype) or need.transposed not in (None, transposed):
        return False
    if need.layout is None:
        return buffer.scope == "shared"
    is_whole = buffer.scope == "fragment" and buffer.base is None and region.shape == buffer.shape
    return is_whole and context.layouts.get(buffer, need.layout) == need.layout


def _staging_cycles(gemm: ir.Gemm, offer: ProductOffer, context: Context) -> float:
    operands = (gemm.a, gemm.transpose_a, offer.a), (gemm.b, gemm.transpose_b, offer.b), (gemm.c, False, offer.c)
    staged = (region for region, transposed, need in operands if not _has_form(region, transposed, need, context))
    return sum(60 + math.prod(region.shape) / 16 for region in staged)


def _staged(
    gemm: ir.Gemm, region: ir.Region, transposed: bool, need: Operand, copies: list[ir.Stmt], context: Context
) -> tuple[ir.Region, bool]:
    """The operand in the form that `need` asks for, and its transpose flag. Appends any staging copy to `copies`."""
    if not _has_form(region, transposed, need, context):
        source, flips = region, need.transposed not in (None, transposed)
        name, dtype = f"{source.buffer.name}_staged", need.dtype or source.buffer.dtype
        shape = source.shape[::-1] if flips else source.shape
        if need.layout is None:
            region = ir.Region.whole(context.new_scratch(name, shape, dtype, gemm.location))
            context.note(
                "conversion", f"{source.buffer.name} is copied to shared memory for the product", gemm.location
            )
        else:
            region = new_fragment(name, shape, dtype, gemm)
        copies.append(_transposing_copy(source, region, gemm) if flips else tile_copy(source, region, gemm))
        transposed ^= flips
    if need.layout is not None:
        context.layouts[region.buffer] = need.layout
    return region, transposed


def _transposing_copy(src: ir.Region, dst: ir.Region, like: ir.Stmt) -> ir.Parallel:
    position = position_vars(2)
    value = ir.cast(ir.load(src.buffer, src.at(position[::-1])), dst.buffer.dtype)
    body = (ir.Store(dst.buffer, dst.at(position), value, location=like.location),)
    return ir.Parallel(position, dst.shape, body, label=f"transpose {src.buffer.name}", location=like.location)
