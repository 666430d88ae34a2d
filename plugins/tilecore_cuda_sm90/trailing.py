"""A tile's result waits in spare registers, converted, and is stored under the products of the block's next tile."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilecore import ir
from tilecore.plugin import Context, local, repeat, store, when

from .product_loop import ProductLoop
from .registers import OTHER_REGISTERS
from .warp_store import WarpStore

_MOST_PASSES_APART = 4  # a burst of stores would hold up the loads


class TrailingStore:
    """The last `count` pieces of a warp store."""

    def __init__(self, whole: WarpStore, count: int, loop: ir.For, context: Context) -> None:
        self.whole, self._count, self._loop, self._context = whole, count, loop, context
        self._name = name = whole.copy.src.buffer.name
        self._waiting = local(f"{name}_waiting", whole.staging.dtype, count * whole.per_thread)
        self._origin = local(f"{name}_origin", "int32", len(whole.copy.dst.origin))
        self._left = local(f"{name}_pieces_left", "int32")

    @classmethod
    def plan(cls, product: ProductLoop, whole: WarpStore, context: Context) -> TrailingStore | None:
        """For a store that follows the loop: as many pieces as the registers hold beside the loop's own."""
        used = {buffer.root for buffer in ir.buffers_in([*product.before, product.loop])}
        arrays = [context.registers(each) if each.scope == "fragment" else each for each in used]
        taken = sum(-(-each.size * each.dtype.bits // 32) for each in arrays if each.scope == "local")
        each_piece = whole.per_thread * max(whole.staging.dtype.bits, 16) // 32  # a register takes one pair at most
        count = min((context.thread_registers - OTHER_REGISTERS - taken) // each_piece, whole.pieces)
        if count < 1 or not context.options.allows("trailing_stores"):
            return None
        text = f"{count} of each warp's {whole.pieces} pieces trail under the next tile's products"
        context.note("copy", text, whole.copy.location)
        return cls(whole, count, product.loop, context)

    def start(self) -> ir.Stmt:
        return store(self._left, [], 0)

    def lower(self) -> ir.Body:
        """What stands in the copy's place."""
        whole, context, at_once = self.whole, self._context, self.whole.pieces - self._count

        def keep(_: ir.Var) -> ir.Body:
            return (
                *repeat(
                    "piece",
                    self._count,
                    lambda n: whole.pack(at_once + n, self._waiting, n * whole.per_thread, context),
                ),
                *(store(self._origin, [axis], index) for axis, index in enumerate(whole.copy.dst.origin)),
                store(self._left, [], self._count),
            )

        return *whole.lower(at_once, context), whole.block(f"keep {self._name} for later", keep, context)

    def _send_next(self, warp: ir.Var) -> ir.Body:
        whole, left, number = self.whole, ir.load(self._left, []), ir.var("piece")
        origin = tuple(ir.load(self._origin, [axis]) for axis in range(self._origin.size))
        at_once = whole.pieces - self._count

        def stage_if_next(n: Any) -> ir.Body:  # registers have no run-time index
            staging = whole.stage(at_once + n, self._waiting, n * whole.per_thread, warp, self._context)
            return when([ir.make("eq", number, at_once + n)], staging)

        return (
            ir.Let(number, whole.pieces - left),
            ir.Assume(ir.make("and", number >= 0, number < whole.pieces)),
            *whole.send(number, repeat("n", self._count, stage_if_next), replace(whole.copy.dst, origin=origin), warp),
            store(self._left, [], left - 1),
        )

    def finish(self) -> ir.Block:
        def every_piece(warp: ir.Var) -> ir.Body:
            left = ir.var("left")
            return ir.Let(left, ir.load(self._left, [])), ir.For(ir.var("n"), left, self._send_next(warp), "rolled")

        return self.whole.block(f"store the rest of the last {self._name}", every_piece, self._context)

    def within(self, body: ir.Body, may_be_cut: bool) -> ir.Body:
        """The consumers' work on one tile, with the stores that the tile before left over."""
        parts = ProductLoop.around(self._loop, body)
        loop, passes = parts.loop, ir.value_of(parts.loop.extent) or 0
        apart = min(max(passes // self._count // 2, 1), _MOST_PASSES_APART)
        rest = [self.finish()] if may_be_cut or passes < self._count else []
        is_due = [ir.load(self._left, []) > 0, ir.make("eq", loop.var % apart, apart - 1)]
        piece = self.whole.block("", self._send_next, self._context)
        send = replace(piece, label=f"store a piece of the last {self._name}", body=when(is_due, piece.body))
        return *parts.before, replace(loop, body=(*loop.body, send)), *rest, *parts.after
