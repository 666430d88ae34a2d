"""Stores a product's accumulator to shared memory as 8x8 matrices of 16-bit elements, four to an instruction."""

from __future__ import annotations

from typing import Any

from tilecore import ir
from tilecore.plugin import (
    Context,
    CopyOffer,
    Decline,
    Digit,
    aligned_run,
    call,
    digits_of,
    local,
    plain_copy_cycles,
    ref,
    repeat,
    when,
)


class Stmatrix:
    name = "stmatrix"

    def offer(self, copy: ir.Copy, context: Context) -> CopyOffer | Decline | None:
        layout, tile = context.layouts.get(copy.src.buffer), copy.dst.buffer
        if layout is None or tile.scope != "shared" or len(layout.shape) != 2 or tile.dtype.bits != 16:
            return None
        # The layout must be stmatrix's: in each 8x8 matrix, lane l has two elements of row l/4, from column 2(l%4).
        rows = layout.thread[1] if len(layout.thread) > 1 else Digit(1)
        if (
            layout.thread[:1] != (Digit(4, 1, 2),)
            or (rows.axis, rows.stride, rows.size % 8) != (0, 1, 0)
            or layout.slot[:1] != (Digit(2, 1, 1),)
        ):
            return None
        if layout.slots % 8 or layout.slots > 256 or layout.replicas > 1 or layout.has_padding:
            return Decline("the fragment is not a whole number of groups of four matrices")
        if (
            copy.dst.axes[-1] != len(tile.shape) - 1
            or tile.shape[-1] % 8
            or not aligned_run(tile, copy.dst.origin, 8, context.known, context)
        ):
            return Decline("the tile's rows are not aligned to 16 bytes")
        thread, held = context.thread, context.registers(copy.src.buffer)
        packed = local(f"{held.name}_packed", tile.dtype, 8)

        def four_matrices(group: Any) -> list[ir.Stmt]:
            # Lane 8j + r addresses row r of matrix j. That row's first element is in lane 4r, at slot 2j of the group.
            digits = digits_of(layout.slot, group * 8 + thread % 32 // 8 * 2)
            position = layout.coordinates(thread // 32 * 32 + thread % 8 * 4, digits)
            return [
                ir.Declare(packed),
                ir.Move(ref(packed, [0], "w"), ref(held, [group * 8], "r"), 8),
                call("stmatrix", ref(tile, copy.dst.at(position), "w"), ref(packed, [0], "r"), constants=[4, False]),
            ]

        takes_part = context.among_first(layout.threads)
        block = ir.Block(
            copy.label, when(takes_part, repeat("group", layout.slots // 8, four_matrices)), location=copy.location
        )
        return CopyOffer(plain_copy_cycles(copy) / 2, lambda: (block,))
