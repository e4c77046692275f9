"""`save_checkpoint` and `load_checkpoint`. Every rank makes the same call."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from localneuron import differences, overlay
from localneuron.errors import DeviceValueError, HostError, InputError, warn
from localneuron.files import atomic_write, make_folder, parse_object, read_text, require_local
from localneuron.files.writing import FilePath
from localneuron.libraries.nxd import grid, lora, placement
from localneuron.libraries.nxd.checkpoints import bucket, files, zero_converter
from localneuron.libraries.nxd.checkpoints.folder import LORA_CONFIG, Folder, Record, generation_of, record_of

_UNTAGGED = "untagged"
_LOAD_ATTEMPTS = 3

g_iostate = None  # NxD's save in progress, for which clients wait. Here none outlasts its call.

Pruning = Callable[[dict[str, Record]], Iterable[str]]  # Picks the tags to delete, from oldest first.

PACING = differences.IgnoredOption(
    "NxD's `async_save`, `num_workers` and `num_workers_per_step`",
    "All ranks save and load at once, and a save has ended when its call returns.",
)
_SYNCHRONOUS_DCP = differences.Refusal(
    "`use_zero1_dcp` of NxD's `save_checkpoint` needs `async_save`.",
    "real library",
    fix="Pass async_save=True.",
    raises=grid.Refusal,
)
_UNLOADABLE_DCP = differences.DeviceFault(
    "With `use_zero1_dcp`, NxD's `load_checkpoint` fails with a `TypeError` of its own. Here the state is in "
    "the usual files, and is resharded for the job's replicas as it is loaded.",
    "real library",
    fix="Leave it out, and reshard with nxd_convert_zero_checkpoints.",
    is_certain=True,
)
_REDUNDANT_WEIGHTS = differences.IgnoredOption(
    "`avoid_saving_lower_precision_weights` of NxD's `save_checkpoint`",
    "The model's weights are saved beside the master weights.",
)
_MIXED_SAVES = differences.DeviceFault(
    "A save of some parts under an existing tag leaves the others, and NxD loads the mixture. We refuse to "
    "load an optimizer or a scheduler with another save's model, and leave out older user content.",
    "real library",
    fix="Save every part again, or save under a new tag.",
)


def storage_at(path: FilePath, for_saving: bool = False) -> Folder | bucket.Bucket:
    if not (url := bucket.url_of(path)):
        require_local(path)
        return Folder(path)
    if placement.is_trial_run():  # Its zeros never go to S3. It finds them again in a scratch folder.
        scratch = Folder(Path(overlay.scratch_folder(), url.removeprefix("s3://")))
        if for_saving or scratch.path.exists():
            return scratch
    return bucket.Bucket(url)


def _check_options(num_workers: int) -> None:
    if num_workers != 8:
        PACING.note("num_workers")


def _state(value: Any) -> Any:
    return value.state_dict() if hasattr(value, "state_dict") else value


def warn_of_zeros(path: FilePath) -> None:
    """Warn that a trial run's save is thrown away. The run itself can still load it."""
    if placement.is_trial_run():
        overlay.note_zeros()
        warn(
            f"No checkpoint is written under {path}",
            cause="this run computes no values, so it would hold zeros",
        )


def _path(path: FilePath | None, checkpoint_dir_str: FilePath | None) -> FilePath:
    """Accept the first argument under the manual's name or the library's."""
    if (chosen := path or checkpoint_dir_str) is None:
        raise TypeError("The checkpoint's folder is missing")
    return chosen


def save_checkpoint(
    path: FilePath | None = None,
    tag: Any = "",
    model: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
    user_content: Any = None,
    num_workers: int = 8,
    use_xser: bool = False,
    num_kept_ckpts: int | None = None,
    async_save: bool = False,
    zero1_optimizer: bool = False,
    use_zero1_dcp: bool = False,
    avoid_saving_lower_precision_weights: bool = False,
    *,
    checkpoint_dir_str: FilePath | None = None,
    nxd_config: Any = None,
) -> None:
    _check_options(num_workers)
    if async_save:
        PACING.note("async_save")
    elif (
        use_zero1_dcp and optimizer is not None and (zero1_optimizer or hasattr(optimizer, "base_optimizer"))
    ):
        _SYNCHRONOUS_DCP.refuse("Now we only use DCP for async checkpoint saving.", cause="async_save is off")
    if avoid_saving_lower_precision_weights:
        _REDUNDANT_WEIGHTS.note("avoid_saving_lower_precision_weights")

    def oldest(records: dict[str, Record]) -> list[str]:
        # Another job may have saved since, and must not cost this one what it has just saved.
        return [each for each in list(records)[: -(num_kept_ckpts or 0)] if each != str(tag)]

    parts = Parts(model, optimizer, scheduler, user_content, zero1_optimizer)
    save(_path(path, checkpoint_dir_str), tag, parts, use_xser, oldest if (num_kept_ckpts or 0) > 0 else None)


class Parts(NamedTuple):
    model: Any
    optimizer: Any
    scheduler: Any
    user_content: Any
    is_zero1: bool = False

    def own_files(self) -> dict[str, Any]:
        """Return what this rank writes, by its file name in the checkpoint."""
        place, contents = grid.current(), {}
        if self.model is not None and place.expert_replicas.rank() == 0:
            contents[f"model/{files.own_name()}"] = _state(self.model)
        if self.optimizer is not None:
            state = _state(self.optimizer)
            if (is_sharded := self.is_zero1 or "base_state" in state) or place.expert_replicas.rank() == 0:
                contents[f"optim/{files.own_name(is_sharded)}"] = state
        if place.rank == 0:
            contents |= {"scheduler.pt": _state(self.scheduler), "user_content.pt": self.user_content}
        return {name: value for name, value in contents.items() if value is not None}


def save(
    path: FilePath, tag: Any, parts: Parts, use_xser: bool, pruning: Pruning | None, **notes: Any
) -> None:
    """Save a checkpoint, and prune old ones. `notes` go into its record, for a later `pruning`."""
    place, tag = grid.current(), str(tag) or _UNTAGGED
    if Path(tag).is_absolute() or ".." in Path(tag).parts or not Path(tag).name:
        raise DeviceValueError(
            f"Invalid tag: {tag!r}", cause="a tag names a folder under the checkpoint's path"
        )
    placement.mark_step()
    warn_of_zeros(path)
    storage, tag = storage_at(path, for_saving=True), Path(tag).as_posix()
    contents, adapter = parts.own_files(), getattr(parts.model, "lora_config", None)
    placement.mark_step()
    with storage.saving(tag, notes) as target:
        for name, value in contents.items():
            files.write(value, target / name, use_xser and "/" in name)
        if place.rank == 0 and adapter and not adapter.save_lora_config_adapter:
            make_folder((target / LORA_CONFIG).parent)
            with atomic_write(target / LORA_CONFIG) as file:
                file.write(json.dumps(asdict(adapter), indent=2, default=str).encode())
    if pruning:
        with files.failing_together("checkpoints pruned"):
            for stale in pruning(storage.own_records()) if place.rank == 0 else ():
                storage.discard(stale)


def _own_file(folder: Path, reshards: bool = False) -> Any:
    place, (data, expert, tensor, pipeline) = grid.current(), files.degrees_in(folder)
    if (tensor, pipeline) != (place.tensor.size(), place.pipeline.size()):
        raise InputError(
            f"The checkpoint {folder} does not match this job",
            cause=f"it has tensor and pipeline degrees {tensor} and {pipeline}, and the job has "
            f"{place.tensor.size()} and {place.pipeline.size()}",
            fix="Use its degrees, or python -m neuronx_distributed.scripts.checkpoint_converter.",
        )
    names = [files.name_of(each, place.tensor.rank(), place.pipeline.rank()) for each in range(data)]
    if reshards and expert == 1 and data != place.replicas.size():
        states = [files.read(folder / name) for name in names]
        if "base_state" in states[0]:
            return zero_converter.part(
                zero_converter.joined(states), place.replicas.rank(), place.replicas.size()
            )
    if data == 1 and expert != place.expert_degree:
        raise InputError(
            f"The checkpoint {folder} does not match this job",
            cause=f"it has an expert-parallel degree of {expert}, and the job has {place.expert_degree}",
            fix="Use its degree, or python -m neuronx_distributed.scripts.checkpoint_converter.",
        )
    is_own = data == 1 or data == place.replicas.size()
    state = files.read(folder / files.own_name(data > 1)) if is_own else None
    if state is None or ("base_state" in state and data != place.replicas.size()):
        raise InputError(
            f"The checkpoint {folder} does not match this job",
            cause=f"its ZeRO-1 state has {data} replicas, and the job has {place.replicas.size()}",
            fix="Use that degree, or convert it with nxd_convert_zero_checkpoints.",
        )
    return state


def _restore(target: Any, state: Any, **options: Any) -> None:
    """Load `state` into `target`. A dict is filled, for a caller that loads it later."""
    if isinstance(target, dict):
        target.update(state)
    else:
        target.load_state_dict(state, **options)


def load_checkpoint(
    path: FilePath | None = None,
    tag: Any = None,
    model: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
    num_workers: int = 8,
    strict: bool = True,
    use_zero1_dcp: bool = False,
    *,
    checkpoint_dir_str: FilePath | None = None,
) -> Any:
    """Load a checkpoint, by default the newest complete one, and return its user content."""
    _check_options(num_workers)
    reshards = use_zero1_dcp and (isinstance(optimizer, dict) or hasattr(optimizer, "base_optimizer"))
    storage = storage_at(_path(path, checkpoint_dir_str))
    for _ in range(_LOAD_ATTEMPTS):
        with storage.opened(None if tag is None else str(tag), reshards) as source:
            before = record_of(source).get("sequence")
            content = _load(source, model, optimizer, scheduler, strict, reshards)
            placement.mark_step()
            seen = {(source.name, before), (source.name, record_of(source).get("sequence"))}
        # Another job may have saved meanwhile, so that the parts or the ranks differ.
        if len(set().union(*grid.current().world.gather_objects("checkpoint loaded", seen))) == 1:
            return content
    raise HostError(
        f"Cannot load one whole checkpoint from {storage.path}",
        cause="another job keeps replacing it, or the ranks see different folders",
        fix="Load a tag that no job is saving, from a file system that all ranks share.",
    )


def _outdated(source: Path, loaded: list[str]) -> list[str]:
    """Return the parts that were saved for an earlier training state than the newest of `loaded`."""
    record = record_of(source)
    newest = max(generation_of(record, part) for part in loaded)
    parts = dict.fromkeys([*loaded, "scheduler.pt", "user_content.pt"])
    return [part for part in parts if generation_of(record, part) < newest and (source / part).exists()]


def _load(source: Path, model: Any, optimizer: Any, scheduler: Any, strict: bool, reshards: bool) -> Any:
    main = [part for part, target in (("model", model), ("optim", optimizer)) if target is not None]
    outdated = _outdated(source, main or ["model"])
    wanted = [*main, "scheduler.pt"] if scheduler is not None else main
    if main and (mixed := [part for part in wanted if part in outdated]):
        raise InputError(
            f"The checkpoint {source} mixes two saves",
            cause=f"a later save under this tag replaced other parts, and left the earlier {mixed[0]}",
            fix="Leave that part out. To combine them on purpose, load each part by a call of its own.",
        )
    if older := [part for part in wanted if part in _outdated(source, ["model", "optim"])]:
        cause = "a later save under this tag replaced other parts, and left this one"
        _MIXED_SAVES.report(f"{source / older[0]} is from an earlier save", cause=cause)
    if model is not None:
        _restore(model, _own_file(source / "model"), strict=strict)
    if optimizer is not None:
        state = _own_file(source / "optim", reshards)
        if reshards and any(state.get("base_state", {}).values()):  # Before a first step there is no shard.
            cause = "it calls tuple() with several arguments, where it makes room for each shard"
            _UNLOADABLE_DCP.report(
                "On the device, NxD cannot load ZeRO-1 state with use_zero1_dcp", cause=cause
            )
        if not isinstance(optimizer, dict) and ("base_state" in state) != hasattr(
            optimizer, "base_optimizer"
        ):
            saved = "with" if "base_state" in state else "without"
            raise InputError(
                f"The checkpoint {source} does not match this optimizer", cause=f"it was saved {saved} ZeRO-1"
            )
        _restore(optimizer, state)
    if scheduler is not None:
        _restore(scheduler, files.read(source / "scheduler.pt", holds_objects=True))
    content = source / "user_content.pt"
    if content.name in outdated:
        _MIXED_SAVES.report(
            f"The user content of {source} is left out",
            cause="it is from an earlier save under this tag, and NxD would return it",
        )
        return None
    return files.read(content, holds_objects=True) if content.exists() else None


def has_checkpoint(checkpoint_dir_str: FilePath) -> bool:
    return bool(storage_at(checkpoint_dir_str).records())


def has_optimizer(path: FilePath, tag: str) -> bool:
    """Whether the checkpoint has optimizer state that belongs with its model."""
    with storage_at(path).opened(tag) as source:
        return (source / "optim").is_dir() and "optim" not in _outdated(source, ["model", "optim"])


def finalize_checkpoint() -> None:
    """Do nothing: saves are synchronous here."""


def saved_lora_config(config: lora.LoraConfig) -> Mapping[str, Any]:
    with storage_at(_path(config.lora_save_dir, None)).opened(config.lora_load_tag) as source:
        if (file := source / LORA_CONFIG).exists():
            return parse_object(read_text(file, "LoRA config"), f"Invalid LoRA config: {file}")
        return _own_file(source / "model").get(lora.CONFIG_KEY, {})
