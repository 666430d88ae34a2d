"""Allocates the hardware's barrier ids: to the program's named barriers, to each team, and to the schedules."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from ... import ir
from ...errors import Location, ProgramError
from ..build import call, lane_mask, rewrite_knowing
from ..context import Context

_IDS = 16  # id 0 is the whole block's barrier


class _Allocator:
    def __init__(self) -> None:
        self.free = set(range(1, _IDS))
        self._firsts: dict[Hashable, int] = {}

    def first_of(self, owner: Hashable, count: int, location: Location | None) -> int:
        if owner not in self._firsts:
            first = next((n for n in sorted(self.free) if self.free.issuperset(range(n, n + count))), None)
            if first is None:
                raise ProgramError(
                    f"this needs a barrier, and the block's {_IDS} are taken by its teams and named barriers; "
                    "a run-time barrier_id takes every number that it is not known to avoid, which T.assume can tell",
                    location,
                )
            self._firsts[owner] = first
            self.free -= set(range(first, first + count))
        return self._firsts[owner]


def _shifts(kernel: ir.Kernel, context: Context, allocator: _Allocator) -> dict[ir.Stmt, int]:
    """The offset to add to each of the program's barrier ids. The ids are only names, but are kept where possible."""
    facts, spans = context.facts(kernel), {}

    def measure(stmt: ir.Stmt) -> None:
        if isinstance(stmt, ir.Barrier) and stmt.threads is not None and stmt.ids is None:
            low, high = facts.bounds(stmt.number)
            if (high, stmt.threads) != (0, kernel.threads):
                spans[stmt] = (low, high) if high - low < _IDS - 1 else (1, _IDS - 1)

    rewrite_knowing(kernel.body, facts, measure)
    merged: list[tuple[int, int, list[ir.Stmt]]] = []  # overlapping ranges of ids get the same offset
    for stmt, (low, high) in sorted(spans.items(), key=lambda item: item[1]):
        if merged and low <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(high, merged[-1][1]), [*merged[-1][2], stmt]
        else:
            merged.append((low, high, [stmt]))
    staying = [(low, high) for low, high, _ in merged if 0 < low <= high < _IDS]
    allocator.free -= {number for low, high in staying for number in range(low, high + 1)}
    return {
        stmt: 0 if (low, high) in staying else allocator.first_of(low, high + 1 - low, stmt.location) - low
        for low, high, stmts in merged
        for stmt in stmts
    }


def _shifted(number: int | ir.Expr, first: int) -> int | ir.Expr:
    """`number + first`. The offset goes into both arms of a select, which then stays one instruction."""
    if ir.is_expr(number) and ir.op_of(number) == "select":
        condition, *choices = ir.operands(number)
        return ir.make("select", condition, *(choice + first for choice in choices))
    return number + first


def allocate_barrier_ids(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    allocator, warp = _Allocator(), context.target.warp_size
    has_names = any(barrier.threads and not barrier.ids for barrier in ir.find(kernel.body, ir.Barrier))
    shifts = _shifts(kernel, context, allocator) if has_names else {}

    def numbered(barrier: ir.Barrier, team: ir.Team) -> ir.Body:
        if barrier.ids:
            first = allocator.first_of(barrier.ids, barrier.ids.count, barrier.location)
            return (replace(barrier, number=_shifted(barrier.number, first), ids=None),)
        if barrier.threads is not None:
            return (replace(barrier, number=barrier.number + shifts.get(barrier, 0)),)
        if team.size == kernel.threads:
            return (barrier,)
        if team.is_within(warp):
            lanes = lane_mask(sum(1 << member % warp for member in team.members), warp)
            return (replace(call("sync_warp", lanes), location=barrier.location),) * (team.size > 1)
        return (replace(barrier, number=allocator.first_of(team, 1, barrier.location), threads=team.size),)

    def change(stmt: ir.Stmt, team: ir.Team) -> ir.Body | None:
        if isinstance(stmt, ir.Role):
            return (replace(stmt, body=ir.rewrite(stmt.body, partial(change, team=stmt.team))),)
        return numbered(stmt, team) if isinstance(stmt, ir.Barrier) else None

    return replace(kernel, body=ir.rewrite(kernel.body, partial(change, team=ir.Team.span(0, kernel.threads))))
