"""T.gemm, T.gemm_scaled and T.gemm_sp."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from ... import ir
from ...errors import ShapeError
from .._values.arrays import Slice, Tile, as_slice, is_one
from .._values.build import allocate, each
from .._values.integers import as_index
from .._values.scalars import Integer, Scalar, condition
from .._values.trace import here, mistake, whole_block
from .memory import view
from .threads import barrier


class GemmWarpPolicy(enum.IntEnum):
    """A hint to split a GEMM's accumulator among warps both ways, by rows or by columns. Results do not change."""

    Square = 0
    FullRow = 1
    FullCol = 2


_POLICIES: tuple[Literal["square", "rows", "columns"], ...] = ("square", "rows", "columns")
_CORE_SCOPES = ("global", "shared", "fragment", "local")  # a plugin checks operands in its own scopes


def _matrix(operand: Any, role: str, scopes: tuple[str, ...]) -> Slice:
    box = as_slice(operand, f"{role} of T.gemm")
    if box.space not in scopes and box.space in _CORE_SCOPES:
        advice = "T.copy it to a T.alloc_shared tile first" if "shared" in scopes else "use T.alloc_fragment"
        raise mistake(f"{role} of T.gemm must be {' or '.join(scopes)}, but {box.name} is {box.space}; {advice}")
    lengths = list(box.lengths)
    for axis in box.axes:
        if is_one(lengths[axis]) and sum(length is not None for length in lengths) > 2:
            lengths[axis] = None
    matrix = replace(box, lengths=tuple(lengths))
    if len(matrix.shape) != 2:
        raise mistake(f"{role} of T.gemm must be a matrix, not {box}", ShapeError)
    return matrix


def _check_dtypes(a: Slice, b: Slice, c: Slice) -> None:
    kinds = a.kind, b.kind
    if all(kind.is_float for kind in kinds):
        fits = (a.kind == b.kind or max(a.kind.bits, b.kind.bits) <= 8) and c.kind.is_float and c.kind.bits >= 16
    else:
        fits = all(kind.is_integer for kind in kinds) and a.kind.bits == b.kind.bits and c.kind in ("int32", "int64")
    if not fits or ir.SCALE_TYPE in kinds:
        raise mistake(
            f"T.gemm cannot multiply {a.name} ({a.dtype}) by {b.name} ({b.dtype}) into {c.name} ({c.dtype}); "
            "A and B need one dtype (T.copy converts), and C a float of 16 bits or more, or int32 for integers"
        )


def gemm(
    A: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Scalar = False,
    mbar: Any = None,
    annotations: Mapping[str, Any] | None = None,
    *,
    k_pack: int = 1,
    wg_wait: int = 0,
) -> None:
    """Multiply tiles and accumulate: `C += op(A) @ op(B)`, where `op` transposes if `transpose_A` or `_B` is set.

    A and B are shared tiles or fragments, and the accumulator C is a fragment. If `clear_accum` is true, which may be
    decided at run time, C is overwritten instead. float32 operands are multiplied as TF32 where the target has it. With
    C in tensor memory, the mbarrier `mbar` gets one arrival when the product is complete. `k_pack` and `wg_wait` are
    accepted for older programs, and ignored.
    """
    trace = whole_block("T.gemm")
    trace.add(product := traced_product(A, B, C, transpose_A, transpose_B, policy, clear_accum))
    if mbar is None:
        return
    if product.c.buffer.scope == "fragment":
        raise mistake("T.gemm's mbar is not supported for a fragment; leave it out, as the result is ready at once")
    arrival = ir.Arrive(barrier(mbar, "T.gemm"), location=here())
    trace.add(ir.Barrier(for_team=True, location=here()))
    trace.add(ir.Parallel((ir.var("i"),), (1,), (arrival,), label="signal for T.gemm", location=here()))


def _scales(operand: Any, role: str) -> Slice:
    box = _matrix(operand, role, ("shared",))
    return replace(box, array=view(box.array, dtype="uint8")) if box.kind == ir.SCALE_TYPE else box


def gemm_scaled(A: Tile, A_scales: Tile, B: Tile, B_scales: Tile, C: Tile, clear_accum: Scalar = False) -> None:
    """Block-scaled GEMM: `C += (A * A_scales) @ (B * B_scales).T`, with one scale for each block of elements along K.

    A is (M, K) and B is (N, K), of 8- or 4-bit floats. The scales are shared tiles of (M, K / block) and
    (N, K / block). They are float8_e4m3fn, whose sign is ignored, or float8_e8m0fnu or uint8,
    where x means 2 ** (x - 127) and 255 NaN.
    MXFP8 and MXFP4 have uint8 scales for blocks of 32, and NVFP4 has float8_e4m3fn ones for blocks of 16.
    """
    trace = whole_block("T.gemm_scaled")
    product = traced_product(A, B, C, False, True, GemmWarpPolicy.Square, clear_accum)
    (m, n, k), operands = product.mnk, (product.a.buffer, product.b.buffer)
    if any(not one.dtype.is_float or one.dtype.bits > 8 for one in operands):
        raise mistake(f"T.gemm_scaled takes 8- or 4-bit floats, but {operands[0].name} is {operands[0].dtype}")
    boxes = _scales(A_scales, "A_scales"), _scales(B_scales, "B_scales")
    left, right = (box.as_region("T.gemm_scaled") for box in boxes)
    if left.buffer.dtype != right.buffer.dtype or left.buffer.dtype not in ("uint8", "float8_e4m3fn"):
        raise mistake(f"{boxes[0].name} and {boxes[1].name} must both be uint8, or both float8_e4m3fn")
    blocks = left.shape[1]
    if k % blocks or (left.shape, right.shape) != ((m, blocks), (n, blocks)):
        problem = f"the scales must be ({m}, s) and ({n}, s), where s divides K = {k}, not {boxes[0]} and {boxes[1]}"
        raise mistake(problem, ShapeError)
    trace.add(replace(product, scales=(left, right)))


def mma_gemm_blockscaled(
    A: Tile,
    B: Tile,
    C: Tile,
    SFA: Tile,
    SFB: Tile,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Scalar = False,
    *,
    k_start: Integer,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    sf_layout: str | None = None,
) -> None:
    """`T.gemm_scaled` for NVFP4, with the scales in `SFA` and `SFB` packed four to a 32-bit word, lowest byte first.

    The scale of element k of row r is in word `[r, (k_start + k) // 64]`, and `k_start` is a multiple of 64. With
    `sf_layout="blockscaled_chunk_kmajor"`, a scale tile holds only this GEMM's words. For an operand of R rows, the
    word's flat index is then `k // 64 * R + r % 32 * (R // 32) + r // 32`.
    """
    name = "T.mma_gemm_blockscaled"
    whole_block(name)
    if (transpose_A, transpose_B, sf_a_granularity_k, sf_b_granularity_k) != (False, True, 16, 16):
        raise mistake(f"{name} takes an A of (M, K) and a B of (N, K), with transpose_B=True and granularities of 16")
    if sf_layout not in (None, "rowmajor", "blockscaled_chunk_kmajor"):
        raise mistake(f"sf_layout is None or 'blockscaled_chunk_kmajor', not {sf_layout!r}")
    *sizes, k = traced_product(A, B, C, False, True, policy, clear_accum).mnk
    scales, start = [], as_index(k_start, "k_start").constant or 0
    if start % 64:
        raise mistake(f"{name} needs a k_start that is a multiple of 64, not {start}", ShapeError)
    for given, rows in zip((SFA, SFB), sizes, strict=True):
        words, is_chunked = _matrix(given, "a scale", ("shared",)), sf_layout == "blockscaled_chunk_kmajor"
        height, width = words.as_region(name).shape
        if is_chunked:
            is_enough = height * width * 64 >= rows * k and rows % 32 == 0
        else:
            is_enough = height >= rows and width * 64 >= start + k
        if words.kind.bits != 32 or not words.kind.is_integer or k % 64 or not is_enough:
            need = f"a 32-bit integer for every 64 of K = {k} in each of {rows} rows"
            raise mistake(f"{name} needs {need}, which {words} of {words.dtype} does not give", ShapeError)
        in_order = allocate((rows, k // 64), words.kind, "shared", f"{words.name}_in_order")
        with each(in_order.shape, f"order {words.name}") as (row, word):
            number = word * rows + row % 32 * (rows // 32) + row // 32
            place = [number // width, number % width] if is_chunked else [row, k_start // 64 + word]
            in_order.at(row, word).store(words.at(place).load())
        scales.append(view(in_order, dtype="float8_e4m3fn"))
    gemm_scaled(A, scales[0], B, scales[1], C, clear_accum)


def gemm_sp(
    A_sparse: Tile,
    E: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Scalar = False,
    wg_wait: int = 0,
    annotations: Mapping[str, Any] | None = None,
) -> None:
    """`T.gemm` with a 2:4 sparse A. `tilecore.sparse.compress` makes `A_sparse` and `E` from a dense tensor.

    `A_sparse` is (M, K / 2): the two values kept from each group of four along K. The metadata `E` is integers with a
    nibble for each group, lowest first, which holds the 2-bit positions of the kept values. float32 is 1:2 sparse, and
    its nibble is 4 or 14.
    """
    trace = whole_block("T.gemm_sp")
    kept, places = _matrix(A_sparse, "A_sparse", ("shared", "fragment")), _matrix(E, "E", ("shared", "fragment"))
    if not places.kind.is_integer or kept.kind.bits not in (8, 16, 32):
        found = f"{kept.name} is {kept.dtype} and {places.name} {places.dtype}"
        raise mistake(f"T.gemm_sp takes values of 8 to 32 bits, and integers for E, but {found}")
    order, e_order = (-1 if flag else 1 for flag in (transpose_A, transpose_E))
    rows, half = kept.as_region("T.gemm_sp").shape[::order]
    group, nibbles = 2 if kept.kind.bits == 32 else 4, places.kind.bits // 4
    if 2 * half % (group * nibbles) or places.shape[::e_order] != (rows, 2 * half // (group * nibbles)):
        need = f"{rows} rows, with one {places.dtype} for every {group * nibbles} of K = {2 * half}"
        raise mistake(f"E of T.gemm_sp needs {need}, but is {places}{' transposed' * bool(transpose_E)}", ShapeError)

    product = traced_product(kept, B, C, transpose_A, transpose_B, policy, clear_accum, is_sparse=True)
    trace.add(replace(product, metadata=places.as_region("T.gemm_sp"), transpose_metadata=bool(transpose_E)))


def traced_product(
    A: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool,
    transpose_B: bool,
    policy: int,
    clear_accum: Scalar,
    b_parts: int = 1,
    *,
    is_sparse: bool = False,
) -> ir.Gemm:
    """Check the arguments of a `T.gemm` and return its IR, unrecorded. B covers 1 / `b_parts` of C's columns."""
    if not isinstance(policy, int) or policy not in tuple(GemmWarpPolicy):
        raise mistake(f"policy must be a T.GemmWarpPolicy, not {policy!r}")
    a, b = _matrix(A, "A", ("shared", "fragment")), _matrix(B, "B", ("shared", "fragment"))
    c = _matrix(C, "C", ("fragment",))
    left, right, result = (box.as_region("T.gemm") for box in (a, b, c))
    rows, depth = left.shape[:: -1 if transpose_A else 1]
    depth *= 2 if is_sparse else 1
    other_depth, columns = right.shape[:: -1 if transpose_B else 1]
    sides = f"{a}{' transposed' * bool(transpose_A)} by {b}{' transposed' * bool(transpose_B)}"
    if depth != other_depth:
        hint = f"; transpose_B={not transpose_B} would fit" if depth == columns else ""
        raise mistake(
            f"T.gemm cannot multiply {sides}: K is {depth} in one and {other_depth} in the other{hint}", ShapeError
        )
    if result.shape != (rows, columns * b_parts):
        raise mistake(f"T.gemm of {sides} gives {(rows, columns * b_parts)}, but the result is {c}", ShapeError)
    _check_dtypes(a, b, c)
    if result.buffer.root in (left.buffer.root, right.buffer.root):
        raise mistake(f"{c.name} is both an operand and the result of T.gemm; copy it to another fragment first")
    clear, asks_tf32 = condition(clear_accum).held().use(), "tfloat32" in (a.dtype, b.dtype)
    flags = bool(transpose_A), bool(transpose_B)
    return ir.Gemm(left, right, result, *flags, clear, _POLICIES[policy], asks_tf32, b_parts=b_parts, location=here())
