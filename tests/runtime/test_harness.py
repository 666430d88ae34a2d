"""The conformance suite's helpers must be able to fail."""

import shutil
import subprocess
import sys

import pytest
import torch

from tilecore_conformance import conftest
from tilecore_conformance.harness import assert_close, assert_exact, assert_untouched, guarded, poisoned


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "float8_e4m3fn", "bfloat16", "float64"])
def test_unwritten_and_stray_elements_are_seen(dtype):
    ones = torch.ones(2, 3)
    for offset, side in (-1, "before"), (6, "after"):
        out = poisoned((2, 3), dtype, "cpu")
        assert_untouched(out)
        out[0] = ones[0].to(out.dtype)
        assert_untouched(out[1])
        with pytest.raises(AssertionError, match="3 of 6 elements are wrong"):
            assert_exact(out, ones)
        with pytest.raises(AssertionError, match="should be left alone"):
            assert_untouched(out[:, 1])
        assert_exact(out.copy_(ones), ones)
        out.as_strided((1,), (1,), out.storage_offset() + offset).copy_(ones[0, :1])
        with pytest.raises(AssertionError, match=side):
            assert_exact(out, ones)


def test_comparisons_round_nothing():
    for found, expected in [
        (torch.tensor([2**60 + 1]), [2**60]),
        (torch.tensor([0.1]), [0.1]),
        (torch.tensor([float("nan")]), [0.0]),
        (torch.zeros(1), [[0.0]]),
    ]:
        with pytest.raises(AssertionError):
            assert_exact(found, expected)
    assert_close(guarded(torch.tensor([0.1, float("nan")]), "cpu"), [0.1, float("nan")], rtol=1e-6, atol=0)


def test_the_table_under_xdist(tmp_path):
    shutil.copy(conftest.__file__, tmp_path)
    (tmp_path / "test_area.py").write_text(
        "import pytest\n"
        "def test_passes(device): assert device\n"
        "def test_fails(target): assert not target\n"
        "@pytest.mark.needs('tcgen05')\n"
        "def test_skips(build): assert not build\n"
    )
    command = [sys.executable, "-m", "pytest", "-n", "1", "--target", "sm_90"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    where = "(emulated|hardware)"
    pytest.LineMatcher(output.splitlines()).re_match_lines(["area +cuda_sm90", f"area +1 {where}, 1 FAILED, 1 skipped"])
