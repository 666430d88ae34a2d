"""Splits a loop over lanes around a branch or an inner loop, whose accesses can then be vectors.

    for v in lanes:                 for v in lanes: total[v] = 0
        total = 0                   for v in lanes:
        for k in range(n):    ->        for k in range(n):
            total += x[k, v]                total[v] += x[k, v]
        out[v] = total              for v in lanes: out[v] = total[v]

The second loop over lanes can now change places with the loop in it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from ... import ir
from ..analysis.streams import views_sized_in
from ..build import local, store
from ..redirect import Place, redirect
from .lanes import Lanes

_MOST_HELD = 64  # elements, over all lanes, of the arrays that are declared in the loop


def walks_along_a_tensor(stmt: ir.Stmt, lanes: Lanes) -> bool:
    """Whether the statement's bodies access a tensor at neighbouring elements in neighbouring lanes."""
    inside = ir.accesses(itertools.chain(*ir.bodies_of(stmt)))
    rows = (each for each in inside if lanes.loop.var not in ir.free_vars_of_all((each.indices or ())[:-1]))
    return any(each.buffer.scope == "global" and lanes.step_of(each.indices) == 1 for each in rows)


def are_independent(lanes: Lanes) -> bool:
    """Whether each buffer that the loop writes is a lane's own: declared in it, or indexed by lane in a single way."""
    body = lanes.loop.body
    own = {each.buffer for each in ir.find(body, ir.Declare)}
    if ir.contains(body, ir.Call) or any(each.result is not None for each in ir.find(body, ir.Atomic)):
        return False
    if views_sized_in(body) or any(each.scope != "local" for each in own):
        return False
    named = {each.var for each in body if isinstance(each, ir.Let)}
    if named & ir.free_vars_of_all(each.extent for each in ir.find(body, ir.For)):
        return False  # an extent cannot be an array's element
    if sum(each.size for each in own) * lanes.count > _MOST_HELD:
        return False
    first: dict[ir.Buffer, ir.Access] = {}
    written = own | ir.roots_written(body)
    for access in (each for each in ir.accesses(body) if each.buffer.root in written):
        other = first.setdefault(access.buffer.root, access)
        if access.indices is None or other.indices is None or access.buffer is not access.buffer.root:
            return False
        if access.buffer in own:
            continue
        if not lanes.step_of(access.indices) or not ir.value_of(access.buffer.element_strides[-1]):
            return False
        # The last index tells the lanes apart. Strided rows may overlap, so there the row must be one for all.
        axes = slice(-1 if access.buffer.strides is None else 0, None)
        *rows, last = access.indices[axes]
        is_steady = all(map(lanes.is_invariant, (*rows, ir.substitute(last, {lanes.loop.var: 0}))))
        if not (is_steady and all(map(ir.same, access.indices[axes], other.indices[axes]))):
            return False
    return True


def distributed(loop: ir.For, apart: Sequence[ir.Stmt]) -> ir.Body:
    """Loops over the same lanes: one for each of `apart`, and for the statements between. They must be independent.

    A variable or an array that is used in several of them gets an element for each lane.
    """
    groups = itertools.groupby(loop.body, key=lambda stmt: stmt if stmt in apart else None)
    parts, lanes = [tuple(group) for _, group in groups], int(ir.value_of(loop.extent))
    arrays: dict[ir.Buffer | ir.Var, ir.Buffer] = {}
    for at, part in enumerate(parts):
        later = tuple(itertools.chain(*parts[at + 1 :]))
        for stmt in part:
            if isinstance(stmt, ir.Let) and stmt.var in ir.vars_used(later):
                arrays[stmt.var] = local(ir.name_of(stmt.var), ir.dtype_of(stmt.var), lanes)
            elif isinstance(stmt, ir.Declare) and stmt.buffer in ir.buffers_in(later):
                arrays[stmt.buffer] = replace(stmt.buffer, shape=(*stmt.buffer.shape, lanes))
    loaded = {name: ir.load(array, [loop.var]) for name, array in arrays.items() if not isinstance(name, ir.Buffer)}

    def new_place(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Place | None:
        return (arrays[buffer], [*indices, loop.var]) if buffer in arrays else None

    def in_arrays(stmt: ir.Stmt) -> ir.Body | None:
        if isinstance(stmt, ir.Let) and stmt.var in arrays:
            return (replace(store(arrays[stmt.var], [loop.var], stmt.value), location=stmt.location),)
        return () if isinstance(stmt, ir.Declare) and stmt.buffer in arrays else None

    bodies = (redirect(ir.substitute_in(ir.rewrite(part, in_arrays), loaded), new_place) for part in parts)
    return *map(ir.Declare, arrays.values()), *(replace(loop, body=body) for body in bodies if body)
