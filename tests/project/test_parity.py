import json

import pytest

from support import ROOT, command

SCRIPT, OURS = ROOT / "parity" / "parity.py", ROOT / "parity" / "localneuron-trn1.json"


@pytest.mark.parametrize(
    ("probes", "count"),
    [(["matmul_with_the_default_cast"], 1), pytest.param([], 22, marks=pytest.mark.exhaustive)],
)
def test_the_shipped_results_are_todays(probes, count, tmp_path):
    assert command("python", SCRIPT, "run", tmp_path / "new.json", *probes).returncode == 0
    assert (
        command("python", SCRIPT, "compare", tmp_path / "new.json", OURS).stdout
        == f"{count} of {count} probes agree\n"
    )


def test_another_rounding_and_a_missing_refusal_are_shown(tmp_path):
    results = json.loads(OURS.read_text())
    results["probes"]["matmul_with_the_default_cast"] = results["probes"]["sorting"] = results["probes"][
        "matmul_in_fp16"
    ]
    (tmp_path / "other.json").write_text(json.dumps(results))
    result = command("python", SCRIPT, "compare", tmp_path / "other.json", OURS)
    titles = [line for line in result.stdout.splitlines() if not line.startswith(" ")]
    assert (result.returncode, titles) == (
        1,
        ["matmul_with_the_default_cast", "sorting", "20 of 22 probes agree"],
    )
