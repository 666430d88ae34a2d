"""TileLang's further layout helpers."""

from __future__ import annotations

from typing import Any

from ..language._values.arrays import Array, Tile, as_slice
from ..language.layouts import Fragment, bank_swizzled, make_swizzled_layout


def make_wgmma_swizzled_layout(buffer: Tile, continuity: int | None = None, k_major: bool = True) -> Any:
    """The widest of the 128-, 64- and 32-byte swizzles whose width divides both a row and `continuity` elements."""
    array = as_slice(buffer, "the operand of a swizzled layout").array
    if len(array.shape) >= 2 and array.shape[-2] % 8 == 0:
        for panel in 128, 64, 32:
            if all(run * array.dtype.bits % (8 * panel) == 0 for run in (continuity or 0, array.shape[-1])):
                return bank_swizzled(array, panel)
    return make_swizzled_layout(array)


make_tcgen05mma_swizzled_layout = make_wgmma_swizzled_layout


def make_mma_swizzle_layout(shared_buf: Array, is_smooth: bool = False) -> Any:
    """The same as `make_swizzled_layout`."""
    return make_swizzled_layout(shared_buf)


def make_volta_swizzled_layout(buffer: Array, is_a: bool = True, k_inner: bool = True) -> Any:
    """The same as `make_swizzled_layout`."""
    return make_swizzled_layout(buffer)


def make_gemm_fragment_8x8() -> Fragment:
    """The layout of one 8x8 `ldmatrix` matrix: four lanes share a row, and each holds two adjacent elements."""
    return Fragment((8, 8), lambda i, j: (i * 4 + j // 2, j % 2))


def make_gemm_fragment_8x8_transposed() -> Fragment:
    return Fragment((8, 8), lambda i, j: (j * 4 + i // 2, i % 2))


def make_fully_replicated_layout_fragment(buffer: Tile, threads: int) -> Fragment:
    """The layout in which each of `threads` threads holds every element of `buffer`."""
    shape = as_slice(buffer, "the operand of a replicated layout").array.shape
    return Fragment(shape, forward_thread_fn=lambda *indices: indices[-1] if threads > 1 else 0, replicate=threads)
