"""Rewrites the PTX that ptxas is known to assemble wrongly, in releases 12.8 to 13.3 at least.

- From sm_90 on, it fuses two 32-bit `min` or `max` into one instruction, and drops the negation of an operand:
  `max(max(a, -b), c)` becomes `max(a, b, c)`.
- It negates a 16-bit integer in 32 bits and does not wrap the result, so -(-32768) is 32768.

This works on PTX, since NVVM makes negations out of other arithmetic, and `max` out of branches.
"""

from __future__ import annotations

import re
from collections import defaultdict

# The ways to write a negation that ptxas recognises. Each has the width, the result and the operand.
_NEGATION = re.compile(
    r"(?<=[\s{;])(?:neg\.s(16|32)\s+(%\w+), *(%\w+)|sub\.s(16|32)\s+(%\w+), *0, *(%\w+)"
    r"|mul\.lo\.s(16|32)\s+(%\w+), *(%\w+), *-1);"
)
_NARROW_ABSOLUTE = re.compile(r"\babs\.s16\s+(%\w+), *(%\w+);")
_COPY = re.compile(r"\b(?:mov|cvt)(?:\.[bsu]\d+)+\s+([^;]*);")
_REGISTER = re.compile(r"%\w+")
_HEADER = re.compile(r"^\.(version|target|address_size)\b.*$", re.M)


def _compared(ptx: str) -> set[str]:
    """The registers whose values may reach a `min` or a `max`, which ptxas may also make of a test and a select."""
    copies = defaultdict(set)
    for operands in map(_REGISTER.findall, _COPY.findall(ptx)):
        for register in operands:
            copies[register].update(operands)

    def reaching(opcodes: str) -> set[str]:
        operands = re.findall(rf"\b(?:{opcodes})(?:\.\w+)*\.[bsu]32\s+[^,;]*,([^;]*);", ptx)
        found = ahead = set(_REGISTER.findall(" ".join(operands)))
        while ahead := {other for register in ahead for other in copies[register]} - found:
            found = found | ahead
        return found

    return reaching("min|max") | reaching("setp") & reaching("selp")


def _repaired_function(ptx: str) -> str:
    compared = _compared(ptx) if _NEGATION.search(ptx) else set()

    def negation(match: re.Match[str]) -> str:
        bits, result, operand = filter(None, match.groups())
        is_safe = bits == "32" and result not in compared
        return match[0] if is_safe else f"not.b{bits} {result}, {operand}; add.s{bits} {result}, {result}, 1;"

    absolute = r"{ .reg .b16 sign; shr.s16 sign, \2, 15; xor.b16 \1, \2, sign; sub.s16 \1, \1, sign; }"
    return _NARROW_ABSOLUTE.sub(absolute, _NEGATION.sub(negation, ptx))


def repaired(ptx: str) -> str:
    """The same program without those instructions. Most PTX has none, and is returned as it is."""
    return "".join(map(_repaired_function, re.split(r"(?=\.entry\s)", ptx)))


def as_cuda(ptx: str) -> str:
    """CUDA that NVRTC turns into that PTX, plus two empty kernels. NVRTC has ptxas inside, but takes no PTX."""
    text = f"ret;\n}}\n{_HEADER.sub('', ptx)}\n.entry tilecore_ptx_end()\n{{\n"
    return f'extern "C" __global__ void tilecore_ptx_start() {{ asm volatile(R"tc_ptx({text})tc_ptx"); }}\n'
