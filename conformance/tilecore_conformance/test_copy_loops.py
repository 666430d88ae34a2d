"""Parallel loops that only copy, which may run ahead as a T.copy does, and loops that only look as if they did."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole

ROWS, STEPS = 50, 4
TABLE = torch.tensor([7 * i % 53 - 1 for i in range(STEPS * 16)], dtype=torch.int32)  # -1, 50 and 51 are outside

# For each way of loading, the row of x that position i of the whole walk gets, or -1 for zeros.
WALK = torch.arange(STEPS * 16)
SOURCES = {
    "plain": WALK,
    "needless guard": WALK,
    "guard": torch.where(WALK < 37, WALK, -1),
    "gather": TABLE,
    "named gather": TABLE,
    "masked gather": torch.where(TABLE % 2 == 0, TABLE, -1),
    "branches": torch.where(TABLE > 20, TABLE, -1),
    "pages": TABLE[WALK // 4] // 8 * 4 + WALK % 4,
    "shared table": TABLE,
    "every other row": 2 * WALK,
}


@pytest.mark.parametrize("way", SOURCES)
def test_rows(build, device, target, way):
    rows = T.dynamic("rows")

    @T.prim_func
    def kernel(x: T.Tensor((rows, 2, 64), "int16"), table: T.Tensor(64, "int32"), out: T.Tensor((64, 64), "int16")):
        with T.Kernel(1, threads=64):
            tile, near = T.alloc_shared((16, 64), "int16"), T.alloc_shared(64, "int32")
            T.copy(table, near)
            for step in T.Pipelined(STEPS, num_stages=2):
                for i, k in T.Parallel(16, 64):
                    at = step * 16 + i
                    if way == "plain":
                        tile[i, k] = x[at, 1, k]
                    elif way in ("guard", "needless guard"):
                        tile[i, k] = T.if_then_else(at < (37 if way == "guard" else rows), x[at, 1, k], 0)
                    elif way in ("gather", "shared table"):
                        tile[i, k] = x[(table if way == "gather" else near)[at], 1, k]
                    elif way == "pages":
                        tile[i, k] = x[table[at // 4] // 8 * 4 + at % 4, 1, k]
                    elif way == "every other row":
                        tile[i, k] = x[2 * at, 1, k]
                    else:
                        row = table[at]
                        if way == "named gather":
                            tile[i, k] = x[row, 1, k]
                        elif way == "masked gather":
                            tile[i, k] = T.if_then_else(row % 2 == 0, x[row, 1, k], 0)
                        elif row > 20:
                            tile[i, k] = x[row, 1, k]
                        else:
                            tile[i, k] = 0
                for i, k in T.Parallel(16, 64):
                    out[step * 16 + i, k] = tile[15 - i, 63 - k]

    x, out = whole((ROWS, 2, 64), "int16", 1000), poisoned((64, 64), "int16", device)
    compiled = build(kernel)
    compiled(guarded(x, device), guarded(TABLE, device), out)
    source = SOURCES[way].long()
    expected = x[source.clamp(0, ROWS - 1), 1] * ((source >= 0) & (source < ROWS))[:, None]
    assert_exact(out, expected.view(STEPS, 16, 64).flip(1, 2).view(64, 64))
    if "cp.async" in target.features:
        by_tma = "tma" in target.features and way in ("plain", "needless guard")
        assert ("tile by TMA" if by_tma else "cp.async loads tile") in compiled.explain()


@pytest.mark.parametrize("way", ["negative zero", "ones", "mask of columns", "transposed", "index in the tile"])
def test_loops_that_are_no_copies(build, device, way):
    @T.prim_func
    def kernel(x: T.Tensor((16, 16), "float32"), out: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 16), "float32")
            T.fill(tile, 3)
            for i, k in T.Parallel(16, 16):
                if way == "transposed":
                    tile[i, k] = x[k, i]
                elif way == "index in the tile":
                    tile[i, k] = x[T.cast(tile[i, k], "int32"), k]
                else:
                    other = {"negative zero": -0.0, "ones": 1.0}.get(way, 0.0)
                    tile[i, k] = T.if_then_else((k if way == "mask of columns" else i) < 5, x[i, k], other)
            T.copy(tile, out)

    x, out, first = whole((16, 16), "float32", 100), poisoned((16, 16), "float32", device), torch.arange(16) < 5
    build(kernel)(guarded(x, device), out)
    expected = {
        "negative zero": x.where(first[:, None], -0.0),
        "ones": x.where(first[:, None], 1.0),
        "mask of columns": x.where(first, 0.0),
        "transposed": x.T.contiguous(),
        "index in the tile": x[3].repeat(16, 1),
    }[way]
    assert_exact(out.view(torch.int32), expected.view(torch.int32))


def test_a_product_that_is_loaded_and_stored_by_loops(build, device, target):
    @T.prim_func
    def kernel(
        x: T.Tensor((100, 96), "float16"), w: T.Tensor((64, 96), "float16"), out: T.Tensor((100, 64), "float16")
    ):
        with T.Kernel(2, threads=128) as block:
            xs, ws = (T.alloc_shared((64, 32), "float16") for _ in range(2))
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for step in T.Pipelined(3, num_stages=2):
                for i, k in T.Parallel(64, 32):
                    xs[i, k] = x[block * 64 + i, step * 32 + k]
                T.copy(w[0, step * 32], ws)
                T.gemm(xs, ws, acc, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                out[block * 64 + i, j] = acc[i, j]

    x, w, out = whole((100, 96), "float16"), whole((64, 96), "float16", seed=1), poisoned((100, 64), "float16", device)
    compiled = build(kernel)
    compiled(guarded(x, device), guarded(w, device), out)
    assert_exact(out, x.double() @ w.double().T)
    assert "wgmma" not in target.features or "each warp stores its own rows of acc" in compiled.explain()


@pytest.mark.parametrize(("channels", "side", "stride"), [(64, 32, 1), (64, 7, 2), (48, 9, 1), (4, 9, 2), (3, 9, 1)])
def test_the_patches_of_a_convolution_run_ahead(build, device, target, channels, side, stride):
    out_side, depth = (side - 1) // stride + 1, 9 * channels
    pixels = 2 * out_side

    @T.prim_func
    def kernel(
        image: T.Tensor((2, 1, side, channels), "float16"),
        w: T.Tensor((depth, 64), "float16"),
        out: T.Tensor((pixels, 64), "float32"),
    ):
        with T.Kernel(T.ceildiv(pixels, 64), threads=128) as block:
            patches, ws = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(depth, 32), num_stages=3):
                T.im2col(image, patches, block, step, 3, stride, 1, 1)
                T.copy(w[step * 32, 0], ws)
                T.gemm(patches, ws, acc)
            T.copy(acc, out[block * 64, 0])

    image, w = whole((2, 1, side, channels), "float16"), whole((depth, 64), "float16", seed=1)
    out, compiled = poisoned((pixels, 64), "float32", device), build(kernel)
    compiled(guarded(image, device), guarded(w, device), out)
    filters = w.double().view(3, 3, channels, 64).permute(3, 2, 0, 1)
    expected = torch.nn.functional.conv2d(image.double().permute(0, 3, 1, 2), filters, None, stride, 1)
    assert_exact(out, expected.permute(0, 2, 3, 1).reshape(pixels, 64))
    if "cp.async" in target.features:
        sign = "filling patches from image does not run ahead" if channels == 3 else "loads patches"
        assert sign in compiled.explain()


@pytest.mark.parametrize("start", [0, 8, 3, -8])
def test_a_column_that_is_divided(build, device, start):
    @T.prim_func
    def kernel(x: T.Tensor((16, 5, 32), "int16"), out: T.Tensor((3, 16, 64), "int16")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 64), "int16")
            for step in T.Pipelined(3, num_stages=2):
                for i, j in T.Parallel(16, 64):
                    column = start + step * 64 + j
                    tile[i, j] = T.if_then_else(j < 56, x[i, column // 24, column % 24], 0)
                T.copy(tile, out[step, :, :])

    x, out = whole((16, 5, 32), "int16", 1000), poisoned((3, 16, 64), "int16", device)
    build(kernel)(guarded(x, device), out)
    rows = torch.nn.functional.pad(x[:, :, :24].reshape(16, 120), (8, 100))[:, 8 + start : 200 + start]
    assert_exact(out, rows.view(16, 3, 64).transpose(0, 1) * (torch.arange(64) < 56))


def test_a_mask_also_keeps_an_index_within_its_table(build, device):
    @T.prim_func
    def kernel(
        x: T.Tensor((100, 4, 64), "float16"), picks: T.Tensor(100, "int32"), out: T.Tensor((128, 64), "float16")
    ):
        with T.Kernel(2, threads=128) as b:
            tile, table = T.alloc_shared((64, 64), "float16"), T.alloc_shared(100, "int32")
            T.copy(picks, table)
            for i, j in T.Parallel(64, 64):
                tile[i, j] = x[b * 64 + i, table[b * 64 + i], j] if b * 64 + i < 100 else 0
            T.copy(tile, out[b * 64, 0])

    x, picks, out = whole((100, 4, 64), "float16"), torch.arange(100) % 4, poisoned((128, 64), "float16", device)
    build(kernel)(guarded(x, device), guarded(picks.int(), device), out)
    assert_exact(out, torch.cat([x[torch.arange(100), picks], torch.zeros(28, 64)]))
