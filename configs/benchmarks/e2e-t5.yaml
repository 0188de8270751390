# Generation by an encoder-decoder. This model is kept out of all tuning.
setting:
  {task: e2e-seq2seq, model: google-t5/t5-small, batch_size: 16, micro_batch: 16, steps: 24,
   tune_rows: 128, test_rows: 256, longest: 40}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 4}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 12}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 4, rate_times: 2}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 4, rate_times: 4}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 4, rate_times: 0.5}}
  lora: {method: lora, lr: 4.6e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 4.6e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
