"""The machine code is built from the repaired PTX. The conformance suite checks its values, on a GPU."""

import pytest

from tilecore.target import Options
from tilecore_cuda_common import nvrtc, ptxas_faults


def assembled(value, *flags):
    text = f'extern "C" __global__ void f(int *x, short *y) {{ x[0] = {value}; }}'
    return nvrtc.nvrtc_for((9, 0)).assemble(text, (9, 0), Options(compile_flags=flags))


@pytest.mark.parametrize(
    ("value", "is_repaired"),
    [("max(max(x[1], -x[2]), x[3])", True), ("(short)-y[1]", True), ("x[1] - x[2]", False)],
)
def test_only_ptx_at_risk_is_assembled_again(value, is_repaired):
    binary = assembled(value)
    assert "neg.s" not in binary.ptx and (b"tilecore_ptx_start" in binary.cubin) == is_repaired
    assert binary.registers("f")


@pytest.mark.parametrize("flag", ["-lineinfo", "-G"])
def test_debug_flags_survive(flag):
    assert b"tilecore_ptx_start" in assembled("-x[1]", flag).cubin


def test_an_instruction_under_a_predicate_is_left_whole():
    ptx = "\n\t@%p1 neg.s32 %r1, %r1;"
    assert ptxas_faults.repaired(ptx) == ptx
