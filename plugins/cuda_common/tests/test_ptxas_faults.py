"""The machine code is built from the repaired PTX. The conformance suite checks its values, on a GPU."""

import pytest

from tilecore.target import Options
from tilecore_cuda_common import nvrtc


def assembled(value):
    text = f'extern "C" __global__ void f(int *x, short *y) {{ x[0] = {value}; }}'
    return nvrtc.nvrtc_for((9, 0)).assemble(text, (9, 0), Options())


@pytest.mark.parametrize(
    ("value", "is_repaired"),
    [("max(max(x[1], -x[2]), x[3])", True), ("(short)-y[1]", True), ("x[1] - x[2]", False)],
)
def test_only_ptx_at_risk_is_assembled_again(value, is_repaired):
    binary = assembled(value)
    assert ("neg.s" not in binary.ptx) == (b"tilecore_ptx_start" in binary.cubin) == is_repaired
    assert binary.registers("f")
