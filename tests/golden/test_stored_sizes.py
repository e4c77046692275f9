"""What `size --json` wrote in format 2: a later release writes every field of it."""

import json
from pathlib import Path

import localneuron
from localneuron.cli.main import main

STORED = json.loads((Path(__file__).with_name("size_2") / "size.json").read_text())


def test_rows_of_format_2_open_as_rows():
    best, other = (localneuron.Sizing(**row) for row in STORED["rows"])
    assert STORED["format"] == 2 and (best.recommended, other.recommended) == (True, False)


def test_every_field_of_format_2_is_still_written(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1}')
    options = "--batch", "1", "--seq-len", "8", "--instance", "inf2.xlarge"
    assert main(["size", str(tmp_path), *options, "--json", str(tmp_path / "size.json")]) == 0
    written = json.loads((tmp_path / "size.json").read_text())
    assert STORED.keys() <= written.keys() and STORED["rows"][0].keys() <= written["rows"][0].keys()
