"""How each dtype is held: as a value, as an element of an array, and as bits."""

from __future__ import annotations

import math

import numpy as np

from ... import ir
from ..device_function import DeviceFunction
from .library import UNARY, Code, Library, infix, prefix

_BUILT_IN = {
    "bool": "bool", "float32": "float", "float64": "double",
    "int4": "signed char", "int8": "signed char", "int16": "short", "int32": "int", "int64": "long long",
    "uint4": "unsigned char", "uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned",
    "uint64": "unsigned long long",
}  # fmt: skip
SMALL_FLOATS = {
    "float4_e2m1fn": "fp4_e2m1", "float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2",
    "float16": "fp16", "bfloat16": "bf16", "float8_e8m0fnu": "fp8_e8m0",
    "float8_e4m3fnuz": "fp8_e4m3_fnuz", "float8_e5m2fnuz": "fp8_e5m2_fnuz",
}  # fmt: skip
EMULATOR_TYPES = {
    "float4_e2m1fn": "kFloat4", "float8_e4m3fn": "kFloat8E4M3", "float8_e5m2": "kFloat8E5M2", "float16": "kFloat16",
    "bfloat16": "kBFloat16", "tfloat32": "kTFloat32", "float32": "kFloat32", "float64": "kFloat64",
    "int8": "kInt8", "uint8": "kUInt8", "int32": "kInt32", "uint32": "kUInt32", "int64": "kInt64", "uint64": "kUInt64",
    "float8_e4m3fnuz": "kFloat8E4M3Fnuz", "float8_e5m2fnuz": "kFloat8E5M2Fnuz",
}  # fmt: skip
_SUFFIXES = {"uint32": "u", "int64": "ll", "uint64": "ull"}

BIT_CAST = DeviceFunction.define(
    "template <class To, class From> To bit_cast(From from)",
    "To to;\nmemcpy(&to, &from, sizeof to);\nreturn to;",
    "return __builtin_bit_cast(To, from);",
)
_FP4_ELEMENT = DeviceFunction("fp4_e2m1_bits", "typedef unsigned char fp4_e2m1_bits;")
_SIGN_EXTEND = DeviceFunction.define("int wrap_int4(unsigned bits)", "return (int)(bits << 28) >> 28;")


def emulator_type(dtype: str) -> str:
    """The dtype, or "tfloat32", as `emu::decode` and `emu::encode` name it."""
    return f"emu::{EMULATOR_TYPES[dtype]}"


def short_name(dtype: ir.DType) -> str:
    return SMALL_FLOATS.get(dtype) or {"float32": "float", "float64": "double"}.get(dtype) or str(dtype)


def value_type(library: Library, dtype: ir.DType) -> str:
    if dtype in _BUILT_IN:
        return _BUILT_IN[dtype]
    name = SMALL_FLOATS[dtype]
    return library.use(DeviceFunction(name, f"struct {name} {{ {_bits_member(dtype)} bits; }};"))


def _bits_member(dtype: ir.DType) -> str:
    return "unsigned short" if dtype.bits == 16 else "unsigned char"


def element_type(library: Library, dtype: ir.DType) -> str:
    """The C++ type of an array element. 4-bit dtypes use raw bytes: two elements each, or one in a local array."""
    if dtype == "float4_e2m1fn":
        return library.use(_FP4_ELEMENT)
    return "unsigned char" if dtype.bits == 4 else value_type(library, dtype)


def bits_type(dtype: ir.DType) -> str:
    return "unsigned long long" if dtype.bits == 64 else "unsigned"


def to_bits(library: Library, value: str, dtype: ir.DType) -> str:
    """The value's bits as `bits_type`, with zeros above them."""
    if dtype in SMALL_FLOATS:
        return prefix("(unsigned)", f"{value if not isinstance(value, Code) else f'({value})'}.bits")
    if dtype.is_float:
        return f"{library.use(BIT_CAST)}<{bits_type(dtype)}>({value})"
    whole = prefix(f"({bits_type(dtype)})", value)
    return infix(whole, "&", hex((1 << dtype.bits) - 1)) if dtype.bits < 32 and dtype != "bool" else whole


def from_bits(library: Library, bits: str, dtype: ir.DType) -> str:
    """The value whose representation is the low bits of `bits`, a `bits_type`. Higher bits are ignored."""
    if dtype == "int4":
        return library.call(_SIGN_EXTEND, bits)
    if dtype.bits == 4:
        bits = infix(bits, "&", "0xf")
    if dtype in SMALL_FLOATS:
        return f"{value_type(library, dtype)}{{{prefix(f'({_bits_member(dtype)})', bits)}}}"
    if dtype.is_float:
        return f"{library.use(BIT_CAST)}<{_BUILT_IN[dtype]}>({bits})"
    return prefix(f"({_BUILT_IN[dtype]})", prefix("(unsigned char)", bits) if dtype == "bool" else bits)


def reinterpreted(library: Library, value: str, source: ir.DType, dtype: ir.DType) -> str:
    return value if source == dtype else from_bits(library, to_bits(library, value, source), dtype)


def wrapped(library: Library, value: str, dtype: ir.DType) -> str:
    """Wraps a 4-bit integer into its range. C computes narrow integers as int, and wraps 8- and 16-bit ones itself."""
    return from_bits(library, value, dtype) if dtype.is_integer and dtype.bits == 4 else value


def _shortest(number: float) -> str:
    """The fewest digits that give the same float32. `str` of one depends on NumPy's print options."""
    return repr(float(np.format_float_scientific(np.float32(number), unique=True)))


def literal(library: Library, number: float, dtype: ir.DType) -> str:
    if dtype == "bool":
        return "true" if number else "false"
    if dtype in SMALL_FLOATS:
        bits = int(np.array(number, dtype.as_numpy()).view(f"u{dtype.bytes}"))
        return f"{value_type(library, dtype)}{{{bits:#x} /* {number:g} */}}"
    if not math.isfinite(number):
        name, bits = ("not_a_number", 0x7FFFFFFF) if math.isnan(number) else ("infinity", 0x7F800000)
        special = DeviceFunction.define(f"float {name}()", f"return bit_cast<float>({bits:#x});", needs=[BIT_CAST])
        text = prefix("-", library.call(special)) if number < 0 else library.call(special)
        return prefix("(double)", text) if dtype == "float64" else text
    if dtype.is_float:
        text = f"{_shortest(number)}f" if dtype == "float32" else repr(float(number))
    elif number == dtype.smallest and dtype.is_signed and dtype.bits >= 32:
        return f"({number + 1}{_SUFFIXES.get(dtype, '')} - 1)"  # in C, -2147483648 negates a literal that is too big
    else:
        text = f"{number}{_SUFFIXES.get(dtype, '')}"
    return Code(text, UNARY) if text.startswith("-") else text
