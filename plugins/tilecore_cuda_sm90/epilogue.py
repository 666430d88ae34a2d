"""Each warp stores its own rows of an accumulator, through a little shared memory and TMA.

No barrier is needed, so one warpgroup can start its next tile while another stores; and the shared memory that a
whole staged tile would take goes to the pipeline.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

from tilecore import ir
from tilecore.plugin import (
    Context,
    Decline,
    Digit,
    Layout,
    SharedLayout,
    call,
    digits_of,
    local,
    ref,
    repeat,
    rewrite_knowing,
    when,
)

from .roles import by_one_lane
from .tma import Transfer, plan_transfer
from .wgmma import ASYNC_PROXY_FENCE

_ROWS = 16  # of a piece, which is one TMA box


@dataclass(frozen=True, eq=False)
class WarpStore:
    copy: ir.Copy  # from the fragment to the tensor
    transfer: Transfer  # of the first piece
    staging: ir.Buffer  # for each warp, the pieces that it can have under way
    warps: int

    @property
    def columns(self) -> int:
        return self.staging.static_shape[1]

    def lower(self, context: Context) -> ir.Block:
        layout, held = context.layouts[self.copy.src.buffer], context.registers(self.copy.src.buffer)
        depth = self.staging.static_shape[0] // _ROWS // self.warps
        warp, lane = ir.var("warp"), context.thread % 32
        # The slot digits that tell pieces apart.
        spans = _ROWS, self.columns
        outer = [
            Digit(d.size * d.stride // max(d.stride, spans[d.axis]), d.axis, max(d.stride, spans[d.axis]))
            for d in layout.slot
            if d.axis is not None and d.size * d.stride > spans[d.axis]
        ]

        def piece(number: Any) -> ir.Body:
            top, values = (warp * depth + number % depth) * _ROWS, digits_of(outer, number)
            offset = [sum(n * d.stride for d, n in zip(outer, values, strict=True) if d.axis == a) for a in (0, 1)]
            corner = map(operator.add, layout.coordinates(warp * 32, [0] * len(layout.slot)), offset)

            def pair_in_registers(pair: Any) -> ir.Ref:
                return ref(held, [layout.slot_of([offset[0] + pair % 2 * 8, offset[1] + pair // 2 * 8])], "r")

            coordinates = [ir.cast(index, "int32") for index in reversed(self.copy.dst.at(list(corner)))]
            start = call(
                "tma_store",
                ref(self.staging, [top, 0], ""),
                self.transfer.map,
                *coordinates,
                constants=[len(coordinates)],
            )

            def matrices(group: Any) -> list[ir.Stmt]:
                packed = local(f"{held.name}_packed", self.staging.dtype, 8)
                place = ref(self.staging, [top + lane % 16, group * 16 + lane // 16 * 8], "")
                return [
                    ir.Declare(packed),
                    *repeat(
                        "p", 4, lambda p: [ir.Move(ref(packed, [p * 2], "w"), pair_in_registers(group * 4 + p), 2)]
                    ),
                    call("stmatrix", place, ref(packed, [0], "r"), constants=[4, False]),
                ]

            def pairs(pair: Any) -> list[ir.Stmt]:
                place = ref(self.staging, [top + pair % 2 * 8 + lane // 4, pair // 2 * 8 + lane % 4 * 2], "")
                return [ir.Move(place, pair_in_registers(pair), 2)]

            by_matrices = self.staging.dtype.bits == 16 and self.columns % 16 == 0
            return (
                *by_one_lane([call("tma_store_wait", constants=[depth - 1, True])]),
                call("sync_warp"),
                *(
                    repeat("group", self.columns // 16, matrices)
                    if by_matrices
                    else repeat("pair", self.columns // 4, pairs)
                ),
                ASYNC_PROXY_FENCE,
                call("sync_warp"),
                *by_one_lane([start, call("tma_store_commit")]),
            )

        body = (
            call("warp_index", result=warp),
            ir.Assume(ir.make("and", warp >= 0, warp < self.warps)),
            *repeat("piece", math.prod(digit.size for digit in outer), piece),
        )
        takes_part = context.among_first(layout.threads)
        tensor = self.copy.dst.buffer.root  # a block's tiles were different blocks in the program, and have no order
        return ir.Block(self.copy.label, when(takes_part, body), orders=(tensor,), location=self.copy.location)


FINISH = ir.Block("let the stores finish", by_one_lane([call("tma_store_wait", constants=[0, True])]))


def _columns_in_a_warp(layout: Layout) -> int:
    """How many neighbouring columns of 16 rows each warp holds, with its lanes as tensor cores leave them."""
    if len(layout.shape) != 2 or layout.replicas > 1 or layout.is_padded(0) or layout.is_padded(1):
        return 0
    sizes = {(digit.axis, digit.stride): digit.size for digit in layout.slot}
    has_lanes = layout.thread[:2] == (Digit(4, 1, 2), Digit(8, 0, 1)) and layout.slot[:1] == (Digit(2, 1, 1),)
    return 8 * sizes.get((1, 8), 1) if has_lanes and sizes.get((0, 8), 1) % 2 == 0 else 0


def _plan(copy: ir.Copy, context: Context) -> WarpStore | None:
    fragment, tensor = copy.src.buffer, copy.dst.buffer
    layout, bits = context.layouts[fragment], tensor.dtype.bits
    columns = math.gcd(_columns_in_a_warp(layout) or 1, 1024 // bits)
    if bits < 8 or columns < 8 or columns * bits < 256 or layout.slots > 256 or copy.src.shape != layout.shape:
        return None
    piece = ir.Buffer(fragment.name, (_ROWS, columns), tensor.dtype, "shared")
    context.shared_layouts[piece] = SharedLayout.swizzled(piece)
    transfer = plan_transfer(
        replace(copy, src=ir.Region.whole(piece), dst=replace(copy.dst, shape=(_ROWS, columns))), context
    )
    if isinstance(transfer, Decline):
        return None
    # Two pieces take turns, which an odd number of them would upset from one tile to the next.
    warps, depth = layout.threads // 32, math.gcd(layout.slots * 32 // piece.size, 2)
    staging = replace(piece, name=f"{fragment.name}_leaving", shape=(warps * depth * _ROWS, columns))
    context.shared_layouts[staging] = SharedLayout.swizzled(staging)
    return WarpStore(copy, transfer, staging, warps)


def _unstaged(before: ir.Stmt, copy: ir.Copy, mentions: list[ir.Buffer]) -> ir.Copy | None:
    """One copy for two, where a tile does nothing but lie between them."""
    tile = copy.src.buffer
    if not isinstance(before, ir.Copy) or before.dst.buffer is not tile or mentions.count(tile.root) > 2:
        return None
    passes_whole = copy.src.is_whole and before.dst.is_whole and before.src.shape == copy.dst.shape
    return replace(copy, src=before.src) if passes_whole and tile.dtype == copy.dst.buffer.dtype else None


def plan_warp_stores(kernel: ir.Kernel, context: Context) -> dict[ir.Stmt, WarpStore | None]:
    """Copies outside all loops that can be made in this way. None is for a copy to a staging tile, which can go."""
    mentions = [access.buffer.root for access in ir.accesses(kernel.body)]
    plans: dict[ir.Stmt, WarpStore | None] = {}

    def visit(copy: ir.Stmt) -> list[ir.Stmt]:
        if (
            isinstance(copy, ir.Copy)
            and copy.dst.buffer.scope == "global"
            and mentions.count(copy.dst.buffer.root) == 1
        ):
            before = kernel.body[max(kernel.body.index(copy) - 1, 0)]
            direct = _unstaged(before, copy, mentions) or copy
            if direct.src.buffer.scope == "fragment" and (plan := _plan(direct, context)):
                plans.update({before: None} if direct is not copy else {})
                plans[copy] = plan
        return [copy]

    context.known = context.facts(kernel)
    rewrite_knowing(kernel.body, context.known, visit)
    return plans
