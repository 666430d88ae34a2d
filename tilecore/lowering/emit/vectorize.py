"""Turns a vectorised loop's accesses into wide moves before and after it. A *lane* here is one of its iterations."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ... import ir
from ...errors import Location
from ...ir.effects import may_order_memory, roots_changed
from ...ir.expr import loads_with_certainty
from ...layout.choose import vector_widths
from ...layout.shared import CHUNK_BYTES, flatten
from ..build import descend_knowing, local, ref, repeat, rewrite_knowing
from ..context import Context
from ..redirect import Place, key_of_place, redirect

_MOST_LANES = 32


def aligned_run(
    buffer: ir.Buffer,
    indices: tuple[ir.Expr, ...],
    count: int,
    facts: ir.Facts,
    context: Context,
    tests_address: bool = False,
) -> bool:
    """Whether `count` elements from `indices` can be one vector access. If so, records the alignment that this needs.

    With `tests_address`, the caller puts the access under `Context.alignment_test` where there is one.
    """
    is_tested = tests_address and buffer.root in context.raw_addresses
    is_given = buffer.scope == "global" and buffer.root not in context.workspaces and not is_tested
    bits, strides = count * buffer.dtype.bits, buffer.element_strides
    if bits % 8 or ir.value_of(strides[-1]) != 1:
        return False
    if buffer.root in context.index_maps and not (
        facts.is_multiple(facts.simplify(indices[-1]), count) and _map_keeps_runs(buffer, count, context)
    ):
        return False
    if is_given and not context.can_align(buffer):
        return False
    if buffer.scope == "shared" and context.shared_layout(buffer).panel_bytes and bits > 8 * CHUNK_BYTES:
        return False
    versioned = buffer.scope == "shared" and context.shared_layout(buffer).versions > 0
    terms = [index * stride for index, stride in zip(indices, strides, strict=True)][versioned:]
    if not facts.is_multiple(facts.simplify(sum(terms)), count):
        return False
    if is_given:
        context.align(buffer, bits // 8)
    return True


def _map_keeps_runs(buffer: ir.Buffer, count: int, context: Context) -> bool:
    """Whether a tensor's T.Layout keeps every aligned run of `count` elements of a row together, and aligned."""
    view, mapping, shape = context.index_maps[buffer.root]
    if view is not buffer or buffer.scope != "global":
        return False
    facts, last = context.facts(), mapping.indices[-1]
    run, lane = ir.var("run", ir.dtype_of(last)), ir.var("lane", ir.dtype_of(last))
    facts.bind_range(lane, count)
    offset = ir.as_expr(flatten(mapping.position, shape))
    start, element = (facts.simplify(ir.substitute(offset, {last: run * count + each})) for each in (0, lane))
    return facts.is_multiple(start, count) and facts.proves(ir.make("eq", element - start - lane, 0))


class _Vectorizer:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self.context, self.facts = context, context.facts(kernel)
        self._ever_written = roots_changed(kernel.body)

    def change(self, stmt: ir.Stmt) -> Iterable[ir.Stmt] | None:
        if not isinstance(stmt, ir.For) or stmt.kind != "vectorized":
            return None
        lanes = ir.value_of(stmt.extent) or 0
        if lanes < 2 or ir.contains(stmt.body, ir.Jump) or (lanes > _MOST_LANES and lanes % 2):
            return [descend_knowing(replace(stmt, kind="serial"), self.facts, self.change)]
        if lanes > _MOST_LANES:
            width = vector_widths(lanes, _MOST_LANES)[0]
            lane = ir.var("v")

            def run(number: Any) -> list[ir.Stmt]:
                body = ir.substitute_in(stmt.body, {stmt.var: number * width + lane})
                return [ir.For(lane, ir.const(width), body, "vectorized")]

            return self._again(repeat("run", lanes // width, run, "serial"))
        if any(map(may_order_memory, ir.walk(stmt.body))):
            for buffer in ir.buffers_in(stmt.body):
                self._narrowed(1, buffer, stmt, "the loop may hold a fence or a wait")
            return [descend_knowing(replace(stmt, kind="unroll"), self.facts, self.change)]
        self.facts.bind_range(stmt.var, lanes)
        outside = partial(self._lane_outside, lane=stmt.var, lanes=lanes)
        loop = replace(stmt, body=ir.map_exprs(stmt.body, outside))
        hoisted = self._with_invariants_outside(loop, lanes)
        return hoisted or self._with_added_vectors(loop, lanes) or self._with_moves(loop, lanes)

    def _again(self, body: Iterable[ir.Stmt]) -> ir.Body:
        return rewrite_knowing(body, self.facts, self.change)

    def _lane_outside(self, expr: ir.Expr, lane: ir.Var, lanes: int) -> ir.Expr:
        """Pull the lane out of divisions: with 8 lanes, (8a + lane) % 384 is 8a % 384 + lane, and // drops the lane."""
        if lane not in ir.free_vars(expr):
            return expr
        op, children = ir.op_of(expr), [self._lane_outside(child, lane, lanes) for child in ir.operands(expr)]
        if (
            op in ("floordiv", "floormod")
            and (ir.value_of(children[1]) or 1) % lanes == 0
            and ir.is_index_arithmetic(expr)
        ):
            start = ir.substitute(children[0], {lane: 0})
            is_run = self.facts.proves(ir.make("eq", children[0] - start - lane, 0))
            if is_run and ir.value_of(children[1]) > 0 and self.facts.is_multiple(start, lanes):
                return start // children[1] if op == "floordiv" else start % children[1] + lane
        return ir.with_operands(expr, children)

    def _is_invariant(self, expr: ir.Expr, loop: ir.For) -> bool:
        changing = ir.vars_defined([loop])
        loaded = {ir.buffer_of(load).root for load in ir.loads_in(expr)}
        return changing.isdisjoint(ir.free_vars(expr)) and not (loaded and loaded & ir.roots_written(loop.body))

    def _with_invariants_outside(self, loop: ir.For, lanes: int) -> ir.Body | None:
        """Move a leading Let, or a branch around the whole body, out of the loop."""
        first = loop.body[0] if loop.body else None
        if isinstance(first, ir.Let) and self._is_invariant(self.facts.simplify(first.value), loop):
            let = replace(first, value=ir.substitute(first.value, {loop.var: 0}))
            return self._again([let, replace(loop, body=loop.body[1:])])
        if isinstance(first, ir.If) and len(loop.body) == 1 and (found := self._for_all(first.condition, loop, lanes)):
            condition, is_exact = found
            rest = replace(loop, body=first.otherwise) if is_exact else replace(loop, kind="unroll")
            return self._again([ir.If(condition, (replace(loop, body=first.then),), (rest,) if rest.body else ())])
        return None

    def _for_all(self, condition: ir.Expr, loop: ir.For, lanes: int) -> tuple[ir.Expr, bool] | None:
        """A test that implies the condition in all lanes, and whether its failure means that it holds in none."""
        if self._is_invariant(self.facts.simplify(condition), loop):
            return ir.substitute(condition, {loop.var: 0}), True
        op = ir.op_of(condition)
        if op == "and":
            left, right = (self._for_all(each, loop, lanes) for each in ir.operands(condition))
            return left and right and (ir.make("and", left[0], right[0]), left[1] and right[1])
        if op not in ("lt", "le", "gt", "ge") or not ir.is_index_arithmetic(condition):
            return None
        small, large = ir.operands(condition)[:: 1 if op in ("lt", "le") else -1]
        excess = small - large - (op in ("le", "ge")) * 1  # the condition is excess < 0
        start = ir.substitute(excess, {loop.var: 0})
        if not self._is_invariant(start, loop):
            return None
        if self.facts.proves(ir.make("eq", excess - start - loop.var, 0)):
            is_exact = self.facts.is_multiple(self.facts.simplify(start), lanes)
            return ir.substitute(condition, {loop.var: 0 if is_exact else lanes - 1}), is_exact
        if self.facts.proves(ir.make("eq", excess - start + loop.var, 0)):
            return ir.substitute(condition, {loop.var: 0}), self.facts.is_multiple(
                self.facts.simplify(start + 1), lanes
            )
        return None

    def _movable_loads(self, expr: ir.Expr) -> Iterator[ir.Expr]:
        """The loads safe to hoist: those always evaluated, and speculative ones from a tensor that is never written."""
        for load, is_sure in loads_with_certainty(expr):
            root = ir.buffer_of(load).root
            is_harmless = self.context.can_align(root) and root not in self._ever_written
            if is_sure or (is_harmless and not any(map(ir.loads_in, ir.operands(load)))):
                yield load

    def _width(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], loop: ir.For, lanes: int) -> int:
        """How many lanes' elements one move can carry."""
        starts = [ir.substitute(index, {loop.var: 0}) for index in indices]
        if not indices or not all(self._is_invariant(start, loop) for start in starts):
            return self._narrowed(1, buffer, loop, "each element's index is loaded or named by itself")
        is_in_row = all(self._is_invariant(self.facts.simplify(index), loop) for index in indices[:-1])
        if not is_in_row or not self.facts.proves(ir.make("eq", indices[-1] - starts[-1] - loop.var, 0)):
            is_one_element = loop.var not in ir.free_vars_of_all(indices)
            return 1 if is_one_element else self._narrowed(1, buffer, loop, "a thread's elements are not neighbours")
        widths = vector_widths(lanes, self.context.target.vector_bytes * 8 // buffer.dtype.bits)
        if buffer.scope == "local":
            return widths[0]
        is_aligned = partial(aligned_run, buffer, tuple(starts), facts=self.facts, context=self.context)
        if (width := next((n for n in widths[:-1] if is_aligned(n, tests_address=True)), 1)) == widths[0]:
            return width
        if ir.value_of(buffer.element_strides[-1]) != 1:
            return self._narrowed(width, buffer, loop, "its last stride is not known to be 1")
        return self._narrowed(width, buffer, loop, "a run's start is not known to be aligned; T.assume can say so")

    def _narrowed(self, width: int, buffer: ir.Buffer, loop: ir.For, why: str) -> int:
        """Return `width`, and record for `explain()` why the access is no wider."""
        if buffer.scope == "global":
            self.context.narrow |= {(buffer.root, stmt.location): why for stmt in loop.body}
        return width

    def _with_added_vectors(self, loop: ir.For, lanes: int) -> ir.Body | None:
        """If only Lets and Stores follow a global atomic add, collect its terms and add them by vector atomics."""
        at = max((n for n, stmt in enumerate(loop.body) if not isinstance(stmt, ir.Let | ir.Store)), default=0)
        add = loop.body[at] if loop.body else None
        if not isinstance(add, ir.Atomic) or (add.op, add.order, add.buffer.scope) != ("add", "relaxed", "global"):
            return None
        if add.result is not None or add.buffer.dtype not in self.context.target.vector_atomics:
            return None
        is_alone = sum(access.buffer.root is add.buffer.root for access in ir.accesses(loop.body)) == 1
        if not is_alone or (width := self._width(add.buffer, add.indices, loop, lanes)) == 1:
            return None
        terms = local(f"{add.buffer.name}_terms", add.buffer.dtype, lanes)

        term = ir.Store(terms, (loop.var,), add.value, location=add.location)
        gather = replace(loop, body=(*loop.body[:at], term, *loop.body[at + 1 :]))
        adds = _moves(ref(add.buffer, add.indices, "rw"), terms, width, loop, add.location)
        return ir.Declare(terms), *(self._with_added_vectors(gather, lanes) or self._with_moves(gather, lanes)), *adds

    def _with_moves(self, loop: ir.For, lanes: int) -> ir.Body:
        simple = [stmt for stmt in loop.body if isinstance(stmt, ir.Let | ir.Store | ir.Atomic)]
        loads = [load for stmt in simple for expr in ir.exprs_of(stmt) for load in self._movable_loads(expr)]
        stores = [stmt for stmt in simple if isinstance(stmt, ir.Store)]
        places = [(ir.buffer_of(load), ir.operands(load)) for load in loads] + [(s.buffer, s.indices) for s in stores]
        everything = list(ir.accesses(loop.body))
        before: list[ir.Stmt] = []
        after: list[ir.Stmt] = []
        held: dict[Hashable, ir.Buffer] = {}
        for name, (buffer, indices) in {key_of_place(*place): place for place in places}.items():
            accesses = [access for access in everything if access.buffer.root is buffer.root]
            own = [stmt for stmt in stores if key_of_place(stmt.buffer, stmt.indices) == name]
            writes = any(access.writes for access in accesses)
            if writes and any(
                a.atomic or a.indices is None or key_of_place(a.buffer, a.indices) != name for a in accesses
            ):
                self._narrowed(1, buffer, loop, "one lane may use an element that another writes")
                continue
            is_local = buffer.scope == "local"  # then a move pays only if it narrows, or widens float8
            if is_local and not (writes or "float8" in buffer.dtype):
                continue
            dtype = _held_as(ir.load(buffer, indices), accesses, own, loop)
            if (is_local and dtype == buffer.dtype) or (width := self._width(buffer, indices, loop, lanes)) == 1:
                continue
            location = next(stmt.location for stmt in simple if buffer in ir.buffers_in([stmt]))
            held[name] = values = local(f"{buffer.name}_lanes", dtype, lanes)
            before.append(ir.Declare(values))
            if any(a.reads for a in accesses) or not own:
                before += _moves(ref(buffer, indices, "r"), values, width, loop, location)
            if writes:
                after += _moves(ref(buffer, indices, "w"), values, width, loop, location)

        def new_place(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Place | None:
            values = held.get(key_of_place(buffer, indices))
            return (values, [loop.var]) if values else None

        def converted(expr: ir.Expr) -> ir.Expr:
            children = ir.operands(expr)
            if ir.op_of(expr) == "cast" and ir.op_of(children[0]) == "load":
                place = new_place(ir.buffer_of(children[0]), ir.operands(children[0]))
                if place and place[0].dtype == ir.dtype_of(expr):
                    return ir.load(*place)
            return ir.with_operands(expr, [converted(child) for child in children])

        def unconverted(stmt: ir.Stmt) -> ir.Stmt:
            if isinstance(stmt, ir.Store) and (values := held.get(key_of_place(stmt.buffer, stmt.indices))):
                if values.dtype != stmt.buffer.dtype:
                    return replace(stmt, buffer=values, indices=(loop.var,), value=ir.operands(stmt.value)[0])
            return stmt

        body = redirect(map(unconverted, ir.map_exprs(loop.body, converted)), new_place) if held else loop.body
        return (*before, descend_knowing(replace(loop, body=body, kind="unroll"), self.facts, self.change), *after)


def _moves(place: ir.Ref, values: ir.Buffer, width: int, loop: ir.For, location: Location | None) -> ir.Body:
    """Moves `width` lanes at a time between `values` and each lane's `place`, whose mode says: load, store or add."""

    def move(piece: Any) -> list[ir.Stmt]:
        there = replace(place, indices=tuple(ir.substitute(i, {loop.var: piece * width}) for i in place.indices))
        if place.mode == "r":
            return [ir.Move(ref(values, [piece * width], "w"), there, width, location=location)]
        return [ir.Move(there, ref(values, [piece * width], "r"), width, place.mode == "rw", location=location)]

    return repeat("piece", values.size // width, move)


def _held_as(load: ir.Expr, accesses: list[ir.Access], stores: list[ir.Store], loop: ir.For) -> ir.DType:
    """The type in which the loop holds an element. Casts are left to the moves, which convert two at a time."""
    wide, writes = _widened_to(load, loop), [each.writes for each in accesses]
    if not any(writes):
        return wide or ir.dtype_of(load)
    narrows_last = len(stores) == 1 and not any(writes[:-1]) and _is_narrowing(stores[0].value)
    return ir.dtype("float32") if narrows_last and (len(accesses) == 1 or wide == "float32") else ir.dtype_of(load)


def _widened_to(load: ir.Expr, loop: ir.For) -> ir.DType | None:
    """The wider float to which every use casts a narrow load, if any."""
    if ir.dtype_of(load).bits > 16:
        return None
    nodes = [node for stmt in ir.walk(loop.body) for expr in ir.exprs_of(stmt) for node in ir.subexpressions(expr)]
    casts = [ir.dtype_of(node) for node in nodes if ir.op_of(node) == "cast" and ir.same(ir.operands(node)[0], load)]
    uses = sum(ir.op_of(node) == "load" and ir.same(node, load) for node in nodes)
    is_one_cast = len(casts) == uses and len(set(casts)) == 1
    return casts[0] if is_one_cast and casts[0].is_float and ir.dtype_of(load).bits < casts[0].bits <= 32 else None


def _is_narrowing(value: ir.Expr) -> bool:
    is_cast = ir.op_of(value) == "cast" and ir.dtype_of(ir.operands(value)[0]) == "float32"
    return is_cast and ir.dtype_of(value).is_float and ir.dtype_of(value).bits < 32


def vectorize(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    vectorizer = _Vectorizer(kernel, context)
    return replace(kernel, body=rewrite_knowing(kernel.body, vectorizer.facts, vectorizer.change))
