"""Whole programs of the kinds that schedules are made for, each with a check of its values."""

import torch

import tilecore.language as T

from .harness import assert_close, assert_exact, guarded, poisoned, whole


def matmul(M, N, K, dtype="float16", tile=(128, 128, 64), stages=3, threads=256, staged=True, out_dtype="float16"):
    """out = x @ w.T"""
    tm, tn, tk = tile

    @T.prim_func
    def linear(x: T.Tensor((M, K), dtype), w: T.Tensor((N, K), dtype), out: T.Tensor((M, N), out_dtype)):
        with T.Kernel(T.ceildiv(N, tn), T.ceildiv(M, tm), threads=threads) as (col, row):
            xs, ws = T.alloc_shared((tm, tk), dtype), T.alloc_shared((tn, tk), dtype)
            acc = T.alloc_fragment((tm, tn), "int32" if dtype == "int8" else "float32")
            T.use_swizzle(4)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, tk), num_stages=stages):
                T.copy(x[row * tm, step * tk], xs)
                T.copy(w[col * tn, step * tk], ws)
                T.gemm(xs, ws, acc, transpose_B=True)
            if staged:
                result = T.alloc_shared((tm, tn), out_dtype)
                T.copy(acc, result)
                T.copy(result, out[row * tm, col * tn])
            else:
                T.copy(acc, out[row * tm, col * tn])

    return linear


def check_matmul(kernel, device, M, N, K, dtype="float16", out_dtype="float16"):
    x, w, out = whole((M, K), dtype, 2), whole((N, K), dtype, 2, seed=1), poisoned((M, N), out_dtype, device)
    kernel(guarded(x, device), guarded(w, device), out)
    assert_exact(out, (x.double() @ w.double().T).to(out.dtype))


def attention(heads, length, dim, causal, tq=128, tk=64, stages=2, threads=256):
    shape, gain, by_rows = (heads, length, dim), 1.4426950408889634 / dim**0.5, T.GemmWarpPolicy.FullRow
    Heads = T.Tensor(shape, "float16")

    @T.prim_func
    def attend(q: Heads, k: Heads, v: Heads, out: Heads):
        with T.Kernel(T.ceildiv(length, tq), heads, threads=threads) as (tile, h):
            qs, result = (T.alloc_shared((tq, dim), "float16") for _ in range(2))
            ks, vs = (T.alloc_shared((tk, dim), "float16") for _ in range(2))
            logits, weights = T.alloc_fragment((tq, tk), "float32"), T.alloc_fragment((tq, tk), "float16")
            acc = T.alloc_fragment((tq, dim), "float32")
            peak, decay, mass, total = (T.alloc_fragment((tq,), "float32") for _ in range(4))
            T.copy(q[h, tile * tq, 0], qs)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv((tile + 1) * tq if causal else length, tk), num_stages=stages):
                T.copy(k[h, step * tk, 0], ks)
                T.gemm(qs, ks, logits, transpose_B=True, clear_accum=True, policy=by_rows)
                for i, j in T.Parallel(tq, tk):
                    hidden = step * tk + j > tile * tq + i if causal else step * tk + j >= length
                    logits[i, j] = T.if_then_else(hidden, -T.infinity("float32"), logits[i, j])
                T.copy(peak, decay)
                T.reduce_max(logits, peak, dim=1, clear=False)
                for i, j in T.Parallel(tq, tk):
                    logits[i, j] = T.exp2(logits[i, j] * gain - peak[i] * gain)
                T.reduce_sum(logits, mass, dim=1)
                for i in T.Parallel(tq):
                    decay[i] = T.exp2((decay[i] - peak[i]) * gain)
                    total[i] = total[i] * decay[i] + mass[i]
                for i, d in T.Parallel(tq, dim):
                    acc[i, d] *= decay[i]
                T.copy(logits, weights)
                T.copy(v[h, step * tk, 0], vs)
                T.gemm(weights, vs, acc, policy=by_rows)
            for i, d in T.Parallel(tq, dim):
                acc[i, d] /= total[i]
            T.copy(acc, result)
            T.copy(result, out[h, tile * tq, 0])

    return attend


def check_attention(kernel, device, heads, length, dim, causal):
    numbers = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn((heads, length, dim), generator=numbers).half() for _ in range(3))
    out = poisoned((heads, length, dim), "float16", device)
    kernel(*(guarded(each, device) for each in (q, k, v)), out)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal)
    assert_close(out, expected, rtol=4e-3, atol=4e-3)


def chained(depth, width, steps, stages):
    """out = the sum over the steps of (q k^T) v, where q stays in registers through the loop."""
    Keys, Values = (T.Tensor((steps * width, each), "float16") for each in (depth, width))

    @T.prim_func
    def chain(q: T.Tensor((64, depth), "float16"), k: Keys, v: Values, out: T.Tensor((64, width), "float32")):
        with T.Kernel(1, threads=128):
            queries, weights = (T.alloc_fragment((64, each), "float16") for each in (depth, width))
            ks, vs = (T.alloc_shared((width, each), "float16") for each in (depth, width))
            scores, acc = (T.alloc_fragment((64, width), "float32") for _ in range(2))
            T.copy(q, queries)
            T.clear(acc)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(k[step * width, 0], ks)
                T.copy(v[step * width, 0], vs)
                T.gemm(queries, ks, scores, transpose_B=True, clear_accum=True)
                T.copy(scores, weights)
                T.gemm(weights, vs, acc)
            T.copy(acc, out)

    return chain


def softmax(rows, width, threads=128):
    @T.prim_func
    def soften(x: T.Tensor((rows, width), "bfloat16"), out: T.Tensor((rows, width), "float32")):
        with T.Kernel(rows, threads=threads) as row:
            values = T.alloc_fragment((1, width), "float32")
            peak, total = T.alloc_fragment((1,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(x[row, 0], values)
            T.reduce_max(values, peak, dim=1)
            for i, j in T.Parallel(1, width):
                values[i, j] = T.exp(values[i, j] - peak[i])
            T.reduce_sum(values, total, dim=1)
            for i, j in T.Parallel(1, width):
                out[row + i, j] = values[i, j] / total[i]

    return soften


def check_softmax(kernel, device, rows, width):
    x, out = whole((rows, width), "bfloat16", 5), poisoned((rows, width), "float32", device)
    kernel(guarded(x, device), out)
    assert_close(out, x.double().softmax(1), rtol=1e-5, atol=1e-9)


def layer(M, N, K, tile, start="clear", end="plain", dtype="float16", out_dtype="float16", threads=256, stages=4):
    """out = x @ w.T, with something before the loop and after it. `check_layer` says what."""
    tm, tn, tk = tile
    sums = "int32" if dtype == "int8" else "float32"

    @T.prim_func
    def linear(
        x: T.Tensor((M, K), dtype),
        w: T.Tensor((N, K), dtype),
        c: T.Tensor((M, N), sums),
        out: T.Tensor((M, N), out_dtype),
        other: T.Tensor((M, N), sums),
    ):
        with T.Kernel(T.ceildiv(N, tn), T.ceildiv(M, tm), threads=threads) as (col, row):
            xs, ws = T.alloc_shared((tm, tk), dtype), T.alloc_shared((tn, tk), dtype)
            acc, twin = (T.alloc_fragment((tm, tn), sums) for _ in range(2))
            cs = T.alloc_shared((tm, 8), sums)
            if start in ("clear", "count"):
                T.clear(acc)
            if start == "count":
                T.atomic_add(other[row * tm : row * tm + 1, col * tn : col * tn + 8], 1)
            if start == "load":
                T.copy(c[row * tm, col * tn], acc)
            if start == "in place":
                T.copy(out[row * tm, col * tn], acc)
            if end == "early shift":
                T.copy(c[row * tm, 0], cs)
            for step in T.Pipelined(T.ceildiv(K, tk), num_stages=stages):
                T.copy(x[row * tm, step * tk], xs)
                T.copy(w[col * tn, step * tk], ws)
                T.gemm(xs, ws, acc, transpose_B=True, clear_accum=step == 0 if start == "first" else False)
                if end == "twin":
                    T.gemm(xs, ws, twin, transpose_B=True, clear_accum=step == 0)
            if end == "late shift":
                T.copy(c[row * tm, 0], cs)
            if end.endswith("shift"):
                for i, j in T.Parallel(tm, tn):
                    acc[i, j] += cs[i, 3]
            if end == "twin":
                T.copy(twin, other[row * tm, col * tn])
            if end == "add":
                T.atomic_add(other[row * tm, col * tn], acc)
            T.copy(acc, out[row * tm, col * tn])

    return linear


def check_layer(kernel, device, M, N, K, tile, start="clear", end="plain", dtype="float16", out_dtype="float16", **_):
    sums = "int32" if dtype == "int8" else "float32"
    x, w, c = whole((M, K), dtype, 1), whole((N, K), dtype, 1, seed=1), whole((M, N), sums, seed=2)
    product = x.double() @ w.double().T
    expected = product + c * (start in ("load", "in place")) + c[:, 3:4] * end.endswith("shift")
    other = product if end == "twin" else expected * (end == "add")
    if start == "count":
        other[:: tile[0], torch.arange(N) % tile[1] < 8] += 1
    out = (
        guarded(c.to(getattr(torch, out_dtype)), device) if start == "in place" else poisoned((M, N), out_dtype, device)
    )
    beside = poisoned((M, N), sums, device) if end == "twin" else guarded(torch.zeros_like(c), device)
    kernel(*(guarded(each, device) for each in (x, w, c)), out, beside)
    assert_exact(out, expected.to(out.dtype))
    assert_exact(beside, other)


def weighted_rows(step, updates=False):
    """out[i] = sum(a[i, j] * x[j, 0]), where x has `step` columns. With `updates`, a trip sets the next one's x."""
    columns = T.dynamic("columns")

    @T.prim_func
    def kernel(a: T.Tensor((32, columns), "int16"), x: T.Tensor((200, step), "int16"), out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=128):
            tile, weights = T.alloc_shared((32, 64), "int16"), T.alloc_fragment(64, "int32")
            parts, sums = T.alloc_fragment((32, 64), "int32"), T.alloc_fragment(32, "int32")
            flat = T.view(x, (200 * step,))
            T.clear(parts)
            for k in T.Pipelined(T.ceildiv(columns, 64), num_stages=3):
                start = k * 64
                T.copy(a[0, start], tile)
                T.copy(flat[start : start + 64] if step == 1 else x[start : start + 64, 0], weights)
                for i, j in T.Parallel(32, 64):
                    parts[i, j] += tile[i, j] * weights[j]
                if updates:
                    for j in T.Parallel(64):
                        x[start + 64 + j, 0] = 1
                    T.sync_threads()
            T.reduce_sum(parts, sums, dim=1)
            T.copy(sums, out)

    return kernel


def discarded_sums(rows, steps, dtype, clears):
    """x @ w.T in steps of 64, where a step for which `clears(step)` holds throws away the sums so far."""
    K = 64 * steps

    @T.prim_func
    def kernel(x: T.Tensor((rows, K), dtype), w: T.Tensor((64, K), dtype), out: T.Tensor((rows, 64))):
        with T.Kernel(1, T.ceildiv(rows, 128), threads=256) as (_, row):
            xs, ws = T.alloc_shared((128, 64), dtype), T.alloc_shared((64, 64), dtype)
            acc = T.alloc_fragment((128, 64), "float32")
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(x[row * 128, step * 64], xs)
                T.copy(w[0, step * 64], ws)
                T.gemm(xs, ws, acc, transpose_B=True, clear_accum=clears(step))
            T.copy(acc, out[row * 128, 0])

    return kernel
