"""Atomics in PTX: one instruction where there is one, else compare-and-swap on the word around the element."""

from __future__ import annotations

from collections.abc import Callable

from tilecore import ir
from tilecore.simt import AtomicAccess, DeviceFunction
from tilecore.target import Target

from .helpers import SHARED_ADDRESS

_REGISTERS = {16: ("unsigned short", "h"), 32: ("unsigned", "r"), 64: ("unsigned long long", "l")}
_FLOAT_ADDS = {"float16": "add.noftz.f16", "bfloat16": "add.noftz.bf16", "float32": "add.f32", "float64": "add.f64"}


def _instruction(target: Target, op: str, dtype: ir.DType) -> str | None:
    if dtype.is_float:
        native = op == "add" and (dtype != "bfloat16" or "atomic.bf16" in target.features)
        return _FLOAT_ADDS.get(dtype) if native else None
    if dtype.bits < 32:
        return None
    letter = "b" if op.startswith("bit") else "s" if dtype.is_signed and op != "add" else "u"
    return f"{op.removeprefix('bit')}.{letter}{dtype.bits}"


def atomic(target: Target, access: AtomicAccess, use: Callable[[DeviceFunction], str]) -> list[str]:
    op, dtype, order, returns, shared = access.op, access.dtype, access.order, access.returns, access.is_shared
    operand, shift, combine = access.operand, access.shift, access.combine
    instruction = _instruction(target, op, dtype) if op not in ("load", "store") else None
    direct = instruction or (op in ("load", "store") and dtype.bits >= 16 and (op == "load" or not returns))
    width = dtype.bits if direct else max(dtype.bits, 32)
    word, register = _REGISTERS[width]
    scope, space = ("cta", "shared") if shared else ("gpu", "global")
    where = f'"r"({use(SHARED_ADDRESS)}(place))' if shared else '"l"(__cvta_generic_to_global(place))'
    how, bits = f"{order}.{scope}.{space}", f'"{register}"(({word})({operand}))'

    lines = []
    if access.is_sequential:
        lines.append(f'asm volatile("fence.sc.{scope};" ::: "memory");')
    if op == "store" and direct:
        lines.append(f'asm volatile("st.{how}.b{width} [%0], %1;" :: {where}, {bits} : "memory");')
    elif instruction and not returns and order in ("relaxed", "release"):
        lines.append(f'asm volatile("red.{how}.{instruction} [%0], %1;" :: {where}, {bits} : "memory");')
    elif instruction:
        text = f"atom.{how}.{instruction} %0, [%1], %2;"
        lines += [f"{word} old;", f'asm volatile("{text}" : "={register}"(old) : {where}, {bits} : "memory");']
    else:
        if width > dtype.bits:
            lines += ["const int within = (unsigned long long)place & 3;", "place -= within;"]
        lines.append(f"const int shift = {f'within * 8 + {shift}' if width > dtype.bits else 0};")
        load = f"ld.{order if op == 'load' else 'relaxed'}.{scope}.{space}.b{width} %0, [%1];"
        lines += [f"{word} seen;", f'asm volatile("{load}" : "={register}"(seen) : {where} : "memory");']
        if op != "load":
            swap = f'"atom.{how}.cas.b{width} %0, [%1], %2, %3;" : "={register}"(seen)'
            lines += [
                f"const {word} mask = {(1 << dtype.bits) - 1:#x}u;",
                # The lanes leave together. One that left early could run ahead, where ptxas may already reuse a
                # register that all lanes share.
                "const unsigned lanes = __activemask();",
                "for (bool is_due = true; __any_sync(lanes, is_due);) {",
                "  if (!is_due) continue;",
                f"  const {word} before = seen;",
                f"  const {word} next = ({word}){combine}(before >> shift & mask, {operand}) & mask;",
                f"  const {word} after = (before & ~(mask << shift)) | next << shift;",
                f'  asm volatile({swap} : {where}, "{register}"(before), "{register}"(after) : "memory");',
                "  is_due = seen != before;",
                "}",
            ]
        lines.append(f"const {_REGISTERS[max(dtype.bits, 32)][0]} old = seen >> shift;")
    return lines


def add_vector(dtype: ir.DType, words: int) -> str:
    instruction = _FLOAT_ADDS[dtype] + "x2" * (dtype.bits == 16)
    head, _, kind = instruction.rpartition(".")
    places = ", ".join(f"%{1 + word}" for word in range(words))
    form = f"{head}.v{words}.{kind} [%0], {{{places}}}" if words > 1 else f"{instruction} [%0], %1"
    inputs = ", ".join(f'"r"(words[{word}])' for word in range(words))
    return f'asm volatile("red.relaxed.gpu.global.{form};" :: "l"(__cvta_generic_to_global(to)), {inputs} : "memory");'
