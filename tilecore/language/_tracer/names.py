"""What a Python name means in a traced function.

Tracing runs each branch and loop body once, whatever the device will do. So after `x = 1` and `if run_time: x = 2`,
Python's `x` is 2 even where the device's would be 1. To catch this, each name holds a `Binding` that records the branch
or loop in which it was assigned, and a read that could differ on the device is refused.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from types import BuiltinMethodType, ModuleType
from typing import Any

from ...errors import Location, ProgramError
from .._values.arrays import UNNAMED, Array, Variable
from .._values.build import variable
from .._values.scalars import NotScalar, Value, is_run_time
from .._values.trace import Frame, active, clock, here, mistake
from . import state as _state
from .reach import compound, fields, is_users

UNBOUND = object()
_CONTAINERS = (list, tuple, dict)
_MOST_DEPTH = 3  # of containers within containers


class _UnboundError(ProgramError, NameError):
    pass


@dataclass(eq=False, slots=True)
class Binding:
    value: Any
    frame: Frame | None  # the innermost run-time `if` or loop around the assignment
    previous: Any  # what the name held before that frame
    location: Location | None
    made_at: int = field(default_factory=lambda: next(clock))
    restated: tuple[Frame, int] | None = None  # where and when the name was last assigned the value that it had
    reads: dict[int, int] = field(default_factory=dict)  # by the time of an assignment, that of its last read
    replaced_in: Frame | None = None  # a loop that reassigns the name, so its next iteration would differ
    first: Value | None = None  # in `for x in variables`, what x held to begin with
    is_read_after: bool = False  # it has been read after the branch that assigned it


def _carried(name: str, frame: Frame, location: Location | None, when: str) -> ProgramError:
    line = f" (line {location.line})" if location else ""
    return mistake(
        f"`{name}` is assigned{line} inside {frame} and read {when}, but a plain name cannot carry a value there; "
        f"declare it first as `{name} = T.alloc_var(dtype, init=...)`"
    )


def _in_other_branch(frame: Frame) -> bool:
    return any(one.alternative is not None and one.alternative.is_open for one in frame.outward())


def _visible(held: Any) -> Any:
    """The binding in effect. While an `else` body is traced, the bindings made in its `if` body are skipped."""
    while type(held) is Binding and held.frame is not None and not held.frame.is_open and _in_other_branch(held.frame):
        held = held.previous
    return held


def _has_ended(binding: Binding) -> bool:
    if binding.frame is None or binding.frame.is_open:
        return False
    # A compile-time value with no earlier binding stays readable: wherever the name is bound at all, it has this value.
    return binding.previous is not UNBOUND or is_run_time(binding.value)


def read(held: Any, name: str, is_outer: bool = False, only_adds: bool = False) -> Any:
    """The name's value. `is_outer` is for a global or a closure's variable, and `only_adds` for `name.append(...)`."""
    made_at = 0 if is_outer else None
    held = _visible(held)
    if type(held) is Binding:
        if held.frame is not None and _has_ended(held):
            raise _carried(name, held.frame, held.location, "after it")
        if held.replaced_in is not None and held.replaced_in.is_open:
            raise _carried(name, held.replaced_in, None, "in its next pass")
        assigned_at = held.restated[1] if held.restated and held.restated[0].is_open else held.made_at
        held.reads[assigned_at] = next(clock)
        if held.frame is not None and not held.frame.is_open:
            held.is_read_after |= any(one.kind == "branch" and not one.is_open for one in held.frame.outward())
        if held.first is not None:
            if held.value.replaced_at > held.made_at:
                return held.first
            held.value.item_use = held.made_at, next(clock)
        held, made_at = held.value, held.made_at
    if held is UNBOUND:
        raise mistake(f"`{name}` is read before it is assigned", _UnboundError)
    if isinstance(held, Value):
        return held.now()
    if (trace := active.get()) is not None and trace.unclaimed:
        trace.unclaimed[:] = [each for each in trace.unclaimed if not each.is_claimed]
        _claim_variables(held)
    if made_at is not None:
        _state.watch(held, name, made_at, only_adds)
    return held


def unwrapped(held: Any) -> Any:
    return held.value if type(held) is Binding else held


def _claim_variables(owner: Any, depth: int = 0) -> None:
    """Give a container the variables that it got without an assignment: by `append`, or in a plain `__init__`."""
    if type(owner) in _CONTAINERS:
        items = owner.values() if type(owner) is dict else owner
    else:
        items = fields(owner).values() if is_users(owner) and not isinstance(owner, type | ModuleType) else ()
    for held in compound(items):
        if type(held) is Variable and not held.is_claimed:
            held.is_claimed, held.container = True, owner
        elif depth < _MOST_DEPTH:
            _claim_variables(held, depth + 1)


def _christen(value: Any, name: str, depth: int = 0) -> None:
    if isinstance(value, Variable):
        value.is_claimed = True
        value.place.array.christen(name)
    elif isinstance(value, Value):
        value.is_kept = True
        if not depth:
            value.named(name, wraps=True)
    elif isinstance(value, Array):
        value.christen(name)
    elif type(value) in _CONTAINERS and depth < _MOST_DEPTH:
        for number, held in enumerate(value.values() if type(value) is dict else value):
            if isinstance(held, (Value, Array, *_CONTAINERS)):
                _christen(held, f"{name}_{number}", depth + 1)
            if type(held) is Variable and held.container is None:
                held.container = value


def _belongs_to(held: Variable, owner: Any) -> bool:
    return held.container is None or any(each is owner for each in (held.container, *held.sharers))


def _with_own_variables(value: Any, depth: int = 0) -> Any:
    """After `old = list(v)`, a store to `v[0]` leaves `old[0]` alone, as it would if they held numbers."""
    if type(value) not in _CONTAINERS:
        return value
    own: dict[Any, Any] = {}
    for key, held in value.items() if type(value) is dict else enumerate(value):
        if type(held) is Variable and not _belongs_to(held, value):
            own[key] = Variable(variable(UNNAMED, held.kind, held))
        elif type(held) in _CONTAINERS and depth < _MOST_DEPTH:
            if (new := _with_own_variables(held, depth + 1)) is not held:
                own[key] = new
    if own and type(value) is tuple:
        return tuple(own.get(key, held) for key, held in enumerate(value))
    for key, new in own.items():
        value[key] = new
    return value


def adder(method: Any) -> Any:
    """What to call for `method`, which is named like `append`. `history.append(list(v))` makes new variables."""
    if type(method) is not BuiltinMethodType:
        return method

    def add(*args: Any, **kwargs: Any) -> Any:
        if method.__name__ != "extend":
            return method(*map(unpacked, args), **kwargs)
        (items,) = args
        items = _with_own_variables(items) if type(items) in _CONTAINERS else list(items)
        for held in items:
            if type(held) is Variable and held.container is not None:
                held.sharers.append(method.__self__)
        return method(items)

    return add


def item(value: Any) -> Any:
    """Filter the result of `name[key]` or `name.field`: a `T.alloc_var` is loaded, and other values pass through."""
    if type(value) is Variable:
        return value.now()
    _state.reach(value)
    return value


def unpacked(value: Any) -> Any:
    """The value as it is now: a variable is loaded, and a copy of a list gets variables of its own.

    This is done to the right of a tuple assignment before any target is stored, so that `a, b = b, a` swaps. It is also
    done to a slice, and to the arguments of a macro and of `append`.
    """
    return value.now() if type(value) is Variable and value.is_claimed else _with_own_variables(value)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(new) in (int, float, str) and repr(old) == repr(new))


def bind(value: Any, name: str, held: Any) -> Any:
    """The name's new contents, for a parameter or the target of a `for` or a `with`."""
    _christen(value, name)
    trace, old = active.get(), _visible(held)
    frame = None if trace is None else trace.control
    if frame is None:
        return Binding(value, None, UNBOUND, None)
    if type(old) is Binding:
        if _is_same(old.value, value) and not _has_ended(old) and old is held:
            old.restated = frame, next(clock)
            return old
        # The iterations of a T.Parallel are independent, so each starts from the outer run-time value.
        kinds = ("loop",) if is_run_time(old.value) else ("loop", "parallel")
        loops = [one for one in frame.outward() if one.kind in kinds and one.opened_at > old.made_at]
        # A scalar may shadow a buffer's name: the next iteration must mean the buffer, as it cannot index a scalar.
        if loops and not (isinstance(old.value, Array) and isinstance(value, Value)):
            old.replaced_in = loops[-1]
            for loop in reversed(loops):
                if any(assigned_at < loop.opened_at < read_at for assigned_at, read_at in old.reads.items()):
                    raise _carried(name, loop, None, "in its next pass")
        # A pass that skips the old binding's branch would read this value.
        around = (one for one in frame.outward() if one.kind == "loop" and one.opened_at < old.made_at)
        if old.is_read_after and not _is_same(old.value, value) and (loop_around := next(around, None)):
            raise _carried(name, loop_around, None, "in its next pass")
    # After a jump in between, the frame may end with either value.
    if type(held) is Binding and held.frame is frame and frame.left_at < held.made_at:
        held = held.previous
    return Binding(value, frame, held, here())


def bind_item(value: Any, name: str, held: Any) -> Any:
    """`bind` for the `x` of `for x in v`. If v holds variables, `x = ...` stores, but x does not see `v[k] = ...`."""
    binding = bind(value, name, held)
    if type(value) is Variable and binding is not held:
        binding.first = value.now()
    return binding


def _stores_to(old: Any, value: Any) -> bool:
    if not isinstance(old, Variable) or (isinstance(value, Variable) and not value.is_claimed):
        return False
    home = old.place.array.frame
    return (home is None or home.is_open) and not isinstance(value, Array)


def assign(value: Any, name: str, held: Any) -> Any:
    """The name's contents after `name = value`."""
    if isinstance(value, Variable) and value.is_claimed:
        value = value.now()
    old = _visible(held)
    if _stores_to(unwrapped(old), value) and not (type(old) is Binding and old.frame and not old.frame.is_open):
        unwrapped(old).place.assign(value)
        if type(old) is Binding:
            old.first = None
        return held
    return bind(_with_own_variables(value), name, held)


def assign_outer(value: Any, name: str, held: Any) -> Any:
    """`assign` for a `global` or `nonlocal` name. Untraced code may read such a name, so it gets no new Binding."""
    if type(held) is Binding:
        return assign(value, name, held)
    _refuse_change(name, None)
    return value


def _refuse_change(name: str, held: Any) -> None:
    trace = active.get()
    if trace is not None and trace.control is not None and not (type(held) is Binding and held.frame is trace.control):
        raise mistake(
            f"`{name}` is a Python object from outside {trace.control}, so changing it here would happen once, "
            "while tracing; keep run-time state in a T.alloc_var or a T.alloc_local"
        )


def _kept(value: Any) -> Any:
    if isinstance(value, Value):
        value.is_kept = True
    return value


class _Container:
    """Wraps a Python object for `x[k] = v` or `x.f = v`. If that slot holds a `T.alloc_var`, a store is recorded."""

    def __init__(self, *state: Any) -> None:
        object.__setattr__(self, "_Container__state", state)

    def __getitem__(self, key: Any) -> Any:
        return item(self.__state[0][key])

    def __getattr__(self, key: str) -> Any:
        return item(getattr(self.__state[0], key))

    def __setitem__(self, key: Any, value: Any) -> None:
        owner = self.__state[0]
        old = owner.get(key) if isinstance(owner, dict) else owner[key] if isinstance(owner, list | tuple) else None
        if not self.__stored(old, value):
            owner[key] = _kept(_with_own_variables(value))

    def __setattr__(self, key: str, value: Any) -> None:
        owner = self.__state[0]
        if not self.__stored(getattr(owner, key, None), value):
            _christen(value := _with_own_variables(value), key)
            setattr(owner, key, value)

    def __stored(self, old: Any, value: Any) -> bool:
        if _stores_to(old, value):
            bound_at, read_at = old.item_use
            for loop in trace.frame.outward() if (trace := active.get()) else ():
                if loop.kind == "loop" and bound_at < loop.opened_at < read_at:
                    raise mistake(
                        f"{loop} changes an item of `{self.__state[1]}`, and also reads it through the target of an "
                        "outer `for`, which should keep the old value; give that value a name before the loop"
                    )
            old.place.assign(value)
            old.replaced_at = next(clock)
            return True
        _refuse_change(*self.__state[1:])
        return False


def container(owner: Any, name: str, held: Any) -> Any:
    """What to assign into for `name[...] = value` or `name.field = value`."""
    return owner if isinstance(owner, NotScalar | Value) else _Container(owner, name, held)
