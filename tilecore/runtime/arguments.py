"""Checking a call against a program's parameters, and allocating what the caller leaves out."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from .. import ir
from ..errors import ArgumentError, ProgramError
from ..lowered import Aliases, Lowered
from ..target import Target
from .tensors import Values, allocate, layout_of, name_of, overlap, packing, tensor_shape, tensor_strides, variables_of
from .uses import Uses

Completer = Callable[[Sequence[Any]], list[Any] | None]


def _factor(source: ir.SizeSource) -> int:
    """The factor from torch's size or stride to the buffer's: 2 for a 4-bit tensor's last size and outer strides."""
    is_last = source.axis == len(source.tensor.shape) - 1
    return packing(source.tensor) if is_last != source.is_stride else 1


def _found(source: ir.SizeSource, tensor: torch.Tensor) -> int:
    return (tensor.stride() if source.is_stride else tensor.shape)[source.axis] * _factor(source)


def _is_only_added_to(tensor: ir.Buffer, program: ir.Program) -> bool:
    bodies = [stmt for kernel in program.kernels for stmt in kernel.body]
    adds = [stmt for stmt in ir.find(bodies, ir.Atomic) if stmt.buffer.root is tensor and stmt.op == "add"]
    return 0 < len(adds) == sum(each.writes for each in ir.accesses(bodies) if each.buffer.root is tensor)


class Signature:
    """How a program is called: which parameters the caller passes, and which are allocated and returned."""

    def __init__(
        self, program: ir.Program, out_idx: int | Sequence[int] | None, traced: ir.Program | None = None
    ) -> None:
        """`traced` has the statements, if `program` is an outline without them."""
        self.program = program
        self.outputs = self._output_positions(out_idx)
        self.everything = (*program.parameters, *program.workspaces)
        self.inputs = [parameter for at, parameter in enumerate(program.parameters) if at not in self.outputs]
        self.allocated = sorted((*self.outputs, *range(len(program.parameters), len(self.everything))))
        # Programs that only add to an output count on fresh memory being zero. It is so only by luck, so make it so.
        traced = traced or program
        self._sums = {at for at in self.outputs if _is_only_added_to(traced.parameters[at], traced)}

        self._scalars = {each: at for at, each in enumerate(self.inputs) if not isinstance(each, ir.Buffer)}
        self._sources = ir.size_sources([each for each in self.inputs if isinstance(each, ir.Buffer)], self._scalars)
        known = {*self._scalars, *(source.size for source in self._sources)}
        for buffer in self.everything:
            if unknown := variables_of(buffer) - known:
                raise ProgramError(
                    f"{buffer.name} has the dynamic size {min(map(ir.name_of, unknown))}, which a call cannot tell: "
                    "a dimension or a stride of some input must be the size itself, or a linear form such as 2 * n + 1",
                    buffer.location or program.location,
                )

    def _output_positions(self, out_idx: int | Sequence[int] | None) -> tuple[int, ...]:
        parameters = self.program.parameters
        if out_idx is None:
            return self.program.outputs
        given = list(out_idx) if isinstance(out_idx, list | tuple | range) else [out_idx]
        if given and self.program.outputs:
            raise self.error("out_idx cannot be given for a program that makes its outputs with T.empty")
        positions: list[int] = []
        for index in given:
            if not isinstance(index, int) or not -len(parameters) <= index < len(parameters):
                raise self.error(f"out_idx has {index!r}, and the program has {len(parameters)} parameters")
            if not isinstance(parameters[index], ir.Buffer):
                raise self.error(f"out_idx names {name_of(parameters[index])}, which is not a tensor")
            if index % len(parameters) in positions:
                raise self.error(f"out_idx names {name_of(parameters[index])} twice")
            positions.append(index % len(parameters))
        return tuple(positions) or self.program.outputs

    def error(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.program.name}: {problem}")

    def results(self, everything: Sequence[Any]) -> Any:
        """What a call returns: nothing, a tensor or a list of them."""
        if len(self.outputs) == 1:
            return everything[self.outputs[0]]
        return [everything[at] for at in self.outputs] or None

    def _allocate(self, at: int, values: Values, device: torch.device) -> torch.Tensor:
        tensor = allocate(buffer := self.everything[at], values, device)
        axes = zip(tensor.shape, tensor.stride(), strict=True) if buffer.strides else ()
        if any(stride == 0 and extent > 1 for extent, stride in axes) and tensor.numel():
            problem = f"{buffer.name} would have the strides {tensor.stride()}, so its elements would share memory"
            raise self.error(f"{problem}; pass the tensor that its strides are read from as .contiguous()")
        return tensor.zero_() if at in self._sums else tensor

    def completer(self, device: torch.device, example: Sequence[Any] = ()) -> Completer:
        """The fast path: a function that adds outputs and workspaces to a call's arguments, or gives None on failure.

        It checks nothing; the launcher does. `example` is a full argument list, with None where these calls pass None.
        """
        absent = {parameter for parameter, value in zip(self.everything, example, strict=False) if value is None}
        present = [each for each in self.inputs if isinstance(each, ir.Buffer) and each not in absent]
        sources = ir.size_sources(present, self._scalars)
        zeros = dict.fromkeys({source.size for source in self._sources} - {source.size for source in sources}, 0)
        makers: list[tuple[int, Callable[..., torch.Tensor], bool]] = []
        needed: set[ir.Var] = set()
        for at in self.allocated:
            buffer = self.everything[at]
            variables = variables_of(buffer)
            needed |= variables
            if variables or buffer.strides is not None or at in self._sums:
                makers.append((at, partial(self._allocate, at, device=device), True))
            else:
                empty = partial(torch.empty, tensor_shape(buffer, {}), dtype=buffer.dtype.as_torch(), device=device)
                makers.append((at, empty, False))
        # Most sizes are just a scalar argument or a dimension: (size, the input's position, its axis or None, factor).
        plain: list[tuple[ir.Var, int, int | None, int]] = []
        solved: list[tuple[int, ir.SizeSource]] = []
        for source in reversed(sources):
            if source.size in needed:
                needed |= ir.free_vars(source.formula)
                position = next(at for at, each in enumerate(self.inputs) if each is source.tensor)
                if source.stands_alone and not source.is_stride:
                    plain.append((source.size, position, source.axis, _factor(source)))
                else:
                    solved.insert(0, (position, source))
        plain += [(scalar, position, None, 1) for scalar, position in self._scalars.items() if scalar in needed]

        def complete(arguments: Sequence[Any]) -> list[Any] | None:
            everything, sizes = list(arguments), {**zeros}
            try:
                for size, position, axis, factor in plain:
                    sizes[size] = arguments[position] if axis is None else arguments[position].shape[axis] * factor
                for position, source in solved:
                    sizes[ir.FOUND] = _found(source, arguments[position])
                    sizes[source.size] = ir.evaluate(source.formula, sizes)
                for at, make, takes_sizes in makers:
                    everything.insert(at, make(sizes) if takes_sizes else make())
            except Exception:  # `bind` meets the same problem, and can name it
                return None
            return everything

        return complete

    def fake_results(self, arguments: Sequence[Any], device: torch.device, example: Sequence[Any] = ()) -> Any:
        """What a call returns, allocated and not computed, for torch's tracing. `example` is as for `completer`."""
        if (everything := self.completer(device, example)(arguments)) is None:
            raise self.error("the outputs' shapes do not follow from the shapes of these arguments")
        return self.results(everything)

    def from_dlpack(self, arguments: Sequence[Any]) -> list[Any] | None:
        """The arguments with other libraries' arrays as torch tensors on the same memory. None if there are none."""
        converted = None
        for at, (parameter, value) in enumerate(zip(self.inputs, arguments, strict=False)):
            if not isinstance(value, torch.Tensor) and hasattr(value, "__dlpack__"):
                converted = converted or list(arguments)
                try:
                    # torch has no negative strides, and some releases abort on them.
                    if isinstance(value, np.ndarray) and (
                        min(value.strides, default=0) < 0 or not value.flags.writeable
                    ):
                        raise BufferError("it is reversed or read-only")
                    converted[at] = from_dlpack(value)
                except (BufferError, RuntimeError, TypeError, ValueError) as failure:
                    raise self.error(f"{name_of(parameter)} cannot be shared through DLPack: {failure}") from None
        return converted

    def bind(
        self, arguments: Sequence[Any], lowered: Lowered, default_device: Callable[[], torch.device]
    ) -> tuple[Values, torch.device]:
        """Check a call, and give a value to every parameter, workspace and dynamic size."""
        if len(arguments) != len(self.inputs):
            names = ", ".join(map(name_of, self.inputs))
            returned = ", ".join(name_of(self.everything[at]) for at in self.outputs)
            raise self.error(
                f"expected {len(self.inputs)} arguments ({names}), got {len(arguments)}"
                + (f"; the kernel itself allocates and returns {returned}" if returned else "")
            )
        values: Values = {}
        for parameter, argument in zip(self.inputs, arguments, strict=True):
            if isinstance(parameter, ir.Buffer):
                values[parameter] = self._tensor(parameter, argument, parameter in lowered.touched)
            else:
                values[parameter] = self._scalar(parameter, argument)
        device = self._device(arguments) or default_device()
        origins = self._read_sizes(values)
        self._zero_absent_sizes(values, origins)
        try:
            for at in self.allocated:
                buffer = self.everything[at]
                if min(shape := tensor_shape(buffer, values), default=0) < 0:
                    raise self.error(f"{buffer.name} would have the shape {shape}")
                values[buffer] = self._allocate(at, values, device)
            for buffer, tensor in _tensors(values):
                self._check_layout(buffer, tensor, values, origins)
        except ZeroDivisionError:
            raise self.error(f"a size divides by zero, with {_numbers(values)}") from None
        self._check_overlap(values, lowered)
        return values, device

    def _tensor(self, buffer: ir.Buffer, tensor: object, touched: bool) -> torch.Tensor | None:
        name = buffer.name
        if tensor is None and not touched:
            return None
        if not isinstance(tensor, torch.Tensor):
            found = "None; the kernel uses it" if tensor is None else type(tensor).__name__
            raise self.error(f"{name} must be a tensor, not {found}")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            raise self.error(f"{name} must be an ordinary dense tensor, not a sparse, nested or lazily negated one")
        expected = buffer.dtype.as_torch()
        if tensor.dtype != expected and not (packing(buffer) == 2 and tensor.dtype in (torch.int8, torch.uint8)):
            raise self.error(f"{name} must have the dtype {expected}, not {tensor.dtype}")
        if tensor.ndim != len(buffer.shape):
            raise self.error(
                f"{name} must have {len(buffer.shape)} dimensions, and has the shape {tuple(tensor.shape)}"
            )
        if self._address(name, tensor) % buffer.dtype.bytes:
            raise self.error(f"{name} is not aligned to the size of its elements")
        return tensor

    def _address(self, name: str, tensor: torch.Tensor) -> int:
        try:
            address = tensor.data_ptr() if tensor.untyped_storage().data_ptr() else 0
        except RuntimeError:
            address = 0
        if tensor.numel() and not address:
            raise self.error(f"{name} has no memory of its own; it is a meta, fake, freed or wrapped tensor")
        return address

    def _scalar(self, variable: ir.Var, value: Any) -> int | float:
        name, dtype = ir.name_of(variable), ir.dtype_of(variable)
        if dtype == "int64" and isinstance(value, torch.Tensor) and name not in self.program.numbers:  # a T.ptr
            return self._address(name, value)
        if dtype.is_float and isinstance(value, numbers.Real):
            return dtype.convert(float(value))
        if dtype.is_float or not isinstance(value, numbers.Integral | np.bool_):
            kind = "number" if dtype.is_float else "whole number"
            raise self.error(f"{name} must be a {kind} ({dtype}), not {type(value).__name__}")
        if not dtype.smallest <= int(value) <= dtype.largest:
            raise self.error(f"{name} is {value}, which does not fit {dtype}")
        return int(value)

    def _device(self, arguments: Sequence[Any]) -> torch.device | None:
        pairs = zip(self.inputs, arguments, strict=True)
        placed = [(name_of(parameter), value.device) for parameter, value in pairs if isinstance(value, torch.Tensor)]
        for name, device in placed[1:]:
            if device != placed[0][1]:
                raise self.error(f"{name} is on the device {device}, and {placed[0][0]} is on {placed[0][1]}")
        return placed[0][1] if placed else None

    def _read_sizes(self, values: Values) -> dict[ir.Var, str]:
        """Add the dynamic sizes to the values. Returns the name of the tensor that each was read from."""
        present, origins = dict(_tensors(values)), {}
        arbitrary = {  # where there is no second element, torch's stride says nothing
            (buffer, axis)
            for buffer, tensor in present.items()
            for axis, extent in enumerate(tensor.shape)
            if extent == 1 or tensor.numel() == 0
        }
        for source in ir.size_sources(list(present), self._scalars, arbitrary):
            name, size, dtype = source.tensor.name, ir.name_of(source.size), ir.dtype_of(source.size)
            found = _found(source, present[source.tensor])
            value = values[source.size] = int(ir.evaluate(source.formula, {**values, ir.FOUND: found}))
            origins[source.size] = name
            if max(found, value) > dtype.largest:
                what = f"{size} {value}" if value > dtype.largest else f"{ir.format_expr(source.declared)} {found}"
                raise self.error(f'{name} makes {what}, too much for {dtype}; declare it "int64"')
            if source.is_stride and (source.tensor, source.axis) in arbitrary:
                values[source.size] = max(value, 0)
            elif value < 0 or ir.evaluate(source.declared, values) != found:
                place = f"{'stride' if source.is_stride else 'dimension'} {source.axis} of {name}"
                others = {each: values[each] for each in ir.free_vars(source.declared) - {source.size}}
                raise self.error(
                    f"{place} is declared as {ir.format_expr(source.declared)}, and is {found}, "
                    + (f"which would make {size} negative" if value < 0 else f"which no whole {size} gives")
                    + (f" with {_numbers(others)}" if others else "")
                )
        return origins

    def _zero_absent_sizes(self, values: Values, origins: dict[ir.Var, str]) -> None:
        """Set to 0 each size that only tensors passed as None have. Refuse the call if that would empty a grid."""
        absent = [buffer for buffer in self.inputs if values[buffer] is None]
        unknown = {size: buffer for buffer in absent for size in variables_of(buffer) if size not in values}
        for size, buffer in unknown.items():
            values[size], origins[size] = 0, f"{buffer.name}, which is None"
        for extent in (extent for kernel in self.program.kernels for extent in kernel.grid) if unknown else ():
            for size in ir.free_vars(extent) & unknown.keys():
                with suppress(ZeroDivisionError):
                    if ir.evaluate(extent, values) > 0 or ir.evaluate(extent, {**values, size: 1 << 20}) <= 0:
                        continue
                problem = f"the size {ir.name_of(size)} is read from it, and the grid would be empty"
                raise self.error(f"{unknown[size].name} cannot be None: {problem}")

    def _check_layout(
        self, buffer: ir.Buffer, tensor: torch.Tensor, values: Values, origins: dict[ir.Var, str]
    ) -> None:
        def mismatch(what: str, expected: object, found: object, hint: str = "") -> ArgumentError:
            variables = variables_of(buffer)
            remarks = sorted(
                f"{ir.name_of(size)} = {values[size]} from {origins.get(size, 'the call')}"
                for size in variables
                if origins.get(size) != buffer.name
            )
            remarks += ["two elements to a byte"] * (packing(buffer) == 2)
            aside = f" ({', '.join(remarks)})" if remarks else ""
            return self.error(f"{buffer.name} must have the {what} {expected}{aside}, not {found}{hint}")

        if (shape := tensor_shape(buffer, values)) != tensor.shape:
            raise mismatch("shape", shape, tuple(tensor.shape))
        strides = tensor_strides(buffer, values)
        if tensor.numel() and any(extent > 1 and stride % 1 for extent, stride in zip(shape, strides, strict=True)):
            raise self.error(f"{buffer.name} packs two elements to a byte, so each row must have an even number")
        axes = zip(shape, strides, tensor.stride(), strict=True)
        if tensor.numel() and any(extent > 1 and stride != found for extent, stride, found in axes):
            hint = f"; pass {buffer.name}.contiguous()" if buffer.strides is None and not tensor.is_contiguous() else ""
            raise mismatch("strides", strides, tensor.stride(), hint)
        if tensor.numel() and packing(buffer) == 2 and strides[-1:] not in ((), (1,)):
            raise self.error(f"{buffer.name} packs two elements to a byte, so its last stride must be 1")

    def _check_overlap(self, values: Values, lowered: Lowered) -> None:
        used = [(buffer, tensor) for buffer, tensor in _tensors(values) if buffer in lowered.touched and tensor.numel()]
        for pair in itertools.combinations(used, 2):
            (first, one), (second, other) = pair if pair[0][0] in lowered.written else pair[::-1]
            if first in lowered.written and overlap(one, other):
                raise self.error(
                    f"{first.name} is written, and overlaps {second.name} in memory; "
                    "pass tensors that are apart, or the very same tensor for both"
                )

    def check_grids(self, lowered: Lowered, values: Values, target: Target) -> None:
        for kernel in lowered.program.kernels:
            known = values if kernel.resident_blocks is None else {**values, kernel.resident_blocks: 1}
            try:
                grid = tuple(int(ir.evaluate(extent, known)) for extent in kernel.grid)
            except ZeroDivisionError:
                raise self.error(f"the grid divides by zero, with {_numbers(values)}") from None
            if min(grid) > 0 and any(extent > limit for extent, limit in zip(grid, target.max_grid, strict=True)):
                raise self.error(f"with {_numbers(values)} the grid is {grid}; {target.name} allows {target.max_grid}")


def aliases_in(uses: Uses, values: Values) -> Aliases:
    """Pairs (parameter, first parameter given the same tensor), for each tensor that is passed twice and written."""
    used = [(buffer, tensor) for buffer, tensor in _tensors(values) if buffer in uses.touched and tensor.numel()]
    if len({tensor.data_ptr() for _, tensor in used}) == len(used):
        return ()
    groups: dict[Hashable, list[ir.Buffer]] = {}
    for buffer, tensor in used:
        groups.setdefault(tuple(layout_of(tensor).values()), []).append(buffer)
    shared = (group for group in groups.values() if not uses.written.isdisjoint(group))
    return tuple((other, first) for first, *others in shared for other in others)


def unmet_assumption(lowered: Lowered, values: Values) -> str | None:
    """A message for the first alignment or condition that the lowering assumes and this call breaks, or None."""
    for buffer, alignment in lowered.alignments.items():
        if values[buffer] is not None and values[buffer].data_ptr() % alignment:
            return f"{buffer.name} must be aligned to {alignment} bytes"
    for condition in lowered.requires:
        with suppress(ZeroDivisionError):
            if ir.evaluate(condition, values):
                continue
        return f"{condition} must hold, and does not with {_numbers(values)}"
    return None


def _tensors(values: Values) -> Iterator[tuple[ir.Buffer, torch.Tensor]]:
    return ((buffer, value) for buffer, value in values.items() if isinstance(value, torch.Tensor))


def _numbers(values: Values) -> str:
    named = [f"{ir.name_of(key)} = {value}" for key, value in values.items() if not isinstance(key, ir.Buffer)]
    return ", ".join(named) or "these shapes"
