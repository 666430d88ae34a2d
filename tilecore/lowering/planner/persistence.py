"""Chooses the tile scheduler: whether the grid is persistent, whether CTAs pair up to multicast, and the tiles' order.

A persistent CTA takes many tiles in turn, so that one tile's end overlaps the loads of the next.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from ... import ir
from ...engines import BulkEngine
from ...ir.effects import roots_changed
from ...strategy import Decline
from ..analysis.latency import ctas_a_wave, ctas_for_an_sm
from ..analysis.polling import waits_for_other_ctas
from ..analysis.streams import Stream
from ..context import Context, MemoryPressure
from .channels import ask
from .deadlock import why_unanswered
from .main_loop import MainLoop
from .plan import Channel
from .tile_scheduler import cluster_of, count_units

Panel = tuple[int, Literal["row", "column"]]

_EASY_BYTES_A_CYCLE = 40  # loads up to this rate do not strain L2; attention on 128 queries has 32, a 128x256 GEMM 48
_LEAST_ODD_EXTENT = 5
_LEAST_PAIRED_CYCLES = 75_000  # about 50 us: pairs cost half a microsecond, and save a few percent at the power limit
_LEAST_ROWS_A_WAVE = 3  # that share B. Experts 28,672 wide, with 1.2, took a fifth longer than in panels
_ROWS_A_PANEL = 7  # prime, so that each CTA meets every row of a panel in turn, the skipped ones too
_TYPICAL_SIZE = 4096  # stands for a dynamic one
_ALWAYS_PAIRS = False  # generated programs set this, to meet multicast at small sizes


def likely_workers(scheduler: ir.TileScheduler, context: Context, ctas_an_sm: int = 1) -> int:
    """How many clusters run at once. Only speed depends on this guess."""
    return max(ctas_a_wave(context, ctas_an_sm) // cluster_of(scheduler), 1)


def likely_waves(scheduler: ir.TileScheduler, kernel: ir.Kernel, context: Context) -> int | None:
    units = ir.value_of(count_units(scheduler, kernel.grid))
    return -(-int(units) // likely_workers(scheduler, context)) if units else None


def is_one_wave(kernel: ir.Kernel, context: Context) -> bool:
    """Whether each of the program's CTAs is likely to have an SM to itself."""
    return ctas_for_an_sm(kernel, context) == 1 and context.options.allows("one_wave")


def _axes_behind(stmts: Sequence[ir.Stmt], kernel: ir.Kernel) -> set[int]:
    """The grid axes whose block index the statements' own operands depend on, directly or through Lets."""
    used = {variable for stmt in stmts for expr in ir.exprs_of(stmt) for variable in ir.free_vars(expr)}
    for stmt in reversed(list(ir.walk(kernel.body))):
        if isinstance(stmt, ir.Let) and stmt.var in used:
            used |= ir.free_vars(stmt.value)
    return {axis for axis, variable in enumerate(kernel.block_vars) if variable in used}


def _looped(channels: Sequence[Channel]) -> list[Stream]:
    return [stream for channel in channels for stream in channel.loads if stream.loop]


def _tile_bits(stream: Stream) -> int:
    return stream.copy.dst.buffer.size * stream.copy.dst.buffer.dtype.bits


def _control(channels: Sequence[Channel]) -> list[ir.Stmt]:
    """The loops and branches around the loads."""
    return [stmt for channel in channels for stmt in channel.first.around]


def _uneven_axis(kernel: ir.Kernel, channels: Sequence[Channel]) -> int | Decline | None:
    """The axis along which a tile's work grows or shrinks, as in causal attention; None if all tiles take as long."""
    control = _control(channels)
    if not (axes := _axes_behind(control, kernel)):
        return None
    named = {stmt.var for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Let)}
    is_linear = all(isinstance(stmt, ir.For) and ir.is_index_arithmetic(stmt.extent) for stmt in control)
    is_linear &= not any(ir.free_vars(expr) & named for stmt in control for expr in ir.exprs_of(stmt))
    if is_linear and len(axes) == 1:
        return min(axes)
    return Decline("the work differs from tile to tile")


def _starts_longest(kernel: ir.Kernel, channels: Sequence[Channel], axis: int) -> bool:
    """Whether the first tile along `axis` has more iterations than the last. Only speed depends on this guess."""
    work = sum(stmt.extent for stmt in _control(channels) if isinstance(stmt, ir.For))
    first, last = (ir.substitute(work, {kernel.block_vars[axis]: at}) for at in (0, kernel.grid[axis] - 1))
    with np.errstate(divide="ignore"):
        return bool(ir.evaluate(first > last, dict.fromkeys(ir.free_vars(first > last), np.int64(_TYPICAL_SIZE))))


def _why_not_persistent(kernel: ir.Kernel, context: Context) -> Decline | None:
    statements = list(ir.walk(kernel.body))
    if not any(isinstance(stmt, ir.Gemm) and stmt.offer.background for stmt in statements):
        return Decline("no product runs in the background, so CTAs that share an SM overlap as well")
    if not context.options.allows("persistent"):
        return Decline("it is turned off")
    if context.memory_pressure >= MemoryPressure.SHORT_LIVES:
        return Decline("shared memory is short")
    if waits_for_other_ctas(kernel) or kernel.cluster != (1, 1, 1):
        return Decline("CTAs may be waiting for each other")
    if (
        any(isinstance(stmt, ir.Call) and stmt.name == "extern" for stmt in statements)
        or not context.options.automatic_barriers
    ):
        return Decline("the program's own code or barriers may rely on one tile to a CTA")
    if any(ir.dtype_of(extent) != "int32" for extent in kernel.grid):
        return Decline("the grid is reckoned in 64 bits")
    count = math.prod(ir.cast(extent, "int64") for extent in kernel.grid)
    conditions = [count < 1 << 30, *(extent >= 0 for extent in kernel.grid)]
    if not all(map(context.can_require, conditions)):
        return Decline("the grid may be too large")
    for condition in conditions:
        context.require(condition)
    return None


def _strains_the_cache(channels: Sequence[Channel], saved_bytes: int = 0) -> bool:
    """Whether L2 bandwidth limits the loop. If not, multicast gains nothing, and makes CTAs wait for each other."""
    streams = _looped(channels)
    products = {stmt for stream in streams for stmt in ir.walk(stream.readers) if isinstance(stmt, ir.Gemm)}
    cycles = sum(gemm.offer.background.busy_cycles for gemm in products if gemm.offer.background)
    return bool(sum(_tile_bits(stream) // 8 for stream in streams) - saved_bytes > _EASY_BYTES_A_CYCLE * cycles)


def _why_no_padding(
    kernel: ir.Kernel, channels: Sequence[Channel], main: MainLoop | None, context: Context
) -> Decline | None:
    """Why an odd row's last tile cannot be paired with a padding CTA, which runs the main loop only to multicast."""
    if main is None:
        return Decline("no loop holds only the producer's loads and products")
    if any(root.scope == "global" for root in ir.roots_read(main.before) & roots_changed(kernel.body)):
        return Decline("what precedes the loop reads what the peer writes")
    why = main.why_not_repeatable() or why_unanswered(channels, main, peer_goes_on=True)
    return why or (None if context.options.allows("cluster_padding") else Decline("it is turned off"))


def _choose_multicast(
    kernel: ir.Kernel,
    channels: Sequence[Channel],
    apart: Collection[int | None],
    main: MainLoop | None,
    engine: BulkEngine,
    context: Context,
) -> tuple[int, list[Channel]] | Decline:
    """The grid axis along which pairs of CTAs save the most bytes by multicast, and the channels updated for it.

    The axes in `apart` are excluded, since neighbours along them may not run the same iterations.
    """
    if not context.options.allows("multicast"):
        return Decline("it is turned off")
    if not _strains_the_cache(channels):
        return Decline("the loads do not strain the L2 cache")
    if not _ALWAYS_PAIRS and any(each.loop and ir.contains(each.loop.body, ir.Reduce) for each in _looped(channels)):
        return Decline("the loop's reductions set its pace, and not its loads")
    streams = _looped([channel for channel in channels if channel.is_read_by_warps])
    answers = ask(kernel, streams, lambda copy: engine.offer_load(copy, 2, context), context)
    halves = {stream: load for stream, load in answers.items() if not isinstance(load, Decline)}
    # In one wave, pairs were never faster with aligned rows, and with small tiles they took up to 45% longer.
    is_costly = any(half.is_costly for half in halves.values())
    if is_one_wave(kernel, context) and not (is_costly or _ALWAYS_PAIRS):
        return Decline("the tiles are one wave, which it would slow")
    is_sensitive = main is not None and not (is_costly or _ALWAYS_PAIRS or context.options.persistent_blocks)
    tiles = math.prod(ir.value_of(extent) or 0 for extent in kernel.grid)
    if main and is_sensitive and 0 < main.cycles * tiles < _LEAST_PAIRED_CYCLES * context.target.sm_count:
        return Decline("the product is short, and it would slow it")
    most, best, refusals = 0, None, []
    for axis in (axis for axis in (1, 0) if axis not in apart):
        common = {stream: half for stream, half in halves.items() if axis not in _axes_behind([stream.copy], kernel)}
        if (saved := sum(half.bytes for half in common.values())) <= most:
            continue
        paired = [
            replace(
                channel,
                loads={stream: common.get(stream, load) for stream, load in channel.loads.items()},
                multicast=tuple(stream for stream in channel.loads if stream in common),
            )
            for channel in channels
        ]
        extent, why = ir.value_of(kernel.grid[axis]) or 1, None
        # The GPU merges nearby SMs' loads of one line by itself, and pairs along x upset that. Products that then still
        # strained L2 took 7% to 35% longer than unpaired ones.
        if axis == 0 and is_sensitive and _strains_the_cache(channels, saved // 2):
            why = Decline("neighbours in a row would share too little")
        elif extent % 2:
            why = Decline("the number of neighbours is odd, or not known")
            # A padding CTA's products are wasted, which pays only where the loads are slow.
            if extent >= _LEAST_ODD_EXTENT and is_costly:
                why = _why_no_padding(kernel, paired, main, context)
                why = why and Decline(f"the number of neighbours is odd, and cluster_padding declined: {why.reason}")
        if why is None:
            best, most = (axis, paired), saved
        else:
            refusals.append(why)
    reasons = dict.fromkeys(why.reason for why in refusals)
    return best or Decline("; ".join(reasons) or "no tile that only products read is the same for two neighbours")


def _best_panel(kernel: ir.Kernel, channels: Sequence[Channel], wave: int, paired: int | None) -> Panel | None:
    """The panel (the group of the rasterisation) with which a wave of tiles loads the fewest bytes.

    A wave of h x w tiles loads h times the bytes that depend on y alone, and w times those that depend on x. Within a
    panel the paired axis runs fastest: for pairs along x, that measured 0.5% faster on average, and up to 5%.
    """
    bits = [0, 0]
    for stream in _looped(channels):
        if len(axes := _axes_behind([stream.copy], kernel) - {2}) == 1:
            bits[axes.pop()] += _tile_bits(stream)
    if not all(bits):
        return None
    along, across = bits[::-1] if paired == 0 else bits
    return 1 << max(round(math.log2(wave * along / across) / 2), 0), "column" if paired == 0 else "row"


def _experts_axis(kernel: ir.Kernel, channels: Sequence[Channel]) -> int | None:
    """The axis of a grouped GEMM's rows: A changes along it alone, and B along both, as the row picks the expert."""
    axes = {frozenset(_axes_behind([stream.copy], kernel) - {2}) for stream in _looped(channels)} - {frozenset()}
    return next((axis for axis in (0, 1) if axes == {frozenset({axis}), frozenset({0, 1})}), None)


def _panel_of_experts(kernel: ir.Kernel, channels: Sequence[Channel], axis: int, context: Context) -> Panel | None:
    """The panel, if any, for rows of tiles that may be skipped or belong to different experts. `axis` counts them.

    Row by row, CTAs stay balanced however many rows are skipped. A partly skipped panel costs some of them a whole
    tile, which was up to 30% of a narrow product. So panels are only for rows so wide that B would not stay in L2.
    """
    width, row_bits = ir.value_of(kernel.grid[1 - axis]) or 0, 0
    for stream in _looped(channels):
        if stream.loop and 1 - axis in _axes_behind([stream.copy], kernel):
            row_bits += width * (ir.value_of(stream.loop.extent) or 0) * _tile_bits(stream)
    is_wide = width * _LEAST_ROWS_A_WAVE > ctas_a_wave(context) and row_bits > 8 * context.target.cache_bytes
    return (_ROWS_A_PANEL, "row" if axis else "column") if is_wide and context.options.allows("rasterization") else None


def choose_scheduler(
    kernel: ir.Kernel,
    channels: Sequence[Channel],
    main: MainLoop | None,
    guard: ir.Expr | None,
    engine: BulkEngine,
    context: Context,
) -> tuple[ir.TileScheduler | None, Sequence[Channel]]:
    """The persistent scheduler, or None to keep the program's grid; and the channels, with their multicasts set."""
    uneven, guarded = _uneven_axis(kernel, channels), set[int]()
    if guard is not None:
        guarded = {axis for axis, variable in enumerate(kernel.block_vars) if variable in ir.free_vars(guard)}
        if guarded >= {0, 1} or uneven is not None:
            uneven = Decline("the tiles that are skipped are not whole rows or columns of equal ones")
    why = uneven if isinstance(uneven, Decline) else _why_not_persistent(kernel, context)
    # Even in one wave, a plain GEMM gains from the warp stores that only a persistent grid has.
    if not why and (main is None or uneven is not None) and is_one_wave(kernel, context):
        why = Decline("each tile has an SM to itself")
    if why:
        context.note("schedule", f"persistent declined: {why.reason}", kernel.location)
        return None, channels
    assert not isinstance(uneven, Decline)
    paired, panel = None, kernel.panel
    if engine.multicasts:
        choice = _choose_multicast(kernel, channels, {uneven, *guarded}, main, engine, context)
        if isinstance(choice, Decline):
            context.note("schedule", f"multicast declined: {choice.reason}", kernel.location)
        else:
            paired, channels = choice
    if uneven is not None:
        shrinks = _starts_longest(kernel, channels, uneven)
        return ir.TileScheduler("persistent", None, paired, uneven, starts_longest=shrinks), channels
    if guarded - {2}:
        row_by_row: Panel | None = (1, "column") if 0 in guarded else None
        panel = _panel_of_experts(kernel, channels, min(guarded), context) or row_by_row
    elif context.options.allows("rasterization"):
        panel = _best_panel(kernel, channels, context.target.sm_count, paired) or panel
        if not panel and main and (axis := _experts_axis(kernel, channels)) is not None:
            panel = _panel_of_experts(kernel, channels, axis, context)
    return ir.TileScheduler("persistent", panel, paired), channels
