"""Issues a persistent CTA's first product for its next tile before the epilogue of this one. In attention:

    without    ... P V, epilogue | Q K, softmax ...       the warpgroup waits for each product in turn
    with       ... P V, Q K, epilogue | softmax ...       Q K runs under the epilogue

The consumers acquire their stages in the same order as before, but now hold the last product's stages meanwhile. That
cannot deadlock if the first product's rings are other ones, and have a second stage: the producer fills those next, and
needs only releases that came earlier.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ... import ir
from ...strategy import Decline
from ..build import when
from ..context import Context
from ..ordering.waits import interfere
from .steps import is_product, is_signal, start_of_acquires, synchronises


@dataclass(frozen=True)
class _Parts:
    """The body of the loop over tiles, in order. The acquires among `setup` have moved to `head`."""

    setup: ir.Body
    # The first product, with its acquires. Its releases stay behind: one lane's arrival at the end of the loop would
    # make ptxas take the loop for divergent, and give up its uniform registers.
    head: ir.Body
    middle: ir.Body
    tail: ir.Body  # the last product, with its acquires
    epilogue: ir.Body

    @classmethod
    def of(cls, body: ir.Body) -> _Parts:
        first, *_, last = (n for n, stmt in enumerate(body) if is_product(stmt))
        start = start_of_acquires(body, last)
        setup, acquires = (tuple(s for s in body[:first] if is_signal(s) == wanted) for wanted in (False, True))
        return cls(setup, (*acquires, body[first]), body[first + 1 : start], body[start : last + 1], body[last + 1 :])

    @property
    def held(self) -> set[ir.Buffer]:
        """The rings that the epilogue releases."""
        return {tile for block in ir.find(self.epilogue, ir.Block) for tile in block.releases}

    def why_not(self, loop: ir.For) -> Decline | None:
        passed = *self.epilogue, *self.setup
        if any(map(synchronises, loop.body)) or any(is_product(stmt) for stmt in ir.walk(passed)):
            return Decline("a barrier, a jump or a product stands between the tiles")
        if any(block.acquires for block in ir.find(passed, ir.Block)):
            return Decline("the epilogue waits for the producer")
        rings = [tile for block in ir.find(self.head, ir.Block) for tile in block.acquires]
        if any(tile.static_shape[0] < 2 or tile in self.held for tile in rings):
            return Decline("the first product's operands have no free stage by then")
        is_specific = ir.vars_used(self.head) & (ir.vars_defined([loop]) - ir.vars_defined(self.head))
        if is_specific or interfere(ir.accesses(self.head), ir.accesses((*self.tail, *passed))):
            return Decline("the first product depends on the code before it")
        return None


def with_next_tile_started(loop: ir.For, has_next: ir.Var, context: Context) -> ir.Body | Decline:
    """The loop over tiles, ending in a branch on `has_next`. Its body has a first and a last product in no branch."""
    parts = _Parts.of(loop.body)
    if why := parts.why_not(loop):
        return why
    if context.falls_back("tiles_in_order"):
        return Decline("the assembler could not follow it")
    head = [
        replace(s, needs=tuple(t for t in s.needs if t not in parts.held))
        for s in parts.head
        if isinstance(s, ir.Block)
    ]
    ending = ir.If(has_next, (*parts.tail, *head, *parts.epilogue), (*parts.tail, *parts.epilogue))
    last = ir.var("last_turn", ir.dtype_of(loop.extent))  # named, since the extent holds a division
    body = *parts.setup, *parts.middle, ir.Let(has_next, loop.var < last), ending
    return ir.Let(last, loop.extent - 1), *when([last >= 0], parts.head), replace(loop, body=body)
