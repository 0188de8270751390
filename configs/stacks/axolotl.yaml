# axolotl train configs/stacks/axolotl.yaml
plugins: [loraga.integrations.axolotl.LoraGAPlugin]
loraga: {recipe: whitened, iters: 8, lr: auto}  # LoraGACallback's options

base_model: HuggingFaceTB/SmolLM2-135M
datasets:
  - path: configs/delivery-notes.jsonl
    type: {field_instruction: note, field_output: record, format: "{instruction}\n", no_input_format: "{instruction}\n"}
special_tokens: {pad_token: <|endoftext|>}
output_dir: out/axolotl
sequence_len: 128
micro_batch_size: 8
gradient_accumulation_steps: 1
num_epochs: 1

adapter: lora
lora_r: 8
lora_alpha: 16
peft_use_rslora: true
lora_target_linear: true
# These compute a layer without calling it, so its gradient could not be seen.
lora_mlp_kernel: false
lora_qkv_kernel: false
lora_o_kernel: false

# With these three, loraga brings its own optimizer and warm-up.
optimizer: adamw_torch
lr_scheduler: linear
warmup_steps: 0
learning_rate: 1.0e-4  # axolotl insists on one; `lr: auto` above replaces it
