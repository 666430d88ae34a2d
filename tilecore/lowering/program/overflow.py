"""Makes signed overflow wrap. Later passes, and the C++ compiler, assume that signed arithmetic never overflows.

Arithmetic stays as written where range analysis proves that it fits, or where a check of each call's sizes and scalars
can ensure that. The rest is done in the unsigned type, which wraps and which later passes do not analyse.

The analysis learns nothing from a select, a branch in a parallel loop, or a T.assume in one. So later passes may drop
such a mask, or evaluate what it guards ahead of it.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ... import ir
from ...ir.expr import widened
from ..analysis.ranges import Range, range_of
from ..build import counters_of
from ..context import MOST_ELEMENTS_FOR_32_BITS, Context

_INT32, _INT64 = ir.dtype("int32"), ir.dtype("int64")
_MODULAR = ("add", "sub", "mul", "shl")  # wrapping their operands first does not change their wrapped result
_MOST_REQUIRED = (1 << 31) - (1 << 24)  # leaves room for the positions in a tile, which lowering adds
_MOST_STEP = 1 << 24  # the most that is added to a clamped index; too little to bring it back into the tensor
_LEAST_LIMIT = 1 << 12  # the least limit put on arguments; ordinary calls would exceed that for `seed * 1103515245`
_MOST_ELEMENTS = 1 << 48  # no memory has more
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq"}
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "ne": "eq"}
_ANYTHING = Range(0, 1)  # the placeholder range of a value that is not an integer


@dataclass(frozen=True, eq=False)
class _Value:
    """An expression and its range. With `parts` (its operands), it may overflow and `range` is the unwrapped one."""

    expr: ir.Expr
    range: Range
    parts: Sequence[_Value] = ()


def _unsigned(value: _Value, dtype: str) -> ir.Expr:
    if value.parts and ir.op_of(value.expr) in _MODULAR:
        return ir.make(ir.op_of(value.expr), *(_unsigned(part, dtype) for part in value.parts))
    if value.parts:  # a narrowing cast
        return ir.cast(value.parts[0].expr, dtype)
    constant = ir.value_of(value.expr)
    return ir.cast(value.expr, dtype) if constant is None else ir.const(constant, dtype)


def _wrapped(value: _Value) -> _Value:
    dtype = ir.dtype_of(value.expr)
    return _Value(ir.cast(_unsigned(value, f"u{dtype}"), dtype), Range.of_type(dtype))


def _rebuilt(expr: ir.Expr, children: Sequence[ir.Expr]) -> ir.Expr:
    is_same = all(new.same_as(old) for new, old in zip(children, ir.operands(expr), strict=True))
    return expr if is_same else ir.with_operands(expr, children)


class _Wrapper:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self._context = context
        parameters = (*context.program.parameters, *context.program.workspaces)
        self._sizes = {size for each in parameters if isinstance(each, ir.Buffer) for size in each.dynamic_sizes}
        scalars = [each for each in parameters if not isinstance(each, ir.Buffer) and ir.dtype_of(each) == _INT32]
        self._arguments = list(dict.fromkeys([*sorted(self._sizes, key=ir.name_of), *scalars]))
        self._limits: dict[tuple[int, ...], int] = {}  # upper limits on products of the arguments' absolute values
        # By variable, or by the `ir.key_of` a sum or product that a T.assume bounds.
        self._ranges = ChainMap[Any, Range]({kernel.thread_var: Range(0, kernel.threads - 1)})
        self._has_assumed_sums = False
        self._positions = {each for loop in ir.find(kernel.body, ir.Parallel) for each in loop.vars}
        self._masks = set(ir.walk(ir.find(ir.find(kernel.body, ir.Parallel), ir.If)))  # with all that they guard
        for number, argument in enumerate(self._arguments):
            whole = Range.of_type(ir.dtype_of(argument))
            whole = whole.within(0, _MOST_ELEMENTS) if argument in self._sizes else whole
            self._ranges[argument] = replace(whole, growth={(number,): 1})
        for variable, extent, most in zip(kernel.block_vars, kernel.grid, context.target.max_grid, strict=True):
            self._count(variable, self._exact(extent).within(0, most))

    def requirements(self) -> Iterator[ir.Expr]:
        """The checks on each call. Shorter products come first, so that none overflows the launcher's 64 bits."""
        for term, limit in sorted(self._limits.items(), key=lambda item: (len(item[0]), item[0])):
            factors = [ir.cast(self._arguments[number], _INT64) for number in term]
            is_signed = [self._arguments[number] not in self._sizes for number in term]
            sizes = [ir.make("max", f, 0 - f) if signed else f for f, signed in zip(factors, is_signed, strict=True)]
            yield ir.make("le", math.prod(sizes), limit)

    def _limits_for(self, found: Range) -> dict[tuple[int, ...], int] | None:
        """The limits on the arguments under which the value fits int32. None if ordinary calls would exceed them."""
        terms = {term: factor for term, factor in found.magnitude.items() if term and factor}
        share = (_MOST_REQUIRED - found.magnitude.get((), 0)) / max(len(terms), 1)
        limits = {term: int(min(share / factor, _MOST_REQUIRED)) for term, factor in terms.items()}
        return limits if limits and min(limits.values()) >= _LEAST_LIMIT else None

    def _require(self, found: Range) -> bool:
        if not self._context.has_small_sizes or (limits := self._limits_for(found)) is None:
            return False
        for term, limit in limits.items():
            self._limits[term] = min(limit, self._limits.get(term, limit))
            for length in range(2, len(term)):
                self._limits.setdefault(term[:length], _MOST_REQUIRED)
            for number in term:
                if ir.dtype_of(self._arguments[number]) != _INT32:
                    self._limits.setdefault((number,), _MOST_REQUIRED)
        return True

    def _count(self, variable: ir.Var, extent: Range) -> None:
        self._ranges[variable] = Range(0, max(extent.high - 1, 0), extent.growth)

    def _exact(self, expr: ir.Expr) -> Range:
        """The range of an expression that the host evaluates, such as a grid extent, which does not wrap."""
        if not (children := ir.operands(expr)):
            return self._tree(expr).range
        parts = [self._exact(child) for child in children]
        found = parts[0] if ir.op_of(expr) == "cast" else range_of(ir.op_of(expr), parts)
        return found or Range.of_type(_INT64)

    # Expressions

    def _value(self, expr: ir.Expr, reach: int = 0, is_analysed: bool = True) -> _Value:
        """The expression, rewritten so that no signed overflow is left in it.

        `reach` is nonzero inside an index that is widened to 64 bits later: values up to it need no wrapping.
        `is_analysed` is false for a value that no pass analyses, such as one only stored: it adds no check to calls.
        """
        return self._settled(self._tree(expr, reach), reach, is_analysed)

    def _settled(self, value: _Value, reach: int = 0, is_analysed: bool = True) -> _Value:
        if not value.parts:
            return value
        found = value.range
        limits = self._limits_for(found) if reach else None
        counts_elements = limits and all(self._arguments[number] in self._sizes for term in limits for number in term)
        if reach and (max(-found.low, found.high) <= reach or counts_elements):
            return _Value(value.expr, found)
        if is_analysed and ir.dtype_of(value.expr) == _INT32 and self._require(found):
            return _Value(value.expr, found.within(-_MOST_REQUIRED, _MOST_REQUIRED))
        return _wrapped(value)

    def _tree(self, expr: ir.Expr, reach: int = 0) -> _Value:
        op, dtype = ir.op_of(expr), ir.dtype_of(expr)
        whole = Range.of_type(dtype) if dtype.is_integer else _ANYTHING
        if op == "const":
            return _Value(expr, Range(ir.value_of(expr), ir.value_of(expr)) if dtype.is_integer else whole)
        if op == "var":
            return _Value(expr, self._ranges.get(expr, whole))
        children, is_signed = ir.operands(expr), dtype in (_INT32, _INT64)
        if op == "load":
            return _Value(_rebuilt(expr, self._indices(ir.buffer_of(expr), children)), whole)
        name = ir.function_of(expr) if op == "call" else op
        if name == "neg" and is_signed:
            return self._tree(ir.make("sub", 0, children[0]))
        if op in _MODULAR and is_signed:
            parts = [self._tree(children[0], reach * (op != "shl"))]
            parts.append(self._value(children[1]) if op == "shl" else self._tree(children[1], reach))
        elif op in ("select", "and", "or"):
            parts = [self._value(child) for child in children]
        else:
            reach *= op in ("floordiv", "floormod", "min", "max")
            parts = [self._value(child, reach, not dtype.is_float and op != "bitxor") for child in children]
        expr = _rebuilt(expr, [part.expr for part in parts])
        if not dtype.is_integer:
            return _Value(expr, whole)
        if op == "cast":
            return self._cast(expr, parts[0])
        found = range_of(name, [part.range for part in parts])
        if op in _MODULAR and is_signed:
            if self._has_assumed_sums:
                found = self._ranges.get(ir.key_of(expr), found)
            if found and found.fits(dtype) and not any(part.parts for part in parts):
                return _Value(expr, found)
            is_usable = found and max(-found.low, found.high) < 1 << 192
            return _Value(expr, found if found and is_usable else Range(-1 << 192, 1 << 192), parts)
        held_as = _INT32 if dtype.bits < 32 else dtype  # narrow integers do not wrap midway
        if found and not found.fits(held_as) and name in ("floordiv", "div", "abs") and is_signed:
            found = replace(whole, growth=found.growth)
        return _Value(expr, found if found and found.fits(held_as) else Range.of_type(held_as))

    @staticmethod
    def _cast(expr: ir.Expr, operand: _Value) -> _Value:
        source, dtype = ir.dtype_of(operand.expr), ir.dtype_of(expr)
        if source.is_float:
            return _Value(expr, Range.of_type(dtype))
        found = operand.range if operand.range.fits(source) else operand.range | Range.of_type(source)
        if found.fits(dtype):
            return _Value(expr, found)
        if (source, dtype) == (_INT64, _INT32):
            return _Value(expr, found, [operand])
        return _Value(expr, Range.of_type(dtype))

    def _indices(self, buffer: ir.Buffer, indices: Sequence[ir.Expr], box: Sequence[int] = ()) -> tuple[ir.Expr, ...]:
        """The indices of an access, made safe from overflow. For a region, `box` has its extents."""
        if buffer.scope != "global":  # an out-of-range index is undefined there, so assume that it fits
            trees = [self._tree(index) for index in indices]
            return tuple(tree.expr if ir.is_index_arithmetic(tree.expr) else self._settled(tree).expr for tree in trees)
        is_static = all(isinstance(size, int) for size in buffer.declared_sizes)
        if self._context.has_short_offsets(buffer) if is_static else self._is_ordinary(buffer):
            places = zip(indices, box or [0] * len(indices), strict=True)
            return tuple(self._short_index(buffer, index, extent) for index, extent in places)
        # These are widened to 64 bits later, so arithmetic that counts the tensor's elements may exceed 32 bits.
        trees = [self._tree(index, 2 * buffer.size if is_static else 1) for index in indices]
        return tuple(tree.expr if self._can_widen(tree) else self._settled(tree).expr for tree in trees)

    def _is_ordinary(self, tensor: ir.Buffer) -> bool:
        return self._context.has_small_sizes and tensor.dynamic_sizes <= set(self._arguments)

    @staticmethod
    def _can_widen(tree: _Value) -> bool:
        def is_sum(value: _Value) -> bool:
            return not value.parts or (ir.op_of(value.expr) in ("add", "sub", "mul") and all(map(is_sum, value.parts)))

        return is_sum(tree) and (tree.range.fits(_INT64) or ir.dtype_of(tree.expr) == _INT64)

    def _short_index(self, tensor: ir.Buffer, index: ir.Expr, extent: int) -> ir.Expr:
        """An index into a tensor that may have 32-bit offsets.

        Vectorisation needs `start + i` to stay a signed sum. So a `start` that may overflow is computed in 64 bits and
        clamped, and an index that would have overflowed is out of range instead of wrapping.
        """
        tree, dtype, most = self._tree(index), ir.dtype_of(index), MOST_ELEMENTS_FOR_32_BITS  # beyond the tensor
        if not tree.parts and (dtype != _INT32 or tree.range.high + extent <= _INT32.largest):
            return tree.expr
        if dtype == _INT32 and self._require(tree.range):
            return tree.expr
        if not self._context.has_short_offsets(tensor):
            return self._settled(tree).expr
        if not tree.parts:
            return ir.make("min", tree.expr, most)
        is_plain = ir.is_index_arithmetic(index if ir.free_vars(index) & self._positions else tree.expr)
        is_run = ir.op_of(tree.expr) in ("add", "sub") and is_plain
        if not ((extent or is_run) and self._can_widen(tree)):
            return ir.make("min", _wrapped(tree).expr, most) if extent else _wrapped(tree).expr
        if dtype != _INT32:
            return _in_64_bits(tree)
        # Only the terms that can be large are widened and clamped: they are mostly the same in all iterations of a
        # loop.
        terms = list(_terms(tree))
        small = [term for term in terms if _is_small(term[1], _MOST_STEP // len(terms))]
        others = [term for term in terms if term not in small]
        if len(others) == 1 and others[0][0] == "add" and not others[0][1].parts:
            large = others[0][1].expr
        else:
            large = _sum(((op, _in_64_bits(value)) for op, value in others), _INT64)
        start = ir.cast(ir.make("max", ir.make("min", large, most + _MOST_STEP), -most), _INT32)
        return _sum((("add", start), *((op, value.expr) for op, value in small)), _INT32)

    # Narrowing ranges by conditions

    def _learn(self, condition: ir.Expr, holds: bool, is_assumed: bool = False) -> None:
        op, sides = ir.op_of(condition), ir.operands(condition)
        if op in ("not", "and" if holds else "or"):
            for side in sides:
                self._learn(side, holds != (op == "not"), is_assumed)
        elif (op := op if holds else _NEGATED.get(op, "")) in _MIRRORED and ir.dtype_of(sides[0]).is_integer:
            for relation, (subject, other) in (op, sides), (_MIRRORED[op], sides[::-1]):
                is_sum = is_assumed and ir.op_of(subject) in _MODULAR and not ir.loads_in(subject)
                if (is_sum or ir.op_of(subject) == "var") and not ir.loads_in(other):
                    self._has_assumed_sums |= is_sum
                    known, limit = self._tree(subject).range, (self._tree if is_sum else self._value)(other).range
                    low = known.low if relation in ("lt", "le") else limit.low + (relation == "gt")
                    high = known.high if relation in ("gt", "ge") else limit.high - (relation == "lt")
                    self._ranges[ir.key_of(subject) if is_sum else subject] = known.within(low, high)

    # Statements

    def body(self, body: ir.Body, condition: ir.Expr | None = None, holds: bool = True) -> ir.Body:
        self._ranges = self._ranges.new_child()
        if condition is not None:
            self._learn(condition, holds)
        result = tuple(map(self._statement, body))
        self._ranges = self._ranges.parents
        return result

    def _statement(self, stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Let):
            value = self._value(stmt.value)
            if ir.dtype_of(stmt.var).is_integer and value.range.fits(ir.dtype_of(stmt.var)):
                self._ranges[stmt.var] = value.range
            return replace(stmt, value=value.expr)
        if isinstance(stmt, ir.Assume):  # T.assume speaks of exact values, so it is not wrapped
            if stmt not in self._masks:
                self._learn(stmt.condition, True, is_assumed=True)
            return stmt
        if isinstance(stmt, ir.Store | ir.Atomic):
            stored = None if stmt.value is None else self._value(stmt.value, is_analysed=False).expr
            return replace(stmt, indices=self._indices(stmt.buffer, stmt.indices), value=stored)
        if isinstance(stmt, ir.If):
            test = self._value(stmt.condition).expr
            known = None if stmt in self._masks else test
            then, otherwise = self.body(stmt.then, known), self.body(stmt.otherwise, known, False)
            return replace(stmt, condition=test, then=then, otherwise=otherwise)
        if isinstance(stmt, ir.For):
            extent = self._value(stmt.extent)
            self._count(stmt.var, extent.range)
            return replace(stmt, extent=extent.expr, body=self.body(stmt.body))
        counters = zip(stmt.vars, stmt.grid, strict=True) if isinstance(stmt, ir.TileLoop) else counters_of(stmt)
        for variable, size in counters:
            self._count(variable, self._value(ir.as_expr(size)).range)
        changed = {name: self._operand(value) for name, value in ir.named_operands(stmt)}
        return ir.map_bodies(replace(stmt, **changed), self.body)

    def _operand(self, operand: Any) -> Any:
        if type(operand) is tuple:
            return tuple(map(self._operand, operand))
        if isinstance(operand, ir.Region):
            return replace(operand, origin=self._indices(operand.buffer, operand.origin, operand.extents))
        if isinstance(operand, ir.Ref):
            return replace(operand, indices=self._indices(operand.buffer, operand.indices))
        return self._value(operand).expr if ir.is_expr(operand) else operand


def _terms(tree: _Value, is_added: bool = True) -> Iterator[tuple[str, _Value]]:
    """The terms of a sum that may overflow, each with its sign as "add" or "sub"."""
    if tree.parts and (op := ir.op_of(tree.expr)) in ("add", "sub"):
        yield from _terms(tree.parts[0], is_added)
        yield from _terms(tree.parts[1], is_added == (op == "add"))
    else:
        yield "add" if is_added else "sub", tree


def _is_small(term: _Value, most: int) -> bool:
    return not term.parts and max(-term.range.low, term.range.high) <= most


def _sum(terms: Iterable[tuple[str, ir.Expr]], dtype: str) -> ir.Expr:
    total = ir.const(0, dtype)
    for op, term in terms:
        total = term if op == "add" and ir.value_of(total) == 0 else ir.make(op, total, term)
    return total


def _in_64_bits(tree: _Value) -> ir.Expr:
    return ir.make(ir.op_of(tree.expr), *map(_in_64_bits, tree.parts)) if tree.parts else widened(tree.expr)


def wrap_overflow(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    wrapper = _Wrapper(kernel, context)
    body = wrapper.body(kernel.body)
    for condition in wrapper.requirements():
        context.require(condition)
    return replace(kernel, body=body)
