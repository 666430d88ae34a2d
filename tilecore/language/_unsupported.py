"""TileLang's names for scheduling by hand, and what to write in their place."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ..errors import ProgramError
from ._trace import mistake

_INSTEAD = {
    "ws set_max_nreg annotate_*_reg_* inc_max_nreg dec_max_nreg": (
        "write the loop with T.Pipelined, and the compiler gives the loads to warps of their own"
    ),
    "alloc_barrier barrier_* mbarrier_* cp_async_barrier_noinc fence_proxy_async wait_wgmma ptx_*_group": (
        "leave it out: statements take effect in order, and the compiler places the barriers and waits"
    ),
    "tma_* ptx_cp_async async_copy": "use T.copy in a T.Pipelined loop, which takes the asynchronous path where it can",
    "*_blockscaled": "use T.gemm_scaled",
    "wgmma_* tcgen05_*": "use T.gemm, which picks the target's best instruction",
    "alloc_tmem": "use T.alloc_fragment for the accumulator, and the compiler places it",
    "ClusterKernel alloc_cluster_barrier block_rank_in_cluster cluster_*": "use T.Kernel; the compiler forms clusters",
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
