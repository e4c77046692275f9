"""Jobs of several ranks follow one CPU process that trains on the joined batch."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

from distributed.launch import PROGRAMS, QUIET, forked, free_port, succeeded, torchrun, torchrun_words
from distributed.programs import train
from support import ROOT, command
from torch_xla.distributed.fsdp import consolidate_sharded_model_checkpoints

TORCHRUN = str(Path(sys.executable).with_name("torchrun"))


@cache
def on_the_cpu():
    model, losses = train.new_model(), []
    optimizer = torch.optim.AdamW(model.parameters(), **train.ADAM)
    for inputs, labels in zip(*(each.split(train.BATCH) for each in train.examples()), strict=True):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(inputs), labels))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), train.MAX_NORM)
        optimizer.step()
    return [loss.item() for loss in losses], model.state_dict()


def assert_follows_the_cpu(folder, way, ranks):
    losses, weights = on_the_cpu()
    for rank in range(ranks):
        saved = torch.load(folder / f"{way}-rank-{rank}.pth")
        state = {key.removeprefix("module."): value for key, value in saved["model"].items()}
        if way.startswith("fsdp"):
            state = consolidate_sharded_model_checkpoints(f"{folder}/{way}", "-rank-*.pth")[0]
        assert saved["losses"] == pytest.approx(losses, abs=1e-5)
        torch.testing.assert_close(state, weights, rtol=1e-4, atol=1e-4)


def counts_in(result):
    return tuple(map(int, re.search(r"graphs (\d+) compiles (\d+) builds (\d+)", result.stdout).groups()))


@pytest.mark.exhaustive
def test_after_a_precompile_two_ranks_under_torchrun_compile_nothing(tmp_path):
    variables = QUIET | {
        "NEURON_COMPILE_CACHE_URL": str(tmp_path / "cache"),
        "PATH": f"{Path(TORCHRUN).parent}{os.pathsep}{os.environ['PATH']}",
    }
    words = torchrun_words(2, "train.py", tmp_path, "plain", "zero")
    trial = succeeded(command("neuron_parallel_compile", *words, **variables))
    result = succeeded(torchrun(2, "train.py", tmp_path, "plain", "zero", **variables))
    graphs, compiles, builds = counts_in(result)
    assert (compiles, builds) == (0, 0) and f"Total graphs: {graphs}\n" in trial.stdout
    for way in ("plain", "zero"):
        assert_follows_the_cpu(tmp_path, way, 2)


@pytest.mark.exhaustive
def test_eight_ranks_compile_each_graph_once(tmp_path):
    cache = str(tmp_path / "cache")
    result = succeeded(forked(8, "train.py", tmp_path, "plain", "zero", NEURON_COMPILE_CACHE_URL=cache))
    graphs, compiles, _ = counts_in(result)
    assert compiles == graphs <= 8
    for way in ("plain", "zero"):
        assert_follows_the_cpu(tmp_path, way, 8)


@pytest.mark.exhaustive
def test_ddp_and_fsdp_train_with_a_warning(tmp_path):
    ways = "ddp", "fsdp", "fsdp-flat"
    result = succeeded(forked(2, "train.py", tmp_path, *ways))
    assert "does not support DistributedDataParallel" in result.stderr
    assert "does not support FSDP" in result.stderr
    for way in ways:
        assert_follows_the_cpu(tmp_path, way, 2)


@pytest.mark.exhaustive
def test_thirty_two_ranks(tmp_path):
    succeeded(torchrun(32, "train.py", tmp_path, "plain"))
    assert_follows_the_cpu(tmp_path, "plain", 32)


@pytest.fixture
def hosts():
    """For each of two nodes, the words that run a command on it; and the address of the first."""
    names = [f"ln{os.getpid()}{side}" for side in "ab"]

    def ip(words):
        return subprocess.run(["ip", *words.split()], capture_output=True).returncode == 0

    script = [
        *(f"netns add {name}" for name in names),
        f"-n {names[0]} link add link0 type veth peer name link0 netns {names[1]}",
        *(f"-n {name} address add 192.0.2.{i}/24 dev link0" for i, name in enumerate(names, 1)),
        *(f"-n {name} link set {link} up" for name in names for link in ("lo", "link0")),
    ]
    has_namespaces = shutil.which("ip") and all(map(ip, script))
    yield (
        ([["ip", "netns", "exec", name] for name in names], "192.0.2.1")
        if has_namespaces
        else ([[], []], "127.0.0.1")
    )
    for name in names if shutil.which("ip") else ():
        ip(f"netns delete {name}")


def test_two_nodes_of_two_ranks_train_together(hosts, tmp_path):
    """In network namespaces where the host allows it. Both take cores 0 and 1, each of its own instance."""
    (prefixes, address), port = hosts, free_port()

    def node(number):
        shape = ["--nnodes=2", "--nproc_per_node=2", f"--node_rank={number}"]
        words = [TORCHRUN, *shape, f"--master_addr={address}", f"--master_port={port}"]
        variables = {**os.environ, **QUIET, "LOCALNEURON_HOME": str(tmp_path / "home")}
        words = [*prefixes[number], *words, PROGRAMS / "train.py", tmp_path, "plain"]
        return subprocess.run(words, env=variables, capture_output=True, text=True, timeout=300)

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(node, range(2)):
            assert "This node has 2 of the 32 workers" in succeeded(result).stderr
    assert_follows_the_cpu(tmp_path, "plain", 4)


def test_the_guides_example_runs(tmp_path):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "distributed.md").read_text())
    (tmp_path / "example.py").write_text(code)
    assert float(succeeded(torchrun(2, tmp_path / "example.py")).stdout.removeprefix("mean loss")) < 1e-3
