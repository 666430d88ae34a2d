"""Kernels and jit functions under `torch.compile(fullgraph=True)`. They run as native code, on the target "cpu"."""

import dataclasses
import enum
from functools import partial

import numpy as np
import pytest
import torch
import torch._inductor.config
from small_programs import add_to, scale
from torch._dynamo.testing import CompileCounterWithBackend

import tilecore
import tilecore.language as T
from tilecore.autotuner import _search
from tilecore.errors import ArgumentError
from tilecore_conformance.harness import assert_exact, poisoned


@pytest.fixture(autouse=True)
def fresh(private_cache, monkeypatch):
    monkeypatch.setenv("TILECORE_TARGET", "cpu")
    torch.compiler.reset()
    # Inductor would spend half a minute on probing the processor, and on C++ for torch's own operators.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "fallback_by_default": True}):
        yield


def compiled(function, backend="aot_eager", **options):
    """The compiled function has `graphs`, which grows by one each time that torch compiles it."""
    counter = CompileCounterWithBackend(backend)
    result = torch.compile(function, fullgraph=True, backend=counter, **options)
    result.graphs = counter.graphs
    return result


@tilecore.jit
def affine(x, bias, gain: T.float32, power=1):
    n = T.dynamic("n")
    x: T.Tensor((n,), "float32")
    if bias is not None:
        bias: T.Tensor((n,), "float32")
    out = T.empty((n,), "float32")
    with T.Kernel(T.ceildiv(n, 32), threads=32) as block:
        for i in T.Parallel(32):
            at = block * 32 + i
            out[at] = (x[at] * x[at] if power == 2 else x[at]) * gain + (0 if bias is None else bias[at])
    return out


@tilecore.jit
def pair_sums(x, threads=32):
    """Its outputs' shapes are arithmetic on a compile-time size."""
    n = T.const("n")
    x: T.Tensor((n,), "float32")
    twice, sums = T.empty((2 * n,), "float32"), T.empty((T.ceildiv(n, 2),), "float32")
    with T.Kernel(1, threads=threads):
        for i in T.Parallel(2 * n):
            twice[i] = x[i // 2]
        for i in T.Parallel(T.ceildiv(n, 2)):
            sums[i] = x[2 * i] + x[2 * i + 1]
    return sums, twice


def check_pair_sums(results, x):
    assert_exact(results[0], torch.nn.functional.pad(x, (0, len(x) % 2)).view(-1, 2).sum(1))
    assert_exact(results[1], x.repeat_interleave(2))


@tilecore.jit(out_idx=1)
def scaler(size, factor=2.0, tile=64):
    return scale(size, factor, tile)


@tilecore.jit
def copy_then_add(x, out):
    """If the two are one tensor, the second launch reads what the first wrote."""
    n = T.dynamic("n")
    x: T.Tensor((n,), "float32")
    out: T.Tensor((n,), "float32")
    with T.Kernel(n, threads=1) as i:
        out[i] = x[i] + 1
    with T.Kernel(n, threads=1) as i:
        out[i] += x[i]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return affine(x, None, 1.0, power=2)

    @staticmethod
    def backward(ctx, upstream):
        gradient = torch.empty_like(upstream)
        copy_then_add(ctx.saved_tensors[0], gradient)  # 2 x + 1
        return (gradient - 1) * upstream


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_an_autograd_function_with_dynamic_shapes(backend):
    function = compiled(lambda x: Square.apply(x + 1) * 3, backend, dynamic=True)
    for size in 5, 70:
        x = torch.arange(float(size), requires_grad=True)
        assert_exact(out := function(x), (x + 1) ** 2 * 3)
        out.sum().backward()
        assert_exact(x.grad, (x + 1) * 6)
    assert len(function.graphs) == 1


def test_one_graph_serves_every_compile_time_size():
    function = compiled(lambda x: (pair_sums(x), scaler(len(x), factor=3.0)(x)), dynamic=True)
    for size in range(3, 13):  # more than the 8 graphs that torch allows a function
        pairs, scaled = function(x := torch.randn(size))
        check_pair_sums(pairs, x)
        assert_exact(scaled, x * 3)
    assert len(function.graphs) == 1


def test_a_branch_on_a_size_gets_a_graph_for_each_side():
    @tilecore.jit
    def head(x):
        n = T.const("n")
        x: T.Tensor((n,), "float32")
        count = 4 if n > 8 else 2
        out = T.empty((count,), "float32")
        with T.Kernel(1, threads=32):
            T.copy(x[:count], out)
        return out

    function = compiled(lambda x: head(x) + 1, dynamic=True)
    for size, count in (5, 2), (9, 4), (6, 2), (20, 4):
        assert_exact(function(x := torch.randn(size)), x[:count] + 1)
    assert len(function.graphs) == 2


def test_an_output_that_is_made_after_a_launch_gets_a_graph_for_each_size():
    @tilecore.jit
    def late(x):
        n = T.const("n")
        x: T.Tensor((n,), "float32")
        with T.Kernel(n, threads=1) as i:
            x[i] += 1
        out = T.empty((n,), "float32")
        with T.Kernel(n, threads=1) as i:
            out[i] = x[i] * 2
        return out

    function = compiled(lambda x: late(x), dynamic=True)
    for size in 3, 4:
        assert_exact(function(x := torch.ones(size)), torch.full((size,), 4.0))
        assert_exact(x, torch.full((size,), 2.0))
    assert len(function.graphs) == 2


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_in_place(backend):
    add = tilecore.compile(add_to)

    def work(x, y, out):
        before = x.clone()
        add(x[:64], 2.0)
        copy_then_add(y, y.view(-1))
        copy_then_add(x, out)
        return before

    x, y, out = torch.zeros(100), torch.ones(9), poisoned(100, "float32", "cpu")
    assert_exact(compiled(work, backend)(x, y, out), torch.zeros(100))
    assert_exact(x, (torch.arange(100) < 64) * 2.0)
    assert_exact(y, torch.full((9,), 4.0))
    assert_exact(out, 2 * x + 1)


def test_scalars_absent_tensors_and_no_gradient():
    function = compiled(lambda x, gain: affine(x, x, gain) + affine(x, bias=None, gain=len(x)), dynamic=True)
    for size, gain in (3, 2.0), (4, 0.5):
        out = function(x := torch.arange(float(size), requires_grad=True), gain)
        assert_exact(out, x * (gain + 1 + size))
        assert not out.requires_grad


def test_layers_with_equal_kernels_share_a_graph():
    class Layer(torch.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.kernel = tilecore.compile(scale(None, factor), out_idx=1)

        def forward(self, x):
            return self.kernel(x)

    function, x = compiled(lambda layer, x: layer(x)), torch.randn(10)
    for factor in 2.0, 2.0, 3.0:
        assert_exact(function(Layer(factor), x), x * factor)
    assert len(function.graphs) == 2


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


@dataclasses.dataclass(frozen=True)
class Settings:
    factor: float = 1.0
    sign: Sign = Sign.PLUS


class Gain:
    factor = 1.0

    def __init__(self, factor):
        self.factor = factor


@tilecore.jit
def convert(x, settings, gain, dtype, function):
    x: T.Tensor((8,), "float32")
    out = T.empty((8,), dtype)
    with T.Kernel(8, threads=1) as i:
        out[i] = function(x[i]) * settings.factor * settings.sign.value * gain.factor
    return out


def test_compile_time_arguments_of_any_kind():
    x, first, second = torch.arange(-4.0, 4), Gain(3.0), Gain(5.0)
    function = compiled(lambda x, gain: convert(x, Settings(2.0, Sign.MINUS), gain, T.dtype(torch.float64), T.abs))
    for gain in first, second:
        assert_exact(function(x, gain), x.abs().double() * -2 * gain.factor)
    function = compiled(lambda x: convert(x, Settings(), first, T.float16, lambda value: value + 1))
    assert_exact(function(x), (x + 1).half() * 3)
    with pytest.raises(Exception, match="Gain must be made outside"):
        compiled(lambda x: convert(x, Settings(), Gain(7.0), "float32", T.abs))(x)


def test_a_method_and_a_kernel_in_a_macro():
    @T.macro
    def launch(x, amount):
        with T.Kernel(8, threads=1) as i:
            x[i] += amount

    class Shift(torch.nn.Module):
        amount = 2.0

        @tilecore.jit
        def shift(self, x: T.Tensor((8,), "float32")):
            launch(x, self.amount)

        def forward(self, x):
            self.shift(x)
            self.shift.compile(x)(x)
            return self.held(x, None, 2.0)

    module, x = Shift(), torch.zeros(8)
    module.held = affine
    function = compiled(lambda x: module(x))
    function(x)
    module.amount = 5.0
    assert_exact(function(x), torch.full((8,), 28.0))


def test_tuning_runs_on_the_real_tensors(monkeypatch):
    seen = []
    monkeypatch.setattr(_search, "do_bench", lambda call, *args, **kwargs: call() or 1.0)
    check = {"ref_prog": lambda x: seen.append(x) or [None, None]}
    tuned = tilecore.autotune(configs=[{"threads": -1}, {"threads": 32}], **check)(pair_sums)
    factory = tilecore.autotune(configs=[{"tile": 32}, {"tile": 64}])(scaler)
    pairs, scaled = compiled(lambda x: (tuned(x), factory(len(x))(x)))(x := torch.randn(7))
    check_pair_sums(pairs, x)
    assert_exact(scaled, x * 2)
    assert_exact(seen[0], x)


def test_a_kernel_that_leaves_the_graph_still_works():
    x = torch.randn(9)
    kernel, out = compiled(lambda x: (kernel := scaler(9), kernel(x)))(x)
    assert_exact(out, x * 2)
    assert_exact(kernel(x), x * 2)
    assert kernel.out_idx == [1]


def test_a_specialisation_that_the_graph_cannot_serve_is_refused_before_it_runs():
    @tilecore.jit
    def sometimes_writes(x, out):
        n = T.const("n")
        x: T.Tensor((n,), "float32")
        out: T.Tensor((n,), "float32")
        with T.Kernel(n, threads=1) as i:
            out[i] = x[i]
            if n > 4:
                x[i] = 0

    function = compiled(lambda x, out: sometimes_writes(x, out), dynamic=True)
    function(torch.ones(3), torch.ones(3))
    with pytest.raises(ArgumentError, match="this specialisation writes x"):
        function(x := torch.ones(5), torch.ones(5))
    assert_exact(x, torch.ones(5))


def test_wrong_arguments_are_named():
    kernel = tilecore.compile(scale(), out_idx=1)
    with pytest.raises(ArgumentError, match=r"x must have the shape \(200,\)"):
        compiled(lambda x: kernel(x))(torch.ones(3))
    with pytest.raises(Exception, match=r"expected 1 arguments \(x\), got 2"):
        compiled(lambda x: kernel(x, x))(torch.ones(200))


def test_compiling_inside_breaks_the_graph():
    def work(x):
        return tilecore.compile(scale(9), out_idx=1)(x + 1) + 1

    x = torch.randn(9)
    assert_exact(torch.compile(work, backend="aot_eager")(x), (x + 1) * 2 + 1)


def test_a_function_that_is_given_to_a_class_later_is_a_method_too():
    class Layer:
        factor = 3

    def scale(self, x):
        x: T.Tensor((8,), "float32")
        out = T.empty((8,), "float32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                out[i] = x[i] * self.factor
        return out

    Layer.scale = tilecore.jit(scale, target="cpu")
    assert Layer().scale(torch.arange(8.0)).tolist() == [3 * n for n in range(8)]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_call_that_writes_only_through_addresses_is_kept(backend):
    @T.prim_func
    def double(table: T.Tensor(1, "int64")):
        with T.Kernel(4, threads=1) as i:
            weights = T.make_tensor(table[0], 4, "float32")
            weights[i] *= 2

    kernel, weights = tilecore.compile(double), torch.ones(4)
    operator = kernel.as_custom_op(f"addresses_{backend}::double")
    step = compiled(lambda table, x: (kernel(table), operator(table), x + 1)[2], backend)
    step(torch.tensor([weights.data_ptr()]), torch.ones(2))
    assert_exact(weights, [4] * 4)


def test_a_write_that_only_ragged_rows_make_is_declared():
    m, n = T.dynamic("m"), T.dynamic("n")

    @T.prim_func
    def ends(x: T.Tensor((m, n), "float32"), first: T.Tensor(m, "float32"), last: T.Tensor(m, "float32")):
        with T.Kernel(m, threads=1) as row:
            first[row] = x[row, 0]
            if n % 4 != 0:
                last[row] = x[row, n - 1]

    kernel = tilecore.compile(ends, out_idx=1)
    for function in kernel, kernel.as_custom_op("ragged::ends"):
        total = compiled(lambda x, f: f(x, last := torch.zeros(2)) + last)
        assert_exact(total(torch.arange(10.0).view(2, 5), function), [4, 14])


def test_a_numpy_scalar_breaks_the_graph():
    function = torch.compile(lambda x, gain: affine(x, None, gain), backend="aot_eager")
    for size in 4, 16:
        assert_exact(function(torch.ones(3), 1 / np.sqrt(size)), [size**-0.5] * 3)


def test_what_a_dataclass_works_out_for_itself_is_kept():
    @dataclasses.dataclass(frozen=True)
    class Head:
        size: int
        factor = 1.0

        def __post_init__(self):
            object.__setattr__(self, "factor", self.size**-0.5)

    head = Head(16)
    assert_exact(compiled(lambda x: convert(x, Settings(), head, "float32", T.abs))(torch.ones(8)), [0.25] * 8)


def test_a_tuned_output_shape_is_known_after_one_call(monkeypatch):
    times = iter([2.0, 1.0])
    monkeypatch.setattr(_search, "do_bench", lambda *args, **kwargs: next(times))

    @tilecore.autotune(configs=[{"parts": 4}, {"parts": 2}])
    @tilecore.jit
    def firsts(x, parts):
        x: T.Tensor(4, "float32")
        out = T.empty(parts, "float32")
        with T.Kernel(parts, threads=1) as i:
            out[i] = x[i]
        return out

    assert_exact(firsts(x := torch.arange(4.0)), [0, 1])
    assert_exact(compiled(lambda x: firsts(x) + 1)(x), [1, 2])


@tilecore.jit
def mapped(x, function):
    x: T.Tensor(4, "float32")
    out = T.empty(4, "float32")
    with T.Kernel(4, threads=1) as i:
        out[i] = function(x[i])
    return out


def test_functions_of_one_code_are_told_apart():
    def times(factor):
        return lambda value: value * factor

    x, call = torch.ones(4), compiled(lambda x, function: mapped(x, function))
    for function, expected in (T.log, 0), (T.sqrt, 1), (times(2), 2), (times(3), 3), (partial(T.max, 4), 4):
        assert_exact(call(x, function), [expected] * 4)
    assert_exact(compiled(lambda x: mapped(x, times(5)))(x), [5] * 4)


def test_a_value_that_the_compiled_code_changes_is_not_read_stale():
    class Layer(torch.nn.Module):
        factor = calls = 1

        @tilecore.jit
        def kernel(self, x):
            x: T.Tensor(4, "float32")
            with T.Kernel(4, threads=1) as i:
                x[i] *= self.factor

        def forward(self, x, factor):
            self.calls = 2
            if factor:
                self.factor = factor
            self.kernel(x)
            return x

    assert_exact(compiled(Layer())(torch.ones(4), None), [1] * 4)  # the kernel does not read `calls`
    layer = torch.compile(Layer(), backend="aot_eager")
    for factor in 2, 3:
        assert_exact(layer(torch.ones(4), factor), [factor] * 4)


def test_a_flag_may_be_computed_from_a_symbolic_size():
    @tilecore.jit
    def flagged(x, flag: T.bool):
        x: T.Tensor(T.dynamic("n"), "float32")
        with T.Kernel(1, threads=1):
            x[0] = T.if_then_else(flag, 1, 2)

    call = compiled(lambda x: flagged(x, x.shape[0] > 3), "inductor", dynamic=True)
    for size, expected in (3, 2), (4, 1):
        call(x := torch.zeros(size))
        assert_exact(x, [expected] + [0] * (size - 1))
