"""Train a tiny Llama with the Trainer or accelerate, on the device if there is one. Print the losses."""

import json
import sys

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

SHARDING = {"fsdp1": {"fsdp_version": 1, "use_orig_params": True}, "fsdp2": {"fsdp_version": 2}}

library, sharding, folder = sys.argv[1:]
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
model, rows = (
    LlamaForCausalLM(config),
    [{"input_ids": x, "labels": x} for x in torch.randint(0, 64, (16, 12))],
)
on_cpu = not hasattr(torch, "neuron")

if library == "trainer":
    fsdp = {"fsdp": True, "fsdp_config": {"version": int(sharding[-1])}} if sharding != "ddp" else {}
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        learning_rate=1e-2,
        logging_steps=1,
        save_steps=2,
        report_to=[],
        use_cpu=on_cpu,
        disable_tqdm=True,
        **fsdp,
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    losses.append(trainer.evaluate()["eval_loss"])
    trainer.save_model()
    accelerator = trainer.accelerator
else:
    plugin = None if sharding == "ddp" else FullyShardedDataParallelPlugin(**SHARDING[sharding])
    accelerator, losses = Accelerator(cpu=on_cpu, fsdp_plugin=plugin), []
    loader = torch.utils.data.DataLoader(rows, batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2), loader)
    for batch in loader:
        accelerator.backward(loss := model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.gather_for_metrics(loss.detach().repeat(2)).mean().item())
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        accelerator.load_state(folder, map_location="cpu")  # safetensors does not know the device.
accelerator.print("RESULT", json.dumps([accelerator.device.type, accelerator.distributed_type.value, losses]))
accelerator.end_training()
