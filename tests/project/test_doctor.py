import os

from localneuron.simulations import current_simulation
from support import command


def test_it_names_the_holder_of_cores_and_a_misspelt_variable(monkeypatch):
    monkeypatch.setenv("NEURON_RT_NUM_CORES", "2")
    current_simulation().acquire_cores()
    home = os.environ["LOCALNEURON_HOME"]
    result = command("localneuron", "doctor", LOCALNEURON_HOME=home, NEURON_RT_VISIBLE_CORE="1")
    assert result.returncode == 0, result.stdout
    assert f"cores 0-1 are held by process {os.getpid()}" in result.stdout
    assert "trn1.32xlarge, node 0: 16 visible Trainium devices, 32 cores" in result.stdout
    assert "did you mean NEURON_RT_VISIBLE_CORES?" in result.stdout


def test_it_finds_every_problem_at_once(tmp_path):
    for name, version in (("torch-neuronx", "2.7.0"), ("jaxlib", "0.4.1")):
        (folder := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    variables = {"LOCALNEURON_INSTANCE": "p5", "NEURON_RT_NUM_CORES": "\x1b[2J", "NEURON_API_KEY": "hunter2"}
    result = command("localneuron", "doctor", PYTHONPATH=str(tmp_path), **variables)
    problems = [line for line in result.stdout.splitlines() if "PROBLEM" in line]
    causes = ["0.4.1: install jaxlib", "torch-neuronx 2.7.0", "LOCALNEURON_INSTANCE", "NEURON_RT_NUM_CORES"]
    assert result.returncode == 1 and all(any(cause in line for line in problems) for cause in causes)
    assert "hunter2" not in result.stdout and "\x1b" not in result.stdout


def test_it_explains_a_client_that_cannot_work(tmp_path):
    (folder := tmp_path / "vllm-0.11.0.dist-info").mkdir()
    lines = "Name: vllm", "Version: 0.11.0", "Requires-Dist: xformers", "Requires-Dist: rich<1"
    (folder / "METADATA").write_text("\n".join(lines))
    (folder := tmp_path / "optimum_neuron-0.3.0.dist-info").mkdir()
    lines = "Name: optimum-neuron", "Version: 0.3.0", 'Requires-Dist: vllm==0.9.2; extra == "vllm"'
    (folder / "METADATA").write_text("\n".join(lines))
    result = command("localneuron", "doctor", PYTHONPATH=str(tmp_path))
    problems = [line for line in result.stdout.splitlines() if "PROBLEM" in line]
    assert result.returncode == 1 and "xformers" not in result.stdout
    assert any("needs rich<1" in line and "localneuron install vllm" in line for line in problems)
    assert any("optimum-neuron 0.3.0 needs vllm==0.9.2" in line for line in problems)
    assert any("no Neuron plugin" in line for line in problems)
