"""Signed integers wrap, and no rewriting or proof of bounds takes for granted that they do not."""

import numpy as np
import pytest
import torch

import tilecore.language as T
from tilecore import ir

from .harness import assert_close, assert_exact, guarded, poisoned

MOST, LEAST = 2**31 - 1, -(2**31)

# Each is traced, and also run on NumPy's int32, which wraps.
FORMULAS = [
    lambda i, n: i - 5 < n,
    lambda i, n: i + 7 > n,
    lambda i, n: n + i > n,
    lambda i, n: n - i < 3,
    lambda i, n: (n + i) // 4,
    lambda i, n: n * 6 // 3 + i,
    lambda i, n: (n * 3 + i) % 3,
    lambda i, n: (i * 1103515245 + 12345) % 1000,
    lambda i, n: i * 1103515245 >= 0,
    lambda i, n: (i << 28) >> 28,
    lambda i, n: -n < i,
    lambda i, n: n // 2**16 // 2**20 + i,
    lambda i, n: (i - n) % MOST,
]


@pytest.mark.parametrize("source", ["scalar", "loaded"])
def test_arithmetic_at_the_limits(build, device, source):
    @T.prim_func
    def main(given: T.Tensor((1,), "int32"), scalar: T.int32, out: T.Tensor((len(FORMULAS), 32), "int32")):
        with T.Kernel(1, threads=32):
            n = scalar if source == "scalar" else given[0]
            for i in T.Parallel(32):
                for row, formula in enumerate(FORMULAS):
                    out[row, i] = formula(i, n)

    kernel, i = build(main), np.arange(32, dtype=np.int32)
    for n in 9, MOST, MOST - 3, LEAST, LEAST + 3, -9:
        out = poisoned((len(FORMULAS), 32), "int32", device)
        kernel(torch.tensor([n], dtype=torch.int32, device=device), n, out)
        assert_exact(out, np.stack([formula(i, np.full(32, n, np.int32)) for formula in FORMULAS]))


def test_a_hashed_index_wraps_whatever_the_tensors_alignment(build, device):
    n = T.dynamic("n")

    @T.prim_func
    def main(table: T.Tensor((n,), "int32"), out: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(128):
                out[i] = table[(i * 1103515245 + 12345) % 1000]

    kernel, table = build(main), guarded(torch.arange(1000, dtype=torch.int32), device)
    for skipped in 0, 1:
        out = poisoned(128 + skipped, "int32", device)[skipped:]
        kernel(table, out)
        assert_exact(out, (np.arange(128, dtype=np.int32) * 1103515245 + 12345) % 1000)


def test_a_start_at_the_limit_reads_nothing(build, device):
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n,), "int32"), starts: T.Tensor((4,), "int32"), out: T.Tensor((4, 4, 64), "int32")):
        with T.Kernel(4, threads=32) as b:
            start = starts[b]
            tile = T.alloc_shared((64,), "int32")
            for i in T.Parallel(64):
                out[b, 0, i] = x[start + i]
                out[b, 1, i] = x[start * 3 + i] if b < 2 else 0
            T.copy(x[start], tile)
            T.copy(tile, out[b, 2, :])
            T.copy(x[start + 8], tile)
            T.copy(tile, out[b, 3, :])

    starts, out = [4, 2**30 - 1, MOST - 5, LEAST], poisoned((4, 4, 64), "int32", device)
    x = guarded(torch.arange(1, 101, dtype=torch.int32), device)
    build(main)(x, torch.tensor(starts, dtype=torch.int32, device=device), out)
    expected = torch.zeros(4, 4, 64)
    expected[0] = torch.tensor([5, 13, 5, 13])[:, None] + torch.arange(64)
    assert_exact(out, expected)


def test_an_assumed_range_of_a_sum_holds_only_in_its_branch(build, device):
    @T.prim_func
    def main(x: T.Tensor((2, 32), "int32"), out: T.Tensor((2, 32), "int32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            a, b = x[0, lane], x[1, lane]
            out[0, lane] = -1
            if lane < 16:
                T.assume(0 <= a + b < 100)
                out[0, lane] = (a + b) // 7
            out[1, lane] = T.if_then_else(a + b < a, (a + b) // 7, 1)

    a, b = np.where(np.arange(32) < 16, -3, MOST).astype(np.int32), np.arange(3, 35, dtype=np.int32)
    out = poisoned((2, 32), "int32", device)
    build(main)(torch.tensor(np.stack([a, b]), device=device), out)
    assert_exact(out, np.stack([np.where(a < 0, (a + b) // 7, -1), np.where(a < 0, 1, (a + b) // 7)]))


def test_a_narrowing_cast_wraps(build, device):
    @T.prim_func
    def main(out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                out[i] = T.cast(T.cast(i, "int64") * 2**28, "int32") < 0

    assert_exact(build(main, out_idx=0)(), (np.arange(32) * 2**28).astype(np.int32) < 0)


def test_a_mask_is_not_skipped_where_its_sums_wrap(build, device):
    @T.prim_func
    def main(starts: T.Tensor((4, 2), "int32"), out: T.Tensor((4, 32), "int32")):
        with T.Kernel(4, threads=32) as b:
            key, query = starts[b, 0], starts[b, 1]
            for i in T.Parallel(32):
                out[b, i] = T.if_then_else(key + i <= query + 2 * i, i, -1)

    starts, i = np.array([[0, 99], [9, 0], [0, MOST - 9], [MOST - 9, 0]], np.int32), np.arange(32, dtype=np.int32)
    found = build(main, out_idx=1)(torch.tensor(starts, device=device))
    assert_exact(found, np.where(starts[:, :1] + i <= starts[:, 1:] + 2 * i, i, -1))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_least_number_stays_negative_when_it_is_negated(build, device, dtype):
    @T.prim_func
    def kernel(x: T.Tensor(2, dtype), out: T.Tensor((2, 2), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(2):
                out[0, i] = T.abs(x[i]) // 3
                out[1, i] = T.truncdiv(x[i], -1) // 3

    kind = getattr(torch, dtype)
    least, out = torch.iinfo(kind).min, poisoned((2, 2), dtype, device)
    build(kernel)(guarded(torch.tensor([least, -7], dtype=kind), device), out)
    assert_exact(out, [[least // 3, 2]] * 2)


def test_bytes_that_are_shifted_and_named(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(2, "uint8"), a: T.uint8, b: T.uint8, out: T.Tensor(4, "int32")):
        outside = a - b
        with T.Kernel(1, threads=1):
            word, mask, byte = x[1] << 8 | x[0], 1 << x[1], x[1] << 4
            out[0], out[1], out[2], out[3] = word, mask, byte, outside

    out = poisoned(4, "int32", device)
    build(kernel)(guarded(torch.tensor([0x34, 0x12], dtype=torch.uint8), device), 100, 200, out)
    assert_exact(out, [0x1234, 1 << 0x12, 0x20, 156])


def test_division_toward_zero_at_the_limits(build, device):
    pairs = [(a, b) for a in (LEAST, MOST, -6, -7, 0, 7) for b in (3, -3, MOST, LEAST)]

    @T.prim_func
    def kernel(x: T.Tensor((24, 2), "int32"), out: T.Tensor((24, 2), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(24):
                out[i, 0], out[i, 1] = T.truncdiv(x[i, 0], x[i, 1]), T.truncmod(x[i, 0], x[i, 1])

    out = poisoned((24, 2), "int32", device)
    build(kernel)(guarded(torch.tensor(pairs, dtype=torch.int32), device), out)
    assert_exact(out, [[int(a / b), a - int(a / b) * b] for a, b in pairs])


def test_a_sum_with_a_term_that_is_always_negative(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(32, "int32"), out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            first = x[0]
            for i in T.Parallel(32):
                own = x[i]
                bits = (first + min(i, -2)) | abs(own)
                out[i] = bits

    x, out = torch.arange(9, -23, -1, dtype=torch.int32), poisoned(32, "int32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, 7 | x.abs())


@pytest.mark.parametrize("dtype", ["uint8", "uint32"])
def test_a_negated_unsigned_exponent(build, device, dtype):
    @T.prim_func
    def kernel(x: T.Tensor(3, dtype), out: T.Tensor(3, "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(3):
                out[i] = 2 ** -x[i]

    out = poisoned(3, "float32", device)
    build(kernel)(guarded(torch.tensor([0, 1, 3], dtype=getattr(torch, dtype)), device), out)
    assert_close(out, [1, 0.5, 0.125], rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint8"])
def test_shifts_by_the_width_or_more(build, device, dtype):
    counts, width, value = [0, 5, 31, 32, 33, 63, 64, 100], max(T.dtype(dtype).bits, 32), -77 if dtype[0] == "i" else 77

    @T.prim_func
    def kernel(x: T.Tensor(9, "int64"), out: T.Tensor((2, 8), "int64"), turned: T.Tensor(4, "int64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                number, count = T.cast(x[8], dtype), T.cast(x[i], dtype)
                out[0, i], out[1, i] = T.cast(number << count, dtype), T.cast(number >> count, dtype)
            word = T.uint32(x[1]) + 0x01020300
            for j in range(4):
                turned[j] = word << 8 * j | word >> 32 - 8 * j

    out, turned = poisoned((2, 8), "int64", device), poisoned(4, "int64", device)
    build(kernel)(guarded(torch.tensor([*counts, value]), device), out, turned)
    left = [ir.dtype(dtype).convert(value << min(count, width)) for count in counts]
    assert out.tolist() == [left, [value >> count for count in counts]]
    assert_exact(turned, [0x01020305, 0x02030501, 0x03050102, 0x05010203])


@pytest.mark.parametrize("dtype", ["uint32", "uint8", "int32"])
def test_an_unused_division_by_zero_changes_nothing_else(build, device, dtype):
    @T.prim_func
    def kernel(x: T.Tensor((2, 64), "int32"), out: T.Tensor((2, 64), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                given = T.cast(x[1, i], dtype)
                divisor = T.if_then_else(x[0, i] % 2 != 0, given, T.cast(0, dtype))
                out[0, i] = divisor
                quotient = T.cast(x[0, i], dtype) // divisor
                out[1, i] = T.if_then_else(x[0, i] % 2 != 0, quotient, 7)

    x, out = torch.stack([torch.arange(64), torch.full((64,), 5)]).int(), poisoned((2, 64), "int32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, torch.where(x[0] % 2 != 0, torch.stack([x[1], x[0] // 5]), torch.tensor([[0], [7]])))


def test_a_reduction_wraps(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((64, 4), "int32"), out: T.Tensor((2, 64), "int64")):
        with T.Kernel(1, threads=64):
            tile, sums = T.alloc_fragment((64, 4), "int32"), T.alloc_fragment(64, "int32")
            for i, j in T.Parallel(64, 4):
                tile[i, j] = x[i, j] & MOST
            T.reduce_sum(tile, sums)
            for i in T.Parallel(64):
                out[0, i], out[1, i] = sums[i], sums[i] < 0

    out = poisoned((2, 64), "int64", device)
    build(kernel)(guarded(torch.full((64, 4), 3 << 28, dtype=torch.int32), device), out)
    assert_exact(out, [[-(1 << 30)] * 64, [1] * 64])


@pytest.mark.parametrize("blocks", [1, 64])
def test_a_load_stays_under_the_condition_that_makes_its_index_safe(build, device, blocks):
    @T.prim_func
    def kernel(x: T.Tensor(512, "float32"), out: T.Tensor((blocks, 256), "float32")):
        with T.Kernel(blocks, threads=32) as b:
            for i in T.Parallel(256):
                near = x[(b * 50_000_000 + 7) % 61 * 4 + i] + x[(b * 50_000_000 + 7) % 61 * 12] if b < 2 else 0.0
                out[b, i] = near + (x[1024 // b] if b > 0 else 0.0)

    x, out = torch.arange(512.0), poisoned((blocks, 256), "float32", device)
    build(kernel)(guarded(x, device), out)
    padded, expected = torch.cat([x, torch.zeros(1024)]), torch.zeros(blocks, 256)
    for b in range(blocks):
        start = (b * 50_000_000 + 7) % 61 * 4
        expected[b] = (padded[start : start + 256] + padded[start * 3] if b < 2 else 0) + (
            padded[1024 // b] if b else 0
        )
    assert_exact(out, expected)


@pytest.mark.parametrize("width", [33, 256])
def test_a_mask_keeps_a_sentinel_from_a_copy(build, device, width):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(x: T.Tensor((n, width), "float32"), rows: T.Tensor(2, "int32"), out: T.Tensor((2, width), "float32")):
        with T.Kernel(2, threads=64) as b:
            tile, row = T.alloc_shared(width, "float32"), rows[b]
            for j in T.Parallel(width):
                tile[j] = x[row + 1, j] if row < n - 1 else 0
            T.copy(tile, out[b, :])

    x, out = torch.rand(16, width) + 1, poisoned((2, width), "float32", device)
    build(kernel)(guarded(x, device), guarded(torch.tensor([1, MOST], dtype=torch.int32), device), out)
    assert_exact(out, torch.stack([x[2], torch.zeros(width)]))


def test_a_mask_within_another_is_not_judged_where_it_overflows(build, device):
    @T.prim_func
    def kernel(n: T.int32, out: T.Tensor((64, 64), "int32")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(64, 64):
                out[i, j] = (j if i * 50_000_000 + j < n else 0) if i < 2 else j + 1

    out, columns = poisoned((64, 64), "int32", device), torch.arange(64)
    build(kernel)(40, out)
    assert_exact(out, torch.stack([columns * (columns < 40), columns * 0, *[columns + 1] * 62]))


def test_a_hash_wraps_before_its_remainder_by_a_dynamic_size(build, device):
    size = T.dynamic("size")

    @T.prim_func
    def kernel(table: T.Tensor((size,)), out: T.Tensor(32), seed: T.int32):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                out[i] = table[(seed * 997 + i) % size]

    build(kernel)(guarded(torch.arange(1000.0), device), out := poisoned(32, "float32", device), 1 << 26)
    assert_exact(out, ((1 << 26) * 997 + torch.arange(32)).int() % 1000)


def test_negations_survive_the_assembler(build, device):
    """ptxas gets each of these wrong, unless the PTX is rewritten."""

    @T.prim_func
    def main(wide: T.Tensor((3, 32), "int32"), narrow: T.Tensor(32, "int16"), out: T.Tensor((7, 32), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                a, b, c = (wide[n, i] for n in range(3))
                out[0, i] = T.max(T.max(a, -b), c)
                out[1, i] = T.min(T.min(a, -(-c // 8)), b)
                out[2, i] = T.max(b, T.if_then_else(a > -c, a, -c))
                out[3, i] = T.int16(-narrow[i])
                out[4, i] = T.int16(abs(narrow[31 - i]))
                out[5, i] = (-a >> 2) + b
                out[6, i] = T.truncmod(abs(narrow[i] * 65536), c * 2 + 1)

    a, b, c = wide = torch.randint(-99, 99, (3, 32), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    narrow, out = torch.tensor([-32768, 5, -7, 32767] * 8, dtype=torch.int16), poisoned((7, 32), "int32", device)
    build(main)(guarded(wide, device), guarded(narrow, device), out)
    chains = a.maximum(-b).maximum(c), a.minimum(-(-c // 8)).minimum(b), b.maximum(a).maximum(-c)
    others = (-a >> 2) + b, (narrow.int() * 65536).abs().fmod(c * 2 + 1)
    assert_exact(out, torch.stack([*chains, (-narrow).int(), narrow.flip(0).abs().int(), *others]))


def test_narrow_parts_of_wider_integers_survive_the_compiler(build, device):
    @T.prim_func
    def main(
        x: T.Tensor((2, 256), "int16"), a: T.int64, b: T.int64, out: T.Tensor(256, "int16"), one: T.Tensor(1, "int64")
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(256):
                out[i] = T.int8(x[0, i] - x[1, i])
            one[0] = T.if_then_else(T.int32(a) < T.int32(b), b, a)

    x = torch.randint(-999, 999, (2, 256), dtype=torch.int16, generator=torch.Generator().manual_seed(0))
    out, one = poisoned(256, "int16", device), poisoned(1, "int64", device)
    build(main)(guarded(x, device), 9 << 32 | 1, 7 << 32 | 2, out, one)
    assert_exact(out, (x[0] - x[1]).to(torch.int8))
    assert_exact(one, [7 << 32 | 2])


def test_conditions_with_constants_at_the_limits(build, device):
    conditions = [lambda n: n == LEAST, lambda n: n <= LEAST, lambda n: n // 2 < 2**30, lambda n: n + 1 == LEAST + 1]

    @T.prim_func
    def main(n: T.int32, out: T.Tensor((len(conditions), 2), "int32")):
        with T.Kernel(1, threads=1):
            for row, condition in list(enumerate(conditions)):
                out[row, 0], out[row, 1] = T.if_then_else(condition(n), 1, 0), 0
                if condition(n):
                    out[row, 1] = 1

    kernel = build(main)
    for n in LEAST, LEAST + 1, 0:
        kernel(n, out := poisoned((len(conditions), 2), "int32", device))
        assert_exact(out, [[int(condition(n))] * 2 for condition in conditions])
