"""Layouts: how tiles are spread over threads and placed in shared memory. Programs need only what is exported here."""

from ..language.layouts import make_swizzled_layout

__all__ = ["make_swizzled_layout"]
