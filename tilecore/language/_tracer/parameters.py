"""Parameters, sizes and outputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ... import ir
from ...errors import Location, ShapeError
from .. import dtypes
from .._operations.memory import Shape, alloc_buffer, global_extents, listed, overlay
from .._values.arrays import UNNAMED, Array, Storage, shape_text
from .._values.keywords import formerly
from .._values.scalars import INT64, Integer, Value, as_value, convert, describe, wrap
from .._values.sketch import Sketched, is_symbol, stand_ins
from .._values.trace import Trace, current, here, mistake
from .._values.vectors import of_vectors
from .names import UNBOUND, bind


class _Subscriptable(type):
    def __getitem__(cls, arguments: Any) -> Any:
        is_shape_alone = not isinstance(arguments, tuple) or all(
            isinstance(item, int | Value) or is_symbol(item) for item in arguments
        )
        return cls(arguments) if is_shape_alone else cls(*arguments)


class _Declaring(_Subscriptable):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        made = super().__call__(*arguments, **keywords)
        return made if made.data is None else _over(made.data, made)


class Tensor(metaclass=_Declaring):
    """The annotation of a contiguous row-major tensor: `T.Tensor((M, N), "float16")` or `T.Tensor[(M, N), dtype]`.

    If `data` is given, as a buffer's `.data` or a `T.ptr`, the call instead returns a buffer over that memory.
    """

    def __init__(self, shape: Shape, dtype: Any = "float32", data: Any = None, scope: str | None = None) -> None:
        self.data = data
        if isinstance(shape, str):
            raise mistake(f"the shape comes first and then the dtype, but the shape is given as {shape!r}")
        if isinstance(dtype, int):
            raise mistake(f"a shape is one tuple: write T.Tensor(({shape}, {dtype}), dtype)", ShapeError)
        self.shape = listed(shape)
        self.strides: list[Any] | None = None
        self.dtype = dtypes.dtype(dtype)
        self.extents = global_extents(shape, "a tensor's size")

    @staticmethod
    def from_ptr(pointer_var: Any, shape: Shape, dtype: Any = "float32", strides: Any = None) -> Array:
        """`T.make_tensor`."""
        return make_tensor(pointer_var, shape, dtype, strides)

    def of_numbers(self, shape: Shape, dtype: dtypes.dtype) -> Tensor:
        """For a tensor of a vector dtype, the annotation of the same memory as scalars of `shape` and `dtype`."""
        if self.strides is None:
            return Tensor(shape, dtype)
        if as_value(self.strides[-1]).constant != 1:
            raise mistake(f"a tensor of {self.dtype} needs a last stride of 1, not {self.strides[-1]}", ShapeError)
        return StridedTensor(shape, [*(stride * self.dtype.lanes for stride in self.strides[:-1]), 1], dtype)

    def array(self, name: str, location: Location) -> Array:
        if self.dtype.lanes > 1:
            return of_vectors(self.shape, self.dtype, lambda *plain: self.of_numbers(*plain).array(name, location))
        kind, strides = dtypes.stored(self.dtype), self.strides and global_extents(self.strides, "a stride")
        last = self.extents[-1] if self.extents else 1
        if kind.bits < 8 and isinstance(last, int) and last % 2:
            raise ShapeError(f"{name} packs two {kind} to a byte, so its last size must be even, not {last}", location)
        buffer = ir.Buffer(name, self.extents, kind, "global", tuple(strides) if strides else None, location=location)
        array = Array(buffer, self.dtype, current().frame)
        array.shape = tuple(
            new if isinstance(new, int) else old for old, new in zip(self.shape, array.shape, strict=True)
        )
        return array


class Buffer(Tensor):
    """The older name of `T.Tensor`, which also takes strides."""

    def __init__(
        self,
        shape: Shape,
        dtype: Any = "float32",
        data: Any = None,
        strides: Shape | None = None,
        elem_offset: Any = None,
        scope: str = "global",
        align: int = 0,
        offset_factor: int = 0,
        buffer_type: str = "",
        axis_separators: None = None,
    ) -> None:
        super().__init__(shape, dtype, data)
        if elem_offset is not None and as_value(elem_offset).constant != 0:
            raise mistake("elem_offset is not supported; take a slice of the buffer")
        if strides is not None and listed(strides):
            self.strides = StridedTensor(shape, strides, dtype).strides


class StridedTensor(Tensor):
    """The annotation of a tensor with strides, in elements, each a constant or a `T.dynamic` size."""

    def __init__(
        self, shape: Shape, strides: Shape, dtype: Any = "float32", scope: str | None = None, *, data: Any = None
    ) -> None:
        super().__init__(shape, dtype, data)
        self.strides = listed(strides)
        if len(self.strides) != len(self.shape):
            raise mistake(
                f"the shape {shape_text(self.shape)} needs as many strides, not {len(self.strides)}", ShapeError
            )


class SharedBuffer(metaclass=_Subscriptable):
    """An annotation for a macro's parameter. Nothing is checked."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass


FragmentBuffer = LocalBuffer = SharedBuffer


class Ref(SharedBuffer):
    """Annotates a macro's parameter as passed by reference: assigning it stores to the caller's variable or element."""


def _for_each_name(names: str, make: Any) -> Any:
    listed = re.findall(r"[^\s,]+", names) if isinstance(names, str) else []
    if not listed:
        raise mistake(f"a size needs a name, such as 'n' or 'm, n', not {describe(names)}")
    return make(listed[0]) if len(listed) == 1 and "," not in names else tuple(map(make, listed))


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A run-time size, read from the tensors at each call, so new values need no recompile. "m, n" gives a tuple."""
    if dtypes.stored(dtype) not in ("int32", "int64"):
        raise mistake(f"a dynamic size is int32 or int64, not {dtype}")
    return _for_each_name(name, lambda one: wrap(ir.var(one, dtypes.stored(dtype))))


@dataclass(frozen=True)
class Reading:
    """Where a compile-time value is found in a tensor argument."""

    parameter: str
    attribute: str  # "shape", "stride" or "dtype"
    axis: int | None = None  # None for the whole attribute
    scale: int = 1  # logical elements in one torch element: 2 for packed 4-bit dtypes

    def of(self, tensor: Any) -> Any:
        whole = tensor.stride() if self.attribute == "stride" else getattr(tensor, self.attribute)
        return whole if self.axis is None else whole[self.axis] * self.scale


class Guess(int):
    """A placeholder for a `T.const` size, used until an annotation shows which tensor dimension or stride gives it."""

    name: str


class Restart(BaseException):
    """Raised to trace the function again, once the true value of every guessed `T.const` size is known."""


class FunctionTrace(Trace):
    """A trace, with the parameters of its function.

    In an eager call, `M = T.const("M")` must return an int before `A: T.Tensor[(M, N), ...]` has shown where M comes
    from. So it returns a `Guess`. Once every guess is matched to a tensor, tracing restarts with the true values.
    """

    def __init__(self, name: str, location: Location, arguments: Mapping[str, Any] | None = None) -> None:
        super().__init__(name, location)
        self.arguments = arguments  # those of an eager call
        self.sizes: dict[str, int] = {}
        self.readings: dict[Reading, None] = {}
        self.guesses: dict[str, Location] = {}
        self.likely: Mapping[str, int] = {}  # good guesses, so that the user's checks on the sizes pass
        self.asked: set[str] = set()
        self.parameters: dict[str, ir.Buffer | ir.Var] = {}
        self.pointers: set[str] = set()  # the parameters that are annotated T.ptr

    def size(self, name: str) -> int:
        self.asked.add(name)
        if name in self.sizes:
            return self.sizes[name]
        guess = Guess(self.likely.get(name, 256))
        guess.name = name
        self.guesses[name] = here()
        return guess

    def before_launch(self) -> None:
        for name, location in self.guesses.items():
            raise ShapeError(
                f"the size {name} is unknown: it must stand alone as a dimension or stride of a tensor argument, "
                f"or be given as in `.compile({name}=...)`",
                location,
            )
        if stand_ins.get() is not None:
            raise Sketched

    def parameter(self, name: str, annotation: Any, location: Location) -> Any:
        """What the function's body sees for a run-time parameter."""
        if name in self.parameters:
            raise mistake(f"{name} has already been declared")
        if isinstance(annotation, Tensor):
            self._place_guesses(name, annotation)
            array = annotation.array(name, location)
            self.parameters[name] = array.buffer
            return array
        if isinstance(annotation, Value):  # a size, which the caller gives
            self.parameters[name] = annotation.use()
            return annotation
        if annotation is dtypes.ptr:
            self.pointers.add(name)
        self.parameters[name] = ir.var(name, dtypes.stored(annotation))
        return wrap(self.parameters[name])

    def _place_guesses(self, name: str, annotation: Tensor) -> None:
        tensor: Any = (self.arguments or {}).get(name)
        if not hasattr(tensor, "shape"):
            return
        rank, packing = len(annotation.shape), 2 if annotation.dtype.bits * annotation.dtype.lanes < 8 else 1
        if len(tensor.shape) != rank:
            raise mistake(
                f"{name} is declared with {rank} dimension(s), but has shape {tuple(tensor.shape)}", ShapeError
            )
        had_guesses = bool(self.guesses)
        for attribute, sizes in (("shape", annotation.shape), ("stride", annotation.strides or [])):
            for axis, size in enumerate(sizes):
                if isinstance(size, Guess) and size.name in self.guesses:
                    del self.guesses[size.name]
                    is_scaled = (axis == rank - 1) == (attribute == "shape")
                    reading = Reading(name, attribute, axis, packing if is_scaled else 1)
                    found = reading.of(tensor)
                    self.readings[reading], self.sizes[size.name] = None, found if is_symbol(found) else int(found)
        if had_guesses and not self.guesses:
            raise Restart


def function_trace(what: str) -> FunctionTrace:
    trace = current(what)
    assert isinstance(trace, FunctionTrace)
    if trace.launch is not None:
        raise mistake(f"{what} must come before `with T.Kernel(...)`, not inside it")
    return trace


def is_parameter_annotation(annotation: Any) -> bool:
    is_size = type(annotation) is Value and ir.op_of(annotation.use()) == "var"
    return is_size or isinstance(annotation, Tensor | dtypes.dtype)


def declare(annotation: Any, name: str) -> Any:
    """The name's contents after a bare annotation in the body."""
    if not is_parameter_annotation(annotation):
        raise mistake(f"{name} must be annotated with T.Tensor(shape, dtype) or a dtype, not {describe(annotation)}")
    return bind(function_trace(f"the declaration of {name}").parameter(name, annotation, here()), name, UNBOUND)


def const(name: str, dtype: Any = "int32") -> Any:
    """A compile-time size, as a Python int read from the tensor arguments: `M, N = T.const("M, N")`.

    It is for a `@tilecore.jit` function that holds `T.Kernel` itself. Each new value recompiles, unlike `T.dynamic`.
    """
    trace = function_trace("T.const")
    if trace.arguments is None:
        raise mistake(
            "T.const is for a @tilecore.jit function that holds T.Kernel itself; here use T.dynamic or an int"
        )
    return _for_each_name(name, trace.size)


def empty(*shape: Any, dtype: Any = None) -> Array:
    """An output tensor, allocated at each call: `T.empty((M, N), dtype)` or `T.empty(M, N, dtype=dtype)`. Return it."""
    sizes = list(shape)
    if dtype is None and len(sizes) > 1 and (isinstance(sizes[0], tuple | list) or isinstance(sizes[-1], str)):
        dtype = sizes.pop()
    trace = function_trace("T.empty")
    array = Tensor(sizes[0] if len(sizes) == 1 else sizes, dtype or "float32").array(UNNAMED, here())
    trace.outputs.append(array.buffer)
    return array


@formerly(p="ptr")
def make_tensor(ptr: Integer, shape: Shape, dtype: Any = "float32", strides: Sequence[Integer] | None = None) -> Array:
    """View the memory at a raw address as a tensor. `ptr` is a `T.ptr` parameter, or an element of a pointer table."""
    trace, address = current("T.make_tensor"), as_value(ptr)
    if address.kind not in ("int64", "uint64"):
        raise mistake(f"T.make_tensor takes a T.ptr, not {describe(address)}")
    annotation = Tensor(shape, dtype) if strides is None else StridedTensor(shape, strides, dtype)
    array = annotation.array(UNNAMED, here())
    trace.add(ir.Declare(array.buffer, convert(address, INT64).use(), location=here()))
    return array


def make_tensor_from_addr(
    addr: Integer, shape: Shape, dtype: Any = "float32", strides: Any = None, storage_scope: str = "global"
) -> Array:
    """`T.make_tensor`."""
    if storage_scope != "global":
        raise mistake(f"a raw address is one in global memory, not {storage_scope!r}")
    return make_tensor(addr, shape, dtype, strides)


def _over(data: Any, declared: Tensor) -> Any:
    if isinstance(data, Value):
        return make_tensor(data, declared.shape, declared.dtype, declared.strides)
    if not (isinstance(data, Storage) and isinstance(data.owner, Array)):
        raise mistake(f"data must be a buffer's .data or a T.ptr, not {describe(data)}")
    if declared.dtype.lanes > 1:
        return of_vectors(declared.shape, declared.dtype, lambda *plain: _over(data, declared.of_numbers(*plain)))
    return overlay(data.owner, declared.shape, declared.dtype, declared.strides)


def decl_buffer(
    shape: Shape,
    dtype: Any = "float32",
    data: Any = None,
    strides: Shape | None = None,
    elem_offset: Any = None,
    scope: str = "global",
    align: int = 0,
    offset_factor: int = 0,
    buffer_type: str = "",
    axis_separators: None = None,
) -> Any:
    """A buffer over the memory `data`, like `T.Tensor(shape, dtype, data)`. Without `data`, a new one in `scope`."""
    declared = Buffer(shape, dtype, data, strides, elem_offset)
    if data is None and declared.strides is not None:
        raise mistake("a new buffer is row-major, so it takes no strides")
    return alloc_buffer(shape, dtype, scope) if data is None else declared


def match_buffer(
    param: Any,
    shape: Any = None,
    dtype: Any = "float32",
    data: None = None,
    strides: Shape | None = None,
    elem_offset: Any = None,
    scope: str = "global",
    align: int = -1,
    offset_factor: int = 0,
    buffer_type: str = "default",
    axis_separators: None = None,
) -> Any:
    """Declare that a `T.handle` parameter is a tensor of this shape, which each call then checks."""
    trace = function_trace("T.match_buffer")
    handles = (name for name, known in trace.parameters.items() if not isinstance(known, ir.Buffer))
    name = next((name for name in handles if wrap(trace.parameters[name]).same_as(param)), None)
    if name is None or param.kind != INT64 or shape is None or data is not None:
        raise mistake("T.match_buffer takes one of the function's T.handle parameters, once, and a shape")
    del trace.parameters[name]
    return trace.parameter(name, Buffer(shape, dtype, None, strides, elem_offset), here())
