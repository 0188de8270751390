# Nearly an epoch of NL2Bash, in the quick setting. It is slow on a CPU without bf16 instructions.
setting:
  {task: nl2bash, model: HuggingFaceTB/SmolLM2-135M, batch_size: 8, micro_batch: 8, steps: 1024,
   tune_rows: 320, test_rows: 320, longest: 56, last_blocks: 4, dtype: bfloat16}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 16}}
  lora: {method: lora, lr: 3.2e-3}
  lora-betas: {method: lora, lr: 3.2e-3, betas: [[0.9, 0.99]]}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 16, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 16, rate_times: 0.5}}
  whitened-half: {<<: *ours, setting: {steps: 512}}
  half-of-the-rows-twice: {<<: *ours, setting: {epochs: 2}}
