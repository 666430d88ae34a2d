"""Run-time scalars: Python's operators on IR expressions, with the language's promotion rules."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np

from ... import ir
from .. import dtypes
from . import methods
from .sketch import stand_ins
from .snapshots import MOST_NODES, Snapshot
from .trace import mistake

if TYPE_CHECKING:
    from .arrays import Element

Scalar: TypeAlias = "Value | int | float"
Integer: TypeAlias = "Value | int"

BOOL, INT32, UINT32, INT64, UINT64 = map(ir.dtype, ("bool", "int32", "uint32", "int64", "uint64"))
FLOAT16, FLOAT32, FLOAT64 = map(ir.dtype, ("float16", "float32", "float64"))

_COMPARISONS = {op: getattr(operator, op) for op in ("lt", "le", "gt", "ge", "eq", "ne")}
_BITWISE = {
    "bitand": operator.and_, "bitor": operator.or_, "bitxor": operator.xor,
    "shl": operator.lshift, "shr": operator.rshift,
}  # fmt: skip
_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "floordiv": operator.floordiv,
    "floormod": operator.mod, "min": min, "max": max, **_COMPARISONS, **_BITWISE,
}  # fmt: skip
_SYMBOLS = {"floordiv": "//", "floormod": "%", "bitand": "&", "bitor": "|", "bitxor": "^", "shl": "<<", "shr": ">>"}
_NEUTRAL_RIGHT = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "shl": 0, "shr": 0}


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def operate(own: Value, other: Any) -> Any:
        if isinstance(other, NotScalar):  # a vector works lane by lane, and a buffer raises its own error
            return other.lanewise(lambda *sides: binary(op, *sides), *((other, own) if reflected else (own, other)))
        return binary(op, other, own) if reflected else binary(op, own, other)

    return operate


class Value(Snapshot):
    """A scalar that is known only at run time.

    Arithmetic on integers narrower than 32 bits is done in int32, as in C, so `_expr` can be wider than `kind`.

    A select between Python numbers has no fixed dtype yet. `0.1 if c else 0.2` counts as float32, and its `twin` is the
    same select in float64, which replaces it wherever a float64 is needed.
    """

    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators
    twin: Value | None = None

    def now(self) -> Value:
        """The value at this point of the program. Only a variable's differs from place to place."""
        return self

    def unbound(self) -> Value:
        """A copy that is tied to no frame, so it never gets a Let. The caller must ensure that its loads stay valid."""
        copy = Value(self.use(), self.kind, [self])
        copy.constant, copy._frame = self.constant, None
        copy.twin = None if self.twin is None else self.twin.unbound()
        return copy

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(self.kind)

    def astype(self, dtype: Any, span: None = None) -> Any:
        """The value converted to another dtype."""
        return dtypes.dtype(dtype)(self)

    def equal(self, other: Any, span: None = None) -> Value:
        """`self == other`."""
        return binary("eq", self, other)

    def same_as(self, other: Any) -> bool:
        """Whether the other is the very same expression."""
        return isinstance(other, Value) and (self is other or ir.same(self.now()._expr, other.now()._expr))

    def _member(self, name: str, found: Any, owner: str) -> Any:
        if found is None:
            raise AttributeError(f"only {owner} has a .{name}, unlike {describe(self)}")
        return found

    @property
    def value(self) -> Any:
        """A constant's Python number."""
        return self._member("value", self.constant, "a constant")

    @property
    def name(self) -> Any:
        """The name of a size, an index or a scalar parameter."""
        expr = self.now()._expr
        return self._member("name", ir.name_of(expr) if ir.op_of(expr) == "var" else None, "a size or an index")

    @property
    def buffer(self) -> Any:
        """The buffer that `A[i]` reads."""
        return self._member("buffer", self.element, "an element").array

    @property
    def indices(self) -> list[Any]:
        """The indices at which it reads."""
        return [plain(index) for index in self._member("indices", self.element, "an element").indices]

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", True)
    __and__, __rand__ = _operator("bitand"), _operator("bitand", True)
    __or__, __ror__ = _operator("bitor"), _operator("bitor", True)
    __xor__, __rxor__ = _operator("bitxor"), _operator("bitxor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else binary("eq", self, other)

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else binary("ne", self, other)

    __hash__ = object.__hash__

    def __pow__(self, exponent: Any) -> Value:
        return methods.power(self, exponent)

    def __rpow__(self, base: Any) -> Value:
        return methods.power(base, self)

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __pos__(self) -> Value:
        value = self.now()
        value.is_kept = True
        return value

    def __neg__(self) -> Value:
        value = self.now()
        if not value.kind.is_float:
            return convert(0, INT32 if value.kind == BOOL else value.kind) - value
        result = apply("neg", value) if value.constant is None else signed_constant(-value.constant, value.kind)
        result.twin = None if value.twin is None else -value.twin
        return result

    def __abs__(self) -> Value:
        value = self.now()
        if value.constant is not None:
            fits = value.kind.is_float or abs(value.constant) <= value.kind.largest
            result = signed_constant(abs(value.constant), value.kind if fits else _computed_in(value.kind))
        elif value.kind.is_signed or ir.dtype_of(value.use()) != value.kind:  # uint8 - uint8 may be negative
            result = apply("abs", value)
        else:
            return +value
        result.twin = None if value.twin is None else abs(value.twin)
        return result

    def __invert__(self) -> Value:
        value = self.now()
        if value.kind == BOOL:
            return logical_not(value)
        return value ^ constant(-1, value.kind)

    def _known(self, need: str) -> Any:
        if self.constant is None:
            raise mistake(f"`{self}` is known only at run time, but {need}")
        return self.constant

    def __bool__(self) -> bool:
        return bool(self._known("plain Python tests it here; put the code in a @T.macro, or use T.if_then_else"))

    def __index__(self) -> int:
        need = "Python needs an int here; to index a list, loop over `list(range(n))`, which is expanded when tracing"
        return operator.index(self._known(need))

    def __int__(self) -> int:
        return int(self._known("Python needs an int here; to convert it, use T.cast"))

    def __float__(self) -> float:
        return float(self._known("Python needs a float here; use T.cast, T.exp, T.sqrt and the like, not `math`"))

    def __iter__(self) -> Iterator[Value]:
        raise mistake(f"`{self}` is one number, so it cannot be unpacked or looped over; for a loop, use range(...)")

    def _variable(self, index: Any) -> Element:
        if self.element is None or self.is_snapshot or self.element.indices or type(index) is not int or index != 0:
            raise mistake(f"`{self}` is one number, so it cannot be indexed")
        return self.element

    def __getitem__(self, index: Any) -> Value:
        return self._variable(index).load()

    def __setitem__(self, index: Any, value: Scalar) -> None:
        self._variable(index).store(value)

    def __tvm_ffi_object__(self) -> ir.Expr:
        """The expression given to TVM's functions: a plain variable, or they would fold floats and hide loads."""
        value = self.now()
        if value.nodes > 1 or value.has_load:
            value.nodes = MOST_NODES + 1
        return exact(value)

    def __repr__(self) -> str:
        return ir.format_expr(self._expr)


class SoleIndex(Value):
    """The index of a one-dimensional grid or loop, which may also be unpacked as `(i,)`."""

    @classmethod
    def of(cls, value: Value) -> Self:
        index = cls(value.use(), value.kind, [value])
        index.nodes, index.constant = value.nodes, value.constant
        return index

    def __iter__(self) -> Iterator[Value]:
        yield self


class NotScalar:
    """The base of buffers, slices and vectors. Using one as a number raises the subclass's own `refusal()`."""

    def refusal(self) -> Exception:
        raise NotImplementedError

    def lanewise(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply `function` lane by lane to `operands`, which include `self`. Only vectors support this."""
        raise self.refusal()

    def _refuse(self, *_: object) -> NoReturn:
        raise self.refusal()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __floordiv__ = __mod__ = __pow__ = __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __matmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __abs__ = __invert__ = __iter__ = _refuse


def constant(number: float, kind: ir.DType) -> Value:
    if kind.is_integer and not math.isfinite(number):
        raise mistake(f"{number} cannot be converted to {kind}; T.max_value and T.min_value give its limits")
    if kind != INT32 or type(number) is not int or not -(1 << 31) <= number < 1 << 31:
        number = kind.convert(number)
    value = Value(ir.const(number, kind), kind)
    value.constant = bool(number) if kind == BOOL else number
    return value


def signed_constant(number: float, kind: ir.DType) -> Value:
    """As `constant`, but a float8_e5m2 infinity does not saturate, and a negative float8_e8m0fnu becomes a float32."""
    if kind != "float8_e5m2" or not math.isinf(number):
        return constant(number, FLOAT32 if kind == ir.SCALE_TYPE and number < 0 else kind)
    value = Value(ir.call("reinterpret", kind, ir.const(0xFC if number < 0 else 0x7C, "uint8")), kind)
    value.constant = number
    return value


def wrap(expr: ir.Expr | int) -> Value:
    """A Value for an IR expression, which must be valid at this point of the program."""
    if isinstance(expr, int):
        return as_value(expr)
    kind, number = ir.dtype_of(expr), ir.value_of(expr)
    if number is not None:
        return constant(number, kind)
    value = Value(expr, kind)
    if ir.op_of(expr) != "var":
        value.nodes = sum(1 for _ in ir.subexpressions(expr))
        value.is_index, value.has_load = ir.is_index_arithmetic(expr), bool(ir.loads_in(expr))
    return value


def as_value(thing: Any) -> Value:
    if isinstance(thing, Value):
        return thing.now()
    if isinstance(thing, bool | np.bool_):
        return constant(bool(thing), BOOL)
    if isinstance(thing, int | numbers.Integral):
        number = int(thing)
        if not -(1 << 63) <= number < 1 << 64:
            raise mistake(f"{number} does not fit in 64 bits")
        return constant(number, INT32 if -(1 << 31) <= number < 1 << 31 else INT64 if number < 1 << 63 else UINT64)
    if isinstance(thing, float | numbers.Real):
        return constant(float(thing), FLOAT32)
    if isinstance(thing, NotScalar):
        raise thing.refusal()
    if ir.is_expr(thing):
        return _adopted(thing)
    if type(thing).__name__ == "SymInt" and (symbols := stand_ins.get()) is not None:
        symbols[size := ir.var("symbol")] = thing
        return wrap(size)
    raise mistake(f"a number is needed here, not {describe(thing)}")


def _adopted(expr: ir.Expr) -> Value:
    """An expression that the user built with TVM's own functions, such as `tvm.tirx.reinterpret`."""
    op = ir.op_of(expr)
    if op in ("const", "var"):
        return wrap(expr)
    kind = ir.dtype_of(expr)
    if op not in ("call", "load"):
        parts = [_adopted(child) for child in ir.operands(expr)]
        return Value(ir.with_operands(expr, [exact(part) for part in parts]), kind, parts)
    function = str(expr.op.name).rpartition(".")[2]
    if function not in (*ir.FUNCTIONS, "if_then_else"):
        raise mistake(f"TVM's {function} cannot be used in a kernel; use the functions of T")
    parts = [_adopted(child) for child in expr.args]
    if function == "if_then_else":
        return select(*parts)
    return Value(ir.call(function, kind, *map(exact, parts)), kind, parts, opaque=True)


def describe(thing: Any) -> str:
    if isinstance(thing, Value):
        return f"the {thing.kind} value `{thing}`"
    text = repr(thing)
    return text if len(text) <= 60 and "\n" not in text and " at 0x" not in text else f"a {type(thing).__name__}"


def is_run_time(thing: Any) -> bool:
    return thing.constant is None if isinstance(thing, Value) else ir.is_expr(thing) and ir.value_of(thing) is None


def _recast(value: Value, kind: ir.DType) -> Value:
    """The value as `kind`, which it must fit if that is a narrow integer type."""
    if value.twin is not None and (value.twin.kind == kind or (value.kind.is_float and not kind.is_float)):
        return _recast(value.twin, kind)
    value.is_kept = True  # `A[i] * 1` and a cast to its own type may give the same Value, but no tile's origin
    is_done = value.kind == kind and value.twin is None
    if value.constant is not None:
        return value if is_done else constant(value.constant, kind)
    expr = value.use()
    if is_done and (kind.bits >= 32 or ir.dtype_of(expr) == kind):
        return value
    if kind == BOOL:
        return binary("ne", value, 0)
    return Value(ir.cast(expr, kind), kind, [value])


def convert(thing: Any, kind: ir.DType) -> Value:
    """A cast. A Python number goes straight to `kind`, with no rounding to float32 on the way."""
    if isinstance(thing, int | float):
        return constant(thing, kind)
    return _recast(as_value(thing), kind)


def exact(thing: Any) -> ir.Expr:
    """The expression, in the value's own dtype."""
    value = as_value(thing)
    return convert(value, value.kind).use()


def reinterpreted(source: Value, kind: ir.DType) -> Value:
    """The same bits as another dtype of the same width."""
    if source.kind.bits != kind.bits:
        raise mistake(
            f"T.reinterpret keeps the width, but {source.kind} has {source.kind.bits} bits and {kind} {kind.bits}"
        )
    if source.kind == kind or (source.kind.is_integer and kind.is_integer):
        return convert(source, kind)
    return Value(ir.call("reinterpret", kind, exact(source)), kind, [source], opaque=True)


def condition(thing: Any) -> Value:
    return convert(thing, BOOL)


def plain(value: Value) -> Any:
    """A Python number where the value is a constant."""
    return value if value.constant is None else value.constant


def common_kind(left: ir.DType, right: ir.DType) -> ir.DType:
    if left == right or right == BOOL:
        return left
    if left == BOOL:
        return right
    if left.is_float != right.is_float:
        return left if left.is_float else right
    if left.bits != right.bits:
        return left if left.bits > right.bits else right
    if left.is_float:
        return FLOAT16
    return right if left.is_signed else left


def _is_open(thing: Any, kind: ir.DType) -> bool:
    """Whether `thing` is a Python number, or a select of such, that can still become `kind`: float64 or uint32."""
    if isinstance(thing, Value):
        return thing.twin is not None and thing.twin.kind == kind
    return isinstance(thing, int | float) if kind == FLOAT64 else type(thing) is int and 0 <= thing < 1 << 32


def twin_kind(kind: ir.DType, sides: Sequence[Any]) -> ir.DType | None:
    """The dtype of the `twin` of a select of `sides`, or None. An integer side does not fix a float's precision."""
    if kind == FLOAT32 and all(_is_open(side, FLOAT64) or not as_value(side).kind.is_float for side in sides):
        return FLOAT64
    return UINT32 if kind == INT64 and all(_is_open(side, UINT32) for side in sides) else None


def promoted(*things: Any) -> tuple[ir.DType, list[Any]]:
    """The operands' common dtype, and the operands as Values. Python floats stay floats, to keep their precision."""
    if any(isinstance(thing, Value) and thing.kind == UINT32 for thing in things):
        things = tuple(convert(thing, UINT32) if _is_open(thing, UINT32) else thing for thing in things)
    operands = [thing if isinstance(thing, float) else as_value(thing) for thing in things]
    kind = BOOL
    for operand in operands:
        own = FLOAT32 if isinstance(operand, float) else operand.kind
        kind = common_kind(kind, FLOAT32 if own == ir.SCALE_TYPE else own)  # no arithmetic is done in scales
    return kind, operands


def _computed_in(kind: ir.DType) -> ir.DType:
    if kind.is_float:
        return FLOAT32 if kind.bits <= 8 else kind
    return INT32 if kind.bits < 32 else kind


def _result(expr: ir.Expr, computed: ir.DType, kind: ir.DType, parts: Sequence[Value], opaque: bool = False) -> Value:
    if computed != kind and kind.is_float:
        expr = ir.cast(expr, kind)
    return Value(expr, kind, parts, opaque=opaque)


def _beside(literal: Any, other: Any, op: str, is_left: bool) -> Any:
    """An int literal in a bitwise operation takes the other operand's type, if no bit is lost by that."""
    if type(literal) is not int or not isinstance(other, Value) or not other.kind.is_integer:
        return literal
    kind = other.kind
    if op == "shl" and kind.bits < 32 and (is_left or literal >= kind.bits):
        return literal  # `1 << byte` and `byte << 8` need more bits than the byte has
    is_mask = kind.bits >= 32 and op not in ("shl", "shr") and -(1 << kind.bits - 1) <= literal < 1 << kind.bits
    return constant(literal, kind) if is_mask or kind.smallest <= literal <= kind.largest else literal


def binary(op: str, left: Any, right: Any) -> Value:
    result = _binary(op, left, right)
    if result.kind == FLOAT32 and _is_open(left, FLOAT64) and _is_open(right, FLOAT64):
        result.twin = _binary(op, convert(left, FLOAT64), convert(right, FLOAT64))
    return result


def _binary(op: str, left: Any, right: Any) -> Value:
    if op in _BITWISE:
        left, right = _beside(left, right, op, True), _beside(right, left, op, False)
    kind, (left, right) = promoted(left, right)
    if kind == BOOL and op in ("bitand", "bitor", "min", "max"):
        return logical("and" if op in ("bitand", "min") else "or", left, right)
    if kind == BOOL and op == "bitxor":
        op = "ne"
    if kind.is_float and op in _SYMBOLS:
        hint = "; for floats, use T.floor(a / b) or T.fmod" if op.startswith("floor") else "; see T.reinterpret"
        raise mistake(f"`{_SYMBOLS[op]}` takes integers, not {kind}{hint}")
    if op == "div" and not kind.is_float:
        kind = FLOAT64 if kind.bits == 64 else FLOAT32
    elif kind == BOOL:
        kind = INT32
    computed = _computed_in(kind)
    left, right = convert(left, computed), convert(right, computed)
    if not kind.is_float and (folded := _fold(op, left, right, kind, computed)) is not None:
        return folded
    expr = ir.make(op, left.use(), right.use())
    return Value(expr, BOOL, [left, right]) if op in _COMPARISONS else _result(expr, computed, kind, [left, right])


def _fold(op: str, left: Value, right: Value, kind: ir.DType, computed: ir.DType) -> Value | None:
    if op in ("floordiv", "floormod") and right.constant == 0:
        raise mistake("integer division by zero")
    if op in ("shl", "shr") and right.constant is not None and not 0 <= right.constant < computed.bits:
        raise mistake(f"a {kind} cannot be shifted by {right.constant} bits; cast it to a wider type first")
    if left.constant is not None and right.constant is not None:
        number = _FOLDS[op](left.constant, right.constant)
        if op in _COMPARISONS:
            return constant(number, BOOL)
        if kind == INT32 and op != "shl":
            return as_value(number)  # like a literal, it widens rather than wraps
        return constant(number, kind if kind.smallest <= number <= kind.largest else computed)
    if op in ("eq", "ne") and left is right:
        return constant(op == "eq", BOOL)
    if kind == computed:
        if op in _NEUTRAL_RIGHT and right.constant == _NEUTRAL_RIGHT[op]:
            return left
        if op in ("add", "mul") and left.constant == _NEUTRAL_RIGHT[op]:
            return right
    return None


def logical(op: str, left: Value, right: Value) -> Value:
    """The "and" or the "or" of two conditions."""
    for one, other in ((left, right), (right, left)):
        if one.constant is not None:
            return other if one.constant == (op == "and") else one
    return Value(ir.make(op, left.use(), right.use()), BOOL, [left, right])


def logical_not(value: Value) -> Value:
    if value.constant is not None:
        return constant(not value.constant, BOOL)
    return Value(ir.make("not", value.use()), BOOL, [value])


def every(conditions: Sequence[Value]) -> Value:
    result = constant(True, BOOL)
    for one in conditions:
        result = logical("and", result, one)
    return result


def select(test: Value, if_true: Any, if_false: Any) -> Value:
    kind, sides = promoted(if_true, if_false)
    if test.constant is not None:
        result = convert(sides[0 if test.constant else 1], kind)
    else:
        parts = [test, *(convert(side, chosen_in(kind)) for side in sides)]
        result = Value(ir.make("select", *(part.use() for part in parts)), kind, parts)
    if other := twin_kind(kind, (if_true, if_false)):
        result.twin = select(test, convert(if_true, other), convert(if_false, other))
    return result


def chosen_in(kind: ir.DType) -> ir.DType:
    """The dtype that the sides of a select are converted to. Narrow integers widen to int32, so they do not wrap."""
    return _computed_in(kind) if kind.is_integer else kind


def apply(function: str, *things: Any, result: ir.DType | None = None) -> Value:
    """One of `ir.FUNCTIONS` on operands of their common dtype."""
    kind, operands = promoted(*things)
    computed = _computed_in(kind)
    parts = [convert(operand, computed) for operand in operands]
    expr = ir.call(function, result or computed, *(part.use() for part in parts))
    return Value(expr, result, parts, opaque=True) if result else _result(expr, computed, kind, parts, opaque=True)
