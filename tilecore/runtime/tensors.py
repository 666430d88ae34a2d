"""The torch tensor that stands for a buffer: its shape, its strides and its memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .. import ir
from ..errors import ArgumentError

Values = dict[ir.Buffer | ir.Var, Any]


def name_of(parameter: ir.Buffer | ir.Var) -> str:
    return parameter.name if isinstance(parameter, ir.Buffer) else ir.name_of(parameter)


def variables_of(parameter: ir.Buffer | ir.Var) -> set[ir.Var]:
    return parameter.dynamic_sizes if isinstance(parameter, ir.Buffer) else set()


def packing(buffer: ir.Buffer) -> int:
    """How many of the buffer's elements one element of its tensor holds."""
    return 2 if buffer.dtype.bits == 4 else 1


def _whole(number: Any) -> Any:
    return number if isinstance(number, torch.SymInt) else int(number)


def tensor_shape(buffer: ir.Buffer, values: Values) -> tuple[int, ...]:
    """The shape that the buffer's tensor has, given the dynamic sizes."""
    shape = [_whole(ir.evaluate(extent, values)) for extent in buffer.shape]
    return (*shape[:-1], *(-(-last // packing(buffer)) for last in shape[-1:]))


def tensor_strides(buffer: ir.Buffer, values: Values) -> tuple[float, ...]:
    """The strides that the buffer's tensor has. A row of an odd number of 4-bit elements gives a fraction."""
    strides = [_whole(ir.evaluate(stride, values)) for stride in buffer.element_strides]
    if packing(buffer) == 1:
        return tuple(strides)
    return (*(stride / 2 if stride % 2 else stride // 2 for stride in strides[:-1]), *strides[-1:])


def allocate(buffer: ir.Buffer, values: Values, device: torch.device) -> torch.Tensor:
    """An uninitialised tensor for the buffer."""
    shape = tensor_shape(buffer, values)
    if buffer.strides is None:
        return torch.empty(shape, dtype=buffer.dtype.as_torch(), device=device)
    strides = [_whole(stride) for stride in tensor_strides(buffer, values)]
    return torch.empty_strided(shape, strides, dtype=buffer.dtype.as_torch(), device=device)


@dataclass(frozen=True)
class KernelParam:
    """A parameter, as `kernel.params` shows it and a supplier of inputs is given it."""

    parameter: ir.Buffer | ir.Var
    device: torch.device
    sizes: Mapping[str, int] = field(default_factory=dict)  # the dynamic sizes to use, by name

    @property
    def name(self) -> str:
        return name_of(self.parameter)

    @property
    def dtype(self) -> ir.DType:
        return ir.dtype_of(self.parameter) if self.is_scalar() else self.parameter.dtype

    @property
    def shape(self) -> list[int | ir.Expr]:
        return [] if self.is_scalar() else list(self.parameter.shape)

    def is_scalar(self) -> bool:
        return not isinstance(self.parameter, ir.Buffer)

    def torch_dtype(self) -> torch.dtype:
        return self.dtype.as_torch()

    def tilelang_dtype(self) -> Any:
        from ..language import dtype

        return dtype(self.dtype)

    def is_boolean(self) -> bool:
        return self.dtype == "bool"

    def is_unsigned(self) -> bool:
        return self.dtype.startswith("uint")

    def is_float8(self) -> bool:
        return self.dtype.startswith("float8")

    def is_float4(self) -> bool:
        return self.dtype.startswith("float4")

    def empty(self) -> torch.Tensor:
        """An uninitialised tensor that fits."""
        values = {size: self.sizes.get(ir.name_of(size)) for size in variables_of(self.parameter)}
        if unknown := sorted(ir.name_of(size) for size, value in values.items() if value is None):
            raise ArgumentError(
                f"cannot generate {self.name} without a value for {unknown[0]}; give the inputs yourself"
            )
        return allocate(self.parameter, values, self.device)


def layout_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Where the tensor's elements lie, as NumPy's array interface says it."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize * (extent > 1) for extent, stride in axes),
    }


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors share a byte without being the same elements in the same places.

    The left and right halves of a matrix interleave, and share none. NumPy decides that from addresses alone.
    """
    if (layouts := [layout_of(one), layout_of(other)])[0] == layouts[1]:
        return False
    first, second = (np.asarray(SimpleNamespace(__array_interface__=layout)) for layout in layouts)
    return bool(np.may_share_memory(first, second, max_work=100_000))  # type: ignore[arg-type]
