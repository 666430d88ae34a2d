"""Computes an epilogue's values ahead of its mask. Under the branch, each load would wait for the one before.

for i, j in T.Parallel(128, 128):                           for i, j in T.Parallel(128, 128):
    if row + i < end:                                           value[i, j] = acc[i, j] + bias[row + i, j]
        out[row + i, j] = acc[i, j] + bias[row + i, j]      for i, j in T.Parallel(128, 128):
                                                                if row + i < end:
                                                                    out[row + i, j] = value[i, j]
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from ... import ir
from ...ir.effects import roots_changed
from ..analysis.boxes import is_own_element
from ..build import nodes_in
from ..context import Context
from .waves import with_names_written_out


def masked_update(body: ir.Body) -> tuple[list[ir.Stmt], list[ir.Expr], ir.Store | ir.Atomic] | None:
    """The Lets, the `if` conditions and the single store or atomic of a body, or None if it has anything else."""
    *names, last = body or (None,)
    if not all(isinstance(stmt, ir.Let) for stmt in names):
        return None
    if isinstance(last, ir.If) and not last.otherwise and (inner := masked_update(last.then)):
        return [*body[:-1], *inner[0]], [last.condition, *inner[1]], inner[2]
    return (list(body[:-1]), [], last) if isinstance(last, ir.Store | ir.Atomic) else None


def own_sum(loop: ir.Parallel, sums: Set[ir.Buffer]) -> ir.Buffer | None:
    """One of `sums` of which each iteration takes its own element, if the loop's layout is free to follow it."""
    used = (each for each in ir.accesses(loop.body) if each.buffer in sums and not loop.thread_map)
    return next((each.buffer for each in used if is_own_element(each.buffer, each.indices or (), loop)), None)


def _is_harmless(loop: ir.Parallel, changed: Set[ir.Buffer], context: Context) -> bool:
    """Whether every iteration may run: it reads only tensors that nothing writes, and elements of tiles that exist."""
    extents = dict(zip(loop.vars, loop.extents, strict=True))

    def may_run(access: ir.Access) -> bool:
        root, indices = access.buffer.root, access.indices or ()
        if root.scope == "global":
            return context.can_align(root) and root not in changed
        pairs = zip(indices, access.buffer.shape, strict=True)
        return all(ir.op_of(i) == "var" and extents.get(i) == size for i, size in pairs)

    is_checked = any(ir.op_of(each) == "call" and ir.function_of(each) in ir.CHECKS for each in nodes_in(loop.body))
    return not is_checked and all(map(may_run, ir.accesses(loop.body)))


def compute_before_masks(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    sums, changed = {each.c.buffer for each in ir.find(kernel.body, ir.Gemm)}, roots_changed(kernel.body)
    # Under a hand schedule, other threads may be writing the elements of a shared tile that the mask leaves out.
    if not sums or context.lanes == 1 or kernel.barriers or not context.options.automatic_barriers:
        return kernel
    if ir.contains(kernel.body, ir.Role) or kernel.cluster != (1, 1, 1) or context.queues_by_hand:
        return kernel

    def change(loop: ir.Stmt) -> ir.Body | None:
        if not isinstance(loop, ir.Parallel) or (acc := own_sum(loop, sums)) is None:
            return None
        names, conditions, update = masked_update(body := with_names_written_out(loop.body)) or ([], [], None)
        if not conditions or update is None or update.value is None or update.buffer.scope != "global":
            return None
        value = update.value
        if ir.op_of(value) == "cast" and ir.dtype_of(ir.operands(value)[0]) == acc.dtype:
            (value,) = ir.operands(value)  # the store converts two at a time
        held = ir.Buffer(f"{acc.name}_value", acc.shape, ir.dtype_of(value), "fragment", location=loop.location)
        first = replace(loop, body=(*names, ir.Store(held, loop.vars, value, location=update.location)))
        loads = any(each.scope == "global" for each in ir.roots_read(first.body))
        if not loads or not _is_harmless(first, changed, context):
            return None
        stored = replace(update, value=ir.cast(ir.load(held, loop.vars), ir.dtype_of(update.value)))
        body = ir.rewrite(body, lambda stmt: (stored,) if isinstance(stmt, ir.Store | ir.Atomic) else None)
        return first, replace(loop, body=body)

    return replace(kernel, body=ir.rewrite(kernel.body, change))
