"""Warpgroups that take turns at the tensor cores."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from tilecore import ir
from tilecore.plugin import Context, call, when

from .roles import CONSUMERS
from .wgmma import WARPGROUP

_FIRST_BARRIER = 2  # after those of the whole block and of the user's threads


class Turns:
    """Where a loop issues two products together and then works on one's result, warpgroups take turns to issue.

    One's other work then runs under another's products, where otherwise they would all do the same at once. A turn
    holds only issues and waits for tiles. Those wait for no release that a waiting warpgroup still owes.
    """

    name = "turns"
    stage: Literal["blocks"] = "blocks"
    rank = 50

    def apply(self, kernel: ir.Kernel, context: Context) -> ir.Kernel | None:
        groups, group = context.threads // WARPGROUP, ir.var("group")
        consumers = next((s for s in kernel.body if isinstance(s, ir.Role) and s.name == CONSUMERS), None)
        if consumers is None or groups < 2 or context.threads % WARPGROUP:
            return None
        rings = {tile for stmt in ir.walk(consumers.body) if isinstance(stmt, ir.Block) for tile in stmt.acquires}
        await_turn = call("named_barrier_sync", group + _FIRST_BARRIER, 2 * WARPGROUP)
        following = ir.make("select", group < groups - 1, group + _FIRST_BARRIER + 1, _FIRST_BARRIER)
        pass_turn = call("named_barrier_arrive", following, 2 * WARPGROUP)

        def is_issue(stmt: ir.Stmt) -> bool:
            """Any other shared tile might need a barrier, which a warpgroup must not meet while it has the turn."""
            if not (isinstance(stmt, ir.Block) and stmt.token and stmt.token.chains):
                return False
            return all(each.root in rings for each in ir.buffers_in([stmt]) if each.scope != "local")

        def change(loop: ir.Stmt) -> ir.Body | None:
            if not isinstance(loop, ir.For) or not loop.stages:
                return None
            issues = [n for n, stmt in enumerate(loop.body) if is_issue(stmt)]
            if len(issues) != 2:
                return None
            first, last = issues
            between, after = loop.body[first + 1 : last], loop.body[last + 1 :]
            works = any(isinstance(s, ir.Block) and not (s.releases or s.acquires) for s in after)
            if not works or not all(isinstance(stmt, ir.Block) and stmt.acquires for stmt in between):
                return None
            context.note("schedule", "the warpgroups take turns to issue their products", loop.location)
            return (
                replace(loop, body=(*loop.body[:first], await_turn, *loop.body[first : last + 1], pass_turn, *after)),
            )

        if (body := ir.rewrite(consumers.body, change)) == consumers.body:
            return None
        warp = ir.var("warp")
        start = (call("warp_index", result=warp), ir.Let(group, warp // 4), *when([group >= groups - 1], [pass_turn]))
        consumers_in_turn = replace(consumers, body=(*start, *body, *when([group < 1], [await_turn])))
        return replace(kernel, body=tuple(consumers_in_turn if stmt is consumers else stmt for stmt in kernel.body))
