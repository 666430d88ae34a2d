"""An iteration has its effects once, however many threads hold copies of the elements that it writes."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, whole


@pytest.mark.parametrize("effect", ["count", "array", "flag", "temporary", "atomic"])
def test_an_effect_beside_a_write_to_a_row_sum(build, device, effect):
    @T.prim_func
    def main(x: T.Tensor((16, 64), "float32"), out: T.Tensor((16, 64), "float32"), count: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=128):
            tile, sums = T.alloc_fragment((16, 64), "float32"), T.alloc_fragment((16,), "float32")
            mine, several = T.alloc_var("int32"), T.alloc_local((2,), "int32")
            several[1] = 0
            T.copy(x, tile)
            T.reduce_sum(tile, sums, dim=1)
            for i in T.Parallel(16):
                if effect == "temporary":
                    several[0] = i
                    sums[i] += several[0]
                else:
                    sums[i] += i
                if i == 5:
                    if effect == "count":
                        mine += 1
                    elif effect == "array":
                        several[1] += 1
                    elif effect == "flag":
                        mine = 1
                    else:
                        T.atomic_add(count[0], 1)
            T.atomic_add(count[0], mine + several[1])
            for i, j in T.Parallel(16, 64):
                out[i, j] = tile[i, j] + sums[i]

    x, count = whole((16, 64), "float32"), guarded(torch.zeros(1, dtype=torch.int32), device)
    assert_exact(build(main, out_idx=1)(guarded(x, device), count), x + (x.sum(1) + torch.arange(16))[:, None])
    assert_exact(count, [1])
