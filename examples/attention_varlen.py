"""Causal attention over sequences of different lengths, packed end to end. `starts` holds where each begins."""

import itertools
import math

import torch
import torch.nn.functional as F
from attention import FAST_MATH, softmax_finish, softmax_start, softmax_step
from common import DEVICE, check, halves, pick

import tilecore
import tilecore.language as T

REALISTIC = {"lengths": (2048, 77, 1500, 1, 3000, 640), "heads": 16, "dim": 128}
SMALL = {"lengths": (150, 1, 40), "heads": 2, "dim": 64}


@tilecore.jit(out_idx=-1, pass_configs=FAST_MATH)
def attention_varlen(heads, dim, tile_q=128, tile_k=64, stages=2, threads=256):
    tokens, bounds = T.dynamic("tokens, bounds")
    Packed = T.Tensor((tokens, heads, dim), "float16")
    gain, by_rows = math.log2(math.e) / math.sqrt(dim), T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attend(q: Packed, k: Packed, v: Packed, starts: T.Tensor((bounds,), "int32"), longest: T.int32, out: Packed):
        with T.Kernel(T.ceildiv(longest, tile_q), heads, bounds - 1, threads=threads) as (tile, h, sequence):
            q_tile = T.alloc_shared((tile_q, dim), "float16")
            k_tile, v_tile = (T.alloc_shared((tile_k, dim), "float16") for _ in range(2))
            scores, weights = (T.alloc_fragment((tile_q, tile_k), dtype) for dtype in ("float32", "float16"))
            acc = T.alloc_fragment((tile_q, dim), "float32")
            peak, total = (T.alloc_fragment((tile_q,), "float32") for _ in range(2))

            start = starts[sequence]
            first = start + tile * tile_q
            end = T.min(first + tile_q, starts[sequence + 1])
            if first < end:
                T.copy(q[first : first + tile_q, h, :], q_tile)
                softmax_start(peak, total, acc)
                for step in T.Pipelined(T.ceildiv(end - start, tile_k), num_stages=stages):
                    key = start + step * tile_k
                    T.copy(k[key : key + tile_k, h, :], k_tile)
                    T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True, policy=by_rows)
                    for i, j in T.Parallel(tile_q, tile_k):  # this hides the next sequence's keys too
                        scores[i, j] = T.if_then_else(key + j <= first + i, scores[i, j], -T.infinity("float32"))
                    softmax_step(scores, peak, total, acc, gain)
                    T.copy(scores, weights)
                    T.copy(v[key : key + tile_k, h, :], v_tile)
                    T.gemm(weights, v_tile, acc, policy=by_rows)
                softmax_finish(total, acc)
                T.copy(acc, out[first:end, h, :])

    return attend


def main(device=DEVICE):
    lengths, heads, dim = pick(device, REALISTIC, SMALL).values()
    q, k, v = halves(device, *[(sum(lengths), heads, dim)] * 3)
    starts = torch.tensor([0, *itertools.accumulate(lengths)], device=device).int()
    out = attention_varlen(heads, dim)(q, k, v, starts, max(lengths))
    sequences = zip(*(each.float().transpose(0, 1).split(lengths, 1) for each in (q, k, v)), strict=True)
    want = torch.cat([F.scaled_dot_product_attention(*each, is_causal=True) for each in sequences], 1)
    check("variable-length attention", out, want.transpose(0, 1))


if __name__ == "__main__":
    main()
