"""A refusal that the program catches is harmless only if the program then goes on with its work."""

import contextlib
import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_neuronx
import torch_xla
from localneuron.observe.journal import failures

RIGHT, WRONG = torch.zeros(1, 4), torch.zeros(2, 4)
TEST_RUNNERS = failures._TEST_RUNNERS


@pytest.fixture(autouse=True)
def outside_a_test(monkeypatch):
    """The jobs stand for scripts, but have pytest on their stack."""
    monkeypatch.setattr(failures, "_TEST_RUNNERS", ())


@pytest.fixture
def model():
    return torch_neuronx.trace(torch.nn.Linear(4, 4).eval(), RIGHT)


def catch_all(model):
    try:
        model(WRONG)
    except Exception as error:
        print(error)


def probe(model):
    try:
        model(WRONG)
    except RuntimeError as error:
        print(error)


def work(model):
    model(RIGHT)


@pytest.mark.parametrize(
    ("steps", "outcome", "severity"),
    [
        ([catch_all], "FAIL", "error"),
        ([probe], "FAIL", "error"),
        ([work, catch_all], "FAIL", "error"),
        ([work, probe], "UNKNOWN", "warning"),
        ([probe, work, probe], "UNKNOWN", "warning"),
        ([probe, work], "PASS", "warning"),
        ([catch_all, work], "PASS", "warning"),
    ],
)
def test_a_caught_refusal_passes_only_if_work_follows(observed, model, steps, outcome, severity):
    report = observed(lambda: [step(model) for step in steps])
    (finding,) = report["findings"]
    assert (report["outcome"], finding["severity"]) == (outcome, severity)
    assert finding["source"]["code"] == "model(WRONG)"


@pytest.fixture
def library(tmp_path):
    (file := tmp_path / "site-packages/library.py").parent.mkdir()
    file.write_text("def attempt(call, *args):\n    try: call(*args)\n    except Exception: pass\n")
    return runpy.run_path(str(file))["attempt"]


def test_a_library_may_probe_but_not_swallow_the_users_failure(observed, model, library):
    assert observed(lambda: library(model, WRONG))["outcome"] == "PASS"
    assert observed(lambda: library(lambda: model(WRONG)))["outcome"] == "FAIL"


def test_a_probe_is_not_repeated_beside_the_error_at_its_line(observed, model, library):
    def job():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: [library(model, WRONG), model(WRONG)])

    assert [finding["severity"] for finding in observed(job)["findings"]] == ["error"]


def test_a_refusal_on_a_pools_thread_names_the_trace(observed):
    def job():
        traced = torch_neuronx.trace(torch.nn.Identity(), RIGHT)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(traced, WRONG)

    (finding,) = observed(job)["findings"]
    assert finding["severity"] == "error" and finding["source"]["code"].startswith("traced = ")


def test_a_refusal_that_a_test_expects_is_only_a_warning(observed, model, monkeypatch):
    def job():
        with pytest.raises(RuntimeError, match="Incorrect tensor shape"):
            model(WRONG)

    monkeypatch.setattr(failures, "_TEST_RUNNERS", TEST_RUNNERS)
    assert observed(job)["verdict"] == "warnings"


def _lazy_step(is_refused):
    x = torch.ones(2, device="xla") * 2
    return torch.cat([x, torch.ones(2) if is_refused else x])


def flushes_in_finally():
    kept = torch.ones(3, device="xla") + 1
    try:
        _lazy_step(True)
    except Exception as error:
        print(error)
    finally:
        kept.sum().item()
        torch_xla.sync()


def flushes_afterwards():
    kept = torch.ones(3, device="xla") + 1
    with contextlib.suppress(Exception):
        _lazy_step(True)
    torch_xla.sync()
    return kept.cpu()


def skips_one_batch():
    for is_refused in True, False:
        try:
            kept = _lazy_step(is_refused)
        except Exception as error:
            print(error)
        finally:
            torch_xla.sync()
    return kept


@pytest.mark.parametrize(
    ("job", "outcome"),
    [(flushes_in_finally, "FAIL"), (flushes_afterwards, "FAIL"), (skips_one_batch, "PASS")],
)
def test_a_clean_up_graph_is_not_going_on(observed, job, outcome):
    report = observed(job)
    assert report["outcome"] == outcome and report["totals"]["executions"]


def test_nor_is_a_traced_model_in_a_finally_block(observed, model):
    def job():
        try:
            model(WRONG)
        except Exception as error:
            print(error)
        finally:
            model(RIGHT)

    assert observed(job)["outcome"] == "FAIL"
