"""Atomics for every dtype: one instruction where there is one, else compare-and-swap on the word around it."""

from __future__ import annotations

from tilecore import ir

from ..device_function import DeviceFunction
from .casts import FLUSH
from .library import Library
from .maths import operation
from .memory import READ_WORDS, SHARED_ADDRESS
from .types import BIT_CAST, bits_type, from_bits, short_name, to_bits, value_type

_HOST_ORDERS = {"relaxed": "kRelaxed", "acquire": "kAcquire", "release": "kRelease", "acq_rel": "kAcquireRelease"}
_REGISTERS = {16: ("unsigned short", "h"), 32: ("unsigned", "r"), 64: ("unsigned long long", "l")}
_FLOAT_ADDS = {"float16": "add.noftz.f16", "bfloat16": "add.noftz.bf16", "float32": "add.f32", "float64": "add.f64"}
# With fast math or without, the instruction flushes subnormals in global memory, and keeps them in shared memory.
_ADD_FLOATS = {
    space: DeviceFunction(
        f"add_{space}_floats",
        "",
        f"static inline emu::Bits add_{space}_floats(emu::Bits old, emu::Bits operand) {{\n"
        "  const float a = bit_cast<float>((unsigned)old), b = bit_cast<float>((unsigned)operand);\n"
        f"  return bit_cast<unsigned>({total});\n}}",
        (BIT_CAST, FLUSH),
    )
    for space, total in {"global": "flush(flush(a) + flush(b))", "shared": "a + b"}.items()
}


def _instruction(library: Library, op: str, dtype: ir.DType) -> str | None:
    if dtype.is_float:
        native = op == "add" and (dtype != "bfloat16" or library.has("atomic.bf16"))
        return _FLOAT_ADDS.get(dtype) if native else None
    if dtype.bits < 32:
        return None
    letter = "b" if op.startswith("bit") else "s" if dtype.is_signed and op != "add" else "u"
    return f"{op.removeprefix('bit')}.{letter}{dtype.bits}"


def _order_for(op: str, order: str) -> str:
    """A load cannot release, nor a store acquire."""
    acquires = order not in ("relaxed", "release") and op != "store"
    releases = order not in ("relaxed", "acquire") and op != "load"
    return ("relaxed", "acquire", "release", "acq_rel")[acquires + 2 * releases]


def _combiner(library: Library, op: str, dtype: ir.DType, space: str) -> str:
    if (op, dtype) == ("add", "float32"):
        return library.use(_ADD_FLOATS[space])
    if op == "store":
        name, result = "second_of", "operand"
    else:
        old, operand = (from_bits(library, f"({bits_type(dtype)}){name}", dtype) for name in ("old", "operand"))
        value = operation(library, op, dtype, old, operand)
        name = f"{op}_{short_name(dtype)}_bits"
        result = to_bits(library, f"(bool)({value})" if dtype == "bool" else value, dtype)
    signature = f"unsigned long long {name}(unsigned long long old, unsigned long long operand)"
    return library.use(DeviceFunction.define(signature, f"return {result};"))


def atomic(library: Library, stmt: ir.Atomic) -> DeviceFunction:
    """(array, index[, value]) -> the value found there, if the statement names it."""
    op, dtype, shared, returns = stmt.op, stmt.buffer.dtype, stmt.buffer.scope == "shared", stmt.result is not None
    order, kind = _order_for(op, stmt.order), value_type(library, dtype)
    combine = "nullptr" if op == "load" else _combiner(library, op, dtype, stmt.buffer.scope)
    operand = "0" if op == "load" else to_bits(library, "value", dtype)
    byte, shift = ("(i >> 1)", "(i & 1) * 4") if dtype.bits == 4 else (f"i * {dtype.bytes}", "0")
    found = f"emu::atomic(array + {byte}, {shift}, {dtype.bits}, emu::{_HOST_ORDERS[order]}, {combine}, {operand})"
    host = f"const {bits_type(dtype)} old = {found};"

    instruction = _instruction(library, op, dtype) if op not in ("load", "store") else None
    direct = instruction or (op in ("load", "store") and dtype.bits >= 16 and (op == "load" or not returns))
    width = dtype.bits if direct else max(dtype.bits, 32)
    word, register = _REGISTERS[width]
    scope, space = ("cta", "shared") if shared else ("gpu", "global")
    where = f'"r"({library.call(SHARED_ADDRESS, "place")})' if shared else '"l"(__cvta_generic_to_global(place))'
    how, bits = f"{order}.{scope}.{space}", f'"{register}"(({word})({operand}))'

    lines = [f"const char* place = (const char*)array + {byte};"]
    if stmt.order == "seq_cst":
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
                f"{word} before;",
                "do {",
                "  before = seen;",
                f"  const {word} next = ({word}){combine}(before >> shift & mask, {operand}) & mask;",
                f"  const {word} after = (before & ~(mask << shift)) | next << shift;",
                f'  asm volatile({swap} : {where}, "{register}"(before), "{register}"(after) : "memory");',
                "} while (seen != before);",
            ]
        lines.append(f"const {bits_type(dtype)} old = seen >> shift;")

    ending = f"\nreturn {from_bits(library, 'old', dtype)};" * returns
    words = ["atomic", "fetch" * (returns and op != "load"), op, stmt.order * (stmt.order != "relaxed"), space]
    name = "_".join(filter(None, [*words, short_name(dtype)]))
    signature = f"{kind if returns else 'void'} {name}(Address array, long long i{f', {kind} value' * (op != 'load')})"
    return DeviceFunction.define(signature, "\n".join(lines) + ending, host + ending)


def add_vector(library: Library, dtype: ir.DType, count: int) -> DeviceFunction:
    """(global, local) adds 4 to 16 bytes of elements, each atomically."""
    words = count * dtype.bytes // 4
    instruction = _FLOAT_ADDS[dtype] + "x2" * (dtype.bits == 16)
    head, _, kind = instruction.rpartition(".")
    places = ", ".join(f"%{1 + word}" for word in range(words))
    form = f"{head}.v{words}.{kind} [%0], {{{places}}}" if words > 1 else f"{instruction} [%0], %1"
    inputs = ", ".join(f'"r"(words[{word}])' for word in range(words))
    return DeviceFunction.define(
        f"void atomic_add_{count}_{short_name(dtype)}(Address to, Address from)",
        f"""
        unsigned words[{words}];
        read_words<{4 * words}>(words, from);
        asm volatile("red.relaxed.gpu.global.{form};" :: "l"(__cvta_generic_to_global(to)), {inputs} : "memory");
        """,
        f"""
        emu::check(to, {4 * words}, {4 * words});
        for (int at = 0; at < {4 * words}; at += {dtype.bytes}) {{
          emu::Bits term = 0;
          emu::read(&term, from + at, {dtype.bytes});
          emu::atomic(to + at, 0, {dtype.bits}, emu::kRelaxed, {_combiner(library, "add", dtype, "global")}, term);
        }}
        """,
        [READ_WORDS],
    )
