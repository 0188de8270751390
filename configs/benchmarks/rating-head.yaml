# An encoder with a new head. This model and this task are kept out of all tuning.
setting:
  {task: rating-head, model: sentence-transformers/all-MiniLM-L6-v2, batch_size: 16, micro_batch: 16, steps: 96,
   tune_rows: 512, test_rows: 768, longest: 40}
lora: {r: 8, lora_alpha: 16, use_rslora: true, task_type: SEQ_CLS, target_modules: [query, key, value, dense]}

arms:
  lora: {method: lora, lr: 1.5e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 2.2e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
  lora-fast-head: {method: lora-fast-head, lr: 1e-3, betas: [[0.6, 0.95]], options: {ratio: 10}, seeds: [0, 1, 2]}
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 48}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 4}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
