"""The user's own CUDA may take for granted what it has under nvcc."""

import math

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError
from tilecore.layout import make_full_bank_swizzled_layout

from .harness import assert_exact, guarded, poisoned, whole

pytestmark = pytest.mark.needs("extern")

WITH_NO_INCLUDE = """
template <typename Word> TL_DEVICE void spread(const Word* packed, half_t* halves, bfloat16_t* wide, int64_t* total) {
  const uint both = __pack_half2(half(float(*packed & 15)), half(float(*packed >> 4)));
  const half2 pair = *reinterpret_cast<const half2*>(&both);
  *reinterpret_cast<half2*>(halves) = __hadd2(pair, pair);
  *wide = bfloat16_t(*packed > 200 ? -INFINITY : float(*packed));
  *total = int64_t(INT_MAX) + (ushort)*packed;
}
TL_DEVICE float widened(const fp8_e4_t* x) { return fminf(float(*x), FLT_MAX); }
"""


def test_the_everyday_types_need_no_include(build, device):
    @T.prim_func
    def kernel(
        x: T.Tensor(32, "uint8"),
        small: T.Tensor(32, "float8_e4m3fn"),
        halves: T.Tensor((32, 2), "float16"),
        wide: T.Tensor((2, 32), "bfloat16"),
        total: T.Tensor(32, "int64"),
    ):
        with T.Kernel(1, threads=32, prelude=WITH_NO_INCLUDE):
            t = T.get_thread_binding()
            places = [T.address_of(each) for each in (halves[t, 0], wide[0, t], total[t])]
            T.call_extern("handle", "spread", T.access_ptr(x[t]), *places)
            wide[1, t] = T.call_extern("float32", "widened", T.access_ptr(small[t]))

    x, small = whole((32,), "uint8", 255), whole((32,), "float8_e4m3fn", 9)
    outs = poisoned((32, 2), "float16", device), poisoned((2, 32), "bfloat16", device), poisoned(32, "int64", device)
    build(kernel)(guarded(x, device), guarded(small, device), *outs)
    assert_exact(outs[0], torch.stack([x & 15, x >> 4], 1) * 2)
    assert_exact(outs[1], torch.stack([x.float().masked_fill(x > 200, -math.inf), small.float()]))
    assert_exact(outs[2], x.long() + 2**31 - 1)


def test_built_in_functions_need_no_source(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(32), out: T.Tensor((7, 32), "float64")):
        with T.Kernel(1, threads=32):
            t, everyone = T.get_thread_binding(), T.uint32(2**32 - 1)
            out[0, t] = T.call_extern("float16", "__float2half_rz", x[t])
            out[1, t] = T.call_extern("bfloat16", "__float2bfloat16_ru", x[t])
            out[2, t] = T.call_extern("int32", "__float2int_rd", x[t])
            out[3, t] = T.call_extern("uint32", "__match_any_sync", everyone, t // 4)
            out[4, t] = T.call_extern("float32", "__shfl_down_sync", everyone, x[t], 3, 8)
            out[5, t] = T.call_extern("uint32", "__ballot_sync", everyone, t % 2)
            out[6, t] = T.call_extern("uint32", "__byte_perm", t, 0x300, 0x7501)

    # float16 steps by 1 here, and bfloat16 by 8.
    x, t = torch.linspace(1030.3, 2000.9, 32) * (-1) ** torch.arange(32), torch.arange(32)
    build(kernel)(guarded(x, device), out := poisoned((7, 32), "float64", device))
    rows = x.trunc(), (x / 8).ceil() * 8, x.floor(), 15 << t // 4 * 4, x[torch.where(t % 8 < 5, t + 3, t)]
    assert_exact(out, torch.stack([row.double() for row in (*rows, t * 0 + 0xAAAAAAAA, t * 256 + 0x30000)]))


def test_lanes_meet_in_a_call_after_different_branches(build, device):
    """Only some lanes load before the vote, and only the others before the shuffle."""

    @T.prim_func
    def kernel(x: T.Tensor(32, "int32"), count: T.int32, out: T.Tensor((2, 32), "int64")):
        with T.Kernel(1, threads=32):
            t, everyone = T.get_thread_binding(), T.uint32(2**32 - 1)
            own = T.alloc_var("int32", init=-1)
            if t < count:
                own = x[t]
            alike = T.call_extern("uint32", "__match_any_sync", everyone, own)
            if t >= count:
                own = x[t]
            mirrored = T.call_extern("int32", "__shfl_xor_sync", everyone, own, 31)
            out[0, t], out[1, t] = alike, mirrored

    x, t = whole((32,), "int32", 3).abs(), torch.arange(32)
    build(kernel)(guarded(x, device), 20, out := poisoned((2, 32), "int64", device))
    voted = torch.where(t < 20, x, -1)
    assert_exact(out, torch.stack([((voted[:, None] == voted).long() << t).sum(1), x.flip(0).long()]))


HEADER = """
#pragma once
#include <cstdint>
#include <math.h>
#include <stdio.h>
#include <cuda.h>
#include <cuda_runtime.h>
#include <tl_templates/cuda/common.h>
#include "inner/gain.h"
#define out spoilt
struct half_t { uint value; };  // its own
namespace tl {
template <int kShift> TL_DEVICE uint32_t moved(int x) { return half_t{uint(x * gain() + BIAS)}.value << kShift; }
}
"""


def test_a_header_from_the_flags(build, device, tmp_path):
    @T.prim_func
    def kernel(out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            out[t] = T.call_extern("uint32", "tl::moved<2>", t)

    (tmp_path / "inner").mkdir()
    (tmp_path / "mine.h").write_text(HEADER)
    flags = ["-include", "tl_templates/cuda/gemm.h", "-I", str(tmp_path), "-include", "mine.h", "-D", "BIAS=7"]
    for gain in 3, 5:  # an edit of a header that a header includes must be seen
        (tmp_path / "inner" / "gain.h").write_text(f"constexpr int gain() {{ return {gain}; }}")
        build(kernel, compile_flags=flags)(out := poisoned(32, "int32", device))
        assert_exact(out, (torch.arange(32) * gain + 7) * 4)
    with pytest.raises(ProgramError, match=r"absent\.h"):
        build(kernel, compile_flags=["-include", "absent.h"])


AS_THE_HARDWARE = """
__device__ float unswizzled(const float* tile, int at) {
  const unsigned long long address = (unsigned long long)(tile + at);
  return *(const float*)(address ^ (address >> 7 & 7) << 4);
}"""


@pytest.mark.parametrize("swizzled_by", ["layout", "hand"])
def test_a_tile_is_aligned_for_a_swizzle_of_absolute_addresses(build, device, swizzled_by):
    @T.prim_func
    def kernel(x: T.Tensor((64, 64)), out: T.Tensor((32, 32))):
        with T.Kernel(1, threads=128, prelude=AS_THE_HARDWARE):
            padded, tile = T.alloc_shared((64, 65), "float32"), T.alloc_shared((32, 32), "float32")
            if swizzled_by == "layout":
                T.annotate_layout({tile: make_full_bank_swizzled_layout(tile)})
            T.copy(x, padded[:, :64])
            for i, j in T.Parallel(32, 32):
                tile[i, j if swizzled_by == "layout" else j ^ i % 8 * 4] = padded[j, i]
            for i, j in T.Parallel(32, 32):
                out[i, j] = T.call_extern("float32", "unswizzled", T.access_ptr(tile, "r"), i * 32 + j)

    x = whole((64, 64), "float32", 999)
    build(kernel)(guarded(x, device), out := poisoned((32, 32), "float32", device))
    assert_exact(out, x[:32, :32].T)


def test_that_alignment_takes_no_room_from_a_larger_tile(build, device, target):
    size = (target.shared_bytes - 1024 - 128) // 4

    @T.prim_func
    def kernel(x: T.Tensor(size), out: T.Tensor(256)):
        with T.Kernel(1, threads=256, prelude="__device__ float at(const float* tile, int i) { return tile[i]; }"):
            large, tile = T.alloc_shared(size, "float32"), T.alloc_shared(288, "float32")
            t = T.get_thread_binding()
            T.copy(x, large)
            tile[t] = large[size - 1 - t]
            out[t] = T.call_extern("float32", "at", T.access_ptr(tile, "r"), 255 - t)

    x = whole((size,), "float32", 999)
    build(kernel)(guarded(x, device), out := poisoned(256, "float32", device))
    assert_exact(out, x[-256:])


def test_fences_and_a_sleep_that_lets_another_warp_run(build, device):
    source = """
    __device__ int handed_over(volatile int* words, int value) {
      if (threadIdx.x == 32) words[1] = value, __threadfence_block(), __threadfence(), words[0] = 1;
      while (!words[0]) __nanosleep(20);
      __threadfence_system();
      return words[1];
    }"""

    @T.prim_func
    def kernel(x: T.Tensor(64, "int32"), out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64, prelude=source):
            words, t = T.alloc_shared(2, "int32"), T.get_thread_binding()
            T.clear(words)
            out[t] = T.call_extern("int32", "handed_over", T.access_ptr(words, "rw"), x[t])

    x = whole((64,), "int32", 999)
    build(kernel)(guarded(x, device), out := poisoned(64, "int32", device))
    assert_exact(out, x[32].expand(64))
