"""A job that cannot go on ends, and says which rank and which line are at fault."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from distributed.launch import PROGRAMS, QUIET, forked, free_port, succeeded, torchrun, torchrun_words
from support import command

LINES = (PROGRAMS / "faults.py").read_text().splitlines()


def line(marker):
    (number,) = (number for number, text in enumerate(LINES, 1) if text.endswith(f"# {marker}"))
    return f"{PROGRAMS / 'faults.py'}:{number}"


EVERYONE = f"all_reduce(add) of f32[4] among ranks 0-7, at {line('summed')}"
# For each job of eight ranks, unless it says otherwise: what its outcome holds. A sound one comes last.
CASES = {
    "exits_early": ["HangError", "rank 5 never arrived", "rank 5: exited", f"waiting in {EVERYONE}"],
    "late_closure": ["FileNotFoundError"],
    "other_shape": ["mismatched collectives", "rank 3: waiting in all_reduce(add) of f32[5]", line("summed")],
    "other_count": ["mismatching number of cc ops", f"6. {EVERYONE}", "rank 0: waiting"],
    "saves_alone": [
        f"rank 0: waiting in {EVERYONE}, in a graph run at {line('saves_alone')}",
        f"waiting in rendezvous 'saved' among ranks 0-7, at {line('saved')}",
    ],
    "circular": [
        "never arrived",
        "rank 0: waiting in",
        "among ranks 0-1,",
        "rank 7: waiting in",
        "ranks 0, 7,",
    ],
    "slow": ["ran"],
    "well NEURONCORE_NUM_DEVICES=3": ["DeviceError", "3 workers is not supported", "1, 2, 8, 32"],
    "well NEURONCORE_NUM_DEVICES=3 LOCALNEURON_ANY_WORLD_SIZE=1": ["ran"],
    "well NEURONCORE_NUM_DEVICES=2 LOCALNEURON_INSTANCE=trn2.48xlarge": ["1, 4, 16, 64"],
    "well NEURONCORE_NUM_DEVICES=2 NEURON_RT_VISIBLE_CORES=3-4": ["NeuronCores 3-4", "multiple of 2"],
    "well NEURONCORE_NUM_DEVICES=2 NEURON_RT_VISIBLE_CORES=4-5": ["ran"],
    "well NEURON_RT_VISIBLE_CORES=0-1": ["ValueError", "local world size is 8"],
    "well LOCALNEURON_INSTANCE=trn1.2xlarge": ["NeuronCore(s) not available - Requested:8"],
    "well NEURON_RT_ROOT_COMM_ID=127.0.0.1": ["Invalid value for NEURON_RT_ROOT_COMM_ID"],
    "well": ["ran"],
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    result = forked(8, "faults.py", *CASES, cwd=tmp_path_factory.mktemp("faults"))
    return json.loads(succeeded(result).stdout)


@pytest.mark.parametrize("case", CASES)
def test_the_outcome_of_a_spawned_job(outcomes, case):
    assert [text for text in CASES[case] if text not in outcomes[case]] == [], outcomes[case]


OF_EIGHTY = {
    "killed": ["Rank 1 was ended by signal 9"],
    "exits_early": ["rank 5 never arrived", "rank 5: exited", "among ranks 0-79", line("summed")],
    "other_shape": ["mismatched collectives", "rank 3: waiting in all_reduce(add) of f32[5]"],
    "saves_alone": [line("saves_alone"), f"rendezvous 'saved' among ranks 0-79, at {line('saved')}"],
    "circular": ["never arrived", "rank 79: waiting in", "ranks 0, 79,"],
    "slow": ["ran"],
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", OF_EIGHTY)
def test_tenfold_ranks_end_as_eight_do(case, tmp_path):
    large = {"LOCALNEURON_INSTANCE": "trn2.48xlarge", "NEURON_LOGICAL_NC_CONFIG": "1"}
    large |= {"NEURON_CC_FLAGS": "--log_level=ERROR -lnc 1", "LOCALNEURON_ANY_WORLD_SIZE": "1"}
    outcome = json.loads(succeeded(forked(80, "faults.py", case, cwd=tmp_path, **large)).stdout)[case]
    assert [text for text in OF_EIGHTY[case] if text not in outcome] == [], outcome
    assert "jaxlib" not in outcome


@pytest.mark.exhaustive
def test_under_torchrun_a_killed_rank_is_named_with_its_last_line():
    result = torchrun(2, "faults.py", "killed")
    assert result.returncode
    assert re.search(rf"rank 1: died .* at {re.escape(line('summed'))}", result.stderr), result.stderr


def test_under_torchrun_a_rank_that_exits_before_any_collective_is_named():
    *launcher, program, case = torchrun_words(2, "faults.py", "never_joins")
    result = command(
        *launcher, "--no-python", "sh", "-c", '"$@"; exit $?', "sh", sys.executable, program, case
    )
    assert (
        result.returncode and "rank 1 never arrived" in result.stderr and line("never_joins") in result.stderr
    )


@pytest.mark.exhaustive
def test_a_rank_that_ends_on_another_node_before_any_collective_is_named():
    launcher, *words = torchrun_words(1, "faults.py", "never_joins")
    with ThreadPoolExecutor() as pool:
        first, _ = pool.map(
            lambda node: command(launcher, "--nnodes=2", f"--node_rank={node}", *words), range(2)
        )
    assert first.returncode and "rank 1 never arrived" in first.stderr


@pytest.mark.exhaustive
def test_a_rank_that_sleeps_for_over_two_minutes_is_waited_for():
    result = succeeded(torchrun(2, "faults.py", "slow", SLEEP="130"))
    assert "Timeout waiting for RX (waited 120 sec) - retrying" in result.stderr


def by_hand(case, sizes, port=None):
    """A process for each rank, and no launcher to stop the others."""
    root = f"127.0.0.1:{port or free_port()}"

    def rank(number):
        place = {"RANK": str(number), "WORLD_SIZE": str(sizes[number]), "NEURON_RT_ROOT_COMM_ID": root}
        return command("python", PROGRAMS / "faults.py", case, **QUIET, **place)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(rank, range(len(sizes))))


def test_a_rank_that_raises_is_named_with_its_line_and_error():
    survivor, _ = by_hand("raises", [2, 2])
    assert survivor.returncode == 1
    assert f"rank 1: failed at {line('raises')} with ZeroDivisionError" in survivor.stderr


def test_ranks_that_disagree_on_the_world_size_both_say_so():
    for result in by_hand("well", [2, 3]):
        assert result.returncode == 1 and "The ranks disagree on the world size" in result.stderr


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other:
        (result,) = by_hand("well", [2], port := other.getsockname()[1])
    assert result.returncode == 1 and f"127.0.0.1:{port}" in result.stderr and "in use" in result.stderr


def test_ctrl_c_leaves_no_process_and_no_held_core(tmp_path):
    launcher, *words = torchrun_words(2, "faults.py", "sleeps")
    variables = {**os.environ, **QUIET, "LOCALNEURON_HOME": str(tmp_path)}
    variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "400"  # Until then, only Ctrl-C itself can end a rank.
    with subprocess.Popen(
        [Path(sys.executable).with_name(launcher), *words],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        pids = [int(job.stdout.readline()) for _ in range(2)]

        def holders():
            listed = json.loads(command("neuron-ls", "-j", LOCALNEURON_HOME=str(tmp_path)).stdout)
            return sorted(process["pid"] for device in listed for process in device["neuron_processes"])

        held = holders()
        job.send_signal(signal.SIGINT)
        assert job.wait(300) != 0
    assert held == sorted(pids) and holders() == []
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
