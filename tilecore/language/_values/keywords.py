"""The names by which users know a function and its parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def described(function: F, name: str, doc: str) -> F:
    """Give one of a family of functions, which share their code, its own name and docstring."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def formerly(**present_names: str) -> Callable[[F], F]:
    """With `@formerly(lo="min_val")`, a call may also give `min_val` as `lo=`."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def called(*arguments: Any, **keywords: Any) -> Any:
            for old, present in present_names.items():
                if old in keywords and present not in keywords:
                    keywords[present] = keywords.pop(old)
            return function(*arguments, **keywords)

        vars(called)["_formerly"] = present_names
        return cast(F, called)

    return decorate
