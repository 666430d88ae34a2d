"""Names the values of variables that depend only on the kernel's inputs, so that loads which use them can run ahead.

    expert = 0
    for e in range(8):                                  expert = lookup_0(row)
        if row >= starts[e]:                            T.copy(w[expert, ...], tile)
            expert = e
    T.copy(w[expert, ...], tile)

A *lookup* is a loop or branch that reads only variables and read-only tensors, and assigns only variables. It becomes a
pure function of the names that it uses. The planner then sees what the result depends on, and can repeat the Let in a
producer warp or for another tile. Once planning is over, `inline_lookups` writes the statements out again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ... import ir
from ..analysis.divergence import escapes
from ..analysis.pressure import sees_its_threads
from ..analysis.streams import changing_buffers
from ..build import repeat, store, when
from ..context import Context
from ..redirect import swap_buffers

_Values = dict[ir.Buffer, ir.Expr | None]  # of variables: a name or a constant, or None for one that is undefined
_MOST_UNROLLED = 16
_SCALAR_CODE = ir.Let | ir.Store | ir.Declare | ir.Assume | ir.If | ir.For | ir.While | ir.Jump


def _variables(body: ir.Body) -> set[ir.Buffer]:
    """The local buffers of one element that are only loaded and stored as that element."""
    found: dict[ir.Buffer, bool] = {}
    for access in ir.accesses(body):
        if (root := access.buffer.root).scope == "local" and root.size == 1:
            is_direct = access.indices is not None and all(ir.value_of(index) == 0 for index in access.indices)
            found[root] = found.get(root, True) and is_direct and access.buffer is root and not access.atomic
    return {variable for variable, is_plain in found.items() if is_plain}


def _assign(variable: ir.Buffer, value: ir.Expr) -> ir.Store:
    return store(variable, [0] * len(variable.shape), value)


def _as_selects(stmt: ir.Stmt, values: _Values) -> list[tuple[ir.Buffer, ir.Expr]]:
    """The results of `if c: x = a; y = b`, or none. A search that Python expanded has one such for each entry."""
    if not isinstance(stmt, ir.If) or stmt.otherwise:
        return []
    stores = [each for each in stmt.then if isinstance(each, ir.Store) and values.get(each.buffer) is not None]
    if len({each.buffer for each in stores}) < len(stmt.then) or ir.roots_read([stmt]) & ir.roots_written([stmt]):
        return []
    return [(each.buffer, ir.make("select", stmt.condition, each.value, values[each.buffer])) for each in stores]


class _Namer:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self.variables, self._changing, self._context = _variables(kernel.body), changing_buffers(kernel), context
        self.names: set[ir.Var] = set()

    def _is_lookup(self, stmt: ir.Stmt, values: _Values) -> bool:
        inner = list(ir.walk([stmt]))
        if not all(isinstance(each, _SCALAR_CODE) for each in inner) or escapes(stmt):
            return False
        usable = self.variables & {*values, *(each.buffer for each in ir.find(inner, ir.Declare))}
        if isinstance(stmt, ir.Store) and stmt.buffer not in ir.roots_read([stmt]):  # its old value need not be known
            usable |= self.variables & {stmt.buffer}
        return bool(ir.roots_written([stmt])) and all(
            access.buffer in usable or (access.buffer.scope == "global" and access.buffer.root not in self._changing)
            for access in ir.accesses([stmt])
        )

    def _results(self, stmt: ir.Stmt, values: _Values) -> Iterator[tuple[ir.Buffer, ir.Expr]]:
        """Each variable that outlives a lookup, with its value after it."""
        if chosen := _as_selects(stmt, values):
            yield from chosen
            return
        outer = ir.roots_written([stmt]) - {each.buffer for each in ir.find([stmt], ir.Declare)}
        assigned = [each for each in ir.buffers_in([stmt]) if each in outer]
        starts = (_assign(each, value) for each in assigned if (value := values[each]) is not None)
        body = *map(ir.Declare, assigned), *starts, stmt
        free = ir.vars_used(body) - ir.vars_defined(body)
        used = (node for each in ir.walk(body) for expr in ir.exprs_of(each) for node in ir.subexpressions(expr))
        names = tuple(dict.fromkeys(node for node in used if ir.op_of(node) == "var" and node in free))
        for variable in assigned:
            function = f"lookup_{len(self._context.lookups)}"
            self._context.lookups[function] = names, body, variable
            yield variable, ir.call(function, variable.dtype, *names)

    def visit(self, body: ir.Body, values: _Values) -> list[ir.Stmt]:
        """The body with names in place of the variables whose values are known. Each variable is still assigned."""
        values, result = dict(values), list[ir.Stmt]()
        for stmt in body:
            written = ir.roots_written([stmt])
            steady = {each: value for each, value in values.items() if each not in written}
            # A loop may read what an earlier iteration assigned. Any other statement reads its operands first.
            current = values if isinstance(stmt, ir.If | ir.Store) else steady
            is_lookup = self._is_lookup(stmt, values)
            if any(access.buffer in current for access in ir.own_accesses(stmt)):
                stmt = ir.map_operands(stmt, lambda expr: _with_values(expr, current))  # noqa: B023
            if is_lookup:
                (stmt,) = ir.map_exprs([stmt], lambda expr: _with_values(expr, steady))  # noqa: B023
                results = [(stmt.buffer, stmt.value)] if isinstance(stmt, ir.Store) else self._results(stmt, values)
                for variable, value in results:
                    if ir.op_of(value) not in ("var", "const"):
                        self.names.add(name := ir.var(variable.name, variable.dtype))
                        result.append(ir.Let(name, value, location=stmt.location))
                        value = name
                    result.append(_assign(variable, value))
                    steady[variable] = value
            elif isinstance(stmt, ir.If | ir.For):
                result.append(ir.map_bodies(stmt, lambda inner: self.visit(inner, current)))  # noqa: B023
            else:
                result += ir.map_exprs([stmt], lambda expr: _with_values(expr, steady))  # noqa: B023
            values = steady
            if isinstance(stmt, ir.Declare) and stmt.buffer in self.variables:
                values[stmt.buffer] = None
        return result


def _with_values(expr: ir.Expr, values: Mapping[ir.Buffer, ir.Expr | None]) -> ir.Expr:
    return ir.map_loads(expr, lambda buffer, _: values.get(buffer))


def _without_unused(body: ir.Body, variables: set[ir.Buffer], names: set[ir.Var]) -> ir.Body:
    """Drops those of the variables and names that nothing reads."""
    unread, unused = variables - ir.roots_read(body), names - ir.vars_used(body)

    def is_dead(stmt: ir.Stmt) -> bool:
        if isinstance(stmt, ir.Let):
            return stmt.var in unused
        return isinstance(stmt, ir.Store | ir.Declare) and stmt.buffer in unread

    rest = ir.rewrite(body, lambda stmt: () if is_dead(stmt) else None)
    return body if rest == body else _without_unused(rest, variables, names)


def name_lookups(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if not any(loop.stages for loop in ir.find(kernel.body, ir.For)) or ir.contains(kernel.body, ir.Fork):
        return kernel
    namer = _Namer(kernel, context)
    if not namer.variables or sees_its_threads(kernel) or not context.options.allows("lookups"):
        return kernel
    body = tuple(namer.visit(kernel.body, dict.fromkeys(namer.variables)))
    return replace(kernel, body=_without_unused(body, namer.variables, namer.names))


def _is_call(expr: ir.Expr, context: Context) -> bool:
    return ir.op_of(expr) == "call" and ir.function_of(expr) in context.lookups


def has_lookup(expr: ir.Expr, context: Context) -> bool:
    return any(_is_call(each, context) for each in ir.subexpressions(expr))


def _in_strips(body: ir.Body) -> ir.Body:
    """Unrolls only innermost loops, and long ones a strip at a time.

    If the C++ compiler unrolls one whole, it moves all its loads out of the loop over tiles, and spills the table.
    """

    def change(loop: ir.Stmt) -> ir.Body | None:
        if not isinstance(loop, ir.For):
            return None
        if ir.contains(loop.body, ir.For, ir.While):  # the copies would multiply, and take minutes to compile
            return (replace(loop, body=_in_strips(loop.body), kind="rolled"),)
        trips = ir.value_of(loop.extent) or 0
        if trips <= _MOST_UNROLLED // 2 or any(map(escapes, loop.body)):  # a break would end only its strip
            return None
        width = min(trips // 2, _MOST_UNROLLED)
        body = when([loop.var < trips] if trips % width else [], loop.body)

        def strip(number: ir.Var) -> ir.Body:
            first, dtype = number * width, ir.dtype_of(loop.var)
            return repeat("within", width, lambda within: (ir.Let(loop.var, ir.cast(first + within, dtype)), *body))

        return repeat("strip", -(-trips // width), strip, "rolled")

    return ir.rewrite(body, change)


def inline_lookups(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    def inlined(expr: ir.Expr, before: list[ir.Stmt]) -> ir.Expr:
        children = [inlined(child, before) for child in ir.operands(expr)]
        if not _is_call(expr, context):
            return ir.with_operands(expr, children)
        names, body, variable = context.lookups[ir.function_of(expr)]
        fresh = {stmt.buffer: replace(stmt.buffer) for stmt in ir.find(body, ir.Declare)}
        body = swap_buffers(body, fresh)
        # The arguments get names, since a loop's extent may hold no load.
        arguments = {name: ir.var(ir.name_of(name), ir.dtype_of(name)) for name in names}
        before += *map(ir.Let, arguments.values(), children), *_in_strips(ir.substitute_in(body, arguments))
        return ir.load(fresh[variable], [0] * len(variable.shape))

    def change(stmt: ir.Stmt) -> ir.Body | None:
        if not isinstance(stmt, ir.Let) or not has_lookup(stmt.value, context):
            return None
        before: list[ir.Stmt] = []
        value = inlined(stmt.value, before)
        return *before, replace(stmt, value=value)

    return replace(kernel, body=ir.rewrite(kernel.body, change)) if context.lookups else kernel
