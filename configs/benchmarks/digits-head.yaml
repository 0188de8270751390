# Pictures. This model and this task are kept out of all tuning.
setting:
  {task: digits-head, model: facebook/dinov2-small, batch_size: 16, micro_batch: 16, steps: 64,
   tune_rows: 256, test_rows: 512, longest: 56}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: '.*\.(query|key|value|dense|[qkvo]_proj|fc1|fc2)', modules_to_save: [classifier]}

arms:
  lora: {method: lora, lr: 1e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 1e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  one-rate: {method: loraga, options: {recipe: whitened, iters: 8, one_rate: true}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 32}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}, seeds: [0, 1, 2]}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 4}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
