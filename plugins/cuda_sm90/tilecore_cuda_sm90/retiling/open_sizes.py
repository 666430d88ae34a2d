"""Chooses a few tilings for an open product, and writes the arithmetic by which each call picks one.

With several dynamic sizes, ranges of them cannot be listed. So the launcher computes a rough time for the program's
tiling and for each of the others, and launches the kernel with the least.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from tilecore import ir
from tilecore.plugin import Context

from ..wgmma import ROWS, WARPGROUP
from . import cost
from .cost import Tiling
from .product import MOST_DYNAMIC, Product

# The calls for which the tilings are chosen: from decoding to training.
_SIDES, _LENGTHS, _COUNTS = ((16, 128, 512, 1024, 2048, 4096, 8192), (1024, 2048, 4096)), (1024, 4096), (1, 16)
_MOST_TILINGS, _LEAST_GAIN = 4, 0.015  # each is one more kernel to compile, so it must save this share on average
_LEAST_LENGTH, _MOST_LENGTH = 256, 1 << 24  # a shorter loop waits for memory with any tile
_TICKS = 1000  # in a microsecond, as the launcher has only integers
_NEVER = 1 << 56


def _samples(product: Product) -> Iterator[Product]:
    heights, widths = (_SIDES[axis] if axis in product.dynamic else [product.extents[axis]] for axis in (0, 1))
    lengths = [product.length] if product.trips is None else _LENGTHS
    batches = [*map(product.with_count, _COUNTS)] if product.count else [product]
    for rows, columns, length, each in itertools.product(heights, widths, lengths, batches):
        loop = replace(product.loop, extent=ir.const(-(-length // product.gemm.mnk[2])))
        yield replace(each, extents=(rows, columns), loop=loop)


def _handicap(product: Product) -> float:
    """One warpgroup with a tall tile takes longer than estimated: 128x128 took 1.2 to 1.4 times as long as on two."""
    return 1.2 if product.gemm.mnk[0] > ROWS and product.kernel.threads <= WARPGROUP else 1


def choose(product: Product, context: Context) -> list[Tiling]:
    """Adds the tiling that saves most on the sample calls, for as long as one saves enough."""
    sms, samples, plain = context.target.sm_count, [*_samples(product)], cost.Figures(stream_k=math.inf)
    shapes = [*cost.fitting(samples[-1], context)]
    if product.dynamic:  # other widths gain only for the sizes that they divide
        shapes = [each for each in shapes if all(side.bit_count() == 1 for side in each.shape)]
    own = np.array([cost.estimate(each, cost.own_tiling(product), sms, plain) for each in samples])
    own *= _handicap(product)
    times: dict[Tiling, np.ndarray] = {}
    for at, sample in enumerate(samples):
        for tiling in cost.feasible(sample, shapes, context):
            time = cost.estimate(sample, tiling, sms, plain) + max(cost.LEAST_GAIN * own[at], cost.LEAST_GAIN_US)
            times.setdefault(tiling, own.copy())[at] = time
    best, chosen = own, []
    for _ in range(_MOST_TILINGS):
        changes = {tiling: float(np.mean(np.log(np.minimum(time / best, 1)))) for tiling, time in times.items()}
        if (winner := cost.by_rank(changes, context)) and changes[winner] <= -_LEAST_GAIN:
            best = np.minimum(best, times[winner])
            chosen.append(winner)
    return chosen


def conditions(product: Product, tilings: list[Tiling], context: Context) -> list[ir.Expr]:
    """For each tiling, when a call takes it. At most one holds, and only where that tiling is correct."""
    sms, figures, typical = context.target.sm_count, cost.Figures(), [*_samples(product)][-1]
    sizes = [_wide(product.dynamic.get(axis, extent)) for axis, extent in enumerate(product.extents)]
    length = _wide(product.loop.extent if product.trips is None else product.trips) * product.gemm.mnk[2]
    counts = [*map(_wide, (product.batch | dict([product.count] if product.count else [])).values())]
    batch = math.prod(counts, start=_wide(1))
    limits = [size <= product.most for size in product.dynamic.values()]
    limits += [product.count[1] <= MOST_DYNAMIC] if product.count else []
    is_served = ir.all_of([*limits, batch <= cost.MOST_GRID, length >= _LEAST_LENGTH, length <= _MOST_LENGTH])

    straddles = ir.make("or", *product.straddles)

    def ctas(tiling: Tiling) -> ir.Expr:
        down, across = (_ceildiv(size, side) for size, side in zip(sizes, tiling.shape, strict=True))
        return down * across * batch * tiling.parts

    def fits(tiling: Tiling) -> ir.Expr:
        is_whole = ir.make("eq", length % (tiling.depth * tiling.parts), 0)
        has_room = [ctas(tiling) <= tiling.wave(sms)] * (tiling.parts > 1)  # the workspace holds one wave
        return ir.all_of([ir.make("or", is_whole, product.ends_within(length)), *has_room])

    def time(tiling: Tiling, scale: float) -> ir.Expr:
        slow, fast = (scale * cost.loop_time(typical, tiling, each, 0, figures) for each in (True, False))
        step = ir.make("select", straddles, *(_wide(round(each / tiling.steps(typical))) for each in (slow, fast)))
        earlier, last = (round(scale * each) for each in cost.end_times(typical, tiling, figures))
        wave = tiling.wave(sms)
        busy = round(wave * figures.busy_share)  # a last wave that is partly idle is a little shorter
        waves, steps = _ceildiv(ctas(tiling), wave), _ceildiv(length, tiling.depth * tiling.parts)
        loops = ir.make("div", steps * step * (waves * (wave * (wave - busy)) + ctas(tiling) * busy), wave * wave)
        return loops + waves * earlier + (last - earlier)

    own = time(cost.own_tiling(product), _TICKS * _handicap(product) * (1 - cost.LEAST_GAIN))
    own -= round(_TICKS * cost.LEAST_GAIN_US)
    times = [own, *(ir.make("select", fits(each), time(each, _TICKS), _wide(_NEVER)) for each in tilings)]
    # Each time gets its tiling's number as a last digit, so that no two are equal.
    least = reduce(partial(ir.make, "min"), (each * len(times) + n for n, each in enumerate(times)))
    is_least = [ir.make("eq", least % len(times), n) for n in range(1, len(times))]
    return [ir.all_of([is_served, fits(tiling), wins]) for tiling, wins in zip(tilings, is_least, strict=True)]


def _ceildiv(size: ir.Expr, side: int) -> ir.Expr:
    return ir.make("div", size + (side - 1), side)  # costs the launcher less than flooring; no size is negative


def _wide(value: ir.Expr | int) -> ir.Expr:
    return ir.cast(ir.as_expr(value), "int64")
