"""Save and load a `ShardedModel`'s graphs as a zip of NEFFs with a manifest. It holds no weights."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from localneuron import differences, files
from localneuron.compiler.neff.read import real_sdk_error, version_error
from localneuron.device.artifact import Artifact
from localneuron.errors import DeviceError, LocalNeuronError
from localneuron.files.writing import FilePath
from localneuron.libraries import extras
from localneuron.libraries.sharded.model import Bucket, ShardedModel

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

    def save(self, f: FilePath, _extra_files: ExtraFiles | None = None) -> None:
        with files.atomic_write(Path(f)) as file:
            _write(self, file, _extra_files or {})

    def save_to_buffer(self, _extra_files: ExtraFiles | None = None) -> bytes:
        _write(self, buffer := io.BytesIO(), _extra_files or {})
        return buffer.getvalue()


def save(model: ShardedModel, path: Path) -> None:
    with files.atomic_write(path) as file:
        _write(model, file, {})


def _write(model: ShardedModel, file: IO[bytes], extra_files: Mapping[str, str | bytes]) -> None:
    graphs = [{"key": bucket.key, "results": bucket.results} for bucket in model.buckets]
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(
            _MANIFEST, json.dumps({"format": FORMAT_VERSION, "degree": model.degree, "graphs": graphs})
        )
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
    return SavableModel(int(manifest["degree"]), buckets)
