"""Lists the tilings of a product that fit an SM, and estimates how long each takes.

The figures are a least-squares fit to times on an H100 and an H200, and `memory_byte` is the H200's. `reread_byte` and
the last four are rounded from times on an H100. `benchmarks/tilings.py` takes the times and fits them.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np

from tilecore import ir
from tilecore.plugin import Context

from ..warp_store import piece_columns
from ..wgmma import ROWS, WARPGROUP
from .product import MOST_DYNAMIC, MOST_SIDE, Product

# The program's own tiles stay unless others are better by more than the estimates' error.
LEAST_GAIN, LEAST_GAIN_US = 0.02, 1.0
_VARIANT_GAIN = 0.1  # for a dynamic size each tiling is one more kernel to compile
_LIMITS = 2048, 1536, 1024, 768, 512, 384, 256, 192, 128, 64, 32, 16
_STEP = 128  # of the larger dynamic sizes that are estimated
_MOST_SPARE_TILINGS, _SPARE_GAIN = 2, 0.005  # for those sizes, and what each must save on average
_MANY_WAVES = 20  # of the program's tiles; a dynamic batch is tiled for that
_STRADDLING_ROW = 3  # a row that crosses a cache line takes as long as this many others
_UNPAIRED = 1.025  # without multicast, loads take more power: no time in one launch, and up to 5% in a long run
_LEAST_PAIRED_US = 50  # the planner gives a shorter product no multicast
_MOST_UNPAIRED_BYTES = 512 << 20  # that a wave may load for the planner to use stream-K without multicast
_PANEL_BYTES = 128  # of K: the width of a TMA box
_LEAST_STAGES, _MOST_STAGES, MOST_GRID = 4, 8, 65535
_STAGING_BYTES_A_THREAD, _RESERVED_BYTES = 64, 3072
# Words of fragments that a thread can hold across the loop, by the CTA's threads.
_MOST_WORDS = {64: 128, 128: 192, 256: 192, 384: 104}
# A cluster lies within one GPC, and GPCs differ in size. So larger clusters leave more SMs out.
_USABLE_SMS = {1: 1.0, 2: 1.0, 4: 0.91, 8: 0.85}


@dataclass(frozen=True)
class Figures:
    """In microseconds. A *row* is 128 bytes of an operand; a *panel* is a tile's rows of both."""

    launch: float = 5.77
    product: float = 1.92e-05  # for each element of a tile, in each panel
    warp_product: float = 0.000139  # the same by `mma`
    shared_row: float = 0.000557  # that a product reads from shared memory
    loaded_row: float = 0.000761  # that one SM loads
    latency: float = 1.09  # of a load, which the stages share
    memory_byte: float = 2.14e-07  # for the whole GPU
    busy_share: float = 0.25  # idle SMs save power, which lets the others run faster
    piece: float = 0.0649  # for each of a warp's stores of the last tile
    hidden_result: float = 1.09e-05  # for each element of an earlier tile
    split: float = 0.161
    part: float = 0.000192  # for each element of a tile whose K is split
    reread_byte: float = 7e-08  # of B, for each further row of tiles whose K is split
    stream_k: float = 10.1
    stream_k_share: float = 0.5  # by which the iterations that it shares out run slower, as they share few loads
    exchanged_result: float = 2.4e-05  # for each element of the last tile, whose stores then have short rows
    hidden_piece: float = 0.04  # for each of a warp's stores of an earlier tile
    crowded_piece: float = 0.08  # more, for each that the next tile's loop is too short to hide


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

    def tiles(self, product: Product) -> int:
        return math.prod(self.counts(product)) * math.prod(product.batch.values())

    def wave(self, sms: int) -> int:
        """How many CTAs run at once."""
        return int(sms * _USABLE_SMS[self.parts])

    def steps(self, product: Product) -> int:
        return -(-product.length // (self.depth * self.parts))


def _blend(*limits: float) -> float:
    """The time under several limits: the greatest, or a little more where others come close."""
    return float(sum(limit**4 for limit in limits) ** 0.25)


def _multicast_rows(product: Product, tiling: Tiling) -> int:
    """The rows of a panel that a CTA would not load itself if it were one of a pair."""
    rows, columns = tiling.shape
    can_pair = [count % 2 == 0 for count in tiling.counts(product)]
    for axis in product.dynamic:
        can_pair[axis] = False
    # The planner pairs tiles along a row only if each then loads 40 bytes a cycle or less.
    can_pair[1] &= (rows / 2 + columns) * 4096 <= 40 * rows * columns or product.straddles_lines
    return max(columns // 2 * (columns % 16 == 0 and can_pair[0]), rows // 2 * (rows % 16 == 0 and can_pair[1]))


def loop_time(product: Product, tiling: Tiling, straddles: bool, saved_rows: int, figures: Figures) -> float:
    """One CTA's loop over one tile, if memory keeps up."""
    height, width = tiling.shape[:: -1 if tiling.is_swapped else 1]
    panels = tiling.depth * product.gemm.a.buffer.dtype.bytes / _PANEL_BYTES  # of one step
    if height % ROWS:
        work = [figures.warp_product * height * width * WARPGROUP / min(tiling.threads, WARPGROUP)]
    else:
        work = [figures.product * height * width, figures.shared_row * height / ROWS * (ROWS + width)]
    loaded = sum(map(min, tiling.shape, product.extents))
    loaded = (loaded - saved_rows) * _STRADDLING_ROW if straddles else loaded
    waiting = figures.latency / (panels * tiling.stages)
    return tiling.steps(product) * panels * _blend(*work, figures.loaded_row * loaded, waiting)


def end_times(product: Product, tiling: Tiling, figures: Figures) -> tuple[float, float]:
    """What follows the loop: of each of a CTA's earlier tiles, and of its last."""
    area, width = tiling.rows * tiling.columns, tiling.shape[not tiling.is_swapped]
    pieces = width / piece_columns(width, 16, tiling.is_swapped)
    earlier = area * figures.hidden_result + pieces * figures.hidden_piece
    earlier += max(pieces - tiling.steps(product) / 2, 0) * figures.crowded_piece
    extra = (
        figures.split + figures.part * area if tiling.parts > 1 else figures.exchanged_result * area * tiling.is_swapped
    )
    return earlier, figures.piece * pieces + extra


def estimate(product: Product, tiling: Tiling, sms: int, figures: Figures = Figures()) -> float:
    row_bytes, batch = product.length * product.gemm.a.buffer.dtype.bytes, math.prod(product.batch.values())
    saved = _multicast_rows(product, tiling) if tiling.parts == 1 else 0
    tile = loop_time(product, tiling, product.straddles_lines, saved, figures)
    waves = tiling.tiles(product) * tiling.parts / tiling.wave(sms)
    tile *= _UNPAIRED if waves > 1 and waves * tile > _LEAST_PAIRED_US and not saved else 1
    idle_share = math.ceil(waves) - waves
    idle = idle_share * tile * (1 - figures.busy_share)
    loaded = sum(map(min, tiling.shape, product.extents)) * tiling.steps(product) * tiling.depth
    if waves > 1 and (saved or sms * loaded * product.gemm.a.buffer.dtype.bytes <= _MOST_UNPAIRED_BYTES):
        idle = min(idle, figures.stream_k + figures.stream_k_share * (1 - idle_share) * tile)
    loop = _blend(waves * tile + idle, figures.memory_byte * (product.operand_bytes + product.output_bytes))
    earlier, last = end_times(product, tiling, figures)
    reread = batch * (tiling.counts(product)[0] - 1) * product.extents[1] * row_bytes * (tiling.parts > 1)
    return figures.launch + loop + earlier * (math.ceil(waves) - 1) + last + figures.reread_byte * reread


def _shapes(product: Product) -> Iterator[Tiling]:
    panel = _PANEL_BYTES // product.gemm.a.buffer.dtype.bytes
    step = 16 if product.gemm.a.buffer.dtype.is_integer else 8  # between the widths that WGMMA has
    for height, width in itertools.product(range(ROWS, MOST_SIDE + 1, ROWS), range(16, MOST_SIDE + 1, step)):
        threads = WARPGROUP * {4: 2}.get(height // ROWS, height // ROWS)
        # Stages of two panels halve the waits. Larger tiles would have too few of them, and measured up to 20% slower.
        depth = panel * (2 if height + width <= (160 if width <= 32 else 144) else 1)
        if width % 16 == 0:  # the widths between gain only where they are the output's rows
            yield Tiling(height, width, depth, threads)
        # Three warpgroups have registers for instructions of 192 columns. 208 takes two, but 200 would take five.
        if width % 16 == 0 or width <= 192 or threads < 3 * WARPGROUP:
            yield Tiling(width, height, depth, threads, is_swapped=True)
    if product.gemm.a.buffer.dtype.bits == 16 and product.extents[0] <= 32:  # `mma` takes as few as 16 rows
        for width in 16, 32, 64:
            yield Tiling(16 if product.extents[0] <= 16 else 32, width, 4 * panel, min(4 * width, WARPGROUP))


def fitting(product: Product, context: Context) -> Iterator[Tiling]:
    """The shapes that fit an SM's registers and shared memory, each with as many stages as there is room for."""
    around = ir.buffers_in([*product.before, *product.after])
    shared = [(product.axes_of(tile), tile.dtype.bits) for tile in around if tile.scope == "shared"]
    loaded = [stmt for stmt in product.after if isinstance(stmt, ir.Copy) and stmt.src.buffer.scope == "global"]
    held = {product.gemm.c.buffer, *ir.buffers_in([*product.before, *loaded])}
    held_bits = sum(max(tile.dtype.bits, 16) for tile in held if tile.scope == "fragment" and len(tile.shape) == 2)
    for tiling in _shapes(product):
        room = context.target.shared_bytes - _RESERVED_BYTES - _STAGING_BYTES_A_THREAD * tiling.threads
        room -= sum(math.prod(tiling.shape[axis] for axis in axes) * bits // 8 for axes, bits in shared)
        stages = room // (sum(tiling.shape) * tiling.depth * product.gemm.a.buffer.dtype.bytes)
        words = tiling.rows * tiling.columns * held_bits / (32 * tiling.threads)
        sides = zip(product.sides, tiling.shape, strict=True)
        has_wide_boxes = all(side.is_k_major or span % 64 == 0 for side, span in sides)
        if stages >= _LEAST_STAGES and words <= _MOST_WORDS[tiling.threads] and has_wide_boxes:
            yield replace(tiling, stages=min(stages, _MOST_STAGES))


def feasible(product: Product, shapes: Iterable[Tiling], context: Context) -> Iterator[Tiling]:
    """The shapes that suit the product's sizes, each with the ways to split K."""
    if context.options.persistent_blocks:  # the estimates are for the whole GPU
        return
    sms, ends_with_k = context.target.sm_count, product.ends_with_k
    for shape, parts in itertools.product(shapes, _USABLE_SMS):
        tiling = replace(shape, parts=parts)
        if max(tiling.counts(product)[0], math.prod(product.batch.values())) > MOST_GRID:
            continue
        if product.pinned is not None and product.extents[product.pinned] % tiling.shape[product.pinned]:
            continue
        if not (ends_with_k or product.trips is not None) and product.length % (tiling.depth * parts):
            continue
        if tiling.tiles(product) * parts > tiling.wave(sms):
            # Splitting pays only in one wave. So do low tiles, which take far longer than estimated.
            height = tiling.shape[tiling.is_swapped]
            is_tall = height >= (2 if product.extents[tiling.is_swapped] > ROWS else 1) * ROWS
            yield from [tiling] * (parts == 1 and is_tall)
        elif parts == 1 or context.options.allows("split_k"):
            yield tiling if product.is_open else replace(tiling, stages=min(tiling.stages, tiling.steps(product)))


def tilings(product: Product, context: Context) -> Iterator[Tiling]:
    return feasible(product, fitting(product, context), context)


def own_tiling(product: Product) -> Tiling:
    stages = max(product.loop.stages, _LEAST_STAGES)  # `deepen` adds some
    return Tiling(*product.gemm.mnk, product.kernel.threads, stages)


def by_rank(times: dict[Tiling, float], context: Context) -> Tiling | None:
    """The fastest of the tilings, or the one of the rank that the user asked for."""
    ranked = sorted(times, key=times.__getitem__)
    return ranked[min(context.options.tiling or 0, len(ranked) - 1)] if ranked else None


def choose(product: Product, context: Context) -> Tiling | None:
    """The tiling to use, or None to keep the program's."""
    sms = context.target.sm_count
    times = {tiling: estimate(product, tiling, sms) for tiling in tilings(product, context)}
    if (best := by_rank(times, context)) is None or context.options.tiling is not None:
        return best
    own = estimate(product, own_tiling(product), sms)
    return best if own - times[best] > max(LEAST_GAIN * own, LEAST_GAIN_US) else None


def choose_by_size(product: Product, context: Context) -> dict[int, Tiling]:
    """Tilings of one wave for small values of the dynamic size, by the greatest value that each serves."""
    sms, chosen = context.target.sm_count, dict[int, Tiling]()
    for limit, below in zip(_LIMITS, (*_LIMITS[1:], 0), strict=True):
        small = product.up_to(limit)
        one_wave = (each for each in tilings(small, context) if each.tiles(small) * each.parts <= sms)
        times = {tiling: estimate(small, tiling, sms) for tiling in one_wave}
        covered, serving = min(chosen.items(), default=((below + limit) // 2, own_tiling(product)))
        before = estimate(product.up_to(covered), serving, sms)
        if (best := by_rank(times, context)) and before - times[best] > max(_VARIANT_GAIN * before, LEAST_GAIN_US):
            chosen[limit] = best
    return dict(sorted(chosen.items()))


def choose_by_waves(product: Product, axis: int, above: int, context: Context) -> dict[Tiling, list[tuple[int, int]]]:
    """Tilings for those larger sizes at which the program's own would leave a last wave partly idle.

    Each has its ranges of the size along `axis`, as (above, up to). The planner gives them no stream-K.
    """
    sms, plain = context.target.sm_count, Figures(stream_k=math.inf)
    sizes = np.arange(above // _STEP + 1, MOST_DYNAMIC // _STEP + 1) * _STEP
    products, weights = [product.up_to(int(size)) for size in sizes], 1 / sizes  # each doubling counts the same
    own = np.array([estimate(each, own_tiling(product), sms) for each in products])
    margin = np.maximum(LEAST_GAIN * own, LEAST_GAIN_US)
    times = {
        tiling: margin + [estimate(each, tiling, sms, plain) for each in products]
        for tiling in tilings(product, context)
        if tiling.shape[axis] % _STEP == 0 and tiling.tiles(product) > sms and not tiling.is_swapped
    }
    best, serving = own, np.full(len(sizes), None)
    for _ in range(_MOST_SPARE_TILINGS * bool(times)):
        gains = {each: np.average(np.maximum(best - time, 0) / own, weights=weights) for each, time in times.items()}
        if gains[winner := max(gains, key=gains.__getitem__)] >= _SPARE_GAIN:
            serving[times[winner] < best], best = winner, np.minimum(best, times[winner])
    ranges = defaultdict(list)
    for tiling, run in itertools.groupby(zip(serving, sizes.tolist(), strict=True), itemgetter(0)):
        first, *_ = ends = [size for _, size in run]
        if tiling:
            ranges[tiling].append((max(first - _STEP, above), ends[-1]))
    return ranges


def choose_by_count(product: Product, context: Context) -> tuple[Tiling, int, int] | None:
    """The tiling for a batch that fills many waves, with the least and the greatest count that it serves."""
    assert product.count
    sms, plain, one = context.target.sm_count, Figures(stream_k=math.inf), product.with_count(1)
    most = min(MOST_DYNAMIC, MOST_GRID // math.prod(one.batch.values()))
    many = min(max(_MANY_WAVES * sms // own_tiling(one).tiles(one), 2), most)
    if many < 2 or (tiling := choose(product.with_count(many), context)) is None or tiling.parts > 1:
        return None

    def loses(count: int) -> bool:
        each = product.with_count(count)
        return estimate(each, tiling, sms, plain) > estimate(each, own_tiling(one), sms)

    # With fewer waves the program's own tiles may win, since only they have stream-K for the last.
    last_loss = next(filter(loses, range(many, 0, -1)), 0) if context.options.tiling is None else 0
    return (tiling, last_loss + 1, most) if last_loss < many else None
