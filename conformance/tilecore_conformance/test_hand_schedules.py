"""Right schedules, written by hand: roles that meet at mbarriers and named barriers, and products kept in flight."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole

NO_AUTOMATIC_BARRIERS = {"tl.disable_thread_storage_sync": True}


def check_product(kernel, device, m, n, k):
    a, b, c = whole((m, k), "float16"), whole((k, n), "float16", seed=1), poisoned((m, n), "float32", device)
    kernel(guarded(a, device), guarded(b, device), c)
    assert_exact(c, a.float() @ b.float())


def ring_gemm(m, n, k, stages):
    """A producer warp, and two consumer warpgroups that release a slot once the next product has been issued."""

    @T.prim_func
    def kernel(a: T.Tensor((m, k), "float16"), b: T.Tensor((k, n), "float16"), c: T.Tensor((m, n))):
        with T.Kernel(T.ceildiv(m, 128), threads=384) as row:
            a_ring, b_ring = T.alloc_shared((stages, 128, 32), "float16"), T.alloc_shared((stages, 32, 64), "float16")
            accumulator = T.alloc_fragment((128, 64), "float32")
            full, empty = T.alloc_barrier([32] * stages), T.alloc_barrier([256] * stages)
            t = T.get_thread_binding()
            if t < 256:
                T.set_max_nreg(232, 1)
                for step in range(T.ceildiv(k, 32)):
                    slot = step % stages
                    T.barrier_wait(full[slot], step // stages % 2)
                    T.wgmma_gemm(a_ring[slot, :, :], b_ring[slot, :, :], accumulator, clear_accum=step == 0)
                    T.wait_wgmma(1)
                    if step > 0:
                        T.barrier_arrive(empty[(step - 1) % stages])
                T.wait_wgmma(0)
                T.warpgroup_fence_operand(accumulator)
                T.copy(accumulator, c[row * 128, 0])
            else:
                T.set_max_nreg(40, 0)
                if t // 32 == 8:
                    for step in range(T.ceildiv(k, 32)):
                        slot = step % stages
                        T.barrier_wait(empty[slot], step // stages % 2 ^ 1)
                        T.tma_copy(a[row * 128, step * 32], a_ring[slot, :, :], barrier=full[slot])
                        T.tma_copy(b[step * 32, 0], b_ring[slot, :, :], barrier=full[slot])
                        T.barrier_arrive(full[slot])

    return kernel


@pytest.mark.needs("mbarrier")
@pytest.mark.parametrize(("stages", "options"), [(2, {}), (3, NO_AUTOMATIC_BARRIERS)], ids=["automatic", "manual"])
def test_a_ring_with_products_in_flight(build, device, stages, options):
    check_product(build(ring_gemm(150, 56, 200, stages), pass_configs=options), device, 150, 56, 200)


@pytest.mark.needs("wgmma")
def test_a_hand_schedule_gets_the_instructions_it_asks_for(build, machine_code):
    code = machine_code(build(ring_gemm(256, 64, 1024, 3)))
    assert all(instruction in code for instruction in ("UTMALDG", "HGMMA", "USETMAXREG", "SYNCS"))
    assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in code  # the assembler did not serialise the products


@pytest.mark.needs("mbarrier")
@pytest.mark.parametrize("options", [{}, NO_AUTOMATIC_BARRIERS], ids=["automatic", "manual"])
def test_consecutive_roles_that_each_loop(build, device, options):
    @T.prim_func
    def kernel(a: T.Tensor((64, 160), "float16"), b: T.Tensor((160, 64), "float16"), c: T.Tensor((64, 64))):
        with T.Kernel(1, threads=256):
            a_tile, b_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            accumulator = T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(arrive_count=128)
            with T.ws(1):
                T.dec_max_nreg(64)
                for step in range(5):
                    T.mbarrier_wait_parity(empty, (step + 1) % 2)
                    T.tma_copy(a[0, step * 32], a_tile, barrier=full)
                    T.copy(b[step * 32, 0], b_tile)  # ordinary stores, under the same barrier
                    T.fence_proxy_async()
                    T.mbarrier_arrive(full)
            with T.ws(0):
                T.inc_max_nreg(192)
                T.clear(accumulator)
                for step in range(5):
                    T.mbarrier_wait_parity(full, step % 2)
                    T.gemm(a_tile, b_tile, accumulator)
                    T.mbarrier_arrive(empty)
                T.copy(accumulator, c)

    check_product(build(kernel, pass_configs=options), device, 64, 64, 160)


@pytest.mark.needs("mbarrier")
@pytest.mark.parametrize("stages, reads_last_tile", [(2, False), (3, False), (3, True)])
def test_one_staged_loop_around_the_roles(build, device, stages, reads_last_tile):
    @T.prim_func
    def kernel(a: T.Tensor((64, 160), "float16"), b: T.Tensor((160, 64), "float16"), c: T.Tensor((64, 64))):
        with T.Kernel(1, threads=256):
            a_tile, b_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            accumulator = T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            T.clear(accumulator)
            for step in T.Pipelined(5, num_stages=stages):
                with T.ws(0):
                    T.barrier_wait(empty, (step + 1) % 2)
                    T.tma_copy(a[0, step * 32], a_tile, barrier=full)
                    T.tma_copy(b[step * 32, 0], b_tile, barrier=full)
                    T.barrier_arrive(full)
                with T.ws(1):
                    T.barrier_wait(full, step % 2)
                    T.gemm(a_tile, b_tile, accumulator)
                    T.barrier_arrive(empty)
            if reads_last_tile:
                with T.ws(1):
                    for i, j in T.Parallel(64, 64):
                        accumulator[i, j] += a_tile[i, j // 2] - a[i, 128 + j // 2]
            T.copy(accumulator, c)

    check_product(built := build(kernel), device, 64, 64, 160)
    assert ("hand_rings declined" if reads_last_tile else f"its barriers have {stages} stages") in built.explain()


@pytest.mark.needs("mbarrier")
@pytest.mark.parametrize("update", ["store", "atomic"])
def test_a_role_updates_the_tile_that_a_staged_loop_hands_it(build, device, update):
    @T.prim_func
    def kernel(x: T.Tensor((5, 256), "int32"), out: T.Tensor((5, 256), "int32")):
        with T.Kernel(1, threads=256):
            tile, full, empty = T.alloc_shared(256, "int32"), T.alloc_barrier(128), T.alloc_barrier(128)
            for step in T.Pipelined(5, num_stages=2):
                with T.ws(0):
                    T.barrier_wait(empty, (step + 1) % 2)
                    T.tma_copy(x[step, :], tile, barrier=full)
                    T.barrier_arrive(full)
                with T.ws(1):
                    T.barrier_wait(full, step % 2)
                    for i in T.Parallel(256):
                        if update == "store":
                            tile[i] += i
                        else:
                            T.atomic_add(tile[i], i)
                    for i in T.Parallel(256):
                        out[step, i] = tile[255 - i]
                    T.barrier_arrive(empty)

    x, out, built = whole((5, 256), "int32"), poisoned((5, 256), "int32", device), build(kernel)
    built(guarded(x, device), out)
    assert_exact(out, (x + torch.arange(256)).flip(1))
    assert "its barriers have 2 stages" in built.explain()


@pytest.mark.needs("mbarrier")
def test_three_roles_in_a_chain_with_their_own_tile_schedulers(build, device):
    """A loading thread, a computing warpgroup and a storing warp. The last tile is loaded by a masked loop."""
    rows = T.dynamic("rows")

    @T.prim_func
    def kernel(x: T.Tensor((rows, 3, 32)), out: T.Tensor((rows, 3, 32))):
        with T.Kernel(2, threads=192) as worker:
            loaded, computed = T.alloc_shared((2, 16, 32), "float32"), T.alloc_shared((16, 32), "float32")
            held, sums = T.alloc_fragment((16, 32), "float32"), T.alloc_fragment(32, "float32")
            full, empty = T.alloc_barrier([32, 32]), T.alloc_barrier([128, 128])
            done, stored = T.alloc_barrier(128), T.alloc_barrier(32)
            tiles, warp = T.PersistentTileScheduler(T.ceildiv(rows, 16), 3, num_workers=2), T.get_warp_idx()
            tiles.init(worker)
            if warp == 4:
                while tiles.valid():
                    n, top = tiles.current_iter, tiles.m_idx * 16
                    T.barrier_wait(empty[n % 2], (n // 2 + 1) % 2)
                    if top + 16 <= rows:
                        T.tma_copy(x[top : top + 16, tiles.n_idx, :], loaded[n % 2, :, :], barrier=full[n % 2])
                    else:
                        for i, j in T.Parallel(16, 32):
                            loaded[n % 2, i, j] = x[top + i, tiles.n_idx, j] if top + i < rows else 1
                    T.barrier_arrive(full[n % 2])
                    tiles.next_tile()
            elif warp == 5:
                while tiles.valid():
                    T.barrier_wait(done, tiles.current_iter % 2)
                    T.tma_copy(computed, out[tiles.m_idx * 16 : tiles.m_idx * 16 + 16, tiles.n_idx, :])
                    T.tma_store_wait()
                    T.barrier_arrive(stored)
                    tiles.next_tile()
            else:
                while tiles.valid():
                    n = tiles.current_iter
                    T.barrier_wait(full[n % 2], n // 2 % 2)
                    T.copy(loaded[n % 2, :, :], held)
                    T.barrier_arrive(empty[n % 2])
                    T.reduce_sum(held, sums, dim=0)
                    T.barrier_wait(stored, (n + 1) % 2)
                    for i, j in T.Parallel(16, 32):
                        computed[i, j] = held[i, j] + sums[j]
                    T.fence_proxy_async()
                    T.barrier_arrive(done)
                    tiles.next_tile()

    x, out = whole((40, 3, 32), "float32", 99), poisoned((40, 3, 32), "float32", device)
    build(kernel)(guarded(x, device), out)
    sums = torch.cat([x, torch.ones(8, 3, 32)]).view(3, 16, 3, 32).sum(1)
    assert_exact(out, x + sums.repeat_interleave(16, 0)[:40])


@pytest.mark.needs("mbarrier")
def test_roles_meet_and_exchange_operands(build, device):
    """Each warpgroup writes the other's left operand, with no fence of the program's own."""

    @T.prim_func
    def kernel(a: T.Tensor((128, 64), "float16"), b: T.Tensor((64, 32), "float16"), c: T.Tensor((128, 32))):
        with T.Kernel(1, threads=256):
            halves, b_tile = T.alloc_shared((2, 64, 64), "float16"), T.alloc_shared((64, 32), "float16")
            meeting = T.alloc_barrier(256)
            T.copy(b, b_tile)

            @T.macro
            def role(own):
                accumulator = T.alloc_fragment((64, 32), "float32")
                T.copy(a[(1 - own) * 64, 0], halves[1 - own, :, :])
                T.barrier_arrive(meeting)
                T.barrier_wait(meeting, 0)
                T.gemm(halves[own, :, :], b_tile, accumulator, clear_accum=True)
                T.copy(accumulator, c[own * 64, 0])

            if T.get_thread_binding() < 128:
                role(0)
            else:
                role(1)

    check_product(build(kernel), device, 128, 32, 64)


@pytest.mark.needs("mbarrier")
def test_bytes_that_the_program_expects_itself(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(256), out: T.Tensor(256)):
        with T.Kernel(1, threads=64):
            tile, full = T.alloc_shared(256, "float32"), T.alloc_barrier(1)
            if T.shuffle_elect(0):
                T.mbarrier_expect_tx(full, 0)
                T.tma_copy(x, tile, barrier=full[0])
                T.mbarrier_arrive_expect_tx(full, 0)
            T.mbarrier_wait_parity(full, 0)
            for i in T.Parallel(256):
                out[i] = tile[255 - i]

    x, out = whole((256,), "float32", 999), poisoned(256, "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.flip(0))


@pytest.mark.parametrize("reads_registers", [False, True])
@pytest.mark.calls("wgmma_gemm")
def test_other_work_runs_while_a_product_is_in_flight(build, device, reads_registers):
    """Two products are queued, and the first is used while the second runs. Without WGMMA each is a T.gemm."""

    @T.prim_func
    def kernel(q: T.Tensor((64, 32), "float16"), k: T.Tensor((3, 32, 32), "float16"), out: T.Tensor((64, 32))):
        with T.Kernel(1, threads=128):
            q_tile, k_tiles = T.alloc_shared((64, 32), "float16"), T.alloc_shared((3, 32, 32), "float16")
            scores, total = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
            weights = (T.alloc_fragment if reads_registers else T.alloc_shared)((64, 32), "float16")
            largest = T.alloc_fragment(64, "float32")
            T.copy(q, q_tile)
            T.copy(k, k_tiles)
            T.clear(weights)
            T.clear(total)
            for step in range(3):
                T.wgmma_gemm(q_tile, k_tiles[step, :, :], scores, transpose_B=True, clear_accum=True)
                T.wgmma_gemm(weights, k_tiles[step, :, :], total)
                T.wait_wgmma(1)
                T.reduce_max(scores, largest, dim=1)
                T.wait_wgmma(0)
                for i, j in T.Parallel(64, 32):
                    weights[i, j] = scores[i, j] - largest[i]
            T.copy(total, out)

    q, k, out = whole((64, 32), "float16"), whole((3, 32, 32), "float16", seed=1), poisoned((64, 32), "float32", device)
    build(kernel)(guarded(q, device), guarded(k, device), out)
    scores = q.float() @ k.float().mT
    assert_exact(out, ((scores - scores.amax(2, keepdim=True))[:2] @ k.float()[1:]).sum(0))


@pytest.mark.needs("named_barriers")
@pytest.mark.parametrize("first_id", [1, 100])
@pytest.mark.parametrize("options", [{}, NO_AUTOMATIC_BARRIERS], ids=["automatic", "manual"])
def test_ping_pong_on_named_barriers(build, device, first_id, options):
    """The reductions have barriers of their own, which must not clash with the program's."""

    @T.prim_func
    def kernel(x: T.Tensor((6, 128)), out: T.Tensor(128)):
        with T.Kernel(1, threads=256):
            state, t = T.alloc_shared(128, "float32"), T.get_thread_binding()

            @T.macro
            def role(own):
                held, largest = T.alloc_fragment(128, "float32"), T.alloc_fragment(1, "float32")
                for step in range(3):
                    T.copy(x[step * 2 + own, :], held)
                    T.reduce_max(held, largest, dim=0)
                    T.sync_threads(first_id + own, 256)
                    state[t % 128] = state[t % 128] * 2 + largest[0]
                    if own == 0 or step < 2:
                        T.named_barrier_arrive(first_id + 1 - own, 256)

            if t < 128:
                role(0)
            else:
                state[255 - t] = 255 - t
                T.named_barrier_arrive(first_id, 256)
                role(1)
                out[t - 128] = state[t - 128]

    x, out, state = whole((6, 128), "float32", 999), poisoned(128, "float32", device), torch.arange(128)
    build(kernel, pass_configs=options)(guarded(x, device), out)
    for largest in x.amax(1):
        state = state * 2 + largest
    assert_exact(out, state)


@pytest.mark.needs("named_barriers")
def test_a_named_barrier_whose_id_is_computed(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(192), out: T.Tensor(192)):
        with T.Kernel(1, threads=192):
            tile, t = T.alloc_shared(192, "float32"), T.get_thread_binding()
            tile[t] = x[t]
            T.sync_threads(1 + t // 64, 64)
            out[t] = tile[t ^ 63]

    x, out = whole((192,), "float32", 999), poisoned(192, "float32", device)
    build(kernel, pass_configs=NO_AUTOMATIC_BARRIERS)(guarded(x, device), out)
    assert_exact(out, x[torch.arange(192) ^ 63])


@pytest.mark.needs("setmaxnreg")
@pytest.mark.parametrize("asked, reason", [(240, "registers more than the block has"), (168, "without them")])
def test_budgets_that_would_hang_or_gain_nothing_are_dropped(build, device, asked, reason):
    @T.prim_func
    def kernel(x: T.Tensor(384), out: T.Tensor(384)):
        with T.Kernel(1, threads=384):
            t = T.get_thread_binding()
            if t < 128:
                T.dec_max_nreg(96)
                out[t] = -x[t]
            else:
                T.inc_max_nreg(asked)
                out[t] = x[t]

    x, out = whole((384,), "float32", 999), poisoned(384, "float32", device)
    built = build(kernel)
    assert reason in built.explain()
    built(guarded(x, device), out)
    assert_exact(out, torch.cat([-x[:128], x[128:]]))


@pytest.mark.calls("annotate_producer_reg_dealloc")
def test_budgets_for_automatic_roles_change_no_result(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((128, 96), "float16"), b: T.Tensor((96, 64), "float16"), c: T.Tensor((128, 64))):
        with T.Kernel(1, threads=256):
            a_tile, b_tile = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 64), "float16")
            accumulator = T.alloc_fragment((128, 64), "float32")
            T.annotate_producer_reg_dealloc(40)
            T.annotate_consumer_reg_alloc(232)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(a[0, step * 32], a_tile)
                T.copy(b[step * 32, 0], b_tile)
                T.gemm(a_tile, b_tile, accumulator, clear_accum=step == 0)
            T.copy(accumulator, c)

    check_product(build(kernel), device, 128, 64, 96)


@pytest.mark.calls("wgmma_gemm")
def test_a_product_that_falls_back_waits_for_those_in_flight(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((64, 72), "float16"), b: T.Tensor((72, 64), "float16"), c: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            acc = T.alloc_fragment((64, 64), "float32")
            parts = [(T.alloc_shared((64, k), "float16"), T.alloc_shared((k, 64), "float16")) for k in (64, 8)]
            for n, (left, right) in enumerate(parts):
                T.copy(a[0, 64 * n], left)
                T.copy(b[64 * n, 0], right)
            for n, (left, right) in enumerate(parts):
                T.wgmma_gemm(left, right, acc, clear_accum=n == 0)
            T.wait_wgmma(0)
            T.copy(acc, c)

    check_product(build(kernel), device, 64, 64, 72)
