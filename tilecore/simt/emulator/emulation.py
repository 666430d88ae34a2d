"""Launching a printed program on CPU tensors, and turning the runtime's reports into the user's terms."""

from __future__ import annotations

import ctypes
import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ... import ir
from ...backend import Bindings, fork_safe
from ...errors import ArgumentError, EmulationError, InternalError, Location, TargetError
from ...target import Target
from ..printer import Source
from ..printer.source import PrintedKernel
from . import arguments, build

_RESIDENT_CLUSTERS = 3
_ONE_LAUNCH_AT_A_TIME = fork_safe(threading.Lock())


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("enter", "arguments")),
        *((name, ctypes.c_uint * 3) for name in ("grid", "cluster")),
        *((name, ctypes.c_uint) for name in ("threads", "cooperative", "seed", "warp_size")),
        *((name, ctypes.c_long) for name in ("shared_bytes", "local_bytes")),
    )


class Emulation:
    """A program that runs on the CPU. It is compiled when it is first run."""

    def __init__(
        self, source: Source, program: ir.Program, target: Target, subjects: Sequence[tuple[ir.Buffer, int]] = ()
    ) -> None:
        if target.warp_size not in (8, 16, 32, 64):
            raise TargetError(f"the emulator has warps of 8, 16, 32 or 64 lanes; {target.name} has {target.warp_size}")
        self._source, self.program, self._target, self._subjects = source, program, target, subjects
        self._tensors = [each for each in (*program.parameters, *program.workspaces) if isinstance(each, ir.Buffer)]

    def run(self, bindings: Bindings) -> None:
        """Run the kernels in order. A race, a deadlock, a bad access or a failed assertion is an EmulationError."""
        added = [each for each in self.program.workspaces if each not in bindings]  # lowering with checks may add some
        bindings = {**bindings, **{each: arguments.workspace(each, bindings) for each in added}}
        for kernel, printed in zip(self.program.kernels, self._source.kernels, strict=True):
            values = dict(bindings)
            if kernel.resident_blocks is not None:
                values[kernel.resident_blocks] = _RESIDENT_CLUSTERS * math.prod(kernel.cluster)
            grid = tuple(int(ir.evaluate(extent, values)) for extent in kernel.grid)
            if min(grid) > 0:
                self._check_limits(kernel, grid)
                is_used = kernel.zeroed_if is None or ir.evaluate(kernel.zeroed_if, values)
                for workspace in kernel.zeroed if is_used else ():
                    bindings[workspace].zero_()
                self._launch(kernel, printed, grid, values)
                if is_used and kernel.left_zeroed and bindings[kernel.left_zeroed].any():
                    raise InternalError(f"{kernel.name} did not set {kernel.left_zeroed.name} back to zeros")

    def _check_limits(self, kernel: ir.Kernel, grid: tuple[int, ...]) -> None:
        target = self._target
        if any(extent > most for extent, most in zip(grid, target.max_grid, strict=True)):
            raise EmulationError(f"{kernel.name} has a grid of {grid}, but {target.name} allows {target.max_grid}")
        if any(extent % size for extent, size in zip(grid, kernel.cluster, strict=True)):
            raise EmulationError(f"{kernel.name} has a grid of {grid}, which clusters of {kernel.cluster} do not fill")
        if kernel.threads > target.max_threads or kernel.shared_bytes > target.shared_bytes:
            raise EmulationError(
                f"{kernel.name} has {kernel.threads} threads and {kernel.shared_bytes} bytes of shared memory, "
                f"but {target.name} allows {target.max_threads} and {target.shared_bytes}"
            )

    def _launch(self, kernel: ir.Kernel, printed: PrintedKernel, grid: tuple[int, ...], values: Bindings) -> None:
        held = [self._argument(parameter, printed, values) for parameter in kernel.parameters]
        pointers = (ctypes.c_void_p * len(held))(*map(ctypes.addressof, held))
        enter = ctypes.cast(self._library[f"enter_{printed.name}"], ctypes.c_void_p)
        launch = _Launch(
            *(enter, ctypes.addressof(pointers), grid, tuple(kernel.cluster), kernel.threads, kernel.cooperative),
            *(_seed(), self._target.warp_size, kernel.shared_bytes, printed.local_bytes),
        )
        with _ONE_LAUNCH_AT_A_TIME:
            runtime = build.runtime()
            try:
                runtime.emu_start(ctypes.byref(launch))
                while (report := runtime.emu_run()) is None:
                    pass  # Python runs its signal handlers here, so Ctrl-C stops a kernel that never ends
            finally:
                runtime.emu_finish()
        if report:
            raise EmulationError(self._explain(report.decode(errors="replace"), kernel))

    def _argument(self, parameter: Any, printed: PrintedKernel, values: Bindings) -> Any:
        if isinstance(parameter, ir.HiddenParameter):
            tensor = self._argument(parameter.tensor.root, printed, values)
            return self._source.dialect.emulated_parameter(parameter, tensor, values)
        if isinstance(parameter, ir.Buffer):
            name = -1 - self._tensors.index(parameter)
            return arguments.array(parameter, values[parameter], name, parameter in printed.written)
        return arguments.scalar(ir.dtype_of(parameter), values[parameter])

    @cached_property
    def _library(self) -> ctypes.CDLL:
        program, user_code = self.program, self._source.user_code
        if user_code and user_code.why_not_emulated:
            raise TargetError(user_code.why_not_emulated)
        try:
            with _ONE_LAUNCH_AT_A_TIME:
                build.runtime()
            return build.load_kernels("\n".join(self._host_text()), user_code)
        except build.Rejected as rejection:
            if user_code:
                problem = f"the emulator cannot compile the source given with {program.name}"
                raise TargetError(f"{problem}:\n{rejection}") from None
            raise InternalError(f"the host compiler rejected {program.name}:\n{rejection}") from None

    def _host_text(self) -> Iterator[str]:
        source = self._source
        yield f'#include "{source.user_code.host_header if source.user_code else "kernel.h"}"'
        yield "namespace generated {"
        yield from (function.device if function.host is None else function.host for function in source.functions)
        yield "}"
        if source.user_code:
            yield from (*source.user_code.host_definitions, source.user_code.text)
        # Each call records its line first, so that a model's reports can name the line without an extra argument.
        yield from (f"#define {name}(...) (emu::now.line = __LINE__, {name}(__VA_ARGS__))" for name in source.called)
        yield "#define for(...) for (__VA_ARGS__) if (emu::tick(), true)"
        yield "#define while(...) while (emu::tick(), (__VA_ARGS__))"
        yield "namespace generated {\n#line 1"
        yield source.kernel_text
        for kernel in source.kernels:
            passed = ", ".join(f"*({kind}*)arguments[{i}]" for i, kind in enumerate(kernel.parameter_types))
            yield f'extern "C" void enter_{kernel.name}(void* const* arguments) {{ {kernel.name}({passed}); }}'
        yield "}"

    def _explain(self, report: str, kernel: ir.Kernel) -> str:
        def fill(mark: re.Match[str]) -> str:
            kind, number = mark[1], int(mark[2])
            if kind in "AE":
                buffer, axis = self._subjects[number]
                if kind == "A":
                    return f"axis {axis} of {buffer.name}"
                return f"{buffer.name}[{', '.join(map(str, np.unravel_index(int(mark[3]), buffer.static_shape)))}]"
            if kind == "S":
                return _shared_name(kernel, number)
            if kind == "B" and number < 0:
                return self._tensors[-1 - number].name
            if not 1 <= number <= len(self._source.lines):
                return f"the start of {kernel.name}"
            line = self._source.lines[number - 1]
            return _place(line.location or kernel.location, line.text) if kind == "L" else line.subject

        return re.sub(r"\{([LBSMAE])(-?\d+)(?::(\d+))?\}", fill, report)


def _place(location: Location | None, generated: str) -> str:
    if location is None:
        return f"this generated line:\n      {generated.strip()}"
    return f"{location}:\n      {location.text}" if location.text else str(location)


def _shared_name(kernel: ir.Kernel, offset: int) -> str:
    """The shared buffers at byte `offset`, joined by "or": buffers with disjoint lifetimes may share an address."""
    found = [b.name for b, start in kernel.offsets.items() if 0 <= (offset - start) * 8 < kernel.stored_bits(b)]
    return " or ".join(dict.fromkeys(found)) or "shared memory"


def _seed() -> int:
    text = os.environ.get("TILECORE_EMULATOR_SEED") or "0"
    try:
        return int(text) % (1 << 32)
    except ValueError:
        raise ArgumentError(f"TILECORE_EMULATOR_SEED must be a whole number, not {text!r}") from None
