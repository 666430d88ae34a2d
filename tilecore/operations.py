"""The plugin API for `T.` operations of an architecture's own, which the hook `tilecore_operations` supplies.

An operation is a plain function that runs while the user's program is traced. It turns its arguments into IR with the
functions here, and records statements with `emit`. The target is not known yet, so `native` says what each gets.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from . import ir
from .language._arrays import Array, as_element
from .language._build import allocate
from .language._copies import paired
from .language._products import traced_product as product
from .language._threads import Pointer
from .language._trace import here, in_kernel, launch, mistake, whole_block
from .language._values import INT32, as_index, convert, static_int
from .language._values import condition as _condition
from .language._values import wrap as value
from .language.layouts import Fragment

__all__ = [
    "barrier", "cluster_size", "condition", "copy", "emit", "index", "mistake", "native", "new_barriers", "pointer",
    "product", "start_early", "static_int", "value",
]  # fmt: skip


def emit(*body: ir.Stmt) -> None:
    """Record statements at the user's line."""
    trace, location = in_kernel(), here()

    def located(stmt: ir.Stmt) -> ir.Stmt:
        return ir.map_bodies(replace(stmt, location=stmt.location or location), lambda inner: map(located, inner))

    for stmt in body:
        trace.add(located(stmt))


def native(name: str, feature: str, body: Iterable[ir.Stmt], otherwise: Iterable[ir.Stmt] | None = None) -> None:
    """Record `body` for targets with the feature. Others run `otherwise` or, if that is None, refuse the program."""
    in_kernel(name)
    body = tuple(body)
    if any(isinstance(stmt, ir.Copy | ir.Gemm | ir.Barrier | ir.Budget) for stmt in ir.walk(body)):
        whole_block(name)
    emit(ir.Native(name, feature, body, tuple(otherwise or ()), otherwise is not None))


def index(given: Any, what: str) -> ir.Expr:
    """An integer argument, as an int32 that keeps its present value."""
    return convert(as_index(given, what), INT32).held().use()


def condition(given: Any) -> ir.Expr:
    return _condition(given).held().use()


def pointer(given: Any, mode: ir.Mode, what: str) -> ir.Ref:
    """What `T.access_ptr` gave, or an element, or the first of a buffer."""
    place = given.place if isinstance(given, Pointer) else as_element(given, what)
    return ir.Ref(place.array.use(), tuple(each.held().use() for each in place.indices), mode)


def copy(src: Any, dst: Any, name: str, loop_layout: Any = None) -> ir.Copy:
    """The `T.copy` of these operands, not yet recorded. `loop_layout` is a `T.Fragment` of the copy's shape."""
    whole_block(name)
    source, target = paired(src, dst, name)
    found = ir.Copy(source.region(name), target.region(name))
    if loop_layout is None:
        return found
    if not isinstance(loop_layout, Fragment):
        raise mistake(f"loop_layout must be a T.Fragment, not a {type(loop_layout).__name__}")
    return replace(found, thread_map=loop_layout.for_box(found.src.shape, f"what {name} copies"))


def new_barriers(counts: Sequence[int], name: str) -> Array:
    """An array of barrier objects, one for each count of arrivals."""
    array = allocate((len(counts),), ir.dtype("uint64"), "shared")
    whole_block(name).annotations.barriers[array.buffer] = tuple(counts)
    return array


def barrier(given: Any, name: str) -> ir.Ref:
    """An element of what `new_barriers` gave, or the first of the whole array."""
    found = pointer(given, "", f"the barrier of {name}")
    if found.buffer not in in_kernel(name).annotations.barriers:
        raise mistake(f"the barrier of {name} must come from T.alloc_barrier, and {found.buffer.name} does not")
    return found


def cluster_size() -> int:
    """How many blocks each cluster of the kernel has."""
    return launch().cluster_size


def start_early() -> None:
    """Let the kernel be launched before the one before it on the stream has ended."""
    in_kernel().annotations.starts_early = True
