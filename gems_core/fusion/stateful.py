"""Keeping an argument that has state of its own, such as a cache of keys and values, out of a block's trace.

Each block asks a cache for its own entry, so tracing its methods would trace every block apart.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

from gems_core._compat.dynamo import untraced


def stateful_among(values: Iterable[Any]) -> list[Any]:
    return [x for x in values if _methods(type(x))]  # type: ignore[arg-type]


@contextlib.contextmanager
def kept_out_of_traces(outer: list[Any]) -> Iterator[None]:
    """Within the context, Dynamo calls the methods of these stateful arguments and does not trace them."""
    # An encoder-decoder's cache holds two others.
    inner = [x for each in outer for x in stateful_among(vars(each).values())]
    added = []
    for each in (*outer, *inner):
        own, methods = vars(each), _methods(each.__class__)
        added.append((own, names := methods.keys() - own.keys()))
        own.update({name: MethodType(methods[name], each) for name in names})
    try:
        yield
    finally:
        for own, names in added:
            for name in names:
                own.pop(name, None)


@functools.lru_cache(maxsize=256)
def _methods(kind: type) -> dict[str, Callable[..., Any]]:
    """Empty for a class that is compared by value, and for one of torch's, which Dynamo knows."""
    homes = [each.__module__.partition(".")[0] for each in kind.__mro__[:-1]]
    if (
        not kind.__dictoffset__
        or kind.__eq__ is not object.__eq__
        or {"torch", "builtins", "enum"} & set(homes)
    ):
        return {}
    members = {name: inspect.getattr_static(kind, name) for name in dir(kind) if not name.startswith("__")}
    return {name: untraced(member) for name, member in members.items() if inspect.isfunction(member)}
