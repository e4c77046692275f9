"""Whatever goes wrong, every role ends non-zero and names the cause."""

import os
import re
import shlex
import signal
import socket
import subprocess
import time
from contextlib import suppress

import pytest
from tests.byteps.cluster import BIN, PATIENCE, Cluster, without_torch

ONCE = "push_pull('a', [1.0])"
TWO_RANKS = {"NVIDIA_VISIBLE_DEVICES": "0,1"}
# SIGUSR1 puts the clock forward, so that a limit can be too long for any stall and yet be reached.
SKIPS_AHEAD = f"""
import signal, time
now = time.monotonic
signal.signal(signal.SIGUSR1, lambda *_: setattr(time, "monotonic", lambda: now() + {PATIENCE}))"""


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ({"DMLC_ROLE": None}, "The env DMLC_ROLE is missing"),
        ({"DMLC_NUM_WORKER": None}, "The env DMLC_NUM_WORKER is missing"),
        ({"DMLC_PS_ROOT_URI": None}, "The env DMLC_PS_ROOT_URI is missing"),
        ({"DMLC_PS_ROOT_PORT": None, "DMLC_ROLE": "server"}, "The env DMLC_PS_ROOT_PORT is missing"),
        ({"DMLC_WORKER_ID": None}, "The env DMLC_WORKER_ID is missing"),
        ({"DMLC_ROLE": "boss"}, "Invalid value for DMLC_ROLE: 'boss'"),
        ({"DMLC_WORKER_ID": 2}, "DMLC_NUM_WORKER is 2"),
        ({"DMLC_PS_ROOT_PORT": 70000}, "Invalid value for DMLC_PS_ROOT_PORT"),
        ({"DMLC_NUM_SERVER": 0}, "a distributed job needs a server"),
        ({"BYTEPS_KEY_HASH_FN": "md5"}, "Invalid value for BYTEPS_KEY_HASH_FN"),
        ({"BYTEPS_SERVER_ENGINE_THREAD": 0}, "Invalid value for BYTEPS_SERVER_ENGINE_THREAD"),
        ({"DMLC_ROLE": "server", "DMLC_INTERFACE": "none0"}, "Invalid value for DMLC_INTERFACE"),
        ({"DMLC_ROLE": "scheduler", "DMLC_USE_KUBERNETES": 1}, "The env LOCALNEURON_PS_SECRET is missing"),
        ({"DMLC_ROLE": "scheduler", "LOCALNEURON_PS_SECRET": "short"}, "fewer than 16 characters"),
    ],
)
def test_a_bad_variable_is_named(cluster, variables, text):
    assert "Traceback" not in cluster.launch(0, "true", **variables).fails(text)


def test_a_rank_started_by_hand_needs_its_place(cluster):
    cluster.worker(0, "", BYTEPS_LOCAL_SIZE=None).fails("The env BYTEPS_LOCAL_SIZE is missing")
    cluster.worker(0, "", BYTEPS_LOCAL_RANK=1).fails("BYTEPS_LOCAL_RANK", "BYTEPS_LOCAL_SIZE is 1")


def test_a_busy_port_is_named(cluster):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        cluster.scheduler(DMLC_PS_ROOT_PORT=port).fails(f"cannot listen on tcp://127.0.0.1:{port}", "in use")


def test_a_role_that_never_arrives(cluster):
    cluster.variables["DMLC_NUM_SERVER"] = 2
    scheduler = cluster.scheduler(SKIPS_AHEAD)
    for role in scheduler, cluster.server(), cluster.worker(0, ONCE):
        role.says("Waiting for worker 1, server 1 (")
    scheduler.send_signal(signal.SIGUSR1)
    cluster.all_fail("worker 1, server 1 never arrived")


@pytest.mark.parametrize("local_size", [1, 2])
def test_a_rank_that_finishes_without_joining(cluster, local_size):
    """With two local ranks it is their root, for which the other waits."""
    leaves = f"test $DMLC_WORKER_ID$BYTEPS_LOCAL_RANK = 1{local_size - 1}"
    job = cluster.ps(f"--local-size {local_size}", [f"{leaves} || {shlex.join(without_torch(ONCE))}"])
    job.fails(f"worker 1's local rank {local_size - 1} finished without joining")
    assert not job.survivors()


def test_a_scheduler_that_never_arrives(cluster):
    cluster.variables["LOCALNEURON_PS_JOIN_TIMEOUT"] = 0.5
    cluster.server()
    cluster.worker(0, ONCE)
    cluster.all_fail(f"the scheduler at tcp://127.0.0.1:{cluster.port} never arrived")


def test_a_local_rank_that_never_arrives(cluster):
    cluster.variables |= {"DMLC_NUM_WORKER": 1, "BYTEPS_FORCE_DISTRIBUTED": 1}
    cluster.server()
    (scheduler := cluster.scheduler(PS_VERBOSE=1)).says("Connected: server 0")
    second = {"BYTEPS_LOCAL_RANK": 1, "BYTEPS_LOCAL_SIZE": 2}
    for _ in range(3):  # A rank that gives up tries for one second to say so, which a stall can outlast.
        cluster.worker(0, ONCE, **second, LOCALNEURON_PS_JOIN_TIMEOUT=1).fails()
        with suppress(subprocess.TimeoutExpired):
            scheduler.wait(10)
            break
    cluster.all_fail("worker 0's local rank 0 never arrived")


def test_a_duplicate_id_even_reaches_a_role_that_comes_later(cluster):
    scheduler = cluster.scheduler()
    cluster.worker(0, ONCE)
    cluster.worker(0, ONCE)
    scheduler.says("Duplicate")
    cluster.server()
    cluster.all_fail("Duplicate DMLC_WORKER_ID: both worker 0")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DMLC_NUM_WORKER", 3),
        ("BYTEPS_ENABLE_ASYNC", 1),
        ("BYTEPS_PARTITION_BYTES", 8192),
        ("LOCALNEURON_PS_ENCRYPT", 1),
    ],
)
def test_settings_that_disagree(cluster, name, value):
    cluster.scheduler()
    cluster.server()
    cluster.worker(0, ONCE)
    cluster.worker(1, ONCE, **{name: value})
    cluster.all_fail(f"Roles disagree on {name}", f"has {value}")


@pytest.mark.parametrize(
    ("code", "texts"),
    [
        ("push_pull('w', np.ones(3 + rank))", ["'w' differs", "(worker 0) has 3 values", "(worker 1) has 4"]),
        ("push_pull('w', np.ones(3, ['f4', 'i4'][rank]))", ["values of float32", "values of int32"]),
        ("push_pull('w', [1], Kind.OFFER)", ["root_rank must name one rank", "worker 0 and worker 1"]),
        ("push_pull('w', [1], [Kind.SUM, Kind.TAKE][rank])", ["0 adds it, but worker 1 broadcasts it"]),
        ("rank or push_pull('w', [1])", ["'w' can never be completed: worker 1 finished"]),
        (f"{ONCE}; 1 / (1 - rank); {ONCE}", ["Rank 1 (worker 1) stopped with ZeroDivisionError"]),
    ],
    ids=["size", "dtype", "roots", "operation", "early end", "exception"],
)
def test_ranks_that_push_different_operations_fail(cluster, code, texts):
    cluster.whole(code)
    cluster.all_fail(*texts)


def test_a_size_that_differs_within_a_worker(cluster):
    job = cluster.ps("--workers 1 --local-size 2", "push_pull('w', np.ones(3 + rank))")
    job.fails("'w' differs", "rank 0 (worker 0, local rank 0) has 3", "rank 1 (worker 0, local rank 1) has 4")


def test_a_stalled_tensor_is_reported_and_then_ends_the_job(cluster):
    roles = cluster.whole("push_pull('ab'[rank], [1])", LOCALNEURON_PS_STALL_TIMEOUT=2)
    cluster.all_fail("LOCALNEURON_PS_STALL_TIMEOUT")
    assert re.search(
        r"Tensor ('a' has waited \d+ s for worker 1|'b' has waited \d+ s for worker 0)", roles[2].output
    )


@pytest.mark.parametrize(
    ("victim", "text"), [(0, "Lost the scheduler"), (1, "server 0"), (3, "Lost worker 1")]
)
def test_a_killed_role(cluster, victim, text):
    roles = cluster.whole("forever()", PS_HEARTBEAT_TIMEOUT=10 * PATIENCE)  # So no heartbeat tells.
    roles[3].says("training")
    roles[victim].kill()
    cluster.all_fail(text, but=roles[victim])


def freeze_a_worker(folder, seconds):
    with Cluster(folder) as cluster:
        roles = cluster.whole("forever()", PS_HEARTBEAT_INTERVAL=0.2, PS_HEARTBEAT_TIMEOUT=seconds)
        roles[3].says("training")
        roles[3].send_signal(signal.SIGSTOP)
        for role in roles[:3]:
            role.fails("Lost worker 1")


def test_a_frozen_worker_misses_its_heartbeats(tmp_path):
    try:
        freeze_a_worker(tmp_path, 3)
    except AssertionError as error:
        # To its peers, a role that a loaded machine stalls is frozen too. So allow for one.
        if "stopped answering" not in str(error):
            raise
        freeze_a_worker(tmp_path, PATIENCE / 4)


def test_a_killed_local_rank_leaves_no_process_file_or_shared_memory(cluster, tmp_path_factory):
    sockets = tmp_path_factory.mktemp("s")
    cluster.variables |= {**TWO_RANKS, "BYTEPS_SOCKET_PATH": sockets, "TMPDIR": sockets}
    cluster.scheduler()
    cluster.server()
    code = "rank == 2 and print('victim', os.getpid()); forever()"
    launchers = [cluster.launch(number, *without_torch(code)) for number in range(2)]
    victim = int(re.search(r"victim (\d+)", launchers[1].says("training"))[1])
    with open(f"/proc/{victim}/maps") as maps:
        shared = [line for line in maps if " rw-s " in line]
    assert shared and all("/memfd:byteps (deleted)" in line for line in shared)  # It has no name to outlive.
    os.kill(victim, signal.SIGKILL)
    cluster.all_fail("orker 1's local rank 0")
    assert not any(sockets.iterdir())


def test_a_rank_that_is_busy_elsewhere_is_ended_too(cluster):
    roles = cluster.whole(f"{ONCE}; print('idle'); time.sleep(1000)", LOCALNEURON_PS_GRACE=0.5)
    roles[2].says("idle")
    roles[1].kill()
    cluster.all_fail("server 0", but=roles[1])


def test_a_command_that_fails_before_it_joins(cluster):
    cluster.scheduler(BYTEPS_LOG_LEVEL="INFO").says("Listening")
    cluster.server()
    cluster.worker(0, ONCE)
    launcher = cluster.launch(1, "exit 7")
    cluster.all_fail("worker 1's local rank 0 exited with status 7")
    assert launcher.returncode == 7


def test_killing_the_launcher_ends_its_job(cluster):
    job = cluster.start([BIN / "localneuron", "ps", "--", *without_torch("forever()")])
    job.says("training")
    job.kill()
    job.wait()
    deadline = time.monotonic() + PATIENCE
    while job.survivors() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not job.survivors()
