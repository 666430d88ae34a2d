"""The policies for loops like attention's change its schedule, and never its result."""

import pytest
import torch

import tilecore.language as T

from .generator.policies import forcing
from .harness import assert_exact, guarded, poisoned, whole
from .kernels import attention, check_attention

FAST = {"tl.enable_fast_math": True}
SIGNS = {
    "running_sums": "to be summed after the loop",
    "late_rescale": "runs under the next iteration's first product",
    "placed_wait": "its wait is held",
    "next_tile": "runs under the epilogue",
}


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize("off", ["", *SIGNS])
def test_attention_is_right_without_each(build, device, off):
    configs = {**FAST, "tilecore.persistent_blocks": 2, "tilecore.disable": ["one_wave", *off.split()]}
    kernel = build(attention(2, 330, 32, True), pass_configs=configs)
    check_attention(kernel, device, 2, 330, 32, True)
    assert [name for name, sign in SIGNS.items() if sign not in kernel.explain()] == off.split()


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(("stages", "rows", "forced"), [(1, 128, []), (2, 128, ["multicast"]), (2, 192, [])])
def test_tiles_follow_one_another_at_any_length(build, device, stages, rows, forced):
    program = attention(2, T.dynamic("length"), 32, False, tq=rows, stages=stages, threads=2 * rows)
    with forcing(forced):
        kernel = build(program, pass_configs={"tilecore.persistent_blocks": 2, "tilecore.disable": ["deepen"]})
        for length in 30, 130, 400:
            check_attention(kernel, device, 2, length, 32, False)


def running_sum(use):
    """total = total * scale + a tile's row sums, step by step. `use` names one more thing that the program does."""

    @T.prim_func
    def run(x: T.Tensor((3, 16, 64), "float32"), out: T.Tensor((2, 16), "float32"), steps: T.int32):
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment((16, 64), "float32")
            scale, mass, total, other = (T.alloc_fragment(16, "float32") for _ in range(4))
            T.fill(total, 5)
            T.fill(other, 3)
            for step in T.serial(steps):
                T.copy(x[step, :, :], tile)
                T.reduce_max(tile, scale, dim=1)
                T.reduce_sum(tile, mass, dim=1)
                for i in T.Parallel(16):
                    total[i] = total[i] * scale[i] + (mass[i] + 1 if use == "offset" else mass[i])
                    if use == "second total":
                        other[i] -= 2 * total[i]
                    elif use == "square":
                        other[i] += mass[i] * mass[i]
                    elif use == "maximum":
                        other[i] = T.max(other[i], total[i])
                    elif use == "last":
                        other[i] = mass[i]
                if use == "store":
                    T.copy(total, out[1, :])
            T.copy(total, out[0, :])
            if use != "store":
                T.copy(other, out[1, :])

    return run


@pytest.mark.parametrize("use", ["", "second total", "offset", "square", "maximum", "last", "store"])
def test_a_running_sum_waits_only_if_it_is_linear(build, device, target, use):
    kernel, x = build(running_sum(use), pass_configs=FAST), whole((3, 16, 64), "float32")
    for steps in (3,) if use == "store" else (0, 3):
        total, other = torch.full((16,), 5.0), torch.full((16,), 3.0)
        for tile in x[:steps]:
            mass = tile.sum(1)
            total = total * tile.amax(1) + mass + (use == "offset")
            others = {"second total": other - 2 * total, "square": other + mass**2, "maximum": other.maximum(total)}
            other = {**others, "last": mass, "store": total}.get(use, other)
        out = poisoned((2, 16), "float32", device)
        kernel(guarded(x, device), out, steps)
        assert_exact(out, torch.stack([total, other]))
    if target.backend == "cuda":
        assert (SIGNS["running_sums"] in kernel.explain()) == (use in ("", "second total"))


@pytest.mark.parametrize(("shape", "threads"), [((64, 32), 128), ((10, 12), 96), ((1024, 2), 256)])
def test_a_running_sum_that_spans_warps(build, device, target, shape, threads):
    rows, columns = shape

    @T.prim_func
    def column_sums(x: T.Tensor((2, 3, *shape), "float32"), out: T.Tensor((2, columns), "float32"), steps: T.int32):
        with T.Kernel(1, threads=threads):
            tile, total = T.alloc_fragment(shape, "float32"), T.alloc_fragment(columns, "float32")
            T.fill(total, 5)
            for part in T.serial(2):
                for step in T.serial(steps):
                    T.copy(x[part, step, :, :], tile)
                    T.reduce_sum(tile, total, dim=0, clear=False)
                T.copy(total, out[part, :])

    kernel, x = build(column_sums, pass_configs=FAST), whole((2, 3, rows, columns), "float32")
    for steps in 0, 3:
        out = poisoned((2, columns), "float32", device)
        kernel(guarded(x, device), out, steps)
        assert_exact(out, 5 + x[:, :steps].sum((1, 2)).cumsum(0))
    assert target.backend != "cuda" or SIGNS["running_sums"] in kernel.explain()


def test_without_fast_math_a_running_sum_rounds_as_written(build):
    assert SIGNS["running_sums"] not in build(running_sum("")).explain()


def test_only_one_factor_of_a_product_of_sums_waits(build, device):
    @T.prim_func
    def run(x: T.Tensor((3, 2, 32, 32), "float32"), out: T.Tensor(32, "float32")):
        with T.Kernel(1, threads=128):
            a, b = (T.alloc_fragment((32, 32), "float32") for _ in range(2))
            of_a, of_b, total = (T.alloc_fragment(32, "float32") for _ in range(3))
            T.clear(total)
            for step in T.serial(3):
                T.copy(x[step, 0, :, :], a)
                T.copy(x[step, 1, :, :], b)
                T.reduce_sum(a, of_a, dim=1)
                T.reduce_sum(b, of_b, dim=1)
                for i in T.Parallel(32):
                    total[i] += of_a[i] * of_b[i]
            T.copy(total, out)

    x, out = whole((3, 2, 32, 32), "float32"), poisoned(32, "float32", device)
    build(run, pass_configs=FAST)(guarded(x, device), out)
    assert_exact(out, x.sum(3).prod(1).sum(0))


def test_a_sum_of_running_sums(build, device):
    @T.prim_func
    def run(x: T.Tensor((3, 2, 4, 64), "float32"), out: T.Tensor(2, "float32")):
        with T.Kernel(1, threads=128):
            tile, rows = T.alloc_fragment((2, 4, 64), "float32"), T.alloc_fragment((2, 4), "float32")
            total = T.alloc_fragment(2, "float32")
            T.clear(rows)
            T.clear(total)
            for step in T.serial(3):
                T.copy(x[step, :, :, :], tile)
                T.reduce_sum(tile, rows, dim=2, clear=False)
                T.reduce_sum(rows, total, dim=1, clear=False)
            T.copy(total, out)

    x, out = whole((3, 2, 4, 64), "float32"), poisoned(2, "float32", device)
    build(run, pass_configs=FAST)(guarded(x, device), out)
    assert_exact(out, x.sum((2, 3)).cumsum(0).sum(0))
