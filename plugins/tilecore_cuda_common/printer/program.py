"""A whole program: its device functions, the user's own code, and its kernels."""

from __future__ import annotations

import re

from tilecore import ir
from tilecore.backend import IntrinsicLookup
from tilecore.target import Options, Target

from ..helpers import memory
from ..helpers.library import Library
from .kernel import KernelPrinter
from .names import RESERVED, Names
from .source import Line, Source

# NVRTC has no <stdint.h>, and code written for nvcc takes it for granted.
_INTEGER_TYPES = """\
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t;
typedef unsigned uint32_t; typedef unsigned long uint64_t;"""
# A reference needs no more than this, which agrees with <cuda.h> if the code has that too.
_TENSOR_MAP = "typedef struct CUtensorMap_st CUtensorMap;"
_HEADERS = {r"\b(__)?half2?\b|__float2half": "cuda_fp16.h", r"nv_bfloat16|__float2bfloat16": "cuda_bf16.h"}


def print_program(
    program: ir.Program, target: Target, options: Options, intrinsics: IntrinsicLookup, is_emulated: bool = False
) -> Source:
    user_code = "\n\n".join(program.sources)
    macros = re.findall(r"#\s*define\s+(\w+)(\(?)", user_code)
    user_code += "".join(f"\n#undef {name}" for name, takes_arguments in macros if not takes_arguments)
    reserved = {*RESERVED, *(name for name, _ in macros)}
    # Which functions are used is known only afterwards. If a variable hides one, which is rare, print again.
    while True:
        library = Library(target, options, intrinsics, is_emulated)
        source, given = _print(program, user_code, library, reserved)
        hidden = given.intersection(function.name for function in library.functions)
        if not hidden:
            return source
        reserved |= hidden


def _print(program: ir.Program, user_code: str, library: Library, reserved: set[str]) -> tuple[Source, set[str]]:
    library.use(memory.BASICS)
    kernel_names = Names(reserved | set(re.findall(r"\w+", user_code)))
    lines: list[Line] = []
    called: dict[str, None] = {}
    kernels, given = [], set()
    for kernel in program.kernels:
        name = kernel_names.define(kernel, f"{kernel.name.removesuffix('_kernel')[:40]}_kernel")
        printer = KernelPrinter(library, Names(reserved), kernel)
        text, printed = printer.run(name)
        lines += text
        kernels.append(printed)
        given |= printer.names.given | {name}
        called |= printer.called

    functions = [function.device for function in library.functions if function.device]
    whole = _whole_text(functions, user_code, "\n".join(line.text for line in lines))
    return Source(whole, tuple(lines), tuple(kernels), tuple(library.functions), tuple(called), user_code), given


def _whole_text(functions: list[str], user_code: str, kernels: str) -> str:
    if not user_code:
        return "\n\n".join([*functions, kernels])
    includes = [text for text in functions if text.startswith("#include")]
    includes += [f"#include <{header}>" for sign, header in _HEADERS.items() if re.search(sign, user_code)]
    # The user's code may have a `bf16` or a `store` of its own, and macros that would spoil what follows them.
    ours = ["namespace generated {", *(text for text in functions if text not in includes), "}"]
    theirs = [*dict.fromkeys(includes), _INTEGER_TYPES, *[_TENSOR_MAP] * ("CUtensorMap" in user_code), user_code]
    return "\n\n".join([*ours, *theirs, "namespace generated {", kernels, "}\n"])
