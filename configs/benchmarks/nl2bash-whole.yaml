# A new task, with a loss on the prompts too.
setting:
  {task: nl2bash-whole, model: HuggingFaceTB/SmolLM2-135M, batch_size: 16, micro_batch: 8, steps: 16,
   tune_rows: 96, test_rows: 128, longest: 32}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 8}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
  outliers-count: {method: loraga, options: {recipe: whitened, iters: 8, outliers_count: true}}
  lora: {method: lora, lr: 3.2e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 3.2e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
