"""Live ranges of shared tiles. A *moment* is a statement's number in text order; a span is (first, last) moment."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable

from ... import ir
from ..context import Context
from .signals import awaited, meetings

_END = 1 << 30
Span = tuple[int, int]
_Keys = frozenset[Hashable]


def _tiles(accesses: Iterable[ir.Access]) -> set[ir.Buffer]:
    return {access.buffer.root for access in accesses if access.buffer.scope == "shared"}


def _overlap(first: Span, second: Span) -> bool:
    return first[0] <= second[1] and second[0] <= first[1]


def _is_lasting(expr: ir.Expr) -> bool:
    return not any(ir.op_of(node) in ("load", "call") for node in ir.subexpressions(expr))


class Lives:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        blocks = ir.find(kernel.body, ir.Block)
        self._issues = {block.token: block for block in blocks if block.token and not block.token.by_hand}
        self._short = context.scratch - _tiles(ir.accesses(self._issues.values()))
        # A ring of stages belongs to the team that waits for its loads. It is live from moment 0: producers run ahead.
        self._rings = {tile for block in blocks for tile in block.acquires}
        self._clock = itertools.count()
        self.of: dict[ir.Buffer, Span] = {}
        self._to_others: dict[ir.Buffer, Span] = {}  # spans widened to whole Forks, since roles are not in step
        self._teams: dict[ir.Buffer, set[ir.Team | None]] = defaultdict(set)
        self._in_flight: list[tuple[str, _Keys, set[ir.Buffer]]] = []  # queue, conditions and tiles
        # Roles of different Forks may then run side by side.
        self._outlasts_forks = bool(awaited(kernel.body) or meetings(ir.find(kernel.body, ir.Role)))

        self._freed: dict[ir.Buffer, int] = {}

        self._visit(kernel.body, None, frozenset(), frozenset())
        for _, _, tiles in self._in_flight:
            self._extend(tiles, _END, _END)
        self._extend(self._rings & self.of.keys(), 0, 0)
        for tile, span in self._to_others.items():
            if len(self._teams[tile]) > 1:
                self._extend({tile}, *span)
        for tile in self._freed.keys() - _tiles(each for each in ir.accesses(kernel.body) if not each.mode):
            first, _ = _hull(self.of[tile], self._to_others.get(tile))
            self.of[tile] = self._to_others[tile] = first, self._freed[tile]

    def are_rivals(self, first: ir.Buffer, second: ir.Buffer) -> bool:
        """Whether two tiles may be live at the same time, and so cannot share bytes."""
        if _overlap(self.of[first], self.of[second]):
            return True
        if self._teams[first] == self._teams[second] and len(self._teams[first]) == 1:
            return False
        return _overlap(*(_hull(self.of[tile], self._to_others.get(tile)) for tile in (first, second)))

    def _extend(self, tiles: set[ir.Buffer], first: int, last: int) -> None:
        for tile in tiles:
            self.of[tile] = _hull((first, last), self.of.get(tile))

    def _visit(self, body: ir.Body, team: ir.Team | None, around: _Keys, around_loop: _Keys) -> None:
        """Extend the live ranges over a body.

        `around` has a key for each enclosing branch arm and loop, and `around_loop` those outside the innermost loop.
        """
        for stmt in body:
            first, is_unit = next(self._clock), isinstance(stmt, ir.Block | ir.Wait)
            whole = self._issues.get(stmt.token, stmt) if isinstance(stmt, ir.Wait) else stmt
            accesses = list(ir.accesses([whole]) if is_unit else ir.own_accesses(stmt))
            self._extend(_tiles(accesses), first, first)
            # A buffer that is named but neither read nor written, such as an mbarrier, is the hardware's: always live.
            self._extend(_tiles(access for access in accesses if not access.mode), 0, _END)
            for tile in (_tiles(accesses) - self._rings) | set(stmt.acquires if isinstance(stmt, ir.Block) else ()):
                self._teams[tile].add(team)
            if is_unit:
                self._freed |= dict.fromkeys(stmt.frees if isinstance(stmt, ir.Block) else (), first)
                self._follow_flights(stmt, first, around | {team})
                continue
            if isinstance(stmt, ir.Jump) and stmt.kind != "return":  # it may skip any wait in the rest of the loop
                outside = around_loop | {team}
                self._in_flight = [(queue, keys & outside, tiles) for queue, keys, tiles in self._in_flight]
            outer = around if isinstance(stmt, ir.For | ir.While) else around_loop
            for side, inner in enumerate(ir.bodies_of(stmt)):
                # Two branches on the same immutable condition go the same way, so they get the same key.
                key = ir.key_of(stmt.condition) if isinstance(stmt, ir.If) and _is_lasting(stmt.condition) else stmt
                self._visit(inner, stmt.team if isinstance(stmt, ir.Role) else team, around | {(key, side)}, outer)
            if isinstance(stmt, ir.For | ir.While):  # a tile may carry values from one iteration to the next
                self._extend(_tiles(ir.accesses([stmt])) - self._short, first, next(self._clock))
            elif isinstance(stmt, ir.Fork):
                span = first, _END if self._outlasts_forks else next(self._clock)
                for tile in _tiles(ir.accesses([stmt])):
                    self._to_others[tile] = _hull(span, self._to_others.get(tile))

    def _follow_flights(self, unit: ir.Stmt, moment: int, around: _Keys) -> None:
        """Keep the tiles of the program's own async operations live until a `wait(0)` that is sure to follow them."""
        for stmt in ir.walk([unit]):
            if isinstance(stmt, ir.Block) and stmt.token and stmt.token.by_hand:
                self._in_flight.append((stmt.token.queue, around, _tiles(ir.accesses([stmt]))))
        if isinstance(unit, ir.Wait) and unit.pending == 0:
            for flight in [each for each in self._in_flight if each[0] == unit.token.queue and around <= each[1]]:
                self._in_flight.remove(flight)
                self._extend(flight[2], moment, moment)


def _hull(first: Span, second: Span | None) -> Span:
    return first if second is None else (min(first[0], second[0]), max(first[1], second[1]))
