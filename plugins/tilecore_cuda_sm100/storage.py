"""The storage space: accumulators stay in tensor memory for as long as only products use them."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilecore import ir
from tilecore.errors import InternalError
from tilecore.plugin import Context, call, ref, when

from .tcgen05 import Product, aligned
from .tensor_memory import COLUMNS, FENCE_AFTER, FENCE_BEFORE, SCOPE, Queue, new_tile


def _accumulator_of(stmt: ir.Stmt) -> ir.Buffer | None:
    return stmt.c.buffer if isinstance(stmt, ir.Gemm) and isinstance(stmt.offer.lower, Product) else None


class TensorMemory:
    scope = SCOPE

    def place(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        products = {_accumulator_of(stmt): stmt for stmt in ir.walk(kernel.body)}
        for fragment, gemm in products.items():
            if fragment is not None and isinstance(gemm, ir.Gemm):
                kernel = replace(kernel, body=_keep_in_tensor_memory(kernel.body, gemm, context))
        return kernel

    def allocate(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        if not (tiles := [buffer for buffer in ir.buffers_in(kernel.body) if buffer.scope == SCOPE]):
            return kernel
        base, used = ir.var("tensor_memory"), 0
        for tile in tiles:
            context.addresses[tile] = base + used
            used += aligned(tile.static_shape[1])
        if used > COLUMNS:
            raise InternalError(f"{kernel.name} was given {used} columns of tensor memory")
        columns = max(32, 1 << (used - 1).bit_length())
        context.note("memory", f"{columns} columns of tensor memory", kernel.location)
        slot, in_first_warp = ir.Buffer("tensor_memory_slot", (1,), ir.dtype("int32"), "shared"), [context.thread < 32]
        claim = (call("tensor_memory_allocate", ref(slot, [0], ""), constants=[columns]), *Queue.of(context).start())
        body = (
            ir.Block("allocate tensor memory", when(in_first_warp, claim)),
            *(FENCE_BEFORE, ir.Barrier(), FENCE_AFTER),
            ir.Let(base, ir.load(slot, [0])),
            *kernel.body,
            *(FENCE_BEFORE, ir.Barrier(), FENCE_AFTER),
            ir.Block(
                "free tensor memory", when(in_first_warp, [call("tensor_memory_free", base, constants=[columns])])
            ),
        )
        return replace(kernel, body=body)


def _keep_in_tensor_memory(body: ir.Body, example: ir.Gemm, context: Context) -> ir.Body:
    """Each run of statements in which only products use the fragment moves it in before, and out after."""
    fragment, rows = example.c.buffer, example.offer.lower.rows
    tile = new_tile(fragment.name, fragment.size // 128)

    def only_multiplies(stmt: ir.Stmt) -> bool:
        return not _jumps_out(stmt) and all(
            access.buffer is not fragment or _accumulator_of(inner) is fragment
            for inner in ir.walk([stmt])
            for access in ir.own_accesses(inner)
        )

    def with_tile(stmt: ir.Stmt) -> list[ir.Stmt] | None:
        if not isinstance(stmt, ir.Gemm) or _accumulator_of(stmt) is not fragment:
            return None
        return [replace(stmt, offer=replace(stmt.offer, lower=replace(stmt.offer.lower, acc=tile)))]

    def visit(body: ir.Body) -> list[ir.Stmt]:
        result: list[ir.Stmt] = []
        for is_run, group in itertools.groupby(body, only_multiplies):
            run = list(group)
            users = [n for n, stmt in enumerate(run) if fragment in ir.buffers_in([stmt])]
            if not is_run or not users:
                result += [ir.map_bodies(stmt, visit) for stmt in run]
                continue
            first = run[users[0]]
            overwrites = isinstance(first, ir.Gemm) and ir.value_of(first.clear)
            result += run[: users[0]] + ([] if overwrites else [rows.move(fragment, tile, context, inward=True)])
            result += [*ir.rewrite(run[users[0] :], with_tile), rows.move(fragment, tile, context, inward=False)]
        return result

    return tuple(visit(body))


def _jumps_out(stmt: ir.Stmt) -> bool:
    inner = () if isinstance(stmt, ir.For | ir.While) else itertools.chain(*ir.bodies_of(stmt))
    return isinstance(stmt, ir.Jump) or any(map(_jumps_out, inner))
