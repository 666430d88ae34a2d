"""Functions of scalars."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ... import ir
from .. import dtypes
from .._values import methods
from .._values.build import counting, variable, when
from .._values.integers import as_index, bounds, is_negation
from .._values.keywords import described, formerly
from .._values.scalars import (
    BOOL,
    FLOAT32,
    INT32,
    UINT32,
    Integer,
    NotScalar,
    Scalar,
    Value,
    apply,
    as_value,
    binary,
    condition,
    constant,
    convert,
    every,
    logical,
    logical_not,
    plain,
    promoted,
    reinterpreted,
    select,
    signed_constant,
    wrap,
)
from .._values.trace import ChoiceError, MismatchError, active, mistake
from .._values.vectors import packed, repacked


def _integers(op: str, left: Any, right: Any) -> Any:
    """Apply the binary `op`, lane by lane on vectors. Two Python ints give a Python int."""
    if isinstance(left, NotScalar) or isinstance(right, NotScalar):
        return (left if isinstance(left, NotScalar) else right).lanewise(partial(binary, op), left, right)
    result = binary(op, left, right)
    return result if isinstance(left, Value) or isinstance(right, Value) or result.kind.is_float else plain(result)


@formerly(a="lhs", b="rhs")
def ceildiv(lhs: Integer, rhs: Integer, span: None = None) -> Any:
    """`lhs / rhs`, rounded up. On Python ints it gives a Python int."""
    if isinstance(lhs, float) or isinstance(rhs, float):
        raise mistake(f"T.ceildiv takes integers, not {lhs} and {rhs}; `/` gives a float, `//` an integer")
    kind, (top, bottom) = promoted(lhs, rhs)
    if kind.is_float:
        raise mistake(f"T.ceildiv takes integers, not {kind}; for floats, use T.ceil(a / b)")
    if top.constant is not None and bottom.constant:
        quotient = -(-top.constant // bottom.constant)
        if not (isinstance(lhs, Value) or isinstance(rhs, Value)):
            return quotient
        return as_value(quotient) if kind.bits < 32 or kind == INT32 else constant(quotient, kind)
    kind = kind if kind.bits >= 32 else INT32
    top, bottom = convert(top, kind), convert(bottom, kind)
    trace, (least, most) = active.get(), bounds(bottom)
    is_on_host = trace is None or trace.launch is None  # the host computes sizes and grids in 64 bits
    if least > 0 and (is_on_host or bounds(top)[1] + most - 1 <= kind.largest):
        return (top + (bottom - 1)) // bottom
    top, bottom = top.named("dividend"), bottom.named("divisor")
    return top // bottom + select(top % bottom != 0, 1, 0)


def align_up(x: Integer, y: Integer) -> Any:
    """Round x up to a multiple of y."""
    return ceildiv(x, y) * y


def floordiv(a: Integer, b: Integer, span: None = None) -> Any:
    """`a // b`, rounded down."""
    return _integers("floordiv", a, b)


def floormod(a: Integer, b: Integer, span: None = None) -> Any:
    """`a % b`, with the sign of `b`."""
    return _integers("floormod", a, b)


def truncdiv(a: Integer, b: Integer, span: None = None) -> Value:
    """The integer quotient rounded toward zero, as in C."""
    return (a - truncmod(a, b)) // b


def truncmod(a: Integer, b: Integer, span: None = None) -> Value:
    """The integer remainder with the sign of `a`, as in C."""
    a, b = as_value(a), as_value(b)
    remainder = (a % b).named("remainder")  # not of absolute values, which overflow for the least integer
    if remainder.kind in ("uint32", "uint64"):
        return remainder
    return select(logical("and", (a < 0) != (b < 0), remainder != 0), remainder - b, remainder)


def _of_bits(name: str, operation: Callable[[Any, Any], Any], doc: str) -> Callable[..., Any]:
    def function(x: Integer, y: Integer, span: None = None) -> Any:
        return operation(x, y)

    return described(function, name, doc)


shift_left = _of_bits("shift_left", operator.lshift, "`x << y`.")
shift_right = _of_bits("shift_right", operator.rshift, "`x >> y`.")
bitwise_and = _of_bits("bitwise_and", operator.and_, "`x & y`.")
bitwise_or = _of_bits("bitwise_or", operator.or_, "`x | y`.")
bitwise_xor = _of_bits("bitwise_xor", operator.xor, "`x ^ y`.")


def bitwise_not(x: Integer, span: None = None) -> Any:
    """`~x`."""
    return ~x


def max(a: Scalar, b: Scalar) -> Any:
    """The greater of `a` and `b`. If one is NaN, the result is the other."""
    return _integers("max", a, b)


def min(a: Scalar, b: Scalar) -> Any:
    """The lesser of `a` and `b`. If one is NaN, the result is the other."""
    return _integers("min", a, b)


@formerly(x="dst", lo="min_val", hi="max_val")
def clamp(dst: Scalar, min_val: Scalar, max_val: Scalar) -> Any:
    """`min(max(dst, min_val), max_val)`."""
    return min(max(dst, min_val), max_val)


def clamp_symmetric(x: Scalar, limit: Scalar) -> Any:
    """`T.clamp(x, -limit, limit)`."""
    return clamp(x, -limit, limit)


@formerly(c="cond", a="t", b="f")
def if_then_else(cond: Scalar, t: Scalar, f: Scalar, span: None = None) -> Value:
    """`t` if `cond` holds, else `f`. Only the chosen side is evaluated, so it can guard a load."""
    return select(condition(cond), t, f)


def And(a: Scalar = True, b: Scalar = True, *conditions: Scalar, span: None = None) -> Value:
    """Whether all the conditions hold."""
    return every([condition(one) for one in (a, b, *conditions)])


def Or(a: Scalar = False, b: Scalar = False, *conditions: Scalar, span: None = None) -> Value:
    """Whether any of the conditions holds."""
    result = constant(False, BOOL)
    for one in (a, b, *conditions):
        result = logical("or", result, condition(one))
    return result


@formerly(c="a")
def Not(a: Scalar, span: None = None) -> Value:
    """Logical not: true if `a` is false or zero."""
    return logical_not(condition(a))


def floats(*things: Any) -> list[Value]:
    kind, operands = promoted(*things)
    return [convert(operand, kind if kind.is_float else FLOAT32) for operand in operands]


def unary(name: str, doc: str, ir_name: str = "", keeps_integers: bool = False) -> Callable[..., Any]:
    def of_one(x: Scalar) -> Any:
        if isinstance(x, NotScalar):
            return x.lanewise(of_one, x)
        value = as_value(x)
        return value if keeps_integers and not value.kind.is_float else apply(ir_name or name, *floats(value))

    def with_span(x: Scalar, span: None = None) -> Any:  # in TileLang, only the roundings take one
        return of_one(x)

    return described(with_span if keeps_integers else of_one, name, doc)


exp = unary("exp", "e to the power x.")
exp2 = unary("exp2", "2 to the power x.")
exp10 = unary("exp10", "10 to the power x.")
expm1 = unary("expm1", "exp(x) - 1, accurate near 0.")
log = unary("log", "The natural logarithm.")
log2 = unary("log2", "The logarithm to base 2.")
log10 = unary("log10", "The logarithm to base 10.")
log1p = unary("log1p", "log(1 + x), accurate near 0.")
sqrt = unary("sqrt", "The square root.")
rsqrt = unary("rsqrt", "1 / sqrt(x).")
sin = unary("sin", "The sine.")
cos = unary("cos", "The cosine.")
tan = unary("tan", "The tangent.")
asin = unary("asin", "The inverse sine.")
acos = unary("acos", "The inverse cosine.")
atan = unary("atan", "The inverse tangent.")
sinh = unary("sinh", "The hyperbolic sine.")
cosh = unary("cosh", "The hyperbolic cosine.")
tanh = unary("tanh", "The hyperbolic tangent.")
asinh = unary("asinh", "The inverse hyperbolic sine.")
acosh = unary("acosh", "The inverse hyperbolic cosine.")
atanh = unary("atanh", "The inverse hyperbolic tangent.")
erf = unary("erf", "The error function.")
floor = unary("floor", "The greatest whole number not above x.", keeps_integers=True)
ceil = unary("ceil", "The least whole number not below x.", keeps_integers=True)
trunc = unary("trunc", "x without its fraction.", keeps_integers=True)
nearbyint = unary("nearbyint", "The nearest whole number, ties to even.", "round", keeps_integers=True)
_ROUNDINGS = {"ties-to-even": nearbyint, "ties-away-from-zero": unary("round_away", "", keeps_integers=True)}


def round(x: Scalar, rounding_mode: str = "ties-to-even", span: None = None) -> Any:
    """Round to the nearest whole number. Ties go to even, unless `rounding_mode="ties-away-from-zero"`."""
    if rounding_mode not in _ROUNDINGS:
        raise mistake(f"rounding_mode is {' or '.join(map(repr, _ROUNDINGS))}, not {rounding_mode!r}", ChoiceError)
    return _ROUNDINGS[rounding_mode](x)


def sigmoid(x: Scalar) -> Value:
    """1 / (1 + exp(-x))."""
    (value,) = floats(x)
    wide = convert(value, value.kind if value.kind.bits >= 32 else FLOAT32)
    return convert(1 / (1 + exp(-wide)), value.kind)


def abs(x: Scalar, span: None = None) -> Value:
    """The absolute value."""
    return builtins.abs(as_value(x))


@formerly(y="x1", x="x2")
def atan2(x1: Scalar, x2: Scalar) -> Value:
    """The arc tangent of x1 / x2, in the quadrant of the point (x2, x1)."""
    return apply("atan2", *floats(x1, x2))


def fmod(x: Scalar, y: Scalar) -> Value:
    """The remainder of x / y, with the sign of x."""
    return apply("fmod", *floats(x, y))


@formerly(x="x1", y="x2")
def copysign(x1: Scalar, x2: Scalar) -> Value:
    """The magnitude of x1 with the sign of x2."""
    return apply("copysign", *floats(x1, x2))


def hypot(x1: Scalar, x2: Scalar) -> Value:
    """sqrt(x1 * x1 + x2 * x2), without intermediate overflow."""
    return apply("hypot", *floats(x1, x2))


def ldexp(x1: Scalar, x2: Integer) -> Value:
    """x1 times 2 to the power x2, which is an integer."""
    (value,), power = floats(x1), as_index(x2, "the exponent of T.ldexp")
    wide = convert(value, value.kind if value.kind.bits >= 32 else FLOAT32)
    power = convert(power if power.kind == INT32 else clamp(power, -4096, 4096), INT32)
    scaled = Value(ir.call("ldexp", wide.kind, wide.use(), power.use()), wide.kind, [wide, power], opaque=True)
    return convert(scaled, value.kind)


def nextafter(x1: Scalar, x2: Scalar) -> Value:
    """The float next to x1, in the direction of x2."""
    start, goal = (each.named("operand") for each in floats(x1, x2))
    word = ir.dtype(f"uint{start.kind.bits}")
    bits = reinterpret(start, word)
    least = reinterpret(goal, word) & 1 << word.bits - 1 | 1
    moved = select(start == 0, least, select((start < goal) == (start > 0), bits + 1, bits - 1))
    result = select(start == goal, goal, reinterpret(convert(moved, word), start.kind))
    return select(isnan(start) | isnan(goal), start + goal, result)


def fma(x: Scalar, y: Scalar, z: Scalar) -> Value:
    """x * y + z, rounded once."""
    return apply("fma", *floats(x, y, z))


def _is_negative(exponent: Value) -> bool:
    """Whether it is meant to be: it may be below 0, and is either never above or written as `-x`."""
    if exponent.kind.bits < 32:  # the negation of a uint8 is computed in int32
        exponent = convert(exponent, INT32)
    least, most = bounds(exponent)
    return least < 0 and (most <= 0 or is_negation(exponent))


def pow(x: Scalar, y: Scalar, span: None = None) -> Value:
    """x to the power y. Integers give a truncated integer, or a float if y is negated or is never positive."""
    kind, (base, exponent) = promoted(x, y)
    known = as_value(exponent).constant
    if known is not None and known == 2:
        base = convert(base, kind).named("base")
        return base * base
    if not kind.is_float and exponent.kind in ("uint32", "uint64") and is_negation(exponent):  # `-x` has wrapped around
        return apply("pow", *floats(base, convert(exponent, ir.dtype(exponent.kind[1:]))))
    if kind.is_float or _is_negative(exponent):
        return apply("pow", *floats(base, exponent))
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


def _class_test(name: str, doc: str, for_integers: bool = False) -> Callable[..., Value]:
    def function(x: Scalar, span: None = None) -> Value:
        value = as_value(x)
        return apply(name, value, result=BOOL) if value.kind.is_float else constant(for_integers, BOOL)

    return described(function, name, doc)


isnan = _class_test("isnan", "Whether x is NaN.")
isinf = _class_test("isinf", "Whether x is infinite.")
isfinite = _class_test("isfinite", "Whether x is neither infinite nor NaN.", for_integers=True)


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


def __ffs(value: Integer) -> Value:
    """The position of the lowest set bit, counted from 1, or 0 if no bit is set."""
    bits = as_index(value, "the operand of T.__ffs").named("bits")
    return bits.kind.bits - clz(bits & -bits)


def __fns(mask: Integer, base: Integer, offset: Integer) -> Value:
    """The position of the `offset`-th set bit of `mask`, searching up from bit `base`, or down if `offset` < 0.

    `mask` is a uint32. The search includes bit `base`, and an `offset` of 0 tests only that bit. If there is no such
    bit, the result is 2 ** 32 - 1.
    """
    first, count = (convert(as_index(each, "an operand of T.__fns"), INT32).named("n") for each in (base, offset))
    bits = convert(as_index(mask, "the mask of T.__fns"), UINT32).named("mask")
    found, left = variable("found", UINT32, -1), variable("left", INT32, max(abs(count), 1))
    with counting(32, "step") as step:
        place = (first + select(count < 0, -step, step)).named("place")
        is_set = (place >= 0) & (place < 32) & (bits >> (place & 31) & 1 != 0) & ((count != 0) | (step == 0))
        with when(is_set):
            found.store(select(left.load() == 1, convert(place, UINT32), found.load()))
            left.store(left.load() - 1)
    return found.load()


def infinity(dtype: Any, span: None = None) -> Value:
    """Positive infinity in `dtype`. For negative infinity, write `-T.infinity(dtype)`."""
    kind = dtypes.stored(dtype)
    if not kind.is_float:
        raise mistake(f"{kind} has no infinity; T.max_value and T.min_value give its limits")
    return signed_constant(math.inf, kind)


def max_value(dtype: Any, span: None = None) -> Value:
    """The largest finite value of `dtype`."""
    return constant(dtypes.stored(dtype).largest, dtypes.stored(dtype))


def min_value(dtype: Any, span: None = None) -> Value:
    """The most negative finite value of `dtype`, or 0 if it is unsigned."""
    return constant(dtypes.stored(dtype).smallest, dtypes.stored(dtype))


def cast(value: Scalar, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None, span: None = None) -> Any:
    """Convert to `dtype`. Floats round to nearest even, float8 and float4 saturate, and float to integer truncates."""
    if isinstance(value, str):
        raise mistake("T.cast takes the value first and then the dtype; T.Cast takes them the other way round")
    if round not in ("", "rn") or not sat or rbits is not None:
        raise mistake("T.cast supports only rounding to nearest even with saturation: leave out round, sat and rbits")
    if isinstance(value, NotScalar) or dtypes.dtype(dtype).lanes > 1:
        return dtypes.dtype(dtype)(value)
    result = convert(value, dtypes.stored(dtype))
    return _as_tfloat32(result.named("wide")) if round and dtypes.dtype(dtype) == "tfloat32" else result


def _as_tfloat32(value: Value) -> Value:
    """A float32 with the last 13 bits rounded off, to nearest even."""
    bits = reinterpret(value, UINT32)
    return select(isnan(value), value, reinterpret(bits + 0xFFF + (bits >> 13 & 1) & 0xFFFFE000, FLOAT32))


def Cast(dtype: Any, value: Scalar, annotations: None = None, span: None = None) -> Any:
    """`T.cast` with the dtype first."""
    if isinstance(value, str):
        raise mistake("T.Cast takes the dtype first and then the value; T.cast takes them the other way round")
    return cast(value, dtype)


def reinterpret(value: Any, dtype: Any, span: None = None) -> Any:
    """The same bits as another dtype of the same width. The arguments may come in either order."""
    if isinstance(value, str):
        value, dtype = dtype, value
    if isinstance(value, NotScalar) or dtypes.dtype(dtype).lanes > 1:
        return repacked(value, dtypes.dtype(dtype))
    return reinterpreted(as_value(value), dtypes.stored(dtype))


def index_to_coordinates(index: Integer, shape: Sequence[Integer]) -> list[Any]:
    """The coordinates of position `index` in a row-major array of that shape."""
    rest, coordinates = as_index(index, "the index").named("index"), []
    for extent in reversed(shape):
        coordinates.append(rest % extent)
        rest = rest // extent
    return [coordinate if isinstance(index, Value) else plain(coordinate) for coordinate in reversed(coordinates)]


def _constructed(dtype: dtypes.dtype, values: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """`T.float32(x)`, `T.float16x2(a, b)`, or with no value a new dynamic size."""
    values += tuple(keywords.pop(name) for name in ("value", "expr") if name in keywords)
    for name in keywords.keys() - {"is_size_var", *("dtype", "storage_scope") * (dtype == "handle")}:
        raise mistake(f"T.{dtype} takes no {name}", MismatchError)
    if dtype == "handle" and (not values or values[0] is None or isinstance(values[0], str)):
        return dtype  # what it points to is said by T.make_tensor
    if dtype.lanes > 1:
        return packed(values, dtype)
    if len(values) > 1:
        raise mistake(f"T.{dtype} takes one value, not {len(values)}", MismatchError)
    if not values or values[0] is None:
        return wrap(ir.var("size", dtypes.stored(dtype)))
    is_spelt = type(values[0]) is str and values[0] in ("inf", "-inf", "nan")
    return convert(float(values[0]) if is_spelt else values[0], dtypes.stored(dtype))


methods.power, methods.construct = pow, _constructed
