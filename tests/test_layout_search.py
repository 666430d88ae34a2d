"""The layouts and conversions that are chosen for loop nests. Their results are checked by the conformance suite."""

import re
import warnings

import pytest

import tilecore
import tilecore.language as T
from tilecore.errors import TilecoreWarning
from tilecore_conformance import nests


def compiled(program):
    with warnings.catch_warnings(action="error"):
        kernel = tilecore.compile(program, target="sm_90")
        return re.findall(r"conversion: (.*)", kernel.explain()), kernel.get_ptx()


@pytest.mark.parametrize(
    "program",
    [
        lambda: nests.weighted_rows(4, 256, 128),
        lambda: nests.folded_columns(128, 4, 2, 128),
        lambda: nests.running_rows(16, 64, 32),
    ],
)
def test_a_fragment_indexed_by_a_serial_loop_stays_in_registers(program):
    conversions, ptx = compiled(program())
    assert not conversions
    assert ".shared" not in ptx
    assert ".local" not in ptx


def test_a_product_takes_a_tiling_that_keeps_its_operand_in_registers():
    conversions, ptx = compiled(nests.squares_beside_a_product())
    assert not conversions
    assert ".local" not in ptx


def test_row_statistics_stay_with_the_tile_that_they_come_from():
    by_rows = T.Fragment((64, 8), forward_thread_fn=lambda i, j: i)
    by_halves = T.Fragment((64, 64), forward_thread_fn=lambda i, j: j // 32 * 64 + i)

    @T.prim_func
    def main(x: T.Tensor((64, 800)), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            scores, acc = T.alloc_fragment((64, 8), "float32"), T.alloc_fragment((64, 64), "float32")
            peak, scale, mass, total = (T.alloc_fragment(64, "float32") for _ in range(4))
            T.annotate_layout({scores: by_rows, acc: by_halves})
            T.fill(acc, 1)
            T.clear(total)
            for step in T.serial(100):
                T.copy(x[0, step * 8], scores)
                T.reduce_max(scores, peak)
                for i in T.Parallel(64):
                    scale[i] = T.exp2(peak[i])
                T.reduce_sum(scores, mass)
                for i in T.Parallel(64):
                    total[i] = total[i] * scale[i] + mass[i]
                for i, j in T.Parallel(64, 64):
                    acc[i, j] *= scale[i]
            for i, j in T.Parallel(64, 64):
                out[i, j] = acc[i, j] / total[i]

    assert [text.split()[0] for text in compiled(main)[0]] == ["scale", "total"]


def test_a_read_within_a_warp_is_a_shuffle():
    conversions, ptx = compiled(nests.neighbours(64, 1, "float16"))
    assert conversions == ["tile is read from other lanes by shuffles"]
    assert ".shared" not in ptx


@pytest.mark.parametrize(
    "use, expected",
    [
        ("read", "tile passes through shared memory to change its layout, once for the loop around"),
        ("write", "tile passes through shared memory to change its layout, once for the loop around"),
        ("both", "a 2 x 16 part of tile passes through shared memory to change its layout"),
    ],
)
def test_a_conversion_leaves_its_loop_or_moves_only_what_is_reached(use, expected):
    assert compiled(nests.fixed_rows(use))[0] == [expected]


def test_only_a_conversion_that_dominates_draws_a_warning():
    with pytest.warns(TilecoreWarning, match=r"nests.py:\d+: this indexes elements of tile that other threads hold"):
        tilecore.compile(nests.fixed_rows("both", trips=4000), target="sm_90").explain()
    assert "once for the loop" in compiled(nests.fixed_rows("write", trips=4000))[0][0]


def test_the_threads_of_a_reducer_meet_once_after_the_serial_loop():
    @T.prim_func
    def main(x: T.Tensor((4, 1 << 16)), steps: T.int32, out: T.Tensor((4,))):
        with T.Kernel(1, threads=128):
            sums = T.alloc_reducer(4, "float32")
            T.reducer_init(sums)
            for step in T.serial(steps):
                for i, j in T.Parallel(4, 512):
                    sums[i] += x[i, step * 512 + j]
            T.finalize_reducer(sums)
            T.copy(sums, out)

    conversions, ptx = compiled(main)
    assert not conversions
    assert not re.search(r"\b(atom|red)\.", ptx)
    assert ptx.rindex("ld.global") < ptx.index("shfl.")
    labels = {found[1]: found.start() for found in re.finditer(r"^(\S+):", ptx, re.MULTILINE)}
    backward = [jump.start() for jump in re.finditer(r"bra\S*\s+(\S+);", ptx) if labels[jump[1]] < jump.start()]
    assert max(backward) < ptx.index("shfl.")


@pytest.mark.parametrize(
    "dtype, op, is_served", [("float32", "max", True), ("int32", "sum", True), ("float32", "sum", False)]
)
def test_one_instruction_reduces_a_warp(dtype, op, is_served):
    ptx = compiled(nests.warp_rows(dtype, [op]))[1]
    assert ("redux.sync" in ptx, "shfl." in ptx) == (is_served, not is_served)


def test_a_large_reducer_indexed_by_data_is_reported():
    assert compiled(nests.histogram(8))[0] == []
    assert "counts_tally is updated by atomics in shared memory" in compiled(nests.histogram(100))[0][0]


def test_a_repeated_outer_product_picks_the_layout_and_not_the_one_store_that_transposes_it():
    @T.prim_func
    def main(a: T.Tensor((32, 16)), b: T.Tensor((16, 32)), out: T.Tensor((32, 32))):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((32, 16), "float32"), T.alloc_shared((16, 32), "float32")
            acc, turned = T.alloc_fragment((32, 32), "float32"), T.alloc_shared((32, 32), "float32")
            T.copy(a, left)
            T.copy(b, right)
            T.clear(acc)
            for k in range(16):
                for i, j in T.Parallel(32, 32):
                    acc[i, j] += left[i, k] * right[k, j]
            for i, j in T.Parallel(32, 32):
                turned[j, i] = acc[i, j]
            T.copy(turned, out)

    assert set(re.findall(r"conflict in (\w+)", tilecore.compile(main, target="sm_90").explain())) <= {"turned"}
