"""Which elements an operation touches: boxes that depend on the thread, on the end of a tensor, or on a layout."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ArgumentError, ProgramError

from .harness import assert_exact, assert_untouched, guarded, poisoned

N = T.dynamic("n")


def counted(device, *shape):
    return guarded(torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.int32).view(shape), device)


def test_each_thread_fills_its_own_box(build, device):
    @T.prim_func
    def kernel(out: T.Tensor((3, 256), "int32")):
        with T.Kernel(1, threads=64):
            thread, rows = T.get_thread_binding(), T.alloc_fragment((64, 4), "int32")
            if thread < 48:
                out[0, thread * 4 : thread * 4 + 4] = thread
            else:
                T.fill(out[0, thread * 4 : thread * 4 + 4], thread)
            T.clear(out[1, thread // 32 * 128 : thread // 32 * 128 + 128])
            T.fill(rows[thread, :], thread)
            T.copy(T.reshape(rows, (256,)), out[2, :])

    build(kernel)(out := poisoned((3, 256), "int32", device))
    assert_exact(out, torch.arange(256) // 4 * torch.tensor([[1], [0], [1]]))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x, tile, row, n: T.atomic_add(x[0, :], x[row, :]),
        lambda x, tile, row, n: T.cumsum(tile[row, :]),
        lambda x, tile, row, n: T.reduce_sum(tile[row, :], tile[0, :1], dim=0),
        lambda x, tile, row, n: T.copy(x[row, :n], tile[row, :n]),
    ],
)
def test_other_operations_on_a_threads_own_box_are_refused(build, operation):
    @T.prim_func
    def kernel(x: T.Tensor((32, 8), "int32"), n: T.int32):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32, 8), "int32")
            T.copy(x, tile)
            operation(x, tile, T.get_thread_binding(), n)
            T.copy(tile, x)

    with pytest.raises(ProgramError, match="depends on the thread"):
        build(kernel)


def test_counting_from_the_end_by_run_time_numbers(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(8, "int32"), out: T.Tensor((3, 8), "int32"), last: T.int32):
        with T.Kernel(1, threads=32):
            T.clear(out)
            T.fill(out[0, -last:], 1)
            T.fill(out[1, :-last], 1)
            for i in T.Parallel(last):
                out[2, i] = x[i - last]  # a halo

    for last in 3, 0:
        build(kernel)(counted(device, 8), out := poisoned((3, 8), "int32", device), last)
        expected = torch.zeros(3, 8)
        expected[0, -last:], expected[1, :-last] = 1, 1
        assert_exact(out, expected)


@pytest.mark.parametrize("dtype", ["int32", "int32x2"])
def test_a_halo_before_the_only_block(build, device, dtype):
    lanes = T.dtype(dtype).lanes

    @T.prim_func
    def kernel(x: T.Tensor((2, 4), dtype), out: T.Tensor(4, dtype)):
        with T.Kernel(1, threads=32) as block:
            halo = T.alloc_shared(4, dtype)
            T.copy(x[1, :][block * 4 - 1] if lanes == 1 else x[1, block * 4 - 1], halo)
            T.copy(halo, out)

    build(kernel)(x := counted(device, 2, 4 * lanes), out := poisoned(4 * lanes, "int32", device))
    assert_exact(out, [0] * lanes + x[1, :-lanes].tolist())


def test_a_vector_is_copied_and_laid_out_whole(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((4, 4), "int32x2"), numbers: T.Tensor(8, "int32"), turned: T.Tensor((4, 4), "int32x2")):
        with T.Kernel(1, threads=32):
            T.annotate_layout({turned: lambda i, j: [j, i]})
            for i in T.Parallel(4):
                T.copy(x[0, i], numbers[2 * i])
            for i, j in T.Parallel(4, 4):
                turned[i, j] = 255 & x[i, j]

    x, numbers, turned = counted(device, 4, 8), poisoned(8, "int32", device), poisoned((4, 8), "int32", device)
    build(kernel)(x, numbers, turned)
    assert_exact(numbers, x[0])
    assert_exact(turned, x.view(4, 4, 2).transpose(0, 1).reshape(4, 8))


def test_raw_accesses_stay_in_their_dynamic_rows(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((2, N), "int32"), out: T.Tensor((2, N), "int32"), read: T.Tensor(12, "int32")):
        with T.Kernel(1, threads=3):
            column = T.get_thread_binding() * 4
            T.stg128(read[column], bits := T.ldg128(x[0, column]))
            T.stg128(out[0, column], bits)

    out, read = poisoned((2, 8), "int32", device), poisoned(12, "int32", device)
    build(kernel)(counted(device, 2, 8), out, read)
    assert_exact(read, [*range(1, 9), 0, 0, 0, 0])
    assert_exact(out[0], read[:8])
    assert_untouched(out[1])


def test_a_layout_must_fit_its_tensor(build, device):
    def filling(annotation):
        @T.prim_func
        def kernel(x: T.Tensor((N, 4), "int32"), out: annotation):
            with T.Kernel(1, threads=32):
                T.annotate_layout({out: lambda i, j: [i // 4, j, i % 4]})
                T.copy(x, out)

        return build(kernel)

    with pytest.raises(ProgramError, match="for a whole, contiguous tensor"):
        filling(T.StridedTensor((N, 4), (8, 1), "int32"))
    kernel, x = filling(T.Tensor((N, 4), "int32")), counted(device, 8, 4)
    kernel(x, out := poisoned((8, 4), "int32", device))
    assert_exact(out, x.view(2, 4, 4).transpose(1, 2).reshape(8, 4))
    with pytest.raises(ArgumentError, match="n = 5"):
        kernel(x[:5], out[:5])
    with pytest.raises(ArgumentError, match="cannot be one tensor"):
        kernel(x, x)


def test_a_wide_sentinel_does_not_wrap_in_a_reducer(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(4, "int64"), out: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=32):
            least = T.alloc_reducer(1, "int32", op="min")
            T.fill(least, 100)
            for i in T.Parallel(4):
                least[0] = T.min(least[0], x[i])
            T.finalize_reducer(least)
            T.copy(least, out)

    build(kernel)(guarded(torch.tensor([5, 2**63 - 1, 3, 9]), device), out := poisoned(1, "int32", device))
    assert_exact(out, [3])


def test_a_team_with_no_barrier_gives_each_members_number_to_a_maximum(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(64, "int32"), most: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=64):
            if (thread := T.get_thread_binding()) < 48:
                T.atomic_max(most, x[thread])

    build(kernel)(counted(device, 64), most := guarded(torch.zeros(1, dtype=torch.int32), device))
    assert_exact(most, [48])


@pytest.mark.parametrize("how", ["loaded", "clamped", "variable"])
def test_each_thread_fills_the_row_that_it_looks_up(build, device, how):
    @T.prim_func
    def kernel(order: T.Tensor(32, "int32"), out: T.Tensor((32, 8)), rows: T.int32):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            held = T.alloc_var("int32", init=thread)
            T.fill(out[{"loaded": order[thread], "clamped": T.min(thread, rows - 1), "variable": held}[how], :], 7)

    order = guarded(torch.arange(32, dtype=torch.int32).flip(0), device)
    build(kernel)(order, out := poisoned((32, 8), "float32", device), 32)
    assert_exact(out, torch.full((32, 8), 7))
