"""Finds the tiles and variables through which one run of a body may pass values to the next."""

from __future__ import annotations

from collections.abc import Container
from itertools import takewhile

from ... import ir
from .boxes import stores_all
from .divergence import escapes
from .pages import as_gathers


def _overwritten(stmt: ir.Stmt) -> set[ir.Buffer]:
    """The on-chip buffers that `stmt` declares, or overwrites completely without reading them."""
    if isinstance(stmt, ir.Declare):
        return {stmt.buffer}
    tiles = []
    if isinstance(stmt, ir.Copy | ir.Reduce | ir.Gemm):
        tiles = [each.region.buffer for each in ir.own_accesses(stmt) if each.region and each.region.is_whole]
    elif isinstance(stmt, ir.Parallel):
        tiles = [each for each in ir.buffers_in([stmt]) if each.scope != "local" and stores_all(stmt, each)]
    return {each.root for each in tiles if each.scope != "global"} - ir.roots_read([stmt])


def _surely_overwritten(body: ir.Body) -> set[ir.Buffer]:
    found: set[ir.Buffer] = set()
    for stmt in takewhile(lambda each: not escapes(each), body):
        found |= _overwritten(stmt)
        if isinstance(stmt, ir.If | ir.Fork | ir.Role):
            found |= set.intersection(*map(_surely_overwritten, ir.bodies_of(stmt)))
    return found


def _decided(stmt: ir.Stmt) -> ir.Body | None:
    if isinstance(stmt, ir.If) and (holds := ir.value_of(stmt.condition)) is not None:
        return ir.rewrite(stmt.then if holds else stmt.otherwise, _decided)
    return None


def carries_any(body: ir.Body, buffers: Container[ir.Buffer]) -> bool:
    """Whether the body may use one of these root buffers before overwriting it."""
    others = frozenset(each.root for each in ir.buffers_in(body) if each.root not in buffers)
    return carried_buffer(body, others) is not None


def carried_buffer(body: ir.Body, fresh: frozenset[ir.Buffer]) -> ir.Buffer | None:
    """An on-chip buffer that the body may use before overwriting it, or None. `fresh` ones are already overwritten."""
    for stmt in body:
        pages = as_gathers(stmt) if isinstance(stmt, ir.For) else None
        fresh = fresh.union(*map(_overwritten, (stmt, *(pages or ()))))
        if isinstance(stmt, ir.For) and (ir.value_of(stmt.extent) or 0) > 0:
            # Look at iteration 0 alone, in which `clear_accum=k == 0` overwrites the accumulator.
            at_start = ir.map_exprs(ir.substitute_in(stmt.body, {stmt.var: 0}), ir.Facts().simplify)
            if tile := carried_buffer(at_start := ir.rewrite(at_start, _decided), fresh):
                return tile
            fresh |= _surely_overwritten(at_start)
        roots = [access.buffer.root for access in ir.own_accesses(stmt)]
        found = [root for root in roots if root.scope != "global" and root not in fresh]
        inside = (carried_buffer(inner, fresh) for inner in ir.bodies_of(stmt))
        if tile := next(filter(None, (*found, *inside)), None):
            return tile
        fresh |= _surely_overwritten((stmt,))
    return None
