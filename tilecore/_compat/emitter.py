"""The classes with which a program drives `ldmatrix` and `mma.sync` on its own local arrays.

Each step is recorded twice: as the instruction, and as plain loads or shuffles for a target that lacks it.
`lanes.py` says which lane holds what.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

from .. import ir, operations
from .. import language as T
from ..errors import ShapeError
from ..language._values.arrays import Array, Element, Slice, Tile, as_slice
from ..language._values.build import allocate, counting
from ..language._values.integers import as_index
from ..language._values.scalars import Integer, as_value
from ..language._values.trace import in_kernel, mistake
from .lanes import element_of, holder_of

__all__ = [
    "INT4TensorCoreIntrinEmitter", "INT4TensorCoreIntrinEmitterWithLadderTransform", "TensorCoreIntrinEmitter",
    "TensorCoreIntrinEmitterWithLadderTransform", "TransformKind",
]  # fmt: skip

# The operands' dtypes, that of the sums, and the (feature, M, K) of each instruction, best first. N is 8.
_INSTRUCTIONS = {
    ("float16",): ("float32", [("mma.m16n8k16", 16, 16), ("mma.m16n8k8", 16, 8)]),
    ("bfloat16",): ("float32", [("mma.m16n8k16", 16, 16)]),
    ("float32",): ("float32", [("tf32", 16, 8)]),
    ("float64",): ("float64", [("mma.m16n8k16", 8, 4)]),
    ("int8", "uint8"): ("int32", [("mma.m16n8k16", 16, 32), ("mma.m16n8k8", 8, 16)]),
    ("float8_e4m3fn", "float8_e5m2"): ("float32", [("mma.fp8", 16, 32)]),
}


class TransformKind(IntEnum):
    """How an operand was permuted in advance. Unless 0, the operand is a (rows / 16, K / depth) array of MMA tiles."""

    NonTransform = 0
    InterWarpTransform = 1
    IntraWarpTransform = 2  # as 1, and each tile stores its four 8-row matrices one after another
    LDMatrixTransform = 3  # as 1, and each tile stores each lane's elements together


_unrolled = partial(counting, kind="unroll")


def _either(name: str, feature: str, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    trace, bodies = in_kernel(name), []
    for record in then, otherwise:
        frame = trace.open("branch")
        record()
        bodies.append(trace.close(frame))
    operations.native(name, feature, *bodies)


def _registers(given: Any, count: int, what: str, dtype: Any = None) -> Array:
    if not isinstance(given, Array) or given.buffer.scope != "local":
        raise mistake(f"{what} must be a whole array from T.alloc_local; for fragments, use T.gemm")
    if math.prod(given.shape) < count:
        raise mistake(f"{what} needs {count} elements, but is {given}", ShapeError)
    if dtype is not None and given.buffer.dtype != T.dtypes.stored(dtype):
        raise mistake(f"{what} must be {dtype}, as the emitter was told, but {given.name} is {given.dtype}")
    return given if len(given.shape) == 1 else T.reshape(given, (math.prod(given.shape),))


def _place(box: Slice, position: Sequence[Integer]) -> Element:
    """The element at `position` in `box`. If their ranks differ, `position` offsets the buffer's last dimensions."""
    if len(box.shape) == len(position):
        return box.at(position)
    if len(box.origin) < len(position):
        raise mistake(f"the emitter needs {len(position)} dimensions, unlike {box}", ShapeError)
    offsets = [0] * (len(box.origin) - len(position)) + list(position)
    return box.array.at(*(start + offset for start, offset in zip(box.origin, offsets, strict=True)))


@dataclass(eq=False)
class TensorCoreIntrinEmitter:
    """Emits `ldmatrix` and `mma.sync` on local arrays. A warp owns `warp_row_tiles` x `warp_col_tiles` elements of C.

    Consecutive warps lie along M, or along N if `is_m_first`.
    """

    a_dtype: Any = "float16"
    b_dtype: Any = "float16"
    accum_dtype: Any = "float16"
    a_transposed: bool = False
    b_transposed: bool = False
    block_row_warps: int = 2
    block_col_warps: int = 2
    warp_row_tiles: int = 8
    warp_col_tiles: int = 8
    chunk: int = 16
    reduce_k: int = 1
    num_elems_per_byte: int = 1
    is_m_first: bool = False
    thread_var: Any = None

    WARP_SIZE = 32
    transform_kind_a = transform_kind_b = TransformKind.NonTransform

    def __post_init__(self) -> None:
        a, b = self._operands = T.dtypes.stored(self.a_dtype), T.dtypes.stored(self.b_dtype)
        if not (rows := [row for dtypes, row in _INSTRUCTIONS.items() if a in dtypes and b in dtypes]):
            raise mistake(f"the emitter does not multiply {a} by {b}; T.gemm does")
        self._sums, self._instructions = rows[0]
        self._run = max(1, 32 // a.bits)
        _, self.M_DIM, self.k_dim = self._instructions[0]
        self.n_dim = 16 if self.M_DIM == 16 and self.warp_col_tiles % 16 == 0 else 8
        self.micro_size_x, self.micro_size_y, self.micro_size_k = self.M_DIM, self.n_dim, self.k_dim
        self.warp_rows, self.warp_cols = self.warp_row_tiles // self.M_DIM, self.warp_col_tiles // self.n_dim
        if self.warp_row_tiles % self.M_DIM or self.warp_col_tiles % 8 or min(self.warp_rows, self.warp_cols) < 1:
            given = f"{self.warp_row_tiles}x{self.warp_col_tiles}"
            raise mistake(f"a warp's part of C must be in multiples of {self.M_DIM}x8, not {given}", ShapeError)
        self.local_size_a, self.local_size_b = self.M_DIM * self.k_dim // 32, self.n_dim * self.k_dim // 32
        self.local_size_out = self.M_DIM * self.n_dim // 32
        self.threads = 32 * self.block_row_warps * self.block_col_warps * self.reduce_k

    def get_thread_binding(self) -> Any:
        return T.get_thread_binding() if self.thread_var is None else self.thread_var

    def extract_thread_binding(self, thread_id: Any, is_m_first: bool | None = None) -> tuple[Any, Any, Any]:
        """The lane, and the warp's place along N and along M."""
        warp, rows, columns = thread_id // 32, self.block_row_warps, self.block_col_warps
        if self.is_m_first if is_m_first is None else is_m_first:
            return thread_id % 32, warp % columns, warp // columns % rows
        return thread_id % 32, warp // rows % columns, warp % rows

    def ldmatrix_a(self, A_local_buf: Array, A_shared_buf: Tile, ki: Integer, rk: Integer = 0) -> None:
        """Load this warp's rows of A, for step `ki` along K within the chunk `rk`."""
        self._load("a", A_local_buf, A_shared_buf, ki, rk)

    def ldmatrix_b(self, B_local_buf: Array, B_shared_buf: Tile, ki: Integer, rk: Integer = 0) -> None:
        """Load this warp's columns of B, for step `ki` along K within the chunk `rk`."""
        self._load("b", B_local_buf, B_shared_buf, ki, rk)

    def _load(self, side: str, given: Array, source: Tile, ki: Integer, rk: Integer) -> None:
        name, run, depth = f"ldmatrix_{side}", self._run, self.k_dim
        lane, across, down = self.extract_thread_binding(self.get_thread_binding())
        warp, tiles, rows, k_major, kind = {
            "a": (down, self.warp_rows, self.M_DIM, not self.a_transposed, self.transform_kind_a),
            "b": (across, self.warp_cols, self.n_dim, self.b_transposed, self.transform_kind_b),
        }[side]
        if kind and not k_major:
            raise mistake(f"{name} takes a permuted operand only with K as its last axis")
        packed = self.num_elems_per_byte if side == "b" and kind == TransformKind.LDMatrixTransform else 1
        slots, box = rows * depth // 32 // packed, as_slice(source, f"the source of {name}")
        held = _registers(given, tiles * slots, f"the destination of {name}")
        step = (as_index(rk, "rk") * (self.chunk // depth) + as_index(ki, "ki")).held()

        def place(tile: Any, lane: Any, slot: Any, lower: Any = 0) -> Element:
            """The source element for `slot` of `lane` in `tile`, moved `lower` rows down the buffer."""
            row, k = element_of(side, run)(lane, slot)
            tile += warp * tiles
            if kind == TransformKind.NonTransform:
                row, k = tile * rows + row, step * depth + k
                return _place(box, (row + lower, k) if k_major else (k + lower, row))
            if kind == TransformKind.InterWarpTransform:
                return _place(box, (tile, step, row + lower, k))
            by_matrix = (slot // run * 32 + lane + 4 * lower) * run + slot % run
            flat = by_matrix if kind == TransformKind.IntraWarpTransform else lane * slots + slot
            return _place(box, (tile, step, flat // (depth // packed), flat % (depth // packed)))

        def by_element() -> None:
            width = min(run, slots)
            with _unrolled(tiles, "tile") as tile, _unrolled(slots // width, "word") as word:
                with counting(width, "v", "vectorized") as part:
                    slot = word * width + part
                    held.at(tile * slots + slot).store(place(tile, lane, slot).load())

        def by_matrix() -> None:
            # Lane 8j + r gives the address of row r of matrix j. Matrix j starts at the element in lane 0's word j.
            matrices = slots // run
            with _unrolled(tiles, "tile") as tile:
                row = place(tile, 0, lane // 8 % matrices * run, lane % 8)
                refs = held.at(tile * slots).ref("w"), ir.Ref(row.array.use(), row.exprs(), "r", 4 * run)
                operations.emit(ir.Call("ldmatrix", refs, (matrices, not k_major)))

        bits = box.kind.bits
        if (
            box.space == "shared"
            and box.kind == held.buffer.dtype
            and bits * run == 32
            and (k_major or bits == 16)
            and kind != TransformKind.LDMatrixTransform
            and box.axes[-1:] in ((), (len(box.origin) - 1,))
            and box.array.strides[-1] == 1
            and all(
                operations.is_multiple(as_value(each).held().use(), 4 * run)
                for each in (box.origin[-1], *box.array.strides[:-1])
            )
        ):
            _either(name, "ldmatrix", by_matrix, by_element)
        else:
            by_element()

    def mma(self, A_local_buf: Array, B_local_buf: Array, C_local_buf: Array, k_inner: Integer = 0) -> None:
        """Multiply the A and B that `ldmatrix_a` and `ldmatrix_b` loaded, and add to this warp's part of C."""
        each = self.local_size_out
        a = _registers(A_local_buf, self.warp_rows * self.local_size_a, "A of mma", self.a_dtype)
        b = _registers(B_local_buf, self.warp_cols * self.local_size_b, "B of mma", self.b_dtype)
        c = _registers(C_local_buf, self.warp_rows * self.warp_cols * each, "C of mma", self.accum_dtype)
        sums = c if c.dtype == self._sums else allocate(c.shape, ir.dtype(self._sums), "local", "sums")
        is_apart = c.buffer.dtype.is_float and not sums.buffer.dtype.is_float  # C's fractions would be cut off
        if is_apart:
            T.clear(sums)
        else:
            _convert(c, sums)
        # The unit is M_DIM rows by 8 columns. B and C both hold such units one after another.
        units = self.warp_col_tiles // 8
        with _unrolled(self.warp_rows, "m") as row, _unrolled(units, "n") as column:
            firsts = row * self.local_size_a, column * (self.k_dim // 4), (row * units + column) * (self.M_DIM // 4)
            views = [partial(_from, array, first) for array, first in zip((a, b, sums), firsts, strict=True)]
            self._multiply(self._instructions, *views)
        _convert(sums, c, adds=is_apart)

    def _multiply(self, choices: Sequence[tuple[str, int, int]], *operands: Callable[[Any], Element]) -> None:
        if not choices:
            return self._multiply_by_shuffles(*operands)
        (feature, m, k), (a, b, c), bands = choices[0], operands, self.M_DIM // 8

        def instructions() -> None:
            for part in range(self.k_dim // k):
                for band in range(self.M_DIM // m):
                    left, right = a((part * bands + band) * self._run), b(part * self._run)
                    refs = c(2 * band).ref("rw"), left.ref("r"), right.ref("r")
                    operations.emit(ir.Call("mma_sync", refs, (m, k, *map(str, self._operands), self._sums)))

        return _either("mma", feature, instructions, partial(self._multiply, choices[1:], *operands))

    def _multiply_by_shuffles(self, *operands: Callable[[Any], Element]) -> None:
        (a, b, c), lane, run, bands = operands, self.get_thread_binding() % 32, self._run, self.M_DIM // 8
        with counting(4, "peer", "rolled") as peer, _unrolled(self.k_dim // 4, "slot") as slot:

            def fetch(place: Element, row: Any) -> Any:
                return T.shfl_sync(place.load().astype(self._sums), row * 4 + peer)

            lefts = [fetch(a((slot // run * bands + band) * run + slot % run), lane // 4) for band in range(bands)]
            for column in range(2):
                right = fetch(b(slot), lane % 4 * 2 + column)
                for band, left in enumerate(lefts):
                    c(2 * band + column).store(c(2 * band + column).load() + left * right)

    def stmatrix(self, C_local_buf: Array, C_buf: Tile, pid_m: Any = None, pid_n: Any = None) -> None:
        """Store the block's C to an (M, N) or (M/16, N/16, 16, 16) tile, or to block (pid_m, pid_n) of a tensor."""
        each, box = self.local_size_out, as_slice(C_buf, "the destination of stmatrix")
        held = _registers(C_local_buf, self.warp_rows * self.warp_cols * each, "the source of stmatrix")
        lane, across, down = self.extract_thread_binding(self.get_thread_binding())
        if pid_m is not None and pid_n is not None:
            down, across = pid_m * self.block_row_warps + down, pid_n * self.block_col_warps + across
        with _unrolled(self.warp_rows, "m") as i, _unrolled(self.warp_cols, "n") as j:
            with _unrolled(each // 2, "pair") as pair, counting(2, "v", "vectorized") as half:
                row, column = element_of("a", 2)(lane, pair * 2)
                row += (down * self.warp_rows + i) * self.M_DIM
                column += (across * self.warp_cols + j) * self.n_dim + half
                position = [row, column]
                if len(box.shape) == 4 and len(box.squeezed().shape) > 2:
                    height, width = box.shape[2:]
                    position = [row // height, column // width, row % height, column % width]
                value = held.at((i * self.warp_cols + j) * each + pair * 2 + half).load()
                _place(box, position).store(value)

    def make_mma_store_layout(self, local_buf: Array) -> T.Fragment:
        """The threads that hold each element of C."""
        rows, columns = self.block_row_warps, self.block_col_warps

        def thread(i: Any, j: Any) -> Any:
            down, across = i // self.warp_row_tiles, j // self.warp_col_tiles
            warp = down * columns + across if self.is_m_first else across * rows + down
            return warp * 32 + holder_of("a", 2)(i, j)[0]

        return T.Fragment(local_buf.shape, forward_thread_fn=thread)


def _from(array: Array, first: Any, slot: Any) -> Element:
    return array.at(first + slot)


def _convert(source: Array, target: Array, adds: bool = False) -> None:
    if source is not target:
        with _unrolled(source.shape[0], "slot") as slot:
            value = source.at(slot).load()
            target.at(slot).store(target.at(slot).load() + value if adds else value)


class TensorCoreIntrinEmitterWithLadderTransform(TensorCoreIntrinEmitter):
    """For operands that were permuted beforehand, each as its `TransformKind` says."""

    def __init__(self, *args: Any, transform_kind_a: int = 0, transform_kind_b: int = 0, **kwargs: Any) -> None:
        super().__init__(*args[:13], **kwargs)
        kinds = [*args[13:], *(transform_kind_a, transform_kind_b)[len(args[13:]) :]]
        self.transform_kind_a, self.transform_kind_b = map(TransformKind, kinds)


class INT4TensorCoreIntrinEmitter(TensorCoreIntrinEmitter):
    """Each int8 of A and of B holds two int4. The low ones are multiplied, and then the high ones."""

    def mma(self, A_local_buf: Array, B_local_buf: Array, C_local_buf: Array, k_inner: Integer = 0) -> None:
        for shift in 28, 24:
            halves = []
            for given in A_local_buf, B_local_buf:
                pairs = _registers(given, 1, "an operand of mma", "int8")
                halves.append(allocate(pairs.shape, pairs.buffer.dtype, "local", "nibbles"))
                with _unrolled(pairs.shape[0], "slot") as slot:
                    halves[-1].at(slot).store(pairs.at(slot).load().astype("int32") << shift >> 28)
            super().mma(halves[0], halves[1], C_local_buf)


class INT4TensorCoreIntrinEmitterWithLadderTransform(
    INT4TensorCoreIntrinEmitter, TensorCoreIntrinEmitterWithLadderTransform
):
    pass
