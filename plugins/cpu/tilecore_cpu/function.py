"""A kernel in thread IR, as a TVM function of (arguments, scratch, first block, last block), compiled by LLVM.

The arguments are 64-bit words: the grid's x and y, and then each parameter's address or bits.
"""

from __future__ import annotations

import math
import platform
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import tirx

from tilecore import ir
from tilecore.errors import Location, ProgramError

from . import numbers
from .numbers import Value, held_as, preceding
from .serialize import serialized

_MOST_STACK_BYTES = 2048  # per array; a larger one goes in scratch memory
_LINE = 64
_MOST_UNROLLED_TRIPS = 64
_INT32 = ir.dtype("int32")


def _stored_as(dtype: ir.DType) -> str:
    return str(dtype) if dtype.bits >= 32 else f"uint{max(dtype.bits, 8)}"


def _sequence(stmts: Sequence[Any]) -> Any:
    return tirx.SeqStmt(list(stmts)) if len(stmts) > 1 else stmts[0] if stmts else tirx.Evaluate(ir.const(0))


def _loop(counter: ir.Var, extent: Value, body: Sequence[Any]) -> Any:
    return tirx.For(counter, ir.const(0, ir.dtype_of(counter)), extent, tirx.ForKind.SERIAL, _sequence(body))


def _trips(body: ir.Body) -> float:
    """How many innermost iterations the body's loops run."""
    total = 0.0
    for stmt in body:
        inner = sum(map(_trips, ir.bodies_of(stmt)))
        total += (ir.value_of(stmt.extent) or math.inf) * max(inner, 1) if isinstance(stmt, ir.For) else inner
    return total


def _has_wrapping_index(body: ir.Body) -> bool:
    """Whether a loop over `j` that is innermost, once LLVM has unrolled short ones, has an index that wraps.

    One is `(j + 3) % 32`. LLVM's loop vectoriser treats such elements as consecutive, behind a run-time wrap
    check that it can get wrong.
    """

    def wraps(expr: ir.Expr, counter: ir.Var) -> bool:
        if counter not in ir.free_vars(expr) or ir.same(expr, counter):
            return False
        return ir.op_of(expr) in ("mod", "floormod", "bitand") or any(wraps(x, counter) for x in ir.operands(expr))

    def in_an_index(expr: ir.Expr, counter: ir.Var) -> bool:
        look = wraps if ir.op_of(expr) == "load" else in_an_index
        return counter in ir.free_vars(expr) and any(look(operand, counter) for operand in ir.operands(expr))

    for loop in ir.walk(body):
        if isinstance(loop, ir.For) and _trips(loop.body) <= _MOST_UNROLLED_TRIPS:
            for stmt in ir.walk(loop.body):
                places = (
                    stmt.indices if isinstance(stmt, ir.Store) else [stmt.value] if isinstance(stmt, ir.Let) else []
                )
                if any(wraps(x, loop.var) for x in places) or any(in_an_index(x, loop.var) for x in ir.exprs_of(stmt)):
                    return True
    return False


_printed = threading.local()


@tvm.register_global_func("tilecore.cpu.print", override=True)  # type: ignore[untyped-decorator]
def _print(kind: str, value: Any) -> None:
    values = vars(_printed).setdefault("values", [])
    if kind == "texts":
        print("".join(map(str.__add__, bytes.fromhex(value).decode().split("\0"), [*values, "\n"])), end="")
        values.clear()
    elif (dtype := ir.dtype(kind)).is_float:
        values.append(format(value, {64: ".15g", 32: ".7g"}.get(dtype.bits, ".4g")))
    else:
        values.append(str(bool(value) if dtype == "bool" else dtype.convert(value)))


class Function:
    def __init__(self, kernel: ir.Kernel, symbol: str = "main", processor: str | None = None) -> None:
        """`processor` is LLVM's name for the one to compile for, by default this machine's."""
        self.kernel = kernel
        self.assertions: list[ir.Call] = []
        self.scratch_bytes = -(-kernel.shared_bytes // _LINE) * _LINE
        # Atomics and 4-bit stores are plain loads and stores here, so with either, one host thread runs all blocks.
        accesses = [access for access in ir.accesses(kernel.body) if access.buffer.scope == "global"]
        self.blocks_are_independent = not any(a.atomic or (a.writes and a.buffer.dtype.bits < 8) for a in accesses)
        self._location: Location | None = kernel.location
        self._head: list[Any] = []
        self._arrays: dict[ir.Buffer, Any] = {}
        self._addresses: dict[ir.Buffer, ir.Expr] = {}  # of the buffers that the program declares
        self._values: dict[ir.Var, Value] = {}
        self._scratch = ir.var("scratch", "int64")
        self._module = self._compile(symbol, processor or tvm.target.codegen.llvm_get_system_cpu())
        self._entry = self._module[symbol]

    def __call__(self, arguments: int, scratch: int, first: int, last: int) -> int:
        """Runs the blocks from `first` up to `last`. Returns the 1-based number of a failed assertion, or else 0."""
        return int(self._entry(arguments, scratch, first, last))

    def listing(self, kind: str) -> str:
        return str(self._module.inspect_source(kind))

    def object_file(self) -> bytes:
        with tempfile.NamedTemporaryFile(suffix=".o") as file:
            self._module.write_to_file(file.name, "o")
            return file.read()

    def _compile(self, symbol: str, processor: str) -> Any:
        kernel = self.kernel
        arguments, first, last, block = (ir.var(name, "int64") for name in ("arguments", "first", "last", "block"))
        words = self._view("words", "int64", arguments, self._head)
        x, y, *given = (tirx.BufferLoad(words, [n]) for n in range(2 + len(kernel.parameters)))
        for parameter, word in zip(kernel.parameters, given, strict=True):
            if isinstance(parameter, ir.Buffer):
                self._head.append(tirx.Bind(address := ir.var("address", "int64"), word))
                self._addresses[parameter], self._values[address] = address, address
            else:
                dtype = ir.dtype_of(parameter)
                bits = ir.dtype(f"int{dtype.bits}")
                value = numbers.reinterpreted(ir.cast(word, held_as(bits)), bits, dtype)
                self._head.append(self._bind(parameter, value))
        row = ir.make("div", first + block, x)
        place = ir.make("mod", first + block, x), ir.make("mod", row, y), ir.make("div", row, y)
        body = [self._bind(v, ir.cast(at, ir.dtype_of(v))) for v, at in zip(kernel.block_vars, place, strict=True)]
        body += self._statements(serial := serialized(kernel))
        whole = _sequence([*self._head, _loop(block, last - first, body), tirx.Return(ir.const(0))])
        function = tirx.PrimFunc([arguments, self._scratch, first, last], whole).with_attr("global_symbol", symbol)

        # None of TVM's simplifying passes runs: their rules change floating-point results.
        options = {"cl-opt": ["-vectorize-loops:bool=false"]} if _has_wrapping_index(serial) else {}
        if platform.machine() == "x86_64":  # LLVM can give vmovmskps one of registers 16 to 31, which it cannot encode
            options["mattr"] = ["-avx512vl"]
        target = tvm.target.Target({"kind": "llvm", "mcpu": processor, **options})
        target, passes, module = target.with_host(target), tirx.transform, tvm.IRModule({symbol: function})
        for step in passes.ConvertSSA(), passes.BindTarget(target), passes.MakePackedAPI(), passes.LowerTVMBuiltin():
            module = step(module)
        return tvm.get_global_func("target.build.llvm")(module, target)

    def _bind(self, variable: ir.Var, value: Value) -> Any:
        self._values[variable] = ir.var(ir.name_of(variable), ir.dtype_of(value))
        return tirx.Bind(self._values[variable], value)

    # Memory

    @staticmethod
    def _view(name: str, dtype: str, address: Value, into: list[Any], may_alias: bool = False) -> Any:
        """An array at `address`. LLVM assumes no aliasing, unless `may_alias` declares it over another's data."""
        array = tirx.decl_buffer((1 << 30,), dtype, name, data_alignment=1)
        data = Function._view(name, dtype, address, into).data if may_alias else tirx.reinterpret("handle", address)
        into.append(tirx.DeclBuffer(array, data=data))
        return array

    def _array(self, buffer: ir.Buffer) -> Any:
        root, dtype = buffer.root, _stored_as(buffer.dtype)
        if root.scope == "global" and root not in self.kernel.parameters:
            return self._view(buffer.name, dtype, self._value(self._addresses[root]), preceding.get(), True)
        if buffer not in self._arrays:
            count = max(buffer.size, 1) * self.kernel.threads if buffer.scope == "local" else 1
            if root.scope in ("global", "shared"):
                address = self._addresses[root] if root.scope == "global" else self._scratch + self.kernel.offsets[root]
                self._arrays[buffer] = self._view(buffer.name, dtype, address, self._head, True)
            elif count * buffer.dtype.bytes <= _MOST_STACK_BYTES:
                self._arrays[buffer] = numbers.on_the_stack(buffer.name, dtype, count, self._head)
            else:
                self._arrays[buffer] = self._view(buffer.name, dtype, self._scratch + self.scratch_bytes, self._head)
                self.scratch_bytes += -(-count * buffer.dtype.bytes // _LINE) * _LINE
        return self._arrays[buffer]

    def _place(self, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> tuple[ir.Buffer, Value]:
        index = self._value(indices[-1]) if indices else ir.const(0)
        if buffer.scope != "local":
            return buffer, index
        thread = self._value(indices[0] if len(indices) > 1 else self.kernel.thread_var)
        return buffer.root, thread * buffer.root.size + index

    def _load(self, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> Value:
        home, index = self._place(buffer, indices)
        array = self._array(home)
        if home.dtype.bits == 4 and home.scope != "local":
            bits = ir.cast(tirx.BufferLoad(array, [index >> 1]), "int32") >> ir.cast(index & 1, "int32") * 4
            return numbers.wrapped(bits, buffer.dtype)
        found = tirx.BufferLoad(array, [index])
        return numbers.reinterpreted(found, ir.dtype_of(found), buffer.dtype)

    def _store(self, buffer: ir.Buffer, indices: Sequence[ir.Expr], value: Value) -> Any:
        home, index = self._place(buffer, indices)
        array = self._array(home)
        if home.dtype.bits == 4 and home.scope != "local":
            shift, index = ir.cast(index & 1, "int32") * 4, index >> 1
            value = ir.cast(tirx.BufferLoad(array, [index]), "int32") & ir.const(0xF0) >> shift | (value & 15) << shift
        kind = _stored_as(home.dtype)
        return tirx.BufferStore(
            array, tirx.reinterpret(kind, value) if home.dtype.bits >= 32 else ir.cast(value, kind), [index]
        )

    # Expressions and statements

    def _value(self, expr: ir.Expr) -> Value:
        op, dtype, children = ir.op_of(expr), ir.dtype_of(expr), ir.operands(expr)
        if op == "var":
            return self._values[expr]
        if op == "const":
            return numbers.constant(ir.value_of(expr), dtype)
        if op == "load":
            return self._load(ir.buffer_of(expr), children)
        if op in ("select", "and", "or"):
            sides = {"and": [children[1], ir.as_expr(False)], "or": [ir.as_expr(True), children[1]]}
            return self._either(children[0], sides.get(op, children[1:]))
        operands = [self._value(child) for child in children]
        source, name = ir.dtype_of(children[0]), ir.function_of(expr) if op == "call" else op
        if name in ("cast", "reinterpret"):
            return (numbers.cast if name == "cast" else numbers.reinterpreted)(operands[0], source, dtype)
        if op == "call" and name not in ir.FUNCTIONS:
            raise ProgramError(f"the function {name} is not available on cpu", self._location)
        try:
            return numbers.operation(name, source, operands)
        except NotImplementedError as lack:
            raise ProgramError(f"{lack} is not available on cpu", self._location) from None

    def _either(self, condition: ir.Expr, sides: Sequence[ir.Expr]) -> Value:
        """Selects one of two values. If they load, it branches, since the side that is not chosen must not load."""
        if not any(map(ir.loads_in, sides)):
            return tirx.Select(*map(self._value, (condition, *sides)))
        dtype = ir.dtype_of(sides[0])
        chosen = ir.Buffer("chosen", (), ir.dtype(held_as(dtype)), "block")
        branch = ir.If(condition, *((ir.Store(chosen, (), side),) for side in sides))
        preceding.get().extend(self._statements((branch,)))
        return self._load(chosen, ())

    def _statements(self, body: ir.Body) -> list[Any]:
        token = preceding.set(result := [])
        try:
            for stmt in body:
                self._location = stmt.location or self._location
                for made in self._statement(stmt):
                    result.append(made)
        finally:
            preceding.reset(token)
        return result

    def _statement(self, stmt: ir.Stmt) -> Iterator[Any]:
        if isinstance(stmt, ir.Let):
            # Without `once`, a chain of names that each use the last twice takes exponential time.
            yield self._bind(stmt.var, numbers.once(numbers.wrapped(self._value(stmt.value), ir.dtype_of(stmt.var))))
        elif isinstance(stmt, ir.Store):
            yield self._store(stmt.buffer, stmt.indices, self._value(stmt.value))
        elif isinstance(stmt, ir.Declare) and stmt.address is not None:
            self._addresses[stmt.buffer] = stmt.address
        elif isinstance(stmt, ir.If):
            condition = self._value(stmt.condition)
            yield tirx.IfThenElse(condition, *(_sequence(self._statements(each)) for each in ir.bodies_of(stmt)))
        elif isinstance(stmt, ir.For):
            extent, counter = self._value(stmt.extent), ir.var(ir.name_of(stmt.var), ir.dtype_of(stmt.var))
            self._values[stmt.var] = counter
            yield _loop(counter, ir.cast(extent, ir.dtype_of(counter)), self._statements(stmt.body))
        elif isinstance(stmt, ir.While):
            goes_on = ir.Buffer("goes_on", (), ir.dtype("bool"), "block")
            test = ir.Store(goes_on, (), stmt.condition)
            yield from self._statements((test,))
            yield tirx.While(self._load(goes_on, ()), _sequence(self._statements((*stmt.body, test))))
        elif isinstance(stmt, ir.Block):
            yield from self._statements(stmt.body)
        elif isinstance(stmt, ir.Call) and stmt.name == "assert":
            self.assertions.append(stmt)
            failure = tirx.Return(ir.const(len(self.assertions)))
            yield tirx.IfThenElse(ir.make("not", self._value(stmt.args[0])), failure, None)
        elif isinstance(stmt, ir.Call) and stmt.name == "print":
            yield from self._print(stmt)
        elif isinstance(stmt, ir.Move | ir.Atomic | ir.Call):
            yield from self._statements(_expanded(stmt, self._location))

    def _print(self, call: ir.Call) -> Iterator[Any]:
        """Prints through Python, to reach `sys.stdout`. It sends each value, and then the texts around them."""
        for argument in call.args:
            dtype = ir.dtype_of(argument)
            value = numbers.wrapped(self._value(argument), dtype)
            wide = numbers.cast(value, dtype, ir.dtype("float64" if dtype.is_float else "int64"))
            yield tirx.Evaluate(tirx.call_packed("tilecore.cpu.print", tvm.ir.StringImm(str(dtype)), wide))
        text = "\0".join(each.replace("\0", " ") for each in call.constants)
        yield tirx.Evaluate(
            tirx.call_packed("tilecore.cpu.print", tvm.ir.StringImm("texts"), tvm.ir.StringImm(text.encode().hex()))
        )


def _expanded(stmt: ir.Move | ir.Atomic | ir.Call, location: Location | None) -> ir.Body:
    """Expands a move, an atomic or dp4a into plain loads and stores. Any other call is refused."""

    def at(ref: Any, offset: ir.Expr | int) -> tuple[ir.Buffer, tuple[ir.Expr, ...]]:
        return ref.buffer, (ir.as_expr(sum(ref.indices) + offset),)

    if isinstance(stmt, ir.Move):
        lane = ir.var("lane")
        value = ir.cast(ir.load(*at(stmt.src, lane)), stmt.dst.buffer.dtype)
        return (ir.For(lane, ir.const(stmt.count), (ir.Store(*at(stmt.dst, lane), value),)),)
    if isinstance(stmt, ir.Atomic):
        old = ir.var("old", stmt.buffer.dtype) if stmt.result is None else stmt.result
        new = stmt.value if stmt.op in ("load", "store") else ir.make(stmt.op, old, stmt.value)
        update = () if new is None else (ir.Store(stmt.buffer, stmt.indices, new),)
        return (ir.Let(old, ir.load(stmt.buffer, stmt.indices)), *update)
    if stmt.name == "dp4a":
        a, b, c = stmt.args
        terms = (ir.cast(ir.load(*at(a, i)), _INT32) * ir.cast(ir.load(*at(b, i)), _INT32) for i in range(4))
        return (ir.Store(*at(c, 0), sum(terms, ir.load(*at(c, 0)))),)
    names = {"extern": "T.call_extern", "sync_grid": "T.sync_grid", "rng_init": "T.rng_init", "rng_next": "T.rng_rand"}
    raise ProgramError(f"{names.get(stmt.name, stmt.name)} is not available on cpu", location)
