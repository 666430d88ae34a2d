"""Control flow that is spelt as calls: T.If, T.Select, T.grid, T.loop_break and T.thread_return."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, assert_untouched, guarded, poisoned, whole


@pytest.mark.parametrize("flag", [0, 1])
def test_branches_in_a_function_that_is_not_traced(build, device, flag):
    def choose(x, tile, out, flag):
        with T.If(flag > 0):
            with T.Then():
                T.copy(x, tile)
                with T.If(x[0] > 99), T.Then():
                    T.clear(tile)
            with T.Else():
                T.fill(tile, 7)
        for row, known in enumerate([True, False]):
            with T.If(known):
                with T.Then():
                    T.copy(tile, out[row, :])
                with T.Else():
                    T.copy(x, out[row, :])

    @T.prim_func
    def kernel(x: T.Tensor(96), out: T.Tensor((2, 96)), flag: T.int32):
        with T.Kernel(1, threads=64):
            choose(x, T.alloc_shared(96, "float32"), out, flag)

    x, out = whole((96,), "float32", 99), poisoned((2, 96), "float32", device)
    build(kernel)(guarded(x, device), out, flag)
    assert_exact(out, torch.stack([x if flag else torch.full_like(x, 7), x]))


def test_select(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(8, "float16"), out: T.Tensor((3, 8), "float16")):
        with T.Kernel(1, threads=8):
            t = T.get_thread_binding()
            out[0, t] = T.Select(x[t] > 0, x[t + 1], T.float16(-1))
            out[1, t] = T.Select(t % 2 == 0, t, 9)
            out[2, t] = T.Select(False, x[0], x[t])

    x, out = torch.tensor([1, -2, 3, 4, -5, 6, -7, 8]).half(), poisoned((3, 8), "float16", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, [[-2, -1, 4, -5, -1, -7, -1, 0], [0, 9, 2, 9, 4, 9, 6, 9], x.tolist()])


def test_a_grid_of_loops_and_a_break(build, device):
    @T.macro
    def stop_at(index, last):
        if index == last:
            T.loop_break()

    @T.prim_func
    def kernel(out: T.Tensor((2, 3, 4), "int32"), rows: T.int32):
        with T.Kernel(1, threads=1):
            count = T.alloc_var("int32")
            for i, j, k in T.grid(2, rows, 4):
                out[i, j, k] = count
                count += 1
                stop_at(k, j + 1)

    out = poisoned((2, 3, 4), "int32", device)
    build(kernel)(out, 3)
    visited = (torch.arange(4) <= torch.arange(1, 4)[:, None]).expand(2, 3, 4).to(device)
    assert_exact(out[visited], torch.arange(18))
    assert_untouched(out[:, 0, 2:])
    assert_untouched(out[:, 1, 3:])


def test_blocks_warps_and_threads_return_from_a_macro(build, device):
    @T.macro
    def leave_if(condition):
        if condition:
            T.thread_return()

    @T.prim_func
    def kernel(out: T.Tensor((2, 96), "int32")):
        with T.Kernel(2, threads=96) as block:
            t = T.get_thread_binding()
            leave_if(block == 1)
            leave_if(T.get_warp_idx() == 2)
            last = T.shfl_sync(t, 31)
            leave_if(t % 2 == 1)
            out[block, t] = last

    out = poisoned((2, 96), "int32", device)
    build(kernel)(out)
    assert_exact(out[0, :64:2], torch.arange(0, 64, 2) | 31)
    for part in out[1], out[0, 64:], out[0, 1::2]:
        assert_untouched(part)


def stray_statement(x):
    with T.If(x[0] > 0):
        x[1] = 1


def else_first(x):
    with T.If(x[0] > 0), T.Else():
        x[1] = 1


@T.macro
def break_in_parallel(x):
    for _ in T.Parallel(4):
        T.loop_break()


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        (stray_statement, ProgramError, "a statement in .* belongs under T.Then or T.Else"),
        (else_first, ProgramError, "T.Else must come once, .* after its T.Then"),
        (break_in_parallel, ProgramError, "T.loop_break cannot leave the T.Parallel loop"),
        (lambda x: T.loop_break(), ProgramError, "T.loop_break must be inside a run-time loop"),
        (lambda x: T.Select(x[0] > 0, x[1], T.float16(0)), TypeError, "T.Select takes two values of one dtype"),
    ],
)
def test_mistakes(body, kind, message):
    with pytest.raises(kind, match=rf"test_control_calls.py:\d+: {message}"):

        @T.prim_func
        def kernel(x: T.Tensor(4)):
            with T.Kernel(1):
                body(x)
