"""Save and load a `ShardedModel`'s graphs as a zip of NEFFs with a manifest, and any saved weights."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from localneuron import differences, files, overlay
from localneuron.compiler.neff.read import real_sdk_error, version_error
from localneuron.device.artifact import Artifact
from localneuron.errors import DeviceError, LocalNeuronError
from localneuron.files.writing import FilePath
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, to_numpy
from localneuron.graph.types import TensorType
from localneuron.libraries import dry_run, extras
from localneuron.libraries.sharded.model import Bucket, Shard, ShardedModel

FORMAT_VERSION = 1
_MANIFEST = "localneuron.json"
_EXTRA = "extra/"  # The folder of `torch.jit.save`'s `_extra_files`.
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError, RuntimeError, OSError

ExtraFiles = dict[str, str | bytes]

differences.Harmless(
    "A `ModelBuilder`'s model is no `ScriptModule`, but `torch.jit.save` and `torch.jit.load` take it."
)


class SavableModel(ShardedModel):
    """A model with the methods that `torch.jit.save` calls."""

    saves_weights = False  # Only one that was traced with its weights does.
    saved_shards: Sequence[Shard] = ()  # Those of its file, until they are on the device.

    def initialize_with_saved_weights(self, start_rank_tensor: Any = None) -> None:
        """Load the weights that the model was saved with, or keep those that it has. Zero the state."""
        if self._weights is not None:
            return self.reset_state()
        if self.weight_types and not self.saves_weights:
            raise DeviceError(
                "This model has no saved weights",
                cause="it was traced with initialize_model_weights=False",
                fix="Call nxd_model.initialize(sharded_checkpoint, start_rank_tensor).",
            )
        self.initialize(self.saved_shards or [{} for _ in range(self.degree)])
        self.saved_shards = ()

    def _weight_files(self) -> Iterator[tuple[str, np.ndarray]]:
        for rank, own in enumerate(self._weights or ()):
            yield from ((_weight_name(rank, label), weight.array) for label, weight in own.items())
        for rank, shard in enumerate(() if self._weights else self.saved_shards):
            yield from ((_weight_name(rank, label), to_numpy(x)) for label, x in shard.items())

    def _save_to(self, file: IO[bytes], extra_files: ExtraFiles | None) -> None:
        _write(self, file, extra_files or {}, self._weight_files() if self.saves_weights else None)

    def save(self, f: FilePath, _extra_files: ExtraFiles | None = None) -> None:
        if self.saves_weights and dry_run.is_active():
            overlay.note_zeros()
        with files.atomic_write(Path(f)) as file:
            self._save_to(file, _extra_files)

    def save_to_buffer(self, _extra_files: ExtraFiles | None = None) -> bytes:
        if self.saves_weights and dry_run.is_active():
            overlay.note_zeros()
        self._save_to(buffer := io.BytesIO(), _extra_files)
        return buffer.getvalue()


def _weight_name(rank: int, label: str) -> str:
    return f"weights/{rank}/{label}"


def save(model: ShardedModel, path: Path) -> None:
    with files.atomic_write(path) as file:
        _write(model, file, {})


def _write(
    model: ShardedModel,
    file: IO[bytes],
    extra_files: Mapping[str, str | bytes],
    weights: Iterable[tuple[str, np.ndarray]] | None = None,
) -> None:
    graphs = [{"key": bucket.key, "results": bucket.results} for bucket in model.buckets]
    manifest = {"format": FORMAT_VERSION, "degree": model.degree, "graphs": graphs}
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest | ({"has_weights": True} if weights else {})))
        for name, array in weights or ():
            archive.writestr(name, array.tobytes())
        for number, bucket in enumerate(model.buckets):
            archive.writestr(f"{number}.neff", bucket.artifact.data[:])
        for name, content in extra_files.items():
            archive.writestr(_EXTRA + name, content)


def load(path: Path) -> ShardedModel:
    if not path.is_file():
        cause = "it has not been compiled into this folder, or its compile was cut short"
        raise extras.MissingFileError(
            f"Cannot find the compiled model {path}", cause=cause, fix="Compile it."
        )
    return read(path, str(path), {})


def read(source: FilePath | IO[bytes], name: str, extra_files: ExtraFiles) -> ShardedModel:
    """Read a model, and fill in those of `extra_files` that were saved with it."""
    try:
        with zipfile.ZipFile(source) as archive:
            model, members = _read(archive, name), archive.namelist()
            extra_files.update({n: archive.read(_EXTRA + n) for n in extra_files if _EXTRA + n in members})
            return model
    except LocalNeuronError:
        raise
    except _DAMAGE as error:
        cause = f"it is empty, cut short or damaged ({error!s:.200})"
        raise DeviceError(f"Invalid compiled model: {name}", cause=cause, fix="Compile it again.") from None


def _read(archive: zipfile.ZipFile, name: str) -> ShardedModel:
    if _MANIFEST not in archive.namelist() and any(n.endswith("/constants.pkl") for n in archive.namelist()):
        raise real_sdk_error(f"The model in {name}")
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise ValueError("it has a compressed member")
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["format"] > FORMAT_VERSION:
        raise version_error(f"compiled model format {FORMAT_VERSION}", f"format {manifest['format']}")
    buckets = [
        Bucket(str(graph["key"]), Artifact.of(archive.read(f"{number}.neff")), graph["results"])
        for number, graph in enumerate(manifest["graphs"])
    ]
    if not buckets or not 1 <= manifest["degree"] <= 4096:
        raise ValueError("it has no graph, or no valid degree")
    model = SavableModel(int(manifest["degree"]), buckets)
    model.saves_weights = bool(manifest.get("has_weights"))
    if model.saves_weights and not dry_run.is_active():
        types = model.weight_types.items()
        model.saved_shards = [
            {label: _tensor_of(archive.read(_weight_name(rank, label)), type) for label, type in types}
            for rank in range(model.degree)
        ]
    return model


def _tensor_of(data: bytes, type: TensorType) -> torch.Tensor:
    return (
        torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(TORCH_DTYPES[type.dtype]).view(type.shape)
    )
