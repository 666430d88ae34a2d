"""Plain products on Blackwell, which get roles, two accumulators in tensor memory, and pairs of CTAs."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole
from .kernels import check_layer, check_matmul, layer, matmul

pytestmark = pytest.mark.needs("tcgen05")
OVERLAPS, PAIRS, ONE = "the epilogue runs under the next tile's", "by two CTAs", "room for one accumulator"


@pytest.mark.parametrize(
    ("sizes", "options", "disabled", "planned"),
    [
        pytest.param(
            (500, 520, 136, (128, 256, 64)), {"end": "early shift"}, [], {OVERLAPS, PAIRS}, marks=pytest.mark.smoke
        ),
        ((600, 200, 64, (128, 64, 32)), {"start": "first", "end": "add", "threads": 128}, [], {OVERLAPS, PAIRS}),
        ((384, 256, 256, (128, 128, 128)), {"dtype": "float8_e4m3fn", "end": "late shift"}, [], {OVERLAPS}),
        ((256, 96, 64, (128, 48, 32)), {"start": "count"}, [], {OVERLAPS}),  # half of 48 columns is too few for a pair
        ((256, 256, 128, (128, 128, 64)), {}, ["two_ctas"], {OVERLAPS}),
        ((256, 256, 128, (128, 128, 64)), {}, ["overlapped_epilogue"], set()),
        ((256, 64, 64, (128, 64, 64)), {}, ["copy_strategies"], set()),
        ((256, 256, 128, (128, 128, 64)), {"start": "load"}, [], set()),
    ],
)
def test_an_epilogue_runs_under_the_next_tile(build, device, sizes, options, disabled, planned):
    kernel = build(
        layer(*sizes, **options), pass_configs={"tilecore.persistent_blocks": 2, "tilecore.disable": disabled}
    )
    check_layer(kernel, device, *sizes, **options)
    assert {text for text in (OVERLAPS, PAIRS) if text in kernel.explain()} == planned
    assert ("cta_group::2" in kernel.get_kernel_source()) == (PAIRS in planned)
    assert " 0 bytes spilled" in kernel.explain()


def test_pairs_take_dynamic_sizes(build, device):
    kernel = build(matmul(*T.dynamic("M N K"), tile=(128, 64, 32)), pass_configs={"tilecore.persistent_blocks": 4})
    for sizes in (300, 264, 72), (1, 8, 8), (130, 64, 0):
        check_matmul(kernel, device, *sizes)
    assert PAIRS in kernel.explain()


def with_guard(how):
    """A tile of x @ w.T, from the column `first` on, where its flag is set. Other tiles are 7, or not written."""

    @T.prim_func
    def linear(
        x: T.Tensor((640, 96), "float16"),
        w: T.Tensor((192, 96), "float16"),
        flags: T.Tensor((5, 3), "int32"),
        out: T.Tensor((640, 192), "float32"),
        first: T.int32,
    ):
        with T.Kernel(3, 5, threads=128) as (col, row):
            xs, ws = (T.alloc_shared((rows, 32), "float16") for rows in (128, 64))
            acc = T.alloc_fragment((128, 64), "float32")
            T.assume(first % 8 == 0)  # TMA needs this, in the role that loads
            T.clear(acc)
            flag = flags[0 if how == "columns" else row, col]
            if how == "return":
                if flag == 0:
                    return
            if how == "return" or flag != 0:
                for step in T.Pipelined(2, num_stages=2):
                    T.copy(x[row * 128, first + step * 32], xs)
                    T.copy(w[col * 64, first + step * 32], ws)
                    T.gemm(xs, ws, acc, transpose_B=True)
            else:
                for i, j in T.Parallel(128, 64):
                    acc[i, j] += 7
            T.copy(acc, out[row * 128, col * 64])
            if how == "written":
                T.atomic_max(flags[row, col], 0)

    return linear


@pytest.mark.parametrize(
    ("how", "planned"),
    [("return", {OVERLAPS}), ("columns", {OVERLAPS, PAIRS}), ("written", {"whether the loop runs depends"})],
)
def test_every_role_skips_the_same_tiles(build, device, how, planned):
    kernel = build(with_guard(how), pass_configs={"tilecore.persistent_blocks": 2})
    x, w, out = (
        whole((640, 96), "float16"),
        whole((192, 96), "float16", seed=1),
        poisoned((640, 192), "float32", device),
    )
    flags = torch.tensor([[1, 0, 1], [0, 0, 1], [1, 1, 0], [0, 0, 0], [0, 1, 1]], dtype=torch.int32)
    is_set = (flags[[0] * 5] if how == "columns" else flags).repeat_interleave(128, 0).repeat_interleave(64, 1) != 0
    skipped = out.cpu().clone() if how == "return" else 7
    kernel(*(guarded(each, device) for each in (x, w, flags)), out, 24)
    assert_exact(out, torch.where(is_set, x[:, 24:88].double() @ w[:, 24:88].double().T, skipped))
    assert {text for text in (OVERLAPS, PAIRS, *planned) if text in kernel.explain()} == planned
    assert " 0 bytes spilled" in kernel.explain()


FORMATS = {  # elements, scales, and the elements to a scale
    "MXFP8": ("float8_e4m3fn", "uint8", 32),
    "MXFP4": ("float4_e2m1fn", "uint8", 32),
    "NVFP4": ("float4_e2m1fn", "float8_e4m3fn", 16),
}


def scaled_matmul(form, M, N, K, tn, tk, threads=256, shift=0):
    """out = x @ w.T. The rows of w's scales are `shift` further on for each tile of x's rows."""
    dtype, scale_dtype, block = FORMATS[form]

    @T.prim_func
    def linear(
        x: T.Tensor((M, K), dtype),
        x_scales: T.Tensor((M, K // block), scale_dtype),
        w: T.Tensor((N, K), dtype),
        w_scales: T.Tensor((N + shift * M // 128, K // block), scale_dtype),
        out: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(N, tn), T.ceildiv(M, 128), threads=threads) as (col, row):
            xs, ws = (T.alloc_shared((rows, tk), dtype) for rows in (128, tn))
            x_factors, w_factors = (T.alloc_shared((rows, tk // block), scale_dtype) for rows in (128, tn))
            acc = T.alloc_fragment((128, tn), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, tk), num_stages=2):
                T.copy(x[row * 128, step * tk], xs)
                T.copy(x_scales[row * 128, step * (tk // block)], x_factors)
                T.copy(w[col * tn, step * tk], ws)
                T.copy(w_scales[col * tn + (shift * row if shift else 0), step * (tk // block)], w_factors)
                T.gemm_scaled(xs, x_factors, ws, w_factors, acc)
            T.copy(acc, out[row * 128, col * tn])

    return linear


def check_scaled_matmul(kernel, device, form, M, N, K, shift=0):
    (dtype, scale_dtype, block), arguments, sides = FORMATS[form], [], []
    for seed, (rows, more) in enumerate([(M, 0), (N, shift * M // 128)]):
        values, powers = whole((rows, K), "int8", 2, seed), whole((rows + more, K // block), "int32", 2, seed + 2)
        codes = 2 * values.abs().byte() + 8 * (values < 0).byte()  # e2m1 has 1 and 2 at the codes 2 and 4
        stored = codes[:, ::2] | codes[:, 1::2] << 4 if "float4" in dtype else values.to(torch.float8_e4m3fn)
        signed = 2.0**powers * (1 - powers % 2 * 2)  # a scale's sign is ignored
        scales = (powers + 127).byte() if scale_dtype == "uint8" else signed.to(torch.float8_e4m3fn)
        arguments += [guarded(stored, device), guarded(scales, device)]
        sides.append((values.double(), 2.0 ** powers.double().repeat_interleave(block, 1)))
    (x, x_scales), (w, w_scales), out = *sides, poisoned((M, N), "float32", device)
    kernel(*arguments, out)
    bands = enumerate((x * x_scales).split(128))
    assert_exact(out, torch.cat([band @ (w * w_scales[shift * n :][:N]).T for n, band in bands]))


@pytest.mark.parametrize(
    ("form", "sizes", "tile", "shift", "planned"),
    [
        pytest.param("MXFP8", (200, 520, 384), (256, 128), 0, {OVERLAPS, PAIRS, ONE}, marks=pytest.mark.smoke),
        ("MXFP4", (600, 90, 384), (96, 256, 128), 0, {OVERLAPS, PAIRS}),
        ("NVFP4", (256, 400, 448), (192, 128), 0, {OVERLAPS, PAIRS}),
        ("NVFP4", (256, 64, 512), (64, 256), 8, {OVERLAPS}),  # the two tiles have the same B, but not its scales
        ("MXFP8", (128, 64, 128), (64, 64), 0, {"a multiple of four"}),
        ("NVFP4", (128, 64, 160), (64, 128), 0, {"cp.async cannot load its scales"}),
    ],
)
def test_block_scales_are_loaded_ahead(build, device, form, sizes, tile, shift, planned):
    kernel = build(scaled_matmul(form, *sizes, *tile, shift=shift), pass_configs={"tilecore.persistent_blocks": 2})
    check_scaled_matmul(kernel, device, form, *sizes, shift)
    assert {text for text in (OVERLAPS, PAIRS, ONE, *planned) if text in kernel.explain()} == planned
    assert ("tcgen05.cp" in kernel.get_kernel_source()) == (OVERLAPS in planned)
    assert " 0 bytes spilled" in kernel.explain()
