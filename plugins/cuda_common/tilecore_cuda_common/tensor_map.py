"""The descriptor through which the copy engine (TMA) sees a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilecore import ir

# Indexed by the driver's type code. The last three are float32 that is flushed to zero, read as tfloat32, or both.
ELEMENT_TYPES = (
    *("uint8", "uint16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64", "bfloat16"),
    *["float32"] * 3,
)
SWIZZLES = (0, 32, 64, 128)
PADDED_4_BITS = 14  # the type code for 4-bit elements that a load pads: 16 of them fill half of each 16 bytes

# Drivers up to CUDA 13.1 may set a bit in a Blackwell map that lets TMA reach past the end of a small tensor. As
# CUTLASS and Triton do, a launcher clears it where the tensor spans less than 128 KiB.
LAST_FAULTY_DRIVER, LARGE_TENSOR_BIT = 13010, 1 << 21  # the bit is in the map's second 64-bit word


@dataclass(frozen=True, eq=False)
class TensorMap(ir.HiddenParameter):
    """The arguments of cuTensorMapEncodeTiled, innermost dimension first. Loads give zero outside the tensor.

    Its base is the tensor's first byte. The kernel takes it as `const __grid_constant__ TensorMap`. Extents and
    strides are index arithmetic on dynamic sizes; `Lowered.requires` sees to it that they are valid.
    """

    element: ir.DType  # of 1, 2, 4 or 8 bytes; not always the tensor's own
    extents: tuple[int | ir.Expr, ...]
    byte_strides: tuple[int | ir.Expr, ...]  # of every dimension but the innermost
    box: tuple[int | ir.Expr, ...]  # only the innermost must be constant
    swizzle_bytes: int  # 0, 32, 64 or 128
    type_code: int | None = None  # the driver's code, where `element` does not determine it
    element_strides: tuple[int, ...] = ()  # by default every element is taken
    interleave: int = 0  # the driver's code, as is `l2_promotion`
    l2_promotion: int = 2  # 128 bytes
    fills_nan: bool = False  # in place of zero

    @property
    def is_padded(self) -> bool:
        return self.type_code == PADDED_4_BITS

    @property
    def is_small(self) -> ir.Expr:
        """Whether the tensor spans less than 128 KiB, so that `LARGE_TENSOR_BIT` must be clear."""
        first, *others = (ir.cast(ir.as_expr(extent), "int64") - 1 for extent in self.extents)
        strides = (ir.cast(ir.as_expr(stride), "int64") for stride in self.byte_strides)
        in_row = first // 2 if self.is_padded else first * self.element.bytes
        offset = sum((last * stride for last, stride in zip(others, strides, strict=True)), in_row)
        return ir.as_expr(offset + self.element.bytes < 128 * 1024)

    def problem(self, extents: Sequence[int | None], strides: Sequence[int | None]) -> str | None:
        """Why cuTensorMapEncodeTiled would refuse this map, or None. An extent or stride of None is unknown."""
        box, swizzle = [*map(ir.value_of, self.box)], self.swizzle_bytes
        rows = [row * self.element.bytes for row in box[:1]]
        known_extents, known_strides, known_box = (
            [size for size in sizes if size is not None] for sizes in (extents, strides, box)
        )
        unit = 32 if self.interleave == 2 or self.is_padded else 16
        rules = {
            "1 to 5 dimensions, each with a box extent": 1 <= len(extents) <= 5 and len(box) == len(extents),
            "a stride for each dimension but the innermost": len(strides) == len(extents) - 1,
            "elements of whole bytes": self.element.bits >= 8,
            "extents from 1 to 2^32": all(1 <= extent <= 1 << 32 for extent in known_extents),
            f"strides that are multiples of {unit} below 2^40": all(
                0 <= stride < 1 << 40 and stride % unit == 0 for stride in known_strides
            ),
            "box extents from 1 to 256": all(1 <= extent <= 256 for extent in known_box),
            "element strides from 1 to 8": all(1 <= step <= 8 for step in self.element_strides),
            "box rows that are multiples of 16 bytes": self.interleave or all(row % 16 == 0 for row in rows),
            "a swizzle of 0, 32, 64 or 128 bytes": swizzle in SWIZZLES,
            "box rows no wider than the swizzle": self.interleave or not swizzle or all(row <= swizzle for row in rows),
            "3 dimensions or more to interleave": not self.interleave or len(extents) >= 3,
            "a swizzle of 32 bytes to interleave 32": self.interleave != 2 or swizzle == 32,
            "4-bit rows in multiples of 128, and boxes of 128": not self.is_padded
            or (box[0] == 128 and (extents[0] or 0) % 128 == 0),
            "a float type to fill with NaN": not self.fills_nan or self.element.is_float,
        }
        if (rule := next((rule for rule, holds in rules.items() if not holds), None)) is None:
            return None
        shown = (", ".join("?" if size is None else str(size) for size in sizes) for sizes in (extents, strides, box))
        sizes = "extents [{}], strides [{}] in bytes, box [{}]".format(*shown)
        return f"the tensor map of {self.tensor.name} needs {rule} ({sizes})"
