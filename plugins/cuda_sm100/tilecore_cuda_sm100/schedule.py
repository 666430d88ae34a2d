"""Rewrites a plain GEMM as Blackwell's persistent, warp-specialised kernel, in the IR of a hand schedule.

    role           work                                                    waits for   signals
    producer       per stage: loads A and B by TMA                         "empty"     "full"
    issuing warp   per stage: issues the product                           "full"      "empty"
                   per tile: takes one of two tensor-memory accumulators   "taken"     "done"
    epilogue       per tile: copies that accumulator to registers          "done"      "taken"
    scale loader   per stage: loads the block scales, if there are any     "empty"     "landed"
    scale sorter   per stage: reorders them for the issuing warp           "landed"    "full"

The epilogue role is the program's own threads, which then run the code after the loop. So each epilogue overlaps the
next tile's products. If scales leave room for only one accumulator, those wait for the copy to registers, and no more.

Where neighbouring tiles have the same B, a pair of CTAs computes one product of 256 rows: each CTA loads half of B and
all its scales, and rank 0 issues for both. If the paired extent is odd, a *filler* CTA completes the last pair.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from tilecore import ir
from tilecore.errors import ProgramError
from tilecore.plugin import (
    Context,
    Decline,
    MemoryPressure,
    call,
    find_streams,
    foreseeable_in,
    local,
    name_coordinates,
    panel_coordinates,
    ref,
    replay,
    rewrite_knowing,
    store,
    when,
)
from tilecore_cuda_sm90.api import TmaCopy, by_one_lane, plan_transfer

from .own_products import with_offer
from .own_tiles import Placement
from .scales import CP_ASYNC, LOADS, Scales, stage_size, why_not_by_words
from .statements import BY_HAND, CLUSTER_BARRIER, Commit, OwnProduct
from .tcgen05 import has_scaled_kind
from .tensor_memory import COLUMNS, LANES, SCOPE

_MOST_STAGES, _RESERVED_BYTES = 8, 2048  # for barriers, padding and the scratch of reductions
_LEAST_ODD_EXTENT = 5  # the least odd grid extent to pair: below it, the filler CTA wastes too large a share
_LEAST_STAGES = 3  # of scales in tensor memory, which come before a second accumulator
_PANEL = 16


@dataclass(frozen=True)
class _Product:
    """A main loop that loads A and B and accumulates their product from zero. Branches may skip it for some tiles."""

    assumed: ir.Body  # the promises before it that every role can repeat
    loop: ir.For
    loads: tuple[ir.Copy, ...]  # of A and of B, and then of their scales
    gemm: ir.Gemm


def _clears(stmt: ir.Stmt, acc: ir.Buffer) -> bool:
    match stmt:
        case ir.Parallel(body=(ir.Store() as only,)) if only.buffer is acc and stmt.extents == acc.shape:
            return all(map(ir.same, only.indices, stmt.vars)) and str(ir.value_of(only.value)) in ("0", "0.0")
    return False


def _pipelined_loops(body: ir.Body) -> Iterator[tuple[ir.For, ir.Body, tuple[ir.Expr, ...]]]:
    """Each one that only branches hold, with the statements that run before it and the conditions of those branches."""
    for at, stmt in enumerate(body):
        if isinstance(stmt, ir.For) and stmt.stages:
            yield stmt, body[:at], ()
        elif isinstance(stmt, ir.If):
            for loop, before, guards in (*_pipelined_loops(stmt.then), *_pipelined_loops(stmt.otherwise)):
                yield loop, (*body[:at], *before), (stmt.condition, *guards)


def _find(kernel: ir.Kernel, context: Context) -> _Product | Decline | None:
    loops = list(_pipelined_loops(kernel.body))
    products = ir.find(kernel.body, ir.Gemm)
    if len(loops) != 1 or len(products) != 1 or products[0] not in loops[0][0].body:
        return None
    (loop, before, guards), (gemm,), acc = loops[0], products, products[0].c.buffer
    if not all(map(is_foreseeable := foreseeable_in(kernel), guards)):
        return Decline("whether the loop runs depends on the thread, or on a value that the kernel computes")
    if guards and not context.options.allows("guarded_tiles"):
        return Decline("a technique that it needs is turned off")
    loads = {s.copy.dst.buffer: s.copy for s in find_streams(kernel) if s.copy in loop.body and s.readers == (gemm,)}
    others = (stmt for stmt in loop.body if stmt is not gemm and stmt not in loads.values())
    tiles = [side.buffer for side in (gemm.a, gemm.b, *gemm.scales)]
    if {*loads} != {*tiles} or len(loads) != len(tiles) or not all(isinstance(s, ir.Let) for s in others):
        return Decline("the loop does more than load two tiles, with any scales, and multiply them")
    if gemm.scales and (not has_scaled_kind(gemm) or gemm.scales[0].shape[1] % 4):
        return Decline("it takes the scales of MXFP8, MXFP4 and NVFP4, a multiple of four to a tile's row")
    if gemm.mnk[0] != LANES or gemm.mnk[1] > 256 or acc.scope != "fragment" or acc.dtype.bits != 32:
        return Decline("it takes 128 rows and at most 256 columns of 32-bit sums")
    if not all(side.is_whole and not side.buffer.base for side in (gemm.a, gemm.b, gemm.c, *gemm.scales)):
        return Decline("it takes whole tiles")
    users = [stmt for stmt in before if acc in {each.root for each in ir.buffers_in([stmt])}]
    is_cleared = len(users) == 1 and _clears(users[0], acc) and ir.value_of(gemm.clear) == 0
    if not is_cleared and (users or not ir.same(gemm.clear, ir.make("eq", loop.var, 0))):
        return Decline("the sum does not start from zero")
    assumed = tuple(stmt for stmt in before if isinstance(stmt, ir.Assume) and is_foreseeable(stmt.condition))
    return _Product(assumed, loop, tuple(loads[tile] for tile in tiles), gemm)


def _why_no_roles(kernel: ir.Kernel, context: Context) -> Decline | None:
    if context.memory_pressure > MemoryPressure.NONE:
        return Decline("shared memory is short")
    needed = "tensor_cores", "tcgen05", "copy_strategies", "warp_specialization", "persistent"
    if not all(map(context.options.allows, needed)):
        return Decline("a technique that it needs is turned off")
    if kernel.min_blocks > 1:
        return Decline("the program says how many blocks must fit an SM")
    if kernel.threads not in (LANES, 2 * LANES):
        return Decline("it takes one warpgroup or two")
    is_scheduled = any(
        isinstance(stmt, ir.Call | ir.While | ir.Jump | ir.Role | ir.Budget | ir.Wait)
        or (isinstance(stmt, ir.Atomic) and stmt.order != "relaxed")
        or (isinstance(stmt, ir.Barrier) and stmt.threads)
        or (isinstance(stmt, ir.Copy | ir.Gemm) and stmt.strategy)
        for stmt in ir.walk(kernel.body)
    )
    has_peers = kernel.barriers or kernel.cooperative or kernel.starts_early or kernel.cluster != (1, 1, 1)
    if is_scheduled or has_peers or context.program.sources or not context.options.automatic_barriers:
        return Decline("the program has its own instructions, jumps, roles or barriers")
    return None


def _paired_axis(kernel: ir.Kernel, product: _Product) -> int | None:
    """A grid axis along which neighbouring CTAs load the same B and its scales, and skip the same tiles; or None."""
    used = ir.vars_used(replay(kernel.body, lambda stmt: [stmt] * (stmt in product.loads[1::2])))
    for axis in 1, 0:
        extent = ir.value_of(kernel.grid[axis])
        if kernel.block_vars[axis] not in used and (extent is None or extent % 2 == 0 or extent >= _LEAST_ODD_EXTENT):
            return axis
    return None


class _Cursor:
    """A role's position in a ring of stages: the slot, and the mbarrier phase parity, which flips on each lap."""

    def __init__(self, name: str, depth: int) -> None:
        self._count, self._depth, self._position = local(f"{name}_count", "int32"), depth, ir.var(f"{name}_position")
        self.start, self.slot, self.parity = store(self._count, [], 0), self._position % depth, self._position // depth

    def advance(self) -> ir.Body:
        named = name_coordinates([self._position], [ir.load(self._count, [])], [ir.const(2 * self._depth)])
        return *named, store(self._count, [], (self._position + 1) % (2 * self._depth))


def _barriers(name: str, count: int) -> ir.Buffer:
    return ir.Buffer(name, (count,), ir.dtype("uint64"), "shared")


def _version(ring: ir.Buffer, slot: ir.Expr) -> ir.Region:
    return ir.Region(ring, (slot, ir.const(0), ir.const(0)), (1, 2), ring.static_shape[1:])


class _Roles:
    def __init__(self, kernel: ir.Kernel, product: _Product, paired: int | None, context: Context) -> None:
        self._kernel, self._product, self._paired, self._context = kernel, product, paired, context
        self._ctas, self._cta, self._resident = 1 if paired is None else 2, ir.var("cta"), ir.var("resident_ctas")
        gemm, self._rank = product.gemm, self._cta % self._ctas
        self._across = int(not gemm.transpose_b)  # the axis of B (its N) that a CTA pair splits
        share = [n // self._ctas if axis == self._across else n for axis, n in enumerate(gemm.b.shape)]
        others = ir.buffers_in(ir.rewrite(kernel.body, lambda stmt: () if stmt is product.loop else None))
        rest = {each.root for each in others if each.scope == "shared"}
        room = context.target.shared_bytes - _RESERVED_BYTES - sum(each.size * each.dtype.bits // 8 for each in rest)
        each = (gemm.a.buffer.size * gemm.a.buffer.dtype.bits + math.prod(share) * gemm.b.buffer.dtype.bits) // 8
        more, columns = stage_size(gemm)
        self.accumulators = 2 if 2 * gemm.mnk[1] + _LEAST_STAGES * columns <= COLUMNS else 1
        held = (COLUMNS - self.accumulators * gemm.mnk[1]) // columns if columns else _MOST_STAGES
        self.depth = min(room // (each + more), held, _MOST_STAGES)
        self._scales = Scales(gemm, max(self.depth, 1)) if gemm.scales else None
        shapes = (gemm.a.buffer, gemm.a.shape), (gemm.b.buffer, share)
        self._rings = [replace(tile, shape=(max(self.depth, 1), *shape)) for tile, shape in shapes]
        self._rings += self._scales.tiles if self._scales else []
        self._sums = replace(gemm.c.buffer, shape=(self.accumulators, *gemm.c.shape), scope=SCOPE)
        self._full, self._empty, self._landed = (_barriers(name, self.depth) for name in ("full", "empty", "landed"))
        self._done, self._taken = _barriers("done", self.accumulators), _barriers("taken", self.accumulators)
        self._grid = [(extent + 1) // 2 if axis == paired else extent for axis, extent in enumerate(kernel.grid)]
        most = ir.make("min", self._resident, context.options.persistent_blocks or 1 << 20)
        self._units = ir.as_expr(math.prod(self._grid))
        self._workers = ir.make("max", most // self._ctas, 1)

    def _in_place_of(self, instead: Mapping[ir.Stmt, ir.Body]) -> ir.Body:
        """Just enough of a tile's code to run each replacement wherever its statement would run."""
        kept = {**{stmt: (stmt,) for stmt in self._product.assumed}, **instead}
        return replay(self._kernel.body, lambda stmt: kept.get(stmt, ()))

    def _load(self, side: int, slot: ir.Expr) -> ir.Copy:
        copy, to = self._product.loads[side], _version(self._rings[side], slot)
        if side > 1:
            return replace(copy, dst=to, strategy=CP_ASYNC, token=LOADS)
        offsets = [self._rank * n if side and axis == self._across else 0 for axis, n in enumerate(to.shape)]
        source = replace(copy.src, origin=copy.src.at(offsets), shape=to.shape)
        return replace(copy, src=source, dst=to, strategy=TmaCopy.name, barrier=ref(self._full, [slot], ""))

    def _multiply(self, slot: ir.Expr, acc: ir.Expr, clear: ir.Expr) -> ir.Body:
        (a, b), c = (_version(ring, slot) for ring in self._rings[:2]), _version(self._sums, acc)
        gemm = replace(self._product.gemm, a=a, b=b, c=c, clear=clear, b_parts=self._ctas)
        product = OwnProduct(**vars(replace(gemm, strategy="tcgen05", token=BY_HAND)))
        return tuple(self._scales.multiply(product, slot)) if self._scales else (product,)

    def why_not(self) -> Decline | None:
        context, zero, answers = self._context, ir.const(0), list[Decline]()
        if self.depth < 2:
            return Decline("two stages do not fit")
        is_narrow = self._rings[0].dtype.bits < 8 and not self._scales
        if any(len(load.src.shape) != 2 for load in self._product.loads) or is_narrow:
            return Decline("it takes matrices, of 8 bits or more unless they have scales")
        context.shared_layouts |= {ring: context.conflict_free(ring) for ring in self._rings[:2]}

        def ask(stmt: ir.Stmt) -> None:
            if stmt in self._product.loads:
                load = self._load(self._product.loads.index(stmt), zero)
                plan = why_not_by_words(load, context) if load.token else plan_transfer(load, context, any_origin=True)
                if isinstance(plan, Decline):
                    what = "cp.async cannot load its scales" if load.token else "TMA cannot load its operands"
                    answers.append(Decline(f"{what}: {plan.reason}"))

        context.known = context.facts(self._kernel)
        rewrite_knowing(self._in_place_of({load: (load,) for load in self._product.loads}), context.known, ask)
        if answers:
            return answers[0]
        dtypes = self._rings[0].dtype, self._rings[1].dtype
        try:
            placements = {self._sums: Placement(self._sums, self._sums.dtype, 0)}
            for part in self._multiply(zero, zero, ir.const(True, "bool")):
                if isinstance(part, ir.Gemm):
                    with_offer(part, dtypes, placements, context)
        except ProgramError as refusal:
            return Decline(str(refusal.args[0]))
        return None

    def _each_tile(self, work: Iterable[ir.Stmt], is_real: ir.Var | None = None) -> ir.Stmt:
        """The persistent loop over tiles. A filler CTA repeats its peer's tile, and has `is_real` false."""
        kernel, worker, turn, unit = self._kernel, self._cta // self._ctas, ir.var("turn"), ir.var("unit")
        plane, real = self._grid[0] * self._grid[1], ir.const(True, "bool")
        panel: tuple[int, Literal["row"]] = _PANEL // (2 if self._paired == 1 else 1), "row"
        place = [*panel_coordinates(unit % plane, self._grid, panel), unit // plane]
        if (axis := self._paired) is not None:
            own = place[axis] * 2 + self._rank
            place[axis], real = ir.make("min", own, kernel.grid[axis] - 1), own < kernel.grid[axis]
        names = (
            *name_coordinates([unit], [turn * self._workers + worker], [self._units]),
            *name_coordinates(kernel.block_vars, place, kernel.grid),
            *([] if is_real is None else [ir.Let(is_real, real)]),
        )
        return ir.For(turn, (self._units - worker + self._workers - 1) // self._workers, (*names, *work), "rolled")

    def _each_stage(self, name: str, awaited: ir.Buffer, fill: Callable[[ir.Expr], Iterable[ir.Stmt]]) -> ir.Body:
        """A role that, for each step of each tile, waits on `awaited` and runs `fill(slot)`."""
        ring = _Cursor(name, self.depth)
        parity = 1 - ring.parity if awaited is self._empty else ring.parity  # parity 1 passes on a new mbarrier
        step = *ring.advance(), ir.Await(ref(awaited, [ring.slot], ""), parity), *fill(ring.slot)
        loop = self._product.loop
        body = replay(loop.body, lambda stmt: step if stmt is self._product.gemm else ())
        serial = replace(loop, body=body, stages=0, kind="rolled")
        return ring.start, self._each_tile(self._in_place_of({loop: (serial,)}))

    def _loading(self, slot: ir.Expr) -> ir.Body:
        signal = by_one_lane([ir.Arrive(ref(self._full, [slot], ""))])
        is_first = [ir.make("eq", self._rank, 0)] * (self._ctas - 1)
        return self._load(0, slot), self._load(1, slot), *when(is_first, signal)

    def _loading_scales(self, slot: ir.Expr) -> ir.Body:
        """The second arrival follows the copies' landing. The first would cover ordinary stores in their place."""
        signal = ir.Arrive(ref(self._landed, [slot], ""))
        return self._load(2, slot), self._load(3, slot), signal, replace(signal, instruction="copy_async_arrive")

    def _sorting_scales(self, slot: ir.Expr) -> ir.Body:
        assert self._scales
        return *self._scales.reorder(slot), self._tell_the_issuer(self._full, slot)

    def _tell_the_issuer(self, barriers: ir.Buffer, slot: ir.Expr) -> ir.Stmt:
        return ir.Arrive(ref(barriers, [slot], ""), block=ir.const(0) if self._ctas == 2 else None)

    def _issuing(self) -> ir.Body:
        ring, sums = _Cursor("read", self.depth), _Cursor("summed", self.accumulators)
        step, to_pair = ir.var("step"), self._ctas == 2
        iteration = (
            *ring.advance(),
            ir.Await(ref(self._full, [ring.slot], ""), ring.parity),
            *self._multiply(ring.slot, sums.slot, ir.make("eq", step, 0)),
            Commit(ref(self._empty, [ring.slot], ""), to_pair=to_pair),
        )
        work = (
            *sums.advance(),
            ir.Await(ref(self._taken, [sums.slot], ""), 1 - sums.parity),
            ir.For(step, self._product.loop.extent, iteration, "rolled"),
            Commit(ref(self._done, [sums.slot], ""), to_pair=to_pair),
        )
        tiles = self._each_tile(self._in_place_of({self._product.loop: work}))
        return when([ir.make("eq", self._rank, 0)] * to_pair, (ring.start, sums.start, tiles))

    def _finishing(self) -> ir.Body:
        product, sums, is_real = self._product, _Cursor("finished", self.accumulators), ir.var("is_real", "bool")
        wait = *sums.advance(), ir.Await(ref(self._done, [sums.slot], ""), sums.parity)
        take = ir.Copy(_version(self._sums, sums.slot), product.gemm.c, location=product.gemm.location)
        # A filler CTA waits for "done" too, so that it never gets a whole tile ahead of its peer.
        give_back = self._tell_the_issuer(self._taken, sums.slot)
        work = ir.rewrite(self._kernel.body, lambda stmt: (*wait, take, give_back) if stmt is product.loop else None)
        if self._paired is not None and (ir.value_of(self._kernel.grid[self._paired]) or 1) % 2:
            work = (ir.If(is_real, work, self._in_place_of({product.loop: (*wait, give_back)})),)
        return sums.start, self._each_tile(work, is_real)

    def kernel(self) -> ir.Kernel:
        users, ctas = self._kernel.threads, self._ctas
        warps = {"producer": self._each_stage("filled", self._empty, self._loading), "issuing warp": self._issuing()}
        counts = {self._full: 1, self._empty: 1, self._done: 1, self._taken: users * ctas}
        if self._scales:
            warps["scale loader"] = self._each_stage("fetched", self._empty, self._loading_scales)
            warps["scale sorter"] = self._each_stage("sorted", self._landed, self._sorting_scales)
            counts |= {self._landed: 2 * 32, self._full: 1 + 32 * ctas}
        helpers = tuple(ir.Role(name, users + 32 * n, 32, body) for n, (name, body) in enumerate(warps.items()))
        # Split evenly, three warpgroups get 168 registers a thread: too few for a 128-register accumulator and a busy
        # epilogue. So the added warpgroup gives registers up.
        few, many = (
            [ir.Budget(count)] * (users > LANES and self._context.options.allows("setmaxnreg")) for count in (40, 232)
        )
        roles = (
            ir.Role("epilogue", 0, users, (*many, *self._finishing())),
            ir.Role("the added warpgroup", users, LANES, (*few, ir.Fork(helpers))),
        )
        return replace(
            self._kernel,
            grid=(ir.make("min", self._workers, self._units) * ctas, ir.const(1), ir.const(1)),
            block_vars=(self._cta, ir.var("block_y"), ir.var("block_z")),
            threads=users + LANES,
            body=(*[call(CLUSTER_BARRIER, ref(self._full, [0], ""))] * (ctas - 1), ir.Fork(roles)),
            panel=None,
            min_blocks=1,
            cluster=(ctas, 1, 1),
            resident_blocks=self._resident,
            barriers={barrier: (count,) * barrier.size for barrier, count in counts.items()},
        )


class OverlappedEpilogue:
    name = "overlapped_epilogue"
    stage: Literal["program"] = "program"
    rank = 0

    def apply(self, kernel: ir.Kernel, context: Context) -> ir.Kernel | Decline | None:
        if not isinstance(product := _find(kernel, context), _Product):
            return product
        if why := _why_no_roles(kernel, context):
            return why
        sizes = [product.loop.extent > 0, *(extent >= 0 for extent in kernel.grid)]
        sizes.append(math.prod(ir.cast(extent, "int64") for extent in kernel.grid) < 1 << 30)
        if any(ir.dtype_of(extent) != "int32" for extent in kernel.grid) or not all(map(context.can_require, sizes)):
            return Decline("the loop's length differs from tile to tile, or the grid may be too large")
        paired = _paired_axis(kernel, product) if context.options.allows("two_ctas") else None
        for axis in dict.fromkeys((paired, None)):
            if not (why := (roles := _Roles(kernel, product, axis, context)).why_not()):
                break
        else:
            return why
        for condition in sizes:
            context.require(condition)
        text = f"a persistent grid: a producer warp loads by TMA, {roles.depth} deep, another issues the products"
        context.note("schedule", f"{text}, and the epilogue runs under the next tile's", product.loop.location)
        if roles.accumulators == 1:
            text = "the scales leave room for one accumulator, so the next tile waits until that is in registers"
            context.note("schedule", text, product.loop.location)
        return roles.kernel()
