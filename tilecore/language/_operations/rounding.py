"""Arithmetic with a chosen accuracy: IEEE rounding modes, or the special function unit's fast approximations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._values.keywords import described
from .._values.scalars import FLOAT32, Scalar, Value, apply, convert
from .._values.trace import ChoiceError, mistake
from .scalar import floats, fma, unary


def _rounded(op: str, mode: str, x: Scalar, *others: Scalar) -> Value:
    if mode not in ("rn", "rz", "ru", "rd"):
        raise mistake(f"rounding_mode is 'rn', 'rz', 'ru' or 'rd', not {mode!r}", ChoiceError)
    kind = (floats(x) if isinstance(x, Value) else floats(x, *others))[0].kind
    operands = [convert(each, kind) for each in (x, *others)]
    if kind.bits < 32 and mode != "rn":
        raise mistake(f"{kind} is rounded only to nearest, not in the mode {mode!r}", ChoiceError)
    return fma(*operands) if op == "fma" and kind.bits < 32 else apply(f"{op}_{mode}", *operands)


def _binary(name: str, op: str, symbol: str) -> Callable[..., Value]:
    def function(x: Scalar, y: Scalar, rounding_mode: str = "rn") -> Value:
        return _rounded(op, rounding_mode, x, y)

    doc = f'x {symbol} y in x\'s dtype, never fused or approximated. The modes are "rn", "rz", "ru", "rd".'
    return described(function, name, doc)


ieee_add, ieee_sub = _binary("ieee_add", "add", "+"), _binary("ieee_sub", "sub", "-")
ieee_mul, ieee_fdiv = _binary("ieee_mul", "mul", "*"), _binary("ieee_fdiv", "div", "/")


def fmul(x: Scalar, y: Scalar) -> Value:
    """x * y, never fused with an addition."""
    return _rounded("mul", "rn", x, y)


def ieee_fmaf(x: Scalar, y: Scalar, z: Scalar, rounding_mode: str = "rn") -> Value:
    """x * y + z, rounded once. `rounding_mode` is "rn" (to nearest), "rz" (to zero), "ru" (up) or "rd" (down)."""
    return _rounded("fma", rounding_mode, x, y, z)


def ieee_frcp(x: Scalar, rounding_mode: str = "rn") -> Value:
    """1 / x, correctly rounded. `rounding_mode` is "rn" (to nearest), "rz" (to zero), "ru" (up) or "rd" (down)."""
    return _rounded("div", rounding_mode, 1, x)


def ieee_fsqrt(x: Scalar, rounding_mode: str = "rn") -> Value:
    """sqrt(x), correctly rounded. `rounding_mode` is "rn" (to nearest), "rz" (to zero), "ru" (up) or "rd" (down)."""
    return _rounded("sqrt", rounding_mode, x)


def ieee_frsqrt(x: Scalar) -> Value:
    """1 / sqrt(x), rounded once, to nearest even."""
    (value,) = floats(x)
    if value.kind.bits > 32:
        raise mistake("T.ieee_frsqrt takes at most a float32; for a float64, use T.rsqrt", ChoiceError)
    return convert(apply("rsqrt_rn", convert(value, FLOAT32)), value.kind)


def fast_rcp(x: Scalar) -> Value:
    """1 / x, to within a unit in the last place. Subnormals may count as zero."""
    return apply("approximate_div", *floats(1, x))


def _approximate(name: str) -> Callable[..., Any]:
    return unary(f"__{name}", f"`T.{name}`, quicker and less accurate, as CUDA's `__{name}f`.", f"approximate_{name}")


__exp, __exp10, __log, __log2, __log10, __sin, __cos, __tan = map(
    _approximate, "exp exp10 log log2 log10 sin cos tan".split()
)
