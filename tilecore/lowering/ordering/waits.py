"""Places the wait of each asynchronous operation as late as is safe. All overlap comes from that.

In a product's main loop, the wait for a WGMMA moves past the issue of the next, as in CUTLASS's main loop:

    issue k; wait(0); release k          becomes          issue k; wait(1); release k - 1

A *release* tells the producer that a stage may be refilled, so it moves along with the wait. A *flight* is an operation
that is issued and not yet waited for; to *land* it is to emit its wait.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from ... import ir
from ...ir.effects import flags_given
from ..build import when
from ..context import Context


@dataclass(frozen=True)
class _Flight:
    """An operation that was issued and not yet waited for."""

    issue: ir.Block
    token: ir.Token
    younger: int = 0  # how many operations of its queue were surely issued after it
    releases: ir.Body = ()  # statements that have to follow its wait
    is_old: bool = False  # it was issued in the previous iteration

    @property
    def lasting(self) -> list[ir.Access]:
        return [access for access in ir.accesses([self.issue]) if access.indices is None]


Overlaps = Literal["all", "copies", "nothing"]  # what may stay in flight under later statements, where that is safe


def _tokens_in(body: Iterable[ir.Stmt]) -> list[ir.Token]:
    return [block.token for block in ir.find(body, ir.Block) if block.token]


def interfere(first: Iterable[ir.Access], second: Iterable[ir.Access]) -> bool:
    modes: dict[ir.Buffer, bool] = {}
    for access in first:
        if access.mode:
            modes[access.buffer.root] = access.writes or modes.get(access.buffer.root, False)
    return any(each.mode and each.buffer.root in modes and (each.writes or modes[each.buffer.root]) for each in second)


def _queue_of(token: ir.Token) -> tuple[str, int | None]:
    """The key under which operations are counted. Those that different numbers of threads issue are counted apart."""
    return token.queue, token.issuers


def _token_beside(flight: _Flight, stmt: ir.Stmt) -> ir.Token | None:
    """The statement's token, if it issues an operation in the flight's queue."""
    token = stmt.token if isinstance(stmt, ir.Block) else None
    return token if token and _queue_of(token) == _queue_of(flight.token) else None


def _may_hand_over(stmt: ir.Stmt) -> bool:
    """Whether this is a signal, barrier or exit, after which other threads may assume this thread's work complete.

    The planner's releases do not count: they name the tiles that they free, and wait only for operations on those.
    """
    if isinstance(stmt, ir.Block) and stmt.releases:
        return False
    if isinstance(stmt, ir.Jump | ir.Arrive | ir.Fork) or (isinstance(stmt, ir.Barrier) and stmt.is_by_hand):
        return True
    if isinstance(stmt, ir.Call) and (stmt.name in ("sync_grid", "cluster_arrive") or flags_given(stmt)):
        return True
    if isinstance(stmt, ir.Atomic):
        return any(access.releases for access in ir.own_accesses(stmt))
    return any(_may_hand_over(inner) for body in ir.bodies_of(stmt) for inner in body)


def _may_meet(stmt: ir.Stmt) -> bool:
    """Whether the statement may act as a barrier, after which other threads may read a tile that this one loaded."""
    return isinstance(stmt, ir.Barrier) or (isinstance(stmt, ir.Call) and stmt.name in ("sync_warp", "extern"))


def _must_land_before(flight: _Flight, stmt: ir.Stmt) -> bool:
    fills_a_tile = any(access.writes and access.buffer.scope == "shared" for access in flight.lasting)
    if _may_hand_over(stmt) or (fills_a_tile and any(map(_may_meet, ir.walk([stmt])))):
        return True
    if flight.token.chains and isinstance(stmt, ir.Call) and stmt.name.startswith("fence"):
        return True  # a signal follows anyway, and ptxas 12.9 can crash on a fence between a product and its wait
    if flight.token.chains and any(each.queue == flight.token.queue and not each.chains for each in _tokens_in([stmt])):
        return True  # that product is awaited inside a branch, and ptxas cannot keep this one in flight through it
    lasting, touched = flight.lasting, list(ir.accesses([stmt]))
    used = {access.buffer.root for access in lasting}
    if any(used.intersection(block.releases) for block in ir.find([stmt], ir.Block)):
        return True
    if flight.releases:
        # Another role waits for these tiles, so the release is put off past one more issue at most, and never a loop.
        held = {tile for block in ir.find(flight.releases, ir.Block) for tile in block.releases}
        is_open = not isinstance(stmt, ir.Block) and bool(ir.bodies_of(stmt))
        if flight.younger or is_open or interfere(ir.accesses(flight.releases), touched):
            return True
        if isinstance(stmt, ir.Block) and held.intersection(stmt.needs):
            return True
    if (token := _token_beside(flight, stmt)) and token.chains:
        ours, theirs = ({a.buffer for a in each if a.writes and a.indices is None} for each in (lasting, touched))
        lasting = [access for access in lasting if access.buffer not in ours & theirs]
    else:  # nothing else may even read the registers that an operation in flight uses
        lasting = [replace(access, mode="rw") if access.buffer.scope == "local" else access for access in lasting]
    return interfere(lasting, touched)


def _land(flights: list[_Flight], due: Sequence[_Flight], out: list[ir.Stmt]) -> None:
    """Wait for the flights that are due, and for older ones of their queues, which complete first anyway."""
    for flight in list(flights):
        if any(
            _queue_of(each.token) == _queue_of(flight.token) for each in flights[flights.index(flight) :] if each in due
        ):
            out += [ir.Wait(flight.token, flight.younger), *flight.releases]
            flights.remove(flight)


def _place(body: ir.Body, flights: list[_Flight], overlaps: Overlaps) -> list[ir.Stmt]:
    """The body with waits inserted. `flights` has what is in flight at its start, and is updated to its end."""
    out: list[ir.Stmt] = []
    for stmt in body:
        if isinstance(stmt, ir.Block) and stmt.releases:
            users = [n for n, each in enumerate(flights) if any(a.buffer.root in stmt.releases for a in each.lasting)]
            if users and len({_queue_of(flights[n].token) for n in users}) == 1:
                flights[users[-1]] = replace(flights[users[-1]], releases=(*flights[users[-1]].releases, stmt))
                continue
        barred = [each for each in flights if overlaps == "nothing" or (overlaps == "copies" and each.token.chains)]
        _land(flights, [each for each in flights if each in barred or _must_land_before(each, stmt)], out)
        if isinstance(stmt, ir.Block):
            out.append(stmt)
            if stmt.token and not stmt.token.by_hand:
                queue = _queue_of(stmt.token)
                flights[:] = [replace(f, younger=f.younger + 1) if _queue_of(f.token) == queue else f for f in flights]
                flights.append(_Flight(stmt, stmt.token))
        elif overlaps == "all" and isinstance(stmt, ir.For) and not ir.contains(stmt.body, ir.Jump):
            out.append(_rotated(stmt, flights))
        else:
            out.append(ir.map_bodies(stmt, lambda inner: _closed(inner, overlaps)))
    return out


def _closed(body: ir.Body, overlaps: Overlaps) -> list[ir.Stmt]:
    flights: list[_Flight] = []
    out = _place(body, flights, overlaps)
    _land(flights, list(flights), out)
    return out


def _may_stay_in_flight(flight: _Flight, loop: ir.For) -> bool:
    """Whether a product may stay in flight into the next iteration.

    ptxas waits after every WGMMA unless it can prove that safe. It can if only products of the same queue use the
    accumulator, and nothing touches this product's other registers before the next product is issued.
    """
    lent = {access.buffer for access in flight.lasting if access.buffer.scope == "local"}
    acc = {access.buffer for access in flight.lasting if access.writes} & lent
    for stmt in loop.body:
        if _token_beside(flight, stmt):
            lent = acc
        elif lent.intersection(ir.buffers_in([stmt])):
            return False
    return True


def _rotated(loop: ir.For, outer: list[_Flight]) -> ir.For:
    """The loop with its last waits moved into the next iteration. The final iteration's flights join `outer`."""
    if not _tokens_in(loop.body):
        return loop

    def releasing_if(condition: ir.Expr, flights: list[_Flight]) -> list[_Flight]:
        return [replace(each, releases=each.releases and when([condition], each.releases)) for each in flights]

    own = ir.vars_defined([loop])

    def one_iteration(flights: list[_Flight]) -> list[ir.Stmt]:
        """Place one iteration's waits. A release that uses this iteration's variables cannot move to the next."""
        body = _place(loop.body, flights, "all")
        due = (f for f in flights if f.is_old or own & ir.vars_used(f.releases) or not _may_stay_in_flight(f, loop))
        _land(flights, list(due), body)
        return body

    at_end: list[_Flight] = []
    one_iteration(at_end)
    flights = [replace(each, is_old=True) for each in releasing_if(loop.var > 0, at_end)]
    body = one_iteration(flights)
    # Waiting for the last iteration's operations may have completed some of this one's; then nothing is carried.
    if [(f.issue, f.younger, len(ir.buffers_in(f.releases))) for f in flights] != [
        (f.issue, f.younger, len(ir.buffers_in(f.releases))) for f in at_end
    ]:
        return replace(loop, body=tuple(_closed(loop.body, "all")))
    outer += releasing_if(loop.extent > 0, at_end)
    return replace(loop, body=tuple(body), kind="rolled" if loop.stages else loop.kind)


def _completed_at_once(stmt: ir.Stmt, context: Context) -> ir.Body | None:
    """Wait at once for a compiler-issued operation in a queue that the program counts, or its `wait(n)` miscounts."""
    if isinstance(stmt, ir.Block) and (token := stmt.token) and token.queue in context.queues_by_hand:
        own = replace(token, by_hand=True)
        return (stmt,) if token.by_hand else (replace(stmt, token=own), ir.Wait(own, location=stmt.location))
    return None


def place_waits(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    overlaps: Overlaps = "all" if context.options.allows("overlap") else "nothing"
    if context.queues_by_hand:
        kernel = replace(kernel, body=ir.rewrite(kernel.body, partial(_completed_at_once, context=context)))

    if not (tokens := _tokens_in(kernel.body)):
        return kernel
    has_products = any(token.chains and not token.by_hand for token in tokens)
    if overlaps == "all" and has_products and context.falls_back("early_waits"):
        overlaps = "copies"
    return replace(kernel, body=tuple(_closed(kernel.body, overlaps)))
