"""Functions at special values, with fast math and without. One table holds for a GPU and for its emulator."""

import itertools
import math
import operator

import pytest
import torch

import tilecore.language as T

from .harness import assert_close, assert_exact, guarded, poisoned

TINY = 2.0**-126  # the least normal float32
SIZES = [0.0, 1e-40, 1.5 * TINY, 1e-20, 0.5, 1.0, 2.0, 2.5, 3.0, 95.0, 130.0, 1e20, 3e38, math.inf]
VALUES = torch.tensor([*SIZES, *(-size for size in SIZES), math.nan], dtype=torch.float32)
FAST = {"tl.enable_fast_math": True}


def flush(x):
    return torch.where(x.abs() < TINY, x * 0, x)


def least(a, b):
    return torch.where(b.isnan() | (a < b) | (a == b) & a.signbit(), a, b)


def alike(*names):
    return {name: (getattr(T, name), getattr(torch, name)) for name in names}


def power(exponent):
    return (lambda x: x**exponent), (lambda x: x ** torch.full_like(x, exponent))


UNARY = {
    **alike("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "asin"),
    **alike("acos", "atan", "sinh", "cosh", "tanh", "erf", "abs", "floor", "ceil", "trunc", "round"),
    **alike("isnan", "isinf", "isfinite"),
    **{f"x ** {exponent}": power(exponent) for exponent in (0, 2, 3, 4, 7, -1, -2, -3, 101, 0.5, -1.5)},
    "exp10": (T.exp10, lambda x: 10**x),
    "sigmoid": (T.sigmoid, lambda x: 1 / (1 + (-x).exp().float().double())),
    "neg": (operator.neg, operator.neg),
    "bool": (T.bool, lambda x: x != 0),
    "widen": (lambda x: T.float64(x) * 2.0**30, lambda x: x * 2.0**30),
    "narrow": (lambda x: T.float64(x) * 2.0**-70, lambda x: x * 2.0**-70),
    "bfloat16": (T.bfloat16, lambda x: x.bfloat16()),
    "copy": (lambda x: x, lambda x: x),
}
BINARY = {
    **{name: (getattr(operator, name),) * 2 for name in ("add", "sub", "mul", "truediv", "lt", "le", "eq", "ne")},
    **alike("pow", "atan2", "fmod", "copysign"),
    "min": (T.min, least),
    "max": (T.max, lambda a, b: -least(-a, -b)),
    "fma": (lambda a, b: T.fma(a, b, a), lambda a, b: a * b + a),
}
KEEP_SUBNORMALS = ("copy", "bfloat16", "copysign", "tanh")  # even with fast math


def expectation(name, reference, operands, fast):
    """The values, the absolute error allowed in each, and which of them are defined at all."""
    flushes = fast and name not in KEEP_SUBNORMALS
    operands = [flush(each) if flushes else each for each in operands]
    expected = reference(*(each.double() for each in operands)).float()
    a, b = operands[0], operands[-1]
    slack = torch.where(expected.abs() < TINY, 4e-45, 0) * (expected != 0)
    defined = ~b.isnan() if name == "copysign" else torch.ones_like(a, dtype=torch.bool)
    if fast and name == "truediv":  # a product with the reciprocal, which is flushed
        expected = torch.where(b.abs() > 1 / TINY, a * (0 * b.sign()), expected)
    if fast and name in ("sin", "cos", "tan"):  # their error is absolute, and grows with the angle
        slack, defined = 1e-4 * (a != 0), (a.abs() < 200) | ~a.isfinite()
    return flush(expected) if flushes else expected, slack, defined


def is_wrong(name, found, expected, slack, defined, fast, is_cuda, operands):
    error = (found.double() - expected.double()).abs()
    tolerance = (1e-3 if name in ("tanh", "tan") else 1e-4) if fast else 1e-5
    is_close = (found == expected) | expected.isfinite() & (error <= tolerance * expected.double().abs() + slack)
    has_sign = (found.signbit() == expected.signbit()) | (expected.abs() <= slack) & (slack > 0)
    if name in ("min", "max") and not is_cuda:  # C leaves the order of the two zeros open
        has_sign |= (operands[0] == 0) & (operands[1] == 0)
    return defined & ~(is_close & has_sign | found.isnan() & expected.isnan())


def mismatches(name, found, reference, operands, fast, is_cuda):
    expected, *leeway = expectation(name, reference, operands, fast)
    wrong = is_wrong(name, found, expected, *leeway, fast, is_cuda, operands)
    if fast and not is_cuda:  # another back end may give the exact value where CUDA's is flushed
        wrong &= is_wrong(name, found, *expectation(name, reference, operands, False), fast, is_cuda, operands)
    for at in wrong.nonzero().flatten().tolist():
        arguments = ", ".join(f"{each[at]:g}" for each in operands)
        yield f"{name}({arguments}) is {found[at]:.9g}, not {expected[at]:.9g}"


@pytest.mark.parametrize("fast", [False, True], ids=["exact", "fast"])
@pytest.mark.parametrize(("table", "arity"), [(UNARY, 1), (BINARY, 2)], ids=["unary", "binary"])
def test_table(build, device, target, table, arity, fast):
    is_cuda = target.backend == "cuda"
    operands = torch.tensor(list(itertools.product(VALUES.tolist(), repeat=arity))).T
    count, functions = operands.shape[1], [ours for ours, _ in table.values()]

    @T.prim_func
    def kernel(x: T.Tensor((arity, count), "float32"), out: T.Tensor((len(table), count), "float32")):
        with T.Kernel(count, threads=1) as i:
            for row, function in enumerate(functions):
                out[row, i] = T.cast(function(*[x[n, i] for n in list(range(arity))]), "float32")

    out = guarded(torch.full((len(table), count), -7777.0), device)  # poison would pass for an expected NaN
    build(kernel, pass_configs=FAST if fast else {})(guarded(operands, device), out)
    rows = zip(table.items(), out.cpu(), strict=True)
    wrong = [line for (name, (_, f)), found in rows for line in mismatches(name, found, f, operands, fast, is_cuda)]
    if wrong:
        pytest.fail("\n".join([f"{len(wrong)} mismatches on {device}:", *wrong]), pytrace=False)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_fast_powers_of_negative_bases(build, device, dtype):
    @T.prim_func
    def kernel(x: T.Tensor((6,), dtype), three: T.int32, out: T.Tensor((5, 6), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(6):
                out[0, i] = x[i] ** 3
                out[1, i] = T.pow(x[i], 4.0)
                out[2, i] = T.round(x[i] ** three)
                out[3, i] = T.round((-2.0) ** x[i] * 8)
                out[4, i] = T.round(x[i] ** -3 * 8)

    x = torch.tensor([-3, -2, -1, 1, 2, 3], dtype=torch.float64)
    out = poisoned((5, 6), "float32", device)
    build(kernel, pass_configs=FAST)(guarded(x.to(T.dtype(dtype).as_torch()), device), 3, out)
    assert_exact(out, torch.stack([x**3, x**4, x**3, (-2) ** x * 8, (x**-3 * 8).round()]))


@pytest.mark.parametrize("options", [{}, FAST], ids=["exact", "fast"])
def test_subnormals_in_float64_and_in_atomic_sums(build, device, target, options):
    """Fast math leaves float64 alone. On CUDA, an atomic sum flushes in a tensor, and never in a tile."""

    @T.prim_func
    def kernel(x: T.Tensor((1,), "float32"), sums: T.Tensor((2,), "float32"), wide: T.Tensor((1,), "float64")):
        with T.Kernel(1, threads=1):
            tile = T.alloc_shared((1,), "float32")
            tile[0] = x[0]
            T.atomic_add(tile[0], x[0])
            sums[0] = tile[0]
            T.atomic_add(sums[1], x[0])
            wide[0] = wide[0] + wide[0]

    x, sums = guarded(torch.tensor([2.0**-140]), device), guarded(torch.zeros(2), device)
    wide = guarded(torch.tensor([2.0**-1050], dtype=torch.float64), device)
    build(kernel, pass_configs=options)(x, sums, wide)
    assert_exact(sums, [2.0**-139, 0 if target.backend == "cuda" else 2.0**-140])
    assert_exact(wide, [2.0**-1049])


def test_a_masked_exponential_that_overflows_leaves_no_trace(build, device):
    @T.prim_func
    def decay(gate: T.Tensor(32, "float32"), out: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=64):
            gates, found = T.alloc_shared(32, "float32"), T.alloc_fragment((32, 32), "float32")
            T.copy(gate, gates)
            for i, j in T.Parallel(32, 32):
                found[i, j] = T.exp2(gates[i] - gates[j]) if j <= i else 0
            T.copy(found, out)

    gate, out, kernel = -40 * torch.arange(32.0), poisoned((32, 32), "float32", device), build(decay)
    kernel(guarded(gate, device), out)
    assert_close(out, torch.exp2(gate[:, None] - gate).tril(), rtol=1e-6, atol=1e-37)
    assert kernel.target.warp_size == 1 or "unmasked" in kernel.get_kernel_source()


def test_a_mask_may_keep_a_loop_from_reading_what_it_writes(build, device):
    @T.prim_func
    def fold(x: T.Tensor(128, "float32"), out: T.Tensor(192, "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared(192, "float32")
            T.copy(x, tile[64:192])
            for i in T.Parallel(128):
                tile[i] = T.exp2(tile[191 - i]) if i < 64 else 0
            T.copy(tile, out)

    x, out = torch.arange(128.0) % 9, poisoned(192, "float32", device)
    build(fold)(guarded(x, device), out)
    assert_close(out, torch.cat([x[64:].flip(0).exp2(), torch.zeros(64), x[64:]]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("spelling", ["elif", "selects"])
def test_a_nest_of_choices(build, device, spelling, dtype):
    @T.prim_func
    def kernel(x: T.Tensor(256, dtype), limit: T.float32, out: T.Tensor(256, dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(256):
                value = T.float32(x[i])
                if spelling == "selects":
                    out[i] = 7.0 if T.isnan(value) else value - limit if value > limit else T.floor(value) / 4
                elif T.isnan(value):
                    out[i] = 7.0
                elif value > limit:
                    out[i] = value - limit
                else:
                    out[i] = T.floor(value) / 4

    x, out = VALUES.repeat(9)[:256].to(getattr(torch, dtype)), poisoned(256, dtype, device)
    build(kernel)(guarded(x, device), 2.0, out)
    wide = x.float()
    assert_exact(out, torch.where(x.isnan(), 7.0, torch.where(wide > 2, wide - 2, wide.floor() / 4)).to(x.dtype))


@pytest.mark.parametrize(
    ("dtype", "divisors"),
    [("float16", [6e-8, -1e-5, 0.1, 1999, 2046, 65504]), ("bfloat16", [1e-40, -3e-20, 0.1, 254, 1.9e19, 3.3e38])],
)
def test_16_bit_quotients_are_rounded_once(build, device, dtype, divisors):
    @T.prim_func
    def kernel(x: T.Tensor(65536, dtype), y: T.Tensor(12, dtype), out: T.Tensor((12, 65536), dtype)):
        with T.Kernel(12, threads=32) as row:
            for i in T.Parallel(65536):
                out[row, i] = x[i] / y[row]

    x = torch.arange(65536, dtype=torch.int32).to(torch.int16).view(getattr(torch, dtype))
    y = torch.tensor([0.0, -0.0, math.inf, math.nan, 6, -10, *divisors], dtype=x.dtype)
    out = poisoned((12, 65536), dtype, device)
    build(kernel)(guarded(x, device), guarded(y, device), out)
    expected = (x.float() / y.float()[:, None]).to(x.dtype)
    assert_exact(out, expected)
    assert (out.cpu().signbit() == expected.signbit())[~expected.isnan()].all()
