"""Rewrite a kernel's AST for what operator overloading cannot see: annotations, `range`, `if`, `and`, `=`.

Lines keep their numbers. A function whose source is missing, or has changed, runs as it is.
"""

import ast
import inspect
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from localneuron.errors import is_internal
from localneuron.frontends.nki import ast_hooks
from localneuron.frontends.nki.core.tensors import Tensor

_HOOKS, _CALLEE, _TEST, _ENTRY = "_nki_hooks_", "_nki_callee_", "_nki_test_", "_nki_entry_"
_LOOPS = frozenset({"affine_range", "range", "sequential_range"})
_CONVERSIONS = frozenset({"astype", "broadcast_to", "copy", "reshape", "view"})
_LEFT_ALONE = _LOOPS | {"super"}


def _has_tensor(value: Any) -> bool:
    return type(value) is Tensor or (type(value) in (list, tuple) and any(map(_has_tensor, value)))


def _callee_of(function: Any) -> Any:
    """Wrap a called function so that it is rewritten if it gets a tensor, as the device traces it."""
    if type(function) not in (FunctionType, MethodType) or str(function.__module__).startswith(
        "localneuron."
    ):
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        is_traced = _has_tensor(args) or _has_tensor(tuple(kwargs.values()))
        return (rewritten(function) if is_traced else function)(*args, **kwargs)

    return call


def _hook(name: str, like: ast.AST, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(_HOOKS, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), like)


def _deferred(body: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)


def _callee(node: ast.AST | None) -> str | None:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", None)


def _uses(nodes: Sequence[ast.AST]) -> Iterator[ast.Name]:
    """Yield the variables that `nodes` read and assign, in execution order."""
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield ast.copy_location(ast.Name(node.target.id, ast.Load()), node)
            yield from _uses([node.value, node.target])
        elif isinstance(node, ast.For):
            yield from _uses([node.iter, node.target, *node.body, *node.orelse])
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            yield from _uses(list(ast.iter_child_nodes(node))[::-1])
        elif isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            inner = list(_uses(list(ast.iter_child_nodes(node))))
            yield from (use for use in inner if use.id not in _assigned(inner))
        elif not isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef):
            yield from _uses(list(ast.iter_child_nodes(node)))


def _assigned(uses: Iterable[ast.Name]) -> dict[str, ast.Name]:
    return {use.id: use for use in uses if isinstance(use.ctx, ast.Store)}


def _read_first(uses: Sequence[ast.Name]) -> set[str]:
    first = {use.id: use for use in reversed(uses)}
    return {name for name, use in first.items() if isinstance(use.ctx, ast.Load)}


def _carried(loop: ast.For) -> Iterator[tuple[ast.Name, bool]]:
    """Yield each loop-carried variable's assignment, and whether the loop only converts the variable."""
    uses, inside = list(_uses([loop.target, *loop.body])), list(ast.walk(loop))
    branches = [x for node in inside if isinstance(node, ast.If) for x in (*node.body, *node.orelse)]
    conditional = set(_uses(branches))
    statements = [node for node in inside if isinstance(node, ast.Assign | ast.AugAssign)]
    read_first, surely_read = _read_first(uses), _read_first([x for x in uses if x not in conditional])
    for name, use in _assigned(uses).items():
        own = [node for node in statements if name in _assigned(_uses([node]))]
        is_updated = any(name in _read_first(list(_uses([node]))) for node in own)
        if name in read_first and (is_updated or name in surely_read):
            is_converted = all(isinstance(x, ast.Assign) and _callee(x.value) in _CONVERSIONS for x in own)
            yield use, is_updated and is_converted


def _if_bound(code: str, like: ast.AST) -> ast.stmt:
    statement = ast.parse(f"try: {code}\nexcept NameError: pass").body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, like)
    return statement


class _Rewriter(ast.NodeTransformer):
    def __init__(self, definition: ast.FunctionDef) -> None:
        self._uses = list(_uses(definition.body))

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if _callee(node) not in _LEFT_ALONE:
            chooser = ast.Name(_CALLEE, ast.Load())
            node.func = ast.copy_location(ast.Call(chooser, [node.func], []), node.func)
        return node

    def visit_For(self, node: ast.For) -> Any:
        carried, callee = list(_carried(node)), _callee(node.iter)
        self.generic_visit(node)
        # The device traces the body once, so a `return` at its end does not cut the loop short.
        is_cut = callee in _LOOPS and len(node.body) > 1 and isinstance(node.body[-1], ast.Return)
        after = [node.body.pop()] if is_cut else []
        if isinstance(node.iter, ast.Call) and callee == "range":
            node.iter.func = _hook("loop", node.iter, node.iter.func)
        if isinstance(node.iter, ast.Call) and callee in ("enumerate", "zip"):
            node.iter.args = [
                x if isinstance(x, ast.Starred) else _hook("paired", x, x) for x in node.iter.args
            ]
        if carried:
            node.iter = _hook("iterations", node.iter, node.iter)
            node.target = ast.Tuple([node.target, ast.Name(_ENTRY, ast.Store())], ast.Store())
            for use, is_converted in carried:
                code = f"{use.id} = {_HOOKS}.carried({_ENTRY}, {use.id!r}, {use.id}, {is_converted})"
                node.body.insert(0, _if_bound(code, use))
        return [node, *after]

    def visit_If(self, node: ast.If) -> ast.AST:
        later = _read_first([use for use in self._uses if use.lineno > (node.end_lineno or 0)])
        escaping = [name for name in _assigned(_uses([node])) if name in later]
        self.generic_visit(node)
        item = ast.withitem(_hook("branch", node.test, node.test), ast.Name(_TEST, ast.Store()))
        node.test = ast.copy_location(ast.Name(_TEST, ast.Load()), node.test)
        checks = [_if_bound(f"{_HOOKS}.escaped({name!r}, {name})", node.test) for name in escaping]
        return ast.copy_location(ast.With([item], [node, *checks]), node)

    def visit_IfExp(self, node: ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _hook("condition", node.test, node.test)
        return node

    visit_While = visit_IfExp

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        node.values[:-1] = [_hook("operand", node, value) for value in node.values[:-1]]
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            node.operand = _hook("operand", node, node.operand)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return node  # AWS's kernels assert on their indices with `or`.

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        if node.value is not None and isinstance(node.annotation, ast.Subscript):
            node.value = _hook("annotated", node, node.value, _deferred(node.annotation))
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        callee = _callee(node.value)
        self.generic_visit(node)
        if callee == "loop_reduce" and isinstance(name := node.targets[0], ast.Name):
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
    """Compile a definition inside a function that has the original's free variables, to keep them free."""
    outer: Any = ast.parse(f"def outer({', '.join((_HOOKS, _CALLEE, *like.co_freevars))}): pass")
    outer.body[0].body = [definition]
    code = compile(ast.fix_missing_locations(outer), like.co_filename, "exec", dont_inherit=True)
    for name in ("outer", definition.name):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code


def _names_and_numbers(code: CodeType) -> set[Any]:
    """Return what is compared to tell whether the source still matches the loaded code."""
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
        if not _names_and_numbers(_compiled(definition, code)) <= _names_and_numbers(code):
            return None
        new = _compiled(_Rewriter(definition).visit(definition), code)
    except (OSError, SyntaxError, IndexError, ValueError):
        return None
    return new.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def rewritten(function: Any) -> Any:
    """Return the function with its AST rewritten, or unchanged if its source is not available."""
    if isinstance(function, MethodType):
        return MethodType(rewritten(function.__func__), function.__self__)
    if not isinstance(function, FunctionType) or is_internal(function.__code__.co_filename):
        return function
    if not {_HOOKS, _CALLEE}.isdisjoint(function.__code__.co_freevars):  # It was defined in rewritten code.
        return function
    code = _rewritten_code(function.__code__, function.__code__.co_filename)
    if code is None:
        return function
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells |= {_HOOKS: CellType(ast_hooks), _CALLEE: CellType(_callee_of)}
    closure = tuple(cells[name] for name in code.co_freevars)
    new = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new
