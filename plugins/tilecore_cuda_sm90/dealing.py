"""Chooses how a persistent grid deals out its tiles: whether in pairs, and in which order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from tilecore import ir
from tilecore.plugin import Context, Decline, Stream

from .matrix import reads_descriptors
from .persistent import TileWalk, why_not_persistent
from .ring import Ring
from .tma import Transfer, plan_streams

_PRODUCT_BITS_A_CYCLE = 2048 * 16  # multiply-adds of one processor, times the bits of an operand
_EASY_BYTES_A_CYCLE = 40  # attention on 128 queries loads 32, and a 128x256 product 48
_WAVE = 128  # about how many blocks run at once


def _axes_behind(stmts: Sequence[ir.Stmt], kernel: ir.Kernel) -> set[int]:
    """The axes of the grid on which the statements' own operands depend."""
    used = {variable for stmt in stmts for expr in ir.exprs_of(stmt) for variable in ir.free_vars(expr)}
    for stmt in reversed(list(ir.walk(kernel.body))):
        if isinstance(stmt, ir.Let) and stmt.var in used:
            used |= ir.free_vars(stmt.value)
    return {axis for axis, variable in enumerate(kernel.block_vars) if variable in used}


Pairing = dict[int, dict[Stream, Transfer]]  # by the grid's axis: the loads that two neighbours share, cut in halves


def _pairing(kernel: ir.Kernel, rings: Sequence[Ring], context: Context) -> Pairing:
    """Blocks pair along the axis on which they have most in common; along both, if their loads are dear.

    Clusters of four leave some processors idle, so they are used only where a tile's rows straddle cache lines, which
    doubles the copy engine's requests.
    """
    streams = [stream for ring in rings if ring.by_warp for stream in ring.streams if stream.loop]
    steering = _axes_behind([stmt for ring in rings for stmt in ring.streams[0].around], kernel)
    halves = {s: t for s, t in plan_streams(kernel, streams, context, 2).items() if isinstance(t, Transfer)}
    common = {
        axis: {stream: half for stream, half in halves.items() if axis not in _axes_behind([stream.copy], kernel)}
        for axis in (1, 0)
        if axis not in steering and (ir.value_of(kernel.grid[axis]) or 1) % 2 == 0
    }
    pairing: Pairing = {}
    for axis in sorted(common, key=lambda axis: -sum(half.bytes for half in common[axis].values())):
        own = {stream: half for stream, half in common[axis].items() if all(stream not in s for s in pairing.values())}
        if own and (
            not pairing or (all(half.straddles_lines for half in halves.values()) and context.options.allows("quads"))
        ):
            pairing[axis] = own
    return pairing


def _is_hungry(rings: Sequence[Ring]) -> bool:
    """Whether loads strain the L2 cache. If not, a cluster only makes each block wait for the other."""
    streams = [stream for ring in rings for stream in ring.streams if stream.loop]
    products = {stmt for stream in streams for stmt in ir.walk(stream.readers) if isinstance(stmt, ir.Gemm)}
    cycles = sum(math.prod(gemm.mnk) * gemm.a.buffer.dtype.bits for gemm in products) / _PRODUCT_BITS_A_CYCLE
    tiles = [stream.copy.dst.buffer for stream in streams]
    return sum(tile.size * tile.dtype.bits // 8 for tile in tiles) > _EASY_BYTES_A_CYCLE * cycles


def _best_panel(kernel: ir.Kernel, rings: Sequence[Ring]) -> tuple[int, Literal["row"]] | None:
    """A wave of h x w tiles loads h times the bytes that depend on y alone, and w times those that depend on x."""
    bits = [0, 0]
    for stream in (stream for ring in rings for stream in ring.streams if stream.loop):
        if len(axes := _axes_behind([stream.copy], kernel) - {2}) == 1:
            bits[axes.pop()] += stream.copy.dst.buffer.size * stream.copy.dst.buffer.dtype.bits
    return (1 << max(round(math.log2(_WAVE * bits[0] / bits[1]) / 2), 0), "row") if all(bits) else None


def choose_walk(kernel: ir.Kernel, rings: Sequence[Ring], context: Context) -> tuple[TileWalk | None, Pairing]:
    if not any(map(reads_descriptors, ir.walk(kernel.body))):
        return None, {}
    control = [stmt for ring in rings for stmt in ring.streams[0].around]
    uneven = sorted(_axes_behind(control, kernel))
    # Blocks are dealt tiles in advance, so the tiles must be alike, or pair up: a long one with a short one.
    is_linear = all(isinstance(stmt, ir.For) and ir.is_index_arithmetic(stmt.extent) for stmt in control)
    is_linear &= not any(ir.free_vars(e) & _bound(kernel) for stmt in control for e in ir.exprs_of(stmt))
    if uneven and not (is_linear and len(uneven) == 1 and (ir.value_of(kernel.grid[uneven[0]]) or 1) % 2 == 0):
        why: Decline | None = Decline("the work differs from tile to tile")
    else:
        why = why_not_persistent(kernel, context)
    if why:
        context.note("schedule", f"persistent declined: {why.reason}", kernel.location)
        return None, {}
    pairs = context.options.allows("clusters") and "wgmma" in context.target.features and _is_hungry(rings)
    pairing = _pairing(kernel, rings, context) if pairs else {}
    names = " and ".join(stream.copy.dst.buffer.name for common in pairing.values() for stream in common)
    shared = f", in clusters of {1 << len(pairing)} that share {names}" if pairing else ""
    context.note("schedule", f"blocks are persistent{shared}", kernel.location)
    if not uneven and context.options.allows("panels"):
        kernel = replace(kernel, panel=_best_panel(kernel, rings) or kernel.panel)
    return TileWalk.of(kernel, tuple(pairing), uneven[0] if uneven else None), pairing


def _bound(kernel: ir.Kernel) -> set[ir.Var]:
    return {stmt.var for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Let)}
