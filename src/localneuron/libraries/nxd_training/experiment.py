"""An experiment's folder: its logs and its checkpoints."""

import math
import time
from pathlib import Path
from typing import Any

from localneuron import differences
from localneuron.errors import warn
from localneuron.files import is_url
from localneuron.libraries import dry_run, extras
from localneuron.libraries.nxd import grid, placement
from localneuron.libraries.nxd.checkpoints import bucket, saving, untagged
from localneuron.libraries.nxd.checkpoints.files import MissingCheckpointError
from localneuron.libraries.nxd.checkpoints.folder import Record
from localneuron.libraries.nxd_training.config import Config

_COUNTERS = ("step", "global_step", "consumed_samples")
_FIGURES = ("reduced_train_loss", "val_loss", "gradient_norm", "parameter_norm", "lr")

_UNKNOWN_MONITOR = differences.NotBuilt(
    "In NxD Training, a `monitor` other than the step, the samples, a loss, a norm or the learning rate",
    "No other figure is logged.",
)
_REMOTE_LOGS = differences.NotBuilt(
    "TensorBoard logs of NxD Training in an `s3://` folder",
    "Only checkpoints go to S3. Set `exp_manager.create_tensorboard_logger` to false.",
)
differences.Matched(
    "`save_top_k` keeps the best checkpoints by `monitor` and `mode`, and the newest ones if none is named.",
    "inferred",
)


def _source(given: str) -> Path:
    return Path(given) if bucket.url_of(given) else Path(given).expanduser().absolute()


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
        self._last_validation: dict[str, float] = {}
        if self._saving.monitor and self._saving.monitor not in (*_COUNTERS, *_FIGURES):
            raise _UNKNOWN_MONITOR.error(
                f"Keeping checkpoints by {self._saving.monitor!r} is not built",
                cause="no such figure is logged",
                fix=f"Set the monitor to one of {', '.join(_COUNTERS + _FIGURES)}.",
            )
        if manager.create_tensorboard_logger and is_url(self.folder):
            raise _REMOTE_LOGS.error(
                f"Logging to {self.folder} is not built",
                cause="only checkpoints go to S3",
                fix="Set exp_manager.create_tensorboard_logger to false.",
            )
        self.is_trial = placement.is_trial_run()  # It takes a few steps, and writes nothing.
        writes = manager.create_tensorboard_logger and place.rank == 0 and not self.is_trial
        self._board = (
            extras.require("torch.utils.tensorboard", "training").SummaryWriter(self.folder)
            if writes
            else None
        )

    def log(self, step: int, figures: dict[str, float]) -> None:
        if "val_loss" in figures:
            self._last_validation = {"val_loss": figures["val_loss"]}
        words = (f"{name}={value:.7g}" for name, value in figures.items())
        placement.master_print(f"step {step}:", *words, flush=True)
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(name, value, step)
            self._board.flush()

    def load_pretrained(self, model: Any) -> None:
        if given := self._manager.resume_from_checkpoint:
            source = _source(given)
            dry_run.load(lambda: saving.load_checkpoint(source.parent, source.name, model), None)

    def restore(self, model: Any, optimizer_factory: Any) -> tuple[Any, Any, int]:
        """Resume if asked, and return the optimizer, the scheduler and the steps already taken."""
        manager, given = self._manager, self._manager.resume_from_checkpoint
        resumes = manager.resume_if_exists and saving.has_checkpoint(self._checkpoints)
        if manager.resume_if_exists and not (resumes or given or manager.resume_ignore_no_checkpoint):
            raise MissingCheckpointError(
                f"There is no checkpoint in {self._checkpoints} to resume from",
                cause="exp_manager.resume_if_exists is set",
                fix="Set exp_manager.resume_ignore_no_checkpoint to start afresh.",
            )
        if dry_run.is_active():
            optimizer, scheduler = optimizer_factory()
            return optimizer, scheduler, 0
        source = _source(given) if given else None
        # An adapter is saved without the weights that it adapts.
        if not resumes or model.lora_config:
            self.load_pretrained(model)
        optimizer, scheduler = optimizer_factory()
        if not resumes and (not source or self._config.model.weight_init_only):
            return optimizer, scheduler, 0
        folder, tag = (source.parent, source.name) if source and not resumes else (self._checkpoints, None)
        if not resumes and source and not saving.has_optimizer(source.parent, source.name):
            warn(
                f"{source} holds only weights, so training starts at step 0",
                cause="model.weight_init_only is not set",
            )
            return optimizer, scheduler, 0
        step = saving.load_checkpoint(folder, tag, model, optimizer, scheduler)["global_step"]
        placement.master_print(f"Resumed from step {step}", flush=True)
        return optimizer, scheduler, step

    def save(
        self, step: int, is_last: bool, model: Any, optimizer: Any, scheduler: Any, figures: dict[str, Any]
    ) -> None:
        options = self._saving
        is_due = (options.every_n_train_steps and step % options.every_n_train_steps == 0) or (
            is_last and options.save_last
        )
        if self.is_trial or not (is_due and self._manager.create_checkpoint_callback and options.save_top_k):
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
        state = untagged.cast_all(model.state_dict()) if self._manager.save_bf16 else model
        content = {"global_step": step, "consumed_samples": samples}
        known = figures | self._last_validation
        metrics = (
            {options.monitor: float(known.get(options.monitor, math.nan))}
            if options.monitor in _FIGURES
            else {}
        )
        parts, pruning = saving.Parts(state, optimizer, scheduler, content), self._outside_top_k
        saving.save(
            self._checkpoints, f"{tag}.ckpt", parts, self._manager.save_xser, pruning, metrics=metrics
        )

    def _outside_top_k(self, records: dict[str, Record]) -> list[str]:
        """Return the tags of the checkpoints that `save_top_k` does not keep."""
        options, tags = self._saving, list(records)
        if not options.monitor or options.monitor in _COUNTERS:
            ranked = tags if options.monitor and options.mode == "min" else tags[::-1]
        else:
            sign = -1 if options.mode == "max" else 1
            notes = {tag: x["metrics"] for tag, x in records.items() if isinstance(x.get("metrics"), dict)}
            scores = {tag: x[options.monitor] for tag, x in notes.items() if options.monitor in x}
            ranked = sorted(
                (tag for tag in scores if not math.isnan(scores[tag])), key=lambda tag: sign * scores[tag]
            )
            # A NaN comes last, as does a save before the first validation. One that has no score stays.
            ranked += [tag for tag in reversed(scores) if math.isnan(scores[tag])]
        doomed = ranked[options.save_top_k :] if options.save_top_k > 0 else []
        return [tag for tag in doomed if not (options.save_last and tag == tags[-1])]
