"""Makes a kernel's plan, and notes for `explain()` why a loop is not pipelined or a load does not run ahead."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ... import ir
from ...engines import BulkEngine, LoadEngine, QueueEngine
from ...strategy import Decline, reasons_in
from ..analysis.streams import Stream, survey_loads
from ..context import Context
from .channels import Reasons, lookahead_channels, producer_channels
from .plan import Channel, Plan
from .producer import plan_with_producer, plan_without_producer

NOT_AHEAD = "does not run ahead"
WAIT = 50  # the cycles of a load's latency that other warps do not hide
_BESIDE_A_PRODUCER = Decline("a producer warp feeds this loop, and a second pipeline would add a barrier to it")


def make_plan(kernel: ir.Kernel, engines: Sequence[LoadEngine], context: Context, guard: ir.Expr | None) -> Plan:
    loops = [stmt for stmt in ir.find(kernel.body, ir.For) if stmt.stages]
    if not loops or not engines or not context.options.allows("schedules"):
        why = "schedules are turned off" if engines else f"{context.target.name} has no way to load ahead"
        for loop in loops:
            context.note("schedule", f"the loop is not pipelined: {why}", loop.location)
        return Plan()

    found = survey_loads(kernel)
    streams = [each for each in found.values() if isinstance(each, Stream)]
    reasons: Reasons = {stream: {} for stream in streams}
    bulk = next((engine for engine in engines if isinstance(engine, BulkEngine)), None)
    fed: list[Channel] = []
    if bulk and any(stream.loop for stream in streams):
        queues = (each for each in engines if isinstance(each, QueueEngine) and each.gathers)
        queue = next((each for each in queues if context.options.allows(each.name)), None)
        fed = producer_channels(kernel, streams, bulk, queue, reasons, context)
    others: list[Channel] = []
    for engine in (engine for engine in engines if not isinstance(engine, BulkEngine)):
        taken = {channel.loop for channel in (*fed, *others)}
        others += lookahead_channels(kernel, [s for s in streams if s.loop not in taken], engine, reasons, context)
        for stream in (s for s in streams if any(s.loop is c.loop for c in fed) and s.loop):
            reasons[stream][engine.name] = _BESIDE_A_PRODUCER
    if bulk and fed:
        plan = plan_with_producer(kernel, bulk, fed, others, guard, context)
    else:
        plan = plan_without_producer(kernel, others, context)
    _explain(loops, found, reasons, plan, context)
    return plan


def _chosen(value: ir.Expr) -> ir.Expr:
    """The `x` of `cast(x if condition else other)`."""
    op = ir.op_of(value)
    return _chosen(ir.operands(value)[op == "select"]) if op in ("cast", "select") else value


def _explain(
    loops: Sequence[ir.For], found: Mapping[ir.Copy, Stream | Decline], reasons: Reasons, plan: Plan, context: Context
) -> None:
    engines = {stream.copy: channel.engine for channel in plan.channels for stream in channel.loads}
    staged = set(ir.walk(loops))
    for copy, stream in found.items():
        if isinstance(stream, Decline):
            if copy in staged:
                context.note("schedule", f"{copy.label} {NOT_AHEAD}: {stream.reason}", copy.location, WAIT)
        elif reasons[stream] and not isinstance(engines.get(copy), BulkEngine) and (copy in staged or plan.producer):
            outcome = "is left to the program's threads" if copy in engines else NOT_AHEAD
            waste = WAIT * (copy in staged and copy not in engines)
            context.note("schedule", f"{copy.label} {outcome}{reasons_in(reasons[stream])}", copy.location, waste)
    for fill in dict.fromkeys(ir.find(loops, ir.Parallel)):
        for store in (each for each in ir.find(fill.body, ir.Store) if each.buffer.scope == "shared"):
            if ir.op_of(load := _chosen(store.value)) == "load" and ir.buffer_of(load).scope == "global":
                what = f"filling {store.buffer.name} from {ir.buffer_of(load).name}"
                why = "only a copy can, or a loop that copies rows of one dtype in pieces of 4 bytes or more"
                context.note("schedule", f"{what} {NOT_AHEAD}: {why}", fill.location, WAIT)
    for loop in loops:
        if engines.keys().isdisjoint(inside := list(ir.walk(loop.body))):
            why = "it has no T.copy from a tensor" if found.keys().isdisjoint(inside) else "no copy in it runs ahead"
            context.note("schedule", f"the loop is not pipelined: {why}", loop.location)
