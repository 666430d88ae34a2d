"""Finds spin loops, in which a thread waits for another. A team barrier between the two threads would deadlock."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...ir.effects import flags_given
from ...layout.sites import is_tile_operation
from ..build import local, store
from .divergence import escapes
from .signals import meetings

_Values = set[ir.Var | ir.Buffer]  # variables and local arrays


def _uses(stmt: ir.Stmt, values: _Values) -> bool:
    named = ir.free_vars_of_all(ir.exprs_of(stmt))
    return not values.isdisjoint(named | {access.buffer.root for access in ir.own_accesses(stmt) if access.reads})


def _sets(stmt: ir.Stmt) -> _Values:
    written = (access.buffer.root for access in ir.own_accesses(stmt) if access.writes)
    return {*ir.defined_by(stmt), *(buffer for buffer in written if buffer.scope == "local")}


def reached(sources: _Values, body: ir.Body) -> _Values:
    """The sources, and what depends on them in the body. What a branch sets depends on its condition."""
    values = set(sources)
    while True:
        users = [stmt for stmt in ir.walk(body) if _uses(stmt, values)]
        if not (new := set().union(*map(_sets, ir.walk(users))) - values):
            return values
        values |= new


def _is_poll(atomic: ir.Atomic, loop: ir.While) -> bool:
    """Whether the loop spins on this atomic: repeats it unchanged until another thread changes the result.

    `while T.atomic_max(lock[0], 1, return_prev=True)` does. A loop that draws tickets by adding 1, or whose operand is
    computed from the last result, makes progress without any other thread. In a loop that holds the grid's or the
    cluster's barrier, all threads take each trip together.
    """
    if atomic.result is None or (atomic.op == "add" and ir.value_of(atomic.value)) or meetings(loop.body):
        return False
    values = reached({atomic.result}, loop.body)
    exits = [loop, *(stmt for stmt in ir.find(loop.body, ir.If) if escapes(stmt))]
    offer = replace(atomic, indices=())  # a thread may poll one flag after another
    return any(_uses(stmt, values) for stmt in exits) and not _uses(offer, values)


def polls_in(body: ir.Body) -> list[ir.Atomic]:
    return [each for loop in ir.find(body, ir.While) for each in ir.find(loop.body, ir.Atomic) if _is_poll(each, loop)]


def _adds_zero(atomic: ir.Atomic) -> bool:
    return atomic.op == "add" and atomic.result is not None and ir.value_of(atomic.value) == 0


def waits_for_other_ctas(kernel: ir.Kernel) -> bool:
    """Whether it has a grid barrier, or watches a word in global memory, itself or in its own CUDA."""
    loads = (each for each in ir.find(kernel.body, ir.Atomic) if each.op == "load" or _adds_zero(each))
    flags = [each.buffer for each in (*loads, *polls_in(kernel.body))]
    flags += [flag for each in ir.find(kernel.body, ir.Call) for flag in flags_given(each)]
    return kernel.cooperative or any(flag.scope == "global" for flag in flags)


def may_wait_for_other_ctas(kernel: ir.Kernel) -> bool:
    """The same, or it has anything else that could be a wait: CUDA of its own, an acquire, an atomic in a `while`."""
    is_opaque = any(each.name == "extern" for each in ir.find(kernel.body, ir.Call))
    polls = any(each.acquires or (each.atomic and not each.writes) for each in ir.accesses(kernel.body))
    return kernel.cooperative or is_opaque or polls or ir.contains(ir.find(kernel.body, ir.While), ir.Atomic)


def critical_section(body: ir.Body) -> int:
    """The length of the critical section that opens the body, or 0 if there is none.

    A section runs from a spin loop on a flag (the lock) to the atomic by which each thread writes that flag (the
    unlock).
    """
    polls = polls_in(body[:1]) if isinstance(body[0], ir.While) else []
    flags = {poll.buffer.root for poll in polls}
    ends = (n for n, stmt in enumerate(body, 1) if isinstance(stmt, ir.Atomic) and flags & ir.roots_written([stmt]))
    section = body[: next(ends, 0)]
    if any(is_tile_operation(s) or isinstance(s, ir.Barrier | ir.Fork) for s in ir.walk(section)):
        return 0
    # Threads that only load the flag hold no lock: all may pass at once, and then exchange values through a tile.
    is_exclusive = any(poll.op != "load" for poll in polls)
    has_tiles = any(a.buffer.scope == "shared" and a.buffer.root not in flags for a in ir.accesses(section))
    return 0 if (has_tiles and not is_exclusive) or any(map(escapes, section)) else len(section)


def as_scope(section: ir.Body, rest: ir.Body) -> tuple[ir.Body, ir.Body, ir.Body]:
    """The statements (before, inside, after) that make `section` a scope, while its names stay usable in `rest`."""
    used = ir.vars_used(rest) | ir.vars_used(stmt for stmt in section if isinstance(stmt, ir.Declare))
    before: list[ir.Stmt] = []
    inside: list[ir.Stmt] = []
    after: list[ir.Stmt] = []
    renamed: dict[ir.Var, ir.Var] = {}
    for stmt in section:
        if isinstance(stmt, ir.Declare) and stmt.address is None:
            before.append(stmt)
        elif isinstance(stmt, ir.Let | ir.Call | ir.Atomic) and not used.isdisjoint(ir.defined_by(stmt)):
            (variable,) = ir.defined_by(stmt)
            name, dtype = ir.name_of(variable), ir.dtype_of(variable)
            cell, inner = local(name, dtype), renamed.setdefault(variable, ir.var(name, dtype))
            inside.append(replace(stmt, var=inner) if isinstance(stmt, ir.Let) else replace(stmt, result=inner))
            inside.append(store(cell, [], inner))
            after.append(ir.Let(variable, ir.load(cell, []), location=stmt.location))
        else:
            inside.append(stmt)
            after += [stmt] * isinstance(stmt, ir.Declare)
    return tuple(before), ir.substitute_in(inside, renamed), tuple(after)
