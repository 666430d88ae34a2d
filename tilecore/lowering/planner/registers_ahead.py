"""Reads one iteration early what a pipelined loop loads straight into registers: scales, gates, masks and indices.

Left in place, such a load stalls each iteration for a whole trip to memory.

                                        gate_next = gate[0]
for k in T.Pipelined(n):                for k in T.Pipelined(n):
    acc[i, j] *= gate[k]                    acc[i, j] *= gate_next
    ...                                     if k + 1 < n:
                                                gate_next = gate[k + 1]
                                            ...
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from ... import ir
from ...engines import QueueEngine
from ...ir.expr import loads_with_certainty
from ..analysis.names import Names
from ..analysis.streams import read_only_in, views_sized_in
from ..build import when
from ..context import Context, queue_engines
from ..tiles.preloads import held_in_registers
from .choose import NOT_AHEAD, WAIT

# The registers that each thread may give to one loop's loads. A producer warp's consumers have few to spare.
_BESIDE_A_QUEUE, _ELSEWHERE = 32, 8


class _Hoisted:
    """One of the loop's statements, reading registers wherever it had a load that can be worked out early."""

    def __init__(self, stmt: ir.Stmt, counter: ir.Var, steady: set[ir.Buffer], names: Names) -> None:
        self._counter, self._steady, self._names = counter, steady, names
        self.fetches: list[ir.Stmt] = []  # fill the registers for iteration `counter`
        self.is_packed = False
        self.stmt = self._visit(stmt, (), ())

    def _known(self, expr: ir.Expr, loops: tuple[ir.For, ...]) -> ir.Expr | None:
        """The expression with the loop's names written out, if it then needs nothing that the loop computes."""
        is_steady = all(ir.buffer_of(load).root in self._steady for load in ir.loads_in(expr))
        return self._names.written_out(expr, loops) if is_steady else None

    def _held(self, load: ir.Expr, conditions: tuple[ir.Expr, ...], loops: tuple[ir.For, ...]) -> ir.Expr:
        held, fetch = held_in_registers(load, conditions, loops, "next")
        self.fetches += fetch
        lanes = {each.var for each in loops if each.kind == "vectorized"}
        self.is_packed |= ir.dtype_of(load).bits < 32 and bool(lanes & ir.free_vars_of_all(ir.operands(load)[-1:]))
        return held

    def _visit(self, stmt: ir.Stmt, conditions: tuple[ir.Expr, ...], loops: tuple[ir.For, ...]) -> ir.Stmt:
        found = (each for expr in ir.exprs_of(stmt) for each in loads_with_certainty(expr))
        sure, held = {ir.key_of(load) for load, is_sure in found if is_sure}, dict[Hashable, ir.Expr]()

        def change(expr: ir.Expr) -> ir.Expr:
            if ir.op_of(expr) == "load" and (key := ir.key_of(expr)) in sure:
                if (load := self._known(expr, loops)) is not None and self._counter in ir.free_vars(load):
                    return held[key] if key in held else held.setdefault(key, self._held(load, conditions, loops))
            return ir.with_operands(expr, [change(child) for child in ir.operands(expr)])

        def inside(body: ir.Body, *more: ir.Expr, loops: tuple[ir.For, ...] = loops) -> ir.Body:
            return tuple(self._visit(each, (*conditions, *more), loops) for each in body)

        own = (access.buffer.root for access in ir.own_accesses(stmt) if access.indices is not None)
        new = stmt if self._steady.isdisjoint(own) else ir.map_operands(stmt, change)
        match stmt:
            case ir.Let(name, value):
                self._names.bind(name, self._known(value, loops))
            case ir.If(condition, then, otherwise) if (test := self._known(condition, loops)) is not None:
                assert isinstance(new, ir.If)
                return replace(new, then=inside(then, test), otherwise=inside(otherwise, ir.make("not", test)))
            case ir.For(kind="unroll" | "vectorized") if (ir.value_of(stmt.extent) or 0) > 0:
                return replace(stmt, body=inside(stmt.body, loops=(*loops, stmt)))
            case ir.Block():
                return ir.map_bodies(stmt, inside)
        return new

    @property
    def registers(self) -> int:
        return sum(each.size * max(each.dtype.bits // 32, 1) for each in ir.roots_written(self.fetches))


def _why_not(hoisted: _Hoisted, room: int, context: Context) -> str | None:
    if hoisted.is_packed:
        return "the assembler would wait for its narrow elements at once, to unpack them"
    if hoisted.registers > room:
        return f"it would take {hoisted.registers} registers of each thread, and the loop can spare {room}"
    if not context.options.allows("fragments_ahead"):
        return "it is turned off"
    return "registers are short" if context.falls_back("fragments_in_place") else None


def _explain(stmt: ir.Stmt, hoisted: _Hoisted, why: str | None, context: Context) -> None:
    """Replaces the planner's note on the load. For a shared tile that stays in place, the planner's says more."""
    if why and any(each.scope == "shared" for each in ir.roots_written([stmt])):
        return
    tensors = " and ".join(each.name for each in ir.buffers_in(hoisted.fetches) if each.scope == "global")
    outcome = f"{NOT_AHEAD}: {why}" if why else "runs one iteration ahead, in registers"
    context.notes[:] = [n for n in context.notes if n.location != stmt.location or NOT_AHEAD not in n.text]
    context.note("schedule", f"the load of {tensors} {outcome}", stmt.location, WAIT * bool(why))


def _with_loads_ahead(loop: ir.For, steady: set[ir.Buffer], room: int, context: Context) -> ir.Body:
    steady = steady - {view.root for view in views_sized_in((loop,))}
    names = Names(loop.body)
    first: list[ir.Stmt] = []
    body: list[ir.Stmt] = []
    for stmt in loop.body:
        hoisted = _Hoisted(stmt, loop.var, steady, names)
        if not hoisted.fetches:
            body.append(stmt)
        elif why := _why_not(hoisted, room, context):
            _explain(stmt, hoisted, why, context)
            body.append(stmt)
        else:
            _explain(stmt, hoisted, None, context)
            room -= hoisted.registers
            first += ir.substitute_in(hoisted.fetches, {loop.var: 0})
            later = when([loop.var + 1 < loop.extent], ir.substitute_in(hoisted.fetches, {loop.var: loop.var + 1}))
            body += hoisted.stmt, ir.Block("", later, location=stmt.location)
        if isinstance(stmt, ir.Block) and stmt.orders:  # it loads a later stage, which leaves its indices in the cache
            steady = steady - ir.roots_read([stmt])
    if not first:
        return (loop,)
    return ir.Block("", when([loop.extent > 0], first), location=loop.location), replace(loop, body=tuple(body))


def load_registers_ahead(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if not queue_engines(context) or kernel.starts_early or not context.options.allows("schedules"):
        return kernel
    channels = context.plan.channels if context.plan else ()
    queued = {each.loop.var for each in channels if each.loop and isinstance(each.engine, QueueEngine)}
    # A producer has no registers to spare, and a role of the program's own may have given them away.
    others = {*ir.walk(each for each in ir.find(kernel.body, ir.Role) if each.name != "consumers")}
    steady = set(filter(read_only_in(kernel), ir.roots_read(kernel.body)))

    def change(loop: ir.Stmt) -> ir.Body | None:
        if not isinstance(loop, ir.For) or not loop.stages or ir.value_of(loop.extent) == 1:
            return None
        if any(each.stages for each in ir.find(loop.body, ir.For)) or ir.contains(loop.body, ir.Jump, ir.While):
            return None
        if loop.var in queued:
            return _with_loads_ahead(loop, steady, _BESIDE_A_QUEUE, context)
        return None if loop in others else _with_loads_ahead(loop, steady, _ELSEWHERE, context)

    return replace(kernel, body=ir.rewrite(kernel.body, change))
