"""Takes a GEMM out of the `if` that skips some of its tiles, as in a mixture of experts.

The policies then see a plain GEMM. The expander puts the condition, the *guard*, back around each role's work.
"""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ..analysis.streams import foreseeable_in, is_unsynchronised
from ..context import Context
from ..forms.lookups import has_lookup
from .main_loop import is_product_loop

_MOST_NAMES = 12  # Lets before the branch that may be inlined into its condition


def _is_preamble(stmt: ir.Stmt) -> bool:
    """Whether a skipped tile may omit the statement: it writes no tensor, and has no call, jump or synchronisation."""
    return is_unsynchronised([stmt]) and all(root.scope != "global" for root in ir.roots_written([stmt]))


def without_guard(kernel: ir.Kernel, context: Context) -> tuple[ir.Kernel, ir.Expr | None]:
    """The kernel with its guard removed, and the guard (or None), with the body's Lets inlined into it."""
    foreseeable, body, conditions = foreseeable_in(kernel), kernel.body, list[ir.Expr]()
    while body and isinstance(branch := body[-1], ir.If) and not branch.otherwise and foreseeable(branch.condition):
        if not all(map(_is_preamble, body[:-1])):
            break
        condition, names = branch.condition, 0
        for stmt in reversed(body[:-1]):
            if isinstance(stmt, ir.Let) and stmt.var in ir.free_vars(condition) and (names := names + 1) <= _MOST_NAMES:
                condition = ir.substitute(condition, {stmt.var: stmt.value})
        # A lookup runs before the whole guard, and might never end for a tile that an outer `if` skips.
        if names > _MOST_NAMES or (conditions and has_lookup(condition, context)):
            break
        known = [ir.Assume(branch.condition)] * ir.is_index_arithmetic(branch.condition)
        body, conditions = (*body[:-1], *known, *branch.then), [*conditions, condition]
        if any(map(is_product_loop, branch.then)):
            if kernel.starts_early or not context.options.allows("guarded_tiles"):
                break
            guard = context.facts(kernel).simplify(ir.all_of(conditions))
            return replace(kernel, body=body), None if ir.value_of(guard) else guard
    return kernel, None
