"""Defines the integer operations that C++ leaves undefined. This is done last, so no analysis has to see through it."""

from __future__ import annotations

from ... import ir


def nonzero(divisor: ir.Expr, bounds: tuple[int, int]) -> ir.Expr:
    """The divisor, or 1 in place of 0, which a thread beyond a tensor's edge may well have loaded.

    C++ would take a bare division for proof that the thread is in bounds, and drop its guards.
    """
    (least, most), dtype = bounds, ir.dtype_of(divisor)
    if least > 0 or most < 0:
        return divisor
    if least == 0 and dtype.bits >= 32:  # a narrower unsigned value may be negative midway
        return ir.make("max", divisor, 1)
    return ir.make("select", ir.make("eq", divisor, 0), ir.const(1, dtype), divisor)


def is_shift_count(count: ir.Expr, facts: ir.Facts) -> bool:
    """Whether the count is surely from 0 to the width less 1, as `i - j` is for `j in range(i + 1)`."""
    dtype = ir.dtype_of(count)
    if dtype.bits < 8 or dtype == "bool":
        return True
    while ir.op_of(count) == "cast" and ir.dtype_of(count).bits >= 8 and ir.dtype_of(ir.operands(count)[0]).is_integer:
        count = ir.operands(count)[0]  # a cast keeps so small a number
    least, most = facts.bounds(count)
    is_natural = least >= 0 or (ir.is_index_arithmetic(count) and facts.proves_below(0 - count, 1))
    return is_natural and most < max(dtype.bits, 32)


def clamped_shift(op: str, value: ir.Expr, count: ir.Expr) -> ir.Expr:
    """A shift that pushes every bit out if its count is the width or more, as PTX's does. C++ leaves that undefined."""
    dtype = ir.dtype_of(value)
    width = max(dtype.bits, 32)
    count = ir.cast(count, f"uint{width}")
    shifted = ir.make(op, value, ir.cast(ir.make("min", count, width - 1), dtype))
    if op == "shr" and (dtype.is_signed or dtype.bits < 32):
        return shifted
    return ir.make("select", ir.make("lt", count, width), shifted, ir.const(0, dtype))
