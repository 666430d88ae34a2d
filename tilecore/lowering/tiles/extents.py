"""Gives a parallel loop that indexes fragments the constant extents that a layout needs, and predicates the excess."""

from __future__ import annotations

import math
from collections.abc import Iterator, Set
from dataclasses import replace

from ... import ir
from ...errors import ProgramError
from ...ir.expr import loads_with_certainty
from ..build import counters_of, when

_MOST_ITERATIONS = 1 << 20  # along one axis


def with_static_extents(loop: ir.Parallel, facts: ir.Facts, moved: Set[ir.Buffer]) -> list[ir.Stmt]:
    """`moved` holds the tiles that the user declared as fragments, and that are kept in shared memory."""
    extents = [extent if ir.value_of(extent) is None else ir.value_of(extent) for extent in loop.extents]
    if any(isinstance(extent, int) and extent <= 0 for extent in extents):
        return []
    fragments = [buffer.name for buffer in ir.buffers_in(loop.body) if buffer.scope == "fragment"]
    tests = []
    for axis, (variable, extent) in enumerate(zip(loop.vars, extents, strict=True)):
        if fragments and not isinstance(extent, int):
            reach = _Reach(loop, variable, facts, moved).of(loop.body, is_outermost=True)
            bound = min(facts.bounds(extent)[1], reach)
            if bound > _MOST_ITERATIONS:
                raise ProgramError(
                    f"this T.Parallel indexes the fragment {', '.join(fragments)}, so the extent of "
                    f"{ir.name_of(variable)} needs a constant bound; write T.min(extent, bound)",
                    loop.location,
                )
            extents[axis] = max(1, int(bound))
            tests.append(variable < extent)
    return [replace(loop, extents=tuple(extents), body=when(tests, loop.body))]


class _Reach:
    """Bounds a loop variable: from that value on, every iteration does nothing or indexes outside a fragment.

    If `f` has 64 elements, the bound is 64 for `if c: out[i] = f[i]`, and infinite for `out[i] = f[i] if i < 64 else
    0`.
    """

    def __init__(self, loop: ir.Parallel, variable: ir.Var, facts: ir.Facts, moved: Set[ir.Buffer]) -> None:
        self._variable, self._facts, self._moved = variable, facts, moved
        statements = list(ir.walk(loop.body))
        for counter, extent in (each for stmt in (loop, *statements) for each in counters_of(stmt)):
            if ir.value_of(extent) is None or ir.value_of(extent) > 0:
                facts.bind_range(counter, extent)
        named = (stmt for stmt in statements if not isinstance(stmt, ir.For))
        self._moving = {variable, *(each for stmt in named for each in ir.defined_by(stmt))}

    def of(self, body: ir.Body, is_outermost: bool = False) -> float:
        inside, acts = math.inf, 0.0
        for stmt in body:
            inside = min([inside, *self._limits(stmt, is_outermost)])
            if ir.contains([stmt], ir.Jump) and not isinstance(stmt, ir.For | ir.While):
                return inside  # what follows may be skipped
            if not isinstance(stmt, ir.Let | ir.Declare | ir.Assume):
                acts = max(acts, max(map(self.of, ir.bodies_of(stmt)), default=math.inf))
        return min(inside, acts)

    def _limits(self, stmt: ir.Stmt, is_outermost: bool) -> Iterator[int]:
        loads = [load for expr in ir.exprs_of(stmt) for load, is_sure in loads_with_certainty(expr) if is_sure]
        places = [(ir.buffer_of(load), ir.operands(load)) for load in loads]
        for buffer, indices in places + ([(stmt.buffer, stmt.indices)] if isinstance(stmt, ir.Store) else []):
            is_fragment = buffer.scope == "fragment" or buffer.root in self._moved
            for index, size in zip(indices, buffer.shape, strict=True) if is_fragment else ():
                offset = self._facts.simplify(index - self._variable)
                if self._moving.isdisjoint(ir.free_vars(offset)):
                    # An outermost statement also runs in the first iteration, where a negative offset is outside.
                    least = self._facts.bounds(offset)[0]
                    yield int(size) - (0 if is_outermost else min(least, 0))
