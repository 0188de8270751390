# Long packed rows with a loss on every token, in the quick setting. It is slow on a CPU without bf16 instructions.
setting:
  {task: gsm8k-packed, model: HuggingFaceTB/SmolLM2-135M, batch_size: 4, micro_batch: 1, steps: 48,
   tune_rows: 24, test_rows: 24, longest: 1024, last_blocks: 6, dtype: bfloat16}
lora: {r: 16, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  whitened: {method: loraga, options: &ours {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  rate-halved: {method: loraga, options: {<<: *ours, rate_times: 0.5}}
  rate-doubled: {method: loraga, options: {<<: *ours, rate_times: 2}}
  lora: {method: lora, lr: 4.6e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 4.6e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
  whitened-half: {method: loraga, options: *ours, setting: {steps: 24}, seeds: [0, 1, 2]}
