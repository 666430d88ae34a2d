"""Scalar expressions. They are TVM nodes, and other code handles them only through this module.

Take one apart with `op_of` and `operands`, and build one with `make`, `cast`, `load` and `call`, which never fold
constants or promote types. Python's `+ - * // %` also work, but they fold, so use them only on integer indices. Compare
expressions with `same`, never with `==` or `is`. A variable can be a key in a dict or a set.

An expression has no side effects. Anything with a side effect is a statement.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ._tvm import ir, tirx, tvm_ffi
from .dtypes import FLOAT_TYPES, INTEGER_TYPES, DType
from .dtypes import dtype as named_dtype

if TYPE_CHECKING:
    from .buffers import Buffer

Expr: TypeAlias = Any
Var: TypeAlias = Any

# Both operands have the same dtype. "div" and "mod" are C's: true division of floats, truncation of integers. "min" and
# "max" ignore a NaN operand. "and" and "or" short-circuit.
_BINARY = {
    "add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "div": tirx.Div, "mod": tirx.Mod,
    "floordiv": tirx.FloorDiv, "floormod": tirx.FloorMod, "min": tirx.Min, "max": tirx.Max,
    "lt": tirx.LT, "le": tirx.LE, "gt": tirx.GT, "ge": tirx.GE, "eq": tirx.EQ, "ne": tirx.NE,
    "and": tirx.And, "or": tirx.Or,
    "bitand": tirx.BitwiseAnd, "bitor": tirx.BitwiseOr, "bitxor": tirx.BitwiseXor,
    "shl": tirx.LShift, "shr": tirx.RShift,
}  # fmt: skip
_UNARY = {"not": tirx.Not, "bitnot": tirx.BitwiseNot}
_CONSTRUCTORS = {**_BINARY, **_UNARY, "select": tirx.Select}  # select(c, a, b) evaluates the chosen side only
_OPS = {node: op for op, node in _CONSTRUCTORS.items()}
_OPS |= {tirx.IntImm: "const", tirx.FloatImm: "const", tirx.Var: "var", tirx.Cast: "cast"}
_OPAQUE = ir.Op.get("tirx.call_pure_extern")


def is_expr(value: object) -> bool:
    return type(value) in _OPS or type(value) is ir.Call


def var(name: str, dtype: str = "int32") -> Var:
    """A new variable, distinct from every other whatever its name."""
    return tirx.Var(name, str(dtype))


def const(value: float, dtype: str = "int32") -> Expr:
    """A constant, rounded or wrapped as a cast would."""
    if dtype == "int32" and type(value) is int and -(1 << 31) <= value < 1 << 31:
        return tirx.IntImm("int32", value)
    kind = named_dtype(dtype)
    number = kind.convert(value)
    if kind.endswith("fnuz") and number < 0:  # TVM takes the "u" for unsigned
        return call("reinterpret", kind, const(kind.as_numpy().type(number).tobytes()[0], "uint8"))
    if kind.is_float:
        return tirx.FloatImm(str(kind), number)
    if number >= 1 << 63:
        return call("reinterpret", kind, const(number, "int64"))
    return tirx.IntImm(str(kind), number)


def as_expr(value: Expr | int) -> Expr:
    """An index or a condition as an expression. A Python int is int32 where it fits."""
    if isinstance(value, bool):
        return const(value, "bool")
    if isinstance(value, int):
        return const(value, "int32" if -(1 << 31) <= value < 1 << 31 else "int64")
    return value


def make(op: str, *operands: Expr | int) -> Expr:
    """The node `op` over the operands. A Python int beside an expression takes that expression's dtype."""
    if op in _BINARY:
        left, right = operands
        if isinstance(left, int) and not isinstance(right, int):
            operands = const(left, dtype_of(right)), right
        elif isinstance(right, int) and not isinstance(left, int):
            operands = left, const(right, dtype_of(left))
    return _CONSTRUCTORS[op](*map(as_expr, operands))


def cast(value: Expr, dtype: str) -> Expr:
    """`value` as `dtype`. Floats round to nearest even, and saturate at 8 bits or fewer. Float to integer truncates."""
    return value if dtype_of(value) == dtype else tirx.Cast(str(dtype), value)


def load(buffer: Buffer, indices: Sequence[Expr | int]) -> Expr:
    # A load is an opaque TVM call, with the Buffer in a DictAttrs. (A custom attribute class made with py_class would
    # never be freed.)
    carrier = ir.make_node("ir.DictAttrs", buffer=buffer)
    arguments = [ir.StringImm(f"load {id(buffer)}"), *map(as_expr, indices)]
    return ir.Call(_OPAQUE, arguments, attrs=carrier, ret_ty=str(buffer.dtype))


def call(function: str, dtype: str, *operands: Expr) -> Expr:
    """A pure function: one of `intrinsics.FUNCTIONS`, or one that a plugin defines."""
    return ir.Call(_OPAQUE, [ir.StringImm(function), *operands], ret_ty=str(dtype))


def all_of(conditions: Sequence[Expr]) -> Expr:
    result = conditions[0] if conditions else const(True, "bool")
    for condition in conditions[1:]:
        result = make("and", result, condition)
    return result


def op_of(expr: Expr) -> str:
    """One of "const", "var", "cast", "load", "call", or a name that `make` takes."""
    return _OPS.get(type(expr)) or ("call" if expr.attrs is None else "load")


def operands(expr: Expr) -> tuple[Expr, ...]:
    """The direct children. Those of a load are its indices."""
    op = _OPS.get(type(expr))
    if op in _BINARY:
        return expr.a, expr.b
    if op == "const" or op == "var":
        return ()
    if op is None:
        return tuple(expr.args)[1:]
    if op == "select":
        return expr.condition, expr.true_value, expr.false_value
    return (expr.value if op == "cast" else expr.a,)


def with_operands(expr: Expr, children: Sequence[Expr]) -> Expr:
    """The same operation on other children."""
    op = op_of(expr)
    if op == "load":
        return load(buffer_of(expr), children)
    if op == "call":
        return call(function_of(expr), dtype_of(expr), *children)
    if op == "cast":
        return cast(children[0], dtype_of(expr))
    return _CONSTRUCTORS[op](*children) if children else expr


# TVM has one object for each common type, whose address is four times as quick to read as its name.
_TYPES = {named_dtype(name): tirx.Var("", name).ty for name in ("bool", *INTEGER_TYPES, *FLOAT_TYPES)}
_BY_ADDRESS = {kind.__chandle__(): dtype for dtype, kind in _TYPES.items()}


def dtype_of(expr: Expr) -> DType:
    kind = expr.ty
    return _BY_ADDRESS.get(kind.__chandle__()) or named_dtype(str(kind.dtype))


def buffer_of(load: Expr) -> Buffer:
    buffer: Buffer = load.attrs["buffer"]
    return buffer


def function_of(call: Expr) -> str:
    return str(call.args[0].value)


def name_of(variable: Var) -> str:
    return str(variable.name)


def value_of(expr: Expr | int) -> Any:
    """The Python number that a constant holds, or None if it is no constant."""
    if isinstance(expr, int):
        return expr
    return expr.value if _OPS.get(type(expr)) == "const" else None


def subexpressions(expr: Expr) -> Iterator[Expr]:
    """Every node, children before their parents."""
    for child in operands(expr):
        yield from subexpressions(child)
    yield expr


def _nodes_of_type(expr: Expr | list[Expr], node_type: type) -> list[Expr]:
    if _OPS.get(type(expr)) in ("const", "var"):  # most expressions are leaves, and a walk is costly to start
        return [expr] if isinstance(expr, node_type) else []
    found: list[Expr] = []
    tvm_ffi.structural_walk(expr, (node_type, found.append))
    return found


def free_vars(expr: Expr | int) -> set[Var]:
    return set() if isinstance(expr, int) else set(_nodes_of_type(expr, tirx.Var))


def free_vars_of_all(exprs: Iterable[Expr]) -> set[Var]:
    return set(_nodes_of_type(list(exprs), tirx.Var))


def loads_in(expr: Expr) -> list[Expr]:
    return [node for node in _nodes_of_type(expr, ir.Call) if node.attrs is not None]


def loads_with_certainty(expr: Expr, is_sure: bool = True) -> Iterator[tuple[Expr, bool]]:
    """Each load, inner ones first, and whether it always runs. In `a[i] and b[i]`, only the load of `a` does."""
    op = op_of(expr)
    for position, child in enumerate(operands(expr)):
        yield from loads_with_certainty(child, is_sure and not (position and op in ("select", "and", "or")))
    if op == "load":
        yield expr, is_sure


def substitute(expr: Expr, values: Mapping[Var, Expr | int]) -> Expr:
    """Replace variables, all at once. Each value is converted to its variable's dtype."""

    def replace(variable: Var) -> Expr:
        value = values.get(variable)
        if value is None:
            return variable
        return const(value, dtype_of(variable)) if isinstance(value, int) else cast(value, dtype_of(variable))

    return tvm_ffi.structural_map(expr, (tirx.Var, replace)) if values else expr


def map_loads(expr: Expr, replace: Callable[[Buffer, tuple[Expr, ...]], Expr | None]) -> Expr:
    """Replace each load by `replace(buffer, indices)`, inner loads first. None keeps it."""

    def visit(node: Expr) -> Expr:
        if node.attrs is None:
            return node
        result = replace(buffer_of(node), operands(node))
        return node if result is None else result

    return tvm_ffi.structural_map(expr, (ir.Call, visit))


def key_of(expr: Expr | int) -> Hashable:
    """A hashable key that is equal for structurally identical expressions."""
    if isinstance(expr, int):
        expr = as_expr(expr)
    op = op_of(expr)
    if op == "var":
        return op, expr.__chandle__()
    if op == "const":
        return op, repr(expr.value), dtype_of(expr)
    detail = buffer_of(expr) if op == "load" else function_of(expr) if op == "call" else None
    return op, detail, dtype_of(expr) if op in ("cast", "call") else None, *map(key_of, operands(expr))


def same(left: Expr | int, right: Expr | int) -> bool:
    return key_of(left) == key_of(right)


def widened(index: Expr | int) -> Expr:
    """The index with its leaves cast to int64. Casting only the result is too late if `block * 1024 + i` overflows."""
    index = as_expr(index)
    if dtype_of(index) == "int32" and op_of(index) in ("add", "sub", "mul", "floordiv", "floormod", "min", "max"):
        return with_operands(index, [widened(child) for child in operands(index)])
    return const(value_of(index), "int64") if op_of(index) == "const" else cast(index, "int64")
