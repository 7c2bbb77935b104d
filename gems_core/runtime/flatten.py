"""Rewriting kernels so that tuple arguments become scalars, which every Triton accepts.

One kernel then serves any rank and any number of operands, with its sizes as run-time arguments and no table
on the device. The calls of a `Body` become its code.
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
import numbers
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple
from zlib import crc32

import triton.language as tl

from gems_core._compat import triton_compile
from gems_core.expression.body import Body
from gems_core.plugin import Launch, Pointer, Scratch
from gems_core.runtime.kernels import folds
from gems_core.runtime.unrolling import Group, Known, Unroller, leaves
from gems_core.symbolic import map_traced
from gems_core.symbolic.tape import pin

Forms = tuple[tuple[str, Any], ...]
"""For each parameter that is rewritten, a `Body`, or a `Group` of those, of `_Fixed` values and of None for
each value that arrives at launch."""


class _Fixed(NamedTuple):
    text: str


@dataclass(frozen=True)
class FlatLaunch:
    """A launch with one positional value for each parameter of `kernel`."""

    kernel: Any
    args: list[Any]


def flatten(launch: Launch, prologue: str = "") -> FlatLaunch:
    """`prologue` is a statement for the kernel to begin with."""
    function = triton_compile.python_function(launch.kernel)
    if function is None:
        raise TypeError(f"Launch.kernel must be a @triton.jit function, not {launch.kernel!r}")
    try:
        bound = _signature(function).bind(**launch.args)
    except TypeError as error:
        raise TypeError(f"Launch.args do not fit the kernel {function.__name__}: {error}") from None
    bound.apply_defaults()
    args: list[Any] = []
    forms, integers, widened = [], [], []
    for name, value in bound.arguments.items():
        is_constant = "constexpr" in str(function.__annotations__.get(name))
        if is_constant:
            place = f"the constant {name} of {function.__name__}"
            value = map_traced(functools.partial(pin, place=place), value)
        if isinstance(value, tuple | Body):
            items: list[Any] = []
            forms.append((name, _form(value, is_constant, items)))
            args += [_checked(item, name, function) for item in items]
            widened += [f"{name}__{n}" for n, x in enumerate(items) if triton_compile.needs_widening(x)]
        elif is_constant:
            args.append(value)
        else:
            args.append(value := _checked(value, name, function))
            if isinstance(value, int):
                integers.append(name)
                widened += [name] if triton_compile.needs_widening(value) else []
    name = f"gems_{function.__name__}"
    return FlatLaunch(
        _specialised(function, tuple(forms), name, tuple(integers), tuple(widened), prologue), args
    )


def _form(value: Any, is_constant: bool, passed: list[Any]) -> Any:
    """The values that arrive at launch are added to `passed`."""
    if isinstance(value, tuple):
        return Group(tuple(_form(x, is_constant, passed) for x in value), getattr(value, "_fields", ()))
    if isinstance(value, Body):
        return value
    if is_constant or value is None or isinstance(value, str):
        return _Fixed(repr(value))
    passed.append(value)
    return None


def _checked(value: Any, name: str, function: FunctionType) -> Any:
    if value is None or isinstance(value, int | float | Pointer | Scratch):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    raise TypeError(
        f"Launch.args gives {name} of the kernel {function.__name__} a {type(value).__name__}; "
        "a parameter that is no tl.constexpr takes "
        "a Pointer, a Scratch, an int, a float, None or a tuple of those"
    )


_signature = functools.cache(inspect.signature)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    return value.map(change) if isinstance(value, Group) else change(value)


def _known(name: str, form: Any) -> Known:
    """What stands for the parameter `name` in the kernel's code."""
    count = itertools.count()

    def known(leaf: Any) -> Any:
        if leaf is None:
            return ast.Name(f"{name}__{next(count)}", ast.Load())
        return ast.Constant(ast.literal_eval(leaf.text)) if isinstance(leaf, _Fixed) else leaf

    return _mapped(known, form)


def _passed(value: Known) -> list[ast.expr]:
    return [leaf for leaf in leaves(value) if not isinstance(leaf, Body | ast.Constant)]


@functools.cache
def _specialised(
    function: FunctionType,
    forms: Forms,
    name: str,
    integers: tuple[str, ...] = (),
    widened: tuple[str, ...] = (),
    prologue: str = "",
) -> Any:
    definition = ast.parse(_source(function)).body[0]
    assert isinstance(definition, ast.FunctionDef)
    known = {parameter: _known(parameter, form) for parameter, form in forms}
    parts = {parameter: list(map(ast.unparse, _passed(value))) for parameter, value in known.items()}
    namespace = {"tl": tl, **function.__globals__}
    if any(isinstance(leaf, Body) for value in known.values() for leaf in leaves(value)):
        # A kernel's own module may import another, for a fork that does not map Triton's.
        namespace = {"libdevice": triton_compile.libdevice(), **namespace, **folds.BY_NAME}
    definition.name, definition.decorator_list = name, []
    definition.args.args = [
        parameter
        for original in definition.args.args
        for parameter in (map(ast.arg, parts[original.arg]) if original.arg in parts else [original])
    ]
    for parameter in definition.args.args:
        if parameter.arg in widened:
            parameter.annotation = ast.parse("tl.int64", mode="eval").body
    unroller = Unroller(known, functools.partial(_specialised_call, namespace))
    try:
        definition.body = ast.parse(prologue).body + unroller.function_body(definition.body)
    except TypeError as error:
        code = function.__code__
        place = f"{code.co_filename}:{code.co_firstlineno + unroller.line - 1}"
        raise TypeError(f"in the kernel {function.__name__} ({place}): {error}") from error
    source = ast.unparse(definition) + "\n"
    # Triton reads a kernel's text through `inspect`, which looks in linecache.
    filename = f"<{function.__module__}.{name} {id(function):x} {crc32(source.encode()):x}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return triton_compile.jit(namespace[name], [*integers, *itertools.chain(*parts.values())])


@functools.cache
def _source(function: FunctionType) -> str:
    return textwrap.dedent(inspect.getsource(function))


def _specialised_call(
    namespace: dict[str, Any], call: ast.Call, args: list[Known], keywords: dict[str, Known]
) -> ast.Call | None:
    """The call of a version of a ``@triton.jit`` function that takes these tuples. None for any other."""
    first, *attributes = ast.unparse(call.func).split(".")
    callee = triton_compile.python_function(functools.reduce(getattr, attributes, namespace.get(first)))
    if callee is None:
        return None

    def form(leaf: Any) -> Any:
        if isinstance(leaf, ast.Constant):
            return _Fixed(repr(leaf.value))
        return leaf if type(leaf) is Body else None

    def spread(value: Known) -> list[ast.expr]:
        return [value] if isinstance(value, ast.expr) else _passed(value)

    given = dict(zip(_signature(callee).parameters, args, strict=False)) | keywords
    forms = tuple((key, _mapped(form, x)) for key, x in given.items() if not isinstance(x, ast.expr))
    # Triton tells the functions of one kernel apart by their names.
    mark = crc32(repr([(key, _mapped(_text, value)) for key, value in forms]).encode())
    name = f"{callee.__name__}_{mark:x}"
    specialised = _specialised(callee, forms, name)
    while namespace.setdefault(name, specialised) is not specialised:
        name += "_"
    named = [
        ast.keyword(key if isinstance(value, ast.expr) else f"{key}__{n}", part)
        for key, value in keywords.items()
        for n, part in enumerate(spread(value))
    ]
    return ast.Call(ast.Name(name, ast.Load()), [part for arg in args for part in spread(arg)], named)


def _text(leaf: Any) -> Any:
    if not isinstance(leaf, Body):
        return leaf
    names = map("v{}".format, itertools.count())
    return leaf.render([next(names) for _ in leaf.parameters], names.__next__)
