"""Extends another library's method, where that library offers no hook."""

import functools
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]


def wrap(owner: object, name: str, hook: Method) -> None:
    """`hook` is called with the original function, and then with the call's own arguments."""
    found = getattr(owner, name)
    original = getattr(found, "__func__", found)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, method if found is original else classmethod(method))
