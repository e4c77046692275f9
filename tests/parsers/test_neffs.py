"""NEFFs that are damaged and then sealed again, so that the parser meets what the hash would have stopped."""

import base64
import gzip
import hashlib
import os
import re
import shutil
import zlib
from unittest import mock

import numpy as np
import pytest

from localneuron.cli.neuron_packager import main as packager
from localneuron.cli.neuron_profile.cli import main as profiler
from localneuron.graph import mlir
from parsers.mutation import damaged_bytes, damaged_json, fuzz, rounds, strict_json
from support import ROOT, members_of, neff_of, tar_of

GOLDEN = ROOT / "tests/golden"
NEFFS = [path.read_bytes() for path in (*GOLDEN.glob("traced_1/work/*.neff"), GOLDEN / "kernel_1.neff")]
GRAPH = "sg00/graph.stablehlo"
NAMES = [rb"[\w./]{6,}", rb"\w+\.py"]
TABLES = ["localneuron.json", "sg00/def.json", "sg00/def.json", "sg00/memory.json", "sg00/schedule.json"]

pytestmark = pytest.mark.filterwarnings("ignore::localneuron.errors.DeviceWarning")


@pytest.fixture
def use(tmp_path, capsys, monkeypatch):
    """Describe, load, execute and profile a NEFF. Tells whether all of that worked."""
    path, profile = str(tmp_path / "x.neff"), str(tmp_path / "x.ntff")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # A load that does not fit leaves a log there.

    @mock.patch.dict(os.environ)  # `capture` sets the instance that its NEFF needs.
    def use(neff):
        (tmp_path / "x.neff").write_bytes(neff)
        capsys.readouterr()
        if packager(["info", "--json", path]):
            assert "[localneuron]" in capsys.readouterr().err
            return False
        strict_json(capsys.readouterr().out)
        capture, view = ["capture", "-n", path], ["view", "--output-format=summary-text"]
        if profiler([*capture, "-s", profile]) or profiler([*view, "-s", profile]):
            assert "[localneuron]" in capsys.readouterr().err
            return False
        return True

    return use


def with_member(draw, names, damage):
    members, name = members_of(draw.choice(NEFFS)), draw.choice(names)
    return neff_of(tar_of({**members, name: damage(draw, members[name])}.items()))


@rounds(30)
def test_tables(use, seeds):
    fuzz(lambda draw: use(with_member(draw, TABLES, damaged_json)), seeds)


@rounds(15)
def test_headers(use, seeds):
    def attempt(draw):
        neff = draw.choice(NEFFS)
        header = bytearray(damaged_bytes(draw, neff[:560]).ljust(1024, b"\0")[:1024])
        header[204:220] = bytes(16)
        header[204:220] = hashlib.sha256(header).digest()[:16]
        return use(bytes(header) + neff[1024:])

    fuzz(attempt, seeds)


@rounds(15)
def test_names_in_graphs(use, seeds):
    """Damage to the bytecode's strings is the kind that gets past MLIR's reader, and so reaches ours."""

    def damage(draw, bytecode):
        start, end = draw.choice([match.span() for match in re.finditer(draw.choice(NAMES), bytecode)])
        at = draw.randrange(start + 1, end)
        return bytecode[:at] + bytes([draw.choice(b'\xff\xc3"\\\n0a:')]) + bytecode[at + 1 :]

    fuzz(lambda draw: use(with_member(draw, [GRAPH], damage)), seeds)


@rounds(40)
def test_kernels(use, seeds):
    members = members_of((GOLDEN / "kernel_1.neff").read_bytes())
    text = mlir.parse_portable(members[GRAPH]).operation.get_asm(enable_debug_info=True)
    packed = re.search(r"localneuron-kernel:1:([^\"]+)", text)[1]
    tables = zlib.decompress(base64.b64decode(packed))

    def attempt(draw):
        damaged = base64.b64encode(zlib.compress(damaged_json(draw, tables))).decode()
        graph = mlir.to_portable(text.replace(packed, damaged))
        return use(neff_of(tar_of({**members, GRAPH: graph}.items())))

    fuzz(attempt, seeds)


def damaged_archive(draw):
    """The damage is to a member's header, whose own checksum is then made good."""
    blocks = np.frombuffer(draw.choice(NEFFS)[1024:], "V512").copy()
    at = draw.choice([i for i, block in enumerate(blocks) if bytes(block)[257:262] == b"ustar"])
    block = bytearray(bytes(blocks[at]))
    start, size = draw.choice([(0, 24), (0, 100), (100, 24), (124, 12), (124, 12), (136, 12), (345, 155)])
    block[start : start + size] = damaged_bytes(draw, block[start : start + size]).ljust(size, b"\0")[:size]
    block[156] = draw.choice(b"00000000001257LKSxg")
    block[148:156] = b" " * 8
    block[148:156] = b"%06o\0 " % sum(block)
    blocks[at] = bytes(block)
    return blocks.tobytes()


@rounds(100)
def test_archives(tmp_path, capsys, seeds):
    def attempt(draw):
        archive, is_ours = damaged_archive(draw), draw.random() < 0.5
        if not is_ours:
            archive = gzip.compress(archive, 1, mtime=0)
            archive = damaged_bytes(draw, archive) if draw.random() < 0.3 else archive
        (path := tmp_path / "x.neff").write_bytes(neff_of(archive, b"localneuron" if is_ours else b"2.19"))
        failures = packager(["info", str(path)]) + packager(["unpack", str(path), "-o", f"{tmp_path}/out"])
        assert capsys.readouterr().err.count("[localneuron]") == failures
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        assert list(tmp_path.iterdir()) == [path]
        return not failures

    fuzz(attempt, seeds)
