import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A folder with a YAML file, one batch of data and a tiny Llama, which is returned with the batch."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).with_name("llama.yaml"), tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 2, "vocab_size": 31}
    config = transformers.LlamaConfig(
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2, **sizes
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(31, (8, 8))
    model.save_pretrained("start")
    Path("train.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))
    return model, ids
