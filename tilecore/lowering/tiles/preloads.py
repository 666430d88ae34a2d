"""Issues a parallel loop's conditional loads before its iterations. Under branches, each would wait for the last.

    for i, j in slots:                                  for i: scale_held[i] = scale[row + i]
        if row + i < end:                               for i, j: out_held[i, j] = out[row + i if ... else -1, j]
            out[row + i, j] += acc[i, j] * scale[row + i]
                                                        for i, j in slots:
                                                            if row + i < end:
                                                                out[row + i, j] = out_held[i, j] + ...

A bounds check is such a condition too. Row -1 is outside the tensor, so the check then does the mask's work as well.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ... import ir
from ...errors import Location
from ...ir.effects import may_order_memory, roots_changed
from ...layout.shared import flatten
from ..analysis.boxes import split
from ..analysis.latency import ctas_for_an_sm
from ..analysis.names import Names
from ..build import in_bounds, local, rewrite_knowing, when
from ..context import Context

_WITH_FEW_WARPS, _ELSEWHERE = 64, 16  # the registers of a thread that one loop's loads may take
_FEW_THREADS = 1024  # on an SM


def held_in_registers(
    load: ir.Expr, conditions: Sequence[ir.Expr], loops: Sequence[ir.For], suffix: str, lets: Sequence[ir.Let] = ()
) -> tuple[ir.Expr, ir.Body]:
    """The element of a new array that stands for `load` within the `loops`, and the loops that fill the array."""
    used = ir.free_vars_of_all((load, *conditions, *(each.value for each in lets)))
    loops = [each for each in loops if each.var in used]
    shape = [int(ir.value_of(each.extent)) for each in loops]
    slot = ir.as_expr(flatten([each.var for each in loops], shape))
    held = local(f"{ir.buffer_of(load).name}_{suffix}", ir.dtype_of(load), math.prod(shape))
    body = when(conditions, [*lets, ir.Store(held, (slot,), load)])
    for each in reversed(loops):
        counter = ir.var(ir.name_of(each.var))
        body = (replace(each, var=counter, body=ir.substitute_in(body, {each.var: counter})),)
    return ir.load(held, [slot]), body


def _fetched(load: ir.Expr, conditions: list[ir.Expr], around: _Around) -> tuple[ir.Expr, ir.Body]:
    """`held_in_registers`, with the conditions in the row's index if they are the same for all of a vector."""
    (first, *others), loops = ir.operands(load), around.loops
    is_whole = around.lanes.isdisjoint(ir.free_vars_of_all(conditions))
    if not (conditions and others and is_whole and (dtype := ir.dtype_of(first)) in ("int32", "int64")):
        return held_in_registers(load, conditions, loops, "held")
    row = ir.Let(ir.var("row", dtype), ir.make("select", ir.all_of(conditions), first, ir.const(-1, dtype)))
    return held_in_registers(ir.load(ir.buffer_of(load), [row.var, *others]), (), loops, "held", [row])


def _located(location: Location | None, stmt: ir.Stmt) -> ir.Body | None:
    """Puts a fetch at the line of the load that it stands for, where `explain()` reports it."""
    return (replace(stmt, location=location),) if isinstance(stmt, ir.Store) else None


@dataclass(frozen=True)
class _Around:
    """What lies between the nest's start and a load. A condition is None if the load cannot take it along."""

    loops: tuple[ir.For, ...] = ()
    conditions: tuple[ir.Expr | None, ...] = ()
    is_in_branch: bool = False
    location: Location | None = None

    @property
    def lanes(self) -> set[ir.Var]:
        return {each.var for each in self.loops if each.kind == "vectorized"}


class _Preloader:
    """One nest of unrolled loops, reading registers wherever it had a load that gains from going first."""

    def __init__(self, nest: ir.For, source: ir.Parallel, facts: ir.Facts, context: Context) -> None:
        self._facts, self._context, self._names = facts, context, Names((nest,))
        self._written = ir.roots_written([nest]) | {each.buffer.root for each in ir.find([nest], ir.Declare)}
        self._serial = {each.var for each in ir.find(source.body, ir.For)}  # the program's own loops
        self._stored: set[ir.Buffer] = set()  # so far in the text
        self._held: dict[Hashable, ir.Expr] = {}
        self._filled: set[ir.Buffer] = set()  # the arrays that are written under no condition
        self.fetches: list[ir.Stmt] = []
        self.nest = self._visit(nest, _Around())

    @cached_property
    def has_few_warps(self) -> bool:
        """Whether an SM has too few to hide a load's latency: products take the registers, or the grid is small."""
        kernel, ctas = self._context.source, ctas_for_an_sm(self._context.source, self._context)
        return ir.contains(kernel.body, ir.Gemm) or (ctas is not None and ctas * kernel.threads <= _FEW_THREADS)

    @cached_property
    def _changed(self) -> set[ir.Buffer]:
        return roots_changed(self._context.source.body)

    @property
    def arrays(self) -> list[ir.Buffer]:
        return [ir.buffer_of(each) for each in self._held.values()]

    def _known(self, expr: ir.Expr, around: _Around) -> ir.Expr | None:
        is_steady = all(ir.buffer_of(each).root not in self._written for each in ir.loads_in(expr))
        return self._names.written_out(expr, around.loops) if is_steady else None

    def _under(self, condition: ir.Expr, around: _Around, holds: bool, lanes: Set[ir.Var] = frozenset()) -> _Around:
        """A part of the condition that differs among `lanes` is left out, so that the load stays a vector."""
        parts = split(condition, "and") if holds else [ir.make("not", condition)]
        known = (self._known(each, around) for each in parts)
        kept = (None if each is None or lanes & ir.free_vars(each) else each for each in known)
        return replace(around, conditions=(*around.conditions, *kept))

    def _is_harmless(self, expr: ir.Expr) -> bool:
        """Whether it may be evaluated where the program does not: it reads no tile, and no tensor that changes."""
        if any(ir.op_of(each) == "call" and ir.function_of(each) in ir.CHECKS for each in ir.subexpressions(expr)):
            return False
        roots = {ir.buffer_of(each).root for each in ir.loads_in(expr)} - self._filled
        return all(self._context.can_align(root) and root not in self._changed for root in roots)

    def _gains(self, load: ir.Expr, around: _Around) -> bool:
        tensor, indices, used = ir.buffer_of(load), ir.operands(load), ir.free_vars(load)
        is_guarded = bool(around.conditions or in_bounds(tensor, indices, self._facts))
        is_repeated = any(each.var not in used for each in around.loops)
        moved = (ir.substitute(indices[-1], {lane: lane + 1}) - indices[-1] for lane in around.lanes)
        if (step := max((ir.value_of(self._facts.simplify(each)) or 0 for each in moved), default=0)) > 1:
            return False  # it may share a vector with its neighbours, as `x[2 * j]` does with `x[2 * j + 1]`
        if tensor.root in self._written:  # only another iteration's stores are passed, and those are independent
            is_first = tensor.root not in self._stored and self._serial.isdisjoint(each.var for each in around.loops)
            return is_first and is_guarded and not is_repeated and self.has_few_warps
        if is_repeated:
            return is_guarded
        if not (is_guarded and self.has_few_warps):
            return False
        if around.is_in_branch or not step:
            return True
        # The vectoriser takes a vector out of a select by itself, but one that is not aligned stays scalar.
        start = ir.substitute(flatten(indices, tensor.shape), dict.fromkeys(around.lanes, 0))
        return not self._facts.is_multiple(self._facts.simplify(start), 2)

    def _conditions_of(self, load: ir.Expr, around: _Around) -> list[ir.Expr] | None:
        """The conditions that the load keeps: those that vary only as it does. None if it needs the others too."""
        unused = {each.var for each in around.loops} - ir.free_vars(load)
        kept = [each for each in around.conditions if each is not None and unused.isdisjoint(ir.free_vars(each))]
        if len(kept) < len(around.conditions):
            if not self._is_harmless(load):
                return None
            kept = [*filter(self._is_harmless, kept)]
        if not all(map(self._is_harmless, (load, *kept))):
            return kept
        with self._facts.assuming(ir.all_of(in_bounds(ir.buffer_of(load), ir.operands(load), self._facts))):
            return [each for each in kept if not self._facts.proves(each)]

    def _preloaded(self, given: ir.Expr, around: _Around) -> ir.Expr:
        tensor, indices = ir.buffer_of(given), [self._known(each, around) for each in ir.operands(given)]
        if tensor.scope != "global" or not indices or any(each is None for each in indices):
            return given
        if not tensor.dynamic_sizes.isdisjoint(self._names.own) or tensor.root in self._context.raw_addresses:
            return given
        load = ir.load(tensor, indices)
        if not self._gains(load, around) or (conditions := self._conditions_of(load, around)) is None:
            return given
        if (key := tuple(map(ir.key_of, (load, *conditions)))) not in self._held:
            self._held[key], fetch = _fetched(load, conditions, around)
            self.fetches += ir.rewrite(fetch, partial(_located, around.location))
            self._filled |= set() if ir.contains(fetch, ir.If) else ir.roots_written(fetch)
        return self._held[key]

    def _expr(self, expr: ir.Expr, around: _Around) -> ir.Expr:
        op, children = ir.op_of(expr), list(ir.operands(expr))
        for at, child in enumerate(children):
            is_arm = at > 0 and op in ("select", "and", "or")
            inner = self._under(children[0], around, at == 1 and op != "or", around.lanes) if is_arm else around
            children[at] = self._expr(child, inner) if ir.loads_in(child) else child
        expr = ir.with_operands(expr, children)
        return self._preloaded(expr, around) if op == "load" else expr

    def _body(self, body: ir.Body, around: _Around) -> ir.Body:
        return tuple(self._visit(each, around) for each in body)

    def _visit(self, stmt: ir.Stmt, around: _Around) -> ir.Stmt:
        if isinstance(stmt, ir.Let | ir.Store | ir.Atomic | ir.If):
            stmt = ir.map_operands(stmt, lambda expr: self._expr(expr, replace(around, location=stmt.location)))
        if isinstance(stmt, ir.If):
            inside = replace(around, is_in_branch=True)
            then, otherwise = (self._under(stmt.condition, inside, holds) for holds in (True, False))
            return replace(stmt, then=self._body(stmt.then, then), otherwise=self._body(stmt.otherwise, otherwise))
        if _is_unrolled(stmt):
            assert isinstance(stmt, ir.For)
            with self._facts.counting(stmt.var, stmt.extent):
                return replace(stmt, body=self._body(stmt.body, replace(around, loops=(*around.loops, stmt))))
        if isinstance(stmt, ir.Let):
            self._names.bind(stmt.var, self._known(stmt.value, around))
        self._stored |= ir.roots_written([stmt])
        return stmt


def _is_unrolled(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For) and stmt.kind in ("unroll", "vectorized") and (ir.value_of(stmt.extent) or 0) > 0


def with_loads_first(body: ir.Body, source: ir.Parallel, context: Context) -> ir.Body:
    """`body` is one thread's iterations of `source`. Loads go before the outermost loop for which registers suffice."""
    if context.lanes == 1 or all(each.scope != "global" for each in ir.roots_read(source.body)):
        return body
    if any(isinstance(each, ir.Call | ir.Jump) or may_order_memory(each) for each in ir.walk(source.body)):
        return body
    facts = context.known

    def change(nest: ir.Stmt) -> ir.Body | None:
        if not (isinstance(nest, ir.For) and nest.kind == "unroll" and _is_unrolled(nest)):
            return None
        found = _Preloader(nest, source, facts, context)
        bits = sum(each.size * max(each.dtype.bits, 16) for each in found.arrays)
        if bits > 32 * (_WITH_FEW_WARPS if found.has_few_warps else _ELSEWHERE):
            return None
        if not bits or not context.options.allows("loads_first") or context.falls_back("loads_in_place"):
            return (nest,)
        return *map(ir.Declare, found.arrays), *found.fetches, found.nest

    return rewrite_knowing(body, facts, change)
