"""Plans the epilogue: which stores become warp stores, and which products they overlap.

In a *warp store*, each warp sends its own rows of a fragment through shared memory by TMA, a *piece* at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ... import ir
from ...engines import BulkEngine, WarpStore
from ...strategy import Decline
from ..analysis.boxes import box_of, is_own_element, is_same, uncast
from ..analysis.streams import foreseeable_in
from ..build import rewrite_knowing
from ..context import Context
from .main_loop import MainLoop
from .plan import Plan, Stores

OTHER_REGISTERS = 40  # a thread's registers that a GEMM main loop needs beside its operands


def _unstaged(before: ir.Stmt, copy: ir.Copy, mentions: list[ir.Buffer]) -> ir.Copy | None:
    """`acc -> staged -> out` as one copy, if nothing else uses the staging tile."""
    tile = copy.src.buffer
    if not isinstance(before, ir.Copy) or before.dst.buffer is not tile or mentions.count(tile.root) > 2:
        return None
    passes_whole = copy.src.is_whole and before.dst.is_whole and before.src.shape == copy.dst.shape
    return replace(copy, src=before.src) if passes_whole and tile.dtype == copy.dst.buffer.dtype else None


def _added_tile(loop: ir.Parallel) -> ir.Copy | None:
    """If a loop only adds a whole fragment atomically to a box of a tensor: a Copy that names those two regions."""
    add, *others = loop.body or (None,)
    if others or not isinstance(add, ir.Atomic) or (add.op, add.order, add.result) != ("add", "relaxed", None):
        return None
    assert add.value is not None
    term = uncast(add.value)
    if add.buffer.scope != "global" or ir.op_of(term) != "load":
        return None
    if not is_own_element(fragment := ir.buffer_of(term), ir.operands(term), loop):
        return None
    box = box_of(add.buffer, add.indices, dict(zip(loop.vars, fragment.static_shape, strict=True)))
    return ir.Copy(ir.Region.whole(fragment), box, location=loop.location) if box else None


def _feeds(stmt: ir.Stmt, store: ir.Copy) -> bool:
    """Whether `stmt` reads the store's tensor only to load each element into the register later stored back to it."""
    fragment, place = store.src.buffer, store.dst

    def is_place(region: ir.Region | None) -> bool:
        if region is None or (region.buffer, region.axes, region.shape) != (place.buffer, place.axes, place.shape):
            return False
        return all(map(is_same, region.origin, place.origin))

    if isinstance(stmt, ir.Copy):
        return stmt.dst.buffer is fragment and is_place(stmt.src)
    if not isinstance(stmt, ir.Parallel) or stmt.layout.replicas > 1:
        return False
    accesses, extents = list(ir.accesses(stmt.body)), dict(zip(stmt.vars, place.shape, strict=False))
    writes, reads = [a for a in accesses if a.writes], [a for a in accesses if a.buffer.root is place.buffer.root]
    return all(a.buffer is fragment and is_own_element(fragment, a.indices or (), stmt) for a in writes) and all(
        a.indices and is_place(box_of(a.buffer, a.indices, extents)) for a in reads
    )


def _is_unordered(way: ir.Body, stmt: ir.Stmt, sides: ir.Copy) -> bool:
    """Whether a warp store could race with another use of its tensor in `way`. An in-place residual add cannot."""
    tensor, fragment, is_fed = sides.dst.buffer.root, sides.src.buffer, False
    for position, other in enumerate(way):
        if other is not stmt and any(buffer.root is tensor for buffer in ir.buffers_in([other])):
            if stmt not in way[position:] or not isinstance(stmt, ir.Copy) or not _feeds(other, sides):
                return True
            is_fed = True  # the store follows the load as long as it needs the loaded value: see the next test
        elif is_fed and stmt in way[position:] and fragment in ir.roots_written([other]) - ir.roots_read([other]):
            return True
    return False


def _ways(body: ir.Body, foreseeable: Callable[[ir.Expr], bool]) -> dict[ir.Stmt, ir.Body]:
    """Maps each statement at top level or in a foreseeable `if` to the body, with that `if` replaced by its arm."""
    ways = dict.fromkeys(body, body)
    for at, stmt in enumerate(body):
        for arm in ir.bodies_of(stmt) if isinstance(stmt, ir.If) and foreseeable(stmt.condition) else ():
            ways |= dict.fromkeys(arm, (*body[:at], *arm, *body[at + 1 :]))
    return ways


def plan_warp_stores(kernel: ir.Kernel, depth: int, engine: BulkEngine, context: Context) -> Stores:
    """Finds the copies and atomic adds that can be warp stores.

    Outside loops each warp gets `depth` staging buffers, and 0 declines the store. Warp stores complete in no fixed
    order, so the tile's code must have no other use for the tensor, and only additions may be inside a loop.
    """
    mentions = [access.buffer.root for access in ir.accesses(kernel.body)]
    releases = any(access.releases for access in ir.accesses(kernel.body))
    in_loops = {stmt for loop in ir.walk(kernel.body) if isinstance(loop, ir.For) for stmt in ir.walk(loop.body)}
    foreseeable = foreseeable_in(kernel)
    ways, stores = _ways(kernel.body, foreseeable), dict[ir.Stmt, WarpStore | None]()

    def offer(stmt: ir.Stmt, sides: ir.Copy) -> WarpStore | Decline:
        adds, tensor, room = isinstance(stmt, ir.Parallel), sides.dst.buffer, 2 if stmt in in_loops else depth
        if not adds and stmt not in ways:
            return Decline("the copy is in a loop, or in a branch on what the kernel computes")
        if not room:
            return Decline("the grid is not persistent")
        if mentions.count(tensor.root) > 1 and (adds or _is_unordered(ways[stmt], stmt, sides)):
            return Decline(f"other statements use {tensor.name}, and would not be ordered with it")
        if releases:
            return Decline("an atomic's release would not wait for it")
        if adds and not all(map(foreseeable, sides.dst.origin)):
            return Decline("the place in the tensor may differ among threads")
        return engine.offer_store(sides, adds, room, context)

    def plan(stmt: ir.Stmt, sides: ir.Copy, technique: str) -> bool:
        if (sides.src.buffer.scope, sides.dst.buffer.scope) != ("fragment", "global"):
            return False
        if isinstance(answer := offer(stmt, sides), Decline):
            context.note("copy", f"{technique} declined: {answer.reason}", stmt.location)
        else:
            stores[stmt] = answer
        return stmt in stores

    def visit(stmt: ir.Stmt) -> list[ir.Stmt] | None:
        if isinstance(stmt, ir.Copy):
            before = kernel.body[max(kernel.body.index(stmt) - 1, 0)] if stmt in kernel.body else stmt
            direct = _unstaged(before, stmt, mentions)
            if plan(stmt, direct or stmt, "warp_stores") and direct:
                stores[before] = None
        elif isinstance(stmt, ir.Parallel) and context.options.allows("warp_adds") and (sides := _added_tile(stmt)):
            plan(stmt, sides, "warp_adds")
        return None if isinstance(stmt, ir.For | ir.If) else [stmt]

    context.known = context.facts(kernel)
    rewrite_knowing(kernel.body, context.known, visit)
    return stores


def _trailing_pieces(main: MainLoop, store: WarpStore, context: Context) -> int | Decline:
    """How many pieces of the result fit the registers that the main loop leaves free."""
    needed: set[ir.Buffer] = set()  # what the code after the loop reads before it writes it
    for stmt in reversed(main.after):
        needed = (needed - ir.roots_written([stmt])) | ir.roots_read([stmt])
    used = {buffer.root for buffer in ir.buffers_in([main.loop])} | (ir.roots_written(main.before) & needed)
    arrays = [context.registers(each) if each.scope == "fragment" else each for each in used]
    taken = sum(-(-each.size * each.dtype.bits // 32) for each in arrays if each.scope == "local")
    each_piece = store.per_thread * max(store.staging.dtype.bits, 16) // 32  # a register holds two elements at most
    count = min((context.thread_registers - OTHER_REGISTERS - taken) // each_piece, store.pieces)
    return count if count > 0 else Decline("no registers are spare")


def _lead(plan: Plan, main: MainLoop, context: Context) -> int | Decline:
    """By how many iterations the first warpgroup leads a staggered finish: stages - 1, as the paused one holds a stage.

    The loop must be longer than the lead. Otherwise the first warpgroup could signal for its next tile before the
    second had waited for this tile's signal.
    """
    gemm, *others = main.products
    is_halved = context.threads == context.layouts[gemm.c.buffer].threads == 2 * gemm.offer.background.group
    if others or gemm.metadata or not is_halved:
        return Decline("it takes one dense product, shared by two warpgroups")
    lead = min((channel.depth - 1 for channel in plan.channels if channel.first.readers[0] is gemm), default=0)
    if not 0 < lead < (ir.value_of(main.loop.extent) or 0):
        return Decline("it takes two stages or more, and a constant number of iterations that is no less")
    return lead


def choose_overlap(plan: Plan, has_next_tile: bool, context: Context) -> Plan:
    """Overlaps the last warp store with the next tile's products or, with no next tile, the other warpgroup's."""
    main, epilogue = plan.main_loop, plan.epilogue
    assert main is not None
    once = [s for last in main.after for s in (last.then if isinstance(last, ir.If) else (last,))]
    stmt, store = next(((s, epilogue.stores[s]) for s in once[::-1] if epilogue.stores.get(s)), (None, None))
    technique = "trailing_stores" if has_next_tile else "staggered_finish"
    answer: int | Decline
    if store is None:
        answer = Decline("no warp stores its own rows after the loop")
    else:
        answer = _trailing_pieces(main, store, context) if has_next_tile else _lead(plan, main, context)
    if isinstance(answer, Decline):
        context.note("schedule", f"{technique} declined: {answer.reason}", main.loop.location)
    elif context.options.allows(technique):
        trailing = replace(epilogue, trailing=stmt, trailing_pieces=answer)
        return replace(plan, epilogue=trailing if has_next_tile else replace(epilogue, lead=answer))
    return plan
