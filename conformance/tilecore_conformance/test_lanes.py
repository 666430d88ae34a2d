"""Lanes, warps and warpgroups: their indices, shuffles and the warp barrier."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, assert_untouched, guarded, poisoned, whole


def test_indices_count_threads_along_every_axis(build, device):
    @T.prim_func
    def kernel(out: T.Tensor((6, 48, 8), "int32")):
        with T.Kernel(1, threads=(48, 6)):
            x, y, _ = T.get_thread_bindings()
            places = [T.get_lane_idx(), T.get_warp_idx(), T.get_warp_idx_sync(16), T.get_warp_group_idx()]
            places = [*places, T.get_warp_group_idx(32, 2), T.get_lane_idx(8), T.shuffle_elect(64), T.shuffle_elect(0)]
            for at, value in enumerate(places):
                out[y, x, at] = value

    out, t = poisoned((6, 48, 8), "int32", device), torch.arange(288).view(6, 48)
    build(kernel)(out)
    assert_exact(out, torch.stack([t % 32, t // 32, t // 16, t // 128, t // 64, t % 8, t % 64 == 0, t == 0], -1))


@pytest.mark.smoke
@pytest.mark.parametrize(("dtype", "width"), [("float32", 32), ("float16", 8), ("int64", 4)])
def test_shuffles(build, device, dtype, width):
    @T.prim_func
    def kernel(x: T.Tensor(64, dtype), out: T.Tensor((64, 8), dtype), delta: T.int32):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            out[t, 0] = T.shfl_sync(x[t], srcLane=t * 5, width=width)
            out[t, 1] = T.shfl_xor(x[t], 3, width)
            out[t, 2] = T.shfl_xor(x[t], delta, width)
            out[t, 3] = T.shfl_down(x[t], 3, width)
            out[t, 4] = T.shfl_up(x[t], 2, width)
            out[t, 5] = T.shfl_down(x[t], delta, width)
            out[t, 6] = T.tvm_warp_shuffle_up(0xFFFFFFFF, x[t], 1, width, 32)
            out[t, 7] = T.tvm_warp_shuffle_down(-1, x[t], 1, width, 32)

    def sources(t):
        group = range(t - t % width, t - t % width + width)
        within = [other if other in group else t for other in (t + 3, t - 2, t + 9, t - 1, t + 1)]
        return [group[t * 5 % width], t ^ 3, t ^ 9 if t ^ 9 < group.stop else t, *within]

    x, out = whole((64,), dtype, 999), poisoned((64, 8), dtype, device)
    build(kernel)(guarded(x, device), out, 9)
    assert_exact(out, x[torch.tensor([sources(t) for t in range(64)])])


def test_a_shuffle_among_some_lanes(build, device):
    @T.prim_func
    def kernel(out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            lane = T.get_lane_idx()
            if lane >= 16:
                out[lane] = T.shfl_xor(lane * 10, 5, mask=0xFFFF0000)

    out = poisoned(32, "int32", device)
    build(kernel)(out)
    assert_exact(out[16:], (torch.arange(16, 32) ^ 5) * 10)
    assert_untouched(out[:16])


@pytest.mark.parametrize("threads", [1, 64, 80])
def test_the_warp_barrier_alone_orders_a_warps_accesses(build, device, threads):
    @T.prim_func
    def kernel(x: T.Tensor(threads, "int32"), out: T.Tensor((2, threads), "int32")):
        with T.Kernel(1, threads=threads):
            t, tile = T.get_thread_binding(), T.alloc_shared(threads, "int32")
            tile[t] = x[t]
            T.sync_warp()
            out[0, t] = tile[t ^ 15 % threads]
            T.sync_warp()
            if T.get_lane_idx() < 8:
                tile[t] = -x[t]
                T.sync_warp(0xFF)
                out[1, t] = tile[t ^ 7 % threads]
            else:
                out[1, t] = 0

    x, out, t = whole((threads,), "int32", 999), poisoned((2, threads), "int32", device), torch.arange(threads)
    build(kernel, pass_configs={"tl.disable_thread_storage_sync": True})(guarded(x, device), out)
    assert_exact(out, torch.stack([x[t ^ 15 % threads], -x[t ^ 7 % threads] * (t % 32 < 8)]))


def test_a_wrong_width_is_refused():
    with pytest.raises(ProgramError, match=r"test_lanes.py:\d+: width must be a power of two up to 32, not 12"):

        @T.prim_func
        def kernel(out: T.Tensor(32)):
            with T.Kernel(1, threads=32):
                out[0] = T.shfl_down(1.0, 1, 12)


@pytest.mark.parametrize("sums", [0, 1])
def test_a_vectorised_loop_shuffles_in_one_arm_what_it_stored_to_fewer_rows(build, device, sums):
    @T.prim_func
    def kernel(x: T.Tensor((T.dynamic("rows"), 4)), out: T.Tensor((32, 4)), sums: T.int32):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            for v in T.vectorized(4):
                if sums > 0:
                    x[lane, v] += 1
                    out[lane, v] = T.warp_reduce_sum(x[lane, v])
                else:
                    out[lane, v] = v

    build(kernel)(guarded(torch.ones(20, 4), device), out := poisoned((32, 4), "float32", device), sums)
    assert_exact(out, (torch.full((4,), 40) if sums else torch.arange(4)).expand(32, 4))
