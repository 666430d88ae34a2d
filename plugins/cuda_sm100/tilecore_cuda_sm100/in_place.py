"""Element-wise updates of an accumulator that stays in tensor memory between the products of a loop.

An update takes a few columns at a time through registers. So the accumulator has no registers in the rest of the loop,
and a product need not be awaited until the next update. In attention, it can then run under the next softmax.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilecore import ir
from tilecore.plugin import Context, Decline, repeat

from .tcgen05 import accumulator_of
from .tensor_memory import Rows

SWITCH = "updates_in_place"


def _is_own(access: ir.Access, loop: ir.Parallel) -> bool:
    """Whether each iteration accesses just the element at its own position."""
    indices = access.indices or ()
    return len(indices) == len(loop.vars) and all(map(ir.same, indices, loop.vars))


def _updates_in(loop: ir.For, fragment: ir.Buffer, context: Context) -> list[ir.Stmt] | Decline:
    """The updates with which the loop's products take turns. There are none if it starts its sums afresh."""
    products = [gemm for gemm in ir.find(loop.body, ir.Gemm) if accumulator_of(gemm) is fragment]
    if not products or any(ir.value_of(gemm.clear) for gemm in products):
        return []
    updates: list[ir.Stmt] = []
    for each in ir.find(loop.body, ir.Parallel):
        uses = [access for access in ir.accesses([each]) if access.buffer is fragment]
        is_elementwise = each.layout == context.layouts[fragment] and all(_is_own(use, each) for use in uses)
        updates += [each] * (is_elementwise and any(use.reads for use in uses))
    others = set(ir.walk(loop.body)).difference(products, ir.walk(updates))
    if any(access.buffer is fragment for stmt in others for access in ir.own_accesses(stmt)):
        return Decline("the loop uses it for more than products and element-wise updates") if loop.stages else []
    return updates if not updates or context.options.allows(SWITCH) else Decline("it is turned off")


def find_updates(body: ir.Body, fragment: ir.Buffer, context: Context) -> set[ir.Stmt]:
    found: set[ir.Stmt] = set()
    for loop in ir.find(body, ir.For):
        if isinstance(updates := _updates_in(loop, fragment, context), Decline):
            context.note("memory", f"{SWITCH} declined {fragment.name}: {updates.reason}", loop.location)
        elif updates:
            context.note("memory", f"{fragment.name} stays in tensor memory, and is updated in place", loop.location)
            found.update(updates)
    return found


def in_place(loop: ir.Parallel, fragment: ir.Buffer, tile: ir.Buffer, rows: Rows, context: Context) -> ir.Stmt:
    """The update as one Block: each thread stores only what it has loaded, so it needs no barrier in between."""
    (m, n), column, share = fragment.static_shape, loop.vars[1], fragment.static_shape[1] // rows.across
    fragments = (access for access in ir.accesses([loop]) if access.buffer.scope == "fragment")
    # The loop can be cut by columns if its other fragments are cut alike, or go by rows.
    is_cut = all(
        (_is_own(access, loop) and context.layouts[access.buffer] == loop.layout)
        or ir.free_vars_of_all(access.indices or [column]) <= {loop.vars[0]}
        for access in fragments
    )
    count = rows.columns_at_once(share) if is_cut else share

    def piece(number: Any) -> list[ir.Stmt]:
        body = ir.substitute_in(loop.body, {column: column // count * share + number * count + column % count})
        part = replace(loop, extents=(m, rows.across * count), body=body, layout=rows.layout(rows.across * count))
        only = number if count < share else None
        load, store = (rows.move(fragment, tile, 0, n, context, inward=way, only=only) for way in (False, True))
        return [load, loop if only is None else part, *[store] * (fragment in ir.roots_written([loop]))]

    return ir.Block(f"update {fragment.name} in place", repeat("part", share // count, piece), location=loop.location)
