"""Checks the operands of what is shared out among a team: any member may do a part, so all must give the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ... import ir
from ...errors import ProgramError
from ...layout.fit import from_thread_map
from ..analysis.divergence import Divergence
from ..build import LoopKind, counters_of
from ..context import Context
from .teams import values_in


def _is_tile_atomic(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Parallel) and stmt.label.startswith("atomic ")


def _operands(loop: ir.Parallel, atomic: ir.Atomic, is_single: bool) -> list[ir.Expr]:
    """The values from outside the loop that decide the atomic's operand and, for a single element, its address."""
    if not is_single and loop.label != f"atomic {atomic.op} to {atomic.buffer.name}":
        return []
    exprs = [expr for stmt in ir.walk([loop]) for expr in ir.exprs_of(stmt)] if is_single else [atomic.value]
    private = [load for expr in exprs for load in ir.loads_in(expr) if ir.buffer_of(load).scope == "local"]
    return [*(ir.free_vars_of_all(exprs) - ir.vars_defined([loop])), *private]


def _surely_differs(index: ir.Expr, thread: ir.Var, team: ir.Team) -> bool:
    """Whether two members give the index different values, with every other variable set to 1."""
    return ir.is_index_arithmetic(index) and len(np.unique(values_in(team, index, thread)[1])) > 1


def _places(stmt: ir.Stmt) -> Iterator[tuple[str, ir.Expr]]:
    """What decides the boxes of a tile operation, each with the name of a buffer."""
    if isinstance(stmt, ir.Reduce) or (isinstance(stmt, ir.Copy) and not stmt.strategy):
        yield from ((side.buffer.name, index) for side in (stmt.src, stmt.dst) for index in side.origin)
    elif isinstance(stmt, ir.Parallel) and stmt.label and not stmt.label.startswith("print"):
        for access in (each for each in ir.accesses([stmt]) if each.buffer.scope != "local"):
            yield from ((access.buffer.name, ir.as_expr(each)) for each in (*(access.indices or ()), *stmt.extents))


def _with_own_boxes(stmt: ir.Stmt, name: str) -> ir.Body:
    """An operation whose box in the buffer `name` depends on the thread. Only a fill is right if each does its own."""
    if not (isinstance(stmt, ir.Parallel) and stmt.label.startswith("fill")):
        operation = "T.copy" if isinstance(stmt, ir.Copy) else "this operation"
        raise ProgramError(
            f"{operation} is shared out among the threads, but its place in {name} depends on the thread; "
            "for each thread to do its own part, use a serial or vectorized loop",
            stmt.location,
        )
    body = stmt.body
    for variable, extent in reversed(counters_of(stmt)):
        kind: LoopKind = "vectorized" if body is stmt.body and isinstance(extent, int) else "serial"
        body = (ir.For(variable, ir.as_expr(extent), body, kind, location=stmt.location),)
    return body


def _check_loop_layout(loop: ir.Parallel, mapping: ir.ThreadMap, team: ir.Team, varies: Callable[..., bool]) -> None:
    """A `loop_layout` that cannot be followed is dropped, which is right only if any thread would do the same."""
    shape = tuple(ir.value_of(extent) for extent in loop.extents)
    if None not in shape and (layout := from_thread_map(mapping, shape)) and layout.threads <= team.size:
        return
    outer = {each for each in ir.roots_read(loop.body) - ir.roots_written(loop.body) if each.scope == "local"}
    private = [ir.load(root, [0] * len(root.shape)) for root in outer]
    exchanges = any(call.name.startswith(("shuffle", "ballot", "match_any")) for call in ir.find(loop.body, ir.Call))
    if exchanges or any(map(varies, (*(ir.vars_used([loop]) - ir.vars_defined([loop])), *private))):
        raise ProgramError(
            f"this loop depends on which thread runs it, but its loop_layout cannot be followed by {team}. That takes "
            "constant extents, and a thread that is a sum of digits of the indices, such as `i % 4 * 32 + j // 8`",
            loop.location,
        )


def check_uniform_operands(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Refuse an operation whose place differs among the team's threads, and a tile atomic whose operand may.

    The exception is an atomic other than `add`, such as a max or min, on a single element: each thread then does its
    own.
    """
    has_own_places = any(
        kernel.thread_var in ir.free_vars(e) for stmt in ir.walk(kernel.body) for _, e in _places(stmt)
    )
    has_own_places |= any(loop.thread_map for loop in ir.find(kernel.body, ir.Parallel))
    if not has_own_places and not any(map(_is_tile_atomic, ir.walk(kernel.body))):
        return kernel
    divergence = Divergence(kernel, context.facts())

    def change(stmt: ir.Stmt, team: ir.Team) -> ir.Body | None:
        if isinstance(stmt, ir.Role):
            return (replace(stmt, body=ir.rewrite(stmt.body, partial(change, team=stmt.team))),)
        is_single = isinstance(stmt, ir.Parallel) and all(ir.value_of(extent) == 1 for extent in stmt.extents)
        for name, place in _places(stmt) if not (is_single and _is_tile_atomic(stmt)) else ():
            if _surely_differs(place, kernel.thread_var, team):
                return _with_own_boxes(stmt, name)
        if isinstance(stmt, ir.Parallel) and stmt.thread_map:
            meant = team if team.size > 1 else context.team  # one thread may stand in for a team without a barrier
            _check_loop_layout(stmt, stmt.thread_map, team, partial(divergence.varies, team=meant))
        if not (isinstance(stmt, ir.Parallel) and _is_tile_atomic(stmt)):
            return (stmt,) if stmt in divergence.statements else None
        atomic = ir.find(stmt.body, ir.Atomic)[0]
        if not any(divergence.varies(operand, team) for operand in _operands(stmt, atomic, is_single)):
            return (stmt,)
        if is_single and atomic.op != "add":
            return ir.substitute_in(stmt.body, dict.fromkeys(stmt.vars, 0))
        name = atomic.buffer.name
        raise ProgramError(
            f"T.atomic_{atomic.op} on a tile of {name} is made once for all threads, but they may differ in "
            f"what it is given; for each thread to make its own, name an element, as in `{name}[0]`",
            stmt.location,
        )

    return replace(kernel, body=ir.rewrite(kernel.body, partial(change, team=context.team)))
