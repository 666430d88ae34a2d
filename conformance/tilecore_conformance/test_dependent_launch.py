"""Kernels that may start while the one before them on the stream is still running."""

import pytest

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
