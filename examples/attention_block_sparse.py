"""Attention in which a table says which tiles of keys each tile of queries sees. The others are never loaded."""

import math

import torch
import torch.nn.functional as F
from attention import FAST_MATH, softmax_finish, softmax_start, softmax_step
from common import DEVICE, check, halves, pick

import tilecore
import tilecore.language as T

REALISTIC = {"heads": 16, "length": 4096, "dim": 128}
SMALL = {"heads": 2, "length": 256, "dim": 64}
TILE_Q, TILE_K = 128, 64


@tilecore.jit(out_idx=-1, pass_configs=FAST_MATH)
def attention_block_sparse(heads, length, dim, stages=2, threads=256):
    """Each tile of queries must see at least one tile of keys."""
    assert length % TILE_Q == 0
    Heads, Table = (
        T.Tensor((heads, length, dim), "float16"),
        T.Tensor((heads, length // TILE_Q, length // TILE_K), "bool"),
    )
    gain, by_rows = math.log2(math.e) / math.sqrt(dim), T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attend(q: Heads, k: Heads, v: Heads, sees: Table, out: Heads):
        with T.Kernel(length // TILE_Q, heads, threads=threads) as (tile, h):
            q_tile = T.alloc_shared((TILE_Q, dim), "float16")
            k_tile, v_tile = (T.alloc_shared((TILE_K, dim), "float16") for _ in range(2))
            scores, weights = (T.alloc_fragment((TILE_Q, TILE_K), dtype) for dtype in ("float32", "float16"))
            acc = T.alloc_fragment((TILE_Q, dim), "float32")
            peak, total = (T.alloc_fragment((TILE_Q,), "float32") for _ in range(2))

            T.copy(q[h, tile * TILE_Q, 0], q_tile)
            softmax_start(peak, total, acc)
            for step in T.Pipelined(length // TILE_K, num_stages=stages):
                if sees[h, tile, step]:  # the loads still run ahead: the table is known from the start
                    T.copy(k[h, step * TILE_K, 0], k_tile)
                    T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True, policy=by_rows)
                    softmax_step(scores, peak, total, acc, gain)
                    T.copy(scores, weights)
                    T.copy(v[h, step * TILE_K, 0], v_tile)
                    T.gemm(weights, v_tile, acc, policy=by_rows)
            softmax_finish(total, acc)
            T.copy(acc, out[h, tile * TILE_Q, 0])

    return attend


def main(device=DEVICE):
    sizes = pick(device, REALISTIC, SMALL)
    heads, length, _ = sizes.values()
    q, k, v = halves(device, *[tuple(sizes.values())] * 3)
    sees = torch.rand(heads, length // TILE_Q, length // TILE_K, device=device) < 0.4
    sees[:, :, 1] = True
    mask = sees.repeat_interleave(TILE_Q, 1).repeat_interleave(TILE_K, 2)
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), attn_mask=mask)
    check("block-sparse attention", attention_block_sparse(**sizes)(q, k, v, sees), want)


if __name__ == "__main__":
    main()
