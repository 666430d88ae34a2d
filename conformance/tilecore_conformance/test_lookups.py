"""A grouped GEMM whose blocks search a table for their expert. Its loads must still run ahead."""

import itertools

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole
from .test_product_forms import FEW_BLOCKS, Half, says

COUNTS, N, K = (70, 0, 5, 0, 0, 0, 0, 0, 130, 0, 9), 256, 96
ENDS = [*itertools.accumulate(-(-count // 64) for count in COUNTS)]  # in tiles
TILES = ENDS[-1]


@T.macro
def search(way, tile, ends):
    if way == "array":
        found = T.alloc_local(1, "int32")
        for e in T.serial(ends.shape[0]):
            if tile < ends[ends.shape[0] - 1 - e]:
                found[0] = ends.shape[0] - 1 - e
        return found[0]
    expert = T.alloc_var("int32")
    if way == "select":
        for e in range(ends.shape[0]):
            expert = T.if_then_else(tile >= ends[e], e + 1, expert)
    elif way == "expanded":
        begun = T.alloc_var("int32")
        for e in list(range(len(COUNTS))):
            if begun <= tile:
                expert, begun = e, ends[e]
    elif way == "break":
        expert = -1
        for e in T.serial(ends.shape[0]):
            if tile < ends[e]:
                expert = e
                break
    elif way == "while":
        while ends[expert] <= tile:  # this would never end for a tile past the last
            expert += 1
    else:
        high = T.alloc_var("int32", init=ends.shape[0])
        while expert < high:
            middle = (expert + high) // 2
            if ends[middle] <= tile:
                expert = middle + 1
            else:
                high = middle
    return expert


@T.macro
def multiply(x, w, ends, starts, out, expert, tile, col):
    xs, ws = T.alloc_shared((64, 32), Half), T.alloc_shared((64, 32), Half)
    acc = T.alloc_fragment((64, 64), "float32")
    first = starts[expert] + (tile - T.if_then_else(expert > 0, ends[expert - 1], 0)) * 64
    T.clear(acc)
    for step in T.Pipelined(K // 32, num_stages=2):
        T.copy(x[first, step * 32], xs)
        T.copy(w[expert, col * 64, step * 32], ws)
        T.gemm(xs, ws, acc, transpose_B=True)
    for i, j in T.Parallel(64, 64):
        if first + i < starts[expert + 1]:
            out[first + i, col * 64 + j] = acc[i, j]


def grouped(way, guard, experts):
    @T.prim_func
    def by_expert(
        x: T.Tensor((sum(COUNTS), K), Half),
        w: T.Tensor((experts, N, K), Half),
        ends: T.Tensor(experts, "int32"),
        starts: T.Tensor(len(COUNTS) + 1, "int32"),
        out: T.Tensor((sum(COUNTS), N), "float32"),
    ):
        with T.Kernel(TILES + 2 * bool(guard), N // 64, threads=128) as (tile, col):
            if guard in ("before", "both") and tile >= ends[experts - 1]:
                return
            expert = search(way, tile, ends)
            if guard in ("after", "both") and expert < 0:
                return
            multiply(x, w, ends, starts, out, expert, tile, col)

    return by_expert


@pytest.mark.parametrize(
    ("way", "guard", "is_dynamic"),
    [
        ("select", "", False),
        ("array", "", False),
        ("expanded", "", False),
        ("halves", "", True),
        ("break", "after", True),
        ("while", "before", False),
        ("while", "both", False),
    ],
)
def test_a_block_searches_for_its_expert(build, device, way, guard, is_dynamic):
    kernel = build(grouped(way, guard, T.dynamic("experts") if is_dynamic else len(COUNTS)), pass_configs=FEW_BLOCKS)
    x, w = whole((sum(COUNTS), K), Half, 2), whole((len(COUNTS), N, K), Half, 2, seed=1)
    ends, starts = torch.tensor(ENDS).int(), torch.tensor([0, *itertools.accumulate(COUNTS)]).int()
    kernel(*(guarded(each, device) for each in (x, w, ends, starts)), out := poisoned((len(x), N), "float32", device))
    assert_exact(out, torch.cat([a.double() @ b.double().T for a, b in zip(x.split(COUNTS), w, strict=True)]))
    assert "depends on a value" not in kernel.explain() and says(kernel, "a producer warp loads xs and ws")
    assert guard == "both" or says(kernel, "the tile scheduler is persistent")


@pytest.mark.parametrize("change", ["in the loop", "from a tile", "table", "by a branch"])
def test_a_variable_changes_after_the_search(build, device, change):
    @T.prim_func
    def kernel(x: T.Tensor((8, 64, 32), Half), table: T.Tensor(4, "int32"), out: T.Tensor((64, 32))):
        with T.Kernel(1, threads=128):
            xs, seen = T.alloc_shared((64, 32), Half), T.alloc_shared(4, "int32")
            total, at = T.alloc_fragment((64, 32), "float32"), T.alloc_var("int32")
            T.copy(table, seen)
            if change == "table":
                T.fill(table, 1)
            for e in T.serial(4):
                at += table[e]
            if change == "from a tile":
                at += seen[1]
            if change == "by a branch" and seen[0] == 0:
                at = 5
            T.clear(total)
            for _ in T.Pipelined(3, num_stages=2):
                T.copy(x[at, :, :], xs)
                for i, j in T.Parallel(64, 32):
                    total[i, j] += xs[i, j]
                if change == "in the loop":
                    at += 2
            T.copy(total, out)

    x, out = whole((8, 64, 32), Half), poisoned((64, 32), "float32", device)
    build(kernel)(guarded(x, device), guarded(torch.tensor([0, 3, 0, 0]).int(), device), out)
    read = {"in the loop": [3, 5, 7], "from a tile": [6] * 3, "table": [4] * 3, "by a branch": [5] * 3}
    assert_exact(out, x[read[change]].double().sum(0))


def test_a_page_that_a_branch_picks(build, device):
    @T.prim_func
    def kernel(
        pages: T.Tensor((8, 16, 64), "float16"), table: T.Tensor(8, "int32"), out: T.Tensor((128, 64), "float16")
    ):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            for k in T.Pipelined(2, num_stages=2):
                for p in T.serial(4):
                    page = T.alloc_var("int32", 0)
                    if k * 4 + p < 6:
                        page = table[k * 4 + p]
                    T.copy(pages[page, :, :], tile[p * 16 : p * 16 + 16, :])
                T.copy(tile, out[k * 64, 0])

    pages, out = whole((8, 16, 64), "float16"), poisoned((128, 64), "float16", device)
    build(kernel)(guarded(pages, device), guarded(torch.arange(7, -1, -1, dtype=torch.int32), device), out)
    assert_exact(out, pages[[7, 6, 5, 4, 3, 2, 0, 0]].view(128, 64))
