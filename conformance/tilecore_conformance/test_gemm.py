"""T.gemm: every dtype, transpose and operand scope, at tidy sizes and awkward ones."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_close, assert_exact, guarded, poisoned, whole

smoke = pytest.mark.smoke


def product(m, n, k, dtypes, sums, threads=128, flips=(False, False), scopes=("shared", "shared")):
    """One tile: out = a @ b."""
    a_shape, b_shape = (m, k)[:: -1 if flips[0] else 1], (k, n)[:: -1 if flips[1] else 1]
    allocate = {"shared": T.alloc_shared, "fragment": T.alloc_fragment}

    @T.prim_func
    def kernel(a: T.Tensor(a_shape, dtypes[0]), b: T.Tensor(b_shape, dtypes[1]), out: T.Tensor((m, n), sums)):
        with T.Kernel(1, threads=threads):
            left, right = allocate[scopes[0]](a_shape, dtypes[0]), allocate[scopes[1]](b_shape, dtypes[1])
            acc = T.alloc_fragment((m, n), sums)
            T.copy(a, left)
            T.copy(b, right)
            T.gemm(left, right, acc, *flips, clear_accum=True)
            T.copy(acc, out)

    return kernel


def check(build, device, m, n, k, dtypes, sums, flips=(False, False), **options):
    a, b = whole((m, k), dtypes[0]), whole((k, n), dtypes[1], seed=1)
    out = poisoned((m, n), sums, device)
    kernel = build(product(m, n, k, dtypes, sums, flips=flips, **options))
    kernel(*(guarded(x.T if flip else x, device) for x, flip in zip((a, b), flips, strict=True)), out)
    assert_exact(out, a.double() @ b.double())
    return kernel


@smoke
@pytest.mark.parametrize(
    ("a", "b", "sums"),
    [
        ("float16", "float16", "float32"),
        ("float16", "float16", "float16"),
        ("bfloat16", "bfloat16", "float32"),
        ("float32", "float32", "float32"),
        ("float64", "float64", "float64"),
        ("int8", "int8", "int32"),
        ("uint8", "int8", "int32"),
        ("float8_e4m3fn", "float8_e4m3fn", "float32"),
        ("float8_e5m2", "float8_e4m3fn", "float32"),
    ],
)
@pytest.mark.parametrize("transpose_b", [False, True])
def test_dtypes(build, device, a, b, sums, transpose_b):
    check(build, device, 128, 32, 32 if a == "float64" else 64, (a, b), sums, (False, transpose_b))


@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("scopes", [("shared", "shared"), ("fragment", "shared"), ("shared", "fragment")])
def test_scopes_and_transposes(build, device, scopes, flips):
    check(build, device, 128, 64, 32, ("float16",) * 2, "float32", flips, scopes=scopes, threads=256)


@pytest.mark.parametrize(
    ("m", "n", "k", "threads"),
    [(1, 1, 1, 1), (8, 64, 32, 128), (16, 56, 32, 192), (33, 17, 19, 100), (32, 32, 40, 128), (64, 24, 8, 32),
     (192, 40, 48, 384), (64, 256, 16, 1024), (128, 128, 16, 160)],
)  # fmt: skip
def test_sizes_and_thread_counts(build, device, m, n, k, threads):
    check(build, device, m, n, k, ("float16",) * 2, "float32", threads=threads)


@pytest.mark.parametrize(("dtype", "sums"), [("int4", "int32"), ("float4_e2m1fn", "float32")])
def test_four_bit_operands(build, device, dtype, sums):
    codes = [whole(shape, "uint8", 15, seed) for seed, shape in enumerate([(128, 64), (32, 64)])]
    halves = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    values = torch.tensor([*range(8), *range(-8, 0)] if dtype == "int4" else [*halves, *(-x for x in halves)]).double()
    out = poisoned((128, 32), sums, device)
    packed = [guarded((x[:, ::2] | x[:, 1::2] << 4).view(torch.int8), device) for x in codes]
    build(product(128, 32, 64, (dtype, dtype), sums, flips=(False, True)))(*packed, out)
    assert_exact(out, values[codes[0].long()] @ values[codes[1].long()].T)


@smoke
@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "block", "n", "k"),
    [
        pytest.param("float8_e4m3fn", "uint8", 32, 256, 192, id="MXFP8"),
        pytest.param("float4_e2m1fn", "uint8", 32, 64, 256, id="MXFP4"),
        pytest.param("float4_e2m1fn", "float8_e4m3fn", 16, 144, 128, id="NVFP4"),
        pytest.param("float8_e5m2", "float8_e4m3fn", 24, 20, 48, id="other"),
    ],
)
def test_block_scales(build, device, target, dtype, scale_dtype, block, n, k):
    tk = k // 2

    @T.prim_func
    def kernel(
        a: T.Tensor((128, k), dtype),
        a_scales: T.Tensor((128, k // block), scale_dtype),
        b: T.Tensor((n, k), dtype),
        b_scales: T.Tensor((n, k // block), scale_dtype),
        out: T.Tensor((128, n)),
    ):
        with T.Kernel(1, threads=256):
            left, right = (T.alloc_shared((rows, tk), dtype) for rows in (128, n))
            scales = [T.alloc_shared((rows, tk // block), scale_dtype) for rows in (128, n)]
            acc = T.alloc_fragment((128, n), "float32")
            for step in T.Pipelined(2, num_stages=2):
                T.copy(a[0, step * tk], left)
                T.copy(b[0, step * tk], right)
                T.copy(a_scales[0, step * tk // block], scales[0])
                T.copy(b_scales[0, step * tk // block], scales[1])
                T.gemm_scaled(left, scales[0], right, scales[1], acc, clear_accum=step == 0)
            T.copy(acc, out)

    arguments, scaled = [], []
    for seed, rows in enumerate((128, n)):
        values, powers = whole((rows, k), "int8", 4, seed), whole((rows, k // block), "int32", 2, seed + 2)
        scales = (powers + 127).byte() if scale_dtype == "uint8" else (1.5 * 2.0**powers).to(torch.float8_e4m3fn)
        codes = torch.tensor([0, 2, 4, 5, 6], dtype=torch.uint8)[values.abs().long()] | (values < 0).byte() << 3
        stored = codes[:, ::2] | codes[:, 1::2] << 4 if "float4" in dtype else values.to(getattr(torch, dtype))
        arguments += [guarded(stored, device), guarded(scales, device)]
        scaled.append(values * (2.0**powers if scale_dtype == "uint8" else scales.float()).repeat_interleave(block, 1))
    out, compiled = poisoned((128, n), "float32", device), build(kernel)
    compiled(*arguments, out)
    assert_exact(out, scaled[0].double() @ scaled[1].double().T)
    assert ("kind mx" in compiled.explain()) == bool({"tcgen05", "mma.block_scale"} & target.features and block != 24)


@pytest.mark.parametrize("sf_layout", [None, pytest.param("blockscaled_chunk_kmajor", marks=smoke)])
def test_scales_that_come_in_words(build, device, sf_layout):
    @T.prim_func
    def kernel(x: T.Tensor((64, 128), "float4_e2m1fn"), words: T.Tensor((64, 3), "int32"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            tile, scales = T.alloc_shared((64, 128), "float4_e2m1fn"), T.alloc_shared((64, 3), "int32")
            acc, blocks = T.alloc_fragment((64, 64), "float32"), {"sf_a_granularity_k": 16, "sf_b_granularity_k": 16}
            T.copy(x, tile)
            T.copy(words, scales)
            operands = tile, tile, acc, scales, scales
            T.mma_gemm_blockscaled(*operands, False, True, clear_accum=True, k_start=64, sf_layout=sf_layout, **blocks)
            T.copy(acc, out)

    codes, scales = whole((64, 128), "uint8", 5), (2.0 ** whole((64, 12), "int32", 2, 1)).to(torch.float8_e4m3fn)
    words = scales.view(torch.int32)
    if sf_layout:
        words = words.roll(-1, 1).view(2, 32, 3).permute(2, 1, 0).reshape(64, 3)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3])[codes.long()] * scales[:, 4:].double().repeat_interleave(16, 1)
    out = poisoned((64, 64), "float32", device)
    build(kernel)(guarded(codes[:, ::2] | codes[:, 1::2] << 4, device), guarded(words, device), out)
    assert_exact(out, values @ values.T)


def test_bfloat16_keeps_its_range(build, device):
    a, b = whole((64, 16), "bfloat16") * 2.0**40, whole((16, 16), "bfloat16", seed=1) * 2.0**-30
    out = poisoned((64, 16), "float32", device)
    build(product(64, 16, 16, ("bfloat16",) * 2, "float32"))(guarded(a, device), guarded(b, device), out)
    assert_exact(out, a.double() @ b.double())


def test_float32_in_full_when_tf32_is_off(build, device):
    a, b = whole((64, 16), "float32", 30_000), whole((16, 16), "float32", seed=1)
    out = poisoned((64, 16), "float32", device)
    kernel = build(product(64, 16, 16, ("float32",) * 2, "float32"), pass_configs={"tilecore.tf32": False})
    kernel(guarded(a, device), guarded(b, device), out)
    assert_exact(out, a.double() @ b.double())


def test_slices_of_tiles_and_a_run_time_clear(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((2, 64, 64), "float16"), b: T.Tensor((64, 96), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((2, 64, 64), "float16"), T.alloc_shared((64, 96), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(a, left)
            T.copy(b, right)
            T.fill(acc, 5)
            for half in T.serial(2):
                T.gemm(left[half, :, 32:64], right[half * 32 : half * 32 + 32, 32:96], acc, clear_accum=half == 0)
            T.gemm(left[0, :, 3:19], right[5:21, 1:33], acc[:, 16:48])
            T.copy(acc, out)

    a, b, out = whole((2, 64, 64), "float16"), whole((64, 96), "float16", seed=1), poisoned((64, 64), "float32", device)
    build(kernel)(guarded(a, device), guarded(b, device), out)
    expected = torch.cat(list(a[:, :, 32:]), 1).double() @ b[:, 32:].double()
    expected[:, 16:48] += a[0, :, 3:19].double() @ b[5:21, 1:33].double()
    assert_exact(out, expected)


@smoke
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_accumulator_feeds_the_next_product(build, device, dtype):
    @T.prim_func
    def kernel(a: T.Tensor((128, 32), dtype), b: T.Tensor((32, 32), dtype), out: T.Tensor((128, 32))):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((128, 32), dtype), T.alloc_shared((32, 32), dtype)
            first, second = T.alloc_fragment((128, 32), "float32"), T.alloc_fragment((128, 32), "float32")
            rounded = T.alloc_fragment((128, 32), dtype)
            T.copy(a, left)
            T.copy(b, right)
            T.gemm(left, right, first, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            T.copy(first, rounded)
            T.gemm(rounded, right, second, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(128, 32):
                out[i, j] = second[i, j] + rounded[i, j]

    a, b, out = whole((128, 32), dtype), whole((32, 32), dtype, seed=1), poisoned((128, 32), "float32", device)
    build(kernel)(guarded(a, device), guarded(b, device), out)
    first = a.double() @ b.double()
    assert_exact(out, first @ b.double().T + first)


@pytest.mark.needs("tcgen05")
def test_products_of_two_dtypes_into_one_accumulator(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((128, 32), "float16"), b: T.Tensor((128, 32), "float8_e5m2"), out: T.Tensor((128, 128))):
        with T.Kernel(1, threads=128):
            wide, narrow = T.alloc_shared((128, 32), "float16"), T.alloc_shared((128, 32), "float8_e5m2")
            acc = T.alloc_fragment((128, 128), "float32")
            T.copy(a, wide)
            T.copy(b, narrow)
            T.gemm(wide, wide, acc, transpose_B=True, clear_accum=True)
            T.gemm(narrow, narrow, acc, transpose_B=True)
            T.copy(acc, out)

    a, b = whole((128, 32), "float16"), whole((128, 32), "float8_e5m2", seed=1)
    out = poisoned((128, 128), "float32", device)
    build(kernel)(guarded(a, device), guarded(b, device), out)
    assert_exact(out, a.double() @ a.double().T + b.double() @ b.double().T)


def test_many_products_into_an_accumulator_that_single_threads_write(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((128, 16), "float16"), out: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared((128, 16), "float16"), T.alloc_fragment((128, 128), "float32")
            T.copy(a, tile)
            T.clear(acc)
            acc[T.get_thread_binding(), T.get_thread_binding()] = 1
            for _ in [0] * 5:
                T.gemm(tile, tile, acc, transpose_B=True)
            T.copy(acc, out)

    a, out = whole((128, 16), "float16"), poisoned((128, 128), "float32", device)
    build(kernel)(guarded(a, device), out)
    assert_exact(out, torch.eye(128) + 5 * a.double() @ a.double().T)


def test_real_numbers_are_summed_in_float32(build, device):
    a, b = (torch.randn(shape, generator=torch.Generator().manual_seed(0)).half() for shape in ((64, 128), (128, 64)))
    out = poisoned((64, 64), "float32", device)
    build(product(64, 64, 128, ("float16",) * 2, "float32"))(guarded(a, device), guarded(b, device), out)
    assert_close(out, a.double() @ b.double(), rtol=1e-4, atol=1e-4)
