"""The compiled kernel."""

from __future__ import annotations

import copy
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from .. import ir
from .._compat.callbacks import rewriter
from .._compat.kernels import TileLangKernel
from ..backend import Launcher
from ..emulated_runs import emulation
from ..errors import ArgumentError, TilecoreError
from ..forking import fork_safe
from ..lowered import Aliases
from . import custom_op, pickles
from .arguments import Completer, Signature, aliases_in, unmet_assumption
from .build import Build
from .explain import explain
from .irregularity import describe, irregularity_of
from .options import parse_options
from .plugins import TargetLike, registry
from .tensors import KernelParam, Values
from .traceable import Traceable, outside_graphs
from .uses import Uses

if TYPE_CHECKING:
    from ..layout.picture import Picture
    from ..profiler import Profiler, TensorSupplyType

log = logging.getLogger("tilecore")
_REGULAR = ir.Irregularity()


class JITKernel(TileLangKernel, Traceable):
    """A compiled program. Call it with its inputs in order; it returns its outputs. `tilecore.compile` makes one."""

    @outside_graphs
    def __init__(
        self,
        func: ir.Program,
        out_idx: int | Sequence[int] | None = None,
        execution_backend: str | None = None,
        target: TargetLike = None,
        target_host: object = None,
        verbose: bool | None = None,
        pass_configs: Mapping[str, Any] | None = None,
        compile_flags: str | Sequence[str] | None = None,
    ) -> None:
        if not isinstance(func, ir.Program):
            hint = "call its own .compile(...)" if hasattr(func, "get_tir") else "pass a @T.prim_func function"
            raise ArgumentError(f"cannot compile a {type(func).__name__}; {hint}")
        self.prim_func = func
        self._registry = registry()
        self.target = self._registry.resolve(target)
        self._backend = self._registry.backends[self.target.backend]
        self._options, self._without_effect = parse_options(pass_configs, compile_flags, func)
        if rewrite := rewriter(self.target):
            self._options = replace(self._options, rewrite_source=rewrite)
        self.execution_backend, self.compile_flags = execution_backend, copy.copy(compile_flags)
        self.pass_configs = None if pass_configs is None else dict(pass_configs)
        self._signature = Signature(func, out_idx)
        self._asked = {"out_idx": out_idx, "target": target}
        self._ordinary = Build(func, self.target, self._options, self._registry, assume_ordinary=True)
        self._cache_key = self._ordinary.key
        self._take_handle(func.name, f"{self._cache_key}{self.out_idx}" if self._ordinary.is_kept else None)
        self._builds: dict[tuple[ir.Irregularity | None, Aliases], Build] = {(_REGULAR, ()): self._ordinary}
        self._lock = fork_safe(threading.Lock())
        # The back end's launchers, one for each kind of call seen so far. The commonest case is tried without a loop.
        self._launch: Launcher | None = None
        self._shortcuts: list[tuple[Completer, Launcher]] = []
        self._kinds_seen: set[tuple[Any, ...]] = set()
        if verbose:
            print(self.explain())

    def __call__(self, *arguments: Any) -> Any:
        if is_dynamo_compiling():
            return self._call_in_graph(arguments, {})
        if (launch := self._launch) is not None and launch(*arguments):
            return None
        for complete, launch in self._shortcuts:
            if (everything := complete(arguments)) and launch(*everything):
                return self._signature.results(everything)
        if (tensors := self._signature.from_dlpack(arguments)) is not None:
            return self(*tensors)
        return self._call_checked(arguments)

    def _call_checked(self, arguments: Sequence[Any]) -> Any:
        tried = []
        signature = self._signature_of(self._ordinary)
        values, device = signature.bind(arguments, self._ordinary.outline, lambda: self.device)
        aliases = aliases_in(self._uses, values)
        for build in self._builds_for(values, aliases):
            if build is not self._ordinary:
                signature = self._signature_of(build)
                values, device = signature.bind(arguments, build.outline, lambda: self.device)
            everything = list(arguments)
            for at in signature.allocated:
                everything.insert(at, values[signature.everything[at]])
            tried.append((build, everything))
            if not (problem := unmet_assumption(build.outline, values)):
                break
        else:
            raise signature.error(str(problem))
        signature.check_grids(build.outline, values, self.target)
        if self._backend.emulates(self.target, device):
            emulation.record(self.target.name)
        build.module.run(values, device)
        if any(isinstance(argument, torch.Tensor) for argument in arguments):  # else the next call's device may differ
            # A general build would accept ordinary calls too, so the ordinary build's launcher is always tried first.
            for each, example in tried:
                self._add_shortcut(each, example, device, is_ordinary=each is tried[0][0])
        return signature.results(everything)

    def _builds_for(self, values: Values, aliases: Aliases) -> Iterator[Build]:
        """The builds to try for a call. Each assumes less than the one before, and is compiled only when needed."""
        yield (ordinary := self._build(_REGULAR, aliases))
        if (irregularity := irregularity_of(values, ordinary.outline, self.target)) != _REGULAR:
            yield self._build(irregularity, aliases)
        yield self._build(None, aliases)

    def _build(self, irregularity: ir.Irregularity | None, aliases: Aliases) -> Build:
        """The build for this kind of call, compiled on first use. An `irregularity` of None assumes nothing."""
        with self._lock:
            if (kind := (irregularity, aliases)) not in self._builds:
                program = replace(self.prim_func, irregularity=irregularity or _REGULAR)
                setting = self.target, self._options, self._registry
                self._builds[kind] = Build(program, *setting, irregularity is not None, aliases)
            return self._builds[kind]

    def _signature_of(self, build: Build) -> Signature:
        """The signature to call `build` with, which differs from the kernel's if lowering added workspaces."""
        program = build.outline.program
        if program.workspaces == self.prim_func.workspaces:
            return self._signature
        return Signature(program, None if program.outputs else self.out_idx, self.prim_func)

    def _add_shortcut(self, build: Build, example: Sequence[Any], device: torch.device, is_ordinary: bool) -> None:
        if build.outline.aliases and not build.module.checks_aliases:
            return
        kind = (build, device, *((type(value), getattr(value, "dtype", None)) for value in example))
        with self._lock:
            if kind not in self._kinds_seen:
                self._kinds_seen.add(kind)
                if launch := build.module.launcher(example, device):
                    signature = self._signature_of(build)
                    if is_ordinary and self._launch is None and not signature.allocated:
                        self._launch = launch
                    else:
                        self._shortcuts.append((signature.completer(device, example), launch))

    @cached_property
    def _uses(self) -> Uses:
        return Uses(self.prim_func, self._ordinary.outline)

    def __reduce__(self) -> tuple[Any, ...]:
        options = {"pass_configs": self.pass_configs, "compile_flags": self.compile_flags}
        return pickles.of_kernel(self, self._asked | options)

    def __repr__(self) -> str:
        return f"<JITKernel {self.prim_func.name} for {self.target.name}>"

    @property
    def out_idx(self) -> list[int]:
        """The positions of the parameters that a call allocates, in the order in which it returns them."""
        return list(self._signature.outputs)

    @property
    def params(self) -> list[KernelParam]:
        """The program's parameters, outputs included."""
        return [KernelParam(parameter, self.device) for parameter in self.prim_func.parameters]

    @property
    def device(self) -> torch.device:
        """Where this kernel's tensors belong: on the GPU if there is one that can run it, else on the CPU."""
        return self._backend.device(self.target)

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The generated source. There is no host code, so `kernel_only` changes nothing."""
        return self._ordinary.with_current_lines().module.source

    def _launches(self) -> tuple[ir.Kernel, ...]:
        return self._ordinary.outline.program.kernels

    def get_ptx(self) -> str:
        return self._ordinary.with_current_lines().module.listing("ptx")

    def get_sass(self) -> str:
        """The SASS listing. Needs nvdisasm or cuobjdump on PATH, or the program that TILECORE_NVDISASM names."""
        return self._ordinary.with_current_lines().module.listing("sass")

    def export_cubin(self, path: str | Path) -> None:
        """Write the cubin, for a launcher of your own. It assumes aligned tensors and rows, and 32-bit offsets."""
        cubin = self._ordinary.with_current_lines().module.binary()
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(cubin)

    def export_library(self, kernel_file: str | Path, *, name: str | None = None, **options: Any) -> None:
        """`tilecore.export_library` for this kernel alone. The function has the program's name, unless one is given."""
        from .export import export_library

        export_library({name or self.prim_func.name: self}, kernel_file, **options)

    def export_c(self, folder: str | Path, *, name: str | None = None, **options: Any) -> None:
        """`tilecore.export_c` for this kernel alone: NAME.h and NAME.c, by default with the program's name."""
        from .export import export_c

        name = name or self.prim_func.name
        export_c({name: self}, Path(folder, f"{name}.c"), **options)

    def draw_layout(self, fragment: str) -> Picture:
        """Which thread holds each element of the fragment of that name, as SVG that a notebook shows."""
        from ..layout.picture import draw

        layouts = {buffer.name: layout for buffer, layout in reversed([*self._ordinary.lowered().layouts.items()])}
        if fragment not in layouts:
            raise ArgumentError(
                f"no fragment in registers is named {fragment!r}; they are: {', '.join(sorted(layouts))}"
            )
        return draw(fragment, layouts[fragment], self.target.warp_size)

    def get_ir(self, after: str | None = None) -> str:
        """The program as text after the pass of that name, or after the last. "trace" gives it before any."""
        lowered = self._ordinary.lowered()
        stages = {"trace": self.prim_func, **dict(lowered.history)}
        if after is not None and after not in stages:
            raise ArgumentError(f"there is no pass {after!r}; the passes are {', '.join(stages)}")
        return ir.format_program(lowered.program if after is None else stages[after])

    def explain(self) -> str:
        """A report of what the compiler chose for each source line and why, and of the resources each kernel uses."""
        with self._lock:
            others = [
                describe(kind) if kind else "nothing can be assumed" for kind, _ in self._builds if kind != _REGULAR
            ]
        resources = self._ordinary.module.resources()
        return explain(self._ordinary.outline, self.target, resources, self._without_effect, others)

    def as_custom_op(self, name: str, backward: Callable[..., Any] | None = None) -> Any:
        """Register the kernel as the torch operator "library::operator", which `torch.compile` can trace.

        `backward` takes the inputs, the outputs and the outputs' gradients, and returns a gradient for each
        floating-point input tensor. It is a function of torch operators, or a kernel, which may leave out the outputs.
        """
        signature = self._signature
        least, takes_outputs = len(signature.inputs) + len(signature.outputs), True
        if backward is not None and not self._uses.written.isdisjoint(signature.inputs):
            raise signature.error("an operator that writes to its inputs cannot have a backward")
        if isinstance(backward, JITKernel):
            if (count := len(backward._signature.inputs)) not in (least, least + len(signature.outputs)):
                expected = "the inputs, perhaps the outputs, and the outputs' gradients"
                raise signature.error(f"its backward kernel must take {expected}, not {count} arguments")
            backward, takes_outputs = backward.as_custom_op(f"{name}_backward"), count > least
        operator = custom_op.define(name, self, signature)
        if backward is not None:
            custom_op.add_backward(operator, signature, backward, takes_outputs)
        return operator

    def get_profiler(self, tensor_supply_type: TensorSupplyType | None = None) -> Profiler:
        """Return a `Profiler`, which checks and times this kernel on generated inputs."""
        from ..profiler import Profiler, TensorSupplyType

        return Profiler(self, tensor_supply_type or TensorSupplyType.Auto)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        """Call the kernel, or `func`, on generated inputs."""
        return self.get_profiler().run_once(func)


def compile(
    func: ir.Program,
    out_idx: int | Sequence[int] | None = None,
    execution_backend: str | None = None,
    target: TargetLike = None,
    target_host: object = None,
    verbose: bool | None = None,
    pass_configs: Mapping[str, Any] | None = None,
    compile_flags: str | Sequence[str] | None = None,
) -> JITKernel:
    """Compile a `@T.prim_func` into a callable kernel. This needs no GPU.

    `out_idx` lists the positions of the outputs: a call omits those parameters, and they are allocated and returned.
    `target` is a name such as "sm_90"; by default it is TILECORE_TARGET, or else the GPU present. `verbose` prints
    `explain()`. `execution_backend` and `target_host` are accepted for compatibility with TileLang, and have no effect.
    """
    return JITKernel(func, out_idx, execution_backend, target, target_host, verbose, pass_configs, compile_flags)


def par_compile(
    funcs: Iterable[ir.Program],
    out_idx: int | Sequence[int] | None = None,
    execution_backend: str | None = None,
    target: TargetLike = None,
    target_host: object = None,
    verbose: bool | None = None,
    pass_configs: Mapping[str, Any] | None = None,
    compile_flags: str | Sequence[str] | None = None,
    num_workers: int | None = None,
    ignore_error: bool = False,
    executor: str = "thread",
) -> list[JITKernel | None]:
    """`compile` for each program, always in threads. With `ignore_error`, one that fails is logged and gives None."""
    options = out_idx, execution_backend, target, target_host, verbose, pass_configs, compile_flags
    return compile_in_threads(lambda func: compile(func, *options), list(funcs), num_workers, ignore_error)


def compile_in_threads(
    build: Callable[[Any], JITKernel], jobs: Sequence[Any], num_workers: int | None, ignore_error: bool
) -> list[JITKernel | None]:
    def attempt(number: int) -> JITKernel | None:
        try:
            return build(jobs[number])
        except TilecoreError as failure:
            if not ignore_error:
                raise
            log.warning("program %d of %d did not compile: %s", number + 1, len(jobs), failure)
            return None

    with ThreadPoolExecutor(num_workers) as pool:
        return list(pool.map(attempt, range(len(jobs))))
