"""Plans how results leave: the stores that each warp can make for itself, and what those are to overlap."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...engines import BulkEngine, WarpStore
from ...strategy import Decline
from ..build import rewrite_knowing
from ..context import Context
from ..streams import foreseeable_in
from .main_loop import MainLoop
from .plan import Plan, Stores

OTHER_REGISTERS = 40  # that a loop of products takes beside its operands


def _unstaged(before: ir.Stmt, copy: ir.Copy, mentions: list[ir.Buffer]) -> ir.Copy | None:
    """One copy for two, where a tile does nothing but lie between them."""
    tile = copy.src.buffer
    if not isinstance(before, ir.Copy) or before.dst.buffer is not tile or mentions.count(tile.root) > 2:
        return None
    passes_whole = copy.src.is_whole and before.dst.is_whole and before.src.shape == copy.dst.shape
    return replace(copy, src=before.src) if passes_whole and tile.dtype == copy.dst.buffer.dtype else None


def _added_tile(loop: ir.Parallel) -> ir.Copy | None:
    """The two sides of a loop that does nothing but add a whole fragment to a box of a tensor, atomically."""
    add, *others = loop.body or (None,)
    if others or not isinstance(add, ir.Atomic) or (add.op, add.order, add.result) != ("add", "relaxed", None):
        return None
    assert add.value is not None
    term = ir.operands(add.value)[0] if ir.op_of(add.value) == "cast" else add.value
    if add.buffer.scope != "global" or ir.op_of(term) != "load":
        return None
    fragment, position = ir.buffer_of(term), ir.operands(term)
    if fragment.shape != tuple(map(ir.value_of, loop.extents)) or not all(map(ir.same, position, loop.vars)):
        return None
    spanned = [[axis for axis, index in enumerate(add.indices) if var in ir.free_vars(index)] for var in loop.vars]
    axes = tuple(axis for found in spanned for axis in found)
    if any(len(found) != 1 for found in spanned) or axes != tuple(sorted(set(axes))):
        return None
    origin = tuple(ir.substitute(index, dict.fromkeys(loop.vars, ir.const(0))) for index in add.indices)
    box = ir.Region(add.buffer, origin, axes, fragment.static_shape)
    facts = ir.Facts(ir.var("thread"))
    if any(ir.value_of(facts.simplify(a - b)) != 0 for a, b in zip(box.at(loop.vars), add.indices, strict=True)):
        return None
    return ir.Copy(ir.Region.whole(fragment), box, location=loop.location)


def plan_warp_stores(kernel: ir.Kernel, depth: int, engine: BulkEngine, context: Context) -> Stores:
    """The statements that can be made so. Outside loops each warp gets room for `depth` pieces, which may be none.

    These stores land in no order. So the tensor must have no other use, and only additions may be in a loop.
    """
    mentions = [access.buffer.root for access in ir.accesses(kernel.body)]
    releases = any(access.releases for access in ir.accesses(kernel.body))
    in_loops = {stmt for loop in ir.walk(kernel.body) if isinstance(loop, ir.For) for stmt in ir.walk(loop.body)}
    foreseeable = foreseeable_in(kernel)
    stores: dict[ir.Stmt, WarpStore | None] = {}

    def offer(stmt: ir.Stmt, sides: ir.Copy) -> WarpStore | Decline:
        adds, tensor, room = isinstance(stmt, ir.Parallel), sides.dst.buffer, 2 if stmt in in_loops else depth
        if not adds and stmt not in kernel.body:
            return Decline("the copy is in a loop or a branch")
        if not room:
            return Decline("the grid is not persistent")
        if mentions.count(tensor.root) > 1:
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
    """As many as the registers hold beside the loop's own."""
    used = {buffer.root for buffer in ir.buffers_in([*main.before, main.loop])}
    arrays = [context.registers(each) if each.scope == "fragment" else each for each in used]
    taken = sum(-(-each.size * each.dtype.bits // 32) for each in arrays if each.scope == "local")
    each_piece = store.per_thread * max(store.staging.dtype.bits, 16) // 32  # a register takes one pair at most
    count = min((context.thread_registers - OTHER_REGISTERS - taken) // each_piece, store.pieces)
    return count if count > 0 else Decline("no registers are spare")


def _lead(plan: Plan, main: MainLoop, context: Context) -> int | Decline:
    """The waiting group still holds one version, so the other can lead by the rest of the ring.

    The loop must be longer than the lead, so that the leader cannot signal for a second tile before the other has
    waited for the first.
    """
    gemm, *others = main.products
    if others or not context.threads == context.layouts[gemm.c.buffer].threads == 2 * gemm.offer.background.group:
        return Decline("it takes one product, shared by two warpgroups")
    lead = min((channel.depth - 1 for channel in plan.channels if channel.first.readers[0] is gemm), default=0)
    if not 0 < lead < (ir.value_of(main.loop.extent) or 0):
        return Decline("it takes two stages or more, and a constant number of iterations that is no less")
    return lead


def choose_overlap(plan: Plan, has_next_tile: bool, context: Context) -> Plan:
    """The last store after the main loop runs under the next tile's products, or else under another group's."""
    main, epilogue = plan.main_loop, plan.epilogue
    assert main is not None
    stmt, store = next(((s, epilogue.stores[s]) for s in main.after[::-1] if epilogue.stores.get(s)), (None, None))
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
