"""A generated program whose reference is the interpreter: its text, its arguments, and how it is to be compiled."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from tilecore.errors import ProgramError, TilecoreWarning

from ..harness import assert_exact, guarded
from .case import trace
from .interpreter import interpret
from .policies import forcing
from .values import Buffer, Value

MAY_BE_REFUSED = "  # has Python's meaning, or is refused"


def limits(dtype: str) -> list[int]:
    """The ends of an integer type, the middle of an unsigned one, and their neighbours."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    near = (centre + step for centre in (low, high, 0, high // 2) for step in (-5, -2, -1, 0, 1, 2, 5))
    return sorted({number for number in near if low <= number <= high})


@dataclass(frozen=True)
class Argument:
    """Outputs too start with random numbers, which shows a missing or a stray write."""

    shape: tuple[int, ...]
    dtype: str
    span: tuple[int, int] | None = None  # None draws from the type's limits
    same_as: str | None = None  # in some calls, that argument's tensor is passed for this one too

    def draw(self, numbers: np.random.Generator) -> np.ndarray:
        if self.span:
            return numbers.integers(*self.span, self.shape, endpoint=True)
        return numbers.choice(np.array(limits(self.dtype), self.dtype), self.shape)


@dataclass(frozen=True)
class Script:
    seed: int
    grid: tuple[int, int]
    threads: int
    tensors: dict[str, Argument]
    declarations: dict[str, list[str]]  # a name's lines are left out unless the body uses it
    body: tuple[str, ...]
    calls: tuple[dict[str, int], ...]  # the int32 parameters
    kinds: frozenset[str]
    configs: dict[str, object] = field(default_factory=dict)
    forced: tuple[str, ...] = ()

    def _lines(self) -> list[str]:
        lines = list(self.body)
        for name, declaration in reversed(self.declarations.items()):
            if re.search(rf"\b{name}\b", "\n".join(lines)):
                lines[:0] = declaration
        return lines

    def _used_tensors(self) -> dict[str, Argument]:
        words = set(re.findall(r"\w+", "\n".join(self._lines())))
        return {name: each for name, each in self.tensors.items() if name in words}

    @property
    def source(self) -> str:
        parameters = [f"{name}: T.Tensor({each.shape}, {each.dtype!r})" for name, each in self._used_tensors().items()]
        parameters += [f"{name}: T.int32" for name in self.calls[0]]
        head = f"@T.prim_func\ndef generated({', '.join(parameters)}):\n"
        launch = f"    with T.Kernel({self.grid[0]}, {self.grid[1]}, threads={self.threads}) as (bx, by):\n"
        return head + launch + "".join(f"        {line}\n" for line in self._lines())

    def __str__(self) -> str:
        return f"# seed {self.seed}, pass_configs={self.configs}, forced: {self.forced}\n{self.source}"

    def compile(self, build):
        with forcing(self.forced), warnings.catch_warnings():
            if "uncleared" in self.kinds:
                warnings.simplefilter("ignore", TilecoreWarning)
            return build(trace(self.source), pass_configs=self.configs)

    def check(self, build, device: str):
        """Returns the kernel. It runs in the emulator first, so no deadlock or stray access reaches a GPU."""
        expected = [self._interpreted(call) for call in range(len(self.calls))]
        try:
            kernel = self.compile(build)
        except ProgramError as refusal:
            doubtful = [line.endswith(MAY_BE_REFUSED) for line in self.body]
            if not any(doubtful) or "<generated" not in str(refusal):
                raise
            # The rest of the program must compile, which also shows that those lines were the cause.
            body = [
                re.sub(r"\S.*", "pass", line) if drop else line for line, drop in zip(self.body, doubtful, strict=True)
            ]
            return replace(self, body=tuple(body)).check(build, device)
        for place in dict.fromkeys(["cpu", device]):
            for call, (scalars, buffers) in enumerate(zip(self.calls, expected, strict=True)):
                tensors = self._arguments(call, lambda data, dtype, place=place: _tensor(data, dtype, place))
                kernel(*tensors.values(), *scalars.values())
                for name, tensor in tensors.items():
                    try:
                        assert_exact(tensor, _tensor(buffers[name].data, buffers[name].dtype, "cpu"))
                    except AssertionError as wrong:
                        raise AssertionError(f"{name}, on {place}, in call {call} with {scalars}: {wrong}") from None
        return kernel

    def _arguments(self, call: int, make) -> dict:
        """Only the first call passes distinct tensors throughout."""
        made = {}
        for name, each in self._used_tensors().items():
            numbers = np.random.default_rng([self.seed, call, *name.encode()])
            made[name] = made[each.same_as] if call and each.same_as in made else make(each.draw(numbers), each.dtype)
        return made

    def _interpreted(self, call: int) -> dict[str, Buffer]:
        buffers = self._arguments(call, Buffer)
        interpret(self.source, buffers | {name: Value(number, "int32") for name, number in self.calls[call].items()})
        return buffers

    def _without(self, at: int) -> Iterator[Script]:
        """Without that statement, and then with only its body."""
        depths = [len(line) - len(line.lstrip()) for line in self.body]
        end = next((n for n in range(at + 1, len(depths)) if depths[n] <= depths[at]), len(depths))
        for inside in [(), tuple(line[4:] for line in self.body[at + 1 : end])][: 1 + (end > at + 1)]:
            smaller = replace(self, body=self.body[:at] + inside + self.body[end:])
            try:
                compile(ast.parse(smaller.source), "", "exec")
                smaller._interpreted(0)
            except (SyntaxError, NameError, AssertionError):
                continue
            yield smaller

    def shrunk(self, build, failure: type[Exception]) -> Script:
        """Drops statements for as long as the program fails in the same way in the emulator."""

        def fails(script: Script) -> bool:
            try:
                script.check(build, "cpu")
            except Exception as found:
                return type(found) is failure
            return False

        script, at = self, 0
        while at < len(script.body):
            smaller = next(filter(fails, script._without(at)), None)
            script, at = (smaller, at) if smaller else (script, at + 1)
        return script


def _tensor(data: np.ndarray, dtype: str, device: str) -> torch.Tensor:
    values = torch.from_numpy(data.astype("float32" if dtype == "bfloat16" else dtype))
    return guarded(values.to(getattr(torch, dtype)), device)
