"""Lists the tilings of a product that fit an SM, and estimates how long each takes.

The figures are a least-squares fit to measured times: `benchmarks/tilings.py` takes the times and fits them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilecore import ir
from tilecore.plugin import Context

from ..wgmma import ROWS, WARPGROUP
from .product import MOST_SIDE, Product

_LEAST_GAIN, _LEAST_GAIN_US = 0.02, 1.5  # the program's own tiles stay, unless others are this much better
_PANEL_BYTES = 128  # of K: the width of a TMA box
_MOST_STAGES, _MOST_GRID = 8, 65535
_STAGING_BYTES_A_THREAD, _RESERVED_BYTES = 64, 3072
# Words of fragments that a thread can hold across the loop, by the CTA's threads.
_MOST_WORDS = {64: 128, 128: 192, 256: 192, 384: 104}
# A cluster lies within one GPC, and GPCs differ in size. So larger clusters leave more SMs out.
_USABLE_SMS = {1: 1.0, 2: 1.0, 4: 0.91, 8: 0.85}


@dataclass(frozen=True)
class Figures:
    """In microseconds. A *row* is 128 bytes of an operand; a *panel* is a tile's rows of both."""

    launch: float = 5.03
    product: float = 1.7e-05  # for each element of a tile, in each panel
    warp_product: float = 8.76e-05  # the same by `mma`
    shared_row: float = 0.000623  # that a product reads from shared memory
    loaded_row: float = 0.000724  # that one SM loads
    iteration: float = 0.0301
    memory_byte: float = 2.17e-07  # for the whole GPU
    cached_row: float = 5.91e-06  # for the whole GPU, from L2
    busy_share: float = 0.111  # idle SMs save power, which lets the others run faster
    result: float = 1.23e-06  # for each element of the last tile
    piece: float = 0.107  # for each of a warp's stores of the last tile
    hidden_result: float = 2.11e-05  # for each element of an earlier tile
    split: float = 0.261
    part: float = 0.000195  # for each element of a tile whose K is split
    stream_k: float = 8.43


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    threads: int
    stages: int = 0
    is_swapped: bool = False  # it multiplies B^T by A^T, so that the columns are the instruction's 64 rows
    parts: int = 1  # how many CTAs share each tile's K

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def counts(self, product: Product) -> tuple[int, int]:
        return -(-product.extents[0] // self.rows), -(-product.extents[1] // self.columns)

    def steps(self, product: Product) -> int:
        return -(-product.length // (self.depth * self.parts))


def _blend(*limits: float) -> float:
    """The time under several limits: the greatest, or a little more where others come close."""
    return float(sum(limit**4 for limit in limits) ** 0.25)


def estimate(product: Product, tiling: Tiling, sms: int, figures: Figures = Figures()) -> float:
    element_bytes, batch, counts = (
        product.gemm.a.buffer.dtype.bytes,
        math.prod(product.batch.values()),
        tiling.counts(product),
    )
    height, width = tiling.shape[:: -1 if tiling.is_swapped else 1]
    steps, area, ctas = tiling.steps(product), height * width, math.prod(counts) * batch * tiling.parts
    panels = steps * tiling.depth * element_bytes / _PANEL_BYTES
    spans = [*map(min, tiling.shape, product.extents)]
    if height % ROWS:
        work = [figures.warp_product * area * WARPGROUP / min(tiling.threads, WARPGROUP)]
    else:
        work = [figures.product * area, figures.shared_row * height / ROWS * (ROWS + width)]
    tile = panels * _blend(*work, figures.loaded_row * sum(spans)) + steps * figures.iteration
    waves = ctas / int(sms * _USABLE_SMS[tiling.parts])
    idle = (math.ceil(waves) - waves) * tile * (1 - figures.busy_share)
    if waves > 1:
        idle = min(idle, figures.stream_k + 0.3 * idle)
    moved = batch * (sum(product.extents) * product.length * element_bytes)
    loop = _blend(waves * tile + idle, figures.memory_byte * moved, figures.cached_row * sum(spans) * panels * ctas)
    ends = area * (figures.result + figures.hidden_result * (math.ceil(waves) - 1))
    ends += figures.piece * width / math.gcd(width, 64)
    return figures.launch + loop + ends + (tiling.parts > 1) * (figures.split + figures.part * area)


def _shapes(product: Product) -> Iterator[Tiling]:
    panel = _PANEL_BYTES // product.gemm.a.buffer.dtype.bytes
    for height, width in itertools.product(range(ROWS, MOST_SIDE + 1, ROWS), range(16, MOST_SIDE + 1, 16)):
        threads = WARPGROUP * {4: 2}.get(height // ROWS, height // ROWS)
        depth = panel * (2 if height + width <= 176 else 1)
        yield Tiling(height, width, depth, threads)
        yield Tiling(width, height, depth, threads, is_swapped=True)
    if product.gemm.a.buffer.dtype.bits == 16 and product.extents[0] <= 32:  # `mma` takes as few as 16 rows
        for width in 16, 32, 64:
            yield Tiling(16 if product.extents[0] <= 16 else 32, width, 4 * panel, min(4 * width, WARPGROUP))


def tilings(product: Product, context: Context) -> Iterator[Tiling]:
    around, acc = (*product.before, *product.after), product.gemm.c.buffer
    shared = [product.axes_of(tile) + (tile.dtype.bits,) for tile in ir.buffers_in(around) if tile.scope == "shared"]  # noqa: RUF005
    loaded = [stmt for stmt in product.after if isinstance(stmt, ir.Copy) and stmt.src.buffer.scope == "global"]
    held = {acc, *(tile for tile in ir.buffers_in([*product.before, *loaded]) if tile.scope == "fragment")}
    held_bits = sum(max(tile.dtype.bits, 16) for tile in held if len(tile.shape) == 2)
    batch, ends_with_k, splits = (
        math.prod(product.batch.values()),
        product.ends_with_k,
        context.options.allows("split_k"),
    )
    for tiling in _shapes(product):
        tiles = math.prod(tiling.counts(product)) * batch
        if tiling.rows * tiling.columns * held_bits > 32 * tiling.threads * _MOST_WORDS[tiling.threads]:
            continue
        if any(not side.is_k_major and span % 64 for side, span in zip(product.sides, tiling.shape, strict=True)):
            continue  # its TMA boxes would be narrow
        if max(tiling.counts(product)[0], batch) > _MOST_GRID or (
            tiling.is_swapped and tiles > context.target.sm_count
        ):
            continue
        room = context.target.shared_bytes - _RESERVED_BYTES - _STAGING_BYTES_A_THREAD * tiling.threads
        room -= sum(math.prod(tiling.shape[axis] for axis in axes) * bits // 8 for *axes, bits in shared)
        stages = min(room // (sum(tiling.shape) * tiling.depth * product.gemm.a.buffer.dtype.bytes), _MOST_STAGES)
        for parts, usable in _USABLE_SMS.items():
            fits = parts == 1 or (splits and tiles * parts <= context.target.sm_count * usable)
            if fits and stages >= 4 and (ends_with_k or product.length % (tiling.depth * parts) == 0):
                split = replace(tiling, parts=parts)
                yield replace(
                    split, stages=stages if tiles > context.target.sm_count else min(stages, split.steps(product))
                )


def choose(product: Product, context: Context) -> Tiling | None:
    """The tiling to use, or None to keep the program's."""
    if context.options.persistent_blocks:  # the estimates are for the whole GPU
        return None
    sms = context.target.sm_count
    own = estimate(product, Tiling(*product.gemm.mnk, product.kernel.threads), sms)
    times = {tiling: estimate(product, tiling, sms) for tiling in tilings(product, context)}
    best = min(times, key=times.__getitem__, default=None)
    return best if best and own - times[best] > max(_LEAST_GAIN * own, _LEAST_GAIN_US) else None
