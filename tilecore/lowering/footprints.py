"""Whether two accesses to memory can meet in different threads, found by enumeration."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from .. import ir
from ..errors import Location
from ..layout.fragment import element_numbers

_MOST_CASES = 1 << 17


@dataclass(frozen=True, eq=False)
class Footprint:
    """An access to memory that threads share, with the loops and conditions around it."""

    access: ir.Access
    location: Location | None
    loops: Mapping[ir.Var, ir.Expr]
    conditions: tuple[ir.Expr, ...]
    is_certain: bool  # the conditions are all that decides whether it happens

    @property
    def root(self) -> ir.Buffer:
        return self.access.buffer.root

    def conflicts_with(self, other: Footprint) -> bool:
        """Whether their order would matter if they touched the same place."""
        return (self.access.writes or other.access.writes) and not (self.access.atomic and other.access.atomic)


def own_footprints(
    stmt: ir.Stmt, loops: Mapping[ir.Var, ir.Expr], conditions: tuple[ir.Expr, ...] = (), certain: bool = True
) -> list[Footprint]:
    found = [a for a in ir.own_accesses(stmt) if a.buffer.scope not in ("local", "fragment") and a.mode]
    if found and any(ir.op_of(e) in ("select", "and", "or") for x in ir.exprs_of(stmt) for e in ir.subexpressions(x)):
        return [Footprint(each, stmt.location, loops, conditions, certain and each.writes) for each in found]
    return [Footprint(each, stmt.location, loops, conditions, certain) for each in found]


def footprints(
    body: Iterable[ir.Stmt], loops: Mapping[ir.Var, ir.Expr], conditions: tuple[ir.Expr, ...] = (), certain: bool = True
) -> Iterator[Footprint]:
    for stmt in body:
        yield from own_footprints(stmt, loops, conditions, certain)
        if isinstance(stmt, ir.If):
            yield from footprints(stmt.then, loops, (*conditions, stmt.condition), certain)
            yield from footprints(stmt.otherwise, loops, (*conditions, ir.make("not", stmt.condition)), certain)
        elif isinstance(stmt, ir.For):
            yield from footprints(stmt.body, {**loops, stmt.var: stmt.extent}, conditions, certain)
        else:
            for inner in ir.bodies_of(stmt):
                yield from footprints(inner, loops, conditions, certain and not isinstance(stmt, ir.While))


@dataclass(frozen=True, eq=False)
class _Touches:
    """Which thread touches which element. The true element is `base` further on, the same for the whole block."""

    threads: np.ndarray
    elements: np.ndarray
    base: Hashable
    is_exact: bool  # otherwise some of these may not happen


@dataclass(eq=False)
class Clashes:
    """`fixed` are the variables that keep one value in a block from start to end."""

    thread: ir.Var
    threads: int
    fixed: set[ir.Var]
    _known: dict[Footprint, _Touches | None] = field(default_factory=dict)

    @classmethod
    def in_kernel(cls, kernel: ir.Kernel, threads: int) -> Clashes:
        defined = {variable for stmt in ir.walk(kernel.body) for variable in ir.defined_by(stmt)}
        return cls(kernel.thread_var, threads, ir.vars_used(kernel.body) - defined - {kernel.thread_var})

    def between(self, first: Footprint, second: Footprint) -> bool | None:
        """Whether two different threads touch one element of the same root. None if that cannot be told."""
        if first.access.buffer is not second.access.buffer:
            return None
        ours, theirs = self._touches(first), self._touches(second)
        if ours is None or theirs is None or ours.base != theirs.base:
            return None
        common = np.intersect1d(ours.elements, theirs.elements)
        elements, threads = (
            np.concatenate([ours.elements, theirs.elements]),
            np.concatenate([ours.threads, theirs.threads]),
        )
        pairs = (elements * self.threads + threads)[np.isin(elements, common)]
        if len(np.unique(pairs)) == len(common):
            return False
        return True if ours.is_exact and theirs.is_exact else None

    def _touches(self, footprint: Footprint) -> _Touches | None:
        if footprint not in self._known:
            self._known[footprint] = self._enumerate(footprint)
        return self._known[footprint]

    def _enumerate(self, footprint: Footprint) -> _Touches | None:
        indices = footprint.access.indices
        if indices is None or not all(map(ir.is_index_arithmetic, indices)):
            return None
        static = {v: ir.value_of(extent) for v, extent in footprint.loops.items() if ir.value_of(extent) is not None}
        countable = {self.thread: self.threads, **static}
        tests = [c for c in footprint.conditions if ir.is_index_arithmetic(c) and ir.free_vars(c) <= countable.keys()]
        used = set().union(*map(ir.free_vars, (*indices, *tests)))
        ranges = {variable: n for variable, n in countable.items() if variable in used or variable.same_as(self.thread)}
        if not used <= self.fixed | ranges.keys() or math.prod(ranges.values()) > _MOST_CASES:
            return None

        at_origin = dict.fromkeys(used & self.fixed, 0)
        facts = ir.Facts()
        bases = [facts.simplify(index - ir.substitute(index, at_origin)) for index in indices] if at_origin else []
        if any(not ir.free_vars(base) <= self.fixed for base in bases):
            return None
        values = dict(zip(ranges, np.ix_(*map(np.arange, ranges.values())), strict=True)) | at_origin
        with np.errstate(divide="ignore"):
            position = [np.asarray(ir.evaluate(index, values)) for index in indices]
            happens = np.ones([max(n, 0) for n in ranges.values()], bool)
            for test in tests:
                happens &= np.asarray(ir.evaluate(test, values), bool)
        # Numbering by a fixed radix gives the same numbers to both accesses, whatever the buffer's real shape.
        radix = 1 << 50 // max(len(indices), 1)
        numbers = element_numbers([index + radix // 2 for index in position], [radix] * len(indices))
        elements, threads = (np.broadcast_to(each, happens.shape)[happens] for each in (numbers, values[self.thread]))
        if np.any(elements < 0):
            return None
        exact = footprint.is_certain and len(tests) == len(footprint.conditions) and len(static) == len(footprint.loops)
        return _Touches(threads, elements, tuple(map(ir.key_of, bases)), exact)
