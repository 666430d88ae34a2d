"""A product with few tiles and a long K. Several blocks share each tile, and add their parts atomically."""

import torch
from common import DEVICE, check, halves, pick

import tilecore
import tilecore.language as T

REALISTIC = {"M": 256, "N": 512, "K": 32768}
SMALL = {"M": 130, "N": 72, "K": 600}


@tilecore.jit
def gemm_split_k(a, b, out, splits=8, tile_m=128, tile_n=64, tile_k=64, stages=3):
    """out += a @ b"""
    M, N, K = T.const("M, N, K")
    a: T.Tensor((M, K), "float16")
    b: T.Tensor((K, N), "float16")
    out: T.Tensor((M, N), "float32")
    steps = T.ceildiv(K, splits * tile_k)
    with T.Kernel(T.ceildiv(N, tile_n), T.ceildiv(M, tile_m), splits, threads=128) as (col, row, split):
        a_tile = T.alloc_shared((tile_m, tile_k), "float16")
        b_tile = T.alloc_shared((tile_k, tile_n), "float16")
        acc = T.alloc_fragment((tile_m, tile_n), "float32")
        T.clear(acc)
        for step in T.Pipelined(split * steps, (split + 1) * steps, num_stages=stages):
            T.copy(a[row * tile_m, step * tile_k], a_tile)
            T.copy(b[step * tile_k, col * tile_n], b_tile)
            T.gemm(a_tile, b_tile, acc)
        T.atomic_add(out[row * tile_m, col * tile_n], acc)


def main(device=DEVICE):
    M, N, K = pick(device, REALISTIC, SMALL).values()
    a, b = halves(device, (M, K), (K, N))
    out = torch.zeros(M, N, device=device)
    gemm_split_k(a, b, out)
    check("split-K gemm", out, a.float() @ b.float())


if __name__ == "__main__":
    main()
