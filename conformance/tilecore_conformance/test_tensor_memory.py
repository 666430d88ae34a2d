"""Hand schedules for Blackwell: tiles in tensor memory, products by one CTA and by two, scales, and work stealing."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import EmulationError, ProgramError

from .harness import assert_exact, guarded, poisoned, whole

needs_tcgen05 = pytest.mark.needs("tcgen05")
pytestmark = pytest.mark.calls("alloc_tmem")


def ring(m, n, tk, dtype, ctas, a_turned=False, b_turned=True, stages=2, steps=3, total="float32", waits=True):
    """One warp loads, one multiplies, and then the whole block stores. `m` is a block's rows."""
    a_order, b_order, share = -1 if a_turned else 1, -1 if b_turned else 1, n // ctas

    @T.prim_func
    def kernel(
        a: T.Tensor((ctas * m, steps * tk)[::a_order], dtype), b: T.Tensor((steps * tk, n)[::b_order], dtype),
        out: T.Tensor((ctas * m, n), total),
    ):  # fmt: skip
        with T.ClusterKernel(ctas, threads=256, cluster_dims=ctas) as rank:
            left = T.alloc_shared((stages, *(m, tk)[::a_order]), dtype)
            right = T.alloc_shared((stages, *(tk, share)[::b_order]), dtype)
            sums, staged = T.alloc_tmem((m, n), total), T.alloc_shared((m, n), total)
            full, free = T.alloc_cluster_barrier([32 * ctas] * stages), T.alloc_barrier([1] * stages)
            done = T.alloc_barrier(1)
            if T.get_warp_idx() == 0:
                for k in T.serial(steps):
                    slot = k % stages
                    T.barrier_wait(free[slot], (k // stages + 1) % 2)
                    T.tma_copy(a[(rank * m, k * tk)[::a_order]], left[slot, :, :], barrier=full[slot])
                    T.tma_copy(b[(k * tk, rank * share)[::b_order]], right[slot, :, :], barrier=full[slot])
                    T.mbarrier_arrive(full[slot], 0)
            elif T.get_warp_idx() == 1 and rank == 0:
                for k in T.serial(steps):
                    slot = k % stages
                    T.barrier_wait(full[slot], k // stages % 2)
                    operands = left[slot, :, :], right[slot, :, :], sums, a_turned, b_turned
                    T.tcgen05_gemm(*operands, clear_accum=k == 0, mbar=free[slot], use_2cta=ctas == 2)
                T.tcgen05_mma_arrive(done, arrive_2cta=ctas == 2)
            if waits:
                T.barrier_wait(done, 0)
            T.copy(sums, staged)
            T.copy(staged, out[rank * m, 0])
            T.deallocate_tmem(sums)

    def check(compiled, device):
        a, b = whole((ctas * m, steps * tk), dtype), whole((steps * tk, n), dtype, seed=1)
        out = poisoned((ctas * m, n), total, device)
        compiled(guarded(a.T if a_turned else a, device), guarded(b.T if b_turned else b, device), out)
        assert_exact(out, a.double() @ b.double())

    return kernel, check


@needs_tcgen05
@pytest.mark.parametrize(
    ("sizes", "form"),
    [
        pytest.param((128, 64, 32, "float16", 2), {"b_turned": False}, marks=pytest.mark.smoke),
        ((256, 48, 16, "float32", 1), {}),
        ((64, 192, 32, "bfloat16", 1), {"a_turned": True, "b_turned": False}),
        ((64, 128, 64, "float8_e4m3fn", 2), {"a_turned": True, "total": "float16"}),
        ((96, 64, 32, "float8_e5m2", 1), {"b_turned": False}),
    ],
)
def test_a_ring_feeds_products_into_tensor_memory(build, device, sizes, form):
    program, check = ring(*sizes, **form)
    check(kernel := build(program), device)
    assert f"cta_group::{sizes[-1]}.kind" in kernel.get_kernel_source()


@needs_tcgen05
def test_integers_are_multiplied_or_refused(build, device, target):
    program, check = ring(128, 32, 32, "int8", 1, total="int32")
    if "tcgen05.i8" in target.features:
        check(build(program), device)
    else:
        with pytest.raises(ProgramError, match=f"floats on {target.name}"):
            build(program)


@needs_tcgen05
def test_an_epilogue_takes_the_bytes_of_the_operands(build, device):
    program, check = ring(128, 128, 64, "float16", 1, stages=6, steps=2)  # 192 KiB, and 64 for the epilogue
    check(build(program), device)


@needs_tcgen05
def test_one_program_holds_kernels_of_one_cta_and_of_two(build, device):
    @T.macro
    def product(a, b, out, ctas):
        with T.ClusterKernel(2, threads=128, cluster_dims=ctas) as block:
            left, right = T.alloc_shared((128, 32), "float16"), T.alloc_shared((64 // ctas, 32), "float16")
            sums, staged = T.alloc_tmem((128, 64), "float32"), T.alloc_shared((128, 64), "float32")
            full, done = T.alloc_cluster_barrier(32 * ctas), T.alloc_barrier(1)
            if T.get_warp_idx() == 0:
                T.tma_copy(a[block * 128, 0], left, barrier=full)
                T.tma_copy(b[block % ctas * 32, 0], right, barrier=full)
                T.mbarrier_arrive(full, 0)
            elif T.get_warp_idx() == 1 and block % ctas == 0:
                T.barrier_wait(full, 0)
                T.tcgen05_gemm(left, right, sums, False, True, clear_accum=True, mbar=done, use_2cta=ctas == 2)
            T.barrier_wait(done, 0)
            T.copy(sums, staged)
            T.copy(staged, out[ctas - 1, block * 128, 0])

    @T.prim_func
    def kernel(a: T.Tensor((256, 32), "float16"), b: T.Tensor((64, 32), "float16"), out: T.Tensor((2, 256, 64))):
        product(a, b, out, 1)
        product(a, b, out, 2)

    a, b = whole((256, 32), "float16"), whole((64, 32), "float16", seed=1)
    build(kernel)(guarded(a, device), guarded(b, device), out := poisoned((2, 256, 64), "float32", device))
    assert_exact(out, (a.double() @ b.double().T).expand(2, -1, -1))


@needs_tcgen05
def test_sums_that_are_read_before_the_wait_are_reported(build):
    program, check = ring(128, 32, 16, "float16", 1, waits=False)
    with pytest.raises(EmulationError, match="race on tensor memory"):
        check(build(program), "cpu")


@needs_tcgen05
@pytest.mark.parametrize("how", ["by hand", "plain", "signalled"])
def test_sums_are_rescaled_by_the_warps_that_vote_for_it(build, device, how):
    @T.prim_func
    def kernel(
        x: T.Tensor((3, 128, 32), "float16"), y: T.Tensor((32, 32), "float16"), factors: T.Tensor((3, 128)),
        out: T.Tensor((128, 32)),
    ):  # fmt: skip
        with T.Kernel(2, threads=128) as block:
            left, right = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 32), "float16")
            first, rounded = T.alloc_tmem((128, 32), "float32"), T.alloc_tmem((128, 32), "float16")
            sums, half = T.alloc_tmem((2, 128, 32), "float32"), T.alloc_fragment((128, 16), "float32")
            done, thread = None if how == "plain" else T.alloc_barrier(1), T.get_thread_binding()
            if block == 1:
                T.thread_return()
            T.copy(y, right)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(x[k, :, :], left)
                if how == "by hand":
                    T.tcgen05_gemm(left, right, first, clear_accum=True, mbar=done)
                else:
                    T.gemm(left, right, first, clear_accum=True, mbar=done)
                if how != "plain":
                    T.barrier_wait(done, k % 2)
                T.tcgen05_after_thread_sync()
                T.copy(first, rounded)
                T.tcgen05_before_thread_sync()
                if T.any_sync(factors[k, thread] != 1):
                    for part in T.unroll(2):
                        T.copy(sums[1, :, part * 16 : part * 16 + 16], half)
                        for i, j in T.Parallel(128, 16):
                            half[i, j] *= factors[k, i]
                        T.copy(half, sums[1, :, part * 16 : part * 16 + 16])
                T.gemm(rounded, right, sums[1, :, :], transpose_B=True, clear_accum=k == 0)
            T.copy(sums[1, :, :], out)

    x, y, factors = whole((3, 128, 32), "float16"), whole((32, 32), "float16", seed=1), torch.ones(3, 128)
    factors[1, 40], factors[2, 100] = 2, -1
    out, expected = poisoned((128, 32), "float32", device), 0
    build(kernel)(*(guarded(each, device) for each in (x, y, factors)), out)
    for k in range(3):
        expected = expected * factors[k, :, None] + x[k].double() @ y.double() @ y.double().T
    assert_exact(out, expected)


@needs_tcgen05
@pytest.mark.parametrize("has_own_barriers", [False, True])
def test_each_role_waits_for_its_own_plain_products(build, device, has_own_barriers):
    @T.prim_func
    def kernel(x: T.Tensor((2, 64, 32), "float16"), out: T.Tensor((2, 64, 64))):
        with T.Kernel(1, threads=256):
            tiles, sums = T.alloc_shared((2, 64, 32), "float16"), [T.alloc_tmem((64, 64), "float32") for _ in "ab"]
            T.copy(x, tiles)
            T.fence_proxy_async()
            T.sync_threads()

            def square(side):
                with T.ws(side):
                    T.gemm(tiles[side, :, :], tiles[0, :, :], sums[side], transpose_B=True, clear_accum=True)
                    T.gemm(tiles[side, :, :], tiles[1, :, :], sums[side], transpose_B=True)
                    T.copy(sums[side], out[side, :, :])

            square(0)
            square(1)

    x, out = whole((2, 64, 32), "float16"), poisoned((2, 64, 64), "float32", device)
    build(kernel, pass_configs={"tl.disable_thread_storage_sync": has_own_barriers})(guarded(x, device), out)
    assert_exact(out, x.double() @ x.double().sum(0).T)


def with_scales(rows, dtype, block, seed):
    """The stored elements, words of scales for each 4 * block of K = 512, and the values."""
    values, powers = whole((rows, 512), "int8", 4, seed), whole((rows, 512 // block), "int32", 2, seed + 2)
    codes = torch.tensor([0, 2, 4, 5, 6], dtype=torch.uint8)[values.abs().long()] | (values < 0).byte() << 3
    stored = codes[:, ::2] | codes[:, 1::2] << 4 if "float4" in dtype else values.to(getattr(torch, dtype))
    words = (powers + 127).byte().view(torch.int32).T.contiguous()
    return stored, words, values * (2.0**powers).double().repeat_interleave(block, 1)


@needs_tcgen05
@pytest.mark.parametrize(
    ("dtypes", "blocks", "ctas"),
    [
        pytest.param(("float4_e2m1fn", "float8_e4m3fn"), (128, 64), 2, marks=pytest.mark.smoke),
        (("float4_e2m1fn", "float4_e2m1fn"), (32, 32), 1),
    ],
)
def test_products_with_scales(build, device, dtypes, blocks, ctas):
    n, pair = 128 * ctas, {"use_2cta": ctas == 2}
    tiles = [T.float4_e2m1_unpacked if each != dtypes[1] else each for each in dtypes]

    @T.prim_func
    def kernel(
        a: T.Tensor((n, 512), dtypes[0]), a_words: T.Tensor((128 // blocks[0], n), "int32"),
        b: T.Tensor((n, 512), dtypes[1]), b_words: T.Tensor((128 // blocks[1], n), "int32"), out: T.Tensor((n, n)),
    ):  # fmt: skip
        with T.ClusterKernel(ctas, threads=128, cluster_dims=ctas) as rank:
            left, right = (T.alloc_shared((128, 128), each) for each in tiles)
            words = [T.alloc_shared(rows, "int32") for rows in (128, n)]
            scales = [T.alloc_tmem((128, rows // 32), "int32") for rows in (128, n)]
            sums, loaded, done = T.alloc_tmem((128, n), "float32"), T.alloc_barrier(128), T.alloc_barrier(1)
            for k in T.serial(4):
                T.tma_copy(a[rank * 128, k * 128], left, barrier=loaded)
                T.tma_copy(b[rank * 128, k * 128], right, barrier=loaded)
                T.barrier_arrive(loaded)
                T.copy(a_words[k * 32 // blocks[0], rank * 128], words[0])
                T.copy(b_words[k * 32 // blocks[1], 0], words[1])
                T.tcgen05_sf_warp_transpose(words[0])
                T.tcgen05_sf_warp_transpose(words[1])
                T.barrier_wait(loaded, k % 2)
                T.cluster_sync()
                T.tcgen05_cp_warpx4(words[0], scales[0], **pair)
                T.tcgen05_cp_warpx4(words[1], scales[1], **pair)
                T.tcgen05_gemm_blockscaled(
                    left, right, sums, *scales, transpose_B=True, clear_accum=k == 0, mbar=done, k_start=k * 128,
                    sf_a_granularity_k=blocks[0], sf_b_granularity_k=blocks[1], **pair,
                )  # fmt: skip
                T.barrier_wait(done, k % 2)
            T.copy(sums, out[rank * 128, 0])

    (*a, left), (*b, right) = (with_scales(n, dtypes[side], blocks[side], side) for side in (0, 1))
    out = poisoned((n, n), "float32", device)
    build(kernel)(*(guarded(each, device) for each in (*a, *b)), out)
    assert_exact(out, left @ right.T)


@pytest.mark.needs("clusterlaunchcontrol")
@pytest.mark.parametrize("ctas", [1, 2])
def test_blocks_take_over_the_work_of_those_that_they_cancel(build, device, ctas):
    @T.prim_func
    def kernel(visits: T.Tensor((2, 2, 4), "int32")):
        with T.ClusterKernel(4, 2, 2, threads=32, cluster_dims=ctas) as (x, y, z):
            answer, answered = T.alloc_shared(4, "uint32"), T.alloc_barrier(1)
            place, rank = T.alloc_local(3, "int32"), T.block_rank_in_cluster()
            place[0], place[1], place[2] = x, y, z
            for trip in T.serial(16):
                if T.get_thread_binding() == 0:
                    T.atomic_add(visits[place[2], place[1], place[0]], 1)
                    T.mbarrier_arrive_expect_tx(answered, 16)
                T.cluster_sync()
                if T.get_thread_binding() == 0 and rank == 0:
                    (T.clc_try_cancel_multicast if ctas == 2 else T.clc_try_cancel)(answer, answered)
                T.barrier_wait(answered, trip % 2)
                if T.clc_is_canceled(answer) == 0:
                    break
                place[0] = T.int32(T.clc_get_first_ctaid_x(answer)) + rank
                place[1], place[2] = T.clc_get_first_ctaid_y(answer), T.clc_get_first_ctaid_z(answer)

    visits = guarded(torch.zeros(2, 2, 4, dtype=torch.int32), device)
    build(kernel)(visits)
    assert_exact(visits, torch.ones(2, 2, 4))


@needs_tcgen05
def test_threads_do_not_stand_in_for_a_load_that_reports_to_a_peer(build):
    with pytest.raises(ProgramError, match="TMA cannot copy a to left for a product by two CTAs"):
        build(ring(128, 64, 32, "float16", 2)[0], pass_configs={"tilecore.disable": ["tma"]})


def _with_shared_scales(sums, tile):
    a, b = (T.alloc_shared((rows, 128), "float8_e4m3fn") for rows in (128, 64))
    T.gemm_scaled(a, T.alloc_shared((128, 4), "uint8"), b, T.alloc_shared((64, 4), "uint8"), sums)


def _sparse(sums, tile):
    T.gemm_sp(tile[:, 0:32], T.alloc_shared((128, 4), "int16"), tile[0:64, :], sums)


def _returns_in_a_role(sums, tile):
    with T.If(T.get_thread_binding() < 32), T.Then():
        T.thread_return()


@needs_tcgen05
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda sums, tile: T.clear(sums), "sums is in tensor memory, which has no views and no single elements"),
        (lambda sums, tile: T.copy(sums[0:64, :], tile[0:64, :]), "rows in multiples of 128"),
        (lambda sums, tile: T.copy(sums, T.alloc_tmem((8, 128, 64), "float32")[1, :, :]), "576 columns"),
        (lambda sums, tile: T.tcgen05_mma_arrive(T.alloc_barrier(1), arrive_2cta=True), "cluster_dims=2"),
        (lambda sums, tile: T.gemm(tile[:, 4:20], tile[0:16, :], sums), "tile in the compiler's layout"),
        (_with_shared_scales, "its scales there too"),
        (_sparse, "a dense A"),
        (_returns_in_a_role, "only all its threads can return early"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is read before anything is written")
def test_mistakes_are_refused(build, mistake, message):
    with pytest.raises(ProgramError, match=rf"(?s)test_tensor_memory.py:\d+.*{message}"):

        @T.prim_func
        def kernel(x: T.Tensor((128, 64), "float16")):
            with T.Kernel(1, threads=128):
                sums, tile = T.alloc_tmem((128, 64), "float32"), T.alloc_shared((128, 64), "float16")
                T.copy(x, tile)
                T.copy(tile, sums)
                mistake(sums, tile)

        build(kernel)
