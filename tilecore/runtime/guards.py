"""Whether the Python values that a jit function was traced with are still what they were.

Starting at the function and its compile-time arguments, this follows globals, closures, containers, and every attribute
that any of the code found so far mentions. The guard is one generated expression with a term for each, such as
`g["GAIN"] is v`. Libraries are not looked into, so a function that uses only those needs no guard.
"""

from __future__ import annotations

import functools
import inspect
import keyword
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ..language._tracer.reach import (
    ATOMS,
    COLLECTIONS,
    compound,
    fields,
    filled_cells,
    is_frozen_dataclass,
    is_users,
    mentions,
    wrapped,
)

__all__ = ["Dependencies", "Guard", "Place"]

Guard = Callable[[], bool]
Place = tuple[int | None, str | None]  # (an object's id, its attribute), (a container's id, None) or (None, a global)

_FEW = 4  # a list or dict of up to this many items is cheaper to compare item by item
_REFLECTIVE = frozenset({"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"})
_OF_ELEMENTS = frozenset({"item", "tolist", "numpy", "float", "int", "bool"})  # how a tensor's numbers reach Python
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_SPECIAL = "init call getitem setitem getattr iter next len bool contains int float index neg enter exit".split()
# The methods that Python or torch calls where the code does not name them.
_CALLED_UNNAMED = frozenset(
    {"forward", *(f"__{n}__" for n in (*_SPECIAL, *_OPERATORS, *(f"r{o}" for o in _OPERATORS)))}
)
_MOST_FOREIGN = 64  # functions of another installed package. All that a call into SymPy reaches would take minutes
_MISSING = object()


def _is_same(new: Any, old: Any) -> bool:
    """Whether two values would trace to the same program. 1, 1.0 and True are equal, but trace differently."""
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(new, dict):
        return _is_same(list(new.items()), list(old.items()))
    if isinstance(new, COLLECTIONS):
        return len(new) == len(old) and (all(map(operator.is_, new, old)) or all(map(_is_same, new, old)))
    return (type(new) in ATOMS or isinstance(new, np.generic)) and repr(new) == repr(old)


def _package(function: Any) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _compiled(terms: Iterable[str], values: dict[str, Any]) -> Guard:
    scope = dict(values)
    exec(f"def holds():\n try: return {' and '.join(terms)}\n except Exception: return False", scope)
    return scope["holds"]  # type: ignore[no-any-return]


class Dependencies:
    """The Python values that a trace may depend on. Construct this before tracing, and call `guard` afterwards."""

    def __init__(self, function: Callable[..., Any], annotated: Set[str], arguments: Iterable[Any]) -> None:
        """`annotated` are the names in the annotations of the function's body, which Python does not compile."""
        self.places: set[Place] = set()
        self._own = inspect.unwrap(function)
        self._terms: dict[str, None] = {}
        self._renewals: dict[str, Callable[[], str]] = {}  # for a term that tracing broke, gives one that holds now
        self._values: dict[str, Any] = {"same": _is_same}
        self._labels: dict[int, str] = {}
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set(annotated)
        self._owners: list[tuple[Any, set[str]]] = []  # each with the attributes that have been looked for
        self._texts: set[str] = set()  # the strings that may be given to `getattr`
        self._imports: list[str] = []
        self._package, self._followed = _package(inspect.unwrap(function)), Counter[str]()
        self._tensors: list[torch.Tensor] = []
        self._ahead: list[Any] = [function]
        self._globals(inspect.unwrap(function).__globals__, sorted(annotated))
        for argument in arguments:
            self._argument(argument)
        self._follow()

    def _follow(self) -> None:
        self._ahead += self._imported()
        while self._ahead:
            while self._ahead:
                self._visit(self._ahead.pop())
            for owner, done in self._owners:
                self._attributes(owner, done)
            self._ahead += self._imported()
        while self._tensors and self._names & _OF_ELEMENTS:
            tensor = self._tensors.pop()
            self._terms[f"{self._label(tensor)}._version == {tensor._version}"] = None

    def _imported(self) -> list[ModuleType]:
        """The loaded modules that functions import for themselves, and that have not been followed yet."""
        found = (sys.modules.get(name) for name in self._imports)
        return [module for module in found if module is not None and id(module) not in self._seen]

    def guard(self) -> Guard | None:
        """A test that the values are unchanged, or None if there are none.

        One that tracing changed, such as a counter, is left out, unless tracing only filled it in.
        """
        self._follow()  # into the modules that tracing was the first to import
        if not self._terms:
            return None
        if (whole := _compiled(self._terms, self._values))():
            return whole
        kept = []
        for term in self._terms:
            if _compiled([term], self._values)():
                kept.append(term)
            elif term in self._renewals:
                with suppress(LookupError, AttributeError):  # tracing removed it
                    kept.append(f"({term} or {self._renewals[term]()})")
        return _compiled(kept, self._values) if kept else None

    def _label(self, value: Any) -> str:
        label = self._labels.setdefault(id(value), f"v{len(self._labels)}")
        self._values[label] = value
        return label

    def _expect(self, place: str, value: Any) -> None:
        if not (isinstance(value, ModuleType) and not is_users(value)):
            label = self._label(value)
            self._terms[term := f"({place} is {label} or same({place}, {label}))"] = None
            if value is None:
                self._renewals[term] = lambda: f"same({place}, {self._label(eval(place, dict(self._values)))})"
            self._ahead.append(value)

    def _argument(self, value: Any) -> None:
        """The items of a list or a dict are in the cache's key already."""
        if isinstance(value, list | tuple | dict) and not is_users(value):
            for item in compound(value.values() if isinstance(value, dict) else value):
                self._argument(item)
        else:
            self._ahead.append(value)

    def _visit(self, thing: Any) -> None:
        if type(thing) in ATOMS or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, COLLECTIONS):
            self._collection(thing)
            if is_users(thing):  # a NamedTuple has methods too
                self._owners.append((thing, set()))
        elif isinstance(thing, np.ndarray):
            self._terms[f"{self._label(thing)}.tobytes() == {self._label(thing.tobytes())}"] = None
        elif isinstance(thing, torch.Tensor):
            self._tensors += [] if thing.is_inference() else [thing]
        elif isinstance(thing, torch.nn.Module) and not is_users(thing):  # a ModuleList may hold the user's own
            self._ahead += [thing._modules] * bool(thing._modules)
        else:
            self._ahead += wrapped(thing)
            if isinstance(thing, FunctionType) and is_users(thing):
                self._function(thing)
            if is_users(thing):
                self._owners.append((thing, set()))

    def _collection(self, items: Any) -> None:
        label = self._label(items)
        self.places.add((id(items), None))
        self._ahead += compound(items.values() if isinstance(items, dict) else items)
        if isinstance(items, tuple | frozenset):
            return
        if type(items) in (list, dict) and len(items) <= _FEW:
            self._terms[term := f"len({label}) == {len(items)}"] = None
            for key, item in items.items() if isinstance(items, dict) else enumerate(items):
                self._expect(f"{label}[{self._label(key)}]", item)
        else:
            kind = next(kind for kind in COLLECTIONS if isinstance(items, kind))
            self._terms[term := f"{label} == {self._label(kind(items))}"] = None
        if isinstance(items, dict):
            self._renewals[term] = functools.partial(self._holding, items, dict(items))

    def _holding(self, items: dict[Any, Any], before: dict[Any, Any]) -> str:
        """The term for a dict that tracing changed: it keeps what was left alone or added, and may gain more keys."""
        steady = {key: item for key, item in items.items() if before.get(key, item) is item}
        return f"{self._label(items)}.items() >= {self._label(steady)}.items()"

    def _globals(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if name in scope:
                self.places.add((None, name))
                self._expect(f"{self._label(scope)}[{name!r}]", scope[name])

    def _function(self, function: FunctionType) -> None:
        if "-packages" in function.__code__.co_filename and (package := _package(function)) != self._package:
            self._followed[package] += 1
            if self._followed[package] > _MOST_FOREIGN:
                return
        found = mentions(function.__code__)
        self._names |= found.attributes
        self._texts |= found.texts
        self._globals(function.__globals__, found.globals)
        for name in found.imports:
            with suppress(ImportError):  # a relative import outside a package
                whole = resolve_name(name, function.__globals__.get("__package__"))
                self._imports += [whole, whole.partition(".")[0]]  # `import a.b` binds `a`
        for cell in filled_cells(function):
            self.places.add((id(cell), "cell_contents"))
            self._expect(f"{self._label(cell)}.cell_contents", cell.cell_contents)
        self._ahead += compound([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()])

    def _attributes(self, owner: Any, done: set[str]) -> None:
        kind = type(owner)
        has_own_lookup = hasattr(kind, "__getattr__")  # as a torch module has, for its children
        wanted = self._names | _CALLED_UNNAMED
        if not self._names.isdisjoint(_REFLECTIVE):
            wanted |= self._texts
            if not isinstance(owner, ModuleType):
                wanted |= {name for name in dir(owner) if not name.startswith("_")}
            if hasattr(owner, "__dict__"):  # `getattr(owner, name, default)` also depends on what is absent
                self._terms[f"len({self._label(owner)}.__dict__) == {len(vars(owner))}"] = None
        frozen = fields(owner) if is_frozen_dataclass(owner) else {}
        bases = [base for base in kind.__mro__[1:] if is_users(base)]
        if isinstance(owner, FunctionType):
            wanted &= vars(owner).keys()
        elif not isinstance(owner, type):
            wanted.discard("__init__")
        if inspect.unwrap(getattr(kind, self._own.__name__, kind)) is self._own:
            wanted -= {"forward"} - self._names  # a method's own module calls it, and is not called by it
        self.places |= {(id(each), name) for each in (owner, *kind.__mro__[:-1]) for name in wanted - done}
        for name in sorted(wanted - done):
            found = inspect.getattr_static(owner, name, _MISSING)
            if found is _MISSING and has_own_lookup and isinstance(owner, torch.nn.Module):
                found = getattr(owner, name, _MISSING)
            elif inspect.ismemberdescriptor(found) and not isinstance(owner, type):  # a slot
                found = getattr(owner, name, _MISSING)
            if found is _MISSING or not name.isidentifier() or keyword.iskeyword(name):
                continue
            is_bound = hasattr(type(found), "__get__") and name not in getattr(owner, "__dict__", ())
            self._ahead += (vars(base)[name] for base in bases if name in vars(base))  # `super()` reaches these
            if isinstance(found, functools.cached_property):
                place = f"vars({self._label(owner)}).get({name!r})"
                self._expect(place, None)
                continue
            if is_bound and isinstance(found, FunctionType) and is_users(found) and not isinstance(owner, type):
                self._expect(f"{self._label(owner)}.{name}.__func__", found)  # a method can be replaced too
            elif isinstance(found, staticmethod) and not name.startswith("__"):
                self._expect(f"{self._label(owner)}.{name}", found.__func__)
            elif name in frozen or is_bound or name.startswith("__") or isinstance(found, classmethod):
                self._ahead.append(found)
            else:
                self._expect(f"{self._label(owner)}.{name}", found)
        done |= wanted
