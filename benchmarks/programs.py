"""Ordinary tile programs, as a user writes them: no barriers, no warp roles, no layouts."""

import tilecore.language as T

LOG2_E = 1.4426950408889634


def gemm(M, N, K, dtype, out_dtype, tm, tn, tk, stages, threads):
    """out = x @ w.T, the product of a linear layer."""

    @T.prim_func
    def linear(x: T.Tensor((M, K), dtype), w: T.Tensor((N, K), dtype), out: T.Tensor((M, N), out_dtype)):
        with T.Kernel(T.ceildiv(N, tn), T.ceildiv(M, tm), threads=threads) as (col, row):
            xs = T.alloc_shared((tm, tk), dtype)
            ws = T.alloc_shared((tn, tk), dtype)
            staged = T.alloc_shared((tm, tn), out_dtype)
            acc = T.alloc_fragment((tm, tn), "float32")
            T.use_swizzle(8)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, tk), num_stages=stages):
                T.copy(x[row * tm, step * tk], xs)
                T.copy(w[col * tn, step * tk], ws)
                T.gemm(xs, ws, acc, transpose_B=True)
            T.copy(acc, staged)
            T.copy(staged, out[row * tm, col * tn])

    return linear


def sparse_gemm(M, N, K, dtype, tm, tn, tk, stages, threads):
    """out = x @ w.T, where x is 2:4 sparse, in the form that `tilecore.sparse.compress` gives."""

    @T.prim_func
    def linear(
        kept: T.Tensor((M, K // 2), dtype),
        places: T.Tensor((M, K // 16), "int16"),
        w: T.Tensor((N, K), dtype),
        out: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, tn), T.ceildiv(M, tm), threads=threads) as (col, row):
            xs = T.alloc_shared((tm, tk // 2), dtype)
            es = T.alloc_shared((tm, tk // 16), "int16")
            ws = T.alloc_shared((tn, tk), dtype)
            acc = T.alloc_fragment((tm, tn), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, tk), num_stages=stages):
                T.copy(kept[row * tm, step * tk // 2], xs)
                T.copy(places[row * tm, step * tk // 16], es)
                T.copy(w[col * tn, step * tk], ws)
                T.gemm_sp(xs, es, ws, acc, transpose_B=True)
            T.copy(acc, out[row * tm, col * tn])

    return linear


def attention(B, H, S, D, causal, tq, tk, stages, threads, dtype="bfloat16"):
    """softmax(q k^T / sqrt(D)) v, one pass over the keys."""
    gain = LOG2_E / D**0.5
    heads = (B, H, S, D)

    @T.prim_func
    def attend(
        q: T.Tensor(heads, dtype), k: T.Tensor(heads, dtype), v: T.Tensor(heads, dtype), out: T.Tensor(heads, dtype)
    ):
        with T.Kernel(T.ceildiv(S, tq), H, B, threads=threads) as (tile, h, b):
            qs = T.alloc_shared((tq, D), dtype)
            ks = T.alloc_shared((tk, D), dtype)
            vs = T.alloc_shared((tk, D), dtype)
            staged = T.alloc_shared((tq, D), dtype)
            logits = T.alloc_fragment((tq, tk), "float32")
            weights = T.alloc_fragment((tq, tk), dtype)
            acc = T.alloc_fragment((tq, D), "float32")
            peak = T.alloc_fragment((tq,), "float32")
            old_peak = T.alloc_fragment((tq,), "float32")
            decay = T.alloc_fragment((tq,), "float32")
            mass = T.alloc_fragment((tq,), "float32")
            total = T.alloc_fragment((tq,), "float32")

            T.copy(q[b, h, tile * tq : (tile + 1) * tq, :], qs)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            steps = T.ceildiv((tile + 1) * tq, tk) if causal else T.ceildiv(S, tk)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(k[b, h, step * tk : (step + 1) * tk, :], ks)
                T.gemm(qs, ks, logits, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                if causal:
                    for i, j in T.Parallel(tq, tk):
                        logits[i, j] = T.if_then_else(
                            step * tk + j > tile * tq + i, -T.infinity("float32"), logits[i, j]
                        )
                elif S % tk:
                    for i, j in T.Parallel(tq, tk):
                        logits[i, j] = T.if_then_else(step * tk + j >= S, -T.infinity("float32"), logits[i, j])
                T.copy(peak, old_peak)
                T.reduce_max(logits, peak, dim=1, clear=False)
                for i in T.Parallel(tq):
                    decay[i] = T.exp2((old_peak[i] - peak[i]) * gain)
                for i, j in T.Parallel(tq, tk):
                    logits[i, j] = T.exp2(logits[i, j] * gain - peak[i] * gain)
                T.reduce_sum(logits, mass, dim=1)
                for i in T.Parallel(tq):
                    total[i] = total[i] * decay[i] + mass[i]
                for i, d in T.Parallel(tq, D):
                    acc[i, d] *= decay[i]
                T.copy(logits, weights)
                T.copy(v[b, h, step * tk : (step + 1) * tk, :], vs)
                T.gemm(weights, vs, acc, policy=T.GemmWarpPolicy.FullRow)
            for i, d in T.Parallel(tq, D):
                acc[i, d] /= total[i]
            T.copy(acc, staged)
            T.copy(staged, out[b, h, tile * tq : (tile + 1) * tq, :])

    return attend


def rms_norm(M, N, rows, threads, dtype="bfloat16"):
    @T.prim_func
    def normalize(x: T.Tensor((M, N), dtype), gain: T.Tensor((N,), dtype), out: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, rows), threads=threads) as block:
            values = T.alloc_fragment((rows, N), "float32")
            squares = T.alloc_fragment((rows, N), "float32")
            energy = T.alloc_fragment((rows,), "float32")
            T.copy(x[block * rows, 0], values)
            for i, j in T.Parallel(rows, N):
                squares[i, j] = values[i, j] * values[i, j]
            T.reduce_sum(squares, energy, dim=1)
            for i, j in T.Parallel(rows, N):
                values[i, j] *= T.rsqrt(energy[i] / N + 1e-6) * T.cast(gain[j], "float32")
            T.copy(values, out[block * rows, 0])

    return normalize


def softmax(M, N, rows, threads, dtype="bfloat16"):
    @T.prim_func
    def soften(x: T.Tensor((M, N), dtype), out: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, rows), threads=threads) as block:
            values = T.alloc_fragment((rows, N), "float32")
            peak = T.alloc_fragment((rows,), "float32")
            total = T.alloc_fragment((rows,), "float32")
            T.copy(x[block * rows, 0], values)
            T.reduce_max(values, peak, dim=1)
            for i, j in T.Parallel(rows, N):
                values[i, j] = T.exp2((values[i, j] - peak[i]) * LOG2_E)
            T.reduce_sum(values, total, dim=1)
            for i, j in T.Parallel(rows, N):
                values[i, j] /= total[i]
            T.copy(values, out[block * rows, 0])

    return soften


def group_absmax(M, N, tm, tn, threads, group=32, dtype="bfloat16"):
    """The largest magnitude in every run of `group` elements: the scale of block quantisation."""
    per_row = tn // group

    @T.prim_func
    def scales(x: T.Tensor((M, N), dtype), out: T.Tensor((M, N // group), "float32")):
        with T.Kernel(T.ceildiv(N, tn), T.ceildiv(M, tm), threads=threads) as (col, row):
            tile = T.alloc_shared((tm, tn), dtype)
            runs = T.alloc_fragment((tm * per_row, group), "float32")
            largest = T.alloc_fragment((tm * per_row,), "float32")
            T.copy(x[row * tm, col * tn], tile)
            T.copy(T.reshape(tile, (tm * per_row, group)), runs)
            T.reduce_absmax(runs, largest, dim=1)
            for i, j in T.Parallel(tm, per_row):
                out[row * tm + i, col * per_row + j] = largest[i * per_row + j]

    return scales


def add(N, tile, threads, dtype="float32"):
    @T.prim_func
    def total(x: T.Tensor((N,), dtype), y: T.Tensor((N,), dtype), out: T.Tensor((N,), dtype)):
        with T.Kernel(T.ceildiv(N, tile), threads=threads) as block:
            for i in T.Parallel(tile):
                out[block * tile + i] = x[block * tile + i] + y[block * tile + i]

    return total
