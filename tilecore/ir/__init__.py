"""The intermediate representation. What this module exports is part of the plugin API."""

from .arith import Facts, evaluate, is_index_arithmetic
from .buffers import Buffer, HiddenParameter, IndexMap, Mode, Ref, Region, ThreadMap, row_major_strides
from .dtypes import FLOAT_TYPES, INTEGER_TYPES, DType, dtype
from .effects import Access, accesses, buffers_in, own_accesses, roots_read, roots_written
from .expr import (
    Expr,
    Var,
    all_of,
    as_expr,
    buffer_of,
    call,
    cast,
    const,
    dtype_of,
    free_vars,
    function_of,
    is_expr,
    key_of,
    load,
    loads_in,
    make,
    map_loads,
    name_of,
    op_of,
    operands,
    same,
    subexpressions,
    substitute,
    value_of,
    var,
    with_operands,
)
from .intrinsics import FUNCTIONS, INSTRUCTIONS
from .printer import format_expr, format_program
from .stmt import (
    Argument,
    Assume,
    Atomic,
    Barrier,
    Block,
    Body,
    Call,
    Copy,
    Declare,
    For,
    Gemm,
    If,
    Jump,
    Kernel,
    Let,
    Move,
    Parallel,
    Program,
    Reduce,
    ReduceOp,
    Role,
    Stmt,
    Store,
    Token,
    Wait,
    While,
)
from .verify import verify
from .walk import (
    bodies_of,
    defined_by,
    exprs_of,
    map_bodies,
    map_exprs,
    map_operands,
    operands_of,
    rewrite,
    substitute_in,
    vars_used,
    walk,
)

__all__ = [
    "FLOAT_TYPES", "FUNCTIONS", "INSTRUCTIONS", "INTEGER_TYPES",
    "Access", "Argument", "Assume", "Atomic", "Barrier", "Block", "Body", "Buffer", "Call", "Copy", "DType", "Declare",
    "Expr", "Facts", "For", "Gemm", "HiddenParameter", "If", "IndexMap", "Jump", "Kernel", "Let", "Mode", "Move",
    "Parallel", "Program", "Reduce", "ReduceOp", "Ref", "Region", "Role", "Stmt", "Store", "ThreadMap", "Token", "Var",
    "Wait", "While",
    "accesses", "all_of", "as_expr", "bodies_of", "buffer_of", "buffers_in", "call", "cast", "const", "defined_by",
    "dtype", "dtype_of", "evaluate", "exprs_of", "free_vars", "function_of", "is_expr", "is_index_arithmetic", "key_of",
    "load", "loads_in", "make", "map_bodies", "map_exprs", "map_loads", "map_operands", "name_of", "op_of", "operands",
    "operands_of", "own_accesses", "rewrite", "roots_read", "roots_written", "row_major_strides", "same",
    "subexpressions", "substitute", "substitute_in", "value_of", "var", "vars_used", "walk", "with_operands",
    "format_expr", "format_program", "verify",
]  # fmt: skip
