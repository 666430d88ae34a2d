"""@tilecore.jit: a function that compiles itself, once for each set of compile-time arguments."""

from __future__ import annotations

import functools
import inspect
import operator
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from dataclasses import fields as dataclass_fields
from pathlib import Path
from typing import Any, overload

import torch
from torch.compiler import is_dynamo_compiling

from .. import ir
from ..errors import ArgumentError, ProgramError
from ..language._tracer.eager import OMITTED, Specialization, signature_annotations, specialize
from ..language._tracer.functions import Function
from ..language._tracer.parameters import Reading
from ..language._tracer.reach import compound, fields, is_frozen_dataclass
from ..language._tracer.rewrite import Outline
from ..language._values.trace import NoProgramError
from . import pickles
from .guards import Dependencies, Guard, Place
from .kernel import JITKernel, compile_in_threads
from .plugins import TargetLike, registry
from .traceable import TraceableFunction

__all__ = ["JITFunction", "jit"]

_MOST_VERSIONS = 8  # of a kernel, for different values of the globals and attributes that it was traced with

_Call = tuple[Guard | None, JITKernel, Callable[[Any], Any]]  # the last picks the kernel's inputs from the arguments


@dataclass
class _Calls:
    """The eager calls seen with one set of compile-time arguments, told apart by what is read from their tensors."""

    readings: tuple[tuple[int, Reading], ...] = ()  # each with the position of its argument
    kernels: dict[tuple[Any, ...], list[_Call]] = field(default_factory=dict)


def _frozen(name: str, value: Any) -> Hashable:
    """A key that tells 1 from 1.0 and True, which are equal but trace differently."""
    if isinstance(value, list | tuple):
        return type(value), tuple(_frozen(name, item) for item in value)
    if isinstance(value, dict):
        items = tuple((key, _frozen(name, item)) for key, item in value.items())
        return (dict, items) if type(value) is dict else (type(value), items, _plain_state(value))
    if not isinstance(value, Hashable):
        raise ArgumentError(
            f"{name} is a compile-time argument, so it must be hashable; a {type(value).__name__} is not"
        )
    if is_frozen_dataclass(value):
        held = {each.name: getattr(value, each.name, None) for each in dataclass_fields(value)}  # type: ignore[arg-type]
        keyed = {key: _frozen(name, item) for key, item in held.items() if isinstance(item, Hashable)}
        return type(value), value, _plain_state(value, keyed.keys()), *keyed.values()
    return type(value), repr(value) if isinstance(value, float) else value


def _items_of(item: Any) -> Iterable[Any]:
    return item.values() if type(item) is dict else item if isinstance(item, list | tuple) else [item]


def _plain_state(owner: Any, keyed: Set[str] = frozenset()) -> Hashable:
    """A key for the attributes beyond `keyed` that are numbers, strings, or lists or dicts of those.

    Equality may ignore them.
    """
    return tuple(
        (key, _frozen(key, item))
        for key, item in fields(owner).items()
        if key not in keyed and not compound(_items_of(item))
        if not isinstance(getattr(type(owner), key, None), functools.cached_property)
    )


def _picker(positions: Sequence[int]) -> Callable[[Any], Any]:
    """Gives a tuple of the items at those positions. `itemgetter` does that only for two or more."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _binder(name: str, signature: inspect.Signature) -> Callable[..., tuple[Any, ...]]:
    """A function of that signature that returns its arguments in order. `Signature.bind` costs as much as a launch."""
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in signature.parameters.values()]
    names = "".join(f"{parameter.name}, " for parameter in bare)
    binder: Any = eval(f"lambda {str(inspect.Signature(bare))[1:-1]}: ({names})")
    defaulted = [each for each in signature.parameters.values() if each.default is not each.empty]
    binder.__defaults__ = tuple(each.default for each in defaulted if each.kind != each.KEYWORD_ONLY)
    binder.__kwdefaults__ = {each.name: each.default for each in defaulted if each.kind == each.KEYWORD_ONLY}
    binder.__qualname__ = name
    return binder  # type: ignore[no-any-return]


def _keyer(names: Sequence[str], run_time: Set[str]) -> Callable[[Sequence[Any]], Hashable]:
    """Generate a function from the ordered arguments to a cache key, without tensor sizes. A loop is twice as slow."""
    terms = "".join(
        f"v[{at}] is None, "
        if name in run_time
        else f"v[{at}] if type(v[{at}]) is int else frozen({name!r}, v[{at}]), "
        for at, name in enumerate(names)
    )
    return eval(f"lambda v: (os.environ.get('TILECORE_TARGET'), {terms})", {"os": os, "frozen": _frozen})  # type: ignore[no-any-return]


class JITFunction(TraceableFunction):
    """What `@tilecore.jit` makes.

    A function that returns a `@T.prim_func` is a factory: calling it gives the kernel. One that holds `T.Kernel`
    itself is eager: calling it runs the kernel, and gives the outputs.
    """

    def __init__(self, func: Callable[..., Any], options: Mapping[str, Any], debug_root_path: str | None) -> None:
        self._function = Function(func)
        functools.update_wrapper(self, func)
        self.func, self.signature = func, self._function.signature
        self._options, self._debug_root_path = dict(options), debug_root_path
        vars(self).update(options, debug_root_path=debug_root_path)  # libraries read `pass_configs` and the like
        self._take_handle(self._function.name)
        self._names = tuple(self.signature.parameters)
        self._may_be_a_method(next(iter(self._names), None))
        self._bind = _binder(self._function.name, self.signature)
        self._kernels: dict[Hashable, list[tuple[Guard | None, JITKernel]]] = {}
        self._calls: dict[Hashable, _Calls] = {}
        try:
            self._outline = self._function.outline
        except ProgramError:  # a factory needs no source; for any other function, tracing will say so
            self._outline = Outline()
        self._is_eager = self._outline.launches or bool(self._outline.declared)
        self._run_time = self._outline.declared.union(signature_annotations(self._function))
        self._call_key = _keyer(self._names, self._run_time)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickles.of_function(self, {**self._options, "debug_root_path": self._debug_root_path})

    def __repr__(self) -> str:
        return f"<jit function {self._function.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._call_in_graph(args, kwargs, self._is_factory_call(args, kwargs))
        if not self._is_eager:
            kernel = self.compile(*args, **kwargs)
            return self(*args, **kwargs) if self._is_eager else kernel
        kernel, inputs, values = self._eager_call(args, kwargs)
        return kernel(*inputs(values))

    def _is_factory_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether the call returns a kernel, decided without tracing. If T.Kernel is in a macro, tensors mean eager."""
        has_tensors = any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values()))
        return not self._is_eager and not (self._run_time and has_tensors)

    def _eager_call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[JITKernel, Callable[[Any], Any], Sequence[Any]]:
        """Return the kernel, a function that picks its inputs from the ordered arguments, and those arguments."""
        try:
            values = self._bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(str(error)) from None
        key = self._call_key(values)
        try:
            calls = self._calls[key]
            versions = calls.kernels[tuple([reading.of(values[at]) for at, reading in calls.readings])]
        except (LookupError, TypeError, AttributeError):
            versions = []
        for guard, kernel, inputs in versions:  # noqa: B007
            if guard is None or guard():
                break
        else:
            _, kernel, inputs = self._first_call(key, values)
        return kernel, inputs, values

    # TunedFunction has these three methods too. Two return the jit function and the keywords that a call resolves to.

    def _choose(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[JITFunction, dict[str, Any], None]:
        return self, kwargs, None

    def _foresee(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[JITFunction, dict[str, Any]]:
        self.is_eager(*args, **kwargs)  # detects an eager function whose T.Kernel is in a macro
        return self, {}

    def _places(self, objects: Iterable[Any]) -> set[Place]:
        return Dependencies(self.func, self._outline.outer_names, objects).places

    def _readings(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Reading, ...]:
        """What the kernel for these arguments takes from their tensors as compile-time values."""
        if not self._is_eager:
            return ()
        arguments, sizes = self._arguments(args, kwargs)
        if not sizes and (calls := self._calls.get(self._call_key([*arguments.values()]))) and calls.kernels:
            return tuple(reading for _, reading in calls.readings)
        return self._specialize(arguments, sizes).readings

    def _compile_time_values(self, args: Sequence[Any], kwargs: Mapping[str, Any], readings: Iterable[Reading]) -> Any:
        arguments, sizes = self._arguments(args, kwargs)
        given = [value for name, value in arguments.items() if name not in self._dynamic]
        return [*given, *sizes.values(), *(reading.of(arguments[reading.parameter]) for reading in readings)]

    def _first_call(self, key: Hashable, values: Sequence[Any]) -> _Call:
        arguments = dict(zip(self._names, values, strict=True))
        calls = self._calls.setdefault(key, _Calls())
        traced, guard, kernel = self._eager_kernel(arguments, {})
        found = guard, kernel, _picker([self._names.index(name) for name in traced.inputs])
        readings = tuple((self._names.index(reading.parameter), reading) for reading in traced.readings)
        if readings != calls.readings:
            calls = self._calls[key] = _Calls(readings)
        seen = tuple(reading.of(values[at]) for at, reading in readings)
        calls.kernels[seen] = [found, *calls.kernels.get(seen, ())][:_MOST_VERSIONS]
        return found

    def _key(self, arguments: Mapping[str, Any]) -> Hashable:
        static = (_frozen(name, value) for name, value in arguments.items() if name not in self._dynamic)
        absent = (name for name, value in arguments.items() if name in self._dynamic and value is None)
        return registry().resolve(self._options["target"]), tuple(static), tuple(absent)

    @property
    def _dynamic(self) -> frozenset[str]:
        return self._run_time if self._is_eager else frozenset()

    def _arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments of `.compile`, which may leave out run-time ones, and the `T.const` sizes that it names."""
        parameters = self.signature.parameters
        takes_any = not self._is_eager or any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        sizes = {name: value for name, value in kwargs.items() if name not in parameters and not takes_any}
        given = {*self._names[: len(args)], *kwargs}
        omitted = {name: OMITTED for name in self._dynamic - given if parameters[name].default is not None}
        keywords = {name: value for name, value in kwargs.items() if name not in sizes}
        try:
            values = self._bind(*args, **keywords, **omitted)
        except TypeError as error:
            raise ArgumentError(str(error)) from None
        return dict(zip(self._names, values, strict=True)), sizes

    def _specialize(self, arguments: Mapping[str, Any], sizes: Mapping[str, int]) -> Specialization:
        if self._options["out_idx"] is not None:
            message = f"{self._function.name} holds T.Kernel itself, so it makes its outputs with T.empty, not out_idx"
            raise ArgumentError(message)
        return specialize(self._function, arguments, sizes)

    def _dependencies(self, arguments: Mapping[str, Any]) -> Dependencies:
        static = (value for name, value in arguments.items() if name not in self._dynamic)
        return Dependencies(self.func, self._outline.outer_names, static)

    def _cached(self, key: Hashable) -> JITKernel | None:
        return next((kernel for guard, kernel in self._kernels.get(key, ()) if guard is None or guard()), None)

    def _eager_kernel(
        self, arguments: Mapping[str, Any], sizes: Mapping[str, int]
    ) -> tuple[Specialization, Guard | None, JITKernel]:
        dependencies = self._dependencies(arguments)
        traced = self._specialize(arguments, sizes)
        guard = dependencies.guard()
        observed = (
            (reading, reading.of(arguments[reading.parameter])) for reading in traced.readings if reading.axis is None
        )
        key = self._key(arguments), frozenset(traced.sizes.items()), frozenset(observed)
        return traced, guard, self._cached(key) or self._build(key, guard, traced.program)

    def _build(self, key: Hashable, guard: Guard | None, program: ir.Program) -> JITKernel:
        kernel = JITKernel(program, **self._options)
        if self._debug_root_path is not None:
            folder = Path(self._debug_root_path)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{self._function.name}.ir").write_text(ir.format_program(program), encoding="utf-8")
            (folder / f"{self._function.name}.cu").write_text(kernel.get_kernel_source(), encoding="utf-8")
        if (earlier := self._cached(key)) is None:  # another thread may have been quicker
            self._kernels[key] = [(guard, kernel), *self._kernels.get(key, ())][:_MOST_VERSIONS]
        return earlier or kernel

    def _from_factory(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ir.Program | None:
        """None if the function turns out to be eager, with its T.Kernel in a macro."""
        try:
            program = self.func(*args, **kwargs)
        except NoProgramError:
            if self._outline.defines_program:
                raise
            self._is_eager = True
            return None
        if not isinstance(program, ir.Program):
            raise ProgramError(
                f"{self._function.name} must return a @T.prim_func or hold `with T.Kernel(...)`, but it returned "
                + ("nothing" if program is None else f"a {type(program).__name__}"),
                self._function.location,
            )
        return program

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """Compile and return the kernel. An eager function takes example tensors, or its `T.const` sizes as `M=128`."""
        if is_dynamo_compiling():
            return self._call_in_graph(args, kwargs, gives_kernel=True)  # type: ignore[no-any-return]
        if not self._is_eager and not (self._run_time and self.is_eager(*args, **kwargs)):
            key = self._key(arguments := self._arguments(args, kwargs)[0])
            if (kernel := self._cached(key)) is not None:
                return kernel
            dependencies = self._dependencies(arguments)
            if (program := self._from_factory(args, kwargs)) is not None:
                return self._build(key, dependencies.guard(), program)
        return self._eager_kernel(*self._arguments(args, kwargs))[2]

    def get_tir(self, *args: Any, **kwargs: Any) -> ir.Program:
        """The traced program for the arguments of `compile`."""
        program = None if self._is_eager else self._from_factory(args, kwargs)
        return program or self._specialize(*self._arguments(args, kwargs)).program

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        """The generated source for the arguments of `compile`."""
        return self.compile(*args, **kwargs).get_kernel_source()

    def par_compile(
        self,
        configs: Iterable[Mapping[str, Any] | Sequence[Any]],
        num_workers: int | None = None,
        ignore_error: bool = False,
        executor: str = "thread",
    ) -> list[JITKernel | None]:
        """`compile` for each dict or tuple of arguments, in threads. With `ignore_error`, a failure gives None."""

        def build(config: Mapping[str, Any] | Sequence[Any]) -> JITKernel:
            return self.compile(**config) if isinstance(config, Mapping) else self.compile(*config)

        return compile_in_threads(build, list(configs), num_workers, ignore_error)

    def is_eager(self, *args: Any, **kwargs: Any) -> bool:
        """Whether a call with these arguments would run the kernel, rather than return it."""
        if not self._is_eager and not self._kernels and not self._outline.defines_program:
            self._from_factory(args, kwargs)
        return self._is_eager

    def run_time_arguments(self, *args: Any, **kwargs: Any) -> list[Any]:
        """The tensors and scalars of an eager call, in the order in which its kernel takes them."""
        arguments, sizes = self._arguments(args, kwargs)
        return [arguments[name] for name in self._specialize(arguments, sizes).inputs]

    def with_pass_configs(self, extra: Mapping[str, Any]) -> JITFunction:
        """The same function with further `pass_configs`, and kernels of its own."""
        other = JITFunction.__new__(JITFunction)
        vars(other).update(vars(self), _kernels={}, _calls={})
        other._take_handle(self._function.name)
        other._options = self._options | {"pass_configs": {**(self._options["pass_configs"] or {}), **extra}}
        vars(other).update(other._options)
        return other


JITImpl = JITFunction  # TileLang's name


@overload
def jit(func: Callable[..., Any], **options: Any) -> JITFunction: ...
@overload
def jit(func: None = None, **options: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(  # type: ignore[misc]
    func: Callable[..., Any] | None = None,
    *,
    out_idx: int | Sequence[int] | None = None,
    target: TargetLike = None,
    target_host: object = None,
    execution_backend: str | None = None,
    verbose: bool | None = None,
    pass_configs: Mapping[str, Any] | None = None,
    debug_root_path: str | None = None,
    compile_flags: str | Sequence[str] | None = None,
) -> Any:
    """Decorator that compiles a function, once for each set of compile-time arguments.

    If the function returns a `@T.prim_func`, a call returns the kernel. If it holds `with T.Kernel(...)` itself, a call
    runs the kernel. The optional keywords are those of `tilecore.compile`, and `debug_root_path`: a folder to write the
    traced program and the generated source to.
    """
    options = {"out_idx": out_idx, "execution_backend": execution_backend, "target": target, "target_host": target_host}
    options |= {"verbose": verbose, "pass_configs": pass_configs, "compile_flags": compile_flags}

    def decorate(function: Callable[..., Any]) -> JITFunction:
        if isinstance(function, ir.Program):
            raise ArgumentError(
                "@tilecore.jit takes the place of @T.prim_func; for a traced program, use tilecore.compile"
            )
        if not inspect.isfunction(function):
            raise ArgumentError(f"@tilecore.jit decorates a function, not {function!r}; its options are keywords")
        return JITFunction(function, options, debug_root_path)

    return decorate if func is None else decorate(func)
