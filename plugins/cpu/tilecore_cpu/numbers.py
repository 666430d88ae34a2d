"""Scalar arithmetic as TVM expressions. A float under 32 bits is held as its bits, and a narrow integer as an int32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import ml_dtypes
import numpy as np
from tvm import tirx

from tilecore import ir

Value = Any  # a TVM expression

# Collects the statements that must run before the one being generated, such as the stores that `once` makes.
preceding: ContextVar[list[Any]] = ContextVar("preceding")

FLOAT, _DOUBLE, _INT32 = map(ir.dtype, ("float32", "float64", "int32"))
_IN_LLVM = {name: name for name in "sqrt floor ceil trunc copysign fma exp exp2 log log2 log10 sin cos pow".split()}
_IN_LLVM |= {
    "round": "rint",
    "round_away": "round",
    "abs": "fabs",
    # Not minnum and maxnum: LLVM's loop vectoriser can drop the last iterations of a reduction that uses those.
    "min": "minimumnum",
    "max": "maximumnum",
    "min_nan": "minimum",
    "max_nan": "maximum",
}


def is_small_float(dtype: ir.DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def held_as(dtype: ir.DType) -> str:
    return "int32" if dtype.bits < 32 and dtype != "bool" else str(dtype)


def on_the_stack(name: str, dtype: str, count: int, into: list[Any]) -> Any:
    array = tirx.decl_buffer((count,), str(dtype), name, scope="local")
    into.append(tirx.AllocBuffer(array, annotations={"disable_lower_builtin": ir.as_expr(True)}))
    return array


def once(value: Value) -> Value:
    """Returns an expression for `value` that computes it only once, however often it is used.

    The value goes through a stack cell, which LLVM removes. TVM would re-expand a bound variable in every analysis.
    """
    if isinstance(value, tirx.Var):
        return value
    cell = on_the_stack("x", ir.dtype_of(value), 1, preceding.get())
    preceding.get().append(tirx.BufferStore(cell, value, [0]))
    return tirx.BufferLoad(cell, [0])


def _as(dtype: str, value: Value) -> Value:
    if isinstance(value, tirx.IntImm) and value.value == 0:  # TVM would take it for a null pointer
        return ir.const(0, dtype)
    return tirx.reinterpret(str(dtype), value)


def _choose(condition: Value, chosen: Value | int, otherwise: Value | int) -> Value:
    return tirx.Select(condition, ir.as_expr(chosen), ir.as_expr(otherwise))


def _llvm(name: str, dtype: str, *operands: Value) -> Value:
    return tirx.call_llvm_pure_intrin(str(dtype), f"llvm.{name}", *operands)


def constant(number: float, dtype: ir.DType) -> Value:
    if is_small_float(dtype):
        return ir.const(int(np.array(number, dtype.as_numpy()).view(f"u{dtype.bytes}")))
    return ir.const(number, held_as(dtype))


def wrapped(value: Value, dtype: ir.DType) -> Value:
    """Sign- or zero-extends a narrow value, given an int32 whose low bits hold it."""
    if dtype.bits >= 32 or dtype == "bool":
        return value
    spare = 32 - dtype.bits
    return (
        ir.make("shl", value, spare) >> spare if dtype.is_integer and dtype.is_signed else value & (1 << dtype.bits) - 1
    )


def _widened(bits: Value, dtype: ir.DType) -> Value:
    bits = once(bits)
    if dtype == "bfloat16":
        return _as(FLOAT, bits << 16)
    if dtype == ir.SCALE_TYPE:  # the smallest scale, 2 ** -127, is a float32 subnormal
        return _as(FLOAT, bits << 23 | _choose((bits + 1 & 255) < 2, 1 << 22, 0))
    info, sign = ml_dtypes.finfo(dtype.as_numpy()), 1 << dtype.bits - 1
    largest = ir.value_of(constant(dtype.largest, dtype))
    # With the fields moved to where float32 has them, only the exponent's bias is wrong. Subnormals are counted
    # instead, since the processor may have been told to read float32 subnormals as 0.
    size = bits & sign - 1
    moved = size << 23 - info.nmant
    small = _as("int32", ir.make("mul", ir.cast(size, FLOAT), ir.const(float(info.smallest_subnormal), FLOAT)))
    finite = _choose(size < 1 << info.nmant, small, moved + (126 + info.minexp << 23))
    return _as(FLOAT, _choose(size > largest, moved | 0x7F800000, finite) | (bits & sign) << 32 - dtype.bits)


def _scale_above(size: Value) -> Value:
    """The bits of the least ue8m0 scale that is at or above a float32's magnitude, given that magnitude's bits."""
    above = ir.make("min", size, 0x7F000000) + 0x7FFFFF >> 23
    return _choose(size > 0x7F800000, 255, _choose(size > 0x400000, above, 0))


def _narrowed(value: Value, dtype: ir.DType) -> Value:
    """Rounds a float32 to a small float, to nearest even. 16-bit types overflow to infinity; smaller ones saturate."""
    if dtype == ir.SCALE_TYPE:
        return _scale_above(once(_as("int32", value) & 0x7FFFFFFF))
    info, sign = ml_dtypes.finfo(dtype.as_numpy()), 1 << dtype.bits - 1
    lost, most = 23 - info.nmant, ir.value_of(constant(np.inf if dtype.bits == 16 else dtype.largest, dtype))
    # This float's last bit equals the dtype's smallest subnormal, so adding it rounds a value to a multiple of that.
    ruler = ir.const(2.0 ** (info.minexp + lost), FLOAT)
    bits = once(_as("int32", value))
    size = bits & 0x7FFFFFFF
    rounded = ir.make("min", size, 0x7F800000) + (1 << lost - 1) - 1 + (size >> lost & 1) >> lost
    normal = rounded - (126 + info.minexp << info.nmant)
    subnormal = _as("int32", ir.make("add", _as(FLOAT, size), ruler)) - (127 + info.minexp + lost << 23)
    code = ir.make("min", _choose(size < 127 + info.minexp << 23, subnormal, normal), most)
    return _choose(size > 0x7F800000, sign - 1, code | bits >> 32 - dtype.bits & sign)


def _rounded_to_odd(value: Value) -> Value:
    """Rounds a float64 to float32 and sets the last bit if inexact, so that rounding it again is still correct."""
    x = once(value)
    near = ir.cast(x, FLOAT)
    sizes = [_llvm("fabs", "float64", each) for each in (ir.cast(near, "float64"), x)]
    over, under = ir.make("gt", *sizes), ir.make("lt", *sizes)
    return _as(FLOAT, _as("int32", near) - _choose(over, 1, 0) | _choose(ir.make("or", over, under), 1, 0))


def _with_sticky_bit(x: Value) -> Value:
    """A 64-bit integer that float64 holds exactly, and that rounds to a small float as `x` does."""
    low = ir.const(0xFFF, ir.dtype_of(x))
    is_small = ir.make("lt", _llvm("fabs", "float64", ir.cast(x, "float64")), ir.const(2.0**53, "float64"))
    return _choose(is_small, x, (x | (x & low) + low) & ~low)


def _truncated(value: Value, source: ir.DType, dtype: ir.DType) -> Value:
    """Converts a float to an integer, toward zero. Values out of range saturate, and NaN gives zero."""
    x = once(value)
    low, high = (ir.const(float(edge), source) for edge in (dtype.smallest, dtype.largest + 1))
    ends = [_as(dtype, ir.const(edge, f"int{dtype.bits}")) for edge in (dtype.smallest, dtype.largest)]
    below = _choose(ir.make("lt", x, low), ends[0], ir.const(0, dtype))
    return _choose(ir.make("ge", x, high), ends[1], _choose(ir.make("ge", x, low), ir.cast(x, dtype), below))


def cast(value: Value, source: ir.DType, dtype: ir.DType) -> Value:
    if source == dtype:
        return value
    if is_small_float(source):
        return cast(_widened(value, source), FLOAT, dtype)
    if is_small_float(dtype):
        is_exact = source == FLOAT or source.bits < 32
        value = _with_sticky_bit(once(value)) if source.is_integer and source.bits == 64 else value
        return _narrowed(ir.cast(value, FLOAT) if is_exact else _rounded_to_odd(ir.cast(value, "float64")), dtype)
    if dtype == "bool":
        return ir.make("not", ir.make("eq", value, ir.const(0, held_as(source))))
    if source.is_float and dtype.is_integer:
        return wrapped(_truncated(value, source, ir.dtype(held_as(dtype))), dtype)
    if source.is_signed and dtype in ("uint32", "uint64"):  # TVM's analyzer rejects a cast of what it finds negative
        value = once(value)
    return wrapped(ir.cast(value, held_as(dtype)), dtype)


def reinterpreted(value: Value, source: ir.DType, dtype: ir.DType) -> Value:
    if source.bits >= 32:
        return _as(dtype, value)
    bits = ir.cast(value, _INT32)
    return cast(bits, _INT32, dtype) if dtype == "bool" else wrapped(bits, dtype)


def operation(op: str, dtype: ir.DType, operands: Sequence[Value]) -> Value:
    """An operator or a function, whose operands all have that dtype."""
    if op in ir.PAIRED:
        op, half = ir.PAIRED[op][0], ir.dtype(ir.PAIRED[op][1])
        words = [once(_as("int32", each)) for each in operands]
        low, high = (operation(op, half, [word >> shift & 0xFFFF for word in words]) for shift in (0, 16))
        return _as("uint32", low | high << 16)
    if is_small_float(dtype) and op in ("fma", "fma_rn"):  # the odd one of the two neighbours can be rounded again
        wide = [_widened(each, dtype) for each in operands]
        down, up = (once(_rounded("fma", mode, FLOAT, wide)) for mode in ("rd", "ru"))
        return _narrowed(_choose(ir.make("eq", _as("int32", down) & 1, 1), down, up), dtype)
    if is_small_float(dtype):
        result = _of_floats(op, FLOAT, [_widened(each, dtype) for each in operands])
        return result if ir.dtype_of(result) == "bool" else _narrowed(result, dtype)
    if dtype == "bool":
        if op in ("not", "bitnot"):
            return ir.make("not", operands[0])
        result = _of_integers(op, _INT32, [ir.cast(each, _INT32) for each in operands])
        return cast(result, ir.dtype_of(result), dtype)
    result = (_of_floats if dtype.is_float else _of_integers)(op, ir.dtype(held_as(dtype)), operands)
    return wrapped(result, dtype) if op == "bitnot" else result


def _of_floats(op: str, dtype: ir.DType, operands: Sequence[Value]) -> Value:
    def again(op: str, *operands: Value) -> Value:
        return _of_floats(op, dtype, operands)

    a, zero, infinity = operands[0], ir.const(0, dtype), ir.const(np.inf, dtype)
    if op in ir.APPROXIMATE:
        return again(ir.APPROXIMATE[op], *operands)
    if op in ir.ROUNDED:
        return _rounded(*ir.ROUNDED[op], dtype, operands)
    if op in _IN_LLVM:
        return _llvm(_IN_LLVM[op], dtype, *operands)
    if op in ("add", "sub", "mul", "div", "lt", "le", "gt", "ge", "eq"):
        return ir.make(op, *operands)
    if op == "floormod":
        b = once(operands[1])
        rest = once(again("fmod", a, b))
        differ = ir.make("ne", *(ir.cast(again("lt", each, zero), "int32") for each in (rest, b)))
        return _choose(ir.make("and", again("ne", rest, zero), differ), again("add", rest, b), rest)
    derived: dict[str, Callable[[], Value]] = {
        "ne": lambda: ir.make("not", again("eq", *operands)),
        "neg": lambda: again("sub", ir.const(-0.0, dtype), a),
        "rsqrt": lambda: again("div", ir.const(1, dtype), again("sqrt", a)),
        "rsqrt_rn": lambda: ir.cast(_of_floats("rsqrt", _DOUBLE, [ir.cast(a, _DOUBLE)]), dtype),
        "floordiv": lambda: again("floor", again("div", *operands)),
        "mod": lambda: again("fmod", *operands),
        "isnan": lambda: ir.make("not", again("le", again("abs", a), infinity)),
        "isinf": lambda: again("eq", again("abs", a), infinity),
        "isfinite": lambda: again("lt", again("abs", a), infinity),
    }
    return derived[op]() if op in derived else tirx.call_pure_extern(str(dtype), op + "f" * (dtype == FLOAT), *operands)


def _rounded(op: str, mode: str, dtype: ir.DType, operands: Sequence[Value]) -> Value:
    """One operation in an explicit rounding mode. Arithmetic fences stop LLVM from fusing it with its neighbours."""

    def of(op: str, *operands: Value) -> Value:
        kind = ir.dtype_of(operands[0])
        return once(_llvm("arithmetic.fence", kind, _of_floats(op, kind, operands)))

    if mode == "rn":
        return of(op, *(_llvm("arithmetic.fence", dtype, each) for each in operands))
    if dtype != FLOAT:
        raise NotImplementedError(f"rounding a {dtype} in the mode {mode}")
    # The result in float64 shows on which side of the nearest float32 the exact result lies. Only a sum also needs the
    # rounding error of the float64 addition itself (TwoSum).
    wide, zero = [once(ir.cast(each, _DOUBLE)) for each in operands], ir.const(0, _DOUBLE)
    if op in ("mul", "div", "sqrt"):
        result, error = of(op, *wide), zero
    else:
        a, b = (
            (of("mul", *wide[:2]), wide[2]) if op == "fma" else (wide[0], of("neg", wide[1])) if op == "sub" else wide
        )
        # An exact zero is negative when rounding down, unless both terms are positive.
        result = of("neg", of("sub", of("neg", a), b)) if mode == "rd" else of("add", a, b)
        part = of("sub", result, a)
        error = of("add", of("sub", a, of("sub", result, part)), of("sub", b, part))
    near = once(ir.cast(result, FLOAT))
    bits, excess = _as("int32", near), of("add", of("sub", result, ir.cast(near, _DOUBLE)), error)
    outward = of("mul", excess, _llvm("copysign", _DOUBLE, ir.const(1, _DOUBLE), result))
    grows = {"rz": ir.const(False, "bool"), "ru": ir.make("ge", bits, 0), "rd": ir.make("lt", bits, 0)}[mode]
    step = _choose(grows, _choose(ir.make("gt", outward, zero), 1, 0), _choose(ir.make("lt", outward, zero), -1, 0))
    return _as(FLOAT, bits + step)


def _negated(x: Value, dtype: ir.DType) -> Value:
    """Negates at double width. TVM tells LLVM that `0 - x` cannot overflow, which is false for the minimum value."""
    wide = f"int{max(2 * dtype.bits, 64)}"
    return tirx.Cast(str(dtype), ir.make("sub", *(tirx.Cast(wide, each) for each in (ir.const(0, dtype), x))))


def _of_integers(op: str, dtype: ir.DType, operands: Sequence[Value]) -> Value:
    a, zero = operands[0], ir.const(0, dtype)
    if op == "neg":
        return _negated(a, dtype)
    if op == "abs":
        a = once(a)
        return _choose(a < zero, _negated(a, dtype), a)
    if op in ("popcount", "clz"):
        arguments = [a] if op == "popcount" else [a, ir.const(False, "bool")]
        return ir.cast(_llvm({"popcount": "ctpop", "clz": "ctlz"}[op], dtype, *arguments), "int32")
    if op in ("div", "mod", "floordiv", "floormod"):
        return _divided(op, dtype, *operands)
    if op in ("add", "sub", "mul") and dtype in ("uint32", "uint64"):
        # TVM tells LLVM that these never wrap. At twice the width that is true, and LLVM narrows them again.
        wide = f"{'int' if op == 'sub' else 'uint'}{2 * dtype.bits}"
        return tirx.Cast(str(dtype), ir.make(op, *(tirx.Cast(wide, each) for each in operands)))
    return ir.make(op.removesuffix("_nan"), *operands)


def _divided(op: str, dtype: ir.DType, a: Value, b: Value) -> Value:
    """Integer division that never traps, as on a GPU: an iteration beyond a tensor's edge may load a zero divisor."""
    zero, one, known = ir.const(0, dtype), ir.const(1, dtype), ir.value_of(b) or 0
    floors, is_quotient = "floor" in op and dtype.is_signed, "div" in op
    if floors and known > 0 and known & known - 1 == 0:
        return ir.make("shr", a, known.bit_length() - 1) if is_quotient else ir.make("bitand", a, known - 1)
    a, b = once(a), once(b)
    is_minus_one = ir.make("eq", b, -1) if dtype.is_signed else ir.const(False, "bool")
    safe = _choose(ir.make("or", ir.make("eq", b, zero), is_minus_one), one, b)
    quotient, rest = _choose(is_minus_one, _negated(a, dtype), ir.make("div", a, safe)), ir.make("mod", a, safe)
    if not floors:
        return quotient if is_quotient else rest
    rounds = ir.make("and", ir.make("ne", rest, zero), (rest ^ b) < zero)
    return _choose(rounds, quotient - one, quotient) if is_quotient else _choose(rounds, rest + b, rest)
