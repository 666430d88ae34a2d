"""Which of a program's own signals order its roles and blocks, and what must be complete before each."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole

pytestmark = pytest.mark.needs("named_barriers")


def flags(count, device):
    return guarded(torch.zeros(count, dtype=torch.int32), device)


@pytest.mark.parametrize("ids", [(1, 2), (3, 3)])
@pytest.mark.parametrize("trips", [1, 3])
def test_barriers_within_roles_leave_them_in_program_order(build, device, ids, trips):
    @T.prim_func
    def kernel(a: T.Tensor(128), out: T.Tensor(128)):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared(128, "float32")
            with T.ws(1):
                for trip in range(trips):
                    T.sync_threads(ids[0], 128)
                    for i in T.Parallel(128):
                        tile[i] = a[i] + trip
                    T.sync_threads(ids[0], 128)
            with T.ws(0):
                T.sync_threads(ids[1], 128)
                for i in T.Parallel(128):
                    out[i] = tile[127 - i]

    a = whole((128,), "float32", 99)
    build(kernel)(guarded(a, device), out := poisoned(128, "float32", device))
    assert_exact(out, a.flip(0) + trips - 1)


@pytest.mark.needs("mbarrier")
def test_roles_with_an_mbarrier_each_stay_in_program_order(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((2, 128)), out: T.Tensor(128)):
        with T.Kernel(1, threads=256):
            bars = T.alloc_barrier([128, 128])
            for group in [1, 0]:
                with T.ws(group):
                    if group == 1:
                        T.copy(a[1, :], out)
                    T.barrier_arrive(bars[group])
                    T.barrier_wait(bars[group], 0)
                    if group == 0:
                        for i in T.Parallel(128):
                            out[i] *= a[0, i]

    a = whole((2, 128), "float32", 99)
    build(kernel)(guarded(a, device), out := poisoned(128, "float32", device))
    assert_exact(out, a.prod(0))


@pytest.mark.needs("mbarrier")
def test_two_consumers_come_before_their_producer(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((5, 32, 32)), out: T.Tensor((2, 32, 32))):
        with T.Kernel(1, threads=384):
            slot, full, empty = T.alloc_shared((32, 32), "float32"), T.alloc_barrier(128), T.alloc_barrier(256)
            for group in [0, 1]:
                total, staged = T.alloc_fragment((32, 32), "float32"), T.alloc_shared((32, 32), "float32")
                with T.ws(group):
                    T.fill(total, group)
                    for step in range(5):
                        T.barrier_wait(full, step % 2)
                        for i, j in T.Parallel(32, 32):
                            total[i, j] += slot[j, i]
                        T.barrier_arrive(empty)
                    T.copy(total, staged)
                    T.copy(staged, out[group, :, :])
            with T.ws(2):
                for step in range(5):
                    T.barrier_wait(empty, 1 - step % 2)
                    T.copy(a[step, :, :], slot)
                    T.barrier_arrive(full)

    a = whole((5, 32, 32), "float32", 99)
    build(kernel)(guarded(a, device), out := poisoned((2, 32, 32), "float32", device))
    assert_exact(out, a.sum(0).T + torch.arange(2)[:, None, None])


@pytest.mark.needs("clusters")
@pytest.mark.parametrize("size", [1, 2])
def test_roles_pass_a_tensor_at_the_clusters_barrier(build, device, size):
    @T.prim_func
    def kernel(a: T.Tensor((2, 64, 64)), middle: T.Tensor((2, 64, 64)), out: T.Tensor((2, 64, 64))):
        with T.ClusterKernel(2, cluster_dims=size, threads=256) as block:
            tile = T.alloc_shared((64, 64), "float32")
            with T.ws(0):
                T.copy(a[block, :, :], tile)
                T.copy(tile, middle[block, :, :])
                T.cluster_sync()
            with T.ws(1):
                T.cluster_sync()
                for i, j in T.Parallel(64, 64):
                    out[block, j, i] = middle[block, i, j]

    a, (middle, out) = whole((2, 64, 64), "float32", 99), (poisoned((2, 64, 64), "float32", device) for _ in range(2))
    build(kernel)(guarded(a, device), middle, out)
    assert_exact(out, a.mT)


@pytest.mark.needs("clusters")
def test_one_role_stores_and_after_a_barrier_another_tells_the_peer(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((2, 64, 64)), out: T.Tensor((64, 64))):
        with T.ClusterKernel(2, cluster_dims=2, threads=256) as rank:
            tile, turn = T.alloc_shared((64, 64), "float32"), T.alloc_cluster_barrier(128)
            T.copy(a[rank, :, :], tile)
            if rank == 1:
                T.barrier_wait(turn, 0)
            with T.ws(1):
                T.copy(tile, out)
            T.sync_threads()
            with T.ws(0):
                if rank == 0:
                    T.mbarrier_arrive(turn, 1)

    a = whole((2, 64, 64), "float32", 99)
    build(kernel)(guarded(a, device), out := poisoned((64, 64), "float32", device))
    assert_exact(out, a[1])


@pytest.mark.needs("clusters")
@pytest.mark.calls("copy_cluster")
def test_a_role_returns_between_the_halves_of_the_clusters_barrier(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((2, 128)), out: T.Tensor((2, 128))):
        with T.ClusterKernel(2, cluster_dims=2, threads=256) as rank:
            (mine, theirs), landed = (T.alloc_shared(128, "float32") for _ in range(2)), T.alloc_cluster_barrier(1)
            T.cluster_arrive()
            if T.get_thread_binding() >= 128:
                return
            T.cluster_wait()
            T.copy(a[rank, :], mine)
            T.copy_cluster(mine, theirs, dst_block=1 - rank, remote_barrier=landed)
            T.barrier_wait(landed, 0)
            T.copy(theirs, out[rank, :])

    a = whole((2, 128), "float32", 99)
    build(kernel)(guarded(a, device), out := poisoned((2, 128), "float32", device))
    assert_exact(out, a.flip(0))


@pytest.mark.parametrize(
    "to", ["role", pytest.param("peer", marks=[pytest.mark.needs("clusters"), pytest.mark.calls("copy_cluster")])]
)
def test_a_flag_in_a_tensor_passes_a_tile(build, device, to):
    @T.prim_func
    def kernel(a: T.Tensor((2, 512)), ready: T.Tensor(2, "int32"), out: T.Tensor((2, 512))):
        with T.Kernel(2, threads=256, cluster_dims=2 if to == "peer" else None) as block:
            mine, passed = (T.alloc_shared(512, "float32") for _ in range(2))
            thread = T.get_thread_binding()
            if thread < 128:
                T.copy(a[block if to == "peer" else 1 - block, :], mine if to == "peer" else passed)
                if to == "peer":
                    T.copy_cluster(mine, passed, dst_block=1 - block)
                if thread == 0:
                    T.atomic_store(ready[1 - block if to == "peer" else block], 1, "release")
            else:
                if thread == 128:
                    while T.atomic_load(ready[block], "acquire") == 0:
                        pass
                for i in T.Parallel(512):
                    out[block, i] = passed[511 - i]

    a = whole((2, 512), "float32", 99)
    build(kernel)(guarded(a, device), flags(2, device), out := poisoned((2, 512), "float32", device))
    assert_exact(out, a.flip(0, 1))


@pytest.mark.parametrize("how", ["load", "add"])
def test_a_threads_acquire_orders_atomics_on_the_rest_of_the_flags_tensor(build, device, how):
    @T.prim_func
    def kernel(words: T.Tensor(65, "int32"), out: T.Tensor(64, "int32")):
        with T.Kernel(2, threads=64) as block:
            thread = T.get_thread_binding()
            if block == 1:
                T.atomic_store(words[thread], thread + 7)
                if thread == 0:
                    T.atomic_store(words[64], 1, "release")
            else:
                if thread == 0:
                    while T.atomic_load(words[64], "acquire") == 0:
                        pass
                if how == "load":
                    out[thread] = T.atomic_load(words[thread], "relaxed")
                else:
                    out[thread] = T.atomic_add(words[thread], 1, return_prev=True)

    build(kernel)(flags(65, device), out := poisoned(64, "int32", device))
    assert_exact(out, torch.arange(64) + 7)


def test_an_iteration_releases_what_it_read_for_a_broadcast(build, device):
    @T.prim_func
    def kernel(scales: T.Tensor(8), taken: T.Tensor(8, "int32"), out: T.Tensor((8, 256))):
        with T.Kernel(2, threads=128) as block:
            own, rows = T.alloc_fragment(8, "float32"), T.alloc_fragment((8, 256), "float32")
            if block == 0:
                for i in T.Parallel(8):
                    own[i] = scales[i]
                    T.atomic_store(taken[i], 1, "release")
                for i, j in T.Parallel(8, 256):
                    rows[i, j] = own[i] * j
                T.copy(rows, out)
            else:
                for i in T.Parallel(8):
                    while T.atomic_load(taken[i], "acquire") == 0:
                        pass
                    scales[i] = -1

    scales = whole((8,), "float32", 99)
    build(kernel)(guarded(scales.clone(), device), flags(8, device), out := poisoned((8, 256), "float32", device))
    assert_exact(out, scales[:, None] * torch.arange(256))


@pytest.mark.needs("extern")
def test_a_bounded_loop_of_relaxed_loads_waits_for_an_outside_flag(build):
    @T.prim_func
    def kernel(a: T.Tensor((64, 512), "float16"), ready: T.Tensor(1, "int32"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for _ in range(1000):
                if T.atomic_load(ready[0], "relaxed") != 0:
                    break
            T.call_extern("handle", "__threadfence")
            for part in T.Pipelined(8, num_stages=3):
                T.copy(a[0, part * 64], tile)
                T.gemm(tile, tile, acc, clear_accum=part == 0)
            T.copy(acc, out)

    source = build(kernel).get_kernel_source()
    assert "__restrict__ a" not in source and "// producer" not in source
