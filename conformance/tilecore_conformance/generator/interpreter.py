"""Runs a kernel's text by its plain meaning: block after block, and in each, one statement at a time for all threads.

It reads the Python source for itself, so it shares neither a tracer nor an IR with the compiler.
"""

from __future__ import annotations

import ast
import itertools
from functools import cache, partial, reduce

import numpy as np

from .values import Buffer, Element, Value, Variable, cast, combine, common_type, data_of, snapshot

_MOST_TRIPS = 200
_ALL = np.array(True)


class _ByLane(ast.NodeTransformer):
    """Python's choices ask for one truth value, so they become calls. No operand has an effect."""

    def call(self, name: str, *operands: ast.expr) -> ast.expr:
        return ast.Call(ast.Name(name, ast.Load()), [self.visit(each) for each in operands], [])

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return self.call("_choose", node.test, node.body, node.orelse)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self.call("_all" if isinstance(node.op, ast.And) else "_any", *node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return self.call("_not", node.operand) if isinstance(node.op, ast.Not) else self.generic_visit(node)


@cache
def _compiled(text: str):
    return compile(ast.fix_missing_locations(_ByLane().visit(ast.parse(text, mode="eval"))), "<expression>", "eval")


def _choose(condition, a, b) -> Value:
    return combine(partial(np.where, data_of(condition)), a, b)


class _Parallel(tuple):
    pass


class _Language:
    """`T`, for one block."""

    def __init__(self, threads: int) -> None:
        self.threads, self.lanes = threads, np.ones(threads, bool)

    cast, if_then_else = staticmethod(cast), staticmethod(_choose)
    min, max = staticmethod(partial(combine, np.minimum)), staticmethod(partial(combine, np.maximum))

    def ceildiv(self, a, b):
        return combine(lambda a, b: a // b + (a % b != 0), a, b)

    def get_thread_binding(self):
        return Value(np.arange(self.threads), "int32")

    def alloc_var(self, dtype, init=0):
        return Variable(np.broadcast_to(cast(init, dtype).data, self.threads), dtype)

    def alloc_shared(self, shape, dtype):
        return Buffer(np.zeros(shape), dtype)

    def serial(self, *bounds, num_stages=0):
        return slice(*bounds)

    alloc_fragment, unroll, Pipelined = alloc_shared, serial, serial

    def Parallel(self, *extents):
        return _Parallel(extents)

    def sync_threads(self):
        """Program order holds with or without it."""

    def fill(self, tile, value=0):
        tile.box(tile.data.shape).store(value, _ALL)

    clear = fill

    def copy(self, source, destination, merge=None):
        shape = next(side.data.shape for side in (source, destination) if isinstance(side, Buffer))
        destination.box(shape).store(source.box(shape), _ALL, merge)

    def gemm(self, a, b, c, transpose_A=False, transpose_B=False, clear_accum=False, policy=None):
        assert a.is_written and b.is_written, "the program multiplies a tile that it has not filled"
        product = (a.data.T if transpose_A else a.data) @ (b.data.T if transpose_B else b.data)
        self.fill(c, product if data_of(clear_accum).all() else c.data + product)

    def reduce_sum(self, source, destination, dim):
        self.fill(destination, source.data.sum(dim))

    def reduce_max(self, source, destination, dim):
        self.fill(destination, source.data.max(dim))

    def _atomic(self, merge, destination, value, return_prev=False):
        if isinstance(value, Buffer):
            return self.copy(value, destination, merge)
        if isinstance(destination, Element):
            destination.store(value, self.lanes, merge)
            return snapshot(destination)
        # One element takes every thread's value, and a larger buffer takes one number once.
        destination.box(destination.data.shape).store(value, self.lanes if destination.data.size == 1 else _ALL, merge)

    def atomic_add(self, *operands, **options):
        return self._atomic(np.add, *operands, **options)

    def atomic_max(self, *operands, **options):
        return self._atomic(np.maximum, *operands, **options)

    def atomic_min(self, *operands, **options):
        return self._atomic(np.minimum, *operands, **options)


class _Block:
    """Each statement takes the lanes that reach it, and gives those that go on to the next."""

    def __init__(self, names: dict, threads: int) -> None:
        self.language = language = _Language(threads)
        self.names = names | {
            "T": language,
            "range": language.serial,
            "min": language.min,
            "max": language.max,
            "_choose": _choose,
            "_all": lambda *terms: reduce(Value.__and__, terms),
            "_any": lambda *terms: reduce(Value.__or__, terms),
            "_not": Value.__invert__,
        }
        self.jumps: list[dict[type, np.ndarray]] = []  # for each open loop, the lanes that broke and that continued
        self.team: np.ndarray | None = None  # the threads that share the T.Parallel loop which is running

    def evaluate(self, node: ast.expr):
        return eval(_compiled(ast.unparse(node)), self.names)

    def run(self, body: list[ast.stmt], lanes: np.ndarray) -> np.ndarray:
        for statement in body:
            if lanes.any():
                self.language.lanes = lanes
                lanes = self.step(statement, lanes)
        return lanes

    def step(self, statement: ast.stmt, lanes: np.ndarray) -> np.ndarray:
        match statement:
            case ast.Assign([target], source):
                value = self.evaluate(source)
                if ast.unparse(source).startswith("T.alloc"):
                    self.bind(target, value)
                else:
                    self.assign(target, value, lanes)
            case ast.AugAssign(target, op, source):
                old = self.evaluate(target)
                if isinstance(old, Variable) and self.team is not None:  # any thread may run an iteration
                    assert isinstance(op, ast.Add)
                    total = (self.evaluate(source) * Value(lanes, "int32")).data.sum()
                    old.store(old + int(total), np.arange(self.team.size) == self.team.argmax())
                else:
                    self.assign(target, self.evaluate(ast.BinOp(target, op, source)), lanes)
            case ast.Expr(call):
                self.evaluate(call)
            case ast.If(test, then, otherwise):
                taken = data_of(self.evaluate(test))
                return self.run(then, lanes & taken) | self.run(otherwise, lanes & ~taken)
            case ast.While(test, body):
                return self.loop((data_of(self.evaluate(test)) for _ in itertools.count()), body, lanes)
            case ast.For(target, source, body):
                space = self.evaluate(source)
                if not isinstance(space, _Parallel):
                    return self.loop(self.trips(target, space), body, lanes)
                points = [Value(index.ravel(), "int32") for index in np.indices(space)]
                self.bind(target, points if len(space) > 1 else points[0])
                self.team = lanes
                self.run(body, np.ones(points[0].data.size, bool))
                self.team = None
            case ast.Break() | ast.Continue():
                self.jumps[-1][type(statement)] |= lanes
                return np.zeros_like(lanes)
            case ast.Return():
                return np.zeros_like(lanes)
            case _:
                assert isinstance(statement, ast.Pass), ast.unparse(statement)
        return lanes

    def bind(self, target: ast.expr, value) -> None:
        if isinstance(target, ast.Tuple):
            for part, each in zip(target.elts, value, strict=True):
                self.bind(part, each)
        else:
            self.names[target.id] = value

    def assign(self, target: ast.expr, value, lanes: np.ndarray) -> None:
        if isinstance(target, ast.Tuple):
            for part, each in zip(target.elts, snapshot(tuple(value)), strict=True):
                self.assign(part, each, lanes)
            return
        old = self.names.get(target.id) if isinstance(target, ast.Name) else self.evaluate(target)
        if isinstance(old, Variable | Element):
            old.store(value, lanes)
        else:
            self.bind(target, snapshot(value))

    def trips(self, target: ast.expr, space):
        """Sets the loop's variable for each trip, and yields the lanes that have that trip."""
        if not isinstance(space, slice):
            for item in space:
                self.bind(target, item)
                yield _ALL
            return
        start, step = 0 if space.start is None else space.start, space.step or 1
        first, stop = (data_of(bound).astype(object) for bound in (start, space.stop))  # Python's own integers
        for trip in itertools.count():
            now = np.asarray(first + trip * step, object)
            inside = np.asarray(now < stop if step > 0 else now > stop, bool)
            self.bind(
                target, Value(np.where(inside, now, 0) if now.ndim else now * inside, common_type(start, space.stop))
            )
            yield inside

    def loop(self, trips, body: list[ast.stmt], lanes: np.ndarray) -> np.ndarray:
        done = np.zeros_like(lanes)
        for count, goes_on in enumerate(trips):
            assert count < _MOST_TRIPS, "the program does not end"
            done, lanes = done | lanes & ~goes_on, lanes & goes_on
            if not lanes.any():
                break
            self.jumps.append({ast.Break: done, ast.Continue: np.zeros_like(lanes)})
            lanes = self.run(body, lanes) | self.jumps.pop()[ast.Continue]
        return done | lanes


def interpret(source: str, arguments: dict[str, Buffer | Value]) -> None:
    """Runs a function of one `T.Kernel`, which changes the buffers. Two names may stand for one buffer."""
    [launch] = ast.parse(source).body[0].body
    [item] = launch.items
    grid = [ast.literal_eval(extent) for extent in item.context_expr.args]
    threads = ast.literal_eval(item.context_expr.keywords[0].value)
    with np.errstate(over="ignore"):
        for position in np.ndindex(*grid):
            block = _Block(arguments, threads)
            block.bind(item.optional_vars, [Value(index, "int32") for index in position])
            block.run(launch.body, np.ones(threads, bool))
