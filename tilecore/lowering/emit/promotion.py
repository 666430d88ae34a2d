"""Keeps in a register an element of a shared tile that a loop accumulates into.

                                            total = sums[j]
    for i in range(n):                      for i in range(n):
        sums[j] += x[i] * tile[i, j]            total += x[i] * tile[i, j]
                                            sums[j] = total

All tiles lie in one array, and a swizzle hides from the assembler which. So it stores in each trip, and moves no load
past that store.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Set
from dataclasses import replace

from ... import ir
from ...ir.expr import loads_with_certainty
from ..build import local, when
from ..context import Context
from ..redirect import key_of_place, redirect

_PLAIN = ir.Let, ir.Declare, ir.Store, ir.Move, ir.If, ir.For, ir.Block, ir.Assume  # no other thread can see them run


def _lone_elements(loop: ir.For) -> list[ir.Expr]:
    """A load of each shared element that the loop writes, if it is the only one of its tile that the loop touches."""
    found: dict[ir.Buffer, list[ir.Access]] = defaultdict(list)
    for access in (each for each in ir.accesses(loop.body) if each.buffer.scope == "shared"):
        found[access.buffer.root].append(access)
    elements = []
    for own in found.values():
        if any(each.writes for each in own) and all(each.indices is not None for each in own):
            first, *others = (ir.load(each.buffer, each.indices or ()) for each in own)
            is_fixed = ir.free_vars(first).isdisjoint(ir.vars_defined([loop]))
            if is_fixed and all(map(ir.is_index_arithmetic, ir.operands(first))):
                elements += [first] * all(ir.same(first, each) for each in others)
    return elements


def _begins_by_updating(body: ir.Body, element: ir.Expr) -> bool:
    """Whether the body surely reads and stores the element, before any other use of it."""
    tile = ir.buffer_of(element)
    first = next(each for each in body if tile in ir.buffers_in([each]))
    if isinstance(first, ir.Store):
        loads = loads_with_certainty(first.value)
        return first.buffer is tile and any(is_sure and ir.same(load, element) for load, is_sure in loads)
    always_runs = isinstance(first, ir.Block) or (isinstance(first, ir.For) and (ir.value_of(first.extent) or 0) > 0)
    return always_runs and _begins_by_updating(ir.bodies_of(first)[0], element)


def _promoted(loop: ir.For, stored: Set[Hashable], context: Context) -> ir.Body | None:
    """An element is loaded and stored only if the program would too, since it may otherwise be another thread's."""
    if loop.kind == "vectorized" or not all(isinstance(each, _PLAIN) for each in ir.walk(loop.body)):
        return None
    for element in _lone_elements(loop):
        tile, indices = ir.buffer_of(element), ir.operands(element)
        is_own = (key := key_of_place(tile, indices)) in stored
        if (is_own or _begins_by_updating(loop.body, element)) and context.options.allows("scalar_promotion"):
            held = local(f"{tile.name}_element", tile.dtype)
            body = redirect(loop.body, lambda *place, to={key: (held, ())}: to.get(key_of_place(*place)))
            rest = _visit((replace(loop, body=body),), context, stored)
            where = next(each.location for each in ir.find(loop.body, ir.Store) if each.buffer is tile)
            before = ir.Store(held, (), element, location=where)
            around = ir.Declare(held), before, *rest, ir.Store(tile, indices, ir.load(held, []), location=where)
            return (ir.Block("", when([] if is_own else [loop.extent > 0], around), location=loop.location),)
    return None


def _visit(body: ir.Body, context: Context, stored: Set[Hashable] = frozenset()) -> ir.Body:
    """`stored` has the places that the thread has just written, with no barrier since."""
    result: list[ir.Stmt] = []
    for stmt in body:
        promoted = _promoted(stmt, stored, context) if isinstance(stmt, ir.For) else None
        result += promoted or [ir.map_bodies(stmt, lambda inner: _visit(inner, context))]
        if isinstance(stmt, ir.Store) and stmt.buffer.scope == "shared":
            stored = {*stored, key_of_place(stmt.buffer, stmt.indices)}
        elif stored and not all(isinstance(each, _PLAIN) for each in ir.walk([stmt])):
            stored = frozenset()
    return tuple(result)


def promote_scalars(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    return replace(kernel, body=_visit(kernel.body, context)) if context.target.warp_size > 1 else kernel
