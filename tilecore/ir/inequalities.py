"""Proves an inequality from others, by Fourier-Motzkin elimination. TVM's analyzer only knows each variable's range.

Given `0 <= y < h` and `0 <= x < 60`, it shows `y * 60 + x < h * 60`. It may miss a proof, but finds no false one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from .expr import Expr, Var, dtype_of, key_of, op_of, operands, value_of

# A linear form: the coefficient of each unknown, by its number, and the constant under 0. As a *row*, it is >= 0.
_Form = dict[int, int]

_MOST_ROWS = 128  # each elimination may square their number
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq", "and": "or", "or": "and"}


def _sum(*terms: tuple[int, _Form], plus: int = 0) -> _Form:
    total = {0: plus}
    for factor, form in terms:
        for unknown, coefficient in form.items():
            total[unknown] = total.get(unknown, 0) + factor * coefficient
    return {unknown: coefficient for unknown, coefficient in total.items() if coefficient or not unknown}


class Inequalities:
    """Linear inequalities on integers. A variable is an unknown, and so is any term that is not linear."""

    def __init__(self, bounds: Callable[[Expr], tuple[int, int]], extents: Mapping[Var, Expr]) -> None:
        """`extents` has the variables that count up to a dynamic extent."""
        self._bounds, self._extents = bounds, extents
        self._unknowns: dict[Hashable, _Form] = {}
        self._rows: list[_Form] = []

    def add(self, condition: Expr, holds: bool = True) -> None:
        """Add what index arithmetic says of its unknowns. A disjunction adds nothing."""
        op, children = op_of(condition), operands(condition)
        op = op if holds else _OPPOSITES.get(op, op)
        if op in ("and", "not"):
            for child in children:
                self.add(child, holds == (op == "and"))
        elif op in ("lt", "le", "gt", "ge", "eq") and dtype_of(children[0]) != "bool":
            left, right = map(self._form, children)
            for sign in (1, -1) if op == "eq" else (1,) if op in ("gt", "ge") else (-1,):
                self._rows.append(_sum((sign, left), (-sign, right), plus=-(op in ("lt", "gt"))))

    def _form(self, expr: Expr) -> _Form:
        op, children = op_of(expr), operands(expr)
        if op == "const":
            return {0: int(value_of(expr))}
        if op == "cast" and dtype_of(children[0]) == "int32":
            return self._form(children[0])
        if op not in ("add", "sub", "mul", "floordiv", "floormod", "min", "max"):
            return self._unknown(expr, lambda _: ())
        left, right = map(self._form, children)
        if op in ("add", "sub"):
            return _sum((1, left), (1 if op == "add" else -1, right))
        if op in ("min", "max"):
            sign = 1 if op == "max" else -1
            return self._unknown(expr, lambda own: (_sum((sign, own), (-sign, each)) for each in (left, right)))
        if op == "mul" and 1 in (len(left), len(right)):
            return _sum((left[0], right) if len(left) == 1 else (right[0], left))
        if op != "mul" and len(right) == 1 and right[0] > 0:
            quotient = self._quotient(left, right[0])
            return quotient if op == "floordiv" else _sum((1, left), (-right[0], quotient))
        return self._unknown(expr, lambda _: ())

    def _new(self, key: Hashable) -> _Form:
        return self._unknowns.setdefault(key, {0: 0, len(self._unknowns) + 1: 1})

    def _quotient(self, dividend: _Form, divisor: int) -> _Form:
        """`x // d` is the q for which `0 <= x - d * q < d`."""
        if (key := (frozenset(dividend.items()), divisor)) not in self._unknowns:
            rest = _sum((1, dividend), (-divisor, self._new(key)))
            self._rows += rest, _sum((-1, rest), plus=divisor - 1)
        return self._unknowns[key]

    def _unknown(self, expr: Expr, rows_of: Callable[[_Form], Iterable[_Form]]) -> _Form:
        if (key := key_of(expr)) not in self._unknowns:
            own, (low, high) = self._new(key), self._bounds(expr)
            self._rows += rows_of(own)
            self._rows += [_sum((1, own), plus=-low)] * (low > -dtype_of(expr).largest)
            self._rows += [_sum((-1, own), plus=high)] * (high < dtype_of(expr).largest)
            if op_of(expr) == "var" and expr in self._extents:
                extent = self._form(self._extents[expr])
                self._rows.append(_sum((1, extent), (-1, own), plus=-1))
        return self._unknowns[key]

    def are_contradictory(self) -> bool:
        """Removes one unknown after another, by adding each row that bounds it from below to each from above."""
        rows = _tightest(self._rows)
        while all(row[0] >= 0 for row in rows if len(row) == 1):
            columns = {unknown: [row.get(unknown, 0) for row in rows] for unknown in set().union(*rows) - {0}}
            if not columns or len(rows) > _MOST_ROWS:
                return False
            rows = _tightest(_without(min(columns, key=lambda unknown: _cost(columns[unknown])), rows))
        return True


def _cost(coefficients: list[int]) -> tuple[bool, int]:
    """Best is an unknown whose coefficients on one side are all 1, which loses nothing; then one with few new rows."""
    lower, upper = [n for n in coefficients if n > 0], [-n for n in coefficients if n < 0]
    return min(max(lower, default=1), max(upper, default=1)) > 1, len(lower) * len(upper) - len(lower) - len(upper)


def _without(unknown: int, rows: list[_Form]) -> Iterator[_Form]:
    lower, upper = ([row for row in rows if sign * row.get(unknown, 0) > 0] for sign in (1, -1))
    yield from (row for row in rows if unknown not in row)
    yield from (_sum((-high[unknown], low), (low[unknown], high)) for low in lower for high in upper)


def _tightest(rows: Iterable[_Form]) -> list[_Form]:
    """The strongest of parallel rows, each rounded as integers allow: `2x - 1 >= 0` is `x - 1 >= 0`."""
    least: dict[frozenset[tuple[int, int]], int] = {}
    for row in rows:
        factor = math.gcd(*(n for unknown, n in row.items() if unknown)) or 1
        key = frozenset((unknown, n // factor) for unknown, n in row.items() if unknown)
        least[key] = min(row[0] // factor, least.get(key, row[0] // factor))
    return [{0: constant, **dict(key)} for key, constant in least.items()]
