"""Multi-buffers a hand-written, single-stage producer and consumer that stand in a `T.Pipelined` loop of S stages.

    loader:  wait(empty, (k + 1) % 2)    load tile          arrive(full)
    reader:  wait(full, k % 2)           use tile           arrive(empty)

Iteration k then uses stage k % S of the tile and of both mbarriers, and k // S replaces k in the parities.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ... import ir
from ...ir.effects import roots_changed
from ...strategy import Decline
from ..analysis.streams import in_version, with_versions
from ..context import Context

_Key = tuple[ir.Buffer, int | None]  # an array of mbarriers and an index into it; None if that is not a constant


def _key(barrier: ir.Ref) -> _Key:
    return barrier.buffer, ir.value_of(barrier.indices[0])


@dataclass(frozen=True, eq=False)
class _Channel:
    loader: ir.Role
    free: ir.Await
    loads: tuple[ir.Copy, ...]
    filled: ir.Arrive


def _channels(role: ir.Role, written: set[ir.Buffer]) -> Iterator[_Channel]:
    """The role's (wait, loads, arrive) sequences, if it has nothing else and reads nothing that the kernel writes.

    Such a role can run further ahead without changing a result.
    """
    steps, found = [stmt for stmt in role.body if not isinstance(stmt, ir.Let | ir.Assume)], []
    while steps and isinstance(free := steps.pop(0), ir.Await):
        loads = []
        while (
            steps and isinstance(copy := steps[0], ir.Copy) and copy.dst.is_whole and copy.dst.buffer.scope == "shared"
        ):
            loads.append(copy)
            del steps[0]
        if not (loads and steps and isinstance(filled := steps.pop(0), ir.Arrive)):
            return
        found.append(_Channel(role, free, tuple(loads), filled))
        if not steps and written.isdisjoint(ir.roots_read(role.body)):
            yield from found


def _waits_for(wait: ir.Await, loop: ir.For, lag: int) -> bool:
    """Whether, in iteration k, `wait` waits for phase k - lag of its mbarrier."""
    if not (ir.is_index_arithmetic(wait.parity) and ir.free_vars(wait.parity) <= {loop.var}):
        return False
    if (extent := ir.value_of(loop.extent)) is None or extent > 1 << 20:
        facts = ir.Facts()
        facts.bind_range(loop.var, loop.extent)
        return facts.proves(ir.make("eq", wait.parity, (loop.var + lag) % 2))
    iterations = np.arange(extent)
    return bool(np.all(ir.evaluate(wait.parity, {loop.var: iterations}) == (iterations + lag) % 2))


def _why_not(channel: _Channel, roles: list[ir.Role], loop: ir.For, kernel: ir.Kernel) -> Decline | None:
    full, empty = _key(channel.filled.barrier), _key(channel.free.barrier)
    tiles = {copy.dst.buffer.root for copy in channel.loads}
    if not tiles.isdisjoint(ir.written_by_peers(kernel.body)):
        return Decline("other blocks write one of its tiles")
    known: set[ir.Stmt] = {channel.free, *channel.loads, channel.filled}
    arrivals, readers = [channel.filled], 0
    is_in_step = _waits_for(channel.free, loop, 1) and all(
        not c.token and (not c.barrier or _key(c.barrier) == full) for c in channel.loads
    )
    for role in roles:
        waits = [stmt for stmt in role.body if isinstance(stmt, ir.Await) and _key(stmt.barrier) == full]
        frees = [stmt for stmt in role.body if isinstance(stmt, ir.Arrive) and _key(stmt.barrier) == empty]
        if len(waits) == len(frees) == 1 and (first := role.body.index(waits[0])) < (last := role.body.index(frees[0])):
            between = [
                stmt for stmt in ir.walk(role.body[first:last]) if not hasattr(stmt, "barrier") or not stmt.barrier
            ]
            known |= {*waits, *frees, *between}
            arrivals, readers = arrivals + frees, readers + role.team.size
            is_in_step &= _waits_for(waits[0], loop, 0)
    counts = [None if index is None else kernel.barriers[array][index] for array, index in (full, empty)]
    is_plain = all(each.bytes is None and each.block is None and not each.instruction for each in arrivals)
    if not (is_in_step and is_plain and full != empty and counts == [channel.loader.team.size, readers]):
        return Decline("its barriers do not each complete once in an iteration, with whole roles arriving")
    for stmt in ir.walk(kernel.body):
        keys = [
            _key(each) for each in ir.operands_of(stmt) if isinstance(each, ir.Ref) and each.buffer in kernel.barriers
        ]
        signals = any(key in (full, empty) or key in ((full[0], None), (empty[0], None)) for key in keys)
        if stmt not in known and (signals or any(a.buffer.root in tiles for a in ir.own_accesses(stmt))):
            return Decline("a tile or its barriers are also used outside the hand-over")
    return None


def _why_kept_in_step(readers: list[ir.Role], loop: ir.For) -> Decline | None:
    """Declines if one team writes a buffer that another uses. With a single stage, the hand-overs order the two."""
    parts: dict[ir.Team | None, list[ir.Stmt]] = {None: [stmt for stmt in loop.body if not isinstance(stmt, ir.Fork)]}
    for role in readers:
        parts.setdefault(role.team, []).append(role)
    for ours, theirs in itertools.permutations(parts.values(), 2):
        written = {root for root in ir.roots_written(ours) if root.scope in ("shared", "global")}
        if passed := next((each for each in ir.buffers_in(theirs) if each.root in written), None):
            return Decline(f"its barriers may also order the uses of {passed.name}")
    return None


def _with_stages(
    channel: _Channel, loop: ir.For, barriers: dict[ir.Buffer, tuple[int, ...]], context: Context
) -> ir.For:
    version, turn, body = loop.var % loop.stages, loop.var // loop.stages, loop.body
    for tile in dict.fromkeys(copy.dst.buffer.root for copy in channel.loads):
        body = in_version(body, tile, with_versions(tile, loop.stages, context), version)
        context.note("schedule", f"{tile.name} and its barriers have {loop.stages} stages", loop.location)
    rings, lags = {}, {_key(channel.filled.barrier): 0, _key(channel.free.barrier): 1}
    for array, index in lags:
        rings[array, index] = ring = replace(array, shape=(loop.stages,))
        barriers[ring] = (barriers[array][index or 0],) * loop.stages

    def change(stmt: ir.Stmt) -> ir.Body | None:
        if not (
            isinstance(stmt, ir.Arrive | ir.Await | ir.Copy) and stmt.barrier and (key := _key(stmt.barrier)) in rings
        ):
            return None
        stmt = replace(stmt, barrier=ir.Ref(rings[key], (version,), ""))
        return (replace(stmt, parity=(turn + lags[key]) % 2) if isinstance(stmt, ir.Await) else stmt,)

    return replace(loop, body=ir.rewrite(body, change))


def stage_hand_rings(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Stages only top-level loops. Inside an outer loop, the mbarriers' phases would carry over from the last pass."""
    barriers = dict(kernel.barriers)

    def staged(loop: ir.Stmt) -> ir.Stmt:
        if not isinstance(loop, ir.For) or loop.stages < 2 or ir.contains(loop.body, ir.Jump):
            return loop
        roles = [r for fork in loop.body if isinstance(fork, ir.Fork) for r in fork.body if isinstance(r, ir.Role)]
        written, new = roots_changed(kernel.body), loop
        channels = [each for role in roles for each in _channels(role, written)]
        readers = [role for role in roles if all(each.loader is not role for each in channels)]
        for channel in channels:
            if not (context.options.allows("hand_rings") and context.options.allows("schedules")):
                break
            if why := _why_kept_in_step(readers, loop) or _why_not(channel, roles, loop, kernel):
                context.note("schedule", f"hand_rings declined: {why.reason}", channel.free.location)
            else:
                new = _with_stages(channel, new, barriers, context)
        return loop if new is loop else replace(new, stages=0)

    return replace(kernel, body=tuple(map(staged, kernel.body)), barriers=barriers) if barriers else kernel
