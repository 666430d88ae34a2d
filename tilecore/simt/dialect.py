"""The vendor-specific parts of the generated C++.

The kit has the signature of each device function and its model for the emulator. A dialect gives only the statements
that the device runs. Those may use a small float's bits: `fp16` and `bf16` are structs with a member `bits`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import ir
from ..backend import Bindings
from ..target import Options, Target
from .device_function import DeviceFunction


@dataclass(frozen=True)
class AtomicAccess:
    """An atomic on the element at `const char* place`. The strings of C++ are ready to be pasted in."""

    op: str  # as in `ir.Atomic`
    dtype: ir.DType
    order: str  # "relaxed", "acquire", "release" or "acq_rel". A load never releases, nor a store acquires
    is_sequential: bool  # the program asked for "seq_cst"
    is_shared: bool
    returns: bool  # if true, the statements must leave the element's previous bits in an unsigned `old`
    operand: str  # an expression for the operand's bits
    shift: str  # how many bits the element lies above `place`: 0, or for a 4-bit one 0 or 4
    # The name of a function (old bits, operand's bits) -> new bits, for a compare-and-swap loop. For a float32 sum it
    # exists only in the emulator: that sum must keep subnormals even with fast math.
    combine: str


@dataclass(frozen=True)
class UserCode:
    """The C++ that a program brings with it."""

    text: str  # the code to put before the kernels; it ends with #undefs of its macros
    code: str  # all of the code, without comments and strings. Kernel names avoid every word in it
    macros: frozenset[str]  # the macros that may still be defined after `text`
    device_definitions: tuple[str, ...]  # definitions, for the device, of names that the code uses without defining
    host_header: str  # the path of the header that replaces the vendor's headers in the emulator. It includes kernel.h
    host_definitions: tuple[str, ...]
    host_flags: tuple[str, ...]
    empty_headers: tuple[str, ...]  # the headers that `host_header` replaces; the emulator creates them as empty files
    parts: tuple[str, ...]  # the text of each source and header, for the cache's key
    why_not_emulated: str = ""


class Dialect(ABC):
    """One instance is made per printed program. Where a method returns None, the kit uses plain C++ if it can.

    The kit's own text is the C++ that CUDA and HIP share: `__device__`, `threadIdx`, `uint4`, `memcpy` and the like.
    """

    preamble: tuple[DeviceFunction, ...] = ()  # defines those shared names, if the compiler needs a header for them
    has_printf = True  # without it, `T.print` is refused
    # Recent compilers may delete a kernel that divides by an unwritten element, even one that is only padding.
    zeroes_locals = True
    flushes_subnormals = False  # whether float32 instructions flush subnormal inputs and results to zero
    flushes_atomic_sums = False  # the same, for a float32 atomic sum in global memory

    def __init__(self, target: Target, options: Options) -> None:
        self.target, self.options = target, options

    @abstractmethod
    def instruction(self, name: str, lanes: int) -> str | None:
        """The body of a function in the table of docs/plugins.md, such as "shuffle". None rejects the program.

        A function with a lane mask works within each aligned group of `lanes` threads: 32, or the warp's size.
        """

    @abstractmethod
    def cast(self, source: ir.DType, dtype: ir.DType) -> str | None:
        """A body that converts `x`.

        Needed: float32 to and from float16, and float32 and float64 to integers of 32 and 64 bits, toward zero,
        saturating, and with 0 for NaN. Optional: float32 to and from bfloat16.
        """

    @abstractmethod
    def atomic(self, access: AtomicAccess, use: Callable[[DeviceFunction], str]) -> list[str]:
        """The statements that perform `access`. `use(function)` adds a function to the source and returns its name."""

    def add_vector(self, dtype: ir.DType, words: int) -> str | None:
        """Adds `unsigned words[]` to global memory at `to`. Needed for the dtypes of `Target.vector_atomics`."""
        return None

    def cast_pair(self, source: ir.DType, dtype: ir.DType) -> str | None:
        """A body that converts two values at once, and returns the bits of both in an unsigned.

        Its inputs are the floats `low` and `high`, or the low bits of `pair` when widening a narrower float to float16.
        """
        return None

    def add_to_pair(self, dtype: ir.DType, bits: int) -> str | None:
        """Statements that add the 16-bit float with these bits to both halves of the unsigned `sum`."""
        return None

    def arithmetic(self, name: str, dtype: ir.DType) -> str | None:
        """A body for an operation on `a`, `b` and `c`.

        Optional: "add", "sub", "mul", "fma", "min", "max" and "abs" of 16-bit floats; `ir.PAIRED`; and of float32,
        "fast_exp2", "fast_log2", "fast_sqrt", "fast_rsqrt" and "fast_div", which flush subnormals, and
        `ir.APPROXIMATE`, whose operand is `x`. Refused without one: `ir.ROUNDED`, and "rsqrt_rn" of `x`.
        """
        return None

    def built_in(self, function: DeviceFunction) -> DeviceFunction:
        """Add a device definition, if needed, to a built-in such as `tanhf` or `__popc` that has only a model."""
        return function

    def fast_tanh_flushes(self) -> bool:
        """Whether `tanhf` flushes subnormals with fast math. The kit then returns a subnormal operand unchanged."""
        return False

    def kernel_marks(self, kernel: ir.Kernel) -> str:
        """The attributes that go between `void` and a kernel's name."""
        return f"__launch_bounds__({kernel.threads})"

    def starts_early(self, kernel: ir.Kernel) -> bool:
        """Whether the previous kernel may still be writing this one's tensors."""
        return False

    def parameter_type(self, parameter: ir.HiddenParameter, use: Callable[[DeviceFunction], str]) -> str | None:
        """The C++ type of a parameter that a strategy added."""
        return None

    def emulated_parameter(self, parameter: ir.HiddenParameter, tensor: Any, bindings: Bindings) -> Any:
        """The parameter's value in the emulator, as a ctypes structure. `tensor` is its tensor's `emulator.Array`."""
        raise NotImplementedError

    def user_code(self, program: ir.Program) -> UserCode | None:
        """The program's own C++, or None if it has none. With None, `T.call_extern` is rejected."""
        return None

    def extern_type(self, thing: ir.DType | ir.HiddenParameter) -> DeviceFunction | None:
        """The C++ type that the user's own code expects for a small float or a hidden parameter."""
        return None
