"""A pipelined loop in a program that also schedules itself is planned around what the program does."""

import pytest
import torch

import tilecore.language as T
from tilecore.runtime.plugins import registry

from .harness import assert_exact, guarded, poisoned, whole

pytestmark = pytest.mark.needs("named_barriers")
STEPS = 5


def weighted(rows):
    return (rows.flip(-1) * torch.arange(1, len(rows) + 1)[:, None]).sum(0)


@T.macro
def weigh(x, out, stages):
    """out = weighted(x), through a tile that a team needs barriers for."""
    tile, acc = T.alloc_shared(256, "int32"), T.alloc_fragment(256, "int32")
    T.clear(acc)
    for step in T.Pipelined(STEPS, num_stages=stages):
        T.copy(x[step, :], tile)
        for i in T.Parallel(256):
            acc[i] += tile[255 - i] * (step + 1)
    T.copy(acc, out)


def run(kernel, device):
    x, y = (whole((STEPS, 256), "int32", 1000, seed) for seed in (0, 1))
    outputs = [poisoned(256, "int32", device) for _ in range(2)]
    kernel(guarded(x, device), guarded(y, device), *outputs)
    return x, y, *outputs


def pipelines_in(kernel):
    return sum(kernel.explain().count(sign) for sign in ("cp.async loads", "one iteration ahead"))


Rows, Row = T.Tensor((STEPS, 256), "int32"), T.Tensor(256, "int32")


@pytest.mark.parametrize("split", [pytest.param(128, marks=pytest.mark.smoke), 32])
def test_each_role_pipelines_its_own_loop(build, device, target, split):
    @T.prim_func
    def kernel(x: Rows, y: Rows, first: Row, second: Row):
        with T.Kernel(1, threads=256):
            if T.get_thread_binding() < split:
                weigh(x, first, 2)
            else:
                weigh(y, second, 3)

    compiled = build(kernel, pass_configs={"tilecore.disable": ["deepen"]})
    x, y, first, second = run(compiled, device)
    assert_exact(first, weighted(x))
    assert_exact(second, weighted(y))
    has_an_engine = any(registry().hooks.tilecore_load_engines(target=target))
    assert "a producer warp" not in compiled.explain() and (pipelines_in(compiled) > 0) == has_an_engine
    assert "tma" not in target.features or "warp_specialization declined: the program gives" in compiled.explain()
    assert "cp.async" not in target.features or "3 deep" in compiled.explain()


@pytest.mark.needs("cp.async")
@pytest.mark.parametrize("same_threads", [False, True])
def test_a_role_that_counts_its_own_copies_gets_no_others(build, device, same_threads):
    @T.prim_func
    def kernel(x: Rows, y: Rows, first: Row, second: Row):
        with T.Kernel(1, threads=256):
            early, late = (T.alloc_shared(256, "int32") for _ in range(2))
            if T.get_thread_binding() >= 128:
                T.async_copy(y[0, :], early)
                T.async_copy(y[1, :], late)
                if same_threads:
                    weigh(x, first, 3)
                T.ptx_wait_group(1)
                T.copy(early, second)
                T.ptx_wait_group(0)
                for i in T.Parallel(256):
                    second[i] += late[255 - i]
            elif not same_threads:
                weigh(x, first, 3)

    compiled = build(kernel)
    x, y, first, second = run(compiled, device)
    assert_exact(first, weighted(x))
    assert_exact(second, y[0] + y[1].flip(0))
    assert pipelines_in(compiled) == (not same_threads)
    assert ("the program counts the groups of cp.async itself" in compiled.explain()) == same_threads


@pytest.mark.needs("cp.async")
def test_a_copy_that_the_program_starts_stays_where_it_is(build, device):
    @T.prim_func
    def kernel(x: Rows, y: Rows, first: Row, second: Row):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared(256, "int32"), T.alloc_fragment(256, "int32")
            T.clear(acc)
            for step in T.Pipelined(STEPS, num_stages=3):
                T.async_copy(x[step, :], tile)
                T.ptx_wait_group(0)
                for i in T.Parallel(256):
                    acc[i] += tile[255 - i] * (step + 1)
            T.copy(acc, first)

    compiled = build(kernel)
    x, _, first, _ = run(compiled, device)
    assert_exact(first, weighted(x))
    assert "does not run ahead: the program starts and awaits it itself" in compiled.explain()


@pytest.mark.needs("mbarrier")
def test_a_tile_that_one_role_loads_for_another_is_left_alone(build, device):
    @T.prim_func
    def kernel(x: Rows, y: Rows, first: Row, second: Row):
        with T.Kernel(1, threads=256):
            tile, acc = T.alloc_shared(256, "int32"), T.alloc_fragment(256, "int32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            if T.get_thread_binding() < 128:
                for step in T.Pipelined(STEPS, num_stages=3):
                    T.barrier_wait(empty, (step + 1) % 2)
                    T.copy(x[step, :], tile)
                    T.barrier_arrive(full)
            else:
                T.clear(acc)
                for step in T.serial(STEPS):
                    T.barrier_wait(full, step % 2)
                    for i in T.Parallel(256):
                        acc[i] += tile[255 - i] * (step + 1)
                    T.barrier_arrive(empty)
                T.copy(acc, first)
                weigh(y, second, 2)

    compiled = build(kernel)
    x, y, first, second = run(compiled, device)
    assert_exact(first, weighted(x))
    assert_exact(second, weighted(y))
    assert "or in another role" in compiled.explain() and pipelines_in(compiled) == 1


@pytest.mark.needs("tma")
def test_a_loop_that_tma_cannot_feed_is_pipelined_beside_one_that_it_does(build, device):
    @T.prim_func
    def kernel(x: Rows, y: T.Tensor((STEPS, 257), "int32"), first: Row, second: Row):
        with T.Kernel(1, threads=128):
            weigh(x, first, 2)
            weigh(y[:, 1:], second, 3)

    x, y = whole((STEPS, 256), "int32", 1000), whole((STEPS, 257), "int32", 1000, 1)
    compiled, first, second = build(kernel), poisoned(256, "int32", device), poisoned(256, "int32", device)
    compiled(guarded(x, device), guarded(y, device), first, second)
    assert_exact(first, weighted(x))
    assert_exact(second, weighted(y[:, 1:]))
    assert "a producer warp" in compiled.explain() and pipelines_in(compiled) == 1


@pytest.mark.needs("tma")
def test_a_stage_is_not_refilled_before_the_programs_wait_for_its_store(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((STEPS, 32, 32)), out: T.Tensor((STEPS, 32, 32))):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((32, 32), "float32")
            for step in T.Pipelined(STEPS, num_stages=2):
                T.tma_store_wait()
                T.copy(a[step, :, :], tile)
                T.tma_copy(tile, out[step, :, :])
            T.tma_store_wait()

    a = whole((STEPS, 32, 32), "float32", 99)
    build(kernel)(guarded(a, device), out := poisoned((STEPS, 32, 32), "float32", device))
    assert_exact(out, a)


@pytest.mark.needs("tma")
def test_a_tile_keeps_its_bytes_if_a_break_skips_the_wait_for_its_store(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((3, 32, 32)), out: T.Tensor((3, 32, 32)), last: T.int32):
        with T.Kernel(1, threads=128):
            leaving, other = (T.alloc_shared((32, 32), "float32") for _ in range(2))
            for step in range(3):
                T.copy(a[step, :, :], leaving)
                T.tma_copy(leaving, out[step, :, :])
                if step == last:
                    break
                T.tma_store_wait()
            T.copy(a[2, :, :], other)
            for i, j in T.Parallel(32, 32):
                out[2, j, i] = other[j, i]
            T.tma_store_wait()

    a = whole((3, 32, 32), "float32", 99)
    build(kernel)(guarded(a, device), out := poisoned((3, 32, 32), "float32", device), 1)
    assert_exact(out, a)


@pytest.mark.needs("clusters")
def test_a_block_that_skips_its_product_still_loads_for_its_peer(build, device):
    @T.prim_func
    def kernel(
        a: T.Tensor((64, 128), "float16"), w: T.Tensor((32, 64), "float16"), out: T.Tensor((64, 64)), on: T.int32
    ):
        with T.ClusterKernel(2, cluster_dims=2) as rank:
            tile, weights = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            acc, landed = T.alloc_fragment((64, 64), "float32"), T.alloc_barrier(128)
            T.tma_copy(w, weights, barrier=landed, cluster_mask=0b11)
            T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            if rank == on:
                T.clear(acc)
                for step in T.Pipelined(4, num_stages=2):
                    T.copy(a[0, step * 32], tile)
                    T.gemm(tile, weights, acc)
                T.copy(acc, out)

    a, w = whole((64, 128), "float16"), whole((32, 64), "float16", seed=1)
    build(kernel)(guarded(a, device), guarded(w, device), out := poisoned((64, 64), "float32", device), 1)
    assert_exact(out, a.float() @ w.float().repeat(4, 1))


@pytest.mark.needs("mbarrier")
def test_readers_that_rely_on_one_stage_to_keep_in_step_get_no_more(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((STEPS, 32)), out: T.Tensor((STEPS - 1, 32))):
        with T.Kernel(1, threads=96):
            slot, earlier = T.alloc_shared(32, "float32"), T.alloc_shared((2, 32), "float32")
            full, empty, thread = T.alloc_barrier(32), T.alloc_barrier(64), T.get_thread_binding()
            for step in T.Pipelined(STEPS, num_stages=3):
                if thread < 32:
                    T.barrier_wait(empty, (step + 1) % 2)
                    T.copy(a[step, :], slot)
                    T.barrier_arrive(full)
                elif thread < 64:
                    T.barrier_wait(full, step % 2)
                    earlier[step % 2, thread - 32] = slot[thread - 32]
                    T.barrier_arrive(empty)
                else:
                    T.barrier_wait(full, step % 2)
                    if step > 0:
                        out[step - 1, thread - 64] = slot[thread - 64] - earlier[1 - step % 2, thread - 64]
                    T.barrier_arrive(empty)

    a = whole((STEPS, 32), "float32", 99)
    build(kernel)(guarded(a, device), out := poisoned((STEPS - 1, 32), "float32", device))
    assert_exact(out, a.diff(dim=0))


@pytest.mark.needs("wgmma")
def test_an_accumulator_is_converted_only_after_the_wait_in_the_loop(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((64, 64), "float16"), out: T.Tensor((2, 64, 64))):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            T.wgmma_gemm(tile, tile, acc, clear_accum=True)
            for step in range(2):
                T.wait_wgmma(0)
                for i, j in T.Parallel(64, 64):
                    out[step, i, j] = acc[i, j] - acc[j, i]

    a = whole((64, 64), "float16")
    build(kernel)(guarded(a, device), out := poisoned((2, 64, 64), "float32", device))
    square = a.float() @ a.float()
    assert_exact(out, (square - square.T).expand(2, 64, 64))
