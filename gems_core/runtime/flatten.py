"""Rewriting kernels so that tuple arguments become scalars, which every Triton accepts.

One kernel then serves any rank, with its sizes as run-time arguments and no table on the device.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import numbers
import textwrap
from dataclasses import dataclass
from types import FunctionType
from typing import Any
from zlib import crc32

import triton.language as tl

from gems_core._compat import triton_compile
from gems_core.plugin import Launch, Pointer, Scratch
from gems_core.symbolic import map_traced
from gems_core.symbolic.tape import pin

Lengths = tuple[tuple[str, int], ...]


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
    lengths, integers, widened = [], [], []
    for name, value in bound.arguments.items():
        if isinstance(value, tuple):
            lengths.append((name, len(value)))
            args += [_checked(item, name, function) for item in value]
            parts = zip(_parts(name, len(value)), value, strict=True)
            widened += [part for part, item in parts if triton_compile.needs_widening(item)]
        elif "constexpr" in str(function.__annotations__.get(name)):
            place = f"the constant {name} of {function.__name__}"
            args.append(map_traced(functools.partial(pin, place=place), value))
        else:
            args.append(value := _checked(value, name, function))
            if isinstance(value, int):
                integers.append(name)
                widened += [name] if triton_compile.needs_widening(value) else []
    name = f"gems_{function.__name__}"
    return FlatLaunch(
        _specialised(function, tuple(lengths), name, tuple(integers), tuple(widened), prologue), args
    )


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


def _parts(name: str, length: int) -> list[str]:
    return [f"{name}__{position}" for position in range(length)]


@functools.cache
def _specialised(
    function: FunctionType,
    lengths: Lengths,
    name: str,
    integers: tuple[str, ...] = (),
    widened: tuple[str, ...] = (),
    prologue: str = "",
) -> Any:
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    tuples, namespace = dict(lengths), {"tl": tl, **function.__globals__}
    definition.name, definition.decorator_list = name, []
    definition.body[:0] = ast.parse(prologue).body
    definition.args.args = [
        parameter
        for original in definition.args.args
        for parameter in (
            map(ast.arg, _parts(original.arg, tuples[original.arg])) if original.arg in tuples else [original]
        )
    ]
    for parameter in definition.args.args:
        if parameter.arg in widened:
            parameter.annotation = ast.parse("tl.int64", mode="eval").body
    source = ast.unparse(_TupleInliner(tuples, namespace).visit(definition)) + "\n"
    # Triton reads a kernel's text through `inspect`, which looks in linecache.
    filename = f"<{function.__module__}.{name} {id(function):x} {crc32(source.encode()):x}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    scalars = [part for parameter, length in lengths for part in _parts(parameter, length)]
    return triton_compile.jit(namespace[name], [*integers, *scalars])


class _TupleInliner(ast.NodeTransformer):
    """Spells out each use of a tuple parameter, and specialises the functions that it is passed to."""

    def __init__(self, tuples: dict[str, int], namespace: dict[str, Any]) -> None:
        self.tuples, self.namespace = tuples, namespace

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Tuple(self._spelled(node), ast.Load()) if node.id in self.tuples else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        passed = [*node.args, *(keyword.value for keyword in node.keywords)]
        if all(self._length(value) is None for value in passed):
            return self.generic_visit(node)
        if ast.unparse(node.func) == "len":
            return ast.Constant(self._length(node.args[0]))
        first, *attributes = ast.unparse(node.func).split(".")
        callee = triton_compile.python_function(
            functools.reduce(getattr, attributes, self.namespace.get(first))
        )
        if callee is None:
            return self.generic_visit(node)

        positional = dict(zip(_signature(callee).parameters, node.args, strict=False))
        keywords = {str(keyword.arg): keyword.value for keyword in node.keywords}
        known = {name: self._length(value) for name, value in (positional | keywords).items()}
        lengths = tuple((name, length) for name, length in known.items() if length is not None)
        name = "_".join([callee.__name__, *(str(length) for _, length in lengths)])
        specialised = _specialised(callee, lengths, name)
        while self.namespace.setdefault(name, specialised) is not specialised:
            name += "_"
        node.func = ast.Name(name, ast.Load())
        node.args = [part for value in positional.values() for part in self._spelled(value)]
        node.keywords = [
            ast.keyword(part_name, part)
            for keyword, value in keywords.items()
            for part_name, part in zip(self._names(keyword, value), self._spelled(value), strict=True)
        ]
        return node

    def _length(self, node: ast.expr) -> int | None:
        return self.tuples.get(node.id) if isinstance(node, ast.Name) else None

    def _names(self, name: str, value: ast.expr) -> list[str]:
        length = self._length(value)
        return [name] if length is None else _parts(name, length)

    def _spelled(self, node: ast.expr) -> list[ast.expr]:
        if isinstance(node, ast.Name) and node.id in self.tuples:
            return [ast.Name(part, ast.Load()) for part in _parts(node.id, self.tuples[node.id])]
        return [self.visit(node)]
