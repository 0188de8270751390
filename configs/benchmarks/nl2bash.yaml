# Code, at batch 4 and rank 32.
setting:
  {task: nl2bash, model: HuggingFaceTB/SmolLM2-135M, batch_size: 4, micro_batch: 4, steps: 48,
   tune_rows: 80, test_rows: 120, longest: 32}
lora: {r: 32, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  lora: {method: lora, lr: 1.5e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 1.0e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
  whitened: {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
  lora-ga: {method: loraga, options: {iters: 8}}
  lora-ga-doubled: {method: loraga, options: {iters: 8, rate_times: 2}}
  lora-ga-halved: {method: loraga, options: {iters: 8, rate_times: 0.5}}
