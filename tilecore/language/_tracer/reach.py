"""Looking into the user's Python objects, without running any of their code."""

from __future__ import annotations

import dis
import functools
import itertools
import re
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable
from contextlib import suppress
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from .rewrite import LAZY_ANNOTATIONS

ATOMS = frozenset({int, float, bool, complex, str, bytes, range, type(None)})
COLLECTIONS = (list, tuple, dict, set, frozenset, deque)
_LIBRARIES = sys.stdlib_module_names | {"tilecore", "torch", "numpy", "tvm", "tvm_ffi", "pytest", "_pytest"}


def is_library(module: object) -> bool:
    """Whether the named module is a library, such as torch or Python's own, whose internal state is not tracked."""
    return str(module).partition(".")[0] in _LIBRARIES


def is_users(thing: Any) -> bool:
    """Whether `thing` is the user's module, class, function or instance, or a SimpleNamespace or argparse object."""
    if isinstance(thing, FunctionType):
        return not is_library(thing.__globals__.get("__name__"))
    if isinstance(thing, ModuleType):
        return not is_library(thing.__name__)
    if isinstance(thing, type):
        return not is_library(thing.__module__)
    kind = type(thing)
    return kind is SimpleNamespace or kind.__module__ == "argparse" or not is_library(kind.__module__)


def is_frozen_dataclass(thing: Any) -> bool:
    return bool(getattr(getattr(type(thing), "__dataclass_params__", None), "frozen", False))


class Mentions(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]  # and any other name
    texts: frozenset[str]  # the string constants that could be names
    imports: tuple[str, ...]  # what its own import statements name, as `a` and `a.b` for `from a import b`


@functools.lru_cache(maxsize=1024)
def mentions(code: CodeType) -> Mentions:
    """The globals, attribute names and modules that a function's code refers to, including its nested functions."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    loads = [step for step in steps if step.opname.startswith("LOAD_")]
    imports: list[str] = []
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            names = [step.argval, *(f"{step.argval}.{member}".lstrip(".") for member in members.argval or ())]
            imports += ["." * level.argval + name for name in names]
    found = [step.argval for step in loads if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    attributes = set(code.co_names)
    spelt = {constant for constant in code.co_consts if type(constant) is str and constant.isidentifier()}
    owners = (owner.argval for step, owner in itertools.pairwise(loads) if step.argval == "getattr")
    if all(owner in ("T", "torch") for owner in owners):  # `getattr(torch, dtype)` reads nothing of the user's
        attributes.discard("getattr")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += mentions(constant).globals
            attributes |= mentions(constant).attributes
            imports += mentions(constant).imports
            spelt |= mentions(constant).texts
        elif code.co_flags & LAZY_ANNOTATIONS:
            texts = [text for text in (constant if isinstance(constant, tuple) else [constant]) if type(text) is str]
            words = [
                word for text in texts if "Tensor" in text or "Buffer" in text for word in re.findall(r"\w+", text)
            ]
            found += words
            attributes.update(words)
    return Mentions(tuple(dict.fromkeys(found)), frozenset(attributes), frozenset(spelt), tuple(imports))


def filled_cells(function: FunctionType) -> list[CellType]:
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            cell.cell_contents  # noqa: B018
            cells.append(cell)
    return cells


def fields(thing: Any) -> dict[str, Any]:
    """The attributes that an object, a class or a module has of its own."""
    found = dict(getattr(thing, "__dict__", {}))
    for kind in type(thing).__mro__:
        slots = vars(kind).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            with suppress(AttributeError):
                found[name] = object.__getattribute__(thing, name)
    return found


def wrapped(thing: Any) -> list[Any]:
    """The objects inside a bound method, a partial, a property, a decorated function or a container's wrapper."""
    if isinstance(thing, UserDict | UserList | ChainMap):
        return list(vars(thing).values())
    if isinstance(thing, MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, BuiltinMethodType):
        return [thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    inner = getattr(thing, "__dict__", {}).get("__wrapped__") if callable(thing) else None
    return [] if inner is None else [inner]


def compound(items: Iterable[Any]) -> list[Any]:
    """The items that may hold other objects: all but numbers, strings and the other `ATOMS`."""
    items = list(items)
    return [] if ATOMS.issuperset(map(type, items)) else [item for item in items if type(item) not in ATOMS]
