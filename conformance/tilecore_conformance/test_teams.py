"""Tile operations under conditions on the thread's index belong to the threads that those conditions admit."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, assert_untouched, guarded, poisoned, whole

# Each works on a thread's index in a kernel, and on a tensor of all of them for the reference.
TEAMS = {
    "first_warp": lambda t: t < 32,
    "interval": lambda t: (t >= 64) & (t < 192),
    "one_warp": lambda t: t // 32 == 5,
    "odd_warps": lambda t: t // 32 % 2 == 1,
    "two_ends": lambda t: (t < 32) | (t >= 224),
    "one_thread": lambda t: t == 77,
    "even_threads": lambda t: t % 2 == 0,
    "warp_and_a_half": lambda t: t < 48,
    "unaligned": lambda t: (t >= 20) & (t < 52),
}


@pytest.mark.parametrize("name", TEAMS)
def test_a_team_does_all_of_the_work(build, device, name):
    @T.prim_func
    def kernel(x: T.Tensor((24, 40)), out: T.Tensor((40, 24)), who: T.Tensor(300, "int32")):
        with T.Kernel(1, threads=256):
            t = T.get_thread_binding()
            tile, held = T.alloc_shared((24, 40), "float32"), T.alloc_fragment((40, 24), "float32")
            sums = T.alloc_fragment(40, "float32")
            if TEAMS[name](t):
                T.clear(tile)
                T.copy(x[0:20, :], tile[0:20, :])
                for i, j in T.Parallel(40, 24):
                    held[i, j] = tile[j, i]
                T.reduce_sum(held, sums, dim=1)
                for i, j in T.Parallel(40, 24):
                    out[i, j] = held[i, j] + sums[i]
                for i in T.Parallel(300):
                    who[i] = t

    x, out, who = whole((24, 40), "float32", 99), poisoned((40, 24), "float32", device), poisoned(300, "int32", device)
    build(kernel)(guarded(x, device), out, who)
    x[20:] = 0
    assert_exact(out, (x + x.sum(0)).T)
    assert set(who.tolist()) <= set(TEAMS[name](torch.arange(256)).nonzero().flatten().tolist())


@pytest.mark.smoke
def test_nested_arms_each_have_their_own_work(build, device):
    @T.macro
    def reverse(x, out, row):
        tile, held = T.alloc_shared(200, "float32"), T.alloc_fragment(200, "float32")
        largest = T.alloc_fragment(1, "float32")
        T.copy(x[row, :], tile)
        for i in T.Parallel(200):
            held[i] = tile[199 - i]
        T.reduce_max(held, largest, dim=0)
        for i in T.Parallel(200):
            out[row, i] = held[i] - largest[0]

    @T.prim_func
    def kernel(x: T.Tensor((5, 200)), out: T.Tensor((5, 200))):
        with T.Kernel(1, threads=384):
            t, warp = T.get_thread_binding(), T.get_warp_idx()
            if t < 128:
                reverse(x, out, 0)
            elif T.get_warp_group_idx() == 1:
                if warp == 4:
                    reverse(x, out, 1)
                elif 160 <= t < 192:
                    reverse(x, out, 2)
                else:
                    reverse(x, out, 3)
            else:
                reverse(x, out, 4)

    x, out = whole((5, 200), "float32", 999), poisoned((5, 200), "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.flip(1) - x.amax(1, keepdim=True))


def test_the_whole_block_goes_on_after_a_team_of_one(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(64), out: T.Tensor(64)):
        with T.Kernel(1, threads=64):
            t, tile = T.get_thread_binding(), T.alloc_shared(64, "float32")
            if t == 0:
                T.copy(x, tile)
            out[t] = tile[63 - t]

    x, out = whole((64,), "float32", 999), poisoned(64, "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.flip(0))


def test_a_teams_own_barrier_does_not_order_it_with_the_block(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(128), out: T.Tensor((2, 128))):
        with T.Kernel(1, threads=128):
            t, tile = T.get_thread_binding(), T.alloc_shared(128, "float32")
            if t >= 64:
                T.copy(x, tile)
                for i in T.Parallel(128):
                    out[0, i] = tile[127 - i]
            out[1, t] = tile[t]

    x, out = whole((128,), "float32", 999), poisoned((2, 128), "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, torch.stack([x.flip(0), x]))


def test_teams_of_a_block_with_two_axes(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((2, 8, 50)), out: T.Tensor((2, 8))):
        with T.Kernel(1, threads=(32, 4)):
            for half in [0, 1]:
                if T.get_thread_binding(1) // 2 == half:
                    held, sums = T.alloc_fragment((8, 50), "float32"), T.alloc_fragment(8, "float32")
                    T.copy(x[half, :, :], held)
                    T.reduce_sum(held, sums, dim=1)
                    T.copy(sums, out[half, :])

    x, out = whole((2, 8, 50), "float32", 99), poisoned((2, 8), "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.sum(2))


@pytest.mark.parametrize("name", ["first_warp", "interval", "odd_warps", "warp_and_a_half", "one_thread"])
def test_products_in_a_team(build, device, name):
    @T.prim_func
    def kernel(a: T.Tensor((64, 64), "float16"), b: T.Tensor((64, 32), "float16"), c: T.Tensor((64, 32))):
        with T.Kernel(1, threads=256):
            a_tile, b_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            first, second = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
            halves = T.alloc_fragment((64, 32), "float16")
            if TEAMS[name](T.get_thread_binding()):
                for k in T.Pipelined(2, num_stages=2):
                    T.copy(a[0, k * 32], a_tile)
                    T.copy(b[k * 32, 0], b_tile)
                    T.gemm(a_tile, b_tile, first, clear_accum=k == 0, policy=T.GemmWarpPolicy.FullRow)
                T.copy(first, halves)
                T.copy(b[0, 0], b_tile)
                T.gemm(halves, b_tile, second, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                T.copy(second, c)

    a, b, c = whole((64, 64), "float16"), whole((64, 32), "float16", seed=1), poisoned((64, 32), "float32", device)
    build(kernel)(guarded(a, device), guarded(b, device), c)
    assert_exact(c, a.float() @ b.float() @ b[:32].float())


def test_consecutive_blocks_are_in_program_order(build, device):
    """One loop of the whole block holds a block for each role, and no barrier of the program's own."""

    @T.prim_func
    def kernel(a: T.Tensor((128, 96), "float16"), b: T.Tensor((96, 64), "float16"), c: T.Tensor((128, 64))):
        with T.Kernel(1, threads=384):
            a_tile, b_tile = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 64), "float16")
            accumulator = T.alloc_fragment((128, 64), "float32")
            T.clear(accumulator)
            for k in range(3):
                with T.ws(0):
                    T.copy(a[0, k * 32], a_tile)
                    T.copy(b[k * 32, 0], b_tile)
                with T.ws(1, 2):
                    T.gemm(a_tile, b_tile, accumulator)
            for i, j in T.Parallel(128, 64):
                accumulator[i, j] += i
            T.copy(accumulator, c)

    a, b, c = whole((128, 96), "float16"), whole((96, 64), "float16", seed=1), poisoned((128, 64), "float32", device)
    build(kernel)(guarded(a, device), guarded(b, device), c)
    assert_exact(c, a.float() @ b.float() + torch.arange(128)[:, None])


def test_a_fragment_passes_from_one_team_to_another(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((16, 32)), out: T.Tensor((2, 16, 32))):
        with T.Kernel(1, threads=256):
            t, held = T.get_thread_binding(), T.alloc_fragment((16, 32), "float32")
            with T.ws(0):
                T.copy(x, held)
            with T.ws(1):
                for i, j in T.Parallel(16, 32):
                    held[i, j] = held[i, j] * 2 + j
            if t < 32:
                T.copy(held, out[0, :, :])
            for i, j in T.Parallel(16, 32):
                out[1, i, j] = held[i, j] + held[3, 5]

    x, out = whole((16, 32), "float32", 99), poisoned((2, 16, 32), "float32", device)
    build(kernel)(guarded(x, device), out)
    held = x * 2 + torch.arange(32)
    assert_exact(out, torch.stack([held, held + held[3, 5]]))


def test_arms_read_one_fragment_and_reuse_the_name_of_another(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((2, 16, 32)), bias: T.Tensor(32), out: T.Tensor((2, 16, 32))):
        with T.Kernel(1, threads=192):
            common, held = T.alloc_fragment(32, "float32"), T.alloc_fragment((16, 32), "float32")
            T.copy(bias, common)
            if T.get_thread_binding() < 64:
                T.copy(x[0, :, :], held)
                for i, j in T.Parallel(16, 32):
                    out[0, i, j] = held[i, j] + common[j]
            else:
                T.copy(x[1, :, :], held)
                for i, j in T.Parallel(16, 32):
                    out[1, i, j] = held[i, j] * common[j]

    x, bias = whole((2, 16, 32), "float32", 99), whole((32,), "float32", 9)
    out = poisoned((2, 16, 32), "float32", device)
    build(kernel)(guarded(x, device), guarded(bias, device), out)
    assert_exact(out, torch.stack([x[0] + bias, x[1] * bias]))


def test_a_team_under_conditions_that_all_its_threads_share(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((3, 100)), counts: T.Tensor(3, "int32"), out: T.Tensor((3, 100))):
        with T.Kernel(3, threads=128) as block:
            tile, held = T.alloc_shared(100, "float32"), T.alloc_fragment(100, "float32")
            if counts[block] > 0 and T.get_thread_binding() >= 64:
                T.copy(x[block, :], tile)
                for step in range(counts[block]):
                    if step == 2:
                        break
                    for i in T.Parallel(100):
                        held[i] = tile[(i + 7) % 100]
                    T.copy(held, tile)
                T.copy(tile, out[block, :])

    x, out = whole((3, 100), "float32", 999), poisoned((3, 100), "float32", device)
    build(kernel)(guarded(x, device), guarded(torch.tensor([1, 0, 5]).int(), device), out)
    assert_exact(out[::2], torch.stack([x[0].roll(-7), x[2].roll(-14)]))
    assert_untouched(out[1])


@pytest.mark.parametrize("name", ["interval", "one_warp", "even_threads", "warp_and_a_half", "by_data"])
def test_program_order_holds_under_a_branch(build, device, name):
    @T.prim_func
    def kernel(partner: T.Tensor(256, "int32"), out: T.Tensor(256, "int32")):
        with T.Kernel(1, threads=256):
            t, tile = T.get_thread_binding(), T.alloc_shared(256, "int32")
            if partner[t] >= 0 if name == "by_data" else TEAMS[name](t):
                own = T.alloc_var("int32", init=t)
                for _ in range(3):
                    tile[t] = own
                    own = tile[partner[t]] * 3 + 1
                out[t] = own

    t, out = torch.arange(256), poisoned(256, "int32", device)
    inside = whole((256,), "int32") > 0 if name == "by_data" else TEAMS[name](t)
    partner, own = torch.full((256,), -1).index_put((t[inside],), t[inside].roll(19)), t
    build(kernel)(guarded(partner.int(), device), out)
    for _ in range(3):
        own = own[partner] * 3 + 1
    assert_exact(out[inside.to(device)], own[inside])
    assert (out[~inside.to(device)].cpu() == poisoned(1, "int32", "cpu")).all()


def test_program_order_holds_in_a_loop_that_threads_leave_one_by_one(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(96, "int32"), trips: T.Tensor(96, "int32"), out: T.Tensor(96, "int32")):
        with T.Kernel(1, threads=96):
            t, tile = T.get_thread_binding(), T.alloc_shared(96, "int32")
            tile[t] = x[t]
            for step in range(trips[t]):
                seen = tile[(t + 37) % 96]
                if seen % 5 == 0:
                    continue
                if seen % 7 == 0:
                    break
                tile[t] = seen + step
            out[t] = tile[95 - t]

    x, trips, out = whole((96,), "int32", 99).abs(), whole((96,), "int32", 4, 1).abs(), poisoned(96, "int32", device)
    build(kernel)(guarded(x, device), guarded(trips, device), out)
    running = torch.ones(96, dtype=torch.bool)
    for step in range(4):
        seen = x.roll(-37)
        running &= (step < trips) & ((seen % 5 == 0) | (seen % 7 != 0))
        x = torch.where(running & (seen % 5 != 0), seen + step, x)
    assert_exact(out, x.flip(0))


@pytest.mark.parametrize("staying", [64, 48])
def test_the_threads_that_have_not_returned_are_a_team(build, device, staying):
    @T.prim_func
    def kernel(x: T.Tensor((2, 12, 30)), out: T.Tensor((2, 30))):
        with T.Kernel(2, threads=160) as block:
            tile, sums = T.alloc_shared((12, 30), "float32"), T.alloc_fragment(30, "float32")
            T.copy(x[block, :, :], tile)
            if T.get_thread_binding() >= staying:
                return
            T.reduce_sum(tile, sums, dim=0)
            if block == 1:
                T.thread_return()
            T.copy(sums, tile[0, :])
            T.sync_threads()
            for i in T.Parallel(30):
                out[block, i] = tile[0, 29 - i]

    x, out = whole((2, 12, 30), "float32", 99), poisoned((2, 30), "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out[0], x[0].sum(0).flip(0))
    assert_untouched(out[1])


def test_what_threads_do_before_they_return_comes_first(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(100), out: T.Tensor(100)):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared(100, "float32")
            if T.get_thread_binding() < 64:
                T.copy(x, tile)
                return
            for i in T.Parallel(100):
                out[i] = tile[99 - i]

    x, out = whole((100,), "float32", 999), poisoned(100, "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.flip(0))


@pytest.mark.parametrize("first", [0, 64])
def test_an_update_by_a_fragments_element_is_made_once(build, device, first):
    @T.prim_func
    def kernel(x: T.Tensor(100), out: T.Tensor(102), own: T.Tensor(128)):
        with T.Kernel(1, threads=128):
            tile, total, t = T.alloc_shared(100, "float32"), T.alloc_fragment(1, "float32"), T.get_thread_binding()
            if t >= first:
                T.copy(x, tile)
                T.reduce_sum(tile, total, dim=0)
                tile[99] -= total[0]
                T.copy(tile, out[:100])
                for i in range(2):
                    out[100 + i] += total[0] * (i + 1)
                own[t] += total[0]

    x, out, own = whole((100,), "float32", 99), guarded(torch.ones(102), device), guarded(torch.ones(128), device)
    build(kernel)(guarded(x, device), out, own)
    assert_exact(out, [*x[:99], x[99] - x.sum(), 1 + x.sum(), 1 + 2 * x.sum()])
    assert_exact(own, 1 + x.sum() * (torch.arange(128) >= first))


def test_an_update_that_the_lanes_of_a_role_agree_on_is_made_once(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(40), out: T.Tensor(40)):
        with T.Kernel(1, threads=96):
            if T.get_warp_idx() == 1:
                T.copy(x, out)
                out[39] += x[0]

    x, out = torch.arange(1.0, 41), poisoned(40, "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, [*range(1, 40), 41])


def test_scans_reducers_and_atomics_in_teams(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((6, 70)), scanned: T.Tensor((6, 70)), sums: T.Tensor(6), added: T.Tensor((6, 70))):
        with T.Kernel(1, threads=192):
            t = T.get_thread_binding()
            if t < 64:
                tile = T.alloc_shared((6, 70), "float32")
                T.copy(x, tile)
                T.cumsum(tile, dim=1)
                T.copy(tile, scanned)
            elif t < 160:
                total = T.alloc_reducer(6, "float32", "sum", replication="all")
                T.clear(total)
                for i, j in T.Parallel(6, 70):
                    total[i] += x[i, j]
                T.finalize_reducer(total)
                T.copy(total, sums)
            else:
                held = T.alloc_fragment((6, 70), "float32")
                T.copy(x, held)
                T.atomic_add(added, held)

    x, scanned, sums = whole((6, 70), "float32"), poisoned((6, 70), "float32", device), poisoned(6, "float32", device)
    build(kernel)(guarded(x, device), scanned, sums, added := guarded(torch.ones(6, 70), device))
    for found, expected in (scanned, x.cumsum(1)), (sums, x.sum(1)), (added, x + 1):
        assert_exact(found, expected)


def test_a_tile_operation_under_a_threads_own_data_is_refused(build):
    @T.prim_func
    def kernel(x: T.Tensor(64), out: T.Tensor(64)):
        with T.Kernel(1, threads=64):
            if x[T.get_thread_binding()] > 0:
                T.copy(x, out)

    with pytest.raises(ProgramError, match=r"(?s)test_teams.py:\d+: all threads .* T.copy\(x, out\)"):
        build(kernel)


@pytest.mark.parametrize("threads", [1, 16, 64])
def test_a_branch_of_plain_statements_adds_a_fragment_once(build, device, threads):
    @T.prim_func
    def kernel(x: T.Tensor((1, 64), "float32"), out: T.Tensor(1, "float32")):
        with T.Kernel(1, threads=128):
            row, total = T.alloc_fragment((1, 64), "float32"), T.alloc_fragment(1, "float32")
            T.copy(x, row)
            T.reduce_sum(row, total, dim=1)
            if T.get_thread_binding() < threads:
                out[0] += total[0]

    out = guarded(torch.full((1,), 5.0), device)
    build(kernel)(guarded(torch.ones(1, 64), device), out)
    assert_exact(out, [69])


def test_a_copy_whose_place_depends_on_the_thread_is_refused(build):
    @T.prim_func
    def kernel(x: T.Tensor((128, 8), "float32"), out: T.Tensor((128, 8), "float32")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            T.copy(x[t, 0:8], out[t, 0:8])

    with pytest.raises(ProgramError, match=r"test_teams.py:\d+: .*its place in x depends on the thread"):
        build(kernel)


def test_a_role_that_may_not_overwrite_anothers_fragment_gets_no_copy_of_its_own(build):
    @T.prim_func
    def kernel(a: T.Tensor((2, 64)), out: T.Tensor((2, 2, 64))):
        with T.Kernel(1, threads=128):
            held = T.alloc_fragment(64, "float32")
            for step in range(2):
                if T.get_thread_binding() < 64:
                    T.copy(a[0, :], held)
                    T.copy(held, out[step, 0, :])
                else:
                    if step == 1:
                        T.copy(a[1, :], held)
                    T.copy(held, out[step, 1, :])

    with pytest.raises(ProgramError, match="both write all of held"):
        build(kernel)


def test_a_loop_in_lockstep_ends_when_all_threads_have_left_it(build, device):
    @T.prim_func
    def kernel(trips: T.Tensor(32, "int32"), out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            thread, ring = T.get_thread_binding(), T.alloc_shared(32, "int32")
            ring[thread] = thread
            for trip in range(2**31 - 1):
                if trip >= trips[thread]:
                    break
                passed = ring[(thread + 1) % 32]
                ring[thread] = passed
            out[thread] = ring[thread]

    build(kernel)(guarded(torch.full((32,), 3, dtype=torch.int32), device), out := poisoned(32, "int32", device))
    assert_exact(out, torch.arange(32).roll(-3))
