"""What a report says of lines, graphs, requests and stand-ins, for jobs that run in this process."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import torch_neuronx
import torch_xla
import torch_xla.core.xla_model as xm
from localneuron.analysis.check import annotations, text
from localneuron.analysis.check.baseline import Baseline
from localneuron.analysis.check.finding import Finding
from localneuron.errors import DeviceWarning, InputError
from localneuron.simulations import current_simulation
from serving import llm

LIBRARY = """
def rank(x):
    return x.sort().values

def forward(layer, x):
    y = layer(x)
    assert y.sum().item() is not None
    assert x.sum().item() is not None
    return y
"""


@pytest.fixture(autouse=True)
def cores_of_its_own():
    yield
    current_simulation().cores.release()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("venv") / "site-packages" / "shelf" / "layers.py"
    path.parent.mkdir(parents=True)
    path.write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("layers", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def speed_of(report):
    return report["instances"][0]["speed"]


def test_a_finding_in_a_library_has_both_lines_and_a_fix_for_the_user(observed, library):
    def job():
        layer = nn.Linear(7, 7).to("xla")
        for _ in range(2):
            y = library.forward(layer, torch.ones(3, 7).to("xla") * 2)
            best = library.rank(y)
            xm.mark_step()
        return best

    report = observed(job)
    refused, sync = report["findings"]  # The second read costs no matmul, and its reader has no fix.
    assert (refused["source"]["code"], refused["source"]["library"]["line"]) == ("best = library.rank(y)", 3)
    assert sync["source"]["code"].startswith("y = library.forward") and "options of shelf" in sync["fix"]
    assert "in:    shelf/layers.py:7" in text.render(report)
    assert f"broken at test_reports.py:{sync['source']['line']}" in {g["name"] for g in report["graphs"]}


def test_a_steps_graphs_are_named_by_their_roles(observed):
    def job():
        layer = nn.Linear(5, 9).to("xla")
        optimizer = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)
        for _ in range(4):
            optimizer.zero_grad()
            layer(torch.randn(2, 5).to("xla")).sum().backward()
            optimizer.step()
            xm.mark_step()

    for _ in range(2):  # The second time, every graph is one that the process has compiled already.
        graphs = observed(job)["graphs"]
        assert {graph["name"]: graph["executions"] for graph in graphs} == {"first step": 1, "steady step": 3}
        assert {"weight", "optimizer state"} <= {tensor["role"] for tensor in graphs[0]["profile"]["largest"]}


def test_a_recompile_is_found_whether_or_not_an_earlier_test_compiled_it(observed):
    def job(*lengths):
        for length in lengths:
            y = torch.ones(length, 11).to("xla").tanh()
            xm.mark_step()
        return y

    counts = [observed(lambda n=n: job(*n))["totals"]["recompiles"] for n in ((2, 3), (4,), (2, 3))]
    assert counts == [1, 0, 1]


@pytest.mark.parametrize(
    "ending",
    [
        lambda x, y: y[y > 0],
        lambda x, y: x[y > 1e9].sum(),
        lambda x, y: y.unique(),
        lambda x, y: torch.zeros_like(x).index_put_((y > 0,), y[y > 0]),
        lambda x, y: torch.fft.rfft(y).abs(),
    ],
)
def test_a_stand_in_keeps_the_layers_before_it(observed, ending):
    layer = nn.Linear(64, 64).eval()
    report = observed(lambda: torch_neuronx.trace(lambda x: ending(x, layer(x)), torch.ones(1, 64)))
    assert {finding["kind"] for finding in report["findings"]} == {"unsupported"}
    assert report["graphs"][0]["profile"]["flops"] == 2 * 64 * 64


def test_a_request_of_several_graphs_is_timed_as_a_whole(observed):
    x = torch.ones(2, 8)
    encoder, decoder = (torch_neuronx.trace(nn.Linear(8, n).eval(), x) for n in (8, 256))
    first, second = (speed_of(observed(lambda model=model: model(x))) for model in (encoder, decoder))

    def serve():
        for _ in range(3):
            hidden = encoder(x)
            for _ in range(4):
                decoder(hidden)

    def compare():
        for model in encoder, decoder:
            for _ in range(3):
                model(x)

    report = observed(serve, limits={"max_latency": 2 * second["ms"]})
    whole = speed_of(report)
    assert (whole["unit"], report["verdict"]) == ("request", "over-budget")
    assert whole["ms"] == pytest.approx(first["ms"] + 4 * second["ms"])
    assert whole["cost_per_million"] == pytest.approx(
        first["cost_per_million"] + 4 * second["cost_per_million"]
    )
    assert speed_of(observed(compare))["ms"] == second["ms"]


def tiny_llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=101, pad_token_id=0, eos_token_id=None, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def test_a_served_language_model_gets_ttft_and_tokens_a_second(observed, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "model")
    model = llm.served(tmp_path / "model", tmp_path / "compiled")
    seconds = {bucket.key: bucket.predicted_seconds for bucket in model.traced_model.buckets}
    report = observed(lambda: [llm.generate(model, max_length=llm.PROMPT.shape[1] + n) for n in (3, 5)])
    assert {graph["name"] for graph in report["graphs"]} == set(seconds)
    prefill, decode = seconds["context_encoding_model"], seconds["token_generation_model"]
    expected = {
        "ttft_ms": prefill * 1e3,
        "tpot_ms": decode * 1e3,
        "tokens_per_second": 1 / decode,
        "tokens": 4,
    }
    assert speed_of(report)["generation"] == pytest.approx(expected)
    assert speed_of(report)["ms"] == pytest.approx((prefill + 3 * decode) * 1e3) and "TTFT" in text.render(
        report
    )


@pytest.mark.parametrize("end", [100, pytest.param(None, marks=pytest.mark.exhaustive)])
def test_generate_on_the_lazy_device_gets_them_too(observed, end):
    model, ids = tiny_llama().to("xla"), torch.tensor([[1, 2, 3]]).to("xla")
    report = observed(lambda: model.generate(ids, min_new_tokens=2, max_new_tokens=2, eos_token_id=end).cpu())
    speed = speed_of(report)
    assert (speed["throughput_unit"], speed["generation"]["tokens"]) == ("tokens", 2)
    assert (speed["generation"]["ttft_ms"] < speed["ms"]) == (end is not None)


@pytest.mark.filterwarnings("ignore")
def test_generate_is_not_told_to_use_the_static_cache_that_it_has(observed):
    model, ids = tiny_llama().to("xla"), torch.tensor([[1, 2, 3]]).to("xla")
    options = {"max_new_tokens": 4, "eos_token_id": None, "cache_implementation": "static"}
    options["logits_processor"] = [lambda _, scores: torch_xla.sync() or scores]
    with pytest.warns(DeviceWarning, match="The cache is static already"):
        report = observed(lambda: model.generate(ids, **options).cpu())
    assert text.render(report).count("The cache is static already") == 1
    assert "cache_implementation" not in "".join(each["fix"] for each in report["findings"])


def finding(line=3, code="y = x.sort()", severity="warning", title="A branch causes 1 recompile", **source):
    source = {"file": str(Path("job.py").absolute()), "line": line, "module": "", "code": code} | source
    return Finding("recompile", severity, title, "a cause", "a fix", source)


def test_a_baseline_accepts_a_finding_that_has_moved_and_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (first := Baseline("baseline.json", is_updating=True)).split([finding(), finding(code="gone()")])
    first.save(drops_unused=True)
    moved = finding(40, "y=x.sort()  # A comment.", title="A branch causes 12 recompiles")
    others = [
        finding(severity="error"),
        finding(code="z = x.sort()"),
        finding(file=str(tmp_path / "other.py")),
    ]
    baseline = Baseline("baseline.json")
    assert baseline.split([*others, moved, finding(41)]) == ([*others, finding(41)], [moved])
    assert baseline.unused == 1
    Path("baseline.json").write_text(
        '{"format": 1, "accepted": [{"kind": "Recompile", "file": ".\\\\job.py"}]}'
    )
    assert Baseline("baseline.json").split(others) == (others[2:], others[:2])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": 2, "findings": []}', 'no list named "accepted"'),
        ('{"format": 2, "accepted": []}', "its format is 2"),
        ('{"format": 1, "accepted": [{"kind": "sync", "fiel": "a.py"}]}', "entry 1 has the field 'fiel'"),
        ('{"format": 1, "accepted": [{"file": "a.py"}]}', "entry 1 needs a kind"),
    ],
)
def test_a_wrong_baseline_is_never_overwritten(tmp_path, content, cause):
    (path := tmp_path / "baseline.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        Baseline(str(path), is_updating=True)


def test_annotations_keep_the_users_text_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    found = vars(finding(title="5% [x](y)\n::error::{0}", file=str(tmp_path / "a b/c,d:e.py")))
    (line,) = annotations.workflow_commands([found])
    place = "file=a b/c%2Cd%3Ae.py,line=3,title=localneuron%3A recompile"
    assert line == f"::warning {place}::5%25 [x](y)%0A::error::{{0}}%0ACause: a cause%0AFix: a fix"
    (result,) = json.loads(annotations.sarif([found]))["runs"][0]["results"]
    location = {"artifactLocation": {"uri": "a%20b/c%2Cd%3Ae.py"}, "region": {"startLine": 3}}
    assert result["locations"] == [{"physicalLocation": location}]
    assert result["message"]["text"].startswith("5% \\[x\\](y)\n::error::{{0}}")


def test_a_program_that_catches_a_refused_operator_takes_the_path_that_it_would_on_the_device(observed):
    def job():
        try:
            torch_neuronx.trace(lambda x: x.sort().values, torch.ones(4))
        except RuntimeError:
            torch_neuronx.trace(lambda x: x.topk(4).values, torch.ones(4))

    report = observed(job)
    assert (report["outcome"], [finding["kind"] for finding in report["findings"]]) == ("PASS", ["refused"])
    assert "1 refusal that the program catches" in text.render(report)
