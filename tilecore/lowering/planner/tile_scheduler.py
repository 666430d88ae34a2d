"""Lowers the tile loop: works out which tiles a CTA takes, and in which order.

A *worker* is a cluster of one or two CTAs. A *unit* is what a worker takes at a time: one tile, or two neighbouring
tiles. `uneven_tiles.py` deals out units of different lengths. Under stream-K, three workers share the tiles a to d, of
six iterations each, like this, with time running to the right:

    worker 0    b0 b1 a0 a1 a2 a3 a4 a5
    worker 1    c0 c1 c2 c3 b2 b3 b4 b5
    worker 2    d0 d1 d2 d3 d4 d5 c4 c5

A worker first runs the opening iterations of the tile that the next worker finishes. So it waits only for the previous
worker, and only for iterations that wait for no other worker. For these tiles the workers are numbered by tickets, in
the order in which they start, so the previous worker is already running.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ... import ir
from ..build import select
from ..context import Context
from .uneven_tiles import UnevenTiles


def panel_coordinates(number: ir.Expr, grid: Sequence[ir.Expr], panel: tuple[int, str] | None) -> list[ir.Expr]:
    """The (x, y) of the tile that comes `number`-th, where x runs fastest unless there are panels.

    A "row" panel spans `panel[0]` values of y, and is walked with y fastest. Every second panel runs backwards in x, so
    that its first tiles share their x with the last tiles of the panel before.
    """
    if panel is None:
        return [number % grid[0], number // grid[0]]
    size, by_rows = panel[0], panel[1] == "row"
    along, across = grid[:2] if by_rows else grid[1::-1]
    size = min(size, ir.value_of(across) or size)
    index, within = number // (size * along), number % (size * along)
    is_even = ir.value_of(across) is not None and ir.value_of(across) % size == 0
    height = size if is_even else ir.make("min", across - index * size, size)
    step = within // height
    coordinates = [
        ir.make("select", ir.make("eq", index % 2, 0), step, along - 1 - step),
        index * size + within % height,
    ]
    return coordinates if by_rows else coordinates[::-1]


def name_coordinates(variables: Sequence[ir.Var], values: Sequence[ir.Expr], grid: Sequence[ir.Expr]) -> ir.Body:
    """Bind the program's block indices, keeping what is known of their ranges."""
    return tuple(
        stmt
        for variable, value, extent in zip(variables, values, grid, strict=True)
        for stmt in (
            ir.Let(variable, ir.cast(ir.as_expr(value), "int32")),
            ir.Assume(ir.make("and", variable >= 0, variable < extent)),
        )
    )


def cluster_of(scheduler: ir.TileScheduler) -> int:
    return 1 if scheduler.paired_axis is None else 2


def has_padding(scheduler: ir.TileScheduler, grid: Sequence[ir.Expr]) -> bool:
    """Whether the last tile along the paired axis may have no neighbour."""
    return scheduler.paired_axis is not None and (ir.value_of(grid[scheduler.paired_axis]) or 1) % 2 == 1


def _grid_of_units(scheduler: ir.TileScheduler, grid: Sequence[ir.Expr]) -> list[ir.Expr]:
    return [(extent + 1) // 2 if axis == scheduler.paired_axis else extent for axis, extent in enumerate(grid)]


def count_units(scheduler: ir.TileScheduler, grid: Sequence[ir.Expr]) -> ir.Expr:
    return ir.as_expr(math.prod(_grid_of_units(scheduler, grid)))


def is_shared_out(scheduler: ir.TileScheduler, grid: Sequence[ir.Expr]) -> ir.Expr:
    """The condition under which a launch uses stream-K: a full wave at least, and enough idle workers in the last."""
    if scheduler.policy != "stream_k":
        return ir.const(False, "bool")
    units = count_units(scheduler, grid)
    pays = ir.make("and", units >= scheduler.workers, (0 - units) % scheduler.workers >= scheduler.least_idle)
    return pays if ir.free_vars(pays) else ir.const(bool(ir.evaluate(pays, {})), "bool")


def count_launched(scheduler: ir.TileScheduler, grid: Sequence[ir.Expr], most_ctas: ir.Expr, sms: int) -> ir.Expr:
    """The CTAs to launch. Without stream-K, the fewest that need no further wave: 100 for 200 tiles on 132 SMs.

    But not if that unbalances the SMs: 384 tiles on 192 CTAs would give some four, where 264 CTAs give each three.
    """
    workers, units = ir.make("max", most_ctas // cluster_of(scheduler), 1), count_units(scheduler, grid)
    jobs, takes_all = units, is_shared_out(scheduler, grid)
    if scheduler.uneven_axis is not None:
        jobs, takes_all = (units + 1) // 2, UnevenTiles(scheduler, _grid_of_units(scheduler, grid)).has_singles
    some = ir.make("max", jobs, 1)
    waves = (some + workers - 1) // workers
    fewest = ir.make("min", (some + waves - 1) // waves, jobs)
    seats = max(sms // cluster_of(scheduler), 1)
    is_unbalanced = ir.make("and", fewest > seats, (fewest + seats - 1) // seats * waves > (some + seats - 1) // seats)
    fewest = select(is_unbalanced, ir.make("min", workers, jobs), fewest)
    return select(takes_all, ir.make("min", workers, units), fewest) * cluster_of(scheduler)


def _bind_tile(loop: ir.TileLoop, place: Sequence[ir.Expr], is_real: ir.Var) -> ir.Body:
    """Binds the block indices to this CTA's tile of the unit at `place`."""
    scheduler, grid, coordinates, real = loop.scheduler, loop.grid, list(place), ir.const(True, "bool")
    if (axis := scheduler.paired_axis) is not None:
        coordinates[axis] = coordinates[axis] * 2 + loop.cta % 2
        if has_padding(scheduler, grid):
            real = coordinates[axis] < grid[axis]
            coordinates[axis] = ir.make("min", coordinates[axis], grid[axis] - 1)
    named = name_coordinates(loop.vars, coordinates, grid)
    return *[ir.Let(is_real, real)] * (is_real in ir.vars_used(loop.body)), *named


def _bind_unit(loop: ir.TileLoop, unit: ir.Expr, is_real: ir.Var) -> ir.Body:
    """The same for the unit of that number, in the order of the scheduler's panels."""
    scheduler, number = loop.scheduler, ir.var("unit")
    units, panel = _grid_of_units(scheduler, loop.grid), scheduler.panel
    if panel and int(panel[1] == "row") == scheduler.paired_axis:
        panel = (max(panel[0] // 2, 1), panel[1])
    plane = units[0] * units[1]
    place = [*panel_coordinates(number % plane, units, panel), number // plane]
    return *name_coordinates([number], [unit], [count_units(scheduler, loop.grid)]), *_bind_tile(loop, place, is_real)


def _whole_tiles(loop: ir.TileLoop, worker: ir.Expr, workers: ir.Expr) -> ir.Body:
    turn, is_real = ir.var("turn"), loop.part[3] if loop.part else ir.var("is_real", "bool")
    before: ir.Body
    if loop.scheduler.uneven_axis is None:
        turns = (count_units(loop.scheduler, loop.grid) - worker + workers - 1) // workers
        before, bindings = (), _bind_unit(loop, turn * workers + worker, is_real)
    else:
        tiles = UnevenTiles(loop.scheduler, _grid_of_units(loop.scheduler, loop.grid))
        turns, (names, place) = tiles.turns(worker, workers), tiles.place(turn, worker, workers)
        before, bindings = tiles.names, (*names, *_bind_tile(loop, place, is_real))
    return *before, ir.For(turn, turns, (*bindings, *_whole(loop), *loop.body), "rolled")


def _whole(loop: ir.TileLoop) -> ir.Body:
    """Binds those of `loop.part` that the body uses, for a tile that stream-K does not split."""
    used, values = ir.vars_used(loop.body), (ir.const(0), ir.const(loop.scheduler.iterations), ir.const(False, "bool"))
    return tuple(ir.Let(name, value) for name, value in zip(loop.part, values, strict=False) if name in used)


def _split_tiles(loop: ir.TileLoop, worker: ir.Expr, workers: ir.Expr) -> ir.Body:
    assert loop.part
    first, count, only_begins, is_real = loop.part
    units, iterations, turn = (
        count_units(loop.scheduler, loop.grid),
        ir.const(loop.scheduler.iterations),
        ir.var("turn"),
    )
    waves, ticket = ir.var("full_waves"), ir.var("place")
    share = [*name_coordinates([ticket], [worker if loop.ticket is None else loop.ticket], [workers])]

    def let(name: str, value: Any) -> ir.Var:
        variable = ir.var(name, ir.dtype_of(value))
        share.append(ir.Let(variable, value))
        return variable

    # The units beyond the full waves have `spare` iterations in all, of which the earlier workers run `behind`.
    spare = units % workers * iterations
    is_even = is_shared_out(loop.scheduler, loop.grid)  # else the first workers each take one of those units whole
    behind, through = (
        let(name, select(is_even, count * spare // workers, ir.make("min", count * iterations, spare)))
        for name, count in (("behind", ticket), ("through", ticket + 1))
    )
    gives = let("gives", through % iterations > 0)
    turns = let("turns", waves + ir.cast(gives, "int32") + through // iterations - behind // iterations)

    is_last, own = ir.var("is_last", "bool"), (waves - 1) * workers + ticket
    whole = select(turn < waves - 1, turn * workers + worker, waves * workers + behind // iterations)
    bindings = (
        ir.Let(is_last, ir.make("eq", turn, turns - 1)),
        ir.Let(only_begins, ir.make("and", gives, ir.make("eq", turn, waves - 1))),
        ir.Let(first, select(is_last, behind % iterations, 0)),
        *_bind_unit(loop, select(is_last, own, select(only_begins, own + 1, whole)), is_real),
    )
    # Unless the assembler can see that the loop runs at least once, it serialises the products.
    length = ir.make("max", select(only_begins, through % iterations, iterations) - first, 1)
    body, counted = (*bindings, *ir.substitute_in(loop.body, {count: length})), ir.Let(waves, units // workers)
    if ir.roots_read(share).isdisjoint(ir.roots_written(body)):
        return counted, *share, ir.For(turn, turns, body, "rolled")
    return counted, ir.For(turn, waves + 2, (*share, ir.If(turn < turns, body)), "rolled")


def _lowered(loop: ir.Stmt) -> ir.Body | None:
    if not isinstance(loop, ir.TileLoop):
        return None
    if loop.scheduler.policy == "grid":
        coordinates = panel_coordinates(loop.cta, loop.grid, loop.scheduler.panel)
        return *name_coordinates(loop.vars, coordinates, loop.grid), *loop.body
    cluster = cluster_of(loop.scheduler)
    tiles = _split_tiles if loop.scheduler.policy == "stream_k" else _whole_tiles
    return ir.Assume(loop.ctas >= cluster), *tiles(loop, loop.cta // cluster, loop.ctas // cluster)


def rasterize_grid(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Applies `T.use_swizzle` to a grid that is not persistent, so that concurrent CTAs load the same data."""
    if kernel.panel is None or 1 in map(ir.value_of, kernel.grid[:2]):
        return kernel
    if kernel.cluster != (1, 1, 1):
        context.note("schedule", "T.use_swizzle has no effect: it would part the CTAs of a cluster", kernel.location)
        return kernel
    x, y, grid = ir.var("block_x"), ir.var("block_y"), kernel.grid[:2]
    scheduler = ir.TileScheduler("grid", kernel.panel)
    loop = ir.TileLoop(scheduler, grid, y * grid[0] + x, grid[0] * grid[1], kernel.block_vars[:2], kernel.body)
    return replace(kernel, block_vars=(x, y, kernel.block_vars[2]), body=(loop,), panel=None)


def lower_tile_loops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    return replace(kernel, body=ir.rewrite(kernel.body, _lowered))
