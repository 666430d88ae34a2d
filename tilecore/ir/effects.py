"""What statements read and write. Barrier placement, pipelining and storage reuse all depend on this."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from .buffers import Buffer, HiddenParameter, Mode, Ref, Region
from .expr import Expr, buffer_of, loads_in, operands, value_of
from .stmt import Arrive, Atomic, Await, Barrier, Body, Call, Copy, Declare, For, Gemm, Reduce, Stmt, Store, Wait, While
from .walk import exprs_of, find, find_operands, operands_of, walk


@dataclass(frozen=True, eq=False)
class Access:
    """One access to a buffer: to the element `indices` if given, else to `region` if given, else to any part."""

    buffer: Buffer
    mode: Mode
    indices: tuple[Expr, ...] | None = None
    region: Region | None = None
    atomic: bool = False
    commutes_as: str = ""  # two atomics with the same non-empty value here give the same result in either order
    has_result: bool = False
    acquires: bool = False
    releases: bool = False

    @property
    def reads(self) -> bool:
        return "r" in self.mode

    @property
    def writes(self) -> bool:
        return "w" in self.mode


_known: WeakKeyDictionary[Stmt, tuple[Access, ...]] = WeakKeyDictionary()


def own_accesses(stmt: Stmt) -> tuple[Access, ...]:
    """The accesses of the statement itself, excluding its nested bodies. Reads come first."""
    if (found := _known.get(stmt)) is None:
        loads = (load for expr in exprs_of(stmt) for load in loads_in(expr))
        found = _known[stmt] = (*(Access(buffer_of(load), "r", operands(load)) for load in loads), *_declared(stmt))
    return found


def _declared(stmt: Stmt) -> Iterator[Access]:
    def of(region: Region, mode: Mode) -> Access:
        return Access(region.buffer, mode, region=region)

    if isinstance(stmt, Store):
        yield Access(stmt.buffer, "w", stmt.indices)
    elif isinstance(stmt, Atomic):
        yield Access(
            stmt.buffer,
            "r" if stmt.op == "load" else "rw",
            stmt.indices,
            atomic=True,
            commutes_as=f"{stmt.op} {stmt.buffer.dtype}" if stmt.op != "store" and stmt.result is None else "",
            has_result=stmt.result is not None,
            acquires=stmt.op != "store" and stmt.order in ("acquire", "acq_rel", "seq_cst"),
            releases=stmt.op != "load" and stmt.order in ("release", "acq_rel", "seq_cst"),
        )
    elif isinstance(stmt, Copy):
        yield from (of(stmt.src, "r"), of(stmt.dst, "w"))
        if stmt.barrier:
            yield Access(stmt.barrier.buffer, "")
    elif isinstance(stmt, Reduce):
        yield from (of(stmt.src, "r"), of(stmt.dst, "w" if stmt.clear else "rw"))
    elif isinstance(stmt, Gemm):
        yield from (of(region, "r") for region in (stmt.a, stmt.b, *stmt.scales, stmt.metadata) if region)
        yield of(stmt.c, "w" if value_of(stmt.clear) else "rw")
    else:
        hidden = [operand for operand in operands_of(stmt) if isinstance(operand, HiddenParameter)]
        yield from (Access(parameter.tensor, parameter.mode) for parameter in hidden)
        refs = [operand for operand in operands_of(stmt) if isinstance(operand, Ref)]
        for ref in sorted(refs, key=lambda ref: "w" in ref.mode):
            run = Region(ref.buffer, ref.indices, (len(ref.indices) - 1,), (ref.span,)) if ref.span else None
            yield Access(ref.buffer, ref.mode, region=run)


def accesses(body: Iterable[Stmt]) -> Iterator[Access]:
    """Every access, at any depth, in source order."""
    for stmt in walk(body):
        yield from own_accesses(stmt)


def roots_read(body: Iterable[Stmt]) -> set[Buffer]:
    return {access.buffer.root for access in accesses(body) if access.reads}


def roots_written(body: Iterable[Stmt]) -> set[Buffer]:
    return {access.buffer.root for access in accesses(body) if access.writes}


def written_by_peers(body: Body) -> list[Buffer]:
    """The root tiles that the cluster's other blocks write, each once.

    Such a write does not happen where this block's code names it. So no pass may clear, replace or version the tile.
    """
    filled = [copy.dst for copy in find(body, Copy) if "cluster_mask" in copy.hints]
    sent = [find_operands([stmt], Ref)[0] for stmt in find(body, Call) if stmt.name == "store_remote"]
    return list(dict.fromkeys([*(each.buffer.root for each in filled), *(each.buffer.root for each in sent)]))


def may_order_memory(stmt: Stmt) -> bool:
    """Whether the statement itself may be a fence, a signal or a wait, which no access to memory may be moved across.

    A call is taken for one unless it computes into registers, and is given no address in memory.
    """
    found = own_accesses(stmt)
    if isinstance(stmt, Call) and stmt.name not in ("assert", "print", "dp4a", "rng_init"):
        scopes = {each.buffer.scope for each in found if each.indices is None}
        return not scopes <= {"local"} or (stmt.result is None and not scopes)
    return isinstance(stmt, Barrier | Arrive | Await | Wait) or any(each.acquires or each.releases for each in found)


def flags_given(stmt: Stmt) -> list[Buffer]:
    """The words in memory whose address a call of the user's C++ is given. It may wait for them, or signal them."""
    if not (isinstance(stmt, Call) and stmt.name == "extern"):
        return []
    given = (each.buffer for each in own_accesses(stmt) if each.indices is None)
    return [each for each in given if each.scope != "local" and each.dtype.is_integer and each.dtype.bits >= 32]


def _may_be_one_element(first: Access, second: Access) -> bool:
    if first.buffer is not second.buffer:
        return first.buffer.root is second.buffer.root
    pairs = zip(map(value_of, first.indices or ()), map(value_of, second.indices or ()), strict=False)
    return all(one == other for one, other in pairs if None not in (one, other))


def is_signalled_from_outside(body: Body) -> bool:
    """Whether the body may wait for what another stream has written, as in an all-gather that feeds a product.

    A flag that the body also sets is taken to be among its own blocks, unless it writes through raw addresses.
    """
    if any(flag.scope == "global" for stmt in find(body, Call) for flag in flags_given(stmt)):
        return True
    found = [each for each in accesses(body) if each.buffer.scope == "global" and each.atomic]
    polled = {each for each in accesses(find(body, For, While)) if not each.writes}  # a fence may follow a relaxed load
    waits = [each for each in found if each.acquires or each in polled]

    def is_answered(wait: Access) -> bool:
        signals = (each for each in found if (each.releases if wait.acquires else each.writes))
        return any(_may_be_one_element(wait, each) for each in signals)

    if not waits or not all(map(is_answered, waits)):
        return bool(waits)
    return not roots_written(body).isdisjoint(each.buffer for each in find(body, Declare) if each.address is not None)


def roots_changed(body: Body) -> set[Buffer]:
    """The buffers that may change while a kernel's body runs: those that it writes, and any that others may."""
    changed = roots_written(body)
    if is_signalled_from_outside(body):
        changed |= {each.root for each in buffers_in(body) if each.scope == "global"}
    return changed


def buffers_in(body: Iterable[Stmt]) -> list[Buffer]:
    """Each buffer or view that is accessed, once, in the order of first mention."""
    return list(dict.fromkeys(access.buffer for access in accesses(body)))
