import pytest

from localneuron import settings
from localneuron.runtime import faults
from localneuron.simulations import current_simulation
from localneuron.status import NrtError

DOCUMENTED = {
    "sram": (1202, "[ND 0][NC 1] Uncorrectable memory error is detected, metadata: 0x16."),
    "hbm": (1201, "(FATAL-RT-UNDEFINED-STATE) Uncorrectable HBM memory error is detected."),
    "dma": (1203, "[MLA 0][NC 1] DMA TX engine 0 is in an abort state"),
    "collectives": (1200, "missing collectives status on Neuron Device 0 NC 1, model 1001 - suspected hang"),
    "timeout": (5, "inference timeout (600000 ms) on Neuron Device 0 NC 1"),
    "numerical": (1003, "INFER_ERROR_SUBTYPE_NUMERICAL"),
}


def statuses(*executed_on):
    found = []
    for core in executed_on:
        try:
            current_simulation().faults.check(core, "model", 1001)
            found.append(0)
        except NrtError as error:
            found.append(error.status)
    return found


@pytest.mark.parametrize("kind", settings.FAULT_KINDS)
def test_each_fault_has_its_documented_status_and_words(capsys, kind):
    status, words = DOCUMENTED[kind]
    core = current_simulation().acquire_cores()[1]
    with faults.inject(kind), pytest.raises(NrtError, match="injected") as caught:
        current_simulation().faults.check(core, "model", 1001)
    assert caught.value.status == status
    assert words in caught.value.text
    first, second = capsys.readouterr().err.splitlines()
    assert words in first
    assert "NMGR:dlr_infer" in second
    assert f"Inference completed with err: {status}" in second


def test_a_fault_fires_on_the_chosen_executions_and_only_within_its_block():
    core = current_simulation().acquire_cores()[0]
    with faults.inject("hbm", execution=2, times=2) as fault:
        assert statuses(core, core, core, core) == [0, 1201, 1201, 0]
    assert fault.fired == 2
    with faults.inject("hbm", execution=2):
        assert statuses(core) == [0]
    assert statuses(core) == [0]


def test_the_variable_arms_a_fault_on_one_core_of_the_instance(env):
    env(LOCALNEURON_INSTANCE="trn1.32xlarge", NEURON_RT_VISIBLE_CORES="4-5")
    env(LOCALNEURON_FAULT="dma,core=5,execution=2")
    other, chosen = current_simulation().acquire_cores()
    assert statuses(other, chosen, other, chosen, chosen) == [0, 0, 0, 1203, 0]


@pytest.mark.parametrize(
    ("variables", "milliseconds"),
    [({"NEURON_RT_EXEC_TIMEOUT": 5}, 5000), ({"LOCALNEURON_INSTANCE": "inf1.xlarge"}, 30000)],
)
def test_a_timeout_quotes_the_limit_in_force(env, variables, milliseconds):
    env(**variables)
    with faults.inject("timeout"), pytest.raises(NrtError, match=rf"\({milliseconds} ms\)"):
        current_simulation().faults.check(current_simulation().acquire_cores()[0], "model", 1001)


def test_an_unknown_fault_lists_the_known_ones():
    with pytest.raises(ValueError, match="sram, hbm, dma"), faults.inject("fire"):
        pass
