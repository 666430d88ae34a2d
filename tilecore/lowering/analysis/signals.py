"""The order that a program sets up itself, by arriving and waiting at mbarriers, named barriers and *meetings*.

A meeting is the grid's or the cluster's barrier. Every thread of the block must attend it, though each role may do so
in its own code.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ... import ir
from ...ir.effects import flags_given


class Signal(NamedTuple):
    """One of the barriers `first` to `last` of an array of mbarriers, or of the named barriers. An index may vary."""

    owner: object
    first: int
    last: int


_MEETING = Signal("a meeting", 0, 0)


def meetings(body: Iterable[ir.Stmt]) -> list[ir.Call]:
    """The calls that arrive at a meeting, wait at one, or do both."""
    return [each for each in ir.find(body, ir.Call) if each.name in ("sync_grid", "cluster_arrive", "cluster_wait")]


def waits_at_a_meeting(body: Iterable[ir.Stmt]) -> bool:
    return any(each.name != "cluster_arrive" for each in meetings(body))


def _releases_at_a_meeting(body: Iterable[ir.Stmt]) -> bool:
    return any(each.name != "cluster_wait" and not any(each.constants) for each in meetings(body))


def orders_other_blocks(stmt: ir.Stmt) -> bool:
    """Whether the statement itself may order this block's accesses with another's, other than by an mbarrier."""
    is_fenced = any(access.acquires or access.releases for access in ir.own_accesses(stmt))
    return is_fenced or (isinstance(stmt, ir.Call) and bool(meetings([stmt]) or flags_given(stmt)))


def _named_barriers(body: Sequence[ir.Stmt], role: ir.Role | None) -> Iterator[tuple[ir.Barrier, Signal]]:
    """The program's named barriers. One that counts no more threads than its role has is that role's alone."""
    for stmt in body:
        if isinstance(stmt, ir.Barrier) and stmt.threads is not None and stmt.is_by_hand:
            owner = role if role and stmt.threads <= role.team.size else stmt.ids
            yield stmt, Signal(owner, *ir.Facts().bounds(stmt.number))
        for inner in ir.bodies_of(stmt):
            yield from _named_barriers(inner, stmt if isinstance(stmt, ir.Role) else role)


def _mbarriers(body: Sequence[ir.Stmt], kind: type[ir.Arrive | ir.Await]) -> set[Signal]:
    barriers = (stmt.barrier for stmt in ir.walk(body) if isinstance(stmt, kind))
    return {Signal(each.buffer, *ir.Facts().bounds(each.indices[0])) for each in barriers}


def signalled(body: Sequence[ir.Stmt], role: ir.Role | None = None) -> set[Signal]:
    """`role` is the one that runs the body, if that is known."""
    return _mbarriers(body, ir.Arrive) | {signal for _, signal in _named_barriers(body, role)}


def awaited(body: Sequence[ir.Stmt], role: ir.Role | None = None) -> set[Signal]:
    return _mbarriers(body, ir.Await) | {signal for stmt, signal in _named_barriers(body, role) if stmt.waits}


def have_one_in_common(ours: set[Signal], theirs: set[Signal]) -> bool:
    return any(a.owner is b.owner and a.first <= b.last and b.first <= a.last for a in ours for b in theirs)


class Signals:
    """Tells whether the program's own signals order two accesses in different roles.

    They do if one role arrives after the first access, and the other waits for that arrival, directly or through
    further roles, before the second.
    """

    def __init__(self, kernel: ir.Kernel) -> None:
        self._after: dict[ir.Access, set[Signal]] = defaultdict(set)
        self._before: dict[ir.Access, set[Signal]] = defaultdict(set)
        roles = ir.find(kernel.body, ir.Role)
        self._links = [(awaited([role]), signalled([role])) for role in roles]
        for role in roles:
            gives, takes = ([find([stmt], role) for stmt in role.body] for find in (signalled, awaited))
            for position, stmt in enumerate(role.body):
                # The order inside a loop or branch is ignored: its signals count as after, and its waits as before.
                after, before = set().union(*gives[position:]), set().union(*takes[: position + 1])
                after |= {_MEETING} if _releases_at_a_meeting(role.body[position + 1 :]) else set()
                before |= {_MEETING} if waits_at_a_meeting(role.body[:position]) else set()
                for access in ir.accesses([stmt]):
                    self._after[access] |= after
                    self._before[access] |= before

    def order(self, earlier: ir.Access, later: ir.Access) -> bool:
        reached = set(self._after[earlier])
        for _ in self._links:
            reached = reached.union(*(gives for takes, gives in self._links if have_one_in_common(takes, reached)))
        return have_one_in_common(reached, self._before[later])
