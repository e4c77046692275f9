"""The constants that ship, against published measurements."""

import pytest
from calibration import decoders, fit, traced
from calibration.cases import Kind, rows_of

from localneuron.targets.calibrations import calibration_of
from localneuron.targets.chips import TRAINIUM2, TRAINIUM3
from localneuron.targets.fitted import FITTED
from support import ROOT


def first_row(table, **wanted):
    return next(row for row in rows_of(table) if wanted.items() <= row.items())


@pytest.mark.parametrize("family", ["distilbert", "resnet34", "vgg16"])
def test_a_traced_model_takes_its_published_time(family):
    case = traced.case_of(first_row("published.csv", family=family, instance="inf2.xlarge"))
    assert case.predicted() == pytest.approx(case.measured, rel=0.15)


@pytest.mark.parametrize(
    ("model", "instance"),
    [
        ("Llama-3-8B", "inf2.xlarge"),
        ("SmolLM3-3B", "trn1.32xlarge"),  # Its MLP has 43 tiles on a core, and loads at half the speed.
        ("Qwen3-30B-A3B", "trn1.32xlarge"),  # Gathering the experts' tokens takes most of its prefill.
        ("Qwen3-32B", "trn2.48xlarge"),
        ("Mixtral-8x7B", "trn2.48xlarge"),  # A short prompt fills a whole block for each expert.
    ],
)
def test_a_served_model_takes_its_published_time_and_memory(model, instance):
    cases = decoders.served(first_row("serving.csv", model=model, instance=instance)).cases
    assert {Kind.TTFT, Kind.TPOT} <= {case.kind for case in cases}
    for case in cases:
        assert case.predicted() == pytest.approx(case.measured, rel=0.25), case.kind


def test_tracing_on_the_host_bounds_a_small_models_training_step():
    row = first_row("training.csv", model="TinyLlama-1.1B", instance="trn2.3xlarge")
    for case in decoders.trained(row).cases:
        assert case.predicted() == pytest.approx(case.measured, rel=0.15), case.kind


def test_an_unmeasured_chip_has_its_predecessors_constants_and_wider_ranges():
    measured, derived = calibration_of(TRAINIUM2), calibration_of(TRAINIUM3)
    assert derived.measurements == 0 < measured.measurements
    assert derived.strided_efficiency == measured.strided_efficiency
    assert derived.tpot_spread > measured.tpot_spread


@pytest.mark.exhaustive
def test_the_constants_and_the_table_are_those_of_the_fit():
    cases, verdicts = fit.published()
    constants, scores = fit.calibrate(cases)
    assert fit.table(constants, scores, verdicts) in (ROOT / "docs" / "predictions.md").read_text()
    for version, fitted in constants.items():
        assert vars(FITTED[version]) == pytest.approx(vars(fitted), rel=0.01)
