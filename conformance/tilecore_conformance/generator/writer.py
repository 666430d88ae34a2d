"""What the writers of scripts have in common: seeded choices, names and indented lines."""

from __future__ import annotations

import random
from contextlib import contextmanager

from .scripts import Argument


class Writer:
    def __init__(self, seed: int) -> None:
        self.seed, self.random = seed, random.Random(seed)
        self.tensors: dict[str, Argument] = {}
        self.declarations: dict[str, list[str]] = {}
        self.lines: list[str] = []
        self.kinds: set[str] = set()
        self.depth = self.names = 0

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def name(self, prefix: str) -> str:
        self.names += 1
        return f"{prefix}{self.names}"

    def write(self, *lines: str) -> None:
        self.lines += ["    " * self.depth + line for line in lines]

    @contextmanager
    def under(self, header: str):
        self.write(f"{header}:")
        self.depth += 1
        yield
        if self.lines[-1].endswith(":"):
            self.write("pass")
        self.depth -= 1
