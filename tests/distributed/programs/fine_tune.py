"""Hugging Face's Trainer, as a script that knows nothing of the device uses it."""

import sys

import torch
import transformers

STEPS, ROWS, RATE = 3, 8, 1e-2


def task():
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=20, dim=8, hidden_dim=8, n_layers=1, n_heads=2)
    config.initializer_range, config.dropout, config.attention_dropout, config.seq_classif_dropout = (
        0.3,
        0,
        0,
        0,
    )
    batch = {"input_ids": torch.randint(1, 20, (ROWS, 6)), "labels": torch.arange(ROWS) % 2}
    return transformers.DistilBertForSequenceClassification(config), batch


if __name__ == "__main__":
    model, batch = task()
    rows = [{name: column[i] for name, column in batch.items()} for i in range(ROWS)]
    arguments = transformers.TrainingArguments(
        sys.argv[1],
        per_device_train_batch_size=ROWS // 2,
        per_device_eval_batch_size=ROWS // 2,
        num_train_epochs=STEPS,
        learning_rate=RATE,
        report_to=[],
        average_tokens_across_devices=False,  # Else Trainer doubles this loss, on any device.
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    trainer.save_metrics("eval", trainer.evaluate())
