"""How the code that computes a batch uses each attribute and global variable. Pure.

The values before and after a batch cannot tell `self.tokens += n` from `self.tokens = n`, so the
source is read.
"""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, Literal

Use = Literal["added", "set", "read"]

_BASES = ("torch", "transformers", "lightning", "pytorch_lightning")
_FIRST_TIME = re.compile(r" not in |^not hasattr\(| is None$")


def uses_in(
    owner: object, methods: Collection[str], skipped: Collection[str] = ()
) -> tuple[dict[str, set[Use]], dict[str, Any]]:
    """In those methods and all that they call, by names such as `self.total`; and the globals.

    `self.model.task = 1` also gives `.task`, and so does reading it.
    """
    holders = [it for it in type(owner).__mro__ if it.__module__.partition(".")[0] not in _BASES]
    uses: dict[str, set[Use]] = defaultdict(set)
    variables: dict[str, Any] = {}
    names = [f"self.{it}" for it in methods]
    for name in names:
        own = name.removeprefix("self.")
        found = [vars(it).get(own) for it in (owner, *holders)] if own != name else []
        found = [it.fget if isinstance(it, property) else it for it in found]
        for function in filter(inspect.isfunction, found or [variables.get(name)]):
            function = inspect.unwrap(function)
            if is_users := function.__module__ == "__main__":
                variables = function.__globals__
            elif not found:
                continue
            for used, use in _uses(function):
                if "." in used or (is_users and used in function.__code__.co_names):
                    uses[used].add(use)
                    if used not in names and used.removeprefix("self.") not in skipped:
                        names.append(used)
    return uses, variables


def _uses(function: Any) -> Iterator[tuple[str, Use]]:
    try:
        source = inspect.getsource(function)
        tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):  # With no known use, a change is named.
        return
    known: dict[ast.AST | None, Use | None] = {}
    for node in ast.walk(tree):  # Parents come first.
        match node:
            case ast.If(test, body, otherwise) if _FIRST_TIME.search(ast.unparse(test)):
                # It starts a count. Each batch of a step would add a start that is not zero.
                starts = [
                    it.targets[0]
                    for it in body
                    if isinstance(it, ast.Assign)
                    and (otherwise or not (isinstance(it.value, ast.Constant) and it.value.value))
                ]
                for start in (it for it in starts if _name(it).split(".")[-1] in ast.unparse(test)):
                    alike = (it for it in ast.walk(test) if _name(it) == _name(start))
                    known |= dict.fromkeys(map(_root, (start, *alike)))
            case ast.AugAssign(target, ast.Add() | ast.Sub()):
                known[_root(target)] = "added"
            case ast.Assign([target], ast.BinOp(left, ast.Add() | ast.Sub())) if _is_same(
                target, left
            ):
                known[_root(target)] = known[_root(left)] = "added"
            case ast.Call(ast.Attribute(target, "append" | "extend" | "add_")):
                known[_root(target)] = "added"
            case ast.AugAssign(target):
                known[_root(target)] = "read"
            case _ if isinstance(getattr(node, "ctx", None), ast.Store):
                known.setdefault(_root(node), "set")
                inner = (it for it in ast.walk(node) if isinstance(it, ast.Attribute))
                yield from ((f".{it.attr}", "set") for it in inner)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            yield f".{node.attr}", "read"
        if _root(node) is node and (use := known.get(node, "read")):
            yield _name(node), use


def _root(node: ast.AST) -> ast.AST | None:
    """The `self.sums` of `self.sums[name].total`."""
    match node:
        case ast.Attribute(ast.Name("self")) | ast.Name():
            return node
        case ast.Call(ast.Name("getattr"), [ast.Name("self"), ast.Constant(), *_]):
            return node
        case ast.Subscript(inner) | ast.Attribute(inner):
            return _root(inner)
        case ast.Call(ast.Attribute(inner, "setdefault" | "get")):
            return _root(inner)
    return None


def _name(node: ast.AST) -> str:
    match root := _root(node):
        case ast.Call(args=[_, ast.Constant(str(name)), *_]):
            return f"self.{name}"
    return ast.unparse(root) if root else ""


def _is_same(target: ast.expr, value: ast.expr) -> bool:
    """`sums[name]` is also `sums.get(name, 0)`, and `self.n` is `getattr(self, "n", 0)`."""
    text = re.sub(r"^getattr\(self, '(\w+)', 0(\.0)?\)$", r"self.\1", ast.unparse(value))
    return ast.unparse(target) == re.sub(r"\.get\((.*), 0(\.0)?\)$", r"[\1]", text)
