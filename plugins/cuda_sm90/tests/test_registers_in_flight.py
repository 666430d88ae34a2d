"""The machine code leaves a WGMMA's registers alone while they are needed. The emulator cannot see what ptxas does."""

import os
import re

import pytest

import tilecore
from tilecore_conformance.generator.policies import forcing
from tilecore_conformance.kernels import attention, chained, discarded_sums, layer
from tilecore_cuda_common.nvrtc import disassembler

pytestmark = pytest.mark.skipif(not disassembler() and not os.environ.get("CI"), reason="needs a disassembler")


def touched_in_flight(sass):
    """The instructions that, on some path, name a register of a product that no wait has covered yet."""
    code, labels = [], {}
    for line in sass.splitlines():
        if found := re.match(r"\s*/\*(\w+)\*/\s+(.*?)\s*;", line):
            labels[f"0x{int(found[1], 16):x}"] = len(code)
            code.append(found[2])
        elif found := re.match(r"\s*(\.L_\w+):", line):
            labels[found[1]] = len(code)
    assert any("GMMA" in text for text in code)
    paths, seen, touched = [(0, (), frozenset())], set(), set()
    while paths:
        at, groups, uncommitted = path = paths.pop()
        if path in seen or at == len(code):
            continue
        seen.add(path)
        text = code[at]
        if found := re.search(r"GMMA\.64x(\d+)\S* R(\w+),", text):
            if found[2] != "Z":
                uncommitted |= set(range(int(found[2]), int(found[2]) + int(found[1]) // 2))
            if "gsb0" in text:
                groups, uncommitted = (*groups, uncommitted)[-4:], frozenset()
        elif found := re.search(r"DEPBAR.LE gsb0, 0x(\d)", text):
            groups = groups[max(len(groups) - int(found[1]), 0) :]
        elif uncommitted.union(*groups).intersection(map(int, re.findall(r"\bR(\d+)", text))):
            touched.add(text)
        if found := re.search(r"BRA.*?(\.L_\w+|0x\w+)", text):
            paths.append((labels[found[1]], groups, uncommitted))
        if not re.match(r"BRA [`0]|EXIT", text):
            paths.append((at + 1, groups, uncommitted))
    return touched


def test_the_check_finds_a_register_that_is_lent_out():
    lines = "HGMMA.64x8x16.F32 R24, gdesc[UR4], RZ, !UPT, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x{}", "MOV R27, RZ", "EXIT"
    sass = "".join(f"/*{16 * number:04x}*/ {line} ;\n" for number, line in enumerate(lines))
    assert touched_in_flight(sass.format(1)) == {"MOV R27, RZ"}
    assert not touched_in_flight(sass.format(0))


def test_sums_that_the_next_iteration_clears():
    last_step = discarded_sums(507, 2, "bfloat16", lambda step: True)
    with forcing(["multicast", "alone"]):
        kernel = tilecore.compile(last_step, target="sm_90", pass_configs={"tilecore.persistent_blocks": 2})
    assert not touched_in_flight(kernel.get_sass())


@pytest.mark.parametrize(
    "program", [lambda: layer(3072, 3072, 4096, (128, 256, 64), start="first"), lambda: attention(4, 1024, 128, True)]
)
def test_ordinary_loops_need_no_disguise(program):
    kernel = tilecore.compile(program(), target="sm_90")
    assert not touched_in_flight(kernel.get_sass())
    assert "any_warp" not in kernel.get_kernel_source()


@pytest.mark.parametrize("size", [32, 64, 128])
def test_an_operand_that_the_loop_needs_again_keeps_its_registers(size):
    kernel = tilecore.compile(chained(size, size, 8, 2), target="sm_90", pass_configs={"tilecore.disable": ["overlap"]})
    operands = re.findall(r"GMMA\S* R\d+, (R\d+), gdesc", kernel.get_sass())
    assert len(operands) == len(set(operands)) == 2 * size // 16
    assert "one at a time" not in kernel.explain()
