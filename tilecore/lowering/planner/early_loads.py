"""Starts the loads of an iteration together, where no pipeline runs them ahead. Each is awaited only when it is read.

copy q; use q; copy v; use v          becomes          copy q; copy v; use q; use v

This costs no shared memory, since a tile that a loop uses is live throughout that loop.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ... import ir
from ..analysis.streams import changing_buffers, is_unsynchronised
from ..context import Context, queue_engines
from ..ordering.waits import interfere


def _is_load(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Copy) and (stmt.src.buffer.scope, stmt.dst.buffer.scope) == ("global", "shared")


def _may_pass(load: ir.Stmt, stmt: ir.Stmt) -> bool:
    if _is_load(stmt) or isinstance(stmt, ir.Declare | ir.Assume) or not is_unsynchronised([stmt]):
        return False
    names = ir.vars_used([load]).union(*(each.dynamic_sizes for each in ir.buffers_in([load])))
    return names.isdisjoint(ir.defined_by(stmt)) and not interfere(ir.accesses([stmt]), ir.accesses([load]))


def start_loads_early(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if not queue_engines(context) or not all(map(context.options.allows, ("schedules", "early_loads"))):
        return kernel
    changing = {each for each in changing_buffers(kernel) if each.scope == "global"}

    def reordered(body: ir.Body, is_in_loop: bool) -> list[ir.Stmt]:
        result: list[ir.Stmt] = []
        for stmt in body:
            at = len(result)
            if is_in_loop and _is_load(stmt) and is_unsynchronised([stmt]) and not changing & ir.roots_read([stmt]):
                while at and _may_pass(stmt, result[at - 1]):
                    at -= 1
            if ir.contains(result[at:], ir.Parallel, ir.Gemm, ir.Reduce):
                context.note("schedule", "this load starts early, before work that does not need it", stmt.location)
            repeats = is_in_loop or isinstance(stmt, ir.For | ir.While)
            result.insert(at, ir.map_bodies(stmt, partial(reordered, is_in_loop=repeats)))
        return result

    return replace(kernel, body=tuple(reordered(kernel.body, False)))
