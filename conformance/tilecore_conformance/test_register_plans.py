"""Kernels that are short of registers, or too small for a persistent grid, get another plan and the same values."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole
from .kernels import attention, check_attention, check_matmul, discarded_sums, matmul


def two_accumulators(steps, threads=128):
    """Each step's product is scaled before it joins the total, so that both are live all round the loop."""

    @T.prim_func
    def scaled(
        x: T.Tensor((128, 32 * steps), "float16"),
        w: T.Tensor((128, 32 * steps), "float16"),
        scale: T.Tensor(steps, "float32"),
        out: T.Tensor((128, 128), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            xs, ws = (T.alloc_shared((128, 32), "float16") for _ in range(2))
            part, total = (T.alloc_fragment((128, 128), "float32") for _ in range(2))
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(x[0, step * 32], xs)
                T.copy(w[0, step * 32], ws)
                T.gemm(xs, ws, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(128, 128):
                    total[i, j] += part[i, j] * scale[step]
            T.copy(total, out)

    return scaled


@pytest.mark.needs("mma.m16n8k8")
def test_fragments_that_do_not_fit_get_more_threads(build, device):
    kernel = build(two_accumulators(4))
    x, w, scale = whole((128, 128), "float16"), whole((128, 128), "float16", seed=1), whole((4,), "float32", seed=2)
    out = poisoned((128, 128), "float32", device)
    kernel(*(guarded(each, device) for each in (x, w, scale)), out)
    assert_exact(out, (x.double() * scale.repeat_interleave(32)) @ w.double().T)
    assert "the kernel has 256 threads" in kernel.explain()


@pytest.mark.needs("mma.m16n8k8")
def test_a_kernel_that_names_its_threads_keeps_their_number(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((128, 16), "float16"), out: T.Tensor((128, 128), "float32"), seen: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=128):
            xs = T.alloc_shared((128, 16), "float16")
            part, total = (T.alloc_fragment((128, 128), "float32") for _ in range(2))
            T.copy(x, xs)
            T.clear(total)
            for _ in T.serial(2):
                T.gemm(xs, xs, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(128, 128):
                    total[i, j] += part[i, j]
            T.copy(total, out)
            T.atomic_max(seen[0], T.get_thread_binding())

    x, out = whole((128, 16), "float16"), poisoned((128, 128), "float32", device)
    build(kernel)(guarded(x, device), out, seen := guarded(torch.zeros(1, dtype=torch.int32), device))
    assert_exact(out, 2 * x.double() @ x.double().T)
    assert_exact(seen, [127])


@pytest.mark.needs("wgmma")
def test_a_grid_of_one_wave_is_not_made_persistent(build, device):
    kernel = build(attention(1, 256, 64, True))
    check_attention(kernel, device, 1, 256, 64, True)
    assert "persistent declined: each tile has an SM to itself" in kernel.explain()


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize("workers", [3, 4])
def test_few_causal_tiles_of_a_dynamic_grid(build, device, workers):
    """Four tiles are two pairs of a long and a short one. With four workers each tile has its own."""
    heads = T.dynamic("heads")
    kernel = build(attention(heads, 512, 64, True, tk=128), pass_configs={"tilecore.persistent_blocks": workers})
    check_attention(kernel, device, 1, 512, 64, True)
    assert "pairing long tiles with short ones" in kernel.explain()


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(("heads", "tiles", "workers"), [(2, 3, 3), (3, 3, 5), (7, 3, 4), (5, 4, 4), (9, 1, 2)])
def test_causal_tiles_are_dealt_in_pairs_and_singly(build, device, heads, tiles, workers):
    length = 64 * tiles - 8
    program = attention(heads, length, 64, True, tq=64, threads=128)
    kernel = build(program, pass_configs={"tilecore.persistent_blocks": workers})
    check_attention(kernel, device, heads, length, 64, True)
    assert "the tile scheduler is persistent" in kernel.explain()


@pytest.mark.needs("wgmma")
def test_causal_tiles_of_a_dynamic_length_with_one_stage_for_their_queries(build, device):
    program = attention(3, T.dynamic("length"), 64, True, tq=64, threads=128)
    kernel = build(program, pass_configs={"tilecore.persistent_blocks": 4, "tilecore.disable": ["deepen"]})
    for length in 50, 128, 190:
        check_attention(kernel, device, 3, length, 64, True)
    assert "pairing long tiles" in kernel.explain() and "fetches the next into the cache" in kernel.explain()


@pytest.mark.parametrize("period", [1, 2])
def test_a_loop_clears_sums_that_it_never_reads(build, device, period):
    """The assembler must not lend out their registers while the product that is thrown away still runs."""
    kernel = discarded_sums(512, 4, "float16", lambda step: step % period == 0)
    x, w = whole((512, 256), "float16"), whole((64, 256), "float16", seed=1)
    out = poisoned((512, 64), "float32", device)
    build(kernel, pass_configs={"tilecore.persistent_blocks": 2})(guarded(x, device), guarded(w, device), out)
    assert_exact(out, x.double()[:, -64 * period :] @ w.double()[:, -64 * period :].T)


@pytest.mark.needs("wgmma")
def test_a_wide_instruction_leaves_no_registers_for_a_second_block(build, device):
    program = matmul(T.dynamic("M"), 512, 96, tile=(64, 256, 32), stages=2, threads=128)
    check_matmul(build(program), device, 70, 512, 96)


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(("rows", "dim", "threads"), [(64, 32, 160), (64, 64, 160), (128, 64, 288)])
def test_small_attention_tiles_leave_room_for_four_warpgroups(build, device, rows, dim, threads):
    program = attention(3, 256, dim, True, tq=rows, threads=2 * rows)
    kernel = build(program, pass_configs={"tilecore.persistent_blocks": 2, "tl.enable_fast_math": True})
    check_attention(kernel, device, 3, 256, dim, True)
    assert f"__launch_bounds__({threads}, {256 // rows})" in kernel.get_kernel_source()


@pytest.mark.needs("wgmma")
def test_a_warpgroup_that_would_be_alone_on_its_sm_gets_a_second(build, device):
    kernel = build(attention(1, 256, 128, False, tq=128, threads=128))
    check_attention(kernel, device, 1, 256, 128, False)
    assert "the kernel has 256 threads" in kernel.explain()


def test_every_thread_takes_part_in_a_reduction_whose_result_all_use(build, device):
    @T.prim_func
    def shifted(x: T.Tensor(12288, "float16"), out: T.Tensor(12288, "uint8")):
        with T.Kernel(1, threads=512):
            row, least = T.alloc_fragment(12288, "float32"), T.alloc_fragment(1, "float32")
            T.copy(x, row)
            T.reduce_min(row, least, dim=0)
            offset = -least[0]
            for j in T.Parallel(12288):
                out[j] = T.cast(row[j] + offset, "uint8")

    x, out, kernel = whole((12288,), "float16", bound=100), poisoned(12288, "uint8", device), build(shifted)
    kernel(guarded(x, device), out)
    assert_exact(out, x - x.min())
    assert "passes through shared memory" not in kernel.explain()
