"""Finds the places where a program indexes fragments.

A *plain* statement holds no tile operation or role, so each thread runs it alone. A *unit* is a tile operation, or a
plain statement that is not inside another unit.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from .. import ir
from ..ir.effects import may_order_memory
from .access import IndexFunction, placeholder
from .check import confirmed_slot
from .fragment import Layout

SerialLoops = Mapping[ir.Var, int]  # the enclosing loops whose extent has a constant bound, with that bound

# Indexing registers by a run-time value spills the whole array to local memory, so only small arrays may do it.
_MOST_SLOTS_INDEXED_BY_DATA = 32
_USUAL_TRIPS = 16  # of a loop whose extent is known only at run time
_MOST_ENUMERATED_TRIPS = 1 << 16


@dataclass(frozen=True, eq=False)
class Use:
    """One access to an element of a fragment."""

    fragment: ir.Buffer
    indices: tuple[ir.Expr, ...]
    function: IndexFunction
    writes: bool
    repeats: int = 1  # how often serial loops repeat the access within one parallel iteration

    def is_served(self, loop: Layout, fragment: Layout) -> bool:
        """Whether, under these layouts, every thread holds in its own registers the element that it accesses."""
        small = fragment.slots <= _MOST_SLOTS_INDEXED_BY_DATA
        if confirmed_slot(loop, fragment, self.function, self.writes) is None:
            # A plain statement writes a fragment in registers only if each thread may write a copy of its own.
            writes_all = not loop.shape and loop.threads == fragment.threads
            return fragment.replicas == fragment.threads >= loop.threads and small and (writes_all or not self.writes)
        return self.function.is_enumerable or small or loop.replicas == loop.threads

    def slot(self, loop: Layout, fragment: Layout, slot_digits: Sequence[ir.Expr]) -> ir.Expr | None:
        """The register that this access names in a loop of that layout, or None if the thread may not hold it."""
        if not self.is_served(loop, fragment):
            return None
        found = confirmed_slot(loop, fragment, self.function, self.writes)
        if found is None:
            return ir.as_expr(fragment.slot_of(self.indices))
        found = self.in_own_terms(found, slot_digits)
        if self.function.is_enumerable:
            return found
        unknown = [
            index if known is None else 0 for index, known in zip(self.indices, self.function.indices, strict=True)
        ]
        return found + fragment.slot_of(unknown)

    def in_own_terms(self, slot: ir.Expr, slot_digits: Sequence[ir.Expr]) -> ir.Expr:
        """A slot that the checker gave, with the program's variables for its placeholders."""
        values = {placeholder("slot", number): digit for number, digit in enumerate(slot_digits)}
        values |= {placeholder("serial", number): variable for number, variable in enumerate(self.function.serial_vars)}
        return ir.substitute(slot, values)


def _most_trips(loop: ir.For, serial: SerialLoops) -> int | None:
    """A bound on the loop's trips, or None. An extent that depends on outer loops is enumerated over them."""
    if (extent := ir.value_of(loop.extent)) is not None:
        return int(extent)
    outer = list(ir.free_vars(loop.extent))
    if not ir.is_index_arithmetic(loop.extent) or not all(variable in serial for variable in outer):
        return None
    if math.prod(serial[variable] for variable in outer) > _MOST_ENUMERATED_TRIPS:
        return None
    values = np.ix_(*(np.arange(serial[variable]) for variable in outer))
    with np.errstate(divide="raise"), suppress(ArithmeticError):
        return int(np.max(ir.evaluate(loop.extent, dict(zip(outer, values, strict=True)))))
    return None


def inside(stmt: ir.Stmt, serial: SerialLoops) -> SerialLoops:
    """The serial loops around the bodies of `stmt`."""
    if isinstance(stmt, ir.For) and (extent := _most_trips(stmt, serial)) is not None and extent > 0:
        return {**serial, stmt.var: extent}
    return serial


def trips_of(stmt: ir.Stmt) -> int:
    """The estimated number of times that one thread runs the statement's bodies."""
    if isinstance(stmt, ir.For) and (extent := ir.value_of(stmt.extent)) is not None:
        return max(int(extent), 1)
    return _USUAL_TRIPS if isinstance(stmt, ir.For | ir.While) else 1


def counted_accesses(body: Sequence[ir.Stmt], repeats: int = 1) -> Iterator[tuple[ir.Access, int]]:
    """Each access, and how often the serial loops in the body repeat it."""
    for stmt in body:
        yield from ((access, repeats) for access in ir.own_accesses(stmt))
        for inner in ir.bodies_of(stmt):
            yield from counted_accesses(inner, repeats * trips_of(stmt))


def uses_in(
    body: Sequence[ir.Stmt], axes: Sequence[ir.Var], thread: ir.Var, serial: SerialLoops, repeats: int = 1
) -> Iterator[Use]:
    for stmt in body:
        for access in ir.own_accesses(stmt):
            if access.buffer.scope == "fragment" and access.indices is not None:
                function = IndexFunction.of(access.indices, axes, thread, serial)
                yield Use(access.buffer, access.indices, function, access.writes, repeats)
        for inner in ir.bodies_of(stmt):
            yield from uses_in(inner, axes, thread, inside(stmt, serial), repeats * trips_of(stmt))


def tally_updates(body: Sequence[ir.Stmt], serial: SerialLoops) -> Iterator[tuple[ir.Atomic, SerialLoops]]:
    for stmt in body:
        if isinstance(stmt, ir.Atomic) and isinstance(stmt.buffer, ir.Tally):
            yield stmt, serial
        for inner in ir.bodies_of(stmt):
            yield from tally_updates(inner, inside(stmt, serial))


def is_tile_operation(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Parallel | ir.Copy | ir.Gemm | ir.Reduce)


def is_plain(stmt: ir.Stmt) -> bool:
    """Whether `stmt` holds no tile operation and no role, so that each thread runs all of it alone."""
    return not any(is_tile_operation(each) or isinstance(each, ir.Role) for each in ir.walk([stmt]))


def units(body: Sequence[ir.Stmt], holders: tuple[ir.Stmt, ...] = ()) -> dict[ir.Stmt, tuple[ir.Stmt, ...]]:
    """The tile operations and the largest plain statements, each with the statements that hold it, outermost first."""
    found = {}
    for stmt in body:
        if is_tile_operation(stmt) or is_plain(stmt):
            found[stmt] = holders
        else:
            for inner in ir.bodies_of(stmt):
                found |= units(inner, (*holders, stmt))
    return found


def serial_loops(holders: Sequence[ir.Stmt]) -> SerialLoops:
    return inside(holders[-1], serial_loops(holders[:-1])) if holders else {}


def team_within(holders: Sequence[ir.Stmt], outside: ir.Team) -> ir.Team:
    """The team of the innermost role among `holders`, or else the one `outside` them."""
    return next((stmt.team for stmt in reversed(holders) if isinstance(stmt, ir.Role)), outside)


def teams_of_units(body: Sequence[ir.Stmt], team: ir.Team) -> dict[ir.Stmt, ir.Team]:
    return {unit: team_within(holders, team) for unit, holders in units(body).items()}


def loop_of(copy: ir.Copy) -> ir.Parallel:
    """The parallel loop that a copy stands for. With a whole fragment on one side, it has that fragment's shape."""
    whole = [side for side in (copy.src, copy.dst) if side.buffer.scope == "fragment" and side.is_whole]
    extents = whole[0].extents if whole else copy.src.shape
    variables = position_vars(len(extents))
    position = [variables[axis] for axis in whole[0].axes] if whole else variables
    value = ir.cast(ir.load(copy.src.buffer, copy.source_at(position)), copy.dst.buffer.dtype)
    store = ir.Store(copy.dst.buffer, copy.dst.at(position), value, location=copy.location)
    return ir.Parallel(variables, extents, (store,), copy.thread_map, label=copy.label, location=copy.location)


def position_vars(rank: int) -> tuple[ir.Var, ...]:
    return tuple(ir.var("ijklmn"[axis] if axis < 6 else f"i{axis}") for axis in range(rank))


def replication_is_safe(loop: ir.Parallel) -> bool:
    """Whether several threads can run one iteration, if only the first of them writes to memory."""
    if ir.vars_defined(ir.find(loop.body, ir.Call, ir.Atomic)) or ir.roots_written(ir.find(loop.body, ir.Call)):
        return False
    if any(map(may_order_memory, ir.find(loop.body, ir.Call, ir.Await, ir.Atomic))):
        return False  # only the first replica would wait or signal
    if carries_locals(loop):
        return False  # each replica would go on from a value of its own
    stores = [stmt for stmt in ir.walk(loop.body) if not isinstance(stmt, ir.Atomic)]
    read = {access.buffer.root for stmt in stores for access in ir.own_accesses(stmt) if access.reads}
    return not any(root.scope in ("global", "shared") for root in read & ir.roots_written(loop.body))


def outer_locals_written(loop: ir.Parallel) -> list[ir.Buffer]:
    """The variables and private arrays that a loop writes, and that outlive an iteration."""
    own = {stmt.buffer for stmt in ir.find(loop.body, ir.Declare)}
    written = dict.fromkeys(access.buffer.root for access in ir.accesses(loop.body) if access.writes)
    return [root for root in written if root.scope == "local" and root not in own]


def carries_locals(loop: ir.Parallel) -> bool:
    """Whether an iteration may read what its thread's earlier ones wrote to a variable, as in `count += 1`."""
    return reads_before_writing(loop.body, set(outer_locals_written(loop)))


def reads_before_writing(body: ir.Body, unwritten: set[ir.Buffer]) -> bool:
    """Whether the body may read a buffer of `unwritten` before writing it. Removes those that it surely writes."""
    for stmt in body if unwritten else ():
        for access in ir.own_accesses(stmt):
            if access.reads and access.buffer.root in unwritten:
                return True
            unwritten.discard(access.buffer.root)
        left = [set(unwritten) for _ in ir.bodies_of(stmt)]
        if any(map(reads_before_writing, ir.bodies_of(stmt), left)):
            return True
        if isinstance(stmt, ir.If) or (isinstance(stmt, ir.For) and ir.value_of(stmt.extent)):
            unwritten &= set().union(*left)
    return False
