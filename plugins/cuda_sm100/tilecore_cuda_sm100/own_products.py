"""Products into tiles from `T.alloc_tmem`, with their scale copies and commits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilecore import ir
from tilecore.errors import ProgramError
from tilecore.plugin import Background, Context, Operand, ProductOffer, call, when
from tilecore_cuda_sm90.api import ASYNC_PROXY_FENCE, SharedMatrix, by_one_lane

from .issue import FLOAT4, TYPES, Shape
from .own_tiles import Placement
from .statements import BY_HAND, COPY_SCALES, Commit, OwnProduct, cta_group, is_scale_copy
from .tensor_memory import FENCE_AFTER, LANES, SCOPE, Queue

Placements = Mapping[ir.Buffer, Placement]


def kind_of(gemm: ir.Gemm, dtypes: tuple[str, str]) -> str | None:
    """The tcgen05.mma kind, or None. FP4 by FP4 stays packed only with a scale per 16 or 32; else it is padded."""
    blocks = gemm.blocks if isinstance(gemm, OwnProduct) else ()
    if dtypes == (FLOAT4, FLOAT4) and blocks in ((32, 32), (16, 16)):
        return "mxf4" if blocks[0] == 32 else "mxf4nvf4"
    kinds = {"f8f6f4" if each == FLOAT4 else TYPES[each][0] if each in TYPES else "" for each in dtypes}
    return "mx" * bool(blocks) + min(kinds) if len(kinds) == 1 and all(kinds) else None


def with_offer(gemm: ir.Gemm, dtypes: tuple[str, str], placements: Placements, context: Context) -> ir.Gemm:
    """Attaches a tcgen05 lowering to the product, or raises: no other instruction accumulates in tensor memory."""
    (m, n, k), acc, facts, ctas = gemm.mnk, placements[gemm.c.buffer], context.known, gemm.b_parts

    def require(holds: object, need: str) -> None:
        if not holds:
            raise ProgramError(f"a product into {gemm.c.buffer.name}, in tensor memory, needs {need}", gemm.location)

    require(not gemm.metadata, "a dense A; a sparse product accumulates in a fragment")
    require(isinstance(gemm, OwnProduct) or not gemm.scales, "its scales there too, as T.tcgen05_gemm_blockscaled has")
    kind = kind_of(gemm, dtypes) or ""
    require(kind and acc.dtype.bits == 32, f"other dtypes than {dtypes[0]} by {dtypes[1]} into {acc.dtype}")
    require(kind != "i8" or "tcgen05.i8" in context.target.features, f"floats on {context.target.name}")
    require(kind != "tf32" or context.options.tf32 or gemm.asks_tf32, "TF32 for float32, and that is turned off")
    require(context.team.is_made_of(32), f"whole warps, unlike {context.team}")
    require(gemm.b.buffer.scope == "shared", "B in shared memory")
    if gemm.a.buffer.scope != "shared":
        is_plain = gemm.a.buffer.scope == SCOPE and placements[gemm.a.buffer].dtype == dtypes[0]
        require(is_plain and not gemm.transpose_a, "A in shared memory, or untransposed and no product's 16-bit sum")
    if gemm.scales or gemm.a.buffer.scope != "shared":
        require(acc.height == LANES, "rows in multiples of 128, with scales or with A in tensor memory")
        require(gemm.a.buffer.scope == "shared" or not placements[gemm.a.buffer].width, "such rows in A too")
    require(ctas == 1 or (acc.height > 32 and n <= 256), "64 rows or more, and 256 columns or fewer, for two CTAs")

    def is_addressable(region: ir.Region, k_major: bool, span: int, dtype: str) -> bool:
        if region.buffer.scope == SCOPE:
            return facts.is_multiple(region.origin[-1], 256 // region.buffer.dtype.bits)
        may_turn = ir.dtype(dtype).bits in (8, 16)
        return (k_major or may_turn) and SharedMatrix.of(region, k_major, context).is_addressable(span, facts)

    def fits(width: int) -> bool:
        is_cut_well = width == n or (ctas == 1 and (width % LANES == 0 or not gemm.scales))
        return n % width == 0 and width % (16 * ctas) == 0 and is_cut_well

    widths = list(filter(fits, [acc.width] if acc.width else range(256, 0, -16)))
    require(widths and facts.is_multiple(gemm.c.origin[-1], 16), f"columns in multiples of {16 * ctas}, in one piece")
    shape = Shape(kind, dtypes, widths[0], acc.height, ctas)
    require(k % shape.depth == 0, f"K in multiples of {shape.depth}")
    if isinstance(gemm, OwnProduct) and gemm.k_start is not None:
        require(facts.is_multiple(gemm.k_start, shape.depth), f"k_start in multiples of {shape.depth}")
    widths = [width for width in widths if is_addressable(gemm.b, gemm.transpose_b, width // ctas, dtypes[1])]
    need = "in the compiler's layout, from a multiple of 8 rows and 32 bytes, and with K last unless of 8 or 16 bits"
    require(is_addressable(gemm.a, not gemm.transpose_a, acc.height, dtypes[0]), f"{gemm.a.buffer.name} {need}")
    require(widths, f"{gemm.b.buffer.name} {need}")
    shape = replace(shape, width=widths[0])
    context.note("product", f"{m}x{n}x{k} by tcgen05 ({shape}{', by two CTAs' * (ctas - 1)})", gemm.location)
    as_it_is = Operand()
    offer = ProductOffer(0, as_it_is, as_it_is, as_it_is, _Lowering(shape, placements), str(shape), Background())
    return replace(gemm, offer=offer)


@dataclass(frozen=True, eq=False)
class _Lowering:
    shape: Shape
    placements: Placements

    def _at(self, region: ir.Region, row: Any, column: Any, mode: ir.Mode) -> ir.Ref:
        return self.placements[region.buffer].at(region.at((row, column)), mode)

    def __call__(self, gemm: ir.Gemm, context: Context) -> ir.Body:
        def scales(side: int, row: Any, k: Any) -> tuple[ir.Ref, Any]:
            assert isinstance(gemm, OwnProduct)
            return self._at(gemm.scales[side], 0, row // 32, "r"), (gemm.k_start + k) // gemm.blocks[side] % 4

        code = self.shape.issue(
            gemm,
            context,
            lambda row, column: self._at(gemm.c, row, column, "rw"),
            lambda row, k: self._at(gemm.a, row, k, "r"),
            scales,
        )
        if gemm.token:
            return (_started(gemm.label, code, gemm, context),)
        queue = Queue.of(context)
        block = queue.issue(gemm, code, self.shape.queue)
        if context.options.automatic_barriers:
            return (block,)
        return replace(block, body=(*block.body, *queue.wait(0)), token=None), ir.Barrier(location=gemm.location)


def _started(label: str, code: Iterable[ir.Stmt], like: ir.Stmt, context: Context) -> ir.Block:
    body = when(context.among_first(32), (FENCE_AFTER, *by_one_lane(code)))
    return ir.Block(label, body, BY_HAND, ASYNC_PROXY_FENCE, location=like.location)


def _require_warps(stmt: ir.Stmt, context: Context) -> None:
    if not context.team.is_made_of(32):
        raise ProgramError(f"a tcgen05 operation takes whole warps, unlike {context.team}", stmt.location)


def lower_scale_copies(loop: ir.Parallel, placements: Placements, context: Context) -> ir.Stmt:
    _require_warps(loop, context)
    code: list[ir.Stmt] = []
    copy: Any
    for copy in loop.body:
        (target, source), word = copy.args, ir.var("scales_descriptor", "uint32")
        if source.buffer.root in context.index_maps:
            raise ProgramError(f"the scales in {source.buffer.name} cannot have a T.Layout", loop.location)
        there = placements[target.buffer].at(target.indices, "w")
        code += [call("matrix_descriptor", source, constants=[0], result=word)]
        code += [call(COPY_SCALES, there, word, constants=copy.constants)]
    return _started(loop.label, code, loop, context)


def lower_commit(commit: Commit, context: Context) -> ir.Stmt:
    _require_warps(commit, context)
    form = "_to_pair" if commit.to_pair else "_in_pair" if cta_group(context.source) == 2 else ""
    arrival = by_one_lane([replace(commit, instruction=f"tcgen05_commit{form}")])
    return ir.Block("", when(context.among_first(32) * (not commit.by_each_warp), arrival), location=commit.location)


def after_its_warp(stmt: ir.Stmt, context: Context) -> ir.Body:
    """Puts a warp sync before a statement that only arrives. If one lane arrives, all must have finished reading."""
    leaves = [inner for inner in ir.walk([stmt]) if not ir.bodies_of(inner)]
    only_arrives = leaves and all(type(leaf) is ir.Arrive for leaf in leaves)
    return (call("sync_warp"), stmt) if only_arrives and context.team.is_made_of(32) else ()


def without_unsafe_stages(loop: ir.For, context: Context) -> ir.For:
    """Turns off pipelining unless each iteration awaits its products: later loads would overwrite their operands."""
    is_open, signalled = False, set[ir.Buffer]()
    for stmt in loop.body:
        for inner in ir.walk([stmt]):
            if isinstance(inner, OwnProduct) or is_scale_copy(inner):
                is_open, signalled = True, set()
            elif isinstance(inner, Commit):
                signalled.add(inner.barrier.buffer)
        if isinstance(stmt, ir.Await) and stmt.barrier.buffer in signalled and stmt.barrier.buffer.size == 1:
            is_open = False
    if is_open:
        context.note("schedule", "the loop is not pipelined: its products may outlast an iteration", loop.location)
    return replace(loop, stages=0) if is_open else loop


def with_operands_freed(body: ir.Body, kernel: ir.Kernel) -> ir.Body:
    """Lets the epilogue reuse the operands' shared memory, once the whole block has waited for the last product.

    It looks for a top-level wait on an mbarrier whose only arrival is a single commit, outside any loop, that follows
    all products and scale copies and is in the same role as they are.
    """
    statements = list(ir.walk(body))
    started = [stmt for stmt in statements if isinstance(stmt, OwnProduct) or is_scale_copy(stmt)]
    repeated = set(ir.walk(ir.find(body, ir.For, ir.While)))
    roles = {inner: role for role in ir.find(body, ir.Role) for inner in ir.walk(role.body)}
    loads = ir.find(body, ir.Copy)
    for at, wait in enumerate(body):
        if not (started and isinstance(wait, ir.Await) and ir.value_of(wait.parity) == 0):
            continue
        array, later = wait.barrier.buffer, {buffer.root for buffer in ir.buffers_in(body[at + 1 :])}
        users = [stmt for stmt in statements if any(each.buffer is array for each in ir.own_accesses(stmt))]
        commit, *others = [stmt for stmt in users if not isinstance(stmt, ir.Await)] or [wait]
        if others or not isinstance(commit, Commit) or commit in repeated or kernel.barriers[array] != (1,):
            continue
        if {roles.get(stmt) for stmt in (*started, commit)} != {roles.get(commit)}:
            continue
        if statements.index(started[-1]) < statements.index(commit) < statements.index(wait):
            loading = {load.dst.buffer.root for load in loads if load.barrier and load.barrier.buffer in later}
            tiles = {buffer.root: None for buffer in ir.buffers_in(started) if buffer.scope == "shared"}
            frees = tuple(tile for tile in tiles if tile not in later | loading)
            return (*body[: at + 1], ir.Block("the operands are free", (ir.Barrier(),), frees=frees), *body[at + 1 :])
    return body
