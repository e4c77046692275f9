"""`xla_op_registry`: call a function of `xb.Op`s on device tensors."""

import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor

from localneuron.frontends.torch.xla.builder import computations, op


class Op:
    """It builds one computation for each set of shapes and keywords."""

    def __init__(self, name: str, opfn: Callable[..., op.Op]) -> None:
        self._name, self._function = name, opfn
        self._built: dict[bytes, computations.Computation] = {}

    def __call__(self, *args: Tensor, **kwargs: Any) -> Any:
        shapes = op.tensor_shape(args)
        key = pickle.dumps(([shape.shape for shape in shapes], kwargs))
        if key not in self._built:
            self._built[key] = op.create_computation(self._name, self._function, shapes, **kwargs)
        results = computations.user_computation(f"xla::_op_{self._name}", args, self._built[key])
        return results[0] if len(results) == 1 else results


def register(name: str, opfn: Callable[..., op.Op]) -> Op:
    return Op(name, opfn)
