"""The `neuron` process group, in real jobs. Each job makes many checks, since starting one is slow."""

import json
import os
import re
import sys
from functools import cache
from pathlib import Path

import pytest

from distributed.launch import succeeded, torchrun, torchrun_words
from support import command

JOBS = Path(__file__).with_name("jobs")
NATIVE = {"LOCALNEURON_RELEASE": "2.33", "NEURON_CC_FLAGS": ""}


def run_checks(ranks, name, *chosen, **variables):
    result = succeeded(torchrun(ranks, JOBS / name, *chosen, **NATIVE, **variables))
    declared = re.findall(r"^def (check_\w+)", (JOBS / name).read_text(), re.MULTILINE)
    assert re.findall(r"^check_\w+", result.stdout, re.MULTILINE) == (list(chosen) or declared)


def test_every_call_on_four_ranks():
    run_checks(4, "collectives.py", NEURON_RT_VISIBLE_CORES="4-11")


def test_parallel_training_follows_the_cpu(tmp_path):
    run_checks(2, "training.py", CHECKPOINT=str(tmp_path))


MISTAKES = {
    "other_shapes": ["mismatched collectives", "all_reduce(SUM) of f32[4]", "all_reduce(SUM) of f32[5]"],
    "other_calls": ["rank 0: waiting in all_reduce", "rank 1: waiting in broadcast"],
    "other_roots": ["broadcast(root 0)", "broadcast(root 1)"],
    "other_splits": ["rank 0 expects 2 elements from rank 1, which sends 1"],
    "other_sizes_sent": ["send of f32[4] to rank 1", "recv of f32[3] from rank 0"],
    "both_send_first": ["rank 0: waiting in send", "rank 1: waiting in send", "batch_isend_irecv"],
    "unbatched": ["cannot start", "batch_isend_irecv"],
    "receive_and_collective": ["rank 0: waiting in all_reduce", "rank 1: waiting in recv"],
    "too_late": ["Neuron runtime should not be initialized before the init_process_group"],
}


def test_each_rank_is_told_why_the_job_cannot_go_on():
    result = succeeded(command("python", JOBS / "mistakes.py", "none", "one_leaves", *MISTAKES, **NATIVE))
    outcomes = json.loads(result.stdout)
    assert outcomes["none"] == [6, 6]
    assert "rank 1 never arrived at barrier" in outcomes["one_leaves"][0]
    assert "rank 1: exited" in outcomes["one_leaves"][0]
    for name, phrases in MISTAKES.items():
        for outcome in outcomes[name]:
            assert all(phrase in outcome for phrase in [*phrases, "mistakes.py:"]), outcome


def checked(folder, ranks, program, *arguments, dry=False):
    words = torchrun_words(ranks, JOBS / program, *arguments)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = "--json", folder / "report.json", *["--dry"] * dry
    result = command("localneuron", "check", *options, "--", *words, cwd=folder, PATH=path, **NATIVE)
    return result, json.loads((folder / "report.json").read_text())


def test_a_dry_run_of_64_ranks_starts_two(tmp_path):
    result, report = checked(tmp_path, 64, "large.py", 1, 1024, 128, "save", dry=True)
    assert report["outcome"] == "PASS", result.stdout + result.stderr[-4000:]
    assert sorted(re.findall(r"rank (\d+) counts 64 and 64", result.stdout)) == ["0", "63"]
    assert "leave out ranks 1-62" in result.stdout and not (tmp_path / "checkpoint").exists()
    assert report["instances"][0]["speed"]["cores"] == 64
    table = 128256 * 1024 * 2  # An embedding is whole while it is used, as is its gradient.
    assert [core["core"] for core in report["cores"]] == [0, 63]
    assert all(2 * table < core["peak_bytes"] < 10 * table for core in report["cores"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arguments", "words"),
    [((1, 1024, 128, "hang"), "rank 63 never arrived"), ((80, 8192, 2048, "fp32"), "does not fit")],
    ids=["hang", "70B in float32"],
)
def test_a_dry_run_of_64_ranks_fails(tmp_path, arguments, words):
    result, report = checked(tmp_path, 64, "large.py", *arguments, dry=True)
    assert report["outcome"] == "FAIL" and words in result.stdout.partition("localneuron check: ")[2]
    assert "crash" not in {finding["kind"] for finding in report["findings"]}


@cache
def on_the_cpu(library, folder):
    return trained(library, "ddp", folder / library, USE_TORCH_XLA="0", GLOO_SOCKET_IFNAME="lo")[2]


def trained(library, sharding, folder, **variables):
    result = succeeded(torchrun(2, JOBS / "hugging_face.py", library, sharding, folder, **variables))
    return json.loads(re.search(r"RESULT (.*)", result.stdout)[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("sharding", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("library", ["trainer", "accelerate"])
def test_hugging_face_follows_the_cpu(library, sharding, tmp_path, tmp_path_factory):
    device, kind, losses = trained(library, sharding, tmp_path, **NATIVE)
    assert (device, kind) == ("neuron", "MULTI_NEURON" if sharding == "ddp" else "FSDP")
    assert losses == pytest.approx(on_the_cpu(library, tmp_path_factory.getbasetemp()), abs=1e-3)
