"""Tensor maps that the program describes itself, for its own CUDA."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, assert_untouched, guarded, poisoned, whole

pytestmark = pytest.mark.needs("tma", "extern")

FLOAT32 = 7  # the driver's code

STORE_BOX = r"""
__device__ void store_box(const CUtensorMap& map, const float* tile, int column, int row) {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
               :: "l"(&map), "r"(column), "r"(row), "r"((unsigned)__cvta_generic_to_shared(tile)) : "memory");
#else
  for (int i = 0; i < map.box[1] && row + i < map.extents[1]; ++i)
    for (int j = 0; j < map.box[0] && column + j < map.extents[0]; ++j)
      ((float*)(map.tensor.data + (row + i) * map.byte_strides[1]))[column + j] = tile[i * map.box[0] + j];
#endif
}
"""


def test_a_descriptor_follows_the_sizes_of_each_call(build, device):
    rows, columns = T.dynamic("rows"), T.dynamic("columns")

    @T.prim_func
    def kernel(a: T.Tensor((8, 16)), out: T.Tensor((rows, columns)), margin: T.int32):
        with T.Kernel(1, prelude=STORE_BOX):
            tile, width = T.alloc_shared((8, 16), "float32"), columns - margin
            described = T.create_tma_descriptor(
                FLOAT32, 2, out.data, width, rows, 4, columns * 4, 16, 8, 1, 1, 0, 0, 2, 0
            )
            T.copy(a, tile)
            T.fence_proxy_async()
            T.sync_threads()
            if T.get_thread_binding() == 0:
                T.call_extern("void", "store_box", described, T.access_ptr(tile, "r"), 4, 2)

    compiled, a = build(kernel), whole((8, 16), "float32", 99)
    for shape, margin in ((12, 32), 0), ((7, 20), 8):
        compiled(guarded(a, device), out := poisoned(shape, "float32", device), margin)
        height, width = min(shape[0] - 2, 8), min(shape[1] - margin - 4, 16)
        assert_exact(out[2 : 2 + height, 4 : 4 + width], a[:height, :width])
        is_outside = torch.ones(shape, dtype=torch.bool)
        is_outside[2 : 2 + height, 4 : 4 + width] = False
        assert out.cpu()[is_outside].isnan().all()
        assert_untouched(out[:2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda a, tile, x: (FLOAT32, 1, a.data, 64, 4, 16), r"4 \* rank \+ 4 numbers"),
        (lambda a, tile, x: (99, 1, a.data, 64, 4, 16, 1, 0, 0, 0, 0), "codes 0 to 12, not 99"),
        (lambda a, tile, x: (FLOAT32, 1, tile.data, 64, 4, 16, 1, 0, 0, 0, 0), "the function's tensors, not tile"),
        (lambda a, tile, x: (FLOAT32, 1, a.data, 64 - x, 4, 16, 1, 0, 0, 0, 0), "on sizes and scalar parameters"),
        (lambda a, tile, x: (FLOAT32, 1, a.data, 64, 2, 16, 1, 0, 0, 0, 0), "innermost stride of a"),
        (lambda a, tile, x: (FLOAT32, 1, a.data, 64, 4, 16, 1, 0, 1, 0, 0), "map of a needs box rows no wider"),
    ],
)
def test_a_descriptor_that_the_driver_would_refuse(build, arguments, message):
    with pytest.raises(ProgramError, match=message) as caught:

        @T.prim_func
        def kernel(a: T.Tensor((64,))):
            with T.Kernel(2) as block:
                tile = T.alloc_shared((16,), "float32")
                T.create_tma_descriptor(*arguments(a, tile, block))

    assert "test_descriptors.py:" in str(caught.value)
