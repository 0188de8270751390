# Each process loads the model on its own GPU and reads its own batches:
#   torchrun --nproc-per-node 8 -m loraga init configs/multi-gpu.yaml
# Needs the `data` extra. For a model that must be sharded, see docs/distributed.md.
model: Qwen/Qwen2.5-7B
dtype: bfloat16
gradient_checkpointing: true
data: {path: openai/gsm8k, name: main, prompt: question, response: answer}
batch_size: 2
max_length: 512
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}
init:
  iters: 8  # on each rank, so 64 batches in all
output: out/multi-gpu
