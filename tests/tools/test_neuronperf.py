import csv
import json
import os
import re
from pathlib import Path

import pytest
import torch

import localneuron
import neuronperf as npf
import neuronperf.torch
from localneuron.errors import DeviceWarning, InputError
from support import ROOT

X = torch.ones(8, 256)
HERE = {"multiprocess": False, "verbosity": 0}


def test_compile_then_benchmark_an_index(capsys):
    model, inputs = torch.nn.Linear(256, 512), [torch.ones(1, 256), X]
    index = npf.torch.compile(model, inputs, batch_sizes=[1, 8], pipeline_sizes=[1, 2], model_name="=lin")
    assert [c["batch_size"] for c in npf.model_index.load(index)["model_configs"]] == [1, 8]
    reports = npf.torch.benchmark(index, inputs, [1, 8], max_infers=20, **HERE)
    tried = [(r["batch_size"], r["n_models"], r["workers_per_model"]) for r in reports]
    assert tried == [(b, n, w) for b in (1, 8) for n in (1, 2) for w in (1, 2)]
    assert [r["total_infs"] for r in reports] == [20 * b * n * w for b, n, w in tried]
    assert all(r["status"] == "finished" and 0 < r["latency_ms_p0"] <= r["latency_ms_p100"] for r in reports)

    predicted = localneuron.predict(model, X)
    assert reports[4]["predicted_latency_ms"] == pytest.approx(predicted.latency_ms, abs=1e-3)
    assert reports[7]["predicted_throughput"] == pytest.approx(predicted.throughput, rel=1e-3)
    assert reports[7]["predicted_cost_per_1m_inf"] == pytest.approx(predicted.cost_per_million, rel=1e-2)

    npf.print_reports(reports)
    assert capsys.readouterr().out.split()[:3] == ["throughput_avg", "latency_ms_p50", "latency_ms_p99"]
    with open(npf.write_csv(reports)) as file:
        rows = list(csv.DictReader(file))
    assert [(row["model_name"], row["measured_on"]) for row in rows] == [("'=lin", "host")] * 8
    assert json.loads(Path(npf.write_json(reports[0])).read_text()) == reports[:1]


def test_each_copy_is_a_process_on_its_own_core():
    def note(number, config, model):
        Path(f"copy-{number}").write_text(f"{os.environ['NEURON_RT_VISIBLE_CORES']} {os.getpid()}")

    index = npf.torch.compile(torch.nn.Linear(256, 4), X, 8)
    (report,) = npf.torch.benchmark(index, X, 8, 0.2, 2, workers_per_model=1, setup_fn=note)
    (first, one), (second, other) = (Path(f"copy-{number}").read_text().split() for number in range(2))
    assert (first, second) == ("0", "1") and len({one, other, str(os.getpid())}) == 3
    assert report["status"] == "finished" and report["predicted_throughput"] > 0


def test_a_caller_that_holds_the_cores_is_warned(ranker, traced):
    with pytest.warns(DeviceWarning, match="holds NeuronCores"):
        (report,) = npf.torch.benchmark(ranker / "model.pt", X, n_models=1, workers_per_model=1, max_infers=2)
    assert report["total_infs"] == 2


def test_a_loader_of_ones_own_as_in_the_manual(ranker):
    outputs = []

    def env_setup_fn(*_):
        del os.environ["NEURON_RT_VISIBLE_CORES"]

    def load_fn(path, **kwargs):
        model = torch.jit.load(ranker / "model.pt")
        return lambda *inputs: model(inputs[0]["ids"])

    (report,) = npf.benchmark(
        load_fn,
        "",
        [["text"]],
        batch_sizes=1,
        n_models=1,
        max_infers=5,
        max_duration=0,
        workers_per_model=1,
        env_setup_fn=env_setup_fn,
        preprocess_fn=lambda texts: [{"ids": X * len(text)} for text in texts],
        postprocess_fn=outputs.append,
        multiprocessing=False,
    )
    assert report["total_infs"] == 5 and report["latency_ms_avg"] > 0 and outputs[-1].shape == (8, 4)


def test_a_class_runs_on_the_cpu_and_a_failure_is_reported():
    class Doubler:
        def __call__(self, x):
            return x * 2

    options = {"max_infers": 3, "workers_per_model": 1, "return_timers": True, "verbosity": 0}
    (report,) = npf.get_reports(npf.cpu.benchmark(Doubler, (1,), **options))
    assert (report["device_type"], report["total_infs"], report["predicted_throughput"]) == ("cpu", 3, None)
    (report,) = npf.get_reports(npf.cpu.benchmark(Doubler, (1, 2), **options))
    assert report["status"] == "error" and "TypeError" in report["error"]


def test_evaluate_agrees_with_counting_by_hand(ranker, traced):
    torch.manual_seed(0)
    inputs = torch.randn(5, 8, 256)
    scores = torch.stack([traced(x) for x in inputs])
    # A quarter of the targets are the class that the model likes least.
    targets = torch.cat([scores.argmin(-1)[:, :2], scores.argmax(-1)[:, 2:]], 1)
    npf.register_metric_from_existing("topk", "top4", k=4)
    rows = list(zip(inputs, targets, strict=True))
    (report,) = npf.torch.evaluate(ranker / "model.pt", rows, ["accuracy", "top4"], batch_sizes=8, **HERE)
    assert (report["accuracy"], report["top4"], report["total_infs"]) == (0.75, 1.0, 40)

    rows = [([0.9, 0.8, 0.7, 0.1, 0.2], [1, 0, 0, 1, 0])]
    names = ["precision", "recall", "F1", "mean_absolute_error"]
    (report,) = npf.benchmark(lambda _: list, "", rows, duration=0, eval_metrics=names, **HERE)
    assert [report[name] for name in names] == pytest.approx([1 / 3, 1 / 2, 0.4, 0.54])


def test_the_guides_example_runs(capsys):
    exec(re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "tools.md").read_text())[1], {})
    assert "predicted_throughput" in capsys.readouterr().out


def test_indexes_move_with_their_models():
    for name in "ab":
        Path(f"{name}.pt").write_text(name)
    both = npf.model_index.append(
        npf.model_index.create("a.pt"), npf.model_index.create("b.pt", batch_size=4)
    )
    moved = npf.model_index.move(npf.model_index.save(both, "old.json"), "new/index.json", "new/models")
    (config,) = npf.model_index.filter(moved, batch_size=4)["model_configs"]
    assert Path(config["filename"]).read_text() == "b" and not list(Path().glob("*.*"))
    npf.model_index.delete(moved)
    assert not list(Path("new").rglob("*.*"))


def test_the_first_index_format_still_opens_and_a_later_one_is_refused():
    golden = ROOT / "tests/golden/model_index_1.json"
    index = npf.model_index.load(golden)
    assert [(c["filename"], c["batch_size"], c["performance_level"]) for c in index["model_configs"]] == [
        (str(golden.parent / "models/ranker_b1.pt"), 1, 3),
        (str(golden.parent / "models/ranker_b8.pt"), 8, 0),
    ]
    saved = Path(npf.model_index.save(index))
    saved.write_text(saved.read_text().replace('"localneuron_format": 1', '"localneuron_format": 2'))
    with pytest.raises(InputError, match="it has format 2, and this version reads format 1"):
        npf.model_index.load(saved)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_sizes": [1, 8]}, "1 examples for the batch sizes"),
        ({"n_models": 3}, "from 1 to 2"),
        ({"eval_metrics": ["bleu"]}, "Unknown metric"),
    ],
)
def test_bad_arguments_are_named(ranker, options, cause):
    with pytest.raises(InputError, match=cause):
        npf.torch.benchmark(ranker / "model.pt", X, **options)
