"""What a Python program sees when it probes the machine, before it imports anything of Neuron's."""

import json
import os
import subprocess
import sys

import pytest

PROBES = r"""
import glob, importlib.util, json, os, pathlib, pickle, re, stat
majors = re.findall(r"^ *(\d+) neuron$", open("/proc/devices").read(), re.M)
nodes = [os.stat(f"/dev/{name}") for name in next(os.walk("/dev"))[2] if name.startswith("neuron")]
product, tree = pathlib.Path("/sys/devices/virtual/dmi/id/product_name"), "/sys/devices/virtual/neuron_device"
assert pickle.loads(pickle.dumps((open, os.stat))) == (open, os.stat) and os.stat in os.supports_fd
print(json.dumps({
    "nodes": [stat.S_ISCHR(node.st_mode) and [str(os.major(node.st_rdev))] == majors for node in nodes],
    "globbed": sorted(glob.glob("/dev/neuron*")),
    "beyond": os.path.exists("/dev/neuron6"),
    "product": product.read_text() if majors else None,
    "class": sorted(os.listdir("/sys/class/neuron_device")) if majors else None,
    "memory": [int(x.read_text()) for x in pathlib.Path(tree).glob("neuron0/*/stats/*/device_mem/total")],
    "inf1": bool(importlib.util.find_spec("torch_neuron")),
}))
"""
FIND_INF1 = "import importlib.machinery, sys; [f.find_spec('torch_neuron', None) for f in sys.meta_path]"


def python(code, *launcher, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "LOCALNEURON_INSTANCE"}
    command = [*launcher, sys.executable, "-c", code]
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True)


def test_a_launched_program_sees_the_instance():
    done = python(PROBES, "localneuron", "run", "--instance", "inf2.24xlarge", "--")
    assert json.loads(done.stdout) == {
        "nodes": [True] * 6,
        "globbed": [f"/dev/neuron{device}" for device in range(6)],
        "beyond": False,
        "product": "inf2.24xlarge\n",
        "class": [f"neuron{device}" for device in range(6)],
        "memory": [0, 0],
        "inf1": False,
    }


@pytest.mark.parametrize(
    ("instance", "finds_inf1"), [("", True), ("inf1.xlarge", True), ("trn2.48xlarge", False)]
)
def test_other_programs_see_no_device(instance, finds_inf1):
    seen = json.loads(python(PROBES, LOCALNEURON_INSTANCE=instance).stdout)
    assert (seen["globbed"], seen["memory"], seen["inf1"]) == ([], [], finds_inf1)


def test_only_a_named_instance_refuses_inf1s_package():
    refused = python("import torch_neuron", LOCALNEURON_INSTANCE="inf2.xlarge")
    assert "No module named 'torch_neuron'" in refused.stderr and "Import torch_neuronx" in refused.stderr
    assert python(FIND_INF1, "localneuron", "run", "--").returncode == 0
