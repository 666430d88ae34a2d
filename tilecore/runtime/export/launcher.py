"""A program's launcher in C: it checks a call, chooses the target and the variant, and lays out the workspaces.

It starts from `call->values`: an address or a number for each parameter, and then the dynamic sizes. `entries.py`
writes the functions that fill those in, and the back ends write the launches.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ... import ir
from ...errors import ArgumentError
from ...lowered import Aliases, Lowered
from ...target import Target
from ..build import Build
from ..tensors import name_of
from .c_text import Writer, block, function

# Builds by target (best first), then by in-place aliasing (most aliases first), from most assumptions to fewest.
Variants = Mapping[Target, Mapping[Aliases, Sequence[Build]]]

_DLPACK_CODES = {
    "int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6,
    "float8_e4m3fn": 10, "float8_e5m2": 12, "float8_e8m0fnu": 14, "float4_e2m1fn": 17,
}  # fmt: skip
# The bits of the exponent and of the fraction.
_NARROW_FLOATS = {
    "float32": (8, 23), "float16": (5, 10), "bfloat16": (8, 7),
    "float8_e4m3fn": (4, 3), "float8_e5m2": (5, 2), "float4_e2m1fn": (2, 1),
}  # fmt: skip


def _slots(program: ir.Program) -> list[ir.Buffer | ir.Var]:
    """The parameters, and then the dynamic sizes in the order in which the tensors first name them."""
    declared = (size for each in program.parameters if isinstance(each, ir.Buffer) for size in each.declared_sizes)
    sizes = (size for each in declared for size in sorted(ir.free_vars(each), key=ir.name_of))
    return list(dict.fromkeys([*program.parameters, *sizes]))


def _writer(symbol: str, program: ir.Program) -> Writer:
    return Writer(symbol, {thing: f"call->values[{at}]" for at, thing in enumerate(_slots(program))})


def _signature(program: ir.Program) -> list[tuple[str, str]]:
    c = _writer("", program)
    return [
        (each.dtype, c.braces(each.shape, each.element_strides))
        if isinstance(each, ir.Buffer)
        else (ir.dtype_of(each), "")
        for each in _slots(program)
    ]


class Launcher:
    """Generates one program's launcher. Its `definitions` end with `SYMBOL_program` and the function `SYMBOL(call)`."""

    def __init__(self, name: str, symbol: str, program: ir.Program, variants: Variants) -> None:
        self.name, self.symbol, self.program = name, symbol, program
        outlines = [build.outline for groups in variants.values() for builds in groups.values() for build in builds]
        if any(_signature(outline.program) != _signature(self.program) for outline in outlines):
            raise ArgumentError(f"the kernels exported as {name} differ in their parameters; give each its own name")
        self.targets = ", ".join(target.name for target in variants)
        self.slots, self.c = _slots(self.program), _writer(symbol, self.program)
        self.position = {thing: at for outline in outlines for at, thing in enumerate(_slots(outline.program))}
        self.tensors = [each for each in self.program.parameters if isinstance(each, ir.Buffer)]
        self.scalars = [each for each in self.program.parameters if not isinstance(each, ir.Buffer)]
        self.touched = {self.position[each] for outline in outlines for each in self._touched(outline)}
        self.written = {self.position[x] for each in outlines for x in self._touched(each) if x in each.written}
        self.definitions: list[str] = []
        self.runtimes: list[Path] = []
        self.objects: list[bytes] = []
        self.measures: list[str] = []  # for each variant, a function that lays out its workspaces and gives their bytes
        self.most_own = 1  # the largest `own` array of any variant: its workspaces and resident block counts

        body = [*self._checks()]
        for target, groups in variants.items():
            body += self._choice(target, groups)
        body.append(f"return tc_no_code(call, {self.c.text(self.targets)});")
        table = self.c.array("const tc_parameter", [self._parameter(each) for each in self.slots])
        fields = self.c.braces(self.c.text(name), len(self.program.parameters), len(self.slots), table)
        self.definitions.append(f"static const tc_program {symbol}_program = {fields};")
        self.definitions.append(function(f"static int {symbol}(tc_call *call)", body))

    def _touched(self, outline: Lowered) -> list[ir.Buffer]:
        return [each for each in outline.program.parameters if each in outline.touched]

    def _parameter(self, thing: ir.Buffer | ir.Var) -> str:
        dtype = thing.dtype if isinstance(thing, ir.Buffer) else ir.dtype_of(thing)
        c, at = self.c, self.position[thing]
        names = c.text(name_of(thing)), c.text(dtype)
        if isinstance(thing, ir.Buffer):
            code = _DLPACK_CODES.get(dtype) or _DLPACK_CODES[dtype.rstrip("0123456789")]
            kind = "TC_TENSOR" if at in self.touched else "TC_UNUSED_TENSOR"
            return c.braces(*names, kind, code, dtype.bits, len(thing.shape), 0, 0)
        if dtype.is_float:
            return c.braces(*names, "TC_FLOAT", 0, 0, 0, 0, 0)
        least = dtype.smallest if at < len(self.program.parameters) else 0
        is_pointer = least == -(2**63) and name_of(thing) not in self.program.numbers
        return c.braces(*names, "TC_INTEGER", int(is_pointer), 0, 0, least, min(dtype.largest, 2**63 - 1))

    def number_checks(self) -> Iterator[str]:
        for at, thing in enumerate(self.slots):
            if isinstance(thing, ir.Buffer):
                continue
            dtype, value = ir.dtype_of(thing), self.c.value(thing)
            if dtype in _NARROW_FLOATS:
                special = (np.array(dtype.convert(each), dtype.as_numpy()).tobytes() for each in (math.inf, math.nan))
                numbers = *_NARROW_FLOATS[dtype], *(int.from_bytes(each, "little") for each in special)
                yield f"{value} = tc_narrow({value}, {', '.join(map(str, numbers))});"
            elif dtype == ir.SCALE_TYPE:
                raise ArgumentError(
                    f"{self.name}: a scalar of type {dtype}, as {name_of(thing)} is, cannot be exported"
                )
            elif not dtype.is_float and (dtype != "uint64" or at >= len(self.program.parameters)):
                yield f"TC_TRY(tc_check_number(call, {at}));"

    def _checks(self) -> Iterator[str]:
        c, position = self.c, self.position
        yield from self.number_checks()
        if self.tensors:
            layouts = (f"[{position[each]}] = {c.braces(each.shape, each.element_strides)}" for each in self.tensors)
            yield from (*block("tc_layout layouts[] =", [f"{layout}," for layout in layouts])[:-1], "};")
            yield 'TC_TRY(tc_defined(call, "a size"));'
        for source in ir.size_sources(self.tensors, self.scalars):
            if not source.stands_alone:
                arguments = position[source.tensor], position[source.size], c.value(source.declared)
                yield "TC_TRY(tc_check_extent(call, {}, {}, {}));".format(*arguments)
        yield from (f"TC_TRY(tc_check_tensor(call, layouts, {position[each]}));" for each in self.tensors)

    def _choice(self, target: Target, groups: Mapping[Aliases, Sequence[Build]]) -> list[str]:
        """C that, if the device can run `target`, calls the first of its variants whose assumptions hold."""
        lines, position = [], self.position
        for aliases, builds in groups.items():
            used = {each: None for build in builds for each in self._touched(build.outline)}
            written, body = {each for build in builds for each in build.outline.written}, []
            for pair in itertools.combinations(used, 2):
                first, second = pair if pair[0] in written else pair[::-1]
                if first in written:
                    body.append(f"TC_TRY(tc_check_apart(call, layouts, {position[first]}, {position[second]}));")
            for build in builds:
                c, fits = self._variant(target, build)
                assumptions = dict(self._assumptions(c, build.outline))
                if build is builds[-1]:
                    refusal = 'if (!{}) return tc_with_numbers(call, TC_REFUSE("%s", {}));'
                    body += [refusal.format(test, c.text(rule)) for test, rule in assumptions.items()]
                    body.append(f"return {c.symbol}(call);")
                else:
                    body.append(f"if ({' && '.join(assumptions) or 1}) return {c.symbol}(call);")
            same = " && ".join(f"tc_same(call, layouts, {position[one]}, {position[other]})" for one, other in aliases)
            lines += block(f"if ({same})", body) if aliases else body
        return block(f"if ({fits})", lines)

    def _assumptions(self, c: Writer, outline: Lowered) -> Iterator[tuple[str, str]]:
        for buffer, size in outline.alignments.items():
            if buffer in self.position:  # a workspace is aligned for anything
                yield f"({c.value(buffer)} % {size} == 0)", f"{buffer.name} must be aligned to {size} bytes"
        for condition in outline.requires:
            yield f"tc_holds(call, {c.value(condition)})", f"{ir.format_expr(condition)} must hold, and does not"

    def _variant(self, target: Target, build: Build) -> tuple[Writer, str]:
        """Define the C function that launches `build`. Returns its writer, and a C test that the device can run it."""
        program = build.outline.program
        c, workspaces = _writer(f"{self.symbol}_{len(self.measures)}", program), program.workspaces
        own = [*workspaces, *(each.resident_blocks for each in program.kernels if each.resident_blocks is not None)]
        c = replace(c, places={**c.places, **{thing: f"own[{at}]" for at, thing in enumerate(own)}})
        code = build.module._host_code(c, build.outline, target, build.lowered)
        self.runtimes.append(code.runtime)
        self.objects += code.objects

        self.measures.append(measure := f"{c.symbol}_workspaces")
        reservations = [
            f"{c.value(w)} = tc_reserve(call, &total, {w.dtype.bits}, {len(w.shape)}, {c.array('int64_t', w.shape)});"
            for w in workspaces
        ]
        measuring = ["int64_t total = 0;", *(reservations or ["(void)call, (void)own;"]), "return total;"]
        body = [f"int64_t own[{len(own) or 1}], bytes = {measure}(call, own);"]
        body += ['TC_TRY(tc_defined(call, "the size of a workspace"));', "TC_TRY(tc_provide(call, bytes));"]
        body += [f"{c.value(each)} += (intptr_t)call->workspace;" for each in workspaces]
        self.definitions += code.definitions
        self.definitions.append(function(f"static int64_t {measure}(tc_call *call, int64_t *own)", measuring))
        self.definitions.append(function(f"static int {c.symbol}(tc_call *call)", [*body, *code.body]))
        self.most_own = max(self.most_own, len(own))
        return c, code.fits
