"""Let Dynamo put a call of an NKI kernel into its graph. Tensors become operands, and the rest constants."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard

from localneuron.frontends.torch.native.compile.nki_kernels import WrappedKernel, wrap_nki

Build = Callable[[Sequence[Tensor]], Any]  # Makes an argument from the call's tensors.

_KERNEL_MODULES = "localneuron.frontends.nki.kernel", "localneuron.frontends.nki.toplevel.kernel"
_calls: list[tuple[Any, Build, Build]] = []  # Each traced call's kernel, and its two kinds of arguments.


def _is_kernel(value: Any) -> bool:
    kinds = (sys.modules[name].Kernel for name in _KERNEL_MODULES if name in sys.modules)
    return isinstance(value, (WrappedKernel, *kinds))


def call_kernel(number: int, *tensors: Tensor) -> Any:
    kernel, args, kwargs = _calls[number]
    return kernel(*args(tensors), **kwargs(tensors))


def _guarded(variable: Any) -> Any:
    """Return a variable's object, and make Dynamo trace again if it is replaced."""
    if variable.source:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    return variable.value


def _builder(tx: Any, variable: Any, tensors: list[Any]) -> Build:
    """Return what rebuilds an argument, and add the tensors in it to `tensors`."""
    variable = variable.realize()
    if variable.is_tensor():
        position = len(tensors)
        tensors.append(variable)
        return lambda given: given[position]
    if isinstance(variable, variables.SymNodeVariable):
        number = variable.evaluate_expr(tx.output)
        return lambda _: number
    kind = variable.python_type()
    if issubclass(kind, list | tuple) and not issubclass(kind, torch.Size):
        items = [_builder(tx, item, tensors) for item in variable.unpack_var_sequence(tx)]
        make = getattr(kind, "_make", kind)
        return lambda given: make(item(given) for item in items)
    if isinstance(variable, variables.ConstDictVariable):
        return _named(tx, {key.vt.as_python_constant(): x for key, x in variable.items.items()}, tensors)
    is_record = dataclasses.is_dataclass(kind) or any(base.__name__ == "NKIObject" for base in kind.__mro__)
    if is_record and isinstance(variable, variables.UserDefinedObjectVariable):
        stored = tx.output.side_effects.store_attr_mutations.get(variable, {})
        names = dict.fromkeys([*vars(variable.value), *stored])
        read, constant = variables.VariableTracker.build(tx, getattr), variables.ConstantVariable.create
        values = {name: read.call_function(tx, [variable, constant(name)], {}) for name in names}
        fields = _named(tx, values, tensors)

        def record(given: Sequence[Tensor]) -> Any:
            vars(made := copy.copy(variable.value)).update(fields(given))
            return made

        return record
    if variable.is_python_constant():
        value = variable.as_python_constant()
    elif variable.source and hasattr(variable, "value"):
        value = _guarded(variable)
    else:
        unimplemented(
            gb_type="Unsupported argument of an NKI kernel",
            context=kind.__name__,
            explanation=f"A kernel takes tensors and constants, and this {kind.__name__} is neither.",
            hints=["Make it outside the compiled region, or pass its fields."],
        )
    return lambda _: value


def _named(tx: Any, named: dict[Any, Any], tensors: list[Any]) -> Build:
    builders = {name: _builder(tx, variable, tensors) for name, variable in named.items()}
    return lambda given: {name: build(given) for name, build in builders.items()}


def tracing_calls(call: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call)
    def traced(self: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.value is wrap_nki:
            return [*args, *kwargs.values()][0]
        if not _is_kernel(self.value):
            return call(self, tx, args, kwargs)
        tensors: list[Any] = []
        positional = _builder(tx, variables.TupleVariable(list(args)), tensors)
        _calls.append((_guarded(self), positional, _named(tx, kwargs, tensors)))
        number = variables.ConstantVariable.create(len(_calls) - 1)
        return variables.TorchInGraphFunctionVariable(call_kernel).call_function(tx, [number, *tensors], {})

    return traced


def tracing_grids(subscript: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(subscript)
    def traced(self: Any, tx: Any, key: Any) -> Any:
        if not _is_kernel(self.value):
            return subscript(self, tx, key)
        return variables.UserDefinedObjectVariable(_guarded(self)[_builder(tx, key, [])(())])

    return traced
