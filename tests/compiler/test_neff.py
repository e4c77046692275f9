"""NEFFs and saved models: their documented shape, and what becomes of damaged, foreign and hostile ones."""

import gzip
import hashlib
import io
import json
import pickle
import random
import struct
import tarfile
import zipfile

import pytest
import torch

import torch_neuronx
from localneuron import nrt
from localneuron.cli.neuron_packager import main as packager
from support import command, members_of, neff_of, tar_of

REAL = neff_of(tar_of([("kelf-a.json", b"{}"), ("sg00/pe.bin", bytes(64))], "w:gz"), build=b"2.19.8089.0")


def load_failure(data):
    nrt.nrt_init()
    with pytest.raises(nrt.NrtError) as caught:
        nrt.nrt_load(data)
    return caught.value


def edited(neff, name, change):
    members = members_of(neff)
    table = json.loads(members[name])
    change(table)
    return neff_of(tar_of({**members, name: json.dumps(table).encode()}.items()))


def test_the_header_has_the_documented_fields(neff):
    _, header_size, data_size, major, minor = struct.unpack_from("<5Q", neff)
    assert (header_size, data_size, major, minor) == (1024, len(neff) - 1024, 2, 0)
    assert neff[40:51] == b"localneuron"
    assert neff[172:204] == hashlib.sha256(neff[1024:]).digest()
    variables = json.loads(members_of(neff)["sg00/def.json"])["var"]
    assert (variables["input0"]["size"], variables["output0"]["size"]) == (2 * 16 * 4, 2 * 4 * 4)
    assert (variables["weight0"]["type"], variables["weight0"]["label"]) == ("file", "0.weight")


def test_any_flipped_bit_is_noticed(neff):
    draw = random.Random(0)
    for position in [*range(0, 1024, 4), *draw.sample(range(1024, len(neff)), 100)]:
        damaged = bytearray(neff)
        damaged[position] ^= 1 << draw.randrange(8)
        error = load_failure(damaged)
        assert error.status in (nrt.Status.INVALID, nrt.Status.UNSUPPORTED_NEFF_VERSION), position


@pytest.mark.parametrize("length", [0, 10, 1024, 3000, -1])
def test_a_short_file_is_invalid(neff, length):
    error = load_failure(neff[:length])
    assert error.status == 2 and "Invalid NEFF" in str(error)


def test_a_newer_neff_shows_both_versions(neff, capfd):
    error = load_failure(neff_of(neff[1024:], version=(3, 1)))
    assert error.status == 10
    assert "NEFF version mismatch supported: 2.0 received: 3.1" in str(error)
    assert "NEFF version mismatch supported: 2.0 received: 3.1" in capfd.readouterr().err
    assert load_failure(edited(neff, "localneuron.json", lambda table: table.update(format=99))).status == 10


def test_a_neff_from_the_real_sdk_is_reported_as_not_built():
    nrt.nrt_init()
    with pytest.raises(NotImplementedError, match=r"build 2\.19\.8089\.0.*real AWS Neuron SDK"):
        nrt.nrt_load(REAL)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table["var"]["weight0"].update(shape=[2**60]),
        lambda table: table["var"]["weight0"].update(offset=2**60),
        lambda table: table["var"]["weight0"].update(offset=-64),
        lambda table: table["var"]["output0"].update(alias=0),
        lambda table: table["var"].pop("input0"),
        lambda table: table.update(var=7),
    ],
)
def test_a_tensor_table_that_contradicts_the_graph_is_invalid(neff, change):
    assert load_failure(edited(neff, "sg00/def.json", change)).status == 2


def test_an_embedded_pickle_is_never_run(neff, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    members = members_of(neff)
    for name in members:
        if name != "kelf-a.json":
            assert load_failure(neff_of(tar_of({**members, name: pickle.dumps(Touch())}.items()))).status == 2
    assert not (tmp_path / "ran").exists()


def special(name, kind, target=""):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    return member


def claiming(size):
    member = tarfile.TarInfo("huge")
    member.size = size
    return member.tobuf(tarfile.GNU_FORMAT) + bytes(1024)


HOSTILE = {
    "outside": lambda: tar_of([("fine", b"x"), ("../escaped", b"x")]),
    "absolute": lambda: tar_of([("/escaped", b"x")]),
    "link": lambda: tar_of([(special("link", tarfile.SYMTYPE, ".."), b""), ("link/escaped", b"x")]),
    "hard link": lambda: tar_of([(special("link", tarfile.LNKTYPE, "../victim"), b"")]),
    "fifo": lambda: tar_of([(special("fifo", tarfile.FIFOTYPE), b"")]),
    "huge": lambda: claiming(2**60),
    "bomb": lambda: gzip.compress(claiming(2**34)) + gzip.compress(bytes(2**24)) * 64,
    "many": lambda: gzip.compress(tarfile.TarInfo("a").tobuf() * 1000) * 1000,
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_hostile_archive_writes_nothing(kind, tmp_path, capsys):
    work = tmp_path / "work"
    work.mkdir()
    (work / "x.neff").write_bytes(neff_of(HOSTILE[kind](), build=b"2.0"))
    assert packager(["unpack", str(work / "x.neff"), "-o", str(work / "out")]) == 1
    assert "Invalid NEFF" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["work", "x.neff"]
    assert load_failure(neff_of(HOSTILE[kind]())).status == 2


def test_the_packager_unpacks_ours_and_real_ones(neff, tmp_path):
    for name, data in (("ours", neff), ("real", REAL)):
        (tmp_path / f"{name}.neff").write_bytes(data)
        assert command("neuron-packager", "unpack", f"{name}.neff", cwd=tmp_path).returncode == 0
        files = (path for path in (tmp_path / name).rglob("*") if path.is_file())
        assert {str(path.relative_to(tmp_path / name)): path.read_bytes() for path in files} == members_of(
            data
        )
    again = command("neuron-packager", "unpack", "ours.neff", cwd=tmp_path)
    assert again.returncode == 1 and "it exists" in again.stderr


def test_the_packager_describes_a_neff(traced_folder, tmp_path, capsys):
    assert packager(["info", "--json", str(traced_folder / "graph.neff")]) == 0
    info = json.loads(capsys.readouterr().out)
    assert (info["inputs"], info["outputs"]) == (
        {"input0": "tensor<2x16xf32>"},
        {"output0": "tensor<2x4xf32>"},
    )
    assert info["predicted_device_bytes"]["constants"] == (16 * 32 + 32 * 4) * 2 + (32 + 4) * 4
    (tmp_path / "real.neff").write_bytes(REAL)
    assert packager(["info", str(tmp_path / "real.neff")]) == 0
    assert "the real AWS Neuron SDK" in capsys.readouterr().out


class TestSavedModels:
    @pytest.fixture
    def saved(self, traced_folder):
        return (traced_folder / "model.pt").read_bytes()

    def test_the_runtime_says_that_one_is_no_neff(self, saved):
        assert "as a saved model is" in str(load_failure(saved))

    @pytest.mark.parametrize("length", [0, 100, -30])
    def test_a_short_one_is_invalid(self, saved, length, tmp_path):
        (tmp_path / "short.pt").write_bytes(saved[:length])
        with pytest.raises(RuntimeError, match=r"(?s)Invalid saved model.*short\.pt.*cut short"):
            torch.jit.load(tmp_path / "short.pt")

    @pytest.mark.parametrize("inline", [True, False])
    def test_a_flipped_bit_in_any_member_is_noticed(self, inline):
        stream = io.BytesIO()
        torch.jit.save(
            torch_neuronx.trace(torch.nn.Linear(4, 4), torch.ones(4), inline_weights_to_neff=inline), stream
        )
        saved = stream.getvalue()
        for member in zipfile.ZipFile(stream).infolist():
            lengths = struct.unpack_from("<HH", saved, member.header_offset + 26)
            damaged = bytearray(saved)
            damaged[member.header_offset + 30 + sum(lengths) + member.compress_size // 2] ^= 4
            with pytest.raises(RuntimeError, match=r"Invalid (saved model|NEFF)"):
                torch.jit.load(io.BytesIO(damaged))

    def test_one_from_the_real_sdk_is_named_as_such(self):
        """The real module holds its NEFF in a C++ class, which its code names."""
        stream, real = io.BytesIO(), io.BytesIO()
        torch.jit.save(torch.jit.script(torch.nn.Identity()), stream)
        with zipfile.ZipFile(stream) as source, zipfile.ZipFile(real, "w") as target:
            for name in source.namelist():
                declaration = b"  training : bool\n  model : __torch__.torch.classes.neuron.Model"
                target.writestr(name, source.read(name).replace(b"  training : bool", declaration))
        real.seek(0)
        with pytest.raises(NotImplementedError, match="real AWS Neuron SDK"):
            torch.jit.load(real)
