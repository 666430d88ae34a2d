"""The order that a program sets up itself, by arriving and waiting at mbarriers and named barriers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from ... import ir

_NAMED = "a named barrier"  # their ids may be run-time values, so all named barriers count as one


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
                for access in ir.accesses([stmt]):
                    self._after[access] |= after
                    self._before[access] |= before

    def order(self, earlier: ir.Access, later: ir.Access) -> bool:
        reached = set(self._after[earlier])
        for _ in self._links:
            reached = reached.union(*(signals for awaits, signals in self._links if awaits & reached))
        return not reached.isdisjoint(self._before[later])
