"""A module on one device, and the half of a launch stub that calls the driver."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from tilecore import ir
from tilecore.backend import Bindings, Launcher
from tilecore.errors import ArgumentError, TargetError
from tilecore.lowered import Lowered
from tilecore.target import Target

from ..tensor_map import LARGE_TENSOR_BIT, LAST_FAULTY_DRIVER
from .checks import Checks, can_check
from .description import Encoding, Launch, describe, zeros_symbol
from .driver import Driver
from .script import Register, Script, Value

# Numbers from cuda.h.
_DEVICE_PROCESSORS, _DEVICE_MOST_SHARED_BYTES = 16, 97
_ATTRIBUTE_WORDS = 9


@dataclass(frozen=True)
class _Function:
    launch: Launch
    handle: int
    resident_blocks: int


def _pairs(numbers: Sequence[Any]) -> list[Any]:
    """An array of 32-bit numbers, as 64-bit words."""
    return [low + high * (1 << 32) for low, high in zip(numbers[::2], (*numbers[1::2], 0), strict=False)]


def _attributes(launch: Launch) -> list[int]:
    """The CUlaunchAttributes, in words."""
    return [word for kind, value in launch.attributes for word in (kind, *_pairs(value), *[0] * (_ATTRIBUTE_WORDS - 3))]


def _config(launch: Launch, grid: Sequence[int], stream: Any, attributes: Any) -> list[Any]:
    """A CUlaunchConfig, in words."""
    sizes = _pairs((*grid, launch.kernel.threads, 1, 1, launch.kernel.shared_bytes))
    return [*sizes, stream, attributes, len(launch.attributes)]


def _retire(driver: Driver, context: int, module: int, captured: ctypes.c_uint64) -> None:
    if not captured.value:  # a CUDA graph may launch it at any later time
        driver.retire(context, module)


def _raise(driver: Driver, name: str, status: int) -> None:
    raise driver.error(f"launching {name}", status)


class Loaded:
    def __init__(
        self, driver: Driver, ordinal: int, cubin: bytes, names: Sequence[str], outline: Lowered, target: Target
    ) -> None:
        self._driver, self._outline, self._target = driver, outline, target
        self._context, self._device = driver.context(ordinal), driver.get("cuDeviceGet", ordinal)
        self._captured = ctypes.c_uint64()  # whether a launch was ever recorded in a graph
        self._owner = ctypes.c_uint64()  # 1 + the id of the stream that owns the module's zeros, or 0
        with driver.within(self._context):
            module = driver.get("cuModuleLoadData", cubin)
            weakref.finalize(self, _retire, driver, self._context, module, self._captured)
            kernels = list(zip(outline.program.kernels, names, strict=True))
            self._functions = [
                self._prepare(kernel, driver.get("cuModuleGetFunction", module, name.encode()), ordinal)
                for kernel, name in kernels
            ]
            self._zeros = [driver.find_global(module, zeros_symbol(n)) if k.left_zeroed else 0 for k, n in kernels]

    def _prepare(self, kernel: ir.Kernel, handle: int, ordinal: int) -> _Function:
        driver, launch, cluster = self._driver, describe(kernel, self._target), math.prod(kernel.cluster)
        if kernel.shared_bytes > (most := driver.attribute(ordinal, _DEVICE_MOST_SHARED_BYTES)):
            raise TargetError(
                f"{kernel.name}, compiled for {self._target.name}, needs {kernel.shared_bytes:,} bytes of shared "
                f"memory, and this GPU gives a block {most:,}"
            )
        for setting in launch.settings:
            driver.call("cuFuncSetAttribute", handle, *setting)
        if kernel.resident_blocks is None:
            return _Function(launch, handle, 0)
        if cluster > 1:
            attributes = np.array(_attributes(launch), np.uint64)
            config = np.array(_config(launch, kernel.cluster, 0, attributes.ctypes.data), np.uint64)
            resident = driver.get("cuOccupancyMaxActiveClusters", handle, config.ctypes.data) * cluster
        else:
            each = driver.get(
                "cuOccupancyMaxActiveBlocksPerMultiprocessor", handle, kernel.threads, kernel.shared_bytes
            )
            resident = each * driver.attribute(ordinal, _DEVICE_PROCESSORS)
        return _Function(launch, handle, max(resident, cluster))

    def run(self, bindings: Bindings, stream: int) -> None:
        """Launch a call that the core has checked."""
        if not self._launch_unchecked(stream, *(_bits(name, bindings[name]) for name in self._needed)):
            raise ArgumentError(f"{self._outline.program.name}: the grid is beyond the limits {self._target.max_grid}")

    def launcher(self, example: Sequence[Any]) -> Launcher | None:
        program = self._outline.program
        if not can_check((*program.parameters, *program.workspaces), example):
            return None
        script = Script(len(example))
        script.keep(self)
        checks = Checks(script, self._outline, example)
        return self._finish(script, checks.values, checks.stream())

    @cached_property
    def _needed(self) -> list[ir.Buffer | ir.Var]:
        """The parameters, workspaces and dynamic sizes."""
        program = self._outline.program
        names = [*program.parameters, *program.workspaces]
        sizes = (size for name in names if isinstance(name, ir.Buffer) for size in name.dynamic_sizes)
        return list(dict.fromkeys([*names, *sizes]))

    @cached_property
    def _launch_unchecked(self) -> Callable[..., bool]:
        count = 1 + len(self._needed)
        script = Script(count)
        stream, *words = (script.python("PyLong_AsUnsignedLongLongMask", script.argument(at)) for at in range(count))
        return self._finish(script, dict(zip(self._needed, words, strict=True)), stream)

    def _finish(self, script: Script, values: dict[Any, Value], stream: Register) -> Callable[..., bool]:
        """Completes the script with the launches. Every check that can decline the call precedes the first launch."""
        launches = [_Launch(script, self._driver, function, values, self._target) for function in self._functions]
        driver = self._driver
        current, status, capturing = (script.block([0]) for _ in range(3))
        script.call(driver.address("cuCtxGetCurrent"), script.address(current))
        elsewhere = script.op("ne", current, self._context)
        if driver.has("cuStreamGetGreenCtx"):
            with script.when(elsewhere), script.when(current):
                script.op("eq", self._is_green(script, stream), 0, into=elsewhere)
        with script.when(elsewhere):
            script.call(driver.address("cuCtxPushCurrent_v2"), self._context)
        with script.when(stream):  # the default stream cannot be captured
            script.call(driver.address("cuStreamIsCapturing"), stream, script.address(capturing))
            with script.when(capturing):
                script.op("store", ctypes.addressof(self._captured), 1)
        for launch, zeros in zip(launches, self._zeros, strict=True):
            if zeros:
                with script.when(launch.fills), script.when(script.op("eq", capturing, 0)):
                    with script.when(self._owns_zeros(script, stream)):
                        launch.use_zeros(zeros)
        thread_state = script.python("PyEval_SaveThread")  # a launch blocks while the device's queue is full
        for launch in launches:
            launch.record(stream, status)
        with script.when(elsewhere):
            script.call(driver.address("cuCtxPopCurrent_v2"), script.address(current))
        script.python("PyEval_RestoreThread", thread_state)
        with script.when(status):
            report = script.keep(partial(_raise, driver, self._outline.program.name))
            number = script.python("PyLong_FromLong", status)
            script.python("PyObject_CallOneArg", report, number)
            script.python("Py_DecRef", number)
            script.op("return", 0)
        return script.finish()

    def _owns_zeros(self, script: Script, stream: Register) -> Register:
        """Whether the stream owns the module's zeros, which it claims if they are free. The GIL guards the claim."""
        number, owns, owner = script.block([0]), script.block([0]), ctypes.addressof(self._owner)
        status = script.call_int(self._driver.address("cuStreamGetId"), stream, script.address(number))
        with script.when(script.op("eq", status, 0)):
            claim = script.op("add", number, 1)
            with script.when(script.op("eq", script.op("load", owner), 0)):
                script.op("store", owner, claim)
            script.op("eq", script.op("load", owner), claim, into=owns)
        return owns

    def _is_green(self, script: Script, stream: Register) -> Register:
        """Whether the stream is in a green context of our device: a subset of its SMs, with the primary's modules.

        Such a context must stay current. The default stream belongs to the current context, so switching to the primary
        context would run the kernel outside the caller's SMs and out of order with the caller's work.
        """
        green, device = script.block([0]), script.block([0xFFFFFFFF])
        script.call(self._driver.address("cuStreamGetGreenCtx"), stream, script.address(green))
        script.call(self._driver.address("cuCtxGetDevice"), script.address(device))
        return script.op("and", script.op("ne", green, 0), script.op("eq", device, self._device))


class _Launch:
    """One kernel's part of a script. The constructor records the arithmetic, and `record` the driver calls."""

    def __init__(
        self, script: Script, driver: Driver, function: _Function, values: dict[Any, Value], target: Target
    ) -> None:
        self._script, self._driver, self._function = script, driver, function
        kernel = function.launch.kernel
        if kernel.resident_blocks is not None:
            values = {**values, kernel.resident_blocks: function.resident_blocks}
        self._grid = [script.evaluate(extent, values) for extent in kernel.grid]
        self._has_blocks: Value = 1
        for extent in self._grid:
            self._has_blocks = script.op("and", self._has_blocks, script.op("slt", 0, extent))
        with script.when(self._has_blocks):
            for extent, limit in zip(self._grid, target.max_grid, strict=True):
                script.require(script.op("sle", extent, limit))
            self._evaluate(values)

    def _evaluate(self, values: dict[Any, Value]) -> None:
        script, driver, launch, kernel = self._script, self._driver, self._function.launch, self._function.launch.kernel
        # The kernel reads each parameter from the first (low) bytes of its 64-bit script register.
        self._encodings: list[list[Value]] = []
        places = [
            self._tensor_map(parameter, values)
            if isinstance(parameter, Encoding)
            else script.address(script.block([values[parameter]]))
            for parameter in launch.parameters
        ]
        self._parameters = self._array(places)
        repairs = launch.repairs if launch.repairs and driver.get("cuDriverGetVersion") <= LAST_FAULTY_DRIVER else []
        self._repairs = [(places[at], script.evaluate(is_small, values)) for at, is_small in repairs]
        self._places = dict(zip(kernel.parameters, places, strict=True))
        self._zeroings: dict[Any, tuple[Value, Register]] = {
            buffer: (values[buffer], script.block([script.evaluate(size, values)])) for buffer, size in launch.zeroings
        }

    @property
    def fills(self) -> Register:
        """Whether this call would fill the kernel's `left_zeroed` workspace."""
        _, size = self._zeroings[self._function.launch.kernel.left_zeroed]
        return self._script.op("mul", self._has_blocks, size)

    def use_zeros(self, address: int) -> None:
        """Passes that address in place of the `left_zeroed` workspace, which then needs no fill."""
        buffer = self._function.launch.kernel.left_zeroed
        self._script.op("store", self._places[buffer], address)
        self._script.op("or", 0, into=self._zeroings[buffer][1])

    def _array(self, words: Sequence[Value]) -> Register:
        return self._script.address(self._script.block(words))

    def _tensor_map(self, encoding: Encoding, values: dict[Any, Value]) -> Register:
        script, (type_code, rank, tensor, extents, strides, box, steps, *codes) = self._script, encoding
        place = script.address(script.block([0] * 16, alignment=128))
        wide = [extent if isinstance(extent, int) else ir.cast(extent, "int64") for extent in box]
        arrays = extents, strides, _pairs(wide), _pairs(steps)
        pointers = (self._array([script.evaluate(word, values) for word in array]) for array in arrays)
        self._encodings.append([place, type_code, rank, values[tensor], *pointers, *codes])
        return place

    def record(self, stream: Register, status: Register) -> None:
        script, launch = self._script, self._function.launch
        with script.when(self._has_blocks):
            config = script.block(_config(launch, (0, 0, 0), stream, self._array(_attributes(launch))))
            x, y, z = self._grid
            script.op("or", x, script.op("shl", y, 32), into=config)
            script.op("or", z, config + 1, into=config + 1)

            def call(function: str, *arguments: Value) -> None:
                with script.when(script.op("eq", status, 0)):
                    script.call_int(self._driver.address(function), *arguments, into=status)

            for arguments in self._encodings:
                call("cuTensorMapEncodeTiled", *arguments)
            for place, is_small in self._repairs:
                with script.when(is_small):
                    word = script.op("and", script.op("load", place, 8), ~LARGE_TENSOR_BIT)
                    script.op("store", script.op("add", place, 8), word)
            for address, size in self._zeroings.values():
                with script.when(script.op("ne", size, 0)):
                    call("cuMemsetD8Async", address, 0, size, stream)
            call("cuLaunchKernelEx", script.address(config), self._function.handle, self._parameters, 0)


def _bits(name: ir.Buffer | ir.Var, value: Any) -> int:
    if isinstance(name, ir.Buffer):
        return 0 if value is None else int(value.data_ptr())
    dtype = ir.dtype_of(name)
    return int.from_bytes(np.array(value, dtype.as_numpy()).tobytes(), "little") if dtype.is_float else int(value)
