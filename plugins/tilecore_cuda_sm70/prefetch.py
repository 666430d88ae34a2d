"""Pipelining with no asynchronous copy: the next pass's tiles wait in registers while this pass's are used."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from tilecore import ir
from tilecore.plugin import Context, Stream, find_streams, in_pass, when

_MOST_REGISTERS = 48  # that a thread lends to one loop's tiles


class RegisterPrefetch:
    name = "prefetch"
    stage: Literal["source"] = "source"
    rank = 10

    def apply(self, kernel: ir.Kernel, context: Context) -> ir.Kernel | None:
        held: dict[ir.For, dict[Stream, ir.Region]] = {}
        for stream in find_streams(kernel):
            if (loop := stream.loop) and loop is stream.around[-1] and loop.stages > 1:
                source, ours = stream.copy.src, held.setdefault(loop, {})
                fragment = ir.Buffer(
                    f"{stream.copy.dst.buffer.name}_next", source.shape, source.buffer.dtype, "fragment"
                )
                bits = sum(each.size * each.dtype.bits for each in (fragment, *(r.buffer for r in ours.values())))
                if bits <= _MOST_REGISTERS * 32 * kernel.threads:
                    ours[stream] = ir.Region.whole(fragment)
                    context.note("schedule", f"{source.buffer.name} is loaded one pass ahead", stream.copy.location)

        def change(loop: ir.Stmt) -> ir.Body | None:
            if not isinstance(loop, ir.For) or not held.get(loop):
                return None
            loads = {stream.copy: (replace(stream.copy, dst=region),) for stream, region in held[loop].items()}
            body: list[ir.Stmt] = []
            for stmt in loop.body:
                if isinstance(stmt, ir.Copy) and stmt in loads:
                    ahead = in_pass(loop, loop.var + 1, {stmt: loads[stmt]})
                    body += [replace(stmt, src=loads[stmt][0].dst), *when([loop.var + 1 < loop.extent], ahead)]
                else:
                    body += ir.rewrite([stmt], change)
            return (*when([loop.extent > 0], in_pass(loop, 0, loads)), replace(loop, body=tuple(body)))

        return replace(kernel, body=ir.rewrite(kernel.body, change)) if held else None
