# `nl2bash` with three times the steps and more rows to score on, so that a seed's luck with its rows counts for less.
setting:
  {task: nl2bash, model: HuggingFaceTB/SmolLM2-135M, batch_size: 4, micro_batch: 4, steps: 144,
   tune_rows: 160, test_rows: 240, longest: 32}
lora: {r: 32, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  lora: {method: lora, lr: 1.0e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 1.0e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
  whitened: {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  one-rate: {method: loraga, options: {recipe: whitened, iters: 8, one_rate: true}, seeds: [0, 1, 2]}
