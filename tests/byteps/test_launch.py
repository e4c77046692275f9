"""Starting and ending a job: the launchers, start order, and suspending."""

import json
import os
import shutil
import signal
import stat
import sys
from pathlib import Path

import pytest
from tests.byteps.cluster import BIN, without_torch

LONE = {"DMLC_NUM_WORKER": 1, "DMLC_PS_ROOT_URI": None, "DMLC_PS_ROOT_PORT": None}
SUM = "print('sum', push_pull('a', [rank + 1])[0], 'of', bps.size())"
PLACE = 'echo "place $BYTEPS_LOCAL_RANK/$BYTEPS_LOCAL_SIZE"'


def test_the_specifications_exports_are_enough_in_any_order(cluster):
    cluster.variables["BYTEPS_LOG_LEVEL"] = "INFO"
    code = f"{SUM}; until('seen')"
    cluster.launch(1, *without_torch(code), launcher="launcher.py").says("Started")
    server = cluster.start([BIN / "bpslaunch"], DMLC_ROLE="server")
    server.says("Summing")
    cluster.start([BIN / "bpslaunch", "ignored"], DMLC_ROLE="scheduler").says("Listening")
    cluster.worker(0, code).says("sum 3 of 2")
    assert "Listening on tcp://127.0.0.1:" in server.output
    assert "torch" not in Path(f"/proc/{server.pid}/maps").read_text()
    (cluster.folder / "seen").touch()
    launched = cluster.all_succeed()[0]
    assert "BytePS launching worker\n" in launched and "BytePS launcher: joined local rank  0\n" in launched
    assert stat.S_IMODE((cluster.folder / "cache/localneuron/ps-secret").stat().st_mode) == 0o600


def test_a_lone_worker_needs_no_scheduler(cluster):
    cluster.variables |= LONE
    assert (
        cluster.launch(0, *without_torch(SUM), NVIDIA_VISIBLE_DEVICES="0,1,2").succeeds().count("sum 6 of 3")
        == 3
    )
    assert "needs no server" in cluster.server().succeeds()


def test_a_lone_worker_can_be_forced_through_a_server_on_unix_sockets(cluster):
    variables = {"BYTEPS_FORCE_DISTRIBUTED": 1, "DMLC_LOCAL": 1, "PS_KEY_LOG": 1, "BYTEPS_LOG_LEVEL": "info"}
    output = cluster.ps("--workers 1", SUM, **variables).succeeds()
    assert "sum 1 of 1" in output and "Push from worker 0: SUM key 0" in output
    assert "ipc://" in output and "tcp://" not in output


def test_a_job_that_sends_nothing_ends_cleanly(cluster):
    cluster.whole("bps.init(lazy=False)")
    assert cluster.all_succeed() == [""] * 4


@pytest.mark.parametrize(
    ("variables", "size"),
    [
        ({}, 1),
        ({"NEURON_RT_VISIBLE_CORES": "4-6"}, 3),
        ({"NEURON_RT_VISIBLE_CORES": "4-6", "NVIDIA_VISIBLE_DEVICES": "0,1"}, 2),
    ],
)
def test_the_local_size(cluster, variables, size):
    lines = cluster.launch(0, PLACE, **LONE, **variables).succeeds().splitlines()
    assert sorted(line for line in lines if "place" in line) == [f"place {r}/{size}" for r in range(size)]


def test_arguments_stay_as_they_are(cluster):
    assert (
        "[a b][$HOME][; x][]"
        in cluster.launch(0, "printf", "[%s]", "a b", "$HOME", "; x", "", **LONE).succeeds()
    )
    assert cluster.launch(0, "no-such-command", "x", **LONE).wait() == 127
    cluster.launch(0, **LONE).fails("usage: bpslaunch")
    cluster.ps("--workers 0", ["true"]).fails("--workers", "from 1 to")


def test_a_failed_rank_stops_its_siblings_and_their_children(cluster):
    command = '[ "$BYTEPS_LOCAL_RANK" = 1 ] && exit 3; sleep 1000 & sleep 1000'
    launcher = cluster.launch(0, command, **LONE, NVIDIA_VISIBLE_DEVICES="0,1")
    launcher.fails("local rank 1 exited with status 3")
    assert launcher.returncode == 3 and not launcher.survivors()


def test_signals_are_forwarded(cluster):
    command = "trap 'echo saved; exit 0' TERM; echo ready; while :; do sleep 0.1; done"
    launcher = cluster.launch(0, command, **LONE)
    launcher.says("ready")
    launcher.send_signal(signal.SIGTERM)
    assert "saved" in launcher.succeeds()


@pytest.mark.skipif(
    len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two CPUs to pin"
)
def test_ranks_are_pinned(cluster):
    cpus = sorted(os.sched_getaffinity(0))
    code = r"""import os
os.write(1, f"{os.getenv('BYTEPS_LOCAL_RANK')} {sorted(os.sched_getaffinity(0))}\n".encode())"""

    def pinned(**variables):
        output = cluster.launch(
            0, sys.executable, "-c", code, **LONE, NVIDIA_VISIBLE_DEVICES="0,1", **variables
        )
        return [json.loads(line[2:]) for line in sorted(output.succeeds().splitlines())[:2]]

    half = len(cpus) // 2
    first, last = pinned(BYTEPS_MULTITHREADED_CPU=0)
    assert len(first) == half and sorted(first + last) == cpus
    assert pinned(BYTEPS_NUMA_ON=0) == [cpus, cpus]
    assert pinned(BYTEPS_VISIBLE_CPU_CORES=f"{cpus[1]}:{cpus[0]}") == [[cpus[1]], [cpus[0]]]
    assert all(cpus[0] not in each for each in pinned(BYTEPS_CPU_BLACKLIST=cpus[0]))


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_gives_a_backtrace_and_keeps_the_status(cluster):
    cluster.variables |= {**LONE, "BYTEPS_ENABLE_GDB": 1, "DEBUGINFOD_URLS": ""}
    output = cluster.launch(0, "sh", "-c", "kill -SEGV $$").fails()
    if "ptrace" in output:
        pytest.skip("this host does not allow debugging")
    assert "SIGSEGV" in output and "#0 " in output
    cluster.launch(0, "true").succeeds()
    assert cluster.launch(0, "sh -c 'exit 5'").wait() == 5


def test_suspend_and_resume_with_other_counts(cluster):
    """Worker 0 leaves, and worker 1 goes on as rank 0 beside two new ones."""
    stays = f"""
        bps.declare('b')
        {SUM}
        bps.suspend()
        if rank:
            bps.resume(3, 2, 0)
            print('resumed as', bps.rank(), push_pull('a', [10, 10]))
    """
    old = cluster.whole(stays, BYTEPS_LOG_LEVEL="DEBUG")
    for role in old[:3]:
        role.succeeds()
    cluster.variables |= {"DMLC_NUM_WORKER": 3, "DMLC_NUM_SERVER": 2}
    cluster.scheduler(), cluster.server(), cluster.server()
    for number in (1, 2):
        cluster.worker(number, "bps.declare('b'); push_pull('a', [rank, 0])")
    cluster.all_succeed()
    assert "resumed as 0 [13 10]" in old[3].output
    assert old[3].output.count("Tensor 'a': key 65536") == 2


def test_mxnet_is_not_built():
    with pytest.raises(NotImplementedError, match=r"byteps\.mxnet is not built"):
        __import__("byteps.mxnet")
