"""Checks that a program is well formed, in tile IR or in thread IR. A failure is a bug in whatever made it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..errors import InternalError, Location, located
from .buffers import Buffer, Ref, Region
from .expr import Expr, Var, buffer_of, dtype_of, is_expr, loads_in, op_of, operands
from .printer import format_expr
from .stmt import (
    PENDING,
    Arrive,
    Assume,
    Atomic,
    Await,
    Barrier,
    Block,
    Body,
    Copy,
    Declare,
    For,
    Fork,
    Gemm,
    If,
    Jump,
    Kernel,
    Let,
    Parallel,
    Program,
    Reduce,
    Role,
    Stmt,
    Store,
    TileLoop,
    Token,
    Wait,
    WaitCode,
    While,
)  # fmt: skip
from .teams import Team
from .walk import bodies_of, defined_by, operands_of, walk

_INDEX_TYPES = ("int32", "int64")


def verify(program: Program, *, flat: bool | None = None) -> None:
    """Raise InternalError unless every variable is in scope, dtypes and ranks agree, and the schedule is sound.

    An access has one index for each dimension, or with `flat`, as in thread IR, a single offset. None allows both.
    """
    buffers = [item for item in (*program.parameters, *program.workspaces) if isinstance(item, Buffer)]
    scalars = [item for item in program.parameters if not isinstance(item, Buffer)]
    known = {*scalars, *(size for buffer in buffers for size in buffer.dynamic_sizes)}
    for kernel in program.kernels:
        _Verifier(set(known), set(buffers), flat).kernel(kernel)


class _Verifier:
    def __init__(self, variables: set[Var], tensors: set[Buffer], flat: bool | None) -> None:
        self.variables, self.tensors, self.flat = variables, tensors, flat
        self.location: Location | None = None

    def require(self, holds: object, message: str, *shown: Any) -> None:
        if not holds:
            text = message.format(*(format_expr(item) if is_expr(item) else item for item in shown))
            raise InternalError(located(f"malformed IR: {text}", self.location))

    def kernel(self, kernel: Kernel) -> None:
        self.location = kernel.location
        if kernel.resident_blocks is not None:
            self.variables.add(kernel.resident_blocks)
        for extent in kernel.grid:
            self.index(extent)
            self.require(not loads_in(extent), "the grid extent {} holds a load", extent)
        self.variables |= {*kernel.block_vars, kernel.thread_var}
        self.team, self.barriers = Team.span(0, kernel.threads), kernel.barriers
        self.issued = {stmt.token for stmt in walk(kernel.body) if isinstance(stmt, Block)}
        for buffer, counts in kernel.barriers.items():
            fits = (buffer.scope, buffer.dtype, buffer.shape) == ("shared", "uint64", (len(counts),))
            self.require(fits and min(counts) > 0, "{} is no array of barriers for the counts {}", buffer, counts)
        self.body(kernel.body, None)

    def expr(self, expr: Expr, wanted: str | None = None) -> str:
        """Returns its dtype."""
        self.require(is_expr(expr), "{!r} is no expression", expr)
        op, dtype = op_of(expr), dtype_of(expr)
        if wanted:
            self.require(wanted == dtype, "{} is {}, not {}", expr, dtype, wanted)
        if op == "var":
            self.require(expr in self.variables, "the variable {} is not in scope", expr)
        elif op == "load":
            self.access(buffer_of(expr), operands(expr))
        elif op != "const":
            dtypes = [self.expr(child) for child in operands(expr)]
            if op != "call" and len(dtypes) > 1:
                self.require(dtypes[-1] == dtypes[-2], "the operands of {} differ in dtype", expr)
        return dtype

    def index(self, expr: Expr) -> None:
        dtype = self.expr(expr)
        self.require(dtype in _INDEX_TYPES, "the index {} is {}", expr, dtype)

    def access(self, buffer: Buffer, indices: Sequence[Expr]) -> None:
        is_logical, is_flat = len(indices) == len(buffer.shape), len(indices) in (min(len(buffer.shape), 1), 1)
        fits = is_logical or is_flat if self.flat is None else is_flat if self.flat else is_logical
        self.require(fits, "{} is given {} indices", buffer, len(indices))
        self.require(buffer.scope != "global" or buffer.root in self.tensors, "the tensor {} is not in scope", buffer)
        for index in indices:
            self.index(index)

    def region(self, region: Region) -> None:
        buffer, axes = region.buffer, list(region.axes)
        self.require(len(region.origin) == len(buffer.shape), "a region of {} has the wrong rank", buffer)
        self.require(
            axes == sorted(set(axes) & set(range(len(buffer.shape)))), "a region of {} has axes {}", buffer, axes
        )
        self.require(len(region.shape) == len(axes), "a region of {} has shape {}", buffer, region.shape)
        self.require(all(type(size) is int for size in region.shape), "a region of {} has no static shape", buffer)
        self.access(buffer, region.origin)

    def body(self, body: Body, within: Stmt | None, in_parallel: bool = False) -> None:
        """`within` is the innermost loop."""
        outer_variables, outer_tensors = set(self.variables), set(self.tensors)
        for stmt in body:
            self.location = stmt.location or self.location
            self.require(
                not (in_parallel and isinstance(stmt, Parallel | Copy | Gemm | Reduce | Barrier | Role)),
                "a {} is inside a Parallel",
                type(stmt).__name__,
            )
            if isinstance(stmt, Jump):
                may_jump = not in_parallel if stmt.kind == "return" else isinstance(within, For | While)
                self.require(may_jump, "a {} has nowhere to go", stmt.kind)
            row = {stmt.var} if isinstance(stmt, Copy) and stmt.var is not None else set()
            self.variables |= row
            self.statement(stmt)
            self.variables -= row
            self.schedule(stmt)
            defined = set(defined_by(stmt))
            self.require(not defined & self.variables, "a {} redefines a variable", type(stmt).__name__)
            self.variables |= defined
            outer_team, self.team = self.team, stmt.team if isinstance(stmt, Role) else self.team
            for inner in bodies_of(stmt):
                loop = stmt if isinstance(stmt, For | While | Parallel) else within
                self.body(inner, loop, in_parallel or isinstance(stmt, Parallel))
            self.team = outer_team
            if isinstance(stmt, For | Parallel | TileLoop):
                self.variables -= defined
            elif isinstance(stmt, Declare):
                self.tensors.add(stmt.buffer)
        self.variables, self.tensors = outer_variables, outer_tensors

    def schedule(self, stmt: Stmt) -> None:
        if isinstance(stmt, Role):
            self.require(
                stmt.count > 0 and stmt.team <= self.team, "the role {} is not within {}", stmt.name, self.team
            )
        elif isinstance(stmt, Fork):
            teams = [role.team for role in stmt.body if isinstance(role, Role)]
            members = [thread for team in teams for thread in team.members]
            self.require(len(teams) == len(stmt.body), "a Fork holds something other than roles")
            self.require(len(set(members)) == len(members), "the roles of a Fork share a thread")
        elif isinstance(stmt, Arrive | Await | Copy) and stmt.barrier:
            self.require(stmt.barrier.buffer in self.barriers, "{} is no barrier of the kernel", stmt.barrier.buffer)
            if isinstance(stmt, Arrive) and not stmt.instruction:
                self.require(stmt.block is None or stmt.bytes is None, "an arrival at another block expects bytes")
        elif isinstance(stmt, Barrier):
            self.require(stmt.threads or (stmt.waits and not stmt.ids), "a named barrier has no count of threads")
            if stmt.ids and isinstance(stmt.number, int):
                self.require(0 <= stmt.number < stmt.ids.count, "{} has no barrier {}", stmt.ids.name, stmt.number)
        elif isinstance(stmt, Wait):
            is_known = stmt.token.by_hand or stmt.token in self.issued
            self.require(is_known and stmt.pending >= 0, "a Wait is for {}, which nothing issues", stmt.token.name)
        if isinstance(stmt, Copy | Gemm):
            completes = stmt.token is not None or (isinstance(stmt, Copy) and stmt.barrier is not None)
            self.require(completes == bool(stmt.strategy), "{} needs both a strategy and a way to complete", stmt.label)
        for token in (operand for operand in operands_of(stmt) if isinstance(operand, Token)):
            if isinstance(token.wait, WaitCode) and not self.flat:
                self.variables.add(PENDING)
                self.body((*token.wait.body, *token.settle, *token.lands), None)
                self.variables.remove(PENDING)

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Let):
            self.expr(stmt.value, dtype_of(stmt.var))
        elif isinstance(stmt, Store | Atomic):
            self.access(stmt.buffer, stmt.indices)
            if stmt.value is not None:
                self.expr(stmt.value, stmt.buffer.dtype)
        elif isinstance(stmt, If | While | Assume):
            self.expr(stmt.condition, "bool")
        elif isinstance(stmt, For):
            self.index(stmt.extent)
            self.require(not loads_in(stmt.extent), "the extent {} holds a load", stmt.extent)
        elif isinstance(stmt, Declare) and stmt.address is not None:
            self.expr(stmt.address, "int64")
        else:
            for operand in operands_of(stmt):
                if isinstance(operand, Region):
                    self.region(operand)
                elif isinstance(operand, Ref):
                    self.access(operand.buffer, operand.indices)
                elif is_expr(operand):
                    self.expr(operand)
            self.shapes(stmt)

    def shapes(self, stmt: Stmt) -> None:
        if isinstance(stmt, Parallel):
            self.require(len(stmt.vars) == len(stmt.extents), "a Parallel needs one variable for each extent")
        elif isinstance(stmt, TileLoop):
            scheduler, axes = stmt.scheduler, range(len(stmt.grid))
            halved = [axis for axis in (scheduler.paired_axis, scheduler.uneven_axis) if axis is not None]
            self.require(len(stmt.vars) == len(axes), "a TileLoop needs one variable for each axis")
            self.require(len(set(halved) & set(axes)) == len(halved), "{} cannot halve those axes", scheduler)
            self.require(scheduler.policy != "grid" or not halved, "{} gives a CTA more than one tile", scheduler)
            can_split = stmt.part and scheduler.uneven_axis is None and scheduler.iterations > 0
            self.require(scheduler.policy != "stream_k" or can_split, "{} cannot split these tiles", scheduler)
        elif isinstance(stmt, Copy):
            self.require(stmt.src.shape == stmt.dst.shape, "a copy of {} to {}", stmt.src.shape, stmt.dst.shape)
        elif isinstance(stmt, Reduce):
            shape, axis = stmt.src.shape, stmt.axis
            fits = 0 <= axis < len(shape) and stmt.dst.shape == (*shape[:axis], *shape[axis + 1 :])
            self.require(fits, "a reduction of {} along {} to {}", shape, axis, stmt.dst.shape)
        elif isinstance(stmt, Gemm):
            a, b = stmt.a.shape[:: -1 if stmt.transpose_a else 1], stmt.b.shape[:: -1 if stmt.transpose_b else 1]
            fits = (
                len(a) == len(b) == 2
                and a[1] * (2 if stmt.metadata else 1) == b[0]
                and stmt.c.shape == (a[0], b[1] * stmt.b_parts)
            )
            self.require(fits, "a product of {} and {} into {}", a, b, stmt.c.shape)
            self.expr(stmt.clear, "bool")
