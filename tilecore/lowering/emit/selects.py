"""Keeps a small local array in registers despite a run-time index, by selecting among the possible elements.

    y = a[t % 2, k]       ->      y = a[0, k] if t % 2 == 0 else a[1, k]

Registers have no addresses, so the assembler would put the whole array on the stack, whose stores go out to L2.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from ... import ir
from ...errors import Location
from ..build import MOST_UNROLLED_SLOTS, descend_knowing, repeat, rewrite_knowing
from ..context import Context

_MOST_CHOICES = 8  # beyond these the comparisons cost more than the stack

Choice = tuple[list[ir.Expr], tuple[ir.Expr, ...]]  # the conditions under which an access has these indices


def _unrolled_variables(body: ir.Body) -> set[ir.Var]:
    """The variables that are constants once the assembler has unrolled the loops of constant length."""
    found: set[ir.Var] = set()
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.For) and stmt.kind != "rolled" and ir.value_of(stmt.extent) is not None:
            found.add(stmt.var)
        elif isinstance(stmt, ir.Let) and _is_constant(stmt.value, found):
            found.add(stmt.var)
    return found


def _is_constant(expr: ir.Expr, unrolled: set[ir.Var]) -> bool:
    return ir.free_vars(expr) <= unrolled and not ir.loads_in(expr)


def _chosen(values: Sequence[tuple[list[ir.Expr], ir.Expr]]) -> ir.Expr:
    """The first value whose conditions hold, or else the last."""
    (tests, value), *rest = values
    return ir.make("select", ir.all_of(tests), value, _chosen(rest)) if rest else value


def _word_of(elements: Sequence[ir.Expr]) -> ir.Expr:
    """The bits of narrow elements side by side, the first one lowest."""
    bits = ir.dtype_of(elements[0]).bits
    fields = [ir.cast(ir.call("reinterpret", f"uint{bits}", each), "uint32") for each in elements]
    return reduce(lambda high, low: ir.make("bitor", ir.make("shl", high, bits), low), reversed(fields))


class _Selector:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self.facts, self._unrolled = context.facts(kernel), _unrolled_variables(kernel.body)
        self.arrays: set[ir.Buffer] = set()  # the arrays to rewrite with selects
        self.refused: dict[ir.Buffer, str] = {}  # the arrays that must stay on the stack, and why

    def is_dynamic(self, indices: Iterable[ir.Expr]) -> bool:
        return not all(_is_constant(index, self._unrolled) for index in indices)

    def _parts(self, index: ir.Expr) -> tuple[Any, Any]:
        """Split an index into two sums: the terms that unrolling makes constant, and the run-time terms."""
        if ir.op_of(index) == "add":
            left, right = map(self._parts, ir.operands(index))
            return left[0] + right[0], left[1] + right[1]
        return (0, index) if self.is_dynamic([index]) else (index, 0)

    def _period(self, index: ir.Expr, extent: int) -> int:
        """n if the index is `sum % n` and may be any of those values, all of them in range. Otherwise 0."""
        if ir.op_of(index) != "floormod" or not ir.is_index_arithmetic(index):
            return 0
        period = ir.value_of(ir.operands(index)[1]) or 0
        takes_all = self.facts.bounds(index) == (0, period - 1) and self.facts.greatest_factor(index) == 1
        return period if takes_all and period <= min(extent, _MOST_CHOICES) else 0

    def _along(self, index: ir.Expr, extent: int) -> list[Choice] | None:
        if not self.is_dynamic([index]):
            return [([], (index,))]
        if period := self._period(index, extent):
            # In a rotation, (j + t) % 4, every j can share the tests of t % 4. A thread has few predicate registers.
            fixed, moving = self._parts(ir.operands(index)[0])
            return [([ir.make("eq", moving % period, n)], (ir.as_expr((fixed + n) % period),)) for n in range(period)]
        fixed, moving = self._parts(index)
        (first, last), (low, high) = self.facts.bounds(fixed), self.facts.bounds(moving)
        if first + low < 0 or last + high >= extent:
            return None  # it may be out of range, and the emulator must see the real index to report that
        step = self.facts.greatest_factor(moving) or 1
        values = range(-(-low // step) * step, high + 1, step)
        return [([ir.make("eq", moving, value)], (ir.as_expr(fixed + value),)) for value in values]

    def _choices(self, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> list[Choice]:
        """Each element that the access may touch, with its conditions. Empty if the access stays as it is."""
        if buffer.root not in self.arrays or not self.is_dynamic(indices):
            return []
        axes = [self._along(index, extent) or [] for index, extent in zip(indices, buffer.static_shape, strict=True)]
        if not 0 < math.prod(map(len, axes)) <= _MOST_CHOICES:
            self.refused[buffer.root] = f"an index is not known to be one of at most {_MOST_CHOICES}"
            return []
        return [
            ([test for tests, _ in each for test in tests], tuple(index for _, (index,) in each))
            for each in itertools.product(*axes)
        ]

    def _load(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> ir.Expr | None:
        choices = self._choices(buffer, indices)
        return _chosen([(tests, ir.load(buffer, place)) for tests, place in choices]) if choices else None

    def _by_words(self, stmt: ir.Stmt) -> ir.Body | None:
        """Rewrites a loop that copies narrow elements out of one chosen row, so that each select takes a whole word."""
        match stmt:
            case ir.For(body=(ir.Store() as put,), kind="unroll") if ir.op_of(put.value) == "load":
                array, lanes = ir.buffer_of(put.value), ir.value_of(stmt.extent) or 0
            case _:
                return None
        bits, count = array.dtype.bits, 32 // array.dtype.bits
        if array.root not in self.arrays or bits not in (8, 16) or array.dtype == "bool" or not lanes or lanes % count:
            return None
        if put.buffer.root is array.root or self.is_dynamic(put.indices):
            return None
        self.facts.bind_range(stmt.var, lanes)
        choices = self._choices(array, ir.operands(put.value))
        conditions = [test for tests, _ in choices for test in tests]
        if not choices or stmt.var in ir.free_vars_of_all(conditions) or any(map(ir.loads_in, conditions)):
            return None

        def one_word(number: Any) -> Iterator[ir.Stmt]:
            word, run = ir.var("word", "uint32"), [{stmt.var: number * count + lane} for lane in range(count)]
            rows = [(tests, ir.var("row", "uint32")) for tests, _ in choices]  # unnamed, they would become branches
            for (_, row), (_, place) in zip(rows, choices, strict=True):
                yield ir.Let(row, _word_of([ir.substitute(ir.load(array, place), at) for at in run]))
            yield ir.Let(word, _chosen(rows))
            for lane, at in enumerate(run):
                field = ir.cast(ir.make("shr", word, lane * bits), f"uint{bits}")
                yield from ir.substitute_in([replace(put, value=ir.call("reinterpret", array.dtype, field))], at)

        return (ir.Block("", repeat("w", lanes // count, one_word), location=stmt.location),)

    def change(self, stmt: ir.Stmt) -> Iterable[ir.Stmt] | None:
        if words := self._by_words(stmt):
            return words
        if not any(access.buffer.root in self.arrays for access in ir.own_accesses(stmt)):
            return None
        stmt = descend_knowing(stmt, self.facts, self.change)
        stmt = ir.map_operands(stmt, lambda expr: ir.map_loads(expr, self._load))
        if not isinstance(stmt, ir.Store) or not (choices := self._choices(stmt.buffer, stmt.indices)):
            return [stmt]
        value = ir.var("value", stmt.buffer.dtype)
        lets, stores = [ir.Let(value, ir.cast(stmt.value, stmt.buffer.dtype))], []
        for tests, at in choices:
            if ir.loads_in(test := ir.all_of(tests)):  # an index may read the array that the stores change
                lets.append(ir.Let(ir.var("is_hit", "bool"), test))
                test = lets[-1].var
            stores.append(replace(stmt, indices=at, value=ir.make("select", test, value, ir.load(stmt.buffer, at))))
        return [ir.Block("", (*lets, *stores), location=stmt.location)]


def select_among_registers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if context.target.warp_size == 1:  # a CPU's stack is about as fast as its registers
        return kernel
    selector = _Selector(kernel, context)
    places: dict[ir.Buffer, Location | None] = {}
    for access in ir.accesses(kernel.body):
        if access.buffer.scope == "local" and access.indices and selector.is_dynamic(access.indices):
            places.setdefault(access.buffer.root, access.buffer.location)
            if access.atomic:
                selector.refused[access.buffer.root] = "an atomic indexes it at run time"
    for ref in ir.find_operands(kernel.body, ir.Ref):
        if ref.buffer.scope == "local" and selector.is_dynamic(ref.indices):
            selector.refused[ref.buffer.root] = "a call is given its address at a run-time index"
    large = (array for array in places if array.size > MOST_UNROLLED_SLOTS)
    selector.refused |= dict.fromkeys(large, f"it is indexed at run time, and has over {MOST_UNROLLED_SLOTS} elements")
    if not places or not context.options.allows("register_selects"):
        return kernel
    body = kernel.body
    # One refused access rules out its array.
    while (arrays := places.keys() - selector.refused.keys()) != selector.arrays:
        selector.arrays = arrays
        body = rewrite_knowing(kernel.body, selector.facts, selector.change)
    for array, location in places.items():
        if why := selector.refused.get(array):
            context.note("stack", f"{array.name} is on the stack, since {why}", location, waste=4 * array.size)
    return replace(kernel, body=body)
