"""NxD's trainer API: a job's config, and the wrappers that apply it to a model and an optimizer."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from localneuron import differences
from localneuron.errors import DeviceValueError, warn
from localneuron.libraries.nxd import grid, lora, optimizers, parallel_state, placement, recomputation
from localneuron.libraries.nxd.checkpoints import saving
from localneuron.libraries.nxd.padding import pad_model as pad_heads
from localneuron.libraries.nxd.pipeline import schedule
from localneuron.libraries.nxd.pipeline.model import NxDPPModel

Config = dict[str, Any]

UNLIMITED_NORM = 1e30  # As `max_grad_norm`, it measures the gradients and leaves them alone.

_DEGREE_MISMATCH = differences.PossibleRefusal(
    "NxD keeps a parallel state that exists, and may fail later if the config's degrees are others.",
    "real library",
)
_ZERO_CLIPS_AT_ONE = differences.DeviceFault(
    "With ZeRO-1, NxD ignores the config's `max_grad_norm`, and clips at 1. Here it applies.",
    "real library",
    fix="Pass max_norm to initialize_parallel_optimizer too.",
)
differences.Harmless(
    "All ranks move their weights to the device at once, whatever `sequential_move_factor` says. "
    "The instance decides the size of a logical core, whatever `lnc_size` says."
)


def _with_defaults(name: str, given: Mapping[str, Any] | None, defaults: Config) -> Config:
    if unknown := sorted(set(given or ()) - set(defaults)):
        warn(f"{name} has keys with no effect: {', '.join(unknown)}", cause=f"it takes {', '.join(defaults)}")
    return defaults | dict(given or {})


def neuronx_distributed_config(
    tensor_parallel_size: int = 1,
    pipeline_parallel_size: int = 1,
    pipeline_config: Config | None = None,
    optimizer_config: Config | None = None,
    activation_checkpoint_config: Any = None,
    pad_model: bool = False,
    sequence_parallel: bool = False,
    model_init_config: Config | None = None,
    lora_config: lora.LoraConfig | None = None,
    mixed_precision_config: Config | None = None,
    expert_parallel_size: int = 1,
    context_parallel_size: int = 1,
    sequential_move_factor: int = 11,
    lnc_size: int = 1,
) -> Config:
    """Make a job's config, and set up the parallel state if the process group exists."""
    of_optimizer = {"zero_one_enabled": False, "grad_clipping": True, "max_grad_norm": 1.0}
    optimizer_config = _with_defaults("optimizer_config", optimizer_config, of_optimizer)
    of_init = {
        "sequential_move_factor": sequential_move_factor,
        "meta_device_init": False,
        "param_init_fn": None,
    }
    of_precision = dict.fromkeys(
        ("use_master_weights", "use_fp32_grad_acc"), optimizer_config["zero_one_enabled"]
    )
    config = {
        "tensor_parallel_size": tensor_parallel_size,
        "pipeline_parallel_size": pipeline_parallel_size,
        "expert_parallel_size": expert_parallel_size,
        "context_parallel_size": context_parallel_size,
        "pipeline_config": dict(pipeline_config or {}),
        "optimizer_config": optimizer_config,
        "activation_checkpoint_config": activation_checkpoint_config,
        "pad_model": pad_model,
        "sequence_parallel": sequence_parallel,
        "model_init_config": _with_defaults("model_init_config", model_init_config, of_init),
        "lora_config": lora_config,
        "mixed_precision_config": _with_defaults(
            "mixed_precision_config",
            mixed_precision_config,
            of_precision | {"use_master_weights_in_ckpt": False},
        ),
    }
    if torch.distributed.is_initialized():
        ensure_parallel_state(config)
    return config


def join_job() -> None:
    """Initialise `torch.distributed`, unless the script has done so."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo" if placement.cpu_mode() else "xla", "xla://")


def ensure_parallel_state(config: Config) -> None:
    tensor, pipeline, expert, context = (
        config[f"{name}_parallel_size"] for name in ("tensor", "pipeline", "expert", "context")
    )
    wanted = tensor, pipeline, context, expert
    if not (place := grid.find()):
        parallel_state.initialize_model_parallel(tensor, pipeline, context, expert)
    elif (
        present := (place.tensor.size(), place.pipeline.size(), place.context.size(), place.expert_degree)
    ) != wanted:
        _DEGREE_MISMATCH.warn(
            "The config and the parallel state disagree",
            cause=f"the tensor, pipeline, context and expert degrees are already {present}",
            fix="Leave out initialize_model_parallel: the config calls it.",
        )


class NxDModel(nn.Module):
    """Wraps a model, and exposes this rank's parameters and state dict under their own names."""

    def __init__(self, module: nn.Module, nxd_config: Config) -> None:
        super().__init__()
        self.module, self.nxd_config = module, nxd_config
        self.pp_enabled = isinstance(module, NxDPPModel)
        self.lora_config: lora.LoraConfig | None = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.original_module(), name)

    def original_module(self) -> Any:
        return self.module.original_torch_module if self.pp_enabled else self.module

    def local_module(self) -> Any:
        return self.module.local_module if self.pp_enabled else self.module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def _loss(self, *args: Any, **kwargs: Any) -> Any:
        spec = self.nxd_config["pipeline_config"].get("output_loss_value_spec")
        output = self.module(*args, **kwargs)
        return output if schedule.is_loss(output) else schedule.loss_in(output, spec)

    def run_train(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.module, NxDPPModel):
            return self.module.run_train(*args, **kwargs)
        loss = self._loss(*args, **kwargs)
        loss.backward()
        return loss

    @torch.no_grad()
    def run_eval(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.module, NxDPPModel):
            return self.module.run_eval(*args, **kwargs)
        was_training = self.training
        try:
            return self.eval()._loss(*args, **kwargs)
        finally:
            self.train(was_training)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_buffers(*args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.module, NxDPPModel):
            return self.module.local_named_modules(*args, **kwargs)
        return self.module.named_modules(*args, **kwargs)

    def named_children(self) -> Any:
        return self.local_module().named_children()

    def train(self, mode: bool = True) -> "NxDModel":
        self.training = self.module.train(mode).training
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = self.module.state_dict(*args, **kwargs)
        return lora.saved_state(state, self.lora_config) if self.lora_config else state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        state = lora.completed(state_dict, self.module.state_dict()) if self.lora_config else state_dict
        return self.module.load_state_dict(state, strict)


def _recomputed(config: Config, model: nn.Module) -> Callable[[nn.Module], bool]:
    chosen = config["activation_checkpoint_config"]
    if chosen == "full":
        chosen = config["pipeline_config"].get("transformer_layer_cls") or getattr(
            model, "_no_split_modules", None
        )
        if not chosen:
            raise DeviceValueError(
                'activation_checkpoint_config="full" needs the class of the transformer layers',
                cause="neither pipeline_config nor the model names it",
                fix='Pass that class in place of "full".',
            )
    elif isinstance(chosen, str):
        raise DeviceValueError(
            f"Invalid activation_checkpoint_config: {chosen!r}",
            cause='it takes "full", None, or module classes',
        )
    kinds = list(chosen) if isinstance(chosen, list | tuple | set) else [chosen]
    return lambda module: any(kind in kinds or kind.__name__ in kinds for kind in type(module).__mro__)


def initialize_parallel_model(
    nxd_config: Config, model_fn: Callable[..., nn.Module], *model_args: Any, **model_kwargs: Any
) -> NxDModel:
    ensure_parallel_state(nxd_config)
    init, adapter = nxd_config["model_init_config"], nxd_config["lora_config"]
    with placement.init_on_device(torch.device("meta")) if init["meta_device_init"] else nullcontext():
        model: Any = model_fn(*model_args, **model_kwargs)
    if nxd_config["pad_model"]:
        pad_heads(model, nxd_config["tensor_parallel_size"], model.config.num_attention_heads)
    if adapter := adapter if adapter and adapter.enable_lora else None:
        if adapter.load_lora_from_ckpt:
            adapter = adapter.with_adapter_of(saving.saved_lora_config(adapter))
        lora.inject(model, adapter)
    is_recomputed = nxd_config["activation_checkpoint_config"] and _recomputed(nxd_config, model)
    if nxd_config["pipeline_parallel_size"] > 1:
        options = nxd_config["pipeline_config"] | {"use_optimizer_wrapper": True}
        options["param_init_fn"] = options.get("param_init_fn") or init["param_init_fn"]
        model = NxDPPModel(model, **options)
    placement.get_model_sequential(model, placement.get_device(), param_init_fn=init["param_init_fn"])
    wrapped = NxDModel(model, nxd_config)
    wrapped.lora_config = adapter
    if is_recomputed:
        recomputation.apply_activation_checkpointing(wrapped.local_module(), check_fn=is_recomputed)
    if adapter and adapter.load_lora_from_ckpt:
        saving.load_checkpoint(adapter.lora_save_dir, adapter.lora_load_tag, model=wrapped)
    return wrapped


def initialize_parallel_optimizer(
    nxd_config: Config, optimizer_class: Any, parameters: Iterable[Any], **defaults: Any
) -> optimizers.NxDOptimizer:
    config, precision = nxd_config["optimizer_config"], nxd_config["mixed_precision_config"]
    if not config["zero_one_enabled"]:
        if wanted := [name for name, is_on in precision.items() if is_on]:
            raise DeviceValueError(
                f"Non Zero-1 optimizer does not support {wanted[0]}", cause="it needs zero_one_enabled"
            )
        return optimizers.NxDOptimizer(optimizer_class(parameters, **defaults), nxd_config)
    given = list(parameters)
    groups = [dict(group) for group in given] if given and isinstance(given[0], dict) else [{"params": given}]
    for group in groups:  # A frozen weight needs no master copy.
        group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
    narrow = next((parameter.dtype for group in groups for parameter in group["params"]), None)
    limit = config["max_grad_norm"]
    if config["grad_clipping"] and limit not in (1, UNLIMITED_NORM) and "max_norm" not in defaults:
        _ZERO_CLIPS_AT_ONE.report(
            f"On the device, gradients are clipped at 1 and not at {limit}",
            cause="NxD does not pass max_grad_norm on to its ZeRO-1 optimizer",
        )
    inner = optimizers.NeuronZero1Optimizer(
        groups,
        optimizer_class,
        optimizer_dtype=optimizers.full_precision() if precision["use_master_weights"] else narrow,
        grad_clipping=config["grad_clipping"],
        max_norm=defaults.pop("max_norm", limit),
        use_grad_acc_hook=precision["use_fp32_grad_acc"],
        higher_cc_precision=precision["use_fp32_grad_acc"],
        save_master_weights=precision["use_master_weights_in_ckpt"],
        **defaults,
    )
    placement.mark_part("master weights")
    return optimizers.NxDOptimizer(inner, nxd_config)
