# A classification task for an encoder-decoder. T5-small stays at the majority class, so it is T5-base.
setting:
  {task: cola, model: google-t5/t5-base, batch_size: 16, micro_batch: 16, steps: 40,
   tune_rows: 256, test_rows: 320, longest: 28}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  lora: {method: lora, lr: 1.5e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 1.5e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 4}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 20}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 4, rate_times: 2}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 4, rate_times: 4}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 4, rate_times: 0.5}}
  lora-ga: {method: loraga, options: {iters: 4}}
  lora-ga-doubled: {method: loraga, options: {iters: 4, rate_times: 2}}
  lora-ga-halved: {method: loraga, options: {iters: 4, rate_times: 0.5}}
  lora-ga-quadrupled: {method: loraga, options: {iters: 4, rate_times: 4}}
