"""Scans, reducers, and the reductions that each thread does for itself."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_close, assert_exact, guarded, poisoned


def integers(*shape):
    return torch.randint(-40, 40, shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32)


@pytest.mark.parametrize(
    "shape, dim, threads, scope",
    [
        pytest.param((300,), 0, 128, "shared", marks=pytest.mark.smoke),
        ((5, 64), -1, 32, "fragment"),
        ((37, 40), 0, 24, "shared"),
        ((3, 10, 4), 1, 64, "fragment"),
        ((8, 512), 1, 128, "shared"),
        ((4100,), 0, 64, "shared"),
        ((2, 333), 1, 32, "shared"),
    ],
)
def test_scans(build, device, shape, dim, threads, scope):
    allocate = T.alloc_shared if scope == "shared" else T.alloc_fragment

    @T.prim_func
    def kernel(x: T.Tensor(shape, "int32"), out: T.Tensor((3, *shape), "float32")):
        with T.Kernel(1, threads=threads):
            tile, other = allocate(shape, "int32"), allocate(shape, "float32")
            T.copy(x, tile)
            T.cumsum(tile, other, dim=dim, reverse=True)
            T.copy(other, out[0])
            T.cummax(tile, other, dim)
            T.copy(other, out[1])
            T.cumsum(tile, dim=dim)
            T.copy(tile, out[2])

    x, out = integers(*shape), poisoned((3, *shape), "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, torch.stack([x.flip(dim).cumsum(dim).flip(dim), x.cummax(dim).values, x.cumsum(dim)]))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_running_sum_of_positive_floats_never_falls(build, device, dtype, reverse):
    @T.prim_func
    def kernel(x: T.Tensor((4, 1000), dtype), out: T.Tensor((4, 1000), dtype)):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((4, 1000), dtype)
            T.copy(x, tile)
            T.cumsum(tile, dim=1, reverse=reverse)
            T.copy(tile, out)

    x = torch.rand(4, 1000, dtype=getattr(torch, dtype), generator=torch.Generator().manual_seed(0)) ** 40
    out = poisoned(x.shape, dtype, device)
    build(kernel)(guarded(x, device), out)
    x, found = (each.cpu().flip([1] * reverse) for each in (x, out))
    assert_close(found, x.double().cumsum(1), rtol=1e-5, atol=1e-30)
    assert (found.diff() >= 0).all()


@pytest.mark.parametrize("threads", [48, 128])
def test_reducers_in_the_old_form(build, device, threads):
    @T.prim_func
    def kernel(x: T.Tensor((12, 60), "int32"), out: T.Tensor((3, 12), "int32")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_fragment((12, 20), "int32")
            sums = T.alloc_reducer(12, "int32", replication="all")
            peaks = T.alloc_reducer(12, "int32", op="max", replication="none")
            T.clear(sums)
            T.fill(peaks, T.min_value("int32"))
            for step in T.Pipelined(3, num_stages=2):
                T.copy(x[0, step * 20], tile)
                for i, j in T.Parallel(12, 20):
                    sums[i] += tile[i, j]
                    if j < 12:
                        peaks[j] = T.max(peaks[j], tile[i, j])
            T.finalize_reducer(sums)
            T.finalize_reducer(peaks)
            T.copy(sums, out[0, :])
            T.copy(peaks, out[1, :])
            for i in T.Parallel(12):
                sums[i] += 1
                out[2, i] = sums[i]

    x, out = integers(12, 60), poisoned((3, 12), "int32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, torch.stack([x.sum(1), x.view(36, 20).amax(0)[:12], x.sum(1) + 1]))


def test_an_update_of_a_reducer_may_have_several_terms(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((3, 200), "int32"), out: T.Tensor(2, "int64")):
        with T.Kernel(1, threads=64):
            total, peak = T.alloc_reducer(1, "int64"), T.alloc_reducer(1, "int32", op="max")
            T.clear(total)
            T.reducer_init(peak)
            for j in T.Parallel(200):
                total[0] = x[0, j] + total[0] - x[1, j] + x[2, j]
                peak[0] = T.max(x[0, j] - 50, T.max(peak[0], x[1, j] - 90))
            T.finalize_reducer(total, out[0:1])
            T.finalize_reducer(peak, out[1:2])

    x, out = integers(3, 200), poisoned(2, "int64", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, [int((x[0] - x[1] + x[2]).sum()), int(max(x[0].max() - 50, x[1].max() - 90))])


@pytest.mark.parametrize("update", [lambda r: T.int32(r + 0.5), lambda r: T.float16(r) + 1, lambda r: 1 - r])
def test_what_is_no_plain_update_of_a_reducer_is_refused(update):
    with pytest.raises(ProgramError, match="total is a 'sum' reducer"):

        @T.prim_func
        def kernel(out: T.Tensor(1)):
            with T.Kernel(1):
                total = T.alloc_reducer(1, "float32")
                T.clear(total)
                for _ in T.Parallel(200):
                    total[0] = update(total[0])


def test_reducers_in_the_new_form(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((3, 4, 10), "int32"), out: T.Tensor((6, 4), "int32")):
        with T.Kernel(1, threads=64):
            result = T.alloc_fragment(4, "int32")
            for row, op in enumerate(["sum", "min", "bitand", "bitor", "bitxor"]):
                reducer = T.alloc_reducer(4, "int32", op)
                T.reducer_init(reducer, 100 if op == "sum" else None)
                for i, j, k in T.Parallel(3, 4, 10):
                    T.reducer_update(reducer[j], x[i, j, k] << j if op != "bitand" else x[i, j, k] | 5 << j)
                T.finalize_reducer(reducer, result)
                T.copy(result, out[row, :])
            histogram = T.alloc_reducer(4, "int32")
            T.reducer_init(histogram)
            for i, j, k in T.Parallel(3, 4, 10):
                T.reducer_update(histogram[x[i, j, k] % 4], 1)
                T.reducer_update(histogram[0], 1000)
            T.finalize_reducer(histogram, result)
            T.copy(result, out[5, :])

    x, out = integers(3, 4, 10), poisoned((6, 4), "int32", device)
    build(kernel)(guarded(x, device), out)
    for j in range(4):
        items, both, either, odd = [n << j for n in x[:, j].flatten().tolist()], -1, 0, 0
        for item in items:
            both, either, odd = both & (item >> j | 5 << j), either | item, odd ^ item
        count = int((x % 4 == j).sum()) + 120000 * (j == 0)
        assert_exact(out[:, j], [100 + sum(items), min(items), both, either, odd, count])


def test_reductions_by_each_thread(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((32, 6), "int32"), out: T.Tensor((32, 12), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            own, result = T.alloc_local(6, "int32"), T.alloc_var("int32")
            T.copy(x[t, 0], own)
            reductions = [T.reduce_sum, T.reduce_abssum, T.reduce_max, T.reduce_min, T.reduce_absmax]
            for column, reduce in enumerate([*reductions, T.reduce_bitand, T.reduce_bitor, T.reduce_bitxor]):
                reduce(own, result)
                out[t, column] = result
            T.cumsum(own)
            T.reduce_max(own, result, clear=False)
            out[t, 8] = result
            flags = T.alloc_shared((32, 6), "bool")
            for i, j in T.Parallel(32, 6):
                flags[i, j] = x[i, j] > 0
            out[t, 9], out[t, 10] = T.any_of(flags[t, 0:2]), T.all_of(flags[31 - t, 2:4])
            for i in T.Parallel(32):
                T.reduce_sum(x[i, 1:5], out[i, 11])

    x, out = integers(32, 6), poisoned((32, 12), "int32", device)
    build(kernel)(guarded(x, device), out)
    a, b, c, d, e, f = x.T
    odd = a ^ b ^ c ^ d ^ e ^ f
    expected = [x.sum(1), x.abs().sum(1), x.amax(1), x.amin(1), x.abs().amax(1), a & b & c & d & e & f]
    expected += [a | b | c | d | e | f, odd, torch.maximum(x.cumsum(1).amax(1), odd)]
    expected += [(a > 0) | (b > 0), ((c > 0) & (d > 0)).flip(0), b + c + d + e]
    assert_exact(out, torch.stack([column.long() for column in expected], 1))


@pytest.mark.parametrize("scope", ["shared", "local.fragment", "local"])
def test_a_result_that_overlaps_its_input(build, device, scope):
    @T.prim_func
    def kernel(x: T.Tensor((8, 8), "int32"), out: T.Tensor((8, 8), "int32")):
        with T.Kernel(1, threads=1 if scope == "local" else 32):
            tile = T.alloc_buffer((9, 8), "int32", scope)
            T.copy(x, tile[0:8, :])
            T.cumsum(tile[0:8, :], tile[1:9, :], dim=1)
            T.reduce_sum(tile[1:9, :], tile[5, :], dim=1)
            T.copy(tile[1:9, :], out)

    x, out = torch.arange(64, dtype=torch.int32).view(8, 8), poisoned((8, 8), "int32", device)
    build(kernel)(guarded(x, device), out)
    expected = x.cumsum(1)
    expected[4] = expected.sum(1)
    assert_exact(out, expected)


def test_a_reducer_is_updated_by_what_a_macro_returns(build, device):
    @T.macro
    def clipped(x):
        result = T.alloc_var("int32", init=x)
        if x < 0:
            result = 0
        return result

    @T.prim_func
    def kernel(x: T.Tensor(256, "int32"), out: T.Tensor(8, "int32")):
        with T.Kernel(1, threads=128):
            bins = T.alloc_reducer(8, "int32")
            T.clear(bins)
            for i in T.Parallel(256):
                bins[x[i] % 8] += clipped(x[i])
            T.finalize_reducer(bins, out)

    x, out = integers(256), poisoned(8, "int32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, torch.zeros(8, dtype=torch.int32).index_add(0, x % 8, x.clamp(min=0)))


def test_updates_go_on_after_a_reducer_is_finalized(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((2, 256), "int32"), out: T.Tensor((2, 8), "int32")):
        with T.Kernel(1, threads=128):
            sums = T.alloc_reducer(8, "int32")
            T.clear(sums)
            for row in [0, 1]:
                for j in T.Parallel(256):
                    sums[j // 32] += x[row, j]
                T.finalize_reducer(sums, out[row, :])

    x, out = integers(2, 256), poisoned((2, 8), "int32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.view(2, 8, 32).sum(2).cumsum(0))


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_local])
def test_magnitudes_into_an_unsigned_output(build, device, allocate):
    @T.prim_func
    def kernel(x: T.Tensor((2, 40), "int8"), out: T.Tensor((2, 2), "int64")):
        with T.Kernel(1, threads=32):
            tile, peaks, sums = allocate((2, 40), "int8"), allocate(2, "uint8"), allocate(2, "uint32")
            T.copy(x, tile)
            T.reduce_absmax(tile, peaks)
            T.reduce_abssum(tile, sums)
            T.copy(peaks, out[0, :])
            T.copy(sums, out[1, :])

    x, out = integers(2, 40), poisoned((2, 2), "int64", device)
    x[0, 7] = -128
    build(kernel)(guarded(x.to(torch.int8), device), out)
    assert_exact(out, torch.stack([x.abs().amax(1), x.abs().sum(1)]))


def test_a_store_to_each_element_of_a_finalized_reducer_keeps_its_rounding(build, device):
    @T.prim_func
    def kernel(big: T.float32, out: T.Tensor(4)):
        with T.Kernel(1, threads=32):
            sums = T.alloc_reducer(4, "float32")
            T.fill(sums, big)
            T.finalize_reducer(sums)
            for i in T.Parallel(4):
                sums[3 - i] = sums[3 - i] - big + 1
            T.copy(sums, out)

    build(kernel)(2.0**26, out := poisoned(4, "float32", device))
    assert_exact(out, [1] * 4)
