"""Element types."""

from __future__ import annotations

import math
from functools import cache
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from ._tvm import tvm

if TYPE_CHECKING:
    import torch

INTEGER_TYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64))
FLOAT_TYPES = ("float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64")
# A power of two from 2 ** -127 to 2 ** 127, or NaN. It has no sign and no zero, so it is not in `FLOAT_TYPES`.
SCALE_TYPE = "float8_e8m0fnu"
# A target supports each of these only if it has a feature of that name. They have no infinity, and NaN in place of -0.
OPTIONAL_TYPES = ("float8_e4m3fnuz", "float8_e5m2fnuz")
_SATURATING = ("float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", *OPTIONAL_TYPES)
_PACKED_IN_TORCH = {"int4": "int8", "uint4": "uint8", "float4_e2m1fn": "float4_e2m1fn_x2"}


class DType(str):
    """An element type. It is a string, equal to its name. Get one from `dtype`."""

    @property
    def bits(self) -> int:
        """The width in memory. A bool takes a byte."""
        return _bits(self)

    @property
    def bytes(self) -> int:
        return (self.bits + 7) // 8

    @property
    def is_float(self) -> bool:
        return self in FLOAT_TYPES or self in OPTIONAL_TYPES or self == SCALE_TYPE

    @property
    def is_integer(self) -> bool:
        return self in INTEGER_TYPES

    @property
    def is_signed(self) -> bool:
        return not self.startswith(("uint", "bool", SCALE_TYPE))

    @property
    def largest(self) -> int | float:
        """The largest finite value."""
        if self.is_float:
            return float(ml_dtypes.finfo(self.as_numpy()).max)
        return 1 if self == "bool" else (1 << self.bits - self.is_signed) - 1

    @property
    def smallest(self) -> int | float:
        """The least finite value."""
        if self.is_float:
            return -self.largest if self.is_signed else 1 / self.largest
        return -self.largest - 1 if self.is_signed else 0

    def as_numpy(self) -> np.dtype:
        """The NumPy type. It holds a 4-bit element in a whole byte."""
        return np.dtype(getattr(ml_dtypes, self, str(self)))

    def as_torch(self) -> torch.dtype:
        """The type of a tensor that holds such elements, 4-bit ones two to a byte."""
        import torch

        found: torch.dtype = getattr(torch, _PACKED_IN_TORCH.get(self, self), torch.int8)
        return found

    def convert(self, value: float) -> int | float:
        """A Python number cast to this type, with the cast's rounding, wrapping or saturation."""
        if self == "bool":
            return int(bool(value))
        if self.is_integer:
            if isinstance(value, float):  # it saturates at 32 bits or more, and only then wraps
                whole = self if self.bits >= 32 else dtype("int32")
                value = min(max(value, whole.smallest), whole.largest)
            low = int(self.smallest)
            return (int(value) - low) % (1 << self.bits) + low
        if self == SCALE_TYPE and not math.isnan(value):  # the magnitude, rounded up
            size = 0 if value == -math.inf else abs(value)
            fraction, exponent = math.frexp(min(max(size, self.smallest), self.largest))
            return 2.0 ** (exponent - (fraction == 0.5))
        if self in _SATURATING and not math.isnan(value):
            value = min(max(value, self.smallest), self.largest)
        with np.errstate(over="ignore"):
            return float(np.array(float(value)).astype(self.as_numpy()))


@cache
def _bits(name: str) -> int:
    return 8 if name == "bool" else int(tvm.DataType(str(name)).bits)


_BY_NAME = {name: DType(name) for name in ("bool", *INTEGER_TYPES, *FLOAT_TYPES, SCALE_TYPE, *OPTIONAL_TYPES)}


def dtype(name: str) -> DType:
    """The type of this exact name. The language resolves aliases such as "half" before they get here."""
    try:
        return _BY_NAME[name]
    except KeyError:
        raise ValueError(f"unknown dtype {name!r}; the dtypes are {', '.join(_BY_NAME)}") from None
