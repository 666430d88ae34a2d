"""Turns a parallel loop that does nothing but copy into an `ir.Copy`, which can be asynchronous and run ahead.

    for i, k in T.Parallel(64, 32):                       for i, k in T.Parallel(64, 32):
        tile[i, k] = x[row + i, column + k]                   tile[i, k] = x[table[row + i], column + k]

The first is a plain copy. The second gathers its rows; see `ir.Copy.var`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from ... import ir
from ..analysis.boxes import box_of, is_own_element, split, start_of, uncast
from ..analysis.divergence import Divergence
from ..analysis.pages import as_gathers
from ..build import as_store, in_bounds, rewrite_knowing
from ..context import Context, from_plugins
from .lookups import has_lookup
from .pieces import in_pieces


def _is_zero(value: ir.Expr) -> bool:
    """Whether `value` is a constant whose bits are all zero, which excludes -0.0."""
    return str(ir.value_of(uncast(value))) in ("0", "0.0") and ir.dtype_of(value).convert(0) == 0


class _Finder:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self._kernel, self._context, self.facts = kernel, context, context.facts(kernel)
        self._sums = {stmt.c.buffer for stmt in ir.find(kernel.body, ir.Gemm)}
        engines = from_plugins(context, "tilecore_load_engines")
        self._can_gather = any(getattr(each, "gathers", False) for each in engines)

    @cached_property
    def _divergence(self) -> Divergence:
        return Divergence(self._kernel, self._context.facts(self._kernel))

    def change(self, stmt: ir.Stmt) -> Iterable[ir.Stmt] | None:
        if isinstance(stmt, ir.Fork):  # roles are scheduled by hand
            return [stmt]
        if isinstance(stmt, ir.For) and self._can_gather and (copies := as_gathers(stmt)):
            return copies if all(map(self._may_use, copies)) else None
        if not isinstance(stmt, ir.Parallel):
            return None
        is_free = stmt.thread_map is None and all(isinstance(extent, int) and extent > 0 for extent in stmt.extents)
        if not is_free or (store := as_store(stmt.body)) is None:
            return [stmt]
        if store.buffer.scope != "shared":
            copy = self._result(stmt, store)
        elif (copy := self._load(stmt, store)) is None and (cut := in_pieces(stmt, store, self.facts)):
            copy = self._load(*cut)
        return [copy if copy is not None and self._may_use(copy) else stmt]

    def _may_use(self, copy: ir.Copy) -> bool:
        """Whether all threads agree on its place, and that holds no lookup: those are expanded only in a Let."""
        row = {} if copy.var is None else {copy.var: 0}
        origins = (ir.substitute(index, row) for index in (*copy.src.origin, *copy.dst.origin))
        context = self._context
        is_plain = not any(self._divergence.varies(i, context.team) or has_lookup(i, context) for i in origins)
        return is_plain and context.options.allows("copy_loops")

    def _result(self, loop: ir.Parallel, store: ir.Store) -> ir.Copy | None:
        """The copy for a loop that stores a product's whole accumulator to a tensor, or None."""
        load = uncast(store.value)
        if store.buffer.scope != "global" or ir.op_of(load) != "load" or (sums := ir.buffer_of(load)) not in self._sums:
            return None
        if not is_own_element(sums, ir.operands(load), loop):
            return None
        box = box_of(store.buffer, store.indices, dict(zip(loop.vars, sums.static_shape, strict=True)))
        if box is None or not all(map(ir.is_index_arithmetic, box.origin)):
            return None
        return ir.Copy(ir.Region.whole(sums), box, location=loop.location)

    def _load(self, loop: ir.Parallel, store: ir.Store) -> ir.Copy | None:
        load, conditions = store.value, []
        if ir.op_of(choice := uncast(load)) == "select" and _is_zero(ir.operands(choice)[2]):
            condition, chosen, _ = ir.operands(choice)
            given, wide = ir.dtype_of(load), ir.dtype_of(choice)  # a choice between narrow numbers is made in 32 bits
            if given == wide or (given.is_float == wide.is_float and given.bits < wide.bits == 32):
                conditions, load = split(condition, "and"), chosen if given == wide else uncast(chosen)
        if ir.op_of(load) != "load" or (tensor := ir.buffer_of(load)).scope != "global" or not loop.vars:
            return None
        indices, extents = ir.operands(load), dict(zip(loop.vars, map(int, loop.extents), strict=True))
        for variable, extent in extents.items():
            self.facts.bind_range(variable, extent)
        tile = box_of(store.buffer, store.indices, extents)
        if tile is None or tile.axes[-1] != len(store.indices) - 1 or in_bounds(tile.buffer, store.indices, self.facts):
            return None
        steering = {ir.buffer_of(each).root for expr in (*indices, *conditions) for each in ir.loads_in(expr)}
        if tile.buffer.root in steering or any(each.scope == "fragment" for each in steering):
            return None
        if tensor.dtype != tile.buffer.dtype or (conditions and tensor in self._kernel.safe_values):
            return None
        # An out-of-bounds load gives zero anyway, so drop the conditions that only test the tensor's bounds.
        # They stay if they may also be what keeps an index's own load within a tile.
        on_chip = (each for index in indices for each in ir.loads_in(index) if ir.buffer_of(each).scope != "global")
        if not any(in_bounds(ir.buffer_of(each), ir.operands(each), self.facts) for each in on_chip):
            with self.facts.assuming(ir.all_of(in_bounds(tensor, indices, self.facts))):
                conditions = [each for each in conditions if not self.facts.proves(each)]
        if not conditions and (box := box_of(tensor, indices, extents)):
            return ir.Copy(box, tile, location=loop.location) if box.axes[-1] == len(indices) - 1 else None
        return self._gather(loop, tensor, indices, conditions, tile)

    def _gather(
        self,
        loop: ir.Parallel,
        tensor: ir.Buffer,
        indices: Sequence[ir.Expr],
        conditions: Sequence[ir.Expr],
        tile: ir.Region,
    ) -> ir.Copy | None:
        if len(loop.vars) != 2 or len(indices) < 2 or not self._can_gather:
            return None
        (row, column), (first, *middle, last) = loop.vars, indices
        if (start := start_of(last, column)) is None or column in ir.free_vars_of_all([first, *middle, *conditions]):
            return None
        loaded = (ir.buffer_of(each) for index in (*middle, start) for each in ir.loads_in(index))
        if conditions and any(each.scope != "global" for each in loaded):
            return None  # the conditions may be what keeps that load within its buffer
        if conditions:  # row -1 is outside the tensor, and so gives zeros
            first = first if ir.dtype_of(first) == "int32" else ir.cast(first, "int64")
            first = ir.make("select", ir.all_of(conditions), first, ir.const(-1, ir.dtype_of(first)))
        rows = ir.Region(tensor, (first, *middle, start), (0, len(indices) - 1), tile.shape)
        return ir.Copy(rows, tile, var=row, location=loop.location)


def find_copy_loops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    # A program that places its own barriers may count on which thread runs which iteration.
    if context.target.warp_size == 1 or not context.options.automatic_barriers:
        return kernel
    finder = _Finder(kernel, context)
    return replace(kernel, body=rewrite_knowing(kernel.body, finder.facts, finder.change))
