"""A hand schedule whose multiplying threads also start its loads keeps its descriptors in uniform registers."""

import os

import pytest
import torch

import tilecore
import tilecore.language as T
from tilecore_conformance.harness import assert_exact, guarded, poisoned, whole
from tilecore_cuda_common.nvrtc import disassembler

DEVICE = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) else "cpu"


def scores(depth, *disabled):
    @T.prim_func
    def kernel(q: T.Tensor((64, depth), "float16"), k: T.Tensor((256, depth), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            qs, ks = (T.alloc_shared((64, depth), "float16") for _ in range(2))
            acc, loaded = T.alloc_fragment((64, 64), "float32"), T.alloc_barrier([128] * 2)
            T.clear(acc)
            for step in T.serial(4):
                T.tma_copy(q, qs, barrier=loaded[0])
                T.barrier_arrive(loaded[0])
                T.tma_copy(k[step * 64 : step * 64 + 64, :], ks, barrier=loaded[1])
                T.barrier_arrive(loaded[1])
                for each in T.unroll(2):
                    T.barrier_wait(loaded[each], step % 2)
                T.gemm(qs, ks, acc, transpose_B=True)
                T.sync_threads()
            T.copy(acc, out)

    return tilecore.compile(kernel, target="sm_90", pass_configs={"tilecore.disable": list(disabled)})


@pytest.mark.parametrize("depth", [128, 576])
def test_only_many_descriptors_are_opaque(depth):
    q, k = whole((64, depth), "float16"), whole((256, depth), "float16", seed=1)
    kernel, out = scores(depth), poisoned((64, 64), "float32", DEVICE)
    kernel(guarded(q, DEVICE), guarded(k, DEVICE), out)
    assert_exact(out, q.double() @ k.double().view(4, 64, depth).sum(0).T)
    assert ("opaque_matrix_descriptor" in kernel.get_kernel_source()) == (depth == 576)


@pytest.mark.skipif(not disassembler() and not os.environ.get("CI"), reason="needs a disassembler")
def test_the_assembler_sees_no_divergence():
    assert "BRA.DIV" not in scores(576).get_sass()
    assert "BRA.DIV" in scores(576, "uniform_branches").get_sass()
