"""Tells the kinds of lowered statements apart, for the policies that reorder them."""

from __future__ import annotations

from collections.abc import Iterator

from ... import ir
from ..analysis.signals import orders_other_blocks
from .deadlock import Step


def is_product(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Block) and stmt.token is not None and stmt.token.chains and not stmt.token.by_hand


def is_acquire(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Block) and bool(stmt.acquires)


def is_release(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Block) and bool(stmt.releases)


def is_signal(stmt: ir.Stmt) -> bool:
    return is_acquire(stmt) or is_release(stmt)


def start_of_acquires(body: ir.Body, at: int) -> int:
    """The index of the first of the acquires that directly precede `body[at]`, or `at` if none does."""
    while at > 0 and is_acquire(body[at - 1]):
        at -= 1
    return at


def steps_of(body: ir.Body, unordered: set[ir.Buffer], is_nested: bool = False) -> Iterator[Step]:
    """The body's steps. Barriers are placed later, so one is assumed before each access to an `unordered` buffer."""
    for stmt in body:
        if isinstance(stmt, ir.Block) and is_signal(stmt):
            yield Step("acquire" if stmt.acquires else "release", stmt.acquires or stmt.releases, is_nested=is_nested)
            continue
        accesses = ir.accesses([stmt]) if isinstance(stmt, ir.Block) else ir.own_accesses(stmt)
        if isinstance(stmt, ir.Barrier) or any(access.buffer.root in unordered for access in accesses):
            yield Step("barrier")
        if isinstance(stmt, ir.Block):
            yield from [Step("issue", token=stmt.token)] * is_product(stmt)
        else:
            for inner in ir.bodies_of(stmt):
                yield from steps_of(inner, unordered, is_nested or isinstance(stmt, ir.For))


def synchronises(stmt: ir.Stmt) -> bool:
    """Whether `stmt` holds a jump or hand-written synchronisation. No product may be moved past those."""
    if is_signal(stmt):
        return False
    if isinstance(stmt, ir.Jump | ir.Barrier | ir.Arrive | ir.Await | ir.Wait | ir.Role) or orders_other_blocks(stmt):
        return True
    is_by_hand = isinstance(stmt, ir.Block) and stmt.token is not None and stmt.token.by_hand
    return is_by_hand or any(synchronises(each) for body in ir.bodies_of(stmt) for each in body)


def stays_in_registers(stmt: ir.Stmt) -> bool:
    """Whether `stmt` is one tile operation that touches no memory, and is complete when it ends."""
    is_local = all(buffer.scope == "local" for buffer in ir.buffers_in([stmt]))
    return isinstance(stmt, ir.Block) and stmt.token is None and is_local and not synchronises(stmt)


def rescales(stmt: ir.Stmt, product: ir.Stmt) -> bool:
    """Whether `stmt` updates the product's accumulator, with nothing but arithmetic on registers."""
    is_plain = stays_in_registers(stmt) and not ir.contains([stmt], ir.Call)
    return is_plain and not ir.roots_written([product]).isdisjoint(ir.roots_written([stmt]))
