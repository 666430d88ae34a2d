"""Writes a product's kernel again with another tiling.

Under split-K, each CTA of a cluster multiplies its part of K for the whole tile, and stores those sums in a workspace.
After a cluster barrier each adds up its own rows of the parts, in a fixed order, and runs the program's code on them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, reduce
from operator import add
from typing import Any

from tilecore import ir
from tilecore.plugin import Context, call, store, unflatten

from ..engine import USED_ROWS
from .cost import Tiling
from .product import Product


class _Mover:
    """Moves the code around the main loop to a tile of another shape, which starts at `origin` of the whole product."""

    def __init__(
        self, product: Product, shape: Sequence[int], origin: Sequence[Any], blocks: dict[ir.Var, Any]
    ) -> None:
        self._product, self._shape, self._origin, self._blocks = product, shape, origin, blocks
        self.tile = cache(self._resized)

    def _resized(self, tile: ir.Buffer) -> ir.Buffer:
        return replace(tile, shape=tuple(self._shape[axis] for axis in self._product.axes_of(tile)))

    def _region(self, region: ir.Region, axes: Sequence[int]) -> ir.Region:
        if region.buffer.scope != "global":
            return ir.Region.whole(self.tile(region.buffer))
        region = replace(region, origin=tuple(ir.substitute(index, self._blocks) for index in region.origin))
        origin = region.at([self._origin[axis] for axis in axes])
        return replace(region, origin=origin, shape=tuple(self._shape[axis] for axis in axes))

    def _loop(self, loop: ir.Parallel) -> ir.Parallel:
        own = {self._product.axes[var]: var for var in loop.vars}
        values = self._blocks | {var: self._origin[axis] + var for axis, var in own.items()}

        def indices(tile: ir.Buffer) -> tuple[ir.Expr, ...]:
            return tuple(own[axis] for axis in self._product.axes_of(tile))

        def on_load(buffer: ir.Buffer, _: Any) -> ir.Expr | None:
            return None if buffer.scope == "global" else ir.load(self.tile(buffer), indices(buffer))

        def on_store(stmt: ir.Stmt) -> ir.Body | None:
            if not isinstance(stmt, ir.Store) or stmt.buffer.scope == "global":
                return None
            return (replace(stmt, buffer=self.tile(stmt.buffer), indices=indices(stmt.buffer)),)

        body = ir.map_exprs(loop.body, lambda expr: ir.map_loads(ir.substitute(expr, values), on_load))
        return replace(loop, extents=tuple(self._shape[axis] for axis in own), body=ir.rewrite(body, on_store))

    def __call__(self, stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Copy):
            tile = next(side.buffer for side in (stmt.src, stmt.dst) if side.buffer.scope != "global")
            axes = self._product.axes_of(tile)
            return replace(stmt, src=self._region(stmt.src, axes), dst=self._region(stmt.dst, axes))
        return self._loop(stmt) if isinstance(stmt, ir.Parallel) else ir.substitute_in([stmt], self._blocks)[0]


def _clipped(load: ir.Copy, product: Product, axis: int) -> ir.Copy:
    """The load of A or B, with a hint that lets it leave out the rows past the end of the outputs."""
    side, used = product.sides[axis], product.extents[axis]
    start = ir.substitute(side.copy.src.origin[side.dimensions[0]], dict.fromkeys(product.blocks, 0))
    is_ragged = used % load.src.shape[0] != 0
    if axis in product.dynamic:
        used = product.dynamic[axis]
        is_ragged = ir.dtype_of(used) == "int32"
    is_ragged &= side.is_k_major and ir.value_of(ir.Facts().simplify(start)) == 0
    needs_zeros = axis == 0 and product.gemm.metadata  # past the end the metadata reads as 0, which is no valid pattern
    return replace(load, hints={USED_ROWS: used}) if is_ragged and not needs_zeros else load


def with_clipped_loads(kernel: ir.Kernel, product: Product) -> ir.Kernel | None:
    """The product's kernel with its own tiles, or None if no load can be clipped."""
    hints = {side.copy.dst.buffer: _clipped(side.copy, product, axis).hints for axis, side in enumerate(product.sides)}

    def clip(stmt: ir.Stmt) -> ir.Body | None:
        if isinstance(stmt, ir.Copy) and stmt.dst.buffer in hints:
            return (replace(stmt, hints=hints[stmt.dst.buffer]),)
        return None

    return replace(kernel, body=ir.rewrite(kernel.body, clip)) if any(hints.values()) else None


def _covering(size: ir.Expr, side: int) -> ir.Expr:
    return ir.cast((size + side - 1) // side, "int32")


def _main_loop(
    product: Product, tiling: Tiling, acc: ir.Buffer, origin: Sequence[Any], part: Any, blocks: dict[ir.Var, Any]
) -> ir.For:
    step, steps, loads = product.loop.var, tiling.steps(product), []
    if product.trips is not None:
        steps = _covering(product.trips * product.gemm.mnk[2], tiling.depth * tiling.parts)
    for axis, side in enumerate(product.sides):
        source, order, span = side.copy.src, 1 if side.is_k_major else -1, tiling.shape[axis]
        source = replace(source, origin=tuple(ir.substitute(index, blocks | {step: 0}) for index in source.origin))
        shape, start = (span, tiling.depth)[::order], (origin[axis], (part * steps + step) * tiling.depth)[::order]
        tile = ir.Region.whole(replace(side.copy.dst.buffer, shape=shape))
        copy = replace(side.copy, src=replace(source, origin=source.at(start), shape=shape), dst=tile)
        loads.append(_clipped(copy, product, axis))
    (a, first), (b, second) = [*zip(loads, product.sides, strict=True)][:: -1 if tiling.is_swapped else 1]
    gemm = replace(product.gemm, a=a.dst, b=b.dst, c=ir.Region.whole(acc), policy="square")
    gemm = replace(gemm, transpose_a=not first.is_k_major, transpose_b=second.is_k_major)
    return replace(product.loop, extent=ir.as_expr(steps), stages=tiling.stages, body=(*loads, gemm))


def with_tiling(product: Product, tiling: Tiling, context: Context, room: ir.Buffer | None = None) -> ir.Kernel:
    """The parts of split-K go to a workspace of their own, or to the start of `room`.

    With one dynamic size, a grid of one wave has the tiles of the greatest size, so the planner knows their count.
    """
    kernel, parts, location = product.kernel, tiling.parts, product.loop.location
    x, y, z = ir.var("col"), ir.var("row"), ir.var("batch")
    counts, batch = [*map(ir.const, tiling.counts(product))], dict(product.batch)
    ctas = context.target.sm_count if product.is_open else tiling.tiles(product) * parts  # at most, if K is split
    if product.is_open or tiling.tiles(product) > context.target.sm_count:
        for axis, size in product.dynamic.items():
            counts[axis] = _covering(size, tiling.shape[axis])
    down, across = counts
    if product.count:
        block, count = product.count
        batch[block] = ir.make("min", count, batch[block])
    blocks = dict.fromkeys(product.blocks, 0) | dict(zip(batch, unflatten(z, list(batch.values())), strict=True))
    col, part = (x // parts, x % parts) if parts > 1 else (x, 0)
    origin, share = (y * tiling.rows, col * tiling.columns), tiling.rows // parts
    move = _Mover(product, (share, tiling.columns), (origin[0] + part * share, origin[1]), blocks)
    before, after = [*map(move, product.before)], [*map(move, product.after)]

    acc, order = move.tile(product.gemm.c.buffer), -1 if tiling.is_swapped else 1
    sums = replace(acc, name=f"{acc.name}_sums", shape=tiling.shape[::order]) if order < 0 or parts > 1 else acc
    loop, adds = _main_loop(product, tiling, sums, origin, part, blocks), ir.value_of(product.gemm.clear) == 0

    def each(shape: Sequence[Any], label: str, stmt: Callable[[tuple[ir.Var, ...]], ir.Stmt]) -> ir.Parallel:
        at = ir.var("i"), ir.var("j")
        return ir.Parallel(at, tuple(shape), (stmt(at),), label=label, location=location)

    if parts > 1:
        kept = ir.Buffer(f"{acc.name}_parts", (ctas, *tiling.shape), acc.dtype, "global", base=room)
        context.workspaces.append(kept.root)
        first = (z * down + y) * (across * parts) + col * parts

        def total(at: tuple[ir.Var, ...]) -> ir.Stmt:
            terms = [ir.load(kept, [first + n, part * share + at[0], at[1]]) for n in range(parts)]
            return store(acc, at, reduce(add, [ir.load(acc, at)] * adds + terms))

        names = [stmt for stmt in before if isinstance(stmt, ir.Let)]
        body = [
            *names,
            each(sums.shape, f"fill {sums.name}", lambda at: store(sums, at, ir.const(0, acc.dtype))),
            loop,
            each(tiling.shape, "store a part", lambda at: store(kept, [first + part, *at], ir.load(sums, at[::order]))),
            call("cluster_arrive", constants=[False]),
            *(stmt for stmt in before if stmt not in names),
            call("cluster_wait"),
            each(acc.shape, "add the parts", total),
        ]
    elif tiling.is_swapped:  # both fragments get the same registers, so that no value moves
        start = each(acc.shape, "transpose", lambda at: store(sums, at[::-1], ir.load(acc, at)))
        end = each(acc.shape, "transpose back", lambda at: store(acc, at, ir.load(sums, at[::-1])))
        body = [*before, *[start] * adds, loop, end]
    else:
        body = [*before, loop]
    body += after
    if product.guard:
        at = product.before.index(product.guard)
        body[at + 1 :] = [ir.If(product.guard.var, tuple(body[at + 1 :]), location=product.guard.location)]
    extents = across * parts, down, ir.as_expr(math.prod(batch.values()))
    # The planner orders and pairs tiles in x and y, so pinned rows that are not divided keep their place in y.
    second, third = (2, 1) if product.pinned == 0 and ir.value_of(down) == 1 else (1, 2)
    return replace(
        kernel,
        grid=(extents[0], extents[second], extents[third]),
        block_vars=(x, (x, y, z)[second], (x, y, z)[third]),
        threads=tiling.threads,
        body=tuple(body),
        layouts={},
        panel=None,
        cluster=(parts, 1, 1),
    )
