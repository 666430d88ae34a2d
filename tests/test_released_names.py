"""Every public name of a release stays, and can be called as it could then.

At a release, record its names with `python tests/test_released_names.py > tests/released/VERSION.txt`. Where a
function only passes its `*args` on, the record may spell them out.
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

import tilecore
from tilecore_conformance.kernels import matmul

CORE = "autotuner backend errors hookspecs ir language layout lowered plugin profiler target testing"
CUDA = "helpers targets tensor_map warp_product"
MODULES = [
    "tilecore",
    *(f"tilecore.{name}" for name in CORE.split()),
    *(f"tilecore.simt{name}" for name in ("", ".emulator", ".printer", ".warp_product")),
    *(f"tilecore_cuda_{name}.api" for name in ("sm80", "sm90")),
    "tilecore_cuda_common",
    *(f"tilecore_cuda_common.{name}" for name in CUDA.split()),
]
RELEASES = sorted((Path(__file__).parent / "released").glob("*.txt"))
PASSES = """
    trace refuse_mistakes drop_unlaunched_body name_loaded_operands place_fragments lay_out_memory
    stage_tile_operations choose_evictions seal_divergent_code schedule_source choose_products
    resolve_fragment_views infer_layouts place_storage schedule_tiles order_tiles lower_tile_operations place_waits
    schedule_blocks allocate_storage plan_shared_memory place_barriers vectorize compute_addresses
    note_bank_conflicts
""".split()
Parameter = inspect.Parameter


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("tilecore")


def public_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    names = (name for name in vars(module) if not name.startswith("_"))
    own = (name for name in names if name.isupper() or getattr(vars(module)[name], "__module__", "") == module.__name__)
    return [name for name in own if name != "TYPE_CHECKING"]


def fields_of(kind):
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def signature(value):
    """Without annotations, and with `...` for a default that is no literal."""

    def plain(each):
        is_literal = each.default in (None, each.empty) or type(each.default) in (bool, int, float, str)
        return each.replace(annotation=each.empty, default=each.default if is_literal else ...)

    if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)) or not is_ours(value):
        return ""
    if isinstance(value, enum.EnumMeta):  # its constructor is Python's, and differs from version to version
        return ""
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # an exception, whose constructor is Python's
        return ""
    if any(each.name.startswith("_") and each.default is each.empty for each in parameters):
        return ""  # only the compiler can call it
    return str(inspect.Signature(list(map(plain, parameters)))).replace("Ellipsis", "...")


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(public_names(module)):
            value = getattr(module, name)
            yield f"{module.__name__}:{name}{signature(value)}"
            if inspect.isclass(value) and is_ours(value):
                members = {*fields_of(value), *(each for base in value.__mro__ if is_ours(base) for each in vars(base))}
                for member in sorted(each for each in members if not each.startswith("_")):
                    yield f"{module.__name__}:{name}.{member}{signature(getattr(value, member, None))}"


def parse(text, value=None):
    """With the present name of each parameter that `value` also takes under an earlier one."""
    renamed = getattr(value.__init__ if inspect.isclass(value) else value, "_formerly", {})
    found = inspect.signature(eval(f"lambda {text[1:-1]}: None", {"inf": float("inf")}))
    return found.replace(parameters=[p.replace(name=renamed.get(p.name, p.name)) for p in found.parameters.values()])


def why_broken(old, new):
    """The first way in which a call that fits the old signature fails, or means something else, under the new one."""
    parameters = old.parameters.values()
    by_position = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    by_name = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    kinds = {p.kind for p in new.parameters.values()}
    if lost := [p for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.kind not in kinds]:
        return f"{lost[0]} is gone"
    needed = [p for p in parameters if p.default is p.empty]
    calls = [
        (by_position, [p for p in by_name if p not in by_position]),
        ([p for p in by_position if p not in by_name], by_name),
        ([p for p in by_position if p in needed], [p for p in by_name if p in needed and p not in by_position]),
    ]
    for positional, named in calls:
        try:
            bound = new.bind(*positional, **{p.name: p for p in named})
        except TypeError as problem:
            return str(problem)
        for name, given in bound.arguments.items():
            if isinstance(given, Parameter) and given.name != name and given.name in new.parameters:
                return f"{given.name} has moved"
    changed = (p for p in by_name if p.name in new.parameters and new.parameters[p.name].default != p.default)
    return next((f"the default of {p.name} has changed" for p in changed if p.default not in (p.empty, ...)), None)


def problems(lines):
    for line in lines:
        path, bracket, parameters = line.partition("(")
        owner, _, member = path.rpartition(".") if "." in path.partition(":")[2] else (path, "", "")
        try:
            value = pkgutil.resolve_name(owner)
            value = value if not member else None if member in fields_of(value) else getattr(value, member)
        except (ImportError, AttributeError):
            yield f"{path} is gone"
            continue
        if bracket and callable(value) and (now := signature(value) or signature(value.__call__)):
            if why := why_broken(parse(bracket + parameters, value), parse(now)):
                yield f"{path}: {why}: {bracket}{parameters} is now {now}"
        elif bracket and not callable(value):
            yield f"{path} can no longer be called"


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_names_and_signatures_stay(release):
    assert list(problems(release.read_text().splitlines())) == []


def test_get_ir_takes_the_released_names_of_passes():
    kernel = tilecore.compile(matmul(128, 128, 128), target="sm_80")
    assert all(kernel.get_ir(after=name).startswith("program") for name in PASSES)


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        ("(a, b=1, c=2)", False),
        ("(a=0, b=1, *, c=2)", False),
        ("(a, c=2, b=1)", True),
        ("(a, b=2)", True),
        ("(x, b=1)", True),
        ("(a, *, b=1)", True),
        ("(a, b=1, *, c)", True),
    ],
)
def test_a_break_is_seen(new, is_broken):
    assert bool(why_broken(parse("(a, b=1)"), parse(new))) == is_broken


if __name__ == "__main__":
    print(*surface(), sep="\n")
