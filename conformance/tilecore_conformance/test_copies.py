"""T.copy between any two scopes: at ragged edges, unaligned, converting, and overlapping."""

import pytest
import torch
import torch.nn.functional as F

import tilecore.language as T

from .harness import assert_exact, assert_untouched, guarded, poisoned, whole

ALLOCATE = {"shared": T.alloc_shared, "fragment": T.alloc_fragment}


@pytest.mark.parametrize("scope", ALLOCATE)
@pytest.mark.parametrize(
    ("columns", "dtypes"),
    [
        pytest.param(104, ("float16",) * 3, marks=pytest.mark.smoke),
        (100, ("float16",) * 3),
        (37, ("int8",) * 3),
        (72, ("bfloat16", "float32", "float16")),
        (64, ("int32", "float64", "float8_e4m3fn")),
    ],
)
def test_ragged_tiles_read_zeros_and_drop_writes(build, device, scope, columns, dtypes):
    @T.prim_func
    def kernel(x: T.Tensor((45, columns), dtypes[0]), out: T.Tensor((50, columns + 8), dtypes[2])):
        with T.Kernel(2, 2, threads=128) as (col, row):
            tile = ALLOCATE[scope]((32, 64), dtypes[1])
            T.copy(x[row * 32, col * 64], tile)
            T.copy(tile, out[row * 32, col * 64])

    x, out = whole((45, columns), dtypes[0], 15), poisoned((50, columns + 8), dtypes[2], device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, F.pad(x.double(), (0, 8, 0, 5)))


@pytest.mark.parametrize("scope", ALLOCATE)
def test_run_time_origins_and_lengths(build, device, scope):
    @T.prim_func
    def kernel(x: T.Tensor((200,), "float16"), out: T.Tensor((128,), "float16"), start: T.int32, n: T.int32):
        with T.Kernel(1, threads=32):
            tile = ALLOCATE[scope]((128,), "float16")
            T.copy(x[start], tile)
            T.copy(tile, out[0:n])

    x, compiled = whole((200,), "float16", 999), build(kernel)
    for start, n in (0, 128), (3, 127), (-5, 37), (150, 100), (8, 0):
        out = poisoned(128, "float16", device)
        compiled(guarded(x, device), out, start, n)
        assert_exact(out[:n], F.pad(x, (5, 128))[start + 5 :][:n])
        assert_untouched(out[n:])


def test_slices_with_dropped_axes(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((2, 24, 3, 40), "float16"), out: T.Tensor((24, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((24, 48), "float16")
            T.copy(x[1, :, 2, :], tile[:, 8:48])
            T.copy(tile[:, 8:48], out[:, 3:43])

    x, out = whole((2, 24, 3, 40), "float16", 999), poisoned((24, 64), "float16", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out[:, 3:43], x[1, :, 2])
    assert_untouched(out[:, :3])
    assert_untouched(out[:, 43:])


@pytest.mark.parametrize("scope", ALLOCATE)
def test_overlapping_parts_of_one_tile(build, device, scope):
    @T.prim_func
    def kernel(x: T.Tensor((300,), "int32"), out: T.Tensor((300,), "int32")):
        with T.Kernel(1, threads=64):
            tile = ALLOCATE[scope]((300,), "int32")
            T.copy(x, tile)
            T.copy(tile[0:290], tile[10:300])
            T.copy(tile, out)

    x, out = whole((300,), "int32", 999), poisoned(300, "int32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, torch.cat([x[:10], x[:290]]))


def test_a_tensor_that_starts_off_a_vector(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((16, 64), "float16"), out: T.Tensor((16, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((16, 64), "float16")
            T.copy(x, tile)
            T.copy(tile, out)

    x, out = whole((1025,), "float16", 999), poisoned(1025, "float16", device)
    build(kernel)(guarded(x, device)[1:].view(16, 64), out[1:].view(16, 64))
    assert_exact(out[1:], x[1:])
    assert_untouched(out[:1])


@pytest.mark.parametrize("scope", ["shared", "local.fragment", "local"])
@pytest.mark.parametrize("n", [0, 70])
def test_overlapping_slices_of_run_time_length(build, device, scope, n):
    @T.prim_func
    def kernel(x: T.Tensor(96, "int32"), out: T.Tensor(96, "int32"), n: T.int32):
        with T.Kernel(1, threads=1 if scope == "local" else 32):
            tile = T.alloc_buffer(96, "int32", scope)
            T.copy(x, tile)
            T.copy(tile[0:n], tile[1 : n + 1])
            T.copy(tile, out)

    x, out = torch.arange(96, dtype=torch.int32), poisoned(96, "int32", device)
    build(kernel)(guarded(x, device), out, n)
    assert_exact(out, torch.cat([x[:1], x[:n], x[n + 1 :]]))


def test_a_slice_tells_its_buffer_and_its_ranges(build, device):
    def shifted(box):
        """As libraries do, to wrap an operation."""
        plane, rows, columns = box.region
        assert (plane.extent, rows.extent, columns.min, columns.extent) == (1, 2, 0, 8)
        return box.buffer[plane.min, rows.min + 1 : rows.min + 1 + rows.extent, :]

    @T.prim_func
    def kernel(x: T.Tensor((2, 6, 8)), out: T.Tensor((2, 2, 8))):
        with T.Kernel(2, threads=32) as block:
            T.copy(shifted(x[1, block * 2 : block * 2 + 2, :]), out[block, :, :])

    x, out = torch.arange(96.0).view(2, 6, 8), poisoned((2, 2, 8), "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x[1, 1:5].view(2, 2, 8))


def test_narrowing_within_shared_memory_has_no_bank_conflict(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((16, 256), "int32"), gains: T.Tensor(256, "int32"), out: T.Tensor((16, 256), "int8")):
        with T.Kernel(1, threads=128):
            wide, row = T.alloc_shared((16, 256), "int32"), T.alloc_shared(256, "int32")
            narrow = T.alloc_shared((16, 256), "int8")
            T.copy(x, wide)
            T.copy(gains, row)
            for i, j in T.Parallel(16, 256):
                narrow[i, j] = wide[i, j] * row[j]
            T.copy(narrow, out)

    x, gains, out = whole((16, 256), "int32", 11), whole((256,), "int32", 11), poisoned((16, 256), "int8", device)
    compiled = build(kernel)
    compiled(guarded(x, device), guarded(gains, device), out)
    assert_exact(out, x * gains)
    assert "conflict in wide" not in compiled.explain() and "conflict in row" not in compiled.explain()


@pytest.mark.parametrize("columns", [576, 592])  # a thread takes 36 vectors, or a prime number of them
def test_a_copy_that_takes_each_thread_many_trips(build, device, columns):
    @T.prim_func
    def kernel(x: T.Tensor((70, columns), "float32"), out: T.Tensor((70, columns), "bfloat16")):
        with T.Kernel(2, threads=128) as b:
            T.copy(x[b * 64 : b * 64 + 64, :], out[b * 64 : b * 64 + 64, :])

    x, out = whole((70, columns), "float32", 100), poisoned((70, columns), "bfloat16", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x)
