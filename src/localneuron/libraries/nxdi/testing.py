"""Compile a module or a function by itself, and compare it with the CPU."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.frontends.torch.inference.testing import assert_close
from localneuron.libraries.nxd.grid import recording_as
from localneuron.libraries.nxd.layers import SPMDRank
from localneuron.libraries.sharded import checkpoints
from localneuron.libraries.sharded.builder import BaseModelInstance, ModelBuilder
from localneuron.libraries.sharded.model import ShardedModel

Examples = Sequence[tuple[Tensor, ...]]


def build_module(
    module_cls: Callable[..., nn.Module],
    example_inputs: Examples,
    module_init_kwargs: Mapping[str, Any] | None = None,
    tp_degree: int = 1,
    compiler_args: str | None = None,
    compiler_workdir: str | None = None,
    checkpoint_path: str | None = None,
    logical_nc_config: int | None = None,
) -> ShardedModel:
    """Compile a module. Without a checkpoint it gets seed 0's weights, saved at any `checkpoint_path`."""
    if (
        not isinstance(example_inputs, list)
        or len(example_inputs) != 1
        or not isinstance(example_inputs[0], tuple)
    ):
        raise ValueError("example_inputs must be a list with exactly one tuple of tensors")
    make = partial(module_cls, **(module_init_kwargs or {}))

    def checkpoint() -> dict[str, Tensor]:
        if checkpoint_path and os.path.exists(checkpoint_path):
            return checkpoints.read_file(Path(checkpoint_path))
        # The seed stays set, as in the real library: its tests build their CPU module next.
        torch.manual_seed(0)
        with recording_as(0, 1), torch.random.fork_rng(devices=[]):
            module = make()
        # The builder numbers the ranks itself, at the degree that is wanted.
        ranks = {f"{name}.rank" for name, part in module.named_modules() if isinstance(part, SPMDRank)}
        state = {name: x for name, x in module.state_dict().items() if name not in ranks}
        if checkpoint_path:
            checkpoints.save(state, checkpoint_path)
        return state

    builder = ModelBuilder(
        None, tp_degree, checkpoint, compiler_workdir=compiler_workdir, logical_nc_config=logical_nc_config
    )
    return builder.add(
        getattr(module_cls, "__name__", "module"), BaseModelInstance(make, {}), example_inputs, compiler_args
    ).trace()


class FunctionModule(nn.Module):
    def __init__(self, func: Callable[..., Any]) -> None:
        super().__init__()
        self.func = func

    def forward(self, *inputs: Tensor) -> Any:
        return self.func(*inputs)


def build_function(
    func: Callable[..., Any],
    example_inputs: Examples,
    tp_degree: int = 1,
    compiler_args: str | None = None,
    compiler_workdir: str | None = None,
    logical_nc_config: int | None = None,
) -> ShardedModel:
    with torch.random.fork_rng(devices=[]):
        compiling = tp_degree, compiler_args, compiler_workdir
        return build_module(
            FunctionModule, example_inputs, {"func": func}, *compiling, None, logical_nc_config
        )


def validate_accuracy(
    neuron_model: Callable[..., Any],
    inputs: Sequence[tuple],
    expected_outputs: Sequence[Any] | None = None,
    cpu_callable: Callable[..., Any] | None = None,
    assert_close_kwargs: Mapping[str, Any] | None = None,
) -> None:
    if expected_outputs is None and cpu_callable is None:
        raise ValueError("Provide expected_outputs or a cpu_callable to produce expected outputs")
    if not inputs or (expected_outputs is not None and len(expected_outputs) != len(inputs)):
        raise ValueError("inputs must not be empty, and expected_outputs must have an entry for each")
    for number, arguments in enumerate(inputs):
        references = [] if expected_outputs is None else [expected_outputs[number]]
        actual = neuron_model(*arguments)
        for expected in references + ([cpu_callable(*arguments)] if cpu_callable else []):
            assert_close(actual, expected, **(assert_close_kwargs or {}))
