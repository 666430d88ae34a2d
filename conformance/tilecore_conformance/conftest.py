"""Runs each test on the targets of the installed plugins, and ends with a table of what ran where.

A plugin's first target gets every test, and its others those marked `smoke`, unless an earlier one has the same
features and shared memory. `--target` or TILECORE_TARGET names targets to run everything on instead. TILECORE_PLUGINS
narrows the run to the plugins that it names.
"""

from __future__ import annotations

import gc
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch

import tilecore
from tilecore import ir
from tilecore.errors import TargetError
from tilecore.runtime import cache
from tilecore.runtime.build import Build
from tilecore.runtime.plugins import registry
from tilecore.target import Target

_TARGETS = pytest.StashKey[dict[Target, bool]]()  # whether each gets every test
_PROGRAMS, _BATCH, _SCRIPTS = 10, 10, 20
_WARPS = "warps of 32 lanes"  # counts as a feature, which only a target with narrower ones lacks
# So many cases use these features in passing that no mark names them.
_READ_OFF_PROGRAMS = {"atomics", "fp8", "fp4", "print", "rounding_modes", _WARPS}
_AMONG_32_LANES = {"shuffle", "shuffle_xor", "ballot", "match_any", "active_lanes", "sync_warp"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--target", action="append", default=[], help="run every conformance test on this target")
    parser.addoption("--programs", type=int, help="how many programs each generator runs on each target")
    parser.addoption("--first-seed", type=int, default=0, help="the seed of the first interpreted program")
    parser.addoption("--first-batch", type=int, default=0, help="the seed of the first batch of random programs")
    parser.addoption("--shrink", action="store_true", help="reduce a random program that fails; this can take minutes")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "smoke: also runs on each plugin's secondary targets")
    config.addinivalue_line("markers", "needs(*features): is skipped on a target that lacks one of the features")
    config.addinivalue_line("markers", "calls(*names): is skipped unless the enabled plugins supply these operations")
    try:
        config.stash[_TARGETS] = _choose_targets(config.getoption("--target", []))
    except TargetError as failure:
        raise pytest.UsageError(str(failure)) from None


def _choose_targets(asked: list[str]) -> dict[Target, bool]:
    installed = registry()
    if names := ",".join(asked or [os.environ.get("TILECORE_TARGET", "")]).replace(",", " ").split():
        return {installed.resolve(name): True for name in names}
    if installed.problems:
        raise TargetError("\n".join(installed.reports()))
    chosen = os.environ.get("TILECORE_PLUGINS", "").replace(",", " ").split() or sorted(installed.plugins)
    found = {target: at == 0 for name in chosen for at, target in enumerate(installed.plugins[name].targets)}
    if not found:
        raise TargetError(f"the plugins {', '.join(chosen)} have no target")
    kinds = [(target.features, target.shared_bytes) for target in found]
    return {each: full for at, (each, full) in enumerate(found.items()) if full or kinds.index(kinds[at]) == at}


def pytest_collection_finish() -> None:
    gc.freeze()  # the collector then skips torch, TVM and the tests themselves


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "target" in metafunc.fixturenames:
        is_smoke = metafunc.definition.get_closest_marker("smoke") is not None
        targets = [target for target, in_full in metafunc.config.stash[_TARGETS].items() if in_full or is_smoke]
        metafunc.parametrize("target", targets, ids=[target.name for target in targets], indirect=True)
    asked = metafunc.config.getoption("--programs", None)
    if "script_seed" in metafunc.fixturenames:
        total, first = _SCRIPTS if asked is None else asked, metafunc.config.getoption("--first-seed", 0)
        metafunc.parametrize("script_seed", range(first, first + total), ids="seed{}".format)
    if "batch" in metafunc.fixturenames:
        total, first = _PROGRAMS if asked is None else asked, metafunc.config.getoption("--first-batch", 0)
        batches = list(enumerate((min(_BATCH, total - done) for done in range(0, total, _BATCH)), first))
        metafunc.parametrize("batch", batches, ids=[f"batch{number}" for number, _ in batches])


def _features_used(program: ir.Program) -> set[str]:
    used = set()
    for stmt in (stmt for kernel in program.kernels for stmt in ir.walk(kernel.body)):
        nodes = [node for expr in ir.exprs_of(stmt) for node in ir.subexpressions(expr)]
        dtypes = {*(buffer.dtype for buffer in ir.buffers_in([stmt])), *map(ir.dtype_of, nodes)}
        used |= {f"fp{dtype.bits}" for dtype in dtypes if dtype.is_float and dtype.bits <= 8}
        modes = (ir.ROUNDED.get(ir.function_of(node), ("", "rn"))[1] for node in nodes if ir.op_of(node) == "call")
        used |= {"rounding_modes" for mode in modes if mode != "rn"}
        used |= {"atomics"} if isinstance(stmt, ir.Atomic) else set()
        called = stmt.name if isinstance(stmt, ir.Call) else ""
        used |= {"print"} if called == "print" else {_WARPS} if called in _AMONG_32_LANES else set()
    return used


@pytest.fixture
def target(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Target:
    """The target under test. It is also the default of `tilecore.compile` and `tilecore.jit` during the test."""
    chosen: Target = request.param
    backend = registry().backends[chosen.backend]
    plugin = next(plugin.name for plugin in registry().plugins.values() if chosen in plugin.targets)
    used = backend.device(chosen) if "device" in request.fixturenames else torch.device("cpu")
    where = "emulated" if backend.emulates(chosen, used) else "hardware"
    area = request.path.stem.removeprefix("test_")
    request.node.user_properties.append(("conformance", f"{area} {plugin} {where}"))
    for mark in request.node.iter_markers("needs"):
        if missing := sorted(set(mark.args) - chosen.features):
            pytest.skip(f"{chosen.name} lacks {', '.join(missing)}")
    for mark in request.node.iter_markers("calls"):
        if missing := sorted(set(mark.args) - registry().operations.keys()):
            pytest.skip(f"no enabled plugin supplies T.{missing[0]}")
    build, features = Build.__init__, chosen.features | (set() if 1 < chosen.warp_size < 32 else {_WARPS})

    def build_or_skip(self: Build, program: ir.Program, target: Target, *others: Any, **named: Any) -> None:
        if missing := sorted(_features_used(program) - features):
            pytest.skip(f"{target.name} lacks {', '.join(missing)}")
        build(self, program, target, *others, **named)

    if not features >= _READ_OFF_PROGRAMS:
        monkeypatch.setattr(Build, "__init__", build_or_skip)
    monkeypatch.setenv("TILECORE_TARGET", chosen.name)
    monkeypatch.setenv("TILECORE_VERIFY", "1")
    monkeypatch.setattr(cache, "_enabled", False)  # each case is to assemble a real binary
    return chosen


@pytest.fixture
def device(target: Target) -> str:
    """Where tensors go: "cuda" if the GPU present can run the target, else "cpu"."""
    return registry().backends[target.backend].device(target).type


@pytest.fixture
def build(target: Target) -> Callable[..., tilecore.JITKernel]:
    """`tilecore.compile` for the target."""
    return partial(tilecore.compile, target=target)


@pytest.fixture
def machine_code(target: Target, device: str) -> Callable[[tilecore.JITKernel], str]:
    """A kernel's disassembly for the target itself. Without a disassembler the test is skipped, except in CI."""

    def read(kernel: tilecore.JITKernel) -> str:
        if device == "cuda" and torch.cuda.get_device_capability() != target.version:
            pytest.skip(f"the kernel is assembled for this GPU, not for {target.name}")
        try:
            return kernel.get_sass()
        except TargetError as failure:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(failure))

    return read


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """The table is read from the reports, which is all that xdist's workers send back."""
    cells: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for outcome in "passed", "failed", "error", "skipped", "xfailed":
        for report in terminalreporter.stats.get(outcome, ()):
            if label := dict(getattr(report, "user_properties", ())).get("conformance"):
                area, plugin, where = label.split()
                cells[area, plugin][{"passed": where, "skipped": "skipped"}.get(outcome, "FAILED")] += 1
    if not cells:
        return
    areas, plugins = (sorted(set(names)) for names in zip(*cells, strict=True))
    rows = [["area", *plugins]]
    for area in areas:
        counts = (cells[area, plugin].items() for plugin in plugins)
        rows.append([area, *(", ".join(f"{count} {what}" for what, count in cell) or "-" for cell in counts)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    terminalreporter.section("conformance")
    for row in rows:
        terminalreporter.line("   ".join(map(str.ljust, row, widths)).rstrip())
    properties = (dict(report.user_properties) for report in terminalreporter.stats.get("passed", ()))
    if generated := [kinds for each in properties for kinds in each.get("generated", ())]:
        shares = sorted(Counter(kind for kinds in generated for kind in kinds).items())
        terminalreporter.line(f"{len(generated)} random programs passed: {', '.join(f'{n} {k}' for k, n in shares)}")
