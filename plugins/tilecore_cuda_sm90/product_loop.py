"""Finds the loop of a plain product, in which the user's threads only wait for the tensor cores."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from tilecore import ir
from tilecore.plugin import Stream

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
