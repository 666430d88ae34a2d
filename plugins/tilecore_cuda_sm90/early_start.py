"""Keeps the loads that a schedule runs ahead behind the program's `T.pdl_sync`."""

from __future__ import annotations

from dataclasses import replace

from tilecore import ir
from tilecore.plugin import Context, call

_WAIT = call("grid_dependency_wait")


class EarlyStart:
    scope = "grid"

    def place(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        return kernel

    def allocate(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        """An added producer never meets the program's wait, and a pipelined loop starts its loads before its body."""
        if not kernel.starts_early:
            return kernel
        staged = (stmt for stmt in ir.walk(context.source.body) if isinstance(stmt, ir.For) and stmt.stages)
        is_staged = any(isinstance(stmt, ir.Call) and stmt.name == _WAIT.name for stmt in ir.walk(staged))
        if kernel.threads == context.source.threads and not is_staged:
            return kernel
        first = next((at for at, stmt in enumerate(kernel.body) if _touches_a_tensor(stmt)), 0)
        context.note("schedule", "loads run ahead, so T.pdl_sync is also done before any of them", kernel.location)
        return replace(kernel, body=(*kernel.body[:first], _WAIT, *kernel.body[first:]))


def _touches_a_tensor(stmt: ir.Stmt) -> bool:
    """Barriers may be set up and tensor maps fetched while the previous kernel runs."""
    inner = (each for each in ir.walk([stmt]) if not (isinstance(each, ir.Call) and each.name == "tma_prefetch_map"))
    return any(access.buffer.scope == "global" for each in inner for access in ir.own_accesses(each))
