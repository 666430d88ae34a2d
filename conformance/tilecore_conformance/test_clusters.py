"""Clusters of blocks: ranks, their barrier, remote arrivals, multicast, and copies between blocks."""

import re

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, guarded, poisoned, whole


@pytest.mark.calls("block_rank_in_cluster")
def test_ranks_count_along_x_first(build, device):
    @T.prim_func
    def kernel(out: T.Tensor((2, 4, 4), "int32")):
        with T.ClusterKernel(4, 4, 2, cluster_dims=(2, 2, 2), threads=32) as (x, y, z):
            out[z, y, x] = T.block_rank_in_cluster()

    build(kernel)(out := poisoned((2, 4, 4), "int32", device))
    assert_exact(out, torch.arange(8).view(2, 2, 2).repeat(1, 2, 2))


@pytest.mark.needs("clusters")
@pytest.mark.parametrize("size", [1, 2])
def test_the_cluster_barrier_publishes_stores(build, device, size):
    @T.prim_func
    def kernel(a: T.Tensor((4, 8, 64)), middle: T.Tensor((4, 8, 64)), out: T.Tensor((4, 8, 64))):
        with T.ClusterKernel(4, cluster_dims=size, threads=64) as block:
            tile, peer = T.alloc_shared((8, 64), "float32"), block ^ (size - 1)
            T.cluster_arrive_relaxed()
            T.copy(a[block, :, :], tile)
            T.cluster_wait()
            T.copy(tile, middle[block, :, :])
            T.cluster_sync()
            for i, j in T.Parallel(8, 64):
                tile[i, j] = middle[peer, 7 - i, 63 - j]
            T.cluster_arrive()
            T.copy(tile, out[block, :, :])
            T.cluster_wait()
            T.fill(middle[block, :, :], 5)

    a, (middle, out) = whole((4, 8, 64), "float32", 99), (poisoned((4, 8, 64), "float32", device) for _ in range(2))
    build(kernel)(guarded(a, device), middle, out)
    assert_exact(out, a[torch.arange(4) ^ (size - 1)].flip(1, 2))
    assert_exact(middle, torch.full((4, 8, 64), 5))


def check_product(kernel, device, m, k):
    a, b, c = whole((m, k), "float16"), whole((k, 64), "float16", seed=1), poisoned((m, 64), "float32", device)
    kernel(guarded(a, device), guarded(b, device), c)
    assert_exact(c, a.float() @ b.float())


@pytest.mark.needs("clusters")
def test_a_ring_that_is_filled_by_multicast_and_freed_by_remote_arrivals(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((256, 192), "float16"), b: T.Tensor((192, 64), "float16"), c: T.Tensor((256, 64))):
        with T.ClusterKernel(4, cluster_dims=2, threads=160) as row:
            a_ring, b_ring = T.alloc_shared((2, 64, 32), "float16"), T.alloc_shared((2, 32, 64), "float16")
            accumulator = T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier([32, 32]), T.alloc_cluster_barrier([256, 256])
            if T.get_thread_binding() < 128:
                for step in range(6):
                    T.barrier_wait(full[step % 2], step // 2 % 2)
                    T.gemm(a_ring[step % 2, :, :], b_ring[step % 2, :, :], accumulator, clear_accum=step == 0)
                    T.mbarrier_arrive(empty[step % 2], 0)
                    T.mbarrier_arrive(empty[step % 2], 1)
                T.copy(accumulator, c[row * 64, 0])
            else:
                for step in range(6):
                    T.barrier_wait(empty[step % 2], step // 2 % 2 ^ 1)
                    T.tma_copy(a[row * 64, step * 32], a_ring[step % 2, :, :], barrier=full[step % 2])
                    T.tma_copy(b[step * 32, 0], b_ring[step % 2, :, :], barrier=full[step % 2], cluster_mask=0b11)
                    T.barrier_arrive(full[step % 2])

    check_product(compiled := build(kernel), device, 256, 192)
    assert "fence.acq_rel.cluster" not in compiled.get_ptx()  # the arrivals pass no data


@pytest.mark.needs("clusters")
def test_a_block_that_returns_early_outlives_its_peers_signal(build, device):
    @T.prim_func
    def kernel(out: T.Tensor((4,), "int32")):
        with T.ClusterKernel(4, cluster_dims=2, threads=32) as block:
            seen = T.alloc_cluster_barrier(32)
            out[block] = block
            if T.block_rank_in_cluster() == 0:
                return
            T.mbarrier_arrive(seen, 0)

    build(kernel)(out := poisoned(4, "int32", device))
    assert_exact(out, [0, 1, 2, 3])


@pytest.mark.needs("clusters")
@pytest.mark.parametrize(("size", "mask"), [(2, 0b11), (4, 0b1010), (2, 0b10)])
def test_copy_cluster_multicasts_in_a_loop(build, device, size, mask):
    @T.prim_func
    def kernel(a: T.Tensor((256, 96), "float16"), b: T.Tensor((96, 64), "float16"), c: T.Tensor((256, 64))):
        with T.ClusterKernel(4, cluster_dims=size) as row:
            a_tile, b_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            accumulator = T.alloc_fragment((64, 64), "float32")
            T.clear(accumulator)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(a[row * 64, step * 32], a_tile)
                T.copy_cluster(b[step * 32, 0], b_tile, cluster_mask=mask)
                T.gemm(a_tile, b_tile, accumulator)
            T.copy(accumulator, c[row * 64, 0])

    check_product(build(kernel), device, 256, 96)


@pytest.mark.needs("clusters")
@pytest.mark.parametrize("options", [{}, {"tl.disable_thread_storage_sync": True}], ids=["automatic", "manual"])
def test_a_roles_multicast_takes_the_lowest_ranks_coordinates(build, device, options):
    @T.prim_func
    def kernel(a: T.Tensor((4, 8, 32)), out: T.Tensor((4, 8, 32))):
        with T.ClusterKernel(4, cluster_dims=4) as block:
            tile = T.alloc_shared((8, 32), "float32")
            if T.get_thread_binding() >= 64:
                T.copy_cluster(a[block, :, :], tile, cluster_mask=0b0110, eviction_policy="evict_first")
                T.copy(tile, out[block, :, :])

    a, out = whole((4, 8, 32), "float32", 99), poisoned((4, 8, 32), "float32", device)
    build(kernel, pass_configs=options)(guarded(a, device), out)
    assert_exact(out, a[[0, 1, 1, 3]])


@pytest.mark.needs("clusters")
@pytest.mark.parametrize(
    ("dtype", "columns", "signals"),
    [("float16", 64, True), ("float32", 6, True), ("int8", 4, True), ("int32", 32, False)],
)
def test_copy_cluster_gathers_in_the_next_block(build, device, dtype, columns, signals):
    @T.prim_func
    def kernel(a: T.Tensor((3, 8, columns), dtype), out: T.Tensor((3, 16, columns), dtype)):
        with T.ClusterKernel(3, cluster_dims=3) as block:
            own, both = T.alloc_shared((8, columns), dtype), T.alloc_shared((16, columns), dtype)
            landed, following = T.alloc_cluster_barrier(1), (T.block_rank_in_cluster() + 1) % 3
            T.copy(a[block, :, :], own)
            T.copy(own, both[:8, :])
            T.copy_cluster(own, both[8:, :], dst_block=following, remote_barrier=landed if signals else None)
            T.clear(own)
            if signals:
                T.barrier_wait(landed, 0)
            else:
                T.cluster_sync()
            T.copy(both, out[block, :, :])

    a, out = whole((3, 8, columns), dtype, 99), poisoned((3, 16, columns), dtype, device)
    build(kernel)(guarded(a, device), out)
    assert_exact(out, torch.cat([a, a.roll(1, 0)], 1))


@pytest.mark.needs("clusters")
def test_a_tile_from_a_peer_feeds_the_tensor_cores(build, device):
    """The receiver is still using other shared memory when the tile lands."""

    @T.prim_func
    def kernel(a: T.Tensor((64, 64), "float16"), b: T.Tensor((64, 64), "float16"), c: T.Tensor((64, 64))):
        with T.ClusterKernel(2, cluster_dims=2):
            first, a_tile, b_tile = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            accumulator, landed = T.alloc_fragment((64, 64), "float32"), T.alloc_cluster_barrier(1)
            T.copy(a, first)
            T.copy(first, a_tile)
            if T.block_rank_in_cluster() == 0:
                T.copy(b, a_tile)
                T.copy_cluster(a_tile, b_tile, dst_block=1, remote_barrier=landed)
            else:
                T.barrier_wait(landed, 0)
                T.gemm(a_tile, b_tile, accumulator, clear_accum=True)
                T.copy(accumulator, c)

    check_product(build(kernel), device, 64, 64)


@pytest.mark.needs("clusters")
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda a, x, y: T.copy_cluster(x, y), "either cluster_mask, or dst_block"),
        (lambda a, x, y: T.copy_cluster(x, y, dst_block=2), "a cluster of 2 blocks has no rank 2"),
        (lambda a, x, y: T.copy_cluster(a, y, dst_block=1), "copies from a shared tile .* not from a"),
        (lambda a, x, y: T.copy_cluster(a, y, cluster_mask=0b101), "the ranks of 2 block"),
        (lambda a, x, y: T.copy_cluster(x[:, 1:5], y[:, :4], dst_block=1), "multiples of 4 bytes, in both x and y"),
        (
            lambda a, x, y: (
                T.annotate_layout({y: T.Layout((8, 8), lambda i, j: (j, i))}),
                T.copy_cluster(x, y, dst_block=1),
            ),
            "the T.Layout of y keeps apart",
        ),
    ],
)
def test_a_copy_cluster_that_cannot_be_made(build, wrong, message):
    with pytest.raises(ProgramError, match=message) as caught:

        @T.prim_func
        def kernel(a: T.Tensor((8, 8), "float16")):
            with T.ClusterKernel(2, cluster_dims=2):
                x = T.alloc_shared((8, 8), "float16")
                y = T.alloc_shared((8, 8), "float16")
                T.copy(a, x)
                wrong(a, x, y)

        build(kernel)
    assert "test_clusters.py:" in str(caught.value)


@pytest.mark.needs("clusters")
@pytest.mark.parametrize("reader", ["product", "store", "threads"])
def test_a_message_shows_that_its_sender_has_read_the_one_before(build, device, reader):
    """Two blocks send each other six messages through two inboxes, with no other signal."""

    @T.prim_func
    def kernel(a: T.Tensor((2, 64, 64), "float16"), out: T.Tensor((2, 6, 64, 64), "float32")):
        with T.ClusterKernel(2, cluster_dims=2) as rank:
            mine, *inboxes = (T.alloc_shared((64, 64), "float16") for _ in [0, 1, 2])
            acc, full = T.alloc_fragment((64, 64), "float32"), T.alloc_cluster_barrier([1, 1])
            T.copy(a[rank, :, :], mine)
            for trip in range(3):
                for side, inbox in enumerate(inboxes):
                    ends = (mine[0, :8], inbox[0, :8]) if reader == "threads" else (mine, inbox)
                    T.copy_cluster(*ends, dst_block=1 - rank, remote_barrier=full[side])
                    T.barrier_wait(full[side], trip % 2)
                    if reader == "product":
                        T.gemm(mine, inbox, acc, clear_accum=trip + side == 0)
                    elif reader == "store":
                        T.copy(inbox, out[rank, 2 * trip + side, :, :])
                    else:
                        for i, j in T.Parallel(64, 64):
                            acc[i, j] = inbox[0, j % 8]
            if reader != "store":
                T.copy(acc, out[rank, 5, :, :])

    a = whole((2, 64, 64), "float16")
    build(kernel)(guarded(a, device), out := poisoned((2, 6, 64, 64), "float32", device))
    other = a.flip(0).float()
    expected = {"product": 6 * a.float() @ other, "store": other, "threads": other[:, :1, :8].repeat(1, 64, 8)}
    assert_exact(out[:, 5], expected[reader])


@pytest.mark.smoke
@pytest.mark.needs("clusters")
@pytest.mark.calls("copy_cluster")
def test_two_blocks_each_load_half_of_an_operand(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((128, 512), "float16"), b: T.Tensor((512, 64), "float16"), c: T.Tensor((128, 64))):
        with T.ClusterKernel(2, cluster_dims=2) as rank:
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            half, acc = T.alloc_shared((32, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            T.cluster_sync()
            for k in T.Pipelined(8, num_stages=2):
                T.copy(a[rank * 64, k * 64], left)
                T.copy(b[k * 64 + rank * 32, 0], half)
                T.copy(half, right[rank * 32, 0])
                T.copy_cluster(half, right[rank * 32 : rank * 32 + 32, :], dst_block=1 - rank)
                T.cluster_sync()
                T.gemm(left, right, acc)
                T.cluster_sync()
            T.copy(acc, c[rank * 64, 0])

    a, b = whole((128, 512), "float16"), whole((512, 64), "float16", seed=1)
    build(kernel)(guarded(a, device), guarded(b, device), c := poisoned((128, 64), "float32", device))
    assert_exact(c, a.double() @ b.double())


@pytest.mark.needs("clusters")
@pytest.mark.calls("copy_cluster")
@pytest.mark.parametrize("through", ["tile", "tensor"])
def test_a_remote_arrival_publishes_earlier_stores(build, device, through):
    blocks = 128 if device == "cuda" else 2

    @T.prim_func
    def kernel(middle: T.Tensor((blocks, 64, 128), "int32"), out: T.Tensor((blocks, 64, 128), "int32"), step: T.int32):
        with T.ClusterKernel(blocks, threads=256, cluster_dims=2) as block:
            mine, theirs = T.alloc_shared((64, 128), "int32"), T.alloc_shared((64, 128), "int32")
            full, peer = T.alloc_cluster_barrier(1), 1 - T.block_rank_in_cluster()
            if through == "tile":
                T.fill(mine, step)
                T.copy_cluster(mine, theirs, dst_block=peer)
            else:
                T.fill(middle[block ^ 1, :, :], step)
            T.sync_threads()
            if T.get_thread_binding() == 0:
                T.mbarrier_arrive(full, cta_id=peer)
            T.barrier_wait(full, 0)
            for i, j in T.Parallel(64, 128):
                out[block, i, j] = theirs[63 - i, j] if through == "tile" else middle[block, 63 - i, j]

    compiled, (middle, out) = build(kernel), (poisoned((blocks, 64, 128), "int32", device) for _ in range(2))
    for step in range(200 if device == "cuda" else 1):
        compiled(middle, out, step)
        assert bool((out == step).all())
    assert "fence.acq_rel.cluster" in compiled.get_ptx()  # the emulator does not know of scopes


@pytest.mark.needs("clusters")
@pytest.mark.calls("copy_cluster")
@pytest.mark.filterwarnings("error")
def test_a_tile_from_a_peer_is_not_cleared_when_its_reader_comes_first(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((2, 16, 64)), out: T.Tensor((16, 64))):
        with T.ClusterKernel(2, cluster_dims=2) as rank:
            mine, theirs = T.alloc_shared((16, 64), "float32"), T.alloc_shared((16, 64), "float32")
            landed = T.alloc_cluster_barrier(1)
            T.copy(a[rank, :, :], mine)
            if rank == 0:
                T.barrier_wait(landed, 0)
                for i, j in T.Parallel(16, 64):
                    out[i, j] = mine[i, j] + theirs[i, j]
            else:
                T.copy_cluster(mine, theirs, dst_block=0, remote_barrier=landed)

    a = whole((2, 16, 64), "float32", 99)
    build(kernel)(guarded(a, device), out := poisoned((16, 64), "float32", device))
    assert_exact(out, a.sum(0))


@pytest.mark.needs("clusters")
@pytest.mark.calls("copy_cluster")
def test_a_tile_that_a_peer_writes_gets_no_stages(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((4, 2, 16, 128)), out: T.Tensor((4, 16, 128))):
        with T.ClusterKernel(2, cluster_dims=2) as rank:
            tile = T.alloc_shared((16, 128), "float32")
            for step in T.Pipelined(4, num_stages=2):
                if rank == 1:
                    T.copy(a[step, 1, :, :], tile)
                    T.cluster_sync()
                    T.copy_cluster(tile[0:1, :], tile[15:16, :], dst_block=0)
                    T.cluster_sync()
                else:
                    T.copy(a[step, 0, :, :], tile)
                    T.cluster_sync()
                    T.cluster_sync()
                    T.copy(tile, out[step, :, :])

    a = whole((4, 2, 16, 128), "float32", 99)
    build(kernel)(guarded(a, device), out := poisoned((4, 16, 128), "float32", device))
    assert_exact(out, torch.cat([a[:, 0, :15], a[:, 1, :1]], 1))


@pytest.mark.needs("clusters")
@pytest.mark.parametrize("how", ["atomic", "update", "overwrite"])
def test_two_blocks_take_turns_at_one_part_of_a_tensor(build, device, how):
    pairs = 64 if device == "cuda" else 1

    @T.prim_func
    def kernel(a: T.Tensor((2, 64, 64), "int32"), out: T.Tensor((pairs, 64, 64), "int32")):
        with T.ClusterKernel(2, pairs, cluster_dims=2) as (rank, pair):
            part, turn = T.alloc_fragment((64, 64), "int32"), T.alloc_cluster_barrier(128)
            T.copy(a[rank, :, :], part)
            if rank == 0:
                for i, j in T.Parallel(64, 64):
                    out[pair, i, j] = part[i, j]
                T.mbarrier_arrive(turn, 1)
            else:
                T.barrier_wait(turn, 0)
                for i, j in T.Parallel(64, 64):
                    if how == "atomic":
                        T.atomic_add(out[pair, i, j], part[i, j])
                    elif how == "update":
                        out[pair, i, j] += part[i, j]
                    else:
                        out[pair, i, j] = part[i, j]

    compiled, a = build(kernel), whole((2, 64, 64), "int32", 99)
    for _ in range(50 if device == "cuda" else 1):
        compiled(guarded(a, device), out := poisoned((pairs, 64, 64), "int32", device))
        assert_exact(out, (a[1] if how == "overwrite" else a.sum(0)).expand(pairs, 64, 64))
    assert "fence.acq_rel.cluster" in compiled.get_ptx()


@pytest.mark.needs("clusters")
@pytest.mark.parametrize("in_rounds", [False, True])
def test_two_blocks_take_turns_at_one_store(build, device, in_rounds):
    pairs = 64 if device == "cuda" else 1

    @T.prim_func
    def kernel(a: T.Tensor((2, 64, 64), "int32"), out: T.Tensor((pairs, 64, 64), "int32")):
        with T.ClusterKernel(2 * pairs, cluster_dims=2) as block:
            rank, turns = block % 2, T.alloc_cluster_barrier([256, 256] if in_rounds else [128])
            if in_rounds:
                for turn in range(2):
                    if rank == turn:
                        T.copy(a[rank, :, :], out[block // 2, :, :])
                    for peer in range(2):
                        T.mbarrier_arrive(turns[turn], peer)
                    T.barrier_wait(turns[turn], 0)
            else:
                if rank == 1:
                    T.barrier_wait(turns[0], 0)
                T.copy(a[rank, :, :], out[block // 2, :, :])
                if rank == 0:
                    T.mbarrier_arrive(turns[0], 1)

    compiled, a = build(kernel), whole((2, 64, 64), "int32", 99)
    for _ in range(50 if device == "cuda" else 1):
        compiled(guarded(a, device), out := poisoned((pairs, 64, 64), "int32", device))
        assert_exact(out, a[1].expand(pairs, 64, 64))
    assert "fence.acq_rel.cluster" in compiled.get_ptx()


@pytest.mark.needs("clusters")
@pytest.mark.parametrize("source", ["tensor", "tile"])
@pytest.mark.parametrize("rounds", [1, 3])
def test_a_role_passes_the_turn_at_a_store_on_to_a_peer(build, device, source, rounds):
    pairs = 64 if device == "cuda" else 1

    @T.prim_func
    def kernel(a: T.Tensor((2, 64, 64), "int32"), out: T.Tensor((pairs, rounds, 64, 64), "int32")):
        with T.ClusterKernel(2, pairs, cluster_dims=2, threads=160) as (rank, pair):
            tile = T.alloc_shared((64, 64), "int32")
            stored, turn = T.alloc_barrier([128] * rounds), T.alloc_cluster_barrier([32] * rounds)
            T.copy(a[rank, :, :], tile)
            if T.get_thread_binding() < 128:
                for step in range(rounds) if rounds > 1 else [0]:
                    if rank == 1:
                        T.barrier_wait(turn[step], 0)
                    T.copy(tile if source == "tile" else a[rank, :, :], out[pair, step, :, :])
                    T.barrier_arrive(stored[step])
            else:
                for step in range(rounds):
                    T.barrier_wait(stored[step], 0)
                    if rank == 0:
                        T.mbarrier_arrive(turn[step], 1)

    compiled, a = build(kernel), whole((2, 64, 64), "int32", 99)
    for _ in range(50 if device == "cuda" else 1):
        compiled(guarded(a, device), out := poisoned((pairs, rounds, 64, 64), "int32", device))
        assert_exact(out, a[1].expand(pairs, rounds, 64, 64))
    assert re.search(r"fence.acq_rel.cluster|cp.async.bulk.wait_group 0", compiled.get_ptx())


@pytest.mark.needs("clusters")
@pytest.mark.calls("copy_cluster")
@pytest.mark.parametrize("signal", ["arrival", "copy"])
@pytest.mark.parametrize("source", ["tile", "fragment"])
def test_a_peer_overwrites_a_product_after_a_signal(build, device, signal, source):
    @T.prim_func
    def kernel(a: T.Tensor((2, 64, 64), "float16"), out: T.Tensor((64, 64))):
        with T.ClusterKernel(2, cluster_dims=2) as rank:
            mine, theirs = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc, tile = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
            turn = T.alloc_cluster_barrier(1 if signal == "copy" else 128)
            T.copy(a[rank, :, :], mine)
            T.gemm(mine, mine, acc, clear_accum=True)
            if rank == 1:
                T.barrier_wait(turn, 0)
            if source == "tile":
                T.copy(acc, tile)
            T.copy(tile if source == "tile" else acc, out)
            if rank == 0 and signal == "copy":
                T.copy_cluster(mine, theirs, dst_block=1, remote_barrier=turn)
            elif rank == 0:
                T.mbarrier_arrive(turn, 1)

    a = whole((2, 64, 64), "float16")
    build(kernel)(guarded(a, device), out := poisoned((64, 64), "float32", device))
    assert_exact(out, a[1].float() @ a[1].float())


@pytest.mark.needs("clusters")
@pytest.mark.parametrize("are_apart", [False, True])
def test_stores_between_signals_are_fenced_unless_the_ranks_store_apart(build, device, are_apart):
    @T.prim_func
    def kernel(a: T.Tensor((2, 8, 64), "int32"), order: T.Tensor(3, "int32"), out: T.Tensor((48, 64), "int32")):
        with T.ClusterKernel(2, cluster_dims=2):
            rank, turns = T.block_rank_in_cluster(), T.alloc_cluster_barrier([256] * 3)
            for turn in range(3):
                row = order[turn] * 2 + rank if are_apart else order[turn] + rank
                T.copy(a[rank, :, :], out[row * 8 : row * 8 + 8, :])
                for peer in range(2):
                    T.mbarrier_arrive(turns[turn], peer)
                T.barrier_wait(turns[turn], 0)

    a, order, out = (
        whole((2, 8, 64), "int32", 99),
        [2, 0, 1] if are_apart else [4, 0, 2],
        poisoned((48, 64), "int32", device),
    )
    (compiled := build(kernel))(guarded(a, device), guarded(torch.tensor(order, dtype=torch.int32), device), out)
    assert_exact(out, a.repeat(3, 1, 1).view(48, 64))
    assert ("fence.acq_rel.cluster" in compiled.get_ptx()) == ("take turns at out" in compiled.explain()) != are_apart


@pytest.mark.needs("clusters")
@pytest.mark.calls("copy_cluster")
def test_a_remote_arrival_hands_a_tile_to_the_tensor_cores(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((2, 64, 64), "float16"), out: T.Tensor((2, 64, 64))):
        with T.ClusterKernel(2, cluster_dims=2) as rank:
            mine, theirs = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc, landed = T.alloc_fragment((64, 64), "float32"), T.alloc_cluster_barrier(128)
            T.copy(a[rank, :, :], mine)
            T.copy_cluster(mine, theirs, dst_block=1 - rank)
            T.mbarrier_arrive(landed, 1 - rank)
            T.barrier_wait(landed, 0)
            T.gemm(mine, theirs, acc, clear_accum=True)
            T.copy(acc, out[rank, :, :])

    compiled, a = build(kernel), whole((2, 64, 64), "float16")
    compiled(guarded(a, device), out := poisoned((2, 64, 64), "float32", device))
    assert_exact(out, a.float() @ a.flip(0).float())
    assert re.search(r"mbarrier_wait\(.*\s+.*fence_cluster\(\);\s+.*fence_proxy_async", compiled.get_kernel_source())


@pytest.mark.needs("clusters")
@pytest.mark.calls("copy_cluster")
def test_no_product_is_put_off_past_the_cluster_barrier(build, device):
    """Each block computes half of the scores. The loop's first barrier keeps them from the peer's next stores."""

    @T.prim_func
    def kernel(
        q: T.Tensor((64, 64), "float16"),
        k: T.Tensor((512, 64), "float16"),
        v: T.Tensor((512, 128), "float16"),
        out: T.Tensor((64, 128)),
    ):
        with T.ClusterKernel(2, cluster_dims=2) as rank:
            q_tile, k_tile = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            v_tile, both = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
            scores, acc = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(q, q_tile)
            T.clear(acc)
            for step in T.Pipelined(4, num_stages=1):
                T.cluster_sync()
                T.copy(k[step * 128 + rank * 64, 0], k_tile)
                T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    both[i, rank * 64 + j] = T.max(scores[i, j], 0)
                half = both[:, rank * 64 : rank * 64 + 64]
                T.copy_cluster(half, half, dst_block=1 - rank)
                T.copy(v[step * 128, rank * 64], v_tile)
                T.cluster_sync()
                T.gemm(both, v_tile, acc)
            T.copy(acc, out[0, rank * 64])

    q, k, v = (whole(shape, "float16", seed=n) for n, shape in enumerate([(64, 64), (512, 64), (512, 128)]))
    build(kernel)(*(guarded(each, device) for each in (q, k, v)), out := poisoned((64, 128), "float32", device))
    assert_exact(out, (q.double() @ k.double().T).relu() @ v.double())


@pytest.mark.needs("clusters")
@pytest.mark.calls("copy_cluster")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_peer_writes_between_a_tile_s_load_and_its_update(build, device, dtype):
    @T.prim_func
    def kernel(a: T.Tensor((4, 2, 16, 128), dtype), out: T.Tensor((4, 16, 128))):
        with T.ClusterKernel(2, cluster_dims=2) as rank:
            tile, row = T.alloc_shared((16, 128), "float32"), T.alloc_shared((1, 128), "float32")
            if rank == 0:
                for step in T.Pipelined(4, num_stages=2):
                    T.copy(a[step, 0, :, :], tile)
                    T.cluster_sync()
                    T.cluster_sync()
                    for i, j in T.Parallel(16, 128):
                        tile[i, j] *= 2
                    T.copy(tile, out[step, :, :])
            else:
                for step in T.serial(4):
                    T.copy(a[step, 1, 0:1, :], row)
                    T.cluster_sync()
                    T.copy_cluster(row, tile[15:16, :], dst_block=0)
                    T.cluster_sync()

    a = whole((4, 2, 16, 128), dtype, 99)
    build(kernel)(guarded(a, device), out := poisoned((4, 16, 128), "float32", device))
    assert_exact(out, torch.cat([a[:, 0, :15], a[:, 1, :1]], 1) * 2)
