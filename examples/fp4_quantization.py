"""Quantises to MXFP4, with a power-of-two scale for each 32 elements, and multiplies two such matrices.

`T.gemm_scaled` is one instruction on Blackwell. Other targets scale the operands first, with the same result.
"""

import torch
from common import DEVICE, check, compact, pick

import tilecore
import tilecore.language as T

REALISTIC = {"M": 2048, "N": 2048, "K": 4096}
SMALL = {"M": 130, "N": 72, "K": 384}
FP4, GROUP = "float4_e2m1fn", 32


@tilecore.jit(out_idx=[1, 2])
def quantize(M, K, rows=32, columns=128):
    groups = columns // GROUP

    @T.prim_func
    def to_mxfp4(
        x: T.Tensor((M, K), "bfloat16"), codes: T.Tensor((M, K), FP4), scales: T.Tensor((M, K // GROUP), "uint8")
    ):
        with T.Kernel(T.ceildiv(K, columns), T.ceildiv(M, rows), threads=128) as (col, row):
            values = T.alloc_fragment((rows, columns), "float32")
            largest, exponent = (T.alloc_fragment((rows, groups), dtype) for dtype in ("float32", "int32"))
            T.copy(x[row * rows, col * columns], values)
            T.reduce_absmax(T.reshape(values, (rows, groups, GROUP)), largest, dim=2)
            for i, g in T.Parallel(rows, groups):  # the largest value lands from 4 up to 8, and saturates at 6
                exponent[i, g] = T.max((T.reinterpret(largest[i, g], "int32") >> 23) - 2, 1)
                scales[row * rows + i, col * groups + g] = exponent[i, g]
            for i, j in T.Parallel(rows, columns):
                inverse = T.reinterpret(254 - exponent[i, j // GROUP] << 23, "float32")
                codes[row * rows + i, col * columns + j] = T.cast(values[i, j] * inverse, FP4)

    return to_mxfp4


@tilecore.jit(out_idx=-1)
def gemm_mxfp4(M, N, K, tile=128, tile_k=128, stages=3):
    @T.prim_func
    def linear_mxfp4(
        x: T.Tensor((M, K), FP4),
        x_scales: T.Tensor((M, K // GROUP), "uint8"),
        w: T.Tensor((N, K), FP4),
        w_scales: T.Tensor((N, K // GROUP), "uint8"),
        out: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(N, tile), T.ceildiv(M, tile), threads=256) as (col, row):
            x_tile, w_tile = (T.alloc_shared((tile, tile_k), FP4) for _ in range(2))
            x_scale_tile, w_scale_tile = (T.alloc_shared((tile, tile_k // GROUP), "uint8") for _ in range(2))
            acc = T.alloc_fragment((tile, tile), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, tile_k), num_stages=stages):
                T.copy(x[row * tile, step * tile_k], x_tile)
                T.copy(w[col * tile, step * tile_k], w_tile)
                T.copy(x_scales[row * tile, step * tile_k // GROUP], x_scale_tile)
                T.copy(w_scales[col * tile, step * tile_k // GROUP], w_scale_tile)
                T.gemm_scaled(x_tile, x_scale_tile, w_tile, w_scale_tile, acc)
            T.copy(acc, out[row * tile, col * tile])

    return linear_mxfp4


def rounded(x):
    """What MXFP4 makes of x, in torch. Ties go to the even code."""
    groups = x.float().unflatten(1, (-1, GROUP))
    scale = torch.ldexp(torch.ones_like(groups[..., :1]), groups.abs().amax(-1, keepdim=True).frexp().exponent - 3)
    values = (groups / scale).clamp(-6, 6)
    spacing = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return ((values / spacing).round() * spacing * scale).flatten(1)


def main(device=DEVICE):
    sizes = pick(device, REALISTIC, SMALL)
    M, N, K = sizes.values()
    x, w = (torch.randn(rows, K, device=device).bfloat16() for rows in (M, N))
    out = gemm_mxfp4(**sizes, **compact(tile_k=64))(*quantize(M, K)(x), *quantize(N, K)(w))
    check("MXFP4 gemm", out, rounded(x) @ rounded(w).T, tolerance=1e-3)


if __name__ == "__main__":
    main()
