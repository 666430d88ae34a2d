"""NVRTC deletes more for sm_100 than for earlier targets where C++ leaves a result undefined."""

import re

import tilecore
import tilecore.language as T


def test_a_division_by_padding_keeps_the_kernel():
    @T.prim_func
    def kernel(x: T.Tensor((3, 512), "int32"), out: T.Tensor((3, 512), "int32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((4, 512), "int32")
            T.copy(x, tile[:3, :])
            for i, j in T.Parallel(4, 512):
                tile[i, j] = 1000 // tile[i, j]
            T.copy(tile[:3, :], out)

    assert "st.global" in tilecore.compile(kernel, target="sm_100").get_ptx()


def test_a_cast_of_a_constant_that_is_out_of_range_keeps_its_store():
    @T.prim_func
    def kernel(out: T.Tensor(128, "int32")):
        with T.Kernel(1):
            tile = T.alloc_fragment(128, "float32")
            T.fill(tile, -T.infinity("float32"))
            for i in T.Parallel(128):
                out[i] = T.int32(tile[i])

    assert re.search(r"cvt\.rzi\.s32\.f32.*st\.global", tilecore.compile(kernel, target="sm_100").get_ptx(), re.DOTALL)
