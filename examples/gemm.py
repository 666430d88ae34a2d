"""A matrix product with a fused epilogue: out = relu(a @ b + bias)."""

import torch
from common import DEVICE, check, compact, halves, pick

import tilecore
import tilecore.language as T

REALISTIC = {"M": 4096, "N": 4096, "K": 4096}
SMALL = {"M": 150, "N": 264, "K": 328}


@tilecore.jit(out_idx=-1)
def gemm(M, N, K, tile_m=128, tile_n=256, tile_k=64, stages=4, threads=256, dtype="float16"):
    @T.prim_func
    def gemm_bias_relu(
        a: T.Tensor((M, K), dtype),
        b: T.Tensor((K, N), dtype),
        bias: T.Tensor((N,), dtype),
        out: T.Tensor((M, N), dtype),
    ):
        # One block of threads for each tile of the result.
        with T.Kernel(T.ceildiv(N, tile_n), T.ceildiv(M, tile_m), threads=threads) as (col, row):
            a_tile = T.alloc_shared((tile_m, tile_k), dtype)
            b_tile = T.alloc_shared((tile_k, tile_n), dtype)
            acc = T.alloc_fragment((tile_m, tile_n), "float32")  # spread over the threads' registers
            T.use_swizzle(8)  # blocks that run at the same time share their operands in L2

            T.clear(acc)
            # The copies may run `stages` steps ahead of the product. Past a tensor's edge they read zeros.
            for step in T.Pipelined(T.ceildiv(K, tile_k), num_stages=stages):
                T.copy(a[row * tile_m, step * tile_k], a_tile)
                T.copy(b[step * tile_k, col * tile_n], b_tile)
                T.gemm(a_tile, b_tile, acc)

            for i, j in T.Parallel(tile_m, tile_n):
                acc[i, j] = T.max(acc[i, j] + bias[col * tile_n + j], 0)
            T.copy(acc, out[row * tile_m, col * tile_n])  # rounds to `dtype`, and drops what lies past the edge

    return gemm_bias_relu


def main(device=DEVICE):
    sizes = pick(device, REALISTIC, SMALL)
    M, N, K = sizes.values()
    a, b, bias = halves(device, (M, K), (K, N), (N,))
    out = gemm(**sizes, **compact(tile_n=128, stages=2))(a, b, bias)
    check("gemm", out, torch.relu(a.float() @ b.float() + bias))


if __name__ == "__main__":
    main()
