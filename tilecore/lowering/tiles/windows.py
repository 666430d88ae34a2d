"""A window is the part of a fragment that a statement accesses. A conversion moves only that through shared memory."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass

from ... import ir
from ...layout.sites import Use, position_vars
from ..build import counters_of, divides_by_constants, when
from ..context import Context


@dataclass(frozen=True, eq=False)
class Window:
    """A box of static size. For `x[k, 4 * n + j]` in a loop over four j, it is 1 x 4 and starts at (k, 4 * n)."""

    fragment: ir.Buffer
    origin: tuple[ir.Expr | None, ...]  # None along an axis that it spans in full
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, fragment: ir.Buffer) -> Window:
        return cls(fragment, (None,) * len(fragment.shape), fragment.static_shape)

    @classmethod
    def reached(cls, uses: Sequence[Use], stmt: ir.Stmt, counters: Set[ir.Var]) -> Window:
        """The window that covers `uses`. Its origin may depend on `counters`, loop variables equal in all threads."""
        facts, fragment = ir.Facts(), uses[0].fragment
        for each in ir.walk([stmt]):
            for variable, extent in counters_of(each):
                if (ir.value_of(extent) or 0) > 0:
                    facts.bind_range(variable, extent)
        origin, shape = [], []
        for axis, extent in enumerate(fragment.static_shape):
            indices, start, size = [use.indices[axis] for use in uses], None, extent
            if all(
                ir.is_index_arithmetic(i) and ir.dtype_of(i) == "int32" and divides_by_constants(i) for i in indices
            ):
                base = ir.substitute(indices[0], dict.fromkeys(ir.free_vars(indices[0]) - counters, 0))
                lows, highs = zip(*(facts.bounds(facts.simplify(index - base)) for index in indices), strict=True)
                if 2 * (max(highs) - min(lows) + 1) <= extent:
                    start, size = facts.simplify(base + min(lows)), max(highs) - min(lows) + 1
            origin.append(start)
            shape.append(size)
        return cls(fragment, tuple(origin), tuple(shape))

    @property
    def is_whole(self) -> bool:
        return all(start is None for start in self.origin)

    def inside(self, indices: Sequence[ir.Expr]) -> list[ir.Expr]:
        return [index if start is None else index - start for index, start in zip(indices, self.origin, strict=True)]

    def new_tile(self, like: ir.Stmt, context: Context) -> ir.Buffer:
        return context.new_scratch(f"{self.fragment.name}_shared", self.shape, self.fragment.dtype, like.location)

    def move(self, src: ir.Buffer, dst: ir.Buffer, like: ir.Stmt, context: Context) -> ir.Stmt:
        """Copies the window from the fragment to a tile, or back."""
        copy = ir.Copy(ir.Region.whole(src), ir.Region.whole(dst), location=like.location)
        if self.is_whole:
            return copy
        position = position_vars(len(self.shape))
        offsets = self.inside(position)
        narrowed = (axis for axis, start in enumerate(self.origin) if start is not None)
        tests = [test for axis in narrowed for test in (offsets[axis] >= 0, offsets[axis] < self.shape[axis])]
        source, target = (position, offsets) if src is self.fragment else (offsets, position)
        body = when(tests, [ir.Store(dst, tuple(target), ir.load(src, source), location=like.location)])
        layout = context.layouts[self.fragment]
        return ir.Parallel(position, layout.shape, body, label=copy.label, layout=layout, location=like.location)
