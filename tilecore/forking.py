"""Locks that a forked child finds open. It has none of the other threads, so nobody would release theirs."""

from __future__ import annotations

import os
import sys
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakSet

L = TypeVar("L")
_locks: WeakSet[Any] = WeakSet()


def fork_safe(lock: L) -> L:
    """For a Lock or an RLock that guards work which can be started afresh."""
    _locks.add(lock)
    return lock


def _locks_of_cached_properties() -> list[Any]:
    """Before Python 3.12 each has one, for all instances of its class."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("tilecore") and module]
    classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    members = (member for each in classes for member in vars(each).values() if isinstance(member, cached_property))
    return [vars(member)["lock"] for member in members if "lock" in vars(member)]


def _open_locks() -> None:
    for lock in (*_locks, *_locks_of_cached_properties()):
        if not (hasattr(lock, "_is_owned") and lock._is_owned()):  # the thread that forked will release its own
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_open_locks)
