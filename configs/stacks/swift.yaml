# LORAGA='{"lr": "auto"}' swift sft configs/stacks/swift.yaml
external_plugins: configs/stacks/swift_plugin.py
callbacks: loraga

model: HuggingFaceTB/SmolLM2-135M
use_hf: true
model_type: llama
template: default
dataset: configs/delivery-notes.jsonl
columns: '{"note": "query", "record": "response"}'
output_dir: out/swift
max_length: 128
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
num_train_epochs: 1

tuner_type: lora
lora_rank: 8
lora_alpha: 16
use_rslora: true

# With these, loraga brings its own optimizer and warm-up.
optim: adamw_torch
lr_scheduler_type: linear
weight_decay: 0
