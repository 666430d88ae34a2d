"""What the planner decides, what it tells the user, and what it takes from the target."""

import itertools
import math
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tilecore
import tilecore.language as T
from tilecore import ir, plugin
from tilecore.errors import InternalError
from tilecore.lowering import lower
from tilecore.lowering.planner.tile_scheduler import count_launched
from tilecore.lowering.planner.uneven_tiles import UnevenTiles
from tilecore.runtime.plugins import registry
from tilecore.target import Options
from tilecore_conformance.harness import assert_exact, assert_untouched, poisoned, whole
from tilecore_conformance.kernels import attention, check_matmul, matmul

WIDE = 128, 256, 64


def lowered(program, target="sm_90", **options):
    return lower(program, registry().resolve(target), Options(**options), registry().hooks)


def said(program, target="sm_90", **options):
    """Each note, after the text of the user's line."""
    notes = lowered(program, target, **options).notes
    return "\n".join(f"{note.location and note.location.text} -> {note.text}" for note in notes)


def summing(way, stages=2):
    @T.prim_func
    def kernel(x: T.Tensor((8, 256), "int32"), narrow: T.Tensor((8, 257), "int16"), out: T.Tensor(256, "int32")):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared(256, "int32"), T.alloc_fragment(256, "int32")
            row = T.alloc_var("int32", 0)
            T.clear(acc)
            if way == "carried":
                T.clear(tile)
            if way == "waits first":
                T.pdl_sync()
            for step in T.Pipelined(8, num_stages=stages):
                if way == "waits inside":
                    T.pdl_sync()
                if way == "jump":
                    if x[step, 0] < 0:
                        break
                if way == "by a loop":
                    for i in T.Parallel(256):
                        tile[i] = x[step, i] + 1
                elif way == "part":
                    T.copy(x[step, 0:128], tile[0:128])
                else:
                    T.copy((narrow if way == "converts" else x)[row if way == "computed" else step, 0:256], tile)
                if way == "rewritten":
                    tile[0] = 0
                for i in T.Parallel(256):
                    acc[i] += tile[255 - i]
                if way == "written":
                    T.copy(acc, x[7, :])
                row = (row * 5 + 3) % 8
            T.copy(acc, out)

    return kernel


@pytest.mark.parametrize(
    ("way", "target", "reason"),
    [
        ("written", "sm_90", "the kernel writes x"),
        ("carried", "sm_90", "tile is also used before the copy"),
        ("rewritten", "sm_80", "tile is written again"),
        ("part", "sm_70", "it does not fill a whole shared tile"),
        ("computed", "sm_90", "its place in the tensor depends on a value that the kernel computes"),
        ("jump", "sm_80", "a break, continue or return may skip it"),
        ("converts", "sm_90", "cp_async declined: it cannot convert.*tma declined: it cannot convert"),
    ],
)
def test_a_copy_that_does_not_run_ahead_says_why(way, target, reason):
    report = said(summing(way), target)
    assert re.search(rf"^T.copy\(.* -> copy \w+ to tile does not run ahead[:;] {reason}", report, re.M), report
    assert re.search(r"T.Pipelined.* -> the loop is not pipelined: no copy in it runs ahead", report)


@pytest.mark.parametrize(
    ("program", "target", "disabled", "text"),
    [
        (("by a loop",), "sm_90", (), "not pipelined: it has no T.copy from a tensor"),
        (("plain",), "cpu", (), "not pipelined: cpu has no way to load ahead"),
        (("plain",), "sm_80", ["schedules"], "not pipelined: schedules are turned off"),
        (("plain", 1), "sm_80", (), "cp_async declined: it takes two stages or more"),
        (("plain",), "sm_70", ["prefetch"], "prefetch declined: it is turned off"),
        (("plain",), "sm_90", ["tma"], "is left to the program's threads; tma declined: it is turned off"),
        (("plain",), "sm_90", (), "persistent declined: no product runs in the background"),
    ],
)
def test_a_loop_says_what_passed_it_by(program, target, disabled, text):
    assert text in said(summing(*program), target, disabled=frozenset(disabled))


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("sm_70", "tile: loaded into registers one iteration ahead"),
        ("sm_80", "cp.async loads tile, 3 deep"),
        ("sm_90", "a producer warp loads tile by TMA, 3 deep"),
        ("sm_120", "a producer warp loads tile by TMA, 3 deep"),
    ],
)
def test_each_engine_pipelines_the_same_loop(target, text):
    kernel = tilecore.compile(summing("plain", 3), target=target, pass_configs={"tilecore.disable": ["one_wave"]})
    x, out = whole((8, 256), "int32", 1000), poisoned(256, "int32", kernel.device)
    kernel(x.to(kernel.device), whole((8, 257), "int16").to(kernel.device), out)
    assert_exact(out, x.sum(0).flip(0))
    assert text in kernel.explain() and "not pipelined" not in kernel.explain()


@pytest.mark.parametrize(
    ("old", "new", "program", "sign"),
    [
        ("relay", "stream_k", lambda: matmul(8192, 8192, 8192, tile=WIDE), "with stream-K"),
        ("clusters", "multicast", lambda: matmul(4096, 4096, 4096, tile=WIDE), "that multicast"),
        ("panels", "rasterization", lambda: matmul(4096, 4096, 512), "panels of 16 rows"),
        ("stand_ins", "cluster_padding", lambda: matmul(7296, 7424, 1032, tile=WIDE), "that multicast"),
        ("turns", "ping_pong", lambda: attention(1, 256, 64, False), "ping-pong"),
    ],
)
def test_a_technique_answers_to_both_its_names(old, new, program, sign):
    program = program()
    own_tiles = ["retile"] * (new == "cluster_padding")  # others would come in an even count
    assert sign in said(program, disabled=frozenset(own_tiles))
    for name in old, new:
        report = said(program, disabled=frozenset([name, *own_tiles]))
        assert sign not in report and "nothing off" not in report


def test_ping_pong_takes_two_of_three_products():
    """As in latent attention: the third reads weights that the warpgroups put together in shared memory."""

    @T.prim_func
    def kernel(q: T.Tensor((2, 128, 32), "float16"), kv: T.Tensor((4, 2, 32, 32), "float16"), out: T.Tensor((128, 32))):
        with T.Kernel(1, threads=256):
            q0, q1, weights = (T.alloc_shared((128, 32), "float16") for _ in range(3))
            k0, k1 = (T.alloc_shared((32, 32), "float16") for _ in range(2))
            scores, acc = (T.alloc_fragment((128, 32), "float32") for _ in range(2))
            T.copy(q[0, :, :], q0)
            T.copy(q[1, :, :], q1)
            T.clear(acc)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(kv[step, 0, :, :], k0)
                T.copy(kv[step, 1, :, :], k1)
                T.gemm(q0, k0, scores, clear_accum=True)
                T.gemm(q1, k1, scores)
                T.copy(scores, weights)
                for i, j in T.Parallel(128, 32):
                    acc[i, j] *= 2
                T.gemm(weights, k0, acc)
            T.copy(acc, out)

    q, kv = whole((2, 128, 32), "float16", 2), whole((4, 2, 32, 32), "float16", 2)
    compiled = tilecore.compile(kernel, target="sm_90")
    out = poisoned((128, 32), "float32", compiled.device)
    compiled(q.to(out.device), kv.to(out.device), out)
    terms = (q.double() @ kv.double()).sum(1) @ kv[:, 0].double()
    assert_exact(out, sum(term * 2 ** (3 - step) for step, term in enumerate(terms)))
    assert "ping-pong" in compiled.explain()


@pytest.mark.parametrize(("sm_count", "is_split"), [(2, True), (3, False)])
def test_the_count_of_sms_is_the_targets(sm_count, is_split):
    """Three tiles leave one of two SMs idle for a wave."""
    sizes, target = (384, 256, 3328), replace(registry().resolve("sm_90"), sm_count=sm_count)
    assert ("with stream-K" in said(matmul(*sizes, tile=WIDE), target, disabled=frozenset(["retile"]))) == is_split


def test_a_gpu_that_is_present_gives_its_own_count(monkeypatch):
    target = registry().resolve("sm_90")
    gpu = SimpleNamespace(multi_processor_count=114, L2_cache_size=40 << 20)
    monkeypatch.setattr("tilecore_cuda_common.backend._capability", lambda device=None: (9, 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    backend = registry().backends["cuda"]
    assert backend.fitted(target) == replace(target, sm_count=114, cache_bytes=40 << 20)
    assert backend.fitted(other := registry().resolve("sm_80")) == other


def test_another_count_of_sms_is_another_entry_in_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILECORE_CACHE_DIR", str(tmp_path))
    program, reports = matmul(384, 256, 3328, tile=WIDE), []
    for count in 2, 3:
        monkeypatch.setattr(registry().backends["cuda"], "fitted", lambda t, n=count: replace(t, sm_count=n))
        kernel = tilecore.compile(program, target="sm_90", pass_configs={"tilecore.disable": ["retile"]})
        reports.append("with stream-K" in kernel.explain())
    assert reports == [True, False]
    check_matmul(kernel, kernel.device, 384, 256, 3328)


def test_the_tile_loop_is_ir_that_prints_and_is_verified():
    program = dict(lowered(matmul(8192, 8192, 8192, tile=WIDE)).history)["plan"]
    ir.verify(program)
    assert ir.format_program(program).count("TileLoop(scheduler=TileScheduler(policy='stream_k'") == 2

    def spoil(stmt):
        if isinstance(stmt, ir.TileLoop):
            return [replace(stmt, scheduler=replace(stmt.scheduler, uneven_axis=2))]

    (kernel,) = program.kernels
    with pytest.raises(InternalError, match="cannot split these tiles"):
        ir.verify(replace(program, kernels=(replace(kernel, body=ir.rewrite(kernel.body, spoil)),)))


def test_a_schedule_written_for_the_released_api_still_runs(monkeypatch):
    """It loads each iteration's tile a second time, by the helpers that such schedules were given."""
    seen = []

    class Twice:
        name, stage, rank = "twice", "source", 10

        def apply(self, kernel, context):
            (stream,) = plugin.find_streams(kernel)
            seen.append((context.thrift, context.options.allows("turns")))
            again = plugin.in_pass(stream.loop, stream.loop.var, {stream.copy: [replace(stream.copy)]})
            return replace(kernel, body=ir.rewrite(kernel.body, {stream.copy: (stream.copy, *again)}.get))

    monkeypatch.setattr(registry().hooks, "tilecore_schedules", lambda target: [[Twice()]])
    history = dict(lowered(summing("plain"), "sm_80", disabled=frozenset(["ping_pong"])).history)
    assert seen == [(plugin.Thrift.NONE, False)]
    assert ir.format_program(history["schedule_source"]).count("Copy(src=x[") == 2


def test_a_plan_prints_its_channels_and_each_loops_order(monkeypatch):
    plans = []
    reader = SimpleNamespace(name="reader", stage="blocks", rank=0, apply=lambda _, context: plans.append(context.plan))
    monkeypatch.setattr(registry().hooks, "tilecore_schedules", lambda target: [[reader]])
    lowered(attention(1, 256, 64, False), disabled=frozenset(["deepen"]))
    lines = str(plans[0]).splitlines()
    assert [line[-6:] for line in lines if line.startswith("a producer warp")] == ["1 deep", "2 deep", "2 deep"]
    (order,) = (line for line in lines if line.startswith("acquire ks"))
    assert re.search(r"issue logits .*; acquire vs \[i - 1\];.* issue acc \+= weights @ vs \[i - 1\]", order), order


def test_no_load_is_planned_ahead_of_the_wait_for_the_previous_kernel():
    (kernel,) = dict(lowered(summing("waits first")).history)["plan"].kernels
    producer = next(role for role in ir.walk(kernel.body) if isinstance(role, ir.Role))
    names = [stmt.name for stmt in ir.walk(producer.body) if isinstance(stmt, ir.Call)]
    assert names.index("grid_dependency_wait") < names.index("tma_load")
    report = said(summing("waits inside"))
    assert "a producer cannot repeat it" in report and "the loop may hold the program's wait" in report
    assert "the loop is not pipelined" in report


def test_one_wave_is_not_paired():
    assert "multicast declined: the tiles are one wave" in said(matmul(2048, 2048, 2048, tile=WIDE))
    assert "that multicast" in said(matmul(4096, 4096, 2048, tile=WIDE))
    assert "multicast declined: the product is short" in said(matmul(4096, 4096, 512, tile=WIDE))


def test_attention_that_outgrows_the_cache_keeps_its_keys_there():
    hint = "q leaves the cache first, once it is read"
    assert hint in said(attention(1024, 512, 256, True)) and hint not in said(attention(40, 512, 256, True))


def test_the_tiles_of_a_line_are_taken_in_one_turn():
    tiles = UnevenTiles(ir.TileScheduler("persistent", uneven_axis=0, workers=8), [*map(ir.const, (4, 8, 1))])
    turn, worker = ir.var("turn"), ir.var("worker")
    (names, (_, line, _)), values = tiles.place(turn, worker, ir.const(8)), {turn: np.c_[:4], worker: np.arange(8)}
    for name in ir.find(names, ir.Let):
        values[name.var] = ir.evaluate(name.value, values)
    assert ir.evaluate(line, values).tolist() == [[first] * 4 + [first + 2] * 4 for first in (0, 1, 4, 5)]


@pytest.mark.parametrize("shrinks", [False, True])
def test_each_uneven_tile_is_dealt_once(shrinks):
    sizes = length, across, others, worker, workers, turn = [*map(ir.var, ("length", "y", "z", "worker", "n", "turn"))]
    scheduler = ir.TileScheduler("persistent", uneven_axis=0, workers=7, starts_longest=shrinks)
    tiles = UnevenTiles(scheduler, [length, across, others])
    turns, (names, place) = tiles.turns(worker, workers), tiles.place(turn, worker, workers)
    for *grid, count in itertools.product((1, 2, 3, 6, 9), (1, 3, 14), (1, 2), (1, 4, 7)):
        values = dict(zip(sizes, (*grid, np.arange(count)[:, None], count, np.arange(math.prod(grid))), strict=True))
        for name in ir.find((*tiles.names, *names), ir.Let):
            values[name.var] = ir.evaluate(name.value, values)
        is_taken = values[turn] < ir.evaluate(turns, values)
        taken = zip(*(ir.evaluate(index, values)[is_taken].tolist() for index in place), strict=True)
        assert sorted(taken) == list(itertools.product(*map(range, grid)))


def test_narrow_tiles_are_not_paired_along_a_row():
    def report(columns):
        return said(matmul(7 * 128, 36 * columns, 8192, tile=(128, columns, 64)), disabled=frozenset(["retile"]))

    assert "that multicast xs" in report(256)
    assert "; neighbours in a row would share too little" in report(144)


def test_the_paired_axis_runs_fastest_in_a_panel():
    def report(rows):
        return said(matmul(rows, 4096, 4096, tile=WIDE), disabled=frozenset(["retile"]))

    assert "panels of 16 rows, in clusters of 2" in report(32 * 128)
    assert "panels of 8 columns, in clusters of 2" in report(31 * 128)


def by_experts(N, K, axis, has_guard):
    """Each row of tiles, counted by that axis of the grid, looks its expert up."""
    rows = T.dynamic("rows")

    @T.prim_func
    def kernel(
        x: T.Tensor((rows * 128, K), "float16"),
        w: T.Tensor((2, N, K), "float16"),
        experts: T.Tensor(rows, "int32"),
        out: T.Tensor((rows * 128, N), "float32"),
    ):
        with T.Kernel(*(N // 256, rows)[:: 1 if axis else -1], threads=256) as block:
            row, col = block[axis], block[1 - axis]
            xs, ws = T.alloc_shared((128, 64), "float16"), T.alloc_shared((256, 64), "float16")
            acc = T.alloc_fragment((128, 256), "float32")
            if not has_guard or experts[row] >= 0:
                T.clear(acc)
                for step in T.Pipelined(K // 64, num_stages=2):
                    T.copy(x[row * 128, step * 64], xs)
                    T.copy(w[experts[row], col * 256, step * 64], ws)
                    T.gemm(xs, ws, acc, transpose_B=True)
                T.copy(acc, out[row * 128, col * 256])

    return kernel


@pytest.mark.parametrize("has_guard", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_experts_get_panels_only_where_a_row_is_wide_and_outgrows_the_cache(axis, has_guard):
    panels = f"panels of 7 {'rows' if axis else 'columns'}"
    assert panels in said(by_experts(14336, 4096, axis, has_guard))
    assert panels not in said(by_experts(14336, 512, axis, has_guard))
    assert panels not in said(by_experts(4096, 14336, axis, has_guard))
    assert panels not in said(by_experts(14336, 4096, axis, has_guard), disabled=frozenset(["rasterization"]))


@pytest.mark.parametrize(("axis", "has_guard"), [(0, True), (1, True), (0, False)])
def test_panels_of_experts_give_each_tile_once(axis, has_guard):
    target, configs = replace(registry().resolve("sm_90"), cache_bytes=0), {"tilecore.persistent_blocks": 4}
    kernel = tilecore.compile(by_experts(512, 128, axis, has_guard), target=target, pass_configs=configs)
    assert "panels of 7" in kernel.explain()
    experts = [0, 0, 0, 1, -has_guard, 1, 1, 1, -has_guard]
    x, w = whole((9 * 128, 128), "float16"), whole((2, 512, 128), "float16", seed=1)
    out = poisoned((9 * 128, 512), "float32", kernel.device)
    kernel(*(each.to(kernel.device) for each in (x, w, torch.tensor(experts).int())), out)
    for found, part, expert in zip(out.split(128), x.split(128), experts, strict=True):
        if expert < 0:
            assert_untouched(found)
        else:
            assert_exact(found, part.double() @ w[expert].double().T)


def test_stream_k_is_for_a_last_wave_that_is_mostly_idle():
    def report(rows):
        return said(matmul(rows * 128, 22 * 256, 16384, tile=WIDE), disabled=frozenset(["retile"]))

    assert "with stream-K" in report(14)  # 2 1/3 waves
    assert "stream_k declined: the last wave leaves too little idle" in report(16)  # 2 2/3


def test_one_fence_serves_a_release_and_a_product():
    @T.prim_func
    def shifted(x: T.Tensor((5, 64), "float16"), w: T.Tensor((5, 64, 64), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            row, (made, ws) = T.alloc_shared(64, "float16"), (T.alloc_shared((64, 64), "float16") for _ in range(2))
            held, acc = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for step in T.Pipelined(5, num_stages=2):
                T.copy(x[step, :], row)
                T.copy(w[step, :, :], ws)
                for i, j in T.Parallel(64, 64):
                    held[i, j] = row[j] + i % 3
                T.copy(held, made)
                T.gemm(made, ws, acc)
            T.copy(acc, out)

    kernel, out = tilecore.compile(shifted, target="sm_90"), poisoned((64, 64), "float32", "cpu")
    x, w = whole((5, 64), "float16"), whole((5, 64, 64), "float16", seed=1)
    kernel(x, w, out)
    assert_exact(out, ((x.double()[:, None] + torch.arange(64)[:, None] % 3) @ w.double()).sum(0))
    assert kernel.get_kernel_source().count(" fence_proxy_async();") == 1


@pytest.mark.parametrize(("size", "depth"), [(4096, 5), (16384, 3)])
def test_two_ctas_an_sm_deepen_their_rings_only_on_small_inputs(size, depth):
    program = matmul(size, size, size, tile=(128, 128, 32), stages=3, threads=128)
    assert f"by TMA, {depth} deep" in said(program, disabled=frozenset(["retile"]))


@pytest.mark.parametrize("off", [[], ["warp_specialization"]], ids=["producer", "queue"])
@pytest.mark.parametrize(("rows", "inner", "depth"), [(256, 4096, 8), (256, 1024, 4), (1024, 4096, 4), (8192, 4096, 2)])
def test_the_fewer_the_ctas_the_deeper_their_rings(off, rows, inner, depth):
    program = matmul(rows, 1024, inner, tile=(64, 64, 64), stages=2, threads=128)
    assert f", {depth} deep" in said(program, disabled=frozenset(["retile", *off]))


@pytest.mark.parametrize(
    ("tiles", "resident", "launched"), [(200, 132, 100), (384, 264, 264), (500, 264, 250), (150, 264, 150), (9, 4, 3)]
)
def test_a_persistent_grid_is_as_small_as_leaves_the_sms_balanced(tiles, resident, launched):
    grid = ir.const(tiles), ir.const(1), ir.const(1)
    assert ir.evaluate(count_launched(ir.TileScheduler("persistent"), grid, ir.const(resident), 132), {}) == launched
