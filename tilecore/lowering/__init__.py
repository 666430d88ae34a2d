"""From tile IR to thread IR. `passes.py` lists the steps."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from .. import ir
from ..errors import InternalError, is_repeating
from ..lowered import Checked, Lowered, Note
from ..target import Options, Target
from .analysis.pressure import sees_its_threads, with_enough_threads
from .context import Context, MemoryPressure
from .ordering.memory import SharedMemoryExceeded
from .passes import PASSES
from .program.checks import with_checks
from .program.natives import for_target
from .program.unwritten import clear_unwritten_tiles
from .switches import WatchedOptions

__all__ = ["lower"]

_Launch = tuple[int, int]  # a kernel's number in the program, and 0 for itself or the number of one of its variants


def lower(
    program: ir.Program,
    target: Target,
    options: Options,
    hooks: Any,
    *,
    assume_ordinary: bool = True,
    fallbacks: tuple[tuple[str, ...], ...] = (),
) -> Lowered:
    """`fallbacks` has an entry for each kernel of the result, as in `Lowered`."""
    in_turn = iter(fallbacks)
    return _lower(program, target, options, hooks, assume_ordinary, lambda _: next(in_turn, ()))


def _lower(
    program: ir.Program,
    target: Target,
    options: Options,
    hooks: Any,
    assume_ordinary: bool,
    fallbacks_of: Callable[[_Launch], tuple[str, ...]],
) -> Lowered:
    launches: dict[_Launch, Context] = {}
    histories, notes, watched = [], list[Note](), WatchedOptions(**vars(options))
    is_first = assume_ordinary and program.irregularity == ir.Irregularity()
    for number, kernel in enumerate(program.kernels):
        # Only the first lowering of a program warns: a later one would repeat the same warnings.
        kernel = clear_unwritten_tiles(for_target(kernel, target), warns=is_first)
        if target.prefers_one_thread and kernel.threads <= target.max_threads and not sees_its_threads(kernel):
            kernel = replace(kernel, threads=min(kernel.threads, 1))
        new_context = partial(Context, program, kernel, target, watched, hooks, assume_ordinary)
        own, history = _lower_kernel(new_context(fallbacks=fallbacks_of((number, 0))))
        launches[number, 0] = own
        histories.append(_launched_if([ir.make("not", each.condition) for each in own.variants], history))
        for n, variant in enumerate(own.variants, 1):
            context = new_context(fallbacks=fallbacks_of((number, n)), variant=variant)
            launches[number, n], history = _lower_kernel(context)
            histories.append(_launched_if([variant.condition], history, name=f"{variant.name}_{kernel.name}"))
        notes += _notes(own, {each.name: launches[number, n] for n, each in enumerate(own.variants, 1)})
    contexts = launches.values()
    if is_first:
        watched.warn_of_misspellings()
    workspaces = (*program.workspaces, *dict.fromkeys(each for context in contexts for each in context.workspaces))
    steps = [replace(program, kernels=tuple(h[name] for h in histories), workspaces=workspaces) for name in PASSES]
    bodies = [stmt for kernel in steps[-1].kernels for stmt in kernel.body]
    alignments: dict[ir.Buffer, int] = {}
    for tensor, size in (item for context in contexts for item in context.alignments.items()):
        alignments[tensor] = max(size, alignments.get(tensor, 1))
    lowered = Lowered(
        program=steps[-1],
        alignments=alignments,
        requires=tuple(each for context in contexts for each in context.requirements),
        touched=frozenset(buffer.root for buffer in ir.buffers_in(bodies) if buffer.scope == "global"),
        written=frozenset(root for root in ir.roots_written(bodies) if root.scope == "global"),
        notes=(*notes, *watched.notes()),
        history=tuple(zip(PASSES, steps, strict=True)),
        layouts={fragment: layout for context in contexts for fragment, layout in context.layouts.items()},
        fallbacks=tuple(context.fallbacks for context in contexts),
        open_fallbacks=tuple(frozenset(context.open_fallbacks) for context in contexts),
    )
    return replace(lowered, checked=partial(_lower_with_checks, program, launches, options, lowered))


def _notes(own: Context, variants: dict[str, Context]) -> Iterator[Note]:
    """A kernel's notes, and then each one that only its variants have, once, with the names of those."""
    yield from own.notes
    said = {replace(note, waste=0) for note in own.notes}
    makers: dict[Note, dict[str, int]] = defaultdict(dict)
    for name, context in variants.items():
        for note in context.notes:
            makers[replace(note, waste=0)][name] = note.waste
    for note, wastes in makers.items():
        if note not in said:
            yield replace(note, text=f"in {', '.join(wastes)}: {note.text}", waste=max(wastes.values()))


def _launched_if(conditions: list[ir.Expr], history: dict[str, ir.Kernel], **changes: Any) -> dict[str, ir.Kernel]:
    """The history, with a final kernel whose grid is empty unless all the conditions hold."""
    if not conditions:
        return history
    last, kernel = next(reversed(history.items()))
    x, y, z = kernel.grid
    x = ir.make("select", ir.all_of(conditions), x, ir.const(0, ir.dtype_of(x)))
    return history | {last: replace(kernel, grid=(x, y, z), **changes)}


def _lower_with_checks(
    program: ir.Program, launches: dict[_Launch, Context], options: Options, plain: Lowered, strict: bool
) -> Checked | None:
    subjects: list[tuple[ir.Buffer, int]] = []
    kernels = []
    for number, kernel in enumerate(program.kernels):
        context = launches[number, 0]
        kernels.append(with_checks(for_target(kernel, context.target), context.facts(kernel), strict, subjects))
    if not subjects:
        return None
    if strict:  # each block then computes exactly one tile of the grid, and nothing is prefetched
        options = replace(options, disabled=options.disabled | {"schedules"})
    # Not by position, since a kernel with checks may not have the variants that it has without them.
    taken = {launch: each.fallbacks for launch, each in launches.items()}

    def again(assume_ordinary: bool) -> Lowered:
        checked = replace(program, kernels=tuple(kernels))
        return _lower(checked, context.target, options, context._hooks, assume_ordinary, lambda at: taken.get(at, ()))

    token = is_repeating.set(True)
    try:
        lowered = again(context.ordinary)
        is_aligned = all(size <= plain.alignments.get(tensor, 1) for tensor, size in lowered.alignments.items())
        if not is_aligned or not {*map(ir.key_of, lowered.requires)} <= {*map(ir.key_of, plain.requires)}:
            lowered = again(assume_ordinary=False)
    finally:
        is_repeating.reset(token)
    return Checked(lowered.program, tuple(subjects))


def _lower_kernel(first: Context) -> tuple[Context, dict[str, ir.Kernel]]:
    for context in _attempts(first):
        kernel, history, verified = context.source, {}, None
        try:
            for name, step in PASSES.items():
                history[name] = kernel = step(kernel, context)
                if os.environ.get("TILECORE_VERIFY") == "1" and not _is_unchanged(kernel, verified):
                    _verify(verified := kernel, name, context)
        except SharedMemoryExceeded:
            if context.memory_pressure is MemoryPressure.EVICT:
                raise
        else:
            break
    return context, history


def _is_unchanged(kernel: ir.Kernel, before: ir.Kernel | None) -> bool:
    others = (value is getattr(before, name) for name, value in vars(kernel).items() if name != "body")
    return before is not None and kernel.body == before.body and all(others)


def _verify(kernel: ir.Kernel, after: str, context: Context) -> None:
    workspaces = (*context.program.workspaces, *context.workspaces)
    try:
        ir.verify(replace(context.program, kernels=(kernel,), workspaces=workspaces))
    except InternalError as failure:
        raise InternalError(f"after {after}, {failure.args[0]}") from None


def _attempts(context: Context) -> Iterator[Context]:
    """Contexts to try in turn, using ever less shared memory, so that none added for speed gets a program refused."""

    def afresh(source: ir.Kernel, options: Options, pressure: MemoryPressure) -> Context:
        setting = context.target, options, context._hooks, context.ordinary
        return Context(context.program, source, *setting, pressure, context.fallbacks, context.variant)

    traced = context.source  # saved here, since a pass may replace `context.source`

    def attempt(why: str, pressure: MemoryPressure, *disabled: str, source: ir.Kernel = traced) -> Context:
        fresh = afresh(source, replace(context.options, disabled=context.options.disabled | set(disabled)), pressure)
        fresh.note("memory", f"to fit shared memory, {why}", source.location)
        return fresh

    def capped(body: ir.Body, most: int) -> ir.Body:
        inner = (ir.map_bodies(stmt, lambda each: capped(each, most)) for stmt in body)
        return tuple(replace(s, stages=min(s.stages, most)) if isinstance(s, ir.For) else s for s in inner)

    if (wider := with_enough_threads(context)) is not traced:
        text = f"the kernel has {wider.threads} threads, since its fragments do not fit the registers of fewer"
        for pressure in MemoryPressure.NONE, MemoryPressure.NO_EXTRAS:
            first = afresh(wider, context.options, pressure)
            first.note("registers", text, wider.location)
            yield first
    yield context
    yield attempt("loops have no more stages than they ask for", MemoryPressure.NO_EXTRAS)
    stages = max((stmt.stages for stmt in ir.find(traced.body, ir.For)), default=0)
    for most in range(min(stages, 8), 0, -1):
        source = replace(traced, body=capped(traced.body, most))
        yield attempt(f"loops have at most {most} stages", MemoryPressure.SHORT_LIVES, source=source)
    yield attempt("nothing is pipelined", MemoryPressure.SHORT_LIVES, "schedules")
    yield attempt(
        "only portable strategies are used", MemoryPressure.EVICT, "schedules", "tensor_cores", "copy_strategies"
    )
