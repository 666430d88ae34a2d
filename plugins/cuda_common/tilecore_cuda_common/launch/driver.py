"""The CUDA driver, through ctypes."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from tilecore.errors import TargetError

from .script import address_of

_UNLOAD_AFTER = 32  # modules


class Driver:
    """Handles are Python ints. Every function used here takes only integers and pointers."""

    def __init__(self, path: str) -> None:
        try:
            self._library = ctypes.CDLL(path)
        except OSError as failure:
            raise TargetError(f"cannot load the CUDA driver: {failure}") from None
        self._contexts: dict[int, int] = {}
        self._unused: dict[int, list[int]] = defaultdict(list)  # modules to unload, by their context
        self.call("cuInit", 0)

    def has(self, function: str) -> bool:
        return hasattr(self._library, function)

    def address(self, function: str) -> int:
        if not self.has(function):
            raise TargetError(f"the CUDA driver lacks {function}; it takes one for CUDA 12 or later")
        return address_of(getattr(self._library, function))

    def call(self, function: str, *arguments: Any) -> None:
        words = (ctypes.c_uint64(argument) if isinstance(argument, int) else argument for argument in arguments)
        if status := getattr(self._library, function)(*words):
            raise self.error(function, status)

    def get(self, function: str, *arguments: Any) -> int:
        """Call a function whose first parameter receives its result."""
        result = ctypes.c_uint64()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value

    def find_global(self, module: int, name: str) -> int:
        """The address of a module's global, or 0 if there is none, as when a callback has replaced the source."""
        address = ctypes.c_uint64()
        status = self._library.cuModuleGetGlobal_v2(ctypes.byref(address), None, ctypes.c_uint64(module), name.encode())
        return 0 if status else address.value

    def error(self, action: str, status: int) -> TargetError:
        name, meaning = ctypes.c_char_p(), ctypes.c_char_p()
        self._library.cuGetErrorName(status, ctypes.byref(name))
        self._library.cuGetErrorString(status, ctypes.byref(meaning))
        return TargetError(
            f"{action} failed with {(name.value or b'').decode() or status}: {(meaning.value or b'').decode()}"
        )

    def attribute(self, ordinal: int, attribute: int) -> int:
        return self.get("cuDeviceGetAttribute", attribute, self.get("cuDeviceGet", ordinal))

    def context(self, ordinal: int) -> int:
        """The device's primary context, which is torch's."""
        if ordinal not in self._contexts:
            self._contexts[ordinal] = self.get("cuDevicePrimaryCtxRetain", self.get("cuDeviceGet", ordinal))
        return self._contexts[ordinal]

    @contextmanager
    def within(self, context: int) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self.get("cuCtxPopCurrent_v2")

    def retire(self, context: int, module: int) -> None:
        """Queues a module for unloading. It calls no driver function: the GC may run it during a graph capture."""
        self._unused[context].append(module)

    def unload_retired(self, context: int) -> None:
        """Unloads the retired modules once there are many. Their kernels may still run, so it synchronises first."""
        unused = self._unused[context]
        if len(unused) >= _UNLOAD_AFTER:
            self._unused[context] = []
            with self.within(context):
                self.call("cuCtxSynchronize")
                while unused:
                    self.call("cuModuleUnload", unused.pop())


@cache
def system_driver() -> Driver:
    return Driver("libcuda.so.1")
