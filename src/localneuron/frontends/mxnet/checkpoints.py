"""Load, save and bind symbols, which scripts would otherwise need MXNet itself for."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from localneuron.files import atomic_update, atomic_write, read_consistently
from localneuron.frontends.mxnet import params, symbol
from localneuron.frontends.mxnet.executor import Context, Executor, as_array

Arrays = dict[str, np.ndarray]
Prefix = str | os.PathLike[str]


class Symbol(symbol.Graph):
    def bind(
        self,
        ctx: Context,
        args: Mapping[str, Any],
        args_grad: None = None,
        grad_req: str = "null",
        aux_states: Mapping[str, Any] | None = None,
    ) -> Executor:
        """Load each compiled sub-graph. No gradient is computed, whatever `grad_req` says."""
        if not isinstance(ctx, Context):
            raise TypeError(f"ctx must come from mx_neuron.neuron(), and is a {type(ctx).__name__}")
        return Executor(self, ctx, {**args, **(aux_states or {})})

    def save(self, path: Prefix) -> None:
        with atomic_write(path) as file:
            file.write(self.tojson().encode())


def as_symbol(given: Any) -> Symbol:
    """Make a `Symbol` from a file, or from any object with `tojson`, such as MXNet's own symbols."""
    if isinstance(given, str | os.PathLike):
        return Symbol(symbol.load(given).heads)
    if not hasattr(given, "tojson"):
        raise TypeError(
            f"Expected a symbol or its .json file, not a {type(given).__name__}. Export a Gluon block first"
        )
    return Symbol(symbol.parse(given.tojson()).heads)


def as_arrays(given: Mapping[str, Any] | None) -> Arrays:
    return {name: as_array(x) for name, x in (given or {}).items()}


def load_checkpoint(prefix: Prefix, epoch: int) -> tuple[Symbol, Arrays, Arrays]:
    """As `mx.model.load_checkpoint`: the symbol, its arguments and its auxiliary states."""
    paths = [Path(f"{os.fspath(prefix)}-{name}") for name in ("symbol.json", f"{epoch:04}.params")]
    return read_consistently(lambda: paths, lambda: (as_symbol(paths[0]), *params.load(paths[1])))


def save_checkpoint(
    prefix: Prefix, epoch: int, symbol: Any, arg_params: Mapping[str, Any], aux_params: Mapping[str, Any]
) -> None:
    """As `mx.model.save_checkpoint`."""
    checked = as_symbol(symbol)
    folder, name = os.path.split(prefix)
    with atomic_update(folder or os.curdir) as new:
        params.save(new / f"{name}-{epoch:04}.params", as_arrays(arg_params), as_arrays(aux_params))
        checked.save(new / f"{name}-symbol.json")
