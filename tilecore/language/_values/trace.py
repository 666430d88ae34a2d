"""The state of one run of a user's function: the statements recorded so far, and the blocks that are open."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import warnings
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ... import ir
from ...errors import Location, ProgramError, TilecoreWarning

if TYPE_CHECKING:
    from .._tracer.state import Watch

_OUR_FILES = (f"{Path(__file__).parents[2]}{os.sep}", contextlib.__file__)
clock = itertools.count(1)

FrameKind = Literal["program", "kernel", "branch", "loop", "parallel"]

_MOST_OPERATIONS = 40_000  # each constant and each value computed is one
_STATEMENT_OPERATIONS = 4
_MOST_LOOPS = 12  # around one statement


class NoProgramError(ProgramError):
    """A statement of the language was used while no function was being traced."""


class ChoiceError(ProgramError, ValueError):
    """An argument is none of those that the function takes."""


class MismatchError(ProgramError, TypeError):
    """An operand has the wrong dtype."""


caller: ContextVar[Location | None] = ContextVar("caller", default=None)  # set while a plugin's operation runs


def is_ours(file: str) -> bool:
    return file.startswith(_OUR_FILES)


def here() -> Location:
    """The line that the user's code is at."""
    if (known := caller.get()) is not None:
        return known
    frame = sys._getframe(1)
    while frame.f_back is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


def mistake(message: str, kind: type[ProgramError] = ProgramError) -> ProgramError:
    return kind(message, here())


def warn(message: str) -> None:
    location = here()
    warnings.warn_explicit(message, TilecoreWarning, location.file, location.line)


@dataclass(eq=False)
class Frame:
    """A body under construction."""

    kind: FrameKind
    parent: Frame | None
    location: Location
    opened_at: int = field(default_factory=lambda: next(clock))
    is_open: bool = True
    left_at: int = 0  # the tick of `clock` at the last `break` or `continue` that may leave it
    alternative: Frame | None = None  # of an `if` body: its `else` body
    statements: list[ir.Stmt] = field(default_factory=list)
    # The Lets to insert before each statement, by index. A value's Let is added on first use, where the value was made.
    lets: dict[int, dict[Hashable, ir.Let]] = field(default_factory=dict)

    watched: dict[int, Watch] = field(default_factory=dict)  # the older Python objects that it has reached, by id
    loops: int = 0  # how many serial loops enclose its statements
    parallel: Frame | None = None  # the innermost T.Parallel around them

    def outward(self) -> Iterator[Frame]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    def body(self) -> ir.Body:
        body: list[ir.Stmt] = []
        for position, stmt in enumerate(self.statements):
            body += [*self.lets.get(position, {}).values(), stmt]
            if isinstance(stmt, ir.Jump):
                return tuple(body)
        return (*body, *self.lets.get(len(self.statements), {}).values())

    def __str__(self) -> str:
        names = {"branch": "run-time `if`", "parallel": "T.Parallel loop", "kernel": "T.Kernel"}
        return f"the {names.get(self.kind, self.kind)} at line {self.location.line}"


@dataclass(eq=False)
class Annotations:
    """What the user has said about a kernel as a whole."""

    layouts: dict[ir.Buffer, ir.IndexMap | ir.ThreadMap] = field(default_factory=dict)
    swizzles: dict[ir.Buffer, ir.IndexMap | ir.ThreadMap] = field(default_factory=dict)  # used only if `exposed`
    exposed: set[ir.Buffer] = field(default_factory=set)  # the roots whose addresses T.call_extern is given
    safe_values: dict[ir.Buffer, ir.Expr] = field(default_factory=dict)
    panel: tuple[int, Literal["row", "column"]] | None = None
    cooperative: bool = False
    barriers: dict[ir.Buffer, tuple[int, ...]] = field(default_factory=dict)
    starts_early: bool = False
    min_blocks: int = 0


@dataclass(eq=False)
class Launch:
    """The T.Kernel that is open."""

    frame: Frame
    grid: tuple[ir.Expr, ...]  # as many as the user gave
    block_vars: tuple[ir.Var, ir.Var, ir.Var]
    thread_shape: tuple[int, int, int]
    thread_var: ir.Var
    cluster: tuple[int, int, int]
    preamble: list[ir.Stmt] = field(default_factory=list)  # runs before its body
    generator: tuple[str, ...] | None = None  # of the latest T.rng_init, as the constants of its instructions

    @property
    def threads(self) -> int:
        return self.thread_shape[0] * self.thread_shape[1] * self.thread_shape[2]


class Trace:
    def __init__(self, name: str, location: Location) -> None:
        self.name = name
        self.root = self.frame = Frame("program", None, location)  # its statements begin every later kernel
        self.epoch = 0  # changes whenever memory may have changed
        self.launch: Launch | None = None
        self.macro_depth = 0
        self.annotations = Annotations()
        self.kernels: list[ir.Kernel] = []
        self.outputs: list[ir.Buffer] = []
        self.workspaces: list[ir.Buffer] = []
        self.sources: list[str] = []
        self.idle_hints: list[tuple[str, Location]] = []
        self.pass_configs: dict[str, object] = {}
        self.compile_flags: list[str] = []
        self.mergeable: set[ir.Stmt] = set()  # serial loops that the user wrote as T.Parallel within another
        self.as_updates: dict[ir.Stmt, ir.Body] = {}  # stores like `r[i] += x` to finalized reducers, as atomics
        self.changed: dict[int, Watch] = {}  # the Python objects that were changed under run-time control, by id
        self.unclaimed: list[Any] = []  # the Variables that may not have a name or a container yet
        self._operations = 0
        self._facts = ir.Facts()
        self._ranges: list[tuple[ir.Var, ir.Expr | int]] = []

    def before_launch(self) -> None:
        """Called when the parameters must all have been declared."""

    def open(self, kind: FrameKind) -> Frame:
        around = self.frame
        self.frame = Frame(kind, around, here(), loops=around.loops + (kind == "loop"))
        self.frame.parallel = self.frame if kind == "parallel" else around.parallel
        if kind != "branch":  # a later statement of a loop's body comes before the next pass
            self.epoch += 1
        return self.frame

    def close(self, frame: Frame) -> ir.Body:
        if frame is not self.frame or frame.parent is None:
            raise mistake(
                f"{self.frame} was left by an exception; a kernel cannot catch one from run-time control flow"
            )
        frame.is_open = False
        self.frame = frame.parent
        for watch in frame.watched.values():
            watch.leave(frame, self)
        return frame.body()

    def count(self, operations: int) -> None:
        self._operations += operations
        if self._operations > _MOST_OPERATIONS:
            advice = "loop over `range(n)`, which runs on the device, not over a list, which is expanded"
            raise mistake(f"the program has grown past {_MOST_OPERATIONS:,} operations; {advice}")

    def add(self, stmt: ir.Stmt) -> None:
        self.count(_STATEMENT_OPERATIONS)
        if self.frame.loops > _MOST_LOOPS:
            raise mistake(f"this statement is inside more than {_MOST_LOOPS} loops; merge some of them")
        self.frame.statements.append(stmt)
        self.epoch += 1

    @property
    def control(self) -> Frame | None:
        """The innermost run-time `if` or loop."""
        return None if self.frame.kind in ("program", "kernel") else self.frame

    @property
    def parallel(self) -> Frame | None:
        """The innermost T.Parallel."""
        return self.frame.parallel

    def counter(self, name: str, extent: ir.Expr | int) -> ir.Var:
        """A new variable that runs from 0 to extent - 1."""
        variable = ir.var(name, "int32" if isinstance(extent, int) else ir.dtype_of(extent))
        self._ranges.append((variable, extent))
        return variable

    @property
    def facts(self) -> ir.Facts:
        for variable, extent in self._ranges:
            if ir.value_of(extent) is None or ir.value_of(extent) > 0:
                self._facts.bind_range(variable, extent)
        self._ranges.clear()
        return self._facts


active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current(what: str = "this") -> Trace:
    trace = active.get()
    if trace is None:
        raise mistake(f"{what} can only be used inside a @T.prim_func or a @tilecore.jit function", NoProgramError)
    return trace


def in_kernel(what: str = "this statement") -> Trace:
    trace = current(what)
    if trace.launch is None:
        raise mistake(f"{what} must be inside `with T.Kernel(...)`")
    return trace


def launch(what: str = "this statement") -> Launch:
    found = in_kernel(what).launch
    assert found is not None
    return found


def whole_block(what: str) -> Trace:
    """The trace, for an operation that all threads of the block do together. Raises inside a T.Parallel."""
    trace = in_kernel(what)
    if trace.parallel is not None:
        raise mistake(f"{what} needs the whole block, so it cannot be inside {trace.parallel}; move it out of the loop")
    return trace


def emit(stmt: ir.Stmt) -> None:
    in_kernel().add(stmt)


def without_effect(hint: str) -> None:
    """Have `explain()` say that a hint on the present line changes nothing."""
    current().idle_hints.append((hint, here()))
