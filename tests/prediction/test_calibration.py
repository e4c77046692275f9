"""The constants that ship, against AWS's published measurements."""

import pytest
from calibration import cases, fit

from localneuron.targets.fitted import FITTED
from support import ROOT


@pytest.mark.parametrize("family", ["bert-base", "resnet50", "llama-7b"])
def test_a_change_to_the_cost_model_has_been_refitted(family):
    row = next(row for row in cases.rows() if row["family"] == family and row["instance"].startswith("inf2"))
    case = list(cases.cases_of(row))[-1]
    assert case.predicted(FITTED[2]) == pytest.approx(case.measured, rel=0.25)


@pytest.mark.exhaustive
def test_the_constants_and_the_table_are_those_of_the_fit():
    constants, scores = fit.calibrate(fit.every_case())
    assert fit.table(scores) in (ROOT / "docs" / "predictions.md").read_text()
    for version, fitted in constants.items():
        assert vars(FITTED[version]) == pytest.approx(vars(fitted), rel=0.01)
