"""Scalar functions, promotion and casts."""

import math

import pytest
import torch

import tilecore.language as T
from tilecore import tvm
from tilecore.language.fp8 import determine_fp8_type, determine_torch_fp8_type

from .harness import assert_close, assert_exact, guarded, poisoned


def tabulate(build, device, functions, inputs, dtype):
    """Row r holds functions[r] of the inputs' elements."""
    (count,), kind = inputs.shape, T.dtype(inputs.dtype)

    @T.prim_func
    def kernel(x: T.Tensor(count, kind), out: T.Tensor((len(functions), count), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(count):
                for row, function in enumerate(functions):
                    out[row, i] = T.cast(function(x[i]), dtype)

    out = poisoned((len(functions), count), T.dtype(dtype).as_torch(), device)
    build(kernel)(guarded(inputs, device), out)
    return out


FLOAT_FUNCTIONS = {
    T.exp: torch.exp, T.exp2: torch.exp2, T.exp10: lambda x: 10**x, T.expm1: torch.expm1, T.log: torch.log,
    T.log2: torch.log2, T.log10: torch.log10, T.log1p: torch.log1p, T.sqrt: torch.sqrt, T.rsqrt: torch.rsqrt,
    T.sigmoid: torch.sigmoid, T.tanh: torch.tanh, T.sin: torch.sin, T.cos: torch.cos, T.tan: torch.tan,
    T.asin: torch.asin, T.acos: torch.acos, T.atan: torch.atan, T.sinh: torch.sinh, T.cosh: torch.cosh,
    T.erf: torch.erf, T.abs: torch.abs, T.floor: torch.floor, T.ceil: torch.ceil, T.trunc: torch.trunc,
    T.round: torch.round,
    (lambda x: T.pow(T.abs(x), x)): lambda x: x.abs() ** x,
    (lambda x: x**2 + x**3): lambda x: x**2 + x**3,
    (lambda x: T.atan2(x, 2)): lambda x: torch.atan(x / 2),
    (lambda x: T.fmod(x, 2)): lambda x: torch.fmod(x, 2),
    (lambda x: T.copysign(3, x)): lambda x: 3 * x.sign(),
    (lambda x: T.fma(x, x, 1)): lambda x: x * x + 1,
    (lambda x: T.clamp(x, -1, 0.5)): lambda x: x.clamp(-1, 0.5),
    (lambda x: 1 / -x): lambda x: 1 / -x,
}  # fmt: skip


@pytest.mark.parametrize(
    "dtype, tolerance",
    [pytest.param(T.float32, 1e-5, marks=pytest.mark.smoke), (T.float16, 2e-3), (T.bfloat16, 2e-2), (T.float64, 1e-12)],
)
def test_float_functions(build, device, dtype, tolerance):
    x = torch.tensor([-2.5, -1.5, -0.75, -0.5, 0.125, 0.5, 0.75, 1.5, 2.5, 3.5], dtype=dtype.as_torch())
    out = tabulate(build, device, list(FLOAT_FUNCTIONS), x, dtype)
    assert_close(out, torch.stack([f(x.double()) for f in FLOAT_FUNCTIONS.values()]), rtol=tolerance, atol=0)


@pytest.mark.parametrize("dtype", [T.float16, T.bfloat16, T.float8_e4m3fn, T.float8_e5m2])
def test_every_value_of_a_narrow_float(build, device, dtype):
    """Each result is the true one rounded to the dtype, or its neighbour, and a zero has the right sign."""
    kind, limits = dtype.as_torch(), torch.finfo(dtype.as_torch())
    x = torch.arange(1 << dtype.bits).to(torch.int16 if dtype.bits == 16 else torch.uint8).view(kind)
    functions = {ours: theirs for ours, theirs in FLOAT_FUNCTIONS.items() if ours.__name__ != "<lambda>"}
    out = tabulate(build, device, list(functions), x, dtype).cpu().double()
    for found, (ours, theirs) in zip(out, functions.items(), strict=True):
        true = theirs(x.float() if ours is T.sigmoid else x.double())  # as in torch, its exp(-x) overflows float32
        expected = (true.clamp(limits.min, limits.max) if dtype.bits == 8 else true).to(kind).double()
        spacing = {"rtol": limits.eps, "atol": limits.eps * limits.smallest_normal}
        torch.testing.assert_close(found, expected, **spacing, equal_nan=True, msg=f"T.{ours.__name__}: {{}}".format)
        zeros = (found == 0) & (true == 0)
        assert torch.equal(found[zeros].signbit(), true[zeros].signbit()), ours.__name__


def test_special_values(build, device):
    x = torch.tensor([0.0, -1.0, math.inf, -math.inf, math.nan, 3e38])
    finite = torch.finfo(torch.float32)
    cases = {
        T.isnan: x.isnan(),
        T.isinf: x.isinf(),
        T.isfinite: x.isfinite(),
        (lambda v: v != v): x.isnan(),
        (lambda v: v == -T.infinity(T.float)): x == -math.inf,
        (lambda v: T.max(v, 1)): torch.fmax(x, torch.ones(6)),
        (lambda v: T.min(1, v)): torch.fmin(x, torch.ones(6)),
        (lambda v: v * 0.0): x * 0,
        (lambda v: (v + 1e30) - 1e30): (x + 1e30) - 1e30,
        (lambda v: T.clamp(v, T.min_value("float32"), T.max_value("float32"))): x.nan_to_num(finite.min),
        (lambda v: 1 / -(v * v)): 1 / -(x * x),
    }
    expected = torch.stack([row.float() for row in cases.values()])
    assert_exact(tabulate(build, device, list(cases), x, "float32"), expected)


def test_integer_functions(build, device):
    numbers = [-100, -33, -8, -1, 0, 1, 7, 32, 1000]
    cases = {
        (lambda n: T.ceildiv(n, 8)): lambda n: (n + 7) // 8,
        (lambda n: T.floordiv(n, 7) * 10 + T.floormod(n, 7)): lambda n: n // 7 * 10 + n % 7,
        (lambda n: T.truncdiv(n, -7) * 10 + T.truncmod(n, -7)): lambda n: int(n / -7) * 10 + int(math.fmod(n, -7)),
        (lambda n: T.shift_left(n, 4) + T.shift_right(n, 2)): lambda n: (n << 4) + (n >> 2),
        (lambda n: T.bitwise_xor(T.bitwise_and(n, 60), T.bitwise_or(T.bitwise_not(n), 3))): lambda n: n & 60 ^ (~n | 3),
        (lambda n: T.Or(T.And(n > 0, n < 32), T.Not(n > -33))): lambda n: 0 < n < 32 or n <= -33,
        (lambda n: T.if_then_else(n != 0, 100 // n, 5)): lambda n: 100 // n if n else 5,
        (lambda n: T.popcount(n) * 100 + T.popcount(T.uint8(n))): (
            lambda n: (n % 2**32).bit_count() * 100 + (n % 256).bit_count()
        ),
        (lambda n: T.clz(n) * 100 + T.clz(T.int16(n))): (
            lambda n: (32 - (n % 2**32).bit_length()) * 100 + 16 - (n % 2**16).bit_length()
        ),
        (lambda n: T.int64(n) * 2**33 + T.max_value(T.int)): lambda n: n * 2**33 + 2**31 - 1,
        (lambda n: T.uint(n) >> 28): lambda n: n % 2**32 >> 28,
        (lambda n: T.uint64(n) // 4): lambda n: n % 2**64 // 4,
        (lambda n: T.uint16(n) + T.int8(n) * 1): lambda n: n % 2**16 + (n + 128) % 256 - 128,
        (lambda n: (T.uint8(n) + T.uint8(200)) >> 1): lambda n: (n % 256 + 200) >> 1,
        (lambda n: T.uint8(T.uint8(n) + T.uint8(200))): lambda n: (n + 200) % 256,
        (lambda n: T.int4(n) * 100 + T.uint4(n)): lambda n: ((n + 8) % 16 - 8) * 100 + n % 16,
        (lambda n: T.bool(n) + T.uint32(3)): lambda n: bool(n) + 3,
        (lambda n: n / 8 * 8): lambda n: n,
        (lambda n: sum(w * c for w, c in zip((100, 10, 1), T.index_to_coordinates(abs(n), (9, 4, 3)), strict=True))): (
            lambda n: abs(n) // 12 % 9 * 100 + abs(n) // 3 % 4 * 10 + abs(n) % 3
        ),
    }
    out = tabulate(build, device, list(cases), torch.tensor(numbers, dtype=torch.int32), "int64")
    assert_exact(out, [[int(reference(n)) for n in numbers] for reference in cases.values()])


def test_casts_and_promotion(build, device):
    x = torch.tensor([0.1, -1.3, 2.5, 3.5, 2049.0, -500.0, 1e5, 0.75, -5.0])
    e4m3 = x.clamp(-448, 448).to(determine_torch_fp8_type())
    cases = {
        (lambda v: T.cast(v, T.half)): x.half(),
        (lambda v: T.Cast("bfloat16", v)): x.bfloat16(),
        (lambda v: v.astype(T.float8_e4m3fn)): e4m3,
        (lambda v: T.float8_e4m3(v) * T.cast(0.5, determine_fp8_type())): (e4m3.float() / 2).to(e4m3.dtype),
        (lambda v: T.float8_e5m2(v)): x.clamp(-57344, 57344).to(torch.float8_e5m2),
        (lambda v: T.float4_e2m1fn(v)): torch.tensor([0, -1.5, 2, 4, 6, -6, 6, 1, -4]),
        (lambda v: T.dtypes.int32(v)): x.int(),
        (lambda v: T.tfloat32(v)): x,
        (lambda v: T.double(v) * T.short(3) + T.long(v)): x.double() * 3 + x.long(),
        (lambda v: T.float16(v) * 0.1): x.half().float() * torch.tensor(0.1),
        (lambda v: T.float16(v) * 3): x.half() * 3,
        (lambda v: T.bfloat16(v) + T.float16(1)): x.bfloat16().half() + 1,
        (lambda v: T.float64(v) * 0.1): x.double() * 0.1,
        (lambda v: T.reinterpret(v, "int32")): x.view(torch.int32),
        (lambda v: T.reinterpret("float16", T.reinterpret(T.float16(v), T.uint16) & 0x7FFF)): x.half().abs(),
        (lambda v: tvm.tirx.reinterpret("uint32", v) >> tvm.tirx.const(31, "uint32")): x < 0,
    }
    assert_exact(tabulate(build, device, list(cases), x, "float64"), torch.stack([y.double() for y in cases.values()]))
