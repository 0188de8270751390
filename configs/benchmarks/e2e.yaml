# Kept out: neither this model nor this task had any part in choosing loraga's settings.
setting:
  {task: e2e, model: distilbert/distilgpt2, batch_size: 16, micro_batch: 8, steps: 24,
   tune_rows: 64, test_rows: 128, longest: 56}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear, fan_in_fan_out: true}

arms:
  lora: {method: lora, lr: 4.6e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 6.8e-3, betas: [[0.6, 0.95], [0.8, 0.99], [0.3, 0.95]], seeds: [0, 1, 2]}
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 6}, seeds: [0, 1, 2]}
  one-rate: {method: loraga, options: {recipe: whitened, iters: 6, one_rate: true}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 12}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 6, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 6, rate_times: 0.5}}
  lora-ga: {method: loraga, options: {iters: 6}}
  lora-ga-doubled: {method: loraga, options: {iters: 6, rate_times: 2}}
  lora-ga-halved: {method: loraga, options: {iters: 6, rate_times: 0.5}}
