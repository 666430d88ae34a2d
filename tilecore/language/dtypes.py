"""The element types. Each is a string equal to its name, so the two are interchangeable."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from .. import ir
from ..errors import ProgramError
from ._trace import mistake

if TYPE_CHECKING:
    import torch

    from ._values import Value

__all__ = [
    "bfloat16", "bool", "double", "dtype", "float", "float4_e2m1fn", "float8_e4m3", "float8_e4m3fn", "float8_e5m2",
    "float16", "float32", "float64", "half", "int", "int4", "int8", "int16", "int32", "int64", "long", "ptr", "short",
    "tfloat32", "uint", "uint4", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip

_STORED_AS = {"tfloat32": "float32", "float8_e4m3": "float8_e4m3fn", "handle": "int64"}
_ALIASES = {
    "float": "float32", "half": "float16", "double": "float64", "int": "int32", "uint": "uint32", "long": "int64",
    "short": "int16", "ptr": "handle", "float4_e2m1fn_x2": "float4_e2m1fn",
}  # fmt: skip


class _UnknownDTypeError(ProgramError, ValueError):
    pass


class dtype(str):
    """An element type, from its name, a torch or NumPy type, or Python's `int`, `float` or `bool`.

    Calling one makes a constant or a cast: `T.float32(x)`.
    """

    _known: ClassVar[dict[str, dtype]] = {}
    _stored: ir.DType

    def __new__(cls, value: Any) -> dtype:
        if isinstance(value, type):
            name = np.dtype(value).name if issubclass(value, np.generic) else value.__name__
        else:
            name = str(value).removeprefix("torch.")
        name = _ALIASES.get(name, name)
        if name not in cls._known:
            made = super().__new__(cls, name)
            try:
                made._stored = ir.dtype(_STORED_AS.get(name, name))
            except ValueError:
                names = ", ".join(("bool", *ir.INTEGER_TYPES, *ir.FLOAT_TYPES, "tfloat32"))
                raise mistake(f"{value!r} is not a dtype; the dtypes are {names}", _UnknownDTypeError) from None
            cls._known[name] = made
        return cls._known[name]

    @property
    def bits(self) -> builtins.int:
        """The width in memory."""
        return self._stored.bits

    @property
    def bytes(self) -> builtins.int:
        """The width in whole bytes, rounded up."""
        return self._stored.bytes

    def as_torch(self) -> torch.dtype:
        """The type of a tensor that holds such elements, 4-bit ones two to a byte."""
        return self._stored.as_torch()

    def __call__(self, value: Any) -> Value:
        from ._values import convert

        return convert(value, self._stored)


def stored(name: Any) -> ir.DType:
    """The IR's type for anything that names a dtype."""
    return dtype(name)._stored


bool = dtype("bool")
int4 = dtype("int4")
int8 = dtype("int8")
int16 = short = dtype("int16")
int32 = int = dtype("int32")
int64 = long = dtype("int64")
uint4 = dtype("uint4")
uint8 = dtype("uint8")
uint16 = dtype("uint16")
uint32 = uint = dtype("uint32")
uint64 = dtype("uint64")
float4_e2m1fn = dtype("float4_e2m1fn")
float8_e4m3 = dtype("float8_e4m3")
float8_e4m3fn = dtype("float8_e4m3fn")
float8_e5m2 = dtype("float8_e5m2")
float16 = half = dtype("float16")
bfloat16 = dtype("bfloat16")
float32 = float = dtype("float32")
tfloat32 = dtype("tfloat32")
float64 = double = dtype("float64")
ptr = dtype("handle")
