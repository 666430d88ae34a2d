"""Vector dtypes such as float16x2. They exist only while tracing: a vector is a tuple of scalars, its lanes, and a
buffer of vectors is a buffer of scalars with a longer last dimension.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from ... import ir
from ...errors import ShapeError
from .. import dtypes
from . import methods
from .arrays import Array, Element, Packed, Slice, is_same, pick
from .build import allocate, counting, when
from .integers import as_index, static_int
from .keywords import described
from .scalars import UINT32, Integer, Scalar, Value, apply, as_value, binary, convert, describe, reinterpreted
from .trace import ChoiceError, MismatchError, mistake


def _operator(function: Callable[..., Any], reflected: bool = False) -> Any:
    return lambda own, *other: own.lanewise(function, *((*other, own) if reflected else (own, *other)))


class Vector(Packed):
    """Several run-time numbers of one dtype. Arithmetic is lane by lane, and a scalar operand is broadcast."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.values = tuple(value.named("lane", wraps=True) for value in values)
        self.dtype = self.values[0].dtype.with_lanes(len(values))
        self.start: Value | None = None  # of a T.Ramp whose lanes are consecutive

    def lanewise(self, function: Callable[..., Any], *operands: Any) -> Vector:
        columns = [lanes_of(operand, len(self.values)) for operand in operands]
        return Vector([as_value(function(*row)) for row in zip(*columns, strict=True)])

    def astype(self, dtype: Any) -> Any:
        return dtypes.dtype(dtype)(self)

    def as_index(self, source: Array | Slice, leading: Sequence[Any]) -> Element:
        first = None if self.start is None else pick(source, (*leading, self.start))
        if not isinstance(first, Element):
            raise mistake(f"a vector can index {source} only as T.Ramp(start, 1, lanes), in its last dimension")
        return Run.of(first, len(self.values))

    def store_from(self, first: Element, room: Any = None) -> None:
        if room is not None and (isinstance(room, Slice) or not is_same(room, len(self.values))):
            raise mistake(f"a {self.dtype} needs a run of {len(self.values)} elements, not {room}", ShapeError)
        Run.of(first, len(self.values)).store(self)

    def refusal(self) -> Exception:
        return mistake(f"this is a {self.dtype}, but one number is needed; T.extract_lane gives one")

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __and__, __or__, __xor__ = _operator(operator.and_), _operator(operator.or_), _operator(operator.xor)
    __lshift__, __rshift__ = _operator(operator.lshift), _operator(operator.rshift)
    __floordiv__, __mod__ = _operator(operator.floordiv), _operator(operator.mod)
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __rlshift__, __rrshift__ = _operator(operator.lshift, True), _operator(operator.rshift, True)
    __rfloordiv__, __rmod__ = _operator(operator.floordiv, True), _operator(operator.mod, True)
    __neg__, __abs__, __invert__ = _operator(operator.neg), _operator(abs), _operator(operator.invert)
    __eq__ = __ne__ = __bool__ = Packed._refuse
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"a {self.dtype}"


def _spread(thing: Any) -> Sequence[Any]:
    """The scalars in `thing`, which is a vector, a one-dimensional static slice, or a single scalar."""
    if isinstance(thing, Slice) and len(thing.squeezed().shape) == 1 and thing.is_static:
        box = thing.squeezed()
        return [box.at([lane]).load() for lane in range(box.shape[0])]
    return thing.values if isinstance(thing, Vector) else [thing if isinstance(thing, int | float) else as_value(thing)]


def lanes_of(thing: Any, count: int) -> Sequence[Any]:
    values = _spread(thing)
    if len(values) not in (1, count):
        raise mistake(f"{count} lanes are needed here, not {len(values)}", ShapeError)
    return list(values) * (count // len(values))


def packed(things: Sequence[Any], dtype: dtypes.dtype) -> Vector:
    """`T.float16x2(a, b)`, or one number for all lanes, or another vector to convert."""
    values = lanes_of(things[0], dtype.lanes) if len(things) == 1 else things
    if len(values) != dtype.lanes:
        raise mistake(f"T.{dtype} takes one value or {dtype.lanes}, not {len(values)}", ShapeError)
    return Vector([convert(value, dtypes.stored(dtype.with_lanes(1))) for value in values])


def bits_as(values: Sequence[Value], kind: ir.DType) -> list[Value]:
    """The same bits in lanes of another width. The first lane is the lowest."""
    old, new = values[0].kind.bits, kind.bits
    words = [reinterpreted(value.now(), ir.dtype(f"uint{old}")) for value in values]
    wide = ir.dtype(f"uint{max(old, new, 32)}")
    if old < new:
        runs = (words[start : start + new // old] for start in range(0, len(words), new // old))
        words = [reduce(operator.or_, (convert(each, wide) << n * old for n, each in enumerate(run))) for run in runs]
    elif old > new:
        words = [convert(word.named("word"), wide) >> shift for word in words for shift in range(0, old, new)]
    return [reinterpreted(convert(word, ir.dtype(f"uint{new}")), kind) for word in words]


def repacked(thing: Any, dtype: dtypes.dtype) -> Any:
    """`T.reinterpret`, where either side has several lanes."""
    values, kind = [as_value(each) for each in _spread(thing)], dtypes.stored(dtype.with_lanes(1))
    if (bits := len(values) * values[0].kind.bits) != kind.bits * dtype.lanes:
        widths = f"{describe(thing)} has {bits} bits and {dtype} {kind.bits * dtype.lanes}"
        raise mistake(f"T.reinterpret keeps the width, but {widths}")
    lanes = bits_as(values, kind)
    return Vector(lanes) if dtype.lanes > 1 else lanes[0]


@dataclass(frozen=True, eq=False)
class Run(Element):
    """The location of a vector: `count` consecutive elements along the last dimension, starting at this one."""

    count: int = 1

    @classmethod
    def of(cls, first: Element, count: int) -> Run:
        return cls(first.array, tuple(index.held() for index in first.indices), count=count)

    def lane(self, number: Integer) -> Element:
        if not self.indices:
            return Element(self.array, ())
        return Element(self.array, (*self.indices[:-1], self.indices[-1] + number))

    def _registers(self) -> Run:
        """A local array to stage the lanes in. Lowering turns the loop that copies it into vector loads or stores."""
        return Run.of(allocate((self.count,), self.array.buffer.dtype, "local", "lanes").at(0), self.count)

    def _copy_to(self, other: Run) -> None:
        with counting(self.count, "lane", "vectorized") as lane:
            other.lane(lane).store(self.lane(lane).load())

    def read(self, only_if: Value | None = None) -> list[Value]:
        """The lanes, or zeros where the condition fails."""
        source = self
        if only_if is not None or self.array.buffer.scope in ("global", "shared"):
            source = self._registers()
            if only_if is not None:
                source.write([0] * self.count)
            with when(as_value(True) if only_if is None else only_if):
                self._copy_to(source)
        return [source.lane(number).load() for number in range(self.count)]

    def write(self, values: Sequence[Any]) -> None:
        target = self._registers() if self.array.buffer.scope in ("global", "shared") else self
        for number, value in enumerate(values):
            target.lane(number).store(value)
        if target is not self:
            target._copy_to(self)

    def load(self) -> Any:
        vector = Vector(self.read())
        vector.element = replace(self.lane(0), written=self.written)
        return vector

    def store(self, value: Any) -> None:
        self.write(lanes_of(value, self.count))

    assign = store


methods.vector_at = Run.of


class VectorArray(Array):
    """A buffer of vectors. Tile operations see the numbers in it."""

    def __init__(self, numbers: Array, shape: Sequence[Any], dtype: dtypes.dtype) -> None:
        super().__init__(numbers.buffer, dtype, numbers.frame)
        self.numbers, self.shape, self.data, self.is_named = numbers, tuple(shape), numbers.data, numbers.is_named

    @property
    def strides(self) -> tuple[Any, ...]:
        return (*(stride // self.dtype.lanes for stride in self.numbers.strides[:-1]), 1)

    def whole(self) -> Slice:
        return self.numbers.whole()

    def at(self, *indices: Integer) -> Element:
        *leading, last = indices or (0,)
        return Run.of(self.numbers.at(*leading, last * self.dtype.lanes), self.dtype.lanes)

    def place(self, key: Any) -> Element | Slice:
        found, lanes = pick(self, key), self.dtype.lanes
        if isinstance(found, Element):
            return replace(self.at(*found.indices), written=self.at(*found.written or found.indices).indices)
        origin = (*found.origin[:-1], found.origin[-1] * lanes)
        return Slice(self.numbers, origin, (*found.lengths[:-1], found.extents[-1] * lanes))


def of_vectors(shape: Sequence[Any], dtype: Any, make: Callable[[list[Any], dtypes.dtype], Array]) -> Array:
    """A buffer of any dtype, vector or not. `make(shape, dtype)` creates the underlying buffer of scalars."""
    kind = dtypes.dtype(dtype)
    if kind.lanes == 1:
        return make(list(shape), kind)
    *leading, last = shape or (1,)
    if isinstance(numbers := make([*leading, last * kind.lanes], kind.with_lanes(1)), Slice):
        raise mistake(f"a buffer of {kind} must cover all of {numbers.name}; view it whole, and take a slice")
    return VectorArray(numbers, shape, kind)


def Broadcast(value: Scalar, lanes: int, span: None = None) -> Vector:
    """A vector with the value in every lane."""
    return Vector([as_value(value)] * static_int(lanes, "lanes", 2))


def Ramp(base: Integer, stride: Integer, lanes: int, span: None = None) -> Vector:
    """The vector `base`, `base + stride`, and so on. `A[T.Ramp(i, 1, 4)]` is four elements as one vector."""
    start, step = as_index(base, "base"), as_index(stride, "stride")
    vector = Vector([start + step * lane for lane in range(static_int(lanes, "lanes", 2))])
    vector.start = start if step.constant == 1 else None
    return vector


def Shuffle(vectors: Sequence[Any], indices: Sequence[int], span: None = None) -> Any:
    """Concatenate `vectors`, and return the lanes at `indices` as a vector, or as a scalar if there is one index."""
    values = [as_value(value) for vector in vectors for value in _spread(vector)]
    numbers = [static_int(index, "a lane's number", 0) for index in indices]
    if not numbers or max(numbers) >= len(values):
        raise mistake(f"there are {len(values)} lanes, so {numbers} cannot be taken", ShapeError)
    if len({value.kind for value in values}) > 1:
        raise mistake("T.Shuffle takes vectors of one dtype", MismatchError)
    return Vector([values[number] for number in numbers]) if len(numbers) > 1 else values[numbers[0]]


def extract_lane(vector: Vector, lane: int, span: None = None) -> Any:
    """One lane of a vector."""
    return Shuffle([vector], [lane])


def _of_pairs(op: str, *pairs: Any) -> Vector:
    kinds = [str(pair.dtype) if isinstance(pair, Vector) else describe(pair) for pair in pairs]
    if len(set(kinds)) > 1 or kinds[0] not in ("float16x2", "bfloat16x2", "float32x2"):
        message = f"T.{op}2 takes float16x2, bfloat16x2 or float32x2, all alike, not {' and '.join(kinds)}"
        raise mistake(message, ChoiceError)
    kind = pairs[0].values[0].kind
    if kind.bits == 32:
        first: Vector = pairs[0]
        return first.lanewise(partial(apply if op in ("fma", "abs") else binary, op), *pairs)
    words = [bits_as(pair.values, UINT32)[0] for pair in pairs]
    return Vector(bits_as([apply(f"{op}_{kind}x2", *words)], kind))


def abs2(x: Vector) -> Vector:
    """The magnitude of both lanes of a float16x2, a bfloat16x2 or a float32x2."""
    return _of_pairs("abs", x)


def fma2(x: Vector, y: Vector, z: Vector) -> Vector:
    """x * y + z in both lanes, rounded once."""
    return _of_pairs("fma", x, y, z)


def _paired(op: str, what: str) -> Callable[[Vector, Vector], Vector]:
    def function(x: Vector, y: Vector) -> Vector:
        return _of_pairs(op, x, y)

    return described(function, f"{op}2", f"The {what}, lane by lane, of two float16x2, bfloat16x2 or float32x2.")


add2, sub2, mul2 = _paired("add", "sum"), _paired("sub", "difference"), _paired("mul", "product")
max2, min2 = _paired("max", "greater"), _paired("min", "lesser")
