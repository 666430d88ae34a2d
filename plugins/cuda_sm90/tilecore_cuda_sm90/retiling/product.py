"""Recognises a GEMM in which the tile is only a hint.

Each dimension of an on-chip tile, and each variable of a parallel loop, must run along the product's rows or its
columns: its *axis*, 0 or 1. A block index may appear only as in `row * 128 + i`. Each element of an output then depends
on its own coordinates alone, and any tiles that cover the outputs give the same values.

Where that holds along only one axis, the other is *pinned*. A mixture of experts looks up each row of tiles in a table,
for example. The pinned axis's block index then counts as a batch, whose tiles may be divided, but not merged.

A dynamic extent of the grid either covers the rows or the columns, or it is the *count* of one batch. A product is
*open* if two such extents are dynamic, or its loop's is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilecore import ir
from tilecore.plugin import Context, Decline, is_same, with_names_written_out

from ..wgmma import ROWS, WARPGROUP

MOST_SIDE = 256  # of any new tile
MOST_DYNAMIC, MOST_OPEN = 8192, 1 << 17  # a dynamic size is retiled only up to this value; and in an open product
_MOST_NODES = 64  # of an index that is written out in place of its name
_MOST_INDEX = 1 << 30
_MAY_BE_UNDEFINED = ("floordiv", "floormod", "div", "mod", "shl", "shr")
_OPERANDS = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "uint8")
_NEEDS_SIZES = "each dynamic extent must count the tiles of the rows, of the columns or of K, or one batch"

Place = Any  # a loop's variable, or a (tile, dimension)


@dataclass(frozen=True)
class Side:
    """The load of A or B."""

    copy: ir.Copy
    is_k_major: bool  # K is the tile's last dimension

    @property
    def dimensions(self) -> tuple[int, ...]:
        """The tensor's dimensions along the product's rows (for B, its columns), and along K."""
        return self.copy.src.axes[:: 1 if self.is_k_major else -1]


@dataclass(frozen=True)
class Product:
    kernel: ir.Kernel
    before: ir.Body
    loop: ir.For
    sides: tuple[Side, Side]
    gemm: ir.Gemm
    after: ir.Body
    blocks: tuple[ir.Var, ir.Var]  # the block indices that count tiles down and across
    axes: dict[Place, int]
    extents: tuple[int, int] = (0, 0)  # the rows and columns that the outputs have
    dynamic: dict[int, ir.Var] = field(default_factory=dict)  # the dynamic sizes by axis; `extents` has a limit
    trips: ir.Expr | None = None  # the loop's extent if it is dynamic; `loop` has a limit
    most: int = MOST_DYNAMIC  # the greatest dynamic size for which the proof holds
    pinned: int | None = None  # along this axis, `extents` is that of the program's tile
    guard: ir.Let | None = None  # in `before`, after nothing but Lets: what follows it runs only if it is true
    count: tuple[ir.Var, ir.Expr] | None = None  # a batch's block index and its dynamic extent; the grid has a limit

    def with_count(self, limit: int) -> Product:
        """The product of the calls whose count is `limit` or less."""
        assert self.count
        x, y, z = map(ir.as_expr, (_grid(self.kernel) | {self.count[0]: limit}).values())
        return replace(self, kernel=replace(self.kernel, grid=(x, y, z)))

    def up_to(self, limit: int) -> Product:
        """The product of the calls whose dynamic size is `limit` or less."""
        (axis,) = self.dynamic
        return replace(self, extents=(self.extents[0], limit) if axis else (limit, self.extents[1]))

    @property
    def is_open(self) -> bool:
        return self.most == MOST_OPEN

    @cached_property
    def length(self) -> int:
        """The extent of K that the loop covers."""
        return int(ir.value_of(self.loop.extent) * self.gemm.mnk[2])

    @cached_property
    def operand_bytes(self) -> float:
        """The bytes of A and B that are read. A batch may use one tensor many times."""
        used = (math.prod(self.batch.values()) * extent * self.length for extent in self.extents)
        whole = (math.prod(ir.value_of(n) or math.inf for n in side.copy.src.buffer.shape) for side in self.sides)
        return float(sum(map(min, used, whole)) * self.gemm.a.buffer.dtype.bytes)

    @cached_property
    def output_bytes(self) -> int:
        outputs = (root for root in ir.roots_written(self.after) if root.scope == "global")
        bits = sum(tensor.dtype.bits for tensor in outputs)
        return math.prod(self.extents) * math.prod(self.batch.values()) * bits // 8

    @cached_property
    def batch(self) -> dict[ir.Var, int]:
        """The other block indices, with their extents."""
        return {var: extent for var, extent in _grid(self.kernel).items() if var not in set(self.blocks)}

    @cached_property
    def straddles(self) -> list[ir.Expr]:
        """For A and B, the condition that most rows of its boxes cross a cache line."""
        tensors = [side.copy.src.buffer for side in self.sides]
        return [ir.make("ne", ir.as_expr(each.element_strides[-2] % (64 // each.dtype.bytes)), 0) for each in tensors]

    @cached_property
    def straddles_lines(self) -> bool:
        """Whether that is known of either."""
        return any(ir.value_of(ir.Facts().simplify(each)) for each in self.straddles)

    @cached_property
    def ends_with_k(self) -> bool:
        """Whether a longer loop is known to add only zeros."""
        return bool(ir.value_of(ir.Facts().simplify(self.ends_within(ir.const(self.length, "int64")))))

    def ends_within(self, length: ir.Expr) -> ir.Expr:
        """The condition that both operands end within that much of K."""
        ends = []
        for side in self.sides:
            source, along = side.copy.src, side.dimensions[1]
            start = ir.substitute(source.origin[along], {self.loop.var: 0})
            ends.append(ir.make("le", ir.cast(ir.as_expr(source.buffer.shape[along]), "int64"), length))
            if not _equal(start, 0):
                return ir.const(0, "bool")
        return ir.all_of(ends)

    def axes_of(self, tile: ir.Buffer) -> tuple[int, ...]:
        return tuple(self.axes[tile, dimension] for dimension in range(len(tile.shape)))


def _grid(kernel: ir.Kernel) -> dict[ir.Var, int]:
    return dict(zip(kernel.block_vars, map(ir.value_of, kernel.grid), strict=True))


def _equal(left: ir.Expr, right: ir.Expr | int) -> bool:
    return is_same(left, ir.cast(ir.as_expr(right), ir.dtype_of(left)))


def _unstaged(body: ir.Body) -> ir.Body:
    """Joins `acc -> staged -> out` into one copy, where nothing else uses the shared tile."""
    match body:
        case (*rest, ir.Copy(dst=middle) as first, ir.Copy(src=staged, dst=out) as second):
            is_plain = middle.buffer is staged.buffer and middle.is_whole and staged.is_whole
            if is_plain and staged.buffer.dtype == out.buffer.dtype and staged.buffer not in ir.buffers_in(rest):
                return *rest, replace(second, src=first.src)
    return body


def _is_plain(stmt: ir.Stmt) -> bool:
    """Whether a statement outside the main loop only names values, copies whole tiles, or works element by element."""
    if any(each.scope not in ("global", "shared", "fragment") for each in ir.buffers_in([stmt])):
        return False
    if isinstance(stmt, ir.Copy):
        tiles = [side for side in (stmt.src, stmt.dst) if side.buffer.scope != "global"]
        is_whole = all(side.is_whole and side.shape == side.buffer.shape for side in tiles)
        return bool(tiles) and is_whole and not (stmt.strategy or stmt.hints or stmt.var is not None)
    if isinstance(stmt, ir.Parallel):
        is_simple = all(isinstance(each, ir.Let | ir.If | ir.Store) for each in ir.walk(stmt.body))
        return is_simple and not (stmt.thread_map or stmt.hints)
    return isinstance(stmt, ir.Let)


def _as_loop(stmt: ir.Stmt) -> ir.Parallel:
    """The loop that a plain statement stands for."""
    if isinstance(stmt, ir.Parallel):
        return stmt
    if not isinstance(stmt, ir.Copy):
        return ir.Parallel((), (), (stmt,))
    position = tuple(ir.var("i") for _ in stmt.src.shape)
    source, to = (side.at(position) if side.buffer.scope == "global" else position for side in (stmt.src, stmt.dst))
    return ir.Parallel(position, stmt.src.shape, (ir.Store(stmt.dst.buffer, to, ir.load(stmt.src.buffer, source)),))


def _find_axes(loops: Sequence[ir.Parallel], acc: ir.Buffer) -> dict[Place, int] | None:
    """Spreads the accumulator's axes to all tiles and loops. None unless each element is used by its own iteration."""
    links: list[tuple[Place, Place]] = []
    for loop in loops:
        for access in (each for each in ir.accesses([loop]) if each.buffer.scope != "global"):
            indices, tile = access.indices or (), access.buffer
            is_own = all(ir.op_of(index) == "var" for index in indices) and set(indices) <= set(loop.vars)
            if tile.base or not is_own or not 0 < len(set(indices)) == len(tile.shape):
                return None
            if access.writes and len(indices) < len(loop.vars):
                return None
            links += [((tile, dimension), index) for dimension, index in enumerate(indices)]
    axes: dict[Place, int] = {(acc, 0): 0, (acc, 1): 1}
    while found := {b: axes[a] for link in links for a, b in (link, link[::-1]) if a in axes and b not in axes}:
        axes |= found
    if not all(a in axes and axes[a] == axes[b] and a[0].shape[a[1]] == acc.shape[axes[a]] for a, b in links):
        return None
    for loop in loops:
        own = {axes.get(var): ir.value_of(extent) for var, extent in zip(loop.vars, loop.extents, strict=True)}
        if len(own) < len(loop.vars) or any(axis is None or n != acc.shape[axis] for axis, n in own.items()):
            return None
    return axes


class _Coordinates:
    """Rewrites expressions in the coordinates of the whole product: `row * 128 + i` becomes `m`."""

    def __init__(self, product: Product) -> None:
        self._product, self._sides = product, product.gemm.mnk[:2]
        self.whole, self._facts, grid = (ir.var("m"), ir.var("n")), ir.Facts(), _grid(product.kernel)
        self._always = ir.Facts()  # what holds past `product.most` too, where the loads are still clipped
        self.covered = [grid.get(block, 1) * side for block, side in zip(product.blocks, self._sides, strict=True)]
        for var, extent in *product.batch.items(), *zip(self.whole, (n + MOST_SIDE for n in self.covered), strict=True):
            self._facts.bind_range(var, extent)
            is_count = product.count and ir.same(var, product.count[0])
            if not is_count and not any(var is self.whole[axis] for axis in product.dynamic):
                self._always.bind_range(var, extent)

    def of(self, expr: ir.Expr, axes: dict[ir.Var, int]) -> ir.Expr:
        values = {var: self.whole[axis] for var, axis in axes.items()}
        return self._always.simplify(ir.substitute(expr, {**dict.fromkeys(self._product.blocks, 0), **values}))

    def suffice_for(self, expr: ir.Expr, axes: dict[ir.Var, int]) -> bool:
        """Whether `expr` depends on the tile and on the place in it only through those coordinates."""
        blocks, grid = self._product.blocks, _grid(self._product.kernel)
        moving = [var for var, axis in axes.items() if axis != self._product.pinned]
        if ir.free_vars(expr).isdisjoint([*blocks, *moving]):
            return True
        if ir.op_of(expr) == "load" and ir.buffer_of(expr).scope != "global":
            return True
        if ir.is_index_arithmetic(expr) and ir.dtype_of(expr).is_integer:
            moved = {var: var + blocks[a] * self._sides[a] for var, a in axes.items() if grid.get(blocks[a], 1) > 1}
            if _equal(expr, ir.substitute(ir.substitute(expr, dict.fromkeys(blocks, 0)), moved)):
                # New tiles may reach further past the end than the program's, where nothing was proved of overflow.
                parts = (each for each in ir.subexpressions(self.of(expr, axes)) if ir.dtype_of(each).is_integer)
                return all(abs(bound) < _MOST_INDEX for each in parts for bound in self._facts.bounds(each))
        return ir.op_of(expr) != "var" and all(self.suffice_for(each, axes) for each in ir.operands(expr))


def _is_only_scattered(tensor: ir.Buffer, axis: int, product: Product, loops: Sequence[ir.Parallel]) -> bool:
    """Whether nothing reads the tensor, and only one loop writes it, which runs along that axis."""
    loop, *others = (each for each in loops if tensor.root in ir.roots_written([each]))
    return not others and axis in map(product.axes.get, loop.vars) and tensor.root not in ir.roots_read(loops)


def _output_extents(product: Product, loops: Sequence[ir.Parallel]) -> tuple[int, int] | Decline:
    """The rows and columns of the outputs, if the tiles cover them, and nothing shows where one tile ends."""
    coordinates, written = _Coordinates(product), ir.roots_written(product.kernel.body)
    places: dict[ir.Buffer, tuple[ir.Buffer, list[ir.Expr]]] = {}
    for loop in loops:
        axes = {var: product.axes[var] for var in loop.vars}
        for stmt in ir.walk(loop.body):
            is_on_chip = isinstance(stmt, ir.Store) and stmt.buffer.scope != "global"
            exprs = [stmt.value] if isinstance(stmt, ir.Store) and is_on_chip else ir.exprs_of(stmt)
            if not all(coordinates.suffice_for(expr, axes) for expr in exprs):
                return Decline("a value depends on where the tiles begin")
        for access in (a for a in ir.accesses([loop]) if a.buffer.scope == "global" and a.buffer.root in written):
            indices = [coordinates.of(index, axes) for index in access.indices or ()]
            tensor, first = places.setdefault(access.buffer.root, (access.buffer, indices))
            if tensor is not access.buffer or not all(map(_equal, first, indices)):
                return Decline(f"{tensor.name} is written, and used at two places")
    extents = [0, 0]
    for (tensor, indices), axis in ((each, axis) for each in places.values() for axis in (0, 1)):
        sizes = (size for size, at in zip(tensor.shape, indices, strict=True) if _equal(at, coordinates.whole[axis]))
        size = next(sizes, 0)
        if axis in product.dynamic:  # the tensor's end stops the blocks that were added
            size = product.most if _equal(product.dynamic[axis], size) else 0
        if axis == product.pinned:  # the CTAs that divide a tile must not meet at one element
            size, along = coordinates.covered[axis], coordinates.whole[axis]
            is_own = any(_equal(at, ir.substitute(at, {along: 0}) + along) for at in indices)
            if not (is_own or _is_only_scattered(tensor, axis, product, loops)):
                return Decline(f"the rows or columns of a tile share elements of {tensor.name}")
        size = ir.value_of(size)
        if not size or size > coordinates.covered[axis] or tensor.strides or tensor.base:
            return Decline(f"the tiles do not cover all of {tensor.name}")
        extents[axis] = max(extents[axis], size)
    for axis, side in enumerate(product.sides):
        source, place, step = side.copy.src, ir.var("i"), product.loop.var
        for dimension, index in enumerate(source.origin):
            stride = source.shape[side.is_k_major] * (dimension == side.dimensions[1])
            steps_evenly = _equal(index, ir.substitute(index, {step: 0}) + step * stride)
            index = ir.substitute(index, {step: 0}) + place * (dimension == side.dimensions[0])
            if source.buffer.root in written or not (steps_evenly and coordinates.suffice_for(index, {place: axis})):
                return Decline(f"the tiles of {source.buffer.name} do not follow the grid and the loop")
    return (extents[0], extents[1]) if places else Decline("it has no output")


def _is_for_tma(side: Side, context: Context) -> bool:
    source, tile = side.copy.src, side.copy.dst.buffer
    if not _is_plain(side.copy) or source.buffer.scope != "global" or tile.scope != "shared" or tile.base:
        return False
    strides, per_chunk = source.buffer.element_strides, 16 // max(tile.dtype.bytes, 1)
    is_dense = source.axes[-1] == len(strides) - 1 and ir.value_of(strides[-1]) == 1 and len(source.axes) == 2
    is_aligned = all(context.known.is_multiple(each, per_chunk) for each in (*strides[:-1], source.origin[-1]))
    has_type = tile.dtype == source.buffer.dtype and tile.dtype in _OPERANDS and (side.is_k_major or per_chunk == 8)
    return is_dense and is_aligned and has_type and context.can_align(source.buffer)


def _by_size(extent: ir.Expr, most: int) -> Any:
    """An extent where its dynamic sizes are 1, 2 and so on to `most`."""
    with np.errstate(divide="ignore"):  # the program may never be called with such sizes
        return ir.evaluate(extent, dict.fromkeys(ir.free_vars(extent), np.arange(1, most + 1)))


def _with_constant_grid(kernel: ir.Kernel, dynamic: dict[ir.Var, ir.Expr], most: int) -> ir.Kernel:
    """The kernel with the grid of a call whose dynamic sizes are `most`."""
    limits = {var: ir.as_expr(int(_by_size(extent, most)[-1])) for var, extent in dynamic.items()}
    x, y, z = (limits.get(var, extent) for var, extent in zip(kernel.block_vars, kernel.grid, strict=True))
    return replace(kernel, grid=(x, y, z))


def _size_covered(extent: ir.Expr, side: int, most: int) -> ir.Var | None:
    """The dynamic size, if the extent counts the tiles that cover it."""
    size, *more = ir.free_vars(extent)
    return size if not more and np.all(_by_size(extent, most) == np.arange(most) // side + 1) else None


def _is_known_at_launch(expr: ir.Expr, kernel: ir.Kernel) -> bool:
    inner = {*kernel.block_vars, kernel.thread_var, *(stmt.var for stmt in ir.find(kernel.body, ir.Let))}
    # The host has no value for a division by 0 or a negative shift, which a guard may keep the kernel from.
    risky = (each for each in ir.subexpressions(expr) if ir.op_of(each) in _MAY_BE_UNDEFINED)
    is_defined = all((ir.value_of(ir.operands(each)[1]) or 0) > 0 for each in risky)
    return ir.is_index_arithmetic(expr) and is_defined and ir.free_vars(expr).isdisjoint(inner)


def _unguarded(body: ir.Body) -> tuple[ir.Body, ir.Let | None]:
    """Takes the body out of an `if` that skips whole tiles, and names the condition."""
    match body:
        case (*names, ir.If(otherwise=()) as branch) if all(isinstance(stmt, ir.Let | ir.Assume) for stmt in names):
            guard = ir.Let(ir.var("is_wanted", "bool"), branch.condition, location=branch.location)
            return (*names, guard, *branch.then), guard
    return body, None


def _readings(product: Product, dynamic: dict[ir.Var, ir.Expr]) -> list[Product]:
    """The ways to pin an axis and to account for the grid's dynamic extents, from the one that allows most."""
    ways = []
    for pinned in None, 0, 1:
        down, across = (ir.var("only") if axis == pinned else var for axis, var in enumerate(product.blocks))
        sides = [(axis, var) for axis, var in enumerate((down, across)) if var in dynamic]
        sizes = {axis: _size_covered(dynamic[var], product.gemm.mnk[axis], product.most) for axis, var in sides}
        if any(size is None for size in sizes.values()):
            continue
        way = replace(product, blocks=(down, across), pinned=pinned, dynamic=sizes)
        match [(var, extent) for var, extent in dynamic.items() if var in way.batch]:
            case []:
                ways.append(way)
            case [count] if ir.dtype_of(count[1]) == "int32":
                ways.append(replace(way, count=count).with_count(MOST_DYNAMIC))
    return sorted(ways, key=lambda way: way.count is not None)


def _with_extents(product: Product, loops: Sequence[ir.Parallel], dynamic: dict[ir.Var, ir.Expr]) -> Product | Decline:
    """The product with its extents, and with an axis pinned if it must be."""
    refusals = []
    for tried in _readings(product, dynamic):
        if not isinstance(extents := _output_extents(tried, loops), Decline):
            return replace(tried, extents=extents)
        refusals.append(extents)
    return refusals[0] if refusals else Decline(_NEEDS_SIZES)


def find_product(kernel: ir.Kernel, context: Context) -> Product | Decline | None:
    """None for a kernel that is not one pipelined loop of a product and the loads of its operands."""
    loops = [stmt for stmt in _unguarded(kernel.body)[0] if isinstance(stmt, ir.For) and stmt.stages]
    if len(loops) != 1 or sum(isinstance(stmt, ir.Gemm) for stmt in ir.walk(kernel.body)) != 1:
        return None
    dynamic = {var: extent for var, extent in zip(kernel.block_vars, kernel.grid, strict=True) if ir.free_vars(extent)}
    single = {var: 0 for var, extent in _grid(kernel).items() if extent == 1 and var not in dynamic}
    body = with_names_written_out(ir.substitute_in(kernel.body, single), _MOST_NODES)
    body = ir.rewrite(body, lambda stmt: () if isinstance(stmt, ir.Assume) else None)  # may hold only for its own tiles
    body, guard = _unguarded(body)
    at, loop = next((at, stmt) for at, stmt in enumerate(body) if isinstance(stmt, ir.For) and stmt.stages)
    *copies, gemm = loop.body or (None,)
    loads = {copy.dst.buffer: copy for copy in copies if isinstance(copy, ir.Copy)}
    if not isinstance(gemm, ir.Gemm):
        return None
    operands = [region.buffer for region in (gemm.a, gemm.b, gemm.metadata) if region]
    if not len(copies) == len(loads) == len(operands) or {*loads} != {*operands}:
        return None
    if gemm.metadata and loads[gemm.metadata.buffer].src.buffer.root in ir.roots_written(kernel.body):
        return None
    sides = Side(loads[gemm.a.buffer], not gemm.transpose_a), Side(loads[gemm.b.buffer], gemm.transpose_b)
    acc, rest = gemm.c.buffer, (*body[:at], *body[at + 1 :])
    trips = loop.extent if ir.free_vars(loop.extent) and _is_known_at_launch(loop.extent, kernel) else None
    most = MOST_DYNAMIC if trips is None and len(dynamic) < 2 else MOST_OPEN
    kernel = replace(_with_constant_grid(kernel, dynamic, most), body=body)
    loop = loop if trips is None else replace(loop, extent=ir.const(most))
    if not all(ir.value_of(extent) and ir.value_of(extent) > 0 for extent in (*kernel.grid, loop.extent)):
        return Decline(_NEEDS_SIZES)
    is_whole = all(side.is_whole and len(side.buffer.shape) == 2 for side in (gemm.a, gemm.b, gemm.c))
    has_sums = acc.scope == "fragment" and acc.dtype.bits == 32 and not (acc.base or gemm.scales)
    adds = ir.value_of(gemm.clear) == 0 or ir.same(gemm.clear, ir.make("eq", loop.var, 0))
    if not (is_whole and has_sums and adds and all(_is_for_tma(side, context) for side in sides)) or gemm.strategy:
        return Decline("it takes a product of 8 or 16 bits, with 32-bit sums, and operands that TMA can load")
    if "float8" in gemm.a.buffer.dtype and (gemm.mnk[0] % ROWS or kernel.threads < WARPGROUP):
        return Decline("this tile takes mma, which sums float8 more precisely than WGMMA")
    has_peers = kernel.barriers or kernel.cooperative or kernel.starts_early or kernel.cluster != (1, 1, 1)
    is_annotated = kernel.safe_values or kernel.min_blocks or any(each.scope != "shared" for each in kernel.layouts)
    if has_peers or is_annotated or kernel.thread_var in ir.vars_used(body) or not context.options.automatic_barriers:
        return Decline("the program has its own barriers, layouts or thread indices")

    blocks = []
    for side in sides:
        found = ir.free_vars(side.copy.src.origin[side.dimensions[0]]) & set(kernel.block_vars)
        blocks.append(found.pop() if len(found) == 1 else ir.var("only"))
    before, after = body[:at], body[at + 1 :]
    after = _unstaged((*before, *after))[at:] if len(after) > 1 else after
    is_plain = all(map(_is_plain, rest)) and loads.keys().isdisjoint(ir.buffers_in(rest))
    has_early_output = any(root.scope == "global" for root in ir.roots_written(before))
    elementwise = [_as_loop(stmt) for stmt in (*before, *after)] if is_plain else []
    if not is_plain or has_early_output or blocks[0] is blocks[1] or (axes := _find_axes(elementwise, acc)) is None:
        return Decline("the code around the loop does not work element by element")
    product = Product(kernel, before, loop, sides, gemm, after, (blocks[0], blocks[1]), axes)
    return _with_extents(replace(product, guard=guard, trips=trips, most=most), elementwise, dynamic)
