"""Scalars, dynamic sizes, strides and raw addresses."""

from itertools import pairwise

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, assert_untouched, guarded, poisoned, whole


def numbers(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)


@pytest.mark.smoke
def test_one_binary_serves_all_sizes(build, device):
    m, n = T.dynamic("m, n")
    k = T.symbolic("k", "int64")

    @T.prim_func
    def kernel(x: T.Tensor[(m, n), T.float32], bias: T.Buffer((k,)), out: T.Tensor((m * 2, n + 1))):
        T.assume(n > 0)
        with T.Kernel(T.ceildiv(out.shape[0], 4), threads=32) as block:
            for step in range(T.ceildiv(n + 1, 16)):
                for i, j in T.Parallel(4, 16):
                    row, column = block * 4 + i, step * 16 + j
                    out[row, column] = x[row // 2, column] + bias[-1] + k + x.strides[0]

    compiled = build(kernel, out_idx=-1)
    for rows, columns, count in (1, 1, 1), (5, 33, 3), (8, 16, 2):
        x = numbers(rows, columns)
        out = compiled(guarded(x, device), guarded(numbers(count), device))
        assert_exact(out, torch.nn.functional.pad(x, (0, 1)).repeat_interleave(2, 0) + 2 * count + columns)


def test_sizes_solved_from_linear_forms(build, device):
    segments, pairs = T.dynamic("segments, pairs")

    @T.prim_func
    def kernel(offsets: T.Tensor([segments + 1], torch.int32), x: T.Tensor([2 * pairs]), out: T.Tensor([segments, 2])):
        with T.Kernel(segments, threads=32) as segment:
            out[segment, 0] = x[offsets[segment + 1] - 1] - x[offsets[segment]]
            out[segment, 1] = pairs

    compiled = build(kernel, out_idx=-1)
    for offsets in [0, 3, 4, 10], [0, 6], [0]:
        out = compiled(guarded(torch.tensor(offsets).int(), device), guarded(numbers(offsets[-1]), device))
        assert_exact(out, torch.tensor([[b - a - 1, offsets[-1] // 2] for a, b in pairwise(offsets)]).view(-1, 2))


def test_scalar_parameters(build, device):
    @T.prim_func
    def kernel(
        out: T.Tensor(8, "float64"),
        count: T.int32,
        large: T.int64,
        gain: T.float32,
        rough: T.float16,
        flag: T.bool,
        byte: T.uint8,
        fine: T.float64,
    ):
        scaled = gain * 2
        with T.Kernel(count, threads=1) as block:
            for at, value in enumerate([count, large, scaled, rough, flag, byte, fine]):
                if block == at:
                    out[at] = value

    out = poisoned(8, "float64", device)
    build(kernel)(out, 7, 2**40 + 1, 0.25, 2049.0, True, 255, 0.1)
    assert_exact(out[:7], [7, 2**40 + 1, 0.5, 2048, 1, 255, 0.1])
    assert_untouched(out[7:])


def test_strided_tensors(build, device):
    pitch = T.dynamic("pitch")

    @T.prim_func
    def kernel(x: T.StridedTensor((6, 8), (1, 6)), out: T.StridedTensor((6, 8), (pitch, 2), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((6, 8), "float32")
            T.copy(x, tile)
            T.copy(tile, out)

    compiled, x = build(kernel), guarded(numbers(8, 6), device).T
    for width in 16, 23:
        storage = poisoned((6, width), "float32", device)
        compiled(x, storage[:, 0:16:2])
        assert_exact(storage[:, 0:16:2], x)
        assert_untouched(storage[:, 1::2])


def test_raw_addresses(build, device):
    @T.prim_func
    def kernel(table: T.Tensor(3, T.ptr), lengths: T.Tensor(3, "int32"), address: T.ptr, rows: T.int32):
        out = T.make_tensor(address, (rows, 8), "float32", strides=(1, rows))
        with T.Kernel(rows, threads=32) as row:
            source = T.make_tensor(table[row], (lengths[row],))
            for i in T.Parallel(8):
                out[row, i] = source[i]

    lengths = [8, 3, 5]
    sources, out = (
        [guarded(numbers(length) * length, device) for length in lengths],
        poisoned((8, 3), "float32", device),
    )
    table = torch.tensor([source.data_ptr() for source in sources], device=device)
    build(kernel)(table, torch.tensor(lengths, dtype=torch.int32, device=device), out, 3)
    assert_exact(out, torch.nn.utils.rnn.pad_sequence(sources))


def test_a_size_that_only_the_grid_and_a_raw_tensor_have(build, device):
    @T.prim_func
    def kernel(address: T.ptr, rows: T.int32):
        with T.Kernel(rows, threads=8) as row:
            T.fill(T.make_tensor(address, (rows, 8))[row, :], row)

    out = poisoned((3, 8), "float32", device)
    build(kernel)(out, 3)
    assert_exact(out, torch.arange(3)[:, None].expand(3, 8))


def test_run_time_slices_are_honoured(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(40), span: T.Tensor(2, "int32"), out: T.Tensor((5, 40))):
        with T.Kernel(1, threads=32):
            start, stop = span[0], span[1]
            tile, values, own = (
                T.alloc_shared(16, "float32"),
                T.alloc_fragment(16, "float32"),
                T.alloc_local(4, "float"),
            )
            T.copy(x[start:stop], tile)
            T.copy(tile, out[0, :16])
            T.copy(x[span[0] : span[0] + 16], values)
            T.copy(values, out[1, start:stop])
            T.copy(x[start:stop], out[2, start + 1 : stop + 1])
            T.fill(out[3, start:stop], 2)
            if T.get_thread_binding() == 3:
                T.copy(x[start], own)
                T.copy(own[0:3], own[1:4])
                T.copy(own, out[4, 0])

    compiled, x = build(kernel), numbers(40)
    for start, stop in (3, 12), (7, 7), (20, 36):
        out, expected = guarded(torch.full((5, 40), -1.0), device), torch.full((5, 40), -1.0)
        compiled(guarded(x, device), torch.tensor([start, stop], dtype=torch.int32, device=device), out)
        expected[0, :16] = 0
        expected[0, : stop - start] = expected[1, start:stop] = expected[2, start + 1 : stop + 1] = x[start:stop]
        expected[3, start:stop] = 2
        expected[4, :4] = x[[start, start, start + 1, start + 2]]
        assert_exact(out, expected)


def test_transpose_and_patches(build, device):
    side, channels, window, stride, dilation, pad = 7, 3, 3, 2, 2, 2

    @T.prim_func
    def kernel(image: T.Tensor((2, side, side + 2, channels)), out: T.Tensor((2, 32, 48))):
        with T.Kernel(3, 2, threads=64) as (row, column):
            patches, turned = T.alloc_shared((16, 16), "float32"), T.alloc_shared((16, 16), "float32")
            T.im2col(image, patches, row, column, window, stride, dilation, pad)
            T.transpose(patches, turned)
            T.copy(turned, out[0, column * 16, row * 16])
            T.c2d_im2col(image, patches, row, column, window, stride, dilation, pad)
            T.transpose(patches, patches)
            T.copy(patches, out[1, column * 16, row * 16])

    image, out = numbers(2, side, side + 2, channels), poisoned((2, 32, 48), "float32", device)
    build(kernel)(guarded(image, device), out)
    unfolded = torch.nn.functional.unfold(image.permute(0, 3, 1, 2), window, dilation, pad, stride)
    matrix = unfolded.view(2, channels, window * window, 20).permute(2, 1, 0, 3).reshape(27, 40)
    assert_exact(out, torch.nn.functional.pad(matrix, (0, 8, 0, 5)).expand(2, 32, 48))


@pytest.mark.parametrize("way", ["registers", "shared"])
def test_a_raw_address_may_or_may_not_be_aligned(build, device, target, way):
    @T.prim_func
    def kernel(table: T.Tensor((3, 2), T.ptr)):
        with T.Kernel(3, threads=32) as row:
            source, result = (T.make_tensor(table[row, side], 500, "float16") for side in range(2))
            tile = (T.alloc_shared if way == "shared" else T.alloc_fragment)(512, "float16")
            T.copy(source[0], tile)
            for i in T.Parallel(512):
                result[i] = tile[i] + 1

    x, out = guarded(whole((3, 512), "float16", 100), device), poisoned((3, 512), "float16", device)
    starts = [(0, 0), (1, 4), (2, 3)]
    table = [[x[row, a:].data_ptr(), out[row, b:].data_ptr()] for row, (a, b) in enumerate(starts)]
    compiled = build(kernel)
    compiled(torch.tensor(table, device=device))
    for row, (a, b) in enumerate(starts):
        assert_exact(out[row, b : b + 500], x[row, a : a + 500] + 1)
        assert_untouched(out[row, b + 500 :])
    assert way == "registers" or ("by cp_async" in compiled.explain()) == ("cp.async" in target.features)


@pytest.mark.parametrize("grid", ["floor", "one more", "ceiling"])
@pytest.mark.parametrize("length", [128, 150])
def test_a_dynamic_grid_keeps_the_guards_that_it_needs(build, device, target, grid, length):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(x: T.Tensor(n, "int32"), out: T.Tensor(n, "int32")):
        with T.Kernel(T.ceildiv(n, 64) if grid == "ceiling" else n // 64 + (grid == "one more"), threads=64) as block:
            at = block * 64 + T.get_thread_binding()
            out[at] = x[at] + x[at + 1]

    x, out, done = whole((length,), "int32", 100), poisoned(length, "int32", device), 128 if grid == "floor" else length
    compiled = build(kernel)
    compiled(guarded(x, device), out)
    assert_exact(out[:done], (x + torch.cat([x[1:], torch.zeros(1)]))[:done])
    assert_untouched(out[done:])
    assert target.backend != "cuda" or ("if (" in compiled.get_kernel_source()) == (grid != "floor")


def test_each_thread_updates_a_tensor_of_its_own(build, device):
    @T.prim_func
    def kernel(addresses: T.Tensor(64, "int64"), x: T.Tensor(32)):
        with T.Kernel(1, threads=64):
            terms, total = T.alloc_fragment(32, "float32"), T.alloc_fragment(1, "float32")
            T.copy(x, terms)
            T.reduce_sum(terms, total, dim=0)
            own = T.make_tensor(addresses[T.get_thread_binding()], (1,), "float32")
            own[0] += total[0]

    cells = guarded(numbers(64), device)
    build(kernel)(guarded(cells.data_ptr() + 4 * torch.arange(64), device), guarded(numbers(32), device))
    assert_exact(cells, numbers(64) + numbers(32).sum())
