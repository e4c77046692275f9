"""transformers, accelerate and PEFT on the device, unmodified, against the CPU."""

import accelerate
import peft
import pytest
import torch
import transformers

IDS = torch.randint(3, 99, (16, 12), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in IDS]


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True))


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static", "disable_compile": True}])
def test_generate_gives_the_cpus_tokens(options):
    ours, theirs = (
        llama().to(device).generate(IDS[:2].to(device), max_new_tokens=4, **options)
        for device in ("neuron", "cpu")
    )
    assert ours.is_neuron and ours.tolist() == theirs.tolist()


def test_the_trainer_takes_the_device_and_follows_the_cpu(tmp_path):
    results = {}
    for use_cpu in (True, False):
        accelerate.state.AcceleratorState._reset_state(True)
        arguments = transformers.TrainingArguments(tmp_path, max_steps=2, report_to=[], use_cpu=use_cpu)
        trainer = transformers.Trainer(llama(), arguments, train_dataset=DATA)
        results[trainer.args.device.type] = trainer.train().training_loss
    assert results["neuron"] == pytest.approx(results["cpu"], rel=1e-5)


def test_accelerate_trains_an_adapter_as_the_cpu_does():
    results = {}
    for cpu in (True, False):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator = accelerate.Accelerator(cpu=cpu)
        model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        loader = torch.utils.data.DataLoader(DATA, batch_size=8, pin_memory=not cpu)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.AdamW(model.parameters(), 0.1), loader
        )
        for batch in loader:
            accelerator.backward(loss := model(**batch).loss)
            optimizer.step()
        results[loss.device.type] = loss.item()
    assert results["neuron"] == pytest.approx(results["cpu"], rel=1e-5)


def test_a_diffusers_pipeline_gives_the_cpus_image():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, layers_per_block=1, **blocks)
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    theirs, ours = (
        pipeline.to(device)(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images
        for device in ("cpu", "neuron")
    )
    assert pipeline.device.type == "neuron" and ours == pytest.approx(theirs, abs=1e-5)
