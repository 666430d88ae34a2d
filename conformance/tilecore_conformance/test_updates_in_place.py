"""Accumulators that stay in tensor memory through a loop, which updates them element-wise between its products."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole
from .kernels import attention, check_attention

pytestmark = pytest.mark.needs("tcgen05")
STAYS, DEFERS = "acc stays in tensor memory", "last product is issued after the next one's first"


@pytest.mark.parametrize(
    ("dim", "causal", "options"),
    [pytest.param(128, True, {}, marks=pytest.mark.smoke), (64, False, {"tk": 128, "threads": 128})],
)
def test_attention_keeps_its_sums_in_tensor_memory(build, device, dim, causal, options):
    kernel = build(attention(1, 300, dim, causal, **options))
    check_attention(kernel, device, 1, 300, dim, causal)
    assert all(text in kernel.explain() for text in (STAYS, DEFERS, " 0 bytes spilled"))


def recurrence(m, n, how, threads):
    @T.prim_func
    def kernel(
        x: T.Tensor((m, 96), "float16"),
        w: T.Tensor((n, 96), "float16"),
        c: T.Tensor((m, n)),
        out: T.Tensor((m, n)),
        steps: T.int32,
    ):
        with T.Kernel(1, threads=threads):
            xs, ws = (T.alloc_shared((rows, 32), "float16") for rows in (m, n))
            acc, other = (T.alloc_fragment((m, n), "float32") for _ in range(2))
            bias, peak = T.alloc_fragment((n,), "float32"), T.alloc_fragment((m,), "float32")
            T.copy(c, acc)
            T.copy(c[0, :], bias)
            T.clear(other)
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(x[0, step * 32], xs)
                T.copy(w[0, step * 32], ws)
                T.gemm(xs, ws, acc, transpose_B=True)
                if how == "peak":
                    T.reduce_max(acc, peak, dim=1)
                if how != "sometimes" or step == 1:
                    for i, j in T.Parallel(m, n):
                        if how == "total":
                            other[i, j] += acc[i, j]
                        elif how == "sometimes":
                            if j > i:
                                acc[i, j] = 2 * acc[i, j] + c[i, j]
                        else:
                            acc[i, j] -= peak[i] if how == "peak" else bias[j]
            T.copy(other if how == "total" else acc, out)

    return kernel


@pytest.mark.parametrize(
    ("m", "n", "how", "threads"),
    [(256, 48, "sometimes", 128), (128, 128, "total", 256), (128, 64, "bias", 128), (128, 32, "peak", 128)],
)
def test_sums_are_updated_between_products(build, device, m, n, how, threads):
    kernel = build(recurrence(m, n, how, threads))
    x, w, c = whole((m, 96), "float16"), whole((n, 96), "float16", seed=1), whole((m, n), "float32", seed=2)
    for steps in 0, 3:
        acc, total, out = c.double(), torch.zeros(m, n).double(), poisoned((m, n), "float32", device)
        for step in range(steps):
            acc = acc + x.double().split(32, 1)[step] @ w.double().split(32, 1)[step].T
            total += acc
            upper = (acc + c).triu(1) * (step == 1)
            acc += {"sometimes": upper, "total": 0, "bias": -c[0], "peak": -acc.amax(1, keepdim=True)}[how]
        kernel(*(guarded(each, device) for each in (x, w, c)), out, steps)
        assert_exact(out, total if how == "total" else acc)
    assert (STAYS if how != "peak" else "updates_in_place declined acc") in kernel.explain()
    assert " 0 bytes spilled" in kernel.explain()
