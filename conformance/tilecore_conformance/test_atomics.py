"""Atomic operations count each contribution once."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, guarded, poisoned


def small(*shape, dtype=torch.int32):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize(
    "dtype", [pytest.param("float32", marks=pytest.mark.smoke), "int32", "float16", "bfloat16", "int64", "float64"]
)
def test_elements_of_global_and_shared_memory(build, device, dtype):
    @T.prim_func
    def kernel(x: T.Tensor((3, 50), dtype), out: T.Tensor((4, 7), dtype)):
        with T.Kernel(3, threads=64) as block:
            bins = T.alloc_shared(7, dtype)
            T.clear(bins)
            for i in T.Parallel(50):
                T.atomic_add(out[0, i % 9], x[block, i])  # columns 7 and 8 are dropped
                T.atomic_max(out[1, i % 7], x[block, i] * (i // 7))
                T.atomic_min(out[2, i % 7], x[block, i] * (i // 7), memory_order="acq_rel")
                T.atomic_add(bins[i % 7], x[block, i])
            T.atomic_add(out[3, :], bins)

    x = small(3, 50, dtype=T.dtype(dtype).as_torch())
    out = guarded(torch.ones(4, 7, dtype=x.dtype), device)
    build(kernel)(guarded(x, device), out)
    weighted = x * (torch.arange(50) // 7)
    for column in range(7):
        extremes = max(weighted[:, column::7].max().item(), 1), min(weighted[:, column::7].min().item(), 1)
        assert_exact(out[:, column], [x[:, column::9].sum().item() + 1, *extremes, x[:, column::7].sum().item() + 1])


def test_a_slice_that_is_too_short_for_a_run_is_refused():
    with pytest.raises(ProgramError, match=r"4 consecutive elements of a row, not .* of out"):

        @T.prim_func
        def kernel(x: T.Tensor(4), out: T.Tensor((4, 4))):
            with T.Kernel(1, threads=1):
                T.atomic_addx4(out[0:4, 0], x)


def test_a_tile_that_overlaps_its_source(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(301, "int32")):
        with T.Kernel(1, threads=64):
            T.atomic_add(x[1:301], x[0:300])

    before = small(301)
    build(kernel)(x := guarded(before.clone(), device))
    assert_exact(x, torch.cat([before[:1], before[1:] + before[:-1]]))


def test_tiles(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((3, 4, 8)), out: T.Tensor((5, 6, 10)), n: T.int32):
        with T.Kernel(3, threads=128) as block:
            values = T.alloc_fragment((4, 8), "float32")
            T.copy(x[block, :, :], values)
            T.atomic_add(out[0, 3, 4], values)
            T.atomic_max(out[1, 0:4, 0:8], x[block, 0, 0])
            T.atomic_min(out[2, 0:n, 0:8], values)
            T.atomic_add(out[3], 2)
            for i, j in T.Parallel(4, 2):
                T.atomic_addx4(out[4, i, j * 4], values[i, j * 4])
                T.atomic_addx2(out[4, 5, j * 2], x[block, i, 0])

    x, out, expected = (
        small(3, 4, 8, dtype=torch.float32),
        guarded(torch.zeros(5, 6, 10), device),
        torch.zeros(5, 6, 10),
    )
    build(kernel)(guarded(x, device), out, 3)
    expected[0, 3:, 4:] = x.sum(0)[:3, :6]
    expected[1, :4, :8] = x.amax(0).clamp(min=0)
    expected[2, :3, :8] = x.amin(0).clamp(max=0)[:3]
    expected[3] = 6
    expected[4, :4, :8] = x.sum(0)
    expected[4, 5, :4] = x[:, :, :2].sum((0, 1)).repeat(2)
    assert_exact(out, expected)


@pytest.mark.parametrize(("dtype", "columns"), [("float32", 44), ("float32", 42), ("float16", 40), ("bfloat16", 42)])
def test_whole_rows_at_a_ragged_edge(build, device, dtype, columns):
    @T.prim_func
    def kernel(x: T.Tensor((3, 32, 64), dtype), out: T.Tensor((30, columns), dtype)):
        with T.Kernel(3, threads=64) as block:
            values = T.alloc_fragment((32, 64), dtype)
            T.copy(x[block, :, :], values)
            T.atomic_add(out[0, 0], values)

    x = small(3, 32, 64, dtype=T.dtype(dtype).as_torch())
    out = guarded(torch.ones(30, columns, dtype=x.dtype), device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.sum(0)[:30, :columns] + 1)


def test_one_loop_adds_to_two_tensors(build, device, target):
    @T.prim_func
    def kernel(x: T.Tensor((3, 512)), sums: T.Tensor(512), squares: T.Tensor(512), halves: T.Tensor((3, 512))):
        with T.Kernel(3, threads=64) as block:
            values = T.alloc_fragment(512, "float32")
            T.copy(x[block, :], values)
            for i in T.Parallel(512):
                T.atomic_add(sums[i], values[i])
                T.atomic_add(squares[i], values[i] * values[i])
                values[i] /= 2
            T.copy(values, halves[block, :])

    x, halves, compiled = small(3, 512, dtype=torch.float32), poisoned((3, 512), "float32", device), build(kernel)
    sums, squares = (guarded(torch.ones(512), device) for _ in range(2))
    compiled(guarded(x, device), sums, squares, halves)
    assert_exact(sums, x.sum(0) + 1)
    assert_exact(squares, x.square().sum(0) + 1)
    assert_exact(halves, x / 2)
    if "float32" in target.vector_atomics:
        assert all(f"{name} is written 16 bytes at a time" in compiled.explain() for name in ("sums", "squares"))


def test_previous_values_are_tickets(build, device):
    @T.prim_func
    def kernel(counter: T.Tensor(1, "int32"), queue: T.Tensor(60, "int32")):
        with T.Kernel(3, threads=64) as block:
            items = T.alloc_fragment(40, "int32")
            for i in T.Parallel(40):
                items[i] = block * 40 + i
            for i in T.Parallel(40):
                if items[i] % 2:
                    queue[T.atomic_add(counter[0], 1, return_prev=True)] = items[i]

    counter, queue = guarded(torch.zeros(1, dtype=torch.int32), device), poisoned(60, "int32", device)
    build(kernel)(counter, queue)
    assert_exact(counter, [60])
    assert_exact(queue.sort().values, torch.arange(1, 120, 2))


def test_a_flag_publishes_a_value(build, device):
    @T.prim_func
    def kernel(flag: T.Tensor(1, "int32"), out: T.Tensor(2, "int32")):
        with T.Kernel(1, threads=64):
            if T.get_thread_binding() == 32:
                out[0] = 42
                T.atomic_store(flag[0], 1, memory_order="release")
            if T.get_thread_binding() == 0:
                while T.atomic_load(flag[0], memory_order="acquire") == 0:
                    pass
                out[1] = out[0] + 1

    out = poisoned(2, "int32", device)
    build(kernel)(guarded(torch.zeros(1, dtype=torch.int32), device), out)
    assert_exact(out, [42, 43])


def test_a_minimum_stops_where_its_source_does(build, device):
    size = T.dynamic("size")

    @T.prim_func
    def kernel(x: T.Tensor((size,), "int32"), least: T.Tensor(8, "int32"), sums: T.Tensor(2, "int32")):
        with T.Kernel(1, threads=32):
            T.atomic_min(least, x[0:size])
            T.atomic_add(sums, int(x[0]))  # a number, and not the corner of a tile

    least, sums = (guarded(torch.full((count,), 9, dtype=torch.int32), device) for count in (8, 2))
    build(kernel)(guarded(torch.tensor([3, 4, 5], dtype=torch.int32), device), least, sums)
    assert_exact(least, [3, 4, 5, 9, 9, 9, 9, 9])
    assert_exact(sums, [12, 12])
