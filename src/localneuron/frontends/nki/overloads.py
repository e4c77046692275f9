"""Python's operators and NumPy's functions on a kernel's tensors, as calls of `nki.language`.

The recorder hands this module to the trace as its `Overloads`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from localneuron import differences
from localneuron.frontends.nki.core import assignment, emit
from localneuron.frontends.nki.core.tensors import Tensor
from localneuron.frontends.nki.isa import matrices
from localneuron.frontends.nki.language import creation, maths
from localneuron.frontends.nki.signatures import operator_name
from localneuron.kernels import functions
from localneuron.kernels.errors import KernelTypeError

differences.Matched("NumPy's elementwise functions and reductions on a tile are those of `nki.language`.")

_ELEMENTWISE = functions.ACTIVATIONS.keys() | functions.DERIVED.keys() | functions.OPERATORS.keys()


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, axis=None, **options: function(a, axis, **options)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(np, name): _reduction(getattr(maths, name))
        for name in "all max mean min prod sum var".split()
    },
    np.amax: _reduction(maths.max),
    np.amin: _reduction(maths.min),
    np.broadcast_to: Tensor.broadcast_to,
    np.copy: maths.copy,
    np.empty_like: creation.empty_like,
    np.expand_dims: Tensor.expand_dims,
    np.matmul: matrices.matmul,
    np.ndim: operator.attrgetter("ndim"),
    np.reshape: Tensor.reshape,
    np.shape: operator.attrgetter("shape"),
    np.transpose: matrices.transpose,
    np.where: maths.where,
    np.zeros_like: creation.zeros_like,
}


def numpy_call(function: Any, args: tuple, options: dict[str, Any]) -> Any:
    # Ignoring any other keyword would change the result.
    others = sorted(options.keys() - {"axis", "dtype", "keepdims", "shape"})
    if others or not (function in _FUNCTIONS or isinstance(function, np.ufunc)):
        raise KernelTypeError(
            f"Unsupported NumPy call on a kernel's tensor: {function.__name__}"
            f"{f' with {others[0]}=' if others else ''}",
            cause="a tensor has no data while the kernel is traced, so only the language's operations apply",
            fix="Use nki.language or nki.isa.",
        )
    if function in _FUNCTIONS:
        return _FUNCTIONS[function](*args, **options)
    op = operator_name(function, _ELEMENTWISE, "ufunc", "numpy")
    return (maths.unary if len(args) == 1 else maths.binary)(op, *args, **options)


# The rest of the `Overloads` protocol.
binary, unary, copy = maths.binary, maths.unary, maths.copy
assign, update = assignment.assign, assignment.update
to_tile, index_table = emit.to_tile, emit.index_table
