"""A call's arguments as values that a torch graph can hold, and back.

Tensors, numbers and strings stay as they are. All else becomes a tuple with a tag: `[1, T.half]` is
`("list", 1, ("object", 7))`, where 7 is that object's place in a table.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import gc
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch._dynamo.comptime import comptime
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..errors import ArgumentError
from ..language._tracer.reach import mentions
from .dynamo_state import guard_identity_of_value

_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.SymInt, torch.SymFloat, torch.SymBool)
_FAKES_PARTIALS = torch.__version__ < "2.13"  # there, the `id` of a partial is that of a dummy
_objects: list[Any] = []


def packed(value: Any) -> Any:
    """Encode `value` for a graph. Dynamo traces this function, and so guards the graph on everything that it reads."""
    if isinstance(value, torch.Tensor) or type(value) in _PLAIN:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", packed(type(value)), *[packed(item) for item in value]
    if isinstance(value, torch.Size):
        return "size", *value
    if isinstance(value, (tuple, list)):
        return "tuple" if isinstance(value, tuple) else "list", *[packed(item) for item in value]
    if isinstance(value, dict):
        return "dict", *[("tuple", packed(key), packed(item)) for key, item in value.items()]
    if isinstance(value, FunctionType) and not _is_only_code(value):
        comptime(guard_identity_of_value)
    if isinstance(value, (type, enum.Enum, FunctionType, frozenset, range)):
        return "object", _number_of(value)
    if isinstance(value, functools.partial) and _FAKES_PARTIALS:
        return "object", _number_of_partial(_static(packed((value.func, value.args, value.keywords))))
    if dataclasses.is_dataclass(value) and _is_only_fields(type(value)):
        fields = {name: getattr(value, name) for name in value.__dataclass_fields__}
        return "dataclass", packed(type(value)), packed(fields)
    return "object", _number_at(id(value), type(value))


def _static(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([_static(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def objects_in(value: Any) -> list[Any]:
    """The parts of a packed value that stand for objects by their identity."""
    if not isinstance(value, tuple):
        return []
    return [value] if value[0] == "object" else [each for item in value[1:] for each in objects_in(item)]


def unpacked(value: Any, leaf: Callable[[Any], Any] = lambda value: value) -> Any:
    """`leaf` is applied to what `packed` left as it was."""
    if not isinstance(value, tuple):
        return leaf(value)
    tag, items = value[0], [unpacked(item, leaf) for item in value[1:]]
    match tag:
        case "tuple":
            return tuple(items)
        case "size":
            return torch.Size(items)
        case "list":
            return items
        case "dict":
            return dict(items)
        case "namedtuple":
            return items[0]._make(items[1:])
        case "dataclass":
            made = object.__new__(items[0])
            for name, item in items[1].items():
                object.__setattr__(made, name, item)
            return made
    return _objects[items[0]]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _number_of(value: Any) -> int:
    if not any(each is value for each in _objects):
        _objects.append(value)
    return next(number for number, each in enumerate(_objects) if each is value)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _number_of_partial(parts: Any) -> int:
    function, args, keywords = unpacked(parts)
    _objects.append(functools.partial(function, *args, **keywords))
    return len(_objects) - 1


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_only_code(function: FunctionType) -> bool:
    """Dynamo guards on a function's code alone, which `leaky(0.1)` shares with `leaky(0.5)`, and T.exp with T.log."""
    return not (function.__closure__ or function.__defaults__ or function.__kwdefaults__)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_only_fields(kind: Any) -> bool:
    """Whether a dataclass can be rebuilt from its fields: it is compared by them, and `__post_init__` sets no other."""
    codes = (vars(base)["__post_init__"].__code__ for base in kind.__mro__ if "__post_init__" in vars(base))
    setters = (found for found in map(mentions, codes) if found.attributes & {"__setattr__", "__dict__"})
    return kind.__dataclass_params__.eq and all(each.texts <= kind.__dataclass_fields__.keys() for each in setters)


def _everything() -> Iterator[Any]:
    yield from _objects
    yield from gc.get_objects()  # slow, so only for an object that is new


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _number_at(address: int, kind: Any) -> int:
    """The index in `_objects` of the object whose `id` is `address`. Dynamo guards on that `id`.

    Before torch 2.13, Dynamo passes on nothing of an arbitrary object but its `id`. An object made inside the compiled
    code is refused: it is still empty, since its `__init__` has only been traced.
    """
    found = next((each for each in _everything() if id(each) == address), None)
    is_empty = getattr(found, "__dict__", None) == {} and kind.__init__ is not object.__init__
    if type(found) is not kind or is_empty:
        raise ArgumentError(
            f"under torch.compile, a compile-time argument of the type {kind.__name__} must be made outside the "
            "compiled code, or be a frozen dataclass with nothing but its fields"
        )
    number: int = _number_of(found)
    return number
