"""Train a Llama with `fully_shard` from meta weights. Arguments: layers, width, tokens, and then options."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

layers, width, tokens = map(int, sys.argv[1:4])
dist.init_process_group("neuron")
dist.all_gather_object(names := [None] * dist.get_world_size(), "worker")
dist.all_reduce(count := torch.ones(1, dtype=torch.int64, device="neuron"))
print(f"rank {dist.get_rank()} counts {count.item()} and {names.count('worker')}\n", end="")
config = LlamaConfig(
    vocab_size=128256,
    hidden_size=width,
    intermediate_size=width * 7 // 2,
    num_hidden_layers=layers,
    num_attention_heads=width // 128,
    num_key_value_heads=8,
    use_cache=False,
)
with torch.device("meta"):
    model = LlamaForCausalLM(config).to(torch.float32 if "fp32" in sys.argv else torch.bfloat16)
model.gradient_checkpointing_enable()
for module in (model.model.embed_tokens, *model.model.layers, model.lm_head, model):
    fully_shard(module)
model.to_empty(device="neuron")
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    batch = torch.zeros(1, tokens, dtype=torch.int64).to("neuron")
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
if "save" in sys.argv:
    dist.all_gather_object(texts := [None] * len(names), "x" * 2**15 * dist.get_rank())
    assert len(texts[-1]) == 2**15 * (len(texts) - 1)
    dist.barrier(dist.new_group(backend="gloo"))
    dcp.save({"norm": model.model.norm.state_dict()}, checkpoint_id="checkpoint")
if "hang" in sys.argv and dist.get_rank() == 0:
    dist.all_reduce(count)
dist.destroy_process_group()
