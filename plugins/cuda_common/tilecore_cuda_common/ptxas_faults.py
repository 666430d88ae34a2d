"""Rewrites the PTX that ptxas is known to assemble wrongly, in releases 12.9 and 13.0 at least.

| PTX for | What ptxas makes of it |
|---|---|
| `max(max(a, -b), c)` in 32 bits | From sm_90 on, one instruction that has lost the negation |
| `(-a >> 8) + b` in 32 bits | One instruction that complements `a` |
| `-a` or `abs(a)` in 16 bits | 32-bit arithmetic that does not wrap, so -(-32768) is 32768 |
| `abs(a) % b`, `min(abs(a), 0)` | Code that takes `abs(a)` to be positive, which the least integer's is not |
| `int(a) < int(b) ? b : a` in 64 bits | A 32-bit `max`, whose upper half is never set |

This works on PTX, since NVVM makes negations out of other arithmetic, and selects out of branches.
"""

from __future__ import annotations

import re

# A pattern starts a line, so that it has no predicate, which would guard only a part of its replacement.
# The ways to write a negation that ptxas recognises. Each has the width, the result and the operand.
_NEGATION = re.compile(
    r"(?<=\n\t)(?:neg\.s(16|32)\s+(%\w+), *(%\w+)|sub\.s(16|32)\s+(%\w+), *0, *(%\w+)"
    r"|mul\.lo\.s(16|32)\s+(%\w+), *(%\w+), *-1);"
)
_ABSOLUTE = re.compile(r"(?<=\n\t)abs\.s(16|32|64)\s+(%\w+), *(%\w+);")
_WIDE_SELECT = re.compile(r"(?<=\n\t)selp\.[bsu]64\s+(%\w+), *(%\w+), *(%\w+), *(%\w+);")
_LOW_HALF = re.compile(r"\b(?:cvt\.[su]32\.[su]64\s+%\w+|mov\.b64\s+\{[^}]*\}), *(%\w+);")
_HEADER = re.compile(r"^\.(version|target|address_size)\b.*$", re.M)


def _negation(*operands: str | None) -> str:
    bits, result, operand = filter(None, operands)
    return f"not.b{bits} {result}, {operand}; add.s{bits} {result}, {result}, 1;"


def _absolute(bits: str, result: str, operand: str) -> str:
    sign = f".reg .b{bits} s; shr.s{bits} s, {operand}, {int(bits) - 1};"
    return f"{{ {sign} xor.b{bits} {result}, {operand}, s; sub.s{bits} {result}, {result}, s; }}"


def _select_by_halves(result: str, first: str, second: str, condition: str) -> str:
    halves = "".join(f"selp.b32 a{n}, a{n}, b{n}, {condition}; " for n in range(2))
    apart = f"mov.b64 {{a0, a1}}, {first}; mov.b64 {{b0, b1}}, {second};"
    return f"{{ .reg .b32 a<2>, b<2>; {apart} {halves}mov.b64 {result}, {{a0, a1}}; }}"


def _repaired_function(ptx: str) -> str:
    halved = set(_LOW_HALF.findall(ptx))

    def select(match: re.Match[str]) -> str:
        return _select_by_halves(*match.groups()) if {match[2], match[3]} <= halved else match[0]

    ptx = _NEGATION.sub(lambda match: _negation(*match.groups()), ptx)
    return _WIDE_SELECT.sub(select, _ABSOLUTE.sub(lambda match: _absolute(*match.groups()), ptx))


def repaired(ptx: str) -> str:
    """The same program without those instructions. Most PTX has none, and is returned as it is."""
    return "".join(map(_repaired_function, re.split(r"(?=\.entry\s)", ptx)))


def as_cuda(ptx: str) -> str:
    """CUDA that NVRTC turns into that PTX, plus two empty kernels. NVRTC has ptxas inside, but takes no PTX."""
    text = f"ret;\n}}\n{_HEADER.sub('', ptx)}\n.entry tilecore_ptx_end()\n{{\n"
    return f'extern "C" __global__ void tilecore_ptx_start() {{ asm volatile(R"tc_ptx({text})tc_ptx"); }}\n'
