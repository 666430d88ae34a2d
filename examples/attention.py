"""Attention in one pass over the keys: out = softmax(q k^T / sqrt(dim)) v, without ever storing the scores.

A block takes a tile of queries and walks over the keys. For each query it keeps the largest score so far (`peak`),
the sum of exp(score - peak) (`total`), and the values weighted likewise (`acc`). When the peak rises, the other two
are scaled down to match.
"""

import math

import torch.nn.functional as F
from common import DEVICE, check, compact, halves, pick

import tilecore
import tilecore.language as T

REALISTIC = {"batch": 2, "heads": 16, "length": 2048, "dim": 128}
SMALL = {"batch": 1, "heads": 2, "length": 150, "dim": 64}
FAST_MATH = {tilecore.PassConfigKey.TL_ENABLE_FAST_MATH: True}


@T.macro
def softmax_start(peak, total, acc):
    T.fill(peak, -T.infinity("float32"))
    T.clear(total)
    T.clear(acc)


@T.macro
def softmax_step(scores, peak, total, acc, gain):
    """Turns a tile of scores into weights, in place. The first tile must show each query at least one key."""
    old_peak, decay, mass = (T.alloc_fragment(peak.shape, "float32") for _ in range(3))
    T.copy(peak, old_peak)
    T.reduce_max(scores, peak, dim=1, clear=False)
    for i, j in T.Parallel(*scores.shape):
        scores[i, j] = T.exp2(scores[i, j] * gain - peak[i] * gain)
    T.reduce_sum(scores, mass, dim=1)
    for i in T.Parallel(*peak.shape):
        decay[i] = T.exp2((old_peak[i] - peak[i]) * gain)
        total[i] = total[i] * decay[i] + mass[i]
    for i, d in T.Parallel(*acc.shape):
        acc[i, d] *= decay[i]


@T.macro
def softmax_finish(total, acc):
    for i, d in T.Parallel(*acc.shape):
        acc[i, d] /= total[i]


@tilecore.jit(out_idx=[3, 4], pass_configs=FAST_MATH)
def attention(batch, heads, length, dim, causal=True, tile_q=128, tile_k=128, stages=2, threads=256, dtype="float16"):
    """Also returns each query's log-sum-exp of the scores, which the backward pass needs."""
    shape = (batch, heads, length, dim)
    gain = math.log2(math.e) / math.sqrt(dim)  # exp(x / sqrt(dim)) = exp2(x * gain), and exp2 is one instruction
    by_rows = T.GemmWarpPolicy.FullRow  # each warp keeps whole rows, so a row's maximum needs no other warp

    @T.prim_func
    def attend(
        q: T.Tensor(shape, dtype),
        k: T.Tensor(shape, dtype),
        v: T.Tensor(shape, dtype),
        out: T.Tensor(shape, dtype),
        lse: T.Tensor(shape[:3], "float32"),
    ):
        with T.Kernel(T.ceildiv(length, tile_q), heads, batch, threads=threads) as (tile, h, b):
            q_tile = T.alloc_shared((tile_q, dim), dtype)
            k_tile = T.alloc_shared((tile_k, dim), dtype)
            v_tile = T.alloc_shared((tile_k, dim), dtype)
            scores = T.alloc_fragment((tile_q, tile_k), "float32")
            weights = T.alloc_fragment((tile_q, tile_k), dtype)
            acc = T.alloc_fragment((tile_q, dim), "float32")
            peak, total = (T.alloc_fragment((tile_q,), "float32") for _ in range(2))

            first = tile * tile_q
            T.copy(q[b, h, first, 0], q_tile)
            softmax_start(peak, total, acc)

            keys = T.min(first + tile_q, length) if causal else length  # later keys are hidden from the whole tile
            for step in T.Pipelined(T.ceildiv(keys, tile_k), num_stages=stages):
                T.copy(k[b, h, step * tile_k, 0], k_tile)
                T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True, policy=by_rows)
                for i, j in T.Parallel(tile_q, tile_k):
                    key = step * tile_k + j
                    visible = key <= first + i if causal else key < length
                    scores[i, j] = T.if_then_else(visible, scores[i, j], -T.infinity("float32"))
                softmax_step(scores, peak, total, acc, gain)
                T.copy(scores, weights)  # rounded, and still in registers: the next product's left operand
                T.copy(v[b, h, step * tile_k, 0], v_tile)
                T.gemm(weights, v_tile, acc, policy=by_rows)

            softmax_finish(total, acc)
            T.copy(acc, out[b, h, first, 0])
            for i in T.Parallel(tile_q):
                lse[b, h, first + i] = peak[i] / math.sqrt(dim) + T.log(total[i])

    return attend


def main(device=DEVICE):
    sizes = pick(device, REALISTIC, SMALL)
    q, k, v = halves(device, *[tuple(sizes.values())] * 3)
    for causal in (True, False):
        out, _ = attention(**sizes, causal=causal, **compact(tile_k=64))(q, k, v)
        want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
        check("causal attention" if causal else "attention", out, want)


if __name__ == "__main__":
    main()
