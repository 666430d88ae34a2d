"""Lowers a view of a local array that has another element width, by shifts and masks. The first element is the lowest.

With `word = T.view(four_bytes, dtype="int32")`, `word[0]` reads `four_bytes[0] | four_bytes[1] << 8 | ...`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from ... import ir
from ...errors import ProgramError
from ...layout.shared import flatten, unflatten
from ..build import store
from ..context import Context


def _is_repacked(view: ir.Buffer) -> bool:
    return view.scope == "local" and view.dtype.bits != view.root.dtype.bits


def _as_word(value: ir.Expr, word: str) -> ir.Expr:
    dtype = ir.dtype_of(value)
    return ir.cast(value if dtype == "bool" else ir.call("reinterpret", f"uint{dtype.bits}", value), word)


def _from_word(word: ir.Expr, dtype: ir.DType) -> ir.Expr:
    bits = ir.cast(word, f"uint{dtype.bits}")
    return ir.cast(bits, dtype) if dtype == "bool" else ir.call("reinterpret", dtype, bits)


class _Element:
    """An element of the view: the root's elements that hold it, and its first bit in each or theirs in it."""

    def __init__(self, view: ir.Buffer, indices: Sequence[ir.Expr]) -> None:
        self._dtype, self._root, number = view.dtype, view.root, ir.as_expr(flatten(indices, view.shape))
        own, held = view.dtype.bits, view.root.dtype.bits
        self._word, self._is_wider = f"uint{max(own, held, 32)}", own > held
        if self._is_wider:
            parts = [(number * (own // held) + n, n * held) for n in range(own // held)]
        else:
            parts = [(number // (held // own), number % (held // own) * own)]
        self._parts = [(unflatten(at, self._root.shape), ir.cast(ir.as_expr(bit), self._word)) for at, bit in parts]

    def _held(self, place: Sequence[ir.Expr]) -> ir.Expr:
        return _as_word(ir.load(self._root, place), self._word)

    def load(self) -> ir.Expr:
        moved = (ir.make("shl" if self._is_wider else "shr", self._held(place), bit) for place, bit in self._parts)
        return _from_word(reduce(partial(ir.make, "bitor"), moved), self._dtype)

    def store(self, value: ir.Expr) -> ir.Body:
        bits, mask = ir.var("bits", self._word), ir.const((1 << self._dtype.bits) - 1, self._word)

        def word(place: Sequence[ir.Expr], bit: ir.Expr) -> ir.Expr:
            if self._is_wider:
                return ir.make("shr", bits, bit)
            others = ir.make("bitxor", ir.make("shl", mask, bit), ir.const(-1, self._word))
            return ir.make("bitor", ir.make("bitand", self._held(place), others), ir.make("shl", bits, bit))

        stores = (
            store(self._root, place, _from_word(word(place, bit), self._root.dtype)) for place, bit in self._parts
        )
        return ir.Let(bits, _as_word(value, self._word)), *stores


def resolve_local_views(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if not any(map(_is_repacked, ir.buffers_in(kernel.body))):
        return kernel

    def on_load(view: ir.Buffer, indices: tuple[ir.Expr, ...]) -> ir.Expr | None:
        return _Element(view, indices).load() if _is_repacked(view) else None

    def change(stmt: ir.Stmt) -> ir.Body | None:
        if isinstance(stmt, ir.Store) and _is_repacked(stmt.buffer):
            # An index may read the array itself, so it is named before the first store.
            indices = [ir.var("index", ir.dtype_of(each)) if ir.loads_in(each) else each for each in stmt.indices]
            lets = [ir.Let(new, old) for new, old in zip(indices, stmt.indices, strict=True) if new is not old]
            stores = _Element(stmt.buffer, indices).store(stmt.value)
            return tuple(replace(each, location=stmt.location) for each in (*lets, *stores))
        for view in filter(_is_repacked, (access.buffer for access in ir.own_accesses(stmt))):
            problem = f"{view.name} is a view of registers with another element width, so it has no address"
            raise ProgramError(f"{problem}; pass {view.root.name} itself", stmt.location)
        return None

    body = ir.map_exprs(kernel.body, lambda expr: ir.map_loads(expr, on_load))
    return replace(kernel, body=ir.rewrite(body, change))
