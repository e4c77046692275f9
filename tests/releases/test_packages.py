"""What a release and an instance let a program find, from the variables alone."""

import json
import os
import subprocess
import sys

import pytest

from localneuron.errors import SettingError
from localneuron.simulations import current_simulation
from localneuron.targets import releases, stacks

PROBE = """
import importlib.util, json, sys
from importlib import metadata
def version(name):
    try:
        return metadata.version(name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None
listed = [each.name for each in metadata.distributions()]
assert "pytest" in listed and listed.count("torch-xla") == bool(version("torch_xla"))
print(json.dumps({name: [bool(importlib.util.find_spec(name)), version(name)] for name in sys.argv[1:]}))
"""


def python(code, *arguments, release="", instance=""):
    variables = {**os.environ, "LOCALNEURON_RELEASE": release, "LOCALNEURON_INSTANCE": instance}
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], env=variables, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("release", "instance", "versions"),
    [
        ("", "", {"torch_xla": "2.7.0", "transformers_neuronx": "0.13.985", "nki": "0.8.1"}),
        ("2.25", "", {"transformers_neuronx": "0.13.1216", "nki": None}),
        ("2.26.1", "", {"transformers_neuronx": None, "torch_neuronx": "2.8.0.2.10.16998"}),
        ("2.26", "inf1.xlarge", {"torch_neuron": "1.13.1.2.11.6.0"}),
        ("2.27", "inf1.xlarge", {"torch_neuron": None, "mx_neuron": None}),
        ("2.28", "inf2.xlarge", {"tensorflow_neuronx": "2.10.1.2.1.0"}),
        ("2.29", "inf2.xlarge", {"tensorflow_neuronx": None}),
        ("2.31", "", {"neuronx_distributed_training": "1.7.0"}),
        ("2.32", "trn2.48xlarge", {"torch_xla": "2.9.0", "neuronx_distributed_training": None}),
        ("2.33", "", {"torch_xla": None, "torch_neuronx": "2.13.3.0", "neuronx_distributed": None}),
        ("latest", "inf2.xlarge", {"torch_xla": "2.9.0", "torch_neuronx": "2.9.0.2.15.32035"}),
    ],
)
def test_packages_and_versions(release, instance, versions):
    done = python(PROBE, *versions, release=release, instance=instance)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {name: [bool(version), version] for name, version in versions.items()}


def test_an_import_says_why_the_package_is_missing():
    code = "import os; os.environ['LOCALNEURON_RELEASE'] = '2.34'; import torch_xla.core.xla_model"
    said = python(code).stderr
    assert "ModuleNotFoundError: No module named 'torch_xla'" in said
    assert "the last release that has it is" in said and "torch.compile" in said


def test_torch_neuron_is_the_native_devices_module_where_that_is_the_stack():
    assert (
        python("import torch.neuron; print(torch.neuron.device_count() > 0)", release="2.33").stdout
        == "True\n"
    )


def test_starting_python_loads_nothing_of_ours():
    assert python("import sys; print('localneuron' in sys.modules)", release="latest").stdout == "False\n"


@pytest.mark.parametrize("name", ["2.31.x", "2.30.1", "2.3", "2.23", "2.35", "2.31.0.0", "newest"])
def test_an_unknown_release_is_refused(name):
    with pytest.raises(SettingError, match=r"(?s)Unknown Neuron release.*2\.24 to 2\.34"):
        releases.find(name)


@pytest.mark.parametrize(("release", "name"), [("2.32", "trn1.32xlarge"), ("2.33", "trn2.48xlarge")])
def test_the_default_instance(monkeypatch, release, name):
    monkeypatch.delenv("LOCALNEURON_INSTANCE", raising=False)
    monkeypatch.setenv("LOCALNEURON_RELEASE", release)
    assert current_simulation().instance.type.name == name


@pytest.mark.parametrize("release", ["", "2.26"])
def test_a_chip_that_the_release_lacks_is_refused(monkeypatch, release):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "trn3.48xlarge")
    monkeypatch.setenv("LOCALNEURON_RELEASE", release)
    with pytest.raises(SettingError, match=r"(?s)does not run on trn3.48xlarge.*Name 2\.27 or a later"):
        current_simulation()
    monkeypatch.setenv("LOCALNEURON_RELEASE", "2.27")
    assert current_simulation().instance.type.target == "trn3"


def test_the_records_name_only_known_stacks():
    assert {stack for stack, _ in releases.LATEST.support} == stacks.STACKS.keys()


def test_a_later_row_settles_what_was_unconfirmed():
    later = releases._after(releases.RELEASES["2.34"], {"name": "2.99", "native_int64": True})
    assert later.native_int64 and later.unconfirmed == {"downcasts_integers"}
