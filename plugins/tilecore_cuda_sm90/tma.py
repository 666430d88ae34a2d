"""Copies between a tensor and a whole shared tile by the copy engine (TMA), one box to an instruction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilecore import ir
from tilecore.plugin import (
    Context,
    CopyOffer,
    Decline,
    Stream,
    call,
    plain_copy_cycles,
    ref,
    repeat,
    rewrite_knowing,
    unflatten,
    when,
)
from tilecore_cuda_common.tensor_map import TensorMap

from .wgmma import ASYNC_PROXY_FENCE

_MOST_BOX_EXTENT = 256


@dataclass(frozen=True, eq=False)
class Transfer:
    """A tile cut into boxes: into panels along its rows, and into `bands` along its outermost axis."""

    tensor: ir.Region
    tile: ir.Buffer
    map: TensorMap
    panel: int  # elements of a row in one box
    bands: int
    premises: tuple[ir.Expr, ...]  # on dynamic sizes

    @property
    def bytes(self) -> int:
        return self.tile.size * self.tile.dtype.bits // 8

    @property
    def straddles_lines(self) -> bool:
        """Whether most rows of a box are known to cross a cache line, which doubles the copy engine's requests."""
        pitch = ir.value_of(self.map.byte_strides[0]) if self.map.byte_strides else None
        return bool(pitch and pitch % min(self.panel * self.tile.dtype.bits // 8, 64))

    def rely_on_premises(self, context: Context) -> None:
        context.align(self.tensor.buffer, 16)
        for premise in self.premises:
            context.require(premise)

    def each_box(
        self, issue: Callable[[list[ir.Expr], list[ir.Expr]], ir.Stmt], bands: tuple[Any, int] | None = None
    ) -> ir.Body:
        """`issue(indices in the tile, the map's coordinates)` for every box, or for (first, count) of the bands."""
        shape, per_unit = self.tensor.shape, max(1, 8 // self.tile.dtype.bits)
        first, count = bands or (0, self.bands)

        def box(band: Any, panel: Any) -> list[ir.Stmt]:
            position: list[Any] = [0] * len(shape)
            position[0] = (first + band) * (shape[0] // self.bands)
            position[-1] = position[-1] + panel * self.panel
            *leading, last = (ir.cast(index, "int32") for index in self.tensor.at(position))
            row = sum(index * math.prod(shape[axis + 1 : -1]) for axis, index in enumerate(position[:-1]))
            in_tile = [*unflatten(ir.as_expr(row), self.tile.shape[:-1]), ir.as_expr(position[-1])]
            return [issue(in_tile, [last // per_unit, *reversed(leading)])]

        return repeat(
            "band", count, lambda band: repeat("panel", shape[-1] // self.panel, lambda panel: box(band, panel))
        )


def plan_transfer(copy: ir.Copy, context: Context, least_bands: int = 1) -> Transfer | Decline:
    is_store = copy.dst.buffer.scope == "global"
    tensor, tile = (copy.dst, copy.src) if is_store else (copy.src, copy.dst)
    buffer, layout, facts = tensor.buffer, context.shared_layout(tile.buffer), context.known
    bits, strides, shape = buffer.dtype.bits, buffer.element_strides, tensor.shape
    per_chunk, per_unit = 128 // bits, max(1, 8 // bits)
    if copy.hints.get("disable_tma") or not context.options.allows("tma"):
        return Decline("it is turned off")
    if buffer.dtype != tile.buffer.dtype:
        return Decline("it cannot convert")
    if (
        not context.can_align(buffer)
        or {buffer.root, tile.buffer.root} & context.index_maps.keys()
        or buffer in context.source.safe_values
    ):
        return Decline("the tensor's address, layout or value out of range is not an ordinary one")
    if (
        not tile.is_whole
        or not shape
        or shape[-1] != tile.buffer.shape[-1]
        or (layout.panel_bytes and shape[-1] * bits != layout.row_bits)
    ):
        return Decline("it moves only whole tiles, in their own shape")
    if len(strides) > 5 or tensor.axes[-1] != len(strides) - 1 or ir.value_of(strides[-1]) != 1:
        return Decline("the tile's rows must be contiguous in a tensor of at most 5 dimensions")
    aligned = [*strides[:-1], tensor.origin[-1], shape[-1], *([buffer.shape[-1]] if is_store or bits < 8 else [])]
    if not all(facts.is_multiple(facts.simplify(each), per_chunk) for each in aligned):
        return Decline("rows must start and end at multiples of 16 bytes")
    if any(ir.dtype_of(i) != "int32" for i in tensor.origin) or (
        is_store and not all(facts.proves(i >= 0) for i in tensor.origin)
    ):
        return Decline("the tile's origin may be negative, or beyond 32 bits")
    premises = [ir.as_expr(size > 0) for size in (*buffer.shape, *strides[:-1])]
    premises += [ir.as_expr(extent < 1 << 30) for extent in buffer.shape]
    if not all(ir.value_of(each) or (ir.free_vars(each) and context.can_require(each)) for each in premises):
        return Decline("the tensor is empty, or too long")

    most = _MOST_BOX_EXTENT * per_unit
    panel = layout.panel_bytes * 8 // bits or (
        math.gcd(shape[-1], most) if len(shape) == 1 and shape[0] > most else shape[-1]
    )

    def fits(bands: int) -> bool:
        rows = math.prod(shape[:-1]) // bands
        starts_aligned = (bands == 1 and panel == shape[-1]) or (
            rows * panel * bits % 1024 == 0 and not (layout.panel_bytes and rows % 8)
        )
        return shape[0] % bands == 0 and (len(shape) == 1 or shape[0] // bands <= _MOST_BOX_EXTENT) and starts_aligned

    bands = next(filter(fits, range(least_bands, shape[0] + 1 if len(shape) > 1 else 2, least_bands)), None)
    if bands is None or panel > most or max(shape[1:-1], default=1) > _MOST_BOX_EXTENT:
        return Decline("the tile does not split into aligned boxes of at most 256 elements a side")
    box = list(tensor.extents)
    box[tensor.axes[0]] //= bands
    box[-1] = panel // per_unit
    tensor_map = TensorMap(
        f"{buffer.name}_map",
        buffer.root,
        "w" if is_store else "r",
        element=ir.dtype(f"uint{max(bits, 8)}"),
        extents=(buffer.shape[-1] // per_unit, *buffer.shape[-2::-1]),
        byte_strides=tuple((s if isinstance(s, int) else ir.cast(s, "int64")) * bits // 8 for s in strides[-2::-1]),
        box=tuple(reversed(box)),
        swizzle_bytes=layout.panel_bytes if layout.panel_bytes > 16 else 0,
    )
    return Transfer(
        tensor, tile.buffer, tensor_map, panel, bands, tuple(each for each in premises if ir.free_vars(each))
    )


def signals_others(kernel: ir.Kernel) -> bool:
    """Whether it may tell others, as by a release, that its stores have landed. Those of TMA might not have."""
    return any(
        (isinstance(stmt, ir.Atomic) and stmt.order not in ("relaxed", "acquire"))
        or (isinstance(stmt, ir.Call) and stmt.name in ("extern", "sync_grid"))
        for stmt in ir.walk(kernel.body)
    )


class TmaStore:
    """One thread starts the store, and the block goes on until the tile is written again."""

    name = "tma"

    def offer(self, copy: ir.Copy, context: Context) -> CopyOffer | Decline | None:
        if (copy.src.buffer.scope, copy.dst.buffer.scope) != ("shared", "global"):
            return None
        tensor, body = copy.dst.buffer.root, context.source.body
        if sum(access.buffer.root is tensor for access in ir.accesses(body)) > 1:
            return Decline(f"other statements use {tensor.name}, and would not be ordered with it")
        if signals_others(context.source):
            return Decline("the kernel may signal that its stores have landed")
        if context.shared_layout(copy.src.buffer).alignment < 128:
            return Decline("the tile is too small")
        transfer = plan_transfer(copy, context)
        if isinstance(transfer, Decline):
            return transfer
        # Stores of different passes of a loop may overlap, so each must be complete, not just read, before the next.
        repeats = any(
            isinstance(stmt, ir.For | ir.While) and tensor in ir.roots_written([stmt]) for stmt in ir.walk(body)
        )
        is_first = [ir.make("eq", context.thread, 0)]

        def wait(pending: int) -> ir.Body:
            return when(is_first, [call("tma_store_wait", constants=[pending, not repeats])])

        def issue(in_tile: list[ir.Expr], coordinates: list[ir.Expr]) -> ir.Stmt:
            return call(
                "tma_store", ref(transfer.tile, in_tile, "r"), transfer.map, *coordinates, constants=[len(coordinates)]
            )

        def lower() -> ir.Body:
            transfer.rely_on_premises(context)
            stores = when(is_first, (*transfer.each_box(issue), call("tma_store_commit")))
            return (
                ir.Block(
                    copy.label, stores, ir.Token(copy.label, wait, "tma"), ASYNC_PROXY_FENCE, location=copy.location
                ),
            )

        return CopyOffer(60 + plain_copy_cycles(copy) / 4, lower)


def plan_streams(
    kernel: ir.Kernel, streams: Sequence[Stream], context: Context, bands: int
) -> dict[Stream, Transfer | Decline]:
    by_copy = {stream.copy: stream for stream in streams}
    plans: dict[Stream, Transfer | Decline] = {}

    def visit(stmt: ir.Stmt) -> None:
        if isinstance(stmt, ir.Copy) and stmt in by_copy:
            plans[by_copy[stmt]] = plan_transfer(stmt, context, bands)

    context.known = context.facts(kernel)
    rewrite_knowing(kernel.body, context.known, visit)
    return plans
