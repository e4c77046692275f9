"""How a model's files are refused."""

from localneuron.compiler.errors import BAD_GRAPH, CompileError

_EXPORT_AGAIN = "Export the model again, with HybridBlock.export or mx.model.save_checkpoint."
_MOST_NAMED = 20


def invalid(what: str, cause: str, fix: str = _EXPORT_AGAIN) -> CompileError:
    return CompileError(BAD_GRAPH, f"Invalid MXNet {what}", cause=cause, fix=fix).of_inf1()


def listing(lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST_NAMED} more"] * (len(lines) > _MOST_NAMED)
    return "".join(f"\n         {line[:200]}" for line in [*lines[:_MOST_NAMED], *more])
