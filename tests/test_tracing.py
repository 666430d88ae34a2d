"""A traced function has Python's meaning or is refused. None of this depends on the target."""

import dataclasses
import enum
import operator
from typing import ClassVar

import pytest
import torch

import tilecore
import tilecore.language as T
from tilecore.errors import ProgramError

GAIN = 2.0


def results(body):
    """What the macro `body(values, out)` stores, given four variables that hold 1 to 4."""

    @T.prim_func
    def kernel(x: T.Tensor(4), out: T.Tensor(4)):
        with T.Kernel(1, threads=1):
            body([T.alloc_var("float32", init=x[i]) for i in range(4)], out)

    tilecore.compile(kernel, target="cpu")(torch.arange(1.0, 5), out := torch.full((4,), float("nan")))
    return out.tolist()


@T.macro
def rotate(new, old):
    for i in [0, 1, 2, 3]:
        new[i] = old[i - 1]


@T.macro
def rotate_given(new, *old):
    rotate(new, old)


@pytest.mark.parametrize("how", ["slice", "argument", "star", "tuple", "append", "shared"])
def test_a_copy_of_a_list_keeps_the_old_values(how):
    @T.macro
    def body(values, out):
        if how == "slice":
            for i, old in enumerate(values[-1:] + values[:-1]):
                values[i] = old
        elif how == "argument":
            rotate(values, list(values))
        elif how == "star":
            rotate_given(values, *values)
        elif how == "tuple":
            values[0], old = 0, list(values)
            rotate(values, old)
        elif how == "append":
            old = []
            for i in [0, 1, 2, 3]:
                old.append(operator.getitem(values, i))
            rotate(values, old)
        else:
            shared = []
            shared.extend(values)
            rotate(shared, list(values))
        for i in [0, 1, 2, 3]:
            out[i] = values[i]

    assert results(body) == [4, 1, 2, 3]


@pytest.mark.parametrize("how", ["first pass", "break", "def", "item"])
def test_what_would_differ_from_pass_to_pass_is_refused(how):
    @T.macro
    def body(values, out):
        for at, value in enumerate(values):
            for i in range(4):
                if how == "first pass":
                    if i == 0:
                        name = 0
                    out[i] = name
                    name = 1
                elif how == "break":
                    name = 0
                    if out[i] > 0:
                        break
                    name = 1
                elif how == "item":
                    values[at] += value
            break
        if how == "def":
            if values[0] > 0:

                def name():
                    return 0
            else:

                def name():
                    return 1

        out[0] = name

    said = {"item": "an item of `values`", "first pass": "`name` .* in its next pass"}.get(how, "`name` .* after it")
    with pytest.raises(ProgramError, match=said):
        results(body)


def test_a_macro_calls_its_base_class():
    class Base:
        @T.macro
        def apply(self, x):
            return x * 2

    class Derived(Base):
        @T.macro
        def apply(self, x):
            return super().apply(x) + 1

    @T.macro
    def body(values, out):
        T.fill(out, Derived().apply(values[2]))

    assert results(body) == [7] * 4


class Kind(enum.Enum):
    ONLY = 1

    def gain(self):
        return GAIN


@dataclasses.dataclass(frozen=True)
class Frozen:
    extra: dict = dataclasses.field(compare=False)
    common: ClassVar[float] = 2.0

    def gain(self):
        return self.common + self.extra["more"]


class Static:
    @staticmethod
    def gain():
        return 2.0


class Layers:
    def __init__(self):
        self.layers = torch.nn.ModuleList([torch.nn.Identity()] * 2)

    def gain(self):
        return len(self.layers)


CHANGES = {
    "an enum's global": (lambda: Kind.ONLY, lambda _, patch: patch.setitem(globals(), "GAIN", 3.0)),
    "a class variable": (lambda: Frozen({"more": 0}), lambda _, patch: patch.setattr(Frozen, "common", 3.0)),
    "a field that is not compared": (lambda: Frozen({"more": 0}), lambda *_: Frozen({"more": 1})),
    "a static method": (Static, lambda _, patch: patch.setattr(Static, "gain", staticmethod(lambda: 3.0))),
    "a list of modules": (Layers, lambda old, _: old.layers.insert(0, torch.nn.Identity())),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_to_what_an_argument_reaches_compiles_again(kind, monkeypatch):
    @tilecore.jit(target="cpu")
    def fill(out, setting):
        out: T.Tensor((1,), "float32")
        with T.Kernel(1, threads=1):
            out[0] = setting.gain()

    (make, change), out = CHANGES[kind], torch.full((1,), float("nan"))
    fill(out, setting := make())
    assert out.item() == 2
    fill(out, change(setting, monkeypatch) or setting)
    assert out.item() == 3
