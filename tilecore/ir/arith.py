"""Reasoning about integer indices: symbolically through TVM's analyzer, and by enumeration through NumPy."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from ._tvm import ir, sym, tvm
from .expr import (
    Expr,
    Var,
    all_of,
    as_expr,
    const,
    dtype_of,
    free_vars,
    make,
    op_of,
    operands,
    substitute,
    value_of,
    var,
    with_operands,
)
from .inequalities import Inequalities
from .teams import Team


def _truncated_division(left: Any, right: Any) -> Any:
    return (left - np.fmod(left, right)) // right


_EVALUATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul,
    "floordiv": operator.floordiv, "floormod": operator.mod, "div": _truncated_division, "mod": np.fmod,
    "min": np.minimum, "max": np.maximum,
    "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge, "eq": operator.eq, "ne": operator.ne,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "select": np.where,
    "bitand": operator.and_, "bitor": operator.or_, "bitxor": operator.xor, "bitnot": operator.invert,
    "shl": operator.lshift, "shr": operator.rshift,
    "cast": lambda value: value * 1,  # makes a bool an integer: NumPy adds bools by `or`
}  # fmt: skip
DIVISIONS = ("floordiv", "floormod", "div", "mod")
_INDEX_TYPES = ("int32", "int64", "bool")
# TVM's, for a constant that does not fit (`i // 2**16 // 2**20`) and for a divisor that can only be 0 (a lone block's).
_REFUSALS = ValueError, tvm.error.InternalError


def is_index_arithmetic(expr: Expr) -> bool:
    """Whether `expr` consists only of int32, int64 and bool operations, with no load or call.

    Only such expressions follow the rules of ordinary mathematics, so only they are simplified or enumerated.
    """
    return _is_index_node(expr) and all(map(is_index_arithmetic, operands(expr)))


def _is_index_node(node: Expr) -> bool:
    """Whether `node` is index arithmetic, given that its operands are. Only leaves and casts need a dtype check."""
    if (op := op_of(node)) in DIVISIONS:
        # TVM rejects a division by a constant 0 even where it never runs, as in `6 // k if k else 1` with 0 for k.
        return bool(value_of(operands(node)[1]) != 0)
    if op not in ("const", "var", "cast"):
        return op not in ("load", "call")
    return (dtype := dtype_of(node)) in _INDEX_TYPES and (op, dtype) != ("cast", "bool")


def _may_wrap_constants(expr: Expr, moved: int | None = None) -> bool:
    """Whether TVM may overflow an int32 constant as it solves a comparison: `x // 2 < 2**30` becomes `x < -2**31`.

    `moved` bounds the constant that it would have gathered on the other side of an enclosing comparison.
    """
    op, children = op_of(expr), operands(expr)
    if op in ("eq", "ne", "lt", "le", "gt", "ge", "cast"):
        moved = 0 if op != "cast" and dtype_of(children[0]) == "int32" else None
    if moved is not None and op not in ("min", "max", "select", "mul", "floormod", "mod"):
        own = sum(abs(value_of(child)) for child in children if op_of(child) == "const")
        moved = (moved + 1) * own - 1 if own and op in ("floordiv", "div") else moved + own
        if moved >= 1 << 31:
            return True
    return any(_may_wrap_constants(child, moved) for child in children)


def evaluate(expr: Expr | int, values: Mapping[Var, Any]) -> Any:
    """The value of index arithmetic, given an int or a NumPy array for each variable."""
    if isinstance(expr, int):
        return expr
    op = op_of(expr)
    if op == "const":
        return value_of(expr)
    if op == "var":
        return values[expr]
    first, *others = operands(expr)
    found = evaluate(first, values)
    if op == "select" and np.ndim(found) == 0:  # the other side may divide by zero
        return evaluate(others[0 if found else 1], values)
    return _EVALUATORS[op](found, *(evaluate(child, values) for child in others))


class Facts:
    """What is known about variables at one place in a program, for simplifying and proving index arithmetic.

    It assumes that the signed arithmetic given to it does not overflow, and never adds arithmetic that might.
    """

    def __init__(self, thread: Var | None = None, threads: int = 1024) -> None:
        self.thread = thread  # the kernel's thread index, whose range a Role narrows
        self.threads = threads  # the block's thread count
        self.team: Team | None = None  # the team of the innermost enclosing Role
        self._analyzer = sym.Analyzer()
        self._extents: dict[Var, Expr] = {}  # the extent of each variable whose range is [0, a dynamic extent)
        self._zeros: dict[Var, int] = {}  # the counters of the enclosing loops of one trip
        self._conditions: list[tuple[Expr, set[Var]]] = []  # those assumed, each with its variables
        self._lasting = ExitStack()
        weakref.finalize(self, self._lasting.close)  # TVM aborts if the collector ends its scopes out of order

    def bind_range(self, variable: Var, extent: Expr | int, start: int = 0) -> None:
        """Record that start <= variable < start + extent."""
        extent = as_expr(extent)
        if not is_index_arithmetic(extent):
            extent = as_expr((1 << 31) - 1 - start)
        self._analyzer.bind(variable, ir.Range.from_min_extent(const(start, dtype_of(extent)), extent), True)
        self._extents.pop(variable, None)
        if value_of(extent) is None and start == 0:
            self._extents[variable] = extent

    @contextmanager
    def counting(self, counter: Var, extent: Expr) -> Iterator[None]:
        """Bind a loop's counter for a while. A copy of the loop in another branch shares it, and may run longer."""
        if is_once := value_of(extent) == 1:  # the analyzer would take such a counter for 0 for good
            self._zeros[counter] = 0
        self.bind_range(counter, extent + 1 if is_once else extent)
        yield
        self._zeros.pop(counter, None)
        self.bind_range(counter, const(dtype_of(counter).largest, dtype_of(counter)))

    def assume(self, condition: Expr) -> None:
        """Record a condition permanently. Do not call this inside `assuming`."""
        self._enter(condition, self._lasting)

    def describe(self, variable: Var, value: Expr) -> Expr:
        """A condition that gives `variable` the known bounds and power-of-two alignment of `value`."""
        if dtype_of(value) not in ("int32", "int64"):
            return const(True, "bool")
        (low, high), kind = self.bounds(value), dtype_of(value)
        known = [make("ge", variable, low)] * (low > kind.smallest)
        known += [make("le", variable, high)] * (high < kind.largest)
        if (factor := math.gcd(self.greatest_factor(value), 1024)) > 1:
            known.append(make("eq", make("floormod", variable, factor), 0))
        return all_of(known)

    @contextmanager
    def assuming(self, condition: Expr) -> Iterator[None]:
        with ExitStack() as scopes:
            self._enter(condition, scopes)
            yield

    def _enter(self, condition: Expr, scopes: ExitStack) -> None:
        """`scopes` must not come to hold `self`: the finaliser holds `_lasting`, and so would keep both for ever."""
        if op_of(condition) == "and":
            for part in operands(condition):
                self._enter(part, scopes)
        elif is_index_arithmetic(condition) and not (
            self._divides_by_zero(condition) or _may_wrap_constants(condition)
        ):
            scopes.enter_context(self._analyzer.constraint_scope(condition))
            self._conditions.append((condition, free_vars(condition)))
            scopes.callback(self._conditions.pop)

    def _divides_by_zero(self, expr: Expr) -> bool:
        if op_of(expr) in DIVISIONS and self.bounds(operands(expr)[1]) == (0, 0):
            return True
        return any(map(self._divides_by_zero, operands(expr)))

    def simplify(self, expr: Expr | int) -> Expr:
        """Simplify the index arithmetic within an expression. Floats and loads stay as they are written."""
        expr = as_expr(expr)
        rebuilt, is_index = self._simplify_below(expr)
        return self._simplify_index(rebuilt) if is_index else rebuilt

    def _simplify_index(self, expr: Expr) -> Expr:
        if op_of(expr) == "const":
            return expr
        try:
            simpler = self._analyzer.simplify(substitute(expr, self._zeros))
        except _REFUSALS:
            return expr
        if simpler.same_as(expr) or not (_may_wrap_constants(expr) or self._adds_overflow(simpler, expr)):
            return simpler
        return with_operands(expr, [self._simplify_index(child) for child in operands(expr)])

    def _adds_overflow(self, new: Expr, old: Expr) -> bool:
        """TVM turns `i - 5 < n` into `i < n + 5`, for example, which is wrong for the largest n."""
        risks = list(self._overflows(new))
        given = list(self._overflows(old)) if risks else []
        return not all(any(ours <= its and a <= low and high <= b for its, a, b in given) for ours, low, high in risks)

    def _overflows(self, expr: Expr, is_observed: bool = False) -> Iterator[tuple[set[Var], int, int]]:
        """Yields (variables, low, high) for each sum or product that may overflow and is compared, divided, etc."""
        if not (children := operands(expr)):
            return
        is_modular = op_of(expr) in ("add", "sub", "mul")
        if is_modular and is_observed:
            found, limit = self._analyzer.const_int_bound(expr), 1 << 31 if dtype_of(expr) == "int32" else (1 << 63) - 1
            if found.min_value < -limit or found.max_value >= limit:
                yield free_vars(expr), found.min_value, found.max_value
        for child in children:
            yield from self._overflows(child, not is_modular)

    def _simplify_below(self, expr: Expr) -> tuple[Expr, bool]:
        children = [self._simplify_below(child) for child in operands(expr)]
        if _is_index_node(expr) and all(is_index for _, is_index in children):
            return expr, True
        return with_operands(
            expr, [self._simplify_index(child) if index else child for child, index in children]
        ), False

    def proves(self, condition: Expr | bool) -> bool:
        if isinstance(condition, bool):
            return condition
        try:
            holds = is_index_arithmetic(condition) and self._analyzer.can_prove(substitute(condition, self._zeros))
            return bool(holds) and not _may_wrap_constants(condition)
        except _REFUSALS:
            return False

    def proves_below(self, index: Expr | int, limit: Expr | int) -> bool:
        """Whether index < limit. It is slower than `proves`, but combines conditions, and knows dynamic ranges.

        With `n // 128` blocks, `block * 128 + 127` is below n. Under `if j < n - 4`, so is `j + 3`.
        """
        if self.proves(comparison := as_expr(index < limit)):
            return True
        if not is_index_arithmetic(comparison):
            return False
        used = free_vars(comparison)
        related = used.union(*(variables for _, variables in self._conditions if variables & used))
        conditions = [condition for condition, variables in self._conditions if variables & related]
        if not conditions and used.isdisjoint(self._extents):
            return False
        system = Inequalities(self.bounds, self._extents)
        system.add(substitute(comparison, self._zeros), holds=False)
        for condition in conditions:
            system.add(substitute(condition, self._zeros))
        return system.are_contradictory()

    def bounds(self, expr: Expr | int) -> tuple[int, int]:
        """Inclusive lower and upper bounds on `expr`."""
        if isinstance(value := value_of(expr), int):
            return value, value
        if not is_index_arithmetic(expr):
            if (op := op_of(expr)) in ("min", "max", "select") and dtype_of(expr) in ("int32", "int64"):
                lows, highs = zip(*map(self.bounds, operands(expr)[-2:]), strict=True)
                return (max if op == "max" else min)(lows), (min if op == "min" else max)(highs)
            return int(dtype_of(expr).smallest), int(dtype_of(expr).largest)
        try:
            found = self._analyzer.const_int_bound(expr)
        except _REFUSALS:
            return int(dtype_of(expr).smallest), int(dtype_of(expr).largest)
        return int(found.min_value), int(found.max_value)

    def greatest_factor(self, expr: Expr) -> int:
        """The greatest number known to divide `expr`; 0 if `expr` is 0.

        TVM looks through casts and would call `int(float(4 * i) * 0.5)` a multiple of 4. So whatever is not index
        arithmetic is first replaced by an unknown.
        """

        def hidden(node: Expr) -> Expr:
            children = operands(node)
            if _is_index_node(node) and all(dtype_of(child) in _INDEX_TYPES for child in children):
                return with_operands(node, [hidden(child) for child in children])
            unknown = var("unknown", dtype_of(node))
            return unknown * factor if dtype_of(node) in _INDEX_TYPES and (factor := twos(node)) > 1 else unknown

        def twos(node: Expr) -> int:
            """A power of two that divides `node`. It still does if the arithmetic wraps around."""
            op, children = op_of(node), operands(node)
            if not dtype_of(node).is_integer or dtype_of(node).bits < 32:
                return 1
            if op == "const":
                return math.gcd(value_of(node), 1024)
            if op == "cast":
                is_signed = dtype_of(children[0]) in ("int32", "int64")
                return math.gcd(self.greatest_factor(children[0]), 1024) if is_signed else twos(children[0])
            if op == "shl" and value_of(children[1]) in range(32):
                return math.gcd(twos(children[0]) << value_of(children[1]), 1024)
            if op == "mul":
                return math.gcd(math.prod(map(twos, children)), 1024)
            return min(map(twos, children)) if op in ("add", "sub") else 1

        try:
            found = self._analyzer.modular_set(expr if is_index_arithmetic(expr) else hidden(expr))
        except _REFUSALS:
            return 1
        return math.gcd(found.coeff, found.base)  # its value is `coeff * k + base` for some integer k

    def is_multiple(self, expr: Expr | int, factor: int) -> bool:
        if isinstance(expr, int) or factor == 1:
            return factor == 1 or expr % factor == 0
        return self.greatest_factor(expr) % factor == 0 or self.proves(make("eq", make("floormod", expr, factor), 0))
