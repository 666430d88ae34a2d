"""Decides by enumeration whether different threads can touch the same element in two accesses to memory."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from ... import ir
from ...errors import Location
from ...layout.fragment import element_numbers
from ..build import divides_by_constants
from .names import is_short
from .polling import polls_in

_MOST_CASES = 1 << 17


@dataclass(frozen=True, eq=False)
class Footprint:
    """An access to memory that threads share, with the loops, conditions and roles around it."""

    access: ir.Access
    location: Location | None
    loops: Mapping[ir.Var, ir.Expr]
    conditions: tuple[ir.Expr, ...]
    teams: tuple[ir.Team, ...] = ()  # of the roles, outermost first
    polls: bool = False  # the access is an atomic in a spin loop, which waits for another thread's write
    names: Mapping[ir.Var, ir.Expr] = field(default_factory=dict)  # the Lets of index arithmetic around it

    @property
    def root(self) -> ir.Buffer:
        return self.access.buffer.root

    def conflicts_with(self, other: Footprint) -> bool:
        """Whether the order of this access and the later `other` would matter if they touched the same element."""
        ours, theirs = self.access, other.access
        if ours.atomic and theirs.atomic:
            draws_tickets = ours is theirs and ours.has_result  # one fetch-and-op: its results have no order anyway
            if self.polls or draws_tickets or ours.commutes_as == theirs.commutes_as != "":
                return False
        return ours.writes or theirs.writes

    def is_fenced_from(self, later: Footprint, tiles: Set[ir.Buffer] = frozenset()) -> bool:
        """Whether `later` is a release, or this access an acquire, that orders the two whatever their addresses.

        One thread's release or acquire counts for its whole team. A flag in a tensor covers no tiles but `tiles`.
        """
        if self.access is later.access or self.may_wait_for(later):
            return False
        pairs = (later, self, later.access.releases), (self, later, self.access.acquires)
        return any(
            orders and (data.root.scope in ("global", flag.root.scope) or data.root in tiles)
            for flag, data, orders in pairs
        )

    def may_wait_for(self, later: Footprint) -> bool:
        """Whether this spins on a flag that a thread which has left the loop goes on to set, or to spin on in turn."""
        return self.polls and self.root is later.root and later.access.atomic and (later.access.writes or later.polls)


def own_footprints(
    stmt: ir.Stmt,
    loops: Mapping[ir.Var, ir.Expr],
    conditions: tuple[ir.Expr, ...] = (),
    teams: tuple[ir.Team, ...] = (),
) -> list[Footprint]:
    found = (a for a in ir.own_accesses(stmt) if a.buffer.scope not in ("local", "fragment") and a.mode)
    return [Footprint(each, stmt.location, loops, conditions, teams) for each in found]


def footprints(
    body: Iterable[ir.Stmt],
    loops: Mapping[ir.Var, ir.Expr],
    conditions: tuple[ir.Expr, ...] = (),
    teams: tuple[ir.Team, ...] = (),
    names: Mapping[ir.Var, ir.Expr] = {},
) -> Iterator[Footprint]:
    for stmt in body:
        yield from (replace(each, names=names) for each in own_footprints(stmt, loops, conditions, teams))
        if isinstance(stmt, ir.Let) and ir.is_index_arithmetic(value := ir.substitute(stmt.value, names)):
            names = {**names, stmt.var: value} if is_short(value) else names
        elif isinstance(stmt, ir.If):
            yield from footprints(stmt.then, loops, (*conditions, stmt.condition), teams, names)
            yield from footprints(stmt.otherwise, loops, (*conditions, ir.make("not", stmt.condition)), teams, names)
        elif isinstance(stmt, ir.For):
            yield from footprints(stmt.body, {**loops, stmt.var: stmt.extent}, conditions, teams, names)
        elif isinstance(stmt, ir.While):
            inside, waits = footprints(stmt.body, loops, conditions, teams, names), polls_in((stmt,))
            yield from (replace(f, polls=True) if waits and f.access.has_result else f for f in inside)
        else:
            own = (*teams, stmt.team) if isinstance(stmt, ir.Role) else teams
            for inner in ir.bodies_of(stmt):
                yield from footprints(inner, loops, conditions, own, names)


def started_by_hand(body: ir.Body) -> dict[ir.Access, ir.Token]:
    """The accesses of the asynchronous operations that the program waits for itself."""
    issues = (stmt for stmt in ir.find(body, ir.Block) if stmt.token and stmt.token.by_hand)
    return {a: issue.token for issue in issues for a in ir.accesses([issue]) if a.indices is None and issue.token}


@dataclass(frozen=True, eq=False)
class _Axis:
    """One index of an access, in each enumerated case. The true index is `values + base`; `base` is block-uniform.

    The index may be known only modulo some number: `thread + 128 * k` is `thread` modulo 128, whatever k is.
    """

    values: np.ndarray
    base: Hashable
    modulus: int  # 0 if it is known exactly


@dataclass(frozen=True, eq=False)
class _Touches:
    """The enumerated cases of an access: in each, the thread, the loop counters that matter, and the indices."""

    values: Mapping[ir.Var, np.ndarray]
    axes: tuple[_Axis, ...]


class Clashes:
    """Tests pairs of a kernel's accesses for races among its first `threads` threads."""

    def __init__(self, kernel: ir.Kernel, threads: int) -> None:
        self.thread, self.threads = kernel.thread_var, threads
        # The variables that are constant throughout a block's run.
        self.fixed = ir.vars_used(kernel.body) - ir.vars_defined(kernel.body) - {kernel.thread_var}
        self._touches = cache(self._enumerate)

    def between(
        self, first: Footprint, second: Footprint, counter: ir.Var | None = None, *, group: int = 1
    ) -> bool | None:
        """Whether two different threads touch one element of the same root, under the accesses' conditions.

        With `group=32`, whether two different warps do; with a loop's `counter`, whether two different iterations do.
        None if that cannot be decided.
        """
        who = self.thread if counter is None else counter
        if first.access.buffer is not second.access.buffer or None in (first.access.indices, second.access.indices):
            is_one_thread = bool(first.teams) and first.teams[-1:] == second.teams[-1:] and first.teams[-1].size == 1
            return False if is_one_thread and counter is None else None
        ours, theirs = self._touches(first), self._touches(second)
        if ours is None or theirs is None or who not in ours.values or who not in theirs.values:
            return None
        if first.is_fenced_from(second) and not self.are_by_one_thread(first, second):
            return None  # a release or acquire orders them even if their elements differ
        pairs = list(zip(ours.axes, theirs.axes, strict=True))
        moduli = [math.gcd(a.modulus, b.modulus) if a.base == b.base else 1 for a, b in pairs]
        # Numbering by a fixed radix gives the same numbers to both accesses, whatever the buffer's real shape.
        radix = 1 << 50 // max(len(pairs), 1)
        threads = np.concatenate([ours.values[who], theirs.values[who]]) // group
        indices = [np.concatenate([a.values, b.values]) for a, b in pairs]
        position = [index % n if n else index + radix // 2 for index, n in zip(indices, moduli, strict=True)]
        elements = np.broadcast_to(element_numbers(position, [radix] * len(position)), threads.shape)
        if np.any(elements < 0):
            return None
        count = len(ours.values[who])
        common = np.intersect1d(elements[:count], elements[count:])
        shared = np.isin(elements, common)
        places = np.searchsorted(common, elements[shared])
        if len(np.unique(places * (threads.max(initial=0) + 1) + threads[shared])) == len(common):
            return False
        return None if any(moduli) else True

    def are_by_one_thread(self, first: Footprint, second: Footprint) -> bool:
        ours, theirs = self._touches(first), self._touches(second)
        if ours is None or theirs is None:
            return False
        return len(np.union1d(ours.values[self.thread], theirs.values[self.thread])) <= 1

    def _enumerate(self, footprint: Footprint) -> _Touches | None:
        static = {v: ir.value_of(extent) for v, extent in footprint.loops.items() if ir.value_of(extent) is not None}
        countable = {self.thread: self.threads, **static}
        conditions = (*footprint.conditions, *(team.holds(self.thread) for team in footprint.teams[-1:]))
        tests = [c for c in conditions if ir.is_index_arithmetic(c) and ir.free_vars(c) <= countable.keys()]
        indices = (ir.substitute(index, footprint.names) for index in footprint.access.indices or ())
        parts = [self._parts(index, countable.keys()) for index in indices]
        used = set().union(*map(ir.free_vars, (*(known for known, _, _ in parts), *tests)))
        ranges = {variable: n for variable, n in countable.items() if variable in used or variable.same_as(self.thread)}
        if math.prod(ranges.values()) > _MOST_CASES:  # then nothing is known of the outermost counter
            outer = next((each for each in footprint.loops if each in ranges), None)
            loops = {counter: extent for counter, extent in footprint.loops.items() if counter is not outer}
            return None if outer is None else self._enumerate(replace(footprint, loops=loops))
        values = dict(zip(ranges, np.ix_(*map(np.arange, ranges.values())), strict=True))
        happens = np.ones([max(n, 0) for n in ranges.values()], bool)

        def in_each_case(expr: ir.Expr) -> np.ndarray:
            return np.broadcast_to(np.asarray(ir.evaluate(expr, values), np.int64), happens.shape)[happens]

        with np.errstate(divide="ignore"):
            for test in tests:
                happens &= np.asarray(ir.evaluate(test, values), bool)
            return _Touches(
                {variable: in_each_case(variable) for variable in ranges},
                tuple(_Axis(in_each_case(known), base, n) for known, base, n in parts),
            )

    def _parts(self, index: ir.Expr, countable: Set[ir.Var]) -> tuple[ir.Expr, Hashable, int]:
        """Split an index into (enumerable part, base, modulus): index = part + base + some multiple of modulus."""
        nothing = ir.const(0), None, 1
        if not ir.is_index_arithmetic(index):
            return nothing
        if not (others := ir.free_vars(index) - countable):
            return index, None, 0
        if not divides_by_constants(index):  # or setting a variable to 0 might divide by it
            return nothing
        facts, modulus = ir.Facts(), 0
        if unknown := others - self.fixed:
            without = ir.substitute(index, dict.fromkeys(unknown, 0))
            index, modulus = without, facts.greatest_factor(facts.simplify(index - without))
        known = ir.substitute(index, dict.fromkeys(others, 0))
        base = facts.simplify(index - known)
        if modulus == 1 or not ir.free_vars(base) <= self.fixed:
            return nothing
        return known, None if ir.value_of(base) == 0 else ir.key_of(base), modulus
