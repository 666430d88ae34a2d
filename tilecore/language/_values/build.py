"""Building blocks for statements, shared by Python's control flow and by the operations that are compositions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from ... import ir
from .arrays import UNNAMED, Array, Element
from .scalars import Integer, Value, as_value, chosen_in, promoted, select, twin_kind, wrap
from .trace import active, here, in_kernel, launch

LoopKind = Literal["serial", "unroll", "rolled", "vectorized"]


def allocate(shape: Sequence[int], dtype: ir.DType, scope: str, name: str = UNNAMED, declared: Any = None) -> Array:
    """Allocate a buffer. Only an operation's temporaries pass `name`; a user's buffer is named when it is assigned."""
    trace = in_kernel(f"allocating {scope} memory")
    buffer = ir.Buffer(name, tuple(shape), dtype, scope, location=here(), is_implicit=name != UNNAMED)
    if scope != "local":
        return Array(buffer, declared, launch().frame)
    trace.add(ir.Declare(buffer, location=buffer.location))
    return Array(buffer, declared, trace.frame)


def variable(name: str, dtype: ir.DType, initial: Any) -> Element:
    place = allocate((), dtype, "local", name).at()
    place.store(initial)
    return place


@contextmanager
def when(test: Value) -> Iterator[None]:
    trace = in_kernel()
    if test.constant:
        yield
        return
    expr, frame = test.use(), trace.open("branch")
    yield
    trace.add(ir.If(expr, trace.close(frame), location=frame.location))


@contextmanager
def counting(extent: Integer, name: str = "i", kind: LoopKind = "serial", stages: int = 0) -> Iterator[Value]:
    """A loop that each thread runs from 0 to extent - 1."""
    trace = in_kernel("a run-time loop")
    count = as_value(extent).held().use()
    counter, frame = trace.counter(name, count), trace.open("loop")
    yield wrap(counter)
    trace.add(ir.For(counter, count, trace.close(frame), kind, stages, location=frame.location))


@contextmanager
def each(shape: Sequence[Integer], label: str, *, per_thread: bool = False) -> Iterator[list[Value]]:
    """Loop over `shape`, divided among the threads. With `per_thread`, or in a T.Parallel, each thread runs it all."""
    trace = in_kernel(label)
    names = [f"i{axis}" for axis in range(len(shape))]
    if per_thread or trace.parallel is not None:
        kinds: list[LoopKind] = ["serial"] * len(shape)
        if shape and isinstance(shape[-1], int):
            kinds[-1] = "vectorized"
        with ExitStack() as loops:
            yield [loops.enter_context(counting(*loop)) for loop in zip(shape, names, kinds, strict=True)]
        return
    extents = tuple(extent if isinstance(extent, int) else extent.held().use() for extent in shape) or (1,)
    counters = tuple(trace.counter(name, extent) for name, extent in zip(names or ["i"], extents, strict=True))
    frame = trace.open("parallel")
    yield [wrap(counter) for counter in counters[: len(shape)]]
    trace.add(ir.Parallel(counters, extents, trace.close(frame), label=label, location=frame.location))


class Outcome(Value):
    """The result of the statement just recorded. That gets a `result` only on first use, as the callee may be void."""

    def __init__(self, name: str, kind: ir.DType) -> None:
        super().__init__(ir.var(name, kind), kind)

    def use(self) -> ir.Expr:
        expr = super().use()
        assert self._frame is not None
        stmt = self._frame.statements[self._position - 1]
        assert isinstance(stmt, ir.Call | ir.Atomic)
        if stmt.result is None:
            self._frame.statements[self._position - 1] = dataclasses.replace(stmt, result=expr)
        return expr


def instruction(name: str, args: Sequence[Any], constants: Sequence[Any], result: ir.DType) -> Value:
    """Records an instruction that always gives a value."""
    outcome = ir.var(name, result)
    in_kernel().add(ir.Call(name, tuple(args), tuple(constants), outcome, location=here()))
    return wrap(outcome)


def choose(test: Value, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Value:
    """A select that evaluates only the chosen side. If either side records statements, it becomes an `ir.If`."""
    trace = active.get()
    if trace is None or trace.launch is None:
        return select(test, if_true(), if_false())
    sides, bodies = [], []
    for side in (if_true, if_false):
        frame = trace.open("branch")
        value = side()
        sides.append(value if isinstance(value, int | float) else as_value(value).unbound())
        bodies.append(trace.close(frame))
    if not any(bodies):
        return select(test, *sides)
    kind, _ = promoted(*sides)
    places = [allocate((), each, "local", "chosen") for each in (chosen_in(kind), twin_kind(kind, sides)) if each]
    arms = []
    for body, given in zip(bodies, sides, strict=True):
        frame = trace.open("branch")
        for place in places:
            place.at().store(given)
        arms.append((*body, *trace.close(frame)))
    trace.add(ir.If(test.use(), *arms, location=here()))
    loaded, *twins = (place.at().load() for place in places)
    result = Value(loaded.use(), kind, [loaded])
    result.twin = twins[0] if twins else None
    return result
