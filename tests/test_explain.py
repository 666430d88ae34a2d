"""What a kernel shows of its banks and its layouts."""

import re
import warnings
from xml.etree import ElementTree

import pytest

import tilecore
import tilecore.language as T
from tilecore.errors import ArgumentError, TilecoreWarning
from tilecore_conformance.kernels import attention, matmul


@pytest.mark.parametrize(("stride", "ways"), [(1, None), (2, 2), (3, None), (8, 8), (32, 32), (0, None)])
def test_bank_conflicts(stride, ways):
    @T.prim_func
    def kernel(x: T.Tensor((1024,)), out: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((1024,), "float32")
            T.copy(x, tile)
            out[T.get_thread_binding()] = tile[T.get_thread_binding() * stride]

    found = re.findall(
        r"\* stride\]\n  banks: (\d+)-way conflict in tile", report := tilecore.compile(kernel).explain()
    )
    assert found == ([str(ways)] if ways else [])
    assert report.count("banks:") == len(found)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_tiles_of_products_have_no_conflicts(target):
    for program in matmul(256, 256, 256), attention(1, 256, 64, True):
        assert "banks:" not in tilecore.compile(program, target=target).explain()


def test_a_picture_of_an_accumulator(tmp_path):
    kernel = tilecore.compile(matmul(64, 32, 64, tile=(64, 32, 32), threads=128), target="sm_90")
    kernel.draw_layout("acc").save(tmp_path / "acc.svg")
    cells = [int(cell[2].text) for cell in ElementTree.parse(tmp_path / "acc.svg").getroot()[1:]]
    assert cells == [row // 16 * 32 + row % 8 * 4 + column % 8 // 2 for row in range(64) for column in range(32)]
    with pytest.raises(ArgumentError, match="they are: acc"):
        kernel.draw_layout("xs")


def test_a_name_that_turns_nothing_off_is_reported():
    def explained(*names, target="sm_90"):
        return tilecore.compile(
            matmul(256, 256, 256), target=target, pass_configs={"tilecore.disable": names}
        ).explain()

    with pytest.warns(TilecoreWarning, match="'cluster' turns nothing off; did you mean 'clusters'"):
        assert "in clusters" in explained("cluster")
    with warnings.catch_warnings(action="error"):
        assert "nothing off" not in explained("clusters", "deepen")
        assert "'clusters' turned nothing off" in explained("clusters", target="sm_80")
