"""Times tile programs beside the vendor's libraries and Triton, in one run on one GPU.

usage: python benchmarks/throughput.py [WORD ...]     only the rows whose names hold one of the words

A ratio is the peer's time over that of the best tile shape, so above 1 is ahead of the peer.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import programs
import torch
import torch.nn.functional as F
import triton_kernels
from timing import back_to_back_ms, check, interleaved_ms
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilecore
import tilecore.language as T

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import attention as attention_example
import attention_backward
import gemm as gemm_example
import gemm_int4
import gqa_decoding
import grouped_gemm
import paged_decoding


@dataclass
class Row:
    """Each call returns its result."""

    peer_name: str
    peer: Callable
    ours: Iterable[Callable]
    triton: Iterable[Callable] = ()
    expected: torch.Tensor | None = None  # if it is not what the peer returns


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda").to(dtype)


def compiled(build, tiles, *inputs, target=None, tf32=True):
    options = {"tl.enable_fast_math": True, "tilecore.tf32": tf32}
    kernels = tilecore.par_compile([build(*tile) for tile in tiles], out_idx=-1, target=target, pass_configs=options)
    return [partial(kernel, *inputs) for kernel in kernels]


def gemm(M, N, K, dtype="bfloat16"):
    x, w = (random(rows, K, dtype=getattr(torch, dtype)) for rows in (M, N))
    peer, tk = partial(F.linear, x, w), 128 // x.itemsize
    if x.itemsize == 1:
        one = torch.ones((), device="cuda")
        peer = partial(torch._scaled_mm, x, w.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    tiles = [(128, 256, tk, 3, 256), (128, 128, tk, 4, 128)]
    ours = compiled(partial(programs.gemm, M, N, K, dtype, "bfloat16"), tiles, x, w)
    return Row("cuBLAS", peer, ours, triton_kernels.gemm(x, w))


def dynamic_gemm(M, N=4096, K=4096):
    """One program for any count of rows, written with a tile for many."""
    x, w = random(M, K), random(N, K)
    build = partial(programs.gemm, T.dynamic("rows"), N, K, "bfloat16", "bfloat16")
    return Row("cuBLAS", partial(F.linear, x, w), compiled(build, [(128, 256, 64, 3, 256)], x, w))


def sparse_gemm(M, N, K):
    x, w = random(M, K), random(N, K)
    x *= torch.rand(M, K // 4, 4, device="cuda").argsort(-1).view(M, K) < 2
    tiles = [(256, 192, 128, 2, 256), (128, 192, 128, 3, 256), (128, 256, 128, 2, 256)]
    ours = compiled(partial(programs.sparse_gemm, M, N, K, "bfloat16"), tiles, *tilecore.sparse.compress(x), w)
    peer = partial(torch.mm, torch.sparse.to_sparse_semi_structured(x), w.T)
    peer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # so that the peer's long host time is not counted
        peer()
    graph.operands = peer  # the graph holds only their addresses
    return Row("torch semi-structured", graph.replay, ours, expected=F.linear(x, w))


def older_gemm(target, dtype, *tiles):
    x, w = (random(4096, 4096, dtype=getattr(torch, dtype)) for _ in range(2))
    ours = compiled(partial(programs.gemm, 4096, 4096, 4096, dtype, dtype), tiles, x, w, target=target, tf32=False)
    return Row("cuBLAS", partial(F.linear, x, w), ours)


def cudnn_attention(q, k, v, **options):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, **options)


def attention(B, H, S, D, causal):
    q, k, v = (random(B, H, S, D) for _ in range(3))
    ours = compiled(partial(programs.attention, B, H, S, D, causal), [(128, 128, 2, 256)], q, k, v)
    peer = partial(cudnn_attention, q, k, v, is_causal=causal)
    return Row("cuDNN", peer, ours, triton_kernels.attention(q, k, v, causal))


def streaming(kind, M=16384, N=8192):
    """The peer is a device copy that moves as many bytes."""
    x, gain = random(M, N), random(N)
    inputs, tiles = [x, gain][: 1 + (kind == "rms_norm")], [(1, 128), (1, 256), (1, 512)]
    if kind == "group_absmax":
        expected, tiles = x.view(M, -1, 32).abs().amax(2).float(), [(32, 256, 128), (16, 256, 128)]
    else:
        expected = F.rms_norm(x, (N,), gain, 1e-6) if kind == "rms_norm" else x.softmax(1)
    source = torch.randint(255, ((x.nbytes + expected.nbytes) // 2,), dtype=torch.uint8, device="cuda")
    ours = compiled(partial(getattr(programs, kind), M, N), tiles, *inputs)
    triton = triton_kernels.by_rows(kind, x, gain, torch.empty_like(expected))
    return Row("copy", partial(torch.empty_like(source).copy_, source), ours, triton, expected)


def fused_gemm(M=4096, N=4096, K=4096):
    a, b, bias = (random(*shape, dtype=torch.half) for shape in ((M, K), (K, N), (N,)))
    peer = partial(torch._addmm_activation, bias, a, b)
    return Row("cuBLASLt", peer, [partial(gemm_example.gemm(M, N, K), a, b, bias)])


def backward(*shape):
    q, k, v, d_out = (random(*shape, dtype=torch.half) for _ in range(4))
    out, lse = attention_example.attention(*shape)(q, k, v)
    kernel, leaves = attention_backward.attention_backward(*shape), [x.clone().requires_grad_() for x in (q, k, v)]
    theirs = cudnn_attention(*leaves, is_causal=True)
    ours = [lambda: kernel(q, k, v, out, lse, d_out)[0]]
    return Row("cuDNN", lambda: torch.autograd.grad(theirs, leaves, d_out, retain_graph=True)[0], ours)


def decoding(batch=16, heads=32, kv_heads=8, length=8192, dim=128):
    q = random(batch, heads, dim, dtype=torch.half)
    k, v = (random(batch, kv_heads, length, dim, dtype=torch.half) for _ in range(2))
    kernels = [gqa_decoding.gqa_decoding(batch, heads, kv_heads, length, dim, splits) for splits in (1, 2)]
    ours = [partial(kernel, q, k, v) for kernel in kernels]
    return Row("cuDNN", lambda: cudnn_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0], ours)


def paged(batch=16, heads=32, kv_heads=8, length=8192, dim=128):
    """The peer copies half of the cache, and so moves as many bytes."""
    q, k, v, table, lengths = paged_decoding.problem("cuda", [length] * batch, heads, kv_heads, dim)
    kernels = [paged_decoding.paged_decoding(heads, kv_heads, dim, splits) for splits in (1, 2)]
    ours = [partial(kernel, q, k, v, table, lengths) for kernel in kernels]
    return Row("copy", k.clone, ours, expected=paged_decoding.reference(q, k, v, table, lengths))


def grouped(counts=(300, 1, 0, 2048, 777, 1500, 64, 3502), N=4096, K=4096):
    x, w = random(sum(counts), K), random(len(counts), N, K)
    table, ends = grouped_gemm.tile_table(counts, "cuda"), torch.tensor(counts, device="cuda").cumsum(0).int()
    kernels = [grouped_gemm.grouped_gemm(len(counts), N, K, n, 64, 3, "bfloat16") for n in (128, 256)]
    return Row("_grouped_mm", partial(torch._grouped_mm, x, w.mT, ends), [partial(k, x, w, table) for k in kernels])


def int4_gemm(M, N=14336, K=4096):
    """The peer has the weights in float16 already, and so reads four times the bytes."""
    x, scales = random(M, K, dtype=torch.half), random(K // 128, N, dtype=torch.half)
    w = torch.randint(-8, 8, (N, K), dtype=torch.int8, device="cuda")
    ours = [partial(gemm_int4.gemm_int4(M, N, K, tile_m=min(M, 128)), x, gemm_int4.pack(w), scales)]
    return Row("cuBLAS float16", partial(F.linear, x, w * scales.T.repeat_interleave(128, dim=1)), ours)


ROWS = {
    "gemm bf16 8192^3": partial(gemm, 8192, 8192, 8192),
    "gemm bf16 4096^3": partial(gemm, 4096, 4096, 4096),
    "gemm bf16 8192x8192x1024": partial(gemm, 8192, 8192, 1024),
    "gemm bf16 2048^3": partial(gemm, 2048, 2048, 2048),
    "gemm bf16 3000x5000x4104": partial(gemm, 3000, 5000, 4104),
    "gemm bf16 3072^3": partial(gemm, 3072, 3072, 3072),
    "gemm bf16 5120x5120x4096": partial(gemm, 5120, 5120, 4096),
    "gemm bf16 1536^3": partial(gemm, 1536, 1536, 1536),
    **{f"gemm bf16 {M}x4096x4096, dynamic rows": partial(dynamic_gemm, M) for M in (8, 100, 400)},
    "gemm fp8 8192^3": partial(gemm, 8192, 8192, 8192, "float8_e4m3fn"),
    "gemm 2:4 sparse bf16 8192^3": partial(sparse_gemm, 8192, 8192, 8192),
    "attention d128": partial(attention, 4, 16, 4096, 128, False),
    "attention d128 causal": partial(attention, 4, 16, 4096, 128, True),
    "attention d64": partial(attention, 4, 32, 4096, 64, False),
    **{f"{kind} 16384x8192": partial(streaming, kind) for kind in ("rms_norm", "softmax", "group_absmax")},
    "example: gemm + bias + relu 4096^3": fused_gemm,
    "example: attention backward d128 causal": partial(backward, 4, 16, 4096, 128),
    "example: grouped-query decoding": decoding,
    "example: paged decoding": paged,
    "example: grouped gemm": grouped,
    "example: int4 gemm, 16 rows": partial(int4_gemm, 16),
    "example: int4 gemm, 128 rows": partial(int4_gemm, 128),
    "sm_80 code, fp16 4096^3": partial(older_gemm, "sm_80", "float16", (128, 128, 32, 4, 128)),
    "sm_80 code, fp32 by FMA 4096^3": partial(older_gemm, "sm_80", "float32", (128, 128, 16, 3, 128)),
    "sm_70 code, fp32 by FMA 4096^3": partial(older_gemm, "sm_70", "float32", (64, 128, 16, 3, 128)),
}


def measure(name, row):
    ours, triton = list(row.ours), list(row.triton)
    expected = row.peer() if row.expected is None else row.expected
    for call in ours + triton:
        call().fill_(float("nan"))  # the next result gets the same memory
        check(call(), expected)
    peer_ms, *times = interleaved_ms(row.peer, *ours, *triton)
    best_ms = min(times[: len(ours)])
    peer_train_ms, our_train_ms = back_to_back_ms(row.peer, ours[times.index(best_ms)])
    ratios = f"{peer_ms / best_ms:.2f} | {peer_train_ms / our_train_ms:.2f}"
    their_ratio = f"{peer_ms / min(times[len(ours) :]):.2f}" if triton else ""
    print(f"| {name} | {row.peer_name}, {peer_ms * 1e3:.0f} us | {ratios} | {their_ratio} |", flush=True)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton_kernels.triton.__version__}")
    print("| Row | Peer | tilecore | Back to back | Triton |\n|---|---|---|---|---|")
    for name, row in ROWS.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            measure(name, row())
