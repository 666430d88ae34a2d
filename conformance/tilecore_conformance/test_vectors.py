"""Vector dtypes, and loads and stores of raw bits."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, guarded, poisoned, whole


@pytest.mark.parametrize("dtype", [pytest.param("bfloat16", marks=pytest.mark.smoke), "float16", "float32"])
def test_pairs(build, device, dtype):
    pair = getattr(T, f"{dtype}x2")

    @T.prim_func
    def kernel(x: T.Tensor((3, 64), dtype), out: T.Tensor((9, 64), dtype)):
        with T.Kernel(1, threads=32):
            t, held = T.get_thread_binding(), T.alloc_local((8,), pair)
            a, b, c = (pair(x[row, 2 * t], x[row, 2 * t + 1]) for row in (0, 1, 2))
            found = T.add2(a, b), T.sub2(a, b), T.mul2(a, b), T.max2(a, b), T.min2(a, b), T.abs2(a), T.fma2(a, b, c)
            for row, value in enumerate([*found, 2 * a - x[1, 0] * c]):
                held[row] = value
            numbers = T.view(held, (8, 2), dtype)
            for row, lane in T.grid(8, 2):
                out[row, 2 * t + lane] = numbers[row, lane]
            total = T.alloc_var(pair, init=1)
            for row in range(3):
                total = T.add2(total, held[row])
            out[8, 2 * t : 2 * t + 2] = total

    x, out = whole((3, 64), dtype, 9), poisoned((9, 64), dtype, device)
    build(kernel)(guarded(x, device), out)
    a, b, c = x.double()
    expected = a + b, a - b, a * b, a.max(b), a.min(b), a.abs(), a * b + c, 2 * a - b[0] * c, 1 + 2 * a + a * b
    assert_exact(out, torch.stack(expected))


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_tiles_and_tensors_of_vectors(build, device, allocate):
    @T.prim_func
    def kernel(x: T.Tensor((16, 8), T.float16x4), out: T.Tensor((8, 32), "float32")):
        with T.Kernel(1, threads=32):
            tile, wide = allocate((8, 8), "float16x4"), T.view(out, dtype=T.float32x4)
            assert (tile.shape, tile.dtype, wide.shape) == ((8, 8), "float16x4", (8, 8))
            T.copy(x[8, 0], tile)
            for i, j in T.Parallel(8, 8):
                wide[i, j] = T.max(tile[i, j].astype("float32x4"), 0) + T.extract_lane(x[i, j], 3)

    x, out = whole((16, 32), "float16", 9), poisoned((8, 32), "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x[8:].relu() + x[:8, 3::4].repeat_interleave(4, 1))


def test_making_and_taking_apart(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(8, "int16"), out: T.Tensor(20, "int32")):
        with T.Kernel(1, threads=1):
            first = x[T.Ramp(0, 1, 4)]
            out[T.ramp(0, 1, 4)] = first + T.Broadcast(x[7], 4)
            out[4:6] = T.Shuffle([first, x.vload([4], "int16x4")], [6, 1])
            out[6] = T.reinterpret(T.int16x2(x[2], x[3]), "int32")
            out[7] = T.reinterpret(x[4:6], "int32")
            out.vstore([8], T.reinterpret(first, "uint8x8"))
            out[16:20] = T.broadcast(5, 4)
            T.atomic_addx2(out[16], T.int32x2(1, 2))

    x, out = whole((8,), "int16", 9000), poisoned(20, "int32", device)
    build(kernel)(guarded(x, device), out)
    parts = x[:4] + x[7], x[[6, 1]], x.view(torch.int32)[1:3], x[:4].view(torch.uint8), torch.tensor([6, 7, 5, 5])
    assert_exact(out, torch.cat(parts))


RAW = {
    32: (T.ldg32, T.stg32, T.lds32, T.sts32), 64: (T.ldg64, T.stg64, T.lds64, T.sts64),
    128: (T.ldg128, T.stg128, T.lds128, T.sts128), 256: (T.ldg256, T.stg256, None, None),
}  # fmt: skip


@pytest.mark.parametrize(("bits", "dtype"), [(32, "uint8"), (64, "int64"), (128, "float16"), (256, "float32")])
def test_raw_bits(build, device, bits, dtype):
    """The rows of `out` are shorter than what is stored."""
    load, store, load_shared, store_shared = RAW[bits]
    count, words = bits // T.dtype(dtype).bits, bits // 32

    @T.prim_func
    def kernel(x: T.Tensor((32, count), dtype), out: T.Tensor((32 * words, 1), "int32")):
        with T.Kernel(1, threads=32):
            t, tile = T.get_thread_binding(), T.alloc_shared((32, count), dtype)
            found = load(x[t, 0], t != 3)
            if store_shared is not None:
                store_shared(tile[31 - t, 0], found)
                found = load_shared(tile[31 - t, 0])
            store(out[t * words, 0], found, pred=t != 5)

    x, out = whole((32, count), dtype, 99), guarded(torch.full((32 * words, 1), 7).int(), device)
    build(kernel)(guarded(x, device), out)
    expected = x.view(torch.int32).clone()
    expected[3], expected[5] = 0, 7
    assert_exact(out, expected.view(-1, 1))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: T.add2(T.float16x2(1), T.bfloat16x2(1)), "all alike, not float16x2 and bfloat16x2"),
        (lambda x: T.float32x4(1, 2), "one value or 4"),
        (lambda x: T.float32(T.float32x2(1)), "T.extract_lane"),
        (lambda x: T.stg64(x[0], T.float32x4(1)), "128 bits"),
        (lambda x: T.lds32(x[0]), "for shared memory, but x is global"),
        (lambda x: T.alloc_shared(4, T.float8_e3m4), "float8_e3m4 is not supported"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ProgramError, match=message):

        @T.prim_func
        def kernel(x: T.Tensor(8)):
            with T.Kernel(1):
                mistake(x)


@pytest.mark.needs("bf16.math")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_magnitude_of_a_pair_stays_packed(build, device, machine_code, dtype):
    @T.prim_func
    def kernel(x: T.Tensor((32, 8), dtype), out: T.Tensor((32, 2), dtype)):
        with T.Kernel(1, threads=32):
            t, row, pair = T.get_thread_binding(), T.alloc_local(8, dtype), getattr(T, f"{dtype}x2")
            for k in T.vectorized(8):
                row[k] = x[t, k]
            a, b, c, d = (T.abs2(pair(row[k], row[k + 1])) for k in (0, 2, 4, 6))
            out[t, 0:2] = T.max2(T.max2(a, b), T.max2(c, d))

    x, out, compiled = whole((32, 8), dtype, 99), poisoned((32, 2), dtype, device), build(kernel)
    compiled(guarded(x, device), out)
    assert_exact(out, x.view(32, 4, 2).abs().amax(1))
    assert "0x7fff" not in machine_code(compiled)


def test_raw_loads_outside_ragged_rows_give_the_safe_value(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((2, T.dynamic("width"))), out: T.Tensor((3, 12))):
        with T.Kernel(1, threads=32):
            T.annotate_safe_value({x: -1})
            for i, j in T.Parallel(3, 3):
                T.stg128(out[i, j * 4], T.ldg128(x[i, j * 4]))

    x = torch.arange(16.0).view(2, 8)
    build(kernel)(guarded(x, device), out := poisoned((3, 12), "float32", device))
    assert_exact(out, torch.nn.functional.pad(x, (0, 4, 0, 1), value=-1))
