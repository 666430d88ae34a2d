"""Reductions of any kind, axis, size and thread count."""

import math

import numpy as np
import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole

OPS = {
    "sum": np.add, "max": np.maximum, "min": np.minimum, "abssum": np.add, "absmax": np.maximum,
    "bitand": np.bitwise_and, "bitor": np.bitwise_or, "bitxor": np.bitwise_xor,
}  # fmt: skip
ALLOCATE = {"shared": T.alloc_shared, "fragment": T.alloc_fragment}


def check(build, device, op, shape, axis, dtypes, threads=128, scopes=("fragment", "fragment"), keeps=False, bound=100):
    rest = shape[:axis] + shape[axis + 1 :] or (1,)

    @T.prim_func
    def kernel(x: T.Tensor(shape, dtypes[0]), old: T.Tensor(rest, dtypes[1]), out: T.Tensor(rest, dtypes[1])):
        with T.Kernel(1, threads=threads):
            values, results = ALLOCATE[scopes[0]](shape, dtypes[0]), ALLOCATE[scopes[1]](rest, dtypes[1])
            T.copy(x, values)
            T.copy(old, results)
            getattr(T, f"reduce_{op}")(values, results, dim=axis, **{"clear": False} if keeps else {})
            T.copy(results, out)

    x, old, out = whole(shape, dtypes[0], bound), whole(rest, dtypes[1], bound, 1), poisoned(rest, dtypes[1], device)
    x = x | 37 if op == "bitand" else x & 90 if op == "bitor" else x  # lest every result be the same
    build(kernel)(guarded(x, device), guarded(old, device), out)
    expected = OPS[op].reduce((x.long().abs() if "abs" in op else x.long()).numpy(), axis).reshape(rest)
    assert_exact(out, OPS[op](expected, old.long().numpy()) if keeps else expected)


@pytest.mark.parametrize("op", OPS)
def test_every_operation(build, device, op):
    check(build, device, op, (7, 200), 1, ("int32", "int32"), keeps=op != "abssum")


@pytest.mark.parametrize(
    ("op", "dtypes"),
    [
        pytest.param("sum", ("float16", "float32"), marks=pytest.mark.smoke),
        ("sum", ("int8", "int64")),
        ("abssum", ("float64", "float64")),
        ("absmax", ("bfloat16", "bfloat16")),
        ("absmax", ("int8", "int16")),
        ("min", ("float16", "float16")),
        ("max", ("uint8", "uint8")),
        ("bitxor", ("int64", "int64")),
    ],
)
def test_dtypes(build, device, op, dtypes):
    check(build, device, op, (24, 72), 1, dtypes)


@pytest.mark.parametrize(
    ("op", "dtype"), [("min", "int8"), ("max", "uint16"), ("sum", "int16"), ("bitand", "int8"), ("bitxor", "uint8")]
)
def test_narrow_integers_over_whole_warps(build, device, op, dtype):
    check(build, device, op, (2, 1024), 1, (dtype, dtype), threads=64)


@pytest.mark.parametrize("op", ["min", "max", "absmax"])
@pytest.mark.parametrize("shape", [(5, 12), (5, 6, 3), (9, 14)])
def test_the_last_row_counts_in_each_column(build, device, op, shape):
    check(build, device, op, shape, 0, ("float32", "float32"), threads=32)


@pytest.mark.parametrize("threads", [1, 8, 16, 33, 96, 160, 1024])
@pytest.mark.parametrize(("shape", "axis"), [((229,), 0), ((48, 20), 0), ((5, 12, 6), 1)])
def test_thread_counts_and_axes(build, device, threads, shape, axis):
    check(build, device, "sum", shape, axis, ("float32", "float32"), threads, keeps=True)


@pytest.mark.parametrize("scopes", [("shared", "fragment"), ("fragment", "shared"), ("shared", "shared")])
def test_shared_memory_on_either_side(build, device, scopes):
    check(build, device, "min", (40, 33), 0, ("float32", "float32"), scopes=scopes, keeps=True)


def test_a_fragment_far_larger_than_the_registers(build, device):
    check(build, device, "sum", (256, 256), 1, ("int64", "int64"), 32)


@pytest.mark.parametrize("axis", [0, 1])
def test_an_accumulator(build, device, axis):
    @T.prim_func
    def kernel(a: T.Tensor((128, 32), "float16"), out: T.Tensor((128,))):
        with T.Kernel(1, threads=256):
            tile, acc = T.alloc_shared((128, 32), "float16"), T.alloc_fragment((128, 128), "float32")
            sums = T.alloc_fragment((128,), "float32")
            T.copy(a, tile)
            T.gemm(tile, tile, acc, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(128, 128):
                acc[i, j] += i
            T.reduce_sum(acc, sums, dim=axis)
            T.copy(sums, out)

    a, out = whole((128, 32), "float16"), poisoned(128, "float32", device)
    build(kernel)(guarded(a, device), out)
    assert_exact(out, (a.double() @ a.double().T + torch.arange(128)[:, None]).sum(axis))


@pytest.mark.parametrize("propagates", [False, True])
def test_nan(build, device, propagates):
    @T.prim_func
    def kernel(x: T.Tensor((3, 300)), out: T.Tensor((3,))):
        with T.Kernel(1, threads=128):
            values, peak = T.alloc_fragment((3, 300), "float32"), T.alloc_fragment((3,), "float32")
            T.copy(x, values)
            T.reduce_max(values, peak, dim=1, nan_propagate=propagates)
            T.copy(peak, out)

    x, out = whole((3, 300), "float32", 1000), poisoned(3, "float32", device)
    x[0, 0] = x[1, 299] = math.nan
    build(kernel)(guarded(x, device), out)
    assert_exact(out, (x if propagates else x.nan_to_num(-math.inf)).amax(1))
