"""@T.prim_func and @T.macro: running a user's function to record a program."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CellType, FrameType, FunctionType, TracebackType
from typing import Any, TypeVar, overload

from ... import ir
from ...errors import Location, ProgramError, ShapeError
from .._values.arrays import Array, Variable
from .._values.scalars import Value, describe
from .._values.sketch import Sketched
from .._values.trace import active, current, is_ours, mistake
from . import python as _python
from .names import unpacked, unwrapped
from .parameters import FunctionTrace, Ref, Tensor, is_parameter_annotation
from .rewrite import HELPER, LAZY_ANNOTATIONS, Outline, Source, outline, rewritten, too_deep

F = TypeVar("F", bound=Callable[..., Any])

_SLIPS = (
    TypeError,
    ValueError,
    NameError,
    UnboundLocalError,
    AttributeError,
    IndexError,
    KeyError,
    ZeroDivisionError,
    OverflowError,
)
_LOCATED: dict[type, type[ProgramError]] = {kind: type(kind.__name__, (ProgramError, kind), {}) for kind in _SLIPS}


class Function:
    """A user's function, with the variables of enclosing scopes that are needed to evaluate its annotations."""

    def __init__(self, function: Any) -> None:
        if not isinstance(function, FunctionType):
            raise mistake(f"only a Python function can be traced, not {describe(function)}")
        self.python = function = inspect.unwrap(function)
        self.name: str = function.__name__
        self.location = Location(function.__code__.co_filename, function.__code__.co_firstlineno)
        self.signature = inspect.signature(function)
        self._source = Source(function.__code__, function.__globals__)
        self._surroundings = self._enclosing_variables()

    def _enclosing_variables(self) -> dict[str, Any]:
        """Outer variables that annotations name. `from __future__ import annotations` omits them from the closure."""
        code = self.python.__code__
        if not code.co_flags & LAZY_ANNOTATIONS:
            return {}
        texts = [text for text in self.python.__annotations__.values() if isinstance(text, str)]
        wanted = {name for text in texts for name in re.findall(r"\w+", text)}
        with suppress(ProgramError):
            wanted |= self.outline.outer_names
        found: dict[str, Any] = {}
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            outer = frame.f_code
            if outer.co_filename == code.co_filename and code.co_qualname.startswith(outer.co_qualname + "."):
                found = {name: value for name, value in frame.f_locals.items() if name in wanted} | found
            frame = frame.f_back
        return found

    @property
    def outline(self) -> Outline:
        return outline(self._source)

    def annotation(self, name: str) -> Any:
        annotation = self.signature.parameters[name].annotation
        if type(annotation) is not str:
            return annotation
        names = {key: unwrapped(value) for key, value in self._surroundings.items()}
        for key, cell in self._cells().items():
            with suppress(ValueError):
                names[key] = unwrapped(cell.cell_contents)
        code = compile("\n" * (self.location.line - 1) + annotation, self.location.file, "eval")
        return eval(code, self.python.__globals__ | names)

    def _cells(self) -> dict[str, CellType]:
        return dict(zip(self.python.__code__.co_freevars, self.python.__closure__ or (), strict=True))

    @functools.cached_property
    def traced(self) -> Callable[..., Any]:
        """The rewritten function."""
        cells = {name: CellType(value) for name, value in self._surroundings.items()} | self._cells()
        try:
            code = rewritten(self._source, tuple(sorted(cells)))
        except RecursionError:
            raise too_deep(self.name, self.location) from None
        cells[HELPER] = CellType(_python)
        closure = tuple(cells[name] for name in code.co_freevars)
        function = FunctionType(code, self.python.__globals__, self.name, self.python.__defaults__, closure)
        function.__kwdefaults__ = self.python.__kwdefaults__
        return function

    def run(self, arguments: Mapping[str, Any]) -> Any:
        bound = inspect.BoundArguments(self.signature, arguments)  # type: ignore[arg-type]
        return self.traced(*bound.args, **bound.kwargs)


def _users_part(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback is not None:
        if not is_ours(traceback.tb_frame.f_code.co_filename):
            entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def _last_place(error: BaseException, function: Function) -> Location:
    """The innermost line of the traceback that is in the function's file."""
    file, entries = function.location.file, reversed(_users_part(error.__traceback__))
    places = (Location(file, entry.tb_lineno) for entry in entries if entry.tb_frame.f_code.co_filename == file)
    return next(places, function.location)


def record(function: Function, trace: FunctionTrace, arguments: Callable[[], Mapping[str, Any]]) -> ir.Program:
    """Trace the function into a program. A TypeError or the like is re-raised as both that and a ProgramError."""
    token = active.set(trace)
    try:
        return _finished(function, trace, function.run(arguments()))
    except Sketched:
        return ir.Program(trace.name, (*trace.parameters.values(), *trace.outputs), ())
    except RecursionError as error:
        raise too_deep(function.name, _last_place(error, function)) from None
    except (ProgramError, *_SLIPS) as error:
        entries = _users_part(error.__traceback__)
        if type(error) in _SLIPS:
            error = _LOCATED[type(error)](str(error), _last_place(error, function))
        short = None
        for entry in reversed(entries):
            short = TracebackType(short, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        raise error.with_traceback(short) from None
    finally:
        trace.root.is_open = False
        active.reset(token)


def _finished(function: Function, trace: FunctionTrace, returned: Any) -> ir.Program:
    """The program that a trace has recorded."""
    trace.before_launch()
    if not trace.kernels:
        raise ProgramError(f"{function.name} launches nothing: it needs a `with T.Kernel(...)`", function.location)
    results = [] if returned is None else list(returned) if isinstance(returned, tuple | list) else [returned]
    for result in results:
        if not isinstance(result, Array) or result.buffer not in trace.outputs:
            message = f"{function.name} can return only tensors made by T.empty, not {describe(result)}"
            raise ProgramError(message, function.location)
    outputs = [result.buffer for result in results]
    for buffer in trace.outputs:
        if outputs.count(buffer) != 1:
            raise ProgramError(f"{buffer.name} is made by T.empty, so it must be returned, once", buffer.location)
    inputs = [trace.parameters[name] for name in function.signature.parameters if name in trace.parameters]
    program = ir.Program(
        trace.name, (*inputs, *outputs), tuple(trace.kernels), tuple(range(len(inputs), len(inputs) + len(outputs))),
        tuple(trace.workspaces), tuple(trace.sources), function.location, tuple(trace.idle_hints),
        pass_configs=tuple(trace.pass_configs.items()), compile_flags=tuple(trace.compile_flags),
        numbers=_numbers(trace),
    )  # fmt: skip
    _check_sizes(program, inputs)
    return program


def _numbers(trace: FunctionTrace) -> tuple[str, ...]:
    """The int64 parameters that are neither annotated as addresses, nor used as anything that could be one."""
    body = [stmt for kernel in trace.kernels for stmt in kernel.body]
    pointers = {trace.parameters.get(name) for name in trace.pointers}
    places = [each.address for each in ir.find(body, ir.Declare) if each.address is not None]
    places += [arg for each in ir.find(body, ir.Call) if each.name == "extern" for arg in each.args if ir.is_expr(arg)]
    addresses = ir.free_vars_of_all(x for x in places if pointers.isdisjoint(ir.free_vars(x)) and not ir.loads_in(x))
    scalars = (each for name, each in trace.parameters.items() if ir.is_expr(each) and name not in trace.pointers)
    return tuple(ir.name_of(each) for each in scalars if ir.dtype_of(each) == "int64" and each not in addresses)


def _check_sizes(program: ir.Program, inputs: list[Any]) -> None:
    """Raise a ShapeError unless every dynamic size can be computed from the arguments of a call."""

    known = {item for item in inputs if not isinstance(item, ir.Buffer)}
    tensors = [item for item in inputs if isinstance(item, ir.Buffer)]
    known |= {source.size for source in ir.size_sources(tensors, known)}

    def require(exprs: Any, location: Location | None) -> None:
        for unknown in (variable for expr in exprs for variable in ir.free_vars(expr) - known):
            raise ShapeError(
                f"the size {ir.name_of(unknown)} cannot be found from the arguments: a dimension or stride of "
                "some input must be the size itself, or a linear form such as 2 * n + 1 "
                "(each T.dynamic call makes a new size, whatever its name)",
                location,
            )

    for buffer in (*program.parameters, *program.workspaces):
        if isinstance(buffer, ir.Buffer):
            require(buffer.declared_sizes, buffer.location)
    for kernel in program.kernels:
        require(kernel.grid, kernel.location)
        known |= {*kernel.block_vars, kernel.thread_var}
        for stmt in ir.walk(kernel.body):
            known.update(ir.defined_by(stmt))
            require(stmt.buffer.declared_sizes if isinstance(stmt, ir.Declare) else (), stmt.location)
            require(ir.exprs_of(stmt), stmt.location)


@overload
def prim_func(func: Callable[..., Any], *, eager_jit: bool = False) -> ir.Program: ...
@overload
def prim_func(func: None = None, *, eager_jit: bool = False) -> Callable[[Callable[..., Any]], ir.Program]: ...
def prim_func(func: Any = None, *, eager_jit: bool = False) -> Any:
    """Decorator that traces a function, as soon as it is defined, into a program for `tilecore.compile`.

    Each parameter is annotated with `T.Tensor(shape, dtype)`, a scalar dtype or `T.ptr`.
    """
    if eager_jit:
        raise mistake("for the eager style, decorate the function with @tilecore.jit")
    if func is None:
        return prim_func
    function = Function(func)
    trace = FunctionTrace(function.name, function.location)

    def parameters() -> dict[str, Any]:
        arguments = {}
        for name in function.signature.parameters:
            annotation = function.annotation(name)
            if is_parameter_annotation(annotation) or annotation in (int, float, bool):
                arguments[name] = trace.parameter(name, annotation, function.location)
            elif name in function.outline.declared:
                arguments[name] = _python.UNBOUND
            else:
                has_no_shape = isinstance(annotation, type) and issubclass(annotation, Tensor)
                problem = "needs a shape, as in" if has_no_shape else "needs an annotation such as T.int32 or"
                raise ProgramError(f"the parameter {name} {problem} T.Tensor((M, N), dtype)", function.location)
        return arguments

    return record(function, trace, parameters)


@overload
def macro(func: F) -> F: ...
@overload
def macro(func: None = None) -> Callable[[F], F]: ...
def macro(func: Any = None) -> Any:
    """Decorator for a helper that is inlined at each call. Its `if`, `for` and assignments work as in a kernel.

    Scalars are passed by value, unless the parameter is annotated `T.Ref`.
    """
    if func is None:
        return macro
    function = Function(func)
    references = [
        name
        for name, parameter in function.signature.parameters.items()
        if (annotation := parameter.annotation) is Ref or isinstance(annotation, Ref)
        or (type(annotation) is str and annotation.split("[")[0].rpartition(".")[2] == "Ref")
    ]  # fmt: skip

    @functools.wraps(func)
    def inlined(*args: Any, **kwargs: Any) -> Any:
        trace = current(f"the macro {function.name}")
        try:
            arguments = function.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise mistake(f"{function.name}: {error}", _LOCATED[TypeError]) from None
        for name, value in arguments.items():
            if name in references and not isinstance(value, Array):
                if not isinstance(value, Value) or value.element is None or value.is_snapshot:
                    raise mistake(f"{name} is a T.Ref, so it takes a variable or an element, not {describe(value)}")
                arguments[name] = Variable(value.element)
            elif isinstance(value, Variable):
                arguments[name] = value.now()
            else:
                arguments[name] = unpacked(value)
        trace.macro_depth += 1
        try:
            return function.run(arguments)
        finally:
            trace.macro_depth -= 1

    return inlined
