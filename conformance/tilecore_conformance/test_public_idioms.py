"""Small programs in the manner of public ones that once failed to compile."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned


def test_a_number_may_take_a_tensors_name_later_in_a_loop(build, device):
    @T.prim_func
    def kernel(scale: T.Tensor((3, 32), "int32"), out: T.Tensor((3, 32), "int32")):
        with T.Kernel(1, threads=32):
            held = T.alloc_fragment(32, "int32")
            for k in T.serial(3):
                T.copy(scale[k, :], held)
                for i in T.Parallel(32):
                    scale = held[i] * 2
                    out[k, i] = scale + k

    x, out = torch.arange(96, dtype=torch.int32).view(3, 32), poisoned((3, 32), "int32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, 2 * x + torch.arange(3)[:, None])


def test_a_block_index_is_divided_by_a_parameter_beside_a_shared_tile(build, device):
    @T.prim_func
    def kernel(out: T.Tensor((6, 32), "int32"), n: T.int32):
        with T.Kernel(6, threads=32) as b:
            t, tile = T.get_thread_binding(), T.alloc_shared(32, "int32")
            group = b // n
            tile[t] = t + group
            out[b, t] = tile[31 - t] + group

    out = poisoned((6, 32), "int32", device)
    build(kernel)(out, 2)
    assert_exact(out, torch.arange(32).flip(0) + 2 * (torch.arange(6) // 2)[:, None])


@pytest.mark.parametrize("disabled", [[], ["deepen"]])
def test_a_product_for_each_entry_of_a_table_of_addresses(build, device, target, disabled):
    """The second entry's operands are not aligned."""

    @T.prim_func
    def kernel(table: T.Tensor((3, 3), T.ptr), starts: T.Tensor(3, "int32")):
        with T.Kernel(3, 2, threads=128) as (b, column):
            a, w = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            sums, entry = T.alloc_fragment((64, 64), "float32"), T.alloc_var("int32", init=0)
            for e in range(3):
                entry = T.if_then_else(b >= starts[e], e, entry)
            x = T.make_tensor(table[0, entry], (13, 160), "float16")
            weights = T.make_tensor(table[1, entry], (160, 96), "float16")
            y = T.make_tensor(table[2, entry], (13, 96), "float16")
            row = (b - starts[entry]) * 64
            T.clear(sums)
            for k in T.Pipelined(5, num_stages=1):
                T.copy(x[row, k * 32], a)
                T.copy(weights[k * 32, column * 64], w)
                T.gemm(a, w, sums)
            T.copy(sums, y[row, column * 64])

    def operands(rows, columns):
        flat = (guarded(torch.randint(-2, 3, (rows * columns + skip,)).half(), device)[skip:] for skip in (0, 1, 8))
        return [each.view(rows, columns) for each in flat]

    xs, ws, compiled = operands(13, 160), operands(160, 96), build(kernel, pass_configs={"tilecore.disable": disabled})
    ys = [poisoned((13, 96), "float16", device) for _ in range(3)]
    table = torch.tensor([[each.data_ptr() for each in group] for group in (xs, ws, ys)], device=device)
    compiled(table, torch.arange(3, dtype=torch.int32, device=device))
    for x, w, y in zip(xs, ws, ys, strict=True):
        assert_exact(y, x.float() @ w.float())
    if "cp.async" in target.features:
        assert ("cp.async loads a and w" in compiled.explain()) == (not disabled)
        assert "conflict" not in compiled.explain()
