"""Finds the copies that may run ahead of the code that reads their tiles. The planner builds on this."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from ... import ir
from ...ir.effects import roots_changed
from ...layout.sites import team_within
from ...strategy import Decline
from ..context import Context
from .divergence import escapes

_IsSteady = Callable[[ir.Buffer], bool]
_UNSYNCHRONISED = ir.Let, ir.Declare, ir.Store, ir.Assume, ir.If, ir.For, ir.Parallel, ir.Copy, ir.Gemm, ir.Reduce


@dataclass(frozen=True, eq=False)
class Stream:
    """A copy from a tensor that stays the same into a whole shared tile that only `readers` then use.

    Such a copy can be prefetched into a ring buffer of several *versions* (stages) without changing any result.
    """

    copy: ir.Copy
    around: tuple[ir.Stmt, ...]  # the loops and branches that hold it, outermost first
    readers: ir.Body  # the later statements of the copy's own body that read what it wrote
    why_not_from_the_start: Decline | None = None  # set if it can be prefetched only within its pipelined loop

    @property
    def loop(self) -> ir.For | None:
        """The innermost pipelined loop around it."""
        return _pipelined_loop(self.around)

    def team(self, kernel: ir.Kernel) -> ir.Team:
        return team_within(self.around, ir.Team.span(0, kernel.threads))


def _pipelined_loop(around: Sequence[ir.Stmt]) -> ir.For | None:
    return next((each for each in reversed(around) if isinstance(each, ir.For) and each.stages), None)


def find_streams(kernel: ir.Kernel) -> list[Stream]:
    """The streams, except gathers, whose control flow and source indices `replay` can compute from kernel entry."""
    found = (each for copy, each in survey_loads(kernel).items() if copy.var is None)
    return [each for each in found if isinstance(each, Stream) and not each.why_not_from_the_start]


def survey_loads(kernel: ir.Kernel) -> dict[ir.Copy, Stream | Decline]:
    """Maps each copy from a tensor to its Stream, or to the reason why it is not one."""
    loads = (stmt for stmt in ir.find(kernel.body, ir.Copy) if stmt.src.buffer.scope == "global")
    found: dict[ir.Copy, Stream | Decline] = {copy: Decline("it does not fill a whole shared tile") for copy in loads}
    lives = list(_lives_of_tiles(kernel.body, ()))
    if not any(copy in found for copy, _, _ in lives):
        return found
    is_read_only = read_only_in(kernel)
    everywhere = _Foresight(kernel.body, is_read_only, {kernel.thread_var})
    covered = Counter(
        access
        for copy, _, rest in lives
        for access in ir.accesses([copy, *rest])
        if access.buffer.root is copy.dst.buffer.root
    )
    # A *life* runs from a copy that overwrites a tile to the next such copy. Each access must be in exactly one life.
    carried = {a.buffer.root for a in ir.accesses(kernel.body) if a.buffer.scope == "shared" and covered[a] != 1}
    of_peers = ir.written_by_peers(kernel.body)

    def judge(copy: ir.Copy, around: tuple[ir.Stmt, ...], rest: ir.Body) -> Stream | Decline:
        tile = copy.dst.buffer.root
        readers = tuple(stmt for stmt in rest if tile in ir.roots_read([stmt]))
        if copy.strategy:
            return Decline("the program starts and awaits it itself")
        if tile in of_peers:
            return Decline(f"other blocks write {tile.name} too")
        if tile in carried:
            return Decline(f"{tile.name} is also used before the copy, outside its body or in another role")
        if not readers or tile in ir.roots_written(rest):
            return Decline(f"{tile.name} is {'written again' if readers else 'not read'} after the copy")
        if any(tile in ir.roots_read([s]) for s in ir.find(readers, ir.Role)):
            return Decline(f"another role reads {tile.name}")
        if why := everywhere.why_not(around, copy):
            loop = _pipelined_loop(around)
            if loop is None:
                return why
            within = _Foresight((loop,), _steady_during(loop, is_read_only))
            if why_not_even_there := within.why_not(around[around.index(loop) :], copy):
                return why_not_even_there
        return Stream(copy, around, readers, why)

    found |= {copy: judge(copy, around, rest) for copy, around, rest in lives if copy in found}
    # A loop's first loads start before the loop, so a tile of indices that they read must be in place by then.
    for stream in [each for each in found.values() if isinstance(each, Stream) and each.why_not_from_the_start]:
        assert stream.loop is not None
        steering = ir.roots_read(in_iteration(stream.loop, 0, {stream.copy: [stream.copy]}))
        reason = Decline(f"it holds indices for the {stream.copy.label}")
        found |= {copy: reason for copy in found if copy.dst.buffer.root in steering}
    return found


def read_only_in(kernel: ir.Kernel) -> _IsSteady:
    """A test of whether a root buffer is a tensor that stays the same throughout the kernel."""
    changing = changing_buffers(kernel)
    return lambda root: root.scope == "global" and root not in changing


def is_unsynchronised(body: Iterable[ir.Stmt]) -> bool:
    """Whether the body only computes and copies: it has no barrier, signal, call, jump or asynchronous operation."""
    return all(isinstance(each, _UNSYNCHRONISED) and not getattr(each, "strategy", "") for each in ir.walk(body))


def _steady_during(loop: ir.For, is_read_only: _IsSteady) -> _IsSteady:
    """A test of whether a buffer holds the same values from the loop's start to its end.

    A loop that synchronises with nobody sees no writes but its own. Any of its writes to a tensor may reach another
    that was made from an address.
    """
    if not is_unsynchronised(loop.body):
        return is_read_only
    own = ir.roots_written(loop.body) | {each.buffer for each in ir.find(loop.body, ir.Declare)}
    scopes = ["local", "shared"] + ["global"] * all(each.scope != "global" for each in own)
    return lambda root: is_read_only(root) or (root.scope in scopes and root not in own)


class _Foresight:
    """Tells which values can be computed ahead of a body: from its inputs, loop counters and steady buffers."""

    def __init__(self, body: ir.Body, is_steady: _IsSteady, unknown: Set[ir.Var] = frozenset()) -> None:
        self._body, self._is_steady, self._resized = body, is_steady, views_sized_in(body)
        self._known = ir.vars_used(body) - ir.vars_defined(body) - unknown
        for stmt in ir.walk(body):
            if isinstance(stmt, ir.For) or (isinstance(stmt, ir.Let) and self.knows(stmt.value)):
                self._known.add(stmt.var)

    def knows(self, expr: ir.Expr) -> bool:
        buffers = {ir.buffer_of(load) for load in ir.loads_in(expr)}
        is_steady = self._resized.isdisjoint(buffers) and all(self._is_steady(each.root) for each in buffers)
        return is_steady and ir.free_vars(expr) <= self._known

    def why_not(self, around: Sequence[ir.Stmt], copy: ir.Copy) -> Decline | None:
        """Why it is not known in advance whether the copy will run, or what it will read. None if both are known."""
        if not self._is_steady(tensor := copy.src.buffer.root):
            return Decline(f"the kernel writes {tensor.name}, makes it from an address, or waits for other writers")
        if not all(map(_keeps_its_jumps, self._body)):
            return Decline("a break, continue or return may skip it")
        if not all(isinstance(stmt, ir.For | ir.If) for stmt in around):
            return Decline("it is in a while loop or a role")
        if not all(self.knows(expr) for stmt in around for expr in ir.exprs_of(stmt)):
            return Decline("whether it runs depends on a value that the kernel computes")
        if copy.src.buffer in self._resized or not all(map(self.knows, ir.exprs_of(copy))):
            return Decline("its place in the tensor depends on a value that the kernel computes")
        return None


def _keeps_its_jumps(stmt: ir.Stmt) -> bool:
    """Whether no jump leaves the statement, and no `for` in it that holds a copy has a break or continue."""
    if isinstance(stmt, ir.While) or (isinstance(stmt, ir.For) and not ir.contains([stmt], ir.Copy)):
        return not escapes(stmt)
    return not isinstance(stmt, ir.Jump) and all(_keeps_its_jumps(each) for body in ir.bodies_of(stmt) for each in body)


def _overwritten_tile(stmt: ir.Stmt) -> ir.Buffer | None:
    if isinstance(stmt, ir.Copy) and stmt.dst.buffer.scope == "shared" and stmt.dst.is_whole:
        return stmt.dst.buffer.root
    return None


def _lives_of_tiles(
    body: ir.Body, around: tuple[ir.Stmt, ...]
) -> Iterator[tuple[ir.Copy, tuple[ir.Stmt, ...], ir.Body]]:
    """Each copy that overwrites a tile, with the statements after it up to the next that does."""
    for position, stmt in enumerate(body):
        if isinstance(stmt, ir.Copy) and (tile := _overwritten_tile(stmt)):
            ends = (end for end in range(position + 1, len(body)) if _overwritten_tile(body[end]) is tile)
            yield stmt, around, body[position + 1 : next(ends, len(body))]
        for inner in ir.bodies_of(stmt):
            yield from _lives_of_tiles(inner, (*around, stmt))


def views_sized_in(body: ir.Body) -> set[ir.Buffer]:
    """The views whose shape or strides use a name that the body binds. Their accesses cannot move to another trip."""
    names = ir.vars_defined(body)
    return {each for each in ir.buffers_in(body) if each.dynamic_sizes & names}


def changing_buffers(kernel: ir.Kernel) -> set[ir.Buffer]:
    """The buffers that cannot be read early: changed ones, and declared ones such as a tensor at a raw address."""
    declared = {stmt.buffer for stmt in ir.find(kernel.body, ir.Declare)}
    return roots_changed(kernel.body) | declared


def foreseeable_in(kernel: ir.Kernel) -> Callable[[ir.Expr], bool]:
    """A test of whether a value is the same in all threads, and depends on nothing that the kernel computes."""
    return _Foresight(kernel.body, read_only_in(kernel), {kernel.thread_var}).knows


def is_foreseeable_within(loop: ir.For, copy: ir.Copy, kernel: ir.Kernel) -> bool:
    """Whether a copy in the loop's own body reads the same if it runs in an earlier iteration."""
    return not _Foresight((loop,), read_only_in(kernel)).why_not((loop,), copy)


def replay(body: ir.Body, at: Callable[[ir.Stmt], Sequence[ir.Stmt]]) -> ir.Body:
    """Just enough of a body, its loops, branches and bindings, to run `at(stmt)` wherever `stmt` would run."""
    kept: list[ir.Stmt] = []
    for stmt in reversed(body):
        skeleton = ir.map_bodies(stmt, lambda inner: replay(inner, at))
        is_needed = isinstance(stmt, ir.Let) and stmt.var in ir.vars_used(kept)
        if is_needed or any(ir.bodies_of(skeleton)):
            kept.insert(0, skeleton)
        kept[:0] = at(stmt)
    return tuple(kept)


def in_iteration(loop: ir.For, index: ir.Expr | int, instead: Mapping[Any, Sequence[ir.Stmt]]) -> ir.Body:
    """The code of iteration `index`, cut down to the copies in `instead`, each replaced by the statements given."""
    return as_iteration(replay(loop.body, lambda stmt: instead.get(stmt, ())), loop, index)


def as_iteration(body: ir.Body, loop: ir.For, index: ir.Expr | int) -> ir.Body:
    """Some of the loop's statements, for iteration `index`. The Lets get new variables, since the loop has its own."""
    names = {let.var: ir.var(ir.name_of(let.var), ir.dtype_of(let.var)) for let in ir.find(body, ir.Let)}
    renamed = ir.rewrite(body, lambda s: [replace(s, var=names[s.var])] if isinstance(s, ir.Let) else None)
    return ir.substitute_in(renamed, {**names, loop.var: index})


def versioned_tile(stream: Stream, versions: int, context: Context, is_implicit: bool = False) -> ir.Buffer:
    """A ring buffer for a stream: the shape and layout of its tile, with a first dimension that picks the version."""
    return with_versions(stream.copy.dst.buffer.root, versions, context, is_implicit)


def with_versions(tile: ir.Buffer, versions: int, context: Context, is_implicit: bool = False) -> ir.Buffer:
    ring = replace(tile, shape=(versions, *tile.shape), is_implicit=is_implicit)
    context.shared_layouts[ring] = replace(context.shared_layout(tile), versions=versions)
    return ring


def in_version(body: Iterable[ir.Stmt], tile: ir.Buffer, ring: ir.Buffer, version: ir.Expr) -> ir.Body:
    """The statements, using one version of `ring` wherever they used `tile` or a view of it."""
    body = tuple(body)
    twins = {
        view: replace(view, shape=(ring.shape[0], *view.shape), base=ring)
        for view in ir.buffers_in(body)
        if view.base is tile
    }
    twins[tile] = ring

    def on_load(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> ir.Expr | None:
        return ir.load(twins[buffer], [version, *indices]) if buffer in twins else None

    def moved(operand: object) -> object:
        if isinstance(operand, ir.Region) and operand.buffer in twins:
            return ir.Region(
                twins[operand.buffer], (version, *operand.origin), tuple(a + 1 for a in operand.axes), operand.shape
            )
        if isinstance(operand, ir.Ref) and operand.buffer in twins:
            return replace(operand, buffer=twins[operand.buffer], indices=(version, *operand.indices))
        return tuple(map(moved, operand)) if type(operand) is tuple else operand

    def change(stmt: ir.Stmt) -> ir.Stmt:
        if not any(access.buffer in twins for access in ir.accesses([stmt])):
            return stmt
        stmt = ir.map_operands(stmt, lambda expr: ir.map_loads(expr, on_load))
        if isinstance(stmt, ir.Store | ir.Atomic) and stmt.buffer in twins:
            stmt = replace(stmt, buffer=twins[stmt.buffer], indices=(version, *stmt.indices))
        stmt = replace(stmt, **{name: moved(value) for name, value in vars(stmt).items()})  # type: ignore[arg-type]
        return ir.map_bodies(stmt, lambda inner: map(change, inner))

    return tuple(map(change, body))
