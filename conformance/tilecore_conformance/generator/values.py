"""The interpreter's numbers and buffers, by the rules of docs/language.md. Nothing here comes from the compiler."""

from __future__ import annotations

import operator

import numpy as np


def is_float(dtype: str) -> bool:
    return "float" in dtype


def bits(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip("abfilnotu"))


def _held(data, dtype: str) -> np.ndarray:
    """In the type that arithmetic is done in. Floats are whole numbers or float64, so float64 is exact."""
    kind = "float64" if is_float(dtype) else "int32" if 1 < bits(dtype) < 32 else dtype
    return np.asarray(data).astype(kind)


def converted(data, dtype: str) -> np.ndarray:
    """As a cast or a store leaves it."""
    return _held(np.asarray(data).astype("float32" if dtype == "bfloat16" else dtype), dtype)


def _type_of(value, beside) -> str:
    if isinstance(value, Value):
        return value.dtype
    if isinstance(value, float):
        return "float64"
    if -(1 << 31) <= value < 1 << 31:
        return "int32"
    return "uint32" if getattr(beside, "dtype", None) == "uint32" and 0 < value < 1 << 32 else "int64"


def common_type(a, b) -> str:
    return max(_type_of(a, b), _type_of(b, a), key=lambda dtype: (is_float(dtype), bits(dtype), dtype[0] == "u"))


def data_of(value):
    return value.data if isinstance(value, Value) else np.asarray(value)


def combine(function, a, b, dtype: str | None = None, result: str | None = None) -> Value:
    dtype = dtype or common_type(a, b)
    return Value(function(_held(data_of(a), dtype), _held(data_of(b), dtype)), result or dtype)


class Value:
    """One number for each lane, or one for all. A lane is a thread, or an iteration of `T.Parallel`."""

    def __init__(self, data, dtype: str) -> None:
        self.data, self.dtype = _held(data, dtype), dtype

    def __neg__(self) -> Value:
        return Value(-self.data, self.dtype)

    def __abs__(self) -> Value:
        return Value(np.abs(self.data), self.dtype)

    def __invert__(self) -> Value:
        return Value(~self.data, self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("each lane has its own truth")


def _define(name: str, adopts: bool = False, result: str | None = None) -> None:
    function = getattr(operator, f"__{name}__")

    def forward(a, b):
        return combine(function, a, b, a.dtype if adopts and isinstance(b, int) else None, result)

    setattr(Value, f"__{name}__", forward)
    if not result:
        setattr(Value, f"__r{name}__", lambda b, a: combine(function, a, b))


for _name in "add", "sub", "mul", "floordiv", "mod", "or", "xor", "lshift":
    _define(_name)
for _name in "and", "rshift":
    _define(_name, adopts=True)
for _name in "lt", "le", "gt", "ge", "eq", "ne":
    _define(_name, result="bool")


def cast(value, dtype: str) -> Value:
    return Value(converted(data_of(value), dtype), dtype)


def snapshot(value):
    """What a name holds: the number as it is now, wrapped to its type."""
    if isinstance(value, tuple):
        return tuple(map(snapshot, value))
    return cast(value, value.dtype) if isinstance(value, Value) else value


class Variable(Value):
    def store(self, value, lanes: np.ndarray) -> None:
        self.data = np.where(lanes, converted(data_of(value), self.dtype), self.data)


class Element(Value):
    """`A[i, j]`: its value, and its place for those operations that take one."""

    def __init__(self, buffer: Buffer, indices: tuple) -> None:
        self.buffer, self.indices = buffer, np.broadcast_arrays(*(data_of(i).astype("int64") for i in indices))
        bounds = list(zip(self.indices, buffer.data.shape, strict=True))
        self.inside = np.logical_and.reduce([(i >= 0) & (i < n) for i, n in bounds])
        found = buffer.data[tuple(np.clip(i, 0, n - 1) for i, n in bounds)]
        super().__init__(np.where(self.inside, found, np.zeros_like(found)), buffer.dtype)

    def store(self, value, lanes: np.ndarray, merge: np.ufunc | None = None) -> None:
        """Writes outside the buffer are dropped. With `merge`, every lane's value counts."""
        lanes, values, *place = np.broadcast_arrays(
            lanes & self.inside, converted(data_of(value), self.dtype), *self.indices
        )
        where, self.buffer.is_written = tuple(index[lanes] for index in place), True
        if merge:
            merge.at(self.buffer.data, where, values[lanes])
        else:
            self.buffer.data[where] = values[lanes]
            assert (self.buffer.data[where] == values[lanes]).all(), "the program races: two lanes store to one place"

    def box(self, shape: tuple[int, ...]) -> Element:
        """The elements of the box whose corner this is."""
        offsets = [0] * (len(self.indices) - len(shape)) + list(np.indices(shape))
        return self.buffer[tuple(index + offset for index, offset in zip(self.indices, offsets, strict=True))]


class Buffer:
    def __init__(self, data, dtype: str) -> None:
        self.data, self.dtype, self.is_written = converted(data, dtype), dtype, False

    def __getitem__(self, indices) -> Element:
        return Element(self, indices if isinstance(indices, tuple) else (indices,))

    def box(self, shape: tuple[int, ...]) -> Element:
        assert shape == self.data.shape
        return self[tuple(np.indices(shape))]
