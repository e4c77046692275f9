"""MLIR's bytecode reader can crash, so it reads in this process only what its own writer made."""

import io
import random
import subprocess
import zipfile
from unittest import mock

import pytest
import torch

import torch_neuronx  # noqa: F401
from localneuron.device.artifact import Artifact
from localneuron.graph import isolation, mlir
from localneuron.status import NrtError
from support import ROOT, members_of, neff_of, tar_of

GRAPH = "sg00/graph.stablehlo"
MEMBERS = members_of((ROOT / "tests/golden/traced_1/work/graph.neff").read_bytes())
CRASHES = [(522, 39), (42, 41)]  # An offset and its new byte: a segmentation fault, and an abort.


def forged(at, value):
    graph = MEMBERS[GRAPH]
    return neff_of(tar_of({**MEMBERS, GRAPH: graph[:at] + bytes([value]) + graph[at + 1 :]}.items()))


@pytest.mark.parametrize(("at", "value"), CRASHES)
def test_bytecode_that_crashes_the_reader_is_an_invalid_neff(at, value):
    with pytest.raises(NrtError, match=r"(?s)Invalid NEFF.*UnreadableGraphError"):
        Artifact.of(forged(at, value))


def test_a_saved_model_with_such_a_neff_is_an_error_too():
    with zipfile.ZipFile(ROOT / "tests/golden/traced_1/plain.pt") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    [name] = (name for name, data in files.items() if data[40:51] == b"localneuron")
    body, (at, value) = bytearray(files[name][1024:]), CRASHES[0]
    body[body.index(b"ML\xefR") + at] = value
    files[name] = neff_of(bytes(body))
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for each in files.items():
            archive.writestr(*each)
    with pytest.raises(NrtError, match=r"(?s)Invalid NEFF.*UnreadableGraphError"):
        torch.jit.load(io.BytesIO(stream.getvalue()))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::localneuron.errors.DeviceWarning")
def test_any_damage_loads_or_is_an_error():
    draw, refused = random.Random(0), 0
    for _ in range(300):
        try:
            Artifact.of(forged(draw.randrange(len(MEMBERS[GRAPH])), draw.randrange(256)))
        except (NrtError, NotImplementedError):
            refused += 1
    assert refused > 50


def test_only_the_first_load_of_a_foreign_neff_starts_a_process(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_HOME", str(tmp_path))
    neff = neff_of(tar_of({**MEMBERS, "note": b"from another machine"}.items()))
    with mock.patch.object(isolation.subprocess, "run", wraps=subprocess.run) as run:
        for _ in range(2):
            monkeypatch.setattr(mlir, "_trusted", set())  # As in a new process.
            monkeypatch.setattr("localneuron.device.artifact._held", {})
            assert Artifact.of(neff).compiled.program.graph.outputs
    assert run.call_count == 1
