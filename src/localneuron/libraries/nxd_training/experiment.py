"""An experiment's folder: its logs and its checkpoints."""

import time
from pathlib import Path
from typing import Any

from localneuron import settings
from localneuron.errors import warn
from localneuron.libraries.nxd import grid, placement
from localneuron.libraries.nxd.checkpoints import older, saving
from localneuron.libraries.nxd.checkpoints.files import MissingCheckpointError
from localneuron.libraries.nxd_training.config import Config
from localneuron.libraries.nxd_training.extras import imported


class Experiment:
    def __init__(self, config: Config) -> None:
        self._config, self._manager = config, config.exp_manager
        manager, place = self._manager, grid.current()
        self._saving, self._name = manager.checkpoint_callback_params, manager.name or config.name
        # A run that resumes must find its folder again, so only the others have the time in its name.
        started = place.world.gather_objects("experiment", time.strftime("%Y-%m-%d_%H-%M-%S"))[0]
        usual = Path(
            manager.exp_dir or "nemo_experiments", self._name, "" if manager.resume_if_exists else started
        )
        self.folder = Path(manager.explicit_log_dir or manager.exp_log_dir or usual).expanduser()
        self._checkpoints = self.folder / "checkpoints"
        writes = manager.create_tensorboard_logger and place.rank == 0 and placement.computes_values()
        self._board = imported("torch.utils.tensorboard").SummaryWriter(self.folder) if writes else None

    def log(self, step: int, figures: dict[str, float]) -> None:
        words = (f"{name}={value:.7g}" for name, value in figures.items())
        placement.master_print(f"step {step}:", *words, flush=True)
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(name, value, step)
            self._board.flush()

    def load_pretrained(self, model: Any) -> None:
        if (given := self._manager.resume_from_checkpoint) and not settings.DRY.get():
            source = Path(given).expanduser().absolute()
            saving.load_checkpoint(source.parent, source.name, model)

    def restore(self, model: Any, optimizer_factory: Any) -> tuple[Any, Any, int]:
        """The optimizer, the scheduler and the steps already taken. Master weights need the model loaded."""
        manager, given = self._manager, self._manager.resume_from_checkpoint
        resumes = manager.resume_if_exists and saving.has_checkpoint(self._checkpoints)
        if manager.resume_if_exists and not (resumes or given or manager.resume_ignore_no_checkpoint):
            raise MissingCheckpointError(
                f"There is no checkpoint in {self._checkpoints} to resume from",
                cause="exp_manager.resume_if_exists is set",
                fix="Set exp_manager.resume_ignore_no_checkpoint to start afresh.",
            )
        if settings.DRY.get():
            optimizer, scheduler = optimizer_factory()
            return optimizer, scheduler, 0
        source = Path(given).expanduser().absolute() if given else None
        # An adapter is saved without the weights that it adapts.
        if not resumes or model.lora_config:
            self.load_pretrained(model)
        optimizer, scheduler = optimizer_factory()
        if not resumes and (not source or self._config.model.weight_init_only):
            return optimizer, scheduler, 0
        folder, tag = (source.parent, source.name) if source and not resumes else (self._checkpoints, None)
        if not resumes and source and not (source / "optim").is_dir():
            warn(
                f"{source} holds only weights, so training starts at step 0",
                cause="model.weight_init_only is not set",
            )
            return optimizer, scheduler, 0
        step = saving.load_checkpoint(folder, tag, model, optimizer, scheduler)["global_step"]
        placement.master_print(f"Resumed from step {step}", flush=True)
        return optimizer, scheduler, step

    def save(self, step: int, is_last: bool, model: Any, optimizer: Any, scheduler: Any) -> None:
        options = self._saving
        is_due = (options.every_n_train_steps and step % options.every_n_train_steps == 0) or (
            is_last and options.save_last
        )
        if not (
            is_due
            and self._manager.create_checkpoint_callback
            and options.save_top_k
            and placement.computes_values()
        ):
            return
        samples = step * self._config.data.global_batch_size
        tag = (
            options.filename
            if "{step}" in (options.filename or "")
            else f"{self._name}--{{step}}-{{consumed_samples}}"
        )
        tag = tag.replace("{step}", f"step={step}").replace(
            "{consumed_samples}", f"consumed_samples={samples:.1f}"
        )
        state = older.cast_all(model.state_dict()) if self._manager.save_bf16 else model
        content = {"global_step": step, "consumed_samples": samples}
        saving.save_checkpoint(
            self._checkpoints,
            f"{tag}.ckpt",
            state,
            optimizer,
            scheduler,
            content,
            use_xser=self._manager.save_xser,
            num_kept_ckpts=options.save_top_k,
        )
