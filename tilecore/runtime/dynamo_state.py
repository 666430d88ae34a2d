"""The two things that `torch.compile` support needs of Dynamo's internals. Both are for use while it traces."""

from __future__ import annotations

from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import NewGlobalVariable, PythonModuleVariable, TensorVariable

from .guards import Place


def guard_identity_of_value(context: Any) -> None:
    """For `comptime`: the graph then serves only calls in which the caller's `value` is the same object."""
    if source := context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker().source:
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def pending_changes() -> list[Place]:
    """The Python values, other than tensors, that the traced code has changed. Dynamo does so after the graph runs."""
    effects, changes = InstructionTranslator.current_tx().output.side_effects, list[Place]()
    for address, variable in effects.id_to_variable.items():
        stores = effects.store_attr_mutations.get(variable, {})
        names = [name for name, value in stores.items() if not isinstance(value, TensorVariable)]
        changes += [(address, name) for name in names]
        changes += [(None, name) for name in names if isinstance(variable, NewGlobalVariable | PythonModuleVariable)]
        changes += [(address, None)] if not stores and effects.is_modified(variable) else []
    return changes
