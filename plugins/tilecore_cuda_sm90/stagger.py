"""Where no next tile can hide a tile's stores, one warpgroup ends its products first and stores under the other's.

With a ring of four versions, and time running to the right:

    warpgroup 0    ... 3   4   5 6 7 stores
    warpgroup 1    ...   3   4       5 6 7 stores
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilecore import ir
from tilecore.plugin import Context, call, when

from .product_loop import ProductLoop
from .ring import Ring
from .wgmma import WARPGROUP

_BARRIER = 15


@dataclass(frozen=True, eq=False)
class StaggeredFinish:
    loop: ir.For
    lead: int  # in passes

    @classmethod
    def plan(cls, product: ProductLoop, rings: Sequence[Ring], context: Context) -> StaggeredFinish | None:
        """The waiting warpgroup still holds one version, so the other can lead by the rest of the ring.

        The loop must need no barrier, and so read nothing that other threads of the program write. And it must be
        longer than the lead, so that the leader cannot arrive for a second tile before the other has for the first.
        """
        gemm, *others = product.products
        ordered = {gemm.c.buffer.root, *(stream.copy.dst.buffer.root for ring in rings for stream in ring.streams)}
        lead = min((ring.versions - 1 for ring in rings if ring.first_reader is gemm), default=0)
        if (
            others
            or (ir.roots_read([product.loop]) & ir.roots_written([*product.before, *product.after])) - ordered
            or not context.threads == context.layouts[gemm.c.buffer].threads == 2 * WARPGROUP
            or not 0 < lead < (ir.value_of(product.loop.extent) or 0)
            or not context.options.allows("staggered_finish")
        ):
            return None
        text = f"one warpgroup finishes {lead} passes early, and stores under the other's products"
        context.note("schedule", text, product.loop.location)
        return cls(product.loop, lead)

    def within(self, body: ir.Body) -> ir.Body:
        """The consumers' work on one tile."""
        parts, warp = ProductLoop.around(self.loop, body), ir.var("warp")
        loop = parts.loop

        def meet(label: str, kind: str, group: ir.Expr, passes_left: int) -> ir.Block:
            is_time = ir.make("eq", loop.var, loop.extent - passes_left)
            return ir.Block(label, when([group, is_time], [call(f"named_barrier_{kind}", _BARRIER, 2 * WARPGROUP)]))

        yields = meet("let the first warpgroup finish", "sync", warp >= 4, self.lead)
        resumes = meet("let the second warpgroup go on", "arrive", warp < 4, 1)
        staggered = replace(loop, body=(yields, *loop.body, resumes))
        return *parts.before, call("warp_index", result=warp), staggered, *parts.after
