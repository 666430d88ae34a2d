"""A linear layer with 4-bit weights: out = x @ (w * scales)^T, with one scale for each `group` weights of a row.

The weights stay packed until they are in registers. Tensor cores take only their left operand from there, so a block
computes its tile transposed, as w x^T. That also suits a small batch, since the right operand may be narrow.
"""

import torch
from common import DEVICE, check, compact, halves, pick

import tilecore
import tilecore.language as T

REALISTIC = {"M": 128, "N": 14336, "K": 4096}
SMALL = {"M": 20, "N": 136, "K": 640}


@tilecore.jit(out_idx=-1)
def gemm_int4(M, N, K, group=128, tile_m=128, tile_n=128, tile_k=128, stages=4, threads=256, dtype="float16"):
    assert group % tile_k == 0, "a row of a tile must have one scale"

    @T.prim_func
    def linear_int4(
        x: T.Tensor((M, K), dtype),
        w: T.Tensor((N, K), "int4"),  # passed as (N, K / 2) bytes, with the even element in the low half of each
        scales: T.Tensor((T.ceildiv(K, group), N), dtype),
        out: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, tile_n), T.ceildiv(M, tile_m), threads=threads) as (col, row):
            x_tile = T.alloc_shared((tile_m, tile_k), dtype)
            packed = T.alloc_shared((tile_n, tile_k), "int4")
            scale_tile = T.alloc_shared((tile_n,), dtype)
            weights = T.alloc_fragment((tile_n, tile_k), dtype)
            acc = T.alloc_fragment((tile_n, tile_m), "float32")
            out_tile = T.alloc_shared((tile_m, tile_n), dtype)

            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, tile_k), num_stages=stages):
                T.copy(w[col * tile_n, step * tile_k], packed)
                T.copy(scales[step * tile_k // group, col * tile_n], scale_tile)
                T.copy(x[row * tile_m, step * tile_k], x_tile)
                for n, k in T.Parallel(tile_n, tile_k):
                    weights[n, k] = T.cast(packed[n, k], dtype) * scale_tile[n]
                T.gemm(weights, x_tile, acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)

            for n, m in T.Parallel(tile_n, tile_m):
                out_tile[m, n] = acc[n, m]
            T.copy(out_tile, out[row * tile_m, col * tile_n])

    return linear_int4


def pack(values):
    """int8 values from -8 to 7, two to a byte."""
    return values[:, 0::2] & 15 | values[:, 1::2] << 4


def main(device=DEVICE):
    sizes = pick(device, REALISTIC, SMALL)
    M, N, K = sizes.values()
    x, scales = halves(device, (M, K), (K // 128, N))
    w = torch.randint(-8, 8, (N, K), dtype=torch.int8, device=device)
    out = gemm_int4(**sizes, **compact(tile_k=64, stages=3))(x, pack(w), scales)
    check("int4 gemm", out, x.float() @ (w * scales.T.float().repeat_interleave(128, dim=1)).T)


if __name__ == "__main__":
    main()
