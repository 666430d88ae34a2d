"""`ir.Call`: an instruction of a plugin, or one of `ir.INSTRUCTIONS`."""

from __future__ import annotations

import re
from collections.abc import Callable

from ... import ir
from ..device_function import DeviceFunction
from ..helpers import memory, random
from ..helpers.casts import FLOAT, cast
from ..helpers.instructions import instruction
from ..helpers.library import Code, prefix, string_literal
from ..helpers.types import BIT_CAST, SMALL_FLOATS, element_type, from_bits, to_bits, value_type
from .expressions import Expressions

_MOST_PRINTED = 30  # a device's printf may take only 32 arguments


def print_call(printer: Expressions, call: ir.Call) -> str:
    """The call as an expression, of its result's type if it has one."""
    if supplied := printer.library.supplied(call.name, *call.constants):
        return _plain(supplied)(printer, call)
    if call.name not in _OWN:
        raise printer.unknown(f"the instruction {call.name}" + (f" {list(call.constants)}" if call.constants else ""))
    return _OWN[call.name](printer, call)


def _argument(printer: Expressions, argument: ir.Argument, with_immediate: bool = False) -> str:
    if isinstance(argument, ir.Ref):
        return printer.address(argument, with_immediate)
    if not isinstance(argument, ir.HiddenParameter):
        return printer.typed(ir.as_expr(argument))
    if "w" in argument.mode:
        printer.written.add(argument.tensor.root)
    if (name := printer.names.get(argument)) is None:
        raise printer.mistake(f"{argument.name} is used, but is no parameter of the kernel")
    return name


def _plain(function: DeviceFunction) -> Callable[[Expressions, ir.Call], str]:
    def printed(printer: Expressions, call: ir.Call) -> str:
        # Per-thread copies between global and shared memory come in long unrolled runs, so give them immediate offsets.
        copies = {each.buffer.scope for each in call.args if isinstance(each, ir.Ref)} == {"global", "shared"}
        return printer.effect(function, *(_argument(printer, each, copies) for each in call.args))

    return printed


def _lanes(printer: Expressions, call: ir.Call) -> int:
    """The lanes that a warp instruction spans: the width of its mask, or the target's warp size if it has no mask."""
    has_mask = call.args and call.name != "shuffle_reduce"
    own = printer.library.target.warp_size
    lanes = ir.dtype_of(ir.as_expr(call.args[0])).bits if has_mask else 32 if call.name == "active_lanes" else own
    if lanes > own:
        raise printer.unknown(f"{call.name} among {lanes} lanes, which is more than a warp of {own},")
    return lanes


def _instruction(printer: Expressions, call: ir.Call) -> str:
    return _plain(instruction(printer.library, call.name))(printer, call)


def _of_a_warp(printer: Expressions, call: ir.Call) -> str:
    name = "_".join((call.name, *call.constants))
    return _plain(instruction(printer.library, name, _lanes(printer, call)))(printer, call)


def _shuffle(printer: Expressions, call: ir.Call) -> str:
    function = instruction(printer.library, call.name, _lanes(printer, call))
    members, value, *rest = (_argument(printer, each) for each in call.args)
    dtype = ir.dtype_of(call.args[1])
    if dtype.bits >= 32:
        return printer.effect(function, members, value, *rest)
    moved = printer.effect(function, members, to_bits(printer.library, value, dtype), *rest)
    return from_bits(printer.library, moved, dtype)


def _assert(printer: Expressions, call: ir.Call) -> str:
    file, line = (printer.location.file, printer.location.line) if printer.location else ("", 0)
    texts = string_literal(call.constants[0]), string_literal(file)
    return printer.effect(instruction(printer.library, "device_assert"), printer.print(call.args[0]), *texts, str(line))


def _print(printer: Expressions, call: ir.Call) -> str:
    if not printer.library.dialect.has_printf:
        raise printer.unknown("T.print")
    formats, values = [], []
    for argument in call.args:
        dtype, value = ir.dtype_of(argument), printer.typed(argument)
        if dtype == "bool":
            formats.append("%s")
            values.append(f'({value}) ? "True" : "False"')
        elif dtype.is_float:
            formats.append({64: "%.15g", 32: "%.7g"}.get(dtype.bits, "%.4g"))
            values.append(cast(printer.library, value, dtype, FLOAT) if dtype in SMALL_FLOATS else value)
        else:
            formats.append(f"%{'ll' * (dtype.bits == 64)}{'d' if dtype.is_signed else 'u'}")
            values.append(value)
    texts = [text.replace("%", "%%").replace("\0", " ") for text in call.constants]
    pieces = [text + form for text, form in zip(texts, [*formats, "\n"], strict=True)]
    groups = (slice(start, start + _MOST_PRINTED) for start in range(0, len(pieces), _MOST_PRINTED))
    return ", ".join(f"printf({', '.join([string_literal(''.join(pieces[each])), *values[each]])})" for each in groups)


def _extern(printer: Expressions, call: ir.Call) -> str:
    library, function = printer.library, call.constants[0]
    if not printer.has_user_code or not re.fullmatch(r"[A-Za-z_][\w:]*(<[\w:, *<>-]*>)?", function, re.ASCII):
        raise printer.unknown(f"the function {function!r}")

    def passed(argument: ir.Argument) -> str:
        code = _argument(printer, argument)
        if isinstance(argument, ir.HiddenParameter):
            known = library.dialect.extern_type(argument)
            return f"*(const ::{library.use(known)}*)&{code}" if known else code
        dtype = argument.buffer.dtype if isinstance(argument, ir.Ref) else ir.dtype_of(argument)
        header = library.dialect.extern_type(dtype)
        if isinstance(argument, ir.Ref):
            kind = library.use(header) if header else element_type(library, dtype)
            return f"{library.use(memory.RAW_POINTER)}<{kind}>({code})"
        return f"{library.use(BIT_CAST)}<{library.use(header)}>({code})" if header else code

    code = f"::{function}({', '.join(map(passed, call.args))})"
    if library.is_emulated:  # the emulator tells by the line whether lanes wait at the same vote or shuffle
        code = f"(emu::now.line = __LINE__, {code})"
    if call.result is not None and (header := library.dialect.extern_type(dtype := ir.dtype_of(call.result))):
        converted: Code = prefix(f"({library.use(header)})", code)
        return f"{library.use(BIT_CAST)}<{value_type(library, dtype)}>({converted})"
    return code


def _random(printer: Expressions, call: ir.Call) -> str:
    generator = random.generator(*call.constants[call.name == "rng_next" :])
    state = printer.names.get(generator.state) or printer.names.define(generator.state, "rng", outermost=True)
    printer.generators[generator.state] = state
    if call.name == "rng_init":
        return printer.library.call(generator.seed, state, *(_argument(printer, each) for each in call.args))
    dtype = FLOAT if call.result is None else ir.dtype_of(call.result)
    return random.draw(printer.library, generator, state, call.constants[0], dtype)


_OWN: dict[str, Callable[[Expressions, ir.Call], str]] = {
    "shuffle": _shuffle,
    "shuffle_xor": _shuffle,
    **dict.fromkeys(("shuffle_reduce", "sync_warp", "warp_index", "ballot", "match_any", "active_lanes"), _of_a_warp),
    **dict.fromkeys(("sync_grid", "dp4a"), _instruction),
    "assert": _assert,
    "print": _print,
    "extern": _extern,
    "rng_init": _random,
    "rng_next": _random,
}
