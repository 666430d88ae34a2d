"""Atomics take effect in program order, and one thread's release or acquire counts for its block."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, guarded, poisoned, whole

UPDATES = {
    "add": (T.atomic_add, lambda old, new: old + new),
    "min": (T.atomic_min, min),
    "max": (T.atomic_max, max),
    "store": (T.atomic_store, lambda old, new: new),
}


@pytest.mark.parametrize(("first", "second"), [("add", "min"), ("max", "add"), ("store", "store")])
@pytest.mark.parametrize("in_a_branch", [False, True])
def test_atomics_that_do_not_commute(build, device, first, second, in_a_branch):
    @T.prim_func
    def main(cells: T.Tensor((128,), "int32"), seen: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256 if in_a_branch else 128):
            t = T.get_thread_binding()
            if not in_a_branch or t < 128:
                UPDATES[first][0](cells[t], 5, "relaxed")
                UPDATES[second][0](cells[127 - t], 3, "relaxed")
                seen[t] = T.atomic_add(cells[t], 1, return_prev=True)

    cells = guarded(torch.zeros(128, dtype=torch.int32), device)
    expected = UPDATES[second][1](UPDATES[first][1](0, 5), 3)
    assert_exact(build(main, out_idx=1)(cells), [expected] * 128)


@pytest.mark.needs("named_barriers")
def test_additions_need_no_barrier_between_them(build):
    @T.prim_func
    def main(cells: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            T.atomic_add(cells[t], 5)
            T.atomic_add(cells[127 - t], 3)

    assert "__syncthreads" not in build(main).get_kernel_source()


@pytest.mark.parametrize("how", ["loop", "copy", "branch", "one tensor"])
def test_each_block_hands_a_tile_to_the_next(build, device, how):
    @T.prim_func
    def main(tiles: T.Tensor((5, 16, 64), "int32"), separate: T.Tensor((1, 1, 64), "int32")):
        with T.Kernel(3, threads=128) as b:
            t, tile = T.get_thread_binding(), T.alloc_shared((16, 64), "int32")
            flags, last = (tiles, 4) if how == "one tensor" else (separate, 0)
            if t == 0 and b > 0:
                while T.atomic_load(flags[last, 0, b - 1], "acquire") == 0:
                    pass
            for i, j in T.Parallel(16, 64):
                tile[i, j] = tiles[b, 15 - i, j] + 1
            if how == "branch":
                if t < 64:
                    for i in T.serial(16):
                        tiles[b + 1, i, t] = tile[i, t]
                    if t == 0:
                        T.atomic_store(flags[last, 0, b], 1, "release")
            else:
                if how == "copy":
                    T.copy(tile, tiles[b + 1, :, :])
                else:
                    for i, j in T.Parallel(16, 64):
                        tiles[b + 1, i, j] = tile[i, j]
                if t == 0:
                    T.atomic_add(flags[last, 0, b], 1, "release")

    first, tiles = whole((16, 64), "int32", 99), poisoned((5, 16, 64), "int32", device)
    tiles[0], tiles[4] = first, 0
    kernel = build(main)
    kernel(tiles, guarded(torch.zeros(1, 1, 64, dtype=torch.int32), device))
    assert_exact(tiles[3], first.flip(0) + 3)


@pytest.mark.needs("named_barriers")
def test_threads_of_one_block_wait_for_each_other_in_a_chain(build):
    """A barrier between a thread's wait and its release would hang, so this runs only in the emulator."""

    @T.prim_func
    def kernel(flags: T.Tensor(65, "int32"), counts: T.Tensor(65, "int32"), out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            while T.atomic_load(flags[t], memory_order="acquire") == 0:
                pass
            counts[t + 1] = counts[t] + t
            T.atomic_store(flags[t + 1], 1, memory_order="release")
            out[t] = counts[64 - t]

    flags, counts = torch.zeros(65, dtype=torch.int32), poisoned(65, "int32", "cpu")
    flags[0], counts[0], out = 1, 0, poisoned(64, "int32", "cpu")
    build(kernel)(flags, counts, out)
    assert_exact(out, torch.arange(64).cumsum(0).flip(0))


@pytest.mark.needs("named_barriers")
def test_a_threads_lock_guards_a_tile_and_what_it_read_there_outlives_the_lock(build):
    @T.prim_func
    def kernel(lock: T.Tensor(1, "int32"), turns: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            t, count = T.get_thread_binding(), T.alloc_shared(1, "int32")
            T.clear(count)
            while T.atomic_max(lock[0], 1, "acquire", return_prev=True) == 1:
                pass
            turn = count[0]
            count[0] = turn + 1
            T.atomic_store(lock[0], 0, memory_order="release")
            turns[t] = turn

    turns = poisoned(64, "int32", "cpu")
    build(kernel)(torch.zeros(1, dtype=torch.int32), turns)
    assert_exact(turns.sort().values, torch.arange(64))


@pytest.mark.parametrize("reads_by", ["load", "atomic"])
def test_a_loop_that_uses_an_atomics_result_but_waits_for_nobody_keeps_program_order(build, device, reads_by):
    @T.prim_func
    def kernel(x: T.Tensor(64, "int32"), out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            t, cells = T.get_thread_binding(), T.alloc_shared(64, "int32")
            v, trips = T.alloc_var("int32", init=x[t]), T.alloc_var("int32", init=0)
            T.copy(x, cells)
            while trips < v % 4:
                trips += 1
                v = v + T.atomic_min(cells[t ^ 1], v, return_prev=True)
                if reads_by == "load":
                    v = v + cells[(t + 37) % 64]
                else:
                    v = v + T.atomic_min(cells[(t + 37) % 64], v + 64, return_prev=True)
            out[t] = v

    x, t = torch.randperm(64, dtype=torch.int32), torch.arange(64)
    v, cells, running = x.clone(), x.clone(), torch.ones(64, dtype=torch.bool)
    for trips in range(4):
        running &= trips < v % 4
        seen = cells[t ^ 1]
        cells[t ^ 1] = torch.where(running, seen.minimum(v), seen)
        v = torch.where(running, v + seen + cells[(t + 37) % 64], v)
    out = poisoned(64, "int32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, v)


def test_a_loop_of_each_threads_own_length_keeps_order_at_loaded_indices(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(64, "int32"), board: T.Tensor(64, "int32"), out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            v = T.alloc_var("int32", init=x[t])
            for _ in T.serial(x[t] % 3):
                T.atomic_max(board[v % 8], v)
                v = v + board[(63 - t) % 8]
            out[t] = v

    x = torch.randperm(64, dtype=torch.int32)
    v, cells = x.clone(), torch.zeros_like(x)
    for trip in range(2):
        running = trip < x % 3
        cells.scatter_reduce_(0, (v % 8).long(), v * running, "amax")
        v = v + cells[(63 - torch.arange(64)) % 8] * running
    out = poisoned(64, "int32", device)
    build(kernel)(guarded(x, device), guarded(torch.zeros_like(x), device), out)
    assert_exact(out, v)


@pytest.mark.needs("named_barriers")
@pytest.mark.parametrize("waiter", ["everyone", "one thread"])
def test_no_load_passes_the_acquire_of_a_flag_from_outside(build, device, waiter):
    """Block 1 stands for another stream: it reaches the other's parameters through their addresses."""

    @T.prim_func
    def kernel(
        a: T.Tensor((64, 512), "float16"),
        ready: T.Tensor(8, "int32"),
        peer: T.Tensor(2, "int64"),
        c: T.Tensor((64, 64)),
    ):
        with T.Kernel(2, threads=128) as block:
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            if block == 1:
                data, flags = T.make_tensor(peer[0], (64, 512), "float16"), T.make_tensor(peer[1], (8,), "int32")
                for part in range(8):
                    T.fill(data[:, part * 64 : part * 64 + 64], 1)
                    if T.get_thread_binding() == 0:
                        T.atomic_store(flags[part], 1, memory_order="release")
            else:
                T.clear(acc)
                for part in T.Pipelined(8, num_stages=3):
                    if waiter == "everyone" or T.get_thread_binding() == 127:
                        while T.atomic_load(ready[part], memory_order="acquire") == 0:
                            pass
                    T.copy(a[0, part * 64], tile)
                    T.gemm(tile, tile, acc)
                T.copy(acc, c)

    a, ready = guarded(torch.zeros(64, 512).half(), device), guarded(torch.zeros(8, dtype=torch.int32), device)
    peer, c = guarded(torch.tensor([a.data_ptr(), ready.data_ptr()]), device), poisoned((64, 64), "float32", device)
    build(kernel)(a, ready, peer, c)
    assert_exact(c, torch.full((64, 64), 512))


@pytest.mark.needs("tma")
def test_tma_loads_what_another_block_has_released(build, device):
    @T.prim_func
    def kernel(middle: T.Tensor((64, 64), "int32"), flag: T.Tensor(1, "int32"), out: T.Tensor((64, 64), "int32")):
        with T.Kernel(2, threads=128) as block:
            tile, full = T.alloc_shared((64, 64), "int32"), T.alloc_barrier(128)
            if block == 0:
                T.fill(middle, 7)
                if T.get_thread_binding() == 0:
                    T.atomic_store(flag[0], 1, memory_order="release")
            else:
                while T.atomic_load(flag[0], memory_order="acquire") == 0:
                    pass
                T.tma_copy(middle, tile, barrier=full)
                T.barrier_arrive(full)
                T.barrier_wait(full, 0)
                for i, j in T.Parallel(64, 64):
                    out[i, j] = tile[i, j]

    compiled, (middle, out) = build(kernel), (poisoned((64, 64), "int32", device) for _ in range(2))
    compiled(middle, guarded(torch.zeros(1, dtype=torch.int32), device), out)
    assert_exact(out, torch.full((64, 64), 7))
    assert "fence.proxy.async" in compiled.get_ptx()  # the emulator checks these fences only for shared memory


def test_a_parallel_loop_releases_each_element_after_writing_it(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(512), data: T.Tensor(512), flags: T.Tensor(512, "int32"), out: T.Tensor(512)):
        with T.Kernel(2, threads=128) as block:
            if block == 0:
                for i in T.Parallel(512):
                    data[i] = x[i]
                    T.atomic_store(flags[i], 1, memory_order="release")
            else:
                for i in T.Parallel(512):
                    while T.atomic_load(flags[i], memory_order="acquire") == 0:
                        pass
                    out[i] = data[i]

    x, flags, out = torch.arange(512.0), torch.zeros(512, dtype=torch.int32), poisoned(512, "float32", device)
    build(kernel)(guarded(x, device), poisoned(512, "float32", device), guarded(flags, device), out)
    assert_exact(out, x)


@pytest.mark.parametrize("by_a_variable", [False, True])
def test_a_spin_on_a_plain_load_is_refused(build, by_a_variable):
    @T.prim_func
    def kernel(flag: T.Tensor(1, "int32")):
        with T.Kernel(2):
            T.atomic_add(flag[0], 1)
            seen = T.alloc_var("int32")
            while (seen if by_a_variable else flag[0]) < 256:
                if by_a_variable:
                    seen = flag[0]

    with pytest.raises(ProgramError, match=r"to wait for flag, use T\.atomic_load"):
        build(kernel)


@pytest.mark.needs("named_barriers")
def test_a_role_multiplies_a_tile_that_another_has_released(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=256):
            tile, flag = T.alloc_shared((64, 64), "float16"), T.alloc_shared(1, "int32")
            product = T.alloc_fragment((64, 64), "float32")
            T.clear(flag)
            if T.get_thread_binding() >= 128:
                for i, j in T.Parallel(64, 64):
                    tile[i, j] = a[i, j] * 2
                T.atomic_add(flag[0], 1, memory_order="release")
            else:
                while T.atomic_load(flag[0], memory_order="acquire") < 128:
                    pass
                T.gemm(tile, tile, product, clear_accum=True)
                T.copy(product, out)

    a, out = whole((64, 64), "float16"), poisoned((64, 64), "float32", device)
    build(kernel)(guarded(a, device), out)
    assert_exact(out, 4 * a.double() @ a.double())
