"""Python objects that change: under run-time control flow, and between two calls of a jit function."""

import collections
import dataclasses
import functools
import itertools
import sys
import types
import typing

import pytest
import torch

import tilecore
import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, guarded, poisoned

GAIN = 2
SETTINGS = {"offsets": [0]}


class Counter:
    def __init__(self):
        self.count = 0

    def __call__(self):
        self.count += 1
        return self.count


def closure():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


STATES = {
    "append": (lambda: [1], lambda s: s.append(2), sum),
    "pop": (lambda: [1, 2], lambda s: s.pop(), sum),
    "reverse": (lambda: [1, 2], lambda s: s.reverse(), lambda s: s[0]),
    "update": (lambda: {"a": 1}, lambda s: s.update(b=2), len),
    "nested": (lambda: {"a": ([1],)}, lambda s: s["a"][0].clear(), lambda s: len(s["a"][0])),
    "set": (set, lambda s: s.add(1), len),
    "next": (lambda: iter([1, 2, 3]), next, next),
    "cycle": (lambda: itertools.cycle([1, 2]), next, next),
    "generator": (lambda: [(n for n in [1, 2, 3])], lambda s: next(s[0]), lambda s: next(s[0])),
    "method": (Counter, lambda s: s(), lambda s: s.count),
    "closure": (closure, lambda s: s(), lambda s: s()),
}


@pytest.mark.parametrize("control", ["if", "else", "choice", "loop", "parallel"])
@pytest.mark.parametrize("kind", STATES)
def test_a_change_under_run_time_control_is_refused(kind, control):
    make, change, use = STATES[kind]
    with pytest.raises(ProgramError, match=r"test_python_state.py.*`state` is a Python object"):

        @T.prim_func
        def kernel(flag: T.int32, out: T.Tensor(4, "int32")):
            with T.Kernel(1, threads=1):
                state = make()
                if control == "if":
                    if flag > 0:
                        if flag > 1:
                            change(state)
                    out[0] = use(state)
                elif control == "else":
                    if flag > 0:
                        change(state)
                    else:
                        out[0] = use(state)
                elif control == "choice":
                    out[0] = [change(state), 1][1] if flag > 0 else 0
                    out[1] = use(state)
                else:
                    for i in T.serial(4) if control == "loop" else T.Parallel(4):
                        out[i] = use(state)
                        change(state)


def test_harmless_changes_are_allowed(build, device):
    log, squares = [], {}

    def square(n):
        return squares.setdefault(n, n * n)

    @T.prim_func
    def kernel(flag: T.int32, out: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=1):
            stack, once = [1], [5]
            for i in range(3):
                log.append("traced")
                terms = []
                for n in [1, 2]:
                    terms.append(square(n) * i)
                stack.append(10)
                out[i] = sum(terms) + sum(stack)
                stack.pop()
            if flag > 0:
                once.append(square(3))
                out[3] = sum(once) + sum(stack)

    out = poisoned(4, "int32", device)
    build(kernel)(1, out)
    assert_exact(out, [11, 16, 21, 15])
    assert log == ["traced"]


def offset():
    return SETTINGS["offsets"][0]


def test_an_eager_function_follows_what_it_reads(target, device, monkeypatch):
    class Layer:
        def __init__(self):
            self.options = types.SimpleNamespace(power=1)
            self.calls = 0

        @property
        def power(self):
            return self.options.power

        @tilecore.jit
        def apply(self, x):
            x: T.Tensor(4, "int32")
            out = T.empty(4, "int32")
            traces.append(None)
            with T.Kernel(1, threads=32):
                for i in T.Parallel(4):
                    out[i] = sign * x[i] ** self.power * GAIN + offset()
            return out

    layer, sign, traces, x = Layer(), 1, [], guarded(torch.arange(4, dtype=torch.int32), device)

    def check(count):
        layer.calls += 1
        assert_exact(layer.apply(x), sign * x**layer.power * GAIN + offset())
        assert len(traces) == count

    check(1)
    check(1)
    monkeypatch.setitem(globals(), "GAIN", 5)
    check(2)
    monkeypatch.setitem(globals(), "GAIN", 2)
    check(2)
    layer.options.power = 2
    check(3)
    sign = -1
    check(4)
    monkeypatch.setitem(SETTINGS, "offsets", [0])
    check(4)
    SETTINGS["offsets"][0] = 9
    check(5)


def test_a_factory_follows_what_it_reads(target, device, monkeypatch):
    class Options:
        shift = 1

    @T.macro
    def scaled(n):
        return n * GAIN

    @tilecore.jit(out_idx=0)
    def factory(options):
        @T.prim_func
        def kernel(out: T.Tensor(1, "int32")):
            with T.Kernel(1, threads=1):
                out[0] = scaled(10) + options.shift

        return kernel

    options = Options()
    first = factory(options)
    assert factory(options) is first
    options.shift = 3
    assert_exact(factory(options)(), [23])
    monkeypatch.setitem(globals(), "GAIN", 5)
    assert_exact(factory(options)(), [53])
    assert_exact(first(), [21])


class Scale(torch.nn.Module):
    factor = 2

    def forward(self, x):
        return x * self.factor


class Taps:
    factor = 2

    def __iter__(self):
        yield self.factor

    def apply(self, x):
        return x * 2


class Gain(typing.NamedTuple):
    unused: int

    def __call__(self, x):
        return x * GAIN


class Inherited(Scale):
    def forward(self, x):
        return super().forward(x)

    @functools.cached_property
    def kept(self):
        return 2

    def lazy(self):
        if self.late is None:
            self.late = 2
        return self.late


ELSEWHERE = "module", "private", "super", "layers", "cached", "lazy", "default", "wrapper", "function"


@pytest.mark.parametrize("way", ["forward", "iterated", "absent", "method", "tuple", *ELSEWHERE])
def test_a_change_is_seen_behind_a_call_that_names_nothing(target, device, monkeypatch, way):
    @tilecore.jit
    def apply(x, function):
        x: T.Tensor(1, "int32")
        out = T.empty(1, "int32")
        with T.Kernel(1, threads=1):
            out[0] = function(x[0])
        return out

    scale, taps, options = Scale(), Taps(), types.SimpleNamespace()
    module, child, layers = types.ModuleType("settings"), Inherited(), torch.nn.ModuleList([scale])
    module.factor, options._factor, child.late, table = 2, 2, None, dict.fromkeys("abcde", 2)
    wrapper, helper = collections.UserDict(f=2), lambda x: x * helper.factor
    helper.factor = 2
    function, change = {
        "wrapper": (lambda x: x * wrapper["f"], (wrapper, "f", 5)),
        "function": (helper, (helper, "factor", 5)),
        "module": (lambda x: x * getattr(module, "factor", 1), (module, "factor", 5)),
        "private": (lambda x: x * getattr(options, "_factor", 1), (options, "_factor", 5)),
        "super": (child, (child, "factor", 5)),
        "layers": (lambda x: layers[0](x), (scale, "factor", 5)),
        "cached": (lambda x: x * child.kept, (child, "kept", 5)),
        "lazy": (lambda x: x * child.lazy(), (child, "late", 5)),
        "default": (lambda x: x * table.setdefault("f", 2), (table, "f", 5)),
        "forward": (scale, (scale, "factor", 5)),
        "iterated": (lambda x: x * sum(taps), (taps, "factor", 5)),
        "absent": (lambda x: x * getattr(options, "factor", 2), (options, "factor", 5)),
        "method": (lambda x: taps.apply(x), (taps, "apply", lambda x: x * 5)),
        "tuple": (Gain(0), (sys.modules[__name__], "GAIN", 5)),
    }[way]
    x = guarded(torch.ones(1, dtype=torch.int32), device)
    assert_exact(apply(x, function), [2])
    monkeypatch.setitem(*change) if way in ("default", "wrapper") else monkeypatch.setattr(*change, raising=False)
    assert_exact(apply(x, function), [5])


def test_a_module_that_the_function_imports_is_followed(target, device, monkeypatch, tmp_path):
    (tmp_path / "lazy_settings").mkdir()
    (tmp_path / "lazy_settings" / "gains.py").write_text("GAIN = 2")
    monkeypatch.syspath_prepend(tmp_path)

    @tilecore.jit
    def apply(x):
        from lazy_settings import gains

        x: T.Tensor(1, "int32")
        out = T.empty(1, "int32")
        with T.Kernel(1, threads=1):
            out[0] = x[0] * gains.GAIN
        return out

    x = guarded(torch.ones(1, dtype=torch.int32), device)
    for gain in 5, 7, 2:  # at the first call, the module has not been imported yet
        before = apply(x)
        assert_exact(before, [sys.modules["lazy_settings.gains"].GAIN])
        sys.modules["lazy_settings.gains"].GAIN = gain
        assert_exact(apply(x), [gain])


def test_equal_settings_that_trace_differently_get_their_own_kernels(target, device):
    @dataclasses.dataclass(frozen=True)
    class Settings:
        step: float

    @tilecore.jit
    def advance(x, settings):
        x: T.Tensor(1, "int32")
        out = T.empty(1, "float64")
        with T.Kernel(1, threads=1):
            out[0] = x[0] + settings.step
        return out

    x = guarded(torch.tensor([2**24], dtype=torch.int32), device)
    assert_exact(advance(x, Settings(1)), [2**24 + 1])
    assert_exact(advance(x, Settings(1.0)), [2**24])  # the sum is a float32

    @dataclasses.dataclass(frozen=True)
    class Derived:
        half: dataclasses.InitVar[int]

        def __post_init__(self, half):
            object.__setattr__(self, "step", 2 * half)

    for step in 2, 4:
        assert_exact(advance(x, Derived(step // 2)), [2**24 + step])
        assert_exact(advance(x, type("Table", (dict,), {"step": step})()), [2**24 + step])
