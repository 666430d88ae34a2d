"""Adds to a traced kernel the emulator's checks for out-of-range indices and for reads of unwritten elements.

Thread IR has only offsets and registers. There a column past the end of its row is a valid element of the next row, and
an index past the end of a fragment is some register. So the checks go in before lowering, and the checked kernel is
lowered separately from the device's. A check of an element wraps the value that is loaded or stored. That leaves the
accesses, and so the layouts, the plan and the barriers, as they are on the device.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

from ... import ir
from ...errors import Location
from ...layout.shared import flatten
from ..build import descend_knowing, repeat, rewrite_knowing, when

_TILES = ("shared", "fragment", "local")
_TRUE = ir.const(True, "bool")


def with_checks(kernel: ir.Kernel, facts: ir.Facts, strict: bool, subjects: list[tuple[ir.Buffer, int]]) -> ir.Kernel:
    """The kernel with calls of `ir.CHECKS`. Each call appends its (buffer, axis) to `subjects` and passes its index."""
    return replace(kernel, body=rewrite_knowing(kernel.body, facts, _Checker(kernel, facts, strict, subjects).change))


def _tiles_with_known_writes(kernel: ir.Kernel) -> list[ir.Buffer]:
    """The tiles whose writes can be tracked: not those written through a pointer, or by another block's async copy."""
    accesses = list(ir.accesses(kernel.body))
    opaque = {a.buffer.root for a in accesses if a.mode != "r" and a.indices is None and a.region is None}
    opaque |= {ref.buffer.root for ref in ir.find_operands(kernel.body, ir.Ref) if ref.mode != "r"}
    if kernel.cluster != (1, 1, 1):
        opaque |= {copy.dst.buffer.root for copy in ir.find(kernel.body, ir.Copy) if copy.strategy}
    roots = dict.fromkeys(access.buffer.root for access in accesses if not isinstance(access.buffer, ir.Tally))
    return [root for root in roots if root.scope in _TILES and root.shape and root not in opaque]


def _asserted(check: ir.Expr, location: Location | None) -> ir.Body:
    return () if check is _TRUE else (ir.Call("assert", (check,), ("",), location=location),)


class _Checker:
    def __init__(self, kernel: ir.Kernel, facts: ir.Facts, strict: bool, subjects: list[tuple[ir.Buffer, int]]) -> None:
        self._kernel, self._facts, self._subjects = kernel, facts, subjects
        self._strict = strict
        tiles = _tiles_with_known_writes(kernel) if strict else []
        self._tracked = {tile: number for number, tile in enumerate(tiles)}

    def _check(self, name: str, value: ir.Expr, buffer: ir.Buffer, axis: int, *numbers: ir.Expr | int) -> ir.Expr:
        self._subjects.append((buffer, axis))
        wide = (ir.cast(ir.as_expr(number), "int64") for number in (len(self._subjects) - 1, *numbers))
        return ir.call(name, ir.dtype_of(value), value, *wide)

    def _needs_no_check(self, buffer: ir.Buffer, index: ir.Expr, count: int, extent: ir.Expr | int) -> bool:
        if buffer.scope == "local" and len(buffer.shape) == 1 and ir.dtype_of(index) == "int32":
            return True  # the index is the offset, and the emulator checks every offset
        low, high = self._facts.bounds(index)
        if low >= 0 and isinstance(extent, int) and high + count <= extent:
            return True
        return self._facts.proves(index >= 0) and self._facts.proves(index + (count - 1) < extent)

    def _in_range(
        self, value: ir.Expr, buffer: ir.Buffer, indices: Sequence[ir.Expr], counts: Sequence[int] = ()
    ) -> ir.Expr:
        for axis, index in enumerate(indices if self._strict or buffer.scope != "global" else ()):
            count, extent = counts[axis] if counts else 1, buffer.shape[axis]
            if not self._needs_no_check(buffer, index, count, extent):
                value = self._check("in_range", value, buffer, axis, index, count, extent)
        return value

    def _written(
        self, name: str, value: ir.Expr, buffer: ir.Buffer, indices: Sequence[ir.Expr], count: int = 1
    ) -> ir.Expr:
        """Wrap `value` in a call that tests or marks elements as written: per 4 bits, so that all views agree."""
        if (root := buffer.root) not in self._tracked:
            return value
        size, width = root.size * -(-root.dtype.bits // 4), -(-buffer.dtype.bits // 4)
        owner, owners = (self._kernel.thread_var, self._kernel.threads) if root.scope == "local" else (0, 1)
        place = self._tracked[root], size, owners, owner, width, flatten(indices, buffer.shape), count
        return self._check(name, value, buffer, 0, *place)

    def _expr(self, expr: ir.Expr) -> ir.Expr:
        if not ir.loads_in(expr):
            return expr
        op, children = ir.op_of(expr), ir.operands(expr)
        new = []
        for position, child in enumerate(children):
            with self._facts.assuming(children[0]) if position == 1 and op in ("select", "and") else nullcontext():
                new.append(self._expr(child))
        rebuilt = ir.with_operands(expr, new)
        if op != "load":
            return rebuilt
        buffer = ir.buffer_of(expr)
        return self._in_range(self._written("was_written", rebuilt, buffer, children), buffer, children)

    def change(self, stmt: ir.Stmt) -> ir.Body:
        if isinstance(stmt, ir.Parallel):
            for variable, extent in zip(stmt.vars, stmt.extents, strict=True):
                if self._facts.bounds(extent)[1] <= 0:
                    return (stmt,)
                self._facts.bind_range(variable, extent)
        new = descend_knowing(stmt, self._facts, self.change)
        if isinstance(stmt, ir.Assume) or not any(access.buffer.shape for access in ir.own_accesses(stmt)):
            return (new,)
        new = ir.map_operands(new, self._expr)
        if isinstance(stmt, ir.Copy | ir.Gemm | ir.Reduce):
            return (*self._before_tile_operation(stmt), new)
        if not isinstance(stmt, ir.Store | ir.Atomic):
            return (new,)
        assert isinstance(new, ir.Store | ir.Atomic)
        buffer, indices = stmt.buffer, stmt.indices
        # The check is a separate statement: an atomic load has no value, and an out-of-range store skips its value.
        stands_alone = new.value is None or buffer.scope == "global"
        value = _TRUE if stands_alone else new.value
        check = "was_written" if isinstance(stmt, ir.Atomic) and stmt.op != "store" else "now_written"
        value = self._in_range(self._written(check, value, buffer, indices), buffer, indices)
        return (*_asserted(value, stmt.location), new) if stands_alone else (replace(new, value=value),)

    def _before_tile_operation(self, stmt: ir.Stmt) -> Iterator[ir.Stmt]:
        accesses = [(each, each.region) for each in ir.own_accesses(stmt) if each.region and all(each.region.shape)]
        for _, region in accesses:
            yield from _asserted(self._in_range(_TRUE, region.buffer, region.origin, region.extents), stmt.location)
        if any(region.buffer.root in self._tracked for _, region in accesses):
            # Every thread checks the whole region, so all threads must have made their earlier writes.
            yield ir.Barrier(for_team=True, location=stmt.location)
        for access, region in accesses:
            if access.reads:
                clears = [stmt.clear] if isinstance(stmt, ir.Gemm) and access.writes else []
                conditions = [ir.make("not", clear) for clear in clears if ir.value_of(clear) is None]
                if rows := self._over_rows("was_written", region, (), stmt.location):
                    yield from when(conditions, rows)
        for access, region in accesses:
            if access.writes:
                yield from self._over_rows("now_written", region, (), stmt.location)

    def _over_rows(self, name: str, region: ir.Region, row: tuple[ir.Expr, ...], location: Location | None) -> ir.Body:
        if region.buffer.root not in self._tracked:
            return ()
        if len(row) < len(region.origin) - 1:
            start, extent = region.origin[len(row)], region.extents[len(row)]
            return repeat("row", extent, lambda i: self._over_rows(name, region, (*row, start + i), location), "rolled")
        run = self._written(name, _TRUE, region.buffer, (*row, *region.origin[-1:]), (1, *region.extents)[-1])
        return _asserted(run, location)
