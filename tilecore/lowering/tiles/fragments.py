"""Decides whether each fragment lives in registers or shared memory, and resolves views of fragments."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...layout.fit import from_thread_map
from ...layout.fragment import Layout
from ...layout.infer import MOST_REPLICATED_ELEMENTS
from ...layout.shared import flatten, unflatten
from ...layout.sites import is_plain, teams_of_units, units
from ..analysis.divergence import Divergence
from ..context import Context
from ..program.owners import users_of_fragments
from ..program.updates import update_once
from ..redirect import Place, redirect, swap_buffers


def place_fragments(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Decide which fragments every thread holds whole, and which must live in shared memory."""
    reasons: dict[ir.Buffer, str] = {}
    for access in ir.accesses(kernel.body):
        if access.buffer.scope == "fragment":
            if access.buffer.dtype.bits != access.buffer.root.dtype.bits:
                reasons[access.buffer.root] = "it is viewed with another element width"
            elif access.atomic or (access.indices is None and access.region is None):
                reasons[access.buffer.root] = "its address is taken"
    teams = teams_of_units(kernel.body, context.team)
    owners = {}
    for fragment, users in users_of_fragments(teams).items():
        owners[fragment] = teams[users[0]]
        if other := next((teams[stmt] for stmt in users if teams[stmt] != owners[fragment]), None):
            reasons[fragment] = f"it is used by {owners[fragment]}, and by {other}"
    for fragment, stays in _written_plainly(kernel, owners, context).items():
        if stays and fragment not in reasons:
            context.layouts[fragment] = Layout.replicated(fragment.static_shape, owners[fragment].size)
        else:
            reasons.setdefault(fragment, "single threads write its elements outside T.Parallel")

    twins = {root: replace(root, scope="shared") for root in reasons}
    for view in ir.buffers_in(kernel.body):
        if view.base in reasons:
            twins[view] = replace(view, scope="shared", base=twins[view.root])
    for root, reason in reasons.items():
        context.note("conversion", f"the fragment {root.name} is kept in shared memory: {reason}", root.location)
        context.movable.add(twins[root])

    for buffer, mapping in kernel.layouts.items():
        if isinstance(mapping, ir.ThreadMap) and buffer.base is None and buffer not in (*reasons, *context.layouts):
            layout = from_thread_map(mapping, buffer.static_shape)
            if layout and layout.threads <= owners.get(buffer, context.team).size:
                context.layouts[buffer] = layout
            else:
                context.note("conversion", f"the T.Fragment of {buffer.name} has no regular form; it is only a hint")
    if not twins:
        return kernel
    return update_once(replace(kernel, body=swap_buffers(kernel.body, twins)), context, {*twins.values()})


def _written_plainly(kernel: ir.Kernel, owners: dict[ir.Buffer, ir.Team], context: Context) -> dict[ir.Buffer, bool]:
    """For each fragment written outside tile operations: whether every thread can keep and write its own full copy."""
    plain = [stmt for stmt in units(kernel.body) if is_plain(stmt)]
    found = {
        root: root.size <= MOST_REPLICATED_ELEMENTS for root in ir.roots_written(plain) if root.scope == "fragment"
    }
    if not found:
        return found
    divergence = Divergence(kernel, context.facts())
    for access in ir.accesses(plain):
        if access.writes and (root := access.buffer.root) in found:
            found[root] &= not any(divergence.varies(index, owners[root]) for index in access.indices or ())
    for branch in divergence.statements.intersection(ir.walk(plain)):
        inner = set(ir.accesses([branch]))
        for root in ir.roots_written([branch]) & found.keys():
            if any(each.reads and each.buffer.root is root and each not in inner for each in ir.accesses(kernel.body)):
                found[root] = False
    return found


def resolve_fragment_views(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Rewrites accesses to views as accesses to their fragment. Inference then sees a reshape as index arithmetic."""
    if not any(buffer.scope == "fragment" and buffer.base for buffer in ir.buffers_in(kernel.body)):
        return kernel

    def in_root(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Place | None:
        if buffer.scope != "fragment" or buffer.base is None:
            return None
        return buffer.root, unflatten(flatten(indices, buffer.shape), buffer.root.shape)

    return replace(kernel, body=redirect(kernel.body, in_root))
