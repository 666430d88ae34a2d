"""Reshapes, views of another width, 4-bit elements, and layouts that the program gives."""

import pytest
import torch

import tilecore
import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole

ALLOCATE = {"shared": T.alloc_shared, "fragment": T.alloc_fragment}


@pytest.mark.parametrize("scope", ALLOCATE)
@pytest.mark.parametrize("shape", [pytest.param((48, 32), marks=pytest.mark.smoke), (1536,), (3, 2, 256), (96, 16)])
def test_a_reshape_is_an_alias_in_row_major_order(build, device, scope, shape):
    @T.prim_func
    def kernel(x: T.Tensor((16, 96), "int32"), extra: T.Tensor(shape, "int32"), out: T.Tensor((16, 96), "int32")):
        with T.Kernel(1, threads=128):
            tile = ALLOCATE[scope]((16, 96), "int32")
            other = T.reshape(tile, shape)
            T.copy(x, tile)
            for place in T.Parallel(*shape):
                other[place] += extra[place]
            T.copy(tile, out)

    x, extra, out = whole((16, 96), "int32", 999), whole(shape, "int32", 999, 1), poisoned((16, 96), "int32", device)
    build(kernel)(guarded(x, device), guarded(extra, device), out)
    assert_exact(out, x + extra.view(16, 96))


@pytest.mark.parametrize("shape", [(128, 24), (32, 96), (96, 32)])
def test_a_reshaped_accumulator(build, device, shape):
    @T.prim_func
    def kernel(a: T.Tensor((64, 16), "float16"), b: T.Tensor((16, 48), "float16"), out: T.Tensor(shape[:1])):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 48), "float16")
            acc, peaks = T.alloc_fragment((64, 48), "float32"), T.alloc_fragment(shape[:1], "float32")
            T.copy(a, left)
            T.copy(b, right)
            T.gemm(left, right, acc, clear_accum=True)
            T.reduce_absmax(T.reshape(acc, shape), peaks, dim=1)
            T.copy(peaks, out)

    a, b, out = whole((64, 16), "float16"), whole((16, 48), "float16", seed=1), poisoned(shape[0], "float32", device)
    build(kernel)(guarded(a, device), guarded(b, device), out)
    assert_exact(out, (a.double() @ b.double()).view(shape).abs().amax(1))


@pytest.mark.parametrize("scope", ALLOCATE)
@pytest.mark.parametrize(("dtype", "columns"), [("uint8", 128), ("int32", 32), ("int64", 16)])
def test_another_width_of_a_pipelined_tile(build, device, scope, dtype, columns):
    @T.prim_func
    def kernel(x: T.Tensor((3, 32, 64), "int16"), out: T.Tensor((3, 32, columns), dtype)):
        with T.Kernel(1, threads=128):
            tile = ALLOCATE[scope]((32, 64), "int16")
            bits = T.view(tile, (32, columns), dtype)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(x[step, :, :], tile)
                for i, j in T.Parallel(32, columns):
                    out[step, i, j] = bits[31 - i, j]

    x, out = whole((3, 32, 64), "int16", 30_000), poisoned((3, 32, columns), dtype, device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.view(out.dtype).flip(1))


def test_a_period_that_does_not_divide_the_threads(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((3,), "float64"), out: T.Tensor((64,), "float64")):
        with T.Kernel(1, threads=64):
            short, long = T.alloc_fragment((3,), "float64"), T.alloc_fragment((64,), "float64")
            T.copy(x, short)
            for i in T.Parallel(64):
                long[i] = short[i % 3]
            T.copy(long, out)

    x, out = torch.tensor([5.0, 7, 11]).double(), poisoned(64, "float64", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.repeat(22)[:64])


def test_a_view_of_a_tensor(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((8, 12)), out: T.Tensor((4, 48), "int16")):
        with T.Kernel(1, threads=64):
            T.copy(T.view(x, (4, 48), "int16"), out)

    x, out = whole((8, 12), "float32", 10_000), poisoned((4, 48), "int16", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.view(torch.int16).view(4, 48))


@pytest.mark.parametrize("dtype", ["int4", "uint4", pytest.param("float4_e2m1fn", marks=pytest.mark.smoke)])
def test_neighbouring_nibbles_stored_by_different_threads(build, device, dtype):
    @T.prim_func
    def kernel(x: T.Tensor((30, 16)), out: T.Tensor((16, 15), "uint8")):
        with T.Kernel(1, threads=128):
            values, tile = T.alloc_fragment((30, 16), "float32"), T.alloc_shared((16, 30), dtype)
            T.copy(x, values)
            for i, j in T.Parallel(30, 16):
                tile[j, i] = T.cast(values[i, j], dtype)
            T.copy(T.view(tile, (16, 15), "uint8"), out)

    halves = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    values = {"int4": [*range(8), *range(-8, 0)], "uint4": range(16)}.get(dtype, [*halves, *(-1.0 * x for x in halves)])
    codes, out = whole((16, 30), "uint8", 15), poisoned((16, 15), "uint8", device)
    build(kernel)(guarded(torch.tensor(values).float()[codes.T.long()], device), out)
    assert_exact(out, codes[:, ::2] | codes[:, 1::2] << 4)


@pytest.mark.parametrize(
    "layout",
    [
        lambda tile: T.Layout((24, 32), lambda i, j: [j, i]),
        lambda tile: T.Layout((24, 32), lambda i, j: [i * 33 + j]),
        lambda tile: T.Layout((24, 32), lambda i, j: [i, j ^ i]),
        tilecore.layout.make_swizzled_layout,
        tilecore.layout.make_linear_layout,
        tilecore.layout.make_half_bank_swizzled_layout,
    ],
    ids=["transposed", "padded", "xor", "swizzled", "linear", "half_bank"],
)
def test_a_shared_layout_changes_no_value(build, device, layout):
    @T.prim_func
    def kernel(x: T.Tensor((24, 32)), out: T.Tensor((32, 24))):
        with T.Kernel(1, threads=96):
            tile = T.alloc_shared((24, 32), "float32")
            T.annotate_layout({tile: layout(tile)})
            T.copy(x, tile)
            for i, j in T.Parallel(32, 24):
                out[i, j] = tile[j, i]

    x, out = whole((24, 32), "float32", 999), poisoned((32, 24), "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.T)


@pytest.mark.parametrize(
    "holder", [lambda i, j: i * 4 + j // 4, lambda i, j: j % 8 * 8 + i % 8, lambda i, j: (i * 7 + j * 3) % 64]
)
@pytest.mark.parametrize("on_a_view", [False, True])
def test_a_fragment_layout_changes_no_value(build, device, holder, on_a_view):
    @T.prim_func
    def kernel(x: T.Tensor((16, 16)), out: T.Tensor((16,))):
        with T.Kernel(1, threads=64):
            values = T.alloc_fragment((256,) if on_a_view else (16, 16), "float32")
            square, sums = T.reshape(values, (16, 16)) if on_a_view else values, T.alloc_fragment((16,), "float32")
            T.annotate_layout({square: T.Fragment((16, 16), forward_thread_fn=holder)})
            T.copy(x, square)
            T.reduce_sum(square, sums, dim=0)
            T.copy(sums, out)

    x, out = whole((16, 16), "float32", 999), poisoned(16, "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.sum(0))


def test_a_layout_on_a_tensor_moves_its_elements(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((16, 24)), out: T.Tensor((16, 24))):
        with T.Kernel(1, threads=64):
            T.annotate_layout({out: T.Layout((16, 24), lambda i, j: [j // 8, i, j % 8])})
            T.copy(x, out)

    x, out = whole((16, 24), "float32", 999), poisoned((16, 24), "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.view(16, 3, 8).transpose(0, 1).reshape(16, 24))


@pytest.mark.parametrize(
    ("position", "width"),
    [
        (lambda i, h, j: [h, i, j], 16),
        (lambda i, h, j: [j // 2, i, h, j % 2], 8),
        (lambda i, h, j: [i, h, 15 - j], 4),
        (lambda i, h, j: [i, h, (j + 1) % 16], 4),
        (lambda i, h, j: [i, j, h], 4),
    ],
    ids=["rows", "pairs", "reversed", "rotated", "columns"],
)
@pytest.mark.parametrize("adds", [False, True])
def test_a_layout_on_a_tensor_keeps_the_vectors_that_it_can(build, device, target, position, width, adds):
    @T.prim_func
    def kernel(x: T.Tensor((16, 3, 16)), out: T.Tensor((14, 3, 16))):
        with T.Kernel(3, threads=32) as h:
            T.annotate_layout({out: T.Layout((14, 3, 16), position)})
            for i, j in T.Parallel(16, 16):
                if adds:
                    T.atomic_add(out[i, h, j], x[i, h, j])
                else:
                    out[i, h, j] = x[i, h, j]

    x, out, compiled = whole((16, 3, 16), "float32", 999), poisoned((14, 3, 16), "float32", device), build(kernel)
    compiled(guarded(x, device), out.fill_(1) if adds else out)
    places = position(*torch.meshgrid(*map(torch.arange, out.shape), indexing="ij"))
    expected = torch.empty([int(each.max()) + 1 for each in places]).index_put_(places, x[:14] + adds)
    assert_exact(out, expected.view(out.shape))
    if "float32" in target.vector_atomics:
        assert f"out is written {width} bytes at a time" in compiled.explain()


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("held", "seen"),
    [
        ("int8", "int32"),
        ("int32", "int8"),
        ("float16", "int64"),
        ("int32", "bfloat16"),
        ("int4", "int32"),
        ("int32", "int4"),
    ],
)
def test_a_local_array_seen_with_another_width(build, device, held, seen):
    """Each thread fills 16 bytes, exchanges two elements through the view, and stores both forms."""
    own, other = (128 // T.dtype(each).bits for each in (held, seen))

    @T.prim_func
    def main(x: T.Tensor((32, own), held), at: T.int32, a: T.Tensor((32, own), held), b: T.Tensor((32, other), seen)):
        with T.Kernel(1, threads=32):
            thread, array = T.get_thread_binding(), T.alloc_local((2, own // 2), held)
            for i in T.vectorized(own):
                array[i // (own // 2), i % (own // 2)] = x[thread, i]
            view = T.view(array, (other,), seen)
            view[0], view[at] = view[at], view[0]
            for i in T.serial(own):
                a[thread, i] = array[i // (own // 2), i % (own // 2)]
            for i in T.vectorized(other):
                b[thread, i] = view[i]

    # No float among these bytes is a NaN or subnormal.
    x = torch.randint(0x11, 0x3C, (32, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    x[:, ::2] += 0xC0
    nibbles = torch.stack([x & 15, x >> 4], 2).view(32, other, -1)
    nibbles = nibbles[:, [other - 1, *range(1, other - 1), 0]].view(32, 16, 2)
    a, b = (poisoned((32, 16), "uint8", device) for _ in range(2))
    types = [T.dtype(each).as_torch() for each in (held, seen)]
    build(main)(guarded(x, device).view(types[0]), other - 1, a.view(types[0]), b.view(types[1]))
    for found in a, b:
        assert_exact(found, nibbles[..., 0] | nibbles[..., 1] << 4)


@pytest.mark.parametrize("way", ["elements", "copy"])
def test_a_tensor_must_be_aligned_for_its_wider_view(build, device, target, way):
    @T.prim_func
    def kernel(x: T.Tensor(256, "uint8"), out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=32):
            words = T.view(x, (64,), "int32")
            if way == "copy":
                T.copy(words, out)
            else:
                for i in T.Parallel(64):
                    out[i] = words[i]

    x, compiled = guarded(whole((260,), "uint8", 255), device), build(kernel)
    for start in 0, 4, 2:
        part, out = x[start : start + 256], poisoned(64, "int32", device)
        if start % 4 and target.warp_size > 1:
            with pytest.raises(tilecore.errors.ArgumentError, match="x must be aligned to 4 bytes"):
                compiled(part, out)
        else:
            compiled(part, out)
            assert_exact(out, part.clone().view(torch.int32))


def test_a_layout_on_a_view_of_wider_elements(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((2, 16, 16)), out: T.Tensor((16, 16))):
        with T.Kernel(1, threads=64):
            first, second = (T.view(T.alloc_shared((16, 32), "float16"), dtype="float32") for _ in range(2))
            T.annotate_layout({tile: T.Layout((16, 16), lambda i, j: [i, j ^ i]) for tile in (first, second)})
            T.copy(x[0, :, :], first)
            T.copy(x[1, :, :], second)
            for i, j in T.Parallel(16, 16):
                out[i, j] = first[j, i] + second[j, i]

    x = torch.arange(512.0).view(2, 16, 16)
    build(kernel)(guarded(x, device), out := poisoned((16, 16), "float32", device))
    assert_exact(out, x.sum(0).T)
