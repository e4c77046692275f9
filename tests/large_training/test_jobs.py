"""NxD Core on real ranks, against one CPU process. The checks are in `scenarios.py`."""

import re
from pathlib import Path

import pytest

from distributed.launch import forked, succeeded, torchrun, torchrun_words
from support import ROOT, command

SCENARIOS = Path(__file__).with_name("scenarios.py")
ON_CPU = {"NXD_CPU_MODE": "1", "GLOO_SOCKET_IFNAME": "lo"}
ON_TWO = "layers copied_keys tensor_and_sequence one_forward_one_backward interleaved zero_one low_rank"
ON_TWO += " split_context experts convolutions ring_attention sequence_first_embedding"
ON_TWO += " unsummed_sequence dropout changed_shapes"
ON_TWO += " expert_parallel stored_experts shuffled_tokens own_sharding_groups resharded_on_load"


def job(ranks, names, variables=None, is_slow=False):
    label = f"{ranks}-{'cpu' if variables is ON_CPU else 'device'}-{names.split()[0]}"
    return pytest.param(
        ranks, names.split(), variables or {}, id=label, marks=[pytest.mark.exhaustive] * is_slow
    )


@pytest.mark.parametrize(
    ("ranks", "names", "variables"),
    [
        job(2, ON_TWO, ON_CPU),
        job(2, "hugging_face lightning", ON_CPU, is_slow=True),
        job(4, "four_interleaved_stages all_three", ON_CPU, is_slow=True),
        job(2, "one_forward_one_backward layers dropout"),
        job(
            2,
            "copied_keys tensor_and_sequence interleaved zero_one low_rank hugging_face lightning",
            is_slow=True,
        ),
        job(2, "experts convolutions ring_attention", is_slow=True),
        job(2, "expert_parallel shuffled_tokens own_sharding_groups resharded_on_load", is_slow=True),
        job(4, "expert_parallel experts_and_tensors own_sharding_groups", ON_CPU, is_slow=True),
        job(4, "expert_parallel experts_and_tensors", {"LOCALNEURON_ANY_WORLD_SIZE": "1"}, is_slow=True),
        job(8, "all_three", ON_CPU, is_slow=True),
    ],
)
def test_every_rank_passes(tmp_path, ranks, names, variables):
    succeeded(forked(ranks, SCENARIOS, tmp_path, *names, **variables))
    passed = {path.stem for path in tmp_path.glob("*.passed")}
    assert passed == {f"{name}.{rank}" for name in names for rank in range(ranks)}


@pytest.mark.exhaustive
def test_the_guides_example_learns(tmp_path):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "large-training.md").read_text())
    (script := tmp_path / "train.py").write_text(code)
    result = succeeded(torchrun(2, script, cwd=tmp_path))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2 and "DeviceWarning" not in result.stderr
    checked = succeeded(
        command("localneuron", "check", "--dry", "--", *torchrun_words(2, script), cwd=tmp_path)
    )
    assert " 0 recompiles" in checked.stdout + checked.stderr
