"""Places barriers and fences, so that statements take effect in program order across each team.

The pass walks the kernel with two sets. An access is *open* until a barrier follows it; a later access that conflicts
with an open one gets a barrier first. A *debt* is an access that needs a proxy fence or a further wait as well as a
barrier; running that code *pays* it. A *twin* is a copy of an access that stays open after a barrier of only some
threads (a role or a warp), on behalf of the other threads.

The roles of one Fork are not ordered. Nor are those of consecutive Forks where the program orders them itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import combinations
from typing import Any, NamedTuple

from ... import ir
from ...errors import Location, ProgramError
from ...ir.effects import roots_changed
from ..analysis.footprints import Clashes, Footprint, footprints, own_footprints, started_by_hand
from ..analysis.hazards import is_one_access
from ..analysis.signals import Signals, signalled
from ..context import Context

_MOST_OPEN = 64  # open accesses to compare each new one with; past that, a barrier is cheaper than the proof

Loops = Mapping[ir.Var, ir.Expr]


class _Debt(NamedTuple):
    """An access that a barrier alone cannot order: its team must first run a fence or a further wait.

    It is an ordinary access that an async unit (such as TMA) may follow, or `token`'s unfinished global writes.
    """

    root: ir.Buffer
    writes: bool
    teams: tuple[ir.Team, ...]
    token: ir.Token | None = None


@dataclass(frozen=True)
class _Open:
    """The open accesses and unpaid debts at one point: what other threads cannot rely on yet."""

    accesses: frozenset[Footprint] = frozenset()  # since the last barrier
    debts: frozenset[_Debt] = frozenset()

    def __or__(self, other: _Open) -> _Open:
        return _Open(self.accesses | other.accesses, self.debts | other.debts)

    def only(self, is_kept: Callable[[Footprint | _Debt], bool]) -> _Open:
        return _Open(frozenset(filter(is_kept, self.accesses)), frozenset(filter(is_kept, self.debts)))


def _is_unit(stmt: ir.Stmt) -> bool:
    """Whether the statement is treated as a whole, with no barrier placed inside it."""
    return isinstance(stmt, ir.Block) or is_one_access(stmt)


def _is_within(done: Footprint | _Debt, team: ir.Team) -> bool:
    return bool(done.teams) and done.teams[-1] <= team


def _is_a_signal(stmt: ir.Stmt) -> bool:
    """Whether another role may go on after this statement: an arrival, or a release of a flag in shared memory."""
    if isinstance(stmt, ir.Atomic):
        return stmt.buffer.scope == "shared" and any(access.releases for access in ir.own_accesses(stmt))
    return not ir.bodies_of(stmt) and bool(signalled([stmt]))


def _signals_in(stmt: ir.Stmt, by_all: bool = True) -> Iterator[tuple[ir.Stmt, bool, ir.Team | None]]:
    """Each arrival in the statement, whether every thread makes it, and the team of its outermost role."""
    if _is_a_signal(stmt):
        yield stmt, by_all, None
    for inner in (each for body in ir.bodies_of(stmt) for each in body):
        for signal, is_whole, team in _signals_in(inner, by_all and not isinstance(stmt, ir.If | ir.Role)):
            yield signal, is_whole, stmt.team if isinstance(stmt, ir.Role) else team


def _released_by(signal: ir.Stmt, within: ir.Stmt) -> list[ir.Buffer]:
    """The tiles of the planner's ring that the arrival releases, if it is such a one."""
    return [tile for block in ir.find([within], ir.Block) for tile in block.releases if signal in ir.walk(block.body)]


class _Placer:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self._kernel, self._context = kernel, context
        self._clashes = Clashes(kernel, context.threads)
        blocks = ir.find(kernel.body, ir.Block)
        self._issues = {block.token: block for block in blocks if block.token}
        self._chains: dict[ir.Access, object] = {
            access: (token.queue, token.issuers)
            for token, issue in self._issues.items()
            if token.chains
            for access in ir.accesses([issue])
        }
        self._self_ordered = {
            a for block in blocks if block.orders for a in ir.accesses([block]) if a.buffer.root in block.orders
        }
        # These flags order only their own Block's data, so no other access need be fenced from them.
        self._own_flags = {access for access in self._self_ordered if access.acquires or access.releases}
        self._fences = {
            access: fence
            for block in blocks
            if block.fence
            for access in ir.accesses([block])
            if (fence := {"shared": block.fence, "global": block.global_fence}.get(access.buffer.scope))
        }
        self._rings = {tile for block in blocks for tile in block.releases}
        self._by_hand = started_by_hand(kernel.body)
        self._everything = list(footprints(kernel.body, {})) if self._issues or self._fences else []
        self._fenced = [each for each in self._everything if each.access in self._fences]
        self._awaitable = [each for each in self._everything if each.access in self._by_hand]
        self._has_signals = any(map(_is_a_signal, ir.walk(kernel.body)))
        self._signals_peers = any(each.block is not None for each in ir.find(context.source.body, ir.Arrive))
        self._written = roots_changed(kernel.body)
        # Cached, since nested loops would take exponential time otherwise.
        self._loops: dict[tuple[ir.Stmt, _Open], tuple[ir.Stmt, _Open]] = {}
        self._footprints: dict[ir.Stmt | tuple[ir.Stmt], list[Footprint]] = {}  # keys: stmt, or (loop,) for its body
        self._carried: dict[tuple[Footprint, ir.Stmt], bool] = {}
        self._between = cache(self._clashes.between)
        self._jumped = _Open()  # what was open at the jumps out of the current loop
        self._roles: tuple[ir.Role, ...] = ()  # the enclosing roles, outermost first
        self._done_in: dict[ir.Role, set[Footprint]] = defaultdict(set)
        # A role's barrier orders an access only for its own team. For all others a twin of the access stays open.
        self._twins: dict[tuple[Footprint, ir.Team], Footprint] = {}
        self._originals: dict[Footprint, tuple[Footprint, ir.Team]] = {}
        # Likewise a warp's barrier leaves a twin open for the other warps.
        self._warp_twins: dict[Footprint, Footprint] = {}
        self._before_warps_met: dict[Footprint, Footprint] = {}

    @cached_property
    def _signals(self) -> Signals:
        return Signals(self._kernel)

    @cached_property
    def _passed_tiles(self) -> set[ir.Buffer]:
        """The tiles that the program may pass to another role or block, and so by a flag in a tensor too."""
        passed = set(ir.written_by_peers(self._context.source.body))
        for fork in ir.find(self._kernel.body, ir.Fork):
            used = [{tile.root for tile in ir.buffers_in([role]) if tile.scope == "shared"} for role in fork.body]
            passed.update(*(ours & theirs for ours, theirs in combinations(used, 2)))
        return passed - self._rings

    @property
    def _teams(self) -> tuple[ir.Team, ...]:
        return tuple(role.team for role in self._roles)

    def _mattering(self, found: Iterable[Footprint]) -> list[Footprint]:
        return [f for f in found if f.root.scope != "global" or f.root in self._written or f.access.acquires]

    def _of(self, stmt: ir.Stmt, loops: Loops) -> list[Footprint]:
        if stmt not in self._footprints:
            find = partial(footprints, [stmt]) if _is_unit(stmt) else partial(own_footprints, stmt)
            self._footprints[stmt] = self._mattering(find(loops, (), self._teams))
        return self._footprints[stmt]

    def _share_bytes(self, first: ir.Buffer, second: ir.Buffer) -> bool:
        offsets, layout = self._kernel.offsets, self._context.shared_layout
        if first not in offsets or second not in offsets:
            return first is second
        return (
            offsets[first] < offsets[second] + layout(second).bytes
            and offsets[second] < offsets[first] + layout(first).bytes
        )

    def _is_left_to_a_role(self, earlier: Footprint | _Debt, later: Footprint) -> bool:
        """Whether both accesses are within a role not yet entered, whose own barrier can order them."""
        return len(later.teams) > len(self._roles) and _is_within(earlier, later.teams[len(self._roles)])

    def _is_signalled(self, earlier: Footprint, later: Footprint) -> bool:
        """Whether both accesses are within roles not yet entered, and the program's own signals order them."""
        in_roles = min(len(earlier.teams), len(later.teams)) > len(self._roles)
        return in_roles and self._signals.order(earlier.access, later.access)

    def _is_fenced(self, earlier: Footprint, later: Footprint) -> bool:
        if earlier.may_wait_for(later):  # a lone thread's spin does not wait for a write to another element
            is_lone = earlier.access.acquires and self._clashes.are_by_one_thread(earlier, earlier)
            is_fenced = is_lone and self._between(earlier, later) is False
        else:
            is_fenced = earlier.is_fenced_from(later, self._passed_tiles)
        return is_fenced and self._own_flags.isdisjoint((earlier.access, later.access))

    def _need_order(self, earlier: Footprint, later: Footprint) -> bool:
        is_implicit = later.root.is_implicit or later.root in self._context.movable
        if not self._context.options.automatic_barriers and not is_implicit:
            return False  # tiles that the compiler added are still ordered, since the program cannot see them
        if earlier in self._originals and _is_within(later, self._originals[earlier][1]):
            return False
        if self._is_fenced(earlier, later) and not self._clashes.are_by_one_thread(earlier, later):
            if not self._is_signalled(earlier, later) and not self._is_left_to_a_role(earlier, later):
                return True
        if earlier.root is not later.root:
            overlap = (earlier.access.writes or later.access.writes) and self._share_bytes(earlier.root, later.root)
            return overlap and not self._is_left_to_a_role(earlier, later)
        if not earlier.conflicts_with(later) or not self._self_ordered.isdisjoint((earlier.access, later.access)):
            return False
        if self._chains.get(earlier.access, 0) == self._chains.get(later.access, 1):
            return False
        if self._is_left_to_a_role(earlier, later) or self._is_signalled(earlier, later):
            return False
        return self._between(earlier, later) is not False

    def _payment(self, debt: _Debt, later: Footprint) -> ir.Body:
        """The fence or wait that the debt's team must run before the access `later`, if any."""
        if debt.token:
            publishes = later.access.releases and later.access not in self._own_flags
            return debt.token.lands if later.root is debt.root or publishes else ()
        clashes = debt.writes or (later.access.writes and debt.root.scope == "shared")
        is_due = clashes and later.access in self._fences and self._share_bytes(debt.root, later.root)
        return (self._fences[later.access],) if is_due else ()

    def _after(self, code: ir.Body, state: _Open) -> _Open:
        """The state without the debts that `code` pays."""
        fences = {(stmt.name, stmt.constants) for stmt in code if isinstance(stmt, ir.Call)}
        scopes = {a.buffer.scope for a, fence in self._fences.items() if (fence.name, fence.constants) in fences}
        left = (d for d in state.debts if not (d.token.lands == code if d.token else d.root.scope in scopes))
        return _Open(state.accesses, frozenset(left))

    def _pay(self, due: Iterable[tuple[_Debt, Footprint]], state: _Open, out: list[ir.Stmt]) -> _Open:
        """Append the code that pays the debts in `due`. They come in text order, so the code does too."""
        for debt, later in due:
            if debt in state.debts and (code := self._payment(debt, later)):
                out += [replace(stmt, location=later.location) for stmt in code]
                state = self._after(code, state)
        return state

    def _meet(self, location: Location | None) -> list[ir.Stmt]:
        if not self._roles or self._context.has_barrier((role := self._roles[-1]).team):
            return [ir.Barrier(location=location)]
        if any(stmt.threads for stmt in ir.find(role.body, ir.Barrier)):
            return []  # the role has named barriers of its own, which are trusted to order it
        raise ProgramError(
            f"{role.team} need a barrier before this, and can have none while other roles wait for them; "
            "give the role whole warps, or threads of one warp",
            location or role.location,
        )

    def _synchronise(self, coming: list[Footprint], state: _Open, out: list[ir.Stmt]) -> _Open:
        """Append to `out` the fences, waits and barrier that must precede `coming`, and return the new state."""
        due = ((debt, later) for later in coming for debt in state.debts if not self._is_left_to_a_role(debt, later))
        paid = self._pay(due, state, out)
        first_in_a_warp = None
        for later in coming:
            if paid.debts != state.debts:
                out += self._meet(later.location)
                return _Open(debts=paid.debts)
            for each in state.accesses:
                if not self._need_order(earlier := self._before_warps_met.get(each, each), later):
                    continue
                if not self._stay_within_warps(earlier, later):
                    out += self._meet(later.location)
                    return _Open(debts=state.debts)
                if earlier is each:
                    first_in_a_warp = first_in_a_warp or later
        if first_in_a_warp is None:
            return state
        out.append(ir.Call("sync_warp", location=first_in_a_warp.location))
        return _Open(frozenset(map(self._warp_twin, state.accesses)), state.debts)

    def _stay_within_warps(self, earlier: Footprint, later: Footprint) -> bool:
        """Whether a warp barrier is enough, because no two different warps touch the same element."""
        target, team = self._context.target, self._teams[-1] if self._roles else ir.Team.span(0, self._context.threads)
        if "named_barriers" not in target.features or not team.is_made_of(target.warp_size):
            return False
        is_alike = earlier.access.buffer is later.access.buffer and not self._is_fenced(earlier, later)
        return is_alike and self._between(earlier, later, group=target.warp_size) is False

    def _warp_twin(self, done: Footprint) -> Footprint:
        done = self._before_warps_met.get(done, done)
        if done not in self._warp_twins:
            self._warp_twins[done] = replace(done)
            self._before_warps_met[self._warp_twins[done]] = done
        return self._warp_twins[done]

    def _publish(self, stmt: ir.Stmt, state: _Open, out: list[ir.Stmt]) -> _Open:
        """Pay debts before the statement's arrivals, after which another role may go on to any of its accesses."""
        for signal, by_all, role in _signals_in(stmt) if state.debts and self._has_signals else ():
            is_remote = isinstance(signal, ir.Arrive) and signal.block is not None
            # The release of one ring does not let the producer refill another.
            freed = _released_by(signal, stmt)
            held = self._rings.difference(freed) if freed else set()
            own = [
                d
                for d in state.debts
                if not (role and d.teams and (d.teams[-1] <= role or d.teams[-1].isdisjoint(role)))
            ]
            due = (
                (debt, replace(later, location=signal.location))
                for later in self._everything
                for debt in own
                # Another role may pass a local signal on to a peer, whose same role then stores to the tensor.
                if is_remote or later.teams[-1:] != debt.teams[-1:] or (debt.token and self._signals_peers)
                if self._payment(debt, later)
                if not (later.root is debt.root and debt.root in held)
            )
            if (paid := self._pay(due, state, out)).debts != state.debts:
                out += [] if by_all else self._meet(signal.location)
                state = paid if by_all else _Open(debts=paid.debts)
        return state

    def _left_open(self, found: Iterable[Footprint], token: ir.Token | None = None) -> _Open:
        found = frozenset(found)
        for role in self._roles:
            self._done_in[role] |= found
        ours = (each for each in found if each.access not in self._fences and each.access not in self._self_ordered)
        ordinary = {_Debt(each.root, each.access.writes, each.teams) for each in ours}
        debts = {debt for debt in ordinary if any(self._payment(debt, later) for later in self._fenced)}
        if token and token.lands:
            debts |= {
                _Debt(f.root, True, f.teams, token) for f in found if f.root.scope == "global" and f.access.writes
            }
        return _Open(found, frozenset(debts))

    def _acquired(self, stmt: ir.Stmt, own: list[Footprint]) -> _Open:
        """If the statement makes other blocks' writes visible, those need a proxy fence like this block's own."""
        teams = {each.teams for each in own if each.access.acquires and each.access not in self._own_flags}
        if isinstance(stmt, ir.Call) and stmt.name in ("sync_grid", "cluster_wait"):
            teams.add(self._teams)
        read = (each for each in self._fenced if each.access.reads and not each.access.writes)
        tensors = {each.root for each in read if each.root.scope == "global"} & self._written if teams else set()
        return _Open(debts=frozenset(_Debt(tensor, True, each) for tensor in tensors for each in teams))

    def _awaited_by(self, wait: ir.Wait) -> list[Footprint]:
        """The accesses that may have lasted until one of the program's own waits."""
        return [
            replace(each, teams=self._teams)
            for each in self._awaitable
            if self._by_hand[each.access].queue == wait.token.queue
            and not (self._roles and each.teams and each.teams[-1].isdisjoint(self._roles[-1].team))
        ]

    def _lower_waits(self, stmt: ir.Stmt, state: _Open) -> tuple[ir.Body, _Open]:
        """Lower the Waits in `stmt`. The awaited accesses become open here, whatever barriers came since the issue."""

        def change(wait: ir.Stmt) -> ir.Body | None:
            nonlocal state
            if not isinstance(wait, ir.Wait):
                return None
            if not wait.token.by_hand:
                state |= self._left_open(self._of(self._issues[wait.token], {}), wait.token)
                return wait.token.wait(wait.pending)
            if wait not in self._footprints:
                self._footprints[wait] = self._mattering(self._awaited_by(wait))
            state |= self._left_open(found := self._footprints[wait], wait.token)
            tokens = dict.fromkeys(self._by_hand[each.access] for each in found)
            code = (*wait.token.wait(wait.pending), *(each for token in tokens for each in token.settle))
            return (ir.Block("", code, location=wait.location),)

        return ir.rewrite([stmt], change), state

    def place(self, body: ir.Body, loops: Loops, state: _Open) -> tuple[ir.Body, _Open]:
        out: list[ir.Stmt] = []
        for stmt in body:
            if isinstance(stmt, ir.Wait):
                code, state = self._lower_waits(stmt, state)
                out += code
                continue
            own = self._of(stmt, loops)
            # Warpgroups may be waiting for their ping-pong turn here, so a needless barrier could deadlock them.
            is_paced = isinstance(stmt, ir.Block) and bool(stmt.token or stmt.acquires or stmt.releases)
            is_loop = isinstance(stmt, ir.For | ir.While) and not _is_unit(stmt)
            if (is_loop or isinstance(stmt, ir.Fork)) and (state.accesses or state.debts):
                # One barrier before a loop is cheaper than one in each iteration.
                state = self._synchronise(list(footprints([stmt], loops, (), self._teams)), state, out)
            if len(state.accesses) > _MOST_OPEN and own and not is_paced and self._may_add_a_barrier():
                out.append(ir.Barrier(location=stmt.location))
                state = _Open(debts=state.debts)
            if not isinstance(stmt, ir.If):
                state = self._publish(stmt, state, out)
            state = self._synchronise(own, state, out)
            state |= self._left_open(each for each in own if each.access not in self._by_hand)
            state |= self._acquired(stmt, own) if self._may_add_a_barrier() else _Open()
            placed, state = self._inside(stmt, is_loop, loops, state)
            out += placed
        return tuple(out), state

    def _may_add_a_barrier(self) -> bool:
        has_one = not self._roles or self._context.has_barrier(self._roles[-1].team)
        return has_one and self._context.options.automatic_barriers

    def _inside(self, stmt: ir.Stmt, is_loop: bool, loops: Loops, state: _Open) -> tuple[Iterable[ir.Stmt], _Open]:
        if isinstance(stmt, ir.Barrier) and stmt.threads is None:
            # After it, any role may tell a peer of the stores that an inner role started before it.
            inner = [d for d in state.debts if self._signals_peers and d.token and len(d.teams) > len(self._roles)]
            waits: list[ir.Stmt] = []
            state = self._pay(((debt, later) for later in self._everything for debt in inner), state, waits)
            return [*waits, *self._meet(stmt.location)], _Open(debts=state.debts)
        if isinstance(stmt, ir.Call):
            state = self._after((stmt,), state)
        elif isinstance(stmt, ir.Jump):
            self._jumped |= state
        elif isinstance(stmt, ir.If):
            (then, first), (otherwise, second) = (self.place(each, loops, state) for each in ir.bodies_of(stmt))
            stmt, state = replace(stmt, then=then, otherwise=otherwise), first | second
        elif is_loop:
            if (stmt, state) not in self._loops:
                self._loops[stmt, state] = self._place_in_loop(stmt, loops, state)
            stmt, state = self._loops[stmt, state]
        elif isinstance(stmt, ir.Fork):
            stmt, state = self._place_in_roles(stmt, loops, state)
        elif self._context.queues_by_hand:
            return self._lower_waits(stmt, state)
        return [stmt], state

    def _place_in_roles(self, fork: ir.Fork, loops: Loops, state: _Open) -> tuple[ir.Stmt, _Open]:
        """Each role starts with its own threads' open accesses. What it leaves open joins the state after the Fork."""
        roles, outer = [role for role in fork.body if isinstance(role, ir.Role)], self._roles
        placed, after = [], state.only(lambda done: not any(_is_within(done, role.team) for role in roles))
        for role in roles:
            self._roles = (*outer, role)
            taken_over = state.only(partial(_is_within, team=role.team))
            body, left = self.place(role.body, loops, taken_over)
            placed.append(replace(role, body=body))
            met = (taken_over.accesses | self._done_in[role]) - left.accesses
            after |= left | _Open(frozenset(self._twin(each, role.team) for each in met))
        self._roles = outer
        return replace(fork, body=tuple(placed)), after

    def _twin(self, done: Footprint, team: ir.Team) -> Footprint:
        done = self._before_warps_met.get(done, done)
        key = self._originals.get(done, (done, team))[0], team
        if key not in self._twins:
            self._twins[key] = replace(done)
            self._originals[self._twins[key]] = key
        return self._twins[key]

    def _place_in_loop(self, loop: Any, loops: Loops, state: _Open) -> tuple[ir.Stmt, _Open]:
        """Place a loop's barriers, to a fixed point: what is open at an iteration's end is open at the next's start."""
        inner = {**loops, loop.var: loop.extent} if isinstance(loop, ir.For) else loops
        outer_jumps = self._jumped
        while True:
            self._jumped = _Open()
            body, after = self.place(loop.body, inner, state)
            after |= self._jumped
            if isinstance(loop, ir.While) and self._of(loop, loops):  # the condition reads memory in each iteration
                tail: list[ir.Stmt] = []
                self._synchronise(self._of(loop, loops), after, tail)
                body = ir.rewrite(body, partial(_before_continue, extra=tail)) + tuple(tail)
            carried = after.only(partial(self._is_carried, loop=loop, loops=inner))
            if state | carried == state:
                self._jumped = outer_jumps
                return replace(loop, body=body), state | after
            state |= carried

    def _is_carried(self, earlier: Footprint | _Debt, loop: ir.Stmt, loops: Loops) -> bool:
        """Whether an access that is open at the end of an iteration can conflict with another iteration.

        It cannot where each iteration has its own elements, as in `for r in range(4): flags[16 * r + t // 8] = x`.
        """
        if isinstance(earlier, _Debt) or not isinstance(loop, ir.For) or loop.var not in earlier.loops:
            return True
        if earlier.access.indices is None or ir.value_of(loop.extent) is None:
            return True
        earlier = self._before_warps_met.get(earlier, earlier)
        if (key := (earlier, loop)) not in self._carried:
            if (loop,) not in self._footprints:
                self._footprints[loop,] = list(footprints(loop.body, loops, (), self._teams))
            self._carried[key] = any(
                self._share_bytes(earlier.root, later.root)
                and (earlier.root is not later.root or earlier.conflicts_with(later))
                and self._clashes.between(earlier, later, loop.var) is not False
                for later in self._footprints[loop,]
            ) or any(self._is_fenced(earlier, later) for later in self._footprints[loop,])
        return self._carried[key]


def _before_continue(stmt: ir.Stmt, extra: list[ir.Stmt]) -> list[ir.Stmt] | None:
    if isinstance(stmt, ir.For | ir.While):
        return [stmt]
    return [*extra, stmt] if isinstance(stmt, ir.Jump) and stmt.kind == "continue" else None


def place_barriers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    return replace(kernel, body=_Placer(kernel, context).place(kernel.body, {}, _Open())[0])
