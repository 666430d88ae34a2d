"""Grouped-query decoding: one new token of each sequence attends to a long cache, which several heads share.

The time goes into reading the cache, so it is read once: the heads of a group are the rows of one tile of queries.
There are too few groups to fill a GPU, so the keys are cut into splits too, and a second launch merges their results.
"""

import math

from attention import FAST_MATH, softmax_finish, softmax_start, softmax_step
from common import DEVICE, check, compact, halves, pick

import tilecore
import tilecore.language as T

REALISTIC = {"batch": 8, "heads": 32, "kv_heads": 8, "length": 8192, "dim": 128}
SMALL = {"batch": 2, "heads": 6, "kv_heads": 2, "length": 600, "dim": 64}


@T.macro
def merge_splits(parts, part_lse, out):
    """out[b, h] is the mean of parts[b, h, s] over s, weighted by the sum of exponentials 2 ** part_lse[b, h, s]."""
    batch, heads, splits, dim = parts.shape
    with T.Kernel(heads, batch, threads=128) as (h, b):
        acc = T.alloc_fragment((dim,), "float32")
        peak = T.alloc_var("float32", init=-T.infinity("float32"))
        total = T.alloc_var("float32", init=0)
        for split in range(splits):
            peak = T.max(peak, part_lse[b, h, split])
        T.clear(acc)
        for split in range(splits):
            weight = T.exp2(part_lse[b, h, split] - peak)
            total += weight
            for d in T.Parallel(dim):
                acc[d] += weight * parts[b, h, split, d]
        for d in T.Parallel(dim):
            out[b, h, d] = acc[d] / total


@tilecore.jit(out_idx=-1, pass_configs=FAST_MATH)
def gqa_decoding(
    batch, heads, kv_heads, length, dim, splits=2, tile_h=64, tile_k=128, stages=3, threads=128, dtype="float16"
):
    group = heads // kv_heads
    assert group * kv_heads == heads and group <= tile_h
    steps = T.ceildiv(length, splits * tile_k)
    splits = T.ceildiv(length, steps * tile_k)  # so that none is empty
    gain = math.log2(math.e) / math.sqrt(dim)
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def decode(
        q: T.Tensor((batch, heads, dim), dtype),
        k: T.Tensor((batch, kv_heads, length, dim), dtype),
        v: T.Tensor((batch, kv_heads, length, dim), dtype),
        out: T.Tensor((batch, heads, dim), dtype),
    ):
        parts = T.alloc_global((batch, heads, splits, dim), "float32")
        part_lse = T.alloc_global((batch, heads, splits), "float32")

        with T.Kernel(splits, kv_heads, batch, threads=threads) as (split, h, b):
            q_tile = T.alloc_shared((tile_h, dim), dtype)
            k_tile, v_tile = (T.alloc_shared((tile_k, dim), dtype) for _ in range(2))
            scores = T.alloc_fragment((tile_h, tile_k), "float32")
            weights = T.alloc_fragment((tile_h, tile_k), dtype)
            acc = T.alloc_fragment((tile_h, dim), "float32")
            peak, total = (T.alloc_fragment((tile_h,), "float32") for _ in range(2))

            T.copy(q[b, h * group, 0], q_tile)  # rows past the group are computed, and then left out
            softmax_start(peak, total, acc)
            for step in T.Pipelined(steps, num_stages=stages):
                first = (split * steps + step) * tile_k
                T.copy(k[b, h, first, 0], k_tile)
                T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True, policy=by_rows)
                for i, j in T.Parallel(tile_h, tile_k):
                    scores[i, j] = T.if_then_else(first + j < length, scores[i, j], -T.infinity("float32"))
                softmax_step(scores, peak, total, acc, gain)
                T.copy(scores, weights)
                T.copy(v[b, h, first, 0], v_tile)
                T.gemm(weights, v_tile, acc, policy=by_rows)
            softmax_finish(total, acc)

            for i, d in T.Parallel(tile_h, dim):
                if i < group:
                    parts[b, h * group + i, split, d] = acc[i, d]
            for i in T.Parallel(tile_h):
                if i < group:
                    part_lse[b, h * group + i, split] = peak[i] * gain + T.log2(total[i])

        merge_splits(parts, part_lse, out)

    return decode


def main(device=DEVICE):
    sizes = pick(device, REALISTIC, SMALL)
    batch, heads, kv_heads, length, dim = sizes.values()
    q, k, v = halves(device, (batch, heads, dim), *[(batch, kv_heads, length, dim)] * 2)
    out = gqa_decoding(**sizes, **compact(tile_k=64, stages=2))(q, k, v)

    scores = q.view(batch, kv_heads, -1, dim).float() @ k.float().mT / math.sqrt(dim)
    check("grouped-query decoding", out, (scores.softmax(-1) @ v.float()).view_as(q))


if __name__ == "__main__":
    main()
