"""Two forms of `T.tma_copy` for tcgen05: loads that pad FP4 to bytes, and loads that signal rank 0 of a CTA pair."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from tilecore import ir
from tilecore.errors import ProgramError
from tilecore.plugin import Context, Decline, call, when
from tilecore_cuda_common.tensor_map import PADDED_4_BITS
from tilecore_cuda_sm90.api import Started, Transfer, plan_transfer

from .issue import FLOAT4
from .own_products import kind_of
from .tensor_memory import SCOPE

_BYTE = ir.dtype("uint8")


def padded_tiles(body: ir.Body, context: Context) -> dict[ir.Buffer, ir.Buffer]:
    """Maps each FP4 tile that a product reads with a byte per element to a uint8 tile. Only TMA can fill that tile."""
    products = [stmt for stmt in ir.find(body, ir.Gemm) if stmt.c.buffer.scope == SCOPE]
    padding = [g for g in products if kind_of(g, (g.a.buffer.dtype, g.b.buffer.dtype)) not in ("mxf4", "mxf4nvf4")]
    operands = (side.buffer for gemm in padding for side in (gemm.a, gemm.b))
    twins = {tile: replace(tile, dtype=_BYTE) for tile in operands if tile.dtype == FLOAT4}
    roots = {tile.root for tile in twins}
    for stmt in ir.walk(body):
        for tile in (each.buffer for each in ir.own_accesses(stmt) if each.buffer.root in roots):
            if tile.base or not (stmt in padding or (isinstance(stmt, ir.Copy) and stmt.barrier)):
                problem = (
                    f"a product reads {tile.root.name} with a byte for each element, so only T.tma_copy can fill it"
                )
                raise ProgramError(f"{problem}, and nothing else can use it", stmt.location)
    context.shared_layouts |= {twin: context.conflict_free(twin) for twin in twins.values()}
    return twins


def is_padding(copy: ir.Copy) -> bool:
    return copy.barrier is not None and copy.src.buffer.dtype != copy.dst.buffer.dtype


@dataclass(frozen=True, eq=False)
class _PaddingTransfer(Transfer):
    @property
    def bytes(self) -> int:
        """The mbarrier counts the packed bytes that are read, which are half of the padded tile's."""
        return super().bytes // 2


def lower_padding(copy: ir.Copy, context: Context) -> ir.Body:
    """Lowers a load that pads FP4 to bytes. The boxes are planned as if the tensor had a byte per element too."""
    tensor, facts = copy.src.buffer, context.known
    as_bytes = replace(copy.src, buffer=replace(tensor, dtype=_BYTE, base=tensor.root))
    plan = plan_transfer(replace(copy, src=as_bytes), context, any_origin=True)
    if not isinstance(plan, Decline):
        steps = *plan.map.byte_strides, tensor.shape[-1], copy.src.origin[-1]
        whole = [ir.make("eq", ir.as_expr(each) % 128, 0) for each in steps]
        if plan.panel != 128 or not all(facts.proves(each) or context.require(each) for each in whole):
            plan = Decline("rows must start and end at multiples of 128 elements")
    if isinstance(plan, Decline):
        raise ProgramError(f"TMA cannot {copy.label}, with a byte for each element: {plan.reason}", copy.location)
    context.align(tensor, 32)
    padding = replace(plan.map, type_code=PADDED_4_BITS, byte_strides=tuple(n // 2 for n in plan.map.byte_strides))
    return Started(copy, _PaddingTransfer(**vars(replace(plan, map=padding))), context)()


def check_load_for_a_pair(copy: ir.Copy, context: Context) -> None:
    """Only TMA can report to the other CTA's mbarrier, so the threads cannot stand in for it."""
    is_on = context.options.allows("copy_strategies")
    plan = plan_transfer(copy, context, any_origin=True) if is_on else Decline("it is turned off")
    if isinstance(plan, Decline):
        raise ProgramError(f"TMA cannot {copy.label} for a product by two CTAs: {plan.reason}", copy.location)


def reporting_to_rank_0(body: ir.Body, barriers: Collection[ir.Buffer]) -> ir.Body:
    """Redirects the TMA loads on `barriers` to rank 0's mbarrier. Both CTAs load, so rank 0 expects twice the bytes."""

    def is_on_one(stmt: ir.Stmt, *names: str) -> bool:
        return isinstance(stmt, ir.Call) and stmt.name in names and any(b in barriers for b in ir.buffers_in([stmt]))

    def in_load(stmt: ir.Stmt) -> ir.Body | None:
        if not isinstance(stmt, ir.Call):
            return None
        if is_on_one(stmt, "mbarrier_expect_bytes"):
            rank, both = ir.var("rank"), replace(stmt, args=(stmt.args[0], ir.make("mul", stmt.args[1], 2)))
            return call("cluster_rank", result=rank), *when([ir.make("eq", rank, 0)], [both])
        return (replace(stmt, constants=(*stmt.constants[:2], "pair")),) if is_on_one(stmt, "tma_load") else None

    def change(stmt: ir.Stmt) -> ir.Body | None:
        if not (isinstance(stmt, ir.Block) and stmt.token):
            return None
        if any(is_on_one(inner, "tma_load_multicast") for inner in ir.walk([stmt])):
            raise ProgramError("beside two-CTA products, a multicast needs a T.alloc_barrier", stmt.location)
        return ir.rewrite([stmt], in_load)

    return ir.rewrite(body, change)
