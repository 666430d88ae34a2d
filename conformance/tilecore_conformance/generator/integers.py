"""Integer expressions of every width, whose operands lie at their types' limits. None divides by 0 or by -1."""

from __future__ import annotations

from collections.abc import Sequence

from .scripts import Argument, limits
from .values import bits
from .writer import Writer

TYPES = "int32", "int32", "int32", "uint32", "uint32", "int64", "uint64", "int8", "uint8", "uint8", "int16", "uint16"
_NARROW = "int8", "uint8", "int16", "uint16"
_MULTIPLIERS = 1103515245, 0x61C88647, 65537, 1 << 30, 1 << 16
_SAMPLES = 61


class Integers:
    def __init__(self, writer: Writer, index: str, terms: Sequence[str]) -> None:
        """`index` tells the lanes apart, and `terms` are other int32 values in scope."""
        self.writer, self.pick, self.index, self.terms = writer, writer.pick, index, terms

    def leaf(self, dtype: str) -> str:
        if dtype == "int32" and self.writer.chance(0.7):
            return self.pick(self.index, self.index, "far", "far", *self.terms)
        self.writer.tensors.setdefault(f"{dtype}s", Argument((_SAMPLES,), dtype))
        return f"{dtype}s[({self.index} + {self.writer.random.randrange(_SAMPLES)}) % {_SAMPLES}]"

    def literal(self, dtype: str) -> str:
        if self.writer.chance(0.5):
            return str(self.pick(1, 2, 3, 5, 8, 100, 255, 1000))
        large = (0x9E3779B1, 1 << 31, (1 << 32) - 1) * 2 if dtype != "int32" else ()
        ends = [n for n in limits("int64" if dtype == "int64" else "int32") if n > 0 or (n < 0 and dtype[0] == "i")]
        return str(self.pick(*_MULTIPLIERS, *large, self.pick(*ends), self.pick(*ends)))

    def operand(self, dtype: str, depth: int) -> str:
        """Beside a value of `dtype`, it leaves the type as it is."""
        if bits(dtype) >= 32 and self.writer.chance(0.5):
            return self.literal(dtype)
        if bits(dtype) >= 32 and self.writer.chance(0.2):
            return self.value(self.pick(*_NARROW, "int32"), depth)
        return self.value(dtype, depth)

    def divisor(self, dtype: str) -> str:
        varying = f"({self.leaf(dtype)} % 7 + 2)"
        negative = ("-4", "-7", f"-{varying}") if dtype[0] == "i" else ()
        return self.pick("2", "3", "16", "1000", varying, *negative)

    def condition(self, depth: int) -> str:
        dtype = self.pick(*TYPES)
        left = f"{self.value(dtype, depth)} {self.pick('+', '-')} {self.operand(dtype, 0)}"
        return f"{left} {self.pick('<', '<', '<=', '>', '>=', '==', '!=')} {self.operand(dtype, depth)}"

    def value(self, dtype: str, depth: int) -> str:
        if depth <= 0:
            return self.leaf(dtype)
        pick, inner = self.pick, depth - self.pick(1, 1, 2)
        a = self.value(dtype, inner)
        forms = ["arithmetic"] * 3 + ["bits", "shift", "extreme", "abs", "choice", "cast"]
        match pick(*forms, *["divide", "divide", "scale", "negate"] * (bits(dtype) >= 32)):
            case "arithmetic":
                return f"({a} {pick('+', '-', '*')} {self.operand(dtype, inner)})"
            case "bits":
                return f"({a} {pick('&', '|', '^')} {self.value(dtype, inner)})"
            case "shift":
                return f"({a} {pick('>>', '<<') if bits(dtype) >= 32 else '>>'} {pick(1, 3, bits(dtype) - 1)})"
            case "extreme":
                return f"{pick('min', 'max', 'T.min', 'T.max')}({a}, {self.operand(dtype, inner)})"
            case "abs":
                return f"abs({a} - {self.operand(dtype, inner)})"
            case "choice":
                return f"({a} if {self.condition(inner)} else {self.operand(dtype, inner)})"
            case "cast":
                return f"T.cast({self.value(pick(*TYPES), inner)}, {dtype!r})"
            case "divide":
                a = self.value(pick(*_NARROW), inner) if dtype == "int32" and self.writer.chance(0.2) else a
                return pick("({} // {})", "({} % {})", "T.ceildiv({}, {})").format(a, self.divisor(dtype))
            case "scale":
                return f"({a} * {self.literal(dtype)} {pick('// 4', '% 1000', '% 8', '>> 24')})"
            case _:
                return f"({pick('-', '~')}{a})"
