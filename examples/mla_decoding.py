"""Decoding with multi-head latent attention: all heads share one cache, whose latent vectors are keys and values both.

A score is the product with the latent vector plus that with a short positional part. The heads are the rows of a tile.
"""

import math

from attention import FAST_MATH, softmax_finish, softmax_start, softmax_step
from common import DEVICE, check, compact, halves, pick
from gqa_decoding import merge_splits

import tilecore
import tilecore.language as T

REALISTIC = {"batch": 32, "heads": 128, "length": 4096, "dim": 512, "rope_dim": 64}
SMALL = {"batch": 2, "heads": 20, "length": 200, "dim": 128, "rope_dim": 32}


@tilecore.jit(out_idx=-1, pass_configs=FAST_MATH)
def mla_decoding(batch, heads, length, dim, rope_dim, splits=2, tile_h=64, tile_k=64, stages=2, threads=256):
    steps = T.ceildiv(length, splits * tile_k)
    splits = T.ceildiv(length, steps * tile_k)  # so that none is empty
    gain = math.log2(math.e) / math.sqrt(dim + rope_dim)

    @T.prim_func
    def decode(
        q: T.Tensor((batch, heads, dim + rope_dim), "float16"),
        cache: T.Tensor((batch, length, dim + rope_dim), "float16"),
        out: T.Tensor((batch, heads, dim), "float16"),
    ):
        parts = T.alloc_global((batch, heads, splits, dim), "float32")
        part_lse = T.alloc_global((batch, heads, splits), "float32")

        with T.Kernel(T.ceildiv(heads, tile_h), splits, batch, threads=threads) as (tile, split, b):
            q_latent, q_rope = (T.alloc_shared((tile_h, width), "float16") for width in (dim, rope_dim))
            latent, rope = (T.alloc_shared((tile_k, width), "float16") for width in (dim, rope_dim))
            scores = T.alloc_fragment((tile_h, tile_k), "float32")
            weights = T.alloc_shared(
                (tile_h, tile_k), "float16"
            )  # shared, since warps divide the wide result by columns
            acc = T.alloc_fragment((tile_h, dim), "float32")
            peak, total = (T.alloc_fragment((tile_h,), "float32") for _ in range(2))

            head = tile * tile_h
            T.copy(q[b, head, 0], q_latent)
            T.copy(q[b, head, dim], q_rope)
            softmax_start(peak, total, acc)
            for step in T.Pipelined(steps, num_stages=stages):
                first = (split * steps + step) * tile_k
                T.copy(cache[b, first, 0], latent)
                T.copy(cache[b, first, dim], rope)
                T.gemm(q_latent, latent, scores, transpose_B=True, clear_accum=True)
                T.gemm(q_rope, rope, scores, transpose_B=True)
                for i, j in T.Parallel(tile_h, tile_k):
                    scores[i, j] = T.if_then_else(first + j < length, scores[i, j], -T.infinity("float32"))
                softmax_step(scores, peak, total, acc, gain)
                T.copy(scores, weights)
                T.gemm(weights, latent, acc)
            softmax_finish(total, acc)
            T.copy(acc, parts[b, head : head + tile_h, split, :])
            for i in T.Parallel(tile_h):
                part_lse[b, head + i, split] = peak[i] * gain + T.log2(total[i])

        merge_splits(parts, part_lse, out)

    return decode


def main(device=DEVICE):
    sizes = pick(device, REALISTIC, SMALL)
    batch, heads, length, dim, rope_dim = sizes.values()
    q, cache = halves(device, (batch, heads, dim + rope_dim), (batch, length, dim + rope_dim))
    out = mla_decoding(**sizes, **compact(tile_h=32, tile_k=32))(q, cache)
    scores = q.float() @ cache.float().mT / math.sqrt(dim + rope_dim)
    check("latent decoding", out, scores.softmax(-1) @ cache[:, :, :dim].float())


if __name__ == "__main__":
    main()
