"""Store-to-load forwarding: names values that a program stores only to read back, so later passes can see them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

from ... import ir
from ..analysis.boxes import split
from ..context import Context

_COMPARISONS = "lt", "le", "gt", "ge", "eq"


def name_settled_variables(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Replace the loads of an integer or bool variable that is assigned only once by a name for its value."""
    written = (access.buffer.root for access in ir.accesses(kernel.body) if access.writes)
    writes = Counter(root for root in written if not root.shape and root.dtype in ("int32", "int64", "bool"))
    if not writes:
        return kernel

    def visit(body: ir.Body, known: dict[ir.Buffer, ir.Expr]) -> list[ir.Stmt]:
        stores = Counter(stmt.buffer for stmt in body if isinstance(stmt, ir.Store))
        # T.alloc_var itself makes the first of the two stores.
        settled = {
            s.buffer for s in body if isinstance(s, ir.Declare) and 0 < writes[s.buffer] == stores[s.buffer] <= 2
        }
        known = dict(known)
        result: list[ir.Stmt] = []
        for stmt in body:
            if any(access.buffer in known for access in ir.own_accesses(stmt)):
                stmt = ir.map_operands(stmt, lambda expr: ir.map_loads(expr, lambda buffer, _: known.get(buffer)))
            if isinstance(stmt, ir.Store) and stmt.buffer in settled:
                value = stmt.value
                if ir.op_of(value) != "var" and not is_of_thread_alone(value, kernel.thread_var):
                    value = ir.var(stmt.buffer.name, stmt.buffer.dtype)
                    result.append(ir.Let(value, stmt.value, location=stmt.location))
                known[stmt.buffer] = value
                stmt = replace(stmt, value=value)
            result.append(ir.map_bodies(stmt, lambda inner: visit(inner, known)))
        return result

    return replace(kernel, body=tuple(visit(kernel.body, {})))


def name_assumed_elements(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Names `rows[k]` in `T.assume(rows[k] < n)`, for a local array. The analyzer takes no facts about loads."""
    if not any(ir.loads_in(stmt.condition) for stmt in ir.find(kernel.body, ir.Assume)):
        return kernel
    lent = {ref.buffer.root for ref in ir.find_operands(kernel.body, ir.Ref)}  # any call may write these

    def is_element(expr: ir.Expr) -> bool:
        if ir.op_of(expr) != "load" or not all(map(ir.is_index_arithmetic, ir.operands(expr))):
            return False
        array = ir.buffer_of(expr)
        return array.scope == "local" and array.dtype in ("int32", "int64") and array.root not in lent

    def visit(body: ir.Body) -> list[ir.Stmt]:
        result = list(body)
        for at in reversed(range(len(body))):
            result[at] = stmt = ir.map_bodies(body[at], visit)
            tests = split(stmt.condition, "and") if isinstance(stmt, ir.Assume) else []
            sides = [side for test in tests if ir.op_of(test) in _COMPARISONS for side in ir.operands(test)]
            for load in filter(is_element, sides):
                array, value = ir.buffer_of(load), ir.var(ir.buffer_of(load).name, ir.dtype_of(load))
                writes = (n for n in range(at, len(result)) if array.root in ir.roots_written([result[n]]))
                end = next(writes, len(result))
                named = ir.map_exprs(result[at:end], partial(_with_value, load=load, value=value))
                result[at:end] = ir.Let(value, load, location=stmt.location), *named
        return result

    return replace(kernel, body=tuple(visit(kernel.body)))


def forward_stores(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """After a shared store `flags[i] = x`, a following `if` or Let reads x for `flags[i]`, which needs no barrier."""

    def visit(body: ir.Body) -> list[ir.Stmt]:
        result: list[ir.Stmt] = []
        for stmt in body:
            last = result[-1] if result else None
            if isinstance(last, ir.Store) and last.buffer.scope == "shared" and isinstance(stmt, ir.If | ir.Let):
                stored = ir.load(last.buffer, last.indices)
                is_read = any(ir.same(load, stored) for expr in ir.exprs_of(stmt) for load in ir.loads_in(expr))
                if is_read and all(map(ir.is_index_arithmetic, last.indices)):
                    value = ir.var(last.buffer.name, last.buffer.dtype)
                    result[-1:] = ir.Let(value, last.value, location=last.location), replace(last, value=value)
                    stmt = ir.map_operands(stmt, partial(_with_value, load=stored, value=value))
            result.append(stmt if isinstance(stmt, ir.Parallel) else ir.map_bodies(stmt, visit))
        return result

    return replace(kernel, body=tuple(visit(kernel.body)))


def _with_value(expr: ir.Expr, load: ir.Expr, value: ir.Expr) -> ir.Expr:
    return ir.map_loads(expr, lambda buffer, indices: value if ir.same(ir.load(buffer, indices), load) else None)


def is_of_thread_alone(expr: ir.Expr, thread: ir.Var) -> bool:
    return ir.free_vars(expr) <= {thread} and ir.is_index_arithmetic(expr)
