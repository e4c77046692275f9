"""Damaged profiles, through every format that `neuron-profile view` writes."""

import json
import zlib

import pytest

from localneuron.cli.neuron_profile.cli import main as profiler
from parsers.mutation import damaged_bytes, damaged_json, damaged_value, fuzz, rounds, strict_json
from support import ROOT

GOLDEN = ROOT / "tests/golden/profiles_1"
NTFF = next(GOLDEN.glob("*.ntff")).read_bytes()
SYSTEM = {path.name: path.read_bytes() for path in sorted(GOLDEN.glob("*.pb"))}
FORMATS = ["summary-text", "summary-json", "json", "perfetto", "html"]


@pytest.fixture
def view(tmp_path, capsys):
    """Tells whether the profile was read. One that was must then suit every format."""

    def view(*source):
        for format in FORMATS:
            output = [f"--output-format={format}", f"--output-file={tmp_path}/out"]
            if profiler(["view", *map(str, source), *output, f"--framework-source-root={tmp_path}"]):
                assert "Invalid profile" in capsys.readouterr().err and format == FORMATS[0]
                return False
            if format.endswith("json"):
                strict_json((tmp_path / "out").read_text())
        return True

    return view


@rounds(80)
def test_device_profiles(view, tmp_path, seeds):
    head, text = NTFF[:20], zlib.decompress(NTFF[20:])

    def attempt(draw):
        is_sealed = draw.random() < 0.95
        data = head + zlib.compress(damaged_json(draw, text)) if is_sealed else damaged_bytes(draw, NTFF)
        (tmp_path / "x.ntff").write_bytes(data)
        return view("-s", tmp_path / "x.ntff")

    fuzz(attempt, seeds)


@rounds(60)
def test_system_profiles(view, tmp_path, seeds):
    (folder := tmp_path / "profile").mkdir()
    files = SYSTEM | {"ntrace.pb": SYSTEM["ntrace.pb"][: 40 * 8]}  # The rest is room for more events.
    files |= {"cpu_util.pb": b"[1, [2.5, 0.0]]\n", "host_mem.pb": b"[1, 4096, 0.5]\n"}

    def attempt(draw):
        name = draw.choice([*files, "trace_info.pb", "trace_info.pb"])
        if name == "ntrace.pb" or draw.random() < 0.1:
            data = damaged_bytes(draw, files[name])
        else:
            entries = list(map(json.loads, files[name].splitlines()))
            at = draw.randrange(len(entries))
            entries[at] = damaged_value(draw, entries[at])
            data = "".join(f"{json.dumps(entry)}\n" for entry in entries).encode()
        for each, content in (files | {name: data}).items():
            (folder / each).write_bytes(content)
        return view("-d", folder)

    fuzz(attempt, seeds)
