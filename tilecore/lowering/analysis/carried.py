"""Finds the tiles and variables through which one run of a body may pass values to the next."""

from __future__ import annotations

from ... import ir
from .boxes import is_own_element
from .pages import as_gathers


def _overwritten(stmt: ir.Stmt) -> ir.Buffer | None:
    """The on-chip buffer that `stmt` declares, or overwrites completely without reading it; or None."""
    tile = None
    if isinstance(stmt, ir.Declare):
        return stmt.buffer
    if isinstance(stmt, ir.Copy | ir.Reduce) and stmt.dst.is_whole:
        tile = stmt.dst.buffer
    elif isinstance(stmt, ir.Gemm) and stmt.c.is_whole:
        tile = stmt.c.buffer
    elif isinstance(stmt, ir.Parallel) and isinstance(last := stmt.body[-1] if stmt.body else None, ir.Store):
        if is_own_element(last.buffer, last.indices, stmt) and last.buffer.scope != "local":
            tile = last.buffer
    return tile.root if tile and tile.scope != "global" and tile.root not in ir.roots_read([stmt]) else None


def carried_buffer(body: ir.Body, fresh: frozenset[ir.Buffer]) -> ir.Buffer | None:
    """An on-chip buffer that the body may use before overwriting it, or None. `fresh` ones are already overwritten."""
    for stmt in body:
        pages = as_gathers(stmt) if isinstance(stmt, ir.For) else None
        fresh |= {tile for each in (stmt, *(pages or ())) if (tile := _overwritten(each))}
        if isinstance(stmt, ir.For) and (ir.value_of(stmt.extent) or 0) > 0:
            # Look at iteration 0 alone, in which `clear_accum=k == 0` overwrites the accumulator.
            at_start = ir.map_exprs(ir.substitute_in(stmt.body, {stmt.var: 0}), ir.Facts().simplify)
            if tile := carried_buffer(at_start, fresh):
                return tile
            fresh |= {tile for each in at_start if (tile := _overwritten(each))}
        roots = [access.buffer.root for access in ir.own_accesses(stmt)]
        found = [root for root in roots if root.scope != "global" and root not in fresh]
        if tile := next(filter(None, (*found, *(carried_buffer(inner, fresh) for inner in ir.bodies_of(stmt)))), None):
            return tile
    return None
