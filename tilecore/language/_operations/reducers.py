"""Reducers: fragments that many iterations of a T.Parallel may update.

An update is first recorded as an `ir.Atomic` on the fragment, which is not valid IR. When the loop closes, the atomics
are redirected to a shared tile, an `ir.Tally`, which is combined into the reducer after the loop. Lowering then moves
the tally into registers where it can.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from ... import ir
from ...errors import ProgramError
from .. import dtypes
from .._values.arrays import Array, Element, Variable, as_element
from .._values.build import allocate, each
from .._values.keywords import formerly
from .._values.scalars import Scalar, Value, as_value, binary, convert, describe, wrap
from .._values.trace import here, in_kernel, mistake, whole_block
from .copies import copy, fill
from .memory import Shape, tile_shape
from .reductions import combine, identity

_OPS: dict[str, Any] = {"sum": "add"} | {op: op for op in ("max", "min", "bitand", "bitor", "bitxor")}
_REDUCTIONS: dict[str, Any] = {atomic: op for op, atomic in _OPS.items()}


class Reducer(Array):
    op: str
    is_accumulating = True

    def on_fill(self) -> None:
        self.is_accumulating = True

    def __getitem__(self, key: Any) -> Any:
        """`r[i] += macro()` reads its element late. Read before the macro, it would be a number and not an update."""
        place = self.place(key)
        if not isinstance(place, Element):
            return place
        if not self.is_accumulating:
            return place.load()
        found = Variable(place)
        found.is_claimed = True
        return found

    def update(self, element: Element, term: Any) -> ir.Atomic:
        if in_kernel().parallel is None:
            raise mistake(f"the reducer {self.name} can be updated only inside T.Parallel")
        kind, term = self.buffer.dtype, as_value(term)
        if self.op in ("max", "min") and kind.is_integer and term.kind.is_integer:  # a sentinel must not wrap around
            if term.kind.largest > kind.largest:
                term = binary("min", term, convert(int(kind.largest), term.kind))
            if term.kind.smallest < kind.smallest:
                term = binary("max", term, convert(int(kind.smallest), term.kind))
        value = convert(term, kind).use()
        return ir.Atomic(_OPS[self.op], self.use(), element.exprs(), value, location=here())

    def write(self, element: Element, value: Any) -> None:
        """Handle `r[i] = value`. `r[i] += x` and `r[i] = T.max(r[i], x)` are updates, in TileLang's older syntax."""
        trace, expr = in_kernel(), as_value(value).use()
        if not self._is_read_by(expr) or not (self.is_accumulating or trace.parallel):
            element.store(value)
            return
        updates = tuple(self.update(element, term) for term in self._terms(expr, element.load().use()) or ())
        if not self.is_accumulating:
            element.store(value)
            if updates:
                trace.as_updates[trace.frame.statements[-1]] = updates
        elif updates:
            for update in updates:
                trace.add(update)
        else:
            raise mistake(f"{self.name} is a '{self.op}' reducer, so until T.finalize_reducer that is its only update")

    def _is_read_by(self, expr: ir.Expr) -> bool:
        return any(ir.buffer_of(load) is self.buffer for load in ir.loads_in(expr))

    def _terms(self, expr: ir.Expr, own: ir.Expr) -> list[Value] | None:
        """What `expr` combines with the element `own`: `[a, -b]` for `own + a - b`. None if it does anything else."""
        if ir.same(expr, own):
            return []
        op, operands, kind, to = ir.op_of(expr), ir.operands(expr), self.buffer.dtype, ir.dtype_of(expr)
        if op == "cast":
            is_lossy = to.bits < kind.bits if to.is_float == kind.is_float else kind.is_float
            return None if is_lossy else self._terms(operands[0], own)
        subtracts = (op, self.op) == ("sub", "sum")
        if subtracts or op == _OPS[self.op] or f"bit{op}" == self.op:
            one, other = operands if subtracts or self._is_read_by(operands[0]) else operands[::-1]
            if (inner := self._terms(one, own)) is not None:
                return [*inner, -wrap(other) if subtracts else wrap(other)]
        return None


def alloc_reducer(shape: Shape, dtype: Any, op: str = "sum", replication: str | None = None) -> Array:
    """An accumulator that many T.Parallel iterations may update. `op` is sum, max, min, bitand, bitor or bitxor.

    Start it with `T.reducer_init` or `T.fill`, update it with `T.reducer_update(r[i], x)` or `r[i] += x`, and call
    `T.finalize_reducer` before reading it. `replication` is a hint.
    """
    kind = dtypes.stored(dtype)
    if op not in _OPS or (op.startswith("bit") and kind.is_float):
        ops = [name for name in _OPS if not (name.startswith("bit") and kind.is_float)]
        raise mistake(f"the op of a {kind} reducer is one of {', '.join(ops)}, not {op!r}")
    fragment = allocate(tile_shape(shape), kind, "fragment")
    reducer = Reducer(fragment.buffer, dtype, fragment.frame)
    reducer.op = op
    return reducer


def _reducer(thing: Any, operation: str) -> Reducer:
    if not isinstance(thing, Reducer):
        raise mistake(f"{operation} takes a buffer made by T.alloc_reducer, not {describe(thing)}")
    return thing


@formerly(r="reducer")
def reducer_init(reducer: Array, init: Scalar | None = None) -> None:
    """Initialise a reducer to the identity of its op, or to `init`, which enters the result once, not per thread."""
    op = _reducer(reducer, "T.reducer_init").op
    fill(reducer, identity(op, reducer.buffer.dtype) if init is None else init)


@formerly(element="target")
def reducer_update(target: Any, value: Scalar) -> None:
    """Combine `value` into an element of a reducer, as in `T.reducer_update(r[i], x)`."""
    place = as_element(target, "what T.reducer_update updates")
    in_kernel().add(_reducer(place.array, "T.reducer_update").update(place, value))


@formerly(r="reducer")
def finalize_reducer(reducer: Array, dst: Array | None = None, batch: int = 1, annotations: Any = None) -> None:
    """End a reducer's updates, so that it can be read. With `dst`, copy the result there."""
    whole_block("T.finalize_reducer")
    _reducer(reducer, "T.finalize_reducer").is_accumulating = False
    if dst is not None:
        copy(reducer, dst)


def _is_one_to_one(store: ir.Store, loop: ir.Parallel) -> bool:
    """Whether each iteration surely has an element of its own. Variables from outside the loop count as 0."""
    shape, used = [ir.value_of(each) for each in loop.extents], ir.free_vars_of_all(store.indices)
    if set(loop.vars) <= set(store.indices):
        return True
    if None in shape or math.prod(shape) > store.buffer.size or not all(map(ir.is_index_arithmetic, store.indices)):
        return False
    if used & ir.vars_defined(loop.body):
        return False
    values = dict.fromkeys(used, np.int64(0)) | dict(zip(loop.vars, np.indices(shape), strict=True))
    with np.errstate(divide="ignore"):
        places = [np.broadcast_to(ir.evaluate(each, values), shape).flat for each in store.indices]
    return len(set(zip(*places, strict=True))) == math.prod(shape)


def _with_reducers_resumed(loop: ir.Parallel) -> ir.Parallel:
    """`r[j // 32] += x` is an update after T.finalize_reducer too, unless the loop does something else with `r`."""
    known = in_kernel().as_updates
    stores = [stmt for stmt in ir.find(loop.body, ir.Store) if stmt in known] if known else []
    raced = {stmt.buffer for stmt in stores if not _is_one_to_one(stmt, loop)}
    if not raced:
        return loop
    raced -= {each.buffer.root for each in ir.accesses(ir.rewrite(loop.body, known.get)) if not each.atomic}
    instead: dict[ir.Stmt, ir.Body] = {stmt: known[stmt] for stmt in stores if stmt.buffer in raced}
    return dataclasses.replace(loop, body=ir.rewrite(loop.body, instead.get))


def with_updates_combined(loop: ir.Parallel) -> None:
    """Records a user's T.Parallel, with the code around it that its reducers need."""
    loop = _with_reducers_resumed(loop)
    atomics = [stmt for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Atomic)]
    updates = [stmt for stmt in atomics if stmt.buffer.scope == "fragment"]
    if updates:
        reducers = {update.buffer for update in updates}
        for stmt in ir.walk(loop.body):
            for access in ir.own_accesses(stmt):
                if access.buffer.root in reducers and not access.atomic:
                    message = f"the reducer {access.buffer.name} is used in the loop that updates it; finalize it first"
                    raise ProgramError(message, stmt.location)
    tallies = {update.buffer: _new_tally(update) for update in updates}
    to_tally: dict[ir.Stmt, ir.Body] = {u: (dataclasses.replace(u, buffer=tallies[u.buffer]),) for u in updates}
    for tally in tallies.values():
        with each(tally.static_shape, f"start {tally.name}") as position:
            Array(tally).whole().at(position).store(identity(tally.op, tally.dtype))
    in_kernel().add(dataclasses.replace(loop, body=ir.rewrite(loop.body, to_tally.get)) if updates else loop)
    for reducer, tally in tallies.items():
        with each(tally.static_shape, f"update {reducer.name}") as position:
            total, term = (Array(buffer).whole().at(position) for buffer in (reducer, tally))
            total.store(combine(tally.op, total.load(), term.load()))


def _new_tally(update: ir.Atomic) -> ir.Tally:
    reducer, op = update.buffer, _REDUCTIONS[update.op]
    return ir.Tally(f"{reducer.name}_tally", reducer.shape, reducer.dtype, "shared", location=update.location, op=op)
