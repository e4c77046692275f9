"""Tensor parallelism across instances, with a process for each node."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import transformers_neuronx as tnx
from distributed.launch import free_port
from localneuron.errors import DeviceWarning
from neuronx_distributed_inference.models.llama.modeling_llama import NeuronLlamaForCausalLM
from serving.llm import PROMPT, config_of, greedy
from support import command, python

NODE = """
import json, os, sys, torch
from transformers_neuronx import LlamaForSampling

model = LlamaForSampling.from_pretrained(sys.argv[1], tp_degree=2, n_positions=12, amp="f32")
model.to_neuron()
prompt = torch.tensor(json.loads(sys.argv[2]))
print(model.sample(prompt, 12, top_k=1).tolist())
try:
    model.sample(prompt + int(os.environ["NEURON_RANK_ID"]), 12, top_k=1)
except ValueError as error:
    print(error)
"""


def test_two_nodes_give_the_greedy_tokens_and_must_have_the_same_inputs(checkpoint):
    reference, folder = checkpoint(num_hidden_layers=1)
    shared = {"NEURON_RT_ROOT_COMM_ID": f"127.0.0.1:{free_port()}", "LOCALNEURON_JOB_SECRET": "s" * 32}
    shared |= {"NEURON_LOCAL_TP": "1", "NEURON_RT_NUM_CORES": "1"}  # Neither node could hold both ranks.

    def node(number):
        return python(NODE, folder, PROMPT.tolist(), NEURON_RANK_ID=str(number), **shared)

    with ThreadPoolExecutor() as pool:
        for output in pool.map(node, range(2)):
            assert json.dumps(greedy(reference, length=12).tolist()) in output
            assert "node 1 does not have node 0's" in output


def test_a_degree_above_one_instance_needs_instances_that_can_join(checkpoint, tmp_path):
    folder = checkpoint(num_hidden_layers=1)[1]

    def compiled(**keywords):
        model = NeuronLlamaForCausalLM(folder, config_of(folder, trace_tokengen_model=False, **keywords))
        model.compile(tmp_path)
        return model

    with pytest.warns(DeviceWarning, match="each node has 16 ranks"):
        compiled(tp_degree=64, local_ranks_size=16)
    with pytest.raises(ValueError, match="cannot span several inf2"):
        compiled(tp_degree=48, local_ranks_size=24, target="inf2")
    with pytest.raises(ValueError, match="must be multiples"):
        compiled(tp_degree=64, local_ranks_size=32, start_rank_id=1)
    with pytest.raises(ValueError, match="NEURON_RT_ROOT_COMM_ID is not set"):
        compiled(tp_degree=64, local_ranks_size=32).load(tmp_path)


@pytest.mark.parametrize(
    ("name", "error", "text"),
    [
        ("NEURON_PP_STAGES", NotImplementedError, "NEURON_PP_STAGES is 3"),
        ("NEURON_LOCAL_TP", ValueError, "no node 0 with NEURON_LOCAL_TP=3"),
        ("NEURON_RANK_ID", ValueError, "no node 3"),
    ],
)
def test_a_variable_that_does_not_fit_is_named(checkpoint, monkeypatch, name, error, text):
    monkeypatch.setenv(name, "3")
    with pytest.raises(error, match=text):
        tnx.LlamaForSampling.from_pretrained(checkpoint()[1], tp_degree=8)


@pytest.mark.exhaustive
def test_a_dry_check_of_one_node_passes_and_prices_them_all(checkpoint, tmp_path):
    program = "import sys, transformers_neuronx as tnx\n"
    program += "tnx.LlamaForSampling.from_pretrained(sys.argv[1], tp_degree=64, n_positions=8).to_neuron()"
    check = "localneuron", "check", "--dry", "--instance", "trn1.32xlarge", "--", "python", "-c", program
    nodes = {"NEURON_LOCAL_TP": "32", "NEURON_RT_ROOT_COMM_ID": f"127.0.0.1:{free_port()}"}
    done = command(*check, checkpoint(num_hidden_layers=1)[1], cwd=tmp_path, **nodes)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r" 64 +43\b", done.stdout + done.stderr)  # Two instances, at $21.50 each.
