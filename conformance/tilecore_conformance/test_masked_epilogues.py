"""A product's epilogue under a mask. Its loads may go ahead of the mask, and only the masked-in rows are written."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, assert_untouched, guarded, poisoned, whole

ROWS, TILE, DEPTH, LIVE = 100, 64, 32, 77
Result = T.Tensor((ROWS, TILE), "float32")
Rows = T.Tensor(ROWS, "int32")


def ending_in(epilogue):
    @T.prim_func
    def product(
        x: T.Tensor((ROWS, DEPTH), "float16"),
        w: T.Tensor((TILE, DEPTH), "float16"),
        extra: Result,
        places: Rows,
        live: T.int32,
        out: Result,
    ):
        with T.Kernel(2, threads=128) as block:
            xs, ws = (T.alloc_shared((TILE, DEPTH // 2), "float16") for _ in range(2))
            acc = T.alloc_fragment((TILE, TILE), "float32")
            T.clear(acc)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(x[block * TILE, step * 16], xs)
                T.copy(w[0, step * 16], ws)
                T.gemm(xs, ws, acc, transpose_B=True)
            epilogue(acc, block * TILE, extra, places, live, out)

    return product


@T.macro
def residual(acc, row, extra, places, live, out):
    for i, j in T.Parallel(TILE, TILE):
        if row + i < live:
            out[row + i, j] = acc[i, j] + extra[row + i, j]


@T.macro
def scattered(acc, row, extra, places, live, out):
    held = T.alloc_shared(TILE, "int32")
    T.copy(places[row], held)
    for i, j in T.Parallel(TILE, TILE):
        if row + i < live:
            out[held[i], j] = acc[i, j] + extra[held[i], j]


@T.macro
def added(acc, row, extra, places, live, out):
    for i, j in T.Parallel(TILE, TILE):
        place = places[row + i]
        if row + i < live:
            T.atomic_add(out[place, j], acc[i, j] + extra[place, j])


@T.macro
def updated(acc, row, extra, places, live, out):
    for i, j in T.Parallel(TILE, TILE):
        if row + i < live:
            out[row + i, j] += acc[i, j] + extra[row + i, j]


@T.macro
def from_a_short_tile(acc, row, extra, places, live, out):
    half = T.alloc_shared(TILE // 2, "float32")
    T.clear(half)
    for i, j in T.Parallel(TILE, TILE):
        if row + i < live:
            if j < TILE // 2:
                out[row + i, j] = acc[i, j] + extra[row + i, j] + half[j]


@T.macro
def kept_from_overflowing(acc, row, extra, places, live, out):
    for i, j in T.Parallel(TILE, TILE):
        if row + i < live:
            if j < TILE // 2:
                out[row + i, j] = acc[i, j] + extra[row + i, j * 50_000_001 % 1000]


@pytest.mark.parametrize("epilogue", [residual, scattered, added, updated, from_a_short_tile, kept_from_overflowing])
def test_only_the_rows_under_the_mask_are_written(build, device, epilogue):
    x, w = whole((ROWS, DEPTH), "float16"), whole((TILE, DEPTH), "float16", seed=1)
    extra, places = whole((ROWS, TILE), "float32", seed=2), torch.arange(ROWS, dtype=torch.int32)
    if epilogue in (scattered, added):
        places = torch.cat([places[:LIVE].flip(0), torch.full((ROWS - LIVE,), -(1 << 30), dtype=torch.int32)])
    is_half = epilogue in (from_a_short_tile, kept_from_overflowing)
    out, columns = poisoned((ROWS, TILE), "float32", device), TILE // 2 if is_half else TILE
    if start := epilogue in (added, updated):
        out[:LIVE] = 1
    kernel = build(ending_in(epilogue))
    kernel(*(guarded(each, device) for each in (x, w, extra, places)), LIVE, out)
    expected = (x.double() @ w.double().T)[places[:LIVE].long()] + extra[:LIVE] + start
    assert_exact(out[:LIVE, :columns], expected[:, :columns])
    assert_untouched(out[LIVE:])
    if kernel.target.warp_size > 1:
        lowered = str(kernel.get_ir("lower_tile_operations"))
        assert "extra_held" in lowered and ("out_held" in lowered) == (epilogue is updated)


def test_a_mask_keeps_its_own_second_part_within_a_tile(build, device):
    @T.prim_func
    def kernel(flags: T.Tensor(40, "int32"), scale: T.Tensor(40, "float32"), out: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            held, acc = T.alloc_shared(40, "int32"), T.alloc_fragment((64, 32), "float32")
            T.copy(flags, held)
            T.fill(acc, 2)
            for i, j in T.Parallel(64, 32):
                if i < 40 and held[i] > 0:
                    acc[i, j] *= scale[i]
            T.copy(acc, out)

    flags, scale, out = whole((40,), "int32"), whole((40,), "float32", seed=1), poisoned((64, 32), "float32", device)
    build(kernel)(guarded(flags, device), guarded(scale, device), out)
    assert_exact(out, 2 * torch.cat([torch.where(flags > 0, scale, 1), torch.ones(24)])[:, None].expand(64, 32))
