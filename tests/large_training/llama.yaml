name: tiny_llama
model_source: hf
seed: 7

trainer:
  devices: 1
  max_steps: 4
  log_every_n_steps: 1
  gradient_clip_val: 0.5

exp_manager:
  name: ${name}
  resume_if_exists: True
  resume_ignore_no_checkpoint: True
  log_gradient_norm: True
  checkpoint_callback_params:
    save_top_k: 1
    every_n_train_steps: 2
    filename: 'tiny--{step}-{consumed_samples}'

distributed_strategy:
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  zero1: True
  sequence_parallel: True

data:
  micro_batch_size: 2
  global_batch_size: 8
  train_dir: train.jsonl

model:
  model_config: start/config.json
  encoder_seq_length: 8
  max_position_embeddings: ${.encoder_seq_length}
  qkv_linear: True
  weight_init_only: True
  optim:
    name: adamw
    lr: 1e-2
    eps: 1e-4
    weight_decay: 0.1
    betas: [0.9, 0.95]
    sched:
      name: LinearAnnealingWithWarmUp
      warmup_steps: 1
      max_steps: 8

precision:
  type: fp32

compiler_flags: '--auto-cast=none --log_level=ERROR'
