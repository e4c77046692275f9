"""Follow a float that a line reads from a tensor through the source of its function.

Once it is a Python number nothing records it, so only the source tells a scale from a value that is logged.
"""

import ast
import linecache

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


class _Flow:
    def __init__(self, line: int) -> None:
        self._line = line
        self._holders: set[str] = set()  # The variables that have been computed from the value.
        self.is_combined = False  # With something else. A helper that only returns it may serve a logger.

    def reaches(self, node: ast.AST) -> bool:
        if _loses_value(node):
            return False
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in self._holders:
            return True
        if self._is_read(node):
            return True
        reached = any(map(self.reaches, ast.iter_child_nodes(node)))
        self.is_combined |= reached and isinstance(node, ast.BinOp | ast.Call)
        return reached

    def _is_read(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call) or not node.lineno <= self._line <= (node.end_lineno or 0):
            return False
        name = _last_name(node.func)
        return name in _READS and (name == "float") == isinstance(node.func, ast.Name)  # Not `x.float()`.

    def assign(self, statement: ast.Assign | ast.AnnAssign | ast.AugAssign) -> None:
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        names = {
            ast.unparse(target.value if isinstance(target, ast.Subscript) else target) for target in targets
        }
        if statement.value and self.reaches(statement.value):
            self._holders |= names
            self.is_combined |= isinstance(statement, ast.AugAssign)


def feeds_result(source: Source | None) -> bool:
    """Whether the function at this line surely computes what it returns from the value read there."""
    if source is None or (function := _function_at(source)) is None:
        return False
    flow = _Flow(source.line)
    if isinstance(function, ast.Lambda):
        return flow.reaches(function.body) and flow.is_combined
    statements = (node for node in ast.walk(function) if isinstance(node, ast.stmt))
    for statement in sorted(statements, key=lambda node: node.lineno):
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            flow.assign(statement)
        elif isinstance(statement, ast.Return) and flow.reaches(statement) and flow.is_combined:
            return True
    return False
