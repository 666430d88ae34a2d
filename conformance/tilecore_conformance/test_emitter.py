"""The classes with which a program drives a warp's products on its own local arrays."""

import pytest

import tilecore.language as T
from tilecore.cuda.intrinsics import get_swizzle_layout
from tilecore.errors import ProgramError
from tilecore.intrinsics.mma_macro_generator import (
    INT4TensorCoreIntrinEmitter,
    TensorCoreIntrinEmitter,
    TensorCoreIntrinEmitterWithLadderTransform,
)

from .harness import assert_exact, guarded, poisoned, whole

pytestmark = pytest.mark.needs("fp16.math")
M, N, K = 64, 32, 64


def driven(emitter, a_shape, b_shape, through_tiles=False):
    """Four warps take one M x N block, in as many steps as K needs."""
    e = emitter

    @T.prim_func
    def kernel(a: T.Tensor(a_shape, e.a_dtype), b: T.Tensor(b_shape, e.b_dtype), c: T.Tensor((M, N), e.accum_dtype)):
        with T.Kernel(1, threads=128) as block:
            a_tile, b_tile = T.alloc_shared(a_shape, e.a_dtype), T.alloc_shared(b_shape, e.b_dtype)
            left = T.alloc_local(e.warp_rows * e.local_size_a, e.a_dtype)
            right = T.alloc_local(e.warp_cols * e.local_size_b, e.b_dtype)
            sums = T.alloc_local(e.warp_rows * e.warp_cols * e.local_size_out, e.accum_dtype)
            if through_tiles:
                T.annotate_layout({a_tile: lambda i, j: get_swizzle_layout(i, j, a_shape[1], e.a_dtype)})
            T.copy(a, a_tile)
            T.copy(b, b_tile)
            T.clear(sums)
            for step in T.serial(K // e.micro_size_k):
                e.ldmatrix_a(left, a_tile, step)
                e.ldmatrix_b(right, b_tile, step)
                e.mma(left, right, sums)
            if through_tiles:
                tiles = T.alloc_shared((M // 16, N // 16, 16, 16), e.accum_dtype)
                e.stmatrix(sums, tiles)
                for i, j in T.Parallel(M, N):
                    c[i, j] = tiles[i // 16, j // 16, i % 16, j % 16]
            else:
                e.stmatrix(sums, c, block, 0)

    return kernel


def check(build, device, emitter, a, b, expected, **options):
    out = poisoned((M, N), emitter.accum_dtype, device)
    kernel = build(driven(emitter, a.shape, b.shape, **options))
    kernel(guarded(a.contiguous(), device), guarded(b.contiguous(), device), out)
    assert_exact(out, expected)
    return kernel


@pytest.mark.parametrize(
    ("dtype", "sums", "turn_a", "turn_b", "down"),
    [
        ("float16", "float32", False, True, 2),
        ("float16", "float16", True, False, 1),
        ("bfloat16", "float32", False, False, 4),
        ("int8", "int32", False, False, 2),
        ("float8_e4m3fn", "float32", False, True, 2),
        ("float32", "float32", True, True, 2),
        ("float64", "float64", False, True, 2),
    ],
)
def test_a_product(build, device, dtype, sums, turn_a, turn_b, down):
    shape = down, 4 // down, M // down, N * down // 4
    emitter = TensorCoreIntrinEmitter(dtype, dtype, sums, turn_a, turn_b, *shape, K, is_m_first=dtype == "int8")
    a, b = whole((M, K), dtype), whole((K, N), dtype, seed=1)
    operands = a.T if turn_a else a, b.T if turn_b else b
    is_first = sums == "float32" and dtype == "float16"
    kernel = check(build, device, emitter, *operands, a.double() @ b.double(), through_tiles=is_first)
    if is_first and "ldmatrix" in kernel.target.features:
        assert all(word in kernel.get_ptx() for word in ("ldmatrix", "mma.sync"))


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_weights_that_were_permuted_beforehand(build, device, kind):
    arguments = "float16", "float16", "float32", False, True, 2, 2, 32, 16, K
    a, b = whole((M, K), "float16"), whole((N, K), "float16", seed=1)
    # The axes: tile of rows, half of its rows, row; tile of K, half of that, lane of the row, element of a word.
    order = {1: (0, 3, 1, 2, 4, 5, 6), 2: (0, 3, 1, 4, 2, 5, 6), 3: (0, 3, 2, 5, 1, 4, 6)}[kind]
    tiles = b.view(N // 16, 2, 8, K // 16, 2, 4, 2).permute(order).reshape(N // 16, K // 16, 16, 16)
    emitter = TensorCoreIntrinEmitterWithLadderTransform(*arguments, transform_kind_b=kind)
    check(build, device, emitter, a, tiles, a.double() @ b.double().T)


def test_pairs_of_int4(build, device):
    emitter = INT4TensorCoreIntrinEmitter("int8", "int8", "int32", False, True, 2, 2, 32, 16, K)
    a, b = whole((M, 2 * K), "int8", 7), whole((N, 2 * K), "int8", 7, seed=1)
    packed = (each[:, ::2] & 15 | each[:, 1::2] << 4 for each in (a, b))
    check(build, device, emitter, *packed, a.double() @ b.double().T)


def test_an_array_that_is_too_small_is_refused():
    emitter = T.TensorCoreIntrinEmitter(warp_row_tiles=32, warp_col_tiles=16)
    with pytest.raises(ProgramError, match=r"needs 16 elements, but is left \(8,\)"):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                left = T.alloc_local(8, "float16")
                emitter.ldmatrix_a(left, T.alloc_shared((64, 16), "float16"), 0)


@pytest.mark.parametrize("form", ["slice", "tiles"])
def test_integer_products_join_a_float_sum_and_are_stored_to_four_dimensions(build, device, form):
    e = TensorCoreIntrinEmitter("int8", "int8", "float32", False, True, 1, 4, M, 8, 32)
    shape = (2, 2, M, N) if form == "slice" else (M // 16, N // 16, 16, 16)

    @T.prim_func
    def kernel(a: T.Tensor((M, 32), "int8"), b: T.Tensor((N, 32), "int8"), c: T.Tensor(shape)):
        with T.Kernel(1, threads=128):
            left = T.alloc_local(e.warp_rows * e.local_size_a, "int8")
            right = T.alloc_local(e.warp_cols * e.local_size_b, "int8")
            sums = T.alloc_local(e.warp_rows * e.warp_cols * e.local_size_out, "float32")
            T.fill(sums, 0.75)
            e.ldmatrix_a(left, a, 0)
            e.ldmatrix_b(right, b, 0)
            e.mma(left, right, sums)
            e.stmatrix(sums, c[1:2, 0:1, :, :] if form == "slice" else c)

    a, b, c = whole((M, 32), "int8"), whole((N, 32), "int8", seed=1), poisoned(shape, "float32", device)
    build(kernel)(guarded(a, device), guarded(b, device), c)
    assert_exact(c[1, 0] if form == "slice" else c.transpose(1, 2).reshape(M, N), a.double() @ b.double().T + 0.75)


@pytest.mark.needs("ldmatrix", "extern")
def test_a_layout_that_must_be_kept_cannot_split_the_rows_of_ldmatrix(build):
    e = TensorCoreIntrinEmitter("float16", "float16", "float32", False, True, 1, 1, 16, 16, 16)

    @T.prim_func
    def kernel(a: T.Tensor((16, 16), "float16"), out: T.Tensor(32, "float16")):
        with T.Kernel(1, threads=32, prelude="__device__ void look(const half*) {}"):
            tile, held = T.alloc_shared((16, 16), "float16"), T.alloc_local(e.local_size_a, "float16")
            T.annotate_layout({tile: T.Layout((16, 16), lambda i, j: (j, i))})
            T.copy(a, tile)
            T.call_extern("handle", "look", T.access_ptr(tile, "r"))
            e.ldmatrix_a(held, tile, 0)
            out[T.get_thread_binding()] = held[0]

    with pytest.raises(ProgramError, match="Layout of tile keeps apart"):
        build(kernel)
