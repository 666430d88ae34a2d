"""Buffers as users see them, and what indexing one gives: an element or a slice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from ... import ir
from ...errors import IndexingError, ShapeError
from .. import dtypes
from . import methods
from .integers import as_index, is_negation
from .scalars import Integer, NotScalar, Value, as_value, convert, describe, plain, select, wrap
from .trace import Frame, active, current, here, in_kernel, mistake, warn

Tile: TypeAlias = "Array | Slice | Value"
UNNAMED = "unnamed"


@dataclass(frozen=True)
class Storage:
    """A buffer's `.data`. A view's is the same as its source's."""

    owner: Any

    def same_as(self, other: Any) -> bool:
        if isinstance(self.owner, Array):
            return isinstance(other, Storage) and other.owner is self.owner
        # A buffer of TVM's own makes a new node each time `.data` is read; the buffer is that node's operand.
        candidates = [other.owner] if isinstance(other, Storage) else [other, *getattr(other, "args", ())]
        return any(self.owner.same_as(candidate) for candidate in candidates)


class Packed(NotScalar):
    """The part of `Vector`'s interface that indexing needs. `vectors.py` imports this module, and implements it."""

    element: Element | None = None  # where its first lane was loaded from

    def as_index(self, source: Array | Slice, leading: Sequence[Any]) -> Element:
        """What `source[*leading, self]` names."""
        raise NotImplementedError

    def store_from(self, first: Element, room: Any = None) -> None:
        """Store the lanes in consecutive elements from `first`. `room`, the target slice's length, must match."""
        raise NotImplementedError


class Indexed(NotScalar):
    """A buffer or a slice. Indexing one reads an element or gives a slice, and either can be assigned to."""

    def place(self: Any, key: Any) -> Element | Slice:
        return pick(self, key)

    def __getitem__(self, key: Any) -> Any:
        place = self.place(key)
        return place.load() if isinstance(place, Element) else place

    def __setitem__(self, key: Any, value: Any) -> None:
        self.place(key).assign(value)


class Array(Indexed):
    """A tensor, tile or private array."""

    def __init__(self, buffer: ir.Buffer, dtype: Any = None, frame: Frame | None = None) -> None:
        self.buffer = buffer
        self.dtype = dtypes.dtype(dtype or buffer.dtype)
        self.frame = frame  # the buffer is in scope while this frame is open
        self.data = Storage(self)
        self.is_named = buffer.name != UNNAMED
        self.shape: tuple[Any, ...] = tuple(plain(wrap(extent)) for extent in buffer.shape)

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(plain(wrap(stride)) for stride in self.buffer.element_strides)

    def scope(self) -> str:
        return {"fragment": "local.fragment", "shared": "shared.dyn"}.get(self.buffer.scope, self.buffer.scope)

    elem_offset = 0

    def same_as(self, other: Any) -> bool:
        return self is other

    def vload(self, begin: Any, dtype: Any = None) -> Any:
        """Load the element at the indices `begin`, or with a vector `dtype` the consecutive elements from there on."""
        first, kind = as_element(self[begin], "what vload reads"), dtypes.dtype(dtype or self.dtype)
        if kind.with_lanes(1) != first.array.dtype:
            raise mistake(f"vload cannot read {kind} from {self.name}, which is {self.dtype}; see T.view")
        return (first if kind.lanes == 1 else methods.vector_at(first, kind.lanes)).load()

    def vstore(self, begin: Any, value: Any) -> None:
        """Store a scalar at the indices `begin`, or a vector in the consecutive elements from there on."""
        first = pick(self, begin)
        if isinstance(value, Packed) and isinstance(first, Element):
            value.store_from(first)
        else:
            first.assign(value)

    def access_ptr(
        self,
        access_mask: int | str,
        ptr_type: str = "handle",
        content_lanes: int = 1,
        offset: Integer = 0,
        extent: Any = None,
    ) -> Any:
        """The address `offset` elements in, for `T.call_extern`. `access_mask` is "r", "w" or "rw"."""
        return methods.flat_pointer(self, access_mask, offset)

    def christen(self, name: str) -> None:
        """Take the name of the first Python variable that holds it. No statement's meaning depends on a name."""
        if not self.is_named:
            self.is_named = True
            object.__setattr__(self.buffer, "name", name)

    def use(self) -> ir.Buffer:
        if self.frame is not None and not self.frame.is_open:
            raise mistake(f"{self.name} belongs to {self.frame}, which has ended; allocate it further out")
        return self.buffer

    def at(self, *indices: Integer) -> Element:
        """The element at `indices`, with no bounds check and no counting of negative indices from the end."""
        return Element(self, tuple(map(as_value, indices)))

    def whole(self) -> Slice:
        return Slice(self, tuple(as_value(0) for _ in self.shape), self.shape)

    def write(self, element: Element, value: Any) -> None:
        """The user's assignment to an element."""
        element.store(value)

    def on_fill(self) -> None:
        """Called when the user fills it."""

    def refusal(self) -> Exception:
        indices = ", ".join("ijklmn"[: len(self.shape)])
        return mistake(f"{self} is a whole buffer, but a number is needed; use {self.name}[{indices}] in T.Parallel")

    def __repr__(self) -> str:
        return f"{self.name} {shape_text(self.shape)}"


def shape_text(shape: Sequence[Any]) -> str:
    return str(tuple(shape))


@dataclass(frozen=True, eq=False)
class Element:
    """A place that holds one number."""

    array: Array
    indices: tuple[Value, ...]
    written: tuple[Value, ...] | None = None  # the indices before negative ones were counted from the end

    def exprs(self) -> tuple[ir.Expr, ...]:
        return tuple(index.use() for index in self.indices)

    def load(self) -> Value:
        current(f"reading {self.array.name}")
        buffer = self.array.use()
        value = Value(ir.load(buffer, self.exprs()), buffer.dtype, self.indices, opaque=True)
        value.has_load, value.element = True, self
        return value

    def store(self, value: Any) -> None:
        trace, buffer = in_kernel(f"a store to {self.array.name}"), self.array.use()
        trace.add(ir.Store(buffer, self.exprs(), convert(value, buffer.dtype).use(), location=here()))

    def assign(self, value: Any) -> None:
        kind = self.array.buffer.dtype
        if kind.is_integer and (given := as_value(value)).kind.is_float:
            if given.constant is None or given.constant % 1:
                warn(f"a {given.kind} value is truncated to fit {self.array.name}, which is {kind}; T.cast says so")
        self.array.write(self, value)

    def ref(self, mode: ir.Mode) -> ir.Ref:
        return ir.Ref(self.array.use(), self.exprs(), mode)


class Variable(Value):
    """A name for an element: reading it loads, and assigning to it stores."""

    def __init__(self, place: Element) -> None:
        buffer = place.array.buffer
        super().__init__(None, buffer.dtype)
        self.element = self.place = place
        self.is_claimed = False  # has a Python name or container; until then, `x = it` binds and does not load
        self.container: Any = None  # the list, tuple or dict that it is an item of
        self.replaced_at = 0  # the tick of `clock` at the last store through that container
        self.sharers: list[Any] = []  # the other lists that `extend` has given it to
        self.item_use = 0, 0  # the ticks at which `for x in container` last bound x to it, and at which x was last read
        if (trace := active.get()) is not None:
            trace.unclaimed.append(self)

    def now(self) -> Value:
        return self.place.load()

    def __repr__(self) -> str:
        return self.place.array.name


class Range(NamedTuple):
    """The start and the length of a slice along one dimension."""

    min: Integer
    extent: Integer


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Indexed):
    """A *box*: a rectangular region of a buffer. A dimension that was given a single index has the length None."""

    array: Array
    origin: tuple[Value, ...]
    lengths: tuple[Any, ...]

    @property
    def buffer(self) -> Array:
        """The buffer that it is cut from."""
        return self.array

    @property
    def region(self) -> list[Range]:
        """A range for each dimension of `buffer`."""
        return [Range(plain(start), extent) for start, extent in zip(self.origin, self.extents, strict=True)]

    @property
    def extents(self) -> tuple[Any, ...]:
        return tuple(1 if length is None else length for length in self.lengths)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(length for length in self.lengths if length is not None)

    @property
    def dtype(self) -> dtypes.dtype:
        return self.array.dtype

    @property
    def kind(self) -> ir.DType:
        return self.array.buffer.dtype

    @property
    def space(self) -> str:
        return self.array.buffer.scope

    @property
    def name(self) -> str:
        return self.array.name

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, length in enumerate(self.lengths) if length is not None)

    @property
    def is_static(self) -> bool:
        return all(isinstance(length, int) for length in self.shape)

    def squeezed(self, keep: int | None = None) -> Slice:
        """The slice without its axes of length 1, except for dimension `keep` of the buffer."""
        lengths = (None if is_one(length) and axis != keep else length for axis, length in enumerate(self.lengths))
        return replace(self, lengths=tuple(lengths))

    def at(self, position: Sequence[Integer]) -> Element:
        indices = list(self.origin)
        for axis, offset in zip(self.axes, position, strict=True):
            indices[axis] = indices[axis] + offset
        return Element(self.array, tuple(indices))

    def as_region(self, operation: str) -> ir.Region:
        if not self.is_static:
            raise mistake(f"{operation} needs sizes known at compile time, but is given {self}", ShapeError)
        return ir.Region(self.array.use(), tuple(start.held().use() for start in self.origin), self.axes, self.shape)

    def assign(self, value: Any) -> None:
        if isinstance(value, Packed):
            is_run = self.squeezed().axes == (len(self.origin) - 1,)
            value.store_from(Element(self.array, self.origin), self.extents[-1] if is_run else self)
        else:
            methods.assign(self, value)

    def refusal(self) -> Exception:
        return mistake(
            f"a slice of {self.array} is not a number; give one index for each of its {len(self.origin)} dimensions",
            IndexingError,
        )

    def __repr__(self) -> str:
        is_whole = len(self.shape) == len(self.origin) and all(map(is_same, self.shape, self.array.shape))
        return repr(self.array) if is_whole else f"a {shape_text(self.shape)} slice of {self.name}"


def is_one(length: Any) -> bool:
    return isinstance(length, int) and length == 1


def simplified(value: Value) -> Any:
    """The integer in its simplest form: a Python int if it is a constant."""
    if value.constant is not None:
        return value.constant
    return plain(wrap(ir.Facts().simplify(value.held().use())))


def is_same(left: Integer, right: Integer) -> bool:
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    difference = simplified(as_value(left).held() - as_value(right).held())
    return isinstance(difference, int) and difference == 0


def _is_negative(index: Value) -> bool:
    if index.constant is not None:
        return bool(index.constant < 0)
    trace = active.get()
    return trace is not None and index.is_index and index.nodes > 1 and trace.facts.bounds(index.use())[1] < 0


def _from_the_end(bound: Value, size: Any) -> Value:
    """A slice's bound `-n` counts from the end, unless n turns out to be 0."""
    is_in_doubt = is_negation(bound) and not _is_negative(bound)
    return select(bound < 0, bound + size, bound).held() if is_in_doubt else bound


def pick(source: Array | Slice, key: Any) -> Element | Slice:
    """What `source[key]` names."""
    outer = source if isinstance(source, Slice) else None
    array = source.array if isinstance(source, Slice) else source
    keys, sizes = list(key) if isinstance(key, tuple | list) else [key], source.shape
    if keys and isinstance(keys[-1], Packed):
        return keys[-1].as_index(source, keys[:-1])
    rest = next((position for position, item in enumerate(keys) if item is Ellipsis), len(keys))
    del keys[rest : rest + 1]
    if len(keys) > len(sizes):
        raise mistake(f"{source} has {len(sizes)} dimension(s), but is given {len(keys)} indices", IndexingError)
    keys[rest:rest] = [slice(None)] * (len(sizes) - len(keys))

    starts, written, lengths = [], [], []
    for axis, (item, size) in enumerate(zip(keys, sizes, strict=True)):
        if isinstance(item, slice):
            start, length = _span(array, item, size)
            given = start
        else:
            given, length = as_index(item, f"an index of {array.name}"), None
            start = given + size if _is_negative(given) else given
        if outer is not None or array.buffer.scope != "global":
            check_inside(source, axis, start if length is not None or start.constant is None else given, length, size)
        starts.append(start)
        written.append(given)
        lengths.append(length)

    if outer is not None:
        spans = dict(zip(outer.axes, lengths, strict=True))
        starts, written = (list(outer.at(each).indices) for each in (starts, written))
        lengths = [spans.get(axis) for axis in range(len(starts))]
    if all(length is None for length in lengths):
        return Element(array, tuple(starts), tuple(written))
    return Slice(array, tuple(starts), tuple(lengths))


def _span(array: Array, item: slice, size: Any) -> tuple[Value, Any]:
    what = f"a slice bound of {array.name}"
    if item.step is not None and as_index(item.step, what).constant != 1:
        raise mistake(f"a slice of {array.name} cannot have a step; index it in a T.Parallel loop", IndexingError)
    start = as_index(0 if item.start is None else item.start, what).held()
    stop = as_index(size if item.stop is None else item.stop, what).held()
    if item.stop is None:
        start = _from_the_end(start, size)
    if item.start is None:
        stop = _from_the_end(stop, size)
    stop_is_negative = _is_negative(stop)
    # `A[b * 64 - 1 : b * 64 + 63]` is a tile with a halo. Its start does not count from the end, even if b is always 0.
    if _is_negative(start) and (start.constant is not None or item.stop is None or stop_is_negative):
        start = start + size
    if stop_is_negative:
        stop = stop + size
    length = stop if start.constant == 0 and stop.constant is None else simplified(stop - start)
    if isinstance(length, int) and length < 0:
        raise mistake(f"the slice {start}:{stop} of {array} ends before it starts", IndexingError)
    return start, length


def check_inside(source: Array | Slice, axis: int, start: Value, length: Any, size: Any) -> None:
    """Refuse constants that reach outside a dimension."""
    if not isinstance(size, int):
        return
    first = start.constant
    if length is None:
        if first is not None and not -size <= first < size:
            raise mistake(f"index {first} is outside dimension {axis} of {source}, of size {size}", IndexingError)
    elif isinstance(length, int) and (length > size or (first is not None and not 0 <= first <= size - length)):
        span = f"a range of {length}" if first is None else f"the range {first}:{first + length}"
        raise mistake(f"{span} reaches outside dimension {axis} of {source}, of size {size}", IndexingError)


def as_element(thing: Any, what: str) -> Element:
    """The element that an operand such as `A[i]` names. A buffer or a slice stands for its first."""
    if isinstance(thing, Value | Packed) and thing.element is not None:
        return thing.element
    box = as_slice(thing, what)
    return Element(box.array, box.origin)


def unchanged(thing: Any, what: str) -> Any:
    """Return `thing`, an operand like `A[i]` used as an address. Refuse it if A was written after `A[i]` was read."""
    if isinstance(thing, Value) and thing.element is not None and thing.is_outdated():
        name = thing.element.array.name
        raise mistake(
            f"{what} is a number that was read before {name} was written to; for a box, give `{name}[...]` here"
        )
    return thing


def as_slice(thing: Any, what: str) -> Slice:
    """The operand of a tile operation as a box. An element is a box with no axes."""
    if isinstance(thing, Array):
        return thing.whole()
    if isinstance(thing, Slice):
        return thing
    if isinstance(thing, Value) and thing.element is not None:
        return Slice(thing.element.array, thing.element.indices, (None,) * len(thing.element.indices))
    raise mistake(f"{what} must be a buffer, or a slice or element of one, not {describe(thing)}")
