"""Lowers `T.gemm` to warp-level MMA instructions on registers, such as `mma.sync`, from a plugin's table of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import ir
from ..errors import InternalError
from ..plugin import (
    Context,
    Decline,
    Digit,
    Layout,
    Operand,
    ProductOffer,
    call,
    local,
    over_digits,
    place_value,
    ref,
    repeat,
    store,
    when,
)

__all__ = ["Fetch", "Instruction", "Loader", "WarpProduct", "viewed"]

_MOST_ACCUMULATORS = 256  # in one thread
_SCHEDULERS = 4  # of an SM; fewer warps than this leave tensor cores idle

# Types that widen to another with no loss, and so can use its instruction.
_WIDENS_TO = {
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"), "float16"),
    **dict.fromkeys(("int4", "uint4"), "int8"),
}


@dataclass(frozen=True)
class Instruction:
    """One MMA instruction: `name(acc, a, b)` on Refs to local arrays.

    The *lane maps* `a`, `b` and `c` say which lane and slot hold each element of (M, K), (N, K) and (M, N).
    """

    name: str
    constants: tuple[Any, ...]
    dtypes: tuple[str, str, str]  # of A, B and the accumulator
    a: Layout
    b: Layout
    c: Layout
    cycles: float  # how long it occupies one tensor core
    others: tuple[Layout, ...] = ()  # lane maps of its further operands: the scales of A and of B, or the metadata
    is_tf32: bool = True  # whether it rounds float32 operands, for `explain()`

    @property
    def depth(self) -> int:
        return self.b.shape[1]


@dataclass(frozen=True, eq=False)
class Fetch:
    """A warp's load of one K step of an operand into the local array `held`. `layout` is over (M or N, K)."""

    region: ir.Region
    k_major: bool  # K is the region's last axis
    layout: Layout
    held: ir.Buffer
    first_k: Any

    def indices(self, thread: Any, slot_digits: Sequence[Any]) -> tuple[ir.Expr, ...]:
        across, depth = self.layout.coordinates(thread, slot_digits)
        depth = depth + self.first_k
        return self.region.at((across, depth) if self.k_major else (depth, across))


Loader = Callable[[Fetch, Context], "ir.Body | None"]


def _load_elements(fetch: Fetch, context: Context) -> ir.Body:
    def element(values: list[Any]) -> list[ir.Stmt]:
        value = ir.load(fetch.region.buffer, fetch.indices(context.thread, values))
        return [store(fetch.held, [place_value(fetch.layout.slot, values)], value)]

    first = fetch.layout.slot[0].size if fetch.layout.slot else 1
    return over_digits(fetch.layout.slot, element, vector_axis=int(fetch.k_major), vector=first)


def viewed(region: ir.Region, dtype: str, facts: ir.Facts) -> ir.Region | None:
    """A shared region reinterpreted as `dtype` along its last axis. None if its rows are not whole new elements."""
    tile, new = region.buffer, ir.dtype(dtype)
    sizes = [each * tile.dtype.bits for each in (tile.shape[-1], region.origin[-1], region.shape[-1])]
    is_rows = tile.scope == "shared" and region.axes[-1] == len(tile.shape) - 1
    if not (is_rows and all(facts.is_multiple(each, new.bits) for each in sizes)):
        return None
    length, start, extent = (each // new.bits for each in sizes)
    view = replace(tile, shape=(*tile.shape[:-1], length), dtype=new, base=tile.root)
    return ir.Region(view, (*region.origin[:-1], start), region.axes, (*region.shape[:-1], extent))


@dataclass(frozen=True)
class _Tiling:
    """An m x n accumulator split among `down` x `across` warps. Each warp repeats the instruction over its part."""

    instruction: Instruction
    m: int
    n: int
    down: int
    across: int
    loader: Loader | None

    @property
    def repeats(self) -> tuple[int, int]:
        rows, columns = self.instruction.c.shape
        return self.m // self.down // rows, self.n // self.across // columns

    @property
    def accumulator(self) -> Layout:
        one, (tall, wide) = self.instruction.c, self.repeats
        warps = [Digit(self.down, 0, self.m // self.down), Digit(self.across, 1, self.n // self.across)]
        slot = [*one.slot, Digit(wide, 1, one.shape[1]), Digit(tall, 0, one.shape[0])]
        return Layout((self.m, self.n), [*one.thread, *warps], slot)

    def operand(self, side: int, one: Layout, steps: int) -> Layout:
        """The layout over (M or N, K) of A (side 0), B (side 1), or their scales or metadata, for `steps` K steps.

        `one` is the lane map for one instruction. The warps along the other side hold replicas.
        """
        extent = (self.m, self.n)[side]
        warps = [
            Digit(count, 0, extent // count) if axis == side else Digit(count)
            for axis, count in enumerate((self.down, self.across))
        ]
        slot = [*one.slot, Digit(steps, 1, one.shape[1]), Digit(self.repeats[side], 0, one.shape[0])]
        return Layout((extent, steps * one.shape[1]), [*one.thread, *warps], slot)

    def __call__(self, gemm: ir.Gemm, context: Context) -> ir.Body:
        one, acc = self.instruction, context.registers(gemm.c.buffer)
        steps, (tall, wide) = gemm.mnk[2] // one.depth, self.repeats
        sources = [(0, gemm.a, not gemm.transpose_a, one.dtypes[0]), (1, gemm.b, gemm.transpose_b, one.dtypes[1])]
        sources += [(side, region, True, region.buffer.dtype) for side, region in enumerate(gemm.scales)]
        sources += [(0, gemm.metadata, True, "uint16")] if gemm.metadata else []

        def one_step(step: Any) -> ir.Body:
            loads: list[ir.Stmt] = []
            places = []  # per source: (side, local array, slot of its first MMA tile, slots from tile to tile)
            for (side, region, k_major, dtype), lanes in zip(sources, (one.a, one.b, *one.others), strict=True):
                if region.buffer.scope == "fragment":
                    places.append((side, context.registers(region.buffer), step * lanes.slots, steps * lanes.slots))
                    continue
                layout = self.operand(side, lanes, 1)
                held = local(f"{region.buffer.name}_part", dtype, layout.slots)
                fetch = Fetch(region, k_major, layout, held, step * lanes.shape[1])
                loader = self.loader if len(places) < 2 else None
                loads += [ir.Declare(held), *((loader and loader(fetch, context)) or _load_elements(fetch, context))]
                places.append((side, held, 0, lanes.slots))

            def multiply(*tiles: Any) -> list[ir.Stmt]:
                operands = (ref(held, [at + tiles[side] * pitch], "r") for side, held, at, pitch in places)
                first = (tiles[0] * wide + tiles[1]) * one.c.slots
                return [call(one.name, ref(acc, [first], "rw"), *operands, constants=one.constants)]

            return (*loads, *repeat("m", tall, lambda row: repeat("n", wide, lambda column: multiply(row, column))))

        zero = repeat("slot", acc.size, lambda slot: [store(acc, [slot], 0)])
        clear = () if ir.value_of(gemm.clear) == 0 else when([gemm.clear], zero)
        used = self.down * self.across * context.target.warp_size
        products = when(context.among_first(used), repeat("k", steps, one_step))
        return (ir.Block(gemm.label, (*clear, *products), location=gemm.location),)


def _detour(offer: ProductOffer, gemm: ir.Gemm, context: Context) -> float:
    """The extra cycles for fragment operands that this offer cannot keep in registers, and so must store to memory."""
    cycles, accumulator = 0.0, offer.c.layout.slots if offer.c.layout else 0
    for region, need in (gemm.a, offer.a), (gemm.b, offer.b):
        words = need.layout.slots * region.buffer.dtype.bits // 32 if need.layout else math.inf
        if region.buffer.scope == "fragment" and words + accumulator > context.spare_registers:
            cycles += 60 + math.prod(region.shape) / 8
    return cycles


@dataclass(frozen=True)
class WarpProduct:
    """A product strategy. `instructions` gives the rows of the table that suit a product and its operands' dtypes."""

    name: str
    instructions: Callable[[ir.Gemm, str, str, Context], Sequence[Instruction] | Decline]
    loader: Loader | None = None  # a faster way to fetch from shared memory, where there is one
    applies_sparsity: bool = False  # whether `instructions` looks at a product's metadata

    def offer(self, gemm: ir.Gemm, context: Context) -> ProductOffer | Decline:
        a, b, c = (region.buffer.dtype for region in (gemm.a, gemm.b, gemm.c))
        rows = self.instructions(gemm, a, b, context) or self.instructions(
            gemm, _WIDENS_TO.get(a, a), _WIDENS_TO.get(b, b), context
        )
        if isinstance(rows, Decline):
            return rows
        if not (rows := [row for row in rows if ir.dtype(row.dtypes[2]).bits >= c.bits]):
            return Decline(f"it does not multiply {a} by {b} into {c}")
        offers = [self._offer(tiling, gemm, context) for row in rows for tiling in self._tilings(row, gemm, context)]
        shapes = " or ".join(f"{row.c.shape[0]}x{row.c.shape[1]}x{row.depth}" for row in rows)
        unfit = Decline(f"it takes whole warps, tiles in multiples of {shapes}, and registers for the accumulator")
        return min(offers, key=lambda offer: offer.cycles + _detour(offer, gemm, context), default=unfit)

    def _tilings(self, one: Instruction, gemm: ir.Gemm, context: Context) -> Iterator[_Tiling]:
        (m, n, k), lanes = gemm.mnk, context.target.warp_size
        if any(each.threads != lanes for each in (one.a, one.b, one.c)):
            raise InternalError(f"the lane maps of {one.name} are not for the {lanes} lanes of {context.target.name}")
        warps = context.threads // lanes
        for down in (count for count in range(1, warps + 1) if m % (count * one.c.shape[0]) == 0):
            for across in (count for count in range(1, warps // down + 1) if n % (count * one.c.shape[1]) == 0):
                if k % one.depth == 0 and m * n <= _MOST_ACCUMULATORS * lanes * down * across:
                    yield _Tiling(one, m, n, down, across, self.loader)

    @staticmethod
    def _offer(tiling: _Tiling, gemm: ir.Gemm, context: Context) -> ProductOffer:
        one, (m, n, k), warps = tiling.instruction, gemm.mnk, tiling.down * tiling.across
        arithmetic = one.cycles * tiling.repeats[0] * tiling.repeats[1] * (k // one.depth) * max(1, warps / _SCHEDULERS)
        cycles, operands = arithmetic, []
        for side, (region, k_major) in enumerate(((gemm.a, not gemm.transpose_a), (gemm.b, gemm.transpose_b))):
            layout = tiling.operand(side, (one.a, one.b)[side], k // one.depth)
            words = layout.slots * ir.dtype(one.dtypes[side]).bits // 32
            if region.buffer.scope == "fragment" and words <= 128:
                operands.append(Operand(layout if k_major else layout.transposed(), one.dtypes[side]))
                # A fragment replicated across warps costs extra: each replica is computed, or read via shared memory.
                cycles += 2 * layout.slots * warps * (layout.replicas > 1)
            else:
                operands.append(Operand())
                cycles += words * warps / 2
        # Penalise leaving warps idle: they would have hidden latency, and taken a share of the accumulator.
        cycles *= (context.threads // context.target.warp_size / warps) ** 0.5
        cycles *= 2 if {"rows": tiling.across, "columns": tiling.down}.get(gemm.policy, 1) > 1 else 1
        cycles += (context.layouts.get(gemm.c.buffer, tiling.accumulator) != tiling.accumulator) * m * n / 8
        remark = "x".join(map(str, (*one.c.shape, one.depth)))
        remark += " in TF32" * (one.is_tf32 and one.dtypes[0] == "float32")
        remark += f", {tiling.down} by {tiling.across} warps"
        result = Operand(tiling.accumulator, one.dtypes[2])
        offer = ProductOffer(cycles, operands[0], operands[1], result, tiling, remark)
        if gemm.metadata:
            return replace(offer, remark=f"sparse {remark}", metadata=tiling.operand(0, one.others[0], k // one.depth))
        return offer
