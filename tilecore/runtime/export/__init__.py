"""Writing kernels out, with a launcher in C, to be run where there is no tilecore."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ... import _RELEASE, ir
from ...errors import ArgumentError, ProgramError, TargetError
from ...ir._tvm import tvm_ffi
from ...lowered import Aliases, Lowered
from ...target import Target
from ..build import Build
from ..kernel import JITKernel
from ..plugins import TargetLike, registry
from . import entries
from .launcher import Launcher

__all__ = ["export_c", "export_library"]

Kernels = Mapping[str, JITKernel | Sequence[JITKernel]]
InPlace = Sequence[Sequence[str]]
_HERE = Path(__file__).parent


def export_library(
    kernels: Kernels, path: str | Path, *, targets: Sequence[TargetLike] = (), in_place: InPlace = ()
) -> None:
    """Write a shared library for `tvm_ffi.load_module`, with a function for each name. This needs a C compiler.

    `kernels` maps each name to a kernel, or to a list of kernels with the same parameters for different targets.
    `targets`, if given, replaces the kernels' own targets. Each item of `in_place` names parameters for which a call
    may pass one and the same tensor, as in `[("x", "out")]`.
    """
    if (path := Path(path)).suffix != ".so":
        raise ArgumentError(f"the name of a library must end in .so for tvm-ffi to load it, and {path.name} does not")
    launchers = _launchers(kernels, targets, in_place)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tilecore") as folder:
        text = _source(launchers, "#define _GNU_SOURCE", "from_tvm_ffi.h", map(entries.for_tvm_ffi, launchers))
        objects = {f"{at}.o": each for at, each in enumerate(x for launcher in launchers for x in launcher.objects)}
        shown = f"{{ global: {' '.join(f'__tvm_ffi_{name};' for name in kernels)} local: *; }};"
        for name, content in {"launcher.c": text.encode(), "shown": shown.encode(), **objects}.items():
            Path(folder, name).write_bytes(content)
        # tvm-ffi is not linked: its few functions are found in the process that loads the library, whichever release.
        command = [*shlex.split(os.environ.get("CC") or "cc"), "-O2", "-shared", "-fPIC", "-o", "made.so"]
        command += ["-I", tvm_ffi.libinfo.find_include_path(), "-I", tvm_ffi.libinfo.find_dlpack_include_path()]
        command += ["launcher.c", *objects, "-Wl,--version-script=shown", "-ldl", "-lpthread", "-lm"]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        except OSError as failure:
            raise TargetError(f"exporting a library takes a C compiler, as cc or named in CC: {failure}") from None
        if done.returncode:
            raise TargetError(f"{command[0]} could not build {path.name}:\n{done.stderr[:2000]}")
        Path(folder, "made.so").replace(path)  # a process that has the old file loaded keeps it


def export_c(kernels: Kernels, path: str | Path, *, targets: Sequence[TargetLike] = (), in_place: InPlace = ()) -> None:
    """Write NAME.c at `path`, and NAME.h beside it. They need only a C compiler and the CUDA driver.

    The other arguments are those of `export_library`.
    """
    if (path := Path(path)).suffix != ".c":
        raise ArgumentError(f"the name of a C file must end in .c, and {path.name} does not")
    name, launchers = _identifier(path.stem), _launchers(kernels, targets, in_place)
    if native := next((each for each in launchers if each.objects), None):
        raise TargetError(f"{native.name} has machine code for the host, which C cannot hold; export it as a library")
    error = f"const char *{name}_error(void) {{ return tc_message; }}"
    text = _source(launchers, f'#include "{name}.h"', "from_c.h", [*map(entries.for_c, launchers), error])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.with_suffix(".h").write_text(entries.header(name, launchers))


def _source(launchers: Sequence[Launcher], opening: str, caller: str, functions: Iterable[str]) -> str:
    rank = max([1, *(len(tensor.shape) for each in launchers for tensor in each.tensors)])
    runtimes = dict.fromkeys([_HERE / "launcher.h", _HERE / caller, *(x for each in launchers for x in each.runtimes)])
    parts = [f"/* Written by tilecore {_RELEASE}. */\n{opening}\n#define TC_MOST_RANK {rank}"]
    parts += [*(each.read_text().strip() for each in runtimes), *(x for each in launchers for x in each.definitions)]
    return "\n\n".join([*parts, *functions]) + "\n"


def _identifier(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ArgumentError(
            f"{name!r} cannot be a name in C; export under one of ASCII letters, digits and underscores"
        )
    return name


def _launchers(kernels: Kernels, targets: Sequence[TargetLike], in_place: InPlace) -> list[Launcher]:
    if not isinstance(kernels, Mapping) or not kernels:
        raise ArgumentError('give the kernels to export by name, as in {"gemm": kernel}')
    wanted = [registry().resolve(each) for each in ([targets] if isinstance(targets, str) else targets)]
    chosen = {_identifier(name): _by_target(name, each, wanted) for name, each in kernels.items()}
    programs = [kernel.prim_func for each in chosen.values() for kernel in each]
    for group in in_place:
        if isinstance(group, str) or not any(_sharing(program, group) for program in programs):
            rule = "two or more tensors of one kernel, with elements of one size and the same number of dimensions"
            raise ArgumentError(f'each of in_place must name {rule}, as in [("x", "out")]; {group!r} does not')
    return [
        Launcher(name, f"tc_kernel{at}", each[0].prim_func, {one.target: _variants(one, in_place) for one in each})
        for at, (name, each) in enumerate(chosen.items())
    ]


def _by_target(name: str, given: JITKernel | Sequence[JITKernel], wanted: Sequence[Target]) -> list[JITKernel]:
    """One kernel for each target, newest architecture first, since a device may also run the code of older ones."""
    kernels = list(given) if isinstance(given, list | tuple) and given else [given]
    found: dict[Target, JITKernel] = {}
    for kernel in kernels:
        if not isinstance(kernel, JITKernel):
            hint = "tilecore.compile makes one of a program, and its own .compile(...) of a jit function"
            raise ArgumentError(f"{name} is a {type(kernel).__name__}, not a compiled kernel; {hint}")
        if found.setdefault(kernel.target, kernel) is not kernel:
            raise ArgumentError(f"{name} has two kernels for {kernel.target.name}; give each its own name")
    first = next(iter(found.values()))
    again = partial(JITKernel, first.prim_func, pass_configs=first.pass_configs, compile_flags=first.compile_flags)
    return [
        found.get(target) or again(target=target)
        for target in sorted(dict.fromkeys(wanted) or found, key=lambda target: target.version, reverse=True)
    ]


def _sharing(program: ir.Program, names: Sequence[str]) -> list[ir.Buffer]:
    """The parameters of these names, if they can be one tensor."""
    tensors = [each for each in program.parameters if isinstance(each, ir.Buffer) and each.name in names]
    are_alike = len({(len(each.shape), each.dtype.bytes) for each in tensors}) == 1
    return tensors if are_alike and len(tensors) == len(names) > 1 else []


def _likely(outline: Lowered, target: Target) -> Iterator[ir.Irregularity]:
    """The irregularities that new tensors can have through size alone, so an odd sequence length keeps TMA in use."""
    required = {ir.key_of(each) for each in outline.requires}
    program = outline.program
    ragged: dict[object, tuple[ir.Buffer, ...]] = {}  # for each condition on rows, the tensors that have it
    tensors = [each for each in (*program.parameters, *program.workspaces) if isinstance(each, ir.Buffer)]
    for tensor in (each for each in tensors if each.strides is None):
        for key in required.intersection(map(ir.key_of, tensor.whole_rows(target.vector_bytes))):
            ragged[key] = (*ragged.get(key, ()), tensor)
    every = tuple(tensor for tensor in tensors if any(tensor in each for each in ragged.values()))
    yield from (ir.Irregularity(ragged=each) for each in ((), *ragged.values(), every))
    if any(ir.op_of(each) == "le" for each in outline.requires):
        yield from (ir.Irregularity(ragged=each, is_large=True) for each in ((), every))


def _variants(kernel: JITKernel, in_place: InPlace) -> dict[Aliases, list[Build]]:
    """The builds for likely calls, those for the calls that the kernel has met, and the one that assumes nothing."""
    outline, uses, met = kernel._ordinary.outline, kernel._uses, list(kernel._builds)
    groups = [[each for each in _sharing(kernel.prim_func, names) if each in uses.touched] for names in in_place]
    groups = [group for group in groups if len(group) > 1 and not uses.written.isdisjoint(group)]
    ways = [
        tuple((other, first) for first, *others in chosen for other in others)
        for count in range(len(groups) + 1)
        for chosen in itertools.combinations(groups, count)
        if len(set().union(*chosen)) == sum(map(len, chosen))
    ]
    variants = {}
    for aliases in sorted(dict.fromkeys(ways), key=len, reverse=True):
        kinds = [*_likely(outline, kernel.target), *(kind for kind, way in met if kind and set(way) == set(aliases))]
        ordered = sorted(dict.fromkeys(kinds), key=lambda kind: len(kind.unaligned) + len(kind.ragged) + kind.is_large)
        variants[aliases] = builds = [kernel._build(kind, aliases).with_current_lines() for kind in ordered]
        if builds[0].outline.alignments or builds[0].outline.requires:
            with suppress(ProgramError):  # the program itself may insist on them; a call that lacks them is refused
                builds.append(kernel._build(None, aliases).with_current_lines())
    return variants
