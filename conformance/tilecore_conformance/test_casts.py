"""Every value of each type of 16 bits or fewer, cast to every type, against ml_dtypes: bit for bit, but for NaNs."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import tilecore.language as T
from tilecore import ir

from .harness import assert_exact, assert_margins, guarded, poisoned, whole

NARROW = "int4 uint4 int8 uint8 int16 uint16 float4_e2m1fn float8_e4m3fn float8_e5m2 float16 bfloat16".split()
DTYPES = [*NARROW, "int32", "uint32", "int64", "uint64", "float32", "float64"]


def expected(values, source, dtype):
    """With the places where the language says what the result is."""
    with np.errstate(all="ignore"):
        exact = values.astype(np.float32)
        if dtype.is_integer:
            whole = np.nan_to_num(np.trunc(exact).astype(np.float64))
            defined = (not source.is_float) | np.isfinite(exact) & (whole >= dtype.smallest) & (whole < dtype.largest)
            wide = np.uint64 if source.is_float and dtype == "uint64" else np.int64
            return np.where(defined, whole, 0).astype(wide).astype(dtype.as_numpy()), defined
        saturated = np.clip(exact, dtype.smallest, dtype.largest) if dtype.bits <= 8 and dtype != source else exact
        return saturated.astype(dtype.as_numpy()), ~np.isnan(exact) | (dtype.bits > 4)


def packed(bits, dtype):
    return bits[::2] | bits[1::2] << 4 if dtype.bits == 4 else bits.view(np.uint8)


def unpacked(tensor, dtype):
    data = tensor.cpu().numpy()
    return (np.stack([data & 15, data >> 4], 1).ravel() if dtype.bits == 4 else data).view(dtype.as_numpy())


@pytest.mark.parametrize("source", NARROW)
def test_every_value(build, device, source):
    source = ir.dtype(source)
    count = max(1 << source.bits, 4096)
    bits = (np.arange(count) % (1 << source.bits)).astype(f"u{source.bytes}")
    widths = [count * ir.dtype(each).bits // 8 for each in DTYPES]
    starts, total = np.cumsum([0, *widths]).tolist(), sum(widths)

    @T.prim_func
    def kernel(x: T.Tensor((count * source.bits // 8,), "uint8"), out: T.Tensor((total,), "uint8")):
        with T.Kernel(count // 4096, threads=128) as block:
            values = T.view(x, (count,), source)
            for dtype, start in zip(DTYPES, starts, strict=False):
                width = ir.dtype(dtype).bits
                results = T.view(out, (total * 8 // width,), dtype)
                for i in T.Parallel(4096):
                    results[start * 8 // width + block * 4096 + i] = T.cast(values[block * 4096 + i], dtype)

    out = poisoned(total, "uint8", device)
    build(kernel)(guarded(torch.from_numpy(packed(bits, source)), device), out)
    assert_margins(out)
    for dtype, part in zip(map(ir.dtype, DTYPES), out.split(widths), strict=True):
        want, defined = expected(bits.view(source.as_numpy()), source, dtype)
        with np.errstate(invalid="ignore"):
            got, want = (each[defined].astype(np.float64) for each in (unpacked(part, dtype), want))
        np.testing.assert_array_equal(got, want, err_msg=f"to {dtype}")
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]), err_msg=f"to {dtype}")


@pytest.mark.parametrize("source", ["int32", "uint32", "int64", "uint64"])
def test_a_wide_integer_is_rounded_to_bfloat16_once(build, device, source):
    source = ir.dtype(source)
    halves = [(0x101 + odd << shift) for shift in range(12, source.bits - 8) for odd in (-1, 0, 2)]
    near = [sign * (half + step) for half in halves for step in (-1, 0, 1) for sign in (1, -1)]
    values = [value for value in near if source.smallest <= value <= source.largest]

    @T.prim_func
    def kernel(x: T.Tensor((len(values),), source), out: T.Tensor((len(values),), "bfloat16")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(len(values)):
                out[i] = T.cast(x[i], "bfloat16")

    out = poisoned(len(values), "bfloat16", device)
    build(kernel)(guarded(torch.from_numpy(np.array(values, source.as_numpy())), device), out)
    units = [1 << abs(value).bit_length() - 8 for value in values]
    assert out.tolist() == [round(Fraction(value, unit)) * unit for value, unit in zip(values, units, strict=True)]


@pytest.mark.parametrize("scope", ["fragment", "shared"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("reads", ["before", "after"])
def test_an_element_that_is_updated_in_place_is_rounded_when_it_is_stored(build, device, scope, dtype, reads):
    @T.prim_func
    def kernel(x: T.Tensor(1024, dtype), out: T.Tensor((2, 1024), "float32")):
        with T.Kernel(1, threads=64):
            tile = getattr(T, f"alloc_{scope}")(1024, dtype)
            T.copy(x, tile)
            for i in T.Parallel(1024):
                if reads == "before":
                    out[0, i] = tile[i]
                tile[i] = T.float32(tile[i]) * 1.3
                if reads == "after":
                    out[0, i] = tile[i]
            T.copy(tile, out[1, :])

    x, out = whole((1024,), dtype, 100), poisoned((2, 1024), "float32", device)
    build(kernel)(guarded(x, device), out)
    scaled = (x.float() * 1.3).to(x.dtype).float()
    assert_exact(out, torch.stack([x.float() if reads == "before" else scaled, scaled]))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_a_float_saturates_to_an_integer_even_if_it_is_a_constant(build, device, dtype):
    @T.prim_func
    def kernel(x: T.Tensor(8), n: T.int32, out: T.Tensor((3, 8), dtype)):
        with T.Kernel(1, threads=8):
            for i in T.Parallel(8):
                out[0, i] = T.cast(T.if_then_else(i < n, x[i], -T.infinity("float32")), dtype)
                out[1, i] = T.cast(T.if_then_else(i < n, x[i], 1e30), dtype)
                out[2, i] = T.if_then_else(i < n, T.cast(-1e30, dtype), T.cast(1e30, dtype))

    x, out = torch.tensor([2.75, -1e30, 1e30, torch.nan, 0, 0, 0, 0]), poisoned((3, 8), dtype, device)
    build(kernel)(guarded(x, device), 4, out)
    low, high = torch.iinfo(out.dtype).min, torch.iinfo(out.dtype).max
    loaded = [2, low, high, 0]
    assert out.tolist() == [loaded + [low] * 4, loaded + [high] * 4, [low] * 4 + [high] * 4]


@pytest.mark.parametrize(
    ("dtype", "operands", "tie"), [("float16", [3, 683, 2**-20], 2049), ("bfloat16", [7, 37, 2**-100], 259)]
)
def test_a_fused_multiply_add_of_16_bits_rounds_once(build, device, dtype, operands, tie):
    @T.prim_func
    def kernel(x: T.Tensor(3, dtype), out: T.Tensor(2, dtype)):
        with T.Kernel(1, threads=1):
            out[0], out[1] = T.ieee_fmaf(x[0], x[1], x[2]), T.ieee_fmaf(x[0], x[1], -x[2])

    out = poisoned(2, dtype, device)
    build(kernel)(guarded(torch.tensor(operands, dtype=out.dtype), device), out)
    assert_exact(out, [tie + 1, tie - 1])
