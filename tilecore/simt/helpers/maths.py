"""Arithmetic, and the functions of `ir.FUNCTIONS`. A small float is computed as a float32 and rounded back."""

from __future__ import annotations

import math

from ... import ir
from ..device_function import DeviceFunction
from .casts import FLOAT, FLUSH, HALF, cast, flushed
from .library import Library, Unavailable, infix, prefix
from .types import (
    BIT_CAST,
    SMALL_FLOATS,
    bits_type,
    emulator_type,
    from_bits,
    literal,
    reinterpreted,
    to_bits,
    value_type,
)

_define = DeviceFunction.define

SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "and": "&&", "or": "||",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
    "bitand": "&", "bitor": "|", "bitxor": "^", "shl": "<<", "shr": ">>",
}  # fmt: skip
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_C_NAMES = {"round": "rint", "abs": "fabs", "min": "fmin", "max": "fmax", "mod": "fmod", "round_away": "round"}

_TESTS = (*_COMPARISONS, "isnan", "isinf", "isfinite")
# These only move or inspect bits, so they never flush subnormals.
_KEEP_SUBNORMALS = ("copysign", "isnan", "isinf", "isfinite", "max_nan", "min_nan")
_MOST_MULTIPLIED = 64  # each multiply adds error; beyond this exponent, exp2(b * log2(a)) is more accurate

# The emulator's models of the instructions that fast math uses.
_FAST = {
    "exp2": "__builtin_exp2f(flush(a))",
    "log2": "__builtin_log2f(flush(a))",
    "sqrt": "__builtin_sqrtf(flush(a))",
    "rsqrt": "1 / __builtin_sqrtf(flush(a))",
    "div": "flush(a) * flush(1 / flush(b))",
}
# Rounding to odd keeps a sum off the ties of a narrower float, so that the two roundings give the result of one. The
# operands are small floats, whose product is exact. `lost` is the sum's rounding error, by Knuth's two-sum.
_TO_ODD = _define(
    "float to_odd(float sum, float product, float c)",
    """
    const float part = sum - product, lost = (product - (sum - part)) + (c - part);
    if (!(lost > 0 || lost < 0) || sum == 0) return sum;
    return bit_cast<float>((bit_cast<unsigned>(sum) - ((lost < 0) != (sum < 0))) | 1);
    """,
    needs=[BIT_CAST],
)


def operation(library: Library, op: str, dtype: ir.DType, *operands: str) -> str:
    """A binary operation or a function, whose operands all have that dtype."""
    if dtype in SMALL_FLOATS:
        return _of_small_floats(library, op, dtype, operands)
    if op == "neg":
        return prefix("-", flushed(library, operands[0]) if dtype == FLOAT else operands[0])
    return (_of_floats if dtype.is_float else _of_integers)(library, op, dtype, operands)


def function(library: Library, name: str, result: ir.DType, dtypes: list[ir.DType], operands: list[str]) -> str | None:
    if supplied := library.supplied(name, result, *dtypes):
        return library.call(supplied, *operands)
    if name == "reinterpret":
        return reinterpreted(library, operands[0], dtypes[0], result)
    if name in ir.PAIRED:
        return library.call(_of_pairs(library, name, "abc"[: len(operands)]), *operands)
    return operation(library, name, dtypes[0], *operands) if name in ir.FUNCTIONS else None


def whole_power(library: Library, dtype: ir.DType, base: str, exponent: float | None) -> str | None:
    """With fast math, a small whole power by squaring and multiplying: x ** 5 is (x * x) * (x * x) * x."""
    if not library.options.fast_math or dtype == "float64" or exponent is None:
        return None
    if not 1 <= abs(exponent) <= _MOST_MULTIPLIED or exponent % 1:
        return None
    count = int(abs(exponent))
    lines = [f"x = {_of_floats(library, 'div', FLOAT, ('1.0f', 'x'))};"] * (exponent < 0) + ["float y = x;"]
    for bit in f"{count:b}"[1:]:
        lines += [f"y = {_of_floats(library, 'mul', FLOAT, ('y', factor))};" for factor in "yx"[: 1 + int(bit)]]
    signature = f"float power_{'minus_' * (exponent < 0)}{count}(float x)"
    power = library.call(_define(signature, "\n".join([*lines, "return y;"])), cast(library, base, dtype, FLOAT))
    return cast(library, power, FLOAT, dtype)


def _fast_power(library: Library) -> DeviceFunction:
    """pow for fast math. A bare exp2(b * log2(a)) would be NaN for any negative a, and for 0 ** 0 and 1 ** inf."""

    def of(op: str, *operands: str) -> str:
        return _of_floats(library, op, FLOAT, operands)

    return _define(
        "float fast_pow(float a, float b)",
        f"""
        const float base = {of("abs", "a")}, half = {of("mul", "b", "0.5f")};
        const bool is_whole = {of("eq", of("trunc", "b"), "b")}, is_odd = is_whole && {of("trunc", "half")} != half;
        const float size = {of("eq", "b", "0.0f")} || base == 1 && (is_whole || a == 1)
          ? 1 : {of("exp2", of("mul", "b", of("log2", "base")))};
        if (!is_whole && {of("lt", "a", "0.0f")} && !{of("isinf", "a")}) return {literal(library, math.nan, FLOAT)};
        return is_odd ? {of("copysign", "size", "a")} : size;
        """,
    )


def _of_small_floats(library: Library, op: str, dtype: ir.DType, operands: tuple[str, ...]) -> str:
    is_simple = op in ("add", "sub", "mul", "fma", "min", "max", "abs") and dtype.bits == 16
    if is_simple and (device := library.dialect.arithmetic(op, dtype)):
        native = library.use(_native(library, op, dtype, device, "abc"[: len(operands)]))
        return infix(operands[0], SYMBOLS[op], operands[1]) if op in SYMBOLS else f"{native}({', '.join(operands)})"
    if op in ("neg", "abs") and dtype.is_signed and not dtype.endswith("fnuz"):  # in fnuz, the bits of -0 mean NaN
        sign = 1 << dtype.bits - 1
        symbol, mask = ("^", sign) if op == "neg" else ("&", sign - 1)
        return from_bits(library, infix(to_bits(library, operands[0], dtype), symbol, hex(mask)), dtype)
    wide = tuple(cast(library, operand, dtype, FLOAT) for operand in operands)
    if op == "div" and dtype.bits == 16 and not library.options.fast_math and (estimate := _fast(library, op)):
        return cast(library, library.call(_short_division(library, dtype, estimate), *wide), FLOAT, dtype)
    result = _of_floats(library, op, FLOAT, wide)
    if op == "fma":
        result = library.call(_TO_ODD, result, infix(wide[0], "*", wide[1]), wide[2])
    return result if op in _TESTS else cast(library, result, FLOAT, dtype)


def _short_division(library: Library, dtype: ir.DType, estimate: DeviceFunction) -> DeviceFunction:
    """Divides two widened 16-bit floats with no branch. They have so few bits that one correction rounds right.

    A bfloat16 divisor is first scaled so that it and its inverse are normal. That loses the dividend only if the
    quotient is 0 or infinite anyway. Such a quotient needs no correction, which would make it NaN or lose its sign.
    """
    rest, better = (_of_floats(library, "fma", FLOAT, each) for each in (("-b", "q", "a"), ("rest", "inverse", "q")))
    size, gain = (_of_floats(library, "abs", FLOAT, (each,)) for each in ("b", "better"))
    scale = f"{size} > 0x1p64f ? 0x1p-32f : {size} < 0x1p-64f ? 0x1p32f : 1"
    scaling = f"const float scale = {scale};\na *= scale, b *= scale;\n" * (dtype != HALF)
    return _define(
        f"float divide_{dtype}(float a, float b)",
        f"{scaling}const float inverse = {library.call(estimate, '1.0f', 'b')}, q = a * inverse;\n"
        f"const float rest = {rest}, better = {better};\nreturn {gain} > 0 ? better : q;",
    )


def _wins(op: str, a: str, b: str) -> str:
    """Whether "min" or "max" gives `a`. C leaves the order of -0 and +0 unspecified, but a GPU has -0 < +0."""
    order, sign = ("<", "") if op == "min" else (">", "!")
    return f"{b} != {b} || {a} {order} {b} || ({a} == {b} && {sign}__builtin_signbit({a}))"


def _native(library: Library, op: str, dtype: ir.DType, device: str, names: str) -> DeviceFunction:
    kind = value_type(library, dtype)
    a, b, c = (f"emu::decode({emulator_type(dtype)}, {name}.bits)" for name in "abc")
    if op == "abs":
        model = "return {(unsigned short)(a.bits & 0x7fff)};"
    elif op in ("min", "max"):
        model = f"const double x = {a}, y = {b};\nreturn {_wins(op, 'x', 'y')} ? a : b;"
    elif op == "fma":  # a double may not hold the sum. The odd one of its two neighbours can be rounded again
        down, up = (f'emu::rounded("fma", "{mode}", {a}, {b}, {c})' for mode in ("rd", "ru"))
        odd = f"__builtin_bit_cast(long long, down) & 1 ? down : {up}"
        model = f"const double down = {down};\nreturn {{(unsigned short)emu::encode({emulator_type(dtype)}, {odd})}};"
    else:
        model = f"return {{(unsigned short)emu::encode({emulator_type(dtype)}, {a} {SYMBOLS[op]} {b})}};"
    called = f"operator{SYMBOLS[op]}" if op in SYMBOLS else f"{op}_{kind}"
    return _define(f"{kind} {called}({', '.join(f'{kind} {name}' for name in names)})", device, model)


def _of_pairs(library: Library, name: str, names: str) -> DeviceFunction:
    """A function of `ir.PAIRED`: one packed instruction if the target has it, and otherwise each half separately."""
    op, dtype = ir.PAIRED[name][0], ir.dtype(ir.PAIRED[name][1])
    low, high = (
        to_bits(library, operation(library, op, dtype, *(from_bits(library, half, dtype) for half in halves)), dtype)
        for halves in (names, [infix(each, ">>", "16") for each in names])
    )
    signature = f"unsigned {name}({', '.join(f'unsigned {each}' for each in names)})"
    by_halves = f"return {low} | {high} << 16;"
    device = library.dialect.arithmetic(name, dtype)
    return _define(signature, device, by_halves) if device else _define(signature, by_halves)


def _needed(library: Library, name: str, dtype: ir.DType) -> str:
    if (body := library.dialect.arithmetic(name, dtype)) is None:
        raise Unavailable(f"the function {name}({dtype})")
    return body


def _rounded(library: Library, dtype: ir.DType, name: str, names: str) -> DeviceFunction:
    (op, mode), kind = ir.ROUNDED[name], value_type(library, dtype)
    return _define(
        f"{kind} {name}({', '.join(f'{kind} {each}' for each in names)})",
        _needed(library, name, dtype),
        f'return emu::rounded("{op}", "{mode}", {", ".join([*names, "a", "a"][:3])});',
    )


def _special(library: Library, op: str) -> DeviceFunction | None:
    """A float32 function that runs on the special function unit. The emulator uses the accurate function instead."""
    if op == "div":
        return _fast(library, op)
    host = "__builtin_powf(10, x)" if op == "exp10" else f"__builtin_{op}f(x)"
    device = library.dialect.arithmetic(f"approximate_{op}", FLOAT)
    return _define(f"float approximate_{op}(float x)", device, f"return {host};") if device else None


def _built_in(library: Library, name: str, model: str, operands: tuple[str, ...]) -> str:
    """A call of a device built-in. `model` is its host definition (if it starts with `static`) or a macro's body."""
    host = model if model.startswith("static") else f"#define {name}(...) {model}"
    return library.call(library.dialect.built_in(DeviceFunction(name, "", host)), *operands)


def _of_floats(library: Library, op: str, dtype: ir.DType, operands: tuple[str, ...]) -> str:
    is_approximate_tanh = op == "tanh" and library.options.fast_math  # the instruction has no form that flushes
    if dtype != FLOAT or op in _KEEP_SUBNORMALS or is_approximate_tanh:
        return _of_floats_unflushed(library, op, dtype, operands)
    result = _of_floats_unflushed(library, op, dtype, tuple(flushed(library, operand) for operand in operands))
    return result if op in _TESTS else flushed(library, result)


def _of_floats_unflushed(library: Library, op: str, dtype: ir.DType, operands: tuple[str, ...]) -> str:
    kind, suffix = value_type(library, dtype), "f" * (dtype == FLOAT)

    def again(op: str, *operands: str) -> str:
        return _of_floats(library, op, dtype, operands)

    if op in ir.ROUNDED:
        return library.call(_rounded(library, dtype, op, "abc"[: len(operands)]), *operands)
    if op in ir.APPROXIMATE:
        plain = ir.APPROXIMATE[op]
        special = _special(library, plain) if dtype == FLOAT else None
        return library.call(special, *operands) if special else again(plain, *operands)
    if op == "rsqrt_rn" and dtype == FLOAT:
        rsqrt = _define("float rsqrt_rn(float x)", _needed(library, op, dtype), "return 1 / __builtin_sqrt(x);")
        return library.call(rsqrt, *operands)
    if library.options.fast_math and dtype == FLOAT:
        if fast := _fast(library, op):
            return library.call(fast, *operands)
        if op == "exp":
            return again("exp2", infix(operands[0], "*", "1.442695f"))
        if op == "log":
            return infix(again("log2", *operands), "*", "0.6931472f")
        if op == "pow":
            return library.call(_fast_power(library), *operands)
        if op == "tanh" and library.dialect.fast_tanh_flushes():
            tanh = _built_in(library, "tanhf", "__builtin_tanhf(__VA_ARGS__)", ("x",))
            body = f"return {again('eq', 'x', '0.0f')} ? x : {tanh};"
            return library.call(_define("float fast_tanh(float x)", body), *operands)
    if op in SYMBOLS and op != "mod":
        return infix(operands[0], SYMBOLS[op], operands[1])
    if op == "floordiv":
        return again("floor", again("div", *operands))
    if op == "floormod":
        body = f"const {kind} r = {again('mod', 'a', 'b')};\nreturn r != 0 && (r < 0) != (b < 0) ? r + b : r;"
        return library.call(_define(f"{kind} floormod({kind} a, {kind} b)", body), *operands)
    if op in ("max_nan", "min_nan"):
        body = f"return a != a || {again('gt' if op == 'max_nan' else 'lt', 'a', 'b')} ? a : b;"
        return library.call(_define(f"{kind} {op}({kind} a, {kind} b)", body), *operands)
    if op in ("isnan", "isinf", "isfinite"):
        size = f"bit_cast<unsigned{' long long' * (dtype != FLOAT)}>(x) << 1"
        infinite = "0xff000000u" if dtype == FLOAT else "0xffe0000000000000ull"
        body = "return x != x;" if op == "isnan" else f"return {size} {'==' if op == 'isinf' else '<'} {infinite};"
        return library.call(_define(f"bool is_{op[2:]}({kind} x)", body, needs=[BIT_CAST]), *operands)
    name = _C_NAMES.get(op, op) + suffix
    if op in ("min", "max"):
        model = f"static inline {kind} {name}({kind} a, {kind} b) {{ return {_wins(op, 'a', 'b')} ? a : b; }}"
        return _built_in(library, name, model, operands)
    host = {"rsqrt": f"(1 / __builtin_sqrt{suffix}(__VA_ARGS__))", "exp10": f"__builtin_pow{suffix}(10, __VA_ARGS__)"}
    return _built_in(library, name, host.get(op, f"__builtin_{name}(__VA_ARGS__)"), operands)


def _fast(library: Library, op: str) -> DeviceFunction | None:
    if op not in _FAST or (device := library.dialect.arithmetic(f"fast_{op}", FLOAT)) is None:
        return None
    signature = f"float fast_{op}(float a{', float b' * (op == 'div')})"
    return _define(signature, device, f"return flush({_FAST[op]});", [FLUSH])


def _of_integers(library: Library, op: str, dtype: ir.DType, operands: tuple[str, ...]) -> str:
    # C promotes narrower integers to int, so even a value of an unsigned dtype may have become negative.
    dtype = dtype if dtype.bits >= 32 else ir.dtype("int32")
    kind = value_type(library, dtype)
    both = f"({kind} a, {kind} b)"
    # Negate as unsigned: C++ leaves `-a` undefined for the most negative value, and compilers exploit that.
    negated = f"({kind})(0 - ({bits_type(dtype)})a)"
    if op in ("floordiv", "floormod") and not dtype.is_signed:
        op = op.removeprefix("floor")
    if op in ("div", "mod"):
        divisor = operands[1].rstrip("ul")
        if divisor.isdigit() and int(divisor):
            return infix(operands[0], SYMBOLS[op], operands[1])
        # A GPU does not trap on a zero divisor, so the model must not: an out-of-bounds thread may well have loaded 0.
        name, plain, by_minus_one = ("quotient", "a / b", negated) if op == "div" else ("remainder_of", "a % b", "0")
        model = f"return b == 0 ? -1 : {f'b == -1 ? {by_minus_one} : ' * dtype.is_signed}{plain};"
        function = _define(f"{kind} {name}{both}", f"return {plain};", model)
        return library.call(function, *operands)
    if op in SYMBOLS:
        return infix(operands[0], SYMBOLS[op], operands[1])
    if op in ("floordiv", "floormod"):
        # C++ does not divide the most negative value by -1. With no branch for that, `//` and `%` share one division.
        rest = f"const {kind} by = b == -1 ? 1 : b, r = {_of_integers(library, 'mod', dtype, ('a', 'by'))};\n"
        rounds = "r != 0 && (r ^ b) < 0"
        if op == "floormod":
            return library.call(_define(f"{kind} floormod{both}", f"{rest}return {rounds} ? r + b : r;"), *operands)
        body = f"{rest}const {kind} q = {_of_integers(library, 'div', dtype, ('a', 'by'))} - ({rounds});\n"
        body += f"return b == -1 ? {negated} : q;"
        return library.call(_define(f"{kind} floordiv{both}", body), *operands)
    if op in ("min", "max", "min_nan", "max_nan"):
        host = f"static inline {kind} {op[:3]}{both} {{ return a {'<' if op[:3] == 'min' else '>'} b ? a : b; }}"
        return _built_in(library, op[:3], host, operands)
    if op == "abs":
        return library.call(_define(f"{kind} absolute({kind} a)", f"return a < 0 ? {negated} : a;"), *operands)
    wide = "ll" * (dtype.bits == 64)
    if op == "popcount":
        return _built_in(library, f"__popc{wide}", f"__builtin_popcount{wide}(__VA_ARGS__)", operands)
    if op == "clz":
        host = f"static inline int __clz{wide}({'long long' if wide else 'int'} x) "
        host += f"{{ return x ? __builtin_clz{wide}(x) : {dtype.bits}; }}"
        return _built_in(library, f"__clz{wide}", host, operands)
    raise NotImplementedError(op)
