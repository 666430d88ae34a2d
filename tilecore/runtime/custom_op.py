"""A kernel as a `torch.library` custom operator."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import ir
from .arguments import Signature

if TYPE_CHECKING:
    from .kernel import JITKernel

_handles: dict[str, str] = {}  # of the kernel that each operator runs


def as_tuple(results: Any) -> tuple[Any, ...]:
    return () if results is None else tuple(results) if isinstance(results, list | tuple) else (results,)


def define(name: str, kernel: JITKernel, signature: Signature) -> Any:
    if name.count("::") != 1:
        raise signature.error(f'an operator\'s name has the form "library::operator", unlike {name!r}')
    if _handles.get(name, kernel._handle) != kernel._handle:
        warnings.warn(f"the operator {name} is redefined, for its earlier callers too", stacklevel=3)
    _handles[name] = kernel._handle
    declarations, mutated = [], []
    for at, parameter in enumerate(signature.inputs):
        if not isinstance(parameter, ir.Buffer):
            dtype = ir.dtype_of(parameter)
            kind = "float" if dtype.is_float else "bool" if dtype == "bool" else "SymInt"
        elif parameter in kernel._uses.written:
            kind = f"Tensor(a{at}!)"
            mutated.append(f"arg{at}")
        else:
            kind = "Tensor"
        declarations.append(f"{kind} arg{at}")  # the user's names need not be valid in a schema
    count = len(signature.outputs)
    schema = f"({', '.join(declarations)}) -> " + ("Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})")

    def returned(results: Any) -> Any:
        return tuple(results) if count > 1 else results

    def run(*arguments: Any) -> Any:
        return returned(kernel(*arguments))

    def describe(*arguments: Any) -> Any:
        device = next((value.device for value in arguments if isinstance(value, torch.Tensor)), kernel.device)
        return returned(signature.fake_results(arguments, device))

    operator = torch.library.custom_op(name, run, mutates_args=mutated, schema=schema)
    operator.register_fake(describe)
    if kernel._uses.has_effects:  # else torch removes a call whose results are not used
        torch.fx.has_side_effect(operator._opoverload)
    return operator


def add_backward(operator: Any, signature: Signature, backward: Callable[..., Any], takes_outputs: bool) -> None:
    differentiable = [
        at
        for at, parameter in enumerate(signature.inputs)
        if isinstance(parameter, ir.Buffer) and parameter.dtype.is_float
    ]

    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values = (*inputs, *(as_tuple(output) if takes_outputs else ()))
        ctx.scalars = [None if isinstance(value, torch.Tensor) else value for value in values]
        ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in values))

    def differentiate(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        saved = zip(ctx.saved_tensors, ctx.scalars, strict=True)
        values = (scalar if tensor is None else tensor for tensor, scalar in saved)
        results = as_tuple(backward(*values, *(gradient.contiguous() for gradient in gradients)))
        if len(results) != len(differentiable):
            problem = f"its backward gave {len(results)} gradients for {len(differentiable)} floating-point tensors"
            raise signature.error(problem)
        return tuple(map(dict(zip(differentiable, results, strict=True)).get, range(len(signature.inputs))))

    operator.register_autograd(differentiate, setup_context=remember)
