"""A tile that is read before it is written draws a warning with the line, and starts at zero."""

import warnings

import pytest

import tilecore.language as T
from tilecore.errors import TilecoreWarning

from .harness import assert_exact, guarded, poisoned, whole

WARNING = r"(?s)(?=.*test_unwritten_tiles\.py)(?=.*total is read before anything is written)"


@pytest.mark.parametrize("scope", ["local.fragment", "shared"])
@pytest.mark.parametrize("skips", [False, True])
def test_a_sum_that_was_never_cleared(build, device, scope, skips):
    @T.prim_func
    def main(x: T.Tensor((4, 64), "float32"), out: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=32):
            total = T.alloc_buffer((64,), "float32", scope)
            for k in T.serial(4):
                if not skips or k != 1:
                    for i in T.Parallel(64):
                        total[i] += x[k, i]
            T.copy(total, out)

    with pytest.warns(TilecoreWarning, match=WARNING):
        kernel = build(main, out_idx=1)
    x = whole((4, 64), "float32")
    assert_exact(kernel(guarded(x, device)), x.sum(0) - skips * x[1])


def test_an_accumulator_that_was_never_cleared(build, device):
    @T.prim_func
    def main(a: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(a[0, k * 32], tile)
                T.gemm(tile, tile, total, transpose_B=True)
                for i, j in T.Parallel(64, 64):
                    total[i, j] *= 2
            T.copy(total, out)

    with pytest.warns(TilecoreWarning, match=WARNING):
        kernel = build(main, out_idx=1)
    a = whole((64, 64), "float16")
    left, right = a.float().split(32, 1)
    assert_exact(kernel(guarded(a, device)), 4 * left @ left.T + 2 * right @ right.T)


def test_a_private_array_starts_at_zero_each_time(build, device):
    @T.prim_func
    def main(out: T.Tensor((3,), "int32")):
        with T.Kernel(1, threads=1):
            for k in T.serial(3):
                total = T.alloc_local((2,), "int32")
                total[1] += k + 1
                out[k] = total[0] + total[1]

    with pytest.warns(TilecoreWarning, match=WARNING):
        kernel = build(main, out_idx=0)
    assert_exact(kernel(), [1, 2, 3])


def test_a_read_of_what_an_earlier_iteration_wrote_draws_no_warning(build, device):
    @T.prim_func
    def main(x: T.Tensor((4, 64), "float32"), out: T.Tensor((3, 64), "float32")):
        with T.Kernel(1, threads=32):
            last = T.alloc_fragment((64,), "float32")
            for k in T.serial(4):
                if k > 0:
                    T.copy(last, out[k - 1, :])
                T.copy(x[k, :], last)

    with warnings.catch_warnings(action="error"):
        kernel = build(main, out_idx=1)
    x = whole((4, 64), "float32")
    assert_exact(kernel(guarded(x, device)), x[:3])


@pytest.mark.parametrize("steps", [0, 2])
def test_an_accumulator_that_a_loop_of_no_trips_would_have_cleared(build, device, steps):
    @T.prim_func
    def kernel(x: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64), "float32"), n: T.int32):
        with T.Kernel(1, threads=128):
            xs, acc = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            for step in T.serial(n):
                T.copy(x[0, step * 32], xs)
                T.gemm(xs, xs, acc, transpose_B=True, clear_accum=step == 0)
            T.copy(acc, out)

    x, out = whole((64, 64), "float16"), poisoned((64, 64), "float32", device)
    with warnings.catch_warnings(action="error"):
        build(kernel)(guarded(x, device), out, steps)
    assert_exact(out, x[:, : 32 * steps].double() @ x[:, : 32 * steps].double().T)


def test_an_accumulator_that_two_empty_loops_would_clear(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((64, 64), "float16"), first: T.int32, second: T.int32, out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(x, tile)
            for k in T.serial(first):
                T.gemm(tile, tile, acc, clear_accum=k == 0)
            for k in T.serial(second):
                T.gemm(tile, tile, acc, clear_accum=first + k == 0)
            T.copy(acc, out)

    x, built = whole((64, 64), "float16"), build(kernel)
    for trips in (0, 0), (0, 2), (1, 1):
        built(guarded(x, device), *trips, out := poisoned((64, 64), "float32", device))
        assert_exact(out, sum(trips) * x.double() @ x.double())


@pytest.mark.needs("mbarrier")
@pytest.mark.filterwarnings("error")
def test_a_role_that_a_variable_picks_may_read_before_the_writer_in_the_text(build, device):
    @T.prim_func
    def kernel(a: T.Tensor(32), out: T.Tensor(32)):
        with T.Kernel(1, threads=64):
            tile, full, role = T.alloc_shared(32, "float32"), T.alloc_barrier(32), T.alloc_var("int32")
            role = T.get_thread_binding() // 32
            if role == 0:
                T.barrier_wait(full, 0)
                T.copy(tile, out)
            else:
                T.copy(a, tile)
                T.barrier_arrive(full)

    a = whole((32,), "float32", 99)
    build(kernel)(guarded(a, device), out := poisoned(32, "float32", device))
    assert_exact(out, a)
