"""Tiles from `T.alloc_tmem`: where their elements lie in tensor memory, and copies to and from them ("moves")."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tilecore import ir
from tilecore.errors import ProgramError
from tilecore.plugin import Context, flatten, ref, rewrite_knowing

from .statements import is_scale_copy
from .tensor_memory import LANES, SCOPE, Rows, new_tile

_FOLDS = (256, 128, 64)  # the N that one instruction can have when it has fewer than 128 rows
_BY_WARPS = "each warp follows its own vote"


@dataclass(frozen=True, eq=False)
class Placement:
    """Where a tile lies in tensor memory. Its stages, and its bands of `height` rows, take consecutive column ranges.

    A band of 64 or 32 rows is *folded* over all 128 lanes, as the MMA writes it. With 64 rows and a `width` of 128,
    lanes 0 to 63 have the columns 0 to 63, 128 to 191 and so on, and lanes 64 to 127 have the others.
    """

    tile: ir.Buffer
    dtype: ir.DType  # the stored dtype: a float accumulator is float32, whatever the tile declares
    width: int  # the N of one instruction, by which a band is folded; 0 if it is not folded

    @property
    def height(self) -> int:
        return math.gcd(self.tile.static_shape[-2], LANES)

    def _words(self, elements: Any) -> Any:
        """How many 32-bit columns of tensor memory hold `elements` elements of a row."""
        return elements // (LANES // self.height * 32 // self.dtype.bits)

    @property
    def band_words(self) -> int:
        return int(self._words(self.tile.shape[-1]))

    @cached_property
    def words(self) -> ir.Buffer:
        columns = math.prod(self.tile.static_shape[:-1]) // self.height * self.band_words
        return replace(new_tile(self.tile.name, columns), base=self.tile, location=self.tile.location)

    def column(self, indices: tuple[ir.Expr, ...]) -> Any:
        return flatten(indices[:-1], self.tile.shape[:-1]) // self.height * self.band_words + self._words(indices[-1])

    def at(self, indices: tuple[ir.Expr, ...], mode: ir.Mode) -> ir.Ref:
        return ref(self.words, [0, self.column(indices)], mode)

    def rows(self, region: ir.Region, stmt: ir.Stmt, context: Context) -> Rows:
        """How the team's threads share a region that they copy to or from registers."""
        if context.threads < LANES or not context.team.is_aligned(LANES):
            problem = f"a copy to or from {self.tile.name} takes whole warpgroups, and {context.team} are none"
            raise ProgramError(problem, stmt.location)
        m, n = region.shape
        unfolded = Rows(m, 1, 1, self.height, self.width)
        return unfolded.among(context.threads // LANES, n) or unfolded


def place_tiles(kernel: ir.Kernel, context: Context) -> dict[ir.Buffer, Placement]:
    widths: dict[ir.Buffer, list[int]] = {}
    sums = {stmt.c.buffer for stmt in ir.find(kernel.body, ir.Gemm)}
    facts = context.facts(kernel)

    def visit(stmt: ir.Stmt) -> None:
        for access in (each for each in ir.own_accesses(stmt) if each.buffer.scope == SCOPE):
            tile, region = access.buffer, access.region
            if tile.base or not (isinstance(stmt, ir.Copy | ir.Gemm) or is_scale_copy(stmt)):
                problem = f"{tile.root.name} is in tensor memory, which has no views and no single elements"
                raise ProgramError(f"{problem}; T.copy it to or from a fragment", stmt.location)
            height, rank = math.gcd(tile.static_shape[-2], LANES), len(tile.shape)
            units = [32 // tile.dtype.bits] if height == LANES else list(_FOLDS)
            rows, columns = ([*region.origin[axis:][:1], region.extents[axis]] if region else [] for axis in (-2, -1))
            units = widths.get(tile, units)
            widths[tile] = [n for n in units if all(facts.is_multiple(each, n) for each in (*columns, tile.shape[-1]))]
            is_matrix = not region or region.axes == (rank - 2, rank - 1)
            if not (is_matrix and widths[tile] and all(facts.is_multiple(each, height) for each in rows)):
                need = f"of one stage, with rows in multiples of {height} and columns in multiples of {units[-1]}"
                raise ProgramError(f"{tile.name} is in tensor memory, so it takes slices {need}", stmt.location)

    rewrite_knowing(kernel.body, facts, visit)
    return {
        tile: Placement(
            tile,
            ir.dtype("float32") if tile in sums and tile.dtype.is_float else tile.dtype,
            fitting[0] if tile.static_shape[-2] % LANES else 0,
        )
        for tile, fitting in widths.items()
    }


def _ends(copy: ir.Copy) -> tuple[ir.Region, ir.Region]:
    """The copy's two regions, with the one in tensor memory first."""
    return (copy.src, copy.dst) if copy.src.buffer.scope == SCOPE else (copy.dst, copy.src)


def is_move(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Copy) and _ends(stmt)[0].buffer.scope == SCOPE


def with_fragment(copy: ir.Copy, placements: dict[ir.Buffer, Placement], context: Context) -> list[ir.Stmt]:
    """Makes a move's other end a whole fragment in the layout of tcgen05.ld and st, through a temporary if needed."""
    region, other = _ends(copy)
    placement, fragment = placements[region.buffer], other.buffer
    layout = placement.rows(region, copy, context).layout(region.shape[1])
    form = fragment.scope, fragment.shape, fragment.dtype, fragment.base, context.layouts.get(fragment, layout)
    if form == ("fragment", region.shape, placement.dtype, None, layout):
        context.layouts[fragment] = layout
        return [copy]
    held = ir.Buffer(f"{region.buffer.name}_held", region.shape, placement.dtype, "fragment", location=copy.location)
    halves = replace(copy, dst=ir.Region.whole(held)), replace(copy, src=ir.Region.whole(held))
    return [each for half in halves for each in (with_fragment(half, placements, context) if is_move(half) else [half])]


def lower_move(copy: ir.Copy, placements: dict[ir.Buffer, Placement], context: Context) -> ir.Stmt:
    region, other = _ends(copy)
    placement = placements[region.buffer]
    place = placement.words, placement.column(region.origin), placement.band_words
    move = placement.rows(region, copy, context).move(other.buffer, *place, context, inward=region is copy.dst)
    return replace(move, location=copy.location)


def with_votes_sealed(body: ir.Body) -> ir.Body:
    """Wraps each branch on a warp vote that holds a move in a Block, so that no barrier is placed inside it.

    Warps may disagree on such a branch, so it cannot hold a barrier. Attention uses it to rescale the accumulator only
    in warps that vote for that, which works because the hardware fixes each warp's rows of tensor memory.
    """
    voted: set[ir.Var] = set()

    def follows_votes(expr: ir.Expr) -> bool:
        return not ir.loads_in(expr) and set() < ir.free_vars(expr) <= voted

    def change(stmt: ir.Stmt) -> Iterable[ir.Stmt] | None:
        if isinstance(stmt, ir.Call) and stmt.name == "ballot" and ir.value_of(stmt.args[0]) == 0xFFFFFFFF:
            voted.update(ir.defined_by(stmt))
        elif isinstance(stmt, ir.Let) and follows_votes(stmt.value):
            voted.add(stmt.var)
        elif isinstance(stmt, ir.If) and follows_votes(stmt.condition) and any(map(is_move, ir.walk([stmt]))):
            return [ir.Block(_BY_WARPS, (stmt,), location=stmt.location)]
        return None

    return ir.rewrite(body, change)


def check_sealed_votes(body: ir.Body) -> None:
    blocks = (stmt for stmt in ir.find(body, ir.Block) if stmt.label == _BY_WARPS)
    for stmt in ir.walk(blocks):
        publishes = any(each.writes and each.buffer.scope in ("shared", "global") for each in ir.own_accesses(stmt))
        if publishes or isinstance(stmt, ir.Gemm | ir.Reduce | ir.Barrier | ir.Jump):
            problem = "under a warp's vote, a warp can only update its own rows of tensor memory and of fragments"
            raise ProgramError(f"{problem}, and this needs the whole team", stmt.location)
