"""Processes that share a cache, and die or run out of room while they do."""

import errno
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import libneuronxla
from cache.jobs import compiler, entries, files_in, module
from localneuron.errors import HostError
from support import command


def compile_here(size):
    return libneuronxla.neuron_xla_compile(module(size), [], "stablehlo")


@pytest.fixture
def start():
    started = []
    yield lambda *sizes, **keywords: started.append(compiler(*sizes, **keywords)) or started[-1]
    for process in started:
        process.kill()
        process.wait()


def compiling(process):
    assert process.stdout.readline() == "compiling\n"
    return process


def waiting(process):
    assert any("Another process must be compiling" in line for line in process.stderr)
    return process


def test_each_graph_is_compiled_once_however_many_want_it(cache, start, scale):
    shared, count = list(range(1, 1 + 8 * scale)), 5 * scale
    processes = [start(*shared, 100 + number) for number in range(count)]
    for process in processes:
        process.stdin.close()
    with ThreadPoolExecutor(count) as pool:  # A process whose log is not read would stop, holding a lock.
        pool.map(lambda process: process.stderr.read(), processes)
        lines = [process.stdout.read().split() for process in processes]
    assert [process.wait() for process in processes] == [0] * count
    assert sum(each.count("compiling") for each in lines) == len(entries(cache)) == len(shared) + count
    assert len({tuple(line for line in each if line != "compiling")[:-1] for each in lines}) == 1
    assert not [name for name in files_in(cache) if name.endswith((".lock", ".partial"))]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=lambda ending: ending.name)
def test_a_waiting_process_continues_when_the_lock_holder_ends(cache, start, ending):
    owner = compiling(start(3))
    waiter = waiting(start(3))
    assert not list(cache.rglob("model.done"))
    owner.send_signal(ending)
    waiter.stdin.close()
    assert ("has died; taking over" in waiter.stderr.read()) == (ending == signal.SIGKILL)
    assert waiter.wait() == 0 and owner.wait() != 0
    assert "model.done" in (names := os.listdir(entries(cache)[0])) and "model.log" not in names


def test_waiting_for_a_stuck_lock_holder_times_out(start, monkeypatch, capfd):
    compiling(start(3))
    monkeypatch.setattr("localneuron.compiler.cache.lookup.PATIENCE_SECONDS", 0.2)
    assert compile_here(3)
    assert "seems stuck; taking over" in capfd.readouterr().err


def test_a_file_system_without_locks_still_caches(monkeypatch, lookups):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    assert compile_here(3) == compile_here(3) and lookups[-1].is_hit


def test_scan_sees_a_lock_and_clear_locks_frees_its_waiter(start):
    compiling(start(3))
    waiter = waiting(start(3))
    assert "locked[1]" in command("neuron_parallel_compile", "--command", "scan").stdout
    assert "Cleanup locks done." in command("neuron_parallel_compile", "--command", "clear-locks").stdout
    waiter.stdin.close()
    assert waiter.wait(60) == 0


def test_clean_during_a_compile_harms_neither_it_nor_the_next(start, lookups, scale):
    owners = [compiling(start(3 + number)) for number in range(scale)]
    assert command("neuron_parallel_compile", "--command", "clean").returncode == 0
    for owner in owners:
        owner.stdin.close()
    assert [owner.wait() for owner in owners] == [0] * scale
    assert compile_here(3) == compile_here(3) and lookups[-1].is_hit


def test_a_full_disk_is_named_and_neither_cached_nor_harmful(cache, start, scale):
    for number in range(scale):
        compile_here(20 + number)
    before = files_in(cache)
    # Room for the graph, but not for its NEFF.
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"
    processes = [start(3, setup=full) for _ in range(scale)]
    for process in processes:
        process.stdin.close()
    for process in processes:
        assert f"Cannot use the compile cache at {cache}" in process.stderr.read() and process.wait()
    after = files_in(cache)
    assert before.items() < after.items()
    assert not [
        name for name in after.keys() - before if name.endswith((".log", ".done", ".partial", ".lock"))
    ]
    assert compile_here(3)


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_a_read_only_cache_serves_hits_and_names_itself_on_a_miss(cache):
    neff = compile_here(2)
    folders = [cache, *cache.glob("*"), *entries(cache)]
    try:
        for folder in folders:
            folder.chmod(0o555)
        assert compile_here(2) == neff
        with pytest.raises(HostError, match=f"compile cache at {cache}(.|\n)*Permission denied"):
            compile_here(3)
    finally:
        for folder in folders:
            folder.chmod(0o755)
