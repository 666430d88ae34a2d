"""Splits an epilogue loop into arithmetic on fragments and a copy to the tensor, so that TMA can make the store.

    for i, j in T.Parallel(128, 256):                   if row + 127 < end:
        if row + i < end:                                   for i, j in T.Parallel(128, 256):
            out[column + j, row + i] = f(acc[i, j])             result[j, i] = f(acc[i, j])
                                                            T.copy(result, out[column, row])
                                                        else: the loop on the left

Layout inference leaves `result[j, i]` in the thread that has `acc[i, j]`, so no value moves.
"""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ..analysis.boxes import box_of, is_own_element
from ..analysis.masks import holds_throughout
from ..analysis.names import with_names_written_out
from ..analysis.pressure import sees_its_threads
from ..analysis.streams import foreseeable_in
from ..build import rewrite_knowing
from ..context import Context, bulk_engines


def _parts(body: ir.Body) -> tuple[list[ir.Stmt], list[ir.Expr], ir.Store] | None:
    """The Lets, the `if` conditions and the single store of a body, or None if it has anything else."""
    *names, last = body or (None,)
    if not all(isinstance(stmt, ir.Let) for stmt in names):
        return None
    if isinstance(last, ir.If) and not last.otherwise and (inner := _parts(last.then)):
        return [*body[:-1], *inner[0]], [last.condition, *inner[1]], inner[2]
    return (list(body[:-1]), [], last) if isinstance(last, ir.Store) else None


def _split(loop: ir.Parallel, sums: set[ir.Buffer], facts: ir.Facts) -> tuple[ir.Expr, ir.Body] | None:
    """A condition, and the fragment loop and copy that can replace `loop` where the condition holds; or None."""
    own = (
        a.buffer for a in ir.accesses(loop.body) if a.buffer in sums and is_own_element(a.buffer, a.indices or (), loop)
    )
    if len(loop.vars) != 2 or loop.thread_map or (acc := next(own, None)) is None:
        return None
    if (parts := _parts(with_names_written_out(loop.body))) is None:
        return None
    names, conditions, store = parts
    tensor, inner = store.buffer, ir.vars_defined(names)
    if tensor.scope != "global" or tensor.dtype.bits < 8 or inner & ir.free_vars_of_all([*store.indices, *conditions]):
        return None
    extents = list(zip(loop.vars, acc.static_shape, strict=True))
    for order in dict(extents), dict(extents[::-1]):
        if (box := box_of(tensor, store.indices, order)) and box.axes[-1] == len(box.origin) - 1:
            break
    else:
        return None
    tests = [holds_throughout(condition, loop, facts) for condition in conditions]
    if any(test is None for test in tests) or not all(map(ir.is_index_arithmetic, box.origin)):
        return None
    tests += [index >= 0 for index in box.origin if not facts.proves(index >= 0)]  # as TMA needs
    value = store.value
    if ir.op_of(value) == "cast" and ir.dtype_of(ir.operands(value)[0]) == acc.dtype:
        (value,) = ir.operands(value)  # the copy converts two at a time
    result = ir.Buffer(f"{acc.name}_result", box.shape, ir.dtype_of(value), "fragment", location=loop.location)
    finish = replace(loop, body=(*names, replace(store, buffer=result, indices=tuple(order), value=value)))
    return facts.simplify(ir.all_of(tests)), (finish, ir.Copy(ir.Region.whole(result), box, location=loop.location))


def split_result_loops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    loops = [stmt for stmt in ir.find(kernel.body, ir.For) if stmt.stages]
    sums = {stmt.c.buffer for stmt in ir.find(loops, ir.Gemm)}
    engines = bulk_engines(context)
    if not sums or not engines or not context.options.automatic_barriers or sees_its_threads(kernel):
        return kernel
    for loop in ir.find(kernel.body, ir.Parallel):  # retiling may transpose the sums into another fragment
        if sums & ir.roots_read([loop]):
            sums |= {root for root in ir.roots_written([loop]) if root.scope == "fragment" and len(root.shape) == 2}
    facts, foreseeable = context.facts(kernel), foreseeable_in(kernel)

    def change(stmt: ir.Stmt) -> ir.Body | None:
        if isinstance(stmt, ir.Parallel) and (found := _split(stmt, sums, facts)):
            test, body = found
            is_uniform = all(map(foreseeable, (test, *ir.exprs_of(body[-1]))))
            if (
                is_uniform
                and ir.value_of(test) != 0
                and all(map(context.options.allows, ("copy_loops", "warp_stores")))
            ):
                return body if ir.value_of(test) else (ir.If(test, body, (stmt,), location=stmt.location),)
        return None if isinstance(stmt, ir.If) else (stmt,)

    return replace(kernel, body=rewrite_knowing(kernel.body, facts, change))
