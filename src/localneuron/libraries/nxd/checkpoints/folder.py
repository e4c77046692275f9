"""Tagged checkpoints in a local folder. Saves are atomic, and only our own files are deleted."""

import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from localneuron import differences
from localneuron.errors import InputError
from localneuron.files import atomic_update, atomic_write, leaves, named, temporary, update
from localneuron.files.writing import explained
from localneuron.libraries.nxd.checkpoints import files
from localneuron.libraries.nxd.checkpoints.files import MissingCheckpointError

VERSION = 3
_READABLE_VERSIONS = 1, 2, 3
BEGUN, DONE = "checkpoint", "done"  # NxD's markers.
LORA_CONFIG = "lora_adapter/adapter_config.json"
OUR_FILES = re.compile(
    rf"{BEGUN}|{DONE}|scheduler\.pt|user_content\.pt|{LORA_CONFIG}|"
    r"(model|optim)/(dp_rank_\d+|full)(_ep_rank_\d+)?_tp_rank_\d+_pp_rank_\d+\.pt"
    r"(\.info\.pt|\.tensors/tensor_\d+\.pt)?"
)

_MAIN_PARTS = {"model", "optim"}
_PARTS = _MAIN_PARTS | {"scheduler.pt", "user_content.pt"}
Record = dict[str, Any]  # What the marker `done` holds.

differences.Harmless(
    "`num_kept_ckpts` deletes only the files of checkpoints that localneuron saved under their present tag, "
    "and none that a link points at or that another job is using. NxD deletes any folder with its markers.",
    "real library",
)

# For each folder, the marker of the checkpoint that this process saved last. Its lock tells other jobs that
# this one would resume from there.
_newest: dict[Path, BinaryIO] = {}


def parse_record(data: bytes | None) -> Record:
    """Parse a `done` marker. The real NxD's holds no record."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(data or b""), dict) and type(record.get("sequence", 0)) is int:
            return record
    return {}


def record_of(checkpoint: Path) -> Record:
    with suppress(OSError):
        return parse_record((checkpoint / DONE).read_bytes())
    return {}


def generation_of(record: Record, part: str) -> int:
    """Return the number that the parts of one training state share. Version 1 has none, so all are 0."""
    generations = record.get("generations")
    number = generations.get(part) if isinstance(generations, dict) else None
    return number if type(number) is int else 0


def _next_generations(earlier: Record, present: set[str], written: set[str]) -> dict[str, int]:
    """Scripts may save one state in several calls, so only a part that repeats begins a new generation."""
    generations = {part: generation_of(earlier, part) for part in sorted(present)}
    latest = max(generations.values(), default=0)
    repeats = any(generations.get(part) == latest for part in written & _MAIN_PARTS or written)
    return generations | dict.fromkeys(sorted(written), latest + repeats)


def next_record(
    records: Mapping[str, Record], tag: str, notes: Record, present: Iterable[str], written: Iterable[str]
) -> Record:
    """Make the record of a save. `present` and `written` name the tag's old and new top-level entries."""
    sequence = 1 + max((record.get("sequence", 0) for record in records.values()), default=0)
    generations = _next_generations(records.get(tag, {}), _PARTS & {*present}, _PARTS & {*written})
    return {"version": VERSION, "sequence": sequence, "tag": tag, "generations": generations, **notes}


def is_ours(tag: str, record: Record) -> bool:
    """Whether localneuron saved this checkpoint under this tag. A copy under another name is the user's."""
    is_known = record.get("version") in _READABLE_VERSIONS
    return is_known and "sequence" in record and record.get("tag", tag) == tag


def belongs_here(tag: str, record: Record) -> bool:
    """A checkpoint in a subfolder may be another run's, so it counts only if its tag names that folder."""
    return "/" not in tag or record.get("tag") == tag


def missing(location: object, tag: str | None, tags: list[str]) -> MissingCheckpointError:
    known = f"its whole checkpoints are {', '.join(tags)}" if tags else "it holds no whole checkpoint"
    text = (
        f"No checkpoint {tag} under {location}" if tag else f"Error: no checkpoint under directory {location}"
    )
    return MissingCheckpointError(text, cause=known)


def _our_files(checkpoint: Path, part: str) -> list[Path]:
    found = leaves(checkpoint / part)
    return [path for path in found if OUR_FILES.fullmatch(path.relative_to(checkpoint).as_posix())]


def _lock_shared(marker: Path) -> BinaryIO:
    """Lock a checkpoint against pruning by any job, until the returned file is closed."""
    file = open(marker, "rb")  # noqa: SIM115
    update.try_lock(file.fileno(), fcntl.LOCK_SH)
    return file


def _unlock(file: BinaryIO) -> None:
    update.try_lock(file.fileno(), fcntl.LOCK_UN)  # A data loader's forked worker shares the lock.
    file.close()


def _candidates(folder: Path) -> Iterator[Path]:
    """Yield the folders that may be checkpoints, at any depth, since a tag can hold slashes."""
    for parent, names, held in os.walk(folder):
        names[:] = [
            n for n in names if not temporary.NAME.fullmatch(n) and not (BEGUN in held and n in _PARTS)
        ]
        yield from (Path(parent, name) for name in names)


def _is_linked(checkpoint: Path) -> bool:
    """Whether a link in a folder above the checkpoint, or in the working directory, points at or into it."""
    target = checkpoint.resolve()
    for folder in {*checkpoint.absolute().parents, *target.parents, Path()}:
        with suppress(OSError), os.scandir(folder) as entries:
            if any(Path(os.path.realpath(x)).is_relative_to(target) for x in entries if x.is_symlink()):
                return True
    return False


def _aliases(place: Path, tag: str, parts: list[str]) -> list[Path]:
    """List the links, such as `latest`, through which a save would overwrite another checkpoint."""
    if place.is_symlink():
        record = record_of(place)
        was_saved_through_it = record.get("is_linked") and record.get("tag") == tag
        if not was_saved_through_it and any((place / x).exists() for x in (BEGUN, *_PARTS)):
            return [place]
    links = filter(Path.is_symlink, (place / part for part in parts))
    return [link for link in links if link.is_dir() and (link.resolve().parent / BEGUN).exists()]


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def records(self) -> dict[str, Record]:
        """Return the record of each complete checkpoint by tag, oldest first."""
        found = []
        for place in _candidates(self.path):
            with suppress(OSError):
                saved, record = (place / DONE).stat().st_mtime_ns, record_of(place)
                tag = place.relative_to(self.path).as_posix()
                if belongs_here(tag, record) and any((place / x).exists() for x in (BEGUN, *_MAIN_PARTS)):
                    found.append((record.get("sequence", 0), not place.is_symlink(), saved, tag, record))
        return {tag: record for *_, tag, record in sorted(found)}

    def own_records(self) -> dict[str, Record]:
        records = self.records().items()
        return {tag: x for tag, x in records if is_ours(tag, x) and not (self.path / tag).is_symlink()}

    @contextmanager
    def opened(self, tag: str | None, of_all_replicas: bool = False) -> Iterator[Path]:
        """Lock and yield a checkpoint, by default the newest. A converter's output needs no markers."""
        tags = list(self.records())
        if not (tag or tags) or not (place := self.path / (tag or tags[-1])).is_dir():
            raise missing(self.path, tag, tags)
        with ExitStack() as stack:
            with suppress(OSError):
                stack.callback(_unlock, _lock_shared(place / BEGUN))
            check(place)
            yield place

    @contextmanager
    def saving(self, tag: str, notes: Record) -> Iterator[Path]:
        """Yield the folder that all ranks write into. Earlier parts that are not written again stay."""
        with files.sharing(lambda: self._update(tag, notes)) as name:
            yield self.path / name

    @contextmanager
    def _update(self, tag: str, notes: Record) -> Iterator[str]:
        place = self.path / tag

        def superseded() -> list[Path]:
            parts = os.listdir(place) if _is_unfinished(place) else os.listdir(new)
            return [path for part in parts for path in _our_files(place, part)]

        with ExitStack() as stack:
            with atomic_update(self.path, superseded) as staging:
                (new := staging / tag).mkdir(parents=True)
                yield str(new.relative_to(self.path))
                for link in _aliases(place, tag, os.listdir(new)):  # The save takes their place.
                    link.unlink()
                present = [] if _is_unfinished(place) else [path.name for path in named(place, ".+")]
                record = next_record(self.records(), tag, notes, present, os.listdir(new))
                record |= {"is_linked": True} if place.is_symlink() else {}
                for name, content in ((BEGUN, 1), (DONE, record)):
                    with atomic_write(new / name) as file:
                        file.write(json.dumps(content).encode())
                stack.callback(_unlock, marker := _lock_shared(new / BEGUN))
            stack.pop_all()
        if earlier := _newest.pop(self.path.resolve(), None):
            _unlock(earlier)
        _newest[self.path.resolve()] = marker

    def discard(self, tag: str) -> None:
        """Delete our files of one of our checkpoints, unless it is in use."""
        place, key = self.path / tag, self.path.resolve()
        if place.is_symlink() or _is_linked(place):
            return
        if key in _newest and temporary.is_at(_newest[key].fileno(), place / BEGUN):
            _unlock(_newest.pop(key))
        # Another job may delete it first, and a checkpoint that is read-only is meant to stay.
        with (
            explained(place),
            suppress(FileNotFoundError, NotADirectoryError, PermissionError),
            open(place / BEGUN, "r+b") as marker,
        ):
            if not is_ours(tag, record_of(place)) or not update.try_lock(marker.fileno(), fcntl.LOCK_EX):
                return
            if _our_files(place, "") != leaves(place):
                with atomic_update(self.path, lambda: _our_files(place, "")):
                    return
            with temporary.hidden_folder(self.path) as trash, update.turn(self.path):
                if temporary.is_at(marker.fileno(), place / BEGUN):
                    place.rename(trash / "old")
                    with suppress(OSError):  # The folders of a nested tag go once they are empty.
                        for parent in Path(tag).parents[:-1]:
                            (self.path / parent).rmdir()


def replacing(checkpoint: Path, part: str) -> AbstractContextManager[Path]:
    """Begin a converter's update of `checkpoint`, which replaces all the ranks' files in `part`."""
    shards = checkpoint / part
    if foreign := [each.name for each in shards.glob("*") if "_tp_rank_" not in each.name]:
        raise InputError(
            f"Cannot replace {shards}",
            cause=f"{foreign[0]} in it is no rank's file",
            fix="Choose another --output_dir.",
        )
    return atomic_update(checkpoint, lambda: _our_files(checkpoint, part))


def _is_unfinished(checkpoint: Path) -> bool:
    return (checkpoint / BEGUN).is_file() and not (checkpoint / DONE).exists()


def check(checkpoint: Path) -> None:
    if _is_unfinished(checkpoint):
        raise MissingCheckpointError(
            f"The checkpoint {checkpoint} is incomplete",
            cause="its save began and never ended",
            fix="Load an earlier one. With no tag, the newest whole one is found.",
        )
    if (version := record_of(checkpoint).get("version", VERSION)) not in _READABLE_VERSIONS:
        raise InputError(
            f"The checkpoint {checkpoint} has version {version}",
            cause=f"this localneuron reads versions up to {VERSION}",
        )
