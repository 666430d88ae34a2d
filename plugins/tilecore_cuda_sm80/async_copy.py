"""Copies from a tensor to shared memory that pass by the registers (cp.async), alone or in a pipeline."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from tilecore import ir
from tilecore.plugin import (
    Context,
    CopyOffer,
    Decline,
    Stream,
    aligned_run,
    call,
    find_streams,
    in_bounds,
    in_pass,
    in_version,
    over_chunks,
    plain_copy_cycles,
    ref,
    repeat,
    rewrite_knowing,
    versioned_tile,
    when,
)

_COMMIT = call("copy_async_commit")


def _wait(pending: int) -> ir.Body:
    return (call("copy_async_wait", constants=[pending]),)


def _issue(copy: ir.Copy, context: Context) -> ir.Body | Decline:
    """Each thread's share of the copy, in the widest pieces that lie wholly inside the tensor or wholly outside."""
    src, dst, facts = copy.src, copy.dst, context.known
    if src.buffer.dtype != dst.buffer.dtype or src.buffer in context.source.safe_values:
        return Decline("it cannot convert, nor fill with anything but zeros")
    if not src.shape or any(side.axes[-1] != len(side.origin) - 1 for side in (src, dst)):
        return Decline("the rows are not contiguous")

    def fits(count: int) -> bool:
        lengths = (src.shape[-1], src.buffer.shape[-1], src.origin[-1], dst.buffer.shape[-1])
        whole = all(facts.is_multiple(facts.simplify(n), count) for n in (*lengths, *src.buffer.element_strides[:-1]))
        return whole and all(aligned_run(side.buffer, side.origin, count, facts, context) for side in (dst, src))

    bits = src.buffer.dtype.bits
    size = next((size for size in (16, 8, 4) if size * 8 >= bits and fits(size * 8 // bits)), None)
    if size is None:
        return Decline("rows must start and end at multiples of 4 bytes")
    count = size * 8 // bits

    def piece(position: list[ir.Expr]) -> list[ir.Stmt]:
        exists = ir.all_of(in_bounds(src.buffer, src.at(position), facts))
        ends = ref(dst.buffer, dst.at(position), "w"), ref(src.buffer, src.at(position), "r")
        return [replace(call("copy_async", *ends, exists, constants=[size]), location=copy.location)]

    return over_chunks(src.shape, count, piece, context)


class AsyncCopy:
    name = "cp_async"

    def offer(self, copy: ir.Copy, context: Context) -> CopyOffer | Decline | None:
        if (copy.src.buffer.scope, copy.dst.buffer.scope) != ("global", "shared"):
            return None
        if not context.options.automatic_barriers:
            return Decline("the program places its own barriers")
        if copy.hints.get("eviction_policy") == "evict_first":  # a hinted cp.async faults on an H100
            return Decline("it takes no hint for the cache")
        if isinstance(issue := _issue(copy, context), Decline):
            return issue
        block = ir.Block(copy.label, (*issue, _COMMIT), ir.Token(copy.label, _wait, "cp.async"), location=copy.location)
        return CopyOffer(plain_copy_cycles(copy) * 0.9, lambda: (block,))


class AsyncPipeline:
    """With S stages, pass i waits for its own tiles, then starts those of pass i + S - 1 where pass i - 1 read.

    Every pass closes one group of copies, an empty one if it starts none, so the wait can count groups.
    """

    name = "cp_async"
    stage: Literal["tiles"] = "tiles"
    rank = 20

    def apply(self, kernel: ir.Kernel, context: Context) -> ir.Kernel | Decline | None:
        if not context.options.automatic_barriers:
            return Decline("the program places its own barriers")
        # Rewriting a loop makes new statements of those in it and around it, so streams are found again after each.
        while issues := _plan_one_loop(kernel, context):
            loop = next(iter(issues)).loop
            assert loop is not None
            instead: dict[ir.Stmt, ir.Body] = {loop: _pipelined(loop, issues, context)}
            kernel = replace(kernel, body=ir.rewrite(kernel.body, instead.get))
        return kernel


def _plan_one_loop(kernel: ir.Kernel, context: Context) -> dict[Stream, ir.Body]:
    streams = {s.copy: s for s in find_streams(kernel) if s.loop and s.loop.stages > 1 and _once_a_pass(s)}
    issues: dict[Stream, ir.Body] = {}

    def plan(stmt: ir.Stmt) -> None:
        if isinstance(stmt, ir.Copy) and (stream := streams.get(stmt)) and all(s.loop is stream.loop for s in issues):
            if not isinstance(issue := _issue(stmt, context), Decline):
                issues[stream] = issue

    if streams:
        context.known = context.facts(kernel)
        rewrite_knowing(kernel.body, context.known, plan)
    return issues


def _once_a_pass(stream: Stream) -> bool:
    return all(isinstance(stmt, ir.If) for stmt in stream.around[stream.around.index(stream.loop) + 1 :])


def _pipelined(loop: ir.For, issues: dict[Stream, ir.Body], context: Context) -> ir.Body:
    stages = loop.stages
    rings = {stream: versioned_tile(stream, stages, context) for stream in issues}
    names = " and ".join(ring.name for ring in rings.values())
    context.note("schedule", f"cp.async loads {names}, {stages} deep", loop.location)

    def start(index: ir.Expr | int, ordered: tuple[ir.Buffer, ...] = ()) -> ir.Block:
        loads = {
            stream.copy: in_version(issue, stream.copy.dst.buffer.root, rings[stream], loop.var % stages)
            for stream, issue in issues.items()
        }
        body = (*when([ir.as_expr(index < loop.extent)], in_pass(loop, index, loads)), _COMMIT)
        return ir.Block(f"start loading {names}", body, orders=ordered, location=loop.location)

    def reading(body: ir.Body) -> list[ir.Stmt]:
        result = []
        for stmt in (stmt for stmt in body if not any(stream.copy is stmt for stream in issues)):
            new = ir.map_bodies(stmt, reading)
            for stream in (stream for stream in issues if stmt in stream.readers):
                (new,) = in_version([new], stream.copy.dst.buffer.root, rings[stream], loop.var % stages)
            result.append(new)
        return result

    first = ir.Block("", repeat("stage", stages - 1, lambda stage: [start(stage)]), location=loop.location)
    top = (
        ir.Block(f"wait for {names}", _wait(stages - 2), location=loop.location),
        ir.Barrier(location=loop.location),
        start(loop.var + (stages - 1), tuple(rings.values())),
    )
    return first, replace(loop, body=(*top, *reading(loop.body)), kind="rolled")
