"""NxD's PyTorch Lightning classes. Jobs start with `torchrun`, and optimisation is manual."""

import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.files import require_local
from localneuron.frontends.torch.xla import transfers, world
from localneuron.libraries.nxd import grid, optimizers, placement, trainer
from localneuron.libraries.nxd.checkpoints import saving


def _lightning() -> Any:
    """Import Lightning under the name that the script uses, since the two packages do not mix."""
    names = ["lightning.pytorch", "pytorch_lightning"]
    for name in sorted(names, key=lambda name: name not in sys.modules):
        try:
            return import_module(name)
        except ModuleNotFoundError:
            continue
    raise ImportError("neuronx_distributed.lightning needs: pip install 'localneuron[lightning]'")


pl: Any = _lightning()


def _logs_here(on_rank_zero: bool) -> bool:
    """Whether this rank logs. Only the last pipeline stage has the loss."""
    place = grid.current()
    return place.rank == (0 if on_rank_zero else place.pipeline.mesh[0][-1])


differences.Matched(
    "`opt_args` of `NeuronLTModule` raise a `TypeError`: use `opt_kwargs`. `mixed_precision_enabled` of its "
    "plugin has no effect.",
    "real library",
)


class NeuronLTModule(pl.LightningModule):
    def __init__(
        self,
        model_fn: Callable[..., torch.nn.Module],
        nxd_config: dict[str, Any],
        opt_cls: Callable[..., Any],
        scheduler_cls: Callable[..., Any],
        model_args: tuple = (),
        model_kwargs: dict[str, Any] | None = None,
        opt_args: tuple = (),
        opt_kwargs: dict[str, Any] | None = None,
        scheduler_args: tuple = (),
        scheduler_kwargs: dict[str, Any] | None = None,
        grad_accum_steps: int = 1,
        log_rank0: bool = False,
        manual_opt: bool = True,
        train_batch_size: int = 16,
        logging_interval: int = 1,
    ) -> None:
        super().__init__()
        if not manual_opt:
            raise DeviceValueError("Invalid manual_opt", cause="NeuronLTModule has only manual optimisation")
        self.model_fn, self.model_args, self.model_kwargs = model_fn, model_args, model_kwargs or {}
        self.opt_cls, self.opt_args, self.opt_kwargs = opt_cls, opt_args, opt_kwargs or {}
        self.scheduler_cls, self.scheduler_args = scheduler_cls, scheduler_args
        self.scheduler_kwargs, self.nxd_config = scheduler_kwargs or {}, nxd_config
        self.grad_accum_steps, self.log_rank0 = grad_accum_steps, log_rank0
        self.train_batch_size, self.logging_interval = train_batch_size, logging_interval
        self.automatic_optimization, self.should_print = False, False
        self.model: Any = None
        self.loss = self.lr = self.global_norm = None

    def setup(self, stage: str | None = None) -> None:
        if self.model is None:
            self.model = trainer.initialize_parallel_model(
                self.nxd_config, self.model_fn, *self.model_args, **self.model_kwargs
            )
        self.averaged_loss = torch.zeros((), dtype=torch.float64, device=placement.get_device())
        self.print_pp_rank = 0 if self.log_rank0 else grid.current().pipeline.size() - 1

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def get_param_groups_by_weight_decay(self) -> list[dict[str, Any]]:
        return optimizers.get_param_groups_by_weight_decay(self.model, ["bias", "LayerNorm"])

    def configure_optimizers(self) -> Any:
        groups = self.get_param_groups_by_weight_decay()
        optimizer = trainer.initialize_parallel_optimizer(
            self.nxd_config, self.opt_cls, groups, *self.opt_args, **self.opt_kwargs
        )
        scheduler = self.scheduler_cls(optimizer, *self.scheduler_args, **self.scheduler_kwargs)
        return [optimizer], [{"scheduler": scheduler}]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        return self.model.load_state_dict(state_dict, strict)


class _Accelerator(pl.accelerators.Accelerator):
    """An accelerator with one device for each process."""

    def setup_device(self, device: torch.device) -> None:
        """Do nothing: asking for the device has already taken a core."""

    def teardown(self) -> None:
        """Do nothing: the core is freed when the process ends."""

    @staticmethod
    def parse_devices(devices: Any) -> int:
        return world.local_process_count()

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("cpu" if placement.cpu_mode() else "xla")] * devices

    auto_device_count = staticmethod(world.local_process_count)

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "neuron"


class NeuronXLAStrategy(pl.strategies.ParallelStrategy):
    is_distributed = True
    global_rank = property(lambda self: world.global_ordinal())
    local_rank = property(lambda self: world.local_ordinal())
    world_size = property(lambda self: world.world_size())
    root_device = property(lambda self: placement.get_device())
    data_parallel_size = property(lambda self: grid.current().data.size())
    data_parallel_rank = property(lambda self: grid.current().data.rank())
    tensor_parallel_rank = property(lambda self: grid.current().tensor.rank())
    pipeline_parallel_rank = property(lambda self: grid.current().pipeline.rank())

    def __init__(
        self,
        nxd_config: dict[str, Any] | None = None,
        tensor_parallel_size: int = 1,
        pipeline_parallel_size: int = 1,
        save_load_xser: bool = True,
        expert_parallel_size: int = 1,
    ) -> None:
        super().__init__(accelerator=_Accelerator())
        self.nxd_config = nxd_config or trainer.neuronx_distributed_config(
            tensor_parallel_size, pipeline_parallel_size, expert_parallel_size=expert_parallel_size
        )
        self.tensor_parallel_size = self.nxd_config["tensor_parallel_size"]
        self.pipeline_parallel_size = self.nxd_config["pipeline_parallel_size"]
        self.expert_parallel_size = self.nxd_config["expert_parallel_size"]
        self.save_load_xser = save_load_xser

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.data_parallel_size, "rank": self.data_parallel_rank}

    def setup_environment(self) -> None:
        trainer.join_job()
        trainer.ensure_parallel_state(self.nxd_config)
        super().setup_environment()

    def model_to_device(self) -> None:
        """Move the model, unless it is a `NeuronLTModule`, which moves its own."""
        if not isinstance(self.lightning_module, NeuronLTModule):
            placement.move_model_to_device(self.lightning_module, self.root_device)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        placement.mark_step()

    def _gathered(self, value: Any) -> list[Any]:
        return grid.current().world.gather_objects("lightning", transfers.to_cpu(value))

    def barrier(self, name: str | None = None) -> None:
        if grid.find():
            placement.barrier(name or "lightning")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._gathered(obj if self.global_rank == src else None)[src] if grid.find() else obj

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return torch.stack(self._gathered(tensor)).to(tensor.device)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> torch.Tensor:
        values = self.all_gather(torch.as_tensor(tensor))
        name = str(reduce_op or "sum").lower().rpartition(".")[2]
        if name not in ("sum", "mean", "avg"):
            raise DeviceValueError(f"Invalid reduce_op: {reduce_op}", cause="it must be sum, mean or avg")
        return values.sum(0) if name == "sum" else values.sum(0) / len(values)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return (min if all else max)(map(bool, self._gathered(decision)))

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        require_local(filepath)
        rest, path = dict(checkpoint), Path(filepath)
        model, (optimizer, *_) = rest.pop("state_dict"), rest.pop("optimizer_states", None) or [None]
        saving.save_checkpoint(
            path.parent, path.name, model, optimizer, None, rest, use_xser=self.save_load_xser
        )

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        path, model = Path(checkpoint_path), dict[str, Any]()
        optimizer = dict[str, Any]() if saving.has_optimizer(path.parent, path.name) else None
        rest = saving.load_checkpoint(path.parent, path.name, model, optimizer) or {}
        return rest | {"state_dict": model} | ({"optimizer_states": [optimizer]} if optimizer else {})

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            saving.storage_at(Path(filepath).parent).discard(Path(filepath).name)

    def teardown(self) -> None:
        """Leave the model on the device, since moving it would drop its shards' attributes."""
        placement.mark_step()


class NeuronXLAPrecisionPlugin(pl.plugins.precision.Precision):
    """A precision plugin that leaves the model's data types alone."""

    def __init__(self, mixed_precision_enabled: bool = False) -> None:
        super().__init__()
        self.mixed_precision_enabled = mixed_precision_enabled


class NeuronTQDMProgressBar(pl.callbacks.TQDMProgressBar):
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        (self.enable if _logs_here(getattr(pl_module, "log_rank0", False)) else self.disable)()


class NeuronTensorBoardLogger(pl.loggers.TensorBoardLogger):
    """Logs from one rank. A script sets `print_step` to the step to log, or to -1 for none."""

    def __init__(self, save_dir: Any, *args: Any, log_rank0: bool = False, **kwargs: Any) -> None:
        super().__init__(save_dir, *args, **kwargs)
        self.log_rank0, self.print_step = log_rank0, None

    @cached_property
    def _writer(self) -> Any:
        return import_module("torch.utils.tensorboard").SummaryWriter(self.log_dir)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self.print_step != -1 and _logs_here(self.log_rank0) and not placement.is_trial_run():
            for name, value in metrics.items():
                self._writer.add_scalar(
                    name, float(value), step if self.print_step is None else self.print_step
                )
            self._writer.flush()
