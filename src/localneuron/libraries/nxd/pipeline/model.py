"""`NxDPPModel`: a pipeline-parallel model, of which each rank holds and runs its own stages."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.errors import DeviceError, DeviceValueError
from localneuron.files import atomic_write, make_folder
from localneuron.libraries import options
from localneuron.libraries.nxd import gradients, grid, placement
from localneuron.libraries.nxd.pipeline import partition, schedule, tracers, tracing
from localneuron.libraries.nxd.pipeline.execution import Execution
from localneuron.libraries.nxd.pipeline.partition import LocalTensors, Stage

_SCHEDULING = differences.IgnoredOption(
    "`deallocate_pipeline_outputs` and `fuse_microbatches` of `NxDPPModel`",
    "Each pass of a microbatch is a graph, and a stage keeps its outputs until their backward pass.",
)
_CHANGED_SHAPE = differences.DeviceFault(
    "`NxDPPModel` learns the shapes between its stages in the first run, and cannot receive others later.",
    "real library",
    fix="Pad every batch to one shape, in training and in evaluation, and drop a smaller last batch.",
    is_certain=True,
)
differences.Matched("Outside its layers, a pipelined model must be traceable by `torch.fx`.", "manual")
differences.Matched("Each pass of a microbatch is a graph, and so is each transfer between stages.")
differences.Harmless(
    "`NxDPPModel` works with and without the model wrapper, whatever `use_model_wrapper` says."
)


def _required_inputs(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters
    required = [
        n for n, p in parameters.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    return required + [
        name for name in ("input_ids", "labels") if name in parameters and name not in required
    ]


class NxDPPModel(nn.Module):
    """Exposes this rank's parameters, modules and state dict, under their names in the whole model."""

    original_torch_module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        transformer_layer_cls: Any = None,
        num_microbatches: int = 1,
        virtual_pipeline_size: int = 1,
        output_loss_value_spec: Any = None,
        return_mb_loss: bool = False,
        broadcast_and_average_loss: bool = False,
        pipeline_cuts: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
        leaf_module_cls: Sequence[Any] | None = None,
        autowrap_functions: Sequence[Any] | None = None,
        autowrap_modules: Sequence[Any] | None = None,
        tracer_cls: Any = None,
        param_init_fn: Callable[..., Any] | None = None,
        trace_file_path: str | None = None,
        use_zero1_optimizer: bool = False,
        auto_partition: bool | None = False,
        deallocate_pipeline_outputs: bool = False,
        use_optimizer_wrapper: bool = False,
        use_model_wrapper: bool = False,
        return_loss_on_cpu: bool = True,
        fuse_microbatches: bool = False,
    ) -> None:
        super().__init__()
        chooser = tracers.leaf_chooser(tracer_cls, leaf_module_cls or ())
        options.note_set(
            _SCHEDULING,
            deallocate_pipeline_outputs=deallocate_pipeline_outputs,
            fuse_microbatches=fuse_microbatches,
        )
        if return_mb_loss and broadcast_and_average_loss:
            raise _invalid("return_mb_loss", "it cannot be combined with broadcast_and_average_loss")
        self._grid = grid.current()
        self.pipeline_parallel_size = self._grid.pipeline.size()
        self.pipeline_parallel_rank = self._grid.pipeline.rank()
        self.transformer_layer_cls, self.num_microbatches = transformer_layer_cls, num_microbatches
        self.virtual_pipeline_size = virtual_pipeline_size
        self.output_loss_value_spec = output_loss_value_spec
        self.return_mb_loss, self.broadcast_and_average_loss = return_mb_loss, broadcast_and_average_loss
        self.return_loss_on_cpu = return_loss_on_cpu
        self._averages_gradients = not (use_zero1_optimizer or use_optimizer_wrapper)
        self.input_names = list(input_names or _required_inputs(module))
        vars(self)["original_torch_module"] = module  # It is no submodule, since other ranks hold most of it.
        self._check_schedule()
        layers = [
            path for path, each in module.named_modules() if isinstance(each, transformer_layer_cls or ())
        ]
        self.pipeline_cuts = self._cuts(layers, pipeline_cuts, bool(auto_partition))
        self._options = tracing.Options(
            leaf_module_cls or (),
            [*layers, *self.pipeline_cuts],
            autowrap_functions or (),
            autowrap_modules or (),
            chooser,
        )
        self._sent_shapes: dict[tuple[int, str], torch.Size] = {}
        self._traces: dict[Any, list[Stage]] = {}
        self.partitions = traced = self._stages(self.input_names, {})
        self._local = LocalTensors(module, traced, self._grid)
        # Stages call their modules through this one, so that a script can put wrappers in their place.
        self.local_module = nn.Module()
        for path in (path for stage in self._local_stages(traced) for path in stage.modules):
            self.local_module.add_module(_flat(path), module.get_submodule(path))
        ranks = self.pipeline_parallel_size
        neighbours = dict.fromkeys(frozenset((rank, (rank + 1) % ranks)) for rank in range(ranks))
        self._pairs = {pair: self._grid.among_stages(sorted(pair)) for pair in neighbours}
        if param_init_fn:
            placement.materialize(self._local.slots, param_init_fn)
        if trace_file_path and self._grid.rank == 0:
            lines = (
                f"stage {i}: {node.format_node()}\n" for i, stage in enumerate(traced) for node in stage.nodes
            )
            with atomic_write(make_folder(trace_file_path) / "stages.txt") as file:
                file.write("".join(lines).encode())

    def __getattr__(self, name: str) -> Any:
        """Take what a pipeline lacks, such as `config` and `save_pretrained`, from the whole model."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "original_torch_module" not in vars(self):
                raise
            return getattr(self.original_torch_module, name)

    @property
    def traced_model(self) -> nn.Module:
        """The module in which the paths of `partitions` lie."""
        return self.original_torch_module

    def _check_schedule(self) -> None:
        ranks = self.pipeline_parallel_size
        chunks = self.virtual_pipeline_size
        microbatches = self.num_microbatches
        if min(chunks, microbatches) < 1:
            raise _invalid("schedule", "num_microbatches and virtual_pipeline_size must be above 0")
        if chunks > 1 and ranks == 1:
            raise _invalid("virtual_pipeline_size", "interleaving needs a pipeline parallel size above 1")
        if chunks > 1 and microbatches % ranks:
            raise _invalid(
                "num_microbatches", f"interleaving needs a multiple of {ranks}, and got {microbatches}"
            )

    def _cuts(self, layers: list[str], cuts: Sequence[str] | None, is_automatic: bool) -> list[str]:
        count = self.pipeline_parallel_size * self.virtual_pipeline_size
        if is_automatic and cuts:
            raise _invalid("pipeline_cuts", "auto_partition chooses them, so give only one of the two")
        if is_automatic:
            return partition.even_cuts(layers, count)
        if len(set(cuts or ())) != count - 1:
            cause = f"{count} stages need {count - 1} different cuts or auto_partition=True, and got {cuts}"
            raise _invalid("pipeline_cuts", cause)
        return list(cuts or ())

    def _stages(self, names: Sequence[str], constants: Mapping[str, Any]) -> list[Stage]:
        """Trace and partition the model, once for each set of inputs, constants and training mode."""
        module = self.original_torch_module
        key = frozenset(names), repr(sorted(constants.items())), module.training
        if key not in self._traces:
            self._traces[key] = partition.split(
                tracing.trace(module, names, constants, self._options), self.pipeline_cuts
            )
        return self._traces[key]

    def _local_stages(self, traced: list[Stage]) -> list[Stage]:
        return traced[self.pipeline_parallel_rank :: self.pipeline_parallel_size]

    def _call(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        module = getattr(self.local_module, _flat(path), None) or self.original_torch_module.get_submodule(
            path
        )
        return module(*args, **kwargs)

    def move_model_to_device(self) -> None:
        self._local.move(placement.get_device())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise DeviceError(
            "NxDPPModel cannot be called",
            cause="no rank has the whole model",
            fix="Use run_train or run_eval.",
        )

    def run_train(self, *args: Any, **kwargs: Any) -> Any:
        """Run the forward and backward passes of all microbatches. Only the last stage gets the loss."""
        self.move_model_to_device()
        self.train()
        with torch.enable_grad(), self._local.summing_tied_gradients():
            losses = self._run(args, kwargs)
        if self._averages_gradients:
            gradients.bucket_allreduce_gradients(gradients.gradients_of(self.parameters()))
        return self._reduce_losses(losses)

    def run_eval(self, *args: Any, **kwargs: Any) -> Any:
        """Run the forward passes. A model with no loss returns its output for each microbatch."""
        self.move_model_to_device()
        was_training = self.original_torch_module.training
        try:
            with torch.no_grad():
                return self._reduce_losses(self.eval()._run(args, kwargs))
        finally:
            self.train(was_training)

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        given = dict(zip(self.input_names, args, strict=False)) | kwargs
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        traced = self._stages(list(tensors), {name: given[name] for name in given if name not in tensors})
        self._local.check(self._local_stages(traced))
        parts, device = schedule.split(tensors, self.num_microbatches), placement.get_device()
        fetch = partial(tracing.attribute, self.original_torch_module)
        placement.mark_step()
        samples = max(map(len, tensors.values()), default=0) * torch.is_grad_enabled()
        self._grid.note_batch(samples)

        def forward(task: schedule.Task, received: Mapping[str, Any]) -> Any:
            inputs = {name: x.to(device) for name, x in parts[task.microbatch].items()}
            result = traced[task.stage].run(received, inputs, fetch, self._call, lambda x: x.to(device))
            if task.stage == len(traced) - 1:
                return schedule.loss_in(result, self.output_loss_value_spec)
            self._check_shapes(task.stage, result)
            return result

        execution = Execution(forward, self._grid.pipeline, self._pairs, len(traced), len(parts))
        ranks, chunks = self.pipeline_parallel_size, self.virtual_pipeline_size
        execution.run(schedule.rounds(ranks, chunks, len(parts), torch.is_grad_enabled()))
        return execution.losses

    def _check_shapes(self, stage: int, sent: Mapping[str, Any]) -> None:
        for name, x in sent.items():
            if isinstance(x, Tensor) and x.shape != (
                first := self._sent_shapes.setdefault((stage, name), x.shape)
            ):
                _CHANGED_SHAPE.report(
                    "The shapes between pipeline stages have changed",
                    cause=f"stage {stage} sends {list(x.shape)}, and on the device the next still expects "
                    f"{list(first)}",
                )

    def _reduce_losses(self, losses: list[Any]) -> Any:
        if not all(map(schedule.is_loss, losses)):
            return losses
        results = losses if self.return_mb_loss or not losses else [torch.stack(losses).mean()]
        if self.broadcast_and_average_loss:
            own = results[0].float() if results else torch.zeros((), device=placement.get_device())
            results = [
                self._grid.replicas.all_reduce(self._grid.pipeline.all_reduce(own))
                / self._grid.replicas.size()
            ]
        placement.mark_part("loss", torch.is_grad_enabled(), len(losses))
        results = [x.cpu() for x in results] if self.return_loss_on_cpu else results
        return (results if self.return_mb_loss else results[0]) if results else None

    def train(self, mode: bool = True) -> "NxDPPModel":
        self.original_torch_module.train(mode)
        return super().train(mode)

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Any:
        return self._local.named(prefix, remove_duplicate, are_parameters=True)

    def named_buffers(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Any:
        return self._local.named(prefix, remove_duplicate, are_parameters=False)

    def local_named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        named = self.original_torch_module.named_modules(*args, **kwargs)
        return ((path, module) for path, module in named if self._local.has(path))

    def local_modules(self) -> Iterator[nn.Module]:
        return (module for _, module in self.local_named_modules())

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        whole = self.original_torch_module.state_dict(keep_vars=kwargs.get("keep_vars", False))
        state = kwargs.get("destination", {})
        state.update({kwargs.get("prefix", "") + key: x for key, x in whole.items() if self._local.has(key)})
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load this rank's entries, and ignore those of other stages."""
        whole = self.original_torch_module.state_dict()
        elsewhere = {key: value for key, value in whole.items() if not self._local.has(key)}
        return self.original_torch_module.load_state_dict({**state_dict, **elsewhere}, strict)

    local_named_parameters, local_named_buffers = named_parameters, named_buffers
    local_parameters, local_buffers = nn.Module.parameters, nn.Module.buffers
    local_state_dict = state_dict


def _flat(path: str) -> str:
    return path.replace(".", "_")


def _invalid(name: str, cause: str) -> DeviceValueError:
    return DeviceValueError(f"Invalid {name}", cause=cause)
