"""Functions of scalars."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

from .. import ir
from . import dtypes
from ._build import counting, variable
from ._trace import active, mistake
from ._values import (
    BOOL,
    FLOAT32,
    INT32,
    Integer,
    Scalar,
    Value,
    apply,
    as_index,
    as_value,
    binary,
    bounds,
    condition,
    constant,
    convert,
    every,
    exact,
    logical,
    logical_not,
    plain,
    promoted,
    select,
)  # fmt: skip


def _integers(op: str, left: Any, right: Any) -> Any:
    """The operation, giving a Python int on Python ints."""
    result = binary(op, left, right)
    return result if isinstance(left, Value) or isinstance(right, Value) or result.kind.is_float else plain(result)


def ceildiv(a: Integer, b: Integer) -> Any:
    """`a / b`, rounded up. On Python ints it gives a Python int."""
    if isinstance(a, float) or isinstance(b, float):
        raise mistake(f"T.ceildiv takes integers, not {a} and {b}; `/` gives a float, `//` an integer")
    kind, (top, bottom) = promoted(a, b)
    if kind.is_float:
        raise mistake(f"T.ceildiv takes integers, not {kind}; for floats, use T.ceil(a / b)")
    if top.constant is not None and bottom.constant:
        quotient = -(-top.constant // bottom.constant)
        is_typed = isinstance(a, Value) or isinstance(b, Value)
        return (
            (as_value(quotient) if kind.bits < 32 or kind == INT32 else constant(quotient, kind))
            if is_typed
            else quotient
        )
    kind = kind if kind.bits >= 32 else INT32
    top, bottom = convert(top, kind), convert(bottom, kind)
    trace, (least, most) = active.get(), bounds(bottom)
    is_on_host = trace is None or trace.launch is None  # sizes and grids are reckoned in 64 bits
    if least > 0 and (is_on_host or bounds(top)[1] + most - 1 <= kind.largest):
        return (top + (bottom - 1)) // bottom
    top, bottom = top.named("dividend"), bottom.named("divisor")
    return top // bottom + select(top % bottom != 0, 1, 0)


def floordiv(a: Integer, b: Integer) -> Any:
    """`a // b`, rounded down."""
    return _integers("floordiv", a, b)


def floormod(a: Integer, b: Integer) -> Any:
    """`a % b`, with the sign of `b`."""
    return _integers("floormod", a, b)


def truncdiv(a: Integer, b: Integer) -> Value:
    """The integer quotient rounded toward zero, as in C."""
    return (a - truncmod(a, b)) // b


def truncmod(a: Integer, b: Integer) -> Value:
    """The integer remainder with the sign of `a`, as in C."""
    remainder = (abs(a) % abs(b)).named("remainder")
    return select(as_value(a) < 0, -remainder, remainder)


def shift_left(x: Integer, y: Integer) -> Any:
    """`x << y`."""
    return x << y


def shift_right(x: Integer, y: Integer) -> Any:
    """`x >> y`."""
    return x >> y


def bitwise_and(x: Integer, y: Integer) -> Any:
    """`x & y`."""
    return x & y


def bitwise_or(x: Integer, y: Integer) -> Any:
    """`x | y`."""
    return x | y


def bitwise_xor(x: Integer, y: Integer) -> Any:
    """`x ^ y`."""
    return x ^ y


def bitwise_not(x: Integer) -> Any:
    """`~x`."""
    return ~x


def max(a: Scalar, b: Scalar) -> Any:
    """The greater of two. NaN is skipped."""
    return _integers("max", a, b)


def min(a: Scalar, b: Scalar) -> Any:
    """The lesser of two. NaN is skipped."""
    return _integers("min", a, b)


def clamp(x: Scalar, lo: Scalar, hi: Scalar) -> Any:
    """`min(max(x, lo), hi)`."""
    return min(max(x, lo), hi)


def if_then_else(c: Scalar, a: Scalar, b: Scalar) -> Value:
    """`a` if `c` holds, else `b`. Only the chosen side is evaluated, so it can guard a load."""
    return select(condition(c), a, b)


def And(*conditions: Scalar) -> Value:
    """Whether all the conditions hold."""
    return every([condition(one) for one in conditions])


def Or(*conditions: Scalar) -> Value:
    """Whether any of the conditions holds."""
    result = constant(False, BOOL)
    for one in conditions:
        result = logical("or", result, condition(one))
    return result


def Not(c: Scalar) -> Value:
    """Whether the condition fails."""
    return logical_not(condition(c))


def _floats(*things: Any) -> list[Value]:
    kind, operands = promoted(*things)
    return [convert(operand, kind if kind.is_float else FLOAT32) for operand in operands]


def _unary(name: str, doc: str, keeps_integers: bool = False) -> Callable[[Scalar], Value]:
    def function(x: Scalar) -> Value:
        value = as_value(x)
        return value if keeps_integers and not value.kind.is_float else apply(name, *_floats(value))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


exp = _unary("exp", "e to the power x.")
exp2 = _unary("exp2", "2 to the power x.")
exp10 = _unary("exp10", "10 to the power x.")
expm1 = _unary("expm1", "exp(x) - 1, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2.")
log10 = _unary("log10", "The logarithm to base 10.")
log1p = _unary("log1p", "log(1 + x), accurate near 0.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
tan = _unary("tan", "The tangent.")
asin = _unary("asin", "The inverse sine.")
acos = _unary("acos", "The inverse cosine.")
atan = _unary("atan", "The inverse tangent.")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
erf = _unary("erf", "The error function.")
floor = _unary("floor", "The greatest whole number not above x.", keeps_integers=True)
ceil = _unary("ceil", "The least whole number not below x.", keeps_integers=True)
trunc = _unary("trunc", "x without its fraction.", keeps_integers=True)
round = _unary("round", "The nearest whole number, ties to even.", keeps_integers=True)


def sigmoid(x: Scalar) -> Value:
    """1 / (1 + exp(-x))."""
    (value,) = _floats(x)
    wide = convert(value, value.kind if value.kind.bits >= 32 else FLOAT32)
    return convert(1 / (1 + exp(-wide)), value.kind)


def abs(x: Scalar) -> Value:
    """The magnitude."""
    return builtins.abs(as_value(x))


def atan2(y: Scalar, x: Scalar) -> Value:
    """The angle of the point (x, y)."""
    return apply("atan2", *_floats(y, x))


def fmod(x: Scalar, y: Scalar) -> Value:
    """The remainder of x / y, with the sign of x."""
    return apply("fmod", *_floats(x, y))


def copysign(x: Scalar, y: Scalar) -> Value:
    """The magnitude of x with the sign of y."""
    return apply("copysign", *_floats(x, y))


def fma(x: Scalar, y: Scalar, z: Scalar) -> Value:
    """x * y + z, rounded once."""
    return apply("fma", *_floats(x, y, z))


def pow(x: Scalar, y: Scalar) -> Value:
    """x to the power y. Integers give an integer, which for a negative run-time y is truncated."""
    kind, (base, exponent) = promoted(x, y)
    known = as_value(exponent).constant
    if known is not None and known == 2:
        base = convert(base, kind).named("base")
        return base * base
    if kind.is_float or (known is not None and known < 0):
        return apply("pow", *_floats(base, exponent))
    if base.constant is not None and known is not None:
        return as_value(builtins.pow(base.constant, known))
    kind = INT32 if kind == BOOL else kind
    base, exponent = convert(base, kind).named("base"), exponent.named("exponent")
    if known is not None:
        result = constant(1, kind)
        for bit in f"{known:b}":
            result = (result * result * base if bit == "1" else result * result).named("power")
        return result
    if base.constant == 2:
        return select(logical("and", exponent >= 0, exponent < kind.bits), constant(1, kind) << exponent, 0)
    power, square = variable("power", kind, 1), variable("square", kind, base)
    with counting(exponent.kind.bits - exponent.kind.is_signed, "bit") as position:
        power.store(select(((exponent >> position) & 1) != 0, power.load() * square.load(), power.load()))
        square.store(square.load() * square.load())
    return select(logical("and", exponent < 0, abs(base) != 1), constant(0, kind), power.load())


def _class_test(name: str, x: Scalar, for_integers: bool) -> Value:
    value = as_value(x)
    return apply(name, value, result=BOOL) if value.kind.is_float else constant(for_integers, BOOL)


def isnan(x: Scalar) -> Value:
    """Whether x is NaN."""
    return _class_test("isnan", x, False)


def isinf(x: Scalar) -> Value:
    """Whether x is infinite."""
    return _class_test("isinf", x, False)


def isfinite(x: Scalar) -> Value:
    """Whether x is neither infinite nor NaN."""
    return _class_test("isfinite", x, True)


def _bit_count(name: str, x: Integer) -> Value:
    value = as_value(x)
    if not value.kind.is_integer:
        raise mistake(f"T.{name} takes an integer, not {value.kind}")
    bits = value.kind.bits
    if bits >= 32:
        return apply(name, value, result=INT32)
    count = apply(name, convert(value, INT32) & (1 << bits) - 1, result=INT32)
    return count - (32 - bits) if name == "clz" else count


def popcount(x: Integer) -> Value:
    """The number of set bits."""
    return _bit_count("popcount", x)


def clz(x: Integer) -> Value:
    """The number of leading zero bits."""
    return _bit_count("clz", x)


def infinity(dtype: Any) -> Value:
    """Positive infinity. Negate it for the other."""
    kind = dtypes.stored(dtype)
    if not kind.is_float:
        raise mistake(f"{kind} has no infinity; T.max_value and T.min_value give its limits")
    return constant(math.inf, kind)


def max_value(dtype: Any) -> Value:
    """The largest finite value."""
    return constant(dtypes.stored(dtype).largest, dtypes.stored(dtype))


def min_value(dtype: Any) -> Value:
    """The most negative finite value."""
    return constant(dtypes.stored(dtype).smallest, dtypes.stored(dtype))


def cast(value: Scalar, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None) -> Value:
    """Convert. Floats round to nearest even, float8 and float4 saturate, and float to integer truncates."""
    if isinstance(value, str):
        raise mistake("T.cast takes the value first and then the dtype; T.Cast takes them the other way round")
    if round not in ("", "rn") or not sat or rbits is not None:
        raise mistake("T.cast supports only rounding to nearest even with saturation: leave out round, sat and rbits")
    return convert(value, dtypes.stored(dtype))


def Cast(dtype: Any, value: Scalar) -> Value:
    """`T.cast` with the dtype first."""
    if isinstance(value, str):
        raise mistake("T.Cast takes the dtype first and then the value; T.cast takes them the other way round")
    return cast(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Value:
    """The same bits as another dtype of the same width. The arguments may come in either order."""
    if isinstance(value, str):
        value, dtype = dtype, value
    source, kind = as_value(value), dtypes.stored(dtype)
    if source.kind.bits != kind.bits:
        raise mistake(
            f"T.reinterpret keeps the width, but {source.kind} has {source.kind.bits} bits and {kind} {kind.bits}"
        )
    if source.kind == kind or (source.kind.is_integer and kind.is_integer):
        return convert(source, kind)
    return Value(ir.call("reinterpret", kind, exact(source)), kind, [source], opaque=True)


def index_to_coordinates(index: Integer, shape: Sequence[Integer]) -> list[Any]:
    """The coordinates of position `index` in a row-major array of that shape."""
    rest, coordinates = as_index(index, "the index").named("index"), []
    for extent in reversed(shape):
        coordinates.append(rest % extent)
        rest = rest // extent
    return [coordinate if isinstance(index, Value) else plain(coordinate) for coordinate in reversed(coordinates)]
