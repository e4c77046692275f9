"""Rewrite a kernel's source for what its objects cannot see: annotations, `range`, `if` and plain `=`.

Lines keep their numbers. A function whose source is missing, or has changed, runs as it is.
"""

import ast
import builtins
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from localneuron.errors import is_internal
from localneuron.nki import assignment
from localneuron.nki.counters import Predicate
from localneuron.nki.indices import Mask
from localneuron.nki.language.loops import sequential_range
from localneuron.nki.tensors import Tensor
from localneuron.nki.trace import Scope, current
from localneuron.nki.typing import TensorSpec

_HOOKS, _TEST = "_nki_hooks_", "_nki_test_"
_LOOPS = frozenset({"affine_range", "range", "sequential_range"})


@contextmanager
def _scoped(test: Predicate) -> Iterator[Predicate]:
    trace = current()
    scope = trace.scope = Scope(trace.scope, site=trace.scope.visit(trace.source()))
    try:
        yield test
        trace.flush()
    finally:
        trace.leave(scope)


class _Hooks:
    """What the rewritten code calls."""

    @staticmethod
    def loop(function: Any) -> Any:
        return sequential_range if function is builtins.range else function

    @staticmethod
    def branch(test: Any) -> Any:
        return _scoped(test) if type(test) is Predicate else nullcontext(test)

    @staticmethod
    def annotated(value: Any, annotation: Callable[[], Any]) -> Any:
        if type(value) is Tensor:
            try:
                spec = annotation()
            except NameError:  # Python itself never evaluates it.
                return value
            if isinstance(spec, TensorSpec) and spec.shape is not None:
                value.assert_shape(spec.shape)
        return value

    @staticmethod
    def rebound(value: Any, old: Callable[[], Any]) -> Any:
        """`b = nl.loop_reduce(...)` folds into the `b` that there is."""
        try:
            earlier = old()
        except NameError:
            return value
        if type(earlier) is not Tensor or not earlier.storage.scope.is_open or earlier.sizes != value.sizes:
            return value
        assignment.assign(earlier, value)
        return earlier

    @staticmethod
    def both(first: Any, second: Callable[[], Any]) -> Any:
        if type(first) is not Mask:
            return first and second()
        current().warn(
            "Masks are joined with `and`, which is not supported",
            cause="the device may keep only the last of them. Here all apply",
            fix="Write (a) & (b).",
        )
        return first & second()


def _hook(name: str, like: ast.AST, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(_HOOKS, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), like)


def _deferred(body: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)


def _callee(node: ast.AST | None) -> str | None:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", None)


class _Rewriter(ast.NodeTransformer):
    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node

    def visit_For(self, node: ast.For) -> Any:
        self.generic_visit(node)
        # The device traces the body once, so a `return` at its end does not cut the loop short.
        is_loop = _callee(node.iter) in _LOOPS
        after = (
            [node.body.pop()]
            if is_loop and len(node.body) > 1 and isinstance(node.body[-1], ast.Return)
            else []
        )
        if isinstance(node.iter, ast.Call) and _callee(node.iter) == "range":
            node.iter.func = _hook("loop", node.iter, node.iter.func)
        return [node, *after]

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        item = ast.withitem(_hook("branch", node.test, node.test), ast.Name(_TEST, ast.Store()))
        node.test = ast.copy_location(ast.Name(_TEST, ast.Load()), node.test)
        return ast.copy_location(ast.With([item], [node]), node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        if node.value is not None and isinstance(node.annotation, ast.Subscript):
            node.value = _hook("annotated", node, node.value, _deferred(node.annotation))
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if _callee(node.value) == "loop_reduce" and isinstance(name := node.targets[0], ast.Name):
            node.value = _hook("rebound", node, node.value, _deferred(ast.Name(name.id, ast.Load())))
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        self.generic_visit(node)
        if node.arg == "mask" and isinstance(node.value, ast.BoolOp) and isinstance(node.value.op, ast.And):
            joined, *others = node.value.values
            for other in others:
                joined = _hook("both", node.value, joined, _deferred(other))
            node.value = joined
        return node


def _compiled(definition: ast.FunctionDef, like: CodeType) -> CodeType:
    """Inside a function that has the original's free variables, so that they stay free."""
    outer: Any = ast.parse(f"def outer({', '.join((_HOOKS, *like.co_freevars))}): pass")
    outer.body[0].body = [definition]
    code = compile(ast.fix_missing_locations(outer), like.co_filename, "exec", dont_inherit=True)
    for name in ("outer", definition.name):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code


def _ingredients(code: CodeType) -> set[Any]:
    numbers = (constant for constant in code.co_consts if isinstance(constant, int | float))
    return {*code.co_names, *code.co_varnames, *numbers}


@lru_cache(maxsize=1024)
def _rewritten_code(code: CodeType, file: str) -> CodeType | None:
    try:
        lines, first = inspect.getsourcelines(code)
        is_indented = lines[0][:1].isspace()
        tree: Any = ast.parse("if 1:\n" * is_indented + "".join(lines))
        definition = (tree.body[0] if is_indented else tree).body[0]
        if not isinstance(definition, ast.FunctionDef) or definition.name != code.co_name:
            return None
        ast.increment_lineno(tree, first - 1 - is_indented)
        definition.name, definition.decorator_list = "_nki_kernel_", []
        if not _ingredients(_compiled(definition, code)) <= _ingredients(code):
            return None
        new = _compiled(_Rewriter().visit(definition), code)
    except (OSError, SyntaxError, IndexError, ValueError):
        return None
    return new.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def rewritten(function: Any) -> Any:
    if isinstance(function, MethodType):
        return MethodType(rewritten(function.__func__), function.__self__)
    if not isinstance(function, FunctionType) or is_internal(function.__code__.co_filename):
        return function
    code = _rewritten_code(function.__code__, function.__code__.co_filename)
    if code is None:
        return function
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(CellType(_Hooks) if name == _HOOKS else cells[name] for name in code.co_freevars)
    new = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new
