"""What tests of several areas share."""

import hashlib
import io
import os
import struct
import subprocess
import sys
import tarfile
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
EXACT = "--auto-cast=none"


def command(name, *arguments, cwd=None, **variables):
    """Run one of the installed commands, on an instance of its own."""
    with tempfile.TemporaryDirectory() as home:
        return subprocess.run(
            [Path(sys.executable).with_name(name), *map(str, arguments)],
            env={**os.environ, "LOCALNEURON_HOME": home, **variables},
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=300,
        )


def python(code, *arguments, **keywords):
    """The output of a script that must succeed in a new process."""
    result = command("python", "-c", textwrap.dedent(code), *arguments, **keywords)
    assert result.returncode == 0, result.stderr
    return result.stdout


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def hlo_of(function, *arguments):
    """An HLO protobuf from an independent producer."""
    import jax

    return jax.jit(function).lower(*arguments).compiler_ir("hlo").as_serialized_hlo_module_proto()


def tar_of(members, mode="w"):
    """`members` pairs a name, or a whole TarInfo, with its content."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode) as archive:
        for name, content in members:
            member = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def members_of(neff):
    with tarfile.open(fileobj=io.BytesIO(neff[1024:])) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def neff_of(archive, build=b"localneuron 0.1.0", version=(2, 0)):
    """A well-sealed NEFF around any archive, written from the documented offsets."""
    header = bytearray(1024)
    struct.pack_into(
        "<5Q128sI32s", header, 0, 2, 1024, len(archive), *version, build, 1, hashlib.sha256(archive).digest()
    )
    struct.pack_into("<I", header, 552, 1)
    header[204:220] = hashlib.sha256(header).digest()[:16]
    return bytes(header) + archive


def execute(neff, *inputs):
    """Run a NEFF through the runtime's API. Takes and gives NumPy arrays."""
    import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
    import numpy as np

    from localneuron import nrt

    nrt.nrt_init()
    model = nrt.nrt_load(neff)
    try:
        sets = {usage: nrt.nrt_allocate_tensor_set() for usage in nrt.TensorUsage}
        infos = nrt.nrt_get_model_tensor_info(model)
        for info in infos:
            tensor = nrt.nrt_tensor_allocate(nrt.TensorPlacement.DEVICE, 0, info.size, info.name)
            nrt.nrt_add_tensor_to_tensor_set(sets[info.usage], info.name, tensor)
        for index, array in enumerate(inputs):
            nrt.nrt_tensor_write(sets[nrt.TensorUsage.INPUT][f"input{index}"], array)
        nrt.nrt_execute(model, *sets.values())
        outputs = [info for info in infos if info.usage is nrt.TensorUsage.OUTPUT]
        data = [nrt.nrt_tensor_read(sets[nrt.TensorUsage.OUTPUT][info.name]) for info in outputs]
        return [
            np.frombuffer(d, i.dtype.name.lower()).reshape(i.shape)
            for d, i in zip(data, outputs, strict=True)
        ]
    finally:
        nrt.nrt_unload(model)


def counted(metric):
    """How many samples one of torch_xla's metrics has."""
    import torch_xla.debug.metrics as met

    return (met.metric_data(metric) or [0])[0]
