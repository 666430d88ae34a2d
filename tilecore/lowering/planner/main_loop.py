"""Finds the main loop of a plain GEMM, in which the program's threads only issue products and wait for them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ... import ir
from ...strategy import Decline
from ..analysis.streams import Stream
from ..build import when


def _loads_metadata(stmt: ir.Stmt, loop: ir.For) -> bool:
    """Whether `stmt` only fills the registers that hold the metadata of one of the loop's sparse products."""
    held = (g.metadata.buffer for g in loop.body if isinstance(g, ir.Gemm) and g.metadata and g.offer.metadata)
    return isinstance(stmt, ir.Parallel) and any(ir.roots_written([stmt]) == {fragment} for fragment in held)


def is_product_loop(stmt: ir.Stmt) -> bool:
    """Whether `stmt` could be a dense `MainLoop`. This test need not know which loads the producer takes."""
    if not isinstance(stmt, ir.For) or not stmt.stages:
        return False
    products = [each for each in stmt.body if isinstance(each, ir.Gemm)]
    is_bare = all(isinstance(each, ir.Gemm | ir.Copy | ir.Let | ir.Assume) for each in stmt.body)
    return is_bare and any(gemm.offer and gemm.offer.background for gemm in products)


@dataclass(frozen=True)
class MainLoop:
    """A pipelined loop of only the producer's loads and asynchronous products, with the code before and after it."""

    before: ir.Body
    loop: ir.For
    after: ir.Body

    @classmethod
    def find(cls, kernel: ir.Kernel, streams: Collection[Stream]) -> MainLoop | None:
        loads = {stream.copy for stream in streams}

        def belongs(stmt: ir.Stmt, loop: ir.For) -> bool:
            if isinstance(stmt, ir.Gemm):
                return bool(stmt.offer.background and stmt.offer.background.group)
            return stmt in loads or isinstance(stmt, ir.Let | ir.Assume) or _loads_metadata(stmt, loop)

        for stmt in kernel.body:
            if isinstance(stmt, ir.For) and stmt.stages and all(belongs(each, stmt) for each in stmt.body):
                if (found := cls.around(stmt, kernel.body)).products and loads.intersection(stmt.body):
                    return found
        return None

    @classmethod
    def around(cls, loop: ir.For, body: ir.Body) -> MainLoop:
        """Splits a role's body at its rewritten copy of `loop`, which is known by the loop variable."""
        at, own = next((at, s) for at, s in enumerate(body) if isinstance(s, ir.For) and s.var is loop.var)
        return cls(body[:at], own, body[at + 1 :])

    @property
    def products(self) -> list[ir.Gemm]:
        return [stmt for stmt in self.loop.body if isinstance(stmt, ir.Gemm)]

    @property
    def cycles(self) -> int:
        """How long the loop keeps the tensor cores busy, or 0 if its length is dynamic."""
        return (ir.value_of(self.loop.extent) or 0) * sum(gemm.offer.background.busy_cycles for gemm in self.products)

    def why_not_repeatable(self) -> Decline | None:
        """Why a second CTA may not also run the code before the loop, or None if that code has no side effects."""
        has_effects = ir.contains(self.before, ir.Call, ir.Atomic)
        if has_effects or any(root.scope == "global" for root in ir.roots_written(self.before)):
            return Decline("what precedes the loop cannot be done twice")
        return None

    def ending_if(self, condition: ir.Expr) -> ir.Body:
        """The whole body, with what follows the loop under a condition."""
        return *self.before, self.loop, *(when([condition], self.after) if self.after else ())
