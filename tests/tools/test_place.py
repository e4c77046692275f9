"""`localneuron place`, and `neuron-gatherinfo.py`."""

import json
import tarfile
from pathlib import Path

import pytest

from localneuron.cli.main import main

JOB = """\
apiVersion: batch/v1
kind: Job
metadata: {name: pretrain}
spec:
  template:
    spec:
      nodeSelector:
        node.kubernetes.io/instance-type: trn1.32xlarge
      containers:
        - name: trainer
          env: [{name: NEURON_RT_NUM_CORES, value: "16"}]
          resources:
            limits: {aws.amazon.com/neuron: "4", memory: 64Gi}
        - name: judge
          resources:
            limits: {aws.amazon.com/neuroncore: 1, cpu: 500m}
"""


@pytest.fixture
def place(capsys, monkeypatch):
    monkeypatch.setattr("warnings.formatwarning", None)  # The command sets its own.
    return lambda line: (main(["place", *line.split()]), "".join(capsys.readouterr()))


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        (
            "trn1.32xlarge --devices 7",
            1,
            "trn1.32xlarge does not support requests for device: 7. Please request",
        ),
        ("trn1.32xlarge --devices 4 --busy 1", 0, "devices 4-7; cores 8-15"),
        ("trn1.32xlarge --devices 8 --busy 0,15", 1, "No contiguous set"),
        ("trn1.32xlarge --cores 32", 0, "devices 0-15"),
        ("trn1.32xlarge --cores 3", 1, "requests for core: 3"),
        ("inf2.48xlarge --devices 3 --busy 1-9", 0, "devices 0, 10-11"),
        ("inf2.24xlarge --devices 2 --busy 1-4", 1, "No contiguous set"),
        ("inf1.6xlarge --cores 5", 0, "devices 0-1; cores 0-4"),
        ("inf2.xlarge --devices 2", 1, "Insufficient aws.amazon.com/neuron"),
        ("trn1.32xl --devices 1", 2, "Did you mean trn1.32xlarge"),
    ],
)
def test_requests(place, line, status, text):
    ended, output = place(f"--instance {line}")
    assert ended == status and text in output


def test_a_jobs_containers_share_the_node_that_it_selects(place):
    Path("job.yaml").write_text(f"kind: Service\n---\n{JOB}")
    (verdict,) = json.loads(place("job.yaml --json")[1])
    assert (verdict["pod"], verdict["devices"]) == ("pretrain", {"trainer": [0, 1, 2, 3], "judge": [4]})
    assert "NEURON_RT_NUM_CORES=16: the container has 8 cores" in verdict["warnings"][0]
    assert "selects only trn1.32xlarge" in place("job.yaml --instance inf2.xlarge")[1]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("64Gi", "1Ti", "Insufficient memory"),
        ('"4"', "0.5", "whole number"),
        ('"4"', "four", "no quantity"),
        ("limits: {aws.amazon.com/neuroncore", "requests: {aws.amazon.com/neuroncore", "needs a limit"),
        ("neuroncore", "neuron-core", "no node offers"),
        ("cpu: 500m", "cpu: 1, cpu: 2", "given twice"),
        ("containers", "container", "holds no pod"),
        ("{name: pretrain}", "{name: pretrain", "line 4"),
    ],
)
def test_mistakes_are_named(place, old, new, cause):
    Path("job.yaml").write_text(JOB.replace(old, new))
    status, output = place("job.yaml")
    assert status and cause in output


def test_gatherinfo_takes_model_data_only_when_asked(tool):
    Path("work").mkdir()
    for name in ("work/log-neuron-cc.txt", "work/graph.neff", "compile.out"):
        Path(name).write_text(name)

    def gathered(folder, *options):
        tool(f"neuron-gatherinfo.py -o {folder} -s compile.out -c work", *options)
        with tarfile.open(f"{folder}/neuron-gatherinfo.tar.gz") as archive:
            return {Path(name).name for name in archive.getnames()}

    plain = gathered("plain")
    assert {"log-neuron-cc.txt", "compile.out", "report-lscpu.txt"} <= plain
    assert gathered("work/inside", "--modeldata") - plain == {"graph.neff"}
    assert "inf2.xlarge" in Path("plain/neuron-gatherinfo/report-neuron-ls.txt").read_text()
    assert "exists" in tool("neuron-gatherinfo.py -o plain -s compile.out", status=2)
