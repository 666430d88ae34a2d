"""Reducers. Each thread sums its own updates in registers, and the threads combine once, after the serial loops.

The tracer gives every loop that updates a reducer a *tally* (`ir.Tally`): a shared tile that is initialised, updated by
atomics and then *folded* into the reducer. That is correct for any indices. Two steps only make it fast:
`hoist_tallies` merges tallies and lifts them out of loops, and `Promotion` moves them to registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from ... import ir
from ...layout.access import IndexFunction
from ...layout.check import confirmed_slot
from ...layout.fit import push_forward
from ...layout.fragment import Digit, Layout
from ...layout.shared import flatten, unflatten
from ...layout.sites import SerialLoops, Use, position_vars, tally_updates
from ..analysis.divergence import escapes
from ..build import place_value, repeat, store, when
from ..context import Context
from ..redirect import swap_buffers
from .reduce import combine, identity

_MOST_PARTIAL_SLOTS = 64
_MOST_SELECTED_ELEMENTS = 32  # up to this size, an update whose slot is unknown is a select on every element


def _tally_of(stmt: ir.Stmt, mode: ir.Mode) -> ir.Tally | None:
    """The tally that a Parallel initialises (mode "w") or folds into its reducer (mode "r"), or None."""
    found = (each.buffer for each in ir.accesses([stmt]) if each.mode == mode) if isinstance(stmt, ir.Parallel) else ()
    return next((buffer for buffer in found if isinstance(buffer, ir.Tally)), None)


def hoist_tallies(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Uses one tally for each stretch of code, loops included, in which a reducer is only updated."""
    body = kernel.body
    if not (tallies := [buffer for buffer in ir.buffers_in(body) if isinstance(buffer, ir.Tally)]):
        return kernel
    context.movable.update(tallies)
    folds = (stmt for stmt in ir.walk(body) if _tally_of(stmt, "r"))
    for reducer in dict.fromkeys(root for fold in folds for root in ir.roots_written([fold])):
        body = _hoisted(body, reducer)
    return replace(kernel, body=body)


def _hoisted(body: ir.Body, reducer: ir.Buffer) -> ir.Body:
    def folds_in(part: Sequence[ir.Stmt]) -> list[ir.Stmt]:
        return [stmt for stmt in ir.walk(part) if _tally_of(stmt, "r") and reducer in ir.roots_written([stmt])]

    def mentions(part: Sequence[ir.Stmt]) -> int:
        return sum(access.buffer.root is reducer for access in ir.accesses(part))

    def is_in_the_way(stmt: ir.Stmt) -> bool:
        if escapes(stmt) and not isinstance(stmt, ir.Parallel):
            return True
        folds = folds_in([stmt])
        if folds and ir.contains([stmt], ir.Role):
            return True
        return mentions([stmt]) > mentions(folds)

    result: list[ir.Stmt] = []
    for is_blocked, group in groupby(body, is_in_the_way):
        run = tuple(group)
        if is_blocked:
            result += [ir.map_bodies(stmt, lambda inner: _hoisted(inner, reducer)) for stmt in run]
        else:
            result += _with_one_tally(run, folds_in(run))
    return tuple(result)


def _with_one_tally(run: ir.Body, folds: list[ir.Stmt]) -> ir.Body:
    tallies = [tally for fold in folds if (tally := _tally_of(fold, "r"))]
    starts = [stmt for stmt in ir.walk(run) if _tally_of(stmt, "w") in tallies]
    if not folds or len(starts) != len(folds):
        return run
    ends = {*starts, *folds}
    first, *_, last = (n for n, stmt in enumerate(run) for each in ir.walk([stmt]) if each in ends)
    between = ir.rewrite(run[first : last + 1], lambda stmt: () if stmt in ends else None)
    merged = (starts[0], *between, folds[-1])
    others: dict[ir.Buffer, ir.Buffer] = dict.fromkeys(tallies[1:], tallies[0])
    return *run[:first], *(swap_buffers(merged, others) if others else merged), *run[last + 1 :]


@dataclass(frozen=True, eq=False)
class _Partials:
    """Per-thread partial sums. `parts` has the shape of `total`, plus a last axis that numbers the replicas."""

    total: ir.Buffer
    total_layout: Layout
    parts: ir.Buffer
    layout: Layout
    reduction: ir.Reduce

    @classmethod
    def of(cls, tally: ir.Tally, held: Layout) -> _Partials:
        shape, digits, stride = (*tally.static_shape, held.replicas), [], 1
        for digit in held.thread:
            digits.append(Digit(digit.size, len(held.shape), stride) if digit.axis is None else digit)
            stride *= digit.size if digit.axis is None else 1
        name, op = tally.name.removesuffix("_tally"), tally.op
        total = ir.Buffer(f"{name}_total", tally.shape, tally.dtype, "fragment", location=tally.location)
        parts = replace(total, name=f"{name}_parts", shape=shape)
        regions = ir.Region.whole(parts), ir.Region.whole(total)
        reduction = ir.Reduce(op, *regions, len(held.shape), location=tally.location)
        return cls(total, held, parts, Layout(shape, digits, held.slot), reduction)

    def own(self, indices: Sequence[Any], thread: ir.Expr) -> list[Any]:
        held = self.total_layout
        replicas = [pair for pair in zip(held.thread, held.thread_digits(thread), strict=True) if pair[0].axis is None]
        return [*indices, place_value([digit for digit, _ in replicas], [value for _, value in replicas])]

    def start(self) -> ir.Stmt:
        position, shape, place = position_vars(len(self.parts.shape)), self.parts.shape, self.parts.location
        body = (store(self.parts, position, identity(self.reduction.op, self.parts.dtype)),)
        return ir.Parallel(position, shape, body, label=f"start {self.parts.name}", layout=self.layout, location=place)

    def update(self, atomic: ir.Atomic, thread: ir.Expr, selects: bool) -> ir.Body:
        def added(indices: Sequence[Any], term: ir.Expr) -> list[ir.Stmt]:
            place = self.own(indices, thread)
            value = combine(self.reduction, ir.load(self.parts, place), term)
            return [replace(store(self.parts, place, value), location=atomic.location)]

        if not selects:
            return tuple(added(atomic.indices, atomic.value))
        term, meant = ir.var("term", self.parts.dtype), ir.var("element")
        nothing, shape = identity(self.reduction.op, self.parts.dtype), self.total.shape

        def one(number: Any) -> list[ir.Stmt]:
            return added(unflatten(number, shape), ir.make("select", ir.make("eq", meant, number), term, nothing))

        indices = [ir.cast(index, "int32") for index in atomic.indices]
        lets = ir.Let(term, atomic.value), ir.Let(meant, ir.as_expr(flatten(indices, shape)))
        return *lets, *repeat("e", self.total.size, one)


class Promotion:
    """Moves one team's tallies to registers, given the layouts of the loops that update them."""

    def __init__(self, team: ir.Team, thread: ir.Var, used_by_others: Sequence[ir.Buffer], selects: bool) -> None:
        self._most_selected = _MOST_SELECTED_ELEMENTS if selects else 1
        self._threads, self._rank, self._shared = team.size, team.rank(thread), set(used_by_others)
        self._partials: dict[tuple[ir.Buffer, Layout], _Partials] = {}
        self._left: set[ir.Buffer] = set()  # tallies of which some update stays atomic

    @property
    def layouts(self) -> dict[ir.Buffer, Layout]:
        """The layouts of the fragments of partial sums."""
        return {each.parts: each.layout for each in self._partials.values()}

    def replacements(
        self, units: Mapping[ir.Stmt, SerialLoops], layouts: Mapping[ir.Stmt, Layout]
    ) -> dict[ir.Stmt, ir.Body]:
        """The new code for each unit that initialises, updates or folds a tally."""
        starts = {stmt: tally for stmt in units if (tally := _tally_of(stmt, "w"))}
        folds = {stmt: tally for stmt in units if (tally := _tally_of(stmt, "r"))}
        instead: dict[ir.Stmt, ir.Body] = {}
        for stmt, serial in units.items():
            if isinstance(stmt, ir.Parallel) and any(tally_updates(stmt.body, {})):
                instead[stmt] = (self._loop(stmt, layouts.get(stmt), serial),)
            else:
                self._left.update(update.buffer for update, _ in tally_updates([stmt], {}))
        for stmt, tally in (starts | folds).items():
            new = [stmt] if tally in self._left | self._shared else []
            for partials in (each for (source, _), each in self._partials.items() if source is tally):
                if stmt in starts:
                    new.append(partials.start())
                else:
                    new += partials.reduction, *swap_buffers([stmt], {tally: partials.total})
            instead[stmt] = tuple(new)
        return instead

    def _loop(self, loop: ir.Parallel, layout: Layout | None, serial: SerialLoops) -> ir.Parallel:
        """The loop, updating partial sums. With no layout (a run-time extent), any thread may run any iteration."""
        first = layout.is_first_replica(self._rank) if layout else []
        writes_registers = any(root.scope == "fragment" for root in ir.roots_written(loop.body))
        instead: dict[ir.Stmt, ir.Body] = {}
        for atomic, around in tally_updates(loop.body, serial):
            update = None if atomic.buffer in self._shared else self._update(atomic, loop, layout, around)
            if update is None:
                self._left.add(atomic.buffer)
            else:
                instead[atomic] = when(first * writes_registers, update)
        body = when(first * (not writes_registers), ir.rewrite(loop.body, instead.get))
        return replace(loop, body=body, layout=layout)

    def _update(
        self, atomic: ir.Atomic, loop: ir.Parallel, layout: Layout | None, serial: SerialLoops
    ) -> ir.Body | None:
        tally = atomic.buffer
        assert isinstance(tally, ir.Tally)
        axes, layout = (loop.vars, layout) if layout else ((), Layout.replicated((), self._threads))
        function = IndexFunction.of(atomic.indices, axes, self._rank, serial)
        for held, selects in self._ways(tally, layout, function):
            partials = self._partials.get((tally, held)) or _Partials.of(tally, held)
            place = tuple(
                map(ir.as_expr, partials.own([0] * len(tally.shape) if selects else atomic.indices, self._rank))
            )
            write = Use(partials.parts, place, IndexFunction.of(place, axes, self._rank, serial), True)
            if write.is_served(layout, partials.layout):
                self._partials[tally, held] = partials
                return partials.update(atomic, self._rank, selects)
        return None

    def _ways(self, tally: ir.Buffer, loop: Layout, function: IndexFunction) -> Iterator[tuple[Layout, bool]]:
        """Candidate layouts for the total, each with whether an update must select among all the elements."""
        everywhere = Layout.replicated(tally.static_shape, self._threads)
        held = push_forward(loop, function, tally.static_shape) if function.is_enumerable else None
        if held and held.replicas == held.threads:
            held = everywhere  # idle threads get the result too, and fill up the warps that shuffle
        if held and held.threads <= self._threads and held.slots <= max(_MOST_PARTIAL_SLOTS, loop.slots):
            if confirmed_slot(loop, held, function, False) is not None:
                yield held, False
        if tally.size <= self._most_selected:
            yield everywhere, True
