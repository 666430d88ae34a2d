"""An epilogue in which each warp stores its own rows of an accumulator by TMA, through a small staging buffer.

It needs no block barrier, so one warpgroup can start its next tile while another stores. It also leaves more shared
memory for pipeline stages than staging the whole tile would. A warp stores one *piece* (16 rows, one TMA box) at a
time: `pack` converts it in registers, `stage` writes it to shared memory, and `send` starts the TMA store.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tilecore import ir
from tilecore.plugin import (
    Context,
    Decline,
    Digit,
    Layout,
    SharedLayout,
    call,
    digits_of,
    local,
    ref,
    repeat,
    store,
    when,
)

from .instructions.tma import ADDED_TYPES
from .peers import remote_arrivals
from .roles import by_one_lane
from .tma import Transfer, plan_transfer, signals_others
from .wgmma import ASYNC_PROXY_FENCE

ROWS = 16  # of a piece of the accumulator, which is one TMA box


def _wait_for_reads(pending: int) -> ir.Stmt:
    return call("tma_store_wait", constants=[pending, True])


@dataclass(frozen=True, eq=False)
class TmaWarpStore:
    """A `tilecore.plugin.WarpStore`."""

    copy: ir.Copy  # from the fragment to the tensor
    transfer: Transfer  # of the first piece
    staging: ir.Buffer  # shared memory for each warp's `depth` pieces in flight
    layout: Layout  # of the fragment, with the accumulator's rows first
    adds: bool  # each element is added to the tensor atomically
    is_transposed: bool  # the accumulator's rows are the columns of the fragment, the staging tile and the tensor

    @property
    def warps(self) -> int:
        return self.layout.threads // 32

    @property
    def depth(self) -> int:
        return self.staging.size // self.transfer.tile.size // self.warps

    @property
    def columns(self) -> int:
        return self.transfer.tile.size // ROWS

    @property
    def per_thread(self) -> int:
        return ROWS * self.columns // 32

    @property
    def pieces(self) -> int:
        return self.layout.slots // self.per_thread

    def rely_on_premises(self, context: Context) -> None:
        self.transfer.rely_on_premises(context)

    def _offset(self, number: Any) -> list[Any]:
        """The (row, column) of a warp's piece `number`, from its first. Slot digits that span pieces number them."""
        spans = ROWS, self.columns
        outer = [
            Digit(d.size * d.stride // max(d.stride, spans[d.axis]), d.axis, max(d.stride, spans[d.axis]))
            for d in self.layout.slot
            if d.axis is not None and d.size * d.stride > spans[d.axis]
        ]
        values = digits_of(outer, number)
        return [sum(n * d.stride for d, n in zip(outer, values, strict=True) if d.axis == axis) for axis in (0, 1)]

    def pack(self, number: Any, packed: ir.Buffer, start: Any, context: Context) -> ir.Body:
        held, (row, column) = context.registers(self.copy.src.buffer), self._offset(number)
        both = local("both", held.dtype, 2)

        # Elements are converted in pairs. After single conversions, ptxas may run the products one at a time.
        def move(pair: Any) -> list[ir.Stmt]:
            to = ref(packed, [start + pair * 2], "w")
            slots = [self.layout.slot_of([row + pair % 2 * 8, column + pair // 2 * 8 + n]) for n in range(2)]
            if self.layout.slot[0] == Digit(2, 1, 1):  # adjacent columns are in consecutive slots
                return [ir.Move(to, ref(held, slots[:1], "r"), 2)]
            gather = (ir.Move(ref(both, [n], "w"), ref(held, [slot], "r"), 1) for n, slot in enumerate(slots))
            return [ir.Declare(both), *gather, ir.Move(to, ref(both, [0], "r"), 2)]

        return repeat("pair", self.per_thread // 2, move)

    def _top(self, number: Any, warp: ir.Var) -> Any:
        return (warp * self.depth + number % self.depth) * self.transfer.tile.static_shape[0]

    def stage(self, number: Any, packed: ir.Buffer, start: Any, warp: ir.Var, context: Context) -> ir.Body:
        top, lane = self._top(number, warp), context.thread % 32

        def matrices(group: Any, count: int = 4) -> list[ir.Stmt]:
            at = [top + lane % 16, group * 16 + lane // 16 * 8]
            if self.is_transposed:
                at = [top + group * 16 + lane // 16 * 8 * (count // 4) + lane % 8, lane // 8 % 2 * 8]
            held = ref(packed, [start + group * 8], "r")
            return [call("stmatrix", ref(self.staging, at, ""), held, constants=[count, self.is_transposed])]

        def singly(n: Any) -> list[ir.Stmt]:
            to = ref(self.staging, [top + n // 4 * 8 + lane % 4 * 2 + n % 2, n // 2 % 2 * 8 + lane // 4], "")
            return [ir.Move(to, ref(packed, [start + n], "r"), 1)]

        def place_of(pair: Any, group: Any) -> ir.Ref:
            return ref(self.staging, [top + pair % 2 * 8 + lane // 4, group * 8 + lane % 4 * 2], "")

        def pairs(pair: Any) -> list[ir.Stmt]:
            return [ir.Move(place_of(pair, pair // 2), ref(packed, [start + pair * 2], "r"), 2)]

        # With 32 bits, four lanes fill two 16-byte chunks of a row, and the swizzle puts those of rows 0 and 1 in the
        # same banks. So odd rows store their columns in the order 16-31, 0-15.
        def staggered_pairs(pair: Any) -> list[ir.Stmt]:
            odd, both = lane // 4 % 2, local("both", packed.dtype, 2)
            code: list[ir.Stmt] = [ir.Declare(both)]
            for n in range(2):  # a choice between two loads, unnamed, would put the array on the stack
                own, other = ir.var("own", packed.dtype), ir.var("other", packed.dtype)
                code += [ir.Let(own, ir.load(packed, [start + pair * 2 + n]))]
                code += [ir.Let(other, ir.load(packed, [start + (pair + 4) % 8 * 2 + n]))]
                code += [store(both, [n], ir.make("select", odd > 0, other, own))]
            return [*code, ir.Move(place_of(pair, (pair // 2 + odd * 2) % 4), ref(both, [0], "r"), 2)]

        if self.staging.dtype.bits == 16:
            groups, rest = divmod(self.columns, 16)  # only a transposed piece has a rest, of 8
            return *(repeat("group", groups, matrices) if groups else ()), *(matrices(groups, 2) if rest else ())
        if self.is_transposed:
            return repeat("n", self.per_thread, singly)
        has_conflicts = self.staging.dtype.bits == 32 and self.columns == 32
        return repeat("pair", self.columns // 4, staggered_pairs if has_conflicts else pairs)

    def _start(self, number: Any, place: ir.Region, warp: ir.Var) -> ir.Stmt:
        first = self.layout.coordinates(warp * 32, [0] * len(self.layout.slot))
        corner = place.at(list(map(operator.add, first, self._offset(number)))[:: -1 if self.is_transposed else 1])
        coordinates = [ir.cast(index, "int32") for index in reversed(corner)]
        source = ref(self.staging, [self._top(number, warp), 0], "")
        name, *dtype = ("tma_add", self.staging.dtype) if self.adds else ("tma_store",)
        return call(name, source, self.transfer.map, *coordinates, constants=[len(coordinates), *dtype])

    def send(self, number: Any, staging: ir.Body, place: ir.Region, warp: ir.Var) -> ir.Body:
        # Unless the buffers divide the pieces, a tile's first piece may take the buffer of the last one before.
        drain = when([ir.make("eq", ir.as_expr(number), 0)], [_wait_for_reads(0)]) * bool(self.pieces % self.depth)
        free = by_one_lane([*drain, _wait_for_reads(self.depth - 1)])
        start = by_one_lane([self._start(number, place, warp), call("tma_store_commit")])
        return *free, call("sync_warp"), *staging, ASYNC_PROXY_FENCE, call("sync_warp"), *start

    def block(self, label: str, body: Callable[[ir.Var], Iterable[ir.Stmt]], context: Context) -> ir.Block:
        warp = ir.var("warp")
        start = call("warp_index", result=warp), ir.Assume(ir.make("and", warp >= 0, warp < self.warps))
        code = when(context.among_first(self.layout.threads), (*start, *body(warp)))
        tensor = self.copy.dst.buffer.root  # a persistent CTA's tiles are independent, so stores need no order
        return ir.Block(label, code, orders=(tensor,), location=self.copy.location)

    def lower(self, pieces: int, context: Context) -> ir.Body:
        packed = local(f"{self.copy.src.buffer.name}_packed", self.staging.dtype, self.per_thread)

        def staged(number: Any, warp: ir.Var) -> ir.Body:
            code = *self.pack(number, packed, 0, context), *self.stage(number, packed, 0, warp, context)
            return ir.Declare(packed), *code

        def every_piece(warp: ir.Var) -> ir.Body:
            return repeat("piece", pieces, lambda n: self.send(n, staged(n, warp), self.copy.dst, warp))

        label = f"add {self.copy.src.buffer.name} to {self.copy.dst.buffer.name}" if self.adds else self.copy.label
        return (self.block(label, every_piece, context),) if pieces else ()


def _columns_in_a_warp(layout: Layout) -> int:
    """The width of the contiguous 16-row pieces that a warp holds in the MMA accumulator layout; 0 in other layouts."""
    if len(layout.shape) != 2 or layout.replicas > 1 or layout.has_padding:
        return 0
    sizes = {(digit.axis, digit.stride): digit.size for digit in layout.slot}
    has_lanes = layout.thread[:2] == (Digit(4, 1, 2), Digit(8, 0, 1)) and sizes.get((1, 1)) == 2
    return 8 * sizes.get((1, 8), 1) if has_lanes and sizes.get((0, 8), 1) % 2 == 0 else 0


def piece_columns(columns: int, bits: int, is_transposed: bool) -> int:
    """How many of a warp's columns one piece takes. A row of its box is swizzled, and so has 2^n bytes, up to 128."""
    most = 1024 // bits
    if not is_transposed:
        return math.gcd(columns, most)
    return max((count for count in range(8, most + 1, 8) if columns % count == 0), default=1)


def offer_warp_store(copy: ir.Copy, adds: bool, most_depth: int, context: Context) -> TmaWarpStore | Decline:
    fragment, tensor = copy.src.buffer, copy.dst.buffer
    layout, bits = context.layouts[fragment], tensor.dtype.bits
    if is_transposed := len(layout.shape) == 2 and not _columns_in_a_warp(layout):
        layout = layout.transposed()
    columns = piece_columns(_columns_in_a_warp(layout) or 1, bits, is_transposed)
    shape = (columns, ROWS) if is_transposed else (ROWS, columns)
    if bits < 8 or columns < 8 or shape[1] * bits < 256 or layout.slots > 256 or copy.src.shape != fragment.shape:
        return Decline("each warp must hold whole pieces of 16 rows by 32 bytes or more, as tensor cores leave them")
    if adds and tensor.dtype not in ADDED_TYPES:
        return Decline(f"TMA does not add {tensor.dtype}")
    if signals_others(context.source) or remote_arrivals(context.source):
        return Decline("the kernel may signal that its stores have landed")
    piece = ir.Buffer(fragment.name, shape, tensor.dtype, "shared")
    context.shared_layouts[piece] = SharedLayout.swizzled(piece)
    transfer = plan_transfer(replace(copy, src=ir.Region.whole(piece), dst=replace(copy.dst, shape=shape)), context)
    if isinstance(transfer, Decline):
        return transfer
    if adds:
        transfer = replace(transfer, map=replace(transfer.map, element=tensor.dtype, mode="rw"))
    # Narrow pieces get more staging buffers, in as many bytes as full ones would take.
    warps, depth = layout.threads // 32, min(layout.slots * 32 // piece.size, most_depth * 1024 // (columns * bits))
    staging = replace(piece, name=f"{fragment.name}_leaving", shape=(warps * depth * shape[0], shape[1]))
    context.shared_layouts[staging] = SharedLayout.swizzled(staging)
    return TmaWarpStore(copy, transfer, staging, layout, adds, is_transposed)


FINISH = ir.Block("let the stores finish", by_one_lane([_wait_for_reads(0)]))
