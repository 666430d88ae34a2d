"""A long run of products that Python expands costs no more code than a short one."""

import pytest

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole


def expanded(steps, own_tiles):
    @T.prim_func
    def main(a: T.Tensor((64, 1280), "float16"), b: T.Tensor((1280, 64), "float16"), c: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tiles = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for k in steps:
                left = T.alloc_shared((64, 32), "float16") if own_tiles else tiles[0]
                T.copy(a[0, k * 32], left)
                T.copy(b[k * 32, 0], tiles[1])
                T.gemm(left, tiles[1], total)
            T.copy(total, c)

    return main


@pytest.mark.parametrize(("stride", "own_tiles"), [(1, False), (7, True)])
def test_expanded_copies_and_products(build, device, stride, own_tiles):
    steps = [k * stride % 37 for k in range(36)]
    short, long = (build(expanded(each, own_tiles), out_idx=2) for each in (steps[:18], steps))
    a, b = whole((64, 1280), "float16"), whole((1280, 64), "float16", seed=1)
    expected = sum(a.float().split(32, 1)[k] @ b.float().split(32)[k] for k in steps)
    assert_exact(long(guarded(a, device), guarded(b, device)), expected)
    assert long.get_ir().count("\n") == short.get_ir().count("\n")


@pytest.mark.parametrize("keeps_sums", [False, True])
def test_expanded_products_in_a_loop_have_an_accumulator_each(build, device, keeps_sums):
    @T.prim_func
    def main(a: T.Tensor((3, 16, 16, 16), "float16"), out: T.Tensor((3, 16, 16, 16))):
        with T.Kernel(1, threads=32):
            tile, sums = T.alloc_shared((16, 16), "float16"), [T.alloc_fragment((16, 16), "float32") for _ in [0] * 16]
            for step in T.serial(3):
                for head, own in enumerate(sums):
                    T.copy(a[step, head, :, :], tile)
                    T.gemm(tile, tile, own, clear_accum=step == 0 if keeps_sums else True)
                    T.copy(own, out[step, head, :, :])

    a, kernel = whole((3, 16, 16, 16), "float16"), build(main)
    kernel(guarded(a, device), out := poisoned((3, 16, 16, 16), "float32", device))
    squares = a.float() @ a.float()
    assert_exact(out, squares.cumsum(0) if keeps_sums else squares)
    assert ("rolled into a loop" in kernel.explain()) != keeps_sums
