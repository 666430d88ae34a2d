"""Gathers within gathers: each level is guarded, and adds the same amount of code."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded


def chase(depth, form):
    def followed(links, index):
        for _ in range(depth):
            index = links[index]
        return index

    @T.prim_func
    def main(links: T.Tensor((32,), "int32"), out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                if form == "plain":
                    out[i] = followed(links, i)
                elif form == "chosen":
                    out[i] = followed(links, i) if i % 2 == 0 else -1
                else:
                    start = T.alloc_var("int32", init=i)
                    while followed(links, start) % 2 == 1:
                        start += 1
                    out[i] = start

    return main


@pytest.mark.parametrize("form", ["plain", "chosen", "searched"])
def test_a_chain_of_links(build, device, form):
    links = [7 * i % 37 - (i == 9) * 50 for i in range(32)]

    def followed(index):
        for _ in range(12):
            index = links[index] if 0 <= index < 32 else 0
        return index

    def searched(start):
        return next((each for each in range(start, 32) if followed(each) % 2 == 0), 32)

    assert followed(32) % 2 == 0  # so that the search ends
    expected = {"plain": followed, "chosen": lambda i: -1 if i % 2 else followed(i), "searched": searched}[form]
    short, long = (build(chase(depth, form), out_idx=1) for depth in (6, 12))
    assert_exact(long(guarded(torch.tensor(links, dtype=torch.int32), device)), [expected(i) for i in range(32)])
    assert len(long.get_kernel_source()) < 3 * len(short.get_kernel_source())
