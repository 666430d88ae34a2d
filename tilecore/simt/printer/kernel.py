"""Prints one kernel: its statements first, and then the signature and the declarations that they turned out to need."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ... import ir
from ...ir.effects import is_signalled_from_outside
from ...ir.expr import widened
from ..helpers import memory
from ..helpers.atomics import add_vector, atomic
from ..helpers.casts import cast
from ..helpers.instructions import SYNC_THREADS, instruction
from ..helpers.library import SUM, Library, Unavailable, bound, infix
from ..helpers.moves import Side, move
from ..helpers.types import element_type, value_type
from .calls import print_call
from .expressions import Expressions, constant
from .names import Names, comment
from .source import Line, PrintedKernel

_WARP = "warp index"  # the key of the warp index variable in `Names`
_PRAGMAS = {"unroll": "#pragma unroll", "vectorized": "#pragma unroll", "rolled": "#pragma unroll 1"}


def _load_or_zeros(branch: ir.If) -> ir.Move | None:
    """Matches `if c: load narrow elements into a local array; else: zero them`, and returns the load's Move.

    Printed as a branch, each element would be unpacked to merge it with its zero. One guarded move merges whole words.
    """
    match branch.then, branch.otherwise:
        case (ir.Move() as load,), (ir.For(body=(ir.Store() as zero,)) as loop,):
            dtype, (start,) = load.src.buffer.dtype, load.dst.indices or (None,)
        case _:
            return None
    is_narrow_load = zero.buffer is load.dst.buffer and zero.buffer.scope == "local" and dtype.bits < 32
    if not is_narrow_load or ir.value_of(loop.extent) != load.count or load.count == 1 or dtype.convert(0) != 0:
        return None
    is_zero = str(constant(zero.value)) in ("0", "0.0")  # and not -0.0
    is_same_run = ir.Facts().proves(ir.make("eq", zero.indices[0], start + loop.var))
    return load if is_zero and is_same_run and ir.is_index_arithmetic(load.src.indices[0]) else None


class KernelPrinter(Expressions):
    def __init__(self, library: Library, names: Names, kernel: ir.Kernel, has_user_code: bool) -> None:
        super().__init__(library, names, has_user_code)
        self._kernel, self._warp = kernel, library.target.warp_size
        self._lines: list[Line | ir.Role] = []  # a Role marks where that role's locals are to be declared
        self._depth = 1
        self._role_depths: dict[ir.Role, int] = {}
        self._threads = range(kernel.threads)  # the threads that can reach the statement being printed
        self._in_loop = False
        self._communicates = False  # threads may see each other's writes to global memory
        self._has_other_writers = library.dialect.starts_early(kernel) or is_signalled_from_outside(kernel.body)
        self._local_bytes = 0
        self._declared: set[ir.Buffer] = set()

    def run(self, name: str) -> tuple[list[Line], PrintedKernel]:
        kernel = self._kernel
        for parameter in kernel.parameters:
            self.names.define(parameter, ir.name_of(parameter) if ir.is_expr(parameter) else parameter.name)
        for variable in (kernel.thread_var, *kernel.block_vars):
            self.names.define(variable, ir.name_of(variable))
        self.location = kernel.location
        self._statements(kernel.body)
        for buffer in self._declared.intersection(self.undeclared):
            raise self.mistake(f"{buffer.name} is used outside the body that declares it")

        types = tuple(map(self._parameter_type, kernel.parameters))
        lines = [Line(text, kernel.location) for text in (*self._head(name, types), *self._indices())]
        lines += self._declarations(None, 1)
        for line in self._lines:
            lines += [line] if isinstance(line, Line) else self._declarations(line, self._role_depths[line])
        lines += [Line("}"), Line("")]
        return lines, PrintedKernel(name, types, frozenset(self.written), self._local_bytes + 64 * len(lines))

    # What comes before the statements

    def _parameter_type(self, parameter: ir.Buffer | ir.Var | ir.HiddenParameter) -> str:
        if isinstance(parameter, ir.HiddenParameter):
            if (hidden := self.library.dialect.parameter_type(parameter, self.library.use)) is None:
                raise self.mistake(f"the back end has no parameter of the kind {type(parameter).__name__}")
            return hidden
        if not isinstance(parameter, ir.Buffer):
            return value_type(self.library, ir.dtype_of(parameter))
        kind = element_type(self.library, parameter.dtype)
        if self._has_other_writers:
            return f"Pointer<{'const ' * (parameter not in self.written)}{kind}>"
        if parameter not in self.written:
            return f"Pointer<const {kind}> __restrict__"
        # The compiler may move `__restrict__` accesses across barriers, so omit it if threads communicate.
        return f"Pointer<{kind}>" + " __restrict__" * (not self._communicates)

    def _head(self, name: str, types: Sequence[str]) -> Iterator[str]:
        kernel = self._kernel
        marks = self.library.dialect.kernel_marks(kernel)
        yield f'extern "C" __global__ void {marks} {name}(' + ") {" * (not types)
        for number, (kind, parameter) in enumerate(zip(types, kernel.parameters, strict=True), 1):
            yield f"    {kind} {self.names.get(parameter)}{',' if number < len(types) else ') {'}"

    def _indices(self) -> Iterator[str]:
        kernel = self._kernel
        sources = ("threadIdx.x", "blockIdx.x", "blockIdx.y", "blockIdx.z")
        for variable, source in zip((kernel.thread_var, *kernel.block_vars), sources, strict=True):
            if variable in self.used:
                kind = value_type(self.library, ir.dtype_of(variable))
                yield f"  const {kind} {self.names.get(variable)} = {source};"
        if warp := self.names.get(_WARP):
            yield f"  const int {warp} = {self.library.call(instruction(self.library, 'warp_index', self._warp))};"
        for state, name in self.generators.items():
            yield f"  {self.library.use(state)} {name} = {{}};"

    def _declarations(self, role: ir.Role | None, depth: int) -> Iterator[Line]:
        for buffer, home in sorted(self.undeclared.items(), key=lambda item: item[0].scope != "shared"):
            if (home if buffer.scope == "local" else None) is role:
                text = self._declaration(buffer, str(self.names.get(buffer)))
                yield Line("  " * depth + text, buffer.location, buffer.name)

    def _declaration(self, buffer: ir.Buffer, name: str) -> str:
        kind, root = element_type(self.library, buffer.dtype), buffer.root
        if buffer.scope == "local":
            self._local_bytes += buffer.size * (buffer.dtype.bytes + 4) + 128
            start = " = {}" * (self.library.dialect.zeroes_locals and not self.library.is_emulated)
            # Aligned because, if the array ends up in memory, the user's own code may access it through vector types.
            return f"{'alignas(16) ' * (buffer.size > 1)}Local<{kind}, {max(buffer.size, 1)}> {name}{start};"
        if root not in self._kernel.offsets:
            raise self.mistake(f"{root.name} has no place in shared memory")
        count = -(-self._kernel.stored_bits(root) // (8 * buffer.dtype.bytes))
        place = f"{self.library.use(memory.SHARED_ARRAY)}<{kind}>({self._kernel.offsets[root]}, {count})"
        return f"const Pointer<{kind}> {name} = {place};"

    # Statements

    def _emit(self, text: str, subject: str = "") -> None:
        self._lines.append(Line("  " * self._depth + text, self.location, subject))

    def _statements(self, body: ir.Body) -> None:
        outer = self.location
        for are_roles, run in itertools.groupby(body, key=lambda stmt: isinstance(stmt, ir.Role)):
            if are_roles:
                self._roles([stmt for stmt in run if isinstance(stmt, ir.Role)])
                continue
            for stmt in run:
                self.location = stmt.location or outer
                method = getattr(self, f"_print_{type(stmt).__name__.lower()}", None)
                if method is None:
                    raise self.mistake(f"thread IR holds a {type(stmt).__name__}")
                try:
                    method(stmt)
                except Unavailable as lacking:
                    raise self.unknown(str(lacking)) from None
            self.location = outer

    def _nested(self, body: ir.Body, *, is_loop: bool = False) -> None:
        outer = self._in_loop
        self._depth, self._in_loop = self._depth + 1, outer or is_loop
        with self.names.scope():
            self._statements(body)
        self._depth, self._in_loop = self._depth - 1, outer

    def _define(self, variable: ir.Var | None, code: str, subject: str = "") -> None:
        if variable is not None:
            kind = value_type(self.library, ir.dtype_of(variable))
            code = f"const {kind} {self.names.define(variable, ir.name_of(variable))} = {code}"
        self._emit(f"{code};", subject)

    def _print_let(self, let: ir.Let) -> None:
        self._define(let.var, self._converted(let.value, ir.dtype_of(let.var)))

    def _converted(self, value: ir.Expr, dtype: ir.DType) -> str:
        return cast(self.library, self.value(value), ir.dtype_of(ir.as_expr(value)), dtype)

    def _print_declare(self, declare: ir.Declare) -> None:
        buffer = declare.buffer
        if buffer.scope == "local" and buffer.base is None:
            self._declared.add(buffer)
            self._emit(self._declaration(buffer, self.names.define(buffer, buffer.name)), buffer.name)
        elif declare.address is not None:
            count = ir.const(1, "int64")
            for extent, stride in zip(buffer.shape, buffer.element_strides, strict=True):
                count = count + (widened(extent) - 1) * widened(stride)
            count = (count + 1) // 2 if buffer.dtype.bits == 4 else count
            kind, arguments = element_type(self.library, buffer.dtype), (self.print(declare.address), self.print(count))
            place = f"{self.library.use(memory.global_array(self.library))}<{kind}>({', '.join(arguments)})"
            self._emit(f"const Pointer<{kind}> {self.names.define(buffer, buffer.name)} = {place};", buffer.name)

    def _print_store(self, store: ir.Store) -> None:
        self._emit(f"{self.store(store.buffer, store.indices, self._converted(store.value, store.buffer.dtype))};")

    def _print_move(self, stmt: ir.Move, guard: ir.Expr | None = None) -> None:
        dst, src = (
            Side(buffer.dtype, buffer.scope == "local", buffer.root in self._kernel.evicted_first)
            for buffer in (stmt.dst.buffer, stmt.src.buffer)
        )
        if stmt.count == 1:
            self._print_store(ir.Store(stmt.dst.buffer, stmt.dst.indices, ir.load(stmt.src.buffer, stmt.src.indices)))
        elif stmt.count < 1 or stmt.count & stmt.count - 1:
            raise self.mistake(f"a Move of {stmt.count} elements, which is no power of two")
        else:
            self.written.add(stmt.dst.buffer.root)
            self._communicates |= stmt.adds
            function = (
                add_vector(self.library, dst.dtype, stmt.count)
                if stmt.adds
                else move(self.library, dst, src, stmt.count, guard is not None)
            )
            conditions = [] if guard is None else [self.print(guard)]
            self._emit(f"{self.effect(function, self.address(stmt.dst), self.address(stmt.src), *conditions)};")

    def _print_atomic(self, stmt: ir.Atomic) -> None:
        self._communicates = True
        self.written.add(stmt.buffer.root)
        arguments = [f"{self.array(stmt.buffer)} + 0", self.index(stmt.buffer, stmt.indices)]
        if stmt.value is not None:
            arguments.append(self._converted(stmt.value, stmt.buffer.dtype))
        self._define(stmt.result, self.effect(atomic(self.library, stmt), *arguments))

    def _print_call(self, call: ir.Call) -> None:
        self._communicates |= not call.name.startswith(("shuffle", "ballot", "match_any", "rng_", "warp_index"))
        self._define(call.result, print_call(self, call), call.constants[0] if call.name == "assert" else "")

    def _print_barrier(self, barrier: ir.Barrier) -> None:
        self._communicates = True
        if ir.value_of(barrier.number) == 0 and barrier.threads in (None, self._kernel.threads) and barrier.waits:
            self._emit(f"{self.library.call(SYNC_THREADS)};")
        else:  # the hardware counts a partial warp as a whole one
            threads = -(-(barrier.threads or self._kernel.threads) // self._warp) * self._warp
            function = instruction(self.library, "barrier_sync" if barrier.waits else "barrier_pass", self._warp)
            self._emit(f"{self.effect(function, self.value(barrier.number), str(threads))};")

    def _print_if(self, branch: ir.If, opening: str = "") -> None:
        if not opening and (load := _load_or_zeros(branch)):
            return self._print_move(load, branch.condition)
        self._emit(f"{opening}if ({self.print(branch.condition)}) {{")
        self._nested(branch.then)
        if len(branch.otherwise) == 1 and isinstance(further := branch.otherwise[0], ir.If):
            self.location = further.location or self.location
            return self._print_if(further, "} else ")
        if branch.otherwise:
            self._emit("} else {")
            self._nested(branch.otherwise)
        self._emit("}")

    def _print_for(self, loop: ir.For) -> None:
        extent, kind = ir.as_expr(loop.extent), value_type(self.library, ir.dtype_of(loop.var))
        # Print `i < max(n, 1)` as `i == 0 || i < n`, so the compiler sees that the loop is entered and keeps no bypass.
        is_entered = ir.op_of(extent) == "max" and ir.value_of(ir.operands(extent)[1]) == 1
        limit = bound(self.print(ir.operands(extent)[0] if is_entered else extent), SUM)
        if ir.value_of(extent) is not None and loop.kind != "rolled":
            self.counters.add(loop.var)
        if loop.kind in _PRAGMAS:
            self._emit(_PRAGMAS[loop.kind])
        with self.names.scope():
            name = self.names.define(loop.var, ir.name_of(loop.var))
            self._emit(f"for ({kind} {name} = 0; {f'{name} == 0 || ' * is_entered}{name} < {limit}; ++{name}) {{")
            self._nested(loop.body, is_loop=True)
        self._emit("}")

    def _print_while(self, loop: ir.While) -> None:
        self._emit(f"while ({self.print(loop.condition)}) {{")
        self._nested(loop.body, is_loop=True)
        self._emit("}")

    def _print_jump(self, jump: ir.Jump) -> None:
        self._emit(f"{jump.kind};")

    def _print_block(self, block: ir.Block) -> None:
        if any(isinstance(s, ir.Declare) or (ir.defined_by(s) and not isinstance(s, ir.For)) for s in block.body):
            self._emit(f"{{  {comment(block.label)}" if block.label else "{")
            self._nested(block.body)
            self._emit("}")
        else:
            if block.label:
                self._emit(comment(block.label))
            self._statements(block.body)

    def _roles(self, roles: Sequence[ir.Role]) -> None:
        """Prints roles as one if-else chain, so that the assembler can give each role its own register count."""
        outer, outer_role, outer_location = self._threads, self.role, self.location
        edges = {edge for role in roles for edge in (role.first, role.first + role.count)}
        by_warp = all(edge % self._warp == 0 for edge in (*edges, self._kernel.threads))
        left = set(outer)
        for number, role in enumerate(roles):
            self._threads = range(role.first, role.first + role.count)
            if not left.issuperset(self._threads):
                raise self.mistake(f"the role {role.name} has threads that another has, or that are not there")
            self.location = role.location or outer_location
            test = self._role_test(role, left, by_warp)
            self._emit(f"{'} else ' * bool(number)}{f'if ({test}) ' * bool(test)}{{  {comment(role.name)}")
            left.difference_update(self._threads)
            # Declare locals inside the role only outside loops: in a loop, their values must survive across iterations.
            if outer_role is None and not self._in_loop and role not in self._role_depths:
                self.role, self._role_depths[role] = role, self._depth + 1
                self._lines.append(role)
            self._nested(role.body)
            self.role = outer_role
        self._emit("}")
        self._threads, self.location = outer, outer_location

    def _role_test(self, role: ir.Role, left: set[int], by_warp: bool) -> str:
        end = role.first + role.count
        limits = [(">=", role.first)] * (min(left) < role.first) + [("<", end)] * (max(left) >= end)
        if not limits:
            return ""
        if by_warp:
            index, unit = self.names.get(_WARP) or self.names.define(_WARP, "warp", outermost=True), self._warp
        else:
            index, unit = self.print(self._kernel.thread_var), 1
        return " && ".join(infix(index, symbol, str(limit // unit)) for symbol, limit in limits)
