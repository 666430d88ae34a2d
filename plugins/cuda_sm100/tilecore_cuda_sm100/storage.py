"""Tensor memory as a storage space. An automatic accumulator stays there while products and updates use it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

from tilecore import ir
from tilecore.errors import ProgramError
from tilecore.plugin import Context, MemoryPressure, call, ref, rewrite_knowing, when

from . import own_loads, own_products, own_tiles
from .in_place import find_updates, in_place
from .issue import FLOAT4
from .statements import CLUSTER_BARRIER, Commit, cta_group, has_own_tiles, is_scale_copy
from .tcgen05 import accumulator_of, aligned
from .tensor_memory import COLUMNS, FENCE_AFTER, FENCE_BEFORE, SCOPE, Queue, Rows, new_tile

_placements: WeakKeyDictionary[Context, dict[ir.Buffer, own_tiles.Placement]] = WeakKeyDictionary()


def _marks_a_barrier(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Call) and stmt.name == CLUSTER_BARRIER


def _barriers_of_the_pair(source: ir.Kernel) -> list[ir.Buffer]:
    return [*ir.buffers_in(filter(_marks_a_barrier, ir.walk(source.body)))] if cta_group(source) == 2 else []


class TensorMemory:
    scope = SCOPE

    def prepare(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        """Checks the uses of `T.alloc_tmem` tiles, and fixes the layouts of the fragments copied to or from them."""
        body = ir.rewrite(kernel.body, lambda stmt: () if _marks_a_barrier(stmt) else None)
        if not has_own_tiles(kernel):
            return replace(kernel, body=body)
        cta_group(kernel)
        _placements[context] = placements = own_tiles.place_tiles(kernel, context)
        padded = own_loads.padded_tiles(body, context)
        body = ir.map_exprs(body, lambda expr: expr, lambda tile: padded.get(tile, tile)) if padded else body

        def change(stmt: ir.Stmt) -> Iterable[ir.Stmt] | None:
            if isinstance(stmt, ir.Copy) and own_tiles.is_move(stmt):
                return own_tiles.with_fragment(stmt, placements, context)
            if isinstance(stmt, ir.Gemm) and stmt.c.buffer.scope == SCOPE:
                a, b = (FLOAT4 if side.buffer in padded.values() else side.buffer.dtype for side in (stmt.a, stmt.b))
                return [own_products.with_offer(stmt, (a, b), placements, context)]
            if isinstance(stmt, ir.Gemm) and SCOPE in (stmt.a.buffer.scope, stmt.b.buffer.scope):
                raise ProgramError(f"with an operand in tensor memory, {stmt.c.buffer.name} must be too", stmt.location)
            if isinstance(stmt, ir.For) and stmt.stages:
                if (serial := own_products.without_unsafe_stages(stmt, context)) is not stmt:
                    return rewrite_knowing([serial], context.known, change)
            return None

        context.known = context.facts(kernel)
        body = own_tiles.with_votes_sealed(rewrite_knowing(body, context.known, change))
        return replace(kernel, body=body)

    def place(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        for fragment, gemm in {accumulator_of(gemm): gemm for gemm in ir.find(kernel.body, ir.Gemm)}.items():
            if fragment is not None:
                kernel = replace(kernel, body=_keep_in_tensor_memory(kernel.body, gemm, context))
        placements, body = _placements.get(context, {}), kernel.body
        paired = _barriers_of_the_pair(context.source) if placements else []

        def change(stmt: ir.Stmt) -> Iterable[ir.Stmt] | None:
            if isinstance(stmt, Commit):
                if not placements:
                    raise ProgramError("this signals products in tensor memory, and there are none", stmt.location)
                return [own_products.lower_commit(stmt, context)]
            if isinstance(stmt, ir.Copy) and own_tiles.is_move(stmt):
                return [own_tiles.lower_move(stmt, placements, context)]
            if isinstance(stmt, ir.Copy) and own_loads.is_padding(stmt):
                return own_loads.lower_padding(stmt, context)
            if isinstance(stmt, ir.Copy) and stmt.barrier and stmt.barrier.buffer in paired:
                own_loads.check_load_for_a_pair(stmt, context)
            if isinstance(stmt, ir.Parallel) and any(map(is_scale_copy, stmt.body)):
                return [own_products.lower_scale_copies(stmt, placements, context)]
            return None

        def meet(stmt: ir.Stmt) -> ir.Body | None:
            met = own_products.after_its_warp(stmt, context) if isinstance(stmt, ir.Fork | ir.Block) else ()
            return met or ((stmt,) if isinstance(stmt, ir.Block) else None)  # lanes may diverge within a Block

        own_tiles.check_sealed_votes(body)
        if context.memory_pressure > MemoryPressure.NONE:
            body = own_products.with_operands_freed(body, kernel)
        context.known = context.facts(kernel)
        body = rewrite_knowing(body, context.known, meet) if placements else body
        return replace(kernel, body=rewrite_knowing(body, context.known, change))

    def allocate(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        if not (tiles := [buffer for buffer in ir.buffers_in(kernel.body) if buffer.scope == SCOPE]):
            return kernel
        base, used = ir.var("tensor_memory"), 0
        for tile in tiles:
            context.addresses[tile] = base + used
            used += aligned(tile.static_shape[1])
        if used > COLUMNS:
            sizes = ", ".join(f"{tile.name} {aligned(tile.static_shape[1])}" for tile in tiles)
            problem = f"the kernel needs {used} columns of tensor memory ({sizes}), but there are {COLUMNS}"
            raise ProgramError(f"{problem}; use smaller tiles", tiles[-1].location or kernel.location)
        columns, ctas = max(32, 1 << (used - 1).bit_length()), cta_group(context.source)
        body = Queue.with_counts(kernel.body)
        context.note("memory", f"{columns} columns of tensor memory", kernel.location)
        slot, in_first_warp = ir.Buffer("tensor_memory_slot", (1,), ir.dtype("int32"), "shared"), [context.thread < 32]
        claim = when(in_first_warp, [call("tensor_memory_allocate", ref(slot, [0], ""), constants=[columns, ctas])])
        free = when(in_first_warp, [call("tensor_memory_free", base, constants=[columns, ctas])])
        meet: ir.Body = (ir.Barrier(),)
        if ctas == 2:  # both blocks must be running before the pair allocates, and be finished before the pair frees
            claim = call("cluster_sync"), *claim
            meet = call("cluster_arrive", constants=[False]), call("cluster_wait")
            body = own_loads.reporting_to_rank_0(body, _barriers_of_the_pair(context.source))
        meet = FENCE_BEFORE, *meet, FENCE_AFTER
        start = ir.Block("allocate tensor memory", (*Queue.start_all(context), *claim)), *meet
        end = *meet, ir.Block("free tensor memory", free)
        body = (*start, ir.Let(base, ir.load(slot, [0])), *_before_returns(body, end), *end)
        # A block that takes all of tensor memory is alone on its SM, so the assembler may give it all the registers.
        return replace(kernel, body=body, min_blocks=kernel.min_blocks or int(columns == COLUMNS))


def _before_returns(body: ir.Body, end: ir.Body) -> ir.Body:
    def is_return(stmt: ir.Stmt) -> bool:
        return isinstance(stmt, ir.Jump) and stmt.kind == "return"

    def change(stmt: ir.Stmt) -> ir.Body | None:
        if isinstance(stmt, ir.Block | ir.Fork) and (jump := next(filter(is_return, ir.walk([stmt])), None)):
            problem = "the whole block frees its tensor memory at the end, so only all its threads can return early"
            raise ProgramError(problem, jump.location)
        return (*end, stmt) if is_return(stmt) else None

    return ir.rewrite(body, change)


def _keep_in_tensor_memory(body: ir.Body, example: ir.Gemm, context: Context) -> ir.Body:
    """Keeps the accumulator in tensor memory over each run of statements in which only products and updates use it.

    It is copied in from registers before the run, unless the first product clears it, and copied back after the run.
    """
    fragment = example.c.buffer
    rows: Rows = example.offer.lower.rows
    tile = new_tile(fragment.name, fragment.size // 128)
    updates = find_updates(body, fragment, context)
    updating = set(ir.walk(updates))
    shapes = [s.offer.lower.shape for s in ir.find(body, ir.Gemm) if accumulator_of(s) is fragment]

    def can_stay(stmt: ir.Stmt) -> bool:
        return not _jumps_out(stmt) and all(
            access.buffer is not fragment or accumulator_of(inner) is fragment or inner in updating
            for inner in ir.walk([stmt])
            for access in ir.own_accesses(inner)
        )

    def with_tile(stmt: ir.Stmt) -> list[ir.Stmt] | None:
        if isinstance(stmt, ir.Parallel) and stmt in updates:
            return [in_place(stmt, fragment, tile, rows, context)]
        if not isinstance(stmt, ir.Gemm) or accumulator_of(stmt) is not fragment:
            return None
        # Only products of one shape may follow each other into an accumulator. The first shapes of all accumulators
        # share a queue, so that a wait for one such product can leave a later one in flight.
        shape = stmt.offer.lower.shape
        placed = replace(stmt.offer.lower, acc=tile, queue="tcgen05" if shape == shapes[0] else shape.queue)
        return [replace(stmt, offer=replace(stmt.offer, lower=placed))]

    def move(*, inward: bool) -> ir.Stmt:
        return rows.move(fragment, tile, 0, fragment.static_shape[1], context, inward=inward)

    def visit(body: ir.Body) -> list[ir.Stmt]:
        result: list[ir.Stmt] = []
        for is_run, group in itertools.groupby(body, can_stay):
            run = list(group)
            users = [n for n, stmt in enumerate(run) if fragment in ir.buffers_in([stmt])]
            if not is_run or not users:
                result += [ir.map_bodies(stmt, visit) for stmt in run]
                continue
            first = run[users[0]]
            overwrites = isinstance(first, ir.Gemm) and ir.value_of(first.clear)
            result += run[: users[0]] + ([] if overwrites else [move(inward=True)])
            result += [*ir.rewrite(run[users[0] :], with_tile), move(inward=False)]
        return result

    return tuple(visit(body))


def _jumps_out(stmt: ir.Stmt) -> bool:
    inner = () if isinstance(stmt, ir.For | ir.While) else itertools.chain(*ir.bodies_of(stmt))
    return isinstance(stmt, ir.Jump) or any(map(_jumps_out, inner))
