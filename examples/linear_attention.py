"""Causal linear attention, out = tril(q k^T) v / sqrt(dim), in time linear in the length.

A block walks over chunks. All earlier chunks are summed up in `state` = k^T v; the chunk itself is a masked product.
"""

import math

from common import DEVICE, check, halves, pick

import tilecore
import tilecore.language as T

REALISTIC = {"heads": 64, "length": 2048, "dim": 128}
SMALL = {"heads": 2, "length": 150, "dim": 64}


@tilecore.jit
def linear_attention(q, k, v, chunk=64, tile_v=64, stages=2):
    heads, length, dim = T.const("heads, length, dim")
    q: T.Tensor((heads, length, dim), "float16")
    k: T.Tensor((heads, length, dim), "float16")
    v: T.Tensor((heads, length, dim), "float16")
    out = T.empty((heads, length, dim), "float16")
    with T.Kernel(T.ceildiv(dim, tile_v), heads, threads=128) as (part, h):
        q_tile, k_tile = (T.alloc_shared((chunk, dim), "float16") for _ in range(2))
        v_tile, state_tile = T.alloc_shared((chunk, tile_v), "float16"), T.alloc_shared((dim, tile_v), "float16")
        scores, weights = (T.alloc_fragment((chunk, chunk), dtype) for dtype in ("float32", "float16"))
        state, acc = T.alloc_fragment((dim, tile_v), "float32"), T.alloc_fragment((chunk, tile_v), "float32")
        T.clear(state)
        for step in T.Pipelined(T.ceildiv(length, chunk), num_stages=stages):
            T.copy(q[h, step * chunk, 0], q_tile)
            T.copy(k[h, step * chunk, 0], k_tile)
            T.copy(v[h, step * chunk, part * tile_v], v_tile)
            T.copy(state, state_tile)
            T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(chunk, chunk):
                weights[i, j] = T.if_then_else(j <= i, scores[i, j], 0)
            T.gemm(weights, v_tile, acc, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            T.gemm(q_tile, state_tile, acc, policy=T.GemmWarpPolicy.FullRow)
            T.gemm(k_tile, v_tile, state, transpose_A=True)
            for i, j in T.Parallel(chunk, tile_v):
                out[h, step * chunk + i, part * tile_v + j] = acc[i, j] / math.sqrt(dim)
    return out


def main(device=DEVICE):
    sizes = pick(device, REALISTIC, SMALL)
    q, k, v = halves(device, *[tuple(sizes.values())] * 3)
    want = (q.float() @ k.float().mT).tril() @ v.float() / math.sqrt(sizes["dim"])
    check("linear attention", linear_attention(q, k, v), want)


if __name__ == "__main__":
    main()
