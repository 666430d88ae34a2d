"""TileLang's names that are not supported, and what to write in their place."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ..errors import ProgramError
from ._trace import mistake

_INSTEAD = {
    "*_blockscaled": "use T.gemm_scaled",
    "tcgen05_*": "use T.gemm, which picks the target's best instruction",
    "alloc_tmem": "use T.alloc_fragment for the accumulator, and the compiler places it",
    "clc_*": "use T.Persistent",
    "float4_e2m1_unpacked": "use T.float4_e2m1fn",
    "gemm_sp*": "expand the sparse operand and use T.gemm",
}


class _MissingNameError(ProgramError, AttributeError):
    pass


def missing(name: str, known: Sequence[str]) -> ProgramError:
    for patterns, advice in _INSTEAD.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return mistake(f"T.{name} is not supported; {advice}", _MissingNameError)
    close = difflib.get_close_matches(name, known, 1)
    return mistake(
        f"the language has no T.{name}" + (f"; did you mean T.{close[0]}?" if close else ""), _MissingNameError
    )
