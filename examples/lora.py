"""Fine-tune a Llama with LoRA on Trainium, and compare the loss curve with the CPU's."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import torch_xla.core.xla_model as xm

STEPS, BATCH, LENGTH, VOCABULARY = 12, 4, 32, 256


def padded_batch():
    """Sequences that count upwards. Every batch is padded to one shape, so one graph serves them all."""
    ids = torch.randint(0, 8, (BATCH, 1)) + torch.arange(LENGTH)
    mask = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (BATCH, 1))
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def fine_tune(model, batches, device):
    model.to(device).train()
    # The move makes new parameters, so the optimizer comes after it.
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    for batch in batches:
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        xm.mark_step()  # Compiles and runs the whole step as one graph.
        losses.append(loss.item())  # Reading before the step would break the graph in two.
    return torch.tensor(losses)


torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    intermediate_size=256,
    use_cache=False,
    attn_implementation="eager",  # The default reads the mask on the host, which is a graph break.
)
adapters = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
model = get_peft_model(LlamaForCausalLM(config), adapters)
batches = [padded_batch() for _ in range(STEPS)]

expected = fine_tune(copy.deepcopy(model), batches, "cpu")
losses = fine_tune(model, batches, xm.xla_device())

print(f"Loss on Neuron:  {losses[0]:.3f} -> {losses[-1]:.3f}")
print(f"Loss on the CPU: {expected[0]:.3f} -> {expected[-1]:.3f}")
assert losses[-1] < losses[0] - 0.3
torch.testing.assert_close(losses, expected, rtol=0.01, atol=0)
