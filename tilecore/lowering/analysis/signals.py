"""The order that a program sets up itself, by arriving and waiting at mbarriers, named barriers and *meetings*.

A meeting is the grid's or the cluster's barrier. Every thread of the block must attend it, though each role may do so
in its own code.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from ... import ir
from ...ir.effects import flags_given

_NAMED = "a named barrier"  # their ids may be run-time values, so all named barriers count as one
_MEETING = "a meeting"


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


def _named_barriers(body: Sequence[ir.Stmt]) -> list[ir.Barrier]:
    return [stmt for stmt in ir.find(body, ir.Barrier) if stmt.threads is not None and stmt.ids is None]


def signalled(body: Sequence[ir.Stmt]) -> set[Hashable]:
    return {*(stmt.barrier.buffer for stmt in ir.find(body, ir.Arrive)), *(_NAMED for _ in _named_barriers(body))}


def awaited(body: Sequence[ir.Stmt]) -> set[Hashable]:
    named = (_NAMED for stmt in _named_barriers(body) if stmt.waits)
    return {*(stmt.barrier.buffer for stmt in ir.find(body, ir.Await)), *named}


class Signals:
    """Tells whether the program's own signals order two accesses in different roles.

    They do if one role arrives after the first access, and the other waits for that arrival, directly or through
    further roles, before the second.
    """

    def __init__(self, kernel: ir.Kernel) -> None:
        self._after: dict[ir.Access, set[Hashable]] = defaultdict(set)
        self._before: dict[ir.Access, set[Hashable]] = defaultdict(set)
        roles = ir.find(kernel.body, ir.Role)
        self._links = [(awaited(role.body), signalled(role.body)) for role in roles]
        for role in roles:
            for position, stmt in enumerate(role.body):
                # The order inside a loop or branch is ignored: its signals count as after, and its waits as before.
                after, before = signalled(role.body[position:]), awaited(role.body[: position + 1])
                after |= {_MEETING} if _releases_at_a_meeting(role.body[position + 1 :]) else set()
                before |= {_MEETING} if waits_at_a_meeting(role.body[:position]) else set()
                for access in ir.accesses([stmt]):
                    self._after[access] |= after
                    self._before[access] |= before

    def order(self, earlier: ir.Access, later: ir.Access) -> bool:
        reached = set(self._after[earlier])
        for _ in self._links:
            reached = reached.union(*(signals for awaits, signals in self._links if awaits & reached))
        return not reached.isdisjoint(self._before[later])
