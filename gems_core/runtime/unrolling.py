"""Working out, in a kernel's syntax tree, everything that it does with tuples and bodies.

What remains uses only scalars and blocks. A tuple is a `Group` of the expressions that stand for its items.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gems_core.expression.body import Body


@dataclass(frozen=True)
class Group:
    items: tuple[Any, ...]
    fields: tuple[str, ...] = ()
    """Of a named tuple."""

    def map(self, change: Callable[[Any], Any]) -> Group:
        """With `change` applied to each item that is no group, at any depth."""
        return Group(tuple(x.map(change) if type(x) is Group else change(x) for x in self.items), self.fields)


Known = Group | Body | ast.expr
Specialise = Callable[[ast.Call, list[Known], dict[str, Known]], "ast.Call | None"]


def leaves(value: Any) -> Iterator[Any]:
    if type(value) is Group:
        for item in value.items:
            yield from leaves(item)
    else:
        yield value


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _assignment(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value, lineno=0)


_UNKNOWN = object()


def _static(node: Any) -> Any:
    """The value of an expression of constants alone."""
    if not isinstance(node, ast.expr) or any(isinstance(x, ast.Name | ast.Call) for x in ast.walk(node)):
        return _UNKNOWN
    return eval(ast.unparse(node), {})


class Unroller:
    """For one function. `specialise` rewrites a call that passes tuples or bodies to another."""

    def __init__(self, known: dict[str, Known], specialise: Specialise) -> None:
        self._known, self._specialise = known, specialise
        self._outer: set[str] = set()
        """The tuples that were assigned outside the present loop or branch, whose variables it must reuse."""
        self._statements: list[ast.stmt] = []
        self._temporaries: set[str] = set()
        self.line = 1
        """Of the statement that it has reached, counted from the start of the function."""

    def function_body(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        module = ast.Module(self._block(statements), [])
        # A loop may load every input for a body that reads only some.
        while self._drop_unused(module):
            pass
        return module.body

    def _drop_unused(self, module: ast.Module) -> bool:
        nodes = list(ast.walk(module))
        unused = self._temporaries - {x.id for x in nodes if type(x) is ast.Name and type(x.ctx) is ast.Load}
        if not unused:
            return False
        self._temporaries -= unused
        for node, field in itertools.product(nodes, ("body", "orelse")):
            if isinstance(block := getattr(node, field, None), list) and block:
                kept = [
                    x
                    for x in block
                    if not (type(x) is ast.Assign and getattr(x.targets[0], "id", "") in unused)
                ]
                block[:] = kept or [ast.Pass()]
        return True

    def _fresh(self) -> str:
        name = f"v__{len(self._temporaries)}"
        self._temporaries.add(name)
        return name

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        saved = self._statements, self._known, self._outer
        self._statements, self._known, self._outer = [], dict(self._known), set(self._known)
        self._run(statements)
        block = self._statements
        self._statements, self._known, self._outer = saved
        return block or [ast.Pass()] * bool(statements)

    def _run(self, statements: Sequence[ast.stmt]) -> None:
        for node in statements:
            self.line = node.lineno
            if isinstance(node, ast.Assign) and len(node.targets) == 1:
                self._assign(node.targets[0], self._value(node.value))
            elif isinstance(node, ast.For):
                self._for(node)
            elif isinstance(node, ast.If | ast.While):
                test = self._plain(node.test)
                if type(node) is ast.If and (holds := _static(test)) is not _UNKNOWN:
                    self._run(node.body if holds else node.orelse)
                else:
                    self._emit(type(node)(test, self._block(node.body), self._block(node.orelse)))
            else:
                self._emit(self._with_plain_parts(node))

    def _emit(self, statement: ast.stmt) -> None:
        statement.lineno = 0  # Of all locations, `ast.unparse` reads only this one.
        self._statements.append(statement)

    def _for(self, node: ast.For) -> None:
        iterated = self._value(node.iter)
        if not isinstance(iterated, Group):
            self._emit(ast.For(node.target, _spelled(iterated), self._block(node.body), []))
            return
        for item in self._held(iterated).items:
            self._bind(node.target, item)
            self._run(node.body)
        for name in ast.walk(node.target):
            self._known.pop(getattr(name, "id", ""), None)

    def _bind(self, target: ast.expr, value: Known) -> None:
        if isinstance(target, ast.Name):
            self._known[target.id] = value
        elif isinstance(target, ast.Tuple) and isinstance(value, Group):
            for part, item in _unpacked(target, value):
                self._bind(part, item)
        else:
            raise TypeError(f"{ast.unparse(target)} does not fit the items of its loop")

    def _assign(self, target: ast.expr, value: Known) -> None:
        if isinstance(value, ast.expr):
            for name in ast.walk(target):
                self._known.pop(getattr(name, "id", ""), None)
            self._emit(ast.Assign([target], value))
            return
        # Copies, since the items may be variables that change later.
        value = value.map(self._copied) if isinstance(value, Group) else value
        if isinstance(target, ast.Tuple) and isinstance(value, Group):
            for part, item in _unpacked(target, value):
                self._assign(part, item)
        elif isinstance(target, ast.Name) and target.id in self._outer and target.id in self._known:
            for old, new in zip(leaves(self._known[target.id]), leaves(value), strict=True):
                if isinstance(old, ast.Name):
                    self._emit(_assignment(old.id, new))
        else:
            self._bind(target, value)

    def _copied(self, value: Any) -> Any:
        if isinstance(value, Body | ast.Constant):
            return value
        self._emit(_assignment(name := self._fresh(), value))
        return _name(name)

    def _held(self, group: Group) -> Group:
        """With each item in a variable, so that it is computed once."""
        return group.map(lambda x: x if type(x) is ast.Name else self._copied(x))

    def _plain(self, node: ast.expr) -> ast.expr:
        return _spelled(self._value(node))

    def _with_plain_parts(self, node: Any) -> Any:
        node = copy.copy(node)
        for field, value in ast.iter_fields(node):
            setattr(node, field, self._plain_part(value))
        return node

    def _plain_part(self, part: Any) -> Any:
        if isinstance(part, list):
            return [self._plain_part(item) for item in part]
        if isinstance(part, ast.expr):
            return self._plain(part)
        return self._with_plain_parts(part) if isinstance(part, ast.AST) else part

    def _value(self, node: ast.expr) -> Known:
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                return self._known.get(name, node)
            case ast.Attribute(value=owner, attr=field):
                base = self._value(owner)
                if isinstance(base, Group) and field in base.fields:
                    return base.items[base.fields.index(field)]
                return ast.Attribute(_spelled(base), field, node.ctx)
            case ast.Subscript(value=owner, slice=key):
                return _item(self._value(owner), self._plain(key), node.ctx)
            case ast.BinOp(left=left, op=op, right=right):
                first, second = self._value(left), self._value(right)
                if isinstance(first, Group) and isinstance(second, Group) and type(op) is ast.Add:
                    return Group(first.items + second.items)
                return ast.BinOp(_spelled(first), op, _spelled(second))
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as op], comparators=[ast.Constant(value=None)]):
                if isinstance(self._value(node.left), Group | Body):
                    return ast.Constant(type(op) is ast.IsNot)
            case ast.IfExp(test=test) if (holds := _static(self._plain(test))) is not _UNKNOWN:
                return self._value(node.body if holds else node.orelse)
            case ast.Tuple(elts=parts, ctx=ast.Load()):
                items = tuple(map(self._value, parts))
                plain = [item for item in items if isinstance(item, ast.expr)]
                return ast.Tuple(plain, ast.Load()) if len(plain) == len(items) else Group(items)
            case ast.ListComp(generators=[ast.comprehension(ifs=[]) as loop]):
                if isinstance(iterated := self._value(loop.iter), Group):
                    return Group(tuple(self._each(loop.target, iterated, node.elt)))
            case ast.Call():
                return self._call(node)
        return self._with_plain_parts(node)

    def _each(self, target: ast.expr, iterated: Group, element: ast.expr) -> Iterator[Known]:
        outer = self._known
        for item in self._held(iterated).items:
            self._known = dict(outer)
            self._bind(target, item)
            yield self._value(element)
        self._known = outer

    def _as_group(self, nodes: Sequence[ast.expr]) -> Group:
        """A tuple or a list that is written out among them is a group too."""
        return Group(
            tuple(
                self._as_group(x.elts) if isinstance(x, ast.Tuple | ast.List) else self._value(x)
                for x in nodes
            )
        )

    def _call(self, node: ast.Call) -> Known:
        function = self._value(node.func)
        if isinstance(function, Body):
            names = [ast.unparse(x) for x in leaves(self._held(self._as_group(node.args)))]
            lines, results = function.render(names, self._fresh)
            self._statements += ast.parse("\n".join(lines)).body
            return Group(tuple(map(_name, results)))
        args = [self._value(arg) for arg in node.args]
        groups = [arg.items for arg in args if isinstance(arg, Group)]
        if groups and len(groups) == len(args):
            match getattr(function, "id", None):
                case "len":
                    return ast.Constant(len(groups[0]))
                case "zip":
                    return Group(tuple(map(Group, zip(*groups, strict=False))))
                case "enumerate":
                    return Group(tuple(Group((ast.Constant(n), x)) for n, x in enumerate(groups[0])))
        keywords = {str(keyword.arg): self._value(keyword.value) for keyword in node.keywords}
        call = ast.Call(_spelled(function), [], [])
        if not all(isinstance(x, ast.expr) for x in (*args, *keywords.values())):
            if specialised := self._specialise(call, args, keywords):
                return specialised
        call.args = [_spelled(arg) for arg in args]
        call.keywords = [ast.keyword(name, _spelled(value)) for name, value in keywords.items()]
        return call


def _unpacked(target: ast.Tuple, value: Group) -> Iterator[tuple[ast.expr, Any]]:
    if len(target.elts) != len(value.items):
        raise TypeError(f"{len(target.elts)} names cannot take a tuple of {len(value.items)}")
    return zip(target.elts, value.items, strict=True)


def _item(base: Known, key: ast.expr, context: ast.expr_context) -> Known:
    if isinstance(base, Group):
        if isinstance(key, ast.Slice):
            ends = [None if x is None else _static(x) for x in (key.lower, key.upper, key.step)]
            if _UNKNOWN not in ends:
                return Group(base.items[slice(*ends)])
        elif (index := _static(key)) in range(-len(base.items), len(base.items)):
            return base.items[index]
    # Triton itself indexes a tuple that is written out, by the constant of a `tl.static_range`.
    return ast.Subscript(_spelled(base), key, context)


def _spelled(value: Known) -> ast.expr:
    if isinstance(value, Body):
        raise TypeError("a kernel can only call a body, or pass it to another @triton.jit function")
    return ast.Tuple([_spelled(x) for x in value.items], ast.Load()) if isinstance(value, Group) else value
