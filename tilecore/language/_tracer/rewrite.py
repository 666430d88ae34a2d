"""Rewrites a user's function so that running it records a program.

Python's statements become calls to `_python`, which decides, when it sees the values, what is done while tracing
and what is left to the device. With `py` for that module:

    x = e                   x = py.assign(e, "x", x)
    x                       py.read(x, "x")
    v[k]                    py.item(v[k])
    if c: A                 t = py.If()
    elif d: B               if t.then(c): A
    else: C                 if t.otherwise() and t.then(d): B
                            if t.otherwise(): C
                            t.end()
    for i in it: A          t = py.For(it, ["i"])
                            for u in t: i = py.bind_item(u, "i", i); A
    a and b                 py.short_circuit("and", a, lambda: b)

Every node keeps its line, so tracebacks and locations point into the user's file.
"""

from __future__ import annotations
import __future__

import ast
import inspect
import itertools
import linecache
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

from ...errors import Location, ProgramError

HELPER = "_tilecore_"
_ADAPTED_BUILTINS = ("max", "min", "int", "float", "bool", "all", "any", "round")
_ADDERS = ("append", "extend", "insert", "add", "update")
LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


@dataclass(frozen=True)
class Outline:
    """What can be told about a function without running it."""

    declared: frozenset[str] = frozenset()  # the parameters that a bare annotation in the body makes run-time
    launches: bool = False  # it has a `with T.Kernel` of its own
    defines_program: bool = False  # it has a @T.prim_func inside
    outer_names: frozenset[str] = frozenset()  # the names that the body's parameter annotations mention
    likely_sizes: tuple[tuple[str, str, int], ...] = ()  # `A: T.Tensor[(M, N), ...]` suggests ("N", "A", 1)


def _definition(code: CodeType, module_globals: dict[str, Any]) -> ast.FunctionDef:
    location = Location(code.co_filename, code.co_firstlineno)
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, module_globals)[code.co_firstlineno - 1 :]
    if not lines:
        raise ProgramError(
            f"the source of {code.co_name} cannot be read, and tracing needs it; "
            "define the function in a file or a notebook cell, not in `exec`, `python -c` or the plain interpreter",
            location,
        )
    if code.co_name == "<lambda>" or code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
        raise ProgramError("only a plain `def` can be traced: no lambda, `yield` or `async`", location)
    try:
        text = "".join(inspect.getblock(lines))
        is_indented = text[0] in " \t"
        tree = ast.parse("\n" * (code.co_firstlineno - 1 - is_indented) + "if 1:\n" * is_indented + text)
        found = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        if found.name == code.co_name:
            return found
    except (RecursionError, MemoryError):  # the parser's own stack gives the second
        raise too_deep(code.co_name, location) from None
    except (SyntaxError, tokenize.TokenError, StopIteration):
        pass
    raise ProgramError(f"the file has changed since {code.co_name} was defined; load it again", location)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The descendants of `node`, without entering nested functions, lambdas or classes."""
    ahead = list(ast.iter_child_nodes(node))[::-1]
    while ahead:
        yield (child := ahead.pop())
        if not isinstance(child, _SCOPES):
            ahead += reversed(list(ast.iter_child_nodes(child)))


def _inner_names(function: ast.FunctionDef) -> frozenset[str]:
    """The names that the function binds, or any scope within it does."""
    nodes = list(ast.walk(function))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    stored |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return frozenset(stored - {name for node in nodes if isinstance(node, ast.Global) for name in node.names})


def too_deep(name: str, location: Location) -> ProgramError:
    return ProgramError(
        f"{name} nests too deeply for Python's recursion limit; "
        "name the parts of a long expression, write a chain of choices with `elif`, and a recursion as a loop",
        location,
    )


def _parameters(function: ast.FunctionDef) -> list[ast.arg]:
    arguments = function.args
    listed = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [argument for argument in listed if argument is not None]


def _last_name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


def _root(node: ast.expr) -> ast.expr:
    """The `a` of `a.b[c]`."""
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return node


def _declarations(function: ast.FunctionDef) -> dict[ast.AnnAssign, str]:
    names = {parameter.arg for parameter in _parameters(function)}
    return {
        node: node.target.id
        for node in _own_nodes(function)
        if isinstance(node, ast.AnnAssign) and node.value is None
        if isinstance(node.target, ast.Name) and node.target.id in names
        if not (isinstance(node.annotation, ast.Name) and node.annotation.id in ("int", "float", "bool", "str"))
    }


def _named_sizes(annotation: ast.expr) -> list[tuple[int, str]]:
    inner = annotation.slice if isinstance(annotation, ast.Subscript) else annotation
    shape = [*getattr(inner, "elts", ()), *getattr(inner, "args", ()), None][0]
    return [(axis, size.id) for axis, size in enumerate(getattr(shape, "elts", [shape])) if isinstance(size, ast.Name)]


class Source:
    """A function's code, compared by identity: equal code objects can differ in their annotations."""

    def __init__(self, code: CodeType, module_globals: dict[str, Any]) -> None:
        self.code, self.module_globals = code, module_globals

    def __hash__(self) -> int:
        return id(self.code)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and other.code is self.code


@lru_cache(maxsize=512)
def outline(source: Source) -> Outline:
    function = _definition(source.code, source.module_globals)
    declarations = _declarations(function)
    entered = (node.context_expr for node in _own_nodes(function) if isinstance(node, ast.withitem))
    return Outline(
        frozenset(declarations.values()),
        any(isinstance(call, ast.Call) and _last_name(call.func) == "Kernel" for call in entered),
        any(_last_name(node) == "prim_func" for node in ast.walk(function)),
        frozenset(filter(None, (_last_name(node) for one in declarations for node in ast.walk(one.annotation)))),
        tuple((size, name, axis) for one, name in declarations.items() for axis, size in _named_sizes(one.annotation)),
    )


@lru_cache(maxsize=512)
def rewritten(source: Source, free_names: tuple[str, ...]) -> CodeType:
    """The code of the rewritten function, whose free variables are among `free_names` and HELPER."""
    code = source.code
    definition = _definition(code, source.module_globals)
    function = _Rewriter(code, _inner_names(definition)).function(definition)
    wrapper: Any = ast.parse(f"def wrapper({', '.join({HELPER, *free_names})}): pass").body[0]
    wrapper.body = [function]
    if function.name not in free_names:
        wrapper.body.insert(0, ast.Global([function.name]))
    depth, owners = 2, code.co_qualname.split(".")
    classes = [name for name, after in itertools.pairwise(owners) if "<locals>" not in (name, after)]
    if classes:  # so that `self.__name` is mangled as it was
        owner: Any = ast.parse(f"class {classes[-1]}: pass").body[0]
        owner.body, wrapper, depth = [wrapper], owner, 3
    module = ast.fix_missing_locations(ast.Module([wrapper], []))
    found: CodeType = compile(module, code.co_filename, "exec", code.co_flags & LAZY_ANNOTATIONS, dont_inherit=True)
    for _ in range(depth):
        found = next(inner for inner in found.co_consts if isinstance(inner, CodeType))
    return found.replace(co_qualname=code.co_qualname)


def _name(name: str, store: bool = False) -> ast.Name:
    return ast.Name(name, ast.Store() if store else ast.Load())


def _call(owner: str, method: str, *arguments: Any) -> ast.Call:
    operands = [argument if isinstance(argument, ast.expr) else ast.Constant(argument) for argument in arguments]
    return ast.Call(ast.Attribute(_name(owner), method, ast.Load()), operands, [])


def _helper(function: str, *arguments: Any) -> ast.Call:
    return _call(HELPER, function, *arguments)


def _set(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([_name(name, store=True)], value)


def _deferred(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


def _target_names(target: ast.expr | None) -> tuple[str, ...] | str | None:
    """The names that a loop or a `with` binds: one, or a tuple of them if it unpacks."""
    if isinstance(target, ast.Tuple | ast.List) and not any(isinstance(item, ast.Starred) for item in target.elts):
        return tuple(item.id if isinstance(item, ast.Name) else "i" for item in target.elts)
    return target.id if isinstance(target, ast.Name) else None


class _Expressions(ast.NodeTransformer):
    """Rewrites expressions. In a nested function, lambda or class, only these rules apply, and none for statements."""

    def __init__(self, code: CodeType, inner: frozenset[str]) -> None:
        self.code, self.inner = code, inner

    def visit(self, node: ast.AST) -> Any:
        result = super().visit(node)
        for made in result if isinstance(result, list) else [result]:
            if made is not None and not hasattr(made, "lineno") and hasattr(node, "lineno"):
                # On the first line only: Python puts a method call on the line at which the method's name ends.
                made.lineno = made.end_lineno = node.lineno
                made.col_offset = made.end_col_offset = node.col_offset  # type: ignore[attr-defined]
        return result

    def refuse(self, node: ast.stmt, message: str) -> ProgramError:
        return ProgramError(message, Location(self.code.co_filename, node.lineno))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _helper("read", node, node.id, node.id not in self.inner) if isinstance(node.ctx, ast.Load) else node

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> ast.expr:
        is_item = isinstance(node.ctx, ast.Load) and isinstance(_root(node), ast.Name)
        self.generic_visit(node)
        if is_item and isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
            return _helper("unpacked", _helper("item", node))
        return _helper("item", node) if is_item else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        is_of_numbers = isinstance(node.ctx, ast.Load) and node.attr in ("astype", "dtype", "value")
        visited = self.visit_Subscript(node)
        if is_of_numbers:
            node.value = _helper("with_members", node.value)
        return visited

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        match node.value:
            case ast.Call(func=ast.Attribute(value=owner, attr=method) as callee) as call if method in _ADDERS:
                self.generic_visit(node)
                if isinstance(owner, ast.Name):
                    callee.value = _helper("read", owner, owner.id, owner.id not in self.inner, True)
                call.func = _helper("adder", call.func)
                return node
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return node if self.code.co_flags & LAZY_ANNOTATIONS else self.generic_visit(node)

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        pattern, node.pattern = node.pattern, ast.MatchAs()
        self.generic_visit(node)
        node.pattern = pattern
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        *earlier, result = map(self.visit, node.values)
        for left in reversed(earlier):
            result = _helper("short_circuit", "and" if isinstance(node.op, ast.And) else "or", left, _deferred(result))
        return result  # type: ignore[no-any-return]

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return _helper("negate", self.visit(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        sides = (_deferred(self.visit(side)) for side in (node.body, node.orelse))
        return _helper("conditional", self.visit(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn):
            return self.generic_visit(node)
        first, *later = map(self.visit, node.comparators)
        ops = tuple(type(op).__name__ for op in node.ops)
        return _helper("compare", ops, self.visit(node.left), first, *map(_deferred, later))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee, is_bare = _last_name(node.func), isinstance(node.func, ast.Name)
        self.generic_visit(node)
        if is_bare and callee in _ADAPTED_BUILTINS:
            node.func = _helper("builtin", node.func)
        elif callee == "get" and not is_bare:
            node.func = _helper("getter", node.func)
        elif callee == "if_then_else" and len(node.args) == 3 and not node.keywords:
            if not any(isinstance(argument, ast.Starred) for argument in node.args):
                return _helper("call_lazily", node.func, node.args[0], *map(_deferred, node.args[1:]))
        return node


class _Rewriter(_Expressions):
    """The rules for statements."""

    def __init__(self, code: CodeType, inner: frozenset[str]) -> None:
        super().__init__(code, inner)
        self.assigned: set[str] = set()
        self.outer: set[str] = set()
        self.declarations: dict[ast.AnnAssign, str] = {}
        self.loops: list[str] = []
        self.numbers = itertools.count()

    def function(self, node: ast.FunctionDef) -> ast.FunctionDef:
        self.declarations = _declarations(node)
        for call in _own_nodes(node) if "__class__" in self.code.co_freevars else ():
            match call:  # a bare `super()` would look at the first parameter, which holds a Binding
                case ast.Call(func=ast.Name(id="super"), args=[]):
                    call.args = [_name("__class__"), _name(_parameters(node)[0].arg)]
        scoping = [stmt for stmt in _own_nodes(node) if isinstance(stmt, ast.Global | ast.Nonlocal)]
        self.outer = {name for stmt in scoping for name in stmt.names}
        body = self.block(node.body)
        names = [parameter.arg for parameter in _parameters(node)]
        for parameter in _parameters(node):
            parameter.annotation = None
        node.decorator_list, node.returns, node.args.defaults = [], None, []
        node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
        unbound = ast.Attribute(_name(HELPER), "UNBOUND", ast.Load())
        opening: list[ast.stmt] = [
            *scoping,
            _set(f"{HELPER}entry", _helper("control")),
            *(_set(name, _helper("bind", _name(name), name, unbound)) for name in names),
            *(_set(name, unbound) for name in sorted(self.assigned - self.outer - set(names))),
        ]
        for stmt in opening:
            stmt.lineno, stmt.end_lineno, stmt.col_offset, stmt.end_col_offset = node.lineno, node.lineno, 0, 0
        node.body = opening + body
        return node

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        visited = map(self.visit, statements)
        return [stmt for one in visited for stmt in (one if isinstance(one, list) else [one])] or [ast.Pass()]

    def temporary(self) -> str:
        return f"{HELPER}{next(self.numbers)}"

    def store(self, target: ast.expr, value: ast.expr, how: str = "assign") -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            self.assigned.add(target.id)
            how = "assign_outer" if target.id in self.outer else how
            return [_set(target.id, _helper(how, value, target.id, _name(target.id)))]
        if not isinstance(target, ast.Tuple | ast.List):
            return [ast.Assign([self.place(target)], value)]
        slots: dict[str, ast.expr] = {}

        def pattern(part: ast.expr) -> ast.expr:
            if isinstance(part, ast.Tuple | ast.List):
                return ast.Tuple(list(map(pattern, part.elts)), ast.Store())
            if isinstance(part, ast.Starred):
                return ast.Starred(pattern(part.value), ast.Store())
            slots[slot := self.temporary()] = part
            return _name(slot, store=True)

        unpacking = ast.Assign([pattern(target)], value)
        reads = [_set(slot, _helper("unpacked", _name(slot))) for slot in slots if how == "assign"]
        stores = [stmt for slot, part in slots.items() for stmt in self.store(part, _name(slot), how)]
        return [unpacking, *reads, *stores]

    def place(self, target: Any) -> Any:
        """A subscript or an attribute that is assigned to."""
        root = _root(target)
        self.generic_visit(target)
        if isinstance(root, ast.Name):
            target.value = _helper("container", target.value, root.id, _name(root.id))
        return target

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        if len(node.targets) == 1:
            return self.store(node.targets[0], self.visit(node.value))
        value = self.temporary()
        stores = [stmt for target in node.targets for stmt in self.store(target, _name(value))]
        return [_set(value, self.visit(node.value)), *stores]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        value = self.visit(node.value)
        if not isinstance(node.target, ast.Name):
            return ast.AugAssign(self.place(node.target), node.op, value)
        old = _helper("read", _name(node.target.id), node.target.id)
        return self.store(node.target, _helper("update", type(node.op).__name__, old, value))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node in self.declarations:
            name = self.declarations[node]
            return _set(name, _helper("declare", self.visit(node.annotation), name))
        return ast.Pass() if node.value is None else self.store(node.target, self.visit(node.value))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        (stmt,) = self.store(node.target, self.visit(node.value))
        assert isinstance(stmt, ast.Assign)
        return _helper("read", ast.NamedExpr(node.target, stmt.value), node.target.id)

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        state = self.temporary()
        result: list[ast.stmt] = [_set(state, _helper("If"))]

        def add(test: ast.expr, body: list[ast.stmt], line: int) -> None:
            guard = [ast.Expr(_call(state, "before_raise")) for stmt in body if isinstance(stmt, ast.Raise)]
            result.append(stmt := ast.If(test, [*guard, *self.block(body)], []))
            stmt.lineno, stmt.end_lineno, stmt.col_offset, stmt.end_col_offset = line, line, 0, 0

        add(_call(state, "then", self.visit(node.test)), node.body, node.lineno)
        while len(node.orelse) == 1 and isinstance(arm := node.orelse[0], ast.If):
            if any(isinstance(part, ast.NamedExpr) for part in ast.walk(arm.test)):
                break  # later arms may use the name, so they stay within this one
            test = ast.BoolOp(ast.And(), [_call(state, "otherwise"), _call(state, "then", self.visit(arm.test))])
            add(test, arm.body, (node := arm).lineno)
        if node.orelse:
            add(_call(state, "otherwise"), node.orelse, node.lineno)
        return [*result, ast.Expr(_call(state, "end"))]

    def loop_body(self, state: str, body: list[ast.stmt]) -> list[ast.stmt]:
        self.loops.append(state)
        result = self.block(body)
        self.loops.pop()
        return result

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        state, item = self.temporary(), self.temporary()
        is_range = isinstance(node.iter, ast.Call) and _last_name(node.iter.func) == "range"
        iterable = self.visit(node.iter)
        if is_range:
            iterable.func = _helper("builtin", iterable.func)
        body = self.store(node.target, _name(item), "bind_item") + self.loop_body(state, node.body)
        return [
            _set(state, _helper("For", iterable, _target_names(node.target), bool(node.orelse))),
            ast.For(_name(item, store=True), _name(state), body, self.block(node.orelse)),
        ]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        if node.orelse:
            raise self.refuse(node, "`while ... else` is not supported; keep a flag in a T.alloc_var")
        state = self.temporary()
        test = ast.BoolOp(ast.And(), [_call(state, "begin"), _call(state, "test", self.visit(node.test))])
        return [_set(state, _helper("While")), ast.While(test, self.loop_body(state, node.body), [])]

    def visit_Break(self, node: ast.Break) -> list[ast.stmt]:
        state = self.loops[-1]
        return [ast.If(_call(state, "is_python", "break"), [node], []), self.jump(state, "break")]

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return self.jump(self.loops[-1], "continue")

    def jump(self, state: str, kind: str) -> ast.stmt:
        return ast.If(_call(state, "jump", kind), [ast.Continue()], [])

    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        value = self.temporary()
        return [
            _set(value, self.visit(node.value) if node.value else ast.Constant(None)),
            ast.If(_helper("leave", _name(value), _name(f"{HELPER}entry")), [ast.Return(_name(value))], []),
        ]

    def visit_With(self, node: ast.With) -> ast.stmt:
        first, *others = node.items
        inner: list[ast.stmt] = [ast.copy_location(ast.With(others, node.body), node)] if others else node.body
        context, entered = self.visit(first.context_expr), self.temporary()
        stores = self.store(first.optional_vars, _name(entered), "bind") if first.optional_vars else []
        manager = _helper("entering", context, _target_names(first.optional_vars))
        return ast.With([ast.withitem(manager, _name(entered, store=True))], stores + self.block(inner))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        text, message = ast.unparse(node.test), self.visit(node.msg) if node.msg else ast.Constant(None)
        return ast.Expr(_helper("check", self.visit(node.test), text, _deferred(message)))

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.stmt:
        return ast.Pass()  # it has been moved to the top

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        if not node.decorator_list and any(isinstance(inner, ast.Nonlocal) for inner in _own_nodes(node)):
            raise self.refuse(node, f"{node.name} assigns to the kernel's variables, so it must be a @T.macro")
        if node.name in self.outer:
            return self.nested_scope(node)
        self.assigned.add(node.name)
        old = self.temporary()
        bound = _set(node.name, _helper("bind", _name(node.name), node.name, _name(old)))
        return [_set(old, _name(node.name)), self.nested_scope(node), bound]

    def nested_scope(self, node: ast.AST) -> Any:
        return _Expressions(self.code, self.inner).visit(node)

    visit_Lambda = visit_ClassDef = nested_scope
