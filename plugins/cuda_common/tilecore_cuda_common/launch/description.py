"""What the driver is told about one kernel, as data. An ordinary call and an exported launcher both follow it.

Every size in it is index arithmetic on scalar parameters and dynamic sizes, which the launcher evaluates at each call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilecore import ir
from tilecore.errors import InternalError
from tilecore.target import Target

from ..tensor_map import ELEMENT_TYPES, SWIZZLES, TensorMap

# Numbers from cuda.h.
FUNCTION_MOST_SHARED_BYTES, FUNCTION_LARGE_CLUSTERS = 8, 14
LAUNCH_COOPERATIVE, LAUNCH_CLUSTER, LAUNCH_EARLY = 2, 4, 6
_PORTABLE_CLUSTER = 8


class Encoding(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled that follow the map itself, in order."""

    type_code: int
    rank: int
    tensor: ir.Buffer  # stands for its address
    extents: tuple[int | ir.Expr, ...]
    byte_strides: tuple[int | ir.Expr, ...]
    box: tuple[int | ir.Expr, ...]
    element_strides: tuple[int, ...]
    interleave: int
    swizzle: int
    l2_promotion: int
    fill: int


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: ir.Kernel  # for its grid, threads and shared memory
    settings: list[tuple[int, int]]  # the function's attributes and their values, set once it is loaded
    attributes: list[tuple[int, tuple[int, int, int]]]  # the launch's attributes and their values
    parameters: list[ir.Buffer | ir.Var | Encoding]
    zeroings: list[tuple[ir.Buffer, int | ir.Expr]]  # workspaces to clear before the launch, and their bytes (maybe 0)
    repairs: list[tuple[int, ir.Expr]]  # (position, condition) of tensor maps that may need LARGE_TENSOR_BIT cleared


def zeros_symbol(name: str) -> str:
    """The global that stands in for the `left_zeroed` workspace of the kernel of that name, to spare a launch its fill.

    Two launches must not use it at once. So the first stream to ask owns it, and a graph never has it.
    """
    return f"{name}_zeros"


def define_zeros(kernels: Sequence[ir.Kernel], names: Sequence[str]) -> str:
    """The CUDA that defines those globals. The driver zeroes them as it loads the module."""
    return "".join(
        f"__device__ __align__(128) char {zeros_symbol(name)}[{buffer.size * buffer.dtype.bytes}];\n"
        for kernel, name in zip(kernels, names, strict=True)
        if (buffer := kernel.left_zeroed)
    )


def describe(kernel: ir.Kernel, target: Target) -> Launch:
    settings = [(FUNCTION_MOST_SHARED_BYTES, kernel.shared_bytes)]
    settings += [(FUNCTION_LARGE_CLUSTERS, 1)] * (math.prod(kernel.cluster) > _PORTABLE_CLUSTER)
    # An early (PDL) launch needs griddepcontrol, or the kernel could not wait for the previous one. A cooperative grid
    # cannot start early, since all its blocks must be resident at once.
    starts_early = kernel.starts_early and "griddepcontrol" in target.features and not kernel.cooperative
    attributes = [(LAUNCH_CLUSTER, kernel.cluster)] * (kernel.cluster != (1, 1, 1))
    attributes += [(LAUNCH_COOPERATIVE, (1, 0, 0))] * kernel.cooperative
    attributes += [(LAUNCH_EARLY, (1, 0, 0))] * starts_early  # programmatic stream serialisation
    parameters = [_encoding(each) if isinstance(each, ir.HiddenParameter) else each for each in kernel.parameters]
    zeroings = [
        (buffer, math.prod((ir.cast(ir.as_expr(size), "int64") for size in buffer.shape), start=buffer.dtype.bytes))
        for buffer in kernel.zeroed
    ]
    if kernel.zeroed_if is not None:
        zeroings = [
            (buffer, ir.make("select", kernel.zeroed_if, size, ir.const(0, "int64"))) for buffer, size in zeroings
        ]
    maps = [(at, each) for at, each in enumerate(kernel.parameters) if isinstance(each, TensorMap)]
    repairs = [(at, each.is_small) for at, each in maps if target.version >= (10, 0)]
    return Launch(kernel, settings, attributes, parameters, zeroings, repairs)


def _encoding(tensor_map: ir.HiddenParameter) -> Encoding:
    if not isinstance(tensor_map, TensorMap):
        raise InternalError(f"the CUDA back end cannot make the parameter {type(tensor_map).__name__}")
    element, rank = tensor_map.element, len(tensor_map.box)
    code = ELEMENT_TYPES.index(element if element in ELEMENT_TYPES else f"uint{element.bytes * 8}")
    return Encoding(
        code if tensor_map.type_code is None else tensor_map.type_code,
        rank,
        tensor_map.tensor,
        tensor_map.extents,
        tensor_map.byte_strides,
        tensor_map.box,
        tensor_map.element_strides or (1,) * rank,
        tensor_map.interleave,
        SWIZZLES.index(tensor_map.swizzle_bytes),
        tensor_map.l2_promotion,
        int(tensor_map.fills_nan),
    )
