"""Where a run-time scalar is computed: inside each expression that uses it, or once, in a Let where it was made."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from ... import ir
from ...errors import Location
from .trace import Frame, active, here, mistake

if TYPE_CHECKING:
    from .arrays import Element

_INDEX_TYPES = ("int32", "int64", "bool")
_INLINED_NODES = 48  # index arithmetic up to this size stays visible to the analyses, rather than being named
MOST_NODES = 256  # any larger expression is named, so that none grows deep or exponentially


class Snapshot:
    """An expression that keeps the value which it had at the point where it was made.

    If it contains a load and is used after memory may have changed, a Let is inserted at that point: in
    `a, b = A[0], A[1]; A[0] = b; A[1] = a`, the second store adds one for `a`.
    """

    def __init__(self, expr: ir.Expr, kind: ir.DType, parts: Sequence[Snapshot] = (), *, opaque: bool = False) -> None:
        self._expr = expr
        self.kind = kind
        self.constant: Any = None
        self.element: Element | None = None  # what this was loaded from
        self.nodes: int = 1 + sum(part.nodes for part in parts)
        self.is_index: bool = not opaque and kind in _INDEX_TYPES and all(part.is_index for part in parts)
        self.has_load: bool = any(part.has_load for part in parts)
        self.is_snapshot = False  # it was given a name, so it is a copy and not a reference to `element`
        self.is_kept = False  # the user holds it or has computed with it, so it is a number, not a tile's origin
        self._wraps = False  # whether its Let truncates it to `kind`
        self._name: tuple[str, Location] | None = None
        trace = active.get()
        self._frame = None if trace is None else trace.frame
        self._position = 0 if trace is None else len(trace.frame.statements)
        self._epoch = 0 if trace is None else trace.epoch
        if trace is not None:
            trace.count(1)

    def use(self) -> ir.Expr:
        """The expression for this value at this point of the program."""
        frame = self._frame
        if frame is None or self.constant is not None or (frame.kind == "program" and not self.has_load):
            return self._expr
        trace = active.get()
        if trace is None or not frame.is_open:
            raise mistake(f"this uses a value from {frame}, which has ended; carry it out in a T.alloc_var")
        if self._name is not None or self.nodes > MOST_NODES or (self.has_load and self._epoch != trace.epoch):
            self._hold(frame)
        return self._expr

    def held(self) -> Self:
        """Move the value's loads into Lets, and return it. An int32, int64 or bool is then pure index arithmetic."""
        if not self.is_index and self._name is None and (self.has_load or self.nodes > 1):
            self._name = "value", here()
        self.use()
        return self

    def is_outdated(self) -> bool:
        """Whether the buffer that this value was loaded from has been written since the load."""
        trace, home = active.get(), self._frame
        if trace is None or home is None or self.element is None or self._epoch == trace.epoch:
            return False
        later = home.statements[self._position :]
        for frame in itertools.takewhile(lambda frame: frame is not home, trace.frame.outward()):
            later += frame.statements
        return self.element.array.buffer.root in ir.roots_written(later)

    def named(self, name: str, wraps: bool = False) -> Self:
        """Have the value computed once, in a Let called `name`, unless it is a leaf or small index arithmetic.

        `wraps` is set for the user's own names: a narrow integer then wraps to its dtype, as a C variable would.
        """
        self.is_snapshot = self.is_kept = True
        if wraps and self.constant is None and self.kind.is_integer and ir.dtype_of(self._expr) != self.kind:
            self._wraps, self._name = True, (name, here())
            if self._frame is None or self._frame.kind == "program":  # outside a kernel there is no Let
                self._expr = ir.cast(self._expr, self.kind)
        is_cheap = self.nodes <= (_INLINED_NODES if self.is_index else 1) and not self.has_load
        if self._name is None and not is_cheap:
            self._name = name, here()
        return self

    def _hold(self, frame: Frame) -> None:
        if frame.kind == "program":
            raise mistake("this uses an element that was read outside T.Kernel; read it inside the kernel")
        name, location = self._name or ("value", here())
        lets = frame.lets.setdefault(self._position, {})

        def let(expr: ir.Expr, name: str) -> ir.Var:
            fresh = ir.Let(ir.var(name, ir.dtype_of(expr)), expr, location=location)
            return lets.setdefault(ir.key_of(expr), fresh).var

        def name_loads(expr: ir.Expr, name_if_whole: str) -> ir.Expr:
            """`rows[i] * 64` becomes `t * 64`, which is still seen to be a multiple of 64."""
            op, children = ir.op_of(expr), ir.operands(expr)
            if op in ("const", "var"):
                return expr
            if op in ("add", "sub", "mul"):
                return ir.make(op, *(name_loads(child, f"{name}_term") for child in children))
            return expr if ir.is_index_arithmetic(expr) else let(expr, name_if_whole)

        if self.kind in ("int32", "int64") and self.nodes <= _INLINED_NODES:
            self._expr = name_loads(self._expr, name)
        else:
            self._expr, self.nodes = let(ir.cast(self._expr, self.kind) if self._wraps else self._expr, name), 1
        self.is_index, self.has_load, self._name = self.kind in _INDEX_TYPES, False, None
