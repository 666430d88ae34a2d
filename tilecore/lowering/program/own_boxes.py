"""Tile operations whose box depends on the thread, as in `T.clear(rows[thread, :])`. They cannot be shared out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeGuard

import numpy as np

from ... import ir
from ...errors import ProgramError
from ..build import LoopKind, counters_of


def values_in(team: ir.Team, expr: ir.Expr, thread: ir.Var, others: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The members, and the value of index arithmetic in each. Any variable but the thread has the value `others`."""
    members = np.array(sorted(team.members))
    values = {**dict.fromkeys(ir.free_vars(expr), np.int64(others)), thread: members}
    with np.errstate(divide="ignore"):
        return members, np.broadcast_to(ir.evaluate(expr, values), members.shape)


def is_tile_atomic(loop: ir.Parallel) -> bool:
    return loop.label.startswith("atomic ")


def _surely_differs(index: ir.Expr, thread: ir.Var, team: ir.Team) -> bool:
    """Whether two members give the index different values, with the other variables all small or all large."""
    tried = (values_in(team, index, thread, others)[1] for others in (1, 4096))
    return ir.is_index_arithmetic(index) and any(len(np.unique(each)) > 1 for each in tried)


def _places(stmt: ir.Stmt) -> Iterator[tuple[str, ir.Expr]]:
    """What decides the boxes of a tile operation, each with the name of a buffer."""
    if isinstance(stmt, ir.Reduce) or (isinstance(stmt, ir.Copy) and not stmt.strategy):
        yield from ((side.buffer.name, index) for side in (stmt.src, stmt.dst) for index in side.origin)
    elif isinstance(stmt, ir.Parallel) and stmt.label and not stmt.label.startswith("print"):
        for access in (each for each in ir.accesses([stmt]) if each.buffer.scope != "local"):
            yield from ((access.buffer.name, ir.as_expr(each)) for each in (*(access.indices or ()), *stmt.extents))


def _is_fill(stmt: ir.Stmt) -> TypeGuard[ir.Parallel]:
    return isinstance(stmt, ir.Parallel) and stmt.label.startswith("fill")


def is_fill_of_memory(stmt: ir.Stmt) -> bool:
    return _is_fill(stmt) and all(root.scope in ("global", "shared") for root in ir.roots_written([stmt]))


def where_it_may_differ(fill: ir.Stmt, varies: Callable[[ir.Expr], bool]) -> ir.Body | None:
    """The fill as each member does it, if its box may depend on the thread through a name or a load. Else None."""
    outer = ir.vars_used([fill]) - ir.vars_defined([fill])
    for name, place in _places(fill):
        variables = (load for load in ir.loads_in(place) if ir.buffer_of(load).scope == "local")
        if any(map(varies, (*(ir.free_vars(place) & outer), *variables))):
            return _with_own_boxes(fill, name)
    return None


def _with_own_boxes(stmt: ir.Stmt, name: str) -> ir.Body:
    """An operation whose box in the buffer `name` depends on the thread. Only a fill is right if each does its own."""
    if not _is_fill(stmt):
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


def by_each_thread(stmt: ir.Stmt, thread: ir.Var, team: ir.Team) -> ir.Body | None:
    """The operation as each member does it for its own box. None if all have the same box."""
    if isinstance(stmt, ir.Parallel) and is_tile_atomic(stmt) and {*map(ir.value_of, stmt.extents)} == {1}:
        return None  # `check_uniform_operands` judges an atomic on one element
    places = (each for each in _places(stmt) if thread in ir.free_vars(each[1]))
    name = next((name for name, place in places if _surely_differs(place, thread, team)), None)
    return None if name is None else _with_own_boxes(stmt, name)
