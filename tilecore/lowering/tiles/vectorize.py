"""Brings loops into a shape whose accesses can be wide moves. A *lane* here is one of a loop's iterations."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import replace
from functools import partial
from typing import Any

from ... import ir
from ...ir.effects import may_order_memory, roots_changed
from ...layout.choose import vector_widths
from ..build import descend_knowing, divisors_among, nodes_in, repeat, rewrite_knowing
from ..context import Context
from ..redirect import key_of_place
from .fission import are_independent, distributed, walks_along_a_tensor
from .lanes import Lanes

_MOST_LANES = 32
_MOST_NODES = 2048  # in a serial loop, once it is vectorised and so unrolled


def _divides_by_its_counter(loop: ir.For) -> bool:
    """If so, an index may not be evaluated for the first lane: a branch may keep that from dividing by zero."""
    divisors = divisors_among(nodes_in(loop.body))
    return any(loop.var in ir.free_vars(each) and ir.is_index_arithmetic(each) for each in divisors)


def _named_by(lets: Mapping[Hashable, ir.Let], expr: ir.Expr) -> ir.Expr:
    """The expression with each load replaced by the variable of its place's Let, the outermost first."""
    if ir.op_of(expr) == "load" and (let := lets.get(key_of_place(ir.buffer_of(expr), ir.operands(expr)))):
        return let.var
    return ir.with_operands(expr, [_named_by(lets, each) for each in ir.operands(expr)])


class Vectorizer:
    def __init__(self, facts: ir.Facts, ever_written: Set[ir.Buffer], varying: Set[ir.Var], context: Context) -> None:
        """`varying` has the variables that tell one thread from another."""
        self.context, self.facts, self._ever_written, self._varying = context, facts, ever_written, varying

    def change(self, stmt: ir.Stmt) -> Iterable[ir.Stmt] | None:
        if not isinstance(stmt, ir.For):
            return None
        lanes = ir.value_of(stmt.extent) or 0
        if stmt.kind != "vectorized":
            if not self._is_worth_vectorising(stmt, lanes):
                return None
            wide = self.rewrite([replace(stmt, kind="vectorized")])
            return wide if ir.contains(wide, ir.Move) else None
        if lanes < 2 or ir.contains(stmt.body, ir.Jump) or (lanes > _MOST_LANES and lanes % 2):
            return [self._descend(replace(stmt, kind="serial"))]
        if _divides_by_its_counter(stmt):
            return [self._descend(replace(stmt, kind="unroll" if lanes <= _MOST_LANES else "serial"))]
        if lanes > _MOST_LANES:
            width = vector_widths(lanes, _MOST_LANES)[0]
            lane = ir.var("v")

            def run(number: Any) -> list[ir.Stmt]:
                body = ir.substitute_in(stmt.body, {stmt.var: number * width + lane})
                return [ir.For(lane, ir.const(width), body, "vectorized")]

            return self.rewrite(repeat("run", lanes // width, run, "serial"))
        if any(map(may_order_memory, ir.walk(stmt.body))):
            for buffer in ir.buffers_in(stmt.body):
                self._lanes(stmt).narrowed(buffer, "the loop may hold a fence or a wait")
            return [self._scalar(stmt)]
        self.facts.bind_range(stmt.var, lanes)
        loop = replace(stmt, body=ir.map_exprs(stmt.body, partial(self._with_few_divisions, stmt.var, lanes)))
        if hoisted := self._with_invariants_outside(loop, lanes):
            return hoisted
        moved = self._lanes(loop).with_vectors()
        return ir.rewrite(moved, lambda s: self._sunk(s) if isinstance(s, ir.For) and s.var is loop.var else None)

    def rewrite(self, body: Iterable[ir.Stmt]) -> ir.Body:
        return rewrite_knowing(body, self.facts, self.change)

    def _lanes(self, loop: ir.For) -> Lanes:
        return Lanes(loop, self.facts, self._ever_written, self.context)

    def _scalar(self, loop: ir.For) -> ir.Stmt:
        return self._descend(replace(loop, kind="unroll"))

    def _descend(self, stmt: ir.Stmt) -> ir.Stmt:
        return descend_knowing(stmt, self.facts, self.change)

    def _is_worth_vectorising(self, loop: ir.For, trips: int) -> bool:
        """Whether a plain serial loop takes neighbouring elements of a tensor, or of a swizzled tile."""
        is_free = loop.kind == "serial" or (loop.kind == "unroll" and trips <= _MOST_LANES)
        if not is_free or trips <= 0 or trips % 2 or self.context.target.warp_size == 1:
            return False
        if not all(isinstance(each, ir.Let | ir.Store | ir.Declare | ir.If) for each in ir.walk(loop.body)):
            return False
        if _divides_by_its_counter(loop):
            return False
        rows = [(a.buffer, a.indices) for a in ir.accesses(loop.body) if a.buffer.scope == "global" and a.indices]
        if {each.root for each, _ in rows} & (self._ever_written - ir.roots_written(loop.body)):
            return False  # the assembler would take what the thread has just stored from its registers
        # A table that all threads read alike gains nothing, and would have to be aligned.
        rows = [row for row in rows if self._varying & ir.free_vars_of_all(row[1])]
        # The assembler finds the vectors of a row-major tile by itself.
        tiles = ((a.buffer, a.indices) for a in ir.accesses(loop.body) if a.buffer.scope == "shared" and a.indices)
        rows += [row for row in tiles if self.context.shared_layout(row[0]).panel_bytes]
        walks = (self._lanes(loop).segment_of(*row) for row in rows)
        if all(isinstance(each, str) for each in walks) or not self.context.options.allows("serial_vectors"):
            return False
        return loop.kind == "unroll" or min(trips, _MOST_LANES) * len(nodes_in(loop.body)) <= _MOST_NODES

    def _with_few_divisions(self, lane: ir.Var, lanes: int, expr: ir.Expr) -> ir.Expr:
        """If a lane cannot leave a division, the simplifier may find that it cancels: `p // 58 * 58 + p % 58` is p."""
        outside = self._lane_outside(expr, lane, lanes)
        divisions = (each for each in ir.subexpressions(outside) if ir.op_of(each) in ("floordiv", "floormod"))
        is_inside = lane in ir.free_vars_of_all(divisions)
        return self._lane_outside(self.facts.simplify(expr), lane, lanes) if is_inside else outside

    def _lane_outside(self, expr: ir.Expr, lane: ir.Var, lanes: int) -> ir.Expr:
        """Pull the lane out of divisions: with 8 lanes, (8a + lane) % 384 is 8a % 384 + lane, and // drops the lane.

        With a divisor of 100, the lanes share their divisions in groups of 4.
        """
        if lane not in ir.free_vars(expr):
            return expr
        op, children = ir.op_of(expr), [self._lane_outside(child, lane, lanes) for child in ir.operands(expr)]
        divisor = op in ("floordiv", "floormod") and ir.is_index_arithmetic(expr) and (ir.value_of(children[1]) or 0)
        if divisor >= lanes and (group := math.gcd(divisor, lanes)) > 1:
            start = ir.substitute(children[0], {lane: 0})
            is_run = self.facts.proves(ir.make("eq", children[0] - start - lane, 0))
            if is_run and self.facts.is_multiple(start, group):
                first, within = (start, lane) if group == lanes else (start + lane // group * group, lane % group)
                return first // children[1] if op == "floordiv" else first % children[1] + within
        return ir.with_operands(expr, children)

    def _with_invariants_outside(self, loop: ir.For, lanes: int) -> ir.Body | None:
        """Move Lets, a branch around the whole body, or loads out of the loop."""
        lets: list[ir.Stmt] = []
        for let in loop.body:
            if isinstance(let, ir.Let) and (let is loop.body[0] or not ir.dtype_of(let.var).is_float):
                if (value := self._lanes(loop).outside(let.value)) is not None:
                    lets.append(replace(let, value=value))
                    loop = replace(loop, body=tuple(each for each in loop.body if each is not let))
        if lets:
            return self.rewrite([*lets, loop])
        only = loop.body[0] if len(loop.body) == 1 else None
        if isinstance(only, ir.If) and (found := self._for_all(only.condition, loop, lanes)):
            condition, is_exact = found
            otherwise = (replace(loop, body=only.otherwise),) if is_exact and only.otherwise else ()
            (branch,) = self.rewrite([ir.If(condition, (replace(loop, body=only.then),), otherwise)])
            assert isinstance(branch, ir.If)
            return (branch if is_exact else replace(branch, otherwise=(self._scalar(loop),)),)
        # A bounds check that stood in every lane would be assembled to branches, across which no loads overlap.
        if loads := self._lanes(loop).common_loads():
            body = ir.map_exprs(loop.body, partial(_named_by, loads))
            return self.rewrite([*loads.values(), replace(loop, body=body)])
        return None

    def _sunk(self, loop: ir.For) -> ir.Body:
        """Moves the loop over lanes into a branch or a loop that all lanes run alike, and that walks along a tensor."""
        lanes = self._lanes(loop)

        def is_alike(stmt: ir.Stmt) -> bool:
            if isinstance(stmt, ir.If):
                return self._for_all(stmt.condition, loop, lanes.count) is not None
            return isinstance(stmt, ir.For) and lanes.is_invariant(stmt.extent)

        wanted = [each for each in loop.body if walks_along_a_tensor(each, lanes) and is_alike(each)]
        can_sink = loop.kind == "vectorized" and wanted and are_independent(lanes)
        if not (can_sink and self.context.options.allows("lane_fission")):
            return (self._scalar(loop),)
        if len(loop.body) == 1 and isinstance(inner := loop.body[0], ir.For):
            return (self._descend(replace(inner, body=(replace(loop, body=inner.body),))),)
        return self.rewrite(distributed(loop, wanted))

    def _for_all(self, condition: ir.Expr, loop: ir.For, lanes: int) -> tuple[ir.Expr, bool] | None:
        """A test that implies the condition in all lanes, and whether its failure means that it holds in none."""
        if (same := self._lanes(loop).outside(condition)) is not None:
            return same, True
        op = ir.op_of(condition)
        if op == "and":
            left, right = (self._for_all(each, loop, lanes) for each in ir.operands(condition))
            return left and right and (ir.make("and", left[0], right[0]), left[1] and right[1])
        if op not in ("lt", "le", "gt", "ge") or not ir.is_index_arithmetic(condition):
            return None
        small, large = ir.operands(condition)[:: 1 if op in ("lt", "le") else -1]
        excess = small - large - (op in ("le", "ge")) * 1  # the condition is excess < 0
        start = ir.substitute(excess, {loop.var: 0})
        if not self._lanes(loop).is_invariant(start):
            return None
        if self.facts.proves(ir.make("eq", excess - start - loop.var, 0)):
            is_exact = self.facts.is_multiple(self.facts.simplify(start), lanes)
            return ir.substitute(condition, {loop.var: 0 if is_exact else lanes - 1}), is_exact
        if self.facts.proves(ir.make("eq", excess - start + loop.var, 0)):
            return ir.substitute(condition, {loop.var: 0}), self.facts.is_multiple(
                self.facts.simplify(start + 1), lanes
            )
        return None


def vectorize(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    vectorizer = Vectorizer(context.facts(kernel), roots_changed(kernel.body), {kernel.thread_var}, context)
    return replace(kernel, body=vectorizer.rewrite(kernel.body))
