"""Follow a float that a line reads from a tensor through the source of its function and its callers.

Once it is a Python number nothing records it, so only the source tells a scale from a value that is logged.
"""

import ast
import linecache
from collections.abc import Sequence

from localneuron.errors import Source

_READS = frozenset({"cpu", "float", "item", "numpy", "tolist"})
# Another float may well give the same answer to these.
_COARSE_FUNCTIONS = frozenset({"bool", "int", "len", "math.ceil", "math.floor", "round", "str"})
_METADATA = frozenset({"device", "dtype", "ndim", "shape", "size"})
_Function = ast.FunctionDef | ast.Lambda


def _last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _loses_value(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in _COARSE_FUNCTIONS
    if isinstance(node, ast.Attribute):
        return node.attr in _METADATA
    return isinstance(node, ast.Compare | ast.JoinedStr)


def _function_at(source: Source) -> _Function | None:
    try:
        tree = ast.parse("".join(linecache.getlines(source.file)))
    except SyntaxError:  # The file has changed since it was imported.
        return None
    functions = (node for node in ast.walk(tree) if isinstance(node, _Function))
    around = [node for node in functions if node.lineno <= source.line <= (node.end_lineno or 0)]
    return around[-1] if around else None


def _calls_at(function: _Function, line: int) -> list[ast.Call]:
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
    return [call for call in calls if call.lineno <= line <= (call.end_lineno or 0)]


def _is_read(call: ast.Call) -> bool:
    name = _last_name(call.func)
    return name in _READS and (name == "float") == isinstance(call.func, ast.Name)  # Not `x.float()`.


class _Flow:
    """Follows the value through one function, from the calls that give it."""

    def __init__(self, origins: list[ast.Call], given: set[int]) -> None:
        self._origins, self._given = origins, given
        self._holders: set[str] = set()  # The variables that have been computed from the value.
        self.is_returned = self.is_combined = False  # With something else, and not just passed on.
        self.returned: set[int] = set()  # Its places in a returned tuple. `given` are the callee's.

    def _reaches(self, node: ast.AST) -> bool:
        if _loses_value(node):
            return False
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in self._holders:
            return True
        if node in self._origins:
            return True
        reached = any(map(self._reaches, ast.iter_child_nodes(node)))
        self.is_combined |= reached and isinstance(node, ast.BinOp | ast.Call)
        return reached

    def _places(self, value: ast.expr) -> set[int]:
        if isinstance(value, ast.Tuple):
            return {place for place, part in enumerate(value.elts) if self._reaches(part)}
        return self._given if value in self._origins else set()

    def _assign(self, targets: Sequence[ast.expr], value: ast.expr) -> bool:
        if not self._reaches(value):
            return False
        for target in targets:
            places = self._places(value) if isinstance(target, ast.Tuple) else set()
            for place, part in enumerate(target.elts if isinstance(target, ast.Tuple) else [target]):
                if not places or place in places:
                    self._holders.add(ast.unparse(part.value if isinstance(part, ast.Subscript) else part))
        return True

    def follow(self, function: _Function) -> None:
        statements = [node for node in ast.walk(function) if isinstance(node, ast.stmt)]
        statements.sort(key=lambda node: node.lineno)
        for statement in [ast.Return(function.body)] if isinstance(function, ast.Lambda) else statements:
            match statement:
                case ast.Assign(targets, value):
                    self._assign(targets, value)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign([target], value)
                case ast.AugAssign(target, _, value):
                    self.is_combined |= self._assign([target], value)
                case ast.Expr(ast.Call(ast.Attribute(target, "append"), [value])):
                    self._assign([target], value)
                case ast.Return(ast.expr() as value) if self._reaches(value):
                    self.is_returned, self.returned = True, self.returned | self._places(value)


def feeds_result(lines: Sequence[Source]) -> bool:
    """Whether the last line's function surely computes what it returns from the value that the first reads.

    Each line has called the function of the one before it.
    """
    callee, flow, is_combined = None, _Flow([], set()), False
    for source in lines:
        if (function := _function_at(source)) is None:
            return False
        if (place := (source.file, function.lineno, getattr(function, "name", ""))) == callee:
            continue  # A comprehension has a frame of its own.
        calls = _calls_at(function, source.line)
        if callee is None:
            origins = list(filter(_is_read, calls))
        else:  # A module's `forward` and a hook are called by other names.
            origins = [call for call in calls if _last_name(call.func) == callee[-1]] or calls
        callee, flow = place, _Flow(origins, flow.returned)
        flow.follow(function)
        if not flow.is_returned:
            return False
        is_combined |= flow.is_combined
    return is_combined
