"""Local arrays with run-time indices."""

import re

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole


def rotated_rows(dtype):
    @T.prim_func
    def kernel(x: T.Tensor((32, 4, 4), dtype), out: T.Tensor((2, 32, 4, 4), dtype)):
        with T.Kernel(1, threads=32):
            t, square, flat = T.get_thread_binding(), T.alloc_local((4, 4), dtype), T.alloc_local(16, dtype)
            for j in T.unroll(4):
                for k in T.vectorized(4):
                    square[j, k] = x[t, j, k]
                    flat[4 * j + k] = 0
            for j in T.unroll(4):
                row = (j + t // 2) % 4
                for k in T.vectorized(4):
                    out[0, t, j, k] = square[row, k]
                    flat[4 * row + k] = square[j, k]
            for j, k in T.grid(4, 4):
                out[1, t, j, k] = flat[4 * j + k]

    return kernel


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_an_index_with_few_values(build, device, dtype):
    x, out = whole((32, 4, 4), dtype, 8), poisoned((2, 32, 4, 4), dtype, device)
    build(rotated_rows(dtype))(guarded(x, device), out)
    read, written = ([x[t].float().roll(way * (t // 2), 0) for t in range(32)] for way in (-1, 1))
    assert_exact(out, torch.stack([torch.stack(read), torch.stack(written)]))


@pytest.mark.needs("named_barriers")
def test_an_index_with_few_values_needs_no_stack(build, machine_code):
    assert not re.search(r"\b(STL|LDL)\b", machine_code(build(rotated_rows("bfloat16"))))


@pytest.mark.parametrize(
    ("size", "why"), [(16, "an index is not known"), (300, "it is indexed at run time, and has over")]
)
def test_an_index_that_is_loaded(build, device, target, size, why):
    @T.prim_func
    def kernel(picks: T.Tensor(32, "int32"), out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            t, table = T.get_thread_binding(), T.alloc_local(size, "int32")
            for k in T.unroll(16):
                table[k] = k * t
            out[t] = table[picks[t]] + table[t % 2]

    picks, t, out = torch.arange(32, dtype=torch.int32) * 7 % 16, torch.arange(32), poisoned(32, "int32", device)
    compiled = build(kernel)
    compiled(guarded(picks, device), out)
    assert_exact(out, picks * t + t % 2 * t)
    assert (f"table is on the stack, since {why}" in compiled.explain()) == (target.warp_size > 1)


@pytest.mark.needs("named_barriers")
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_rotated_row_is_selected_by_words(build, device, machine_code, dtype):
    @T.prim_func
    def kernel(x: T.Tensor((32, 4, 8), dtype), out: T.Tensor((32, 4, 8), dtype)):
        with T.Kernel(1, threads=32):
            t, rows = T.get_thread_binding(), T.alloc_local((4, 8), dtype)
            for j in T.unroll(4):
                for k in T.vectorized(8):
                    rows[j, k] = x[t, j, k]
            for j in T.unroll(4):
                for k in T.vectorized(8):
                    out[t, j, k] = rows[(j + 3 * t) % 4, k]

    x, out, compiled = whole((32, 4, 8), dtype, 127), poisoned((32, 4, 8), dtype, device), build(kernel)
    compiled(guarded(x, device), out)
    assert_exact(out, torch.stack([x[t].roll(t, 0) for t in range(32)]))
    code, words = machine_code(compiled), x[0].nbytes // 4
    assert len(re.findall(r"\bSEL\b", code)) <= 3 * words
    assert not re.search(r"\b(STL|LDL|P2R|BSSY)\b", code)


@pytest.mark.parametrize("changes", [False, True])
def test_an_assumption_about_an_element_holds_until_it_is_written(build, device, changes):
    @T.prim_func
    def scatter(table: T.Tensor(9, "int32"), x: T.Tensor(256, "int32"), out: T.Tensor((12, 256), "int32")):
        with T.Kernel(1, threads=64):
            rows = T.alloc_local(9, "int32")
            for k in T.serial(9):
                rows[k] = table[k]
            for k in T.serial(9):
                T.assume(rows[k] < 12)
                if changes:
                    rows[k] += 3
                if rows[k] >= 0:
                    for i in T.Parallel(256):
                        out[rows[k], i] = x[i] + k

    table, x = torch.tensor([3, -1, 0, 11, -7, 5, 9, 1, -4], dtype=torch.int32), whole((256,), "int32")
    expected = torch.full((12, 256), -99, dtype=torch.int32)
    out, kernel = guarded(expected, device), build(scatter)
    for k, row in enumerate((table + 3 * changes).tolist()):
        if 0 <= row < 12:
            expected[row] = x + k
    kernel(guarded(table, device), guarded(x, device), out)
    assert_exact(out, expected)
    assert "on the stack" not in kernel.explain()


def test_an_index_may_read_the_array_that_it_stores_into(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(4, "int32"), out: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=1):
            held = T.alloc_local(4, "int32")
            T.copy(x, held)
            held[T.clamp(held[0], 0, 3)] = 2
            T.copy(held, out)

    out = poisoned(4, "int32", device)
    build(kernel)(guarded(torch.tensor([0, 7, 8, 9], dtype=torch.int32), device), out)
    assert_exact(out, [2, 7, 8, 9])
