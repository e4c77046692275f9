import csv
import gc
import os
import random
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from localneuron.device import ledger
from localneuron.device.ledger import Category
from localneuron.simulations import current_simulation
from localneuron.status import NrtError, Status

MiB, GiB = 2**20, 2**30
FIXED = 96 * MiB
TENSORS, CONSTANTS, SCRATCHPAD = Category.TENSORS, Category.CONSTANTS, Category.SCRATCHPAD


@pytest.mark.parametrize(
    ("name", "lnc", "room"),
    [
        ("inf1.xlarge", 1, 8 * GiB - 4 * FIXED),
        ("inf2.xlarge", 1, 16 * GiB - FIXED),
        ("trn1.32xlarge", 1, 16 * GiB - FIXED),
        ("trn2.48xlarge", 2, 24 * GiB - 2 * FIXED),
        ("trn2.48xlarge", 1, 24 * GiB - 2 * FIXED),
    ],
)
def test_the_boundary_is_exact_and_freed_memory_is_used_again(env, name, lnc, room):
    env(LOCALNEURON_INSTANCE=name, NEURON_LOGICAL_NC_CONFIG=lnc)
    core = current_simulation().acquire_cores()[-1]
    assert ledger.usage(core)[Category.MODEL_CODE] == lnc * FIXED
    for _ in range(2):
        with pytest.raises(NrtError, match=f"Failed to alloc DEVICE memory: {room + 1}"):
            ledger.book(core, "tensor", {TENSORS: room + 1})
        booking = ledger.book(core, "tensor", {TENSORS: room})
        assert ledger.free_bytes(core) == 0
        booking.release()
        booking.release()
        assert ledger.free_bytes(core) == room


def test_the_out_of_memory_report(tmp_path, capsys):
    core = current_simulation().acquire_cores()[1]
    ledger.book(core, "encoder", {CONSTANTS: 13 * GiB, SCRATCHPAD: 512 * MiB}, model_id=1001)
    before = ledger.usage(core)
    with pytest.raises(NrtError) as caught:
        ledger.book(core, "decoder", {CONSTANTS: GiB, TENSORS: 4 * GiB}, model_id=1002)

    assert caught.value.status == Status.RESOURCE == 4
    assert str(caught.value).startswith(f"Failed to alloc DEVICE memory: {4 * GiB}\n")
    assert f"decoder needs a predicted {5 * GiB:,} bytes" in caught.value.cause
    assert ledger.usage(core) == before
    logged = " ".join(capsys.readouterr().err.split())
    assert (
        "TDRV:log_dev_mem Failed to allocate 4.000GB (alignment: none, usage: tensors) on ND 0:NC 1" in logged
    )
    assert "| TOTAL | Model Code | Model Constants | Tensors | Shared Scratchpad |" in logged
    assert "NC 1 | 13.594GB | 96.000MB | 13.000GB | 0B | 512.000MB |" in logged
    assert "NEFF 1001 (encoder) | 13.500GB | 0B | 13.000GB |" in logged

    (path,) = tmp_path.glob("nrt_mem_log_device_0_*.csv")
    assert str(path) in logged
    rows = csv.DictReader(path.read_text().splitlines())
    assert [(row["action"], row["category"], int(row["bytes"]), row["model_id"]) for row in rows] == [
        ("alloc", "constants", 13 * GiB, "1001"),
        ("alloc", "scratchpad", 512 * MiB, "1001"),
        ("failed", "tensors", 4 * GiB, "1002"),
    ]


@pytest.mark.parametrize(("entries", "expected"), [(0, []), (4, ["free 9", "alloc 10", "free 10", "failed"])])
def test_the_allocation_log_keeps_the_latest_entries(env, tmp_path, entries, expected):
    env(NEURON_RT_DEBUG_MEMLOG_MAX_SIZE=entries)
    core = current_simulation().acquire_cores()[0]
    for size in range(1, 11):
        ledger.book(core, "tensor", {TENSORS: size}).release()
    with pytest.raises(NrtError):
        ledger.book(core, "tensor", {TENSORS: 2**80})
    rows = [row for path in tmp_path.glob("*.csv") for row in csv.DictReader(path.read_text().splitlines())]
    assert [
        r["action"] if r["action"] == "failed" else f"{r['action']} {r['bytes']}" for r in rows
    ] == expected


def test_the_scratchpad_is_the_largest_that_a_loaded_model_needs():
    core = current_simulation().acquire_cores()[0]
    bookings = [ledger.book(core, "model", {SCRATCHPAD: size * GiB}) for size in (10, 10, 7)]
    for booking, left in zip(bookings, (10, 7, 0), strict=True):
        booking.release()
        assert ledger.usage(core)[SCRATCHPAD] == left * GiB


def test_shared_weights_count_once_until_the_last_replica_goes(env):
    env(LOCALNEURON_INSTANCE="inf1.xlarge")
    owned = current_simulation().acquire_cores()
    room = ledger.free_bytes(owned[0])
    sizes = {CONSTANTS: 5 * GiB, SCRATCHPAD: MiB}
    replicas = [ledger.book(core, "model", sizes, shared_key="weights") for core in owned]
    for left, replica in zip((4, 3, 2, 1), replicas, strict=True):
        assert ledger.free_bytes(owned[0]) == room - 5 * GiB - left * MiB
        assert ledger.usage(replica.core)[CONSTANTS] == 5 * GiB
        replica.release()
    assert ledger.free_bytes(owned[0]) == room


def test_weights_are_not_shared_between_banks():
    for core in current_simulation().acquire_cores():
        ledger.book(core, "model", {CONSTANTS: GiB}, shared_key="weights")
        assert ledger.usage(core)[CONSTANTS] == GiB


def test_random_bookings_agree_with_a_recount(env):
    env(LOCALNEURON_INSTANCE="inf1.xlarge")
    owned, rng, live = current_simulation().acquire_cores(), random.Random(0), []
    room = ledger.free_bytes(owned[0])
    for _ in range(1500):
        if live and rng.random() < 0.5:
            live.pop(rng.randrange(len(live)))[0].release()
        else:
            key = rng.choice([None, 1, 2])
            sizes = {CONSTANTS: key or rng.randrange(100), SCRATCHPAD: (key or rng.randrange(4)) * 1000}
            live.append((ledger.book(rng.choice(owned), "model", sizes, shared_key=key), key))
        weights = sum({key or booking: booking.sizes[CONSTANTS] for booking, key in live}.values())
        scratch = sum(max((b.sizes[SCRATCHPAD] for b, _ in live if b.core is c), default=0) for c in owned)
        assert ledger.free_bytes(owned[0]) == room - weights - scratch


def test_processes_on_one_bank_draw_on_the_same_memory(env, worker):
    env(LOCALNEURON_INSTANCE="trn2.48xlarge", NEURON_LOGICAL_NC_CONFIG=1, NEURON_RT_NUM_CORES=1)
    core, neighbour = current_simulation().acquire_cores()[0], worker()
    room = ledger.free_bytes(core)
    assert neighbour.ask(f"book({20 * GiB})") == "booked"
    assert ledger.free_bytes(core) == room - 20 * GiB
    assert ledger.published_usage(current_simulation().core_table)[1][TENSORS] == 20 * GiB
    with pytest.raises(NrtError):
        ledger.book(core, "tensor", {TENSORS: 4 * GiB})

    neighbour.kill()
    assert ledger.free_bytes(core) == room
    assert list(ledger.published_usage(current_simulation().core_table)) == [0]
    assert worker().ask("take()") == [1]
    assert ledger.free_bytes(core) == room


def test_racing_processes_never_overbook_a_bank(env, worker):
    env(LOCALNEURON_INSTANCE="inf1.xlarge", NEURON_RT_NUM_CORES=1)
    racers = [worker() for _ in range(4)]
    for racer in racers:
        racer.ask("take()")
    for racer in racers:
        racer.send(f"[book({4 * MiB}) for _ in range(10**6)]")
    assert all("Failed to alloc DEVICE memory" in racer.receive() for racer in racers)
    assert sum(racer.ask("len(kept)") for racer in racers) == (8 * GiB - 4 * FIXED) // (4 * MiB)


def test_a_damaged_record_counts_for_nothing_until_it_is_written_again(home, worker):
    holder = worker()
    holder.ask("book(1000)")
    path = home / "inf2.xlarge-node0" / "cores"
    path.write_bytes(path.read_bytes()[:4] + b"\xff" * 200)
    assert ledger.published_usage(current_simulation().core_table)[0][TENSORS] == 0
    holder.ask("book(1)")
    assert ledger.published_usage(current_simulation().core_table)[0][TENSORS] == 1001


def test_a_forked_child_cannot_change_its_parents_bookings(worker):
    parent = worker()
    parent.ask("book(1000)")
    assert parent.ask("os.waitpid(os.fork() or kept[0].release() or os._exit(0), 0)[1]") == 0
    assert ledger.published_usage(current_simulation().core_table)[0][TENSORS] == 1000


def test_releasing_the_cores_ends_their_bookings():
    old_core = current_simulation().acquire_cores()[0]
    old_booking = ledger.book(old_core, "tensor", {TENSORS: GiB})
    current_simulation().cores.release()
    ledger.book(current_simulation().acquire_cores()[0], "tensor", {TENSORS: 5})
    old_booking.release()
    assert ledger.published_usage(current_simulation().core_table)[0][TENSORS] == 5
    with pytest.raises(NrtError) as caught:
        ledger.book(old_core, "tensor", {TENSORS: 1})
    assert caught.value.status == Status.CLOSED


def test_a_negative_size_is_refused():
    with pytest.raises(ValueError, match="negative"):
        ledger.book(current_simulation().acquire_cores()[0], "tensor", {TENSORS: -1})


def test_finalizers_may_release_in_the_middle_of_a_booking():
    core = current_simulation().acquire_cores()[0]

    class Cycle:
        def __init__(self):
            self.me = self
            weakref.finalize(self, ledger.book(core, "tensor", {TENSORS: 1}).release)

    def churn(_):
        for _ in range(500):
            Cycle()

    thresholds = gc.get_threshold()
    gc.set_threshold(3)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(churn, range(4)))
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert ledger.published_usage(current_simulation().core_table)[0][TENSORS] == 0


def test_ten_thousand_cycles_keep_memory_and_files_flat(scale):
    core = current_simulation().acquire_cores()[0]

    def cycle(number):
        sizes = {CONSTANTS: number, SCRATCHPAD: number}
        ledger.book(core, f"model {number}", sizes, model_id=number, shared_key=number).release()

    cycle(1)
    files = len(os.listdir("/proc/self/fd"))
    tracemalloc.start()
    try:
        for number in range(10_000 * scale):
            cycle(number)
        grown, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert grown < 50_000
    assert len(os.listdir("/proc/self/fd")) <= files
