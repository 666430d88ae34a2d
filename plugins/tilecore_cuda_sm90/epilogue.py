"""Finds the copies and atomic additions, from an accumulator to a tensor, that each warp can make for itself."""

from __future__ import annotations

import math
from dataclasses import replace

from tilecore import ir
from tilecore.plugin import Context, Decline, Digit, Layout, SharedLayout, foreseeable_in, rewrite_knowing

from .instructions.tma import ADDED_TYPES
from .tma import plan_transfer, signals_others
from .warp_store import ROWS, WarpStore

Stores = dict[ir.Stmt, WarpStore | None]  # None is for a copy to a staging tile, which can go


def _columns_in_a_warp(layout: Layout) -> int:
    """How many neighbouring columns of 16 rows each warp holds, with its lanes as tensor cores leave them."""
    if len(layout.shape) != 2 or layout.replicas > 1 or layout.is_padded(0) or layout.is_padded(1):
        return 0
    sizes = {(digit.axis, digit.stride): digit.size for digit in layout.slot}
    has_lanes = layout.thread[:2] == (Digit(4, 1, 2), Digit(8, 0, 1)) and layout.slot[:1] == (Digit(2, 1, 1),)
    return 8 * sizes.get((1, 8), 1) if has_lanes and sizes.get((0, 8), 1) % 2 == 0 else 0


def _plan(copy: ir.Copy, adds: bool, most_depth: int, context: Context) -> WarpStore | None:
    fragment, tensor = copy.src.buffer, copy.dst.buffer
    layout, bits = context.layouts[fragment], tensor.dtype.bits
    columns = math.gcd(_columns_in_a_warp(layout) or 1, 1024 // bits)
    if bits < 8 or columns < 8 or columns * bits < 256 or layout.slots > 256 or copy.src.shape != layout.shape:
        return None
    piece = ir.Buffer(fragment.name, (ROWS, columns), tensor.dtype, "shared")
    context.shared_layouts[piece] = SharedLayout.swizzled(piece)
    transfer = plan_transfer(
        replace(copy, src=ir.Region.whole(piece), dst=replace(copy.dst, shape=(ROWS, columns))), context
    )
    if isinstance(transfer, Decline):
        return None
    if adds:
        transfer = replace(transfer, map=replace(transfer.map, element=tensor.dtype, mode="rw"))
    # Two pieces take turns, which an odd number of them would upset from one tile to the next.
    warps, depth = layout.threads // 32, math.gcd(layout.slots * 32 // piece.size, most_depth)
    staging = replace(piece, name=f"{fragment.name}_leaving", shape=(warps * depth * ROWS, columns))
    context.shared_layouts[staging] = SharedLayout.swizzled(staging)
    return WarpStore(copy, transfer, staging, layout, adds)


def _unstaged(before: ir.Stmt, copy: ir.Copy, mentions: list[ir.Buffer]) -> ir.Copy | None:
    """One copy for two, where a tile does nothing but lie between them."""
    tile = copy.src.buffer
    if not isinstance(before, ir.Copy) or before.dst.buffer is not tile or mentions.count(tile.root) > 2:
        return None
    passes_whole = copy.src.is_whole and before.dst.is_whole and before.src.shape == copy.dst.shape
    return replace(copy, src=before.src) if passes_whole and tile.dtype == copy.dst.buffer.dtype else None


def _added_tile(loop: ir.Parallel) -> ir.Copy | None:
    """The two sides of a loop that does nothing but add a whole fragment to a box of a tensor, atomically."""
    add, *others = loop.body or (None,)
    if others or not isinstance(add, ir.Atomic) or (add.op, add.order, add.result) != ("add", "relaxed", None):
        return None
    assert add.value is not None
    term = ir.operands(add.value)[0] if ir.op_of(add.value) == "cast" else add.value
    if add.buffer.scope != "global" or add.buffer.dtype not in ADDED_TYPES or ir.op_of(term) != "load":
        return None
    fragment, position = ir.buffer_of(term), ir.operands(term)
    if fragment.shape != tuple(map(ir.value_of, loop.extents)) or not all(map(ir.same, position, loop.vars)):
        return None
    spanned = [[axis for axis, index in enumerate(add.indices) if var in ir.free_vars(index)] for var in loop.vars]
    axes = tuple(axis for found in spanned for axis in found)
    if any(len(found) != 1 for found in spanned) or axes != tuple(sorted(set(axes))):
        return None
    origin = tuple(ir.substitute(index, dict.fromkeys(loop.vars, ir.const(0))) for index in add.indices)
    box = ir.Region(add.buffer, origin, axes, fragment.static_shape)
    facts = ir.Facts(ir.var("thread"))
    if any(ir.value_of(facts.simplify(a - b)) != 0 for a, b in zip(box.at(loop.vars), add.indices, strict=True)):
        return None
    return ir.Copy(ir.Region.whole(fragment), box, location=loop.location)


def plan_warp_stores(kernel: ir.Kernel, depth: int, context: Context) -> Stores:
    """The statements that can be made so. Outside loops each warp gets room for `depth` pieces, which may be none.

    These stores land in no order. So the tensor must have no other use, and only additions may be in a loop.
    """
    mentions = [access.buffer.root for access in ir.accesses(kernel.body)]
    in_loops = {stmt for loop in ir.walk(kernel.body) if isinstance(loop, ir.For) for stmt in ir.walk(loop.body)}
    foreseeable = foreseeable_in(kernel)
    plans: Stores = {}

    def plan(stmt: ir.Stmt, sides: ir.Copy) -> bool:
        tensor, room = sides.dst.buffer, 2 if stmt in in_loops else depth
        is_alone = tensor.scope == "global" and mentions.count(tensor.root) == 1
        if room and is_alone and sides.src.buffer.scope == "fragment":
            if found := _plan(sides, isinstance(stmt, ir.Parallel), room, context):
                plans[stmt] = found
        return stmt in plans

    def visit(stmt: ir.Stmt) -> list[ir.Stmt] | None:
        if isinstance(stmt, ir.Copy) and stmt in kernel.body:
            before = kernel.body[max(kernel.body.index(stmt) - 1, 0)]
            direct = _unstaged(before, stmt, mentions)
            if plan(stmt, direct or stmt) and direct:
                plans[before] = None
        elif isinstance(stmt, ir.Parallel) and context.options.allows("warp_adds"):
            if (sides := _added_tile(stmt)) and all(map(foreseeable, sides.dst.origin)):
                plan(stmt, sides)
        return None if isinstance(stmt, ir.For | ir.If) else [stmt]

    if not signals_others(kernel):
        context.known = context.facts(kernel)
        rewrite_knowing(kernel.body, context.known, visit)
    return plans
