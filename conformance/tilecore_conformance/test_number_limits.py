"""Integers at the ends of their types, and Python numbers that have no dtype yet."""

import itertools

import pytest
import torch

import tilecore
import tilecore.language as T

from .harness import assert_exact, guarded, poisoned

LEAST, MOST = -(2**31), 2**31 - 1


def tensor(values, dtype, device):
    return guarded(torch.tensor(values, dtype=getattr(torch, dtype)), device)


def test_ceildiv(build, device):
    pairs = list(itertools.product([LEAST + 1, -12, -11, 0, 11, 12, MOST], [-4, -1, 1, 4, MOST, LEAST]))

    @T.prim_func
    def kernel(x: T.Tensor((42, 2), "int32"), out: T.Tensor((42, 5), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(42):
                a, b = x[i, 0], x[i, 1]
                out[i, 0], out[i, 1], out[i, 2] = T.ceildiv(a, b), T.ceildiv(a, -4), tilecore.cdiv(a, 128)
                out[i, 3], out[i, 4] = T.ceildiv(i - 20, -3), T.ceildiv(11, -4)

    out = poisoned((42, 5), "int32", device)
    build(kernel)(tensor(pairs, "int32", device), out)
    assert_exact(out, [[-(-a // b), -(a // 4), -(-a // 128), -((i - 20) // 3), -2] for i, (a, b) in enumerate(pairs)])


def test_a_grid_divided_by_a_parameter(build, device):
    @T.prim_func
    def kernel(n: T.int32, each: T.int32, out: T.Tensor(1, "int32")):
        with T.Kernel(T.ceildiv(n, each), threads=1):
            T.atomic_add(out[0], 1)

    compiled, out = build(kernel), tensor([0], "int32", device)
    for n, each in (10, 4), (-10, -4), (8, 4):
        compiled(n, each, out)
    assert_exact(out, [8])


@pytest.mark.parametrize("step", [None, 1, -1, 2**30, -(2**30)])
def test_trip_counts(build, device, step):
    """Each loop is left after five trips. None stands for a run-time step."""
    ends = [LEAST, LEAST + 2, -3, 0, 5, MOST - 2, MOST]
    cases = list(itertools.product(ends, ends, [step] if step else [1, -2, MOST, LEAST]))

    @T.prim_func
    def kernel(x: T.Tensor((len(cases), 3), "int32"), out: T.Tensor((len(cases), 3, 2), "int32")):
        with T.Kernel(1, threads=len(cases)):
            t = T.get_thread_binding()
            for row, start in enumerate([x[t, 0], 0, t]):
                trips, last = T.alloc_var("int32"), T.alloc_var("int32")
                for i in range(start, x[t, 1], step or x[t, 2]):
                    trips, last = trips + 1, i
                    if trips == 5:
                        break
                out[t, row, 0], out[t, row, 1] = trips, last

    out = poisoned((len(cases), 3, 2), "int32", device)
    build(kernel)(tensor(cases, "int32", device), out)
    loops = [[range(first, stop, by)[:5] for first in (start, 0, t)] for t, (start, stop, by) in enumerate(cases)]
    assert_exact(out, [[[len(loop), loop[-1] if loop else 0] for loop in row] for row in loops])


def test_a_constant_range_past_int32(build, device):
    @T.prim_func
    def kernel(out: T.Tensor(4, "int64")):
        with T.Kernel(1, threads=1):
            for i in range(MOST - 1, MOST + 3):
                out[i - (MOST - 1)] = i

    out = poisoned(4, "int64", device)
    build(kernel)(out)
    assert_exact(out, list(range(MOST - 1, MOST + 3)))


def test_narrow_integers_wrap_only_under_a_name(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(2, "uint8"), out: T.Tensor((2, 5), "int32")):
        with T.Kernel(1, threads=2):
            t = T.get_thread_binding()
            named, listed = x[t] - x[1 - t], [x[t] - x[1 - t]]
            out[t, 0] = abs(x[t] - x[1 - t])
            out[t, 1], out[t, 2] = named, listed[0]
            out[t, 3] = T.abs(-x[t])
            out[t, 4] = (x[t] - x[1 - t]) or 1

    out = poisoned((2, 5), "int32", device)
    build(kernel)(tensor([100, 200], "uint8", device), out)
    assert_exact(out, [[100, 156, -100, 100, -100], [100, 100, 100, 200, 100]])


def test_large_literals_beside_uint32(build, device):
    keys = [1, 2, 123456, 2**32 - 1]

    @T.prim_func
    def kernel(x: T.Tensor(4, "uint32"), out: T.Tensor((4, 4), "int64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                out[i, 0], out[i, 1] = 0x9E3779B1 * x[i] >> 24, (x[i] + 0x80000000) % 1000
                out[i, 2] = x[i] * (0x85EBCA6B if i < 2 else 3)
                out[i, 3] = (x[i] if i < 2 else 0xFFFFFFFF) + 2

    out, mask = poisoned((4, 4), "int64", device), 2**32 - 1
    build(kernel)(tensor(keys, "uint32", device), out)
    assert_exact(out[:, :2], [[(0x9E3779B1 * k & mask) >> 24, (k + 2**31 & mask) % 1000] for k in keys])
    assert_exact(out[:, 2:], [[k * 0x85EBCA6B & mask, k + 2] if k < 3 else [k * 3 & mask, 1] for k in keys])


def test_a_choice_between_python_floats_keeps_its_precision(build, device):
    @T.macro
    def through_a_variable(n):
        kept = T.alloc_var("float64", n)
        return 0.3 if kept > 2 else 0.7

    @T.prim_func
    def kernel(x: T.Tensor(4, "float64"), out: T.Tensor((4, 8), "float64")):
        with T.Kernel(1, threads=4):
            t = T.get_thread_binding()
            named = 0.1 if x[t] < 2 else 0.2 if x[t] < 3 else 0
            out[t, 0] = x[t] + T.if_then_else(t < 2, 0.0, -1e100)
            out[t, 1] = -(0.1 if t < 2 else 1e-60) * 3
            out[t, 2] = T.if_then_else(True, 0.1, 0.2)
            out[t, 3] = 0.1 if t < 2 else through_a_variable(x[t])
            out[t, 4] = T.float32(0.1 if t < 2 else 0.5)
            out[t, 5] = T.max(T.Select(t < 2, 0.1, 0.7), 0.3)
            x[t] = 100
            out[t, 6], out[t, 7] = named, x[t] * named

    out = poisoned((4, 8), "float64", device)
    build(kernel)(tensor([0, 1, 2, 3], "float64", device), out)
    low = [-0.1 * 3, 0.1, 0.1, torch.tensor(0.1).item(), 0.3, 0.1, 100 * 0.1]
    high = [-1e100, -1e-60 * 3, 0.1]
    assert_exact(out, [[0, *low], [1, *low], [*high, 0.7, 0.5, 0.7, 0.2, 100 * 0.2], [*high, 0.3, 0.5, 0.7, 0, 0]])
