"""Launches and loops visit what they say, once."""

import math

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, assert_untouched, guarded, poisoned, whole


def digest(numbers):
    """Depends on the order too."""
    result = 0
    for number in numbers:
        result = (result * 31 + number + 50) % 100003
    return result


@pytest.mark.smoke
def test_serial_loops_follow_range(build, device):
    bounds = [(0, 5, 1), (3, 20, 4), (9, -3, -2), (4, 4, 1), (7, 2, 3), (2, 7, -1), (-6, 6, 6), (5, 4, -9)]

    @T.prim_func
    def kernel(given: T.Tensor((8, 3), "int32"), out: T.Tensor((8, 8), "int32")):
        with T.Kernel(1, threads=8):
            t = T.get_thread_binding()
            start, stop, step = given[t, 0], given[t, 1], given[t, 2]
            loops = [
                T.serial(start, stop, step),
                T.Serial(stop),
                T.serial(stop, start, -3),
                T.unroll(11, 0, -4),
                T.unroll(start, stop, unroll_factor=1),
                T.vectorized(2, 6),
                T.Pipelined(3, 7),
                range(1, 9, 3),
            ]
            for column, loop in enumerate(loops):
                seen = T.alloc_var("int32")
                for i in loop:
                    seen = (seen * 31 + i + 50) % 100003
                out[t, column] = seen

    out = poisoned((8, 8), "int32", device)
    build(kernel)(guarded(torch.tensor(bounds, dtype=torch.int32), device), out)
    for row, (start, stop, step) in zip(out, bounds, strict=True):
        loops = [(start, stop, step), (stop,), (stop, start, -3), (11, 0, -4), (start, stop), (2, 6), (3, 7), (1, 9, 3)]
        assert_exact(row, [digest(range(*loop)) for loop in loops])


def test_a_bound_is_read_once(build, device):
    @T.prim_func
    def kernel(out: T.Tensor(1, "int32")):
        with T.Kernel(threads=1):
            limit = T.alloc_var("int32", 3)
            for i in range(limit, 2 * limit):
                limit += i
            out[0] = limit

    out = poisoned(1, "int32", device)
    build(kernel)(out)
    assert_exact(out, [3 + 3 + 4 + 5])


@pytest.mark.parametrize("threads", [24, 128])
def test_parallel_loops_visit_each_point_once(build, device, threads):
    @T.prim_func
    def kernel(out: T.Tensor((6, 7, 13), "int32"), n: T.int32):
        with T.Kernel(1, threads=threads):
            for i, j in T.Parallel(7, 13, coalesced_width=1):
                out[0, i, j] += 1
            for i in T.Parallel(7):
                for j in T.Parallel(13):
                    out[1, i, j] += 1
            for i in T.Parallel(7):
                for j in T.Parallel(i):
                    out[2, i, j] += 1
                out[2, i, 12] += 5
            for j in T.parallel(2, 11):
                for i in T.serial(7):
                    out[3, i, j] += 1
            for i, j in T.Parallel(n, n + 2):
                out[4, i, j] += 1
            by_column = T.Fragment((7, 13), forward_thread_fn=lambda i, j: j)
            for i, j in T.Parallel(7, 13, loop_layout=by_column):
                out[5, i, j] += T.get_thread_binding()

    out = guarded(torch.zeros(6, 7, 13, dtype=torch.int32), device)
    build(kernel)(out, 5)
    i, j = torch.meshgrid(torch.arange(7), torch.arange(13), indexing="ij")
    expected = [i >= 0, i >= 0, (j < i) + 5 * (j == 12), (j >= 2) & (j < 11), (i < 5) & (j < 7), j]
    assert_exact(out, torch.stack([plane.int() for plane in expected]))


@pytest.mark.parametrize("n", [0, 20, 70])
def test_a_run_time_extent_over_a_fragment_loses_no_iteration(build, device, n):
    @T.prim_func
    def kernel(x: T.Tensor(64, "int32"), out: T.Tensor((4, 80), "int32"), n: T.int32):
        with T.Kernel(1, threads=32):
            values = T.alloc_fragment(64, "int32")
            T.copy(x, values)
            for i in T.Parallel(T.min(n, 80)):
                out[0, i] = values[i] if i < 64 else -2
            for i in T.Parallel(n):
                if i >= 8:
                    out[1, i] = values[i - 8]
            for i in T.Parallel(n):
                if i % 2 == 0 and i < 64:
                    out[2, i] = values[i]
            for i in T.Parallel(n // 2):
                out[3, i] = values[i + 3]

    x, out = torch.arange(100, 164, dtype=torch.int32), guarded(torch.full((4, 80), -1, dtype=torch.int32), device)
    build(kernel)(guarded(x, device), out, n)
    i = torch.arange(80)
    written = [i < n, (i >= 8) & (i < n), (i % 2 == 0) & (i < min(n, 64)), i < n // 2]
    values = [torch.where(i < 64, i + 100, -2), i + 92, i + 100, i + 103]
    assert_exact(out, torch.where(torch.stack(written), torch.stack(values), -1))


def test_a_fragment_in_shared_memory_still_bounds_a_run_time_extent(build, device):
    @T.prim_func
    def kernel(out: T.Tensor((32, 32), "int32"), n: T.int32):
        with T.Kernel(1, threads=32):
            tile, rows = T.alloc_fragment((32, 32), "int32"), T.alloc_fragment(32, "int32")
            T.clear(tile)
            T.fill(rows, 2)
            tile[T.get_thread_binding(), T.get_thread_binding()] = 5
            for i, j in T.Parallel(32, n):
                tile[i, j] += rows[i]
            T.copy(tile, out)

    out = poisoned((32, 32), "int32", device)
    build(kernel)(out, 20)
    assert_exact(out, 5 * torch.eye(32, dtype=torch.int32) + 2 * (torch.arange(32) < 20))


def test_a_run_time_extent_that_may_pass_its_fragment_needs_a_bound(build):
    @T.prim_func
    def kernel(out: T.Tensor(80, "int32"), n: T.int32):
        with T.Kernel(1, threads=32):
            values = T.alloc_fragment(64, "int32")
            T.clear(values)
            for i in T.Parallel(n):
                out[i] = values[i] if i < 64 else -2

    with pytest.raises(ProgramError, match="needs a constant bound"):
        build(kernel)


@pytest.mark.parametrize("domain", [(5, 11), (2, 3, 8)])
def test_persistent_loop(build, device, domain):
    workers, points = 3, math.prod(domain)

    @T.prim_func
    def kernel(visits: T.Tensor(domain, "int32"), order: T.Tensor(domain, "int32")):
        with T.Kernel(workers, threads=1) as worker:
            position = T.alloc_var("int32", worker)
            for point in T.Persistent(domain, workers, worker, group_size=4):
                T.atomic_add(visits[point], 1)
                order[point] = position
                position += workers

    visits, order = guarded(torch.zeros(domain, dtype=torch.int32), device), poisoned(domain, "int32", device)
    build(kernel)(visits, order)
    assert_exact(visits, torch.ones(domain))
    strips = torch.arange(points).view(-1, domain[-1]).split(4, dim=1)
    assert_exact(order.flatten(), torch.cat([strip.flatten() for strip in strips]).argsort())


def test_a_persistent_loop_over_negative_extents_has_no_trips(build, device):
    @T.prim_func
    def kernel(visits: T.Tensor(1, "int32"), m: T.int32, n: T.int32):
        with T.Kernel(2, threads=1) as worker:
            for _, _ in T.Persistent([m, n], 2, worker):
                T.atomic_add(visits[0], 1)

    visits, compiled = guarded(torch.zeros(1, dtype=torch.int32), device), build(kernel)
    for m, n in [(-2, -3), (-2, 3), (2, 5)]:
        compiled(visits, m, n)
    assert_exact(visits, [10])


def test_three_dimensional_grid_and_block(build, device):
    @T.prim_func
    def kernel(out: T.Tensor((2, 3, 5, 2, 3, 4), "int32"), bound: T.Tensor((3, 4), "int32")):
        with T.Kernel(5, 3, 2, threads=(4, 3, 2), name="indices") as (bx, by, bz):
            T.use_swizzle(2, order="column")
            T.no_set_max_nreg()
            T.disable_warp_group_reg_alloc()
            tx, ty, tz = T.get_thread_bindings()
            x, y, z = T.get_block_bindings()
            block = (z * T.get_block_extent(1) + y) * T.get_block_extent(0) + T.get_block_binding(0)
            thread = (T.get_thread_binding(2) * T.get_thread_extent(1) + ty) * T.get_thread_extent() + tx
            out[bz, by, bx, tz, ty, tx] = block * 24 + thread
            column = T.thread_binding(0, 4, thread="threadIdx.x")
            if x + y + z + tz == 0:
                for row in T.thread_binding(2, thread="threadIdx.y"):
                    bound[row, column] = row * 4 + column

    out, bound = poisoned((2, 3, 5, 2, 3, 4), "int32", device), poisoned((3, 4), "int32", device)
    build(kernel)(out, bound)
    assert_exact(out, torch.arange(720).view(out.shape))
    assert_exact(bound[:2], torch.arange(8).view(2, 4))
    assert_untouched(bound[2])


def test_launches_run_in_order_and_share_workspaces(build, device):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(x: T.Tensor(n, "int32"), out: T.Tensor(n, "int32")):
        first, second = T.alloc_global(n, "int32"), T.alloc_buffer((n,), "int32")
        blocks = T.ceildiv(n, 32)
        with T.Kernel(blocks, threads=32) as block:
            T.copy(x[block * 32 : block * 32 + 32], first[block * 32])
        for step in range(2):
            source, target = (first, second) if step == 0 else (second, out)
            with T.Kernel(blocks, threads=32) as block:
                for i in T.Parallel(32):
                    target[block * 32 + i] = source[n - 1 - (block * 32 + i)] * (step + 2) + block * 32 + i

    x, out = torch.arange(75, dtype=torch.int32) ** 2, poisoned(75, "int32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, (x.flip(0) * 2 + torch.arange(75)).flip(0) * 3 + torch.arange(75))


def test_an_index_that_passes_through_a_float_is_not_taken_for_aligned(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(64, "int32"), out: T.Tensor((2, 16, 4), "int32")):
        with T.Kernel(16, threads=1) as block:
            start = T.cast(T.cast(block * 4, "float32") * 0.25, "int32")
            for i in T.Parallel(4):
                out[0, block, i] = x[start + i]
                out[1, block, i] = start % 4

    out = poisoned((2, 16, 4), "int32", device)
    build(kernel)(guarded(torch.arange(64, dtype=torch.int32), device), out)
    block = torch.arange(16)[:, None]
    assert_exact(out, torch.stack([block + torch.arange(4), block.expand(16, 4) % 4]))


@pytest.mark.needs("named_barriers")
def test_a_short_loop_of_loads_is_unrolled(build, device, machine_code):
    @T.prim_func
    def kernel(x: T.Tensor((8, 32), "int32"), out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            t, total = T.get_thread_binding(), T.alloc_var("int32")
            for k in T.serial(8):
                total += x[k, t]
                for n in T.unroll(24):  # too long for the assembler to unroll the outer loop unasked
                    total = (total * 5 + n) % 1009
            out[t] = total

    x, out, compiled = torch.arange(256, dtype=torch.int32).view(8, 32), poisoned(32, "int32", device), build(kernel)
    compiled(guarded(x, device), out)
    total = 0
    for row in x:
        total += row
        for n in range(24):
            total = (total * 5 + n) % 1009
    assert_exact(out, total)
    assert machine_code(compiled).count("LDG") == 8


@pytest.mark.parametrize(
    ("start", "stop"), [(5, 200), (-70, 40), (9, 9), (2**31 - 100, 2**31 - 1), (-(2**31), 90 - 2**31)]
)
def test_a_strided_loop_between_loaded_bounds(build, device, start, stop):
    @T.prim_func
    def gather(ends: T.Tensor(2, "int32"), x: T.Tensor(128, "int32"), out: T.Tensor(1, "int64")):
        with T.Kernel(1, threads=1):
            total = T.alloc_var("int64", 0)
            for i in T.serial(ends[0], ends[1], 7):
                total += T.cast(i, "int64") + x[i]
            out[0] = total

    x, out = whole((128,), "int32"), poisoned((1,), "int64", device)
    build(gather)(guarded(torch.tensor([start, stop], dtype=torch.int32), device), guarded(x, device), out)
    assert out.item() == sum(i + (int(x[i]) if 0 <= i < 128 else 0) for i in range(start, stop, 7))


@pytest.mark.parametrize("uses_its_thread, counts", [(False, False), (True, False), (False, True)])
def test_a_loop_layout_that_cannot_be_followed(build, device, uses_its_thread, counts):
    @T.prim_func
    def kernel(out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            own = T.alloc_var("int32", T.get_thread_binding() if uses_its_thread else 5)
            spare = T.alloc_var("int32")
            for i in T.Parallel(64, loop_layout=T.Fragment((64,), forward_thread_fn=lambda i: i ^ 1)):
                out[i] = own
                if counts:
                    own += i
                spare = i
            spare = 1  # what the loop left in it is not read
            out[T.get_thread_binding()] *= spare

    if uses_its_thread or counts:
        with pytest.raises(ProgramError, match="depends on which thread runs it"):
            build(kernel)
    else:
        build(kernel)(out := poisoned(64, "int32", device))
        assert_exact(out, [5] * 64)


@pytest.mark.parametrize("way", ["leaves a variable", "keeps an element", "replicas store", "replicas keep"])
def test_other_ways_to_depend_on_a_loop_layout(build, way):
    reversed_order = T.Fragment((32,), forward_thread_fn=lambda i: 31 - i)
    twice = T.Fragment((32,), forward_thread_fn=lambda i, replica: i * 2 + replica, replicate=2)

    @T.prim_func
    def kernel(out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            thread, own = T.get_thread_binding(), T.alloc_local(2, "int32")
            if way == "keeps an element":
                own[0] = thread
            for i in T.Parallel(32, loop_layout=twice if "replicas" in way else reversed_order):
                own[1] = i
                if way == "keeps an element":
                    out[i] = own[0] + own[1]
                if way == "replicas store":
                    out[i * 2 + thread % 2] = own[1]
            if way in ("leaves a variable", "replicas keep"):
                out[thread] = own[1]

    with pytest.raises(ProgramError, match="depends on which thread runs it"):
        build(kernel)


def test_fragments_that_move_to_shared_memory_keep_their_meaning(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(128, "int32"), out: T.Tensor(128, "int32")):
        with T.Kernel(1, threads=128):
            thread, sums = T.get_thread_binding(), T.alloc_fragment(128, "int32")
            own = x[127 - thread]
            for i in T.Parallel(128, loop_layout=T.Fragment((128,), forward_thread_fn=lambda i: i)):
                sums[i] = own
            for i in T.serial(1, 128):
                sums[i] += sums[i - 1]
            T.copy(sums, out)

    @T.prim_func
    def in_a_role(x: T.Tensor(128, "int32"), out: T.Tensor(128, "int32")):
        with T.Kernel(1, threads=128):
            thread, held = T.get_thread_binding(), T.alloc_fragment(128, "int32")
            own = x[127 - thread]
            for i in T.Parallel(128, loop_layout=T.Fragment((128,), forward_thread_fn=lambda i: i)):
                held[i] = own
            if thread < 64:
                T.copy(held, out)

    x = torch.arange(128, dtype=torch.int32)
    for program, expected in (kernel, x.flip(0).cumsum(0)), (in_a_role, x.flip(0)):
        build(program)(guarded(x, device), out := poisoned(128, "int32", device))
        assert_exact(out, expected)


def test_a_loaded_extent_is_bounded_by_a_minimum(build, device):
    @T.prim_func
    def kernel(length: T.Tensor(1, "int32"), x: T.Tensor(8, "int32"), out: T.Tensor((8, 64), "int32")):
        with T.Kernel(1):
            scale = T.alloc_fragment(8, "int32")
            T.copy(x, scale)
            for i, j in T.Parallel(8, T.min(length[0], 64)):
                out[i, j] = scale[i] * j

    x, out = whole((8,), "int32"), guarded(torch.full((8, 64), -7, dtype=torch.int32), device)
    build(kernel)(guarded(torch.tensor([21], dtype=torch.int32), device), guarded(x, device), out)
    assert_exact(out, torch.where(torch.arange(64) < 21, x[:, None] * torch.arange(64), -7))
