"""Save and load a `ShardedModel`'s graphs as a zip of NEFFs with a manifest. It holds no weights."""

import json
import zipfile
import zlib
from pathlib import Path

from localneuron import files
from localneuron.compiler.neff.read import real_sdk_error, version_error
from localneuron.device.artifact import Artifact
from localneuron.errors import DeviceError, LocalNeuronError
from localneuron.libraries import extras
from localneuron.libraries.sharded.model import Bucket, ShardedModel

FORMAT_VERSION = 1
_MANIFEST = "localneuron.json"
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError, RuntimeError, OSError


def save(model: ShardedModel, path: Path) -> None:
    graphs = [{"key": bucket.key, "results": bucket.results} for bucket in model.buckets]
    with files.atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(
            _MANIFEST, json.dumps({"format": FORMAT_VERSION, "degree": model.degree, "graphs": graphs})
        )
        for number, bucket in enumerate(model.buckets):
            archive.writestr(f"{number}.neff", bucket.artifact.data[:])


def load(path: Path) -> ShardedModel:
    if not path.is_file():
        cause = "it has not been compiled into this folder, or its compile was cut short"
        raise extras.MissingFileError(
            f"Cannot find the compiled model {path}", cause=cause, fix="Compile it."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive, path)
    except LocalNeuronError:
        raise
    except _DAMAGE as error:
        cause = f"it is empty, cut short or damaged ({error!s:.200})"
        raise DeviceError(f"Invalid compiled model: {path}", cause=cause, fix="Compile it again.") from None


def _read(archive: zipfile.ZipFile, path: Path) -> ShardedModel:
    if any(name.endswith("/constants.pkl") for name in archive.namelist()):
        raise real_sdk_error(f"The model in {path}")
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
    return ShardedModel(int(manifest["degree"]), buckets)
