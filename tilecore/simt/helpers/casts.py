"""Conversions. Each rounds once, to nearest even, whether the target has an instruction for it or not."""

from __future__ import annotations

from ... import ir
from ..device_function import DeviceFunction
from .library import Library, Unavailable, infix, prefix
from .memory import keep_whole
from .types import BIT_CAST, SMALL_FLOATS, emulator_type, from_bits, short_name, to_bits, value_type

_define = DeviceFunction.define
FLOAT, HALF = ir.dtype("float32"), ir.dtype("float16")

# Fraction bits, exponent bias, and what NaN becomes.
_FORMATS = {"float8_e4m3fn": (3, 7, 0x7F), "float8_e5m2": (2, 15, 0x7F), "float4_e2m1fn": (1, 1, 0x7)}
_FNUZ_FORMATS = {"float8_e4m3fnuz": (3, 8, 0x80), "float8_e5m2fnuz": (2, 16, 0x80)}

# Rounding "to odd" sets the last bit if any bit was lost. Rounding that to a narrower type avoids double rounding.
_ODD_FROM_DOUBLE = _define(
    "float round_to_odd(double x)",
    """
    const float near = (float)x;
    if (near == x || x != x) return near;
    return bit_cast<float>((bit_cast<unsigned>(near) - (x > 0 ? near > x : near < x)) | 1);
    """,
    needs=[BIT_CAST],
)
_STICKY = _define(
    "template <int Keep, class T> T keep_leading_bits(T x)",
    """
    const T low = ((T)1 << (8 * sizeof(T) - Keep + 1)) - 1, lost = x >> Keep;
    const T sticky = (x | ((x & low) + low)) & ~low;
    return (lost == 0) | (lost == (T)-1) ? x : sticky;
    """,
)


# The magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 have the codes 0 to 7, so x's code is min(2x, x + 2, x / 2 + 4, 7).
# Adding 2 ** 23 rounds each of those terms to an integer, ties to even, and leaves it in the float's low bits.
_TO_FLOAT4 = """
    const float size = bit_cast<float>(bit_cast<unsigned>(x) & 0x7fffffff), ruler = 8388608.0f;
    const float lines[] = {size * 2 + ruler, size + (ruler + 2), size * 0.5f + (ruler + 4)};
    unsigned code = bit_cast<unsigned>(ruler + 7);
    for (const float line : lines) code = bit_cast<unsigned>(line) < code ? bit_cast<unsigned>(line) : code;
    return {(unsigned char)((code & 7) | (x != x ? 0 : bit_cast<unsigned>(x) >> 28 & 8))};
    """

FLUSH = DeviceFunction(
    "flush", "", "static inline float flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }"
)


class _Flushed(str):
    """An expression whose subnormals are already flushed to zero."""


def flushed(library: Library, value: str) -> str:
    """A float32 with subnormals flushed to zero where the device does that by a flag, which the host compiler lacks."""
    if not (library.is_emulated and library.dialect.flushes_subnormals) or isinstance(value, _Flushed):
        return value
    return _Flushed(library.call(FLUSH, value))


def cast(library: Library, value: str, source: ir.DType, dtype: ir.DType) -> str:
    if source == dtype:
        return value
    if supplied := library.supplied("cast", source, dtype):
        return library.call(supplied, value)
    if source in SMALL_FLOATS:
        if dtype == FLOAT:
            return library.call(_widen(library, source), value)
        if dtype == HALF and (pair := widen_pair(library, source)):
            return from_bits(library, library.call(pair, to_bits(library, value, source)), HALF)
        return cast(library, cast(library, value, source, FLOAT), FLOAT, dtype)
    if dtype in SMALL_FLOATS:
        if source == FLOAT:
            return library.call(_narrow(library, dtype), value)
        return cast(library, float_for(library, value, source, dtype), FLOAT, dtype)
    if source.is_float and dtype.is_integer:
        whole = dtype if dtype.bits >= 32 else ir.dtype("int32")
        return cast(library, library.call(_truncate(library, source, whole), value), whole, dtype)
    if dtype.bits == 4:
        return from_bits(library, value, dtype)
    if dtype == "int8" and source.is_integer and source.bits > 8:
        return library.call(_wrap_to_int8(library), value)
    converted = prefix(f"({value_type(library, dtype)})", flushed(library, value) if source == FLOAT else value)
    return flushed(library, converted) if (source, dtype) == ("float64", FLOAT) else converted


def _wrap_to_int8(library: Library) -> DeviceFunction:
    """NVVM loses the wrapping of `(short)(signed char)(a + b)` in some lanes of a vector, if it can see the sum."""
    body = "keep_whole(x);\nreturn (signed char)x;"
    return DeviceFunction.define("signed char to_int8(unsigned x)", body, needs=[keep_whole(library)])


def float_for(library: Library, value: str, source: ir.DType, dtype: ir.DType) -> str:
    """A float32 that rounds to the small float `dtype` just as the value itself does."""
    if source == "float64":
        return flushed(library, library.call(_ODD_FROM_DOUBLE, value))
    # An integer that float32 must round is out of range for every small float, except those with 8 exponent bits.
    is_wide = dtype in ("bfloat16", ir.SCALE_TYPE)
    if is_wide and source.is_integer and source.bits == 32:
        return prefix("(float)", f"{library.use(_STICKY)}<24>({value})")
    if is_wide and source.is_integer and source.bits == 64:
        return library.call(_ODD_FROM_DOUBLE, f"(double){library.use(_STICKY)}<53>({value})")
    return cast(library, value, source, FLOAT)


def _needed(library: Library, source: ir.DType, dtype: ir.DType) -> str:
    if (body := library.dialect.cast(source, dtype)) is None:
        raise Unavailable(f"a cast from {source} to {dtype}")
    return body


def _truncate(library: Library, source: ir.DType, dtype: ir.DType) -> DeviceFunction:
    """A float-to-integer cast. Values out of range saturate, and NaN gives zero. C leaves both undefined."""
    kind, given = value_type(library, dtype), value_type(library, source)
    least = f"-0x1p{dtype.bits - 1}" if dtype.is_signed else "0"
    return _define(
        f"{kind} to_{dtype}({given} x)",
        _needed(library, source, dtype),
        f"""
        if (x >= 0x1p{dtype.bits - dtype.is_signed}) return {dtype.largest}ull;
        return x != x ? 0 : ({kind})(x < {least} ? {least} : x);
        """,
    )


def _widen(library: Library, source: ir.DType) -> DeviceFunction:
    signature = f"float to_float({value_type(library, source)} x)"
    if source == HALF:
        return _define(signature, _needed(library, source, FLOAT), "return emu::decode(emu::kFloat16, x.bits);")
    if source == "bfloat16":
        if device := library.dialect.cast(source, FLOAT):
            return _define(signature, device, "return emu::decode(emu::kBFloat16, x.bits);")
        return _define(signature, "return bit_cast<float>((unsigned)x.bits << 16);", needs=[BIT_CAST])
    if source == ir.SCALE_TYPE:  # the least, 2 ** -127, is a subnormal
        body = "return bit_cast<float>((unsigned)x.bits << 23 | (x.bits == 0 || x.bits == 255) << 22);"
        return _define(signature, body, needs=[BIT_CAST])
    if source in _FNUZ_FORMATS:
        fraction, bias, nan = _FNUZ_FORMATS[source]
        body = f"""
            const unsigned code = x.bits & 0x7f, normal = code + {127 - bias << fraction} << {23 - fraction};
            const float size = code >> {fraction} ? bit_cast<float>(normal) : code * {2.0 ** (1 - bias - fraction)}f;
            return x.bits == {nan:#x} ? bit_cast<float>(0x7fffffff) : x.bits >> 7 ? -size : size;
            """
        return _define(signature, body, needs=[BIT_CAST])

    def through_half(bits: str) -> str:
        return cast(library, from_bits(library, bits, HALF), HALF, FLOAT)

    if pair := widen_pair(library, source):
        return _define(signature, f"return {through_half(library.call(pair, 'x.bits'))};")
    if source == "float8_e5m2":
        return _define(signature, f"return {through_half(infix('x.bits', '<<', '8'))};")
    # With the fields moved to float16's positions, only the exponent bias is wrong, even for subnormals. Scale for it.
    fraction, bias, nan = _FORMATS[source]
    sign = 1 << source.bits - 1
    lines = [
        f"unsigned half = (x.bits & {sign:#x}) << {16 - source.bits} | (x.bits & {sign - 1:#x}) << {10 - fraction};"
    ]
    if source.bits == 8:
        lines.append(f"if ((x.bits & {nan:#x}) == {nan:#x}) half = 0x7fff;")
    return _define(signature, "\n".join([*lines, f"return {through_half('half')} * {2.0 ** (15 - bias)}f;"]))


def _narrow(library: Library, dtype: ir.DType) -> DeviceFunction:
    kind = value_type(library, dtype)
    signature = f"{kind} to_{kind}(float x)"
    if dtype == HALF or (dtype == "bfloat16" and library.dialect.cast(FLOAT, dtype)):
        device = _needed(library, FLOAT, dtype)
        return _define(signature, device, f"return {{(unsigned short)emu::encode({emulator_type(dtype)}, x)}};")
    if dtype == ir.SCALE_TYPE:
        body = """
            const unsigned size = bit_cast<unsigned>(x) & 0x7fffffff, above = (size + 0x7fffff) >> 23;
            return {(unsigned char)(size > 0x7f800000 ? 255 : size <= 0x400000 ? 0 : above > 254 ? 254 : above)};
            """
        return _define(signature, body, needs=[BIT_CAST])
    if pair := narrow_pair(library, dtype):
        return _define(signature, f"return {from_bits(library, library.call(pair, 'x', '0.0f'), dtype)};")
    if dtype == "bfloat16":
        body = """
            const unsigned bits = bit_cast<unsigned>(x);
            return {(unsigned short)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
            """
        return _define(signature, body, needs=[BIT_CAST])
    if dtype == "float4_e2m1fn":
        return _define(signature, _TO_FLOAT4, needs=[BIT_CAST])
    fraction, bias, nan = (_FORMATS | _FNUZ_FORMATS)[dtype]
    sign = f"(size > {2.0 ** -(bias + fraction)}f ? sign : 0)" if dtype in _FNUZ_FORMATS else "sign"  # they have no -0
    lost = 23 - fraction
    below_half = (1 << lost - 1) - 1
    # One ulp of `ruler` is the target's smallest subnormal, so `size + ruler` rounds a subnormal correctly.
    ruler = f"{2.0 ** (1 - bias + lost)}f"
    body = f"""
        const float whole = bit_cast<float>(bit_cast<unsigned>(x) & 0x7fffffff);
        const float size = whole < {dtype.largest}f ? whole : {dtype.largest}f;
        const unsigned bits = bit_cast<unsigned>(size), sign = bit_cast<unsigned>(x) >> 31 << {dtype.bits - 1};
        const unsigned normal = ((bits + {below_half:#x} + (bits >> {lost} & 1)) >> {lost}) - {127 - bias << fraction};
        const unsigned subnormal = bit_cast<unsigned>(size + {ruler}) - bit_cast<unsigned>({ruler});
        return {{(unsigned char)(x != x ? {nan:#x} : {sign} | (size < {2.0 ** (1 - bias)}f ? subnormal : normal))}};
        """
    return _define(signature, body, needs=[BIT_CAST])


def narrow_pair(library: Library, dtype: ir.DType) -> DeviceFunction | None:
    """(float low, float high) -> the bits of both as `dtype`, if one instruction does that."""
    if supplied := library.supplied("cast_pair", FLOAT, dtype):
        return supplied
    if (device := library.dialect.cast_pair(FLOAT, dtype)) is None:
        return None
    kind = emulator_type(dtype)
    return _define(
        f"unsigned to_{short_name(dtype)}_pair(float low, float high)",
        device,
        f"return emu::encode({kind}, low) | emu::encode({kind}, high) << {dtype.bits};",
    )


def widen_pair(library: Library, source: ir.DType) -> DeviceFunction | None:
    """The low bits of an unsigned, as two 8- or 4-bit floats -> the bits of both as float16, in one instruction."""
    if source not in _FORMATS:
        return None
    if supplied := library.supplied("cast_pair", source, HALF):
        return supplied
    if (device := library.dialect.cast_pair(source, HALF)) is None:
        return None
    kind = emulator_type(source)
    low, high = (f"emu::encode(emu::kFloat16, emu::decode({kind}, pair >> {shift}))" for shift in (0, source.bits))
    return _define(
        f"unsigned widen_{short_name(source)}_pair(unsigned pair)",
        device,
        f"return {low} | {high} << 16;",
    )


def integer_pair(library: Library, source: ir.DType, dtype: ir.DType) -> DeviceFunction | None:
    """The low bits of an unsigned, as two 4- or 8-bit integers -> the bits of both as a 16-bit float.

    One ulp of float16's 1024 is 1, so putting x into its fraction bits gives 1024 + x. Subtracting 1024 leaves x.
    """
    fraction = {"float16": 10, "bfloat16": 7}.get(dtype, 0)
    if not source.is_integer or source.bits > fraction:
        return None
    kind, sign = emulator_type(dtype), source.is_signed << source.bits - 1
    ruler = (0x6400 if dtype == HALF else 0x4300) | sign
    if (subtract := library.dialect.add_to_pair(dtype, 0x8000 | ruler)) is None:
        return None
    low, high = (f"emu::encode({kind}, emu::decode({kind}, sum >> {n}) - {(1 << fraction) + sign})" for n in (0, 16))
    mask = (1 << source.bits) - 1
    spread = f"unsigned sum = (pair & {mask:#x} | pair << {16 - source.bits} & {mask << 16:#x}) ^ {ruler * 0x10001:#x};"
    return _define(
        f"unsigned {source}_pair_to_{short_name(dtype)}(unsigned pair)",
        f"{spread}\n{subtract}\nreturn sum;",
        f"{spread}\nreturn {low} | {high} << 16;",
    )
