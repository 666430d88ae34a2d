"""A plain sparse product gets the schedule of a dense one."""

import pytest
import torch

import tilecore
import tilecore.language as T
from tilecore_conformance.harness import assert_exact, guarded, poisoned, whole

DEVICE = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) else "cpu"


def sparse_product(M, N, K):
    @T.prim_func
    def linear(
        kept: T.Tensor((M, K // 2), "float16"),
        places: T.Tensor((M, K // 16), "int16"),
        w: T.Tensor((N, K), "float16"),
        out: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(N, 128), T.ceildiv(M, 128), threads=256) as (col, row):
            xs, es = T.alloc_shared((128, 64), "float16"), T.alloc_shared((128, 8), "int16")
            ws, acc = T.alloc_shared((128, 128), "float16"), T.alloc_fragment((128, 128), "float32")
            T.clear(acc)
            for step in T.Pipelined(K // 128, num_stages=3):
                T.copy(kept[row * 128, step * 64], xs)
                T.copy(places[row * 128, step * 8], es)
                T.copy(w[col * 128, step * 128], ws)
                T.gemm_sp(xs, es, ws, acc, transpose_B=True)
            T.copy(acc, out[row * 128, col * 128])

    return linear


@pytest.mark.parametrize("M", [128, 150])
def test_stream_k_trailing_stores_and_clipped_loads(monkeypatch, M):
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    monkeypatch.setattr("tilecore.lowering.planner.stream_k._LEAST_IDLE_CYCLES", 1)
    N, K, options = 296, 640, {"tilecore.persistent_blocks": 2 if M == 128 else 4}
    kernel = tilecore.compile(sparse_product(M, N, K), target="sm_90", pass_configs=options)
    assert "with stream-K" in kernel.explain() and "trail under" in kernel.explain()
    assert "w_map_edge" in kernel.get_kernel_source()
    x, w = whole((M, K), "float16", 2), whole((N, K), "float16", 2, seed=1)
    x *= torch.rand(M, K // 4, 4, generator=torch.Generator().manual_seed(0)).argsort(-1).view(M, K) < 2
    out = poisoned((M, N), "float32", DEVICE)
    kernel(*(guarded(each, DEVICE) for each in (*tilecore.sparse.compress(x), w)), out)
    assert_exact(out, x.double() @ w.double().T)
