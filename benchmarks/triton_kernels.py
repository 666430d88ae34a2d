"""The same algorithms as plain Triton, with pointer loads. Each function gives one call for each tile shape."""

from functools import partial

import torch
import triton
import triton.language as tl


@triton.jit
def _linear(
    x, w, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr
):
    panel, within = tl.program_id(0) // (8 * tl.cdiv(N, TN)), tl.program_id(0) % (8 * tl.cdiv(N, TN))
    height = tl.minimum(tl.cdiv(M, TM) - panel * 8, 8)
    rows, columns = (panel * 8 + within % height) * TM + tl.arange(0, TM), within // height * TN + tl.arange(0, TN)
    acc = tl.zeros((TM, TN), tl.float32)
    for first in range(0, K, TK):
        k = first + tl.arange(0, TK)
        left = tl.load(x + (rows % M)[:, None] * K + k[None, :], k[None, :] < K, 0.0)
        right = tl.load(w + (columns % N)[None, :] * K + k[:, None], k[:, None] < K, 0.0)
        acc = tl.dot(left, right, acc)
    tl.store(out + rows[:, None] * N + columns[None, :], acc, (rows[:, None] < M) & (columns[None, :] < N))


@triton.jit
def _attend(q, k, v, out, S: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr, TQ: tl.constexpr, TK: tl.constexpr):
    tile, head = tl.program_id(0), tl.program_id(1) * S * D + tl.arange(0, D)[None, :]
    rows, gain = tile * TQ + tl.arange(0, TQ), 1.4426950408889634 / D**0.5
    queries = tl.load(q + head + rows[:, None] * D)
    peak, total = tl.full((TQ,), -float("inf"), tl.float32), tl.zeros((TQ,), tl.float32)
    acc, diagonal = tl.zeros((TQ, D), tl.float32), tile * TQ if CAUSAL else S
    for masked in tl.static_range(1 + CAUSAL):
        for first in range(diagonal * masked, diagonal + TQ * masked, TK):
            keys = first + tl.arange(0, TK)
            scores = tl.dot(queries, tl.load(k + head + keys[:, None] * D).T)
            if masked:
                scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * gain)
            weights, decay = tl.exp2(scores * gain - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            acc = tl.dot(weights.to(queries.dtype), tl.load(v + head + keys[:, None] * D), acc * decay[:, None])
    tl.store(out + head + rows[:, None] * D, acc / total[:, None])


@triton.jit
def _by_rows(x, gain, out, N: tl.constexpr, KIND: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, N)
    values = tl.load(x + row * N + columns).to(tl.float32)
    if KIND == "rms_norm":
        scale = tl.rsqrt(tl.sum(values * values) / N + 1e-6)
        tl.store(out + row * N + columns, values * scale * tl.load(gain + columns))
    elif KIND == "softmax":
        weights = tl.exp(values - tl.max(values))
        tl.store(out + row * N + columns, weights / tl.sum(weights))
    else:
        tl.store(out + row * (N // 32) + tl.arange(0, N // 32), tl.max(tl.abs(values).reshape(N // 32, 32), 1))


def _returning(out, launch, *arguments, **options):
    launch(*arguments, **options)
    return out


def gemm(x, w):
    (M, K), N = x.shape, len(w)
    out, depth = x.new_empty(M, N, dtype=torch.bfloat16), 128 // x.itemsize
    for tm, tn, warps in (128, 256, 8), (128, 128, 4):
        launch = _linear[triton.cdiv(M, tm) * triton.cdiv(N, tn),]
        yield partial(_returning, out, launch, x, w, out, M, N, K, tm, tn, depth, num_warps=warps, num_stages=3)


def attention(q, k, v, causal):
    (B, H, S, D), out = q.shape, torch.empty_like(q)
    for tk in 128, 64:
        launch = _attend[S // 128, B * H]
        yield partial(_returning, out, launch, q, k, v, out, S, D, causal, 128, tk, num_warps=8, num_stages=3)


def by_rows(kind, x, gain, out):
    for warps in 8, 16:
        yield partial(_returning, out, _by_rows[len(x),], x, gain, out, x.shape[1], kind, num_warps=warps)
