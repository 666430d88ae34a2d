"""Questions about compute capabilities, which are strings such as "9.0"."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..runtime.plugins import TargetLike, registry
from .targets import has, target_is_hopper

__all__ = [
    "get_target_arch", "get_target_compute_version", "have_bf16", "have_fp8", "have_fp16", "have_int8",
    "have_mbarrier", "have_pdl", "have_tensorcore", "have_tma", "is_hopper", "parse_compute_version",
]  # fmt: skip

have_mbarrier, have_pdl, have_tma, is_hopper = has("mbarrier"), has("griddepcontrol"), has("tma"), target_is_hopper


def get_target_compute_version(target: TargetLike = None) -> str:
    """That of the target, or of the default one."""
    return "{}.{}".format(*registry().resolve(target).version)


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor)


def get_target_arch(compute_version: str | Sequence[int]) -> str:
    """What follows "sm_": "9.0" gives "90a"."""
    major, minor = parse_compute_version(compute_version) if isinstance(compute_version, str) else compute_version
    return f"{major}{minor}" + "a" * (major >= 9)


def _since(major: int, minor: int) -> Callable[[str], bool]:
    return lambda compute_version: parse_compute_version(compute_version) >= (major, minor)


have_fp16, have_int8, have_bf16, have_fp8 = _since(5, 3), _since(6, 1), _since(8, 0), _since(8, 9)


def have_tensorcore(compute_version: str | None = None, target: TargetLike = None) -> bool:
    return parse_compute_version(compute_version or get_target_compute_version(target)) >= (7, 0)
