"""`to_cpu`: run an application's models in eager PyTorch, at the user's request."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from localneuron import settings
from localneuron.libraries.nxd import grid, parallel_state
from localneuron.libraries.nxdi.neuron_config import NeuronConfig, invalid
from localneuron.libraries.nxdi.wrapper import ModelWrapper
from localneuron.libraries.sharded.builder import ModelBuilder
from localneuron.settings.declare import temporarily


def _check(config: NeuronConfig) -> None:
    if config.torch_dtype == torch.float16 or config.speculation_length:
        raise invalid("inference on the CPU takes neither float16 nor speculation")
    if config.tp_degree > 1 and (
        settings.WORLD_SIZE.get() != config.tp_degree or config.torch_dtype != torch.float32
    ):
        fix = f"Use float32, and start with torchrun --nproc_per_node={config.tp_degree}."
        raise invalid("on the CPU, each tensor-parallel rank is a process that computes in float32", fix)


class EagerModel:
    def __init__(self, config: NeuronConfig, wrappers: Sequence[ModelWrapper], builder: ModelBuilder) -> None:
        _check(config)
        self._degree, self._state = config.tp_degree, dict[str, Tensor]()
        if self._degree > 1 and not parallel_state.model_parallel_is_initialized():
            with temporarily("NXD_CPU_MODE", "1"):
                if not dist.is_initialized():
                    dist.init_process_group("gloo")
                parallel_state.initialize_model_parallel(self._degree)
        with self._as_rank():
            rank = grid.current().tensor.rank()
        weights = builder.shard_checkpoint()[rank]
        for wrapper in wrappers:
            with self._as_rank():
                module, aliases = builder.on_meta_device(wrapper.get_model_instance())
            named = dict(module.named_parameters()) | dict(module.named_buffers())
            outputs = {name: aliases[x] for name, x in named.items() if x in aliases}
            self._state |= {name: torch.zeros_like(named[name], device="cpu") for name in outputs}
            weights |= {name: weights[name].to(x.dtype) for name, x in named.items() if name not in outputs}
            wrapper.model = partial(
                self._run, module, {name: weights[name] for name in named.keys() - outputs}, outputs
            )

    def _as_rank(self) -> AbstractContextManager:
        return grid.recording_as(0, 1) if self._degree == 1 else nullcontext()

    @torch.no_grad()
    def _run(
        self, module: nn.Module, weights: dict[str, Tensor], outputs: dict[str, int], *inputs: Tensor
    ) -> Any:
        with self._as_rank():
            results = torch.func.functional_call(
                module, weights | {n: self._state[n] for n in outputs}, inputs
            )
        self._state |= {name: results[index] for name, index in outputs.items()}
        return [x for index, x in enumerate(results) if index not in outputs.values()] if outputs else results

    def reset_state(self) -> None:
        self._state = {name: torch.zeros_like(x) for name, x in self._state.items()}
