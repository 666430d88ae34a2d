"""A shared tile gives the same results whether or not the compiler keeps it in registers."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole


@pytest.mark.parametrize(
    ("use", "in_registers"),
    [
        ("own", {"key", "products"}),
        ("transposed", {"key"}),
        ("shifted", {"products"}),
        ("staged", {"products"}),
        ("by a thread", set()),
    ],
)
def test_scores_of_keys_that_are_loaded_one_at_a_time(build, device, target, use, in_registers):
    @T.prim_func
    def main(
        query: T.Tensor((32, 32), "float32"), keys: T.Tensor((5, 32), "float32"), out: T.Tensor((5, 32), "float32")
    ):
        with T.Kernel(1, threads=128):
            key, products = T.alloc_shared(32, "float32"), T.alloc_shared((32, 32), "float32")
            held, scores = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment(32, "float32")
            T.copy(query, held)
            for k in T.Pipelined(5, num_stages=2 * (use == "staged")):
                T.copy(keys[k, :], key)
                for i, j in T.Parallel(32, 32):
                    place = (j, i) if use == "transposed" else (i, j)
                    products[place] = held[i, j] * key[(j + 1) % 32 if use == "shifted" else j]
                T.reduce_sum(products, scores, dim=int(use != "transposed"))
                T.copy(scores, out[k, :])
            if use == "by a thread" and T.get_thread_binding() == 3:
                out[4, 0] = products[0, 0]

    query, keys = whole((32, 32), "float32"), whole((5, 32), "float32", seed=1)
    kernel, out = build(main), poisoned((5, 32), "float32", device)
    kernel(guarded(query, device), guarded(keys, device), out)
    expected = torch.roll(keys, -(use == "shifted"), 1) @ query.T
    if use == "by a thread":
        expected[4, 0] = query[0, 0] * keys[4, 0]
    assert_exact(out, expected)
    found = {name for name in ("key", "products") if f"{name} is kept in registers" in kernel.explain()}
    assert found == (in_registers if target.warp_size > 1 else set())


def test_a_tile_that_a_loop_of_run_time_length_reads(build, device):
    @T.prim_func
    def main(x: T.Tensor(64, "float32"), n: T.int32):
        with T.Kernel(1, threads=32):
            held, most = T.alloc_fragment(64, "float32"), T.alloc_shared(1, "float32")
            tile = T.alloc_shared(64, "float32")
            T.copy(x, held)
            T.copy(x, tile)
            T.reduce_max(held, most)
            for i in T.Parallel(n):
                tile[i] -= most[0]
            T.copy(tile, x)

    build(main)(x := guarded(torch.arange(64.0), device), 40)
    assert_exact(x, torch.arange(64) - 63 * (torch.arange(64) < 40))


def test_a_tile_that_stands_for_both_rows_and_columns_stays_shared(build, device):
    @T.prim_func
    def main(x: T.Tensor((32, 32), "float32"), out: T.Tensor(32, "float32")):
        with T.Kernel(1, threads=128):
            row, sums = T.alloc_shared(32, "float32"), T.alloc_fragment(32, "float32")
            products = T.alloc_fragment((32, 32), "float32")
            T.fill(row, 1)
            for _ in T.serial(2):
                for i, j in T.Parallel(32, 32):
                    products[i, j] = row[i] * x[i, j]
                T.reduce_sum(products, sums, dim=0)
                T.copy(sums, row)
            T.copy(sums, out)

    x, kernel, out = whole((32, 32), "float32"), build(main), poisoned(32, "float32", device)
    kernel(guarded(x, device), out)
    assert_exact(out, torch.ones(32) @ x @ x)
    assert "row is kept in registers" not in kernel.explain()


@pytest.mark.parametrize("trips", [0, 5])
@pytest.mark.parametrize("way", ["plain", "masked", "masked after a store", "reads a neighbour"])
def test_a_loop_that_accumulates_into_a_shared_element(build, device, target, way, trips):
    @T.prim_func
    def kernel(x: T.Tensor((8, 64), "int32"), count: T.int32, out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            sums, j = T.alloc_shared((2, 64), "int32"), T.get_thread_binding()
            T.fill(sums, 1)
            T.sync_threads()
            if way == "masked after a store":
                sums[0, j] = 1
            for i in T.serial(count):
                if way == "plain":
                    sums[0, j] += x[i, j]
                elif way == "reads a neighbour":
                    sums[0, j] += x[i, j] * sums[i % 2, j]
                elif i <= j:
                    sums[0, j] += x[i, j]
            out[j] = sums[0, 63 - j]

    x, out, built = whole((8, 64), "int32"), poisoned(64, "int32", device), build(kernel)
    built(guarded(x, device), trips, out)
    expected = torch.ones(64, dtype=torch.int32)
    for i in range(trips):
        factor = torch.arange(64) >= i if "masked" in way else 1 if way == "plain" or i % 2 else expected
        expected = expected + x[i] * factor
    assert_exact(out, expected.flip(0))
    if target.warp_size > 1:
        assert ("sums_element" in built.get_kernel_source()) == (way in ("plain", "masked after a store"))


def test_a_row_s_value_that_a_serial_loop_works_out_stays_shared(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((16, 64), "int32"), out: T.Tensor((16, 64), "int32")):
        with T.Kernel(1, threads=64):
            tile, top = T.alloc_shared((16, 64), "int32"), T.alloc_shared(16, "int32")
            T.copy(x, tile)
            for i in T.Parallel(16):
                top[i] = -99
                for j in T.serial(64):
                    top[i] = T.max(top[i], tile[i, j])
            for i, j in T.Parallel(16, 64):
                tile[i, j] -= top[i]
            T.copy(tile, out)

    x, out, built = whole((16, 64), "int32", 50), poisoned((16, 64), "int32", device), build(kernel)
    built(guarded(x, device), out)
    assert_exact(out, x - x.amax(1, keepdim=True))
    assert "top is kept in registers" not in built.explain()
