# A rank of 128, in the quick setting. It is slow on a CPU without bf16 instructions.
setting:
  {task: nl2bash, model: HuggingFaceTB/SmolLM2-135M, batch_size: 16, micro_batch: 16, steps: 64,
   tune_rows: 320, test_rows: 320, longest: 28, last_blocks: 8, dtype: bfloat16}
lora: {r: 128, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  whitened: {method: loraga, options: &ours {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  rate-halved: {method: loraga, options: {<<: *ours, rate_times: 0.5}}
  rate-doubled: {method: loraga, options: {<<: *ours, rate_times: 2}}
  lora: {method: lora, lr: 2.2e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 2.2e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
  whitened-half: {method: loraga, options: *ours, setting: {steps: 32}, seeds: [0, 1, 2]}
  half-of-the-rows-twice: {method: loraga, options: *ours, setting: {epochs: 2}, seeds: [0, 1, 2]}
