"""Kernels that may start while the one before them on the stream is still running."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole


def chained(waits_in_the_loop):
    """The first kernel lets the second start at once, and takes its time to write what that one multiplies."""

    @T.prim_func
    def kernel(
        a: T.Tensor((64, 128), "float16"),
        b: T.Tensor((128, 64), "float16"),
        delay: T.int32,
        middle: T.Tensor((64, 128), "float16"),
        c: T.Tensor((64, 64)),
    ):
        with T.Kernel(1):
            T.pdl_trigger()
            value = T.alloc_var("float32", init=0)
            for _ in range(delay):
                value = value * 0.5 + 1  # it ends at 2
            for i, j in T.Parallel(64, 128):
                middle[i, j] = a[i, j] * value
        with T.Kernel(1):
            a_tile, b_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            accumulator = T.alloc_fragment((64, 64), "float32")
            T.clear(accumulator)
            if not waits_in_the_loop:
                T.pdl_sync()
            for step in T.Pipelined(4, num_stages=2):
                if waits_in_the_loop:
                    T.pdl_sync()
                T.copy(middle[0, step * 32], a_tile)
                T.copy(b[step * 32, 0], b_tile)
                T.gemm(a_tile, b_tile, accumulator)
            T.copy(accumulator, c)

    return kernel


@pytest.mark.smoke
@pytest.mark.parametrize("waits_in_the_loop", [False, True])
@pytest.mark.calls("pdl_sync")
def test_loads_that_run_ahead_stay_behind_the_wait(build, device, waits_in_the_loop):
    kernel, a, b = build(chained(waits_in_the_loop)), whole((64, 128), "float16"), whole((128, 64), "float16", seed=1)
    for _ in range(3 if device == "cuda" else 1):  # the first call is too slow for the two to overlap
        middle, c = poisoned((64, 128), "float16", device), poisoned((64, 64), "float32", device)
        kernel(guarded(a, device), guarded(b, device), 200_000 if device == "cuda" else 40, middle, c)
        assert_exact(c, 2 * a.float() @ b.float())


@pytest.mark.needs("griddepcontrol")
@pytest.mark.parametrize("options", [{}, {"tl.disable_warp_specialized": True}], ids=["producer", "stages"])
def test_the_wait_comes_before_every_load(build, options):
    *_, second = build(chained(True), pass_configs=options).get_kernel_source().split("__global__")
    loads = (second.find(name) for name in ("tma_load", "copy_async"))
    assert 0 < second.index("grid_dependency_wait") < min(place for place in loads if place > 0)


@pytest.mark.needs("griddepcontrol")
def test_what_the_previous_kernel_writes_is_not_read_as_constant(build, machine_code):
    def doubling(waits):
        @T.prim_func
        def kernel(a: T.Tensor((512,)), out: T.Tensor((512,))):
            with T.Kernel(1):
                if waits:
                    T.pdl_sync()
                for i in T.Parallel(512):
                    out[i] = a[i] * 2

        return machine_code(build(kernel))

    ordinary, early = doubling(False), doubling(True)
    assert ".CONSTANT" in ordinary and ".CONSTANT" not in early
    assert early.index("ACQBULK") < early.index("LDG")


@pytest.mark.needs("griddepcontrol")
def test_a_wide_load_stays_behind_a_wait_in_its_own_loop(build):
    @T.prim_func
    def kernel(a: T.Tensor(512), out: T.Tensor(512)):
        with T.Kernel(1):
            for i in T.Parallel(512):
                T.pdl_sync()
                out[i] = a[i]

    ptx = build(kernel).get_ptx()
    assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global")


@pytest.mark.needs("griddepcontrol")
def test_a_tile_in_global_memory_is_not_written_while_the_previous_kernel_runs(build, device):
    """The second call's workspace is likely to be the freed memory that the first still has to read."""
    if device != "cuda":
        pytest.skip("only a GPU runs two kernels at once")

    @T.prim_func
    def slow_copy(x: T.Tensor(128 * 128), delay: T.int32, y: T.Tensor(128 * 128)):
        with T.Kernel(1):
            T.pdl_trigger()
            value = T.alloc_var("float32", init=0)
            for _ in range(delay):
                value = value * 0.5 + 1  # it ends at 2
            for i in T.Parallel(128 * 128):
                y[i] = x[i] * value

    @T.prim_func
    def evicting(w: T.Tensor((128, 128)), rows: T.Tensor(128, "int32"), out: T.Tensor(128)):
        with T.Kernel(1, threads=256):
            weights, large = T.alloc_fragment((128, 128), "float32"), T.alloc_shared((384, 128), "float32")
            T.copy(w, weights)
            if T.get_thread_binding() == 0:
                weights[0, 0] = 7
            T.pdl_sync()
            T.fill(large, 1)
            for j in T.Parallel(128):
                out[j] = weights[rows[j], j] + large[rows[j], j]

    first, second = build(slow_copy), build(evicting)
    assert "weights does not fit shared memory" in second.explain()
    w, rows = torch.full((128, 128), 7.0, device=device), torch.zeros(128, dtype=torch.int32, device=device)
    for _ in range(3):
        y, out = poisoned(128 * 128, "float32", device), poisoned(128, "float32", device)
        first(torch.ones(128 * 128, device=device), 200_000, y)
        second(w, rows, out)
        assert_exact(y, [2] * (128 * 128))
        assert_exact(out, [8] * 128)
