"""Pieces of C++, and the record of which device functions they use."""

from __future__ import annotations

from typing import Any

from ...backend import IntrinsicLookup
from ...errors import InternalError
from ..device_function import DeviceFunction
from ..dialect import Dialect

CHOICE, OR, AND, BITS, COMPARISON, SHIFT, SUM, PRODUCT, UNARY, PRIMARY = range(10)
_PRECEDENCE = {
    "||": OR, "&&": AND, "&": BITS, "|": BITS, "^": BITS, "<<": SHIFT, ">>": SHIFT,
    "+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT, "%": PRODUCT,
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), COMPARISON),
}  # fmt: skip


class Code(str):
    """A C++ expression with its operator precedence. A plain string is a name, a literal or a call."""

    precedence: int

    def __new__(cls, text: str, precedence: int) -> Code:
        code = super().__new__(cls, text)
        code.precedence = precedence
        return code


def bound(code: str, precedence: int) -> str:
    """The code, in parentheses unless it binds at least that tightly."""
    return code if getattr(code, "precedence", PRIMARY) >= precedence else f"({code})"


def infix(left: str, symbol: str, right: str) -> Code:
    own = _PRECEDENCE[symbol]
    # For readability, operands of bitwise operators get parentheses even where C does not need them.
    tighter = {BITS: UNARY, SHIFT: UNARY, COMPARISON: SUM, OR: COMPARISON, AND: COMPARISON}.get(own, own + 1)
    first = own if own in (OR, AND, SUM, PRODUCT) and getattr(left, "precedence", None) == own else tighter
    return Code(f"{bound(left, first)} {symbol} {bound(right, tighter)}", own)


def prefix(symbol: str, operand: str) -> Code:
    return Code(symbol + (f"({operand})" if operand.startswith("-") else bound(operand, UNARY)), UNARY)


def string_literal(text: str) -> str:
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in text.encode(errors="replace"))
    return '"' + "".join(plain).replace("\\012", "\\n") + '"'


class Unavailable(Exception):
    """The dialect cannot express an operation. The printer reports that at the user's line."""


class Library:
    """The device functions that one program uses, in dependency order."""

    def __init__(self, dialect: Dialect, intrinsics: IntrinsicLookup, is_emulated: bool = False) -> None:
        self.dialect, self.target, self.options, self._intrinsics = dialect, dialect.target, dialect.options, intrinsics
        self.is_emulated = is_emulated
        self.functions: dict[DeviceFunction, None] = {}
        self._supplied: dict[tuple[str, str], DeviceFunction | None] = {}

    def supplied(self, name: str, *constants: Any) -> DeviceFunction | None:
        """A plugin's definition of `name`, or None. It takes priority over the printer's own."""
        key = name, repr(constants)
        if key not in self._supplied:
            found = self._supplied[key] = self._intrinsics(name, constants)
            if found is not None and not isinstance(found, DeviceFunction):
                raise InternalError(f"a plugin defines {name} as {found!r}, which is no DeviceFunction")
        return self._supplied[key]

    def use(self, function: DeviceFunction) -> str:
        if function not in self.functions:
            for needed in function.needs:
                self.use(needed)
            self.functions[function] = None
        return function.name

    def call(self, function: DeviceFunction, *arguments: str) -> str:
        return f"{self.use(function)}({', '.join(arguments)})"
