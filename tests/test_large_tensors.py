"""Tensors of 2^31 elements or more. Only the pages that a test touches take memory."""

import pytest
import torch

import tilecore
import tilecore.language as T
from tilecore_conformance.harness import assert_exact, poisoned

M, N = T.dynamic("m"), T.dynamic("n")


@pytest.mark.parametrize("way", ["view", "wide view", "address", "raw load"])
def test_a_flat_form_of_dynamic_rows(way):
    @T.prim_func
    def kernel(x: T.Tensor((M, N), "int8"), address: T.ptr, out: T.Tensor((2, 4), "int8")):
        with T.Kernel(2, threads=32) as block:
            if way == "raw load":
                T.stg32(out[block, 0], T.ldg32(x[block * (M - 1), 0]))
            else:
                size = T.int64(M) * N if way == "wide view" else M * N
                flat = T.make_tensor(address, (size,), "int8") if way == "address" else T.reshape(x, (size,))
                T.copy(flat[T.int64(block) * (M - 1) * N], out[block, :])

    x, out = torch.empty(2**19 + 1, 4096, dtype=torch.int8), poisoned((2, 4), "int8", "cpu")
    x[0, :4], x[-1, :4] = 3, 7
    tilecore.compile(kernel, target="sm_90")(x, x.data_ptr(), out)
    assert_exact(out, [[3] * 4, [7] * 4])


def test_an_asynchronous_copy_from_a_row_that_a_table_gives():
    row, rows = 50_004, 2**31 // 50_004 + 100

    @T.prim_func
    def kernel(x: T.Tensor(rows * row, "int8"), table: T.Tensor(3, "int32"), out: T.Tensor((3, 1024), "int8")):
        with T.Kernel(3) as block:
            tile = T.alloc_shared(1024, "int8")
            T.copy(x[table[block] * row], tile)
            T.copy(tile, out[block, :])

    x, out = torch.empty(rows, row, dtype=torch.int8), poisoned((3, 1024), "int8", "cpu")
    x[5], x[-1] = 3, 7
    compiled = tilecore.compile(kernel, target="sm_80")
    assert "by cp_async" in compiled.explain()
    compiled(x.view(-1), torch.tensor([5, rows - 1, 2**32 // row + 6], dtype=torch.int32), out)
    assert_exact(out, torch.tensor([3, 7, 0])[:, None].expand(3, 1024))
