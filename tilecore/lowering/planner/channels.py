"""Chooses a load engine for each stream (a copy that may run ahead), and groups the streams into channels."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from ... import ir
from ...engines import BulkEngine, QueueEngine, RegisterEngine
from ...strategy import Decline
from ..analysis.divergence import escapes
from ..analysis.latency import stages_against_latency
from ..analysis.streams import Stream
from ..build import rewrite_knowing
from ..context import Context
from .main_loop import is_product_loop
from .plan import Channel

Answer = TypeVar("Answer")
Reasons = dict[Stream, dict[str, Decline]]  # by technique, why it declined the stream

_BESIDE_A_GATHER = Decline("rows are gathered here, and one pipeline is to serve all the loads")


def ask(
    kernel: ir.Kernel, streams: Iterable[Stream], question: Callable[[ir.Copy], Answer], context: Context
) -> dict[Stream, Answer]:
    """Calls `question` on each stream's copy, with `context.known` set to the facts that hold at that copy."""
    by_copy: dict[ir.Stmt, Stream] = {stream.copy: stream for stream in streams}
    answers: dict[Stream, Answer] = {}

    def visit(stmt: ir.Stmt) -> None:
        if stream := by_copy.get(stmt):
            answers[stream] = question(stream.copy)

    if by_copy:
        context.known = context.facts(kernel)
        rewrite_knowing(kernel.body, context.known, visit)
    return answers


def _why_no_producer(kernel: ir.Kernel, engine: BulkEngine, context: Context) -> Decline | None:
    if not context.options.allows("warp_specialization"):
        return Decline("it is turned off")
    statements = list(ir.walk(kernel.body))
    if ir.contains(kernel.body, ir.Role, ir.Budget):
        return Decline("the program gives its threads roles of its own")
    if kernel.barriers or any(barrier.threads for barrier in ir.find(kernel.body, ir.Barrier)):
        return Decline("the program has its own barrier objects or named barriers")
    if any(_tokens_by_hand(stmt) or (isinstance(stmt, ir.Copy | ir.Gemm) and stmt.strategy) for stmt in statements):
        return Decline("the program starts and awaits asynchronous operations itself")
    if kernel.cooperative or (kernel.cluster != (1, 1, 1) and not _meets_only_at_the_end(kernel)):
        return Decline("the program has its own grid barrier or clusters")
    if kernel.min_blocks > 1 and not ir.contains(kernel.body, ir.Gemm):
        return Decline("the program says how many blocks must fit an SM")
    waits = list(filter(engine.awaits_previous_kernel, statements))
    if kernel.starts_early and not (waits and set(waits) <= set(kernel.body)):
        return Decline("the wait for the previous kernel is in a loop or a branch, where a producer cannot repeat it")
    return engine.why_no_producer(kernel, context)


def _why_threads_suffice(
    kernel: ir.Kernel, streams: Sequence[Stream], queue: QueueEngine | None, context: Context
) -> Decline | None:
    """With no product to feed and little to load, a producer only takes room from other blocks."""
    looped = [stream for stream in streams if stream.loop]
    bits = sum(math.prod(each.copy.src.shape) * each.copy.src.buffer.dtype.bits for each in looped)
    if not queue or ir.contains(kernel.body, ir.Gemm):
        return None
    if None not in (grid := [*map(ir.value_of, kernel.grid)]) and math.prod(grid) <= context.target.sm_count:
        return None  # no other block is waiting for the room
    is_precaution = None in grid and all(stages_against_latency(s.loop, kernel, context) for s in looped if s.loop)
    if bits > 8 * context.target.vector_bytes * kernel.threads and not is_precaution:
        return None
    taken = sum(len(each.loads) for each in lookahead_channels(kernel, looped, queue, defaultdict(dict), context))
    return Decline("the tiles are small, and there is no product") if taken == len(looped) else None


def _meets_only_at_the_end(kernel: ir.Kernel) -> bool:
    """Whether the only calls are cluster barriers after the last loop. They wait only for a producer to exit."""
    loops = (at for at, stmt in enumerate(kernel.body) if ir.contains([stmt], ir.For))
    tail, calls = kernel.body[max(loops, default=0) + 1 :], ir.find(kernel.body, ir.Call)
    filled = [stmt.dst.buffer.root for stmt in ir.find(kernel.body, ir.Copy)]
    is_refilled = len(filled) > len(set(filled))  # the producer would wait for the tile's readers
    return (
        bool(calls)
        and not is_refilled
        and all(s in tail and s.name in ("cluster_arrive", "cluster_wait") for s in calls)
    )


def _tokens_by_hand(stmt: ir.Stmt) -> list[ir.Token]:
    return [operand for operand in ir.operands_of(stmt) if isinstance(operand, ir.Token) and operand.by_hand]


def _gathered_by_producer(
    kernel: ir.Kernel, streams: Sequence[Stream], engine: BulkEngine, queue: QueueEngine, context: Context
) -> dict[Stream, ir.Body]:
    """Each producer thread's code for the gathers in a GEMM main loop, whose consumers have no time to gather."""
    plain = [stream for stream in streams if stream.loop and is_product_loop(stream.loop)]
    if not plain or kernel.threads % engine.gathering_threads or not context.options.allows("producer_gathers"):
        return {}
    role = ir.Role("producer", kernel.threads, engine.gathering_threads, kernel.body)
    wider = replace(kernel, body=(role,), threads=role.first + role.count)
    answers = ask(wider, plain, lambda copy: queue.start(copy, context), context)
    return {stream: code for stream, code in answers.items() if not isinstance(code, Decline)}


def producer_channels(
    kernel: ir.Kernel,
    streams: Sequence[Stream],
    engine: BulkEngine,
    queue: QueueEngine | None,
    reasons: Reasons,
    context: Context,
) -> list[Channel]:
    """The producer's channels. Streams with the same first and last reader share a channel, and so its mbarriers."""
    why = _why_no_producer(kernel, engine, context) or _why_threads_suffice(kernel, streams, queue, context)
    candidates = [stream for stream in streams if not (why or stream.why_not_from_the_start)]
    answers = dict[Stream, object](ask(kernel, candidates, lambda copy: engine.offer_load(copy, 1, context), context))
    rows = [stream for stream, load in answers.items() if stream.copy.var is not None and isinstance(load, Decline)]
    gathered = _gathered_by_producer(kernel, rows, engine, queue, context) if queue and rows else {}
    answers |= gathered
    gathering = {s.loop for s in streams if s.copy.var is not None and (s not in answers or s in {*rows} - {*gathered})}
    groups: dict[tuple[ir.Stmt, ir.Stmt], dict[Stream, object]] = {}
    for stream in streams:
        if reason := why or stream.why_not_from_the_start or (stream.loop in gathering and _BESIDE_A_GATHER):
            reasons[stream]["warp_specialization"] = reason
        elif isinstance(load := answers[stream], Decline):
            reasons[stream][engine.name.lower()] = load
        else:
            groups.setdefault((stream.readers[0], stream.readers[-1]), {})[stream] = load
    channels = []
    for loads in groups.values():
        depth = loop.stages if (loop := next(iter(loads)).loop) else 1
        channels.append(Channel(engine, loads, depth, queue=None if gathered.keys().isdisjoint(loads) else queue))
    return channels if any(channel.loop for channel in channels) else []


def _queue_users(body: ir.Body, team: ir.Team, queue: str) -> list[ir.Team]:
    """The teams in which the program itself starts or waits for operations in `queue`, such as cp.async's."""
    found = []
    for stmt in body:
        found += [team for token in _tokens_by_hand(stmt) if token.queue == queue]
        for inner in ir.bodies_of(stmt):
            found += _queue_users(inner, stmt.team if isinstance(stmt, ir.Role) else team, queue)
    return found


def _left_reading(tile: ir.Buffer, body: ir.Body) -> frozenset[str]:
    """The queues in which the program's own operations may still be reading the tile after the body."""
    queues: frozenset[str] = frozenset()
    for at, stmt in enumerate(body):
        if isinstance(stmt, ir.Wait) and stmt.pending == 0 and not any(map(escapes, body[:at])):
            queues -= {stmt.token.queue}
        elif ir.bodies_of(stmt):
            queues = queues.union(*(_left_reading(tile, inner) for inner in ir.bodies_of(stmt)))
        elif tile in ir.roots_read([stmt]):
            queues |= {token.queue for token in _tokens_by_hand(stmt)}
    return queues


def _why_no_lookahead(
    stream: Stream, loop: ir.For, engine: QueueEngine | RegisterEngine, kernel: ir.Kernel, context: Context
) -> Decline | None:
    between, team = stream.around[stream.around.index(loop) + 1 :], stream.team(kernel)
    if not context.options.allows(engine.name):
        return Decline("it is turned off")
    if stream.copy.var is not None and not getattr(engine, "gathers", False):
        return Decline("it cannot gather rows")
    if loop.stages < 2:
        return Decline("it takes two stages or more")
    if not all(isinstance(stmt, ir.If) for stmt in between):
        return Decline("the copy is in an inner loop or role")
    if kernel.starts_early and ir.contains(loop.body, ir.Call):
        return Decline("the loop may hold the program's wait for the previous kernel")
    if isinstance(engine, RegisterEngine):
        return Decline("the copy is under a condition") if between else None
    if not context.options.automatic_barriers and ir.contains(loop.body, ir.Fork):
        return Decline("the program orders the roles in this loop itself")
    if team.size < kernel.threads and not team.is_made_of(context.target.warp_size):
        return Decline("its role is not made of whole warps")
    if not all(map(team.isdisjoint, _queue_users(kernel.body, ir.Team.span(0, kernel.threads), engine.queue))):
        return Decline(f"the program counts the groups of {engine.queue} itself in these threads")
    if _left_reading(stream.copy.dst.buffer.root, loop.body):  # the next iteration begins by refilling that stage
        return Decline("the program may wait for a reader of the tile only in a later iteration")
    return None


def lookahead_channels(
    kernel: ir.Kernel,
    streams: Sequence[Stream],
    engine: QueueEngine | RegisterEngine,
    reasons: Reasons,
    context: Context,
) -> list[Channel]:
    """One channel for each loop. There is no producer: the threads that run the loop start its loads themselves."""
    answers: dict[Stream, ir.Body | Decline | None] = {
        stream: _why_no_lookahead(stream, stream.loop, engine, kernel, context) for stream in streams if stream.loop
    }
    if isinstance(engine, QueueEngine):
        candidates = [stream for stream, why in answers.items() if why is None]
        answers |= ask(kernel, candidates, lambda copy: engine.start(copy, context), context)
    loops: dict[ir.For, dict[Stream, ir.Body | None]] = {}
    for stream, answer in answers.items():
        assert stream.loop is not None
        if isinstance(engine, RegisterEngine) and answer is None:
            sources = [each.copy.src for each in (stream, *loops.get(stream.loop, ()))]
            bits = sum(math.prod(source.shape) * source.buffer.dtype.bits for source in sources)
            if bits > engine.registers * 32 * stream.team(kernel).size:
                answer = Decline(f"the loop's tiles would take more than {engine.registers} registers of each thread")
        if isinstance(answer, Decline):
            reasons[stream][engine.name] = answer
        else:
            loops.setdefault(stream.loop, {})[stream] = answer
    return [
        Channel(engine, loads, loop.stages if isinstance(engine, QueueEngine) else 2) for loop, loads in loops.items()
    ]
