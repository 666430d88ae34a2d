"""Stream-K of every kind, on products far too short for it to pay."""

import random

import pytest

import tilecore
import tilecore.language as T
from tilecore.lowering.planner import stream_k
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
