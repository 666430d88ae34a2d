"""A linear layer in float8 with float32 scales: one for each 128 elements of a row of x, and each 128x128 block of w.

Each step's product starts from zero, and is scaled as it joins the sum.
"""

import torch
from common import DEVICE, check, compact, pick

import tilecore
import tilecore.language as T

REALISTIC = {"M": 4096, "N": 4096, "K": 4096}
SMALL = {"M": 140, "N": 256, "K": 384}
BLOCK, FP8 = 128, "float8_e4m3fn"


@tilecore.jit(out_idx=-1)
def gemm_fp8(M, N, K, tile_m=128, stages=4, threads=256):
    steps, columns = T.ceildiv(K, BLOCK), T.ceildiv(N, BLOCK)

    @T.prim_func
    def linear_fp8(
        x: T.Tensor((M, K), FP8),
        x_scales: T.Tensor((M, steps), "float32"),
        w: T.Tensor((N, K), FP8),
        w_scales: T.Tensor((columns, steps), "float32"),
        out: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(columns, T.ceildiv(M, tile_m), threads=threads) as (col, row):
            x_tile, w_tile = T.alloc_shared((tile_m, BLOCK), FP8), T.alloc_shared((BLOCK, BLOCK), FP8)
            part, acc = (T.alloc_fragment((tile_m, BLOCK), "float32") for _ in range(2))
            scale = T.alloc_fragment((tile_m,), "float32")
            T.clear(acc)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(x[row * tile_m, step * BLOCK], x_tile)
                T.copy(w[col * BLOCK, step * BLOCK], w_tile)
                T.gemm(x_tile, w_tile, part, transpose_B=True, clear_accum=True)
                for i in T.Parallel(tile_m):
                    scale[i] = x_scales[row * tile_m + i, step] * w_scales[col, step]
                for i, j in T.Parallel(tile_m, BLOCK):
                    acc[i, j] += part[i, j] * scale[i]
            T.copy(acc, out[row * tile_m, col * BLOCK])

    return linear_fp8


def main(device=DEVICE):
    sizes = pick(device, REALISTIC, SMALL)
    M, N, K = sizes.values()
    x, w = (torch.randn(rows, K, device=device).to(torch.float8_e4m3fn) for rows in (M, N))
    x_scales, w_scales = (torch.rand(rows, K // BLOCK, device=device) + 0.5 for rows in (M, N // BLOCK))
    out = gemm_fp8(**sizes, **compact(stages=2))(x, x_scales, w, w_scales)
    scaled_w = w.float() * w_scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    check("fp8 gemm", out, (x.float() * x_scales.repeat_interleave(BLOCK, 1)) @ scaled_w.T)


if __name__ == "__main__":
    main()
