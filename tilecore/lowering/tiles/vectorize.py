"""Turns a vectorised loop's accesses into wide moves before and after it. A *lane* here is one of its iterations."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Set
from dataclasses import dataclass, replace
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
_MOST_NODES = 2048  # in a serial loop, once it is vectorised and so unrolled
_MOST_BRANCHES = 2  # that leave a loop; each doubles its code
_STEPS = (2, 4, 8)
_NOT_NEIGHBOURS = "a thread's elements are not neighbours"
_Places = dict[tuple[Hashable, bool], tuple[ir.Buffer, tuple[ir.Expr, ...], Location | None]]  # by (place, is a store)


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


@dataclass(frozen=True, eq=False)
class _Window:
    """Consecutive elements of a row, of which each lane takes `step`.

    `x[2 * j]` and `x[2 * j + 1]` share a window with a step of 2, in which their *phases* are 0 and 1.
    """

    buffer: ir.Buffer
    starts: tuple[ir.Expr, ...]
    step: int

    def moves(self, mode: ir.Mode, values: ir.Buffer, width: int, location: Location | None) -> ir.Body:
        """Moves `width` elements at a time between the window and `values`. The mode says: load, store or add."""

        def move(piece: Any) -> list[ir.Stmt]:
            offset = ir.cast(ir.as_expr(piece * width), ir.dtype_of(self.starts[-1]))
            there = ref(self.buffer, [*self.starts[:-1], self.starts[-1] + offset], mode)
            if mode == "r":
                return [ir.Move(ref(values, [piece * width], "w"), there, width, location=location)]
            return [ir.Move(there, ref(values, [piece * width], "r"), width, mode == "rw", location=location)]

        return repeat("piece", values.size // width, move)


class Vectorizer:
    def __init__(self, facts: ir.Facts, ever_written: Set[ir.Buffer], varying: Set[ir.Var], context: Context) -> None:
        """`varying` has the variables that tell one thread from another."""
        self.context, self.facts, self._ever_written, self._varying = context, facts, ever_written, varying

    def change(self, stmt: ir.Stmt) -> Iterable[ir.Stmt] | None:
        if not isinstance(stmt, ir.For):
            return None
        lanes = ir.value_of(stmt.extent) or 0
        if stmt.kind != "vectorized":
            if not self._walks_along_a_tensor(stmt, lanes):
                return None
            wide = self.rewrite([replace(stmt, kind="vectorized")])
            return wide if ir.contains(wide, ir.Move) else None
        if lanes < 2 or ir.contains(stmt.body, ir.Jump) or (lanes > _MOST_LANES and lanes % 2):
            return [descend_knowing(replace(stmt, kind="serial"), self.facts, self.change)]
        if lanes > _MOST_LANES:
            width = vector_widths(lanes, _MOST_LANES)[0]
            lane = ir.var("v")

            def run(number: Any) -> list[ir.Stmt]:
                body = ir.substitute_in(stmt.body, {stmt.var: number * width + lane})
                return [ir.For(lane, ir.const(width), body, "vectorized")]

            return self.rewrite(repeat("run", lanes // width, run, "serial"))
        if any(map(may_order_memory, ir.walk(stmt.body))):
            for buffer in ir.buffers_in(stmt.body):
                self._narrowed(buffer, stmt, "the loop may hold a fence or a wait")
            return [self._scalar(stmt)]
        self.facts.bind_range(stmt.var, lanes)
        outside = partial(self._lane_outside, lane=stmt.var, lanes=lanes)
        loop = replace(stmt, body=ir.map_exprs(stmt.body, outside))
        hoisted = self._with_invariants_outside(loop, lanes)
        return hoisted or self._with_added_vectors(loop, lanes) or self._with_moves(loop, lanes)

    def rewrite(self, body: Iterable[ir.Stmt]) -> ir.Body:
        return rewrite_knowing(body, self.facts, self.change)

    def _scalar(self, loop: ir.For) -> ir.Stmt:
        return descend_knowing(replace(loop, kind="unroll"), self.facts, self.change)

    def _walks_along_a_tensor(self, loop: ir.For, trips: int) -> bool:
        """Whether a short, plain serial loop takes neighbouring elements of a tensor, and so is worth vectorising."""
        if loop.kind == "rolled" or trips % 2 or not 0 < trips <= _MOST_LANES or self.context.target.warp_size == 1:
            return False
        if not all(isinstance(each, ir.Let | ir.Store | ir.Declare | ir.If) for each in ir.walk(loop.body)):
            return False
        rows = [(a.buffer, a.indices) for a in ir.accesses(loop.body) if a.buffer.scope == "global" and a.indices]
        if any(each.root in self._ever_written - ir.roots_written(loop.body) for each, _ in rows):
            return False  # the assembler would take what the thread has just stored from its registers
        # A table that all threads read alike gains nothing, and would have to be aligned.
        walks = (self._window(*row, loop) for row in rows if self._varying & ir.free_vars_of_all(row[1]))
        if all(isinstance(each, str) for each in walks) or not self.context.options.allows("serial_vectors"):
            return False
        nodes = (node for stmt in ir.walk(loop.body) for expr in ir.exprs_of(stmt) for node in ir.subexpressions(expr))
        return loop.kind == "unroll" or trips * sum(1 for _ in nodes) <= _MOST_NODES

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
        """Move a Let out of the loop, or a branch that all lanes take alike: each arm then gets a copy of the loop."""
        branches = [each for each in loop.body if isinstance(each, ir.If) and self._stores_a_window(each, loop)]
        for at, stmt in enumerate(loop.body):

            def having(body: ir.Body, at: int = at) -> ir.For:
                return replace(loop, body=(*loop.body[:at], *body, *loop.body[at + 1 :]))

            if isinstance(stmt, ir.Let) and (at == 0 or not ir.dtype_of(stmt.var).is_float):
                if self._is_invariant(self.facts.simplify(stmt.value), loop):
                    return self.rewrite([replace(stmt, value=ir.substitute(stmt.value, {loop.var: 0})), having(())])
            is_worth = len(loop.body) == 1 or (stmt in branches and len(branches) <= _MOST_BRANCHES)
            if isinstance(stmt, ir.If) and is_worth and (found := self._for_all(stmt.condition, loop, lanes)):
                condition, is_exact = found
                rest = [each for each in [having(stmt.otherwise)] if is_exact and each.body]
                (branch,) = self.rewrite([ir.If(condition, (having(stmt.then),), tuple(rest))])
                assert isinstance(branch, ir.If)
                return (branch if is_exact else replace(branch, otherwise=(self._scalar(loop),)),)
        return None

    def _stores_a_window(self, stmt: ir.Stmt, loop: ir.For) -> bool:
        stores = (each for each in ir.find([stmt], ir.Store) if each.buffer.scope == "global")
        return not all(isinstance(self._window(each.buffer, each.indices, loop), str) for each in stores)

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

    def _window(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], loop: ir.For) -> tuple[_Window, int] | str:
        """The window that an access walks through, and its phase there. Else the reason why it has none."""
        starts = [ir.substitute(index, {loop.var: 0}) for index in indices]
        if not indices or not all(self._is_invariant(start, loop) for start in starts):
            return "each element's index is loaded or named by itself"
        if all(self._is_invariant(self.facts.simplify(index), loop) for index in indices[:-1]):
            if self.facts.proves(ir.make("eq", indices[-1] - starts[-1] - loop.var, 0)):
                return _Window(buffer, tuple(starts), 1), 0
            step = ir.value_of(self.facts.simplify(ir.substitute(indices[-1], {loop.var: 1}) - starts[-1]))
            is_strided = step in _STEPS and buffer.scope != "local"
            if is_strided and self.facts.proves(ir.make("eq", indices[-1] - starts[-1] - loop.var * step, 0)):
                if (phase := ir.value_of(self.facts.simplify(starts[-1] % step))) is not None:
                    return _Window(buffer, (*starts[:-1], self.facts.simplify(starts[-1] - phase)), step), phase
        return _NOT_NEIGHBOURS if loop.var in ir.free_vars_of_all(indices) else ""

    def _width(self, window: _Window, loop: ir.For, lanes: int) -> int:
        """How many of the window's elements one move can carry."""
        buffer = window.buffer
        widths = vector_widths(lanes * window.step, self.context.target.vector_bytes * 8 // buffer.dtype.bits)
        if buffer.scope == "local":
            return widths[0]
        is_aligned = partial(aligned_run, buffer, window.starts, facts=self.facts, context=self.context)
        if (width := next((n for n in widths[:-1] if is_aligned(n, tests_address=True)), 1)) < widths[0]:
            if ir.value_of(buffer.element_strides[-1]) != 1:
                self._narrowed(buffer, loop, "its last stride is not known to be 1")
            else:
                self._narrowed(buffer, loop, "a run's start is not known to be aligned; T.assume can say so")
        return width

    def _avoids(self, access: ir.Access, window: _Window, loop: ir.For, lanes: int) -> bool:
        """Whether the access stays outside the window in every lane, as `x[j + 64]` does beside `x[j]`."""
        if access.buffer is not window.buffer or access.atomic or access.indices is None:
            return False
        sizes = [1] * (len(window.starts) - 1) + [lanes * window.step]
        for index, start, size in zip(access.indices, window.starts, sizes, strict=True):
            if self._is_invariant(ir.substitute(index, {loop.var: 0}), loop):
                gap = self.facts.simplify(ir.cast(index, "int64") - ir.cast(start, "int64"))
                if self.facts.proves(gap < 0) or self.facts.proves(gap >= size):
                    return True
        return False

    def _narrowed(self, buffer: ir.Buffer, loop: ir.For, why: str) -> None:
        """Record for `explain()` why the access is no wider."""
        if buffer.scope == "global" and why:
            self.context.narrow |= {(buffer.root, stmt.location): why for stmt in loop.body}

    def _with_added_vectors(self, loop: ir.For, lanes: int) -> ir.Body | None:
        """If only Lets and Stores follow a global atomic add, collect its terms and add them by vector atomics."""
        at = max((n for n, stmt in enumerate(loop.body) if not isinstance(stmt, ir.Let | ir.Store)), default=0)
        add = loop.body[at] if loop.body else None
        if not isinstance(add, ir.Atomic) or (add.op, add.order, add.buffer.scope) != ("add", "relaxed", "global"):
            return None
        if add.result is not None or add.buffer.dtype not in self.context.target.vector_atomics:
            return None
        is_alone = sum(access.buffer.root is add.buffer.root for access in ir.accesses(loop.body)) == 1
        if isinstance(found := self._window(add.buffer, add.indices, loop), str):
            self._narrowed(add.buffer, loop, found)
            return None
        if not is_alone or found[0].step > 1 or (width := self._width(found[0], loop, lanes)) == 1:
            return None
        terms = local(f"{add.buffer.name}_terms", add.buffer.dtype, lanes)

        term = ir.Store(terms, (loop.var,), add.value, location=add.location)
        gather = replace(loop, body=(*loop.body[:at], term, *loop.body[at + 1 :]))
        adds = found[0].moves("rw", terms, width, add.location)
        return ir.Declare(terms), *(self._with_added_vectors(gather, lanes) or self._with_moves(gather, lanes)), *adds

    def _sure_places(self, body: ir.Body) -> _Places:
        """The loads that can be made before the body, and the stores that it makes on every path."""
        found: _Places = {}
        for stmt in body:
            if isinstance(stmt, ir.Let | ir.Store | ir.Atomic | ir.If):
                loads = (load for expr in ir.exprs_of(stmt) for load in self._movable_loads(expr))
                places = [(ir.buffer_of(load), ir.operands(load), False) for load in loads]
                places += [(stmt.buffer, stmt.indices, True)] if isinstance(stmt, ir.Store) else []
                for buffer, indices, is_store in places:
                    found.setdefault((key_of_place(buffer, indices), is_store), (buffer, indices, stmt.location))
            if isinstance(stmt, ir.For) and (ir.value_of(stmt.extent) or 0) > 0:
                inner = self._sure_places(stmt.body).items()
                found = {key: place for key, place in inner if stmt.var not in ir.free_vars_of_all(place[1])} | found
            if isinstance(stmt, ir.If) and stmt.otherwise:
                then, otherwise = map(self._sure_places, (stmt.then, stmt.otherwise))
                found |= {key: place for key, place in then.items() if key in otherwise and key not in found}
        return found

    def _with_moves(self, loop: ir.For, lanes: int) -> ir.Body:
        """Holds in a local array each window that the lanes cover, and that no other access of theirs can meet."""
        sure, everything = self._sure_places(loop.body), list(ir.accesses(loop.body))
        groups: dict[Hashable, tuple[_Window, Location | None, dict[Hashable, int]]] = {}
        for (name, _), (buffer, indices, location) in sorted(sure.items(), key=lambda item: item[0][1]):
            is_read_local = buffer.scope == "local" and buffer.root not in ir.roots_written(loop.body)
            if buffer.scope == "fragment" or (is_read_local and "float8" not in buffer.dtype):
                continue  # a move from registers pays only if it widens float8; only a trial still has fragments
            if isinstance(found := self._window(buffer, indices, loop), str):
                self._narrowed(buffer, loop, found)
                continue
            window, phase = found
            key = (key_of_place(buffer, window.starts), window.step) if window.step > 1 else name
            groups.setdefault(key, (window, location, {}))[2][name] = phase
        before: list[ir.Stmt] = []
        after: list[ir.Stmt] = []
        held: dict[Hashable, Place] = {}
        for window, location, phases in groups.values():
            buffer = window.buffer
            accesses = [each for each in everything if each.buffer.root is buffer.root]
            own = [each for each in accesses if _name_of(each) in phases]
            writes, stored = any(each.writes for each in own), {phases[n] for n in phases if (n, True) in sure}
            rivals = [each for each in accesses if _name_of(each) not in phases and (writes or each.writes)]
            if not all(self._avoids(each, window, loop, lanes) for each in rivals):
                self._narrowed(buffer, loop, "one lane may use an element that another writes")
                continue
            if window.step > 1 and len(stored if writes else set(phases.values())) < window.step:
                self._narrowed(buffer, loop, _NOT_NEIGHBOURS)
                continue
            dtypes = {_held_as([each for each in own if _name_of(each) == name], loop) for name in phases}
            dtype = dtypes.pop() if len(dtypes) == 1 and len(phases) == window.step else buffer.dtype
            if (buffer.scope == "local" and dtype == buffer.dtype) or (width := self._width(window, loop, lanes)) == 1:
                continue
            values = local(f"{buffer.name}_lanes", dtype, lanes * window.step)
            held |= {name: (values, [loop.var * window.step + phase]) for name, phase in phases.items()}
            before.append(ir.Declare(values))
            if any(each.reads for each in own) or not stored:
                before += window.moves("r", values, width, location)
            if writes:
                after += window.moves("w", values, width, location)

        def new_place(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Place | None:
            return held.get(key_of_place(buffer, indices))

        def converted(expr: ir.Expr) -> ir.Expr:
            children = ir.operands(expr)
            if ir.op_of(expr) == "cast" and ir.op_of(children[0]) == "load":
                place = new_place(ir.buffer_of(children[0]), ir.operands(children[0]))
                if place and place[0].dtype == ir.dtype_of(expr):
                    return ir.load(*place)
            return ir.with_operands(expr, [converted(child) for child in children])

        def unconverted(stmt: ir.Stmt) -> ir.Stmt:
            if isinstance(stmt, ir.Store) and (place := new_place(stmt.buffer, stmt.indices)):
                if place[0].dtype != stmt.buffer.dtype:
                    return replace(stmt, buffer=place[0], indices=tuple(place[1]), value=ir.operands(stmt.value)[0])
            return stmt

        body = redirect(map(unconverted, ir.map_exprs(loop.body, converted)), new_place) if held else loop.body
        return (*before, self._scalar(replace(loop, body=body)), *after)


def _name_of(access: ir.Access) -> Hashable:
    return None if access.atomic or access.indices is None else key_of_place(access.buffer, access.indices)


def _held_as(accesses: list[ir.Access], loop: ir.For) -> ir.DType:
    """The type in which the loop holds one element. Casts are left to the moves, which convert two at a time."""
    load, name = ir.load(accesses[0].buffer, accesses[0].indices or ()), _name_of(accesses[0])
    wide, writes = _widened_to(load, loop), [each.writes for each in accesses]
    if not any(writes):
        return wide or ir.dtype_of(load)
    stores = [s for s in loop.body if isinstance(s, ir.Store) and key_of_place(s.buffer, s.indices) == name]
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
    vectorizer = Vectorizer(context.facts(kernel), roots_changed(kernel.body), {kernel.thread_var}, context)
    return replace(kernel, body=vectorizer.rewrite(kernel.body))
