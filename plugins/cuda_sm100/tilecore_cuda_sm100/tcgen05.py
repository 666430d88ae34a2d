"""Products on Blackwell's tensor cores: one thread starts them, and they accumulate in tensor memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilecore import ir
from tilecore.plugin import Background, Context, Decline, Operand, ProductOffer, call, local, ref, repeat, store, when
from tilecore_cuda_sm90.api import DEPTH_BYTES, shared_operand

from .issue import TYPES, Shape
from .statements import has_own_tiles
from .tensor_memory import COLUMNS, FENCE_AFTER, FENCE_BEFORE, LANES, Queue, Rows, new_tile

# (the unscaled kind, the scales' dtype, elements per scale) -> the block-scaled kind
_SCALED = {
    ("f8f6f4", "uint8", 32): "mxf8f6f4",
    ("mxf4", "uint8", 32): "mxf4",
    ("mxf4", "float8_e4m3fn", 16): "mxf4nvf4",
}
_ONE = 127  # 1.0 in ue8m0. Packed FP4 has only block-scaled kinds, so an unscaled FP4 product uses this scale


def _block_of(gemm: ir.Gemm) -> int:
    """How many elements along K share a scale; 0 if the instruction takes none."""
    return gemm.mnk[2] // gemm.scales[0].shape[1] if gemm.scales else 32 * (gemm.a.buffer.dtype.bits == 4)


def has_scaled_kind(gemm: ir.Gemm) -> bool:
    """Whether an instruction applies the product's scales: those of MXFP8, MXFP4 or NVFP4."""
    a, b = (TYPES.get(side.buffer.dtype, ("",))[0] for side in (gemm.a, gemm.b))
    return a == b and any((a, each.buffer.dtype, _block_of(gemm)) in _SCALED for each in gemm.scales)


def _scale_columns(rows: int, gemm: ir.Gemm) -> int:
    """The tensor-memory columns for an operand's scales. A column holds 4 scales of 32 rows; rows round up to 128."""
    return -(-gemm.mnk[2] // (4 * block)) * -(-rows // LANES) * 4 if (block := _block_of(gemm)) else 0


def _columns_needed(context: Context) -> int:
    """An upper bound on the kernel's tensor-memory columns, if all its products used tcgen05."""
    columns: dict[object, int] = {}
    in_shared = {tile.name for tile in context.movable}  # each product stages such an accumulator afresh
    for gemm in ir.find(context.source.body, ir.Gemm):
        if gemm.mnk[0] % LANES == 0:
            (m, n, k), c = gemm.mnk, gemm.c.buffer
            rows = _rows(m, n, context)
            stays = gemm.c.shape == c.shape and c.base is None and c.dtype.bits == 32 and c.name not in in_shared
            stays = stays and rows is not None and context.layouts.get(c, rows.layout(n)) == rows.layout(n)
            a_columns = m // LANES * k * gemm.a.buffer.dtype.bits // 32 * (gemm.a.buffer.scope == "fragment")
            columns[c if stays else (gemm, c)] = aligned(m // LANES * n)
            columns[gemm] = aligned(a_columns) + aligned(_scale_columns(m, gemm)) + aligned(_scale_columns(n, gemm))
    return sum(columns.values())


def aligned(columns: int) -> int:
    return -(-columns // 16) * 16


def _rows(m: int, n: int, context: Context) -> Rows | None:
    return Rows(m, 1, 1).among(context.threads // LANES, n)


def _has_unusual_blocks(kernel: ir.Kernel) -> bool:
    """Whether a block may return early or wait for other blocks, which is unsafe with automatic tensor memory.

    Every block must free its tensor memory, and its allocation may have to wait until another block has freed some.
    """
    returns = any(stmt.kind == "return" for stmt in ir.find(kernel.body, ir.Jump))
    return returns or kernel.cooperative or kernel.cluster != (1, 1, 1)


class Tcgen05:
    name = "tcgen05"
    applies_scales = True

    def offer(self, gemm: ir.Gemm, context: Context) -> ProductOffer | Decline:
        (m, n, k), (a, b, c) = gemm.mnk, (region.buffer.dtype for region in (gemm.a, gemm.b, gemm.c))
        kind = TYPES[a][0] if a in TYPES and b in TYPES and TYPES[a][0] == TYPES[b][0] else None
        if kind is None or c.bits > 32:
            return Decline(f"it does not multiply {a} by {b} into {c}")
        if gemm.scales and not (kind := _SCALED.get((kind, gemm.scales[0].buffer.dtype, _block_of(gemm)))):
            return Decline("it applies the scales of MXFP8, MXFP4 and NVFP4 only")
        if kind == "i8" and "tcgen05.i8" not in context.target.features:
            return Decline(f"{context.target.name} has no tcgen05 product of integers")
        if kind == "tf32" and not (context.options.tf32 or gemm.asks_tf32):
            return Decline("TF32 is turned off")
        depth, rows = DEPTH_BYTES * 8 // a.bits, _rows(m, n, context)
        if rows is None or context.threads % 32 or n % 16 or k % depth:
            return Decline(f"it takes whole warps, 4 or more, and M, N and K in multiples of 128, 16 and {depth}")
        if context.threads < context.source.threads:
            return Decline("it is for a whole block, not for a role")
        if _has_unusual_blocks(context.source) or not context.options.automatic_barriers:
            return Decline("the program returns early, or has its own grid, cluster or barriers")
        if has_own_tiles(context.source):
            return Decline("the program manages tensor memory itself")
        if _columns_needed(context) > COLUMNS:
            return Decline("the kernel's accumulators do not fit tensor memory")
        if (
            gemm.a.buffer.scope == "fragment"
            and not (gemm.transpose_a or _block_of(gemm))
            and k % (4 * rows.across) == 0
        ):
            left: Operand | None = Operand(rows.layout(k))
        else:
            left = shared_operand(gemm.a, not gemm.transpose_a, LANES, False, context)
        for width in range(256, 0, -16):
            starts_a_chunk = width == n or width % LANES == 0 or not _block_of(gemm)
            if n % width == 0 and starts_a_chunk and left:
                if right := shared_operand(gemm.b, gemm.transpose_b, width, True, context):
                    cycles = m // LANES * n // width * k // depth * max(width / 2, 32)
                    shape = Shape(kind, (a, b), width)
                    remark = f"{shape}, A in {'tensor' if left.layout else 'shared'} memory"
                    acc = Operand(rows.layout(n), "int32" if kind == "i8" else "float32")
                    return ProductOffer(cycles / 4, left, right, acc, Product(shape, rows), remark, Background())
        return Decline("descriptors cannot name its operands")


@dataclass(frozen=True, eq=False)
class Product:
    shape: Shape
    rows: Rows
    acc: ir.Buffer | None = None  # in tensor memory, once the storage space has placed it
    queue: str = ""

    def __call__(self, gemm: ir.Gemm, context: Context) -> ir.Body:
        (m, n, k), block, acc, before = gemm.mnk, _block_of(gemm), self.acc, []
        assert acc is not None
        per_word = 32 // gemm.a.buffer.dtype.bits
        a_tile = new_tile(f"{gemm.a.buffer.name}_operand", m // LANES * k // per_word)
        if gemm.a.buffer.scope != "shared":
            before.append(self.rows.move(gemm.a.buffer, a_tile, 0, k // per_word, context, inward=True))
        tiles = [new_tile("scales", _scale_columns(rows, gemm)) for rows in (m, n)] if block else []
        before += [_load_scales(gemm, side, tile, context) for side, tile in enumerate(tiles)]

        def scales(side: int, row: Any, at: Any) -> tuple[ir.Ref, Any]:
            column = at // block // 4 * -(-gemm.mnk[side] // LANES) * 4 + row // 32
            return ref(tiles[side], [0, column], "r"), at // block % 4

        code = self.shape.issue(
            gemm,
            context,
            lambda row, column: ref(acc, [0, row // LANES * n + column], "rw"),
            lambda row, at: ref(a_tile, [0, (row // LANES * k + at) // per_word], "r"),
            scales,
        )
        return *before, Queue.of(context).issue(gemm, code, self.queue)


def accumulator_of(stmt: ir.Stmt) -> ir.Buffer | None:
    return stmt.c.buffer if isinstance(stmt, ir.Gemm) and isinstance(stmt.offer.lower, Product) else None


def _load_scales(gemm: ir.Gemm, side: int, tile: ir.Buffer, context: Context) -> ir.Block:
    """Stores scales to tensor memory. Scale j of row r is byte j % 4 of a word in lane r % 32, in all four quarters."""
    rows, blocks = gemm.mnk[side], gemm.mnk[2] // _block_of(gemm)
    columns, thread = -(-rows // LANES) * 4, context.thread
    held = local("scale_bytes", "uint8", 16)

    def chunk(number: Any) -> ir.Body:
        def byte(index: Any) -> list[ir.Stmt]:
            if not gemm.scales:
                return [store(held, [index], _ONE)]
            row, block = (number * 4 % columns + index // 4) * 32 + thread % 32, number * 4 // columns * 4 + index % 4
            place = gemm.scales[side].at([ir.make("min", row, rows - 1), ir.make("min", block, blocks - 1)])
            bits = ir.call("reinterpret", "uint8", ir.load(scales := gemm.scales[side].buffer, place))
            return [store(held, [index], ir.make("bitand", bits, 127) if scales.dtype.is_float else bits)]  # no sign

        there = ref(tile, [thread // 32 * 32, number * 4], "w")
        return (
            ir.Declare(held),
            *repeat("i", 16, byte),
            call("tensor_memory_store", there, ref(held, [0], "r"), constants=[4]),
        )

    stores = when([thread < LANES], repeat("chunk", tile.static_shape[1] // 4, chunk))
    return ir.Block("move scales to tensor memory", (FENCE_AFTER, *stores, FENCE_BEFORE), location=gemm.location)
