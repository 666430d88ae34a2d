"""Loads a gather by TMA if its rows come in contiguous runs ("pages"), as in a paged KV cache. Each is a transfer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tilecore import ir
from tilecore.plugin import Context, Decline, local, repeat, store

from .tma import TmaLoad, plan_transfer

_LEAST_ROWS = 8  # a swizzle pattern repeats every 8 rows
_FAR = 1 << 30  # a coordinate beyond the end of any tensor that TMA loads
_MOST_PAGES = 16  # a limit, since one thread issues the loads of all pages


@dataclass(frozen=True, eq=False)
class PagedLoad(TmaLoad):
    """Its `transfer` loads one page, whose number is the variable `page`."""

    page: ir.Var
    pages: int

    @property
    def bytes(self) -> int:
        return self.transfer.bytes * self.pages

    def start(self, barrier: ir.Ref, rank: ir.Expr | None, context: Context) -> ir.Body:
        """Reads every page's origin from the page table first, so those loads overlap, then issues the TMA loads."""
        place = self.transfer.tensor
        held = {a: local("starts", ir.dtype_of(i), self.pages) for a, i in enumerate(place.origin) if ir.loads_in(i)}
        origin = tuple(ir.load(held[a], [self.page]) if a in held else i for a, i in enumerate(place.origin))
        look_up = [store(array, [self.page], place.origin[axis]) for axis, array in held.items()]
        issue = replace(self.transfer, tensor=replace(place, origin=origin)).load(barrier, self.eviction, context)

        def each_page(code: Any) -> ir.Body:
            return repeat("page", self.pages, lambda number: ir.substitute_in(code, {self.page: number}))

        return *(each_page(look_up) if held else ()), *each_page(issue)


def _as_sum(index: ir.Expr, names: dict[Any, ir.Var]) -> ir.Expr:
    """Rewrites `index` as a sum that is equal modulo 2^32. Each opaque term, such as a load, becomes a variable."""
    op, children, is_wide = ir.op_of(index), ir.operands(index), ir.dtype_of(index).bits > 32
    if ir.is_index_arithmetic(index):
        return index
    if op in ("add", "sub") and ir.dtype_of(index) in ("int32", "uint32", "int64"):
        return ir.make(op, *(_as_sum(child, names) for child in children))
    if op == "cast" and {ir.dtype_of(index), ir.dtype_of(children[0])} <= {"int32", "uint32"}:
        return _as_sum(children[0], names)
    return names.setdefault(ir.key_of(index), ir.var("term", "int64" if is_wide else "int32"))


def _page(copy: ir.Copy, page: ir.Var, height: int, facts: ir.Facts) -> ir.Region | None:
    """The tensor region that fills the tile's `height` rows from `page * height` on, or None if they are not one box.

    The origin is clamped to `_FAR`: rows whose index would overflow are out of bounds, and so is a box at `_FAR`.
    """
    row, axes, names = ir.var("row"), [], dict[Any, ir.Var]()
    facts.bind_range(row, height)
    origin = [facts.simplify(index) for index in copy.source_at([page * height, 0])]
    for axis, index in enumerate(copy.source_at([page * height + row, 0])):
        if ir.dtype_of(index) not in ("int32", "int64"):
            return None
        step = facts.simplify(_as_sum(facts.simplify(index), names) - _as_sum(origin[axis], names))
        if ir.same(step, ir.cast(row, ir.dtype_of(step))):
            axes.append(axis)
            origin[axis] = facts.simplify(ir.make("min", origin[axis], _FAR))
        elif ir.value_of(step) != 0:
            return None
    last = len(origin) - 1
    is_box = len(axes) == 1 and axes[0] < last
    return ir.Region(copy.src.buffer, tuple(origin), (axes[0], last), (height, copy.src.shape[1])) if is_box else None


def offer_pages(copy: ir.Copy, context: Context) -> PagedLoad | Decline:
    rows, page = copy.dst.shape[0], ir.var("page")
    for pages in (count for count in range(1, _MOST_PAGES + 1) if rows % (count * _LEAST_ROWS) == 0):
        context.known.bind_range(page, max(pages, 2))
        if box := _page(copy, page, rows // pages, context.known):
            part = replace(copy.dst, origin=copy.dst.at([page * box.shape[0], 0]), shape=box.shape)
            transfer = plan_transfer(replace(copy, src=box, dst=part, var=None), context)
            if isinstance(transfer, Decline):
                return transfer
            return PagedLoad(transfer, copy.hints.get("eviction_policy"), page, pages)
    return Decline(f"it gathers rows only in runs of {_LEAST_ROWS} or more, and at most {_MOST_PAGES} of those")
