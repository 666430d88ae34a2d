"""Compiled kernels and tuning results, kept on disk."""

from __future__ import annotations

_enabled = True


def disable_cache() -> None:
    """Neither read nor write the disk cache from now on."""
    global _enabled
    _enabled = False


def enable_cache() -> None:
    """Use the disk cache again. It is on at the start."""
    global _enabled
    _enabled = True
