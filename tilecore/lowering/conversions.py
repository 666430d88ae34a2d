"""Infers layouts, and sends through shared memory each access that registers cannot serve."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .. import ir
from ..layout.access import IndexFunction
from ..layout.fragment import Layout
from ..layout.infer import Inference
from ..layout.sites import SerialLoops, Use, replication_is_safe, rewrite_units, teams_of_units, units, uses_in
from .context import Context, MemoryPressure
from .redirect import Place, redirect


def infer_layouts(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    teams, everything = teams_of_units(kernel.body, context.team), dict(units(kernel.body, {}))
    loops: dict[ir.Parallel, Layout] = {}
    for team in dict.fromkeys(teams.values()):
        own = {stmt: serial for stmt, serial in everything.items() if teams[stmt] == team}
        inference = Inference(own, team, kernel.thread_var, context.layouts, context.target)
        context.layouts, loops = inference.fragments, loops | inference.loops

    def convert(stmt: ir.Stmt, serial: SerialLoops) -> Sequence[ir.Stmt]:
        if isinstance(stmt, ir.Copy | ir.Gemm | ir.Reduce):
            return [stmt]
        team = teams[stmt]
        rank = team.rank(kernel.thread_var)
        if isinstance(stmt, ir.Parallel):
            if stmt not in loops:
                return [stmt]
            layout, uses = loops[stmt], list(uses_in(stmt.body, stmt.vars, rank, serial))
            stmt = replace(stmt, layout=layout)
        else:
            layout, uses = Layout.replicated((), team.size), list(uses_in([stmt], (), rank, serial))
        unserved = [use for use in uses if not use.is_served(layout, context.layouts[use.fragment])]
        return _through_memory(stmt, uses, unserved, context) if unserved else [stmt]

    earlier = set(context.scratch)
    body = rewrite_units(kernel.body, {}, convert)
    return replace(
        kernel, body=_hoisted(body, context.scratch - earlier, context) if context.scratch != earlier else body
    )


def _hoisted(body: ir.Body, copies: set[ir.Buffer], context: Context) -> ir.Body:
    """A fragment that a loop only reads is copied out once, before the loop."""
    result: list[ir.Stmt] = []
    for stmt in body:
        stmt = ir.map_bodies(stmt, lambda inner: _hoisted(inner, copies, context))
        if isinstance(stmt, ir.For | ir.While) and context.memory_pressure < MemoryPressure.SHORT_LIVES:
            written = ir.roots_written(stmt.body)
            outward = (each for each in stmt.body if isinstance(each, ir.Copy) and each.dst.buffer in copies)
            steady = [copy for copy in outward if copy.src.buffer.root not in written]
            context.scratch -= {copy.dst.buffer for copy in steady}  # they now last from one iteration to the next
            result += steady
            stmt = replace(stmt, body=tuple(each for each in stmt.body if each not in steady)) if steady else stmt
        result.append(stmt)
    return tuple(result)


def _through_memory(stmt: ir.Stmt, uses: list[Use], unserved: list[Use], context: Context) -> list[ir.Stmt]:
    """Copy fragments out, run the statement on the copies, and copy back those that it writes."""
    written = {use.fragment for use in uses if use.writes}
    fragments = dict.fromkeys(use.fragment for use in unserved)
    # A fragment that is written has one home at a time. One that is only read is still in registers as well.
    moved = [use for use in uses if use in unserved or (use.fragment in fragments and use.fragment in written)]
    places = {(use.fragment, *map(ir.key_of, use.indices)) for use in moved}
    copies = {f: context.new_scratch(f"{f.name}_shared", f.static_shape, f.dtype, stmt.location) for f in fragments}

    def new_place(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Place | None:
        holds_loads = any(map(ir.loads_in, indices))  # which may have been redirected already, changing the key
        is_moved = buffer in copies and (holds_loads or (buffer, *map(ir.key_of, indices)) in places)
        return (copies[buffer], indices) if is_moved else None

    (new,) = redirect([stmt], new_place)
    if (
        isinstance(new, ir.Parallel)
        and new.layout.replicas > 1
        and written - copies.keys()
        and not replication_is_safe(new)
    ):
        # With no register left to write, only the first replica runs the loop.
        return _through_memory(stmt, uses, [*unserved, *(use for use in uses if use.writes)], context)

    before, after = [], []
    for fragment, copy in copies.items():
        context.note("conversion", f"{fragment.name} passes through shared memory to change its layout", stmt.location)
        held, stored = ir.Region.whole(fragment), ir.Region.whole(copy)
        if not _overwrites(stmt, fragment, context):
            before.append(ir.Copy(held, stored, location=stmt.location))
        if fragment in written:
            after.append(ir.Copy(stored, held, location=stmt.location))
    return [*before, new, *after]


def _overwrites(loop: ir.Stmt, fragment: ir.Buffer, context: Context) -> bool:
    """Whether a loop surely writes every element of a fragment, and reads none."""
    if not isinstance(loop, ir.Parallel) or loop.extents != fragment.shape or fragment in ir.roots_read([loop]):
        return False
    identity = IndexFunction.of(loop.vars, loop.vars, context.thread, {})
    stores = [stmt for stmt in loop.body if isinstance(stmt, ir.Store) and stmt.buffer is fragment]
    return any(IndexFunction.of(stmt.indices, loop.vars, context.thread, {}) == identity for stmt in stores)
