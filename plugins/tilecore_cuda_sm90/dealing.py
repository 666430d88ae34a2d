"""Chooses how a persistent grid deals out its tiles: whether in pairs, and in which order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from tilecore import ir
from tilecore.plugin import Context, Decline, Stream

from .matrix import reads_descriptors, tensor_cycles
from .persistent import TileWalk, why_not_persistent
from .product_loop import ProductLoop
from .ring import Ring
from .tma import Transfer, plan_streams

_EASY_BYTES_A_CYCLE = 40  # attention on 128 queries loads 32, and a 128x256 product 48
_LEAST_ODD_EXTENT = 5
_WAVE = 128  # about how many blocks run at once


def _axes_behind(stmts: Sequence[ir.Stmt], kernel: ir.Kernel) -> set[int]:
    """The axes of the grid on which the statements' own operands depend."""
    used = {variable for stmt in stmts for expr in ir.exprs_of(stmt) for variable in ir.free_vars(expr)}
    for stmt in reversed(list(ir.walk(kernel.body))):
        if isinstance(stmt, ir.Let) and stmt.var in used:
            used |= ir.free_vars(stmt.value)
    return {axis for axis, variable in enumerate(kernel.block_vars) if variable in used}


Halves = dict[Stream, Transfer]  # the loads that two neighbours share, cut in two


def _allows_stand_ins(kernel: ir.Kernel, rings: Sequence[Ring], context: Context) -> bool:
    """A stand-in runs beside the tile's own block, so it must not even read what that writes."""
    product = ProductLoop.find(kernel, [stream for ring in rings for stream in ring.streams])
    if product is None or product.why_not_repeatable(rings) or not context.options.allows("stand_ins"):
        return False
    return not any(root.scope == "global" for root in ir.roots_read(product.before) & ir.roots_written(kernel.body))


def _pairing(kernel: ir.Kernel, rings: Sequence[Ring], context: Context) -> tuple[int | None, Halves]:
    """The axis of the grid along which neighbours save most by sharing loads, and those loads."""
    streams = [stream for ring in rings if ring.by_warp for stream in ring.streams if stream.loop]
    steering = _axes_behind([stmt for ring in rings for stmt in ring.streams[0].around], kernel)
    halves = {s: t for s, t in plan_streams(kernel, streams, context, 2).items() if isinstance(t, Transfer)}
    # A stand-in's products are wasted, which pays only where loads are dear.
    may_be_odd = any(half.straddles_lines for half in halves.values()) and _allows_stand_ins(kernel, rings, context)
    extents = [ir.value_of(extent) or 1 for extent in kernel.grid]
    common = [
        (axis, {stream: half for stream, half in halves.items() if axis not in _axes_behind([stream.copy], kernel)})
        for axis in (1, 0)
        if axis not in steering and (extents[axis] % 2 == 0 or (may_be_odd and extents[axis] >= _LEAST_ODD_EXTENT))
    ]
    return max([(None, {}), *common], key=lambda pairing: sum(half.bytes for half in pairing[1].values()))


def _is_hungry(rings: Sequence[Ring]) -> bool:
    """Whether loads strain the L2 cache. If not, a cluster only makes each block wait for the other."""
    streams = [stream for ring in rings for stream in ring.streams if stream.loop]
    products = {stmt for stream in streams for stmt in ir.walk(stream.readers) if isinstance(stmt, ir.Gemm)}
    cycles = sum(map(tensor_cycles, products))
    tiles = [stream.copy.dst.buffer for stream in streams]
    return sum(tile.size * tile.dtype.bits // 8 for tile in tiles) > _EASY_BYTES_A_CYCLE * cycles


def _best_panel(kernel: ir.Kernel, rings: Sequence[Ring]) -> tuple[int, Literal["row"]] | None:
    """A wave of h x w tiles loads h times the bytes that depend on y alone, and w times those that depend on x."""
    bits = [0, 0]
    for stream in (stream for ring in rings for stream in ring.streams if stream.loop):
        if len(axes := _axes_behind([stream.copy], kernel) - {2}) == 1:
            bits[axes.pop()] += stream.copy.dst.buffer.size * stream.copy.dst.buffer.dtype.bits
    return (1 << max(round(math.log2(_WAVE * bits[0] / bits[1]) / 2), 0), "row") if all(bits) else None


def choose_walk(kernel: ir.Kernel, rings: Sequence[Ring], context: Context) -> tuple[TileWalk | None, Halves]:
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
    paired, halves = _pairing(kernel, rings, context) if pairs else (None, {})
    names = " and ".join(stream.copy.dst.buffer.name for stream in halves)
    shared = f", in clusters of 2 that share {names}" if halves else ""
    context.note("schedule", f"blocks are persistent{shared}", kernel.location)
    if not uneven and context.options.allows("panels"):
        kernel = replace(kernel, panel=_best_panel(kernel, rings) or kernel.panel)
    return TileWalk(kernel, paired, uneven[0] if uneven else None, context.options.persistent_blocks), halves


def _bound(kernel: ir.Kernel) -> set[ir.Var]:
    return {stmt.var for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Let)}
