"""Stream-K of every kind, on products far too short for it to pay."""

import itertools
import random

import pytest
import torch

import tilecore
import tilecore.language as T
from tilecore.lowering.planner import stream_k
from tilecore_conformance.harness import assert_exact, guarded, whole
from tilecore_conformance.kernels import check_layer, check_matmul, layer, matmul


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setattr(stream_k, "_LEAST_IDLE_CYCLES", 1)
    monkeypatch.setattr(stream_k, "_HARMLESS_IDLE_SHARE", 0)
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)  # its key does not know of that change


def random_layer(seed):
    pick = random.Random(seed).choice
    end = pick(["plain", "early shift", "late shift", "add"])
    tile, threads = pick([((128, 128, 64), 256), ((64, 256, 64), 256), ((192, 64, 64), 384), ((64, 192, 64), 128)])
    down, across, blocks = pick([(1, 3, 2), (1, 5, 3), (7, 1, 3), (5, 2, 3), (2, 7, 6), (2, 5, 4), (1, 5, 4)])
    sizes = down * tile[0] - pick([0, 5]), across * tile[1] - pick([0, 8]), pick([1, 2, 3, 7]) * tile[2] - pick([0, 8])
    options = {
        "start": pick(["clear", "first", "load", "in place"]),
        "end": end,
        "out_dtype": pick(["float16", "float32"]),
    }
    return (*sizes, tile), {**options, "threads": threads, "stages": 4}, blocks


@pytest.mark.parametrize("seed", range(16))
def test_stream_k_gives_the_right_values(seed, monkeypatch):
    monkeypatch.setenv("TILECORE_EMULATOR_SEED", str(seed % 2))  # under which a ticket is not the block's index
    sizes, options, blocks = random_layer(seed)
    config = {"tilecore.persistent_blocks": blocks, "tilecore.disable": ["multicast"] * (blocks % 2)}
    kernel = tilecore.compile(layer(*sizes, **options), target="sm_90", pass_configs=config)
    check_layer(kernel, kernel.device, *sizes, **options)
    assert "with stream-K" in kernel.explain() and "one at a time" not in kernel.explain()


@pytest.mark.parametrize(("blocks", "columns"), [(4, 64), (6, 128)])
def test_each_call_decides_whether_to_share_tiles(blocks, columns, monkeypatch):
    """From no tiles to three waves of them. It pays here where two workers would be idle, and not where one would."""
    monkeypatch.setattr(stream_k, "_LEAST_IDLE_CYCLES", 320)
    monkeypatch.setenv("TILECORE_EMULATOR_SEED", "1")
    program = matmul(T.dynamic("M"), columns, 320, tile=(64, 64, 64), threads=128, stages=8)
    kernel = tilecore.compile(program, target="sm_90", pass_configs={"tilecore.persistent_blocks": blocks})
    for rows in range(1, 64 * 10, 63):
        check_matmul(kernel, kernel.device, rows, columns, 320)
    assert "with stream-K" in kernel.explain() and ("in clusters of 2" in kernel.explain()) == (columns == 128)


@pytest.mark.parametrize(("gathers", "blocks"), [(False, 3), (False, 6), (True, 3)])
def test_the_producer_learns_its_ticket_whichever_tiles_are_skipped(gathers, blocks, monkeypatch):
    """With one full wave it needs the ticket at once, and with more only after its first tile."""
    rows = T.dynamic("rows")

    @T.prim_func
    def linear(
        x: T.Tensor((rows, 192), "float16"),
        w: T.Tensor((128, 192), "float16"),
        table: T.Tensor((rows,), "int32"),
        out: T.Tensor((rows, 128), "float32"),
    ):
        with T.Kernel(2, T.ceildiv(rows, 64), threads=128) as (col, row):
            xs, ws = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            if table[row * 64] >= 0:
                T.clear(acc)
                for step in T.Pipelined(3, num_stages=8):
                    for i, k in T.Parallel(64, 64):
                        xs[i, k] = x[table[row * 64 + i] if gathers else row * 64 + i, step * 64 + k]
                    T.copy(w[col * 64, step * 64], ws)
                    T.gemm(xs, ws, acc, transpose_B=True)
                T.copy(acc, out[row * 64, col * 64])

    config = {"tilecore.persistent_blocks": blocks, "tilecore.disable": ["multicast"] * (blocks % 2)}
    kernel = tilecore.compile(linear, target="sm_90", pass_configs=config)
    for seed, (tiles, kept) in enumerate(itertools.product([2, 4, 7, 11], [0, 0.5, 1])):
        monkeypatch.setenv("TILECORE_EMULATOR_SEED", str(seed))
        x, w = whole((tiles * 64, 192), "float16", 2), whole((128, 192), "float16", 2, seed=1)
        is_kept = (torch.rand(tiles, generator=torch.manual_seed(seed)) < kept).repeat_interleave(64)
        table, out = torch.where(is_kept, torch.randperm(len(x)), -1).int(), torch.full((len(x), 128), -1e9)
        kernel(*(guarded(each, kernel.device) for each in (x, w, table)), out := guarded(out, kernel.device))
        assert_exact(out, torch.where(is_kept[:, None], (x[table] if gathers else x).double() @ w.double().T, -1e9))
    report = kernel.explain()
    assert "with stream-K" in report and ("gathers xs" in report, "clusters of 2" in report) == (gathers, blocks == 6)


def test_the_flags_make_no_warpgroup_wait_for_another():
    program = matmul(384, 256, 512, tile=(128, 256, 64), threads=256)
    kernel = tilecore.compile(program, target="sm_90", pass_configs={"tilecore.persistent_blocks": 2})
    check_matmul(kernel, kernel.device, 384, 256, 512)
    assert "with stream-K" in kernel.explain() and " barrier_sync(" not in kernel.get_kernel_source()
