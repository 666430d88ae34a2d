"""Turns indices into offsets, and guards each access to global memory that may fall outside its tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ... import ir
from ...errors import ProgramError
from ...ir.arith import DIVISIONS
from ...ir.expr import widened
from ...layout.shared import flatten, unflatten
from ..build import descend_knowing, in_bounds, local, repeat, rewrite_knowing, store, when
from ..context import Context
from ..tiles.memory_layouts import keeps_runs
from .undefined import clamped_shift, is_shift_count, nonzero


class _Addresser:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self.context, self.facts, self._safe_values = context, context.facts(kernel), kernel.safe_values
        self._is_short = cache(lambda buffer: buffer.scope != "global" or context.has_short_offsets(buffer))

    def _indices(self, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> list[ir.Expr]:
        if not self._is_short(buffer):
            return [widened(index) for index in indices]
        # An index of another type may be out of range in ways that a cast to 32 bits would hide from the guard.
        fits = ("int32", "int16", "int8", "int4", "uint16", "uint8", "uint4", "bool")
        return [ir.cast(i, "int32" if buffer.scope != "global" or ir.dtype_of(i) in fits else "int64") for i in indices]

    def _guard(self, buffer: ir.Buffer, indices: Sequence[ir.Expr], count: int = 1) -> list[ir.Expr]:
        if buffer.scope != "global":
            return []
        checks = in_bounds(buffer, self._indices(buffer, indices), self.facts, count, is_short=self._is_short(buffer))
        return [self.expr(each) for each in checks]

    def _offset(self, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        if not indices:
            return () if buffer.scope == "local" and buffer.base is None else (ir.const(0),)
        indices = self._indices(buffer, indices)
        if buffer.root in self.context.index_maps:
            view, mapping, shape = self.context.index_maps[buffer.root]
            indices = indices if view is buffer else unflatten(flatten(indices, buffer.shape), view.shape)
            position = [
                ir.substitute(part, dict(zip(mapping.indices, indices, strict=True))) for part in mapping.position
            ]
            offset = flatten(self._indices(buffer, position), shape)
        elif buffer.scope == "shared":
            offset = self.context.shared_layout(buffer).offset(buffer, indices, self.facts)
            return (self.expr(offset),)
        else:
            size: Callable[[Any], Any] = (lambda each: each) if self._is_short(buffer) else widened
            strides = buffer.strides or ir.row_major_strides([size(extent) for extent in buffer.shape])
            offset = sum(index * size(stride) for index, stride in zip(indices, strides, strict=True))
        return (self.expr(self.facts.simplify(offset)),)

    def _safe_value(self, buffer: ir.Buffer) -> ir.Expr:
        return ir.cast(self._safe_values.get(buffer, ir.const(0, buffer.dtype)), buffer.dtype)

    def expr(self, expr: ir.Expr) -> ir.Expr:
        op, children = ir.op_of(expr), ir.operands(expr)
        if op == "load":
            buffer = ir.buffer_of(expr)
            load, guard = ir.load(buffer, self._offset(buffer, children)), self._guard(buffer, children)
            return ir.make("select", ir.all_of(guard), load, self._safe_value(buffer)) if guard else load
        if op == "select":
            condition = self.facts.simplify(children[0])
            if (known := ir.value_of(condition)) is not None:
                return self.expr(children[1 if known else 2])
            with self.facts.assuming(condition):
                chosen = self.expr(children[1])
            with self.facts.assuming(ir.make("not", condition)):
                otherwise = self.expr(children[2])
            return ir.make("select", self.expr(condition), chosen, otherwise)
        if op in DIVISIONS and ir.dtype_of(expr).is_integer:
            divisor = ir.value_of(children[1])
            is_shift = divisor is not None and divisor > 0 and divisor & (divisor - 1) == 0
            if op == "floormod" and divisor and not is_shift and self._is_barely_beyond(children[0], divisor):
                return self.expr(children[0])
            if not is_shift and all(self.facts.bounds(child)[0] >= 0 for child in children):
                op = op.removeprefix("floor")
            dividend, by = map(self.expr, children)
            return ir.make(op, dividend, nonzero(by, self.facts.bounds(children[1])))
        if op in ("shl", "shr") and not is_shift_count(children[1], self.facts):
            return clamped_shift(op, *map(self.expr, children))
        return ir.with_operands(expr, [self.expr(child) for child in children]) if children else expr

    def _is_barely_beyond(self, index: ir.Expr, limit: int) -> bool:
        """Whether only a tile's overhang would take it past the limit, and a mask such as `if p < n` hides that."""
        low, high = self.facts.bounds(index)
        return low >= 0 and limit <= high < 2 * limit and self.facts.proves_below(index, limit)

    def _ref(self, argument: Any) -> Any:
        if isinstance(argument, ir.Ref) and argument.buffer in self.context.addresses:
            return self.context.addresses[argument.buffer] + self._offset(argument.buffer, argument.indices)[0]
        if isinstance(argument, ir.Ref):
            return replace(argument, indices=self._offset(argument.buffer, argument.indices))
        if ir.is_expr(argument):
            return self.expr(self.facts.simplify(argument))
        return argument

    def change(self, stmt: ir.Stmt) -> Iterable[ir.Stmt]:
        if isinstance(stmt, ir.Assume):
            return []
        if isinstance(stmt, ir.Declare) and stmt.buffer in self.context.raw_addresses:
            self.context.raw_addresses[stmt.buffer] = stmt.address  # a peeled iteration has its own address variable
        if isinstance(stmt, ir.Store | ir.Atomic):
            return self._guarded_update(stmt)
        if isinstance(stmt, ir.Move):
            return self._guarded_move(stmt)
        if isinstance(stmt, ir.Call):
            for run in ir.find_operands([stmt], ir.Ref):
                if run.span and run.buffer.scope == "shared" and not keeps_runs(run.buffer, run.span, self.context):
                    layout = f"the T.Layout of {run.buffer.root.name}"
                    raise ProgramError(
                        f"this moves {run.span} neighbours at once, which {layout} keeps apart", stmt.location
                    )
            return [replace(stmt, args=tuple(map(self._ref, stmt.args)))]
        if isinstance(stmt, ir.If):
            stmt = replace(stmt, condition=self.facts.simplify(stmt.condition))
            if (known := ir.value_of(stmt.condition)) is not None:
                taken = rewrite_knowing(stmt.then if known else stmt.otherwise, self.facts, self.change)
                return [ir.Block("", taken)] if taken else []
        if isinstance(stmt, ir.For):
            stmt = replace(stmt, extent=self.facts.simplify(stmt.extent))
        return [ir.map_operands(descend_knowing(stmt, self.facts, self.change), self.expr)]

    def _guarded_update(self, stmt: ir.Store | ir.Atomic) -> ir.Body:
        guard = self._guard(stmt.buffer, stmt.indices)
        value = None if stmt.value is None else self.expr(stmt.value)
        new = replace(stmt, indices=self._offset(stmt.buffer, stmt.indices), value=value)
        if not guard or isinstance(new, ir.Store) or new.result is None:
            return when(guard, [new])
        found, inner = local("found", stmt.buffer.dtype), ir.var("old", stmt.buffer.dtype)
        return (
            ir.Declare(found),
            store(found, [], self._safe_value(stmt.buffer)),
            *when(guard, [replace(new, result=inner), store(found, [], inner)]),
            ir.Let(new.result, ir.load(found, [])),
        )

    def _guarded_move(self, move: ir.Move) -> ir.Body:
        """Guard a vector move between registers and memory. Out of bounds or unaligned, it goes element by element."""
        new = replace(move, dst=self._ref(move.dst), src=self._ref(move.src))
        memory = move.dst if move.src.buffer.scope == "local" else move.src
        guard = self._guard(memory.buffer, memory.indices, move.count)
        is_aligned = self.context.alignment_test(memory.buffer, max(move.count * memory.buffer.dtype.bits // 8, 1))
        if not (guard := guard if is_aligned is None else [is_aligned, *guard]):
            return (new,)
        ends = memory.indices[-1], memory.buffer.shape[-1]
        all_or_none = is_aligned is None and all(self.facts.is_multiple(n, move.count) for n in ends)

        def element(lane: Any) -> list[ir.Stmt]:
            dst, src = ([*end.indices[:-1], end.indices[-1] + lane] for end in (move.dst, move.src))
            if move.adds:
                return [ir.Atomic("add", move.dst.buffer, tuple(dst), ir.load(move.src.buffer, src))]
            value = self._safe_value(move.src.buffer) if all_or_none else ir.load(move.src.buffer, src)
            return [replace(store(move.dst.buffer, dst, value), location=move.location)]

        at_edge = () if all_or_none and memory is move.dst else repeat("e", move.count, element)
        return (ir.If(ir.all_of(guard), (new,), rewrite_knowing(at_edge, self.facts, self.change)),)


def compute_addresses(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    addresser = _Addresser(kernel, context)
    body = rewrite_knowing(kernel.body, addresser.facts, addresser.change)

    hidden = dict.fromkeys(ir.find_operands(body, ir.HiddenParameter))
    named = {access.buffer.root for access in ir.accesses(body) if access.indices is not None}
    named |= {ref.buffer.root for ref in ir.find_operands(body, ir.Ref)}
    extents = (stmt.buffer.dynamic_sizes for stmt in ir.find(body, ir.Declare))
    free = ir.vars_used(body).union(*extents) - ir.vars_defined(body) - {kernel.thread_var, *kernel.block_vars}
    declared = [*context.program.parameters, *context.program.workspaces, *context.workspaces]
    own = [each for each in declared if (each in named if isinstance(each, ir.Buffer) else each in free)]
    sizes = sorted(free - set(own), key=ir.name_of)
    return replace(kernel, body=body, parameters=(*own, *sizes, *hidden))
