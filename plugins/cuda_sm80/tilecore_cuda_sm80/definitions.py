"""Helpers for a plugin's table of instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tilecore_cuda_common import DeviceFunction

Define = Callable[..., DeviceFunction]  # from an `ir.Call`'s constants


def by_name(*instructions: Define | DeviceFunction) -> dict[str, Define]:
    """An instruction that has no constants is given as its definition."""

    def entry(given: Define | DeviceFunction) -> tuple[str, Define]:
        return (given.name, lambda: given) if isinstance(given, DeviceFunction) else (given.__name__, given)

    return dict(map(entry, instructions))


def without_operands(name: str, ptx: str, model: str, needs: Iterable[DeviceFunction] = ()) -> DeviceFunction:
    """An instruction with no operands, across which the compiler may move no access to memory."""
    return DeviceFunction.define(f"void {name}()", f'asm volatile("{ptx};" ::: "memory");', model, needs)
