"""Hand schedules with one mistake each, which the emulator must name. They could hang a GPU, so none gets one."""

import re

import pytest
import torch

import tilecore.language as T
from tilecore.errors import EmulationError

from .harness import assert_exact, guarded, poisoned, whole


def check_report(kernel, tensors, kind, *lines):
    """`kind` is a pattern for the report's own words. Each of `lines` begins a line of this file that it quotes."""
    with pytest.raises(EmulationError) as caught:
        kernel(*tensors)
    report = str(caught.value)
    assert re.search(kind, re.sub(r"\n {6}.*", "", report), re.S), report
    quoted = re.findall(r"test_schedule_mistakes\.py:\d+:\n +(.*)", report)
    assert [line for line in lines if not any(each.startswith(line) for each in quoted)] == [], report


def ring(mistake):
    """Two warps load tiles by TMA into a ring of two slots, and a warpgroup multiplies them."""
    loaders = {"count too high": 96, "count too low": 32}.get(mistake, 64)

    @T.prim_func
    def kernel(a: T.Tensor((64, 96), "float16"), b: T.Tensor((96, 64), "float16"), c: T.Tensor((64, 64))):
        with T.Kernel(1, threads=192):
            a_ring = T.alloc_shared((2, 64, 16), "float16")
            b_ring = T.alloc_shared((2, 16, 64), "float16")
            accumulator = T.alloc_fragment((64, 64), "float32")
            full = T.alloc_barrier([loaders] * 2)
            empty = T.alloc_barrier([128] * 2)
            if T.get_thread_binding() < 128:
                for step in range(6):
                    slot, parity = step % 2, 0 if mistake == "parity never flips" else step // 2 % 2
                    if mistake != "no wait for the data":
                        T.barrier_wait(full[slot], parity)
                    if mistake == "release before the product":
                        T.mbarrier_arrive(empty[slot])
                    T.wgmma_gemm(a_ring[slot, :, :], b_ring[slot, :, :], accumulator, clear_accum=step == 0)
                    T.wait_wgmma(1 if mistake == "release in flight" else 0)
                    if mistake != "release before the product":
                        T.barrier_arrive(empty[slot])
                T.wait_wgmma(0)
                T.copy(accumulator, c)
            else:
                for step in range(6):
                    slot, parity = step % 2, (step // 2 + (mistake != "first parity")) % 2
                    if mistake != "no wait for the slot":
                        T.barrier_wait(empty[slot], parity)
                    if mistake == "too many bytes":
                        T.mbarrier_expect_tx(full[slot], 16)
                    T.tma_copy(a[0, step * 16], a_ring[slot, :, :], barrier=full[slot])
                    T.tma_copy(b[step * 16, 0], b_ring[slot, :, :], barrier=full[slot])
                    T.barrier_arrive(full[slot])

    return kernel


def operands():
    return whole((64, 96), "float16"), whole((96, 64), "float16", seed=1), poisoned((64, 64), "float32", "cpu")


@pytest.mark.needs("wgmma")
def test_the_ring_is_right_in_any_order_of_threads(build, monkeypatch):
    kernel = build(ring(None))
    for seed in range(4):
        monkeypatch.setenv("TILECORE_EMULATOR_SEED", str(seed))
        a, b, c = operands()
        kernel(a, b, c)
        assert_exact(c, a.float() @ b.float())


WAIT_FULL, WAIT_EMPTY = "T.barrier_wait(full", "T.barrier_wait(empty"
ARRIVE_FULL, ARRIVE_EMPTY = "T.barrier_arrive(full", "T.barrier_arrive(empty"
LOAD, PRODUCT = "T.tma_copy", "T.wgmma_gemm"
IN_THE_RING = {
    "count too high": (
        r"deadlock.*threads 0 to 127 of block 0: waiting for mbarrier full\[0\] .* lacks 32 of 96 arrivals"
        r".*the arrival count is too high. full\[0\] needs 96 arrivals, and gets 64",
        *(WAIT_FULL, ARRIVE_FULL),
    ),
    "count too low": (r"(?=.*32 arrivals on full\[0\]).*the arrival count is too low", ARRIVE_FULL),
    "too many bytes": (r"deadlock.*full\[0\] .* 1024 bytes.*wrong byte count", WAIT_FULL),
    "first parity": (r"deadlock.*threads 128 to 191 .* empty\[0\] with parity 0.*wrong parity", WAIT_FULL, WAIT_EMPTY),
    "parity never flips": (r"wrong parity. A wait on full\[0\] with parity 0 passes at once", WAIT_FULL),
    "no wait for the data": (r"race on [ab]_ring.*a wait is missing.* full\[0\]", LOAD, PRODUCT),
    "no wait for the slot": (r"full\[0\].*a wait is missing.*a slot is refilled too early", ARRIVE_FULL),
    "release before the product": (
        r"a slot is refilled too early.*an arrival on empty\[0\] that comes before the read",
        *(LOAD, PRODUCT, "T.mbarrier_arrive(empty"),
    ),
    "release in flight": (
        r"refilled too early. A wait is missing before the arrival on empty\[0\], when a WGMMA is still in flight",
        *(LOAD, PRODUCT, ARRIVE_EMPTY),
    ),
}


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize("mistake", IN_THE_RING)
def test_a_mistake_in_the_ring(build, mistake):
    check_report(build(ring(mistake)), operands(), *IN_THE_RING[mistake])


@pytest.mark.needs("wgmma")
def test_an_accumulator_is_read_in_flight(build):
    @T.prim_func
    def kernel(a: T.Tensor((64, 96), "float16"), b: T.Tensor((96, 64), "float16"), c: T.Tensor((64, 64))):
        with T.Kernel(1):
            a_tile, b_tile = T.alloc_shared((64, 96), "float16"), T.alloc_shared((96, 64), "float16")
            accumulator = T.alloc_fragment((64, 64), "float32")
            T.copy(a, a_tile)
            T.copy(b, b_tile)
            T.wgmma_gemm(a_tile, b_tile, accumulator, clear_accum=True)
            T.copy(accumulator, c)
            T.wait_wgmma(0)

    kind = "accumulator is touched while a WGMMA still uses it: a wait is missing"
    check_report(build(kernel), operands(), kind, PRODUCT, "T.copy(accumulator")


@pytest.mark.needs("wgmma")
def test_only_one_warp_waits_for_a_products_operands(build):
    @T.prim_func
    def kernel(a: T.Tensor((64, 96), "float16"), b: T.Tensor((96, 64), "float16"), c: T.Tensor((64, 64))):
        with T.Kernel(1):
            a_tile, b_tile = T.alloc_shared((64, 96), "float16"), T.alloc_shared((96, 64), "float16")
            accumulator, full = T.alloc_fragment((64, 64), "float32"), T.alloc_barrier(128)
            T.tma_copy(a, a_tile, barrier=full)
            T.tma_copy(b, b_tile, barrier=full)
            T.barrier_arrive(full)
            if T.get_thread_binding() < 32:
                T.barrier_wait(full, 0)
            T.gemm(a_tile, b_tile, accumulator, clear_accum=True)
            T.copy(accumulator, c)

    compiled = build(kernel, pass_configs={"tl.disable_thread_storage_sync": True})
    check_report(compiled, operands(), r"a wait is missing. A TMA load completes on full\[0\]", LOAD, "T.gemm")


@pytest.mark.needs("cp.async")
def test_a_cp_async_group_is_left_in_flight(build):
    @T.prim_func
    def kernel(a: T.Tensor((2, 512)), out: T.Tensor((512,))):
        with T.Kernel(1):
            first = T.alloc_shared((512,), "float32")
            second = T.alloc_shared((512,), "float32")
            T.async_copy(a[0, :], first)
            T.async_copy(a[1, :], second)
            T.ptx_wait_group(1)
            for i in T.Parallel(512):
                out[i] = first[i] + second[i]

    kind = r"race on second.*a wait is missing. cp\.async is still in flight"
    check_report(build(kernel), (torch.ones(2, 512), torch.empty(512)), kind, "T.async_copy(a[1", "out[i] =")


@pytest.mark.needs("tma")
def test_the_source_of_a_tma_store_is_overwritten(build):
    @T.prim_func
    def kernel(out: T.Tensor((16, 32))):
        with T.Kernel(1):
            tile = T.alloc_shared((8, 32), "float32")
            for step in range(2):
                T.fill(tile, step)
                T.tma_copy(tile, out[step * 8, 0])
            T.tma_store_wait()

    kind = "race on tile.*a wait is missing.* TMA store"
    check_report(build(kernel), [torch.empty(16, 32)], kind, LOAD, "T.fill")


@pytest.mark.needs("mbarrier")
def test_a_waiter_that_can_be_lapped(build):
    """Whichever runs first, nothing stops the signaller from completing two phases before the waiter looks."""

    @T.prim_func
    def kernel(out: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=64):
            tick = T.alloc_barrier(32)
            if T.get_thread_binding() < 32:
                for step in range(2):
                    T.barrier_wait(tick, step)
                    out[step] = step
            else:
                for _ in range(2):
                    T.barrier_arrive(tick)
                    T.sync_threads()

    kind, out = r"a waiter on tick\[0\] can be lapped.*a wait is missing", torch.empty(2, dtype=torch.int32)
    check_report(build(kernel), [out], kind, "T.barrier_wait(tick", "T.barrier_arrive(tick")


def refilled(frees_by):
    """One warp reads a tile with ordinary loads, and another then refills it by TMA. Neither has a proxy fence."""

    @T.prim_func
    def kernel(a: T.Tensor((2, 32)), flag: T.Tensor((1,), "int32"), out: T.Tensor((2, 32))):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((32,), "float32")
            full = T.alloc_barrier(32)
            empty = T.alloc_barrier(32)
            t = T.get_thread_binding()
            if t < 32:
                for step in range(2):
                    T.barrier_wait(full, step)
                    out[step, t] = tile[31 - t]
                    if frees_by == "mbarrier":
                        T.barrier_arrive(empty)
                    else:
                        T.atomic_add(flag[0], 1, memory_order="release")
            else:
                for step in range(2):
                    if frees_by == "mbarrier":
                        T.barrier_wait(empty, 1 - step)
                    else:
                        while T.atomic_load(flag[0], memory_order="acquire") < 32 * step:
                            pass
                    T.tma_copy(a[step, :], tile, barrier=full)
                    T.barrier_arrive(full)

    return kernel


@pytest.mark.needs("tma")
def test_the_compiler_adds_the_proxy_fence_before_an_arrival(build, device):
    a, out = whole((2, 32), "float32", 99), poisoned((2, 32), "float32", device)
    build(refilled("mbarrier"))(guarded(a, device), guarded(torch.zeros(1, dtype=torch.int32), device), out)
    assert_exact(out, a.flip(1))


@pytest.mark.needs("tma")
def test_a_proxy_fence_is_missing_where_the_compiler_sees_no_signal(build):
    tensors = torch.rand(2, 32), torch.zeros(1, dtype=torch.int32), torch.empty(2, 32)
    kind = r"a proxy fence is missing on tile: a read comes before a write by a TMA load on full\[0\]"
    check_report(build(refilled("flag")), tensors, kind, "out[step, t] =", LOAD)


@pytest.mark.needs("named_barriers")
def test_a_deadlock_says_who_waits_for_what(build):
    @T.prim_func
    def kernel(out: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=192):
            t = T.get_thread_binding()
            if t < 64:
                T.sync_threads(3, 128)
            elif t < 160:
                T.sync_threads(4, 128)
            out[0] = 1

    kind = (
        r"^deadlock[^\n]*\n  threads 0 to 63 of block 0: waiting for named barrier 3 \(it lacks 64 of 128 threads\)"
        r"[^\n]*\n  threads 64 to 159 of block 0: waiting for named barrier 4 \(it lacks 32 of 128 threads\)"
        r"[^\n]*\n  threads 160 to 191 of block 0: exited"
    )
    check_report(build(kernel), [torch.empty(1, dtype=torch.int32)], kind, "T.sync_threads(3", "T.sync_threads(4")


@pytest.mark.needs("clusters")
def test_a_multicast_does_not_wait_for_the_peers_readers(build):
    @T.prim_func
    def kernel(a: T.Tensor((2, 32)), out: T.Tensor((2, 2, 32))):
        with T.ClusterKernel(2, cluster_dims=2, threads=32) as block:
            tile = T.alloc_shared((32,), "float32")
            full = T.alloc_cluster_barrier(32)
            t = T.get_thread_binding()
            for step in range(2):
                T.tma_copy(a[step, :], tile, barrier=full, cluster_mask=0b11)
                T.barrier_arrive(full)
                T.barrier_wait(full, step)
                out[block, step, t] = tile[t]

    kind = "race on tile.*a slot is refilled too early"
    check_report(build(kernel), (torch.rand(2, 32), torch.empty(2, 2, 32)), kind, LOAD)
