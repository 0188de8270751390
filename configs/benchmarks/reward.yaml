# A reward model, with a new head.
setting:
  {task: reward, model: sentence-transformers/all-MiniLM-L6-v2, batch_size: 16, micro_batch: 8, steps: 48,
   tune_rows: 256, test_rows: 320, longest: 36}
lora: {r: 8, lora_alpha: 16, use_rslora: true, task_type: SEQ_CLS, target_modules: [query, key, value, dense]}

arms:
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
  lora: {method: lora, lr: 2.2e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 2.2e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 24}}
