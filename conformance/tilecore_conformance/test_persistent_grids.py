"""CTAs that take several tiles in turn, and the work that passes from one tile or CTA to the next."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole
from .kernels import check_layer, check_matmul, layer, matmul

pytestmark = pytest.mark.needs("wgmma")
WIDE, SQUARE = (128, 256, 64), (128, 128, 64)


def on_blocks(count, *disabled):
    return {"tilecore.persistent_blocks": count, "tilecore.disable": disabled}


def is_asynchronous(kernel):
    return "one at a time" not in kernel.explain()


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((380, 520, 64, WIDE), {}),  # fewer iterations than pieces
        ((256, 768, 576, WIDE), {"end": "late shift", "stages": 3}),
        ((384, 256, 256, WIDE), {"start": "load", "out_dtype": "float32"}),  # the registers hold half of the tile
        ((384, 256, 256, (128, 256, 128)), {"dtype": "int8", "out_dtype": "int32", "start": "first"}),
        ((300, 256, 128, SQUARE), {"out_dtype": "float8_e5m2", "threads": 128}),
        ((300, 256, 128, SQUARE), {"end": "twin"}),
    ],
)
def test_stores_trail_into_the_next_tile(build, device, sizes, options):
    kernel = build(layer(*sizes, **options), pass_configs=on_blocks(2))
    check_layer(kernel, device, *sizes, **options)
    assert "pieces trail" in kernel.explain() and is_asynchronous(kernel)


def test_stores_trail_with_dynamic_sizes_unless_that_is_turned_off(build, device):
    for disabled in [], ["trailing_stores"]:
        kernel = build(matmul(*T.dynamic("M N K"), tile=WIDE), pass_configs=on_blocks(2, *disabled))
        for sizes in (300, 264, 72), (130, 520, 320), (1, 8, 8):
            check_matmul(kernel, device, *sizes)
        assert ("pieces trail" in kernel.explain()) != bool(disabled)


@pytest.mark.parametrize(
    ("sizes", "blocks", "options"),
    [
        ((300, 250, 3400, WIDE), 2, {"start": "first", "end": "early shift"}),
        ((256, 1000, 2600, WIDE), 6, {"start": "load"}),  # in clusters
        ((128, 768, 6656, (128, 256, 128)), 2, {"dtype": "int8", "out_dtype": "int32", "end": "add"}),
    ],
)
def test_stream_k_shares_the_last_tiles(build, device, sizes, blocks, options):
    kernel = build(layer(*sizes, **options), pass_configs=on_blocks(blocks))
    check_layer(kernel, device, *sizes, **options)
    assert "with stream-K" in kernel.explain() and is_asynchronous(kernel)


def test_stream_k_changes_no_bit(build, device):
    M, N, K = 384, 256, 3328
    x, w = (guarded(torch.randn(rows, K).half(), device) for rows in (M, N))
    results = []
    for disabled in [], ["stream_k"]:
        kernel = build(
            matmul(M, N, K, tile=WIDE, staged=False, out_dtype="float32"), pass_configs=on_blocks(2, *disabled)
        )
        results.append(poisoned((M, N), "float32", device))
        kernel(x, w, results[-1])
        assert ("with stream-K" in kernel.explain()) != bool(disabled)
    assert_exact(*results)
    torch.testing.assert_close(results[0].double(), x.double() @ w.double().T, rtol=0, atol=1e-2)


def test_an_effect_before_the_loop_is_not_repeated(build, device):
    sizes = 384, 256, 3328, WIDE
    kernel = build(layer(*sizes, start="count"), pass_configs=on_blocks(2))
    check_layer(kernel, device, *sizes, start="count")
    assert "stream_k declined: what precedes the loop" in kernel.explain()


@pytest.mark.parametrize(
    ("options", "disabled", "has_clusters"),
    [
        ({"end": "add"}, [], True),
        ({"end": "late shift", "start": "load"}, [], True),
        ({"start": "in place"}, [], False),
        ({"start": "count"}, [], False),
        ({}, ["cluster_padding"], False),
    ],
)
def test_a_cta_pads_an_odd_row_of_clusters(build, device, options, disabled, has_clusters):
    sizes = 600, 300, 136, SQUARE
    kernel = build(layer(*sizes, **options), pass_configs=on_blocks(4, *disabled))
    check_layer(kernel, device, *sizes, **options)
    assert ("in clusters of 2" in kernel.explain()) == has_clusters


@pytest.mark.parametrize(
    ("sizes", "options", "disabled", "is_staggered"),
    [
        ((250, 504, 448, WIDE), {}, [], True),
        ((250, 504, 448, WIDE), {}, ["staggered_finish"], False),
        ((256, 256, 456, WIDE), {"start": "load", "end": "late shift", "stages": 3}, ["deepen"], True),  # in a cluster
        ((128, 256, 256, WIDE), {"start": "first", "end": "early shift", "stages": 3}, ["overlap"], True),
        ((128, 256, 192, WIDE), {}, [], False),  # no more iterations than the lead
        ((128, 128, 448, SQUARE), {"end": "twin"}, [], False),
    ],
)
def test_warpgroups_finish_a_single_wave_in_turn(build, device, sizes, options, disabled, is_staggered):
    kernel = build(layer(*sizes, **options), pass_configs=on_blocks(4, *disabled))
    check_layer(kernel, device, *sizes, **options)
    assert ("iterations early" in kernel.explain()) == is_staggered
    assert "pieces trail" not in kernel.explain() and is_asynchronous(kernel)


@pytest.mark.parametrize("second", ["multicast", "private"])
def test_a_cta_that_pads_a_cluster_leaves_no_peer_waiting(build, device, second):
    """It skips what follows the first loop, so a second loop whose loads the pair shares rules the padding out."""
    rows, depth = 7 * 64, 88

    @T.prim_func
    def kernel(
        x: T.Tensor((2, rows, depth), "float16"), w: T.Tensor((2, 64, depth), "float16"), out: T.Tensor((rows, 64))
    ):
        with T.Kernel(1, 7, threads=128) as (_, row):
            xs, ws = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(x[0, row * 64, step * 64], xs)
                T.copy(w[0, 0, step * 64], ws)
                T.gemm(xs, ws, acc, transpose_B=True)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(x[1, row * 64, step * 64], xs)
                if second == "multicast":
                    T.copy(w[1, 0, step * 64], ws)
                T.gemm(xs, ws if second == "multicast" else xs, acc, transpose_B=True)
            T.copy(acc, out[row * 64, 0])

    x, w = whole((2, rows, depth), "float16"), whole((2, 64, depth), "float16", seed=1)
    compiled, out = build(kernel, pass_configs=on_blocks(4)), poisoned((rows, 64), "float32", device)
    compiled(guarded(x, device), guarded(w, device), out)
    tiles = x[1].double().view(7, 64, depth)
    later = x[1].double() @ w[1].double().T if second == "multicast" else (tiles @ tiles.mT).view(rows, 64)
    assert_exact(out, x[0].double() @ w[0].double().T + later)
    assert ("cluster_padding declined: it could deadlock" in compiled.explain()) == (second == "multicast")
    assert ("in clusters of 2" in compiled.explain()) == (second == "private")


@pytest.mark.parametrize("way", ["counted group", "guarded division"])
def test_arithmetic_on_the_block_index_keeps_its_meaning(build, device, way):
    @T.prim_func
    def kernel(a: T.Tensor((192, 128), "float16"), b: T.Tensor((3, 128, 128), "float16"), c: T.Tensor((192, 128))):
        with T.Kernel(6, threads=128) as block:
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            acc, (row, column) = T.alloc_fragment((64, 64), "float32"), divmod(block, 2)
            group = sum(row >= start for start in (0, 1, 2)) - 1
            T.clear(acc)
            for k in T.Pipelined(4 if way == "counted group" else 4 // row if row > 0 else 4, num_stages=2):
                T.copy(a[row * 64, k * 32], left)
                T.copy(b[group, k * 32, column * 64], right)
                T.gemm(left, right, acc)
            T.copy(acc, c[row * 64, column * 64])

    a, b, c = whole((192, 128), "float16"), whole((3, 128, 128), "float16"), poisoned((192, 128), "float32", device)
    build(kernel, pass_configs={"tilecore.persistent_blocks": 2})(guarded(a, device), guarded(b, device), c)
    if way == "guarded division":
        a = a.clone()
        a[128:, 64:] = 0
    assert_exact(c, (a.double().view(3, 64, 128) @ b.double()).view(192, 128))
