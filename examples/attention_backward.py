"""The gradients of attention, from its inputs, its output and each query's log-sum-exp. The scores are recomputed.

With p = softmax(q k^T / sqrt(dim)), and delta the sum of out * d_out along each row:

    d_v = p^T d_out      d_scores = p * (d_out v^T - delta) / sqrt(dim)      d_k = d_scores^T q      d_q = d_scores k

A block owns a tile of keys and walks over the queries, so d_k and d_v stay in its registers. It works on the
transposed scores, keys down and queries across, which are then the left operands of both. Many blocks have a part in
each row of d_q, and add it atomically in float32.
"""

import math

import torch
from attention import FAST_MATH, attention
from common import DEVICE, check, compact, halves, pick

import tilecore
import tilecore.language as T

REALISTIC = {"batch": 2, "heads": 16, "length": 2048, "dim": 128}
SMALL = {"batch": 1, "heads": 2, "length": 148, "dim": 64}


@tilecore.jit(out_idx=[6, 7, 8], pass_configs=FAST_MATH)
def attention_backward(
    batch, heads, length, dim, causal=True, tile_q=64, tile_k=128, stages=2, threads=256, dtype="float16"
):
    shape, rows = (batch, heads, length, dim), (batch, heads, length)
    scale, log2_e = 1 / math.sqrt(dim), math.log2(math.e)
    by_rows = T.GemmWarpPolicy.FullRow
    query_tiles = T.ceildiv(length, tile_q)

    @T.prim_func
    def gradients(
        q: T.Tensor(shape, dtype),
        k: T.Tensor(shape, dtype),
        v: T.Tensor(shape, dtype),
        out: T.Tensor(shape, dtype),
        lse: T.Tensor(rows, "float32"),
        d_out: T.Tensor(shape, dtype),
        d_q: T.Tensor(shape, dtype),
        d_k: T.Tensor(shape, dtype),
        d_v: T.Tensor(shape, dtype),
    ):
        delta = T.alloc_global(rows, "float32")
        d_q_sum = T.alloc_global(shape, "float32")

        # Three launches, one after the other.
        with T.Kernel(query_tiles, heads, batch, threads=256) as (tile, h, b):
            terms = T.alloc_fragment((tile_q, dim), "float32")
            sums = T.alloc_fragment((tile_q,), "float32")
            first = tile * tile_q
            T.copy(out[b, h, first, 0], terms)
            for i, d in T.Parallel(tile_q, dim):
                terms[i, d] *= d_out[b, h, first + i, d]
            T.reduce_sum(terms, sums, dim=1)
            T.copy(sums, delta[b, h, first])
            T.clear(d_q_sum[b, h, first : first + tile_q, :])

        with T.Kernel(T.ceildiv(length, tile_k), heads, batch, threads=threads) as (tile, h, b):
            k_tile, v_tile = (T.alloc_shared((tile_k, dim), dtype) for _ in range(2))
            q_tile, d_out_tile = (T.alloc_shared((tile_q, dim), dtype) for _ in range(2))
            lse_tile, delta_tile = (T.alloc_shared((tile_q,), "float32") for _ in range(2))
            p, d_p = (T.alloc_fragment((tile_k, tile_q), "float32") for _ in range(2))
            weights, d_scores = (T.alloc_fragment((tile_k, tile_q), dtype) for _ in range(2))
            d_scores_tile = T.alloc_shared((tile_k, tile_q), dtype)
            d_k_acc, d_v_acc = (T.alloc_fragment((tile_k, dim), "float32") for _ in range(2))
            offsets = T.alloc_fragment((tile_q,), "float32")
            d_q_part = T.alloc_fragment((tile_q, dim), "float32")

            first_key = tile * tile_k
            T.copy(k[b, h, first_key, 0], k_tile)
            T.copy(v[b, h, first_key, 0], v_tile)
            T.clear(d_k_acc)
            T.clear(d_v_acc)

            # Queries past the end need no mask: their q and d_out read as zeros, and so add nothing.
            for step in T.Pipelined(first_key // tile_q if causal else 0, query_tiles, num_stages=stages):
                first = step * tile_q
                T.copy(q[b, h, first, 0], q_tile)
                T.copy(lse[b, h, first], lse_tile)
                T.copy(d_out[b, h, first, 0], d_out_tile)
                T.copy(delta[b, h, first], delta_tile)

                for i in T.Parallel(tile_q):  # read before the products, so that the exponentials need not wait
                    offsets[i] = lse_tile[i] * log2_e
                T.gemm(k_tile, q_tile, p, transpose_B=True, clear_accum=True, policy=by_rows)
                T.gemm(v_tile, d_out_tile, d_p, transpose_B=True, clear_accum=True, policy=by_rows)
                for j, i in T.Parallel(tile_k, tile_q):
                    visible = first_key + j <= first + i if causal else first_key + j < length
                    p[j, i] = T.if_then_else(visible, T.exp2(p[j, i] * (scale * log2_e) - offsets[i]), 0)
                T.copy(p, weights)
                T.gemm(weights, d_out_tile, d_v_acc, policy=by_rows)

                for j, i in T.Parallel(tile_k, tile_q):
                    d_scores[j, i] = p[j, i] * (d_p[j, i] - delta_tile[i])
                T.copy(d_scores, d_scores_tile)
                # In this order, the product for d_k runs while d_q's part is being added.
                T.gemm(d_scores_tile, k_tile, d_q_part, transpose_A=True, clear_accum=True)
                T.gemm(d_scores, q_tile, d_k_acc, policy=by_rows)
                T.atomic_add(d_q_sum[b, h, first, 0], d_q_part)

            for j, d in T.Parallel(tile_k, dim):
                d_k_acc[j, d] *= scale
            T.copy(d_k_acc, d_k[b, h, first_key, 0])
            T.copy(d_v_acc, d_v[b, h, first_key, 0])

        with T.Kernel(query_tiles, heads, batch, threads=256) as (tile, h, b):
            for i, d in T.Parallel(tile_q, dim):
                d_q[b, h, tile * tile_q + i, d] = d_q_sum[b, h, tile * tile_q + i, d] * scale

    return gradients


def main(device=DEVICE, causal=True):
    sizes = pick(device, REALISTIC, SMALL)
    q, k, v, d_out = halves(device, *[tuple(sizes.values())] * 4)
    out, lse = attention(**sizes, causal=causal, **compact(tile_k=64))(q, k, v)
    backward = attention_backward(**sizes, causal=causal, **compact(tile_q=32, tile_k=64, threads=128))
    gradients = backward(q, k, v, out, lse, d_out)

    # The formulas above. Autograd would take delta from an unrounded `out`, and so differ where a row sees few keys.
    q, k, v, out, d_out = (each.float() for each in (q, k, v, out, d_out))
    scores = q @ k.mT / math.sqrt(sizes["dim"])
    p = (scores + torch.full_like(scores[0, 0], -math.inf).triu(1) if causal else scores).softmax(-1)
    d_scores = p * (d_out @ v.mT - (out * d_out).sum(-1, keepdim=True)) / math.sqrt(sizes["dim"])
    for name, got, want in zip("qkv", gradients, (d_scores @ k, d_scores.mT @ q, p.mT @ d_out), strict=True):
        check(f"the gradient of {name}", got, want)


if __name__ == "__main__":
    main()
