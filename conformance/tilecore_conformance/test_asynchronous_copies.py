"""Copies that the program starts and waits for itself: cp.async and TMA. And what they mean on other targets."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, assert_untouched, guarded, poisoned, whole


@pytest.mark.smoke
@pytest.mark.parametrize("team", [(0, 128), (64, 96)], ids=["block", "warp"])
@pytest.mark.calls("async_copy")
def test_groups_of_copies_run_ahead(build, device, team):
    """Without cp.async, each copy is complete at once."""

    @T.prim_func
    def kernel(x: T.Tensor((70, 32), "float16"), out: T.Tensor((32, 16))):
        with T.Kernel(1, threads=128):
            ring, total = T.alloc_shared((3, 16, 32), "float16"), T.alloc_fragment((32, 16), "float32")
            if team[0] <= T.get_thread_binding() < team[1]:
                T.clear(total)
                for step in range(2):
                    T.async_copy(x[step * 16, 0], ring[step, :, :])
                for step in range(5):
                    if step + 2 < 5:
                        T.async_copy(x[(step + 2) * 16, 0], ring[(step + 2) % 3, :, :])
                    else:
                        T.ptx_commit_group()  # an empty group, so that the count stays right
                    T.ptx_wait_group(2)
                    for i, j in T.Parallel(32, 16):
                        total[i, j] += ring[step % 3, j, i] * (step + 1)
                T.copy(total, out)

    x, out = whole((70, 32), "float16", 99), poisoned((32, 16), "float32", device)
    build(kernel)(guarded(x, device), out)
    padded = torch.cat([x, torch.zeros(10, 32)]).view(5, 16, 32)
    assert_exact(out, (padded * torch.arange(1, 6).view(5, 1, 1)).sum(0).T)


@pytest.mark.parametrize("run", [1, 8])
@pytest.mark.calls("async_copy")
def test_a_thread_reads_what_it_copied_with_no_barrier(build, device, run):
    @T.prim_func
    def kernel(x: T.Tensor((3, 2, 512)), out: T.Tensor(64)):
        with T.Kernel(1, threads=64):
            tile, total, t = T.alloc_shared((2, 512), "float32"), T.alloc_var("float32"), T.get_thread_binding()
            owners = T.Fragment((1, 2, 512), forward_thread_fn=lambda _, i, j: i * 32 + j // run % 32)
            T.async_copy(x[1, :, :], tile, loop_layout=owners)
            T.ptx_wait_group(0)
            for piece, j in T.grid(16 // run, run):
                total += tile[t // 32, (piece * 32 + t % 32) * run + j]
            out[t] = total

    x, out = whole((3, 2, 512), "float32", 99), poisoned(64, "float32", device)
    build(kernel, pass_configs={"tl.disable_thread_storage_sync": True})(guarded(x, device), out)
    assert_exact(out, x[1].view(2, -1, 32, run).sum((1, 3)).flatten())


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.calls("ptx_cp_async")
def test_each_thread_gathers_its_own_pieces(build, device, count):
    @T.prim_func
    def kernel(x: T.Tensor((20, 64), "float16"), rows: T.Tensor(16, "int32"), out: T.Tensor((16, 64), "float16")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 64), "float16")
            for i, piece in T.Parallel(16, 64 // count):
                target, source = (
                    T.access_ptr(tile[i, piece * count], "w", count),
                    T.access_ptr(x[rows[i], piece * count], "r", count),
                )
                T.ptx_cp_async(target, source, count, predicate=rows[i] != 3)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.copy(tile, out)

    x, rows = whole((20, 64), "float16", 99), torch.tensor([5, 3, 19, 20, 0, -1, 7, 7] * 2).int()
    build(kernel)(guarded(x, device), guarded(rows, device), out := poisoned((16, 64), "float16", device))
    assert_exact(out, x[rows % 20] * ((rows >= 0) & (rows < 20) & (rows != 3))[:, None])


def copy_in_runs(x, out, tile_layout=None, tensor_layout=None):
    """Each of 128 threads copies 8 elements of a (16, 64) tile."""
    tile, t = T.alloc_shared((16, 64), "float16"), T.get_thread_binding()
    layouts = {tile: tile_layout, x: tensor_layout}
    T.annotate_layout({each: T.Layout(each.shape, layout) for each, layout in layouts.items() if layout})
    T.ptx_cp_async(T.access_ptr(tile[t // 8, t % 8 * 8], "w", 8), T.access_ptr(x[t // 8, t % 8 * 8], "r", 8), 8)
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    T.copy(tile, out)


@pytest.mark.parametrize("side", ["tile", "tensor"])
@pytest.mark.parametrize(
    ("layout", "keeps_runs"),
    [
        (lambda i, j: i * 64 + (j ^ i % 8 * 8), True),
        (lambda i, j: i * 64 + (j ^ i % 8), False),
        (lambda i, j: j * 16 + i, False),
    ],
    ids=["runs", "elements", "transposed"],
)
@pytest.mark.calls("ptx_cp_async")
def test_a_thread_s_own_copy_follows_a_layout(build, device, target, side, layout, keeps_runs):
    @T.prim_func
    def kernel(x: T.Tensor((16, 64), "float16"), out: T.Tensor((16, 64), "float16")):
        with T.Kernel(1, threads=128):
            copy_in_runs(x, out, **{f"{side}_layout": layout})

    x, compiled = whole((16, 64), "float16", 999), build(kernel)
    compiled(guarded(x, device), out := poisoned((16, 64), "float16", device))
    assert_exact(out, x if side == "tile" else x.flatten()[layout(torch.arange(16)[:, None], torch.arange(64))])
    assert ("copy_async_16" in compiled.get_kernel_source()) == (keeps_runs and "cp.async" in target.features)


@pytest.mark.calls("ptx_cp_async")
def test_a_thread_s_own_copy_takes_any_strides_length_and_address(build, device, target):
    n, pitch, step = T.dynamic("n"), T.dynamic("pitch"), T.dynamic("step")

    @T.prim_func
    def kernel(x: T.StridedTensor((15, n), (pitch, step), "float16"), out: T.Tensor((16, 64), "float16")):
        with T.Kernel(1, threads=128):
            copy_in_runs(x, out)

    x, compiled = guarded(whole((15, 128), "float16", 999), device), build(kernel)
    for part in x[:, :64], x[:, ::2], x[:, :60], x[:, 4:68], x.as_strided((15, 64), (68, 1)):
        compiled(part, out := poisoned((16, 64), "float16", device))
        assert_exact(out, torch.nn.functional.pad(part, (0, 64 - part.shape[1], 0, 1)))
    assert ("copy_async_16" in compiled.get_kernel_source()) == ("cp.async" in target.features)


@pytest.mark.calls("ptx_cp_async")
def test_a_thread_s_own_copy_from_a_raw_address(build, device):
    @T.prim_func
    def kernel(address: T.Tensor(1, "int64"), out: T.Tensor((16, 64), "float16")):
        with T.Kernel(1, threads=128):
            copy_in_runs(T.make_tensor(address[0], (16, 64), "float16"), out)

    x, compiled = guarded(whole((1025,), "float16", 999), device), build(kernel)
    for part in x[:-1], x[1:]:
        compiled(torch.tensor([part.data_ptr()], device=device), out := poisoned((16, 64), "float16", device))
        assert_exact(out, part.view(16, 64))


@pytest.mark.calls("ptx_cp_async")
@pytest.mark.parametrize("width", [3, 6, 12])
def test_a_thread_s_own_copy_runs_across_short_rows(build, device, width):
    @T.prim_func
    def kernel(x: T.Tensor((41, 3)), out: T.Tensor((132 // width, width))):
        with T.Kernel(1, threads=33):
            tile, at = T.alloc_shared(out.shape, "float32"), T.get_thread_binding() * 4
            to = T.access_ptr(tile[at // width, at % width], "w", 4)
            T.ptx_cp_async(to, T.access_ptr(x[at // 3, at % 3], "r", 4), 4)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.copy(tile, out)

    x = whole((41, 3), "float32", 999)
    build(kernel)(guarded(x, device), out := poisoned((132 // width, width), "float32", device))
    assert_exact(out, torch.cat([x, torch.zeros(3, 3)]).view(-1, width))


@pytest.mark.needs("mbarrier")
@pytest.mark.parametrize("spelling", ["pointers", "loop"])
def test_gathered_operands_arrive_on_a_barrier(build, device, spelling):
    uncommitted = {"parallel_async_without_async_commit_wait": True}

    @T.prim_func
    def kernel(
        a: T.Tensor((64, 64), "float16"),
        b: T.Tensor((50, 64), "float16"),
        rows: T.Tensor((3, 32), "int32"),
        c: T.Tensor((64, 32)),
    ):
        with T.Kernel(1, threads=256):
            a_tile, b_tile = T.alloc_shared((64, 64), "float16"), T.alloc_shared((32, 64), "float16")
            accumulator, t = T.alloc_fragment((64, 32), "float32"), T.get_thread_binding()
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            T.copy(a, a_tile)
            if t < 128:
                for step in range(3):
                    T.barrier_wait(full, step % 2)
                    T.gemm(a_tile, b_tile, accumulator, transpose_B=True, clear_accum=step == 0)
                    T.barrier_arrive(empty)
                T.copy(accumulator, c)
            else:
                for step in range(3):
                    T.barrier_wait(empty, step % 2 ^ 1)
                    if spelling == "loop":
                        for i, j in T.Parallel(32, 64, prefer_async=True, annotations=uncommitted):
                            b_tile[i, j] = b[rows[step, i], j]
                    else:
                        for half in range(2):
                            i, j = half * 16 + (t - 128) // 8, t % 8 * 8
                            T.ptx_cp_async(
                                T.access_ptr(b_tile[i, j], "w", 8), T.access_ptr(b[rows[step, i], j], "r", 8), 8
                            )
                    T.cp_async_barrier_noinc(full)

    a, b, rows = whole((64, 64), "float16"), whole((50, 64), "float16", seed=1), whole((3, 32), "int32", 49).abs()
    compiled, unaligned = build(kernel), guarded(b.flatten().roll(1).repeat(2), device)[1:3201].view(50, 64)
    for given in guarded(b, device), unaligned:
        compiled(guarded(a, device), given, guarded(rows, device), c := poisoned((64, 32), "float32", device))
        assert_exact(c, a.float() @ b.float()[rows].sum(0).T)


@pytest.mark.needs("tma")
@pytest.mark.parametrize(
    ("dtype", "rows", "columns"), [("float16", 16, 128), ("float32", 300, 8), ("int8", 8, 48), ("float32", 1, 512)]
)
def test_tma_moves_slices_of_any_size_across_the_edges(build, device, dtype, rows, columns):
    shape = (2, rows + 3, 3, columns + 16)

    @T.prim_func
    def kernel(x: T.Tensor(shape, dtype), out: T.Tensor(shape, dtype), top: T.int32):
        with T.Kernel(1, threads=64):
            tiles, full = T.alloc_shared((2, rows, columns), dtype), T.alloc_barrier(64)
            T.tma_copy(x[1, top : top + rows, 2, 32 : 32 + columns], tiles[top % 2, :, :], barrier=full)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            for i, j in T.Parallel(rows, columns):
                tiles[top % 2, i, j] += 1
            T.tma_copy(tiles[top % 2, :, :], out[0, 3 : 3 + rows, 1, 0:columns], eviction_policy="evict_first")
            T.tma_copy(tiles[top % 2, :, :], out[1, 3 : 3 + rows, 1, 32 : 32 + columns])
            T.tma_store_wait(0, read=False)

    x, out = whole(shape, dtype, 99), poisoned(shape, dtype, device)
    build(kernel)(guarded(x, device), out, top := min(rows + 2, 5))
    tile = torch.nn.functional.pad(x[1, :, 2], (0, 16, 0, 2))[top : top + rows, 32:] + 1
    assert_exact(out[0, 3:, 1, :columns], tile)
    assert_exact(out[1, 3:, 1, 32:], tile[:, : columns - 16] if columns > 16 else tile[:, :0])
    for part in out[:, :3], out[:, :, ::2], out[0, :, 1, columns:], out[1, :, 1, :32]:
        assert_untouched(part)


@pytest.mark.calls("tma_copy")
def test_stores_stay_in_flight_while_the_next_tile_is_made(build, device):
    """Without TMA, each store is an ordinary copy."""

    @T.prim_func
    def kernel(x: T.Tensor((16, 32)), out: T.Tensor((5, 16, 32))):
        with T.Kernel(1, threads=128):
            ring = T.alloc_shared((2, 16, 32), "float32")
            for step in range(5):
                T.tma_store_wait(1)
                T.sync_threads()
                for i, j in T.Parallel(16, 32):
                    ring[step % 2, i, j] = x[i, j] * step
                T.fence_proxy_async()
                T.sync_threads()
                T.tma_copy(ring[step % 2, :, :], out[step, :, :])
            T.tma_store_arrive()
            T.tma_store_wait()

    x, out = whole((16, 32), "float32", 99), poisoned((5, 16, 32), "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x * torch.arange(5).view(5, 1, 1))


@pytest.mark.needs("tma")
def test_each_warp_issues_its_own_load(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((32, 32)), out: T.Tensor((32, 32))):
        with T.Kernel(1, threads=128):
            tiles, full = T.alloc_shared((4, 8, 32), "float32"), T.alloc_barrier(128)
            warp = T.get_warp_idx()
            T.tma_copy(x[warp * 8, 0], tiles[3 - warp, :, :], barrier=full, leader_scope_threads=32)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            T.copy(T.reshape(tiles, (32, 32)), out)

    x, out = whole((32, 32), "float32", 999), poisoned((32, 32), "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.view(4, 8, 32).flip(0).view(32, 32))


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("feature", "operation"),
    [
        ("mbarrier", lambda x, tile, bar: T.barrier_arrive(bar)),
        ("mbarrier", lambda x, tile, bar: T.barrier_wait(bar, 1)),
        ("tma", lambda x, tile, bar: T.tma_copy(x, tile, barrier=bar)),
        ("named_barriers", lambda x, tile, bar: T.named_barrier_arrive(1, 64)),
    ],
    ids=["arrive", "wait", "load", "named"],
)
@pytest.mark.calls("alloc_barrier")
def test_what_has_no_plain_meaning_is_refused_by_line_and_target(build, target, feature, operation):
    if feature in target.features:
        pytest.skip(f"{target.name} has it")

    @T.prim_func
    def kernel(x: T.Tensor(32)):
        with T.Kernel(1, threads=64):
            operation(x, T.alloc_shared(32, "float32"), T.alloc_barrier(32))

    with pytest.raises(
        ProgramError, match=rf"test_asynchronous_copies.py:{operation.__code__.co_firstlineno}: .*{target.name}"
    ):
        build(kernel)
