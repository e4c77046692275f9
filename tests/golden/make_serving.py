"""Write `parallel_trace_N` and `nxd_inference_N`, for a new format: python tests/golden/make_serving.py"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers as hf

import neuronx_distributed as nxd
from localneuron.libraries.sharded import file, parallel_trace
from neuronx_distributed.parallel_layers.layers import ColumnParallelLinear, RowParallelLinear
from neuronx_distributed_inference.models.config import NeuronConfig
from neuronx_distributed_inference.models.llama.modeling_llama import (
    LlamaInferenceConfig,
    NeuronLlamaForCausalLM,
)
from neuronx_distributed_inference.utils.hf_adapter import load_pretrained_config

here = Path(__file__).parent
call = eval(
    compile("lambda f, *args, **keywords: f(*args, **keywords)", "model.py", "eval")
)  # No line names this machine.


def mlp():
    torch.manual_seed(0)
    up, down = (
        ColumnParallelLinear(4, 16, gather_output=False),
        RowParallelLinear(16, 3, input_is_parallel=True),
    )
    return torch.nn.Sequential(up, torch.nn.ReLU(), down), {}


traced = call(nxd.trace.parallel_model_trace, mlp, torch.ones(2, 4), None, "--auto-cast=none", tp_degree=2)
nxd.trace.parallel_model_save(traced, here / f"parallel_trace_{parallel_trace.FORMAT_VERSION}")

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
reference = hf.LlamaForCausalLM(
    hf.LlamaConfig(vocab_size=101, initializer_range=0.5, eos_token_id=None, **sizes)
)
folder = here / f"nxd_inference_{file.FORMAT_VERSION}"
shutil.rmtree(folder, ignore_errors=True)
with tempfile.TemporaryDirectory() as source:
    reference.save_pretrained(source)
    settings = NeuronConfig(tp_degree=2, seq_len=16, save_sharded_checkpoint=True)
    config = LlamaInferenceConfig(
        settings, load_config=load_pretrained_config(source), _name_or_path="tiny-llama"
    )
    call(NeuronLlamaForCausalLM(source, config).compile, folder)
tokens = reference.generate(torch.tensor([[1, 17, 54, 3, 99]]), max_length=12, do_sample=False)
(folder / "expected.json").write_text(json.dumps(tokens.tolist()))
