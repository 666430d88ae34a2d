"""Both styles of `tilecore.jit`."""

import pytest
import torch

import tilecore
import tilecore.language as T

from .harness import assert_exact, guarded


def numbers(device, *shape):
    return guarded(torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape), device)


def test_factory(target, device):
    @tilecore.jit(out_idx=[-1])
    def scaler(n, gain=2):
        @T.prim_func
        def kernel(x: T.Tensor(n), out: T.Tensor(n)):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(n):
                    out[i] = x[i] * gain

        return kernel

    x = numbers(device, 40)
    assert scaler(40).target is target
    assert scaler(40) is scaler(n=40, gain=2) is scaler.compile(40)
    assert_exact(scaler(40)(x), x * 2)
    assert_exact(scaler(40, gain=3)(x), x * 3)


@pytest.mark.smoke
def test_eager_call_with_constant_and_dynamic_sizes(target, device):
    @tilecore.jit
    def sums(x, shift: T.float32, rows: int = 4, dtype: T.dtype = T.float32):
        m, n = T.dynamic("m"), T.const("n")
        assert n % 5 == 0
        x: T.Tensor[(m, n), dtype]
        shifted, totals = T.empty((m, n), dtype), T.empty(m, dtype=dtype)
        with T.Kernel(T.ceildiv(m, rows), threads=32) as block:
            tile, total = T.alloc_fragment((rows, n), dtype), T.alloc_fragment(rows, dtype)
            T.copy(x[block * rows, 0], tile)
            T.reduce_sum(tile, total)
            T.copy(total, totals[block * rows])
            for i, j in T.Parallel(rows, n):
                shifted[block * rows + i, j] = tile[i, j] + shift
        return totals, shifted

    for shape, shift in ((7, 10), 0.5), ((2, 10), -1), ((7, 15), 2):
        x = numbers(device, *shape)
        totals, shifted = sums(x, shift)
        assert_exact(totals, x.sum(1))
        assert_exact(shifted, x + shift)
    kernel = sums.compile(n=15)
    assert kernel is sums.compile(numbers(device, 1, 15), 0.0)
    assert kernel is not sums.compile(n=10)
    assert_exact(kernel(x, 1.0)[1], x + 1)


def test_eager_call_with_strides_packed_elements_and_an_optional_tensor(target, device):
    @tilecore.jit
    def unpack(codes, gains=None):
        m, n, pitch = T.const("m n pitch")
        codes: T.StridedTensor((m, n), (pitch, 1), T.uint4)
        has_gains = gains is not None
        if has_gains:
            gains: T.Tensor(n, gains.dtype)
        out = T.empty(m, n)
        with T.Kernel(threads=32):
            for i, j in T.Parallel(m, n):
                out[i, j] = codes[i, j] * gains[j] if has_gains else codes[i, j]
        return out

    packed = guarded((torch.arange(24) * 37).to(torch.uint8).view(3, 8), device)[:, :5]
    expected, gains = torch.stack([packed & 15, packed >> 4], 2).flatten(1), numbers(device, 10)
    assert_exact(unpack(packed), expected)
    assert_exact(unpack(packed, gains), expected * gains)
    assert_exact(unpack(packed, gains.int()), expected * gains)


def test_equal_arguments_that_trace_differently_get_their_own_kernels(device):
    @tilecore.jit
    def signed(x, sign, more):
        x: T.Tensor(4, "float32")
        out = T.empty(4, "float32")
        with T.Kernel(1, threads=4):
            for i in T.Parallel(4):
                out[i] = T.copysign(x[i], sign) + T.copysign(2 * x[i], more[0])
        return out

    for sign, more, expected in (0.0, (0.0,), 3), (-0.0, (0.0,), 1), (0.0, (-0.0,), -1), (0.0, [0.0], 3):
        assert_exact(signed(torch.ones(4, device=device), sign, more), [expected] * 4)
