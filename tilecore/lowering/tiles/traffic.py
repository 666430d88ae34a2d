"""Foresees a parallel loop's accesses to memory, by vectorising one thread's run of its iterations on trial.

A long run suits accesses that become vectors. One that stays scalar is then strided across the warp, and costs up to
sixteen times what it would if neighbouring threads took neighbouring iterations.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace

import numpy as np

from ... import ir
from ...layout.choose import Traffic, vector_widths
from ...layout.problem import is_in_memory, memory_accesses, usage_of
from ...layout.shared import flatten
from ...layout.sites import loop_of, trips_of
from ..analysis.masks import without_masks
from ..build import rewrite_knowing
from ..context import Context, raw_addresses_in
from ..redirect import key_of_place
from .vectorize import Vectorizer

_SAMPLED_RUNS = np.arange(4)
_LONG_ROW = 4096  # assumed of a dynamic stride


def traffic_of(loop: ir.Parallel, axis: int, run: int, facts: ir.Facts, context: Context) -> list[Traffic]:
    """The loop's accesses, if each thread takes `run` consecutive iterations along `axis`."""
    if run == 1 or context.target.warp_size == 1 or not context.options.allows("short_runs"):
        return []
    if found := without_masks(loop, facts):
        loop = found[1]  # what most tiles run
    position = {each: ir.var(ir.name_of(each), ir.dtype_of(each)) for each in loop.vars}
    along, number = loop.vars[axis], position[loop.vars[axis]]
    for each, extent in zip(position.values(), loop.extents, strict=True):
        # A lone run's number would be simplified away, and with it the step to the next thread's run.
        facts.bind_range(each, (2 if ir.value_of(extent) == run else extent // run) if each is number else extent)
    lane = ir.var("v")
    each_lane = ir.substitute_in(loop.body, position | {along: number * run + lane})
    lanes = [ir.For(lane, ir.const(run), each_lane, "vectorized")]
    trial = copy.copy(context)
    trial.alignments, trial.narrow, trial.requires = {}, {}, []
    written = ir.roots_written(loop.body)
    body = Vectorizer(facts, written, set(position.values()), trial).rewrite(lanes)
    has_fragments = any(each.scope == "fragment" for each in ir.buffers_in(loop.body))
    distinct: dict[Hashable, Traffic] = {}
    for buffer, indices, writes, count, trips in _instructions(body):
        size, step = buffer.dtype.bits / 8, _step(buffer, indices, number)
        if buffer.scope == "shared" and buffer.root not in written and step == run:
            # The assembler joins such loads by itself, as far as they are aligned.
            start = facts.simplify(ir.substitute(flatten(indices, buffer.shape), {lane: 0}))
            joined = math.gcd(run, int(context.target.vector_bytes / size), facts.greatest_factor(start))
            count, trips = joined, max(count * trips // joined, 1)
        # `Usage.run` has weighed whole vectors of a row, but for their banks. Those are not worth a fragment's layout.
        is_whole = step == run and count * size >= min(run * size, context.target.vector_bytes)
        step = 0 if is_whole and (buffer.scope == "global" or has_fragments) else step
        traffic = Traffic(buffer.scope == "global", writes, size * count * trips / run, size * step / run, size * count)
        distinct[key_of_place(buffer, indices), writes] = traffic
    return list(distinct.values())


def _instructions(
    body: ir.Body, loops: tuple[ir.For, ...] = ()
) -> Iterator[tuple[ir.Buffer, tuple[ir.Expr, ...], bool, int, int]]:
    """Yields (buffer, indices, writes, elements at a time, trips). An `else` is left out: it may be an edge's code."""
    for stmt in body:
        found = [(each.buffer, each.indices or (), each.writes) for each in ir.own_accesses(stmt) if is_in_memory(each)]
        if isinstance(stmt, ir.Move):
            found += [(s.buffer, s.indices, s is stmt.dst) for s in (stmt.src, stmt.dst) if s.buffer.scope != "local"]
        for buffer, indices, writes in found:
            # The assembler loads an element once for all the trips that share it.
            trips = math.prod(trips_of(each) for each in loops if each.var in ir.free_vars_of_all(indices))
            yield buffer, indices, writes, stmt.count if isinstance(stmt, ir.Move) else 1, trips
        for inner in ir.bodies_of(stmt)[:1]:
            yield from _instructions(inner, (*loops, stmt) if isinstance(stmt, ir.For) else loops)


def _step(buffer: ir.Buffer, indices: tuple[ir.Expr, ...], number: ir.Var) -> float:
    """The usual distance in elements from one run's access to the next one's. Loaded indices count as the same."""
    offsets, values = np.zeros(len(_SAMPLED_RUNS)), defaultdict(np.int64, {number: _SAMPLED_RUNS})
    for index, stride in zip(indices, buffer.element_strides, strict=True):
        index = ir.map_loads(index, lambda loaded, _: ir.var(loaded.name, loaded.dtype))
        if ir.is_index_arithmetic(index):
            with np.errstate(divide="ignore"):
                offsets += ir.evaluate(index, values) * (ir.value_of(stride) or _LONG_ROW)
    return float(np.median(abs(np.diff(offsets))))


def traffic_with_fragments(body: ir.Body, units: Collection[ir.Stmt], context: Context) -> dict[ir.Stmt, list[Traffic]]:
    """The traffic of each loop or copy among `units` that will get a layout."""
    found: dict[ir.Stmt, list[Traffic]] = {}
    trial, facts = copy.copy(context), context.facts()
    trial.raw_addresses = raw_addresses_in(replace(context.source, body=body))

    def visit(stmt: ir.Stmt) -> ir.Body | None:
        if not isinstance(stmt, ir.Parallel | ir.Copy):
            return None
        if stmt in units and any(each.scope == "fragment" for each in ir.buffers_in([stmt])):
            loop = loop_of(stmt) if isinstance(stmt, ir.Copy) else stmt
            usage = usage_of(loop, context.target)
            if loop.vars and memory_accesses(loop.body) and isinstance(extent := loop.extents[usage.axis], int):
                found[stmt] = traffic_of(loop, usage.axis, vector_widths(extent, usage.run)[0], facts, trial)
        return (stmt,)

    rewrite_knowing(body, facts, visit)
    return found
