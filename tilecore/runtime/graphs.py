"""Calls of kernels and jit functions under `torch.compile`.

A call goes through three stages:

1. Dynamo traces `call`, and puts one opaque node, `_expand`, into its graph.
2. torch runs `_expand` on fake tensors. It compiles the kernel for the sizes at hand, to learn what is written and
   what is returned, and calls the operator `tilecore::NAME` with the outputs' sizes as arguments. So torch's caches,
   which look only at the graph, see all that matters.
3. At run time the operator makes the ordinary call, which picks a specialisation as it always does.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cache
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes

from .. import ir
from ..errors import ArgumentError
from ..language._values.sketch import example_of, is_symbol, stand_ins
from .arguments import Signature
from .custom_op import as_tuple
from .dynamo_state import pending_changes
from .graph_values import objects_in, packed, unpacked
from .kernel import JITKernel
from .tensors import name_of
from .traceable import Traceable, find

_library = torch.library.Library("tilecore", "FRAGMENT")  # type: ignore[no-untyped-call]


def call(handle: str, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: Sequence[Any] | None) -> Any:
    """`f(*args, **kwargs)` or, with `inputs`, `f.compile(*args, **kwargs)(*inputs)`."""
    arguments = packed((args, kwargs, inputs))
    if _awaits_a_change(handle, ("tuple", *objects_in(arguments))):
        torch._dynamo.graph_break(msg="the compiled code changes a Python value that a tilecore function then reads")
    return _expand(handle, arguments)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _awaits_a_change(handle: str, objects: Any) -> bool:
    """Whether the callee would see the old value of something that the graph changes, as by `self.scale = 2`."""
    changes, callee = pending_changes(), find(handle)
    if not changes or isinstance(callee, JITKernel):
        return False
    return not callee._places(unpacked(objects)).isdisjoint(changes)


class LateKernel:
    """What a factory returns under `torch.compile`. The factory itself runs only when this is used."""

    def __init__(self, factory: Traceable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._factory, self._args, self._kwargs = factory, args, kwargs

    def __call__(self, *inputs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call(self._factory._handle, self._args, self._kwargs, inputs)
        return self._kernel()(*inputs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _kernel(self) -> Any:
        return self._factory.compile(*self._args, **self._kwargs)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._kernel(), name)


def _resolve(callee: Any, args: Any, kwargs: Any, inputs: Any) -> tuple[JITKernel, Sequence[Any]]:
    """The kernel of a real call, and its inputs."""
    if isinstance(callee, JITKernel):
        return callee, args
    if inputs is not None:
        return callee.compile(*args, **kwargs), inputs
    function, kwargs, _ = callee._choose(args, kwargs)
    kernel, pick, values = function._eager_call(args, kwargs)
    return kernel, pick(values)


@dataclass(frozen=True)
class _Hole:
    """A placeholder in a `_Site`'s arguments, for item `number` of the operator's symbolic numbers and tensors."""

    number: int


@dataclass(frozen=True)
class _Site:
    """A call in a graph, apart from its tensors and its symbolic numbers."""

    handle: str
    arguments: Any
    outputs: tuple[tuple[torch.dtype, torch.device, int], ...]  # the last is the number of dimensions
    checked: set[JITKernel] = field(default_factory=set, repr=False)  # these write only what the graph expects


_sites: dict[str, _Site] = {}


def _site(key: str) -> _Site:
    if key not in _sites:
        raise ArgumentError(f"the graph that calls {key} was traced in another process; compile it in this one")
    return _sites[key]


def _layouts(site: _Site, sizes: Sequence[Any]) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """Each output's shape and strides."""
    left = iter(sizes)
    return ((tuple(itertools.islice(left, rank)), tuple(itertools.islice(left, rank))) for _, _, rank in site.outputs)


def _returned(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _describe(key: str, sizes: Sequence[Any], *values: Any) -> Any:
    site = _site(key)
    pairs = zip(_layouts(site, sizes), site.outputs, strict=True)
    return _returned([torch.empty_strided(*layout, dtype=dtype, device=on) for layout, (dtype, on, _) in pairs])


def _run(key: str, sizes: list[int], numbers: list[Any], read: list[Any], written: Sequence[Any] = ()) -> Any:
    site, values = _site(key), [*numbers, *read, *written]
    arguments = unpacked(site.arguments, lambda leaf: values[leaf.number] if type(leaf) is _Hole else leaf)
    kernel, inputs = _resolve(find(site.handle), *arguments)
    if kernel not in site.checked:
        for name, tensor in _written(kernel, inputs):
            if not any(tensor is each for each in written):
                raise _differs(kernel, f"writes {name}")
        site.checked.add(kernel)
    outputs = as_tuple(kernel(*inputs))
    found = [(each.dtype, each.shape) for each in outputs]
    if found != [(kind[0], layout[0]) for kind, layout in zip(site.outputs, _layouts(site, sizes), strict=True)]:
        raise _differs(kernel, f"returns {found}")
    return _returned(outputs)


def _differs(kernel: JITKernel, how: str) -> ArgumentError:
    return kernel._signature.error(
        f"this specialisation {how}, unlike the one that torch.compile saw. If a size decides that, compile with "
        "dynamic=False; if tuning does, call the function once beforehand; if a global does, reset torch.compiler"
    )


@cache
def _operator(name: str, outputs: int, writes: bool, has_effects: bool) -> Any:
    """torch lets an operator that writes return only a fixed number of tensors, so each number is an overload."""
    overload = f"returns_{outputs}{'_in_place' * writes}{'_with_effects' * has_effects}"
    values = "str site, SymInt[] sizes, Scalar[] numbers, Tensor[] read" + ", Tensor(a!)[] written" * writes
    _library.define(f"{name}.{overload}({values}) -> ({', '.join(['Tensor'] * outputs)})")  # type: ignore[no-untyped-call]
    _library.impl(f"{name}.{overload}", _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"tilecore::{name}.{overload}", _describe, lib=_library)
    operator = getattr(getattr(torch.ops.tilecore, name), overload)
    return torch.fx.has_side_effect(operator) if has_effects else operator


def _written(kernel: JITKernel, inputs: Sequence[Any]) -> list[tuple[str, torch.Tensor]]:
    """The inputs that a call may write. If it writes through any raw address, those passed as a `T.ptr` count."""
    uses = kernel._uses
    return [
        (name_of(parameter), value)
        for parameter, value in zip(kernel._signature.inputs, inputs, strict=False)
        if isinstance(value, torch.Tensor)
        and (parameter in uses.written if isinstance(parameter, ir.Buffer) else uses.writes_addresses)
    ]


def _leaves(value: Any) -> list[Any]:
    if is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list | tuple) else [value]


def _example(value: Any) -> Any:
    """Replace a symbol by its value in the current call, and a fake tensor by a meta tensor of concrete shape."""
    if not isinstance(value, torch.Tensor):
        return example_of(value)
    shape, strides = (list(map(example_of, each)) for each in (value.shape, value.stride()))
    return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")


def _allocated(program: ir.Program, kernel: JITKernel, inputs: Sequence[Any], device: torch.device) -> Sequence[Any]:
    """Fake outputs. The program has the kernel's parameters, and perhaps further ones that `inputs` ends with."""
    signature = Signature(replace(program, outputs=kernel._signature.outputs, workspaces=()), None)
    whole = list(inputs)
    for at in signature.allocated:
        whole.insert(at, ...)
    if len(inputs) != len(signature.inputs):
        names = ", ".join(map(name_of, kernel._signature.inputs))
        raise signature.error(f"expected {len(kernel._signature.inputs)} arguments ({names}), got {len(inputs)}")
    return as_tuple(signature.fake_results(inputs, device, whole))


def _for_any_size(
    function: Any, args: Any, kwargs: Any, kernel: JITKernel, inputs: Sequence[Any], device: torch.device
) -> Sequence[Any] | None:
    """Fake outputs with symbolic shapes, when compile-time values are symbols. None if the graph must specialise."""
    given = zip(kernel._signature.inputs, inputs, strict=False)
    touched = kernel._ordinary.outline.touched
    if any(isinstance(each, ir.Buffer) and value is not None and each not in touched for each, value in given):
        return None  # another specialisation probably uses that tensor, and may write it
    if not kernel.out_idx:
        return ()

    def label(parameter: Any) -> tuple[str, Any]:
        return name_of(parameter), getattr(parameter, "location", None)

    token = stand_ins.set(symbols := dict[ir.Var, Any]())
    try:
        sketch = function.get_tir(*args, **kwargs)
        if len(by_label := {label(each): each for each in sketch.parameters}) != len(sketch.parameters):
            return None
        parameters = (*(by_label[label(each)] for each in kernel.prim_func.parameters), *symbols)
        return _allocated(replace(sketch, parameters=parameters), kernel, [*inputs, *symbols.values()], device)
    except Exception:  # the code before T.Kernel needs a concrete number, or an output is made after it
        return None
    finally:
        stand_ins.reset(token)


def _foresee(callee: Any, arguments: Any, device: torch.device | None) -> tuple[JITKernel, Any, Sequence[Any]]:
    """For a call on fake tensors: a kernel that it may run, that kernel's inputs, and its outputs."""
    args, kwargs, inputs = unpacked(arguments)
    if isinstance(callee, JITKernel):
        return callee, args, _allocated(callee.prim_func, callee, args, device or callee.device)
    with _disable_current_modes():
        example_args, example_kwargs, _ = unpacked(arguments, _example)
        function, tuned = callee._foresee(example_args, example_kwargs)
        kwargs, example_kwargs = kwargs | tuned, example_kwargs | tuned
        if inputs is None:
            kernel, pick, _ = function._eager_call(example_args, example_kwargs)
            inputs = pick(function._bind(*args, **kwargs))
        else:
            kernel = function.compile(*example_args, **example_kwargs)
    device = device or kernel.device
    fixed = function._compile_time_values(args, kwargs, function._readings(example_args, example_kwargs))
    if symbols := [each for each in _leaves(fixed) if is_symbol(each)]:
        if (outputs := _for_any_size(function, args, kwargs, kernel, inputs, device)) is not None:
            return kernel, inputs, outputs
        for symbol in symbols:
            guard_scalar(symbol)
    return kernel, inputs, _allocated(kernel.prim_func, kernel, inputs, device)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
@torch.fx.has_side_effect  # a call in place has no result that would keep it in the graph
def _expand(handle: str, arguments: Any) -> Any:
    leaves = {id(each): each for each in _leaves(arguments)}.values()  # a tensor that is passed twice stays one
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    if tensors and all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in tensors):  # backend="eager"
        kernel, inputs = _resolve(find(handle), *unpacked(arguments))
        return kernel(*inputs)

    kernel, inputs, outputs = _foresee(find(handle), arguments, tensors[0].device if tensors else None)
    # torch may hand the operator a copy of what it writes. Other views of that memory must then be of the copy too.
    bases = {id(each if each._base is None else each._base) for _, each in _written(kernel, inputs)}
    read, written = list[Any](), list[Any]()
    for each in tensors:
        (written if id(each if each._base is None else each._base) in bases else read).append(each)
    numbers = [each for each in leaves if is_symbol(each) and not isinstance(each, torch.SymBool)]
    holes: dict[int, Any] = {id(each): _Hole(number) for number, each in enumerate([*numbers, *read, *written])}
    holes |= {id(each): guard_scalar(each) for each in leaves if isinstance(each, torch.SymBool)}  # Inductor takes none

    def with_holes(value: Any) -> Any:
        return tuple(map(with_holes, value)) if isinstance(value, tuple) else holes.get(id(value), value)

    site = _Site(handle, with_holes(arguments), tuple((each.dtype, each.device, each.ndim) for each in outputs))
    name = re.sub(r"\W", "_", handle.rpartition("#")[0], flags=re.ASCII)
    _sites.setdefault(key := f"{name}:{hashlib.sha256(repr((site, len(written))).encode()).hexdigest()[:16]}", site)
    sizes = [size for each in outputs for size in (*each.shape, *each.stride())]
    with torch.no_grad():  # as in an ordinary call, autograd knows of a kernel only through an autograd.Function
        operator = _operator(name, len(outputs), bool(written), kernel._uses.has_effects)
        results = operator(key, sizes, numbers, read, *[written] * bool(written))
    return list(results) if len(outputs) > 1 else results
