"""optimum-neuron's trainers on two ranks. The program compares them with transformers on the CPU."""

from pathlib import Path

from localneuron.network import LOOPBACK, reserved_port

PROGRAM = Path(__file__).parent / "programs" / "fine_tune.py"
CASES = "tensor", "lora", "pipeline", "data_bf16"


def test_fine_tuning_gives_the_cpus_weights_and_passes_the_check(launch, tmp_path):
    with reserved_port() as port:
        torchrun = "torchrun", "--nproc_per_node", 2, "--master_addr", LOOPBACK, "--master_port", port
        options = {"instance": "trn1.2xlarge", "tool": ("check",), "NEURON_CC_FLAGS": "--auto-cast=none"}
        done = launch(*torchrun, PROGRAM, *CASES, **options)
    output = done.stdout + done.stderr
    assert all(f"{case}: losses" in output for case in CASES)
    assert "check: PASS" in output and "$ per million steps" in output

    launch("optimum-cli", "neuron", "consolidate", "tensor/trained", "whole", instance="trn1.2xlarge")
    compared = tmp_path / "tensor/trained/model.safetensors"
    assert (tmp_path / "whole/model.safetensors").read_bytes() == compared.read_bytes()
