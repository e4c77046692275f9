import json
import os
import re
import subprocess
import sys

import pytest

from localneuron.cli.neuron_ls import main
from localneuron.simulations import current_simulation

COMMAND = [sys.executable, "-m", "localneuron.cli.neuron_ls"]


def neuron_ls(*flags):
    return subprocess.check_output([*COMMAND, *flags], text=True, timeout=60)


def rows(output):
    return [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line[:1] == "|"
    ]


def test_the_table_of_trn2(env):
    env(LOCALNEURON_INSTANCE="trn2.48xlarge")
    lines = neuron_ls().splitlines()
    assert re.fullmatch("instance-id: i-[0-9a-f]{17}", lines.pop(1))
    assert lines[:7] + lines[-2:] == [
        "instance-type: trn2.48xlarge",
        "logical-neuroncore-config: 2",
        "+--------+--------+--------+---------------+---------+",
        "| NEURON | NEURON | NEURON |   CONNECTED   |   PCI   |",
        "| DEVICE | CORES  | MEMORY |    DEVICES    |   BDF   |",
        "+--------+--------+--------+---------------+---------+",
        "| 0      | 4      | 96 GB  | 12, 3, 4, 1   | cc:00.0 |",
        "| 15     | 4      | 96 GB  | 11, 14, 3, 12 | f7:00.0 |",
        "+--------+--------+--------+---------------+---------+",
    ]
    assert len(lines) == 23


def test_a_container_with_one_device(env):
    env(LOCALNEURON_INSTANCE="trn1.32xlarge", AWS_NEURON_VISIBLE_DEVICES=0)
    output = neuron_ls()
    assert rows(output)[1:] == [["DEVICE", "CORES", "MEMORY", "BDF"], ["0", "2", "32 GB", "10:1c.0"]]
    assert "logical-neuroncore-config" not in output


def test_json_lists_a_holder_until_it_dies(env, worker):
    env(LOCALNEURON_INSTANCE="trn2.48xlarge")
    holder = worker(NEURON_RT_VISIBLE_CORES="2-4")
    holder.ask("take()")
    devices = json.loads(neuron_ls("-j"))
    command = " ".join(holder.process.args)[:37] + "..."
    assert devices[0] == {
        "neuron_device": 0,
        "bdf": "cc:00.0",
        "connected_to": [12, 3, 4, 1],
        "nc_count": 4,
        "logical_neuroncore_config": 2,
        "memory_size": 103079215104,
        "neuron_processes": [{"pid": holder.pid, "command": command, "neuron_runtime_version": "2.26.42.0"}],
    }
    assert [len(device["neuron_processes"]) for device in devices] == [1, 1] + [0] * 14
    holder.kill()
    assert not any(device["neuron_processes"] for device in json.loads(neuron_ls("--json-output")))


REUSING = """
import os, signal, subprocess, sys
from localneuron.device import ledger
from localneuron.simulations import current_simulation

if not (holder := os.fork()):
    kept = ledger.book(current_simulation().acquire_cores()[0], "tensor", {ledger.Category.TENSORS: 2**33})
    os.kill(os.getpid(), signal.SIGKILL)
os.waitpid(holder, 0)
with open("/proc/sys/kernel/ns_last_pid", "w") as file:
    file.write(str(holder - 1))
assert (stranger := subprocess.Popen(["cat"], stdin=subprocess.PIPE)).pid == holder
print(subprocess.check_output(sys.argv[1:], text=True).count('"pid"'))
print(ledger.usage(current_simulation().acquire_cores()[0])[ledger.Category.TENSORS])
"""


def test_a_stranger_with_a_dead_holders_pid_holds_nothing():
    apart = ["unshare", "--pid", "--fork", "--mount-proc"]  # The numbers of its processes are its own.
    probe = " ".join([*apart, "sh -c 'echo 9 > /proc/sys/kernel/ns_last_pid'"])
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("needs a PID namespace whose next number can be chosen")
    output = subprocess.check_output([*apart, sys.executable, "-c", REUSING, *COMMAND, "-j"], text=True)
    assert output.split() == ["0", "0"]


def test_process_columns(env, worker):
    env(LOCALNEURON_INSTANCE="inf2.24xlarge")
    holder = worker("x" * 100, NEURON_RT_NUM_CORES=1)
    holder.ask("take()")
    header, _, used, idle, *_ = rows(neuron_ls())
    assert header[-3:] == ["PID", "COMMAND", "RUNTIME"]
    assert (used[-3], len(used[-2]), used[-1], idle[-3:]) == (str(holder.pid), 40, "2.26.42.0", ["", "", ""])
    assert len(rows(neuron_ls("--wide"))[2][-2]) == 80

    everything = neuron_ls("--show-all-procs")
    assert [(row[0], row[-1]) for row in rows(everything)[2:5]] == [
        ("0", "2.26.42.0"),
        ("", "NA"),
        ("1", "NA"),
    ]
    assert everything.count("\n+-") == 2 + 6


def test_a_command_line_stays_text(env, tmp_path):
    script = "from localneuron.simulations import current_simulation; "
    script += "current_simulation().acquire_cores(); print(flush=True); input()"
    name = "\x1b[2J\n\u202e" + os.fsdecode(b"\xff")
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "executable": sys.executable}
    env(
        PYTHONHOME=sys.base_prefix, PYTHONPATH=os.pathsep.join(sys.path)
    )  # Python looks for these by its name.
    with subprocess.Popen([name, "-c", script], **options) as holder:
        assert holder.stdout.readline() == b"\n"
        output = neuron_ls()
        holder.kill()
    assert r"\x1b[2J\n\u202e\xff -c" in output
    assert output.replace("\n", "").isprintable()


def test_topology(env):
    env(LOCALNEURON_INSTANCE="trn1.32xlarge")
    torus = neuron_ls("-t")
    assert "\n*--[ 8 ]--[ 9 ]--[10 ]--[11 ]--*\n" in torus
    assert torus.endswith("*-- = Wrap-around link\n")
    env(LOCALNEURON_INSTANCE="inf2.24xlarge")
    assert neuron_ls("--topology").endswith("\n[ 0 ]--[ 1 ]--[ 2 ]--[ 3 ]--[ 4 ]--[ 5 ]\n")


def test_listing_from_the_holder_itself_keeps_its_cores(worker, capsys):
    current_simulation().acquire_cores()
    assert main(["-j"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["neuron_processes"][0]["pid"] == os.getpid()
    assert "not available" in worker().ask("take()")


def test_a_bad_setting_fails_without_a_traceback(env):
    env(LOCALNEURON_INSTANCE="trn9")
    result = subprocess.run(COMMAND, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Invalid value for LOCALNEURON_INSTANCE")
