"""The grid's and the cluster's barriers, in roles and in code that threads do not all run."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, guarded, poisoned, whole

either = pytest.mark.parametrize(
    "among",
    [
        pytest.param("grid", marks=pytest.mark.needs("sync_grid")),
        pytest.param("cluster", marks=pytest.mark.needs("clusters")),
    ],
)


def two_blocks(among, threads):
    return T.Kernel(2, threads=threads) if among == "grid" else T.ClusterKernel(2, cluster_dims=2, threads=threads)


def meet(among):
    (T.sync_grid if among == "grid" else T.cluster_sync)()


@either
@pytest.mark.parametrize("form", ["tiles", "threads", "apart", "return"])
def test_roles_that_follow_each_other_meet_at_one_barrier(build, device, among, form):
    @T.prim_func
    def kernel(a: T.Tensor((2, 128)), middle: T.Tensor((2, 128)), out: T.Tensor((2, 128))):
        with two_blocks(among, 256) as block:
            thread = T.get_thread_binding()
            if thread < 128:
                if form == "threads":
                    middle[block, thread] = a[block, thread]
                else:
                    T.copy(a[block, :], middle[block, :])
                meet(among)
                if form == "return":
                    return
            gain = T.alloc_var("float32", 2) if form == "apart" else 2
            if thread >= 128:
                meet(among)
                if form == "threads":
                    out[block, thread - 128] = middle[1 - block, thread - 128] * gain
                else:
                    for i in T.Parallel(128):
                        out[block, i] = middle[1 - block, i] * gain

    a, (middle, out) = whole((2, 128), "float32", 99), (poisoned((2, 128), "float32", device) for _ in range(2))
    build(kernel)(guarded(a, device), middle, out)
    assert_exact(out, a.flip(0) * 2)


@either
def test_a_loop_that_meets_until_nothing_changes_keeps_program_order(build, device, among):
    @T.prim_func
    def kernel(a: T.Tensor((2, 128), "int32"), changed: T.Tensor(8, "int32"), out: T.Tensor((2, 128), "int32")):
        with two_blocks(among, 128) as block:
            thread, tile = T.get_thread_binding(), T.alloc_shared(128, "int32")
            label, trip = T.alloc_var("int32", init=a[block, thread]), T.alloc_var("int32", init=0)
            goes_on = T.alloc_var("int32", init=1)
            while goes_on != 0:
                tile[thread] = label
                least = T.min(label, tile[(thread + 32) % 128])
                if least != label:
                    T.atomic_max(changed[trip], 1)
                label = least
                meet(among)
                goes_on = T.atomic_load(changed[trip], memory_order="acquire")
                trip += 1
            out[block, thread] = label

    a, out = whole((2, 128), "int32", 999), poisoned((2, 128), "int32", device)
    build(kernel)(guarded(a, device), guarded(torch.zeros(8, dtype=torch.int32), device), out)
    assert_exact(out, a.view(2, 4, 32).amin(1).repeat(1, 4))


@either
@pytest.mark.parametrize("form", ["run time", "constant", "an arm for each block"])
def test_threads_that_have_returned_do_not_hold_up_the_others(build, device, among, form):
    @T.prim_func
    def kernel(a: T.Tensor((2, 100)), middle: T.Tensor((2, 100)), out: T.Tensor((2, 100)), count: T.int32):
        with two_blocks(among, 128) as block:
            thread, tile = T.get_thread_binding(), T.alloc_shared(128, "float32")
            if thread >= (100 if form == "constant" else count):
                return
            if form == "an arm for each block" and block == 0:
                middle[0, thread] = a[0, thread]
                meet(among)
            else:
                middle[block, thread] = a[block, thread]
                meet(among)
            tile[thread] = middle[1 - block, thread]
            out[block, thread] = tile[99 - thread]

    a, (middle, out) = whole((2, 100), "float32", 99), (poisoned((2, 100), "float32", device) for _ in range(2))
    build(kernel)(guarded(a, device), middle, out, 100)
    assert_exact(out, a.flip(0, 1))


@either
def test_split_code_cannot_meet_in_two_arms(build, among):
    @T.prim_func
    def kernel(a: T.Tensor(128), out: T.Tensor((2, 128))):
        with two_blocks(among, 128) as block:
            thread, tile = T.get_thread_binding(), T.alloc_shared(128, "float32")
            if a[thread] > 0:
                tile[thread] = a[thread]
                out[block, thread] = tile[127 - thread]
                meet(among)
            else:
                meet(among)

    with pytest.raises(ProgramError, match=r"test_meetings.py:\d+: threads that skip this barrier"):
        build(kernel)


@pytest.mark.needs("sync_grid")
@pytest.mark.parametrize(("group", "absent"), [(0, "128 to 255"), (1, "0 to 127")])
def test_a_grid_barrier_of_one_role_is_refused(build, group, absent):
    @T.prim_func
    def kernel(a: T.Tensor((2, 128)), middle: T.Tensor((2, 128)), out: T.Tensor((2, 128))):
        with T.Kernel(2, threads=256) as block, T.ws(group):
            T.copy(a[block, :], middle[block, :])
            T.sync_grid()
            T.copy(middle[1 - block, :], out[block, :])

    with pytest.raises(ProgramError, match=rf"test_meetings.py:\d+: every thread .* by threads {absent}"):
        build(kernel)
