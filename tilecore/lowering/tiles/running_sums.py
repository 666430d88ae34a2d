"""Sums across threads once, after a loop that only scales and accumulates the result, as online softmax does.

    for step in ...:
        T.reduce_sum(weights, mass)          each thread sums only its own elements
        total = total * decay + mass         each thread keeps its own part of the total
                                             after the loop, the threads add up their parts

This is valid because the update is linear in the parts. It rounds differently, so it needs fast math.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

from ... import ir
from ..build import rewrite_knowing
from ..context import Context
from .reduce import Reduction


def _reads_any(value: ir.Expr, parts: list[ir.Buffer]) -> bool:
    return any(ir.buffer_of(load).root in parts for load in ir.loads_in(value))


def _is_linear(value: ir.Expr, parts: list[ir.Buffer], point: tuple[ir.Var, ...]) -> bool:
    """Whether `value` is a sum of elements of `parts` at `point`, each times a factor that all threads agree on."""
    op, operands = ir.op_of(value), ir.operands(value)
    if op == "load":
        return ir.buffer_of(value) in parts and _is_at(operands, point)
    if op in ("add", "sub"):
        return all(_is_linear(each, parts, point) for each in operands)
    return op == "mul" and any(
        _is_linear(term, parts, point) and _is_factor(factor, parts, point)
        for term, factor in (operands, operands[::-1])
    )


def _is_factor(value: ir.Expr, parts: list[ir.Buffer], point: tuple[ir.Var, ...]) -> bool:
    """Whether it is computed from constants and other fragments alone, whose replicas are equal."""
    is_replicated = all(ir.buffer_of(load).scope == "fragment" for load in ir.loads_in(value))
    return is_replicated and ir.free_vars(value) <= set(point) and not _reads_any(value, parts)


def _is_at(indices: tuple[ir.Expr, ...], point: tuple[ir.Var, ...]) -> bool:
    return len(indices) == len(point) and all(map(ir.same, indices, point))


def _fed_by(reduction: ir.Reduce, loop: ir.For) -> list[ir.Buffer]:
    """The reduction's result, and every buffer that the loop computes from it."""
    parts, stores = [reduction.dst.buffer], ir.find(loop.body, ir.Store)
    while new := [
        each.buffer.root for each in stores if each.buffer.root not in parts and _reads_any(each.value, parts)
    ]:
        parts.append(new[0])
    return parts


def _may_hold_parts(parts: list[ir.Buffer], reduction: ir.Reduce, loop: ir.For, context: Context) -> bool:
    """Whether the loop uses these fragments only in linear, element-wise updates."""
    layout = context.layouts[reduction.dst.buffer]

    def keeps_parts(stmt: ir.Stmt, point: tuple[ir.Var, ...]) -> bool:
        if isinstance(stmt, ir.Store) and stmt.buffer in parts:
            return _is_at(stmt.indices, point) and _is_linear(stmt.value, parts, point)
        return not uses_parts(stmt)

    def uses_parts(stmt: ir.Stmt) -> bool:
        return any(buffer.root in parts for buffer in ir.buffers_in([stmt]))

    users = [stmt for stmt in loop.body if stmt is not reduction and uses_parts(stmt)]
    return all(each.dtype == "float32" and context.layouts.get(each) == layout for each in parts) and all(
        isinstance(user, ir.Parallel) and user.layout == layout and all(keeps_parts(s, user.vars) for s in user.body)
        for user in users
    )


def _with_sum_deferred(
    reduction: ir.Reduce, parts: list[ir.Buffer], loop: ir.For, uses: Counter[ir.Buffer], context: Context
) -> ir.Body | None:
    """The loop and the code around it, or None. `uses` counts the kernel's accesses to each buffer."""
    lowered = Reduction(reduction, context)
    if not lowered.is_spread or not _may_hold_parts(parts, reduction, loop, context):
        return None
    modes = {each: [access.mode for access in ir.accesses(loop.body) if access.buffer is each] for each in parts}
    totals = [each for each in parts if modes[each][0] == "r"]  # the others are written anew in each iteration
    if not totals or any(len(modes[each]) < uses[each] for each in parts if each not in totals):
        return None
    names = " and ".join(total.name for total in totals)
    context.note("schedule", f"each thread keeps its part of {names}, to be summed after the loop", reduction.location)
    joins = [Reduction(replace(reduction, dst=ir.Region.whole(total)), context) for total in totals]
    own = lowered.block(f"reduce_sum of {reduction.src.buffer.name} in each thread", lowered.within_threads())
    return (
        *(each.block(f"leave {each.results.name} to one thread", each.in_first_thread()) for each in joins),
        replace(loop, body=tuple(own if stmt is reduction else stmt for stmt in loop.body)),
        *(block for each in joins for block in each.across_threads(f"sum the parts of {each.results.name}")),
    )


def defer_running_sums(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    is_by_hand = any(product.token for product in ir.find(kernel.body, ir.Gemm))  # its author tuned the order
    if not context.options.fast_math or is_by_hand or not ir.contains(kernel.body, ir.Reduce):
        return kernel
    uses = Counter(access.buffer.root for access in ir.accesses(kernel.body))

    def change(loop: ir.Stmt, taken: frozenset[ir.Buffer] = frozenset()) -> ir.Body | None:
        """`taken` are the parts and sources of the sums that wait already. In `total += a * b`, only one can."""
        if not isinstance(loop, ir.For) or ir.contains(loop.body, ir.Jump):
            return None
        for stmt in loop.body:
            if not isinstance(stmt, ir.Reduce) or stmt.op != "sum" or not context.options.allows("running_sums"):
                continue
            parts = _fed_by(stmt, loop)
            if taken.isdisjoint(parts) and (deferred := _with_sum_deferred(stmt, parts, loop, uses, context)):
                taken = taken.union(parts, [stmt.src.buffer.root])
                return rewrite_knowing(deferred, context.known, partial(change, taken=taken))
        return None

    context.known = context.facts(kernel)
    return replace(kernel, body=rewrite_knowing(kernel.body, context.known, change))
