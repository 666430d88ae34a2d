"""Plans TMA copies between a tensor and a shared tile. One instruction moves one box, so a tile is cut into boxes.

            panel 0   panel 1
    band 0 |   box   |   box   |
    band 1 |   box   |   box   |

A *panel* is a strip of columns, as wide as the tile's swizzle if it has one. A *band* is a slice of the outermost axis.
Bands keep a box within 256 elements a side, and let each CTA of a multicast pair load half of the tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tilecore import ir
from tilecore.plugin import Context, Decline, SharedLayout, call, flatten, ref, repeat
from tilecore_cuda_common.tensor_map import TensorMap

MOST_BOX_EXTENT = 256
PAIR = 0b11  # the mask of a multicast to a cluster of two
_MOST_EXTENT = 1 << 30


@dataclass(frozen=True, eq=False)
class Transfer:
    """The plan of one TMA copy: its tensor map, and how the tile is cut into panels and bands."""

    tensor: ir.Region
    part: ir.Region  # of the shared tile
    map: TensorMap
    panel: int  # the width of a box, in elements
    bands: int
    premises: tuple[ir.Expr, ...]  # conditions on dynamic sizes, which are checked at each call of the kernel
    guard: tuple[ir.Expr, ...] = ()  # a store may use TMA only where these hold: its origin is not negative

    @property
    def tile(self) -> ir.Buffer:
        return self.part.buffer

    @property
    def bytes(self) -> int:
        return math.prod(self.tensor.shape) * self.tile.dtype.bits // 8

    def rows(self, name: str, count: Any, source: Any = 0, target: Any = 0) -> Transfer:
        """One band of `count` rows of a 2-D box, from its row `source` to the tile's row `target`."""
        box, part = list(self.map.box), replace(self.part, origin=self.part.at([target, 0]))
        box[~self.tensor.axes[0]] = count
        tensor = replace(self.tensor, origin=self.tensor.at([source, 0]), shape=(count, self.tensor.shape[1]))
        own = replace(self.map, name=f"{self.map.name}_{name}", box=tuple(box))
        return replace(self, tensor=tensor, part=part, map=own, bands=1)

    def rely_on_premises(self, context: Context) -> None:
        context.align(self.tensor.buffer, 16)
        for premise in self.premises:
            context.require(premise)

    def each_box(
        self, issue: Callable[[list[ir.Expr], list[ir.Expr]], ir.Stmt], bands: tuple[Any, int] | None = None
    ) -> ir.Body:
        """Emits `issue(tile indices, map coordinates)` for every box, or only in `bands`, given as (first, count)."""
        shape, per_unit = self.tensor.shape, max(1, 8 // self.tile.dtype.bits)
        first, count = bands or (0, self.bands)

        def box(band: Any, panel: Any) -> list[ir.Stmt]:
            position: list[Any] = [0] * len(shape)
            position[0] = (first + band) * (shape[0] // self.bands)
            position[-1] = position[-1] + panel * self.panel
            *leading, last = map(_coordinate, self.tensor.at(position))
            return [issue(list(self.part.at(position)), [last // per_unit, *reversed(leading)])]

        return repeat(
            "band", count, lambda band: repeat("panel", shape[-1] // self.panel, lambda panel: box(band, panel))
        )

    def load(
        self,
        barrier: ir.Ref,
        eviction: str | None,
        context: Context,
        mask: int = 0,
        bands: tuple[Any, int] | None = None,
    ) -> ir.Body:
        """The code with which one thread starts the load, into its own block or as a multicast to the `mask` ranks."""
        # On sm_120 a load to .shared::cluster assembles to a system call. The .shared::cta form needs CUDA 12.8.
        space = "cta" if context.target.version >= (12, 0) else "cluster"

        def issue(at: list[ir.Expr], coordinates: list[ir.Expr]) -> ir.Stmt:
            ends, constants = (ref(self.tile, at, "w"), self.map, barrier), [len(coordinates), eviction]
            if mask:
                return call("tma_load_multicast", *ends, mask, *coordinates, constants=constants)
            return call("tma_load", *ends, *coordinates, constants=[*constants, space])

        return self.each_box(issue, bands)


@dataclass(frozen=True, eq=False)
class TmaLoad:
    """A `tilecore.plugin.BulkLoad`."""

    transfer: Transfer
    eviction: str | None

    @property
    def bytes(self) -> int:
        return self.transfer.bytes

    @property
    def is_costly(self) -> bool:
        """Whether most rows of a box are known to cross a cache line, which doubles the copy engine's requests."""
        strides, panel = self.transfer.map.byte_strides, self.transfer.panel
        pitch = ir.value_of(strides[0]) if strides else None
        return bool(pitch and pitch % min(panel * self.transfer.tile.dtype.bits // 8, 64))

    def rely_on_premises(self, context: Context) -> None:
        self.transfer.rely_on_premises(context)

    def start(self, barrier: ir.Ref, rank: ir.Expr | None, context: Context) -> ir.Body:
        if rank is None:
            return self.transfer.load(barrier, self.eviction, context)
        half = self.transfer.bands // 2
        return self.transfer.load(barrier, self.eviction, context, PAIR, (rank * half, half))

    def prefetch(self) -> ir.Body:
        return self.transfer.each_box(lambda _, at: call("tma_prefetch", self.transfer.map, *at, constants=[len(at)]))


def _coordinate(index: ir.Expr) -> ir.Expr:
    """The index as an int32 TMA coordinate. Other dtypes are clamped to +-2^30, which is outside any tensor."""
    if ir.dtype_of(index) != "int32":
        index = ir.make("min", ir.make("max", ir.cast(index, "int64"), -_MOST_EXTENT), _MOST_EXTENT)
    return ir.cast(index, "int32")


def _is_made_of_boxes(part: ir.Region, layout: SharedLayout, facts: ir.Facts) -> bool:
    """Whether each panel of `part` is contiguous, and starts at TMA's alignment and at the swizzle pattern's start."""
    tile, last, bits = part.buffer, len(part.origin) - 1, part.buffer.dtype.bits
    if not part.shape or part.axes[-1] != last or layout.alignment < 128:
        return False
    if part.extents[part.axes[0] + 1 : last] != tile.shape[part.axes[0] + 1 : last]:
        return False
    if not layout.panel_bytes:
        is_dense = len(part.shape) == 1 or part.shape[-1] == tile.shape[-1]
        return is_dense and facts.is_multiple(facts.simplify(flatten(part.origin, tile.shape)), 1024 // bits)
    panel, row = layout.panel_bytes * 8 // bits, facts.simplify(flatten(part.origin[:-1], tile.shape[:-1]))
    in_panels = all(facts.is_multiple(each, panel) for each in (part.origin[-1], part.shape[-1]))
    return tile.shape[-1] * bits == layout.row_bits and in_panels and facts.is_multiple(row, 8)


def plan_transfer(
    copy: ir.Copy, context: Context, least_bands: int = 1, any_origin: bool = False, in_ring: bool = False
) -> Transfer | Decline:
    """Plans a TMA copy, or declines. With `any_origin`, a store may start out of bounds: the caller tests `guard`.

    With `in_ring`, the tile will get versions, and each is aligned however small it is.
    """
    is_store = copy.dst.buffer.scope == "global"
    tensor, tile = (copy.dst, copy.src) if is_store else (copy.src, copy.dst)
    buffer, layout, facts = tensor.buffer, context.shared_layout(tile.buffer), context.known
    bits, strides, shape = buffer.dtype.bits, buffer.element_strides, tensor.shape
    per_chunk, per_unit = 128 // bits, max(1, 8 // bits)
    if copy.hints.get("disable_tma") or not context.options.allows("tma"):
        return Decline("it is turned off")
    if buffer.dtype != tile.buffer.dtype:
        return Decline("it cannot convert")
    # A tensor's T.Layout counts from the start, as schedules ask before `index_maps` is filled.
    is_mapped = tile.buffer.root in context.index_maps or any(b.root is buffer.root for b in context.source.layouts)
    if not context.can_align(buffer) or is_mapped or buffer in context.source.safe_values:
        return Decline("the tensor's address, layout or value out of range is not an ordinary one")
    if not _is_made_of_boxes(tile, replace(layout, versions=1) if in_ring else layout, facts):
        return Decline(
            "it moves whole rows or panels of a tile, from a multiple of 128 bytes and of the swizzle's 8 rows"
        )
    if len(strides) > 5 or tensor.axes[-1] != len(strides) - 1 or ir.value_of(strides[-1]) != 1:
        return Decline("the tile's rows must be contiguous in a tensor of at most 5 dimensions")
    aligned = [*strides[:-1], tensor.origin[-1], shape[-1], *([buffer.shape[-1]] if is_store or bits < 8 else [])]
    if not all(facts.is_multiple(facts.simplify(each), per_chunk) for each in aligned):
        return Decline("rows must start and end at multiples of 16 bytes")
    guard = tuple(each for index in tensor.origin if is_store and not facts.proves(each := _coordinate(index) >= 0))
    if not any_origin and (guard or any(ir.dtype_of(index) != "int32" for index in tensor.origin)):
        return Decline("the tile's origin may be negative, or beyond 32 bits")
    premises = [ir.as_expr(size > 0) for size in (*buffer.shape, *strides[:-1])]
    premises += [ir.as_expr(extent < _MOST_EXTENT) for extent in buffer.shape]
    if not all(ir.value_of(each) or (ir.free_vars(each) and context.can_require(each)) for each in premises):
        return Decline("the tensor is empty, or too long")

    most = MOST_BOX_EXTENT * per_unit
    panel = layout.panel_bytes * 8 // bits or (
        math.gcd(shape[-1], most) if len(shape) == 1 and shape[0] > most else shape[-1]
    )

    def fits(bands: int) -> bool:
        rows = math.prod(shape[:-1]) // bands
        starts_aligned = (bands == 1 and panel == shape[-1]) or (
            rows * panel * bits % 1024 == 0 and not (layout.panel_bytes and rows % 8)
        )
        return shape[0] % bands == 0 and (len(shape) == 1 or shape[0] // bands <= MOST_BOX_EXTENT) and starts_aligned

    bands = next(filter(fits, range(least_bands, shape[0] + 1 if len(shape) > 1 else 2, least_bands)), None)
    if bands is None or panel > most or max(shape[1:-1], default=1) > MOST_BOX_EXTENT:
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
        tensor, tile, tensor_map, panel, bands, tuple(each for each in premises if ir.free_vars(each)), guard
    )


def signals_others(kernel: ir.Kernel) -> bool:
    """Whether the kernel may signal that its stores are visible, as by a release. A TMA store might not be by then."""
    return any(
        (isinstance(stmt, ir.Atomic) and stmt.order not in ("relaxed", "acquire"))
        or (isinstance(stmt, ir.Call) and stmt.name in ("extern", "sync_grid", "cluster_arrive"))
        for stmt in ir.walk(kernel.body)
    )
