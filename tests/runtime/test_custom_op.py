import pytest
import torch
from small_programs import add_to, scale

import tilecore
import tilecore.language as T
from tilecore.errors import ArgumentError
from tilecore_conformance.harness import assert_exact


def test_an_operator_is_traced_with_dynamic_sizes_and_differentiated():
    n = T.dynamic("n")

    @T.prim_func
    def gradient(x: T.Tensor((n,)), upstream: T.Tensor((n,)), out: T.Tensor((n,))):
        with T.Kernel(T.ceildiv(n, 32), threads=32) as block:
            for i in T.Parallel(32):
                out[block * 32 + i] = upstream[block * 32 + i] * 2

    kernel = tilecore.compile(scale(None), out_idx=1)
    double = kernel.as_custom_op("tilecore_tests::double", backward=tilecore.compile(gradient, out_idx=2))
    torch.library.opcheck(double, (torch.randn(40, device=kernel.device, requires_grad=True),))
    traced = torch.compile(lambda x: double(x + 1), fullgraph=True, dynamic=True, backend="aot_eager")
    for size in 5, 70:
        x = torch.randn(size, device=kernel.device, requires_grad=True)
        assert_exact(out := traced(x), (x + 1) * 2)
        out.sum().backward()
        assert_exact(x.grad, torch.full((size,), 2.0))


def test_a_backward_function_gets_inputs_outputs_and_gradients():
    kernel = tilecore.compile(scale(), out_idx=1)
    double = kernel.as_custom_op("tilecore_tests::odd", backward=lambda x, out, upstream: x + out * upstream)
    x, upstream = torch.randn(2, 200, device=kernel.device)
    assert_exact(torch.autograd.grad(double(x.requires_grad_()), x, upstream)[0], x + x * 2 * upstream)


def test_an_operator_declares_what_it_writes():
    kernel = tilecore.compile(add_to)
    add, x = kernel.as_custom_op("tilecore_tests::add_to"), torch.zeros(64, device=kernel.device)
    torch.library.opcheck(add, (x, 2.0))
    torch.compile(lambda x: add(x, 3.0), fullgraph=True, backend="aot_eager")(x)
    assert_exact(x, torch.full((64,), 3.0))
    with pytest.raises(ArgumentError, match="cannot have a backward"):
        kernel.as_custom_op("tilecore_tests::other", backward=print)
