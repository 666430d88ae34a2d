"""Turns a serial loop that fills a tile page by page into one gather, which can run ahead like any whole copy.

for p in T.serial(8):                                          row r of the tile starts at
    T.copy(cache[table[p], :, :], tile[16 * p : 16 * p + 16, :])      cache[table[r // 16], r % 16, 0]
"""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from .boxes import is_same

_MOST_NAMES = 8


def _gather(copy: ir.Copy, page: ir.Var, pages: int) -> ir.Copy | None:
    src, tile = copy.src, copy.dst.buffer
    if (src.buffer.scope, tile.scope, len(src.shape), len(tile.shape)) != ("global", "shared", 2, 2):
        return None
    if copy.strategy or copy.var is not None or src.buffer.dtype != tile.dtype or src.axes[1] != len(src.origin) - 1:
        return None
    height, width = src.shape
    if tile.shape != (pages * height, width) or not is_same(copy.dst.origin[0], page * height):
        return None
    row = ir.var("row")
    start = [ir.substitute(index, {page: row // height}) for index in src.origin]
    start[src.axes[0]] += ir.cast(row % height, ir.dtype_of(start[src.axes[0]]))
    rows = replace(src, origin=tuple(start), shape=tile.static_shape)
    return replace(copy, src=rows, dst=ir.Region.whole(tile), var=row)


def as_gathers(loop: ir.For) -> list[ir.Copy] | None:
    """One gather for each copy in the loop, or None unless the loop has only such page copies and Lets."""
    pages, names, copies = ir.value_of(loop.extent), dict[ir.Var, ir.Expr](), []
    if not pages or pages < 0 or loop.stages or ir.dtype_of(loop.var) != "int32":
        return None
    for stmt in loop.body:
        stmt = ir.map_operands(stmt, lambda expr: ir.substitute(expr, names))
        if isinstance(stmt, ir.Let) and len(names) < _MOST_NAMES:
            names[stmt.var] = stmt.value
        elif isinstance(stmt, ir.Copy) and (gather := _gather(stmt, loop.var, pages)):
            copies.append(gather)
        else:
            return None
    tiles, read = {copy.dst.buffer.root for copy in copies}, ir.roots_read(loop.body)
    is_apart = len(tiles) == len(copies) and tiles.isdisjoint(read)
    return copies if copies and is_apart and all(root.scope in ("global", "shared") for root in read) else None
