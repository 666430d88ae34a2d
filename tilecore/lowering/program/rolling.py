"""Rolls a long run of matrix products, unrolled by a Python loop during tracing, back into a loop.

The assembler's time grows much faster than the number of products in the code: 80 take thirty times as long as 20.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from ... import ir
from ..analysis.carried import carries_any
from ..context import Context

_LEAST_REPEATS = 16
_MOST_STATEMENTS = 32  # in one repeat
_PLAIN = (ir.Copy, ir.Gemm, ir.Reduce, ir.Parallel, ir.Let, ir.Declare, ir.Store, ir.Atomic, ir.If, ir.For, ir.Barrier)


class _Pattern:
    """Statements as a `key` that ignores constants in tensor indices, and which private tiles and names they use."""

    def __init__(
        self, body: ir.Body, is_private: Callable[[Any], bool], constant: Callable[[int], ir.Expr] | None = None
    ) -> None:
        self.key: list[Hashable] = []
        self.constants: list[int] = []
        self._is_private, self._constant = is_private, constant
        self.private: dict[Any, int] = {}  # each tile or name, with its number
        self.body: ir.Body = self._visit(body)  # if `constant` is given, `constant(n)` replaces `self.constants[n]`

    def _name(self, thing: Any, kind: Hashable) -> None:
        own = (self.private.setdefault(thing, len(self.private)), kind) if self._is_private(thing) else None
        self.key.append(own or (thing if isinstance(thing, ir.Buffer) else ir.key_of(thing)))

    def _visit(self, node: Any, is_index: bool = False) -> Any:
        if type(node) is tuple:
            self.key.append(len(node))
            return tuple(self._visit(each, is_index) for each in node)
        if ir.is_expr(node):
            return self._expr(node, is_index)
        if isinstance(node, ir.Stmt | ir.Region):
            self.key.append(type(node).__name__)
            in_tensor = isinstance(node, ir.Region | ir.Store | ir.Atomic) and node.buffer.scope == "global"
            names = [field.name for field in dataclasses.fields(node) if field.name not in ("location", "label")]
            new = {
                name: self._visit(getattr(node, name), in_tensor and name in ("origin", "indices")) for name in names
            }
            return dataclasses.replace(node, **new)
        if isinstance(node, ir.Buffer):
            self._name(node, (node.shape, node.dtype, node.scope))
        else:
            self.key.append(node)
        return node

    def _expr(self, expr: ir.Expr, is_index: bool) -> ir.Expr:
        op, dtype, children = ir.op_of(expr), ir.dtype_of(expr), ir.operands(expr)
        if op == "const" and is_index and dtype == "int32":
            self.key.append(op)
            self.constants.append(ir.value_of(expr))
            return self._constant(len(self.constants) - 1) if self._constant else expr
        if op == "var":
            self._name(expr, dtype)
        else:
            self.key.append(ir.key_of(expr) if op == "const" else (op, dtype, op == "call" and ir.function_of(expr)))
        if op == "load":
            is_index = self._visit(ir.buffer_of(expr)).scope == "global"
        return ir.with_operands(expr, self._visit(children, is_index and op in ("load", "add", "sub")))


def _sequence(values: Sequence[int], counter: ir.Var, first: int = 0) -> ir.Expr:
    """The expression that is `values[counter - first]`."""
    step = values[1] - values[0] if len(values) > 1 else 0
    if all(value == values[0] + step * n for n, value in enumerate(values)) and max(map(abs, values)) < 1 << 30:
        return (counter - first) * step + values[0] if step else ir.const(values[0])
    if len(values) == 1:
        return ir.const(values[0])
    half, factor = len(values) // 2, math.gcd(*values)
    parts = (values[:half], first), (values[half:], first + half)
    sides = (_sequence([value // factor for value in part], counter, start) for part, start in parts)
    return ir.make("select", counter < first + half, *sides) * factor


class _Roller:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self._context = context
        self._mentions: dict[Any, set[ir.Stmt]] = {}  # the statements that use each variable or buffer
        for stmt in ir.walk(kernel.body):
            buffers = [access.buffer for access in ir.own_accesses(stmt)]
            buffers += [stmt.buffer] if isinstance(stmt, ir.Declare) else []
            for thing in (*buffers, *ir.free_vars_of_all(ir.exprs_of(stmt)), *ir.defined_by(stmt)):
                self._mentions.setdefault(thing, set()).add(stmt)
        buffers = ir.buffers_in(kernel.body)
        viewed = (each for view in buffers if view.base for each in (view, view.base))
        pinned = {*kernel.layouts, *kernel.barriers, *viewed}
        self._movable = {buffer for buffer in buffers if buffer.scope != "global" and buffer not in pinned}
        self._movable |= ir.vars_defined(kernel.body)

    def _pattern(self, part: ir.Body, constant: Callable[[int], ir.Expr] | None = None) -> _Pattern | None:
        inside = set(ir.walk(part))

        def is_private(thing: Any) -> bool:
            return thing in self._movable and self._mentions[thing] <= inside

        defined = [each for s in part for each in ((s.buffer,) if isinstance(s, ir.Declare) else ir.defined_by(s))]
        is_plain = all(isinstance(stmt, _PLAIN) and not getattr(stmt, "strategy", "") for stmt in inside)
        return _Pattern(part, is_private, constant) if is_plain and all(map(is_private, defined)) else None

    def _loop(self, body: ir.Body, length: int, is_looped: bool) -> tuple[ir.Stmt, int] | None:
        """A loop for the repeats of the body's first `length` statements, and how many statements it replaces."""
        patterns: list[_Pattern] = []
        for start in range(0, len(body) - length + 1, length):
            pattern = self._pattern(body[start : start + length])
            if pattern is None or (patterns and pattern.key != patterns[0].key):
                break
            patterns.append(pattern)
        if len(patterns) < _LEAST_REPEATS:
            return None
        # Rolled, the repeats share the first one's private tiles. So none may keep a value for a loop's next trip.
        if is_looped and carries_any(body[:length], patterns[0].private):
            return None
        counter = ir.var("repeat")
        rolled = self._pattern(body[:length], lambda n: _sequence([each.constants[n] for each in patterns], counter))
        assert rolled is not None
        self._context.note("schedule", f"{len(patterns)} repeats of this are rolled into a loop", body[0].location)
        loop = ir.For(counter, ir.const(len(patterns)), rolled.body, "rolled", location=body[0].location)
        return loop, length * len(patterns)

    def body(self, body: ir.Body, is_looped: bool = False) -> ir.Body:
        body = tuple(
            ir.map_bodies(stmt, partial(self.body, is_looped=is_looped or isinstance(stmt, ir.For | ir.While)))
            for stmt in body
        )
        kinds = [(type(stmt), len(ir.find([stmt], ir.Gemm))) for stmt in body]
        result: list[ir.Stmt] = []
        at = 0
        while at < len(body):
            periods = ((n, kinds[at : at + n]) for n in range(1, _MOST_STATEMENTS + 1))
            lengths = (
                n
                for n, period in periods
                if kinds[at : at + n * _LEAST_REPEATS] == period * _LEAST_REPEATS and any(count for _, count in period)
            )
            stmt, taken = next(filter(None, (self._loop(body[at:], n, is_looped) for n in lengths)), (body[at], 1))
            result.append(stmt)
            at += taken
        return tuple(result)


def roll_repeats(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if len(ir.find(kernel.body, ir.Gemm)) < _LEAST_REPEATS or not context.options.allows("reroll"):
        return kernel
    return dataclasses.replace(kernel, body=_Roller(kernel, context).body(kernel.body))
