"""Visiting and rebuilding statements. These work from the dataclass fields, so a new statement needs no case here."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

from .buffers import Buffer, Ref, Region
from .expr import Expr, Var, free_vars_of_all, is_expr, substitute
from .stmt import PENDING, Atomic, Body, Call, For, Let, Parallel, Stmt, TileLoop

S = TypeVar("S", bound=Stmt)
T = TypeVar("T")

_BODY_FIELDS = ("body", "then", "otherwise")
_DESCRIPTIVE_FIELDS = ("location", "constants", "hints", "layout", "offer", "orders", "frees")
_NO_OPERAND_FIELDS = (*_BODY_FIELDS, *_DESCRIPTIVE_FIELDS, "var", "vars", "part", "point", "result")


@cache
def _fields(kind: type, bodies: bool) -> tuple[str, ...]:
    names = [field.name for field in dataclasses.fields(kind)]
    return tuple(name for name in names if (name in _BODY_FIELDS if bodies else name not in _NO_OPERAND_FIELDS))


def bodies_of(stmt: Stmt) -> list[Body]:
    return [getattr(stmt, name) for name in _fields(type(stmt), True)]  # type: ignore[arg-type]


def map_bodies(stmt: S, change: Callable[[Body], Iterable[Stmt]]) -> S:
    """The statement with `change` applied to each of its direct bodies. It is the same object if no body changes."""
    changed: dict[str, Any] = {}
    for name in _fields(type(stmt), True):  # type: ignore[arg-type]
        old = getattr(stmt, name)
        if (new := tuple(change(old))) != old:
            changed[name] = new
    return dataclasses.replace(stmt, **changed) if changed else stmt


def walk(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, at any depth, in source order."""
    ahead = list(body)[::-1]
    while ahead:
        yield (stmt := ahead.pop())
        for name in reversed(_fields(type(stmt), True)):  # type: ignore[arg-type]
            ahead += reversed(getattr(stmt, name))


def find(body: Iterable[Stmt], *kinds: type[S]) -> list[S]:
    """The statements of these classes, at any depth, in source order."""
    return [stmt for stmt in walk(body) if isinstance(stmt, kinds)]


def contains(body: Iterable[Stmt], *kinds: type[Stmt]) -> bool:
    return any(isinstance(stmt, kinds) for stmt in walk(body))


def rewrite(body: Iterable[Stmt], change: Callable[[Stmt], Iterable[Stmt] | None]) -> Body:
    """Replace statements, outermost first. If `change` returns None, the statement stays and its bodies are visited."""
    result: list[Stmt] = []
    for stmt in body:
        replacement = change(stmt)
        result += [map_bodies(stmt, lambda inner: rewrite(inner, change))] if replacement is None else replacement
    return tuple(result)


def operands_of(stmt: Stmt) -> Iterator[Any]:
    """The statement's own operands, excluding its nested bodies: expressions, buffers, regions, refs and the like."""
    for name in _fields(type(stmt), False):  # type: ignore[arg-type]
        value = getattr(stmt, name)
        if type(value) is tuple:
            yield from value
        elif value is not None:
            yield value


def find_operands(body: Iterable[Stmt], kind: type[T]) -> list[T]:
    """The operands of this class, such as Refs or Tokens, at any depth, in source order."""
    return [operand for stmt in walk(body) for operand in operands_of(stmt) if isinstance(operand, kind)]


def named_operands(stmt: Stmt) -> Iterator[tuple[str, Any]]:
    """The fields that `operands_of` goes through, with their names."""
    return ((name, getattr(stmt, name)) for name in _fields(type(stmt), False))  # type: ignore[arg-type]


def exprs_of(stmt: Stmt) -> Iterator[Expr]:
    """The expressions that the statement itself evaluates, apart from those in its bodies."""
    for operand in operands_of(stmt):
        if isinstance(operand, Region):
            yield from operand.origin
        elif isinstance(operand, Ref):
            yield from operand.indices
        elif is_expr(operand):
            yield operand


def map_operands(
    stmt: S, on_expr: Callable[[Expr], Expr], on_buffer: Callable[[Buffer], Buffer] = lambda buffer: buffer
) -> S:
    """The statement with `on_expr` applied to its own expressions, and `on_buffer` to buffers named outside those."""

    def change(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(change, value))
        if isinstance(value, Buffer):
            return on_buffer(value)
        if isinstance(value, Region):
            return Region(on_buffer(value.buffer), change(value.origin), value.axes, value.shape)
        if isinstance(value, Ref):
            return Ref(on_buffer(value.buffer), change(value.indices), value.mode, value.span)
        return on_expr(value) if is_expr(value) else value

    names = _fields(type(stmt), False)  # type: ignore[arg-type]
    return dataclasses.replace(stmt, **{name: change(getattr(stmt, name)) for name in names})


def map_exprs(
    body: Iterable[Stmt], on_expr: Callable[[Expr], Expr], on_buffer: Callable[[Buffer], Buffer] = lambda buffer: buffer
) -> Body:
    """`map_operands` on every statement, at any depth."""
    return tuple(
        map_bodies(map_operands(stmt, on_expr, on_buffer), lambda inner: map_exprs(inner, on_expr, on_buffer))
        for stmt in body
    )


def substitute_in(body: Iterable[Stmt], values: Mapping[Var, Expr | int]) -> Body:
    return map_exprs(body, lambda expr: substitute(expr, values))


def with_pending(body: Body, pending: int) -> Body:
    """A `WaitCode`'s body with PENDING replaced by `pending`."""

    def change(stmt: Stmt) -> list[Stmt] | None:
        if not isinstance(stmt, Call):
            return None
        return [dataclasses.replace(stmt, constants=tuple(pending if c is PENDING else c for c in stmt.constants))]

    return substitute_in(rewrite(body, change), {PENDING: pending})


def defined_by(stmt: Stmt) -> tuple[Var, ...]:
    if isinstance(stmt, Let | For):
        return (stmt.var,)
    if isinstance(stmt, Call | Atomic):
        return () if stmt.result is None else (stmt.result,)
    if isinstance(stmt, TileLoop):
        return (*stmt.vars, *stmt.part)
    return stmt.vars if isinstance(stmt, Parallel) else ()


def vars_defined(body: Iterable[Stmt]) -> set[Var]:
    return {variable for stmt in walk(body) for variable in defined_by(stmt)}


def vars_used(body: Iterable[Stmt]) -> set[Var]:
    """Every variable that is read, whether or not the body also defines it."""
    return free_vars_of_all(expr for stmt in walk(body) for expr in exprs_of(stmt))
