# A 7B chat model in 4 bits. Needs the `bnb` and `data` extras.
# The adapter fits the same model in nf4 or in full precision.
model: Qwen/Qwen2.5-7B-Instruct
dtype: bfloat16
quantization: nf4  # or fp4, int8
gradient_checkpointing: true
data:
  path: HuggingFaceH4/ultrachat_200k
  split: train_sft
  messages: messages  # through the chat template; only the assistant's turns are in the loss
batch_size: 1
max_length: 1024
lora: {r: 16, lora_alpha: 16, use_rslora: true, target_modules: all-linear, lora_dropout: 0.05}
init: {iters: 64}
output: out/7b-nf4
