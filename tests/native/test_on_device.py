"""Run the tests of `on_device/`, each file in a process that has the `neuron` device.

A process has the device or `torch_xla`, and never both. To run one file by hand:

    LOCALNEURON_RELEASE=2.33 pytest --noconftest tests/native/on_device/tensors.py
"""

from pathlib import Path

import pytest

from support import ROOT, command

FILES = sorted(Path(__file__).with_name("on_device").glob("*.py"))


def run(file, **variables):
    arguments = "-m", "pytest", "--noconftest", "-q", "-p", "no:cacheprovider", file
    done = command("python", *arguments, cwd=ROOT, LOCALNEURON_RELEASE="2.33", **variables)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_on_the_device(file):
    run(file)


@pytest.mark.exhaustive
def test_every_operator_and_many_programs():
    run(Path(__file__).with_name("on_device") / "operators.py", NATIVE_TESTS_STRIDE="1")
