"""One worker's training loop."""

import zlib
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from localneuron.libraries import dry_run
from localneuron.libraries.nxd import gradients, grid, placement, trainer
from localneuron.libraries.nxd.lora import LoraConfig
from localneuron.libraries.nxd.pipeline import schedule
from localneuron.libraries.nxd.random import model_parallel_xla_manual_seed
from localneuron.libraries.nxd.utilities import get_batch_on_this_context_parallel_rank
from localneuron.libraries.nxd_training import data, optimization
from localneuron.libraries.nxd_training.data import Samples
from localneuron.libraries.nxd_training.experiment import Experiment
from localneuron.libraries.nxd_training.model import (
    Block,
    CausalLM,
    PreferenceLM,
    collecting_log_probs,
    initialise,
)
from localneuron.libraries.nxd_training.plan import Plan

_STEPS_WITH_NEW_GRAPHS = 3


def _adapter(peft: Any) -> LoraConfig | None:
    if peft is None:
        return None
    options = vars(peft).copy()
    # `resume_from_checkpoint` loads an adapter wherever it finds one.
    del options["load_lora_from_ckpt"], options["merge_sharded_lora"]
    return LoraConfig(bias=options.pop("lora_bias"), **options)


def _nxd_config(plan: Plan) -> dict[str, Any]:
    config, strategy = plan.config, plan.config.distributed_strategy
    is_sharded = strategy.zero1 or plan.has_master_weights or plan.sums_in_fp32
    keeps_masters = is_sharded and config.exp_manager.checkpoint_callback_params.use_master_weights_in_ckpt
    return trainer.neuronx_distributed_config(
        strategy.tensor_model_parallel_size,
        strategy.pipeline_model_parallel_size,
        pipeline_config={
            "transformer_layer_cls": Block,
            "leaf_module_cls": ["RMSNorm", "LayerNorm", "ParallelDropout"],
            "num_microbatches": plan.microbatches,
            "virtual_pipeline_size": strategy.virtual_pipeline_model_parallel_size,
            "pipeline_cuts": config.model.pipeline_cuts,
            "auto_partition": not config.model.pipeline_cuts,
            "broadcast_and_average_loss": True,
        },
        optimizer_config={
            "zero_one_enabled": is_sharded,
            "grad_clipping": bool(config.trainer.gradient_clip_val) or config.exp_manager.log_gradient_norm,
            "max_grad_norm": config.trainer.gradient_clip_val or trainer.UNLIMITED_NORM,
        },
        # The decoder always recomputes its attention scores, which is what "selective" asks for.
        activation_checkpoint_config=Block
        if config.model.activations_checkpoint_granularity == "full"
        else None,
        model_init_config={
            "meta_device_init": True,
            "param_init_fn": partial(initialise, plan),
        },
        sequence_parallel=True,  # The norms of queries and keys have partial gradients in any layout.
        context_parallel_size=strategy.context_parallel_size,
        expert_parallel_size=strategy.expert_model_parallel_size,
        lora_config=_adapter(plan.peft),
        mixed_precision_config={
            "use_master_weights": plan.has_master_weights,
            "use_fp32_grad_acc": plan.sums_in_fp32,
            "use_master_weights_in_ckpt": keeps_masters,
        },
    )


class _Run:
    def __init__(self, plan: Plan, train: Samples, validation: Samples | None) -> None:
        self.plan, self.config, self.train, self.validation = plan, plan.config, train, validation
        self.nxd_config = _nxd_config(plan)
        model_parallel_xla_manual_seed(self.config.seed)
        kind = PreferenceLM if plan.dpo or plan.orpo else CausalLM
        self.model = trainer.initialize_parallel_model(self.nxd_config, kind, plan)
        self.steps_per_epoch = train.count // self.config.data.global_batch_size
        limits = self.config.trainer.max_steps, self.config.trainer.max_epochs * self.steps_per_epoch
        self.steps = min(limit for limit in limits if limit >= 0)
        self.experiment = Experiment(self.config)

    def _optimizer_and_scheduler(self) -> tuple[Any, Any]:
        model = self.config.model
        norms_decay = model.do_layer_norm_weight_decay or model.fusions.do_layer_norm_weight_decay
        groups: dict[bool, list[Tensor]] = {True: [], False: []}
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                groups["bias" not in name and (norms_decay or "norm" not in name)].append(weight)
        kind, keywords = optimization.optimizer_of(model.optim)
        parameters = [{"params": groups[True]}, {"params": groups[False], "weight_decay": 0.0}]
        optimizer = trainer.initialize_parallel_optimizer(self.nxd_config, kind, parameters, **keywords)
        return optimizer, optimization.scheduler_of(model.optim, optimizer, self.steps)

    def _local_indices(self, order: Any, number: int) -> Any:
        """Return this replica's samples of a global batch."""
        group, size = grid.current().data, self.config.data.global_batch_size
        return order[number * size :][:size][group.rank() :: group.size()]

    def _loss(self, samples: Samples, order: Any, number: int, trains: bool) -> Tensor:
        """Run one global batch, and return the mean loss of its microbatches."""
        replicas, count = grid.current().replicas, self.plan.microbatches
        batch = get_batch_on_this_context_parallel_rank(
            data.batch(samples, self._local_indices(order, number), self.plan)
        )
        if self.model.pp_enabled:
            return (self.model.run_train if trains else self.model.run_eval)(**batch)
        grid.current().note_batch(len(batch["input_ids"]) * trains)
        total = torch.zeros((), device=placement.get_device())
        for index, part in enumerate(schedule.split(batch, count)):
            with torch.set_grad_enabled(trains):
                loss = (
                    self.model.train(trains)(**{name: x.to(total.device) for name, x in part.items()}) / count
                )
            if trains:
                loss.backward()
            total = total + loss.detach()
            placement.mark_part("microbatch", trains, index == 0)
        mean = replicas.all_reduce(total) / replicas.size()
        placement.mark_part("loss")
        return mean

    def _fill_reference(self, samples: Any) -> None:
        """Store the log-probability that the model gives each answer now, as DPO's reference."""
        size, found, is_trial = self.config.data.global_batch_size, [], self.experiment.is_trial
        count = min(samples.count, 1) if is_trial else -(-samples.count // size)
        order = np.arange(count * size) % max(samples.count, 1)
        for number in range(count):
            with collecting_log_probs() as parts:
                self._loss(samples, order, number, False)
            if parts and not is_trial:
                found.append(
                    (
                        self._local_indices(order, number),
                        torch.cat([x.cpu() for x in parts]).view(-1, 2).numpy(),
                    )
                )
        for of_rank in grid.current().world.gather_objects("reference", found):
            for indices, values in of_rank:
                samples.reference[indices] = values

    def _validate(self, step: int, limit: float) -> None:
        """Log the validation loss. A `limit` that is a float up to 1 is a fraction of the batches."""
        available = self.validation.count // self.config.data.global_batch_size if self.validation else 0
        count = (
            int(available * limit) if isinstance(limit, float) and limit <= 1 else min(available, int(limit))
        )
        if self.validation and count:
            order = range(self.validation.count)
            losses = [self._loss(self.validation, order, number, False).item() for number in range(count)]
            self.experiment.log(step, {"val_loss": sum(losses) / count})

    def _validates_after(self, step: int) -> bool:
        interval, epochs = self.config.trainer.val_check_interval, self.config.trainer.check_val_every_n_epoch
        if (interval or 0) < 0:
            return False
        if epochs and ((step - 1) // self.steps_per_epoch + 1) % epochs:
            return False
        is_share = not interval or (isinstance(interval, float) and interval <= 1)
        return step % max(1, int(self.steps_per_epoch * (interval or 1) if is_share else interval)) == 0

    def fit(self) -> None:
        config, manager = self.config, self.config.exp_manager
        if self.plan.dpo:  # Also in a run that resumes, the reference is the model that it first had.
            self.experiment.load_pretrained(self.model)
            for samples in filter(None, (self.train, self.validation)):
                self._fill_reference(samples)
        optimizer, scheduler, done = self.experiment.restore(self.model, self._optimizer_and_scheduler)
        # Dropout masks differ between replicas and stages, and a resumed run does not repeat the first ones.
        model_parallel_xla_manual_seed(
            zlib.crc32(f"{config.seed} {done} {grid.current().tensor.ranks}".encode()) // 2
        )
        is_trial = self.experiment.is_trial
        last = min(self.steps, done + _STEPS_WITH_NEW_GRAPHS) if is_trial else self.steps
        self._validate(done, config.trainer.num_sanity_val_steps)
        for step in range(done + 1, last + 1):
            epoch, number = divmod(step - 1, self.steps_per_epoch)
            rate = scheduler.get_last_lr()[0]
            loss = self._loss(self.train, data.shuffled(self.train.count, config.seed, epoch), number, True)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            figures = {"reduced_train_loss": loss}
            if manager.log_gradient_norm:
                figures["gradient_norm"] = optimizer.grad_norm
            if manager.log_parameter_norm:
                figures["parameter_norm"] = gradients.get_param_norm(self.model.parameters())
            placement.mark_step()
            if step % config.trainer.log_every_n_steps == 0:
                counts = {"lr": rate, "consumed_samples": step * config.data.global_batch_size}
                self.experiment.log(step, {name: x.item() for name, x in figures.items()} | counts)
            if self._validates_after(step) or (is_trial and step == last):
                limit = config.trainer.limit_val_batches
                self._validate(step, min(limit, 1) if is_trial else limit)
            self.experiment.save(step, step == last, self.model, optimizer, scheduler, figures | {"lr": rate})


def samples_of(plan: Plan) -> tuple[Samples, Samples | None]:
    """Load the training and validation samples. A dry run needs no data."""
    dummy: tuple[Samples, Samples | None] = data.dummy_samples(plan), None
    return dry_run.load(lambda: data.load(plan), dummy)


def fit(plan: Plan, train: Samples, validation: Samples | None) -> None:
    trainer.join_job()
    _Run(plan, train, validation).fit()
    placement.barrier("training done")
