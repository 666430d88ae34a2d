"""Turns a `T.Parallel` that only loads a shared tile into cp.async, if its hint says the program will wait for it."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from tilecore import ir
from tilecore.plugin import Context, Decline, aligned_run, call, in_bounds, over_chunks, ref, rewrite_knowing

from .async_copy import BY_HAND

_HINT = "parallel_async_without_async_commit_wait"


def _assignment(body: ir.Body) -> tuple[ir.Store, ir.Expr] | None:
    """Matches `tile[...] = value if condition else 0`, or a plain store. Gives (the store of value, the condition)."""
    values: dict[ir.Var, ir.Expr] = {}
    for let in body[:-1]:
        if not isinstance(let, ir.Let):
            return None
        values[let.var] = ir.substitute(let.value, values)
    match ir.substitute_in(body[-1:], values):
        case (ir.If(condition, (ir.Store() as store,), (ir.Store() as other,)),):
            is_one_place = ir.same(ir.load(store.buffer, store.indices), ir.load(other.buffer, other.indices))
            return (store, condition) if is_one_place and _is_zero(other.value) else None
        case (ir.Store() as store,) if ir.op_of(store.value) == "select":
            condition, chosen, otherwise = ir.operands(store.value)
            return (replace(store, value=chosen), condition) if _is_zero(otherwise) else None
        case (ir.Store() as store,):
            return store, ir.const(True, "bool")
    return None


def _is_zero(expr: ir.Expr) -> bool:
    return ir.same(expr, ir.const(0, ir.dtype_of(expr)))


def _started(loop: ir.Parallel, context: Context) -> ir.Block | Decline:
    store, condition = _assignment(loop.body) or (None, None)
    if store is None or ir.op_of(store.value) != "load" or loop.layout or loop.thread_map:
        return Decline("the loop does more than assign one element of a tensor, or zero")
    tensor, tile, facts, last = ir.buffer_of(store.value), store.buffer, context.known, loop.vars[-1]
    if (tensor.scope, tile.scope) != ("global", "shared") or tensor in context.source.safe_values:
        return Decline("it copies only from a tensor to shared memory, and fills only with zeros")

    # An index may itself be a load, which may be valid only where the condition holds. So such loads are predicated.
    lets: list[ir.Stmt] = []

    def named(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> ir.Expr:
        variable, zero = ir.var(buffer.name, buffer.dtype), ir.const(0, buffer.dtype)
        lets.append(ir.Let(variable, ir.make("select", condition, ir.load(buffer, indices), zero)))
        return variable

    source = tuple(ir.map_loads(index, named) for index in ir.operands(store.value))
    sides = (tile, store.indices), (tensor, source)
    for variable, extent in zip(loop.vars, loop.extents, strict=True):
        facts.bind_range(variable, extent)
    steady = [condition, *(e for _, at in sides for e in (*at[:-1], facts.simplify(at[-1] - last)))]
    if last in ir.vars_used(lets).union(*map(ir.free_vars, steady)):
        return Decline("the loop's last index does not run along the rows, or the condition depends on it")

    def fits(count: int) -> bool:
        lengths = loop.extents[-1], tensor.shape[-1], tile.shape[-1], source[-1] - last
        return all(facts.is_multiple(facts.simplify(n), count) for n in lengths) and all(
            aligned_run(buffer, tuple(ir.substitute(index, {last: 0}) for index in at), count, facts, context)
            for buffer, at in sides
        )

    bits = tensor.dtype.bits
    if (size := next((size for size in (16, 8, 4) if size * 8 >= bits and fits(size * 8 // bits)), None)) is None:
        return Decline("rows must start and end at multiples of 4 bytes")
    exists = ir.all_of([condition, *in_bounds(tensor, source, facts, is_short=context.has_short_offsets(tensor))])
    start = call("copy_async", ref(tile, store.indices, "w"), ref(tensor, source, "r"), exists, constants=[size])

    def piece(position: list[ir.Expr]) -> ir.Body:
        return ir.substitute_in(
            [*lets, replace(start, location=store.location)], dict(zip(loop.vars, position, strict=True))
        )

    label = f"start loading {tile.name}"
    return ir.Block(label, over_chunks(loop.extents, size * 8 // bits, piece, context), BY_HAND, location=loop.location)


class AsyncLoops:
    name = "cp_async"
    stage: Literal["tiles"] = "tiles"
    rank = 5

    def apply(self, kernel: ir.Kernel, context: Context) -> ir.Kernel | None:
        def asks(stmt: ir.Stmt) -> bool:
            return isinstance(stmt, ir.Parallel) and bool(stmt.hints.get(_HINT))

        def change(stmt: ir.Stmt) -> ir.Body | None:
            if not (isinstance(stmt, ir.Parallel) and asks(stmt)):
                return None
            if isinstance(found := _started(stmt, context), Decline):
                context.note("copy", f"this is complete at once; cp_async declined: {found.reason}", stmt.location)
                return (stmt,)
            context.note("copy", "by cp_async, which the program waits for", stmt.location)
            return (found,)

        if not any(map(asks, ir.walk(kernel.body))):
            return None
        context.known = context.facts(kernel)
        return replace(kernel, body=rewrite_knowing(kernel.body, context.known, change))
