# Kept out: a larger model, on longer rows.
setting:
  {task: wiki-paragraphs, model: HuggingFaceTB/SmolLM2-360M, batch_size: 4, micro_batch: 2, steps: 16,
   tune_rows: 24, test_rows: 32, longest: 128}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  whitened: {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
  outliers-count: {method: loraga, options: {recipe: whitened, iters: 8, outliers_count: true}}
  lora: {method: lora, lr: 1.5e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 1.5e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
