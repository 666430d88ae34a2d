"""Places the wait of each asynchronous operation as late as it can stand. All overlap comes from that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from .. import ir
from .build import when
from .context import Context


@dataclass(frozen=True)
class _Flight:
    """An operation that was issued and not yet waited for."""

    issue: ir.Block
    token: ir.Token
    younger: int = 0  # operations of its queue that were surely issued since
    releases: ir.Body = ()  # statements that have to follow its wait
    is_old: bool = False  # it is from the pass before this one

    @property
    def lasting(self) -> list[ir.Access]:
        return [access for access in ir.accesses([self.issue]) if access.indices is None]


def _blocks_in(body: Iterable[ir.Stmt]) -> list[ir.Block]:
    return [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Block)]


def _interfere(first: Iterable[ir.Access], second: Iterable[ir.Access]) -> bool:
    modes: dict[ir.Buffer, bool] = {}
    for access in first:
        if access.mode:
            modes[access.buffer.root] = access.writes or modes.get(access.buffer.root, False)
    return any(each.mode and each.buffer.root in modes and (each.writes or modes[each.buffer.root]) for each in second)


def _must_land_before(flight: _Flight, stmt: ir.Stmt) -> bool:
    if any(isinstance(inner, ir.Jump | ir.Barrier) for inner in ir.walk([stmt])):
        return True
    lasting, touched = flight.lasting, list(ir.accesses([stmt]))
    used = {access.buffer.root for access in lasting}
    if any(used.intersection(block.releases) for block in _blocks_in([stmt])):
        return True
    if flight.releases:
        # Another role is waiting for these tiles. They are held for one more issue at most, and not into a loop;
        # and a tile with a single version cannot be acquired again before it is released.
        held = {tile for block in _blocks_in(flight.releases) for tile in block.releases if tile.shape[0] == 1}
        is_open = not isinstance(stmt, ir.Block) and bool(ir.bodies_of(stmt))
        if flight.younger or is_open or _interfere(ir.accesses(flight.releases), touched):
            return True
        if isinstance(stmt, ir.Block) and held.intersection(stmt.acquires):
            return True
    if isinstance(stmt, ir.Block) and stmt.token and stmt.token.queue == flight.token.queue and stmt.token.chains:
        ours, theirs = ({a.buffer for a in each if a.writes and a.indices is None} for each in (lasting, touched))
        lasting = [access for access in lasting if access.buffer not in ours & theirs]
    else:  # nothing else may even read the registers that it was lent
        lasting = [replace(access, mode="rw") if access.buffer.scope == "local" else access for access in lasting]
    return _interfere(lasting, touched)


def _land(flights: list[_Flight], due: Sequence[_Flight], out: list[ir.Stmt]) -> None:
    """Wait for the flights that are due, and for older ones of their queues, which complete first anyway."""
    for flight in list(flights):
        if any(each.token.queue == flight.token.queue for each in flights[flights.index(flight) :] if each in due):
            out += [ir.Wait(flight.token, flight.younger), *flight.releases]
            flights.remove(flight)


def _place(body: ir.Body, flights: list[_Flight], overlaps: bool) -> list[ir.Stmt]:
    """The body with waits. `flights` holds what is in flight before it, and afterwards what still is at its end."""
    out: list[ir.Stmt] = []
    for stmt in body:
        if isinstance(stmt, ir.Block) and stmt.releases:
            users = [n for n, each in enumerate(flights) if any(a.buffer.root in stmt.releases for a in each.lasting)]
            if users and len({flights[n].token.queue for n in users}) == 1:
                flights[users[-1]] = replace(flights[users[-1]], releases=(*flights[users[-1]].releases, stmt))
                continue
        _land(flights, [each for each in flights if not overlaps or _must_land_before(each, stmt)], out)
        if isinstance(stmt, ir.Block):
            out.append(stmt)
            if stmt.token:
                queue = stmt.token.queue
                flights[:] = [replace(f, younger=f.younger + 1) if f.token.queue == queue else f for f in flights]
                flights.append(_Flight(stmt, stmt.token))
        elif (
            overlaps and isinstance(stmt, ir.For) and not any(isinstance(each, ir.Jump) for each in ir.walk(stmt.body))
        ):
            out.append(_rotated(stmt, flights))
        else:
            out.append(ir.map_bodies(stmt, lambda inner: _closed(inner, overlaps)))
    return out


def _closed(body: ir.Body, overlaps: bool) -> list[ir.Stmt]:
    flights: list[_Flight] = []
    out = _place(body, flights, overlaps)
    _land(flights, list(flights), out)
    return out


def _may_stay_in_flight(flight: _Flight, loop: ir.For) -> bool:
    """Whether an assembler can follow its registers into the next pass. One that cannot drops all overlap.

    Only its own queue may use the sums, and that queue must be the next to come to its other registers too.
    """
    lent = {access.buffer for access in flight.lasting if access.buffer.scope == "local"}
    sums = {access.buffer for access in flight.lasting if access.writes} & lent
    for stmt in loop.body:
        if isinstance(stmt, ir.Block) and stmt.token and stmt.token.queue == flight.token.queue:
            lent = sums
        elif lent.intersection(ir.buffers_in([stmt])):
            return False
    return True


def _rotated(loop: ir.For, outer: list[_Flight]) -> ir.For:
    """Let what is in flight at the end of a pass stay so into the next, and after the last into what follows."""
    if not any(block.token for block in _blocks_in(loop.body)):
        return loop

    def releasing_if(condition: ir.Expr, flights: list[_Flight]) -> list[_Flight]:
        return [replace(each, releases=each.releases and when([condition], each.releases)) for each in flights]

    own = {variable for stmt in ir.walk([loop]) for variable in ir.defined_by(stmt)}

    def one_pass(flights: list[_Flight]) -> list[ir.Stmt]:
        """A release under a condition on this pass's variables cannot be left to the next."""
        body = _place(loop.body, flights, True)
        due = (f for f in flights if f.is_old or own & ir.vars_used(f.releases) or not _may_stay_in_flight(f, loop))
        _land(flights, list(due), body)
        return body

    at_end: list[_Flight] = []
    one_pass(at_end)
    flights = [replace(each, is_old=True) for each in releasing_if(loop.var > 0, at_end)]
    body = one_pass(flights)
    # Waiting for the last pass's operations may have completed some of this pass's own; then nothing is carried.
    if [(f.issue, f.younger, len(ir.buffers_in(f.releases))) for f in flights] != [
        (f.issue, f.younger, len(ir.buffers_in(f.releases))) for f in at_end
    ]:
        return replace(loop, body=tuple(_closed(loop.body, True)))
    outer += releasing_if(loop.extent > 0, at_end)
    return replace(loop, body=tuple(body), kind="rolled" if loop.stages else loop.kind)


def _defer_last_operation(loop: ir.For, context: Context) -> ir.Body | None:
    """Issue a pass's last operation in the next pass, right after that one's first, so both run under the rest.

    In attention, `Q K; softmax; P V` becomes `Q K of this pass; P V of the last; softmax`.
    """
    body = loop.body
    issues = [n for n, stmt in enumerate(body) if isinstance(stmt, ir.Block) and stmt.token and stmt.token.chains]
    if len(issues) < 2 or any(isinstance(stmt, ir.Jump | ir.Barrier) for stmt in ir.walk(body)):
        return None
    start = issues[-1]
    while isinstance(before := body[start - 1], ir.Block) and before.acquires:
        start -= 1
    head, middle, tail = body[: issues[0] + 1], body[issues[0] + 1 : start], body[start:]
    only_releases = all(isinstance(stmt, ir.Block) and stmt.releases for stmt in body[issues[-1] + 1 :])
    defined = {variable for stmt in (*head, *middle) for variable in ir.defined_by(stmt)}
    is_work = [not (isinstance(stmt, ir.Block) and (stmt.token or stmt.releases or stmt.acquires)) for stmt in middle]
    acquired = {tile for block in _blocks_in(head) for tile in block.acquires}
    if (
        not only_releases
        or any(acquired.intersection(block.releases) for block in _blocks_in(tail))  # it would wait for itself
        or not any(is_work)
        or _interfere(ir.accesses(head), ir.accesses(tail))
        or defined & ir.vars_used(tail)
    ):
        return None
    in_flight = {a.buffer for a in ir.accesses([head[-1], *tail]) if a.buffer.scope == "local"}
    if sum(buffer.size * buffer.dtype.bits for buffer in in_flight) // 32 > context.spare_registers:
        context.note("schedule", "the two products do not overlap: both would not fit the registers", loop.location)
        return None
    context.note("schedule", "each pass's last product is issued after the next pass's first", loop.location)

    def at(statements: ir.Body, index: ir.Expr | int) -> ir.Body:
        return ir.substitute_in(statements, {loop.var: index})

    steady = replace(loop, extent=loop.extent - 1, body=(*at(head, loop.var + 1), *tail, *at(middle, loop.var + 1)))
    return when([loop.extent > 0], [*at((*head, *middle), 0), steady, *at(tail, loop.extent - 1)])


def place_waits(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    overlaps = context.options.allows("overlap")

    def defer(stmt: ir.Stmt) -> ir.Body | None:
        return _defer_last_operation(stmt, context) if isinstance(stmt, ir.For) and stmt.stages else None

    if not any(block.token for block in _blocks_in(kernel.body)):
        return kernel
    return replace(kernel, body=tuple(_closed(ir.rewrite(kernel.body, defer) if overlaps else kernel.body, overlaps)))
