"""Fine-tune tiny models with optimum-neuron's trainers, and compare with transformers on the CPU.

Run under torchrun with two ranks. The arguments name the cases, and the default is all of them.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import transformers
from accelerate.state import AcceleratorState
from optimum.neuron import NeuronSFTConfig, NeuronSFTTrainer, NeuronTrainer, NeuronTrainingArguments
from optimum.neuron.models.training import NeuronModelForCausalLM
from optimum.neuron.models.training.checkpointing import (
    consolidate_model_parallel_checkpoints_to_unified_checkpoint as consolidate,
)

import torch_xla.core.xla_model as xm
from neuronx_distributed.parallel_layers import parallel_state

STEPS, LENGTH, VOCABULARY = 3, 16, 64
# A large epsilon keeps Adam's update proportional to the gradient, so that a wrongly scaled one shows.
RATE, EPSILON = 0.05, 0.1


@dataclass
class Case:
    family: str
    arguments: dict
    adapted: tuple = ()


TENSOR = {"tensor_parallel_size": 2}
ACCUMULATED = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
ADAPTED = "q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"
PIPELINE = {"pipeline_parallel_size": 2, "per_device_eval_batch_size": 2}
EXACT = {"zero_1": False}  # Under ZeRO-1 the trainer keeps an fp32 model's optimizer in bf16.
# The trainer sums sequence-parallel gradients from `.grad`, which accumulation in fp32 leaves empty.
SUMMED = {"optimizer_use_fp32_grad_acc": False}
CASES = {
    "pipeline": Case("llama", PIPELINE | EXACT),
    "tensor": Case("llama", TENSOR | ACCUMULATED | EXACT | {"async_save": True}),
    "lora": Case("qwen3", TENSOR | EXACT | {"disable_sequence_parallel": True}, adapted=ADAPTED),
    "data_bf16": Case("qwen3", {"bf16": True}),
    "tensor_bf16": Case("llama", TENSOR | SUMMED | {"bf16": True}),
    "pipeline_lora": Case("llama", PIPELINE | EXACT, adapted=ADAPTED),
}


def make_model(case, folder):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
    sizes |= {"num_hidden_layers": case.arguments.get("pipeline_parallel_size", 1)}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    config = transformers.AutoConfig.for_model(case.family, initializer_range=0.2, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def make_tokenizer():
    words = tokenizers.models.WordLevel({str(index): index for index in range(VOCABULARY)}, "0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="0")


class SavesAtStart(transformers.TrainerCallback):
    """Saves a new adapter's random weights, from which the CPU must start too."""

    def __init__(self, trainer, folder):
        self.trainer, self.folder = trainer, folder

    def on_train_begin(self, *_, **__):
        self.trainer.save_model(self.folder)


def train(case, folder, tokens):
    options = {"max_steps": STEPS, "learning_rate": RATE, "adam_epsilon": EPSILON, "logging_steps": 1}
    options |= {"lr_scheduler_type": "constant", "per_device_train_batch_size": 2, "save_steps": 2}
    options |= {"report_to": "none", "skip_cache_push": True, "disable_tqdm": True, "log_level": "error"}
    options |= {"output_dir": f"{folder}/trained", **case.arguments}
    if case.adapted:
        options |= {"max_length": LENGTH, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    arguments = (NeuronSFTConfig if case.adapted else NeuronTrainingArguments)(**options)
    model = NeuronModelForCausalLM.from_pretrained(f"{folder}/base", arguments.trn_config)
    rows = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    if case.adapted:
        adapter = peft.LoraConfig(r=4, target_modules=list(case.adapted), task_type="CAUSAL_LM")
        trainer = NeuronSFTTrainer(
            model, arguments, train_dataset=rows, processing_class=make_tokenizer(), peft_config=adapter
        )
        trainer.add_callback(SavesAtStart(trainer, f"{folder}/start"))
    else:
        trainer = NeuronTrainer(model, arguments, train_dataset=rows)
    batches, step = [], trainer.training_step

    def recording(model, inputs, **options):
        batches.append(inputs["input_ids"].cpu())
        return step(model, inputs, **options)

    trainer.training_step = recording
    trainer.train()
    trainer.save_model()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return arguments, losses, torch.stack(batches)


def load(case, folder, name):
    """Load what the trainer saved, with plain transformers or peft."""
    saved = Path(folder, name)
    if any(saved.glob("**/dp_rank_*")):
        consolidate(saved, saved)
    if not case.adapted:
        return transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32)
    (saved / "adapter_default/adapter_config.json").rename(saved / "adapter_config.json")
    base = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/base")
    model = peft.PeftModel.from_pretrained(base, saved, is_trainable=True)
    for layer in base.model.layers:  # The trainer fuses these two projections, so they share a matrix.
        layer.mlp.up_proj.lora_A = layer.mlp.gate_proj.lora_A
    return model


def train_on_cpu(model, arguments, batches):
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=EPSILON, weight_decay=0)
    for batch in batches:
        loss = model(input_ids=batch, labels=batch).loss
        if arguments.pipeline_parallel_size == 1:  # The trainer counts each first label, which has no loss.
            loss = loss * (LENGTH - 1) / LENGTH
        (loss / arguments.gradient_accumulation_steps).backward()  # It also divides by this twice.
        if arguments.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), arguments.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def compare(name, case, arguments, losses, batches):
    model = load(case, name, "start" if case.adapted else "base")
    start = flat(model.bfloat16().float() if arguments.bf16 else model)
    expected = list(train_on_cpu(model, arguments, batches))
    error = (flat(load(case, name, "trained")) - flat(model)).norm() / (flat(model) - start).norm()
    print(f"{name}: losses {losses}, on the CPU {expected}; the update is off by {error:.2g}", flush=True)
    torch.testing.assert_close(losses, expected, rtol=0, atol=0.03 if arguments.bf16 else 2e-4)
    assert error < (0.15 if arguments.bf16 else 1e-3)


def run(name):
    case, is_last = CASES[name], torch.distributed.get_rank() == 1
    degrees = (case.arguments.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline"))
    parallel_state.initialize_model_parallel(*degrees)
    if is_last:
        make_model(case, f"{name}/base")
    xm.rendezvous("made")
    tokens = torch.randint(1, VOCABULARY, (24, LENGTH), generator=torch.Generator().manual_seed(0)).tolist()
    torch.manual_seed(0)  # The ranks must draw the same adapter.
    arguments, losses, batches = train(case, name, tokens)
    shares = xm.mesh_reduce("batches", batches.view(STEPS, -1, LENGTH), list)[: arguments.world_size]
    if is_last:
        compare(name, case, arguments, losses, torch.cat(shares, 1))
    xm.rendezvous("compared")
    parallel_state.destroy_model_parallel()
    AcceleratorState._reset_state(reset_partial_state=True)


torch.distributed.init_process_group("xla")
for name in sys.argv[1:] or CASES:
    run(name)
