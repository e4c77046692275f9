"""Every saver, as a function that saves a number into a folder and one that gives the numbers found there."""

import json
import os
import tempfile
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import transformers

import mx_neuron
import neuronx_distributed as nxd
import torch_xla.core.xla_model as xm
import torch_xla.utils.serialization as xser
import transformers_neuronx as tnx
from neuronx_distributed_inference.models.llama.modeling_llama import NeuronLlamaForCausalLM
from neuronx_distributed_inference.modules import checkpoint
from serving.llm import config_of
from transformers_neuronx.module import save_pretrained_split


class Saver(NamedTuple):
    save: Callable
    load: Callable


def weights(value, count=2):
    return {f"w{index}": torch.full((8,), float(value)) for index in range(count)}


def numbers(*states):
    return {float(x.flatten()[0]) for state in states for x in state.values()}


def at(folder, name):
    return os.path.join(folder, name)  # A URL keeps its two slashes.


def read_shards(folder):
    """As Hugging Face does, with none of our code."""
    if (folder / "model.safetensors").exists():
        return numbers(safetensors.torch.load_file(folder / "model.safetensors"))
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return numbers(*(safetensors.torch.load_file(folder / name) for name in index["weight_map"].values()))


def save_nxd(folder, value, tag, **options):
    nxd.save_checkpoint(folder, tag, weights(value, 1), weights(value, 1), user_content=value, **options)


def load_nxd(folder, tag=None):
    return {nxd.load_checkpoint(folder, tag, model := {}, optimizer := {}), *numbers(model, optimizer)}


@cache
def ranks(value):
    layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(value)
    return SimpleNamespace(
        models=[torch.jit.trace(layer, torch.ones(1))] * (1 + value % 2), tp_degree=1 + value % 2
    )


def load_ranks(folder):
    degree = json.loads((folder / "ranks.json").read_text())["tp_degree"]
    return numbers(*(torch.jit.load(folder / f"tp_{rank}.pt").state_dict() for rank in range(degree)))


def save_mxnet(folder, value):
    graph = {"nodes": [{"op": "null", "name": str(value), "inputs": []}], "heads": [[0, 0, 0]]}
    symbol = SimpleNamespace(tojson=lambda: json.dumps(graph))
    mx_neuron.save_checkpoint(at(folder, "m"), 0, symbol, {"w": np.full(1, value, np.float32)}, {})


def load_mxnet(folder):
    symbol, arguments, _ = mx_neuron.load_checkpoint(folder / "m", 0)
    return {float(json.loads(symbol.tojson())["nodes"][0]["name"]), *numbers(arguments)}


@cache
def llama(value):
    """A model whose weights and `eos_token_id` are all `value`, and a folder that holds it."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_attention_heads=2, eos_token_id=value, **sizes)
    )
    for parameter in model.parameters():
        parameter.data.fill_(value)
    model.save_pretrained((folder := tempfile.TemporaryDirectory()).name)
    return model, folder


@cache
def application(value):
    """It is traced once, since only its saving is under test."""
    folder = llama(value)[1].name
    model = NeuronLlamaForCausalLM(folder, config_of(folder, save_sharded_checkpoint=True, seq_len=4))
    builder = model.get_builder()
    traced = builder.trace(initialize_model_weights=False)
    builder.trace, model.get_builder = lambda **_: traced, lambda *_: builder
    return model


@cache
def sampler(value):
    config = tnx.NeuronConfig(on_device_embedding=True)
    model = tnx.LlamaForSampling.from_pretrained(llama(value)[1].name, n_positions=4, neuron_config=config)
    model.cpu_compile()
    return model


def load_language_model(config, weights):
    def load(folder):
        assert (folder / "model.pt").exists() or config == "config.json"
        state = safetensors.torch.load_file(folder / weights)
        found = numbers({name: x for name, x in state.items() if name.endswith("weight")})
        return found | {json.loads((folder / config).read_text())["eos_token_id"]}

    return load


SHARD = "weights/tp0_sharded_checkpoint.safetensors"
# Odd and even values differ in their number of files, or in their layout.
SAVERS = {
    "xm.save": Saver(
        lambda folder, value: xm.save(weights(value), at(folder, "m.pt")),
        lambda folder: numbers(torch.load(folder / "m.pt")),
    ),
    "xser.save": Saver(
        lambda folder, value: xser.save(
            {name: x.to("xla") for name, x in weights(value, 1 + value % 2).items()}, at(folder, "m.pt")
        ),
        lambda folder: numbers(xser.load(folder / "m.pt")),
    ),
    "sharded safetensors": Saver(
        lambda folder, value: checkpoint.save_state_dict_safetensors(weights(value), folder, 32), read_shards
    ),
    "safetensors, sharded or not": Saver(
        lambda folder, value: checkpoint.save_state_dict_safetensors(weights(value), folder, 32 << value % 2),
        read_shards,
    ),
    "NxD, one tag": Saver(
        lambda folder, value: save_nxd(folder, value, "last", use_xser=value % 2), load_nxd
    ),
    "NxD, the newest tag": Saver(
        lambda folder, value: save_nxd(folder, value, f"step_{value}", num_kept_ckpts=1), load_nxd
    ),
    "parallel_layers.save": Saver(
        lambda folder, value: nxd.parallel_layers.save(weights(value, 1 + value % 2), folder, save_xser=True),
        lambda folder: numbers(nxd.parallel_layers.load(folder, load_xser=True)),
    ),
    "parallel_model_save": Saver(
        lambda folder, value: nxd.trace.parallel_model_save(ranks(value), folder), load_ranks
    ),
    "MXNet": Saver(save_mxnet, load_mxnet),
    "NxD Inference": Saver(
        lambda folder, value: application(value).compile(folder),
        load_language_model("neuron_config.json", SHARD),
    ),
    "transformers-neuronx": Saver(
        lambda folder, value: sampler(value).save(folder, sharded_weights=True),
        load_language_model("config.json", SHARD),
    ),
    "save_pretrained_split": Saver(
        lambda folder, value: save_pretrained_split(llama(value)[0], folder),
        load_language_model("config.json", "model.safetensors"),
    ),
}
