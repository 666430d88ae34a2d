"""The automatic scheduler. It makes a `Plan` for a kernel, and expands that to the IR that a hand schedule has too.

| File | Job |
|---|---|
| plan | What a plan holds |
| main_loop, guard | Find a GEMM's main loop, and a branch around it that skips whole tiles |
| choose, channels, producer, persistence, stream_k, epilogue, trailing | The policies that fill the plan in |
| ordering, next_tile, pacing, steps | The policies that reorder a loop, once its tile operations are lowered |
| deadlock | Checks that what a policy proposes cannot deadlock |
| expand, ring, lookahead | The expander, which writes the plan out as IR |
| tile_scheduler, uneven_tiles | Lower the loop over tiles that the expander writes |
"""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...engines import BulkEngine, LoadEngine, RegisterEngine
from ..context import Context, from_plugins, raw_addresses_in
from .choose import make_plan
from .expand import expand
from .guard import without_guard
from .ordering import order_loops
from .pacing import pace_groups
from .plan import Plan

__all__ = ["Plan", "order_loops", "pace_groups", "plan_after_layouts", "plan_before_layouts"]


def _engines(context: Context, *, through_registers: bool) -> list[LoadEngine]:
    found = sorted(from_plugins(context, "tilecore_load_engines"), key=lambda engine: engine.name)
    return [engine for engine in found if isinstance(engine, RegisterEngine) == through_registers]


def _planned(kernel: ir.Kernel, engines: list[LoadEngine], context: Context) -> ir.Kernel:
    has_producer = any(isinstance(engine, BulkEngine) for engine in engines)
    kernel, guard = without_guard(kernel, context) if has_producer else (kernel, None)
    context.raw_addresses = raw_addresses_in(kernel)
    context.plan = plan = replace(make_plan(kernel, engines, context, guard), guard=guard)
    for note in plan.notes():
        context.note(note.topic, note.text, note.location)
    return expand(kernel, plan, context)


def plan_before_layouts(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Plans a target that can only prefetch into registers. That adds fragments, so it precedes layout inference."""
    if _engines(context, through_registers=False):
        return kernel
    return _planned(kernel, _engines(context, through_registers=True), context)


def plan_after_layouts(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    engines = _engines(context, through_registers=False)
    return _planned(kernel, engines, context) if engines else kernel
