"""Staged loops whose tiles cp.async loads."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from tilecore import ir
from tilecore.plugin import (
    Context,
    Decline,
    Stream,
    find_streams,
    in_pass,
    in_version,
    repeat,
    rewrite_knowing,
    versioned_tile,
    when,
)

from .async_copy import COMMIT, issue_copy, wait_for_groups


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
            if not isinstance(issue := issue_copy(stmt, context), Decline):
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
        body = (*when([ir.as_expr(index < loop.extent)], in_pass(loop, index, loads)), COMMIT)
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
        ir.Block(f"wait for {names}", wait_for_groups(stages - 2), location=loop.location),
        ir.Barrier(location=loop.location),
        start(loop.var + (stages - 1), tuple(rings.values())),
    )
    return first, replace(loop, body=(*top, *reading(loop.body)), kind="rolled")
