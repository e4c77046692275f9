import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from localneuron.errors import DeviceError, SettingError
from localneuron.simulations import current_simulation
from localneuron.status import NrtError, Status


def take():
    return [core.id for core in current_simulation().acquire_cores()]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, range(16)),
        ({"NEURON_RT_NUM_CORES": "0"}, range(16)),
        ({"NEURON_RT_NUM_CORES": "3"}, range(3)),
        ({"NEURON_RT_VISIBLE_CORES": "3"}, [3]),
        ({"NEURON_RT_VISIBLE_CORES": "3-6"}, range(3, 7)),
        ({"NEURON_RT_VISIBLE_CORES": "3,4,5,6"}, range(3, 7)),
        ({"NEURON_RT_VISIBLE_CORES": "3-5,6", "NEURON_RT_NUM_CORES": "1"}, range(3, 7)),
        ({"NEURONCORE_GROUP_SIZES": "3,4,1"}, range(8)),
        ({"NEURONCORE_GROUP_SIZES": "3x2"}, range(6)),
        ({"NEURONCORE_GROUP_SIZES": "4", "NEURON_RT_NUM_CORES": "1"}, [0]),
        ({"AWS_NEURON_VISIBLE_DEVICES": "ALL"}, range(16)),
        ({"AWS_NEURON_VISIBLE_DEVICES": "1,3"}, [4, 5, 6, 7, 12, 13, 14, 15]),
        ({"AWS_NEURON_VISIBLE_DEVICES": "2-3", "NEURON_RT_VISIBLE_CORES": "1-2"}, [9, 10]),
    ],
)
def test_the_variables_choose_the_cores(env, variables, expected):
    env(LOCALNEURON_INSTANCE="inf1.6xlarge", **variables)
    assert current_simulation().cores.visible_count == len(expected)
    assert current_simulation().cores.held == ()
    found = [(core.index, core.id, core.device, core.nc) for core in current_simulation().acquire_cores()]
    assert found == [(index, id, id // 4, id % 4) for index, id in enumerate(expected)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("NEURON_RT_VISIBLE_CORES", v)
            for v in ("3-1", "-1", "abc", "3,5,6", "1,0", "0,", "0-1-2", "$(id)")
        ),
        *(("NEURON_RT_NUM_CORES", v) for v in ("-1", "abc", "1.5", "0-1")),
        *(("NEURONCORE_GROUP_SIZES", v) for v in ("0", "1x", "1x1x1", "a,b")),
        *(("AWS_NEURON_VISIBLE_DEVICES", v) for v in ("1", "0-99999999999", "some")),
        ("NEURON_RT_LOG_LEVEL", "LOUD"),
        ("NEURON_RT_LOG_LOCATION", "printer"),
        *(("LOCALNEURON_FAULT", v) for v in ("fire", "hbm,execution=0", "hbm,when=2", "hbm,core")),
        ("GROUP_RANK", "../other"),
    ],
)
def test_a_bad_value_names_the_setting_and_its_legal_values(env, monkeypatch, name, value):
    env(**{name: value})
    with pytest.raises(SettingError, match=rf"(?s)Invalid value for {name}.*Set {name} to \S"):
        current_simulation().acquire_cores()
    monkeypatch.delenv(name)
    assert current_simulation().cores.held == ()


@pytest.mark.parametrize(
    ("name", "value", "legal"),
    [
        ("NEURON_RT_VISIBLE_CORES", "2", "cores from 0 to 1"),
        ("NEURON_RT_VISIBLE_CORES", "0-9999", "cores from 0 to 1"),
        ("NEURON_RT_VISIBLE_CORES", f"0-{10**30}", "cores from 0 to 1"),
        ("NEURON_RT_NUM_CORES", "32", "ask for 1 to 2 cores"),
    ],
)
def test_more_cores_than_exist(env, name, value, legal):
    env(**{name: value})
    with pytest.raises(NrtError, match=rf"(?s)^Could not open the nd1.*Set {name} to {legal}"):
        current_simulation().acquire_cores()


def test_cores_are_taken_once(env):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: current_simulation().acquire_cores(), range(32)))
    env(NEURON_RT_NUM_CORES=1)
    assert all(result is current_simulation().acquire_cores() for result in results)
    assert current_simulation().cores.visible_count == 2


def test_a_second_process_is_refused_and_told_who_holds_the_cores(worker, capsys):
    first = worker("web-server")
    assert first.ask("take()") == [0, 1]
    with pytest.raises(DeviceError) as caught:
        current_simulation().acquire_cores()
    words = "NeuronCore(s) not available - Requested:2 Available:0"
    assert caught.value.text == words
    assert f"PID {first.pid} (" in caught.value.cause
    assert "web-server) holds cores 0-1" in caught.value.cause
    assert "NEURON_RT_NUM_CORES=1" in caught.value.fix
    logged = " ".join(capsys.readouterr().err.split())
    assert logged.endswith(f"ERROR NRT:nrt_allocate_neuron_cores {words}")

    first.ask("current_simulation().cores.release()")
    assert take() == [0, 1]


def test_a_named_core_is_refused_by_name(env, worker):
    env(NEURON_RT_VISIBLE_CORES=1)
    assert take() == [1]
    assert "not available - Requested:nc1-nc1 Available:0" in worker().ask("take()")


def test_a_failed_attempt_holds_nothing(env, worker):
    env(LOCALNEURON_INSTANCE="inf2.24xlarge")
    assert worker(NEURON_RT_VISIBLE_CORES=5).ask("take()") == [5]
    env(AWS_NEURON_VISIBLE_DEVICES="0,2")
    with pytest.raises(NrtError):
        current_simulation().acquire_cores()
    assert worker(NEURON_RT_NUM_CORES=3).ask("take()") == [0, 1, 4]


def test_five_shares_of_three_fit_in_sixteen_cores(env, worker):
    env(LOCALNEURON_INSTANCE="inf1.6xlarge", NEURON_RT_NUM_CORES=3)
    workers = [worker() for _ in range(5)]
    assert [id for each in workers for id in each.ask("take()")] == list(range(15))
    with pytest.raises(NrtError, match="Requested:3 Available:1"):
        current_simulation().acquire_cores()


def test_a_share_must_be_consecutive(env, worker):
    env(LOCALNEURON_INSTANCE="inf1.xlarge", NEURON_RT_NUM_CORES=3)
    worker(NEURON_RT_VISIBLE_CORES=1).ask("take()")
    with pytest.raises(NrtError, match="3 cores are free, but not 3 in a row"):
        current_simulation().acquire_cores()


def test_fifty_processes_race_for_two_cores(env, worker):
    env(NEURON_RT_NUM_CORES=1)
    racers = [worker() for _ in range(50)]
    assert all(racer.ask("'ready'") == "ready" for racer in racers)
    for racer in racers:
        racer.send("take()")
    answers = [racer.receive() for racer in racers]
    assert sorted(answer for answer in answers if isinstance(answer, list)) == [[0], [1]]
    assert sum("Requested:1 Available:0" in answer for answer in answers) == 48


@pytest.mark.parametrize(
    "apart", [{"GROUP_RANK": 1}, {"DMLC_WORKER_ID": 1}, {"LOCALNEURON_INSTANCE": "trn1.2xlarge"}]
)
def test_other_nodes_and_types_are_other_instances(worker, apart):
    assert take() == worker(**apart).ask("take()") == [0, 1]


def test_the_home_and_the_group_rank_decide_what_is_shared(worker, tmp_path):
    assert take() == worker(LOCALNEURON_HOME=tmp_path / "other").ask("take()")
    assert "not available" in worker(GROUP_RANK=0, DMLC_WORKER_ID=1).ask("take()")


def test_a_killed_holder_frees_its_cores_though_its_child_lives(worker):
    holder = worker()
    holder.ask("take()")
    child = holder.ask("os.fork() or __import__('time').sleep(120) or os._exit(0)")
    try:
        holder.kill()
        assert take() == [0, 1]
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_stopped_holder_keeps_its_cores(worker):
    holder = worker()
    holder.ask("take()")
    holder.process.send_signal(signal.SIGSTOP)
    with pytest.raises(NrtError, match=f"PID {holder.pid} "):
        current_simulation().acquire_cores()


def test_a_forked_child_owns_nothing_and_can_take_its_own(env, worker):
    env(NEURON_RT_NUM_CORES=1)
    parent = worker()
    parent.ask("take()")
    in_child = "os._exit(not (pool().held == () and take() == [1] and not pool().release()))"
    assert parent.ask(f"os.waitpid(os.fork() or {in_child}, 0)[1]") == 0
    assert take() == [1]


def test_looking_at_the_cores_never_takes_them(worker):
    looker = worker()
    looker.ask("'ready'")
    looker.send(
        "[None for _ in range(5000) if ledger.published_usage(current_simulation().core_table) is None]"
    )
    for _ in range(1000):
        assert take() == [0, 1]
        current_simulation().cores.release()
    assert looker.receive() == []


def test_processes_that_disagree_on_lnc_share_no_physical_core(env, worker):
    env(LOCALNEURON_INSTANCE="trn2.48xlarge", NEURON_RT_NUM_CORES=1)
    assert worker(NEURON_LOGICAL_NC_CONFIG=1, NEURON_RT_VISIBLE_CORES=1).ask("take()") == [1]
    assert take() == [1]
    assert worker(NEURON_LOGICAL_NC_CONFIG=1, NEURON_RT_NUM_CORES=2).ask("take()") == [4, 5]


def test_an_error_survives_pickling():
    error = NrtError(Status.OOB, "out-of-bound access", cause="an index is too large", fix="Clamp it.")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.status, str(copy)) == (NrtError, 1006, str(error))
    assert (copy.text, copy.cause, copy.source) == (error.text, error.cause, error.source)
