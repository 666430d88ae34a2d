"""Expands a channel that has no producer: in each iteration, the readers start the loads of a later one."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...engines import QueueEngine
from ..analysis.streams import in_iteration, in_version, versioned_tile
from ..build import repeat, when
from ..context import Context, bulk_engines
from .plan import Channel


def _fences_for(channel: Channel, context: Context) -> ir.Body:
    """The proxy fence, if a background product or a bulk store may read what the threads loaded."""
    readers = [stmt for stream in channel.loads for stmt in stream.readers]
    copied = {(each.src.buffer.scope, each.dst.buffer.scope) for each in ir.find(readers, ir.Copy)}
    if ("shared", "global") in copied or any(each.offer.background for each in ir.find(readers, ir.Gemm)):
        return tuple(each.fence for each in bulk_engines(context) if each.fence)
    return ()


class Stages:
    """A cp.async pipeline of S stages. Iteration i waits for its tiles, then loads i + S - 1 into the stage of i - 1.

    Every iteration commits one group of copies, an empty one if it starts none, so the wait can count groups.
    """

    def __init__(self, channel: Channel, engine: QueueEngine, context: Context) -> None:
        assert channel.loop is not None
        self.channel, self._loop, self._engine = channel, channel.loop, engine
        self._rings = {each: versioned_tile(each, channel.depth, context, is_implicit=True) for each in channel.loads}
        self._version = channel.loop.var % channel.depth
        self._wait = *engine.wait(channel.depth - 2), *_fences_for(channel, context)

    def _start(self, index: ir.Expr | int, ordered: tuple[ir.Buffer, ...] = ()) -> ir.Block:
        loop = self._loop
        loads = {
            stream.copy: in_version(start, stream.copy.dst.buffer.root, self._rings[stream], self._version)
            for stream, start in self.channel.loads.items()
        }
        body = (*when([ir.as_expr(index < loop.extent)], in_iteration(loop, index, loads)), *self._engine.commit)
        return ir.Block(f"start loading {self.channel.name}", body, orders=ordered, location=loop.location)

    def before(self, original: ir.Stmt) -> ir.Body:
        if original is not self._loop:
            return ()
        first = repeat("stage", self.channel.depth - 1, lambda stage: [self._start(stage)])
        return (ir.Block("", first, location=original.location),)

    def after(self, original: ir.Stmt) -> ir.Body:
        return ()

    def instead(self, copy: ir.Stmt) -> ir.Body:
        return ()

    def changed(self, original: ir.Stmt, stmt: ir.Stmt) -> ir.Stmt:
        for stream, ring in self._rings.items():
            if original in stream.readers:
                (stmt,) = in_version([stmt], stream.copy.dst.buffer.root, ring, self._version)
        if original is not self._loop or not isinstance(stmt, ir.For):
            return stmt
        top = (
            ir.Block(f"wait for {self.channel.name}", self._wait, location=stmt.location),
            ir.Barrier(location=stmt.location),
            self._start(stmt.var + (self.channel.depth - 1), tuple(self._rings.values())),
        )
        return replace(stmt, body=(*top, *stmt.body), kind="rolled")


class Prefetch:
    """Loads the next iteration's tiles into registers while this iteration's are used."""

    def __init__(self, channel: Channel) -> None:
        assert channel.loop is not None
        self.channel, self._loop = channel, channel.loop
        self._loads: dict[ir.Stmt, tuple[ir.Copy]] = {}
        for copy in (stream.copy for stream in channel.loads):
            held = ir.Buffer(f"{copy.dst.buffer.name}_next", copy.src.shape, copy.src.buffer.dtype, "fragment")
            self._loads[copy] = (replace(copy, dst=ir.Region.whole(held)),)

    def before(self, original: ir.Stmt) -> ir.Body:
        loop = self._loop
        return when([loop.extent > 0], in_iteration(loop, 0, self._loads)) if original is loop else ()

    def after(self, original: ir.Stmt) -> ir.Body:
        return ()

    def instead(self, copy: ir.Stmt) -> ir.Body:
        assert isinstance(copy, ir.Copy)
        loop, load = self._loop, self._loads[copy]
        ahead = in_iteration(loop, loop.var + 1, {copy: load})
        return replace(copy, src=load[0].dst), *when([loop.var + 1 < loop.extent], ahead)

    def changed(self, original: ir.Stmt, stmt: ir.Stmt) -> ir.Stmt:
        return stmt
