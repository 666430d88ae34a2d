"""Loops with several accesses to one tensor: their results, and that a warp's stores fill the sectors they touch."""

import re

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole

ROWS, HALF = 8, 256
TENSOR = T.Tensor((ROWS, 2 * HALF), "float16")


def assert_stores(kernel, target, name, size):
    """The warp's stores to the tensor are coalesced, and each moves `size` bytes of a thread."""
    if target.warp_size > 1:
        found = re.findall(rf"access: {name} is written (\d+) bytes? at a time, (\w+)", kernel.explain())
        assert set(found) == {(str(size), "coalesced")}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("pairs", ["halves", "neighbours"])
def test_a_rotation_of_pairs(build, device, target, pairs, in_place):
    @T.prim_func
    def main(x: TENSOR, out: TENSOR):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(ROWS, HALF):
                first, second = (j, j + HALF) if pairs == "halves" else (2 * j, 2 * j + 1)
                source = out if in_place else x
                a, b = T.float32(source[i, first]), T.float32(source[i, second])
                out[i, first] = a - 2 * b
                out[i, second] = 3 * a + b

    x = whole((ROWS, 2 * HALF), "float16")
    kernel, out = build(main), guarded(x, device) if in_place else poisoned(x.shape, "float16", device)
    kernel(guarded(x, device), out)
    axis = 1 if pairs == "halves" else 2
    a, b = x.view(ROWS, *((2, HALF) if pairs == "halves" else (HALF, 2))).unbind(axis)
    assert_exact(out, torch.stack([a - 2 * b, 3 * a + b], axis).flatten(1))
    assert_stores(kernel, target, "out", 16)


@pytest.mark.parametrize("way", ["both arms", "after a flag", "a late index", "an inner loop"])
def test_stores_that_every_lane_makes_are_vectors(build, device, target, way):
    @T.prim_func
    def main(x: TENSOR, order: T.Tensor(ROWS, "int32"), flag: T.int32, out: TENSOR):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(ROWS, 2 * HALF):
                value = x[i, j] + x[i, j]
                if way == "both arms":
                    if value > 0:
                        out[i, j] = value
                    else:
                        out[i, j] = -value
                elif way == "after a flag":
                    x[i, j] = T.float16(0)
                    if flag:
                        out[i, j] = T.abs(value)
                elif way == "a late index":
                    x[i, j] = T.float16(0)
                    row = order[i]
                    out[row, j] = T.abs(value)
                else:
                    for k in T.serial(3):
                        out[i, j] = T.abs(value) + T.float16(k - 2)

    x, order = whole((ROWS, 2 * HALF), "float16"), torch.arange(ROWS, dtype=torch.int32).flip(0)
    kernel, out = build(main), poisoned(x.shape, "float16", device)
    kernel(guarded(x, device), guarded(order, device), 1, out)
    assert_exact(out, 2 * (x.flip(0) if way == "a late index" else x).abs())
    assert_stores(kernel, target, "out", 16)


@pytest.mark.parametrize("trips", [3, "dynamic"])
def test_a_sum_over_the_rows_that_a_table_picks(build, device, target, trips):
    @T.prim_func
    def main(x: TENSOR, picks: T.Tensor((ROWS, 3), "int32"), count: T.int32, out: TENSOR):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(ROWS, 2 * HALF):
                total, own = T.alloc_var("float32", init=1), T.float32(x[i, j])
                for k in T.serial(count if trips == "dynamic" else trips):
                    row = picks[i, k]
                    if row >= 0:
                        total = 2 * total + x[row, j] * own
                out[i, j] = total - own

    x, picks = whole((ROWS, 2 * HALF), "float16"), whole((ROWS, 3), "int32", bound=ROWS - 1)
    kernel, out = build(main), poisoned(x.shape, "float16", device)
    kernel(guarded(x, device), guarded(picks, device), 3, out)
    expected = torch.ones_like(x)
    for rows in picks.long().T:
        expected = torch.where(rows[:, None] >= 0, 2 * expected + x[rows] * x, expected)
    assert_exact(out, expected - x)
    assert_stores(kernel, target, "out", 16)
    assert target.warp_size == 1 or set(re.findall(r"access: x is read (\d+)", kernel.explain())) == {"16"}


def test_lanes_that_depend_on_each_other_keep_their_order(build, device):
    @T.prim_func
    def main(x: T.Tensor((2, 64, 8), "float32"), out: T.Tensor((2, 64, 8), "float32")):
        with T.Kernel(1, threads=64):
            thread, total = T.get_thread_binding(), T.alloc_var("float32", init=0)
            for j in T.vectorized(8):
                for k in T.serial(2):
                    total += x[k, thread, j]
                    out[k, thread, j] = total

    x, out = whole((2, 64, 8), "float32"), poisoned((2, 64, 8), "float32", device)
    build(main)(guarded(x, device), out)
    assert_exact(out, x.permute(1, 2, 0).flatten(1).cumsum(1).view(64, 8, 2).permute(2, 0, 1))


@pytest.mark.parametrize("least", [1, 2])
def test_a_loop_s_length_in_one_copy_of_a_branch_does_not_hold_in_another(build, device, least):
    @T.prim_func
    def main(x: T.Tensor(8, "float32"), marks: T.Tensor((4, 4), "float32"), out: T.Tensor((4, 4, 5, 4), "float32")):
        with T.Kernel(4, threads=1) as block:
            for v in T.vectorized(4):
                marks[block, v] = 0
                if block <= v:
                    for w in T.vectorized(4):
                        for k in range(block + least):
                            out[block, w, k, v] = x[(k // 2 + w) % 4]

    x, out = torch.arange(8.0), poisoned((4, 4, 5, 4), "float32", device)
    build(main)(guarded(x, device), poisoned((4, 4), "float32", device), out)
    block, w, k, v = torch.meshgrid(*map(torch.arange, out.shape), indexing="ij")
    assert_exact(out, x[(k // 2 + w) % 4].where((block <= v) & (k < block + least), torch.nan))


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("why", ["a mask", "odd rows"])
def test_stores_that_stay_scalar_are_coalesced(build, device, target, why, held):
    columns = 2 * HALF + (why == "odd rows")

    @T.prim_func
    def main(x: T.Tensor((ROWS, columns), "float16"), out: T.Tensor((ROWS, columns), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((ROWS, 2 * HALF), "float16")
            T.copy(x[:, : 2 * HALF], tile)
            for i, j in T.Parallel(ROWS, 2 * HALF):
                value = tile[i, j] if held else x[i, j]
                if (value != 0) if why == "a mask" else True:
                    out[i, j] = value

    x = whole((ROWS, columns), "float16")
    kernel, out = build(main), poisoned(x.shape, "float16", device)
    kernel(guarded(x, device), out)
    is_stored = x != 0 if why == "a mask" else (torch.arange(columns) < 2 * HALF).expand_as(x)
    assert_exact(out, x.where(is_stored, torch.nan))
    assert_stores(kernel, target, "out", 2)


@pytest.mark.parametrize("gap", [0, 1, 7, 8, -1, -8])
def test_a_serial_loop_sees_what_its_earlier_trips_stored(build, device, gap):
    @T.prim_func
    def main(x: T.Tensor((64, 24), "float16")):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            for k in T.serial(8):
                x[thread, 8 + k] = x[thread, 8 + k + gap] + T.float16(1)

    expected = whole((64, 24), "float16")
    x = guarded(expected, device)
    build(main)(x)
    for k in range(8):
        expected[:, 8 + k] = expected[:, 8 + k + gap] + 1
    assert_exact(x, expected)


@pytest.mark.parametrize("loop", [T.serial, T.vectorized])
def test_a_store_past_the_end_is_not_read_back(build, device, loop):
    @T.prim_func
    def main(x: T.Tensor(100, "float32"), out: T.Tensor(128, "float32")):
        with T.Kernel(1, threads=32):
            first = 4 * T.get_thread_binding()
            for k in loop(4):
                x[first + k] += 1
                out[first + k] = x[first + k]

    x, out = whole((100,), "float32"), poisoned(128, "float32", device)
    build(main)(guarded(x, device), out)
    assert_exact(out, torch.cat([x + 1, torch.zeros(28)]))


def test_rows_that_overlap_in_memory(build, device):
    @T.prim_func
    def main(x: T.StridedTensor((32, 2, 8), (16, 4, 1), "float32")):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            for k in T.serial(8):
                x[thread, 1, k] = x[thread, 0, k] + 1

    expected = whole((32, 16), "float32")
    x = guarded(expected, device)
    build(main)(x.as_strided((32, 2, 8), (16, 4, 1)))
    for k in range(8):
        expected[:, 4 + k] = expected[:, k] + 1
    assert_exact(x, expected)


@pytest.mark.parametrize("loop", [T.serial, T.vectorized])
def test_a_tensor_that_each_trip_makes_from_an_address(build, device, loop):
    @T.prim_func
    def main(addresses: T.Tensor(4, "int64"), out: T.Tensor(128, "float32")):
        with T.Kernel(1, threads=32):
            first = 4 * T.get_thread_binding()
            for k in loop(4):
                row = T.make_tensor(addresses[k], (128,), "float32")
                out[first + k] = row[first + k] + row[0]

    x, out = guarded(whole((4, 128), "float32"), device), poisoned(128, "float32", device)
    build(main)(torch.tensor([row.data_ptr() for row in x], device=device), out)
    assert_exact(out, (x + x[:, :1])[torch.arange(128) % 4, torch.arange(128)])


@pytest.mark.parametrize("way", ["one store", "an inner loop"])
def test_a_thread_stores_only_its_own_phases(build, device, target, way):
    @T.prim_func
    def main(x: TENSOR, out: TENSOR):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(ROWS, HALF // 4):
                if way == "one store":
                    out[i, 8 * j + 1] = x[i, 8 * j] + x[i, 8 * j + 1]
                else:
                    for k in T.serial(8):
                        out[i, 8 * j + k] = x[i, 8 * j] + x[i, 8 * j + k]

    x = whole((ROWS, 2 * HALF), "float16")
    kernel, out = build(main), poisoned(x.shape, "float16", device)
    kernel(guarded(x, device), out)
    groups = x.view(ROWS, -1, 8)
    is_stored = (torch.arange(8) == 1) | (way == "an inner loop")
    assert_exact(out, (groups + groups[..., :1]).where(is_stored, torch.nan).flatten(1))
    if way == "an inner loop":
        assert_stores(kernel, target, "out", 16)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
@pytest.mark.parametrize(("rows", "columns"), [(128, 128), (96, 40)])
@pytest.mark.parametrize("transposes", ["in", "out"])
def test_a_transpose_through_a_shared_tile(build, device, dtype, rows, columns, transposes):
    @T.prim_func
    def main(x: T.Tensor((rows, columns), dtype), out: T.Tensor((columns, rows), dtype)):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((columns, rows) if transposes == "in" else (rows, columns), dtype)
            for i, j in T.Parallel(rows, columns):
                tile[(j, i) if transposes == "in" else (i, j)] = x[i, j]
            for i, j in T.Parallel(rows, columns):
                out[j, i] = tile[(j, i) if transposes == "in" else (i, j)]

    x, out = whole((rows, columns), dtype, bound=100), poisoned((columns, rows), dtype, device)
    build(main)(guarded(x, device), out)
    assert_exact(out, x.T)


@pytest.mark.parametrize("dtype", ["int8", "float16"])
@pytest.mark.parametrize(("rows", "columns"), [(64, 64), (48, 40)])
def test_a_fragment_is_loaded_by_rows_and_stored_by_columns(build, device, dtype, rows, columns):
    @T.prim_func
    def turn(x: T.Tensor((rows, columns), dtype), out: T.Tensor((columns, rows), dtype)):
        with T.Kernel(1, threads=64):
            held, peak = T.alloc_fragment((rows, columns), "float32"), T.alloc_fragment(columns, "float32")
            T.copy(x, held)
            T.reduce_max(held, peak, dim=0)
            for i, j in T.Parallel(rows, columns):
                out[j, i] = T.cast(held[i, j] - peak[j], dtype)

    x, out, kernel = whole((rows, columns), dtype, bound=50), poisoned((columns, rows), dtype, device), build(turn)
    kernel(guarded(x, device), out)
    assert_exact(out, (x - x.amax(0)).T)
    widths = re.findall(r"(?:x is read|out is written) (\d+) bytes", kernel.explain())
    assert rows != 64 or all(int(width) >= 4 for width in widths)


@pytest.mark.parametrize("count", [256, 250])
def test_pairs_on_a_last_axis_are_moved_several_at_a_time(build, device, count):
    Pairs = T.Tensor((ROWS, count, 2), "float16")

    @T.prim_func
    def turn(x: Pairs, out: Pairs):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(ROWS, 256):
                out[i, j, 0], out[i, j, 1] = -x[i, j, 1], x[i, j, 0]

    x, out, kernel = whole((ROWS, count, 2), "float16"), poisoned((ROWS, count, 2), "float16", device), build(turn)
    kernel(guarded(x, device), out)
    assert_exact(out, torch.stack([-x[..., 1], x[..., 0]], dim=-1))
    assert all(int(width) >= 8 for width in re.findall(r"is (?:read|written) (\d+) bytes", kernel.explain()))


@pytest.mark.parametrize(("share", "length"), [(2, 256), (4, 128), (2, 251)])
def test_neighbours_that_share_a_packed_element_load_it_in_a_vector(build, device, share, length):
    @T.prim_func
    def spread(x: T.Tensor(length, "int16"), out: T.Tensor(512, "int16")):
        with T.Kernel(1, threads=64):
            for j in T.Parallel(512):
                out[j] = x[j // share] + T.cast(j % share, "int16")

    x, out, kernel = whole((length,), "int16", bound=99), poisoned(512, "int16", device), build(spread)
    kernel(guarded(x, device), out)
    j = torch.arange(512)
    assert_exact(out, torch.cat([x, torch.zeros(5)])[j // share] + j % share)
    assert "x is read 2 bytes" not in kernel.explain()


@pytest.mark.parametrize("shift", [0, 8])
def test_a_shared_tile_under_a_select_is_read_in_vectors_only_within_it(build, device, shift):
    @T.prim_func
    def lower(x: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            T.copy(x, tile)
            for i, j in T.Parallel(64, 64):
                out[i, j] = tile[63 - i, j + shift] if j + shift <= i else 1

    x, out, kernel = whole((64, 64), "float16"), poisoned((64, 64), "float16", device), build(lower)
    kernel(guarded(x, device), out)
    assert_exact(out, torch.where(torch.ones(64, 64).tril(-shift) > 0, x.flip(0).roll(-shift, 1), 1))
    assert shift or "conflict" not in kernel.explain()


@pytest.mark.parametrize("shape", [(3, 8, 10, 10), (2, 4, 6, 7), (4, 3, 5, 5)])
def test_a_broadcast_by_the_digits_of_a_flat_index(build, device, shape):
    size, (batch, channels, height, width) = torch.Size(shape).numel(), shape

    @T.prim_func
    def main(x: T.Tensor(size, "int8"), bias: T.Tensor(channels, "int8"), out: T.Tensor(size, "int8")):
        with T.Kernel(T.ceildiv(size, 512), threads=32) as block:
            for i, j in T.Parallel(32, 16):
                at = (block * 32 + i) * 16 + j
                n, c = at // (channels * height * width) % batch, at // (height * width) % channels
                if at < size:
                    out[at] = x[((n * channels + c) * height + at // width % height) * width + at % width] + bias[c]

    x, bias, out = whole(shape, "int8", 50), whole((channels,), "int8", 50), poisoned(size, "int8", device)
    build(main)(guarded(x.flatten(), device), guarded(bias, device), out)
    assert_exact(out, (x + bias[:, None, None]).flatten())


@pytest.mark.parametrize("gap", [0, 1, 8])
def test_a_serial_loop_along_a_swizzled_tile(build, device, gap):
    @T.prim_func
    def main(x: T.Tensor((32, 64), "int32"), out: T.Tensor((32, 64), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32, 64), "int32")
            T.copy(x, tile)
            for i in T.Parallel(32):
                for j in T.serial(56):
                    tile[i, j + gap] += tile[i, j]
            T.copy(tile, out)

    x, out = whole((32, 64), "int32"), poisoned((32, 64), "int32", device)
    build(main)(guarded(x, device), out)
    expected = x.clone()
    for j in range(56):
        expected[:, j + gap] += expected[:, j].clone()
    assert_exact(out, expected)


@pytest.mark.parametrize("slack", [0, 1])
def test_a_stencil_s_own_tests_stand_for_bounds_checks_only_if_they_are_tight(build, device, slack):
    @T.prim_func
    def main(x: T.Tensor(144, "float32"), out: T.Tensor(144, "float32")):
        with T.Kernel(1, threads=160):
            at, total = T.get_thread_binding(), T.alloc_var("float32", 0)
            for tap in T.serial(9):
                row, column = at // 12 + tap // 3 - 1, at % 12 + tap % 3 - 1
                if 0 <= row < 12 and -slack <= column < 12 + slack:
                    total += x[row * 12 + column]
            out[at] = total

    x, out = whole((144,), "float32"), poisoned(144, "float32", device)
    build(main)(guarded(x, device), out)
    padded, near = torch.nn.functional.pad(x, (1, 1)), (-1, 0, 1)
    taps = [[(at // 12 + i, at % 12 + j) for i in near for j in near] for at in range(144)]
    inside = [[y * 12 + z + 1 for y, z in own if 0 <= y < 12 and -slack <= z < 12 + slack] for own in taps]
    assert_exact(out, torch.stack([padded[places].sum() for places in inside]))
