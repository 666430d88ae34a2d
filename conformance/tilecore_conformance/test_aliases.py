"""One tensor passed for an input and an output is one tensor."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole


@pytest.mark.parametrize("scope", ["local.fragment", "shared"])
def test_a_transpose_in_place_and_then_apart(build, device, scope):
    @T.prim_func
    def main(a: T.Tensor((64, 64), "float32"), b: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_buffer((64, 64), "float32", scope)
            T.copy(a, tile)
            for i, j in T.Parallel(64, 64):
                b[j, i] = tile[i, j]

    kernel, values = build(main), whole((64, 64), "float32", 99)
    for in_place in True, False, True, False:
        a = guarded(values, device)
        b = a if in_place else poisoned((64, 64), "float32", device)
        kernel(a, b)
        assert_exact(b, values.T)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_read_sees_a_write_through_another_parameter(build, device, dtype):
    @T.prim_func
    def main(a: T.Tensor((64,), "int32"), b: T.Tensor((64,), dtype), out: T.Tensor((2, 64), "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            before = a[t]
            b[63 - t] = T.reinterpret(t + 100, dtype)
            out[0, t] = before
            out[1, t] = a[t]

    a = guarded(torch.arange(64, dtype=torch.int32), device)
    out = build(main, out_idx=2)(a, a.view(getattr(torch, dtype)))
    assert_exact(out, torch.stack([torch.arange(64), 163 - torch.arange(64)]))


def test_a_pipelined_loop_loads_what_the_last_iteration_stored(build, device):
    @T.prim_func
    def main(a: T.Tensor((5, 256), "float32"), b: T.Tensor((5, 256), "float32")):
        with T.Kernel(1, threads=64):
            row = T.alloc_shared((256,), "float32")
            for k in T.Pipelined(4, num_stages=3):
                T.copy(a[k, :], row)
                for i in T.Parallel(256):
                    b[k + 1, i] = row[i] + 1

    values = whole((5, 256), "float32", 99)
    a = guarded(values, device)
    build(main)(a, a)
    assert_exact(a, values[0] + torch.arange(5)[:, None])


def test_elementwise_in_place_at_any_alignment(build, device):
    n = T.dynamic("n")

    @T.prim_func
    def main(a: T.Tensor((n,), "float32"), b: T.Tensor((n,), "float32"), c: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 256), threads=64) as block:
            for i in T.Parallel(256):
                c[block * 256 + i] = a[block * 256 + i] + 2 * b[block * 256 + i]

    kernel, values = build(main), whole((600,), "float32", 99)
    for skipped in 0, 1:
        x = guarded(values, device)[skipped:]
        kernel(x, x, x)
        assert_exact(x, 3 * values[skipped:])


@pytest.mark.parametrize("operation", ["transpose", "copy"])
def test_a_tile_operation_between_two_parameters_in_place(build, device, operation):
    @T.prim_func
    def main(a: T.Tensor((32, 32), "int32"), b: T.Tensor((32, 32), "int32"), end: T.int32):
        with T.Kernel(1, threads=128):
            if operation == "transpose":
                T.transpose(a, b)
            else:
                T.copy(a[0:31, :], b[1:end, :])

    values = whole((32, 32), "int32", 99)
    build(main)(a := guarded(values, device), a, 32)
    assert_exact(a, values.T if operation == "transpose" else values[[0, *range(31)]])


def test_one_tensor_twice_that_is_written_only_if_its_rows_are_ragged(build, device):
    m, n = T.dynamic("m"), T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((m, n), "float32"), y: T.Tensor((m, n), "float32"), out: T.Tensor(64, "float32")):
        with T.Kernel(1, threads=64):
            if n % 4 != 0:
                for i in T.Parallel(64):
                    y[0, i] = 7
            for i in T.Parallel(64):
                out[i] = x[0, 63 - i]

    x, out = guarded(torch.zeros(1, 65), device), poisoned(64, "float32", device)
    build(main)(x, x, out)
    assert_exact(out, [7] * 64)
