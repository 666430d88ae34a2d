"""Every tiling that may be chosen for a product gives the program's values. Other programs keep their tiles."""

import itertools
import random
import re

import pytest
import torch

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.errors import ArgumentError
from tilecore_conformance.harness import assert_exact, guarded, poisoned, whole
from tilecore_conformance.kernels import check_matmul, matmul
from tilecore_cuda_sm90.retiling import cost, open_sizes

DEVICE = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) else "cpu"
KINDS = {
    "plain": lambda tiling: tiling.parts == 1 and not tiling.is_swapped and tiling.rows >= 64,
    "swapped": lambda tiling: tiling.parts == 1 and tiling.is_swapped,
    "split": lambda tiling: tiling.parts > 1 and not tiling.is_swapped,
    "swapped and split": lambda tiling: tiling.parts > 1 and tiling.is_swapped,
    "swapped, by eights": lambda tiling: tiling.parts == 1 and tiling.is_swapped and tiling.rows % 16 == 8,
    "few rows": lambda tiling: tiling.parts == 1 and tiling.rows < 64 and not tiling.is_swapped,
}


@pytest.fixture
def build(monkeypatch):
    """Compiles with a tiling of the kind asked for, drawn from all that fit."""
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    monkeypatch.setenv("TILECORE_VERIFY", "1")

    def compiled(program, kind="plain", seed=0):
        def draw(product, context):
            return random.Random(seed).choice([*filter(KINDS[kind], cost.tilings(product, context))])

        monkeypatch.setattr(cost, "choose", draw)
        return tilecore.compile(program, target="sm_90")

    return compiled


def layer(batch, M, N, K, dtype="float16", start="clear", end="plain", turned=(False, True), covered=None):
    sums, (a, b) = "int32" if dtype == "int8" else "float32", (-1 if each else 1 for each in turned)

    @T.prim_func
    def linear(
        x: T.Tensor((batch, *(M, K)[::a]), dtype),
        w: T.Tensor((K, N)[::b], dtype),
        bias: T.Tensor(N, sums),
        out: T.Tensor((batch, M, N), sums),
    ):
        with T.Kernel(batch, T.ceildiv(M if covered is None else covered, 64), T.ceildiv(N, 128), threads=128) as (
            z,
            row,
            col,
        ):
            xs, ws = T.alloc_shared((64, 64)[::a], dtype), T.alloc_shared((64, 128)[::b], dtype)
            acc, shift = T.alloc_fragment((64, 128), sums), T.alloc_shared(128, sums)
            top = row * 64
            if start == "clear":
                T.clear(acc)
            if start == "in place":
                T.copy(out[z, top, col * 128], acc)
            T.copy(bias[col * 128], shift)
            for step in T.Pipelined(T.ceildiv(K, 64), num_stages=2):
                T.copy(x[(z, *(top, step * 64)[::a])], xs)
                T.copy(w[(step * 64, col * 128)[::b]], ws)
                T.gemm(xs, ws, acc, *turned, clear_accum=step == 0 if start == "first" else False)
            for i, j in T.Parallel(64, 128):
                if end == "triangle":
                    acc[i, j] = T.if_then_else(top + i < col * 128 + j, acc[i, j], z)
                terms = {"place in tile": i + j, "tile": row + col, "column of tile": j + col, "row of tile": i + row}
                term = shift[0] if end == "first of tile" else terms.get(end, 0)
                acc[i, j] = T.max(acc[i, j] + shift[j] + term, 0)
            if end == "loop":
                for j, i in T.Parallel(128, 64):
                    out[z, top + i, col * 128 + j] = acc[i, j]
            else:
                T.copy(acc, out[z, top, col * 128])

    return linear


def check_layer(
    kernel, batch, M, N, K, dtype="float16", start="clear", end="plain", turned=(False, True), covered=None
):
    sums = "int32" if dtype == "int8" else "float32"
    x, w, bias = whole((batch, M, K), dtype, 2), whole((K, N), dtype, 2, seed=1), whole((N,), sums, 9, seed=2)
    old, columns = whole((batch, M, N), sums, 9, seed=3), torch.arange(N)
    expected = x.double() @ w.double() + old * (start == "in place")
    if end == "triangle":
        expected = torch.where(torch.arange(M)[:, None] < columns, expected, torch.arange(batch)[:, None, None])
    (row, i), (col, j) = divmod(torch.arange(M)[:, None].numpy(), 64), divmod(columns.numpy(), 128)
    terms = {"place in tile": i + j, "tile": row + col, "column of tile": j + col, "row of tile": i + row}
    terms = {name: torch.tensor(term) for name, term in terms.items()} | {"first of tile": bias[columns // 128 * 128]}
    expected = (expected + bias + terms.get(end, 0)).relu()
    if covered:
        expected[:, covered:] = old[:, covered:]
    out = guarded(old, DEVICE) if start == "in place" or covered else poisoned((batch, M, N), sums, DEVICE)
    x, w = (each.mT.contiguous() if is_turned else each for each, is_turned in zip((x, w), turned, strict=True))
    kernel(*(guarded(each, DEVICE) for each in (x, w, bias)), out)
    assert_exact(out, expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "case",
    [
        {"end": "triangle", "batch": 2},
        {"start": "in place", "turned": (False, False)},
        {"start": "first", "end": "loop", "dtype": "bfloat16"},
    ],
    ids=lambda case: "-".join(map(str, case.values())),
)
def test_a_tiling_gives_the_programs_values(build, kind, case):
    case = {"batch": 1, "M": 21 if kind == "few rows" else 150, "N": 200, "K": 328} | case
    kernel = build(layer(**case), kind, str(case))
    assert "retile: the tiles are" in kernel.explain() and "a producer warp" in kernel.explain()
    assert ("its order depends on the sizes" in kernel.explain()) == ("split" in kind)
    check_layer(kernel, **case)


@pytest.mark.parametrize(
    ("kind", "case"),
    [("swapped and split", {"dtype": "int8", "M": 1}), ("swapped", {"turned": (True, False), "M": 72})],
)
def test_other_operands(build, kind, case):
    case = {"batch": 1, "N": 136, "K": 528} | case
    kernel = build(layer(**case), kind)
    assert "retile: the tiles are" in kernel.explain()
    check_layer(kernel, **case)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"end": "place in tile"}, "depends on where the tiles begin"),
        ({"end": "tile"}, "depends on where the tiles begin"),
        ({"end": "first of tile"}, "does not work element by element"),
        ({"covered": 64, "end": "column of tile"}, "depends on where the tiles begin"),
    ],
)
def test_a_program_that_can_tell_keeps_its_tiles(build, case, reason):
    case = {"batch": 1, "M": 100, "N": 200, "K": 128} | case
    kernel = build(layer(**case))
    assert "retile declined" in kernel.explain() and reason in kernel.explain()
    check_layer(kernel, **case)


@pytest.mark.parametrize("kind", ["plain", "swapped", "swapped and split"])
@pytest.mark.parametrize(
    ("case", "axis"), [({"end": "row of tile"}, 0), ({"end": "column of tile"}, 1), ({"covered": 128}, 0)]
)
def test_tiles_are_only_divided_along_an_axis_that_can_tell(build, kind, case, axis):
    case = {"batch": 1, "M": 150, "N": 200, "K": 256} | case
    kernel = build(layer(**case), kind, str(case))
    sides = re.search(r"retile: the tiles are (\d+)x(\d+)", kernel.explain())
    assert (64, 128)[axis] % int(sides[1 + axis]) == 0
    check_layer(kernel, **case)


@pytest.mark.parametrize("kind", ["plain", "swapped", "split"])
@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.parametrize("kept", [64, "by the table"])
def test_a_mixture_of_experts_keeps_its_guard(build, kind, returns, kept):
    @T.prim_func
    def by_expert(
        x: T.Tensor((300, 256), "float16"),
        w: T.Tensor((2, 136, 256), "float16"),
        table: T.Tensor((4, 2), "int32"),
        out: T.Tensor((300, 136)),
    ):
        with T.Kernel(2, 4, threads=128) as (col, tile):
            xs, ws = T.alloc_shared((64, 64), "float16"), T.alloc_shared((128, 64), "float16")
            acc = T.alloc_fragment((64, 128), "float32")
            expert, first = table[tile, 0], table[tile, 1]
            if returns and expert < 0:
                return
            if returns or expert >= 0:
                T.clear(acc)
                for step in T.Pipelined(4, num_stages=2):
                    T.copy(x[first, step * 64], xs)
                    T.copy(w[expert, col * 128, step * 64], ws)
                    T.gemm(xs, ws, acc, transpose_B=True)
                if kept == 64:
                    T.copy(acc, out[first, col * 128])
                else:
                    T.copy(acc, out[first : T.min(first + 64, 177 + expert), col * 128 : (col + 1) * 128])

    kernel = build(by_expert, kind, returns)
    assert "retile: the tiles are" in kernel.explain() and "a producer warp" in kernel.explain()
    x, w, table = (
        whole((300, 256), "float16", 2),
        whole((2, 136, 256), "float16", 2, seed=1),
        [1, 3, -1, 70, 0, 270, 1, 140],
    )
    expected = whole((300, 136), "float32", 9, seed=2)
    out = guarded(expected, DEVICE)
    kernel(*(guarded(each, DEVICE) for each in (x, w, torch.tensor(table).view(4, 2).int())), out)
    for expert, first in (1, 3), (0, 270), (1, 140):
        rows = slice(first, first + 64 if kept == 64 else min(first + 64, 177 + expert))
        expected[rows] = x[rows].double() @ w[expert].double().T
    assert_exact(out, expected)


@pytest.mark.parametrize("use", ["count", "read back", "scatter"])
def test_a_tile_whose_rows_share_elements_of_an_output_is_not_divided(build, use):
    @T.prim_func
    def with_side(
        x: T.Tensor((128, 256), "float16"),
        w: T.Tensor((128, 256), "float16"),
        bias: T.Tensor(128),
        out: T.Tensor((128, 128)),
        side: T.Tensor((2, 128)),
    ):
        with T.Kernel(2, threads=128) as row:
            xs, ws = T.alloc_shared((64, 64), "float16"), T.alloc_shared((128, 64), "float16")
            acc, shift = T.alloc_fragment((64, 128), "float32"), T.alloc_shared(128, "float32")
            T.copy(bias, shift)
            for i, j in T.Parallel(64, 128):
                acc[i, j] = shift[j]
            for step in T.Pipelined(4, num_stages=2):
                T.copy(x[row * 64, step * 64], xs)
                T.copy(w[0, step * 64], ws)
                T.gemm(xs, ws, acc, transpose_B=True)
            if use == "count":
                for j in T.Parallel(128):
                    side[row, j] += shift[j]
            else:
                for i, j in T.Parallel(64, 128):
                    if i == 63:
                        side[row, j] = acc[i, j]
            if use == "read back":
                for i, j in T.Parallel(64, 128):
                    acc[i, j] -= side[row, j]
            T.copy(acc, out[row * 64, 0])

    kernel = build(with_side, "split")
    x, w, bias = whole((128, 256), "float16"), whole((128, 256), "float16", seed=1), whole((128,), "float32", seed=2)
    out, side = poisoned((128, 128), "float32", DEVICE), guarded(torch.zeros(2, 128), DEVICE)
    kernel(*(guarded(each, DEVICE) for each in (x, w, bias)), out, side)
    sums = x.double() @ w.double().T + bias
    assert_exact(side, bias.expand(2, 128) if use == "count" else sums[63::64])
    assert_exact(out, sums - sums[63::64].repeat_interleave(64, 0) * (use == "read back"))
    assert ("retile: the tiles are" in kernel.explain()) == (use == "scatter")


def test_a_tensor_that_is_both_operand_and_output_keeps_its_tiles(build):
    kernel = build(matmul(100, 128, 128), "split")
    x, w = whole((100, 128), "float16", 1), whole((128, 128), "float16", 1, seed=1)
    both = guarded(x, DEVICE)
    kernel(both, guarded(w, DEVICE), both)
    assert_exact(both, x.double() @ w.double().T)


def test_the_estimates_fill_the_gpu_and_split_k_can_be_forbidden():
    def explained(*sizes, off=()):
        program = matmul(*sizes, tile=(128, 256, 64))
        return tilecore.compile(program, target="sm_90", pass_configs={"tilecore.disable": list(off)}).explain()

    assert "retile" not in explained(8192, 8192, 8192)
    assert "CTAs share each sum" in explained(256, 256, 65536)
    assert "retile: " in (invariant := explained(256, 256, 65536, off=["split_k"])) and "each sum" not in invariant


@pytest.mark.parametrize("rows", [3, 104])
def test_one_cta_multicasts_the_ragged_rows(monkeypatch, rows):
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    monkeypatch.setattr(cost, "choose", lambda *_: cost.Tiling(64, 32, 64, 128, 4))
    case = {"batch": 1, "M": rows, "N": 128, "K": 384}
    kernel = tilecore.compile(layer(**case), target="sm_90", pass_configs={"tilecore.persistent_blocks": 2})
    assert "multicast xs" in kernel.explain() and "x_map_edge" in kernel.get_kernel_source()
    check_layer(kernel, **case)


@pytest.mark.parametrize(
    ("dynamic", "case"),
    [("M", {"end": "triangle", "batch": 2}), ("M", {"start": "in place", "end": "loop"}), ("N", {})],
)
def test_each_range_of_a_dynamic_size_has_its_tiling(monkeypatch, dynamic, case):
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    monkeypatch.setenv("TILECORE_VERIFY", "1")
    chosen = {
        16: cost.Tiling(16, 64, 64, 128, 3, is_swapped=True, parts=2),
        64: cost.Tiling(64, 48, 64, 128, 3, parts=4),
        128: cost.Tiling(128, 80, 64, 256, 4),
    }
    monkeypatch.setattr(cost, "choose_by_size", lambda *_: chosen)
    monkeypatch.setattr(cost, "choose_by_waves", lambda *_: {cost.Tiling(64, 48, 64, 128, 3): [(130, 200), (256, 300)]})
    case = {"batch": 1, "M": 40, "N": 104, "K": 328} | case
    kernel = tilecore.compile(layer(**case | {dynamic: T.dynamic(dynamic)}), target="sm_90")
    assert f"where {dynamic} is 17 to 64, the tiles are 64x48x64" in kernel.explain()
    assert kernel.get_kernel_source().count("__global__") == 5
    for size in 1, 16, 17, 64, 65, 128, 130, 131, 200, 201, 257:  # a sum in place shows a size that two kernels serve
        check_layer(kernel, **case | {dynamic: size})


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        ({"batch": T.dynamic("batch"), "M": 70, "end": "triangle"}, [{"batch": n} for n in (1, 2, 3, 4)]),
        ({"batch": 2, "M": T.dynamic("M"), "end": "row of tile"}, [{"M": n} for n in (64, 65, 192, 193)]),
    ],
)
@pytest.mark.parametrize("tiling", [cost.Tiling(64, 48, 64, 128, 3), cost.Tiling(32, 64, 64, 128, 3, is_swapped=True)])
def test_a_range_of_a_dynamic_count_has_its_tiling(monkeypatch, case, sizes, tiling):
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    monkeypatch.setenv("TILECORE_VERIFY", "1")
    monkeypatch.setattr(cost, "choose_by_count", lambda *_: (tiling, 2, 3))
    monkeypatch.setattr(cost, "choose_by_size", lambda *_: pytest.fail("the rows are pinned or constant"))
    case = {"N": 104, "K": 136, "start": "in place"} | case
    kernel = tilecore.compile(layer(**case), target="sm_90")
    assert f"has 2 to 3 values, the tiles are {tiling.rows}x{tiling.columns}" in kernel.explain()
    for size in sizes:
        check_layer(kernel, **case | size)


@pytest.mark.parametrize(
    ("dynamic", "case"),
    [(("batch", "M", "N", "K"), {"start": "in place", "end": "triangle"}), (("K",), {"start": "first"})],
)
def test_each_call_of_an_open_product_launches_one_tiling(monkeypatch, dynamic, case):
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    monkeypatch.setenv("TILECORE_VERIFY", "1")
    chosen = [cost.Tiling(64, 16, 128, 128, 8), cost.Tiling(128, 64, 64, 256, 8, parts=8)]
    monkeypatch.setattr(open_sizes, "choose", lambda *_: chosen)
    case, names = {"batch": 2, "M": 70, "N": 40} | case, {name: T.dynamic(name) for name in dynamic}
    kernel, launched = tilecore.compile(layer(**case | names), target="sm_90"), []
    widths = [each.grid[0] for each in kernel._ordinary.outline.program.kernels]
    for length in 72, 840, 4104:
        check_layer(kernel, **(sizes := case | {"K": length}))
        values = {var: sizes.get(ir.name_of(var), 132) for width in widths for var in ir.free_vars(width)}
        launched += [n for n, width in enumerate(widths) if ir.evaluate(width, values)]
    assert launched == [0, 1, 2]


def test_a_deeper_tile_never_adds_more_of_k_than_the_loop_did(monkeypatch):
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    monkeypatch.setattr(open_sizes, "choose", lambda *_: [cost.Tiling(64, 16, 128, 128, 8)])

    @T.prim_func
    def middle(x: T.Tensor((64, 2048), "float16"), out: T.Tensor((64, 64)), trips: T.int32):
        with T.Kernel(1, threads=128):
            xs, ws = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for step in T.Pipelined(trips, num_stages=2):
                T.copy(x[0, 64 + step * 64], xs)
                T.copy(x[0, step * 64], ws)
                T.gemm(xs, ws, acc, transpose_B=True)
            T.copy(acc, out)

    kernel, x = tilecore.compile(middle, target="sm_90"), whole((64, 2048), "float16", 2)
    assert "the tiles are 64x16x128" in kernel.explain()
    for trips in 29, 30:
        kernel(guarded(x, DEVICE), out := poisoned((64, 64), "float32", DEVICE), trips)
        assert_exact(out, x[:, 64 : 64 + trips * 64].double() @ x[:, : trips * 64].double().T)


def test_a_large_dynamic_batch_gets_wider_tiles():
    explained = tilecore.compile(layer(T.dynamic("batch"), 1024, 1024, 4096), target="sm_90").explain()
    rows, columns = re.search(r"where z has \d+ to 8192 values, the tiles are (\d+)x(\d+)", explained).groups()
    assert int(rows) * int(columns) > 64 * 128


def test_larger_dynamic_sizes_get_tiles_that_fill_their_last_wave():
    explained = tilecore.compile(matmul(T.dynamic("M"), 14336, 4096, tile=(128, 256, 64)), target="sm_90").explain()
    ends = [
        int(end)
        for line in re.findall(r"retile: where M is (.*), the tiles", explained)
        for end in re.findall(r"\d+", line)
    ]
    ranges = sorted(zip(ends[::2], ends[1::2], strict=True))
    assert all(before[1] < after[0] for before, after in itertools.pairwise(ranges)) and ranges[-1][1] > 1024


def test_a_dynamic_grid_that_leaves_rows_out_keeps_its_rows():
    rows = T.dynamic("rows")
    case = {"batch": 1, "N": 128, "K": 4096}
    assert "where rows is 1 to " in tilecore.compile(layer(M=rows, **case), target="sm_90").explain()
    for covered in rows // 2, 64, T.min(rows, 128), 640 // (rows % 2), rows * rows * rows:
        explained = tilecore.compile(layer(M=rows, covered=covered, **case), target="sm_90").explain()
        heights = re.findall(r"the tiles are (\d+)x", explained)
        assert "where rows is" not in explained and all(64 % int(height) == 0 for height in heights)


def test_each_rank_gives_another_tiling():
    case, sources = {"batch": 1, "M": 40, "N": 104, "K": 328}, set()
    for rank in 0, 1, 10**6:
        kernel = tilecore.compile(layer(**case), target="sm_90", pass_configs={"tilecore.tiling": rank})
        assert "as tilecore.tiling asks" in kernel.explain()
        check_layer(kernel, **case)
        sources.add(kernel.get_kernel_source())
    assert len(sources) == 3
    with pytest.raises(ArgumentError, match="whole number from 0"):
        tilecore.compile(layer(**case), target="sm_90", pass_configs={"tilecore.tiling": -1})


@pytest.mark.parametrize(("rows", "out"), [(24, "float32"), (104, "float16"), (112, "float16"), (168, "float16")])
def test_exchanged_tiles_trail_their_stores_in_pieces_of_any_height(monkeypatch, rows, out):
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    monkeypatch.setattr(cost, "choose", lambda *_: cost.Tiling(rows, 128, 64, 256, 5 + (rows < 64), is_swapped=True))
    sizes = 2 * rows - 3, 248, 192
    program = matmul(*sizes, out_dtype=out)
    kernel = tilecore.compile(program, target="sm_90", pass_configs={"tilecore.persistent_blocks": 2})
    assert "trail under the next tile's products" in kernel.explain()
    check_matmul(kernel, DEVICE, *sizes, out_dtype=out)


def test_a_dynamic_last_tile_is_multicast_in_boxes_of_its_own_height():
    program = matmul(T.dynamic("M"), 128, 192, tile=(64, 32, 64), threads=128)
    kernel = tilecore.compile(program, target="sm_90", pass_configs={"tilecore.persistent_blocks": 2})
    assert "multicast xs" in kernel.explain() and "x_map_rest" in kernel.get_kernel_source()
    for rows in 1, 8, 9, 17, 63, 64, 65, 104, 128:
        check_matmul(kernel, DEVICE, rows, 128, 192)


def test_a_long_search_leaves_the_registers_to_the_product():
    @T.prim_func
    def by_expert(
        x: T.Tensor((16384, 2048), "float16"),
        w: T.Tensor((64, 1536, 2048), "float16"),
        starts: T.Tensor(64, "int32"),
        out: T.Tensor((16384, 1536), "float16"),
    ):
        with T.Kernel(128, 6, threads=256) as (row, col):
            xs, ws = T.alloc_shared((128, 64), "float16"), T.alloc_shared((256, 64), "float16")
            acc, expert = T.alloc_fragment((128, 256), "float32"), T.alloc_var("int32")
            for e in T.serial(64):
                expert = T.if_then_else(row >= starts[e], e, expert)
            T.clear(acc)
            for step in T.Pipelined(32, num_stages=3):
                T.copy(x[row * 128, step * 64], xs)
                T.copy(w[expert, col * 256, step * 64], ws)
                T.gemm(xs, ws, acc, transpose_B=True)
            T.copy(acc, out[row * 128, col * 256])

    explained = tilecore.compile(by_expert, target="sm_90").explain()
    assert "a producer warp loads xs and ws" in explained and ", 0 bytes spilled" in explained
