"""Memory-bound loops keep several loads in flight, with no guard or stack access between them."""

import re

import pytest
import torch

import tilecore
import tilecore.language as T
from tilecore_conformance.harness import assert_exact, poisoned, whole


def source_of(program):
    source = tilecore.compile(program, target="sm_90").get_kernel_source()
    return source[source.index('extern "C"') :]


def test_an_assumption_frees_a_loop_between_loaded_bounds_of_its_guard():
    n = T.dynamic("n")

    @T.prim_func
    def segment_sums(ends: T.Tensor(2, "int32"), x: T.Tensor(n, "float32"), out: T.Tensor(32, "float32")):
        with T.Kernel(1, threads=32):
            lane, total = T.get_thread_binding(), T.alloc_var("float32", 0)
            for i in T.serial(ends[0] + lane, ends[1], 32):
                T.assume(0 <= i < n)
                total += x[i]
            out[lane] = total

    (line,) = (line for line in source_of(segment_sums).splitlines() if "x[" in line)
    assert "?" not in line


def test_an_assumption_about_a_local_array_frees_stores_of_their_guard():
    n = T.dynamic("n")

    @T.prim_func
    def scatter(table: T.Tensor(9, "int32"), out: T.Tensor((n, 4096), "float32")):
        with T.Kernel(1, threads=64):
            rows = T.alloc_local(9, "int32")
            T.copy(table, rows)
            for k in T.serial(9):
                T.assume(0 <= rows[k] < n)
                for i in T.Parallel(4096):
                    out[rows[k], i] = k

    assert "if (" not in source_of(scatter)
    assert " 0 bytes of stack" in tilecore.compile(scatter, target="sm_90").explain()


def test_an_assumption_about_a_difference_frees_its_store_of_the_guard():
    n = T.dynamic("n")

    @T.prim_func
    def place(ends: T.Tensor((2, 32), "int32"), out: T.Tensor(n, "int32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            end, count = ends[0, lane], ends[1, lane]
            T.assume(0 <= end - count < n)
            out[end - count] = lane

    assert "if (" not in source_of(place) and "long long" not in source_of(place)


def test_a_short_dot_product_is_unrolled():
    @T.prim_func
    def dot(x: T.Tensor((32, 128), "float32"), out: T.Tensor(128, "float32")):
        with T.Kernel(1, threads=128):
            total = T.alloc_var("float32", 0)
            for k in T.serial(32):
                total += x[k, T.get_thread_binding()]
            out[T.get_thread_binding()] = total

    assert re.search(r"#pragma unroll\s+for \(int k = 0; k < 32", source_of(dot))


def test_a_loop_with_no_product_gets_a_third_stage_if_it_is_small():
    def explained(width):
        @T.prim_func
        def reverse(x: T.Tensor((999, 8, width), "float32"), out: T.Tensor((999, 8, width), "float32")):
            with T.Kernel(999, threads=128) as row:
                tile = T.alloc_shared(width, "float32")
                for step in T.Pipelined(8, num_stages=2):
                    T.copy(x[row, step, :], tile)
                    for i in T.Parallel(width):
                        out[row, step, i] = tile[width - 1 - i]

        return tilecore.compile(reverse, target="sm_80").explain()

    assert "tile, 3 deep" in explained(1024) and "tile, 2 deep" in explained(8192)


def test_a_long_copy_is_unrolled_in_batches():
    rows = T.dynamic("rows")

    @T.prim_func
    def narrow(x: T.Tensor((rows, 576), "float32"), out: T.Tensor((rows, 576), "bfloat16")):
        with T.Kernel(T.ceildiv(rows, 64), threads=128) as b:
            T.copy(x[b * 64 : b * 64 + 64, :], out[b * 64 : b * 64 + 64, :])

    assert re.search(r"batch < 3; .*\s+#pragma unroll\s+for \(int chunk = 0; chunk < 12;", source_of(narrow))


def test_a_long_loop_that_calls_a_function_stays_a_loop():
    @T.prim_func
    def tabulate(x: T.Tensor(1 << 16, "float32"), out: T.Tensor(1 << 16, "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1 << 16):
                out[i] = T.tanh(x[i])

    assert "for (int chunk = 0; chunk < 128;" in source_of(tabulate)


def summing(before=lambda flags: None, after=lambda flags: None, stages=0):
    @T.prim_func
    def kernel(x: T.Tensor((16, 1024)), flags: T.Tensor(2, "int32"), out: T.Tensor((264, 1024))):
        with T.Kernel(264) as block:
            tile, total = T.alloc_shared(1024, "float32"), T.alloc_fragment(1024, "float32")
            before(flags)
            T.clear(total)
            for step in T.Pipelined(16, num_stages=stages):
                T.copy(x[step, :], tile)
                for i in T.Parallel(1024):
                    total[i] += tile[1023 - i]
            after(flags)
            T.copy(total, out[block, :])

    return tilecore.compile(kernel, target="sm_90").explain()


def test_no_stages_are_added_where_the_program_counts_on_its_occupancy():
    assert "deepen gives" in summing()
    assert "deepen gives" not in summing(after=lambda flags: T.sync_grid())
    assert "deepen gives" not in summing(lambda flags: T.annotate_min_blocks_per_sm(4))


def product(blocks, stages, needs, cluster=1, depth=4096):
    @T.prim_func
    def kernel(
        a: T.Tensor((blocks * 64, depth), "float16"),
        b: T.Tensor((depth, 64), "float16"),
        count: T.Tensor(1, "int32"),
        out: T.Tensor((blocks * 64, 64)),
    ):
        with T.ClusterKernel(blocks, cluster_dims=cluster) as block:
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for step in T.Pipelined(depth // 64, num_stages=stages):
                T.copy(a[block * 64, step * 64], left)
                T.copy(b[step * 64, 0], right)
                T.gemm(left, right, acc)
            T.copy(acc, out[block * 64, 0])
            if needs == "grid barrier":
                T.sync_grid()
            elif needs == "own barrier":
                if T.get_thread_binding() == 0:
                    T.atomic_add(count[0], 1, memory_order="release")
                    while T.atomic_load(count[0], memory_order="acquire") < blocks:
                        pass
            elif needs == "own code":
                T.call_extern("handle", "__nanosleep", 1)
            elif needs:
                T.annotate_min_blocks_per_sm(needs)

    return kernel


def blocks_an_sm(program, target="sm_90"):
    return int(re.search(r"an SM holds (\d+) block", tilecore.compile(program, target=target).explain())[1])


@pytest.mark.parametrize("needs", ["grid barrier", "own barrier"])
def test_added_stages_leave_a_grid_that_waits_for_itself_resident(needs):
    assert blocks_an_sm(product(660, 0, needs)) >= 5
    assert blocks_an_sm(product(132, 2, needs, cluster=4)) > 1  # some SMs can be part of no cluster
    assert blocks_an_sm(product(132, 2, needs)) == 1


def test_a_call_of_the_programs_own_code_costs_no_stages():
    assert "deepen gives" in tilecore.compile(product(660, 0, "own code"), target="sm_90").explain()


def test_only_a_forced_include_hides_what_a_call_does(tmp_path):
    (header := tmp_path / "empty.h").write_text("")
    for flag, has_producer in (f"--include-path={tmp_path}", True), (f"--pre-include={header}", False):
        compiled = tilecore.compile(product(264, 2, "own code"), target="sm_90", compile_flags=[flag])
        assert ("a producer warp loads" in compiled.explain()) == has_producer


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("stages", "blocks"), [(0, 5), (2, 2), (2, 3), (2, 4)])
def test_the_blocks_that_a_product_asks_for_fit_an_sm(target, stages, blocks):
    assert blocks_an_sm(product(264, stages, blocks), target) >= blocks
    compiled = tilecore.compile(product(2, stages, blocks, depth=512), target=target)
    assert re.search(rf"__launch_bounds__\(\d+, {blocks}\)", compiled.get_kernel_source())
    a, b, out = whole((128, 512), "float16"), whole((512, 64), "float16", seed=1), poisoned((128, 64), "float32", "cpu")
    compiled(a, b, torch.zeros(1, dtype=torch.int32), out)
    assert_exact(out, a.double() @ b.double())


def test_a_product_that_asks_for_more_blocks_than_can_fit_is_told_so():
    assert "min_blocks_per_sm cannot be honoured" in tilecore.compile(product(264, 2, 12), target="sm_90").explain()


@pytest.mark.parametrize("order", ["acquire", "relaxed", "own code"])
def test_no_producer_loads_before_a_wait_for_a_flag_that_the_kernel_does_not_set(order):
    @T.macro
    def wait(flags):
        if order == "own code":
            T.import_source("__device__ void wait_for(int* flag) { while (!*(volatile int*)flag); }")
            T.call_extern("handle", "wait_for", T.address_of(flags[0]))
        else:
            while T.atomic_load(flags[0], memory_order=order) == 0:
                pass

    def answer(flags):
        T.atomic_store(flags[1], 1, memory_order="release")

    assert "a producer warp loads" in summing(after=answer, stages=2)
    assert "a producer warp loads" not in summing(wait, answer, stages=2)


def test_a_scale_that_a_vector_shares_is_loaded_and_guarded_once():
    @T.prim_func
    def unpack(
        pages: T.Tensor((4, 8, 64), "int8"),
        scales: T.Tensor((4, 8), "float16"),
        table: T.Tensor(3, "int32"),
        out: T.Tensor((3, 8, 64), "float16"),
    ):
        with T.Kernel(3, threads=32) as block:
            page = table[block]
            for i, j in T.Parallel(8, 64):
                out[block, i, j] = T.cast(pages[page, i, j], "float16") * scales[page, i]

    pages, scales, out = (
        whole((4, 8, 64), "int8"),
        whole((4, 8), "float16", seed=1),
        poisoned((3, 8, 64), "float16", "cpu"),
    )
    tilecore.compile(unpack, target="sm_90")(pages, scales, torch.tensor([3, 4, 0], dtype=torch.int32), out)
    full = pages * scales[..., None]
    assert_exact(out, torch.stack([full[3], torch.zeros(8, 64), full[0]]))
    (line,) = (line for line in source_of(unpack).splitlines() if "scales[" in line)
    assert "[v]" not in line


def test_only_the_last_chunk_of_a_ragged_tile_is_guarded():
    @T.prim_func
    def double(x: T.Tensor(1001, "float32"), out: T.Tensor(1001, "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1001):
                out[i] = 2 * x[i]

    x, out = whole((1001,), "float32"), poisoned(1001, "float32", "cpu")
    tilecore.compile(double, target="sm_90")(x, out)
    assert_exact(out, 2 * x)
    (line,) = (line for line in source_of(double).splitlines() if " x[" in line)
    assert "chunk < 7 || " in line


def test_a_named_index_costs_a_long_loop_no_barrier():
    @T.prim_func
    def count(out: T.Tensor((300, 1024), "int32")):
        with T.Kernel(1, threads=512):
            for step in T.serial(300):
                for j in T.Parallel(1024):
                    column = 1023 - j
                    out[step, column] = step

    out = poisoned((300, 1024), "int32", "cpu")
    tilecore.compile(count, target="sm_90")(out)
    assert_exact(out, torch.arange(300)[:, None].expand(300, 1024))
    assert "__syncthreads" not in source_of(count)


def test_the_else_of_a_concatenation_needs_no_guard():
    @T.prim_func
    def join(x: T.Tensor(100, "float32"), y: T.Tensor(28, "float32"), out: T.Tensor(128, "float32")):
        with T.Kernel(1, threads=128):
            at = T.get_thread_binding()
            out[at] = x[at] if at < 100 else y[at - 100]

    x, out = whole((128,), "float32"), poisoned(128, "float32", "cpu")
    tilecore.compile(join, target="sm_90")(x[:100].clone(), x[100:].clone(), out)
    assert_exact(out, x)
    assert source_of(join).count("?") == 1


def test_eight_bools_are_stored_from_registers():
    @T.prim_func
    def compare(x: T.Tensor((2, 2048), "float16"), out: T.Tensor(2048, "bool")):
        with T.Kernel(1, threads=256):
            for i in T.Parallel(2048):
                out[i] = x[0, i] > x[1, i]

    assert " 0 bytes of stack" in tilecore.compile(compare, target="sm_90").explain()
