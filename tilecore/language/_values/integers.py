"""Integer arguments of the operations: indices, compile-time counts, and the range that they can have."""

from __future__ import annotations

import numbers
from typing import Any

from ... import ir
from ...errors import ShapeError
from .scalars import INT32, INT64, NotScalar, Value, as_value, convert, describe
from .sketch import is_symbol
from .trace import active, mistake


def as_index(thing: Any, what: str) -> Value:
    """An integer as int32 or, where that might not hold it, int64."""
    if isinstance(thing, NotScalar):
        raise thing.refusal()
    is_number = isinstance(thing, Value | numbers.Integral) or ir.is_expr(thing) or is_symbol(thing)
    if not is_number or as_value(thing).kind.is_float:
        hint = "; `/` gives a float, `//` an integer" if isinstance(thing, Value | float) else ""
        raise mistake(f"{what} must be an integer, not {describe(thing)}{hint}")
    value = as_value(thing)
    if value.constant is not None:
        return as_value(int(value.constant))
    return convert(value, INT32 if value.kind.bits < 32 or value.kind == INT32 else INT64)


def static_int(thing: Any, what: str, least: int | None = None) -> int:
    value = as_index(thing, what)
    if value.constant is None:
        raise mistake(f"{what} must be known at compile time, but `{value}` is known only at run time", ShapeError)
    if least is not None and value.constant < least:
        raise mistake(f"{what} must be at least {least}, not {value.constant}", ShapeError)
    return int(value.constant)


def is_negation(value: Value) -> bool:
    """Whether the integer is written as `-x`."""
    return ir.op_of(expr := value.use()) == "sub" and ir.value_of(ir.operands(expr)[0]) == 0


def bounds(value: Value) -> tuple[int, int]:
    """A lower and an upper bound, both inclusive, on a 32- or 64-bit integer value."""
    if value.constant is not None:
        return value.constant, value.constant
    whole, trace = (int(value.kind.smallest), int(value.kind.largest)), active.get()
    least, most = trace.facts.bounds(value.use()) if trace is not None and value.is_index else whole
    return (least, most) if whole[0] <= least and most <= whole[1] else whole
