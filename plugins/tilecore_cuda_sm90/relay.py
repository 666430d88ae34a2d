"""No idle last wave: workers share the passes of the last tiles evenly, and one finishes what another began.

Three workers and four tiles of six passes, with time running to the right:

    worker 0    b0 b1 a0 a1 a2 a3 a4 a5
    worker 1    c0 c1 c2 c3 b2 b3 b4 b5
    worker 2    d0 d1 d2 d3 d4 d5 c4 c5

Each begins its successor's tile first, and hands the sums on through global memory. So a tile's passes run in their
usual order, and every bit of the result is the same. A worker waits only for the one launched before it, and for work
that itself waits for nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilecore import ir
from tilecore.plugin import Context, Decline, call, local, name_coordinates, ref, store, when

from .matrix import tensor_cycles
from .persistent import TileWalk
from .product_loop import ProductLoop
from .ring import Ring

# On an H100 a relay costs about 10 us, and wins back only 70% of the idle time, since idle processors save power.
_LEAST_IDLE_CYCLES = 26_000


@dataclass(frozen=True, eq=False)
class Relay:
    walk: TileWalk
    loop: ir.For
    sums: ir.Buffer  # each thread's part of the accumulator
    handed: ir.Buffer  # a workspace for them, by receiver, vector and thread
    arrived: ir.Buffer  # a flag for each receiver and warp
    context: Context

    @classmethod
    def plan(cls, walk: TileWalk, product: ProductLoop, rings: Sequence[Ring], context: Context) -> Relay | None:
        units, passes = ir.value_of(walk.units), ir.value_of(product.loop.extent)
        if not (units and passes and context.options.allows("relay")) or walk.uneven_axis is not None:
            return None
        workers = walk.likely_workers
        idle = -units % workers / workers * passes * sum(map(tensor_cycles, product.products))
        if units < workers or idle < _LEAST_IDLE_CYCLES or workers * workers * passes >= 1 << 31:
            return None
        gemm, *others = product.products
        # With a second accumulator to load, the assembler runs the products one at a time.
        if why := Decline("the loop has several products") if others else product.why_not_repeatable(rings):
            context.note("schedule", f"relay declined: {why.reason}", product.loop.location)
            return None

        blocks, sums = workers * walk.cluster, context.registers(gemm.c.buffer)
        lanes = 16 // sums.dtype.bytes
        shape = blocks, sums.size // lanes, context.layouts[gemm.c.buffer].threads, lanes
        handed = ir.Buffer(f"{sums.name}_handed", shape, sums.dtype, "global")
        arrived = ir.Buffer("arrived", (blocks, context.threads // 32), ir.dtype("int32"), "global")
        context.workspaces += handed, arrived
        text = f"blocks relay the last tiles to each other, through {handed.size * sums.dtype.bytes:,} bytes"
        context.note("schedule", text, product.loop.location)
        return cls(replace(walk, most_blocks=blocks), product.loop, sums, handed, arrived, context)

    def launched(self, kernel: ir.Kernel) -> ir.Kernel:
        return replace(self.walk.launched(kernel, self.walk.most_workers()), zeroed=(self.arrived,))

    def around(self, body: ir.Body, holds_sums: bool) -> ir.Body:
        """A role's work on one tile, repeated for each tile or part of one that falls to this block."""
        walk, parts, passes = self.walk, ProductLoop.around(self.loop, body), self.loop.extent
        (counting, workers), worker, turn = walk.count_workers(), walk.worker, ir.var("turn")
        bindings: list[ir.Stmt] = []

        def let(name: str, value: Any) -> ir.Var:
            variable = ir.var(name, ir.dtype_of(value))
            bindings.append(ir.Let(variable, value))
            return variable

        def select(condition: Any, chosen: Any, otherwise: Any) -> ir.Expr:
            return ir.make("select", condition, chosen, otherwise)

        # The units beyond the full waves come to so many passes, of which the workers before this one make `behind`.
        waves, spare = let("full_waves", walk.units // workers), walk.units % workers * passes
        behind, through = let("behind", worker * spare // workers), let("through", (worker + 1) * spare // workers)
        gives = let("gives", through % passes > 0)
        turns = let("turns", waves + ir.cast(gives, "int32") + through // passes - behind // passes)
        once, bindings = bindings, []

        is_last = let("is_last", ir.make("eq", turn, turns - 1))
        begins = let("only_begins", ir.make("and", gives, ir.make("eq", turn, waves - 1)))
        whole = select(turn < waves - 1, turn * workers + worker, waves * workers + behind // passes)
        own = (waves - 1) * workers + worker
        unit = select(is_last, own, select(begins, own + 1, whole))
        first = let("first_pass", select(is_last, behind % passes, 0))
        # Unless the assembler sees that there is a pass, it runs the products one at a time.
        count, index = ir.make("max", select(begins, through % passes, passes) - first, 1), ir.var("n")
        numbered = name_coordinates([self.loop.var], [first + index], [passes])
        loop = replace(parts.loop, var=index, extent=count, body=(*numbered, *parts.loop.body))
        tile: ir.Body
        if holds_sums:
            tile = *parts.before, *when([first > 0], [self._take()]), loop, ir.If(begins, (self._give(),), parts.after)
        else:
            tile = replace(parts, loop=loop).ending_if(ir.make("not", begins))
        return *counting, *once, ir.For(turn, turns, (*bindings, *walk.bind(unit, turn), *tile), "rolled")

    def _moves(self, receiver: ir.Expr, inwards: bool) -> ir.Body:
        blocks, _, threads, _ = self.handed.static_shape
        held = ref(self.sums, [0], "w" if inwards else "r")
        stored = ref(self.handed, [receiver, 0, self.context.thread, 0], "r" if inwards else "w")
        constants = self.sums.dtype, self.sums.size, threads * 16
        move = call("load_sums" if inwards else "store_sums", held, stored, constants=constants)
        return ir.Assume(receiver < blocks), *when(self.context.among_first(threads), [move])

    def _give(self) -> ir.Block:
        receiver, thread = self.walk.block + self.walk.cluster, self.context.thread
        signal = ir.Atomic("store", self.arrived, (receiver, thread // 32), ir.const(1), order="release")
        body = *self._moves(receiver, False), call("sync_warp"), *when([ir.make("eq", thread % 32, 0)], [signal])
        return self._block("hand the sums on to the next block", body)

    def _take(self) -> ir.Block:
        receiver, seen, flag = self.walk.block, local("seen", "int32"), ir.var("flag")
        poll = ir.Atomic("load", self.arrived, (receiver, self.context.thread // 32), None, flag, "acquire")
        waiting = store(seen, [], 0), ir.While(ir.make("eq", ir.load(seen, []), 0), (poll, store(seen, [], flag)))
        body = *waiting, call("sync_warp"), *self._moves(receiver, True)
        return self._block("take over the sums that the block before began", body)

    def _block(self, label: str, body: ir.Body) -> ir.Block:
        return ir.Block(label, body, orders=(self.handed, self.arrived), location=self.loop.location)
