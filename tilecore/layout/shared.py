"""Where the elements of a shared tile lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .. import ir

CHUNK_BYTES = 16  # an aligned run of this many bytes of the row-major tile stays together in every layout
BANK_LINE_BYTES = 128


def flatten(indices: Sequence[ir.Expr | int], shape: Sequence[ir.Expr | int]) -> ir.Expr:
    """The row-major offset."""
    offset: ir.Expr | int = 0
    for index, extent in zip(indices, shape, strict=True):
        offset = offset * extent + index
    return ir.as_expr(offset)


def unflatten(offset: ir.Expr, shape: Sequence[ir.Expr | int]) -> list[ir.Expr]:
    """The indices of a row-major offset."""
    strides = ir.row_major_strides(shape)
    return [offset // stride if axis == 0 else offset // stride % shape[axis] for axis, stride in enumerate(strides)]


@dataclass(frozen=True)
class SharedLayout:
    """The layout of a shared tile of `rows` rows. Sizes are in bits, so that views of any dtype agree.

    With `panel_bytes` of 0 it is row-major. Otherwise the rows are cut into panels that wide, which follow each
    other, and the 16-byte chunks of a panel's row are swizzled: chunk c of row r lies at c ^ (r's place among the
    eight rows that would share its banks). Reading down a column of chunks then has no bank conflict. It is the
    arrangement that tensor cores and copy engines call a 32-, 64- or 128-byte swizzle.

    With `versions` (pipeline stages), the buffer and its views have an extra first dimension, which picks the stage.
    """

    rows: int
    row_bits: int
    panel_bytes: int = 0
    versions: int = 0
    is_lent: bool = False  # the user's own code gets its address, and may have the hardware swizzle it in any way

    @classmethod
    def plain(cls, buffer: ir.Buffer) -> SharedLayout:
        *leading, last = buffer.static_shape or (1,)
        return cls(math.prod(leading), last * buffer.dtype.bits)

    @classmethod
    def swizzled(cls, buffer: ir.Buffer) -> SharedLayout:
        """With the widest panels that divide the rows, or plain if none does."""
        plain = cls.plain(buffer)
        for width in (128, 64, 32, 16):
            if plain.row_bits % (8 * width) == 0 and plain.rows % 8 == 0:
                return cls(plain.rows, plain.row_bits, width)
        return plain

    @property
    def alignment(self) -> int:
        """In bytes. Hardware swizzles absolute addresses, so a tile starts at a multiple of the pattern's period."""
        period = (
            min(8 * BANK_LINE_BYTES, 1 << (self.tile_bytes - 1).bit_length()) if self.is_lent else 8 * self.panel_bytes
        )
        return max(period, BANK_LINE_BYTES if self.versions or self.tile_bytes >= 128 else CHUNK_BYTES)

    @property
    def tile_bytes(self) -> int:
        return -(-self.rows * self.row_bits // 8)

    @property
    def version_bytes(self) -> int:
        return -(-self.tile_bytes // self.alignment) * self.alignment

    @property
    def stored_bytes(self) -> int:
        return self.version_bytes * self.versions if self.versions else self.tile_bytes

    @property
    def bytes(self) -> int:
        """The size, rounded up to 32-bit words, since a 4-bit element is stored by an atomic on its word."""
        return -(-self.stored_bytes // 4) * 4

    def offset(self, view: ir.Buffer, indices: Sequence[ir.Expr], facts: ir.Facts) -> ir.Expr:
        """The offset of an element from the start of the buffer, in elements of the view's dtype."""
        bits, shape, start = view.dtype.bits, view.static_shape, 0
        if self.versions:
            start, indices, shape = indices[0] * (self.version_bytes * 8 // bits), indices[1:], shape[1:]
        if not self.panel_bytes:
            return start + facts.simplify(flatten(indices, shape))
        columns = self.row_bits // bits
        if shape[-1] == columns:
            row, column = flatten(indices[:-1], shape[:-1]), indices[-1]
        else:
            row, column = unflatten(flatten(indices, shape), (self.rows, columns))
        chunk, panel = CHUNK_BYTES * 8 // bits, self.panel_bytes * 8 // bits
        unswizzled = facts.simplify((column // panel * self.rows + row) * panel + column % chunk)
        place = facts.simplify(column % panel // chunk)
        twist = facts.simplify(row % 8 // (BANK_LINE_BYTES // self.panel_bytes))
        return start + unswizzled + (place if ir.value_of(twist) == 0 else ir.make("bitxor", place, twist)) * chunk
