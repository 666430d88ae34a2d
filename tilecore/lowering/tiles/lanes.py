"""Holds in registers the elements that a vectorised loop's *lanes*, its iterations, load and store side by side."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from ... import ir
from ...errors import Location
from ...ir.expr import loads_with_certainty
from ...layout.choose import vector_widths
from ...layout.shared import CHUNK_BYTES, flatten
from ..analysis.masks import may_read_unmasked
from ..build import in_bounds, local, nodes_in, ref, repeat
from ..context import Context
from ..redirect import Place, key_of_place, redirect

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
class Segment:
    """Consecutive elements of a row, of which each lane takes `step`.

    `x[2 * j]` and `x[2 * j + 1]` share a segment with a step of 2, in which their *phases* are 0 and 1.
    """

    buffer: ir.Buffer
    starts: tuple[ir.Expr, ...]
    step: int
    share: int = 1  # the lanes that read one element, as two do of packed `x[j // 2]`

    def size(self, lanes: int) -> int:
        return lanes * self.step // self.share

    def moves(self, mode: ir.Mode, values: ir.Buffer, width: int, location: Location | None) -> ir.Body:
        """Moves `width` elements at a time between the segment and `values`. The mode says: load, store or add."""

        def move(piece: Any) -> list[ir.Stmt]:
            offset = ir.cast(ir.as_expr(piece * width), ir.dtype_of(self.starts[-1]))
            there = ref(self.buffer, [*self.starts[:-1], self.starts[-1] + offset], mode)
            if mode == "r":
                return [ir.Move(ref(values, [piece * width], "w"), there, width, location=location)]
            return [ir.Move(there, ref(values, [piece * width], "r"), width, mode == "rw", location=location)]

        return repeat("piece", values.size // width, move)


@dataclass(frozen=True, eq=False)
class Lanes:
    """A loop of constant length. `with_vectors` needs it to have no jump, fence or wait."""

    loop: ir.For
    facts: ir.Facts
    ever_written: Set[ir.Buffer]
    context: Context

    @property
    def count(self) -> int:
        return int(ir.value_of(self.loop.extent))

    @cached_property
    def _defined(self) -> set[ir.Var]:
        return ir.vars_defined([self.loop])

    @cached_property
    def _declared(self) -> set[ir.Buffer]:
        return {each.buffer for each in ir.find(self.loop.body, ir.Declare)}

    @cached_property
    def _written(self) -> set[ir.Buffer]:
        return ir.roots_written(self.loop.body)

    def with_vectors(self) -> ir.Body:
        """The loop, still marked as vectorised, between the moves that stand for its accesses."""
        return self._with_added_vectors() or self._with_moves()

    def is_invariant(self, expr: ir.Expr) -> bool:
        loaded = [ir.buffer_of(load) for load in ir.loads_in(expr)]
        is_steady = all(self._outlives(each) and each.root not in self._written for each in loaded)
        return is_steady and self._defined.isdisjoint(ir.free_vars(expr))

    def outside(self, expr: ir.Expr) -> ir.Expr | None:
        """The expression in a form that can stand before the loop, if all lanes give it one value."""
        if not self.is_invariant(simpler := self.facts.simplify(expr)):
            return None
        return first if self.is_invariant(first := ir.substitute(expr, {self.loop.var: 0})) else simpler

    def common_loads(self) -> dict[Hashable, ir.Let]:
        """By place, a Let of each element of a tensor that all lanes load under a condition or a bounds check."""
        found, values = {}, (expr for stmt in self.loop.body for expr in ir.exprs_of(stmt))
        sure = {ir.key_of(load) for expr in values for load, is_sure in loads_with_certainty(expr) if is_sure}
        for (name, _), (buffer, indices, location) in self._sure_places(self.loop.body).items():
            if buffer.scope == "global" and self.is_invariant(load := ir.load(buffer, indices)):
                if ir.key_of(load) not in sure or in_bounds(buffer, indices, self.facts):
                    found[name] = ir.Let(ir.var(f"{buffer.name}_element", buffer.dtype), load, location=location)
        return found

    def _outlives(self, buffer: ir.Buffer) -> bool:
        return buffer.root not in self._declared and self._defined.isdisjoint(buffer.dynamic_sizes)

    def _movable_loads(self, expr: ir.Expr) -> Iterator[ir.Expr]:
        """The loads safe to hoist: those always evaluated, and harmless ones."""
        return (load for load, is_sure in loads_with_certainty(expr) if is_sure or self._is_harmless(load))

    def _is_harmless(self, load: ir.Expr) -> bool:
        """Whether it reads a tensor that is never written, or a shared tile that the loop does not write."""
        if (root := ir.buffer_of(load).root).scope == "shared":
            return root not in self._written and may_read_unmasked(load, self.facts, self.context)
        is_steady = self.context.can_align(root) and root not in self.ever_written
        return is_steady and not any(map(ir.loads_in, ir.operands(load)))

    def step_of(self, indices: tuple[ir.Expr, ...] | None) -> int:
        """By how much the last index grows from lane to lane. 0 if that is not a known constant."""
        if not indices or (lane := self.loop.var) not in ir.free_vars(last := indices[-1]):
            return 0
        start = ir.substitute(last, {lane: 0})
        step = ir.value_of(self.facts.simplify(ir.substitute(last, {lane: 1}) - start)) or 0
        return int(step) if self.facts.proves(ir.make("eq", last - start - lane * step, 0)) else 0

    def segment_of(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> tuple[Segment, int] | str:
        """The segment that an access walks through, and its phase there. Else the reason why it has none."""
        starts = [ir.substitute(index, {self.loop.var: 0}) for index in indices]
        if not (indices and self._outlives(buffer) and all(map(self.is_invariant, starts))):
            return "each element's index is loaded or named by itself"
        if all(self.is_invariant(self.facts.simplify(index)) for index in indices[:-1]):
            if self.facts.proves(ir.make("eq", indices[-1] - starts[-1] - self.loop.var, 0)):
                return Segment(buffer, tuple(starts), 1), 0
            if buffer.scope != "local" and (step := self.step_of(indices)) in _STEPS:
                if (phase := ir.value_of(self.facts.simplify(starts[-1] % step))) is not None:
                    return Segment(buffer, (*starts[:-1], self.facts.simplify(starts[-1] - phase)), step), phase
            is_input = buffer.scope == "global" and buffer.root not in self._written
            for share in (n for n in _STEPS if is_input and self.count % (2 * n) == 0):
                if self.facts.proves(ir.make("eq", indices[-1] - starts[-1] - self.loop.var // share, 0)):
                    return Segment(buffer, tuple(starts), 1, share), 0
        return _NOT_NEIGHBOURS if self.loop.var in ir.free_vars_of_all(indices) else ""

    def _width(self, segment: Segment) -> int:
        """How many of the segment's elements one move can carry."""
        buffer = segment.buffer
        widths = vector_widths(segment.size(self.count), self.context.target.vector_bytes * 8 // buffer.dtype.bits)
        if buffer.scope == "local":
            return widths[0]
        is_aligned = partial(aligned_run, buffer, segment.starts, facts=self.facts, context=self.context)
        if (width := next((n for n in widths[:-1] if is_aligned(n, tests_address=True)), 1)) < widths[0]:
            if ir.value_of(buffer.element_strides[-1]) != 1:
                self.narrowed(buffer, "its last stride is not known to be 1")
            else:
                self.narrowed(buffer, "a run's start is not known to be aligned; T.assume can say so")
        return width

    def _avoids(self, access: ir.Access, segment: Segment) -> bool:
        """Whether the access stays outside the segment in every lane, as `x[j + 64]` does beside `x[j]`."""
        if access.buffer is not segment.buffer or access.atomic or access.indices is None:
            return False
        if access.buffer.strides is not None and not all(map(ir.same, access.indices[:-1], segment.starts)):
            return False  # its rows may overlap
        sizes = [1] * (len(segment.starts) - 1) + [segment.size(self.count)]
        for index, start, size in zip(access.indices, segment.starts, sizes, strict=True):
            if self.is_invariant(ir.substitute(index, {self.loop.var: 0})):
                gap = self.facts.simplify(ir.cast(index, "int64") - ir.cast(start, "int64"))
                if self.facts.proves(gap < 0) or self.facts.proves(gap >= size):
                    return True
        return False

    def narrowed(self, buffer: ir.Buffer, why: str) -> None:
        """Record for `explain()` why the access is no wider."""
        if buffer.scope == "global" and why:
            self.context.narrow |= {(buffer.root, stmt.location): why for stmt in self.loop.body}

    def _with_added_vectors(self) -> ir.Body | None:
        """If only Lets and Stores follow a global atomic add, collect its terms and add them by vector atomics."""
        at = max((n for n, stmt in enumerate(self.loop.body) if not isinstance(stmt, ir.Let | ir.Store)), default=0)
        add = self.loop.body[at] if self.loop.body else None
        if not isinstance(add, ir.Atomic) or (add.op, add.order, add.buffer.scope) != ("add", "relaxed", "global"):
            return None
        if add.result is not None or add.buffer.dtype not in self.context.target.vector_atomics:
            return None
        is_alone = sum(access.buffer.root is add.buffer.root for access in ir.accesses(self.loop.body)) == 1
        if isinstance(found := self.segment_of(add.buffer, add.indices), str):
            self.narrowed(add.buffer, found)
            return None
        if not is_alone or found[0].step > 1 or (width := self._width(found[0])) == 1:
            return None
        terms = local(f"{add.buffer.name}_terms", add.buffer.dtype, self.count)

        term = ir.Store(terms, (self.loop.var,), add.value, location=add.location)
        gather = replace(self.loop, body=(*self.loop.body[:at], term, *self.loop.body[at + 1 :]))
        adds = found[0].moves("rw", terms, width, add.location)
        return ir.Declare(terms), *replace(self, loop=gather).with_vectors(), *adds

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

    def _with_moves(self) -> ir.Body:
        """Holds in a local array each segment that the lanes cover, and that no other access of theirs can meet."""
        sure, everything = self._sure_places(self.loop.body), list(ir.accesses(self.loop.body))
        groups: dict[Hashable, tuple[Segment, Location | None, dict[Hashable, int]]] = {}
        for (name, _), (buffer, indices, location) in sorted(sure.items(), key=lambda item: item[0][1]):
            is_read_local = buffer.scope == "local" and buffer.root not in self._written
            if buffer.scope == "fragment" or (is_read_local and "float8" not in buffer.dtype):
                continue  # a move from registers pays only if it widens float8; only a trial still has fragments
            if isinstance(found := self.segment_of(buffer, indices), str):
                self.narrowed(buffer, found)
                continue
            segment, phase = found
            key = (key_of_place(buffer, segment.starts), segment.step) if segment.step > 1 else name
            groups.setdefault(key, (segment, location, {}))[2][name] = phase
        before: list[ir.Stmt] = []
        after: list[ir.Stmt] = []
        inside: list[ir.Expr] = []
        held: dict[Hashable, Place] = {}
        for segment, location, phases in groups.values():
            buffer = segment.buffer
            accesses = [each for each in everything if each.buffer.root is buffer.root]
            own = [each for each in accesses if _name_of(each) in phases]
            writes, stored = any(each.writes for each in own), {phases[n] for n in phases if (n, True) in sure}
            rivals = [each for each in accesses if _name_of(each) not in phases and (writes or each.writes)]
            if not all(self._avoids(each, segment) for each in rivals):
                self.narrowed(buffer, "one lane may use an element that another writes")
                continue
            if len(stored if writes else set(phases.values())) < segment.step:
                self.narrowed(buffer, _NOT_NEIGHBOURS if segment.step > 1 else "only some lanes may store")
                continue
            dtypes = {_held_as([each for each in own if _name_of(each) == name], self.loop) for name in phases}
            dtype = dtypes.pop() if len(dtypes) == 1 and len(phases) == segment.step else buffer.dtype
            if (buffer.scope == "local" and dtype == buffer.dtype) or (width := self._width(segment)) == 1:
                continue
            values = local(f"{buffer.name}_lanes", dtype, segment.size(self.count))
            if buffer.scope == "global" and writes and self._reads_back(own):
                # A store outside a tensor is dropped, and reads back as zero. One to `values` would not be.
                is_short = self.context.has_short_offsets(buffer)
                tests = in_bounds(buffer, segment.starts, self.facts, values.size, is_short=is_short)
                if tests and ir.contains(self.loop.body, ir.Call):  # the test would part the threads of a shuffle
                    self.narrowed(buffer, "it is read back, may be out of bounds, and the loop holds a call")
                    continue
                inside += tests
            first = self.loop.var * segment.step // segment.share
            held |= {name: (values, [first + phase]) for name, phase in phases.items()}
            before.append(ir.Declare(values))
            if any(each.reads for each in own):
                before += segment.moves("r", values, width, location)
            if writes:
                after += segment.moves("w", values, width, location)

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

        if not held:
            return (self.loop,)
        body = redirect(map(unconverted, ir.map_exprs(self.loop.body, converted)), new_place)
        moved = *before, replace(self.loop, body=body), *after
        return (ir.If(ir.all_of(inside), moved, (replace(self.loop, kind="unroll"),)),) if inside else moved

    def _reads_back(self, accesses: list[ir.Access]) -> bool:
        """Whether one of the accesses, which are in the order of the text, may read what another has written."""
        since = 0 if ir.contains(self.loop.body, ir.For, ir.While) else [each.writes for each in accesses].index(True)
        return any(each.reads for each in accesses[since:])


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
    nodes = nodes_in(loop.body)
    casts = [ir.dtype_of(node) for node in nodes if ir.op_of(node) == "cast" and ir.same(ir.operands(node)[0], load)]
    uses = sum(ir.op_of(node) == "load" and ir.same(node, load) for node in nodes)
    is_one_cast = len(casts) == uses and len(set(casts)) == 1
    return casts[0] if is_one_cast and casts[0].is_float and ir.dtype_of(load).bits < casts[0].bits <= 32 else None


def _is_narrowing(value: ir.Expr) -> bool:
    is_cast = ir.op_of(value) == "cast" and ir.dtype_of(ir.operands(value)[0]) == "float32"
    return is_cast and ir.dtype_of(value).is_float and ir.dtype_of(value).bits < 32
