"""Lets a tile that a pipelined loop reads element by element run ahead, by copying it to shared memory first.

for i, j in T.Parallel(64, 64):                     T.copy(v[step * 64, 0], v_tile)
    if step * 64 + i < n:                           for i, j in T.Parallel(64, 64):
        u[i, j] = v[step * 64 + i, j] * gate[i]         if step * 64 + i < n:
                                                            u[i, j] = v_tile[i, j] * gate[i]
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from ... import ir
from ..analysis.boxes import box_of, has_whole_sectors
from ..analysis.latency import bytes_of, room_for_tiles
from ..analysis.names import with_names_written_out
from ..analysis.streams import Stream, is_unsynchronised, survey_loads
from ..build import rewrite_knowing
from ..context import Context, may_add_streams
from ..redirect import key_of_place, redirect

_MOST_BYTES = 32 << 10  # of one iteration's new tiles

_Copies = dict[ir.Parallel, dict[Hashable, ir.Copy]]  # for each loop, by the place that it loads


def _parallel_loops(body: ir.Body) -> Iterator[ir.Parallel]:
    """Those that run at most once when the body does."""
    for stmt in body:
        if isinstance(stmt, ir.If):
            yield from _parallel_loops((*stmt.then, *stmt.otherwise))
        elif isinstance(stmt, ir.Parallel) and len(stmt.vars) == 2 and all(isinstance(n, int) for n in stmt.extents):
            yield stmt


def _copy_for(load: ir.Access, loop: ir.Parallel, facts: ir.Facts, context: Context) -> ir.Copy | None:
    """The copy of the box that the load covers, if its rows are whole, aligned vectors."""
    tensor = load.buffer
    box = box_of(tensor, load.indices or (), dict(zip(loop.vars, map(int, loop.extents), strict=True)))
    if box is None or box.axes[-1] != len(tensor.shape) - 1 or not context.can_align(tensor) or tensor.dtype.bits < 8:
        return None
    if not has_whole_sectors(box) or ir.value_of(tensor.element_strides[-1]) != 1:
        return None
    count, loads = context.target.vector_bytes // tensor.dtype.bytes, map(ir.loads_in, box.origin)
    if not all(facts.is_multiple(each, count) for each in (box.origin[-1], *tensor.element_strides[:-1])):
        return None
    if ir.free_vars_of_all(box.origin) & ir.vars_defined(loop.body):
        return None
    if any(ir.buffer_of(each).scope != "global" for found in loads for each in found):
        return None  # the loop's mask may be what keeps that load within its tile
    tile = ir.Buffer(f"{tensor.name}_tile", box.shape, tensor.dtype, "shared", is_implicit=True)
    return ir.Copy(box, ir.Region.whole(tile), location=loop.location)


def _staged(kernel: ir.Kernel, copies: _Copies) -> ir.Kernel:
    def change(loop: ir.Stmt) -> ir.Body | None:
        if not isinstance(loop, ir.Parallel) or not (own := copies.get(loop)):
            return None
        tiles = {place: (copy.dst.buffer, loop.vars) for place, copy in own.items()}
        body = redirect(with_names_written_out(loop.body), lambda *place: tiles.get(key_of_place(*place)))
        return *own.values(), replace(loop, body=body)

    return replace(kernel, body=ir.rewrite(kernel.body, change))


def _worth_their_room(
    kernel: ir.Kernel, copies: _Copies, around: Mapping[ir.Parallel, ir.For], context: Context
) -> _Copies:
    """The copies that would run ahead and fit. Their tensors then never change, and all threads agree on the boxes."""
    found = survey_loads(_staged(kernel, copies)).values()
    streams = {each.copy: each for each in found if isinstance(each, Stream) and not each.why_not_from_the_start}
    tiles = [*{each.root for each in ir.buffers_in(kernel.body) if each.scope == "shared"}]
    for stream in (each for each in streams.values() if each.copy.dst.buffer in tiles):
        tiles += [stream.copy.dst.buffer] * (stream.loop.stages - 1 if stream.loop else 0)
    room, left = room_for_tiles(kernel, context) - bytes_of(tiles), dict.fromkeys(around.values(), _MOST_BYTES)
    kept: _Copies = {}
    for loop, own in copies.items():
        outer = around[loop]
        for place, copy in own.items():
            size, moves = bytes_of([copy.dst.buffer]), ir.vars_used([copy]) & ir.vars_defined([outer])
            if copy in streams and moves and size <= min(left[outer], room // outer.stages):
                kept.setdefault(loop, {})[place] = copy
                left[outer], room = left[outer] - size, room - size * outer.stages
    return kept


def stage_element_loads(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if kernel.barriers or context.queues_by_hand or kernel.starts_early or ir.contains(kernel.body, ir.Role):
        return kernel  # its author has scheduled it
    pipelined = (each for each in ir.find(kernel.body, ir.For) if each.stages > 1 and is_unsynchronised(each.body))
    around = {
        each: loop for loop in pipelined if ir.contains(loop.body, ir.Gemm) for each in _parallel_loops(loop.body)
    }
    if not around or not may_add_streams(context):
        return kernel
    facts = context.facts(kernel)
    left_alone = {each.root for each in (*kernel.layouts, *kernel.safe_values)} | ir.roots_written(kernel.body)
    copies: _Copies = {}

    def consider(loop: ir.Stmt) -> None:
        if isinstance(loop, ir.Parallel) and loop in around:
            for load in ir.accesses(with_names_written_out(loop.body)):
                is_plain = load.buffer.scope == "global" and load.buffer.root not in left_alone and not load.atomic
                if is_plain and (copy := _copy_for(load, loop, facts, context)):
                    copies.setdefault(loop, {}).setdefault(key_of_place(load.buffer, load.indices or ()), copy)

    rewrite_knowing(kernel.body, facts, consider)
    if not copies or not all(map(context.options.allows, ("schedules", "staged_elements"))):
        return kernel
    return _staged(kernel, _worth_their_room(kernel, copies, around, context))
