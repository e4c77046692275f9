"""Check what `torch.jit.load` reads: report a damaged file, or a model that the real SDK saved.

PyTorch does not check its archives' CRCs, so a flipped bit in a weight would otherwise go unnoticed.
"""

import io
import pkgutil
import warnings
import zipfile
import zlib
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

from localneuron.compiler.neff import header
from localneuron.compiler.neff.archive import MAX_EXPANSION
from localneuron.compiler.neff.read import real_sdk_error
from localneuron.errors import DeviceError, LocalNeuronError
from localneuron.frontends.torch import patches
from localneuron.frontends.torch.tracing.operators import watching_loads

MAX_MEMBERS = 200_000
_ALLOWANCE = 256 * 2**20
_CHUNK = 2**20
_OUR_FOLDER = "/code/__torch__/localneuron/"
# A `ModelBuilder`'s model loads in a program that has imported only `torch_neuronx`, so its reader is named.
_SHARDED_MEMBERS, _SHARDED_READER = {"localneuron.json", "0.neff"}, "localneuron.libraries.sharded.file:read"
_REAL_CLASSES = "__torch__.torch.classes.neuron"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OSError)


def _invalid(name: str, cause: str) -> DeviceError:
    return DeviceError(
        f"Invalid saved model: {name}", cause=cause, fix="Copy the file again, or save it again."
    )


def _opened(source: str | bytes) -> zipfile.ZipFile | None:
    try:
        return zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source)
    except _DAMAGE:
        return None


def _check(archive: zipfile.ZipFile, name: str) -> None:
    members = archive.infolist()
    packed, unpacked = (sum(getattr(m, size) for m in members) for size in ("compress_size", "file_size"))
    if len(members) > MAX_MEMBERS or unpacked > packed * MAX_EXPANSION + _ALLOWANCE:
        raise _invalid(name, f"it has {len(members)} members that would unpack to {unpacked} bytes")
    for member in members:
        try:
            with archive.open(member) as stream:
                start = stream.read(header.SIZE)
                # A NEFF has its own hash, and saving with CRCs turned off leaves zeros.
                if member.CRC and start[header.MARK_OFFSET :][: len(header.MARK)] != header.MARK:
                    while stream.read(_CHUNK):
                        pass
        except _DAMAGE as error:
            if member.CRC:
                raise _invalid(name, f"its member {member.filename!r} is damaged ({error})") from None


def _guarded(read: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(read)
    def guarded(
        unit: Any, source: str | bytes, device: Any, extra_files: Any, *args: Any, **kwargs: Any
    ) -> Any:
        name = "the buffer" if isinstance(source, bytes) else source
        is_ours = is_archive = False
        if archive := _opened(source):
            with archive:
                if _SHARDED_MEMBERS.issubset(archive.namelist()):
                    return pkgutil.resolve_name(_SHARDED_READER)(archive.fp, name, extra_files)
                is_archive, is_ours = True, any(_OUR_FOLDER in member for member in archive.namelist())
                if is_ours:
                    _check(archive, name)
        try:
            with watching_loads() as bindings:
                module = read(unit, source, device, extra_files, *args, **kwargs)
        except LocalNeuronError:
            raise
        except (RuntimeError, UnicodeDecodeError) as error:
            reason = str(error).strip().partition("\n")[0]
            if _REAL_CLASSES in str(error):
                raise real_sdk_error(f"The model in {name}") from None
            if not is_archive:
                raise _invalid(name, f"it is empty, cut short, or no saved model ({reason})") from None
            raise
        # Now that PyTorch has dropped its copy of each NEFF, the prepared weights do not add to the peak.
        for binding in bindings:
            binding.prepare()
        return module

    return guarded


def _passing_modules(wrap: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(wrap)(lambda loaded: loaded if isinstance(loaded, nn.Module) else wrap(loaded))


@cache
def install() -> None:
    # Neuron saves models only as TorchScript, so the advice of a PyTorch newer than the device's is wrong.
    warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is deprecated")
    patches.wrap(_guarded, *patches.JIT_LOADERS)
    patches.wrap(_passing_modules, "torch.jit._serialization.wrap_cpp_module")
