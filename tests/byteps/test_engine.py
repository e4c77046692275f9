"""The engine's results and its knobs, in jobs whose workers do without PyTorch."""

import json
import re
import threading
from collections import Counter

import numpy as np
import pytest

from localneuron.libraries.byteps.compressors import Compressor, ErrorFeedback
from localneuron.libraries.byteps.net.wire import Kind, Packet
from localneuron.libraries.byteps.server import Rounds
from localneuron.libraries.byteps.tensors import HASHES, Placement, key_of
from localneuron.libraries.byteps.threads import ThreadPool
from localneuron.libraries.byteps.worker.pipeline import CreditWindow

SUMS = """
    def values(rank, dtype, size):
        return (np.random.default_rng([rank, size]).standard_normal(size) * 50).astype(dtype)

    cases = [(dtype, size) for dtype in ("float32", "float64", "int64", "float16") for size in (0, 1, 50_001)]
    for turn in range(2):
        order = np.random.default_rng([rank, turn]).permutation(len(cases))  # Each rank has its own.
        started = {i: start(f"t{i}", values(rank, *cases[i]), priority=int(i) * (-1) ** rank) for i in order}
        for i, transfer in started.items():
            dtype, size = cases[i]
            wide = "float32" if dtype == "float16" else dtype
            local = bps.local_size()
            workers = [
                sum(values(first + r, dtype, size).astype(wide) for r in range(local)).astype(dtype)
                for first in range(0, bps.size(), local)
            ]
            expected = sum(each.astype(wide) for each in workers).astype(dtype)
            assert wait(transfer).tobytes() == expected.tobytes(), cases[i]
    queued = [start("again", [rank + turn]) for turn in range(5)]
    assert [wait(t)[0] for t in queued] == [sum(range(bps.size())) + turn * bps.size() for turn in range(5)]
    for root in range(bps.size()):
        value, kind = (-0.0, Kind.OFFER) if rank == root else (1.0, Kind.TAKE)
        copy = push_pull("copy", np.full(30_000, value), kind)
        assert not copy.any() and np.signbit(copy).all()  # No sum would keep the sign of zero.
    print("checked")
"""


@pytest.mark.parametrize(
    ("options", "ranks", "variables"),
    [
        ("--workers 3 --servers 2", 3, {"BYTEPS_SCHEDULING_CREDIT": 1, "BYTEPS_SERVER_ENABLE_SCHEDULE": 1}),
        ("--workers 2 --local-size 3", 6, {"BYTEPS_SERVER_ENGINE_BLOCKING": 1, "LOCALNEURON_PS_ENCRYPT": 1}),
    ],
)
def test_sums_match_rank_order_bit_for_bit(cluster, options, ranks, variables):
    output = cluster.ps(options, SUMS, BYTEPS_PARTITION_BYTES=70_000, **variables).succeeds()
    assert output.count("checked") == ranks


def test_credit_sends_the_highest_priority_first(cluster):
    code = """
        for name in "abcd":
            push_pull(name, np.ones(512))
        with bps.engine()._loop_lock:  # So that all four wait together.
            started = [start(name, np.ones(512), priority=p) for name, p in zip("abcd", (0, 1, 5, 3))]
        [wait(each) for each in started]
    """
    variables = {"BYTEPS_SCHEDULING_CREDIT": 1, "BYTEPS_PARTITION_BYTES": 4096, "BYTEPS_FORCE_DISTRIBUTED": 1}
    output = cluster.ps("--workers 1", code, PS_KEY_LOG=1, **variables).succeeds()
    events = re.findall(r"(Push|Pull) .* key (\d+), round 1", output)
    assert events == [(event, str(n * 65536)) for n in (0, 2, 3, 1) for event in ("Push", "Pull")]


def test_a_partition_that_others_wait_for_needs_no_credit():
    window = CreditWindow(credit_bytes=10)
    for key in range(3):
        window.add(key, 0, 0, 10, f"part {key}")
    window.want(2, 0)
    window.want(3, 0)
    window.want(1, 7)  # Another round's.
    assert [window.take(), window.take()] == ["part 2", None]
    window.add(3, 0, 0, 10, "part 3")
    assert [window.take(), window.take()] == ["part 3", None]
    window.release(20)
    assert [window.take(), window.take()] == ["part 0", None]


@pytest.mark.parametrize(("by_priority", "order"), [(False, [1, 3, 2]), (True, [3, 2, 1])])
def test_server_threads_can_schedule_by_priority(by_priority, order):
    busy, free, finished, done = threading.Event(), threading.Event(), threading.Event(), []
    threads = ThreadPool(1, lambda call: call(), by_priority)
    threads.run(0, 1, 0, lambda: (busy.set(), free.wait()), lambda _: None)
    busy.wait()
    for priority in (1, 3, 2):
        threads.run(priority, 1, priority, lambda p=priority: p, done.append)
    threads.run(9, 1, 0, finished.set, lambda _: None)
    free.set()
    finished.wait()
    threads.close()
    assert done == order


def test_placement_has_the_published_values():
    assert [HASHES["djb2"](key) for key in (0, 65536)] == [177621, 210653553582]
    assert HASHES["sdbm"](12) == ord("1") * 65599 + ord("2")
    assert HASHES["naive"](key_of(2, 3)) == 5 * 9973
    # std::hash<std::string> of g++ 12.
    assert [HASHES["built_in"](key) for key in (0, 12345678, 123456789012)] == [
        2297668033614959926,
        10113836418918046885,
        11932268767441279467,
    ]
    keys = [key_of(tensor, 0) for tensor in range(200)]
    assert Counter(map(Placement(2, 3).server_of, keys)) == {0: 80, 1: 40, 2: 80}


def test_mixed_mode_gives_the_dedicated_servers_their_share():
    servers = Counter(map(Placement(4, 6, "built_in", buckets=101).server_of, range(20_000)))
    assert (servers[0] + servers[1]) / 20_000 == pytest.approx(2 * 2 * 3 / (4 * 6 - 4), abs=0.02)
    assert len(servers) == 6


@pytest.mark.parametrize(
    "variables",
    [{"BYTEPS_ENABLE_MIXED_MODE": 1}, {"BYTEPS_ORDERED_HOSTS": "127.0.0.2:1,127.0.0.1"}],
    ids=["mixed", "ordered"],
)
def test_servers_are_numbered_by_host(cluster, variables):
    cluster.variables |= {
        "DMLC_NUM_WORKER": 1,
        "DMLC_NUM_SERVER": 2,
        "BYTEPS_FORCE_DISTRIBUTED": 1,
        **variables,
    }
    cluster.server(BYTEPS_LOG_LEVEL="INFO")
    cluster.server(BYTEPS_LOG_LEVEL="INFO", DMLC_NODE_HOST="127.0.0.2", DMLC_PORT=cluster.port)
    cluster.scheduler()
    cluster.worker(0, "push_pull('a', [1])")
    shared, alone, *_ = cluster.all_succeed()
    assert (
        f"server 0] Listening on tcp://127.0.0.2:{cluster.port}" in alone and "server 1] Listening" in shared
    )


def test_an_asynchronous_total_starts_from_worker_0_without_waiting_for_it():
    rounds = Rounds(workers=2)

    def push(worker, kind, *values):
        values = np.array(values, np.float32)
        ((answer, _),) = rounds.push(worker, Packet(kind, 0, 0, values.dtype, 2, values=values))()
        return answer.values.tolist()

    push(1, Kind.SEED, 5, 7)
    assert push(1, Kind.ADD, 1, 1) == [6, 8]
    push(0, Kind.SEED, 5, 100)
    assert push(0, Kind.ADD, 2, 2) == [8, 103]


VALUES = np.random.default_rng(0).standard_normal(1001).astype(np.float32)


def round_trip(compressor, values=VALUES, round=0):
    payload = compressor.pack(values, 0, round, sender=1)
    assert payload.nbytes == compressor.payload_bytes(values.size)
    return compressor.expand(payload, values.size, 0, round)


def test_onebit_topk_and_randomk_keep_what_they_should():
    np.testing.assert_array_equal(round_trip(Compressor("onebit")), np.sign(VALUES))
    scaled = round_trip(Compressor("onebit", scaling=True))
    np.testing.assert_allclose(scaled, np.sign(VALUES) * np.abs(VALUES).mean())
    for k in (10, 0.01):
        largest = np.where(np.abs(VALUES) >= np.sort(np.abs(VALUES))[-10], VALUES, 0)
        np.testing.assert_array_equal(round_trip(Compressor("topk", k)), largest)
    np.testing.assert_array_equal(round_trip(Compressor("topk", 10**6)), VALUES)
    first, second = (round_trip(Compressor("randomk", 100), round=round) for round in range(2))
    assert np.count_nonzero(first) == 100 and (first == VALUES)[first != 0].all() and (first != second).any()


@pytest.mark.parametrize("normalize", ["max", "l2"])
@pytest.mark.parametrize(
    ("partition", "levels"), [("linear", [0, 1, 2, 3, 4]), ("natural", [0, 0.5, 1, 2, 4])]
)
def test_dithering_rounds_to_its_levels_without_bias(partition, levels, normalize):
    values, compressor = VALUES[:20], Compressor("dithering", 4, partition=partition, normalize=normalize)
    norm = np.abs(values).max() if normalize == "max" else np.linalg.norm(values)
    draws = np.array([round_trip(compressor, values, round) for round in range(600)])
    assert set(np.round(np.abs(draws) / norm * 4, 3).flat) <= set(levels)
    np.testing.assert_allclose(draws.mean(0), values, atol=0.04 * norm)
    assert not round_trip(compressor, values * 0).any()


def test_error_feedback_loses_nothing_across_a_change_of_learning_rate():
    compressor, feedback = Compressor("topk", 0.25, ef="vanilla"), ErrorFeedback(0, 1)
    sent = [(VALUES, 1.0), *[(VALUES * 0, 0.1)] * 4]
    steps = [
        rate * compressor.expand(feedback.pack(compressor, values, round, rate), values.size, 0, round)
        for round, (values, rate) in enumerate(sent)
    ]
    np.testing.assert_allclose(sum(steps), VALUES, rtol=1e-6)


def test_the_largest_compressed_part_survives_encryption(cluster):
    """ZeroMQ's limit on a frame counts the cipher's own bytes, and a longer one ends the connection."""
    code = """
        result = push_pull("w", np.ones(2**16, np.float16), compressor=Compressor("topk", 2**16))
        assert (result == 2).all()
    """
    cluster.whole(code, BYTEPS_PARTITION_BYTES=2**17, LOCALNEURON_PS_ENCRYPT=1)
    cluster.all_succeed()


def test_the_server_expands_adds_and_compresses_again(cluster):
    code = """
        def top(values):
            return np.where(np.abs(values) >= np.sort(np.abs(values))[-50], values, 0)

        both = [np.random.default_rng(r).standard_normal(20_000, np.float32) for r in range(2)]
        result = push_pull("big", both[rank], compressor=Compressor("topk", 50))
        assert np.array_equal(result, top(top(both[0]) + top(both[1])))
        small = push_pull("small", both[rank][:100], compressor=Compressor("topk", 50))
        assert np.array_equal(small, (both[0] + both[1])[:100])
    """
    server = cluster.whole(code, BYTEPS_LOG_LEVEL="INFO", BYTEPS_THREADPOOL_SIZE=2)[1]
    cluster.all_succeed()
    assert f"Received {2 * (50 * 8 + 100 * 4)} bytes" in server.output


def test_logs_samples_and_the_timeline(cluster):
    code = """
        bps.declare("other")
        for step in range(5):
            push_pull("w", np.arange(3000.0) + step, divisor=4)
    """
    variables = {
        "BYTEPS_PARTITION_BYTES": 16384,
        "BYTEPS_LOG_HIDE_TIME": 1,
        "BYTEPS_DEBUG_SAMPLE_TENSOR": 65537,
        "BYTEPS_SERVER_DEBUG": 1,
        "BYTEPS_SERVER_DEBUG_KEY": 65536,
        "PS_VERBOSE": 1,
        "DMLC_ENABLE_RDMA": 1,
        "BYTEPS_TRACE_ON": 1,
        "BYTEPS_TRACE_START_STEP": 2,
        "BYTEPS_TRACE_END_STEP": 4,
    }
    output = cluster.ps("--local-size 2", code, **variables).succeeds()
    for stage, factor in (("COPYD2H", 1), ("REDUCE", 2), ("PULL", 4), ("BROADCAST", 1)):
        values = f"first {2048.0 * factor}, last {2999.0 * factor}"
        assert f"[BytePS DEBUG rank 1] Sample of key 65537 (w) after {stage}: {values}" in output
    assert "Pull by worker 1: RESULT key 65536, round 0, 16384 bytes, first 0.0, last 8188.0" in output
    assert "scheduler] Connected: worker 1" in output and "Received" not in output
    assert output.count("DMLC_ENABLE_RDMA has no effect") == 1
    assert len(list((cluster.folder / "trace").rglob("comm.json"))) == 4
    timeline = json.loads((cluster.folder / "trace/1/comm.json").read_text())
    events = timeline["traceEvents"]
    assert timeline["displayTimeUnit"] == "ms"
    assert {(e["ph"], e["cat"], e["pid"], e["args"]["name"]) for e in events} == {
        ("X", "Comm", *["Comm.byteps.w"] * 2)
    }
    counts = Counter((event["name"], event["tid"]) for event in events)
    assert counts["Comm.byteps.w", "total"] == counts["Comm.byteps.w.PULL", "65537"] == 3
    totals = [(e["ts"], e["ts"] + e["dur"]) for e in events if e["tid"] == "total"]
    assert all(any(start <= e["ts"] <= e["ts"] + e["dur"] <= end for start, end in totals) for e in events)


def test_speed_samples(cluster):
    code = """
        from localneuron.libraries.byteps.worker import observer

        assert bps.get_pushpull_speed() == (0, -5.0)
        observer._SPEED_SECONDS = 0.1
        push_pull("w", np.ones(1_000_000))
        time.sleep(0.1)
        bps.engine().observer.tick()
        when, speed = bps.get_pushpull_speed()
        print("sampled", abs(when / 1000 - time.time()) < 60 and 0 < speed <= 80)
    """
    assert "sampled True" in cluster.worker(0, code, DMLC_NUM_WORKER=1).succeeds()
    assert "sampled False" in cluster.worker(0, code, DMLC_NUM_WORKER=1, BYTEPS_TELEMETRY_ON=0).succeeds()
