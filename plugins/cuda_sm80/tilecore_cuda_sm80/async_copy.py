"""Copies from a tensor to shared memory by cp.async, which bypasses the registers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from tilecore import ir
from tilecore.plugin import (
    Context,
    CopyOffer,
    Decline,
    aligned_run,
    call,
    in_bounds,
    over_own_chunks,
    plain_copy_cycles,
    ref,
    repeat,
    store,
)

COMMIT = call("copy_async_commit")


QUEUE = "cp.async"
wait_for_groups = ir.WaitCode((call("copy_async_wait", constants=[ir.PENDING]),))
BY_HAND = ir.Token("copies", wait_for_groups, QUEUE, by_hand=True)


def issue_copy(copy: ir.Copy, context: Context) -> ir.Body | Decline:
    """Each thread's cp.async instructions for the copy, at the widest size that never straddles the tensor's edge."""
    src, dst, facts = copy.src, copy.dst, context.known
    if src.buffer.dtype != dst.buffer.dtype or src.buffer in context.source.safe_values:
        return Decline("it cannot convert, nor fill with anything but zeros")
    if not src.shape or any(side.axes[-1] != len(side.origin) - 1 for side in (src, dst)):
        return Decline("the rows are not contiguous")

    is_raw = context.alignment_test(src.buffer, 16) is not None
    if not context.can_align(src.buffer) and src.buffer.root not in context.workspaces and not is_raw:
        return Decline("the tensor's address is not known to be aligned")

    def fits(count: int) -> bool:
        lengths = (src.shape[-1], src.buffer.shape[-1], src.origin[-1], dst.buffer.shape[-1])
        whole = all(facts.is_multiple(facts.simplify(n), count) for n in (*lengths, *src.buffer.element_strides[:-1]))
        return whole and all(aligned_run(each.buffer, each.origin, count, facts, context, True) for each in (dst, src))

    def piece(size: int, position: list[ir.Expr]) -> list[ir.Stmt]:
        lets = {
            axis: ir.Let(ir.var("row", ir.dtype_of(index)), index, location=copy.location)
            for axis, index in enumerate(copy.source_at(position))
            if ir.loads_in(index) or ir.op_of(index) == "select"  # or the assembler branches for each of its uses
        }
        place = [lets[axis].var if axis in lets else index for axis, index in enumerate(copy.source_at(position))]
        exists = ir.all_of(in_bounds(src.buffer, place, facts, is_short=context.has_short_offsets(src.buffer)))
        ends = ref(dst.buffer, dst.at(position), "w"), ref(src.buffer, place, "r")
        return [*lets.values(), replace(call("copy_async", *ends, exists, constants=[size]), location=copy.location)]

    def by_elements(count: int, position: list[ir.Expr]) -> ir.Body:
        def element(number: Any) -> list[ir.Stmt]:
            own = [*position[:-1], position[-1] + number]
            return [store(dst.buffer, dst.at(own), ir.load(src.buffer, copy.source_at(own)))]

        return repeat("e", count, element, "rolled")

    for size in 16, 8, 4:
        if (count := size * 8 // src.buffer.dtype.bits) and fits(count):
            if (body := over_own_chunks(copy, count, partial(piece, size), context)) is None:
                continue
            if (is_aligned := context.alignment_test(src.buffer, size)) is None:
                return body
            unaligned = over_own_chunks(copy, count, partial(by_elements, count), context) or ()
            return (ir.If(is_aligned, body, unaligned, location=copy.location),)
    what = "rows, and each thread's runs in loop_layout," if copy.thread_map else "rows"
    return Decline(f"{what} must start and end at multiples of 4 bytes")


class AsyncCopy:
    name = "cp_async"
    gathers = True

    def offer(self, copy: ir.Copy, context: Context) -> CopyOffer | Decline | None:
        if (copy.src.buffer.scope, copy.dst.buffer.scope) != ("global", "shared"):
            return None
        if not copy.token:
            if QUEUE in context.queues_by_hand:
                return Decline("the program counts its own groups of copies")
            if copy.hints.get("eviction_policy") == "evict_first":  # a hinted cp.async faults on an H100
                return Decline("it takes no hint for the cache")
        if isinstance(issue := issue_copy(copy, context), Decline):
            return issue
        block = ir.Block(
            copy.label,
            (*issue, COMMIT),
            copy.token or ir.Token(copy.label, wait_for_groups, QUEUE),
            location=copy.location,
        )
        return CopyOffer(plain_copy_cycles(copy) * 0.9, lambda: (block,))
