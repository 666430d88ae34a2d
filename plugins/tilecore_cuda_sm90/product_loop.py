"""Finds the loop of a plain product, in which the user's threads only wait for the tensor cores."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tilecore import ir
from tilecore.plugin import Decline, Stream, when

from .ring import Ring
from .wgmma import Tiling


@dataclass(frozen=True)
class ProductLoop:
    """A pipelined loop of nothing but the producer's loads and WGMMA products, and the rest of the kernel's body."""

    before: ir.Body
    loop: ir.For
    after: ir.Body

    @classmethod
    def find(cls, kernel: ir.Kernel, streams: Collection[Stream]) -> ProductLoop | None:
        loads = {stream.copy for stream in streams}

        def belongs(stmt: ir.Stmt) -> bool:
            if isinstance(stmt, ir.Gemm):
                return isinstance(stmt.offer.lower, Tiling)
            return stmt in loads or isinstance(stmt, ir.Let | ir.Assume)

        for stmt in kernel.body:
            if isinstance(stmt, ir.For) and stmt.stages and all(map(belongs, stmt.body)):
                if (found := cls.around(stmt, kernel.body)).products and loads.intersection(stmt.body):
                    return found
        return None

    @classmethod
    def around(cls, loop: ir.For, body: ir.Body) -> ProductLoop:
        """Cut a role's body at what it made of the loop."""
        at, own = next((at, s) for at, s in enumerate(body) if isinstance(s, ir.For) and s.var is loop.var)
        return cls(body[:at], own, body[at + 1 :])

    @property
    def products(self) -> list[ir.Gemm]:
        return [stmt for stmt in self.loop.body if isinstance(stmt, ir.Gemm)]

    def why_not_repeatable(self, rings: Sequence[Ring]) -> Decline | None:
        """Whether a second block may also run a tile up to the loop's end, and leave out the rest."""
        has_effects = any(isinstance(stmt, ir.Call | ir.Atomic) for stmt in ir.walk(self.before))
        if has_effects or any(root.scope == "global" for root in ir.roots_written(self.before)):
            return Decline("what precedes the loop cannot be done twice")
        until, since = (*self.before, self.loop), (self.loop, *self.after)
        if any(ring.first_reader in until and ring.last_reader in since for ring in rings):
            return Decline("a tile that is loaded once is in use throughout the loop")
        return None

    def ending_if(self, condition: ir.Expr) -> ir.Body:
        """The whole body, with what follows the loop under a condition."""
        return *self.before, self.loop, *(when([condition], self.after) if self.after else ())
