# A classifier with many classes, in the quick setting.
setting:
  {task: utility, model: HuggingFaceTB/SmolLM2-135M, batch_size: 16, micro_batch: 16, steps: 64,
   tune_rows: 256, test_rows: 400, longest: 32, last_blocks: 6}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  lora: {method: lora, lr: 4.6e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 4.6e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
  whitened: {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 4}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
