"""Lowers parallel loops to the iterations of each thread, and fragments to registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ... import ir
from ...errors import InternalError
from ...layout.access import IndexFunction
from ...layout.choose import best_run, vector_widths
from ...layout.fit import from_thread_map
from ...layout.fragment import Layout
from ...layout.problem import memory_accesses, usage_of
from ...layout.shared import unflatten
from ...layout.sites import SerialLoops, Use, counted_accesses, inside, outer_locals_written
from ..analysis.masks import without_masks
from ..build import MOST_UNROLLED_SLOTS, local, nodes_in, over_digits, repeat, store, when
from ..context import Context
from ..redirect import Place, redirect
from .preloads import with_loads_first
from .shuffles import is_fetch, lower_fetch
from .traffic import traffic_of

_MOST_UNROLLED_CHUNKS, _MOST_BATCHED_CHUNKS = 32, 16
_FEW_CHUNKS, _FEW_REGISTERS = 4, 48
_FEW_TRIPS, _FEW_ACCESSES = 8, 4
_MOST_UNROLLED_ACCESSES = 4096  # over all trips, for a serial loop of more than _MOST_UNROLLED_CHUNKS trips
_MOST_UNROLLED_NODES = 16_000  # in one loop; the assembler's time grows faster than the code does


def lower_loop(loop: ir.Parallel, serial: SerialLoops, context: Context) -> ir.Block:
    if is_fetch(loop):
        return ir.Block(loop.label, lower_fetch(loop, serial, context), location=loop.location)
    layout = loop.layout
    if layout is None and loop.thread_map and all(isinstance(extent, int) for extent in loop.extents):
        layout = from_thread_map(loop.thread_map, tuple(map(int, loop.extents)))

    def iterations(loop: ir.Parallel) -> ir.Body:
        if layout is not None and layout.threads <= context.threads:
            return with_loads_first(_by_layout(loop, layout, serial, context), loop, context)
        # The only fragments here are a reducer's partial sums, of which each thread updates its own.
        own = [new for stmt in loop.body for new in lower_plain(stmt, serial, context)]
        return with_loads_first(_in_memory_order(replace(loop, body=tuple(own)), context), loop, context)

    body = iterations(loop)
    if context.options.allows("skip_masks") and (found := without_masks(loop, context.known)):
        is_clear, plain = found
        body = (ir.If(ir.make("not", is_clear), body, iterations(plain) if plain.body else ()),)
    line = f" at line {loop.location.line}" if loop.location else ""
    return ir.Block(loop.label or f"parallel loop{line}", body, location=loop.location)


def lower_plain(stmt: ir.Stmt, serial: SerialLoops, context: Context) -> ir.Body:
    """Lowers a statement outside tile operations, which every thread runs: its fragment accesses become registers."""
    if not any(access.buffer.scope == "fragment" for access in ir.accesses([stmt])):
        return (stmt,)
    return _in_registers([stmt], (), Layout.replicated((), context.threads), [], serial, context)


def _by_layout(loop: ir.Parallel, layout: Layout, serial: SerialLoops, context: Context) -> ir.Body:
    thread, body = context.thread, loop.body
    takes_part = context.among_first(layout.threads)
    fragments = [buffer for buffer in ir.buffers_in(body) if buffer.scope == "fragment"]
    save: list[ir.Stmt] = []
    restore: list[ir.Stmt] = []
    if ir.roots_written(body).isdisjoint(fragments):
        takes_part += layout.is_first_replica(thread)
    elif layout.replicas > 1:  # every replica must update its registers, but memory is updated once
        first = layout.is_first_replica(thread)
        body = ir.rewrite(body, lambda stmt: when(first, [stmt]) if _has_outside_effect(stmt) else None)
        for array in outer_locals_written(loop):  # the other replicas may write these, and restore them afterwards
            kept = local(f"{array.name}_before", array.dtype, *array.static_shape)
            save += ir.Declare(kept), *_copy_local(array, kept)
            restore += when([ir.make("not", ir.all_of(first))], _copy_local(kept, array))

    def iteration(digits: list[Any]) -> ir.Body:
        position = [ir.as_expr(index) for index in layout.coordinates(thread, digits)]
        lowered = _in_registers(body, loop.vars, layout, digits, serial, context)
        return when(layout.exists(position), ir.substitute_in(lowered, dict(zip(loop.vars, position, strict=True))))

    usage = usage_of(loop, context.target)
    words = max((context.layouts[f].slots * max(1, f.dtype.bits // 32) for f in fragments), default=0)
    operations = len(nodes_in(body))
    unroll = words <= MOST_UNROLLED_SLOTS and layout.slots * operations <= max(_MOST_UNROLLED_NODES, 32 * operations)
    iterations = over_digits(layout.slot, iteration, vector_axis=usage.axis, vector=usage.vector, unroll=unroll)
    return when(takes_part, (*save, *iterations, *restore))


def _copy_local(src: ir.Buffer, dst: ir.Buffer) -> ir.Body:
    def element(number: Any) -> list[ir.Stmt]:
        position = unflatten(number, src.shape)
        return [store(dst, position, ir.load(src, position))]

    return repeat("e", src.size, element)


def _has_outside_effect(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Atomic | ir.Call) or (
        isinstance(stmt, ir.Store) and stmt.buffer.scope in ("global", "shared")
    )


def _in_registers(
    body: Iterable[ir.Stmt],
    axes: Sequence[ir.Var],
    layout: Layout,
    digits: Sequence[Any],
    serial: SerialLoops,
    context: Context,
) -> ir.Body:
    """Replace each fragment access by the register that the checker confirms for it."""

    def register(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Place | None:
        if buffer.scope != "fragment":
            return None
        use = Use(buffer, indices, IndexFunction.of(indices, axes, context.thread, serial), writes=False)
        slot = use.slot(layout, context.layouts[buffer], digits)
        if slot is None:
            raise InternalError(
                f"threads use elements of {buffer.name} that they do not hold: {context.layouts[buffer]}"
            )
        return context.registers(buffer), [slot]

    result: list[ir.Stmt] = []
    for stmt in body:
        if isinstance(stmt, ir.Store) and stmt.buffer.scope == "fragment":
            use = Use(stmt.buffer, stmt.indices, IndexFunction.of(stmt.indices, axes, context.thread, serial), True)
            if not use.is_served(layout, context.layouts[stmt.buffer]):
                raise InternalError(f"a write to {stmt.buffer.name} misses some of its holders: {layout}")
        lower = partial(
            _in_registers, axes=axes, layout=layout, digits=digits, serial=inside(stmt, serial), context=context
        )
        result += redirect([ir.map_bodies(stmt, lower)], register)
    return tuple(result)


def over_chunks(
    extents: Sequence[Any], vector: int, body: Callable[[list[ir.Expr]], Iterable[ir.Stmt]], context: Context
) -> ir.Body:
    """Distributes a box over the threads in chunks of `vector` along its last axis, coalesced across threads.

    `body(position)` gives the code for the chunk that starts at `position`.
    """
    chunked = [extent if isinstance(extent, int) else ir.make("max", extent, 0) for extent in extents]
    chunked[-1:] = [extent // vector for extent in chunked[-1:]]
    chunks, threads = math.prod(chunked), context.threads

    def one(number: Any) -> ir.Body:
        chunk = number * threads + context.thread
        position = unflatten(chunk, chunked)
        position[-1:] = [index * vector for index in position[-1:]]
        return when([] if isinstance(chunks, int) and chunks % threads == 0 else [chunk < chunks], body(position))

    rounds = (chunks + threads - 1) // threads
    if isinstance(rounds, int):
        # The assembler keeps the addresses of unrolled chunks in registers, of which a loading role has few.
        if rounds > _FEW_CHUNKS and context.team_registers < _FEW_REGISTERS:
            return repeat("chunk", rounds, one, "rolled")
        if rounds <= _MOST_UNROLLED_CHUNKS:
            return repeat("chunk", rounds, one)
        if context.lanes == 1 or not _is_light(one(ir.var("chunk"))):
            return repeat("chunk", rounds, one, "serial")
        # A long loop is unrolled in batches, so that the loads of a batch wait for memory together.
        size = max(n for n in range(1, _MOST_BATCHED_CHUNKS + 1) if rounds % n == 0)
        return repeat("batch", rounds // size, lambda b: repeat("chunk", size, lambda c: one(b * size + c)), "serial")
    counter = ir.var("chunk", ir.dtype_of(rounds))
    return (ir.For(counter, rounds, one(counter)),)


def _is_light(body: ir.Body) -> bool:
    """Whether it is a few accesses and operators. Copies of anything more would take the assembler long."""
    return len(list(ir.accesses(body))) <= _FEW_ACCESSES and all(ir.op_of(node) != "call" for node in nodes_in(body))


def over_own_chunks(
    copy: ir.Copy, vector: int, body: Callable[[list[ir.Expr]], Iterable[ir.Stmt]], context: Context
) -> ir.Body | None:
    """Like `over_chunks`, but follows the copy's `thread_map`. None if that does not give threads whole chunks."""
    if copy.thread_map is None:
        return over_chunks(copy.src.shape, vector, body, context)
    layout = from_thread_map(copy.thread_map, copy.src.shape)
    if layout is None or layout.threads > context.threads:
        return None
    along_rows = (len(layout.shape) - 1, 1)
    steps = [vector if (digit.axis, digit.stride) == along_rows else 1 for digit in layout.slot]
    if math.prod(steps) != vector or any(digit.size % step for digit, step in zip(layout.slot, steps, strict=True)):
        return None

    def one(digits: list[Any]) -> ir.Body:
        slot = [value * step for value, step in zip(digits, steps, strict=True)]
        position = [ir.as_expr(index) for index in layout.coordinates(context.thread, slot)]
        return when(layout.exists(position), body(position))

    takes_part = context.among_first(layout.threads) + layout.is_first_replica(context.thread)
    chunks = [replace(digit, size=digit.size // step) for digit, step in zip(layout.slot, steps, strict=True)]
    return when(takes_part, over_digits(chunks, one))


def _in_memory_order(loop: ir.Parallel, context: Context) -> ir.Body:
    """Lowers a loop that has no layout, since it touches no fragment, to coalesced vector accesses."""
    usage = usage_of(loop, context.target)
    order = sorted(range(len(loop.vars)), key=lambda axis: axis == usage.axis)
    extents = [loop.extents[axis] for axis in order]
    widest = usage.run
    along = [a.buffer for a in memory_accesses(loop.body) if loop.vars and _runs_along(a, loop.vars[usage.axis])]
    if along and all(buffer.scope == "shared" for buffer in along):
        # Threads that each take several vectors of a row in shared memory meet in the same banks.
        one_vector = context.target.vector_bytes * 8 // max(buffer.dtype.bits for buffer in along)
        widest = min(widest, max(one_vector, 32 // usage.element_bits))
    if all(isinstance(extent, int) for extent in extents):  # busy threads before wide vectors, but whole bytes
        widest = min(widest, max(math.prod(extents) // context.threads, 8 // usage.element_bits, 1))
    vector = next(
        n for n in vector_widths(1 << 30, widest) if n == 1 or (extents and context.known.is_multiple(extents[-1], n))
    )
    traffic = traffic_of(loop, usage.axis, vector, context.known, context)
    vector = best_run(traffic, vector, usage.element_bits, context.target.warp_size)

    strip = 2 * vector
    is_transpose = context.lanes > 1 and vector > 1 and _transposes(loop, [loop.vars[axis] for axis in order])
    if has_strips := is_transpose and isinstance(extents[-1], int) and extents[-1] % strip == 0:
        # Threads along a row would all meet in the same banks of the tile whose columns they take. So only two threads
        # lie along it, which is enough to fill a sector, and the next two take the next row.
        extents[-2:] = extents[-1] // strip, extents[-2], strip

    def run(position: list[ir.Expr]) -> ir.Body:
        if has_strips:
            position = [*position[:-3], position[-2], position[-3] * strip + position[-1]]

        def iteration(lane: Any) -> ir.Body:
            indices = [*position[:-1], *(index + lane for index in position[-1:])]
            return ir.substitute_in(
                loop.body, {loop.vars[axis]: index for axis, index in zip(order, indices, strict=True)}
            )

        return repeat("v", vector, iteration, "vectorized")

    return over_chunks(extents, vector, run, context)


def _transposes(loop: ir.Parallel, axes: Sequence[ir.Var]) -> bool:
    """Whether the last of the axes picks the row of a shared tile, and the one before it the column."""
    tiles = (each for each in memory_accesses(loop.body) if each.buffer.scope == "shared" and len(axes) > 1)
    return any(_runs_along(a, axes[-2]) and axes[-1] in ir.free_vars_of_all((a.indices or ())[:-1]) for a in tiles)


def _runs_along(access: ir.Access, variable: ir.Var) -> bool:
    return variable in ir.free_vars_of_all((access.indices or ())[-1:])


def unroll_register_loops(body: ir.Body, context: Context) -> ir.Body:
    """Unrolls the serial loops that index fragments: an array indexed at run time cannot stay in registers.

    Also unrolls short loops of loads.
    """
    arrays = {context.registers(f) for f, layout in context.layouts.items() if layout.slots <= MOST_UNROLLED_SLOTS}

    def indexes(loop: ir.For) -> bool:
        """Whether the loop's variable indexes a register array, or bounds an inner loop whose variable does."""
        indices = (i for a in ir.accesses(loop.body) if a.buffer in arrays for i in a.indices or ())
        bounded = (inner for inner in ir.find(loop.body, ir.For) if loop.var in ir.free_vars(inner.extent))
        return loop.var in ir.free_vars_of_all(indices) or any(map(indexes, bounded))

    def visit(body: ir.Body, unrolled: SerialLoops) -> Iterator[ir.Stmt]:
        for stmt in body:
            around = unrolled
            if isinstance(stmt, ir.For) and (trips := inside(stmt, unrolled).get(stmt.var)):
                is_serial = stmt.kind == "serial"
                if is_serial and (_has_few_loads(stmt) or (_is_worth_unrolling(stmt, trips) and indexes(stmt))):
                    stmt = replace(stmt, kind="unroll")
                around = {**unrolled, stmt.var: trips} if stmt.kind == "unroll" else unrolled
            yield ir.map_bodies(stmt, partial(visit, unrolled=around))

    return tuple(visit(body, {}))


def _has_few_loads(loop: ir.For) -> bool:
    """Whether a short loop with no branch loads from a tensor. Unrolled, its trips wait for memory together."""
    trips = ir.value_of(loop.extent) or 0
    if not 1 < trips <= _FEW_TRIPS or ir.contains(loop.body, ir.Block, ir.Barrier, ir.If, ir.While, ir.Jump):
        return False
    if any(ir.value_of(stmt.extent) is None for stmt in ir.find(loop.body, ir.For)):
        return False
    accesses = list(counted_accesses(loop.body))
    tensors = [access for access, _ in accesses if access.buffer.scope == "global"]
    is_small = trips * sum(count for _, count in accesses) <= _MOST_UNROLLED_ACCESSES // 4
    return is_small and bool(tensors) and not any(access.writes for access in tensors)


def _is_worth_unrolling(loop: ir.For, trips: int) -> bool:
    if trips <= _MOST_UNROLLED_CHUNKS or trips > MOST_UNROLLED_SLOTS:
        return trips <= _MOST_UNROLLED_CHUNKS
    if any(block.token for block in ir.find(loop.body, ir.Block)):
        return False
    return trips * sum(count for _, count in counted_accesses(loop.body)) <= _MOST_UNROLLED_ACCESSES
