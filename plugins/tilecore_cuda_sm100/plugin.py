"""Blackwell."""

from __future__ import annotations

from tilecore.hookspecs import hookimpl
from tilecore.target import Target
from tilecore_cuda_common.targets import cuda_target

API_VERSION = 1
REQUIRES = ("cuda_sm90",)


@hookimpl
def tilecore_targets() -> list[Target]:
    return [cuda_target(name) for name in ["sm_100"]]
